/*
 * An inventory that changes 100 times a second, on several cores and on a simulated fleet. Each
 * version gives all destinations one `generation`, so a complete window has exactly one group.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "datapath/core.h"
#include "host/host_inventory.h"
#include "host/local_events.h"
#include "simulation.h"

#define EVENT "event e show count() per dst.generation every 100ms"

enum { SOURCE_COUNT = 3, WINDOW_MS = 100, CHANGE_INTERVAL_MS = 10 };
enum { FIRST_DESTINATION = 0x0a000001, FIRST_FILLER = 0x64000000, FILLER_COUNT = 30000 };

static struct {
	struct inventory *inventory;
	struct event_file events;
	unsigned generation;
	uint64_t complete_count, partial_count, change_count;
	unsigned latest_generation; /* in a complete window */
} state;

static void set_generation(uint32_t address, unsigned generation)
{
	const struct symbol *name = symbol_intern("generation", strlen("generation"));
	const struct inventory_prefix prefix = {{address, IPV4, INVENTORY_ANY_VNI}, 32};
	struct attribute_builder builder = {0};
	const struct attribute_set *set;
	char text[16];

	assert_false(
		attribute_builder_put_text(&builder, name, text, sprintf(text, "%u", generation)));
	assert_false(attribute_builder_finish(&builder, &set));
	assert_false(inventory_set(&state.inventory, &prefix, set));
	attribute_set_unref(set);
	symbol_unref(name);
}

static void advance_generation(uint32_t filler_count)
{
	state.generation++;
	for (uint32_t i = 0; i < SOURCE_COUNT; i++)
		set_generation(FIRST_DESTINATION + i, state.generation);
	for (uint32_t i = 0; i < filler_count; i++)
		set_generation(FIRST_FILLER + i, state.generation + i);
}

static void check_firing(const struct trumpet_firing *firing, void *)
{
	state.partial_count += firing->partial;
	if (firing->partial)
		return;
	assert_non_null(firing->keys[0].text);
	assert_int_equal(firing->values[0], SOURCE_COUNT * WINDOW_MS);

	const unsigned generation = strtoul(firing->keys[0].text, NULL, 10);

	assert_in_range(generation, state.latest_generation, state.generation);
	state.change_count += generation != state.latest_generation;
	state.latest_generation = generation;
	state.complete_count++;
}

static void observe_packet(struct trumpet_core *core, uint32_t index, uint64_t time_ns)
{
	const struct flow_key key = {0xc0000201, FIRST_DESTINATION + index, 1, 2,
				     .protocol = IPPROTO_UDP};
	uint8_t bytes[FRAME_CAPACITY];
	const uint32_t length = frame_write(bytes, &key, (struct tcp_fields){0}, FRAME_PLAIN);

	trumpet_observe_frames(
		core, &(struct trumpet_frame){bytes, time_ns, length, .length = length}, 1);
}

static int reset_state(void **)
{
	inventory_unref(state.inventory);
	if (state.events.count)
		event_file_free(&state.events);
	memset(&state, 0, sizeof(state));
	return 0;
}

static void parse_event(void)
{
	assert_false(event_file_parse(EVENT, strlen(EVENT), "test", &state.events, NULL));
}

static void test_cores_switch_at_one_window_boundary(void **)
{
	enum { DURATION_MS = 3000, PAUSE_MS = 1000 };
	struct host *host = host_new(&(struct host_settings){.core_memory = MIN_CORE_MEMORY});
	struct local_events *local =
		local_events_new(host, &(struct trumpet_options){.on_firing = check_firing}, "h");
	struct trumpet_core *cores[SOURCE_COUNT];

	parse_event();
	assert_false(local_events_add(local, &state.events, NULL));
	for (size_t i = 0; i < SOURCE_COUNT; i++)
		assert_false(host_open_core(host, cores[i] = host_create_core(host), NULL));
	for (uint64_t ms = 0; ms < DURATION_MS; ms++) {
		/* The last core misses several versions, while the first has its packets. */
		const bool is_paused = ms / PAUSE_MS == 1;

		if (ms % CHANGE_INTERVAL_MS == 0) {
			advance_generation(0);
			assert_false(host_set_own_inventory(host, state.inventory));
		}
		if (ms == PAUSE_MS)
			trumpet_core_pause(cores[SOURCE_COUNT - 1]);
		for (uint32_t i = 0; i < SOURCE_COUNT; i++)
			observe_packet(cores[is_paused ? i % (SOURCE_COUNT - 1) : i], i,
				       TRAFFIC_START_NS + ms * NS_PER_MS);
		host_gather(host);
	}
	assert_int_equal(state.partial_count, 0);
	assert_int_equal(state.complete_count, DURATION_MS / WINDOW_MS - 1);
	assert_in_range(state.change_count, 9, 13);
	local_events_free(local);
	host_free(host);
}

/* A fleet */

static void on_firing(void *, const struct event_def *, const struct trumpet_firing *firing)
{
	check_firing(firing, NULL);
}

