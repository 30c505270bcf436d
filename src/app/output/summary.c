#include <stdio.h>

#include "app/output/output_writer.h"

static void print_counter(const uint64_t *counters, enum counter_id id)
{
	if (counters[id])
		fprintf(stderr, "  %s %s\n", COUNT_TEXT(counters[id]), counter_describe(id).help);
}

void output_print_summary(const uint64_t counters[COUNTER_COUNT])
{
	static const enum counter_id details[] = {COUNTER_TUNNELLED, COUNTER_TRANSPORT_CUT,
						  COUNTER_TIME_BACK, COUNTER_FORGOTTEN};
	/* Missed packets are the only unmeasured ones that COUNTER_PACKETS does not include. */
	const uint64_t total = counters[COUNTER_PACKETS] + counters[COUNTER_MISSED];
	const uint64_t unmeasured = counter_sum_unmeasured(counters);

	fprintf(stderr, "Measured %s of %s packet%s.\n",
		COUNT_TEXT(sub_saturate_u64(total, unmeasured)), COUNT_TEXT(total),
		PLURAL_SUFFIX(total));
	for (size_t i = 0; i < ARRAY_SIZE(details); i++)
		print_counter(counters, details[i]);
	if (unmeasured)
		fputs("Not measured:\n", stderr);
	for (enum counter_id id = 0; id < COUNTER_COUNT; id++)
		if (counter_describe(id).unmeasured)
			print_counter(counters, id);
}
