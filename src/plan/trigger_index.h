/*
 * The trigger index finds the filters that a flow passes. It lives in its plan's arena and is
 * immutable, so any thread may search it.
 *
 * It is a tuple space search. Each filter is covered by prefix matches, those with the same mask
 * form a tuple, and one hash probe finds a tuple's candidate filters, which are then tested
 * exactly. Each interval of each field lists the tuples that overlap it, so a search probes only
 * the few tuples that all its fields allow.
 *
 * A flow's signature is its interval in every field. It costs a fraction of a search, and flows
 * with equal signatures and packet_fields pass the same filters, so a caller can cache searches.
 */
#pragma once

#include "language/event.h"
#include "packet/fields.h"
#include "plan/intervals.h"

enum { INDEX_MAX_TUPLES = 512 };

struct field_index {
	struct interval_table intervals;
	uint64_t *tuples; /* for each interval, a bit for each tuple */
};

struct index_entry {
	uint32_t hash_tag; /* the high half of the prefix match's hash */
	uint32_t filter;
};

/*
 * Most filters accept one range of intervals per field. Testing that reads only this cache line,
 * where walking the filter's expression would take many cache misses.
 */
struct range_match {
	struct {
		uint32_t first, last;
	} ranges[PACKET_FIELDS];
	uint32_t families; /* a bit for each family that can pass */
	/* If not, the filter's expression must be evaluated instead. */
	uint32_t is_exact;
};

struct trigger_index {
	struct field_index fields[FAMILIES][PACKET_FIELDS];
	const struct expr *const *filters;
	const struct range_match *range_matches; /* by filter */
	const struct flow_key *tuples;
	uint32_t tuple_count, tuple_words;
	const uint32_t *buckets; /* each bucket's first entry, then the entry count */
	const struct index_entry *entries;
	uint32_t bucket_mask;
	uint64_t signature_count, ipv4_signature_count; /* at least 2^32 if saturated */
};

/* The filters must outlive the index, and NULL passes everything. 0, -ENOMEM or -E2BIG. */
int index_build(struct trigger_index *index, const struct expr *const *filters, uint32_t count,
		struct arena *arena);

/* Calls `on_match` for each filter that `source` passes, possibly several times. Never allocates.
 */
void index_search(const struct trigger_index *index, const struct field_source *source,
		  void (*on_match)(void *user, uint32_t filter), void *user);

struct flow_signature {
	uint64_t addresses, others;
};

enum {
	SIGNATURE_ADDRESS_BITS = 26,
	SIGNATURE_VNI_BITS = 21,
	SIGNATURE_USER_BITS = 2, /* the low bits of `others` are 0, for the caller */
};

static ALWAYS_INLINE uint64_t index_find_interval(const struct trigger_index *index,
						  const struct flow_key *key, enum field field)
{
	const struct interval_table *intervals = &index->fields[key->family][field].intervals;

	if (is_address_field(field) && key->family == IPV6)
		return intervals_find(intervals, key_get_field(key, field));
	return intervals_find_narrow(intervals, (uint32_t)key_get_field(key, field));
}

static ALWAYS_INLINE struct flow_signature index_get_signature(const struct trigger_index *index,
							       const struct flow_key *key)
{
	uint64_t addresses = index_find_interval(index, key, FIELD_VLAN);
	uint64_t others = index_find_interval(index, key, FIELD_VNI);

	addresses =
		addresses << SIGNATURE_ADDRESS_BITS | index_find_interval(index, key, FIELD_SRC_IP);
	addresses =
		addresses << SIGNATURE_ADDRESS_BITS | index_find_interval(index, key, FIELD_DST_IP);
	others = others << 16 | index_find_interval(index, key, FIELD_SRC_PORT);
	others = others << 16 | index_find_interval(index, key, FIELD_DST_PORT);
	others = others << 8 | index_find_interval(index, key, FIELD_PROTOCOL);
	others = others << 1 | key->family;
	return (struct flow_signature){addresses, others << SIGNATURE_USER_BITS};
}

/* A dense number for the key's signature, below signature_count. */
static ALWAYS_INLINE uint64_t index_get_signature_index(const struct trigger_index *index,
							const struct flow_key *key)
{
	uint64_t result = 0;

#pragma GCC unroll 7
	for (enum field field = 0; field < PACKET_FIELDS; field++) {
		const uint32_t count = index->fields[key->family][field].intervals.count;

		if (count > 1)
			result = result * count + index_find_interval(index, key, field);
	}
	return result + (key->family == IPV6 ? index->ipv4_signature_count : 0);
}
