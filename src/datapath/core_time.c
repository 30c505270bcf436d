/* A core's time: ticks, epochs, plan changes, pauses, and the deferred work of trumpet_sweep. */
#include "datapath/tcp.h"

/* A live core that gets no call for longer than this was suspended, or its clock was stepped. */
constexpr uint64_t MAX_IDLE_NS = 10 * NS_PER_S;

/* The costs that a sweep budgets for, assuming that every access misses the cache. */
enum { EXPIRY_NS_PER_SLOT = 20, NS_PER_MSG = 150, MSGS_PER_READ = 32, MSGS_PER_BURST = 256 };

static bool is_replay(const struct trumpet_core *core)
{
	return core->settings.gather != NULL;
}

static void rewind_if_read(struct stats_ring *ring)
{
	if (counter_get(&ring->shared->tail) == stats_ring_get_head(ring))
		stats_ring_rewind(ring);
}

static void publish_counters(struct trumpet_core *core)
{
	counter_set(&core->counters[COUNTER_FLOWS], core->flows.count);
	counter_set(&core->counters[COUNTER_FORGOTTEN], core->flows.evicted_count);
	counter_set(&core->counters[COUNTER_SEARCHES], core->classes.searches);
	counter_set(&core->counters[COUNTER_SHED_BYTES], core->shed_bytes);
}

static void publish_long_accums(struct trumpet_core *core)
{
	core_flush_samples(core);
	stats_ring_publish_block(&core->stats, &core->long_stats, core->long_epoch_start_ns);
}

void core_reset_classes(struct trumpet_core *core, struct core_plan *core_plan)
{
	publish_long_accums(core);
	class_table_reset(&core->classes, core_plan);
	core->burst.class_slot_mask = 0;
}

/*
 * A second accumulator for each packet pays only if flows have few packets in an epoch. The two
 * ratios differ so that the choice does not oscillate.
 */
static void choose_tiers(struct trumpet_core *core)
{
	enum { ENABLE_PACKETS_PER_FLOW = 8, DISABLE_PACKETS_PER_FLOW = 16 };
	const uint64_t epoch_packets =
		(core->packet_serial - core->long_epoch_serial) /
		(core->plan->long_epoch_ns /
		 min_u64(core->plan->slice_ns ?: NEVER, core->plan->epoch_ns));
	const bool merges_tiers =
		epoch_packets > core->flows.count * (core->classes.merges_tiers
							     ? ENABLE_PACKETS_PER_FLOW
							     : DISABLE_PACKETS_PER_FLOW);

	core->long_epoch_serial = core->packet_serial;
	if (merges_tiers != core->classes.merges_tiers &&
	    core->plan->long_epoch_ns > core->plan->epoch_ns) {
		core_reset_classes(core, core->classes.core_plan);
		core->classes.merges_tiers = merges_tiers;
	}
}

static void update_long_epoch(struct trumpet_core *core)
{
	const uint64_t start_ns =
		round_down(core->stats.late_ns ?: core->now_ns, core->plan->long_epoch_ns);

	if (start_ns == core->long_epoch_start_ns)
		return;
	publish_long_accums(core);
	core->long_epoch_start_ns = start_ns;
	choose_tiers(core);
}

void core_publish(struct trumpet_core *core)
{
	core_flush_samples(core);
	update_long_epoch(core);
	if (stats_ring_should_publish(&core->long_stats))
		publish_long_accums(core);
	stats_ring_publish(&core->stats);
	/* Classifying a flow again clears flow.accum, so no flow has to be visited here. */
	if (UNLIKELY(stats_ring_rebase(&core->stats) || stats_ring_rebase(&core->long_stats))) {
		core_reset_classes(core, core->classes.core_plan);
		core->has_stale_accums = true;
	}
	core->publish_soon = false;
	atomic_store_explicit(&core->shared.stats.now_ns, core->now_ns, memory_order_release);
	if (is_replay(core)) {
		core->settings.gather(core->settings.owner);
		rewind_if_read(&core->stats);
		rewind_if_read(&core->long_stats);
	}
}

