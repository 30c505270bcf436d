/*
 * The tracker of Linux interfaces, on a simulated hypervisor. The reference follows each packet's
 * own path, and counts it at the first watched interface.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

/* These sources belong to tpm, not to a library. NOLINTBEGIN(bugprone-suspicious-include) */
#include "../../tpm/source/linux/netdev.c"
#include "../../tpm/source/linux/netlink.c"
#include "../../tpm/source/linux/tracker.c"
#include "../../tpm/source/linux/tracker_departure.c"
/* NOLINTEND(bugprone-suspicious-include) */
#include "app/synthetic/frame.h"
#include "app/synthetic/traffic.h"

enum {
	ETH0 = 1,
	ETH1,
	BOND,
	VLAN,
	BR0,
	TAP0,
	TAP1,
	BR1,
	VXLAN,
	TAP2,
	BR2,
	TAP3,
	ETH2,
	OVS,
	ETH3,
	TAP4
};
enum { DEVICE_COUNT = TAP4, VNI = 7, MAX_STEPS = 8, PACKET_COUNT = 2000, FLOWS_PER_PATH = 3 };

static const struct netdev hypervisor[DEVICE_COUNT] = {
	{ETH0, .master = BOND},
	{ETH1, .master = BOND},
	{BOND, .kind = NETDEV_BOND},
	{VLAN, .master = BR0, .lower = BOND, .kind = NETDEV_VLAN},
	{BR0, .kind = NETDEV_BRIDGE},
	{TAP0, .master = BR0, .kind = NETDEV_TAP},
	{TAP1, .master = BR0, .kind = NETDEV_TAP},
	{BR1, .kind = NETDEV_BRIDGE},
	{VXLAN, .master = BR1, .kind = NETDEV_TUNNEL, .vni = VNI},
	{TAP2, .master = BR1, .kind = NETDEV_TAP},
	{BR2, .kind = NETDEV_BRIDGE},
	{TAP3, .master = BR2, .kind = NETDEV_TAP},
	{.ifindex = ETH2},
	{OVS, .kind = NETDEV_OVS_INTERNAL},
	{ETH3, .master = NETDEV_OVS_DATAPATH},
	{TAP4, .master = NETDEV_OVS_DATAPATH, .kind = NETDEV_TAP},
};

/* A QUEUED step and those after it may be delayed. */
enum { EGRESS = 1, TRANSLATED = 2, ENCAPSULATED = 4, TAGGED = 8, QUEUED = 16 };

static const struct path_step {
	uint8_t ifindex, flags, ingress_ifindex;
} paths[][MAX_STEPS] = {
	{{TAP0, 0, 0},
	 {VLAN, EGRESS, TAP0},
	 {BOND, EGRESS | TAGGED, TAP0},
	 {ETH0, EGRESS | TAGGED | QUEUED, TAP0}},
	{{ETH1, TAGGED, 0}, {BOND, TAGGED, 0}, {VLAN, 0, 0}, {TAP1, EGRESS | QUEUED, VLAN}},
	{{ETH0, TAGGED, 0}, {BOND, TAGGED, 0}, {VLAN, 0, 0}, {BR0, 0, 0}},
	{{BR0, EGRESS, 0},
	 {VLAN, EGRESS, 0},
	 {BOND, EGRESS | TAGGED, 0},
	 {ETH1, EGRESS | TAGGED | QUEUED, 0}},
	{{BOND, EGRESS, 0}, {ETH0, EGRESS | QUEUED, 0}},
	{{TAP0, 0, 0},
	 {TAP1, EGRESS, TAP0},
	 {BR0, 0, 0},
	 {VLAN, EGRESS | QUEUED, TAP0}}, /* flooded */
	{{TAP2, 0, 0},
	 {VXLAN, EGRESS, TAP2},
	 {BOND, EGRESS | ENCAPSULATED, 0},
	 {ETH1, EGRESS | ENCAPSULATED | QUEUED, 0}},
	{{ETH2, ENCAPSULATED, 0}, {VXLAN, QUEUED, 0}, {TAP2, EGRESS, VXLAN}},
	{{TAP3, 0, 0}, {BR2, 0, 0}, {ETH2, EGRESS | TRANSLATED | QUEUED, BR2}},
	{{TAP3, 0, 0},
	 {BR2, TRANSLATED, 0},
	 {VXLAN, EGRESS | TRANSLATED, BR2},
	 {ETH2, EGRESS | TRANSLATED | ENCAPSULATED | QUEUED, 0}},
	{{ETH2, 0, 0},
	 {BR2, EGRESS | TRANSLATED, ETH2},
	 {TAP3, EGRESS | TRANSLATED | QUEUED, ETH2}},
	{{OVS, EGRESS, 0}, {ETH3, EGRESS | TRANSLATED | QUEUED, 0}},
	{{ETH3, 0, 0}, {OVS, TRANSLATED, 0}},
	{{TAP4, 0, 0}, {ETH3, EGRESS | QUEUED, TAP4}},
};

