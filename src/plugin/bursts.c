#include "plugin/bursts.h"

#include <rte_errno.h>
#include <rte_mbuf_dyn.h>

#include "datapath/core.h"
#include "plugin/thread_slots.h"

/* A thread that has not polled an ethdev for this long may never sweep again, so it pauses. */
constexpr uint64_t POLL_TIMEOUT_NS = 5 * NS_PER_MS;
/* Skipped polls read no clock, so only a thread that polls this often skips any. */
constexpr uint64_t MAX_SKIPPED_NS = 50 * NS_PER_US;
/* No event announces that a queue has been set up again, so its size is read this often. */
constexpr uint64_t CONFIGURE_PERIOD_NS = 10 * NS_PER_MS;

enum {
	BATCH_SIZE = BURST_FRAMES,
	EMPTY_POLLS_SKIPPED = 7, /* a switch polls many idle queues between its busy ones */
};

static uint64_t counted_flag;
static _Atomic struct driver_traits port_traits[RTE_MAX_ETHPORTS];
static _Atomic uint16_t port_interfaces[RTE_MAX_ETHPORTS];
static thread_local unsigned polls_to_skip __attribute__((tls_model("initial-exec")));

int bursts_init(struct trumpet_error *error)
{
	const int bit =
		rte_mbuf_dynflag_register(&(struct rte_mbuf_dynflag){.name = "trumpet_counted"});

	if (bit < 0)
		return error_set(error, ENOSPC, "DPDK has no mbuf flag to spare: %s",
				 rte_strerror(rte_errno));
	counted_flag = UINT64_C(1) << bit;
	return 0;
}

void bursts_set_traits(uint16_t port, struct driver_traits traits)
{
	atomic_store_explicit(&port_traits[port], traits, memory_order_relaxed);
}

void bursts_set_name(uint16_t port, const char *name)
{
	trumpet_interface_close(
		atomic_exchange(&port_interfaces[port], trumpet_interface_open(name)));
}

static uint16_t get_interface(uint16_t port)
{
	return atomic_load_explicit(&port_interfaces[port], memory_order_relaxed);
}

static struct driver_traits get_traits(uint16_t port)
{
	return atomic_load_explicit(&port_traits[port], memory_order_relaxed);
}

/* Flags the mbufs that are not yet counted, lists them in `uncounted`, and returns their count. */
static uint16_t flag_uncounted(struct rte_mbuf **mbufs, unsigned count, struct rte_mbuf **uncounted)
{
	const uint64_t flag = counted_flag;
	uint16_t uncounted_count = 0;

	for (unsigned i = 0; i < count; i++)
		if (mbuf_try_set_flag(mbufs[i], flag))
			uncounted[uncounted_count++] = mbufs[i];
	return uncounted_count;
}

static uint64_t get_core_time(struct thread_slot *slot)
{
	return poll_set_get_time(&slot->queues, slot->core, slot->now_ns, slot->run_time_ns);
}

/*
 * The program does not reconfigure a queue while it polls it, so this thread can query it safely.
 */
static NOINLINE void configure_queue(struct rx_queue *queue, uint64_t now_ns)
{
	queue->traits = get_traits(queue->detector.port_id);
	/* The ports below a stacked one have detectors of their own. */
	queue->can_overflow = !(queue->traits.flags & (DRIVER_LOSSLESS | DRIVER_STACKED));
	queue->has_stale_flags =
		(queue->has_stale_flags || queue->traits.flags & DRIVER_STALE_FLAGS) &&
		!(queue->traits.flags & DRIVER_STACKED);
	queue->configured_ns = now_ns;
	if (queue->can_overflow)
		overflow_configure(&queue->detector, queue->traits,
				   queue->traits.ring_size ?: OVERFLOW_DEFAULT_RING_SIZE);
}

static void record_poll(const struct thread_slot *slot, struct rx_queue *queue)
{
	queue->run_time_ns = slot->run_time_ns;
	counter_set(&queue->polled_ns, slot->now_ns);
}

