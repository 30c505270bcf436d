#include "plugin/thread_slots.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "app/ethdev/health.h"
#include "datapath/core.h"
#include "plugin/core_memory.h"
#include "util/counter.h"

constexpr uint64_t MAX_RUN_TIME_STEP_NS = 100 * NS_PER_US;
/* A thread that has left its queues for longer is taken to have stopped polling on purpose. */
constexpr uint64_t MAX_STALL_NS = 10 * NS_PER_S;
constexpr uint64_t RELEASE_AFTER_NS = NS_PER_S;

enum { MAX_SLOTS = 256, SPARE_SLOTS = 3, DEDUP_CAPACITY = 2048, CLOSE_TIMEOUT_MS = 1000 };

static struct trumpet *monitor;
static struct thread_slot slots[MAX_SLOTS];
static atomic_uint slot_count; /* its release publishes a new slot */
static pthread_key_t thread_exit_key;
static _Atomic uint64_t missed_packets, missed_from_ns;

thread_local struct thread_slot *current_slot __attribute__((tls_model("initial-exec")));

static bool try_change_state(struct thread_slot *slot, enum thread_slot_state from,
			     enum thread_slot_state to)
{
	return atomic_compare_exchange_strong_explicit(&slot->state, &from, to,
						       memory_order_acquire, memory_order_relaxed);
}

static void set_state(struct thread_slot *slot, enum thread_slot_state state)
{
	atomic_store_explicit(&slot->state, state, memory_order_release);
}

static void pause_core(struct thread_slot *slot)
{
	trumpet_core_pause(slot->core);
	counter_set(&slot->used_ns, 0);
}

static void on_thread_exit(void *argument)
{
	struct thread_slot *slot = argument;

	current_slot = NULL;
	for (int waited_ms = 0; waited_ms < CLOSE_TIMEOUT_MS; waited_ms++) {
		if (try_change_state(slot, SLOT_IDLE, SLOT_BUSY)) {
			pause_core(slot);
			poll_set_clear(&slot->queues);
			slot->polled_ns = slot->now_ns = 0;
			set_state(slot, SLOT_FREE);
			return;
		}
		usleep(1000);
	}
}

unsigned thread_slots_count_used(void)
{
	unsigned used_count = 0;

	for (unsigned i = 0; i < slot_count; i++)
		used_count += slots[i].state != SLOT_FREE;
	return used_count;
}

static void release_memory(struct thread_slot *slot)
{
	slot->is_populated = false;
	if (!core_memory_release(slot->core))
		slot->active_ns = NEVER;
}

/*
 * A spare slot's memory is released again after mlockall, which testpmd and Open vSwitch call. So
 * is that of a thread that polled only to flush the queues, as testpmd's main thread does.
 */
static void update_residency(struct thread_slot *slot)
{
	const uint64_t now_ns = clock_get_ns(CLOCK_REALTIME);
	const enum thread_slot_state state = slot->state;

	if (counter_get(&slot->used_ns)) {
		if (!slot->is_populated)
			core_memory_populate(slot->core);
		slot->is_populated = true;
		slot->active_ns = now_ns;
	} else if (state != SLOT_BUSY &&
		   sub_saturate_u64(now_ns, slot->active_ns) > RELEASE_AFTER_NS &&
		   !counter_get(&slot->core->counters[COUNTER_PACKETS]) &&
		   core_memory_is_resident(slot->core) &&
		   try_change_state(slot, state, SLOT_BORROWED)) {
		release_memory(slot);
		set_state(slot, state);
	}
}

static int add_slot(struct trumpet_error *error)
{
	struct thread_slot *slot = &slots[slot_count];

	slot->dedup = dedup_table_new(DEDUP_CAPACITY, DEDUP_RETENTION_NS);

	const int rc = slot->dedup ? trumpet_core_open(monitor, &slot->core, error)
				   : error_no_memory(error);

	if (rc) {
		dedup_table_free(slot->dedup);
		return rc;
	}
	dedup_table_set_tunnel_ports(slot->dedup, &slot->core->parser.tunnels);
	pause_core(slot);
	if (slot == slots) /* the first slot is certain to be used */
		slot->active_ns = NEVER;
	else
		release_memory(slot);
	slot_count++;
	return 0;
}

/* Windows end without a paused core, so they must not wait for it to report its queues' drops. */
static void pause_borrowed(struct thread_slot *slot, uint64_t used_ns, uint64_t now_ns)
{
	if (poll_set_has_started_queue(&slot->queues)) {
		slot->stalled_ns = used_ns;
		health_record_stall(used_ns);
		trumpet_core_missed(slot->core, 0, used_ns, now_ns);
	}
	slot->active_ns = used_ns;
	pause_core(slot);
}

