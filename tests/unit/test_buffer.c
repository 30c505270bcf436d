/* The buffer's formatters of numbers, times, addresses and strings, against libc and jansson. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <arpa/inet.h>
#include <cmocka.h>
#include <jansson.h>
#include <math.h>
#include <time.h>

#include "app/output/table.h"

static struct buffer buffer;

static const char *pop_string(void)
{
	const char *string = buffer_cstr(&buffer);

	buffer_clear(&buffer);
	return string;
}

static uint64_t random_u64(void)
{
	return (uint64_t)mrand48() << 32 | (uint32_t)mrand48();
}

static size_t count_significant_digits(const char *number)
{
	size_t count = 0;

	for (number += strspn(number, "-0."); *number && *number != 'e'; number++)
		count += *number != '.';
	return count;
}

static void check_shortest(double value)
{
	char shorter[400];

	buffer_put_double(&buffer, value);

	const char *printed = pop_string();
	const size_t digits = count_significant_digits(printed);

	assert_true(strtod(printed, NULL) == value);
	if (value != floor(value) && digits > 1) {
		snprintf(shorter, sizeof(shorter), "%.*g", (int)digits - 1, value);
		assert_true(strtod(shorter, NULL) != value);
	}
}

static void test_doubles_round_trip_and_are_shortest(void **)
{
	for (int i = 0; i < 20000; i++) {
		check_shortest(ldexp((double)(int64_t)random_u64(), (int)(lrand48() % 200) - 160));
		check_shortest((double)(lrand48() % 100000) / 1e6);
	}
	for (int exponent = -80; exponent < 80; exponent++) {
		check_shortest(ldexp(1, exponent));
		check_shortest(nextafter(ldexp(1, exponent), 0));
	}
	buffer_put_double(&buffer, NAN);
	assert_string_equal(pop_string(), "null");
	buffer_put_double(&buffer, 130500);
	assert_string_equal(pop_string(), "130500");
}

static void test_human_readable_values(void **)
{
	buffer_put_rounded(&buffer, 0.000213456789, 3);
	assert_string_equal(pop_string(), "0.000213");
	buffer_put_rounded(&buffer, 1234567.8, 3);
	assert_string_equal(pop_string(), "1234568");
	buffer_put_count(&buffer, 1002003);
	assert_string_equal(pop_string(), "1,002,003");
	buffer_put_duration(&buffer, 1500 * NS_PER_MS);
	assert_string_equal(pop_string(), "1.5s");
}

static void test_times_match_strftime(void **)
{
	for (int i = 0; i < 2000; i++) {
		const uint64_t ns = i % 2 ? random_u64() : (1700000000 + i) * NS_PER_S + 999999999;
		const time_t seconds = (time_t)(ns / NS_PER_S);
		char expected[64];
		const size_t size = strftime(expected, 32, "%FT%T", gmtime(&seconds));

		snprintf(expected + size, 32, ".%03uZ", (unsigned)(ns / NS_PER_MS % 1000));
		buffer_put_time(&buffer, ns);
		assert_string_equal(pop_string(), expected);
	}
}

static void test_addresses_match_inet_ntop(void **)
{
	for (int i = 0; i < 5000; i++) {
		const unsigned version = i % 4 ? 6 : 4;
		char expected[INET6_ADDRSTRLEN];
		uint16_t groups[8];

		for (int j = 0; j < 8; j++)
			groups[j] = lrand48() % 2 ? 0 : htons(lrand48() % 65536 >> lrand48() % 16);
		inet_ntop(version == 6 ? AF_INET6 : AF_INET, groups, expected, sizeof(expected));
		buffer_put_prefix(&buffer, version, (const uint8_t *)groups, 128);

		const char *printed = pop_string();

		/* glibc still writes IPv4-compatible addresses with dots; RFC 4291 retired them. */
		if (version == 4 || !strchr(expected, '.'))
			assert_string_equal(printed, expected);
	}
}

static void test_any_bytes_give_valid_json_string(void **)
{
	static const char alphabet[] =
		"a\"\\\n\x1b\x7f\xc2\x9b\xc3\xa9\xe2\x82\xac\xed\xa0\xf0\xff";

	for (int i = 0; i < 20000; i++) {
		char string[6] = "";

		for (int j = lrand48() % 6; j--;)
			string[j] = alphabet[lrand48() % (sizeof(alphabet) - 1)];
		buffer_put_json(&buffer, string);

		json_t *parsed = json_loads(pop_string(), JSON_DECODE_ANY, NULL);
		json_t *valid = json_string(string);

		assert_non_null(parsed);
		if (valid)
			assert_true(json_equal(parsed, valid));
		json_decref(parsed);
		json_decref(valid);
	}
	buffer_put_escaped(&buffer, "a\x1b[2J\xc2\x9b\xc3\xa9\xff");
	assert_string_equal(pop_string(), "a\\x1b[2J\\xc2\\x9b\xc3\xa9\\xff");
}

static void test_table_columns_only_widen(void **)
{
	static const char *const headings[] = {"NAME", "N", "NOTE", NULL};
	static const char *const cells[] = {"a", "100", "", "longer", "2", "x"};
	struct table table = {.headings = headings, .right_aligned = 1 << 1};

	for (size_t i = 0; i < ARRAY_SIZE(cells); i++) {
		buffer_puts(&table.cells, cells[i]);
		buffer_puts(&table.cells, "\t");
		if (i % 3 == 2)
			table_render(&table, &buffer);
	}
	assert_string_equal(pop_string(), "NAME    N  NOTE\n"
					  "a     100\n"
					  "longer    2  x\n");
	buffer_free(&table.cells);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_doubles_round_trip_and_are_shortest),
		cmocka_unit_test(test_human_readable_values),
		cmocka_unit_test(test_times_match_strftime),
		cmocka_unit_test(test_addresses_match_inet_ntop),
		cmocka_unit_test(test_any_bytes_give_valid_json_string),
		cmocka_unit_test(test_table_columns_only_widen),
	};

	srand48(1);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
