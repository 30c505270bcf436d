/* Copies of one packet at several observation points, and different packets that resemble them. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "app/dedup/dedup_table.h"
#include "app/synthetic/traffic.h"
#include "datapath/core.h"
#include "frame_builder.h"

#define INGRESS(number) ((struct observation_point){number, DIRECTION_INGRESS, false})
#define EGRESS(number) ((struct observation_point){number, DIRECTION_EGRESS, false})
#define UNDIRECTED(number) ((struct observation_point){number, DIRECTION_UNKNOWN, false})

static const struct frame_spec datagram = {
	.is_ipv6 = true, .is_udp = true, .source = 1, .destination = 2, .payload_size = 100};

static struct dedup_table *table;

static int create_table(void **)
{
	table = dedup_table_new(1 << 14, NS_PER_S);
	return !table;
}

static int free_table(void **)
{
	dedup_table_free(table);
	return 0;
}

static void reset_table(void)
{
	free_table(NULL);
	assert_int_equal(create_table(NULL), 0);
}

static bool is_copy(struct frame_spec spec, struct observation_point point, uint64_t time_us)
{
	uint8_t buffer[BUILT_FRAME_CAPACITY];
	const struct trumpet_frame frame =
		build_frame(buffer, spec, TRAFFIC_START_NS + time_us * NS_PER_US);

	return dedup_table_observe(table, &frame, point);
}

static void test_identical_datagrams_that_move_between_links_are_distinct(void **)
{
	const struct observation_point links[][2] = {
		{INGRESS(1), INGRESS(2)}, {EGRESS(1), EGRESS(2)}, {UNDIRECTED(1), UNDIRECTED(2)}};

	for (size_t i = 0; i < ARRAY_SIZE(links); i++) {
		for (uint64_t gap_us = 10; gap_us <= 10000; gap_us *= 10) {
			reset_table();
			for (uint64_t index = 0; index < 400; index++)
				assert_false(is_copy(datagram, links[i][index / 100 % 2],
						     index * gap_us));
		}
	}
}

static void test_alternating_links_are_distinguished_by_mac_or_payload(void **)
{
	for (uint32_t index = 0; index < 200; index++) {
		struct frame_spec spec = datagram;

		spec.source_mac = index < 100 ? 1 + index % 2 : 1;
		spec.marker = index < 100 ? 0 : index;
		spec.marker_offset = 50;
		assert_false(is_copy(spec, EGRESS(index % 2), index));
	}
}

static void test_identical_datagrams_through_stacked_devices_count_once(void **)
{
	/* The lower device changes halfway, as at a bond's failover. */
	for (uint64_t index = 0; index < 200; index++) {
		assert_false(is_copy(datagram, EGRESS(1), index * 100));
		assert_true(is_copy(datagram, EGRESS(2 + index / 100), index * 100 + 3));
	}
}

static void test_flood_counts_once(void **)
{
	for (uint64_t round = 0; round < 3; round++) {
		assert_false(is_copy(datagram, INGRESS(0), round * 1000));
		for (uint32_t port = 1; port <= 500; port++)
			assert_true(is_copy(datagram, EGRESS(port), round * 1000 + port));
	}
}

static void test_queue_between_linked_points_is_tolerated(void **)
{
	struct frame_spec spec = datagram;

	for (spec.marker = 0; spec.marker < 10; spec.marker++) {
		assert_false(is_copy(spec, EGRESS(1), spec.marker * 100000));
		assert_true(is_copy(spec, EGRESS(2), spec.marker * 105000));
	}
}

static void test_copy_may_be_recorded_before_its_original(void **)
{
	struct frame_spec routed = datagram;

	routed.hop_count = 1;
	routed.source = 9;
	assert_false(is_copy(routed, EGRESS(2), 5000));
	assert_true(is_copy(datagram, INGRESS(1), 0));
}

static void test_similar_packets_of_other_flows_are_distinct(void **)
{
	const struct frame_spec request = {
		.is_udp = true, .id = 7, .source = 1, .destination = 2, .payload_size = 100};
	struct frame_spec reply = request, proxied = request, neighbour = request, tenant = request;

	reply.source = proxied.source = 2;
	reply.destination = 1;
	proxied.destination = neighbour.source = 3;
	assert_false(is_copy(request, INGRESS(1), 0));
	assert_false(is_copy(reply, EGRESS(1), 1));
	assert_false(is_copy(proxied, EGRESS(2), 2));
	assert_false(is_copy(neighbour, INGRESS(2), 3));
	for (tenant.id = 8, tenant.vni = 1; tenant.vni <= 2; tenant.vni++)
		assert_false(is_copy(tenant, INGRESS(tenant.vni), 4));
}

static void test_packet_expires(void **)
{
	assert_false(is_copy(datagram, INGRESS(1), 0));
	assert_false(is_copy(datagram, EGRESS(2), 1000001));
	/* After 2^32 ticks of 1024 ns. */
	assert_false(is_copy(datagram, EGRESS(3), (UINT64_C(1024) << 32) / NS_PER_US + 1));
}

static void test_coalesced_frame_is_copy_of_its_segments(void **)
{
	struct frame_spec spec = {.payload_size = 1000};

	for (spec.id = 1; spec.id <= 10; spec.id++, spec.seq += 1000)
		assert_false(is_copy(spec, INGRESS(1), spec.id));
	assert_true(is_copy((struct frame_spec){.id = 1, .payload_size = 10000}, INGRESS(2), 20));
}

