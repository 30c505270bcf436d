/*
 * Detects that a receive ring may have been full, from the bursts that drain it.
 *
 * Drop counters cannot date a drop: some drivers have none, some update theirs once a second, and
 * reading one can block for 50 ms. But a ring that was full yields about its size in descriptors
 * before it is empty again, and the polling thread sees that at once. Until it knows either way,
 * the thread must keep its core from ending a window: see overflow_advance_clock.
 *
 * A detector belongs to the thread that polls its queue. No function allocates, locks or blocks.
 * An update costs a few instructions, and under load an occasional rte_eth_rx_queue_count.
 */
#pragma once

#include "app/ethdev/driver.h"

/* The smallest ring in common use, for a queue whose size cannot be found out. */
enum { OVERFLOW_DEFAULT_RING_SIZE = 256 };

struct overflow_detector {
	uint64_t checked_ns;   /* every overflow before this time has been reported */
	uint64_t polled_ns;    /* the `before_ns` of the last burst */
	uint32_t backlog;      /* descriptors received since checked_ns */
	uint32_t threshold;    /* a backlog of this size means that the ring may have been full */
	uint16_t chain_length; /* the minimum descriptors that a packet takes */
	uint16_t port_id, queue_id;
	uint16_t driver_flags;
	bool may_chain;
	bool was_short; /* the last burst was smaller than the driver could have returned */
};

/*
 * Sets the threshold of a started queue, whose port_id and queue_id the detector must have.
 * `ring_size` is used if the driver does not report one.
 */
void overflow_configure(struct overflow_detector *detector, struct driver_traits traits,
			uint32_t ring_size);

/* Starts over at `now_ns`, without reporting anything. */
static inline void overflow_restart(struct overflow_detector *detector, uint64_t now_ns)
{
	detector->checked_ns = detector->polled_ns = now_ns;
	detector->backlog = 0;
	detector->was_short = true;
}

/*
 * Accounts for a burst of `count` mbufs, at least one, out of the `capacity` that was asked for.
 * After an empty burst, call overflow_restart. The clock read `before_ns` before the burst, and
 * `latest_ns` either then or after it. Reports an overflow to `core` and to health.h.
 */
void overflow_add_burst(struct overflow_detector *detector, struct trumpet_core *core,
			struct rte_mbuf *const *mbufs, uint16_t count, uint16_t capacity,
			uint64_t before_ns, uint64_t latest_ns);

/* All zeros is ready to use. */
struct overflow_clock {
	uint64_t tick_ns; /* the start of the millisecond after the core's */
	uint64_t reported_ns;
};

/*
 * Returns the time to give `core`, once `now_ns` has reached tick_ns. `checked_ns` is the earliest
 * of its queues'. Windows end on whole milliseconds, so the result stays within that millisecond.
 * Reports the losses that health.h knows of.
 */
uint64_t overflow_advance_clock(struct overflow_clock *clock, struct trumpet_core *core,
				uint64_t checked_ns, uint64_t now_ns);
