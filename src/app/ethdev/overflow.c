#include "app/ethdev/overflow.h"

#include "app/ethdev/health.h"
#include "util/clock.h"

enum {
	/* Vectorised drivers return at most this many descriptors a call, in groups of up to 8. */
	MAX_VECTOR_BURST = 32,
	VECTOR_GROUP = 8,
	/* Drivers give descriptors back to the device in batches of up to this size. */
	MAX_REFILL_BATCH = 64,
};

struct burst_size {
	uint32_t packets, segments;
};

static uint16_t get_chain_length(uint16_t port_id, const struct rte_eth_rxq_info *info)
{
	uint16_t mtu;

	if (!(info->conf.offloads & RTE_ETH_RX_OFFLOAD_SCATTER) ||
	    rte_eth_dev_get_mtu(port_id, &mtu))
		return 1;

	const uint32_t size = RTE_PKTMBUF_HEADROOM + mtu + RTE_ETHER_HDR_LEN + RTE_ETHER_CRC_LEN;
	const uint32_t buffer_size = rte_pktmbuf_data_room_size(info->mp);

	/* mlx5's multi-packet pool holds no mbufs, and its packets take one stride each. */
	return buffer_size < RTE_ETHER_MIN_LEN
		       ? 1
		       : (uint16_t)rte_align32pow2((size + buffer_size - 1) / buffer_size);
}

void overflow_configure(struct overflow_detector *detector, struct driver_traits traits,
			uint32_t ring_size)
{
	struct rte_eth_rxq_info info;

	detector->driver_flags = traits.flags;
	detector->chain_length = 1;
	detector->may_chain = true;
	if (!rte_eth_rx_queue_info_get(detector->port_id, detector->queue_id, &info) &&
	    info.nb_desc) {
		ring_size = info.nb_desc;
		/* Drivers with a ring_size, such as virtio, chain whatever the configuration. */
		detector->may_chain = info.scattered_rx ||
				      info.conf.offloads & (RTE_ETH_RX_OFFLOAD_SCATTER |
							    RTE_ETH_RX_OFFLOAD_TCP_LRO) ||
				      traits.ring_size;
		if (traits.flags & DRIVER_FIXED_CHAINS && info.mp)
			detector->chain_length = get_chain_length(detector->port_id, &info);
	}
	detector->threshold =
		ring_size - min_u64(ring_size / 2, max_u64(ring_size / 8, MAX_REFILL_BATCH));
}

/* Whether the driver could have returned another packet of the burst's average size. */
static bool is_short(struct burst_size burst, uint16_t capacity)
{
	const uint32_t limit =
		capacity < VECTOR_GROUP
			? capacity
			: round_down(min_u64(capacity, MAX_VECTOR_BURST), VECTOR_GROUP);

	return burst.segments * (burst.packets + 1U) <= limit * burst.packets;
}

/*
 * The descriptors that are still waiting in the ring, or 0 if unknown. Later DPDK releases return
 * 0 instead of -ENOTSUP for a driver that cannot count, so 0 never means an empty ring.
 */
static uint32_t count_waiting(const struct overflow_detector *detector, struct burst_size burst)
{
	const int count = detector->driver_flags & DRIVER_NO_QUEUE_COUNT
				  ? 0
				  : rte_eth_rx_queue_count(detector->port_id, detector->queue_id);

	if (count <= 0)
		return 0;
	return detector->driver_flags & DRIVER_COUNTS_PACKETS
		       ? (uint64_t)count * burst.segments / burst.packets
		       : (uint32_t)count;
}

void overflow_add_burst(struct overflow_detector *detector, struct trumpet_core *core,
			struct rte_mbuf *const *mbufs, uint16_t count, uint16_t capacity,
			uint64_t before_ns, uint64_t latest_ns)
{
	struct burst_size burst = {.packets = count, .segments = count};

	for (uint16_t i = 0; detector->may_chain && i < count; i++)
		burst.segments += mbufs[i]->nb_segs - 1;

	const uint32_t descriptors =
		max_u64(burst.segments, burst.packets * detector->chain_length);
	const bool was_short = detector->was_short;
	const uint64_t polled_ns = detector->polled_ns;

	detector->backlog += descriptors;
	detector->was_short = is_short(burst, capacity);
	detector->polled_ns = before_ns;

	/*
	 * Whatever the ring has held since checked_ns is either in the backlog or still waiting, so
	 * counting the waiting descriptors decides whether it was full without draining it.
	 */
	const bool should_count = detector->backlog >= detector->threshold / 4 ||
				  latest_ns >= next_multiple(detector->checked_ns, NS_PER_MS);
	const uint32_t waiting = should_count ? count_waiting(detector, burst) : 0;

	if (UNLIKELY(detector->backlog + waiting >= detector->threshold)) {
		/* The delay that filled the ring may have come after the caller read the clock. */
		const uint64_t now_ns = clock_get_ns(CLOCK_REALTIME);

		trumpet_core_missed(core, 0, detector->checked_ns, now_ns);
		health_record_overflow(detector->port_id, now_ns);
	} else if (!waiting) {
		/* A single short burst proves nothing: drivers also stop at the ring's end. */
		if (was_short && detector->was_short) {
			detector->checked_ns = polled_ns;
			detector->backlog = descriptors;
		}
		return;
	}
	detector->checked_ns = detector->polled_ns = latest_ns;
	detector->backlog = 0;
}

uint64_t overflow_advance_clock(struct overflow_clock *clock, struct trumpet_core *core,
				uint64_t checked_ns, uint64_t now_ns)
{
	const uint64_t time_ns = min_u64(now_ns, next_multiple(checked_ns, NS_PER_MS) - 1);

	if (time_ns < clock->tick_ns)
		return clock->tick_ns - 1;
	health_report_loss(core, &clock->reported_ns, time_ns);
	clock->tick_ns = next_multiple(time_ns, NS_PER_MS);
	return time_ns;
}
