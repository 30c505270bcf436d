/* Sets of time intervals against bitmaps. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "app/synthetic/traffic.h"
#include "util/time_set.h"

enum { TIME_COUNT = 63 };

/* Bit t stands for the time t. */
static uint64_t make_mask(uint64_t from_ns, uint64_t until_ns)
{
	return from_ns < until_ns ? (UINT64_C(1) << until_ns) - (UINT64_C(1) << from_ns) : 0;
}

static void assert_ordered(const struct time_set *set)
{
	for (size_t i = 0; i < time_set_count(set); i++) {
		assert_true(time_set_get(set, i).from_ns < time_set_get(set, i).until_ns);
		assert_true(!i || time_set_get(set, i - 1).until_ns < time_set_get(set, i).from_ns);
	}
}

static uint64_t get_bitmap(const struct time_set *set)
{
	uint64_t bitmap = 0;

	for (size_t i = 0; i < time_set_count(set); i++)
		bitmap |= make_mask(time_set_get(set, i).from_ns, time_set_get(set, i).until_ns);
	return bitmap;
}

/* An interval that reaches past `time_ns` stays whole. */
static uint64_t expire_bitmap(uint64_t bitmap, uint64_t time_ns)
{
	while (time_ns && (bitmap >> (time_ns - 1) & 3) == 3)
		time_ns--;
	return bitmap & ~make_mask(0, time_ns);
}

static void test_operations_agree_with_bitmap(void **)
{
	for (uint64_t seed = 0; seed < 2000; seed++) {
		struct time_set set = {0};
		uint64_t random = seed, expected = 0;

		for (int step = 0; step < 40; step++) {
			const uint64_t from_ns = random_below(&random, TIME_COUNT);
			const uint64_t length_ns = random_below(&random, step % 8 ? 4 : 20);
			const uint64_t until_ns = min_u64(from_ns + length_ns, TIME_COUNT);

			if (length_ns)
				assert_int_equal(time_set_overlaps(&set, from_ns, until_ns),
						 (expected & make_mask(from_ns, until_ns)) != 0);
			if (random_below(&random, 10)) {
				time_set_add(&set, from_ns, until_ns);
				expected |= make_mask(from_ns, until_ns);
			} else {
				time_set_expire(&set, from_ns);
				expected = expire_bitmap(expected, from_ns);
			}
			assert_ordered(&set);
			assert_int_equal(get_bitmap(&set), expected);
		}
		time_set_free(&set);
	}
}

static void test_full_set_loses_no_time(void **)
{
	enum { COUNT = 4 * TIME_SET_MAX_RANGES };

	for (int is_shuffled = 0; is_shuffled < 2; is_shuffled++) {
		struct time_set set = {0};
		uint64_t times[COUNT], random = 1;

		for (size_t i = 0; i < COUNT; i++) {
			times[i] = is_shuffled ? random_below(&random, 1 << 30) : 3 * i;
			time_set_add(&set, times[i], times[i] + 1);
			assert_true(time_set_count(&set) <= TIME_SET_MAX_RANGES);
		}
		assert_ordered(&set);
		assert_true(time_set_count(&set) > TIME_SET_MAX_RANGES / 2);
		for (size_t i = 0; i < COUNT; i++)
			assert_true(time_set_overlaps(&set, times[i], times[i] + 1));
		time_set_free(&set);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_operations_agree_with_bitmap),
		cmocka_unit_test(test_full_set_loses_no_time),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