/* Forwards the packet in segments of 1400 bytes, of which a queue drops some. */
static void send_segments(struct frame_spec spec, uint64_t time_us, uint64_t *seed)
{
	const uint32_t total_size = spec.payload_size;

	for (uint32_t offset = 0; offset < total_size; offset += 1400) {
		spec.payload_size = min_u64(total_size - offset, 1400);
		if ((!offset || random_next(seed) % 8) && !is_copy(spec, EGRESS(4), time_us))
			fail_msg("segment at offset %u of %u bytes, port %u, counted again", offset,
				 total_size, spec.source_port);
		spec.seq += spec.payload_size;
		spec.id += spec.id != 0;
	}
}

/* A port and its bridge receive each packet, and another bridge and its port send it later. */
static void test_random_forwarding_counts_each_packet_once(void **)
{
	enum { FLOW_COUNT = 64, BATCH_SIZE = 20 };
	uint32_t seqs[FLOW_COUNT] = {0};
	uint64_t seed = 1, time_us = 0;
	uint16_t id = 1;

	for (int round = 0; round < 500; round++, time_us += 3000) {
		struct frame_spec batch[BATCH_SIZE];

		for (size_t i = 0; i < BATCH_SIZE; i++) {
			const uint8_t flow = random_next(&seed) % FLOW_COUNT;
			const uint32_t size = random_next(&seed) % 3 ? 500 : 4000 + flow;

			batch[i] = (struct frame_spec){.is_ipv6 = flow & 1,
						       .is_udp = flow & 2,
						       .source = flow,
						       .destination = 100,
						       .source_port = flow,
						       .id = id += 4,
						       .seq = seqs[flow],
						       .ack = flow,
						       .marker = id,
						       .payload_size = size};
			seqs[flow] += random_next(&seed) % 10 ? size : 0;
			assert_false(is_copy(batch[i], INGRESS(1), time_us++));
			assert_true(is_copy(batch[i], INGRESS(2), time_us++));
		}
		time_us += random_next(&seed) % 5000;
		for (struct frame_spec *spec = batch; spec < batch + BATCH_SIZE; spec++) {
			const uint8_t flow = spec->source;

			spec->hop_count = 1;
			spec->source_mac = 9;
			spec->source = flow & 4 ? 99 : flow;
			spec->destination = flow & 8 ? 101 : 100;
			assert_true(is_copy(*spec, EGRESS(3), time_us++));
			spec->vni = flow & 16;
			send_segments(*spec, time_us++, &seed);
		}
	}
}

static void test_copies_of_recorded_mbufs_are_detected(void **)
{
	enum { MBUF_COUNT = 16 };
	const struct trumpet_options options = {
		.size = sizeof(options), .core_memory = 4 << 20, .replay = true};
	uint8_t buffers[MBUF_COUNT][BUILT_FRAME_CAPACITY];
	struct rte_mbuf mbufs[MBUF_COUNT], *pointers[MBUF_COUNT];
	struct frame_spec specs[MBUF_COUNT];
	struct trumpet_core *core;
	struct trumpet *monitor;

	assert_int_equal(trumpet_open(&options, &monitor, NULL), 0);
	assert_int_equal(trumpet_core_open(monitor, &core, NULL), 0);
	/* An encapsulation is read by the scalar parser at first, and by SIMD when it recurs. */
	for (uint32_t variant = 0; variant < 32; variant++) {
		const uint64_t time_ns = TRAFFIC_START_NS + variant * NS_PER_MS;
		const bool is_offloaded = variant & 16;

		for (uint32_t i = 0; i < MBUF_COUNT; i++) {
			specs[i] = (struct frame_spec){.is_udp = variant & 2,
						       .is_ipv6 = variant & 4,
						       .vni = variant & 8,
						       .source = i,
						       .ack = i,
						       .marker = i,
						       .destination = 100 + variant,
						       .payload_size = is_offloaded ? 14000 : 100};

			const struct trumpet_frame frame = build_frame(buffers[i], specs[i], 0);

			mbufs[i] = (struct rte_mbuf){.buf_addr = buffers[i],
						     .data_len = (uint16_t)frame.captured,
						     .pkt_len = frame.length,
						     .nb_segs = 1,
						     .ol_flags = is_offloaded * RTE_MBUF_F_RX_LRO};
			mbufs[i].tso_segsz = 1400;
			pointers[i] = &mbufs[i];
		}
		trumpet_observe(core, pointers, MBUF_COUNT, time_ns);
		dedup_table_save_burst(table, core, time_ns, 1);
		for (uint64_t i = 0, seed = 1; i < MBUF_COUNT; i++)
			send_segments(specs[i], variant * 1000 + 1, &seed);
		assert_false(is_copy(specs[0], EGRESS(4), variant * 1000 + 2));
	}
	trumpet_close(monitor);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, create_table, free_table)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(test_identical_datagrams_that_move_between_links_are_distinct),
		TEST(test_alternating_links_are_distinguished_by_mac_or_payload),
		TEST(test_identical_datagrams_through_stacked_devices_count_once),
		TEST(test_flood_counts_once),
		TEST(test_queue_between_linked_points_is_tolerated),
		TEST(test_copy_may_be_recorded_before_its_original),
		TEST(test_similar_packets_of_other_flows_are_distinct),
		TEST(test_packet_expires),
		TEST(test_coalesced_frame_is_copy_of_its_segments),
		TEST(test_random_forwarding_counts_each_packet_once),
		TEST(test_copies_of_recorded_mbufs_are_detected),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
