#include "util/time_set.h"

#include <string.h>

static struct time_range *get_time_range(struct time_set *set, size_t index)
{
	return index < set->older.count ? &set->older.items[index] : &set->newest;
}

/* The index of the first interval that ends after `time_ns`, or the count. */
static size_t find_first_after(const struct time_set *set, uint64_t time_ns)
{
	size_t low = 0, high = time_set_count(set);

	while (low < high) {
		const size_t middle = (low + high) / 2;

		if (time_set_get(set, middle).until_ns <= time_ns)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

/* Replaces the intervals [first, last] with one that covers them and `range`. */
static void join_ranges(struct time_set *set, size_t first, size_t last, struct time_range range)
{
	struct time_range *joined = get_time_range(set, last);

	joined->from_ns = min_u64(range.from_ns, get_time_range(set, first)->from_ns);
	joined->until_ns = max_u64(range.until_ns, joined->until_ns);
	if (first == last)
		return;
	memmove(set->older.items + first, set->older.items + last,
		(set->older.count - last) * sizeof(range));
	set->older.count -= last - first;
}

static bool insert_range(struct time_set *set, size_t index, struct time_range range)
{
	const size_t count = time_set_count(set);

	if (count && !VECTOR_PUSH(&set->older, set->newest))
		return false;
	for (size_t i = count; i > index; i--)
		*get_time_range(set, i) = *get_time_range(set, i - 1);
	*get_time_range(set, index) = range;
	return true;
}

void time_set_add(struct time_set *set, uint64_t from_ns, uint64_t until_ns)
{
	const struct time_range range = {from_ns, until_ns};
	const size_t count = time_set_count(set);
	const size_t first = find_first_after(set, sub_saturate_u64(from_ns, 1));
	size_t end = first;

	if (until_ns <= from_ns)
		return;
	while (end < count && time_set_get(set, end).from_ns <= until_ns)
		end++;
	if (end > first)
		join_ranges(set, first, end - 1, range);
	else if (!insert_range(set, first, range))
		join_ranges(set, min_u64(first, count - 1), min_u64(first, count - 1), range);
	if (time_set_count(set) > TIME_SET_MAX_RANGES)
		join_ranges(set, 0, TIME_SET_MAX_RANGES / 8, set->older.items[0]);
}

bool time_set_overlaps(const struct time_set *set, uint64_t from_ns, uint64_t until_ns)
{
	if (set->newest.until_ns <= from_ns)
		return false;
	return time_set_get(set, find_first_after(set, from_ns)).from_ns < until_ns;
}

void time_set_expire(struct time_set *set, uint64_t time_ns)
{
	if (set->newest.until_ns <= time_ns)
		return time_set_free(set);

	const size_t expired = find_first_after(set, time_ns);

	if (!expired)
		return;
	set->older.count -= expired;
	memmove(set->older.items, set->older.items + expired,
		set->older.count * sizeof(*set->older.items));
}

void time_set_free(struct time_set *set)
{
	VECTOR_FREE(&set->older);
	set->newest = (struct time_range){0};
}
