#include "poller.h"

#include <rte_mbuf_dyn.h>

#include "app/run/live_clock.h"
#include "datapath/core.h"
#include "monitor/sweeper.h"
#include "util/counter.h"

/* After a packet the core spins for SPIN_NS, then sleeps increasingly long, up to MAX_SLEEP_NS. */
constexpr uint64_t SPIN_NS = 200 * NS_PER_US;
constexpr uint64_t MAX_SLEEP_NS = 250 * NS_PER_US;
/* Waking costs tens of microseconds in a VM, so a link that stays silent is polled less often. */
constexpr uint64_t BACKOFF_AFTER_NS = NS_PER_S;
constexpr uint64_t BACKOFF_SLEEP_NS = NS_PER_MS;
/* Packets that waited longer than this for a poll did not all arrive together. */
constexpr uint64_t SPREAD_AFTER_NS = 100 * NS_PER_US;
/* A segment and its ACK cannot both arrive during a pass over the queues that is this short. */
constexpr uint64_t MIN_RTT_NS = 5 * NS_PER_US;
/* The kernel hands libpcap its packets in blocks, a few timer ticks after it stamps them. */
constexpr uint64_t KERNEL_TIMESTAMP_LAG_NS = 20 * NS_PER_MS;

enum { SEND_ATTEMPTS = 16 };

static_assert((int)RX_STREAM_CAPACITY == RX_BURST_SIZE, "a stream holds one burst");

struct poll_loop {
	struct poller *poller;
	struct trumpet_core *core;
	struct live_clock clock;
	struct stream_merger merger;  /* its latest_ns is the core's time, in every kind of round */
	uint64_t now_ns, previous_ns; /* of this round and the last */
	uint64_t received_ns;	      /* when a packet last arrived */

	/* Of the acquired queues: */
	unsigned generation;
	bool is_paired, has_unacquired;
	bool has_timestamps, can_overflow;
	uint64_t lag_ns; /* how far the core's time stays behind, for timestamps that come late */
	bool was_buffer_full;
};

/* Queue ownership */

static bool is_assigned(const struct poll_loop *loop, const struct port_queue *queue)
{
	const struct dpdk_port *port = queue->port;

	return (loop->is_paired ? queue->paired_poller : queue->balanced_poller) ==
		       loop->poller->index &&
	       !port->is_paused && !(port->peer && port->peer->is_paused);
}

static struct rx_stream *get_stream(const struct poller *poller, const struct port_queue *queue)
{
	return &poller->streams[queue - poller->shared->queues];
}

/* Also frees the packets that a paced capture had yet to play. */
static void release_queue(struct poller *poller, struct port_queue *queue)
{
	struct rx_stream *stream = get_stream(poller, queue);

	rte_pktmbuf_free_bulk(queue->buffer.packets + stream->next, stream->count - stream->next);
	*stream = (struct rx_stream){};
	queue->owner = nullptr;
}

/* Whoever pauses a port sets is_paused and then reads `owner`, so this does the reverse. */
static bool acquire_queue(struct poll_loop *loop, struct port_queue *queue)
{
	struct poller *expected = nullptr;

	if (queue->owner != loop->poller) {
		if (!is_assigned(loop, queue))
			return false;
		if (!atomic_compare_exchange_strong(&queue->owner, &expected, loop->poller)) {
			loop->has_unacquired = true;
			return false;
		}
	}
	if (is_assigned(loop, queue))
		return true;
	release_queue(loop->poller, queue);
	return false;
}

static bool should_pair(const struct poll_loop *loop)
{
	return loop->poller->shared->can_pair && loop->core->plan->read_mask & VAR_BIT(RTT);
}

static NOINLINE void acquire_queues(struct poll_loop *loop)
{
	struct poller *poller = loop->poller;
	struct poller_shared *shared = poller->shared;

	loop->generation = shared->generation;
	loop->is_paired = should_pair(loop);
	loop->has_unacquired = loop->has_timestamps = loop->can_overflow = false;
	poller->queue_count = 0;
	for (size_t i = 0; i < shared->queue_count; i++) {
		struct port_queue *queue = &shared->queues[i];

		if (!acquire_queue(loop, queue))
			continue;
		poller->queues[poller->queue_count++] = queue;
		loop->has_timestamps |= queue->port->has_timestamps;
		loop->can_overflow |= !(queue->port->traits.flags & DRIVER_LOSSLESS);
		if (queue->port->traits.flags & DRIVER_PCAP_INTERFACE)
			loop->lag_ns = KERNEL_TIMESTAMP_LAG_NS;
	}
}

static void update_queues(struct poll_loop *loop)
{
	const unsigned generation =
		atomic_load_explicit(&loop->poller->shared->generation, memory_order_relaxed);

	if (UNLIKELY(generation != loop->generation || loop->has_unacquired ||
		     should_pair(loop) != loop->is_paired))
		acquire_queues(loop);
}

