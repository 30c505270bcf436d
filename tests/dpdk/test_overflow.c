/* The overflow detector against a simulated ring, whose drops are known. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "app/ethdev/health.h"
#include "app/ethdev/overflow.h"
#include "app/synthetic/traffic.h"

constexpr uint64_t START_NS = 1'700'000'000 * NS_PER_S;

enum { BURST_SIZE = 32, REFILL_BATCH = 32, POLL_COUNT = 2000, SEED_COUNT = 300 };

static struct simulated_ring {
	uint32_t size, chain_length;
	bool can_count;				/* else 0 is returned, as in DPDK 26.11 */
	uint32_t waiting, unrefilled, position; /* in descriptors */
} ring;

/* These replace ethdev's functions. */

int rte_eth_dev_is_valid_port(uint16_t)
{
	return 1;
}

int rte_eth_rx_queue_info_get(uint16_t, uint16_t, struct rte_eth_rxq_info *)
{
	return -ENOTSUP;
}

static typeof(rte_eth_fp_ops->rx_queue_count(NULL)) count_waiting(void *)
{
	return ring.can_count ? ring.waiting : 0;
}

/* Returns whether any was dropped. */
static bool enqueue_packets(uint32_t count)
{
	const uint32_t capacity = (ring.size - ring.waiting - ring.unrefilled) / ring.chain_length;

	ring.waiting += min_u64(count, capacity) * ring.chain_length;
	return count > capacity;
}

/* It refills in batches. Without chains it stops at the ring's end, as vectorised virtio does. */
static uint16_t dequeue_burst(void)
{
	const uint32_t limit =
		ring.chain_length > 1 ? BURST_SIZE : min_u64(BURST_SIZE, ring.size - ring.position);
	const uint32_t count = min_u64(ring.waiting, limit) / ring.chain_length;

	ring.waiting -= count * ring.chain_length;
	ring.unrefilled = (ring.unrefilled + count * ring.chain_length) % REFILL_BATCH;
	ring.position = (ring.position + count * ring.chain_length) % ring.size;
	return (uint16_t)count;
}

/* Up to max_arrival / 8 of the ring arrives at once. Returns the polls that followed a drop. */
static unsigned simulate_polls(struct trumpet_core *core, uint64_t seed, uint32_t max_arrival)
{
	static void *queue_data[] = {&ring};
	struct overflow_detector detector = {};
	struct overflow_clock clock = {};
	struct rte_mbuf mbuf, *mbufs[BURST_SIZE];
	uint64_t now_ns = START_NS, unreported_ns = NEVER; /* the time of the earliest such drop */
	unsigned drop_count = 0;

	ring = (struct simulated_ring){.size = 256 << random_below(&seed, 5),
				       .chain_length = random_below(&seed, 2) ? 1 : 5,
				       .can_count = random_below(&seed, 2)};
	mbuf = (struct rte_mbuf){.nb_segs = ring.chain_length};
	for (size_t i = 0; i < BURST_SIZE; i++)
		mbufs[i] = &mbuf;
	rte_eth_fp_ops[0].rxq.data = queue_data;
	rte_eth_fp_ops[0].rx_queue_count = count_waiting;
	overflow_configure(&detector, (struct driver_traits){}, ring.size);
	overflow_restart(&detector, now_ns);
	for (unsigned poll = 0; poll < POLL_COUNT; poll++) {
		const bool is_delayed =
			!detector.backlog && !ring.waiting && !random_below(&seed, 8);
		const uint64_t limit =
			is_delayed ? ring.size * max_arrival / 8 / ring.chain_length : 2;
		const uint64_t overflows = health_get_losses(0).overflows;

		if (enqueue_packets(random_below(&seed, limit))) {
			unreported_ns = min_u64(unreported_ns, now_ns);
			drop_count++;
		}
		now_ns += random_below(&seed, is_delayed ? 20 * NS_PER_MS : 50 * NS_PER_US);

		const uint16_t count = dequeue_burst();

		if (count)
			overflow_add_burst(&detector, core, mbufs, count, BURST_SIZE, now_ns,
					   now_ns);
		else
			overflow_restart(&detector, now_ns);
		if (health_get_losses(0).overflows > overflows)
			unreported_ns = NEVER;
		if (now_ns >= clock.tick_ns)
			overflow_advance_clock(&clock, core, detector.checked_ns, now_ns);
		/* No window with a drop has ended unmarked, and an empty poll delays none. */
		assert_true(clock.tick_ns <= next_multiple(unreported_ns, NS_PER_MS));
		assert_true(count || now_ns < clock.tick_ns);
	}
	return drop_count;
}

static void test_every_drop_is_reported_before_its_window_ends(void **core)
{
	unsigned drop_count = 0;

	for (uint64_t seed = 1; seed <= SEED_COUNT; seed++)
		drop_count += simulate_polls(*core, seed, 12);
	assert_true(drop_count > SEED_COUNT);
}

static void test_a_half_empty_ring_is_never_reported(void **core)
{
	const uint64_t overflows = health_get_losses(0).overflows;

	for (uint64_t seed = 1; seed <= SEED_COUNT; seed++)
		assert_int_equal(simulate_polls(*core, seed, 4), 0);
	assert_int_equal(health_get_losses(0).overflows, overflows);
}

static struct trumpet *monitor;

static int open_core(void **core)
{
	const struct trumpet_options options = {.size = sizeof(options), .core_memory = 16 << 20};

	return trumpet_open(&options, &monitor, NULL)
		       ?: trumpet_core_open(monitor, (struct trumpet_core **)core, NULL);
}

static int close_monitor(void **)
{
	trumpet_close(monitor);
	return 0;
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_every_drop_is_reported_before_its_window_ends),
		cmocka_unit_test(test_a_half_empty_ring_is_never_reported),
	};

	return cmocka_run_group_tests(tests, open_core, close_monitor);
}
