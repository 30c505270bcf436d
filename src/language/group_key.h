/*
 * The key of a group: a masked flow key, and in front of it in memory one *extension* word for each
 * of the EXTENDED_FIELDS in its key set, in field order. A word is 0 for an undefined value, a
 * symbol for text, and otherwise the value plus 1. An address has three: its family plus 1, and its
 * high and low halves.
 *
 * So the keys of most events are plain flow keys, and a pointer to any key is a pointer to its flow
 * key. Assigning that flow key loses the extension; use group_key_copy. `fields` is always the mask
 * of the key set that made the key. Stateless.
 */
#pragma once

#include "language/event.h"
#include "packet/fields.h"

enum { ADDRESS_WORDS = 3, MAX_EXTENSION_WORDS = 32 };

/* Space for any key. Its extension ends where `key` starts. */
struct group_key {
	key_word extension[MAX_EXTENSION_WORDS];
	struct flow_key key;
};

static inline uint32_t group_key_count_words(uint32_t fields)
{
	fields &= EXTENDED_FIELDS;
	return LIKELY(!fields)
		       ? 0
		       : __builtin_popcount(fields) +
				 (ADDRESS_WORDS - 1) * __builtin_popcount(fields & ADDRESS_FIELDS);
}

static ALWAYS_INLINE key_word *group_key_get_extension(const struct flow_key *key,
						       uint32_t word_count)
{
	return (key_word *)((uintptr_t)key - word_count * sizeof(key_word));
}

/* The first word of `field`, which must be an extended one in `fields`. */
static inline key_word *group_key_get_word(const struct flow_key *key, uint32_t fields,
					   enum field field)
{
	return group_key_get_extension(key, group_key_count_words(fields >> field << field));
}

static ALWAYS_INLINE uint64_t group_key_hash(const struct flow_key *key, uint32_t word_count)
{
	uint64_t seed = 0;

	for (uint32_t i = 0; UNLIKELY(i < word_count); i++)
		seed = hash_fold(group_key_get_extension(key, word_count)[i] ^ hash_secret[0],
				 seed ^ hash_secret[1]);
	return key_hash(key, seed);
}

static ALWAYS_INLINE bool group_keys_equal(const struct flow_key *a, const struct flow_key *b,
					   uint32_t word_count)
{
	uint64_t difference = 0;

	for (uint32_t i = 0; UNLIKELY(i < word_count); i++)
		difference |= group_key_get_extension(a, word_count)[i] ^
			      group_key_get_extension(b, word_count)[i];
	return !difference & keys_equal(a, b);
}

static ALWAYS_INLINE void group_key_copy(struct flow_key *copy, const struct flow_key *key,
					 uint32_t word_count)
{
#pragma GCC unroll 6
	for (size_t i = 0; i < KEY_WORDS; i++)
		((key_word *)copy)[i] = ((const key_word *)key)[i];
	for (uint32_t i = 0; UNLIKELY(i < word_count); i++)
		group_key_get_extension(copy, word_count)[i] =
			group_key_get_extension(key, word_count)[i];
}

/* The value of `field`, which is in `fields` and is not FIELD_HOST. */
struct field_value group_key_get_value(const struct flow_key *key, uint32_t fields,
				       enum field field);
/* Writes the extension of the group under `keys` that a packet belongs to. */
void group_key_build_extension(struct flow_key *key, const struct key_set *keys,
			       const struct field_source *source);
/* Sets the key's time slices among `fields` to those of the event's window that hold `time_ns`. */
void group_key_set_slices(struct flow_key *key, const struct event_def *event, uint32_t fields,
			  uint64_t time_ns);
/* Writes the extension under `keys` from a key whose `from_fields` include them. */
void group_key_project_extension(struct flow_key *key, const struct key_set *keys,
				 const struct flow_key *from, uint32_t from_fields);
/* The same for the whole key, which it returns. */
const struct flow_key *group_key_project(struct group_key *group, const struct key_set *keys,
					 const struct flow_key *from, uint32_t from_fields);
/* Orders extensions field by field: undefined values first, and text by its bytes. */
int group_key_compare_extensions(const struct flow_key *a, const struct flow_key *b,
				 uint32_t fields);

/*
 * For code that has only flow keys: the keys and the group with the client as the source and the
 * server as the destination, if `keys` has neither end. Other extended fields are dropped.
 */
struct key_set key_set_to_flow_fields(const struct key_set *keys);
struct flow_key group_key_to_flow_key(const struct key_set *keys, const struct flow_key *key);

/* The memory behind a firing's `keys`. */
struct key_descriptions {
	struct trumpet_key keys[FIELD_COUNT - FIELD_CLIENT_IP];
	char texts[FIELD_COUNT - FIELD_CLIENT_IP]
		  [sizeof("ffff:ffff:ffff:ffff:ffff:ffff:255.255.255.255/128")];
};

/* Sets the firing's `group`, apart from the host, and its `keys`. */
void group_key_describe(const struct event_def *event, const struct flow_key *key,
			struct trumpet_firing *firing, struct key_descriptions *storage);
/* The name of one of the event's keys. */
const char *event_get_key_name(const struct event_def *event, enum field field);
/* Whether a key of one event's groups means the same group in the other. */
bool event_has_same_groups(const struct event_def *a, const struct event_def *b);
