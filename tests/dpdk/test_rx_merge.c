/* The order in which packets that waited on several ports are observed. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "app/synthetic/traffic.h"
#include "rx_buffer.h"
#include "test_mbuf.h"

enum { PORT_COUNT = 3, CONNECTION_COUNT = 5, PACKET_COUNT = 600, SEED_COUNT = 200 };

static struct rx_merge merge;
static struct rx_buffer buffers[PORT_COUNT];
static struct test_mbuf mbufs[PACKET_COUNT];
static struct frame_spec specs[PACKET_COUNT];

static void append_packet(size_t index, size_t port)
{
	buffers[port].packets[buffers[port].count++] = build_mbuf(&mbufs[index], specs[index]);
}

/* Each direction of a connection arrives on a random port, and acknowledges all that was sent. */
static void generate_traffic(uint64_t *seed, bool has_random_numbers)
{
	uint32_t seqs[CONNECTION_COUNT][2];
	size_t ports[CONNECTION_COUNT][2];

	for (size_t i = 0; i < 2 * CONNECTION_COUNT; i++) {
		seqs[i / 2][i % 2] = UINT32_MAX - random_below(seed, 20'000);
		ports[i / 2][i % 2] = random_below(seed, PORT_COUNT);
	}
	for (size_t i = 0; i < PACKET_COUNT; i++) {
		const size_t connection = random_below(seed, CONNECTION_COUNT);
		const size_t side = !random_below(seed, 4);

		specs[i] = (struct frame_spec){
			.is_ipv6 = connection % 2,
			.source = 2 * connection + side,
			.destination = 2 * connection + !side,
			.seq = seqs[connection][side],
			.ack = has_random_numbers ? random_next(seed) : seqs[connection][!side],
			.payload_size = random_below(seed, 3) * 500,
		};
		seqs[connection][side] += specs[i].payload_size;
		append_packet(i, ports[connection][side]);
	}
}

/* Sets the position of each packet in the merged order, which must keep each port's order. */
static void merge_buffers(size_t positions[PACKET_COUNT], size_t expected_count)
{
	uint32_t counts[PORT_COUNT] = {};
	size_t count = 0;

	for (size_t i = 0; i < PORT_COUNT; i++)
		rx_merge_add(&merge, &buffers[i]);
	rx_merge_begin(&merge, true);
	for (const struct rx_buffer *buffer; (buffer = rx_merge_pop(&merge));) {
		assert_int_equal(buffer->merged_count, ++counts[buffer - buffers]);
		positions[(struct test_mbuf *)buffer->packets[buffer->merged_count - 1] - mbufs] =
			count++;
	}
	assert_int_equal(count, expected_count);
	for (size_t i = 0; i < RX_MERGE_BUCKETS; i++)
		assert_null(merge.buckets[i]);
	for (size_t i = 0; i < PORT_COUNT; i++)
		buffers[i].count = 0;
}

static void test_a_segment_precedes_its_acks(void **)
{
	size_t positions[PACKET_COUNT];

	for (uint64_t number = 1; number <= SEED_COUNT; number++) {
		uint64_t seed = number;

		generate_traffic(&seed, false);
		merge_buffers(positions, PACKET_COUNT);
		for (size_t data = 0; data < PACKET_COUNT; data++)
			for (size_t ack = data + 1; specs[data].payload_size && ack < PACKET_COUNT;
			     ack++)
				if (specs[ack].source == specs[data].destination)
					assert_true(positions[data] < positions[ack]);
	}
}

static void test_contradictory_acks_lose_no_packet(void **)
{
	size_t positions[PACKET_COUNT];

	for (uint64_t number = 1; number <= SEED_COUNT; number++) {
		uint64_t seed = number;

		generate_traffic(&seed, true);
		merge_buffers(positions, PACKET_COUNT);
	}
}

static void test_other_packets_are_interleaved_evenly(void **)
{
	size_t positions[PACKET_COUNT];

	for (size_t i = 0; i < 100; i++) {
		specs[i] = (struct frame_spec){.is_udp = true};
		append_packet(i, i < 10);
	}
	merge_buffers(positions, 100);
	for (size_t i = 0; i < 10; i++)
		assert_in_range(positions[i], 10 * i + 8, 10 * i + 9);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_a_segment_precedes_its_acks),
		cmocka_unit_test(test_contradictory_acks_lose_no_packet),
		cmocka_unit_test(test_other_packets_are_interleaved_evenly),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
