/*
 * A set of time intervals. It holds at most TIME_SET_MAX_RANGES of them: past that, or when memory
 * runs out, neighbouring ones are joined, so the set may grow but never loses a time. One thread at
 * a time. Adding at the end takes constant time, and a query is logarithmic.
 */
#pragma once

#include "util/vector.h"

enum { TIME_SET_MAX_RANGES = 1024 };

struct time_range {
	uint64_t from_ns, until_ns; /* [from_ns, until_ns) */
};

/* All zeros is empty. */
struct time_set {
	VECTOR(struct time_range) older; /* in order, and neither overlapping nor touching */
	struct time_range newest;	 /* follows those; until_ns is 0 in an empty set */
};

static inline size_t time_set_count(const struct time_set *set)
{
	return set->older.count + (set->newest.until_ns != 0);
}

static inline struct time_range time_set_get(const struct time_set *set, size_t index)
{
	return index < set->older.count ? set->older.items[index] : set->newest;
}

/* An empty interval changes nothing. */
void time_set_add(struct time_set *set, uint64_t from_ns, uint64_t until_ns);
bool time_set_overlaps(const struct time_set *set, uint64_t from_ns, uint64_t until_ns);
/* Removes the intervals that end by `time_ns`. */
void time_set_expire(struct time_set *set, uint64_t time_ns);
/* Leaves the set empty and usable. */
void time_set_free(struct time_set *set);