static void begin_epoch(struct trumpet_core *core)
{
	core->epoch_start_ns = round_down(core->now_ns, core->plan->epoch_ns);
	core->epoch_end_ns = core->epoch_start_ns + core->plan->epoch_ns;
}

/* The acquire pairs with the host's release of pending_plan, which follows that of plan_from_ns. */
static void install_pending_plan(struct trumpet_core *core)
{
	struct core_plan *core_plan =
		atomic_load_explicit(&core->shared.pending_plan, memory_order_acquire);

	if (!core_plan ||
	    (core->classes.core_plan && core->now_ns < counter_get(&core->shared.plan_from_ns)))
		return;
	publish_long_accums(core);
	stats_ring_publish(&core->stats);

	struct interval_record *record =
		stats_ring_add_control(&core->stats, RECORD_PLAN, 0, sizeof(*record));
	if (!record)
		return;
	/* This fails only if the host has just offered a newer plan. */
	while (!atomic_compare_exchange_strong(&core->shared.pending_plan, &core_plan, NULL))
		;
	record->header.first_ns = core->last_packet_ns ? core->last_packet_ns + 1 : 0;
	record->core_plan = core_plan;
	if (!(core->plan->read_mask & VARS_TCP_STATE))
		msg_bus_skip(&core->endpoint);
	core->plan = core_plan->plan;
	core_reset_classes(core, core_plan);
	memset(core->tunnel_cache, 0, sizeof(core->tunnel_cache));
	core->has_outer_sides = false;
	update_long_epoch(core);
	stats_ring_publish(&core->stats); /* after this the host may free the old plan */
	begin_epoch(core);
	core->stats.slice_start_ns = 0;
	if (core->plan->slice_ns)
		core->next_tick_ns = 0; /* the next packet must enter its slice */
}

/* Flows keep their attributes in their classes, so a new version invalidates those. */
static void update_inventory(struct trumpet_core *core)
{
	if (atomic_load_explicit(&core->shared.pending_inventory, memory_order_relaxed))
		core->inventory_timeline = atomic_exchange(&core->shared.pending_inventory, NULL);
	else if (LIKELY(!core->inventory_timeline || core->now_ns < core->inventory_due_ns))
		return;

	const struct inventory_timeline *timeline = core->inventory_timeline;
	const uint64_t previous_digest = core->inventory_digest;

	core->inventory = inventory_timeline_find(timeline, core->now_ns).inventory;
	core->inventory_digest = inventory_get_digest(core->inventory);
	core->inventory_due_ns = inventory_timeline_get_next_change(timeline, core->now_ns);
	if (core->inventory_digest == previous_digest || !core->plan->attributes.subjects.count)
		return;
	core_publish(core);
	core_reset_classes(core, core->classes.core_plan);
}

/* While a replay's packets are late, every one of them must reach core_tick. */
static void set_next_tick(struct trumpet_core *core)
{
	core->next_tick_ns = core->stats.late_ns ? 0 : next_multiple(core->now_ns, NS_PER_MS);
}

/*
 * Closes the accumulators unless `time_ns` is in their slice, and ends the tick with that slice. A
 * packet that is out of order counts in its own slice, so the next one must reach core_tick too.
 */
static void enter_slice(struct trumpet_core *core, uint64_t time_ns)
{
	struct stats_ring *ring = &core->stats;
	const uint64_t slice_ns = core->plan->slice_ns, offset_ns = time_ns - ring->slice_start_ns;

	if (offset_ns >= slice_ns) {
		core_flush_samples(core);
		stats_ring_publish(ring);
		if (is_replay(core) &&
		    stats_ring_get_head(ring) - counter_get(&ring->shared->tail) >
			    ring->buffer.mask / 4)
			core_publish(core);
		ring->slice_start_ns = round_down(time_ns, slice_ns);
	}
	set_next_tick(core);
	core->next_tick_ns = core->now_ns - ring->slice_start_ns < slice_ns
				     ? min_u64(core->next_tick_ns, ring->slice_start_ns + slice_ns)
				     : 0;
}

