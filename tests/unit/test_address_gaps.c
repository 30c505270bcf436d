/* The gap that an address's removal opens must outlive the controller that received it. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "simulation.h"

struct report_counts {
	uint64_t from_ns, until_ns; /* of the windows to count */
	uint32_t total, partial;
};

static void on_firing(void *user, const struct event_def *, const struct trumpet_firing *firing)
{
	struct report_counts *counts = ((struct simulation *)user)->user;

	if (firing->start_ns < counts->from_ns || firing->start_ns >= counts->until_ns)
		return;
	counts->total++;
	counts->partial += firing->partial;
}

static void run_for(struct simulation *sim, uint64_t duration_ms)
{
	for (uint64_t step = 0; step < duration_ms / 10; step++)
		simulation_step(sim, 10 * NS_PER_MS);
}

/* Gives the host the first `count` of its three addresses. */
static void set_addresses(struct simulation *sim, uint8_t host, size_t count)
{
	struct trumpet_address addresses[3];

	for (size_t i = 0; i < count; i++)
		addresses[i] = (struct trumpet_address){
			.ip = {10, 0, host, i + 1}, .ip_version = 4, .prefix_length = 32};
	simulated_host_set_addresses(&sim->hosts[host], addresses, count);
}

/* Returns the reports of 500 ms in which the controller is down and the first removal has a map. */
static struct report_counts run_removals(bool removes_second)
{
	static const char source[] = "event e show count() every 100ms";
	struct simulation *sim = simulation_new(2, 1, TRAFFIC_START_NS);
	struct report_counts counts = {0};
	struct event_file file;

	assert_false(event_file_parse(source, strlen(source), "test", &file, NULL));
	sim->user = &counts;
	sim->callbacks.on_firing = on_firing;
	simulation_start_controller(sim);
	/* Each map leads the fastest clock, so the second removal waits about a second for its own.
	 */
	sim->hosts[0].clock_error_ns = 900 * NS_PER_MS;
	for (uint8_t host = 0; host < 2; host++) {
		set_addresses(sim, host, 3);
		simulated_host_start(&sim->hosts[host]);
	}
	assert_false(controller_add_event(sim->controller, file.events[0], 0, NULL));
	run_for(sim, 5000);
	set_addresses(sim, 1, 2);
	run_for(sim, 50);
	set_addresses(sim, 1, removes_second ? 1 : 2);
	run_for(sim, 850);
	simulation_kill_controller(sim);
	run_for(sim, 400);
	counts.from_ns = round_down(sim->now_ns, 100 * NS_PER_MS);
	counts.until_ns = counts.from_ns + 500 * NS_PER_MS;
	run_for(sim, 1000);
	simulation_start_controller(sim);
	assert_false(controller_add_event(sim->controller, file.events[0], counts.from_ns, NULL));
	run_for(sim, 5000);
	simulation_free(sim);
	event_file_free(&file);
	return counts;
}

static void test_gap_of_an_unpublished_removal_survives_a_restart(void **)
{
	const struct report_counts without = run_removals(false), with = run_removals(true);

	assert_int_equal(without.total, 5);
	assert_int_equal(without.partial, 0);
	assert_int_equal(with.total, 5);
	assert_int_equal(with.partial, 5);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_gap_of_an_unpublished_removal_survives_a_restart)};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
