/* Sets of field values against bitmaps, and the parsers of option values. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdlib.h>

#include "language/literal.h"
#include "language/print.h"
#include "language/sets.h"

/* Returns the set as a bitmap. It lies in 32 values at one end of IPv6, where sums can overflow. */
static uint32_t make_random_set(u128 base, struct value_range ranges[4], struct value_set *set)
{
	const size_t count = (size_t)random() % 5;
	uint32_t bits = 0;

	for (size_t i = 0; i < count; i++) {
		const uint64_t low = (uint64_t)random() % 32,
			       high = min_u64(low + (uint64_t)random() % 9, 31);
		ranges[i] = (struct value_range){base + low, base + high};
		bits |= (uint32_t)((UINT64_C(2) << high) - (UINT64_C(1) << low));
	}
	*set = (struct value_set){.ranges[IPV6] = ranges,
				  .count[IPV6] = ranges_normalize(ranges, count)};
	return bits;
}

static uint32_t to_bitmap(const struct value_set *set, u128 base)
{
	uint32_t bits = 0;

	for (unsigned i = 0; i < 32; i++)
		bits |= (uint32_t)value_set_contains(set, IPV6, base + i) << i;
	return bits;
}

static void test_value_sets_match_bitmaps(void **)
{
	srandom(1);
	for (int round = 0; round < 20000; round++) {
		const u128 base = round % 2 ? ~(u128)31 : 0;
		struct value_range ranges[2][4];
		struct value_set a, b, result;
		struct arena arena = {0};
		const uint32_t x = make_random_set(base, ranges[0], &a),
			       y = make_random_set(base, ranges[1], &b);

		assert_int_equal(to_bitmap(&a, base), x);
		assert_int_equal(a.count[IPV6], __builtin_popcount(x & ~(x << 1)));
		assert_int_equal(value_set_equal(&a, &b), x == y);
		assert_int_equal(value_set_overlaps(&a, &b), (x & y) != 0);
		assert_int_equal(value_set_covers(&a, &b), (x & y) == y);
		assert_true(value_set_union(&arena, &a, &b, &result));
		assert_int_equal(to_bitmap(&result, base), x | y);
		arena_free(&arena);
	}
}

static void test_ranges_split_into_prefixes(void **)
{
	assert_int_equal(range_get_first_prefix((struct value_range){0, ~(u128)0}, 128), 0);
	assert_int_equal(range_get_first_prefix((struct value_range){1, ~(u128)0}, 128), 128);
	assert_int_equal(range_get_first_prefix((struct value_range){0, ~(u128)1}, 128), 1);
	assert_int_equal(range_get_first_prefix((struct value_range){0, UINT32_MAX}, 32), 0);
	assert_int_equal(range_get_first_prefix((struct value_range){1024, 65535}, 16), 6);
	assert_int_equal(range_get_first_prefix((struct value_range){1024, 1030}, 16), 14);
}

static void test_parses_prefixes(void **)
{
	static const char *const INVALID[] = {"",    "10.0.0.0/24,", "80",
					      "tcp", "10.0.0.1/24",  "::1..1.1.1.1"};
	struct arena arena = {0};
	struct value_set set;
	char text[100];
	FILE *out = fmemopen(text, sizeof(text), "w");

	assert_int_equal(literal_parse_prefixes("::1, 10.0.1.0/24,10.0.0.0/24,1.1.1.1..1.1.1.2",
						&arena, &set, NULL),
			 0);
	value_set_print(out, &set, FIELD_SRC_IP);
	fclose(out);
	assert_string_equal(text, "1.1.1.1..1.1.1.2, 10.0.0.0/23, ::1");
	assert_int_equal(literal_parse_prefixes("none", &arena, &set, NULL), 0);
	assert_int_equal(value_set_count_ranges(&set), 0);
	for (size_t i = 0; i < ARRAY_SIZE(INVALID); i++)
		assert_int_not_equal(literal_parse_prefixes(INVALID[i], &arena, &set, NULL), 0);
	arena_free(&arena);
}

static void test_parses_durations_and_sizes(void **)
{
	static const struct {
		int (*parse)(const char *, uint64_t *, struct trumpet_error *);
		const char *text;
		int64_t value; /* -1 if the text is invalid */
	} CASES[] = {
		{literal_parse_duration, "100us", 100000},
		{literal_parse_duration, " 1.1 s", 1100000000},
		{literal_parse_duration, "7d", 604800 * NS_PER_S},
		{literal_parse_duration, "0", 0},
		{literal_parse_duration, "5", -1},
		{literal_parse_duration, "5KB", -1},
		{literal_parse_duration, "-1s", -1},
		{literal_parse_duration, "1e9h", -1},
		{literal_parse_size, "256MB", 256000000},
		{literal_parse_size, "1GiB", 1 << 30},
		{literal_parse_size, "4096", 4096},
		{literal_parse_size, "1Mb", -1},
		{literal_parse_size, "1s", -1},
		{literal_parse_size, "1e30", -1},
	};
	for (size_t i = 0; i < ARRAY_SIZE(CASES); i++) {
		uint64_t value;
		assert_int_equal(CASES[i].parse(CASES[i].text, &value, NULL) ? UINT64_MAX : value,
				 CASES[i].value);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_value_sets_match_bitmaps),
		cmocka_unit_test(test_ranges_split_into_prefixes),
		cmocka_unit_test(test_parses_prefixes),
		cmocka_unit_test(test_parses_durations_and_sizes),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
