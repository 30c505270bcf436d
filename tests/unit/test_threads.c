/* The public API from many threads at once. CI also runs this under ThreadSanitizer. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "app/synthetic/traffic.h"
#include "util/counter_ids.h"

enum { THREAD_COUNT = 3, OPENS_PER_THREAD = 4, PACKETS_PER_OPEN = 5000 };

static struct trumpet *monitor;
static _Atomic uint64_t clock_ns = TRAFFIC_START_NS;
static atomic_uint running_count = THREAD_COUNT;
static double packet_count, long_window_count;

static void on_firing(const struct trumpet_firing *firing, void *)
{
	packet_count += strcmp(firing->event, "all") ? 0 : firing->values[0];
	long_window_count += strcmp(firing->event, "flows") ? 0 : firing->values[0];
}

/* All threads replay the same connections, so flows migrate and ACKs arrive on other cores. */
static void *poll_packets(void *unused)
{
	struct traffic *traffic =
		traffic_open(&(struct traffic_options){.flow_count = 50, .acks = true});
	uint8_t bytes[FRAME_CAPACITY];

	for (int round = 0; round < OPENS_PER_THREAD; round++) {
		struct trumpet_core *core;

		if (!traffic || trumpet_core_open(monitor, &core, NULL))
			abort();
		for (int i = 0; i < PACKETS_PER_OPEN; i++) {
			const uint32_t length = traffic_next(traffic, bytes);
			const uint64_t now_ns =
				atomic_fetch_add_explicit(&clock_ns, 300, memory_order_relaxed);

			trumpet_observe_frames(
				core,
				&(struct trumpet_frame){bytes, now_ns, length, .length = length},
				1);
			trumpet_sweep(core, now_ns, 5000);
			if (i % 1000 == 999) {
				trumpet_core_pause(core);
				usleep(1000);
			}
		}
		trumpet_core_close(core);
	}
	free(traffic);
	running_count--;
	return unused;
}

static void test_no_packet_is_lost_while_cores_and_events_change(void **)
{
	const struct trumpet_options options = {
		.size = sizeof(options),
		.events = "event all show count(), max(rtt) every 1ms then record\n"
			  "event flows show count() per 5tuple every 50ms",
		.on_firing = on_firing,
		.core_memory = 8 << 20};
	struct trumpet_counter counters[COUNTER_COUNT];
	pthread_t threads[THREAD_COUNT];

	assert_int_equal(trumpet_open(&options, &monitor, NULL), 0);
	for (size_t i = 0; i < THREAD_COUNT; i++)
		assert_int_equal(pthread_create(&threads[i], NULL, poll_packets, NULL), 0);
	while (running_count) {
		assert_int_equal(trumpet_add_events(monitor,
						    "event other show ack per 5tuple every 2ms",
						    NULL, NULL),
				 0);
		usleep(500);
		trumpet_counters(monitor, counters, COUNTER_COUNT);
		assert_int_equal(trumpet_remove_event(monitor, "other", NULL), 0);
	}
	for (size_t i = 0; i < THREAD_COUNT; i++)
		pthread_join(threads[i], NULL);
	trumpet_counters(monitor, counters, COUNTER_COUNT);
	trumpet_close(monitor);
	assert_int_equal(counters[COUNTER_PACKETS].value,
			 THREAD_COUNT * OPENS_PER_THREAD * PACKETS_PER_OPEN);
	assert_int_equal(packet_count, THREAD_COUNT * OPENS_PER_THREAD * PACKETS_PER_OPEN);
	assert_int_equal(long_window_count, packet_count);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_no_packet_is_lost_while_cores_and_events_change),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