struct simulated_packet {
	const struct path_step *step; /* the next one */
	uint32_t flow, number;
};

struct tracker_simulation {
	struct netdev_table *devices;
	struct packet_tracker *tracker;
	struct port_roles roles;
	uint64_t time_ns;
	uint32_t counts[ARRAY_SIZE(paths)], unknown_count;
	struct tracker_result last_result;
};

static void start_simulation(struct tracker_simulation *simulation, uint32_t watched_mask)
{
	struct netdev devices[DEVICE_COUNT];

	for (size_t i = 0; i < DEVICE_COUNT; i++) {
		devices[i] = hypervisor[i];
		devices[i].is_up = devices[i].is_ethernet = true;
		devices[i].pattern_index =
			watched_mask >> devices[i].ifindex & 1 ? 0 : NETDEV_UNWATCHED;
	}
	*simulation = (struct tracker_simulation){
		.devices = netdev_table_build(devices, DEVICE_COUNT), .time_ns = NS_PER_S};
	simulation->tracker = tracker_create(&simulation->roles);
	tracker_enable_departures(simulation->tracker, true, true);
}

static void stop_simulation(struct tracker_simulation *simulation)
{
	tracker_destroy(simulation->tracker);
	free(simulation->devices);
}

static void observe_step(struct tracker_simulation *simulation, struct simulated_packet *simulated)
{
	const struct path_step step = *simulated->step++;
	const struct flow_key key = {.src = step.flags & TRANSLATED ? 0x0a090001
								    : 0x0a000001 + simulated->flow,
				     .dst = 0x0a080001 + simulated->flow,
				     .src_port = 1000,
				     .dst_port = 80,
				     .protocol = IPPROTO_TCP,
				     .vni = step.flags & ENCAPSULATED ? VNI : 0};
	alignas(struct capture_record)
		uint8_t buffer[sizeof(struct capture_record) + FRAME_CAPACITY];
	struct capture_record *record = (struct capture_record *)buffer;
	struct packet_parser parser = {.tunnels = simulation->devices->tunnels};
	struct packet_identity identity;
	struct packet packet;

	*record = (struct capture_record){.time_ns = simulation->time_ns += NS_PER_US,
					  .ifindex = step.ifindex,
					  .ingress_ifindex = step.ingress_ifindex,
					  .vlan = step.flags & TAGGED ? 10 : 0,
					  .is_egress = step.flags & EGRESS};
	record->length = record->captured_length = frame_write(
		record->data, &key, (struct tcp_fields){.seq = simulated->number}, FRAME_PLAIN);
	assert_int_equal(
		packet_parse(&parser, &packet,
			     (struct frame_span){record->data, record->length, record->length},
			     TRUMPET_LINK_ETHERNET, 0),
		PARSE_OK);

	const struct netdev *device = netdev_table_find(simulation->devices, step.ifindex);
	const struct observation observation = {record, simulation->devices, device,
						netdev_is_watched(device), &packet};

	tracker_prepare(simulation->tracker, &observation, &identity);
	tracker_observe(simulation->tracker, &observation, &identity, &simulation->last_result);
	simulation->counts[simulated->flow % ARRAY_SIZE(paths)] +=
		simulation->last_result.action == TRACKER_COUNT;
	simulation->unknown_count += simulation->last_result.action == TRACKER_UNKNOWN;
}

