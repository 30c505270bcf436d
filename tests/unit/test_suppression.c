/* Counts the rows that reach the controller. tests/test_screening.py checks the firings. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "language/literal.h"
#include "simulation.h"

enum { HOST_COUNT = 2, SOURCE_COUNT = 5, WINDOW_COUNT = 10, STEPS_PER_WINDOW = 10 };

static void run_windows(struct simulation *sim, int window_count, bool has_traffic)
{
	for (int step = 0; step < window_count * STEPS_PER_WINDOW; step++) {
		for (uint32_t host = 0; has_traffic && host < HOST_COUNT; host++) {
			const struct flow_key key = {0xc0000200 + step % SOURCE_COUNT,
						     0x0a000001 + host, 1, 2,
						     .protocol = IPPROTO_UDP};
			uint8_t bytes[FRAME_CAPACITY];
			const uint32_t length =
				frame_write(bytes, &key, (struct tcp_fields){0}, FRAME_PLAIN);

			trumpet_observe_frames(sim->hosts[host].core,
					       &(struct trumpet_frame){bytes, sim->now_ns, length,
								       .length = length},
					       1);
		}
		simulation_step(sim, 10 * NS_PER_MS);
	}
}

/* In each window, each host gets two packets from each source. */
static uint64_t count_reported_rows(const char *clauses)
{
	struct simulation *sim = simulation_new(HOST_COUNT, 1, TRAFFIC_START_NS);
	SCOPED_BUFFER source = {0};
	struct arena arena = {0};
	struct event_file file;

	simulation_start_controller(sim);
	for (uint32_t host = 0; host < HOST_COUNT; host++) {
		assert_false(literal_parse_prefixes(host ? "10.0.0.2" : "10.0.0.1", &arena,
						    &sim->hosts[host].owned, NULL));
		simulated_host_start(&sim->hosts[host]);
	}
	run_windows(sim, 5, false);
	buffer_printf(&source, "event e %s every 100ms", clauses);
	assert_false(event_file_parse(source.bytes.items, source.bytes.count, "test", &file, NULL));
	assert_false(controller_add_event(sim->controller, file.events[0], 0, NULL));
	run_windows(sim, 15, false);
	run_windows(sim, WINDOW_COUNT, true);
	run_windows(sim, 5, false);

	const uint64_t row_count = controller_get_counters(sim->controller)[CONTROLLER_REPORTS];

	simulation_free(sim);
	event_file_free(&file);
	arena_free(&arena);
	return row_count;
}

static void test_hosts_send_only_groups_that_may_fire(void **)
{
	static const struct {
		const char *clauses;
		uint64_t rows_per_host_and_window;
	} cases[] = {
		{"when count() > 100 show distinct(srcIP)", 0},
		{"when count() > 19 show distinct(srcIP)", SOURCE_COUNT},
		{"when distinct(srcIP) > 20 per dstPort", 0},
		{"when p99(volume) > 1KB and count() > 1 per srcIP", 0},
		{"when stddev(volume) > 1B per dstIP", 0},
		{"when stddev(volume) < 1B per dstIP", 1},
		{"when count() = 0 and prev(count()) > 2 per 5tuple", 0},
		{"when count() = 0 and prev(count()) > 1 per 5tuple", SOURCE_COUNT},
		{"when stddev(volume) > 1B per srcIP", SOURCE_COUNT},
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		const uint64_t row_count = count_reported_rows(cases[i].clauses);

		if (row_count != cases[i].rows_per_host_and_window * HOST_COUNT * WINDOW_COUNT)
			fail_msg("`%s` sent %d rows", cases[i].clauses, (int)row_count);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_hosts_send_only_groups_that_may_fire)};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
