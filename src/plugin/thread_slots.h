/*
 * A core and its state for each thread of the program. Those threads start and end unannounced.
 *
 * A polling thread may not allocate or block, so the maintenance thread opens spare slots in
 * advance, and each polling thread acquires one when it first has work. The slot is freed when its
 * thread ends. If the thread only stops polling, the maintenance thread borrows the slot to pause
 * its core, which publishes the last counts.
 *
 * The memory of a spare slot is not resident. It is faulted in once a thread polls with the slot.
 */
#pragma once

#include <stdatomic.h>

#include "app/dedup/dedup_table.h"
#include "app/run/live_clock.h"
#include "monitor/sweeper.h"
#include "plugin/poll_set.h"

/* Duplicates are sent within one iteration of a switch's loop, or while it batches output. */
constexpr uint64_t DEDUP_RETENTION_NS = NS_PER_MS;

enum thread_slot_state { SLOT_FREE, SLOT_IDLE, SLOT_BUSY, SLOT_BORROWED };

/* The thread that sets `state` to busy or borrowed owns the other members until it resets it. */
struct thread_slot {
	alignas(CACHE_LINE) _Atomic enum thread_slot_state state;
	_Atomic uint64_t used_ns; /* 0 while the core is paused; readable by any thread */
	struct trumpet_core *core;
	struct dedup_table *dedup;
	struct live_clock clock;
	struct sweeper sweeper;
	uint64_t now_ns, previous_ns; /* the thread's last two clock readings */
	uint64_t run_time_ns; /* follows now_ns, by at most MAX_RUN_TIME_STEP_NS a callback */
	uint64_t polled_ns;
	struct poll_set queues;
	uint64_t offloaded_until_ns; /* the run time until which an offloaded frame is retained */

	/* Only for the maintenance thread: */
	bool is_populated;
	uint64_t active_ns;  /* when it was last seen polling, or NEVER to keep its memory */
	uint64_t stalled_ns; /* when the thread last polled, if its queues are unserved; else 0 */
};

/*
 * The calling thread's slot, or NULL. The thread may read the slot's times without entering it.
 * With this TLS model a thread's first access allocates nothing, although the plugin is dlopened.
 */
extern thread_local struct thread_slot *current_slot __attribute__((tls_model("initial-exec")));

/* For the maintenance thread, or before it starts and after it ends. */

int thread_slots_open(struct trumpet *opened, struct trumpet_error *error);
/* Opens slots until SPARE_SLOTS are free, and makes the memory of those in use resident. */
int thread_slots_add_spares(struct trumpet_error *error);
/* Pauses the core of each thread that has had no callback for STALL_NS. */
void thread_slots_pause_inactive(void);
/* Borrows every slot permanently, so that the monitor can close. False if one stays busy. */
bool thread_slots_close(void);

/* For any thread. */

unsigned thread_slots_count_used(void);
/*
 * Records `packets` (0 if unknown) as missed since `from_ns`. The next slot entered reports them.
 */
void thread_slots_record_missed(uint64_t packets, uint64_t from_ns);

/* For polling threads. */

/*
 * Locks and returns the calling thread's slot, with its times updated. NULL if none is available.
 */
struct thread_slot *thread_slot_enter(void);
/* Unlocks the slot. With `should_pause`, windows may end without this thread. */
void thread_slot_leave(struct thread_slot *slot, bool should_pause);