static void track_queue(struct thread_slot *slot, struct rx_queue *queue)
{
	if (UNLIKELY(slot->now_ns - queue->configured_ns > CONFIGURE_PERIOD_NS))
		configure_queue(queue, slot->now_ns);
	if (UNLIKELY(queue->can_overflow && !poll_set_contains(&slot->queues, queue)))
		poll_set_add(&slot->queues, queue, slot->run_time_ns);
	record_poll(slot, queue);
	slot->polled_ns = slot->now_ns;
}

/*
 * A bond's packets have already been through the callback of one of its members. On other ports a
 * flag is stale: vectorised virtio reuses mbufs and never writes ol_flags. Clearing the flags takes
 * another pass, so it is done only for a queue that is known to need it.
 */
static void observe_received(struct thread_slot *slot, struct rx_queue *queue,
			     struct rte_mbuf **mbufs, uint16_t count, uint64_t time_ns)
{
	struct trumpet_core *core = slot->core;
	const uint64_t flag = counted_flag;

	if (UNLIKELY(queue->has_stale_flags))
		for (uint16_t i = 0; i < count; i++)
			mbufs[i]->ol_flags &= ~flag;
	driver_observe_unflagged(queue->traits, get_interface(queue->detector.port_id), core, mbufs,
				 count, time_ns, flag);
	dedup_table_save_burst(slot->dedup, core, slot->run_time_ns, queue->detector.port_id);

	const uint32_t observed =
		core->burst.offloaded_mask ? core->offload.original_count : core->burst.count;

	if (UNLIKELY(core->burst.offloaded_mask))
		slot->offloaded_until_ns = slot->run_time_ns + DEDUP_RETENTION_NS;
	if (UNLIKELY(observed < count) && !(queue->traits.flags & DRIVER_STACKED)) {
		trumpet_core_missed(core, count - observed, time_ns, time_ns);
		queue->has_stale_flags = true;
	}
}

/* For a thread that has no slot at the moment. */
static NOINLINE void report_missed_burst(uint16_t port, struct rte_mbuf **mbufs, uint16_t count)
{
	const bool is_stacked = get_traits(port).flags & DRIVER_STACKED;
	uint16_t missed = 0;

	for (uint16_t i = 0; i < count; i++)
		missed += mbuf_try_set_flag(mbufs[i], counted_flag) || !is_stacked;
	if (missed)
		thread_slots_record_missed(missed, clock_get_ns(CLOCK_REALTIME));
}

static bool skip_empty_poll(struct rx_queue *queue)
{
	const struct thread_slot *slot = current_slot;

	if (!polls_to_skip || !slot ||
	    (queue->can_overflow && !poll_set_contains(&slot->queues, queue)))
		return false;
	polls_to_skip--;
	overflow_restart(&queue->detector, slot->now_ns);
	record_poll(slot, queue);
	return true;
}

uint16_t bursts_on_rx(uint16_t port, uint16_t, struct rte_mbuf **mbufs, uint16_t count,
		      uint16_t capacity, void *user)
{
	struct rx_queue *queue = user;

	if (!count && skip_empty_poll(queue))
		return 0;

	struct thread_slot *slot = thread_slot_enter();

	if (UNLIKELY(!slot)) {
		report_missed_burst(port, mbufs, count);
		return count;
	}
	track_queue(slot, queue);
	if (count)
		counter_set(&queue->received_ns, slot->now_ns);
	/* The clock was read after the burst, and the thread may have been delayed in between. */
	if (count && queue->can_overflow)
		overflow_add_burst(&queue->detector, slot->core, mbufs, count, capacity,
				   slot->previous_ns, slot->now_ns);
	else
		overflow_restart(&queue->detector, slot->previous_ns);

	const uint64_t time_ns = get_core_time(slot);

	for (unsigned offset = 0; offset < count; offset += BATCH_SIZE)
		observe_received(slot, queue, mbufs + offset, min_u64(count - offset, BATCH_SIZE),
				 time_ns);

	const bool has_backlog = count == capacity;
	const bool has_work = sweeper_step(&slot->sweeper, slot->core, time_ns, has_backlog);
	const bool is_slow = slot->now_ns - slot->previous_ns > MAX_SKIPPED_NS;

	polls_to_skip = (has_work && !has_backlog) || is_slow ? 0 : EMPTY_POLLS_SKIPPED;
	thread_slot_leave(slot, false);
	return count;
}