/* Steps of every round */

static uint16_t receive_burst(const struct poll_loop *loop, struct port_queue *queue,
			      struct rte_mbuf **packets)
{
	const uint16_t count = rte_eth_rx_burst(queue->port->id, queue->id, packets, RX_BURST_SIZE);

	if (count && !(queue->port->traits.flags & DRIVER_LOSSLESS)) {
		overflow_add_burst(&queue->detector, loop->core, packets, count, RX_BURST_SIZE,
				   loop->now_ns, loop->now_ns);
	} else {
		overflow_restart(&queue->detector, loop->now_ns);
		queue->detector.was_short = count < RX_BURST_SIZE;
	}
	return count;
}

/* Forwards or frees packets that have been observed. */
static void dispose_packets(struct poll_loop *loop, struct port_queue *queue,
			    struct rte_mbuf **packets, uint16_t count)
{
	const struct dpdk_port *peer = queue->port->peer;
	uint16_t sent = 0;

	counter_add(&queue->received_count, count);
	loop->received_ns = loop->now_ns;
	for (int attempt = 0; peer && sent < count && attempt < SEND_ATTEMPTS; attempt++)
		sent += rte_eth_tx_burst(peer->id, queue->id, packets + sent, count - sent);
	if (sent == count)
		return;
	if (peer)
		counter_add(&queue->unsent_count, count - sent);
	rte_pktmbuf_free_bulk(packets + sent, count - sent);
}

/* The time that the core may advance to, if its queues have been checked until `checked_ns`. */
static uint64_t advance_clock(struct poll_loop *loop, uint64_t checked_ns)
{
	struct overflow_clock *clock = &loop->poller->clock;

	return LIKELY(loop->now_ns < clock->tick_ns)
		       ? loop->now_ns
		       : overflow_advance_clock(clock, loop->core, checked_ns, loop->now_ns);
}

static void read_clock(struct poll_loop *loop)
{
	const uint64_t offset_ns = loop->clock.offset_ns;

	loop->now_ns = live_clock_now(&loop->clock, loop->core);
	if (UNLIKELY(offset_ns != loop->clock.offset_ns))
		loop->previous_ns = loop->received_ns = loop->merger.latest_ns = loop->now_ns;
}

/*
 * Returns the earliest time to give packets that have waited since the last round. After a stall
 * their windows are unknown, so it marks the whole stall partial.
 */
static uint64_t get_wait_start(const struct poll_loop *loop, uint64_t end_ns)
{
	if (loop->now_ns - loop->previous_ns > STALL_NS)
		trumpet_core_missed(loop->core, 0, loop->previous_ns, loop->now_ns);
	return min_u64(max_u64(loop->previous_ns, end_ns - STALL_NS), end_ns);
}

/* The rounds. Each returns whether packets are still queued. */

/* The fast path: the last round was recent, so every packet gets the current time. */
static bool poll_direct(struct poll_loop *loop)
{
	bool is_behind = false;

	loop->merger.latest_ns = advance_clock(loop, loop->now_ns);
	for (size_t i = 0; i < loop->poller->queue_count; i++) {
		struct port_queue *queue = loop->poller->queues[i];
		struct rte_mbuf **packets = queue->buffer.packets;
		const uint16_t count = receive_burst(loop, queue, packets);

		if (!count)
			continue;
		driver_observe_mbufs(queue->port->traits, queue->port->interface, loop->core,
				     packets, nullptr, count, loop->now_ns);
		dispose_packets(loop, queue, packets, count);
		is_behind |= count == RX_BURST_SIZE;
	}
	return is_behind;
}

/* Passes over the queues until they are all drained at once, or a buffer is full. */
static uint32_t fill_buffers(struct poll_loop *loop)
{
	const struct poller *poller = loop->poller;
	uint32_t total = 0;

	loop->was_buffer_full = false;
	for (bool were_short = false;;) {
		const uint64_t start_ns = loop->now_ns;
		uint32_t pass_count = 0;
		bool are_short = true;

		for (size_t i = 0; i < poller->queue_count; i++) {
			struct port_queue *queue = poller->queues[i];
			struct rx_buffer *buffer = &queue->buffer;
			const uint16_t count =
				receive_burst(loop, queue, buffer->packets + buffer->count);

			buffer->count += count;
			pass_count += count;
			are_short &= queue->detector.was_short;
			loop->was_buffer_full |= count && buffer->count + RX_BURST_SIZE >
								  queue->port->buffer_capacity;
		}
		total += pass_count;
		if (!pass_count || loop->was_buffer_full)
			return total;
		read_clock(loop);
		if (were_short && are_short && loop->now_ns - start_ns <= MIN_RTT_NS)
			return total;
		were_short = are_short;
	}
}