static void run_fleet(struct simulation *sim, uint64_t duration_ms, bool has_changes)
{
	for (uint64_t ms = 0; ms < duration_ms; ms++) {
		if (has_changes && ms % CHANGE_INTERVAL_MS == 0) {
			advance_generation(0);
			controller_set_inventory(sim->controller, state.inventory);
			sim->controller_due_ns = 0;
		}
		for (uint32_t i = 0; i < SOURCE_COUNT; i++)
			if (sim->hosts[i].monitor)
				observe_packet(sim->hosts[i].core, i, sim->now_ns);
		simulation_step(sim, NS_PER_MS);
	}
}

static void start_controller(struct simulation *sim, uint64_t resume_ns)
{
	sim->settings.inventory = state.inventory;
	simulation_start_controller(sim);
	assert_false(
		controller_add_event(sim->controller, state.events.events[0], resume_ns, NULL));
}

/* Returns once the hosts have a large inventory, and resets the counts. */
static struct simulation *start_fleet(uint64_t seed, uint32_t filler_count)
{
	struct simulation *sim = simulation_new(SOURCE_COUNT, seed, TRAFFIC_START_NS);

	sim->callbacks.on_firing = on_firing;
	parse_event();
	advance_generation(filler_count);
	start_controller(sim, 0);
	for (size_t i = 0; i < SOURCE_COUNT; i++)
		simulated_host_start(&sim->hosts[i]);
	run_fleet(sim, 1000, false);
	assert_true(state.complete_count);
	state.complete_count = state.partial_count = state.change_count = 0;
	return sim;
}

static void assert_fleet_converges(struct simulation *sim)
{
	run_fleet(sim, 4000, false);
	assert_int_equal(state.latest_generation, state.generation);
	for (size_t i = 0; i < SOURCE_COUNT; i++)
		assert_int_equal(
			inventory_get_digest(host_get_inventory(sim->hosts[i].monitor, NEVER)),
			inventory_get_digest(state.inventory));
}

static uint64_t count_sent_bytes(const struct simulation *sim)
{
	return controller_get_counters(sim->controller)[CONTROLLER_BYTES_OUT];
}

static void test_changes_make_no_window_partial(void **)
{
	struct simulation *sim = start_fleet(1, FILLER_COUNT);

	sim->link_faults = (struct link_faults){.max_delay_ns = 10 * NS_PER_MS};
	run_fleet(sim, 2000, true);
	assert_in_range(state.change_count, 6, 9);
	/* Sending this takes longer than the lead of a version. */
	advance_generation(4 * FILLER_COUNT);
	run_fleet(sim, 1000, true);
	assert_fleet_converges(sim);
	assert_int_equal(state.partial_count, 0);
	simulation_free(sim);
}

static void test_host_that_misses_a_version_is_partial(void **)
{
	struct simulation *sim = start_fleet(1, FILLER_COUNT);

	sim->hosts[0].is_disconnected = true;
	run_fleet(sim, 700, true);
	sim->hosts[0].is_disconnected = false;
	assert_fleet_converges(sim);
	assert_true(state.partial_count);
	simulation_free(sim);
}

static void test_returning_hosts_get_only_what_they_lack(void **)
{
	struct simulation *sim = start_fleet(1, FILLER_COUNT);
	const uint64_t load_bytes = count_sent_bytes(sim) / SOURCE_COUNT;

	simulation_kill_controller(sim);
	start_controller(sim, round_down(sim->now_ns, WINDOW_MS * NS_PER_MS));
	assert_fleet_converges(sim);
	assert_int_equal(state.partial_count, 0);

	sim->hosts[0].is_disconnected = true;
	run_fleet(sim, 8000, true);
	sim->hosts[0].is_disconnected = false;
	assert_fleet_converges(sim);
	assert_true(count_sent_bytes(sim) < load_bytes);
	simulation_free(sim);
}

static void test_complete_windows_are_exact_under_faults(void **)
{
	for (uint64_t seed = 1; seed <= 3; seed++) {
		struct simulation *sim = start_fleet(seed, FILLER_COUNT / 4);

		sim->link_faults = (struct link_faults){0.1, 0.1, seed * 10 * NS_PER_MS};
		for (int round = 0; round < 10; round++) {
			struct simulated_host *host =
				&sim->hosts[random_below(&sim->random_state, SOURCE_COUNT)];
			const uint64_t fault = random_below(&sim->random_state, 5);

			host->is_disconnected = fault == 0;
			if (fault == 1) {
				simulated_host_kill(host);
				simulated_host_start(host);
			} else if (fault == 2) {
				simulation_kill_controller(sim);
				advance_generation(0);
				start_controller(sim,
						 round_down(sim->now_ns, WINDOW_MS * NS_PER_MS));
			}
			run_fleet(sim, random_below(&sim->random_state, 3000), true);
			host->is_disconnected = false;
		}
		sim->link_faults = (struct link_faults){0};
		assert_fleet_converges(sim);
		simulation_free(sim);
		reset_state(NULL);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_teardown(test_cores_switch_at_one_window_boundary, reset_state),
		cmocka_unit_test_teardown(test_changes_make_no_window_partial, reset_state),
		cmocka_unit_test_teardown(test_host_that_misses_a_version_is_partial, reset_state),
		cmocka_unit_test_teardown(test_returning_hosts_get_only_what_they_lack,
					  reset_state),
		cmocka_unit_test_teardown(test_complete_windows_are_exact_under_faults,
					  reset_state),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