/* Records a transmitted mbuf in the dedup table, and returns whether it is a duplicate. */
static bool observe_egress_copy(struct thread_slot *slot, uint16_t port,
				const struct rte_mbuf *mbuf)
{
	struct trumpet_frame frame;

	/* Set each member directly: copying a temporary would stall on store forwarding. */
	frame.data = rte_pktmbuf_mtod(mbuf, const void *);
	frame.time_ns = slot->run_time_ns;
	frame.captured = mbuf->data_len;
	frame.length = mbuf->pkt_len;
	frame.link = TRUMPET_LINK_ETHERNET;
	return dedup_table_observe(
		slot->dedup, &frame,
		(struct observation_point){.interface = port, .direction = DIRECTION_EGRESS});
}

static bool has_recent_offload(const struct thread_slot *slot)
{
	return slot && slot->run_time_ns < slot->offloaded_until_ns;
}

/* `uncounted` lists those of the `count` mbufs that lacked the flag, in order. */
static void observe_sent(uint16_t port, struct rte_mbuf *const *mbufs, unsigned count,
			 struct rte_mbuf **uncounted, uint16_t uncounted_count)
{
	struct thread_slot *slot = thread_slot_enter();
	uint16_t next_index = 0, original_count = 0;

	if (!slot) {
		if (uncounted_count)
			thread_slots_record_missed(uncounted_count, clock_get_ns(CLOCK_REALTIME));
		return;
	}
	for (unsigned i = 0; i < count; i++) {
		const struct rte_mbuf *next =
			next_index < uncounted_count ? uncounted[next_index] : NULL;

		if (mbufs[i] == next) {
			next_index++;
			if (!observe_egress_copy(slot, port, mbufs[i]))
				uncounted[original_count++] = mbufs[i];
		} else if (has_recent_offload(slot) && (i + 1 == count || mbufs[i + 1] == next)) {
			/*
			 * Open vSwitch trims an offloaded frame to its first segment, which keeps
			 * the flag. The new mbufs that follow are known as copies only through it.
			 */
			observe_egress_copy(slot, port, mbufs[i]);
		}
	}
	trumpet_observe_mbufs(
		slot->core, uncounted, NULL, original_count, get_core_time(slot),
		TRUMPET_EGRESS | TRUMPET_INTERFACE(get_interface(port)) |
			(get_traits(port).flags & DRIVER_GUEST ? 0 : TRUMPET_SENT_HERE));
	thread_slot_leave(slot,
			  slot->now_ns - slot->polled_ns > POLL_TIMEOUT_NS && !slot->queues.count);
}

uint16_t bursts_on_tx(uint16_t port, uint16_t, struct rte_mbuf **mbufs, uint16_t count, void *)
{
	for (unsigned offset = 0; offset < count; offset += BATCH_SIZE) {
		const unsigned batch_count = (unsigned)min_u64(count - offset, BATCH_SIZE);
		struct rte_mbuf *uncounted[BATCH_SIZE];
		const uint16_t uncounted_count =
			flag_uncounted(mbufs + offset, batch_count, uncounted);

		if (uncounted_count || UNLIKELY(has_recent_offload(current_slot)))
			observe_sent(port, mbufs + offset, batch_count, uncounted, uncounted_count);
	}
	return count;
}
