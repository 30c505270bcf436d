/* The maxima of named values against a list of all firings, and the series of templates. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <math.h>

#include "app/export/series.h"
#include "app/synthetic/traffic.h"

constexpr uint64_t START_NS = 1800000000 * NS_PER_S;
enum { FIRING_COUNT = 2000, WINDOW_MS = 10 };

/* A set of series lasts as long as the process, so the leak checker must still reach each. */
static struct series *volatile all_series[3];

static struct trumpet_firing make_firing(const char *event, uint64_t end_ns, uint32_t interval_ms,
					 const double *value)
{
	static const char *const names[] = {"level"};

	return (struct trumpet_firing){.event = event,
				       .start_ns = end_ns - interval_ms * NS_PER_MS,
				       .interval_ms = interval_ms,
				       .value_count = 1,
				       .value_names = names,
				       .values = value};
}

static void record_value(struct series *series, const char *event, uint64_t end_ns,
			 uint32_t interval_ms, double value)
{
	const struct trumpet_firing firing = make_firing(event, end_ns, interval_ms, &value);

	series_record_firing(series, &firing);
}

/* Returns the number that follows `sample` in the metrics, or -INFINITY if it is absent. */
static double scrape_sample(struct series *series, uint64_t now_ns, const char *sample)
{
	SCOPED_BUFFER out = {0};

	series_put_metrics(series, &out, now_ns);

	const char *line = strstr(buffer_cstr(&out), sample);

	return line ? strtod(line + strlen(sample), NULL) : -INFINITY;
}

#define MAXIMUM_SAMPLE "trumpet_value_max{event=\"e\",name=\"level\"} "

static void test_maximum_covers_the_last_minute(void **)
{
	struct series *series = all_series[0] = series_new(0);
	uint64_t ends_ns[FIRING_COUNT], now_ns = START_NS, state = 1;
	double values[FIRING_COUNT];

	for (size_t i = 0; i < FIRING_COUNT; i++) {
		const bool is_late = !random_below(&state, 10);
		double within_60s = -INFINITY, within_65s = -INFINITY;

		ends_ns[i] = now_ns - (is_late ? random_below(&state, 100 * NS_PER_S) : 0);
		values[i] =
			random_below(&state, 20) ? (double)random_below(&state, 1000) - 800 : NAN;
		record_value(series, "e", ends_ns[i], WINDOW_MS, values[i]);
		now_ns += random_below(&state, (random_below(&state, 20) ? 8 : 100) * NS_PER_S);
		for (size_t j = 0; j <= i; j++) {
			if (ends_ns[j] + 60 * NS_PER_S >= now_ns)
				within_60s = fmax(within_60s, values[j]);
			if (ends_ns[j] + 65 * NS_PER_S >= now_ns)
				within_65s = fmax(within_65s, values[j]);
		}

		const double maximum = scrape_sample(series, now_ns, MAXIMUM_SAMPLE);

		assert_true(within_60s <= maximum && maximum <= within_65s);
	}
}

static void test_maximum_of_a_long_window_lasts_until_the_next(void **)
{
	struct series *series = all_series[1] = series_new(0);

	record_value(series, "e", START_NS, 300000, 7);
	assert_true(scrape_sample(series, START_NS + 299 * NS_PER_S, MAXIMUM_SAMPLE) == 7);
	assert_true(isinf(scrape_sample(series, START_NS + 310 * NS_PER_S, MAXIMUM_SAMPLE)));
}

static void test_instances_count_as_their_template(void **)
{
	struct series *series = all_series[2] = series_new(0);
	static const char *const names[] = {"e.1", "e.23", "e.x", "other.1"};

	series_add_template(series, "e");
	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		const double value = (double)i;
		const struct trumpet_firing firing =
			make_firing(names[i], START_NS, WINDOW_MS, &value);

		series_record_firing(series, &firing);
		series_record_incident(
			series, &(struct trumpet_incident){.open = true, .latest = &firing}, false);
	}
	assert_true(scrape_sample(series, START_NS, MAXIMUM_SAMPLE) == 1);
	assert_true(scrape_sample(series, START_NS, "trumpet_open_incidents{event=\"e\"} ") == 2);
	assert_true(scrape_sample(series, START_NS, "trumpet_firings_total{event=\"e\"} ") == 2);
	assert_true(scrape_sample(series, START_NS, "trumpet_firings_total{event=\"e.x\"} ") == 1);
	assert_true(scrape_sample(series, START_NS, "trumpet_firings_total{event=\"other.1\"} ") ==
		    1);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_maximum_covers_the_last_minute),
		cmocka_unit_test(test_maximum_of_a_long_window_lasts_until_the_next),
		cmocka_unit_test(test_instances_count_as_their_template),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
