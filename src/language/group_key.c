#include "language/group_key.h"

#include <inttypes.h>

#include "language/filter_value.h"
#include "language/print.h"
#include "util/symbol.h"

static struct field_value load_value(const key_word *words, enum field field)
{
	if (!*words)
		return (struct field_value){0};
	if (is_address_field(field))
		return (struct field_value){(u128)words[1] << 64 | words[2], words[0] - 1, true};
	return (struct field_value){*words - !(TEXT_FIELDS >> field & 1), IPV4, true};
}

struct field_value group_key_get_value(const struct flow_key *key, uint32_t fields,
				       enum field field)
{
	return field < PACKET_FIELDS
		       ? field_source_get_value(&(struct field_source){.key = key}, field)
		       : load_value(group_key_get_word(key, fields, field), field);
}

/* Truncates an address to its prefix in `keys`. Returns the next field's first word. */
static key_word *store_value(key_word *words, const struct key_set *keys, enum field field,
			     struct field_value value)
{
	if (!is_address_field(field)) {
		*words =
			value.is_defined ? (uint64_t)value.number + !(TEXT_FIELDS >> field & 1) : 0;
		return words + 1;
	}

	const u128 address =
		value.number & prefix_mask(key_set_get_lengths(keys, field)[value.family],
					   address_bits(value.family));

	words[0] = value.is_defined ? value.family + 1 : 0;
	words[1] = address >> 64;
	words[2] = address;
	return words + ADDRESS_WORDS;
}

CLONED void group_key_build_extension(struct flow_key *key, const struct key_set *keys,
				      const struct field_source *source)
{
	key_word *words = group_key_get_extension(key, group_key_count_words(keys->fields));

	FOR_EACH_FIELD (field, keys->fields & EXTENDED_FIELDS)
		words = store_value(words, keys, field, field_source_get_value(source, field));
}

void group_key_set_slices(struct flow_key *key, const struct event_def *event, uint32_t fields,
			  uint64_t time_ns)
{
	/* A packet that is too late for its window keeps its offset, so late ones form no peak. */
	const uint64_t offset_ns = time_ns % event->every_ns;

	FOR_EACH_FIELD (field, fields & SLICE_FIELDS)
		*group_key_get_word(key, fields, field) =
			offset_ns / event->local_keys[field - FIELD_ATTRIBUTE].parameter + 1;
}

CLONED void group_key_project_extension(struct flow_key *key, const struct key_set *keys,
					const struct flow_key *from, uint32_t from_fields)
{
	key_word *words = group_key_get_extension(key, group_key_count_words(keys->fields));

	FOR_EACH_FIELD (field, keys->fields & EXTENDED_FIELDS)
		words = store_value(
			words, keys, field,
			load_value(group_key_get_word(from, from_fields, field), field));
}

const struct flow_key *group_key_project(struct group_key *group, const struct key_set *keys,
					 const struct flow_key *from, uint32_t from_fields)
{
	const struct flow_key mask = key_set_mask(keys, from->family);

	key_apply_mask(&group->key, from, &mask);
	group_key_project_extension(&group->key, keys, from, from_fields);
	return &group->key;
}

int group_key_compare_extensions(const struct flow_key *a, const struct flow_key *b,
				 uint32_t fields)
{
	FOR_EACH_FIELD (field, fields & EXTENDED_FIELDS) {
		const key_word *left = group_key_get_word(a, fields, field),
			       *right = group_key_get_word(b, fields, field);

		if (TEXT_FIELDS >> field & 1 && *left && *right && *left != *right)
			return strcmp(symbol_find_text(*left) ?: "", symbol_find_text(*right) ?: "")
				       ?: COMPARE(*left, *right);
		for (uint32_t i = 0; i < group_key_count_words(1U << field); i++)
			if (left[i] != right[i])
				return COMPARE(left[i], right[i]);
	}
	return 0;
}

/* The ROLE_FIELDS of `keys` that can stand for flow fields. */
static uint32_t get_convertible_fields(const struct key_set *keys)
{
	return keys->fields & (FIELD_BIT(PROTOCOL) - 1) ? 0 : keys->fields & ROLE_FIELDS;
}

static enum field get_request_field(enum field role_field)
{
	return role_field == FIELD_CLIENT_IP   ? FIELD_SRC_IP
	       : role_field == FIELD_SERVER_IP ? FIELD_DST_IP
					       : FIELD_DST_PORT;
}

struct key_set key_set_to_flow_fields(const struct key_set *keys)
{
	struct key_set converted = *keys;

	converted.fields &= ~EXTENDED_FIELDS;
	FOR_EACH_FIELD (field, get_convertible_fields(keys)) {
		converted.fields |= 1U << get_request_field(field);
		if (is_address_field(field))
			memcpy(key_set_get_lengths(&converted, get_request_field(field)),
			       key_set_get_lengths(keys, field), FAMILIES);
	}
	return converted;
}

struct flow_key group_key_to_flow_key(const struct key_set *keys, const struct flow_key *key)
{
	struct flow_key converted = *key;

	FOR_EACH_FIELD (field, get_convertible_fields(keys)) {
		const struct field_value value =
			load_value(group_key_get_word(key, keys->fields, field), field);

		key_set_field(&converted, get_request_field(field), value.number);
		converted.family |= value.family;
	}
	return converted;
}

const char *event_get_key_name(const struct event_def *event, enum field field)
{
	return field < FIELD_ATTRIBUTE ? field_get_name(field)
				       : event->local_keys[field - FIELD_ATTRIBUTE].name;
}

bool event_has_same_groups(const struct event_def *a, const struct event_def *b)
{
	if (memcmp(&a->per, &b->per, sizeof(a->per)) != 0)
		return false;
	FOR_EACH_FIELD (field, a->per.fields)
		if (strcmp(event_get_key_name(a, field), event_get_key_name(b, field)) != 0)
			return false;
	return true;
}

static struct trumpet_key describe_value(const struct event_def *event, enum field field,
					 struct field_value value, char *text, size_t capacity)
{
	struct trumpet_key key = {event_get_key_name(event, field), text, -1};

	if (!value.is_defined) {
		key.text = NULL;
	} else if (TEXT_FIELDS >> field & 1) {
		key.text = symbol_find_text(value.number) ?: "";
	} else if (MAC_FIELDS >> field & 1) {
		mac_to_string(value.number, text);
	} else if (is_address_field(field)) {
		const unsigned length = key_set_get_lengths(&event->per, field)[value.family];
		const size_t size = strlen(address_to_string(value.family, value.number, text));

		if (length < address_bits(value.family))
			snprintf(text + size, capacity - size, "/%u", length);
	} else {
		snprintf(text, capacity, "%" PRIu64, (uint64_t)value.number);
		key.text = field_get_value_name(field, value.number) ?: text;
		key.number = field == FIELD_DIRECTION ? -1 : (int64_t)value.number;
	}
	return key;
}

void group_key_describe(const struct event_def *event, const struct flow_key *key,
			struct trumpet_firing *firing, struct key_descriptions *storage)
{
	key_set_describe(&event->per, key, &firing->group);
	firing->keys = storage->keys;
	firing->key_count = 0;
	FOR_EACH_FIELD (field, event->per.fields & EXTENDED_FIELDS) {
		const uint32_t index = firing->key_count++;

		storage->keys[index] = describe_value(
			event, field,
			load_value(group_key_get_word(key, event->per.fields, field), field),
			storage->texts[index], sizeof(storage->texts[index]));
	}
}
