/* Forged, replayed and truncated datagrams, and how the controller learns address ownership. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "language/sets.h"
#include "simulation.h"

enum { ADDRESS = 0x0a000007 };

static struct simulation *simulation;

static void run_for_ms(uint64_t milliseconds)
{
	while (milliseconds--)
		simulation_step(simulation, NS_PER_MS);
}

static int start_simulation(void **)
{
	simulation = simulation_new(2, 1, TRAFFIC_START_NS);
	simulation->learns_addresses = true;
	simulation_start_controller(simulation);
	return 0;
}

static int stop_simulation(void **)
{
	simulation_free(simulation);
	return 0;
}

static struct controller_host_status get_host_status(uint32_t host)
{
	struct controller_host_status status;

	assert_true(controller_get_host_status(simulation->controller, host, &status));
	return status;
}

static uint64_t count_rejections(void)
{
	const uint64_t *counters = controller_get_counters(simulation->controller);

	return counters[CONTROLLER_MALFORMED] + counters[CONTROLLER_FORGED] +
	       counters[CONTROLLER_REPLAYED];
}

static void assert_rejected(const struct datagram *datagram)
{
	const struct peer_address attacker = {.v4.sin_addr.s_addr = 1, .size = sizeof(attacker.v4)};
	const uint64_t before = count_rejections();

	controller_receive(simulation->controller, &attacker, datagram->bytes, datagram->size,
			   simulation->now_ns);
	assert_int_equal(count_rejections(), before + 1);
}

static void test_invalid_datagrams_are_rejected(void **)
{
	VECTOR(struct datagram) recorded = {0};

	simulated_host_start(&simulation->hosts[0]);
	for (int ms = 0; ms < 1000; ms++) {
		run_for_ms(1);
		for (size_t i = 0; i < simulation->arrived.count; i++)
			if (simulation->arrived.items[i].is_to_controller)
				assert_true(VECTOR_PUSH(&recorded,
							simulation->arrived.items[i].datagram));
	}
	assert_true(recorded.count > 8);
	/* The first hello only requests a cookie, so replaying it is allowed. */
	for (size_t i = 0; i < recorded.count; i++) {
		struct datagram datagram = recorded.items[i];

		if (i)
			assert_rejected(&datagram);
		for (size_t bit = 0; bit < 8 * datagram.size; bit++) {
			datagram.bytes[bit / 8] ^= 1U << bit % 8;
			assert_rejected(&datagram);
			datagram.bytes[bit / 8] ^= 1U << bit % 8;
		}
		while (datagram.size--)
			assert_rejected(&datagram);
	}
	assert_int_equal(get_host_status(0).address.v4.sin_addr.s_addr, 0);
	run_for_ms(3000);
	assert_int_equal(controller_get_host_count(simulation->controller), 1);
	assert_int_equal(get_host_status(0).state, HOST_UP);
	VECTOR_FREE(&recorded);
}

static void observe_packet_from(uint32_t host, uint32_t address, uint32_t flags)
{
	static uint16_t source_port;
	const struct flow_key key = {address, 0xc0000201, ++source_port, 2,
				     .protocol = IPPROTO_UDP};
	uint8_t bytes[FRAME_CAPACITY];
	const uint32_t length = frame_write(bytes, &key, (struct tcp_fields){0}, FRAME_PLAIN);

	trumpet_observe_frames(
		simulation->hosts[host].core,
		&(struct trumpet_frame){bytes, simulation->now_ns, length, length, .flags = flags},
		1);
}

/* Returns a bit for each host that owns `address`. */
static unsigned get_owner_mask(uint32_t address)
{
	const struct controller_host_status first = get_host_status(0), second = get_host_status(1);

	return value_set_contains(&first.owned, IPV4, address) |
	       value_set_contains(&second.owned, IPV4, address) << 1;
}

/* The hosts in `sender_mask` send from ADDRESS for `seconds`. Returns its owner mask. */
static unsigned send_and_get_owners(unsigned sender_mask, int seconds)
{
	for (int tenth = 0; tenth < 10 * seconds; tenth++) {
		for (uint32_t host = 0; host < 2; host++)
			if (sender_mask >> host & 1)
				observe_packet_from(host, ADDRESS, TRUMPET_SENT_HERE);
		run_for_ms(100);
	}
	return get_owner_mask(ADDRESS);
}

static void start_hosts(void)
{
	for (size_t i = 0; i < 2; i++) {
		simulated_host_start(&simulation->hosts[i]);
		run_for_ms(300);
	}
}

static void test_reused_address_has_two_owners(void **)
{
	start_hosts();
	assert_int_equal(send_and_get_owners(1, 1), 1);
	assert_int_equal(send_and_get_owners(2, 1), 3);
	assert_int_equal(send_and_get_owners(1, 10), 3);
	simulation_kill_controller(simulation);
	simulation_start_controller(simulation);
	assert_int_equal(send_and_get_owners(0, 20), 3);
}

static void test_migrated_address_is_released(void **)
{
	start_hosts();
	assert_int_equal(send_and_get_owners(1, 1), 1);
	assert_int_equal(send_and_get_owners(2, 1), 3);
	observe_packet_from(0, ADDRESS, 0);
	assert_int_equal(send_and_get_owners(2, 1), 2);
}

static void test_idle_address_expires(void **)
{
	start_hosts();
	assert_int_equal(send_and_get_owners(1, 1), 1);
	for (int step = 0; step < 590 * 20; step++)
		simulation_step(simulation, 50 * NS_PER_MS);
	assert_int_equal(get_owner_mask(ADDRESS), 1);
	assert_int_equal(send_and_get_owners(0, 15), 0);
}

static void test_forged_sources_are_capped_and_expire(void **)
{
	start_hosts();
	assert_int_equal(send_and_get_owners(1, 3), 1);
	for (uint32_t forged = 0; forged < 30000; forged++) {
		observe_packet_from(0, 0x0b000000 + 2 * forged, TRUMPET_SENT_HERE);
		run_for_ms(forged % 10 == 0);
	}
	assert_in_range(get_host_status(0).owned.count[IPV4], 1000, 4096);
	assert_int_equal(send_and_get_owners(1, 6), 1);
	assert_in_range(get_host_status(0).owned.count[IPV4], 1, 2048);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup_teardown(test_invalid_datagrams_are_rejected,
						start_simulation, stop_simulation),
		cmocka_unit_test_setup_teardown(test_reused_address_has_two_owners,
						start_simulation, stop_simulation),
		cmocka_unit_test_setup_teardown(test_migrated_address_is_released, start_simulation,
						stop_simulation),
		cmocka_unit_test_setup_teardown(test_idle_address_expires, start_simulation,
						stop_simulation),
		cmocka_unit_test_setup_teardown(test_forged_sources_are_capped_and_expire,
						start_simulation, stop_simulation),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