static bool has_same_parse_flags(struct driver_traits a, struct driver_traits b)
{
	return a.snap_length == b.snap_length && !((a.flags ^ b.flags) & DRIVER_GUEST);
}

/* Spreads the packets' times evenly. With equal times, any four of a flow would be `is_burst`. */
static void observe_merged(struct poll_loop *loop, uint32_t total, uint64_t start_ns,
			   uint64_t end_ns)
{
	struct rx_merge *merge = &loop->poller->merge;
	const uint64_t step_ns = (end_ns - start_ns) / total;
	struct rte_mbuf *packets[2 * RX_BURST_SIZE];
	uint64_t times_ns[ARRAY_SIZE(packets)];
	uint16_t interfaces[ARRAY_SIZE(packets)];
	struct driver_traits traits = {};
	uint16_t count = 0;

	rx_merge_begin(merge, loop->is_paired);
	for (const struct rx_buffer *buffer; (buffer = rx_merge_pop(merge));) {
		const struct dpdk_port *port =
			container_of(buffer, const struct port_queue, buffer)->port;

		if (count == ARRAY_SIZE(packets) ||
		    (count && !has_same_parse_flags(traits, port->traits))) {
			driver_observe_merged(traits, interfaces, loop->core, packets, times_ns,
					      count);
			count = 0;
		}
		traits = port->traits;
		interfaces[count] = port->interface;
		packets[count] = buffer->packets[buffer->merged_count - 1];
		times_ns[count++] = end_ns - step_ns * --total;
	}
	driver_observe_merged(traits, interfaces, loop->core, packets, times_ns, count);
}

/*
 * Drains the queues before it observes anything. That shows whether a ring overflowed before a
 * window can end, and lets the packets share the time that they waited, in a plausible order.
 */
static bool poll_buffered(struct poll_loop *loop)
{
	struct poller *poller = loop->poller;
	const uint32_t total = fill_buffers(loop);
	uint64_t checked_ns = loop->now_ns;

	for (size_t i = 0; i < poller->queue_count; i++) {
		checked_ns = min_u64(checked_ns, poller->queues[i]->detector.checked_ns);
		rx_merge_add(&poller->merge, &poller->queues[i]->buffer);
	}
	loop->merger.latest_ns = advance_clock(loop, checked_ns);
	if (!total)
		return false;
	observe_merged(loop, total, get_wait_start(loop, loop->merger.latest_ns),
		       loop->merger.latest_ns);
	for (size_t i = 0; i < poller->queue_count; i++) {
		struct port_queue *queue = poller->queues[i];

		for (uint32_t offset = 0; offset < queue->buffer.count; offset += RX_BURST_SIZE)
			dispose_packets(loop, queue, queue->buffer.packets + offset,
					min_u64(queue->buffer.count - offset, RX_BURST_SIZE));
		queue->buffer.count = 0;
	}
	return loop->was_buffer_full;
}

/* Returns the whole-second shift that plays the first packet one to two seconds from now. */
static uint64_t get_pace_shift(struct poller_shared *shared, uint64_t first_ns, uint64_t now_ns)
{
	int64_t shift_seconds = SHIFT_UNKNOWN;
	const int64_t proposed = (int64_t)((now_ns - first_ns % NS_PER_S) / NS_PER_S) + 2 -
				 (int64_t)(first_ns / NS_PER_S);

	if (atomic_compare_exchange_strong(&shared->shift_seconds, &shift_seconds, proposed))
		shift_seconds = proposed;
	return (uint64_t)shift_seconds * NS_PER_S;
}

/* Sets the times of the stream from the pcap driver's timestamps, as Unix time. */
static void read_timestamps(struct poller_shared *shared, const struct port_queue *queue,
			    struct rx_stream *stream, uint64_t now_ns)
{
	for (uint32_t i = 0; i < stream->count; i++)
		stream->times_ns[i] =
			queue->port->timestamp_unit_ns *
			*RTE_MBUF_DYNFIELD(queue->buffer.packets[i], shared->timestamp_offset,
					   rte_mbuf_timestamp_t *);

	const bool is_paced = queue->port->traits.flags & DRIVER_PCAP_FILE;
	const uint64_t shift_ns =
		is_paced ? get_pace_shift(shared, stream->times_ns[0], now_ns) : 0;

	for (uint32_t i = 0; i < stream->count; i++)
		stream->times_ns[i] = is_paced ? stream->times_ns[i] + shift_ns
					       : min_u64(stream->times_ns[i], now_ns);
}

static void refill_stream(struct poll_loop *loop, struct port_queue *queue,
			  struct rx_stream *stream)
{
	const bool has_timestamps = queue->port->has_timestamps;

