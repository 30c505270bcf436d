#include "plan/intervals.h"

enum { SLOTS_PER_INTERVAL = 4 };

static int compare_u128(const void *a, const void *b)
{
	const u128 x = *(const u128 *)a, y = *(const u128 *)b;

	return (x > y) - (x < y);
}

static bool build_slots(struct interval_table *intervals, struct arena *arena)
{
	const u128 *starts = intervals->starts;
	const uint32_t last = intervals->count - 1;
	const u128 span = starts[last] - starts[1];

	intervals->base = starts[1];
	while (span >> intervals->shift > (u128)SLOTS_PER_INTERVAL * intervals->count)
		intervals->shift++;
	intervals->last_slot = (uint32_t)(span >> intervals->shift);

	struct interval_slot *slots =
		ARENA_NEW(arena, struct interval_slot, intervals->last_slot + 1);
	if (!slots)
		return false;
	for (uint32_t slot = 0, index = 1; slot <= intervals->last_slot; slot++) {
		while (index < last && starts[index + 1] - starts[1] <= (u128)slot
										<< intervals->shift)
			index++;
		slots[slot].first = index;
		while (index < last && (starts[index + 1] - starts[1]) >> intervals->shift <= slot)
			index++;
		slots[slot].count = index - slots[slot].first + 1;
	}
	intervals->slots = slots;
	return true;
}

bool intervals_build(struct interval_table *intervals, boundary_list *boundaries,
		     struct arena *arena)
{
	size_t count = 1;

	if (!VECTOR_PUSH(boundaries, 0))
		return false;
	qsort(boundaries->items, boundaries->count, sizeof(u128), compare_u128);
	for (size_t i = 1; i < boundaries->count; i++)
		if (boundaries->items[i] != boundaries->items[count - 1])
			boundaries->items[count++] = boundaries->items[i];

	*intervals = (struct interval_table){
		.starts = arena_copy(arena, boundaries->items, count * sizeof(u128)),
		.count = (uint32_t)count,
	};
	return intervals->starts && (count == 1 || build_slots(intervals, arena));
}
