/*
 * Builds and combines sets of field values. Results are allocated from the caller's arena, and
 * `result` may alias an operand. Functions that take an arena return false when memory runs out.
 * Stateless.
 */
#pragma once

#include "language/event.h"
#include "util/arena.h"

/* Returns the addresses that share the first `length` bits of `address`. */
struct value_range range_from_prefix(enum family family, u128 address, unsigned length);
/* Returns the length of the shortest prefix that starts at range.low and stays within the range. */
unsigned range_get_first_prefix(struct value_range range, unsigned bits);

/* Sorts and merges ranges in place, as a value_set needs them; returns how many remain. */
uint32_t ranges_normalize(struct value_range *ranges, size_t count);

bool value_set_union(struct arena *arena, const struct value_set *a, const struct value_set *b,
		     struct value_set *result);
bool value_set_intersection(struct arena *arena, const struct value_set *a,
			    const struct value_set *b, struct value_set *result);

bool value_set_equal(const struct value_set *a, const struct value_set *b);
bool value_set_overlaps(const struct value_set *a, const struct value_set *b);
bool value_set_covers(const struct value_set *superset, const struct value_set *subset);

static inline size_t value_set_count_ranges(const struct value_set *set)
{
	return (size_t)set->count[IPV4] + set->count[IPV6];
}

u128 field_get_max(enum field field, enum family family);