/*
 * Whether to measure a packet of `time_ns` < now_ns. After a clock step, none is until time passes.
 */
static bool accept_earlier_time(struct trumpet_core *core, uint64_t time_ns)
{
	if (is_replay(core) || (core->now_ns - time_ns <= MAX_LATENESS_NS &&
				core->stepped_back_from_ns != core->now_ns))
		return true;
	core->stepped_back_from_ns = core->now_ns;
	stats_ring_mark_partial(&core->stats, PARTIAL_CLOCK, core->now_ns, core->now_ns);
	return false;
}

/*
 * From a replay's first packet before the current epoch until time catches up, packets go into
 * separate epochs, which carry the earliest of their times.
 */
static void update_late_time(struct trumpet_core *core, uint64_t time_ns)
{
	uint64_t late_ns = time_ns < core->now_ns ? core->stats.late_ns : 0;

	if (time_ns < core->now_ns && time_ns < (late_ns ?: core->epoch_start_ns))
		late_ns = max_u64(round_down(time_ns, core->plan->epoch_ns), 1);
	if (LIKELY(late_ns == core->stats.late_ns))
		return;
	core_publish(core);
	core->stats.late_ns = late_ns;
	update_long_epoch(core);
	set_next_tick(core);
}

static void track_serial_wrap(struct trumpet_core *core)
{
	const uint32_t quarter = core->packet_serial >> 30;

	core->flows.segment_id = core->segments.last_id;
	if (LIKELY(quarter == core->serial_quarter))
		return;
	core->serial_quarter = quarter;
	core->quarter_start_ns[2] = core->quarter_start_ns[1];
	core->quarter_start_ns[1] = core->quarter_start_ns[0];
	core->quarter_start_ns[0] = core->now_ns;
}

static void start_running(struct trumpet_core *core, uint64_t time_ns)
{
	if (!core->now_ns)
		atomic_store_explicit(&core->shared.first_ns, time_ns, memory_order_release);
	else
		msg_bus_skip(&core->endpoint);
	core->running = true;
	atomic_store_explicit(&core->shared.paused, false, memory_order_release);
}

static void update_shed_bytes(struct trumpet_core *core)
{
	overload_update(&core->overload, core->now_ns);
	core->shed_bytes = atomic_load_explicit(&core->shared.shed_bytes, memory_order_relaxed)
				   ?: core->overload.shed_bytes;
}

static bool advance_time(struct trumpet_core *core, uint64_t time_ns)
{
	const uint64_t previous_ns = core->now_ns;

	if (time_ns < previous_ns && !accept_earlier_time(core, time_ns))
		return false;
	if (is_replay(core))
		update_late_time(core, time_ns);
	if (time_ns <= previous_ns && core->running)
		return true;
	core_flush_samples(core);
	if (!core->running)
		start_running(core, time_ns);
	else if (!is_replay(core) && time_ns - previous_ns > MAX_IDLE_NS)
		stats_ring_mark_partial(&core->stats, PARTIAL_CLOCK, previous_ns, time_ns);
	core->now_ns = max_u64(time_ns, previous_ns);
	set_next_tick(core);
	track_serial_wrap(core);
	if (time_ns / NS_PER_S != previous_ns / NS_PER_S)
		core->sources_this_second = 0;
	core->sweep_due = true;
	update_shed_bytes(core);
	publish_counters(core);
	if (core->now_ns >= core->epoch_end_ns || core->publish_soon) {
		begin_epoch(core);
		core_publish(core);
	}
	update_inventory(core);
	install_pending_plan(core);
	atomic_store_explicit(&core->shared.stats.now_ns, core->now_ns, memory_order_release);
	return true;
}

bool core_tick(struct trumpet_core *core, uint64_t time_ns)
{
	time_ns = min_u64(max_u64(time_ns, 1), NEVER - 1);

	/* Within a millisecond, only the end of a slice needs work. */
	if (core->plan->slice_ns && core->running && !core->stats.late_ns &&
	    time_ns >= core->now_ns && time_ns / NS_PER_MS == core->now_ns / NS_PER_MS)
		core->now_ns = time_ns;
	else if (!advance_time(core, time_ns))
		return false;
	if (core->plan->slice_ns)
		enter_slice(core, time_ns);
	return true;
}

