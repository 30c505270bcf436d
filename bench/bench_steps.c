/* How long sweep steps and bursts take, with a million flows and while events are installed. */
#include <pthread.h>
#include <stdio.h>

#include "app/synthetic/traffic.h"
#include "util/buffer.h"
#include "util/clock.h"

enum {
	BURST_SIZE = 32,
	BURST_COUNT = 200000,
	BUDGET_NS = 5000,
	GAP_NS = 250,
	INSTALL_COUNT = 10000
};

static void *install_events(void *monitor)
{
	struct buffer events = {0};

	for (unsigned i = 0; i < INSTALL_COUNT; i++)
		buffer_printf(&events,
			      "event e%u where dstIP = 10.4.%u.%u/30 when count() > 1000000\n", i,
			      i / 64, i % 64 * 4);
	if (trumpet_add_events(monitor, buffer_cstr(&events), NULL, NULL))
		abort();
	buffer_free(&events);
	return NULL;
}

static int compare_times(const void *a, const void *b)
{
	return COMPARE(*(const uint64_t *)a, *(const uint64_t *)b);
}

static void print_quantiles(uint64_t *times)
{
	static const size_t per_mille[] = {500, 990, 999};

	qsort(times, BURST_COUNT, sizeof(*times), compare_times);
	for (size_t i = 0; i < ARRAY_SIZE(per_mille); i++) {
		const size_t rank = BURST_COUNT / 1000 * per_mille[i];
		printf(" %8.2f", (double)times[rank] / 1e3);
	}
}

static void run_case(const char *name, const char *events, bool is_installing)
{
	static uint64_t steps[BURST_COUNT], bursts[BURST_COUNT];
	struct traffic *traffic = traffic_open(&(struct traffic_options){.flow_count = 1000000});
	uint8_t bytes[BURST_SIZE][FRAME_CAPACITY];
	struct trumpet_frame frames[BURST_SIZE] = {0};
	struct trumpet_core *core;
	struct trumpet *monitor;
	pthread_t installer;
	uint64_t now_ns = TRAFFIC_START_NS;

	if (!traffic ||
	    trumpet_open(&(struct trumpet_options){.size = sizeof(struct trumpet_options),
						   .events = events},
			 &monitor, NULL) ||
	    trumpet_core_open(monitor, &core, NULL))
		abort();
	for (size_t round = 0; round < BURST_COUNT; round++) {
		for (size_t i = 0; i < BURST_SIZE; i++) {
			frames[i].data = bytes[i];
			frames[i].length = frames[i].captured = traffic_next(traffic, bytes[i]);
			frames[i].time_ns = now_ns += GAP_NS;
		}
		if (is_installing && round == BURST_COUNT / 2 &&
		    pthread_create(&installer, NULL, install_events, monitor))
			abort();

		const uint64_t start_ns = clock_get_ns(CLOCK_MONOTONIC);
		trumpet_observe_frames(core, frames, BURST_SIZE);
		const uint64_t observed_ns = clock_get_ns(CLOCK_MONOTONIC);
		trumpet_sweep(core, now_ns, BUDGET_NS);
		steps[round] = clock_get_ns(CLOCK_MONOTONIC) - observed_ns;
		bursts[round] = observed_ns - start_ns;
	}
	if (is_installing)
		pthread_join(installer, NULL);
	trumpet_close(monitor);
	free(traffic);
	printf("%-28s", name);
	print_quantiles(steps);
	print_quantiles(bursts);
	puts("");
}

int main(void)
{
	printf("%-28s %26s %26s\n%-28s%s%s\n", "", "sweep step, us", "burst of 32, us",
	       "a million flows", "      p50      p99    p99.9", "      p50      p99    p99.9");
	run_case("one trigger for them all", "event e when count() > 1000000", false);
	run_case("the same, per 5tuple", "event e when count() > 1000000 per 5tuple", false);
	run_case("installing 10,000 events", "event e when count() > 1000000", true);
	return EXIT_SUCCESS;
}