static void observe_until_queued(struct tracker_simulation *simulation,
				 struct simulated_packet *packet)
{
	do
		observe_step(simulation, packet);
	while (packet->step->ifindex && !(packet->step->flags & QUEUED));
}

static bool is_path_watched(const struct path_step *step, uint32_t watched_mask)
{
	while (step->ifindex && !(watched_mask >> step->ifindex & 1))
		step++;
	return step->ifindex;
}

static void test_each_packet_counts_once_whatever_is_watched(void **)
{
	static struct simulated_packet queue[PACKET_COUNT];
	static struct tracker_simulation simulation;

	for (uint64_t seed = 0; seed < 40; seed++) {
		uint64_t random = seed;
		const uint32_t watched_mask = (uint32_t)random_next(&random);
		const size_t max_queued = 1 + random_below(&random, 50);
		uint32_t expected[ARRAY_SIZE(paths)] = {0};
		size_t head = 0, tail = 0;

		start_simulation(&simulation, watched_mask);
		for (uint32_t number = 0; number < PACKET_COUNT; number++) {
			const uint32_t flow =
				(uint32_t)random_below(&random, FLOWS_PER_PATH * ARRAY_SIZE(paths));
			struct simulated_packet packet = {paths[flow % ARRAY_SIZE(paths)], flow,
							  number};

			expected[flow % ARRAY_SIZE(paths)] +=
				is_path_watched(packet.step, watched_mask);
			observe_until_queued(&simulation, &packet);
			if (packet.step->ifindex)
				queue[tail++] = packet;
			/* A flow's first packets find a short queue. */
			while (tail - head >
			       min_u64(number / 20, random_below(&random, max_queued)))
				observe_until_queued(&simulation, &queue[head++]);
		}
		while (head < tail)
			observe_until_queued(&simulation, &queue[head++]);
		for (size_t path = 0; path < ARRAY_SIZE(paths); path++)
			if (simulation.counts[path] != expected[path])
				fail_msg("seed %d, path %zu: counted %u, expected %u", (int)seed,
					 path, simulation.counts[path], expected[path]);
		assert_int_equal(simulation.unknown_count, 0);
		stop_simulation(&simulation);
	}
}

static void test_evicted_flow_is_unknown_and_never_counts_twice(void **)
{
	enum { LOCAL_THROUGH_BOND = 4, FLOW_COUNT = HOP_COUNT };
	static struct tracker_simulation simulation;

	start_simulation(&simulation, 1 << BOND | 1 << ETH0);
	for (size_t step = 0; step < 2; step++)
		for (uint32_t i = 0; i < FLOW_COUNT; i++)
			observe_step(&simulation,
				     &(struct simulated_packet){&paths[LOCAL_THROUGH_BOND][step],
								i * ARRAY_SIZE(paths), i});
	assert_int_equal(simulation.counts[0], FLOW_COUNT);
	assert_in_range(simulation.unknown_count, 1, FLOW_COUNT / 2);
	stop_simulation(&simulation);
}

static void test_departure_header_has_the_translated_source(void **)
{
	enum { MASQUERADED = 8 };
	static struct tracker_simulation simulation;
	struct simulated_packet packet = {.step = paths[MASQUERADED]};

	start_simulation(&simulation, 1 << TAP3);
	observe_step(&simulation, &packet);

	const uint64_t key = simulation.last_result.stream_key, time_ns = simulation.time_ns;

	assert_null(tracker_find_departure(simulation.tracker, key, time_ns));
	while (packet.step->ifindex)
		observe_step(&simulation, &packet);
	assert_true(
		ip_get_source(tracker_find_departure(simulation.tracker, key, time_ns)->header) ==
		0x0a090001);
	assert_null(tracker_find_departure(simulation.tracker, key, time_ns + 2 * NS_PER_S));
	stop_simulation(&simulation);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_each_packet_counts_once_whatever_is_watched),
		cmocka_unit_test(test_evicted_flow_is_unknown_and_never_counts_twice),
		cmocka_unit_test(test_departure_header_has_the_translated_source),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
