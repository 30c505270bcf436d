/*
 * The receive queues that one of the program's threads polls, as far as the plugin can tell.
 *
 * The plugin sees one burst at a time, and a delay may have overflowed a queue that the thread has
 * yet to poll. So the thread's core enters a new millisecond only when every queue of the set has
 * been checked in it. That usually takes one more round of polling.
 *
 * A set belongs to its thread's slot. A queue belongs to whichever thread polls it, and lasts as
 * long as the process. Nothing here allocates, locks or blocks.
 */
#pragma once

#include <stdatomic.h>

#include "app/ethdev/overflow.h"

enum { POLL_SET_CAPACITY = 256 };

struct rx_queue {
	alignas(CACHE_LINE) struct overflow_detector detector;
	struct poll_set *_Atomic set; /* or NULL; other sets may still have a stale entry */
	uint64_t run_time_ns;	      /* of the polling thread, at the last poll */
	uint64_t configured_ns;
	struct driver_traits traits;
	bool can_overflow, has_stale_flags;
	_Atomic uint64_t polled_ns, received_ns; /* any thread may read these */
	struct rx_queue *next;			 /* of the same port */
};

/* All zeros is an empty set. */
struct poll_set {
	struct overflow_clock clock;
	uint32_t count;
	struct rx_queue *queues[POLL_SET_CAPACITY];
};

/*
 * `run_time_ns` is that of the thread's slot, which does not advance while the thread is delayed.
 */

/* Adds a queue that is not in the set, if the thread polls it often enough to wait for. */
void poll_set_add(struct poll_set *set, struct rx_queue *queue, uint64_t run_time_ns);
void poll_set_clear(struct poll_set *set);
bool poll_set_has_started_queue(const struct poll_set *set);

/* The slow path of poll_set_get_time, once a millisecond. */
uint64_t poll_set_tick(struct poll_set *set, struct trumpet_core *core, uint64_t now_ns,
		       uint64_t run_time_ns);

/* Reports any loss to `core`, and returns the time to give it, which is at most `now_ns`. */
static inline uint64_t poll_set_get_time(struct poll_set *set, struct trumpet_core *core,
					 uint64_t now_ns, uint64_t run_time_ns)
{
	return LIKELY(now_ns < set->clock.tick_ns) ? now_ns
						   : poll_set_tick(set, core, now_ns, run_time_ns);
}

static inline bool poll_set_contains(const struct poll_set *set, const struct rx_queue *queue)
{
	return atomic_load_explicit(&queue->set, memory_order_relaxed) == set;
}

/* While a port is stopped, its bursts use an empty table of callbacks instead of the port's own. */
static inline bool ethdev_is_queue_started(const struct rte_ethdev_qdata *queues, uint16_t queue_id)
{
	return __atomic_load_n(&queues->clbk[queue_id], __ATOMIC_RELAXED);
}
