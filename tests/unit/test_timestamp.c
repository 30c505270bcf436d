/* Times on the command line and in the API. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "app/cli/timestamp.h"

constexpr uint64_t NOW_MS = 1799506800000; /* 2027-01-09T15:00:00Z */

static uint64_t parse_ms(const char *text)
{
	struct trumpet_error error;
	uint64_t time_ms = 0;

	if (timestamp_parse_ms(text, NOW_MS * NS_PER_MS, &time_ms, &error))
		fail_msg("%s", error.message);
	return time_ms;
}

static void test_accepts_each_form(void **)
{
	static const struct {
		const char *text;
		int64_t offset_ms;
	} CASES[] = {
		{"2027-01-09T15:00:00Z", 0},
		{"2027-01-09t15:00:00z", 0},
		{"2027-01-10T00:00:00+09:00", 0},
		{"2027-01-10T00:00:00 09:00", 0},
		{"2027-01-09 11:30:00-03:30", 0},
		{"2027-01-09T16:00+0100", 0},
		{"2027-01-09T15:00:00-00:00", 0},
		{"2027-01-09T14:59:60Z", 0},
		{"2027-01-09 15:00", 0},
		{"2027-01-09T16:00:00.25+01:00", 250},
		{"2027-01-09", -15 * 3600000},
		{"2027-01-09T15:00:00.123500000001", 124},
		{"2h", -2 * 3600000},
		{"1970-01-01T00:00:00+09:00", -(int64_t)NOW_MS},
	};

	for (size_t i = 0; i < ARRAY_SIZE(CASES); i++)
		assert_int_equal(parse_ms(CASES[i].text), NOW_MS + CASES[i].offset_ms);
}

static void test_rejects_invalid_times(void **)
{
	static const char *const CASES[] = {
		"2027-02-30",
		"2027-02-29",
		"2100-02-29",
		"2027-04-31T00:00:00Z",
		"2027-13-01",
		"27-01-09",
		"2027-01-09T",
		"2027-01-09T24:00",
		"2027-01-09T15:00:61",
		"2027-01-09T15:00:00.",
		"2027-01-09T15:00:00.5e-1",
		"2027-01-09T15:00:00+24:00",
		"2027-01-09T15:00:00+09:60",
		"2027-01-09T15:00:00+",
		"2027-01-09T15:00:00+09",
		"2027-01-09T15:00:00+09:00Z",
		"",
	};
	uint64_t time_ms;

	for (size_t i = 0; i < ARRAY_SIZE(CASES); i++)
		if (timestamp_parse_ms(CASES[i], 0, &time_ms, NULL) != -EINVAL)
			fail_msg("'%s' was accepted", CASES[i]);
}

static void test_inverts_strftime_and_survives_mutations(void **)
{
	static const char ALPHABET[] = "0123456789-+:.TZ ";

	srandom(1);
	for (int i = 0; i < 20000; i++) {
		const long offset_minutes = random() % 2879 - 1439;
		const time_t utc = 86400 + 2 * random(), local = utc + 60 * offset_minutes;
		uint64_t time_ms;
		struct tm parts;
		char text[64];
		const size_t size = strftime(text, sizeof(text), "%FT%T", gmtime_r(&local, &parts));

		snprintf(text + size, sizeof(text) - size, "%c%02ld:%02ld",
			 offset_minutes < 0 ? '-' : '+', labs(offset_minutes) / 60,
			 labs(offset_minutes) % 60);
		assert_int_equal(parse_ms(text), utc * 1000);

		text[random() % 25] = ALPHABET[random() % sizeof(ALPHABET)];
		const int rc = timestamp_parse_ms(text, 0, &time_ms, NULL);
		assert_true(rc == 0 || rc == -EINVAL);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_accepts_each_form),
		cmocka_unit_test(test_rejects_invalid_times),
		cmocka_unit_test(test_inverts_strftime_and_survives_mutations),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
