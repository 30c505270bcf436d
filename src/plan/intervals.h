/*
 * One field's values, split at every boundary where some filter's result can change. No filter
 * distinguishes two values of one interval, so a flow's intervals determine its class.
 *
 * Immutable once built, in an arena. A lookup indexes a table by the value's leading bits and then
 * does a binary search: constant time for evenly spread boundaries, and logarithmic at worst.
 */
#pragma once

#include "util/arena.h"
#include "util/vector.h"

struct interval_slot {
	uint32_t first, count;
};

struct interval_table {
	const u128 *starts;		   /* sorted, from 0 */
	const struct interval_slot *slots; /* for the values from base + (i << shift) */
	u128 base;			   /* the first boundary above 0 */
	uint32_t count, last_slot;
	uint8_t shift;
};

typedef VECTOR(u128) boundary_list;

/* Sorts `boundaries`, which may contain duplicates. False when memory runs out. */
bool intervals_build(struct interval_table *intervals, boundary_list *boundaries,
		     struct arena *arena);

/* `narrow` means that the field has at most 32 bits, which avoids 128-bit arithmetic. */
static ALWAYS_INLINE bool is_at_or_above(u128 value, const u128 *boundary, bool narrow)
{
	return narrow ? (uint32_t)value >= (uint32_t)*boundary : value >= *boundary;
}

static ALWAYS_INLINE uint32_t intervals_search(const struct interval_table *intervals, u128 value,
					       bool narrow)
{
	if (intervals->count == 1 || !is_at_or_above(value, &intervals->base, narrow))
		return 0;

	const u128 offset = value - intervals->base, wide_slot = offset >> intervals->shift;
	const uint32_t last = intervals->last_slot;
	const uint32_t slot = narrow ? min_u64((uint64_t)offset >> intervals->shift, last)
				     : (uint32_t)(wide_slot < last ? wide_slot : last);
	uint32_t low = intervals->slots[slot].first;

	for (uint32_t width = intervals->slots[slot].count; width > 1; width -= width / 2)
		low += width / 2 *
		       is_at_or_above(value, &intervals->starts[low + width / 2], narrow);
	return low;
}

static ALWAYS_INLINE uint32_t intervals_find(const struct interval_table *intervals, u128 value)
{
	return intervals_search(intervals, value, false);
}

static ALWAYS_INLINE uint32_t intervals_find_narrow(const struct interval_table *intervals,
						    uint32_t value)
{
	return intervals_search(intervals, value, true);
}
