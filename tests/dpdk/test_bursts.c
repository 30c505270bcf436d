/* Which mbufs the plugin's callbacks count, as a switch passes them from port to port. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "datapath/core.h"
#include "plugin/bursts.h"
#include "plugin/thread_slots.h"
#include "test_mbuf.h"

enum { INPUT_PORT, OUTPUT_PORT, BOND_PORT, UNLISTED_PORT, PORT_COUNT };
enum { SEGMENT_COUNT = 6, SEGMENT_SIZE = 1448 };

static struct trumpet *monitor;
static struct rx_queue queues[PORT_COUNT];

/* The real one needs EAL's memory. */
int rte_mbuf_dynflag_register(const struct rte_mbuf_dynflag *)
{
	return __builtin_ctzll(RTE_MBUF_F_FIRST_FREE);
}

static void receive_packet(uint16_t port, struct rte_mbuf *mbuf)
{
	assert_int_equal(bursts_on_rx(port, 0, &mbuf, 1, 32, &queues[port]), 1);
}

static void send_packets(struct rte_mbuf **mbufs, uint16_t count)
{
	assert_int_equal(bursts_on_tx(OUTPUT_PORT, 0, mbufs, count, NULL), count);
}

/* Since the last call. */
static uint64_t count_new_packets(void)
{
	static uint64_t total;
	const uint64_t previous = total;

	total = counter_get(&current_slot->core->counters[COUNTER_PACKETS]);
	return total - previous;
}

static void test_a_stale_flag_is_trusted_only_on_a_stacked_port(void **)
{
	struct test_mbuf storage;
	struct rte_mbuf *mbuf = build_mbuf(&storage, (struct frame_spec){.is_udp = true});

	for (int reuse = 0; reuse < 3; reuse++) {
		receive_packet(INPUT_PORT, mbuf);
		receive_packet(BOND_PORT, mbuf);
		send_packets(&mbuf, 1);
		assert_int_equal(count_new_packets(), 1);
	}
}

static void test_an_unlisted_driver_misses_one_burst_to_stale_flags(void **)
{
	struct test_mbuf storage;
	struct rte_mbuf *mbuf = build_mbuf(&storage, (struct frame_spec){.is_udp = true});

	for (int reuse = 0; reuse < 10; reuse++)
		receive_packet(UNLISTED_PORT, mbuf);
	assert_int_equal(count_new_packets(), 9);
	assert_int_equal(counter_get(&current_slot->core->counters[COUNTER_MISSED]), 1);
}

/* As Open vSwitch does it: the frame's own mbuf becomes the first segment. */
static void test_software_segments_count_once_wherever_the_burst_ends(void **)
{
	struct frame_spec spec = {.source = 1, .destination = 2, .id = 1};

	for (unsigned burst_size = 1; burst_size <= SEGMENT_COUNT; burst_size++) {
		struct test_mbuf storage[SEGMENT_COUNT];
		struct rte_mbuf *segments[SEGMENT_COUNT];

		spec.payload_size = SEGMENT_COUNT * SEGMENT_SIZE;

		struct rte_mbuf *frame = build_mbuf(&storage[0], spec);

		frame->ol_flags = RTE_MBUF_F_RX_LRO;
		frame->tso_segsz = SEGMENT_SIZE;
		receive_packet(INPUT_PORT, frame);
		assert_int_equal(count_new_packets(), SEGMENT_COUNT);

		const uint64_t flags = frame->ol_flags & ~RTE_MBUF_F_RX_LRO;

		spec.payload_size = SEGMENT_SIZE;
		for (size_t i = 0; i < SEGMENT_COUNT; i++, spec.id++, spec.seq += SEGMENT_SIZE)
			segments[i] = build_mbuf(&storage[i], spec);
		frame->ol_flags = flags;
		send_packets(segments, burst_size);
		send_packets(segments + burst_size, SEGMENT_COUNT - burst_size);
		assert_int_equal(count_new_packets(), 0);
	}

	/* The next bytes of the flow come from a port that is no ethdev. */
	struct test_mbuf storage;
	struct rte_mbuf *other = build_mbuf(&storage, spec);

	send_packets(&other, 1);
	assert_int_equal(count_new_packets(), 1);
}

static int open_plugin(void **)
{
	const struct trumpet_options options = {.size = sizeof(options), .core_memory = 16 << 20};

	for (unsigned port = 0; port < PORT_COUNT; port++) {
		const uint16_t flags =
			port == INPUT_PORT  ? driver_guess_traits("net_virtio_user0").flags
			: port == BOND_PORT ? driver_guess_traits("net_bonding0").flags
					    : 0;

		queues[port].detector.port_id = port;
		/* A lossless queue is not looked up in ethdev. */
		bursts_set_traits(port, (struct driver_traits){.flags = flags | DRIVER_LOSSLESS});
	}
	return trumpet_open(&options, &monitor, NULL) ?: thread_slots_open(monitor, NULL) ?: bursts_init(NULL);
}

static int close_plugin(void **)
{
	assert_true(thread_slots_close());
	trumpet_close(monitor);
	return 0;
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_a_stale_flag_is_trusted_only_on_a_stacked_port),
		cmocka_unit_test(test_an_unlisted_driver_misses_one_burst_to_stale_flags),
		cmocka_unit_test(test_software_segments_count_once_wherever_the_burst_ends),
	};

	return cmocka_run_group_tests(tests, open_plugin, close_plugin);
}
