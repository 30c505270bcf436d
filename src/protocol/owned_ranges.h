/*
 * Lists of address ranges with their owners: what a host reports, and the map that the controller
 * makes of all reports. One thread at a time uses a list. Operations on sorted lists are linear.
 */
#pragma once

#include "aggregate/key_wire.h"
#include "language/sets.h"

enum { MAX_HOSTS = 65536, MAX_RANGES_PER_HOST = 1 << 20, MAC_BYTES = 6 };

enum ownership_kind {
	OWNED_ASSIGNED = TRUMPET_ADDRESS_ASSIGNED, /* also every range of the map */
	OWNED_GUEST = TRUMPET_ADDRESS_GUEST,
	OWNED_LEARNED = TRUMPET_ADDRESS_LEARNED,
	OWNED_OVERLAY = TRUMPET_ADDRESS_OVERLAY,
	OWNED_EXPOSED = TRUMPET_ADDRESS_EXPOSED,
	OWNED_DECLARED, /* given to --local; overrides other hosts' ranges of other kinds */
};

/* The mask of the kinds that by themselves decide which host counts a packet. */
enum { DECIDING_KINDS = ~(1U << OWNED_OVERLAY | 1U << OWNED_EXPOSED) & UINT8_MAX };

struct owned_range {
	struct value_range range;
	uint32_t host; /* its number */
	uint8_t family, kind;
	uint8_t mac[MAC_BYTES]; /* zeros if unknown */
};

/* Sorted by family, range and host, without duplicates. Ranges may overlap. All zeros is empty. */
struct owned_ranges {
	VECTOR(struct owned_range) list;
};

void owned_ranges_free(struct owned_ranges *ranges);
void owned_ranges_sort(struct owned_ranges *ranges);
/* For a list that is already in order. */
void owned_ranges_deduplicate(struct owned_ranges *ranges);

/* The functions that return a bool are false when memory runs out. */

/* These two append, and leave the sorting to the caller. */
bool owned_ranges_add_set(struct owned_ranges *ranges, const struct value_set *set,
			  enum ownership_kind kind);
bool owned_ranges_append(struct owned_ranges *ranges, const struct owned_ranges *source);
/* Appends to `difference` what is in `a` and not in `b`. */
bool owned_ranges_subtract(const struct owned_ranges *a, const struct owned_ranges *b,
			   struct owned_ranges *difference);
/* Changes nothing if it fails. `removed` may be `ranges` itself. */
bool owned_ranges_update(struct owned_ranges *ranges, const struct owned_ranges *removed,
			 const struct owned_ranges *added);

/* Selects the ranges whose kind is in the mask, of one host or of all the others. */
struct owner_filter {
	uint32_t kind_mask;
	uint32_t host;
	bool is_host_excluded;
};

#define OWNER_FILTER_KINDS(mask) ((struct owner_filter){(mask), MAX_HOSTS, true})
#define OWNER_FILTER_ALL OWNER_FILTER_KINDS(UINT32_MAX)

bool owned_ranges_to_set(const struct owned_ranges *ranges, struct owner_filter filter,
			 struct arena *arena, struct value_set *set);

void wire_put_range(struct buffer *out, enum family family, struct value_range range);
struct value_range wire_get_range(struct wire_reader *in, enum family *family);

/* A map's ranges are encoded with their hosts, and a report's with their kinds and MACs. */
enum ranges_encoding { ENCODING_MAP, ENCODING_REPORT };

void owned_ranges_encode(struct buffer *out, const struct owned_ranges *ranges,
			 enum ranges_encoding encoding);
/* Fills the empty `ranges`. Running out of memory fails the reader. */
void owned_ranges_decode(struct wire_reader *in, struct owned_ranges *ranges,
			 enum ranges_encoding encoding);

/* A set of the one range, which must outlive it. */
static inline struct value_set range_as_set(const struct value_range *range, enum family family)
{
	struct value_set set = {0};

	set.ranges[family] = range;
	set.count[family] = 1;
	return set;
}

static inline struct value_set owned_range_as_set(const struct owned_range *owned)
{
	return range_as_set(&owned->range, owned->family);
}