	stream->has_more = has_timestamps;
	if (!rx_stream_is_empty(stream))
		return;
	stream->next = 0;
	stream->count = receive_burst(loop, queue, queue->buffer.packets);
	stream->has_more = has_timestamps && stream->count == RX_STREAM_CAPACITY;
	if (stream->count && has_timestamps) {
		read_timestamps(loop->poller->shared, queue, stream, loop->now_ns);
	} else if (stream->count) {
		const uint64_t wait_ns = loop->now_ns - get_wait_start(loop, loop->now_ns);

		for (uint32_t i = 0; i < stream->count; i++)
			stream->times_ns[i] =
				loop->now_ns - wait_ns / stream->count * (stream->count - 1 - i);
	}
}

/* For a core with a port whose packets have timestamps. The queues are merged by those. */
static bool poll_timestamped(struct poll_loop *loop)
{
	struct poller *poller = loop->poller;
	bool is_behind = false;

	for (size_t i = 0; i < poller->queue_count; i++) {
		struct port_queue *queue = poller->queues[i];

		refill_stream(loop, queue, get_stream(poller, queue));
		is_behind |= !queue->port->has_timestamps && !queue->detector.was_short;
	}
	advance_clock(loop, loop->now_ns);
	for (struct rx_stream_range range;
	     stream_merger_pop(&loop->merger, loop->now_ns, &range);) {
		struct port_queue *queue = &poller->shared->queues[range.stream_index];
		struct rte_mbuf **packets = queue->buffer.packets + range.first;

		driver_observe_mbufs(queue->port->traits, queue->port->interface, loop->core,
				     packets,
				     poller->streams[range.stream_index].times_ns + range.first,
				     range.count, loop->merger.latest_ns);
		dispose_packets(loop, queue, packets, range.count);
	}
	if (stream_merger_needs_refill(&loop->merger))
		return true;
	loop->merger.latest_ns = max_u64(loop->merger.latest_ns, loop->now_ns - loop->lag_ns);
	return is_behind;
}

static bool poll_queues(struct poll_loop *loop)
{
	const bool was_buffer_full = loop->was_buffer_full;

	update_queues(loop);
	loop->was_buffer_full = false;
	loop->previous_ns = loop->now_ns;
	read_clock(loop);
	if (loop->has_timestamps)
		return poll_timestamped(loop);
	/* A round with a full buffer is long, and must not be the cause of another. */
	if (loop->is_paired ||
	    (loop->can_overflow && loop->now_ns >= loop->poller->clock.tick_ns) ||
	    (loop->now_ns - loop->previous_ns > SPREAD_AFTER_NS && !was_buffer_full))
		return poll_buffered(loop);
	return poll_direct(loop);
}

/* A sleep is at most a quarter of the idle time so far, which bounds the error in packet times. */
static void sleep_if_idle(const struct poll_loop *loop)
{
	const uint64_t idle_ns = loop->now_ns - loop->received_ns;
	const uint64_t period_ns = idle_ns < BACKOFF_AFTER_NS ? MAX_SLEEP_NS : BACKOFF_SLEEP_NS;

	if (idle_ns < SPIN_NS || loop->poller->shared->settings->busy_poll)
		return;
	live_clock_sleep(&loop->clock, min_u64(loop->now_ns + idle_ns / 4,
					       next_multiple(loop->now_ns, period_ns)));
}

void poller_run(struct poller *poller)
{
	struct poll_loop loop = {
		.poller = poller,
		.core = poller->core,
		.merger = {.streams = poller->streams, .stream_count = poller->shared->queue_count},
	};
	struct sweeper sweeper = {};

	poller->merge.parser.tunnels = loop.core->parser.tunnels;
	live_clock_reduce_timer_slack();
	read_clock(&loop);
	/* The core adopts its first plan here, and the queue assignment depends on it. */
	trumpet_core_pause(loop.core);
	acquire_queues(&loop);
	loop.merger.latest_ns = advance_clock(&loop, loop.now_ns) - loop.lag_ns;
	trumpet_sweep(loop.core, loop.merger.latest_ns, SWEEP_BUDGET_NS);
	while (!stop_is_requested()) {
		const bool is_behind = poll_queues(&loop);

		if (!sweeper_step(&sweeper, loop.core, loop.merger.latest_ns, is_behind))
			sleep_if_idle(&loop);
	}
	/* Drain the packets that arrived before the stop. */
	for (int round = 0; poll_queues(&loop) && round < UINT16_MAX / RX_BURST_SIZE;)
		round++;
	for (size_t i = 0; i < poller->queue_count; i++)
		release_queue(poller, poller->queues[i]);
	trumpet_sweep(loop.core, loop.now_ns, SWEEP_BUDGET_NS);
}
