#include "util/counter_ids.h"

struct trumpet_counter counter_describe(enum counter_id counter)
{
	enum { TOTAL, GAUGE, UNMEASURED };
	static const struct trumpet_counter descriptions[COUNTER_COUNT] = {
#define X(id, name, kind, help) {name, help, 0, (kind) == GAUGE, (kind) == UNMEASURED},
		CORE_COUNTERS(X)
#undef X
	};

	return descriptions[counter];
}

uint64_t counter_sum_unmeasured(const uint64_t counters[COUNTER_COUNT])
{
	uint64_t sum = 0;

	for (enum counter_id id = 0; id < COUNTER_COUNT; id++)
		sum += counter_describe(id).unmeasured ? counters[id] : 0;
	return sum;
}
