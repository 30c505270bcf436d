/* Events that share rollups and long accumulators must fire as each does alone, with neither. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>

#include <cmocka.h>

#include "app/synthetic/traffic.h"
#include "host/local_events.h"
#include "host/rollup.h"

enum { EVENT_COUNT = 14, TEXT_SIZE = 256, SEED_COUNT = 12, BURST_COUNT = 400, BURST_SIZE = 32 };

struct scenario {
	uint64_t seed;
	size_t group_memory;
	bool steps_back; /* some packets have earlier times */
	bool commits;	 /* the plan changes within windows */
	char events[EVENT_COUNT][TEXT_SIZE];
};

struct outcome {
	uint64_t digests[EVENT_COUNT + 1], firing_count; /* a digest ignores the order of firings */
	size_t rollup_count, partial_count;
	bool has_long_tier;
};

static void on_firing(const struct trumpet_firing *firing, void *user)
{
	struct outcome *outcome = user;
	const struct flow_key key = key_from_group(&firing->group);
	uint64_t hash = key_hash(&key, firing->start_ns);

	for (uint32_t i = 0; i < firing->value_count; i++)
		hash = hash_pair(hash, isnan(firing->values[i])
					       ? 1
					       : hash_bytes(&firing->values[i], sizeof(double)));
	outcome->digests[*firing->event - 'a'] += hash;
	outcome->firing_count++;
	outcome->partial_count += firing->partial;
}

static void add_event(struct local_events *local, const char *text)
{
	struct event_file file;

	assert_int_equal(event_file_parse(text, strlen(text), "test", &file, NULL), 0);
	assert_int_equal(local_events_add(local, &file, NULL), 0);
	event_file_free(&file);
}

static void generate_events(struct scenario *scenario)
{
	/* The first groupings, without a sketch, fit in a memory limit where a rollup does not. */
	static const char *const keys[] = {
		"",	     "per protocol",	 "per srcIP/22", "per dstIP/22",
		"per dstIP", "per srcIP, dstIP", "per 5tuple"};
	static const char *const intervals[] = {"1ms", "10ms", "30ms", "100ms", "250ms", "1s"};
	static const char *const bodies[] = {
		"show count(), sum(volume)",
		"when sum(volume) > 300B",
		"when count() >= 3 show max(payload)",
		"show min(volume), stddev(volume)",
		"show count(is_lost), avg(rtt)",

		"where syn show count()",
		"when max(rwnd) > 0",
		"show sum(volume / 8)",
		"when count() > 7 or sum(payload) > 30B or max(iat) > 150ms",
		"show p50(volume)"};
	uint64_t random = scenario->seed;

	for (int i = 0; i < EVENT_COUNT; i++)
		snprintf(scenario->events[i], TEXT_SIZE, "event %c %s %s every %s\n", 'a' + i,
			 bodies[random_below(&random,
					     ARRAY_SIZE(bodies) - !!scenario->group_memory)],
			 keys[random_below(&random, scenario->group_memory ? 4 : ARRAY_SIZE(keys))],
			 i ? intervals[random_below(&random, ARRAY_SIZE(intervals))] : "1ms");
	if (!scenario->group_memory)
		snprintf(
			scenario->events[1], TEXT_SIZE,
			"event b when distinct(srcPort) >= 2 and count() >= 3 per dstIP every %s\n",
			intervals[scenario->seed % ARRAY_SIZE(intervals)]);
}

/* Replays the scenario's traffic with its events in [first, end). */
static void replay(const struct scenario *scenario, int first, int end, struct outcome *outcome)
{
	struct host *host = host_new(&(struct host_settings){.core_memory = 8 << 20,
							     .group_memory = scenario->group_memory,
							     .replay = true,
							     .lazy_paging = true});
	struct local_events *local = local_events_new(
		host, &(struct trumpet_options){.on_firing = on_firing, .user = outcome}, "test");
	struct traffic *traffic = traffic_open(
		&(struct traffic_options){scenario->seed, .flow_count = 700, .packets_per_flow = 20,
					  .loss_ratio = 0.05, .acks = true});
	struct trumpet_core *core = host_create_core(host);
	uint64_t random = scenario->seed, now_ns = TRAFFIC_START_NS;

	for (int i = first; i < end; i++) {
		char text[3 * TEXT_SIZE];

		/* An event that shares its table with a copy gets all rows, and so no log. */
		snprintf(text, sizeof(text), end - first > 1 ? "%s" : "%sevent %c %s",
			 scenario->events[i], 'a' + EVENT_COUNT,
			 scenario->events[i] + strlen("event a "));
		add_event(local, text);
	}
	outcome->rollup_count += host->version->rollups.entries.count;
	outcome->has_long_tier |= host->version->plan.long_epoch_ns > host->version->plan.epoch_ns;
	assert_int_equal(host_open_core(host, core, NULL), 0);
	for (int burst = 0; burst < BURST_COUNT; burst++) {
		uint8_t bytes[BURST_SIZE][FRAME_CAPACITY];
		struct trumpet_frame frames[BURST_SIZE];

		for (int i = 0; i < BURST_SIZE; i++) {
			const uint32_t length = traffic_next(traffic, bytes[i]);
			const bool is_late =
				scenario->steps_back && burst && !random_below(&random, 100);

			now_ns += is_late ? 0
					  : 1 + random_below(&random,
							     i ? 5 * NS_PER_US : 6 * NS_PER_MS);
			frames[i] = (struct trumpet_frame){
				bytes[i], now_ns - is_late * random_below(&random, 40 * NS_PER_MS),
				length, .length = length};
		}
		trumpet_observe_frames(core, frames, BURST_SIZE);
		if (scenario->commits && !random_below(&random, 100))
			assert_int_equal(host_commit(host, 0), 0);
	}
	host_finish(host);
	free(traffic);
	local_events_free(local);
	host_free(host);
}

static void assert_same_as_alone(struct scenario scenario)
{
	struct outcome together = {0}, alone = {0};

	for (scenario.seed = 1; scenario.seed <= SEED_COUNT; scenario.seed++) {
		generate_events(&scenario);
		replay(&scenario, 0, EVENT_COUNT, &together);
		for (int i = 0; i < EVENT_COUNT; i++) {
			replay(&scenario, i, i + 1, &alone);
			if (together.digests[i] != alone.digests[i])
				fail_msg("seed %d: %s", (int)scenario.seed, scenario.events[i]);
		}
	}
	assert_true(together.rollup_count >= SEED_COUNT / 2 && together.has_long_tier);
	assert_true(scenario.steps_back || together.partial_count + alone.partial_count == 0);
	assert_true(alone.firing_count > 0 && !alone.rollup_count && !alone.has_long_tier);
}

static void test_events_fire_as_alone(void **)
{
	assert_same_as_alone((struct scenario){0});
}

static void test_plan_changes_lose_no_row(void **)
{
	assert_same_as_alone((struct scenario){.commits = true});
}

static void test_late_packets_reach_the_same_windows(void **)
{
	assert_same_as_alone((struct scenario){.steps_back = true});
}

static void test_full_rollups_lose_no_row(void **)
{
	assert_same_as_alone((struct scenario){.group_memory = 40 << 10});
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_events_fire_as_alone),
		cmocka_unit_test(test_plan_changes_lose_no_row),
		cmocka_unit_test(test_late_packets_reach_the_same_windows),
		cmocka_unit_test(test_full_rollups_lose_no_row),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