/* Handles about `max_count` messages of times up to `until_ns`. Returns whether more may remain. */
static bool handle_messages(struct trumpet_core *core, uint64_t until_ns, uint64_t max_count)
{
	struct core_msg msgs[MSGS_PER_READ];
	uint32_t count = MSGS_PER_READ;

	for (uint64_t handled = 0; count == MSGS_PER_READ && handled < max_count;
	     handled += count) {
		count = msg_bus_receive(&core->endpoint, until_ns, msgs, MSGS_PER_READ);
		for (uint32_t i = 0; i < count; i++)
			prefetch(flow_table_get_home(&core->flows, msgs[i].id));
		for (uint32_t i = 0; i < count; i++) {
			core_advance(core, max_u64(msgs[i].time_ns, core->now_ns));
			tcp_handle_message(core, &msgs[i]);
		}
	}
	core_flush_samples(core);
	if (core->endpoint.overrun)
		stats_ring_mark_partial(&core->stats, PARTIAL_FLOW_STATE, core->now_ns,
					until_ns == NEVER ? core->now_ns : until_ns);
	core->endpoint.overrun = false;
	return count == MSGS_PER_READ;
}

static ALWAYS_INLINE bool has_message_sources(const struct trumpet_core *core)
{
	return atomic_load_explicit(&core->endpoint.bus->ring_count, memory_order_relaxed) > 1 &&
	       core->plan->read_mask & VARS_TCP_STATE && core->running;
}

static ALWAYS_INLINE bool poll_inputs(struct trumpet_core *core, uint64_t time_ns,
				      uint64_t max_messages)
{
	if (UNLIKELY(atomic_load_explicit(&core->shared.pending_plan, memory_order_relaxed)))
		install_pending_plan(core);
	return has_message_sources(core) && handle_messages(core, time_ns, max_messages);
}

void core_enter(struct trumpet_core *core, uint64_t time_ns)
{
	poll_inputs(core, time_ns, MSGS_PER_BURST);
}

bool trumpet_sweep(struct trumpet_core *core, uint64_t now_ns, uint64_t budget_ns)
{
	/* The epoch must stay open until its messages have been handled. */
	if (poll_inputs(core, now_ns, budget_ns / NS_PER_MSG + 1))
		return true;
	core_advance(core, now_ns);
	if (UNLIKELY(is_replay(core)))
		core_publish(core);
	else if (UNLIKELY(core->sweep_due))
		core->sweep_due =
			flow_table_expire(&core->flows, core->now_ns,
					  min_u64(budget_ns / EXPIRY_NS_PER_SLOT + 1, UINT32_MAX));
	return core->sweep_due && !is_replay(core);
}

void trumpet_core_pause(struct trumpet_core *core)
{
	poll_inputs(core, core->now_ns, NEVER);
	publish_counters(core);
	publish_long_accums(core);
	core_publish(core);
	core->running = false;
	core->next_tick_ns = 0;
	atomic_store_explicit(&core->shared.paused, true, memory_order_release);
}

static void publish_partial(struct trumpet_core *core, enum partial_scope scope, uint64_t from_ns,
			    uint64_t to_ns)
{
	stats_ring_mark_partial(&core->stats, scope, min_u64(from_ns, to_ns),
				min_u64(max_u64(from_ns, to_ns), NEVER - 1));
	stats_ring_publish(&core->stats);
}

void core_report_clock_step(struct trumpet_core *core, uint64_t previous_ns, uint64_t after_ns)
{
	publish_partial(core, PARTIAL_CLOCK, previous_ns, after_ns);
}

void trumpet_core_missed(struct trumpet_core *core, uint64_t packets, uint64_t from_ns,
			 uint64_t to_ns)
{
	core_add_counter(core, COUNTER_MISSED, packets);
	core->overload.load.missed += packets;
	publish_partial(core, PARTIAL_ALL, from_ns, to_ns);
}