void thread_slots_pause_inactive(void)
{
	uint64_t stalled_ns = 0;

	for (struct thread_slot *slot = slots; slot < slots + slot_count; slot++) {
		const uint64_t used_ns = counter_get(&slot->used_ns);
		const uint64_t now_ns = clock_get_ns(CLOCK_REALTIME);

		if (used_ns || slot->state == SLOT_FREE || now_ns - slot->stalled_ns > MAX_STALL_NS)
			slot->stalled_ns = 0;
		if (used_ns && (uint64_t)llabs((int64_t)(now_ns - used_ns)) > STALL_NS) {
			if (try_change_state(slot, SLOT_IDLE, SLOT_BORROWED)) {
				pause_borrowed(slot, used_ns, now_ns);
				set_state(slot, SLOT_IDLE);
			} else if (used_ns == counter_get(&slot->used_ns)) {
				slot->stalled_ns = used_ns; /* inside a callback */
			}
		}
		stalled_ns = stalled_ns ?: slot->stalled_ns;
	}
	health_record_stall(stalled_ns);
}

int thread_slots_add_spares(struct trumpet_error *error)
{
	int rc = 0;

	for (struct thread_slot *slot = slots; slot < slots + slot_count; slot++)
		update_residency(slot);
	while (!rc && slot_count < MAX_SLOTS &&
	       slot_count - thread_slots_count_used() < SPARE_SLOTS)
		rc = add_slot(error);
	return rc;
}

int thread_slots_open(struct trumpet *opened, struct trumpet_error *error)
{
	const int rc = pthread_key_create(&thread_exit_key, on_thread_exit);

	monitor = opened;
	if (rc)
		return error_set(error, rc, "cannot follow threads: %s", strerror(rc));
	return thread_slots_add_spares(error);
}

bool thread_slots_close(void)
{
	int waited_ms = 0;

	for (struct thread_slot *slot = slots; slot < slots + slot_count; slot++) {
		while (!try_change_state(slot, SLOT_IDLE, SLOT_BORROWED) &&
		       !try_change_state(slot, SLOT_FREE, SLOT_BORROWED)) {
			if (++waited_ms > CLOSE_TIMEOUT_MS)
				return false;
			usleep(1000);
		}
		dedup_table_free(slot->dedup);
	}
	return true;
}

void thread_slots_record_missed(uint64_t packets, uint64_t from_ns)
{
	uint64_t expected = 0;

	missed_packets += packets;
	atomic_compare_exchange_strong(&missed_from_ns, &expected, from_ns);
}

static NOINLINE struct thread_slot *acquire_slot(void)
{
	for (struct thread_slot *slot = slots; slot < slots + slot_count; slot++) {
		if (slot->state == SLOT_FREE && try_change_state(slot, SLOT_FREE, SLOT_BUSY)) {
			pthread_setspecific(thread_exit_key, slot);
			return current_slot = slot;
		}
	}
	return NULL;
}

static NOINLINE void report_missed(struct thread_slot *slot)
{
	const uint64_t from_ns = atomic_exchange(&missed_from_ns, 0);

	if (from_ns)
		trumpet_core_missed(slot->core, atomic_exchange(&missed_packets, 0),
				    min_u64(from_ns, slot->now_ns), slot->now_ns);
}

struct thread_slot *thread_slot_enter(void)
{
	struct thread_slot *slot = current_slot;

	if (UNLIKELY(!slot))
		slot = acquire_slot();
	else if (UNLIKELY(!try_change_state(slot, SLOT_IDLE, SLOT_BUSY)))
		slot = NULL;
	if (!slot)
		return NULL;

	const uint64_t previous_ns = slot->now_ns;

	slot->now_ns = live_clock_now(&slot->clock, slot->core);
	slot->previous_ns = previous_ns ?: slot->now_ns;
	slot->run_time_ns += min_u64(slot->now_ns - previous_ns, MAX_RUN_TIME_STEP_NS);
	if (UNLIKELY(counter_get(&missed_from_ns)))
		report_missed(slot);
	return slot;
}

void thread_slot_leave(struct thread_slot *slot, bool pause)
{
	if (pause)
		pause_core(slot);
	else
		counter_set(&slot->used_ns, slot->now_ns);
	set_state(slot, SLOT_IDLE);
}
