/* The second pass over a burst: sends each packet down the count, batch or slow path. */
#include "datapath/burst_parse.h"
#include "datapath/inspect.h"
#include "datapath/paths.h"

enum { BURSTS_PER_TIMING = 128 };

/* Runs the fast path in core->path, if any. Returns the first packet that it did not measure. */
static ALWAYS_INLINE size_t run_fast_path(struct trumpet_core *core, size_t first)
{
	const struct burst *burst = &core->burst;
	const uint64_t slow_mask = burst->slow_path_mask >> first;
	const size_t end = slow_mask ? first + __builtin_ctzll(slow_mask) : burst->count;

	if (core->path == PATH_SLOW || (!burst->has_times && burst->times_ns[0] != core->now_ns))
		return first;
	return core->path == PATH_COUNT ? count_path_run(core, first, end)
					: batch_path_run(core, first, end);
}

static NOINLINE void end_timing(struct trumpet_core *core, uint32_t frames)
{
	const uint64_t end_ns = core->settings.read_clock_ns();
	const uint64_t clock_cost_ns = core->settings.read_clock_ns() - end_ns;
	const uint64_t cost_ns = sub_saturate_u64(end_ns - core->timing.start_ns,
						  clock_cost_ns * (1 + core->timing.clock_reads));

	overload_add_timing(
		&core->overload, frames, cost_ns, core->timing.flows,
		sub_saturate_u64(core->timing.flows_ns, clock_cost_ns * core->timing.flows));
	core_add_counter(core, COUNTER_BUSY_NS, cost_ns * BURSTS_PER_TIMING);
	core->timing.flows = core->timing.flows_ns = core->timing.clock_reads = 0;
	core->timing.start_ns = 0;
}

static ALWAYS_INLINE void begin_burst(struct trumpet_core *core, uint32_t count, uint64_t first_ns)
{
	core_enter(core, first_ns);
	core_advance(core, first_ns);
	if (UNLIKELY(++core->burst_count % BURSTS_PER_TIMING == 0) && core->settings.read_clock_ns)
		core->timing.start_ns = core->settings.read_clock_ns();
	core->burst.count = count;
	core->packets.lacks_accums = false;
}

static ALWAYS_INLINE void scatter_burst(struct trumpet_core *core)
{
	struct burst *burst = &core->burst;
	uint64_t steps = 0; /* a step back, or a time beyond NEVER, sets the top bit */

	for (size_t i = 1; burst->has_times && i < burst->count; i++)
		steps |= (burst->times_ns[i] - burst->times_ns[i - 1]) | burst->times_ns[i];
	burst->is_sorted = steps < NEVER;
	if (UNLIKELY(core->plan->inspects_packets))
		inspect_burst(core);
	for (size_t i = 0; i < burst->count;) {
		i = run_fast_path(core, i);
		if (i < burst->count)
			i = slow_path_run(core, i, burst->count);
	}
	core_flush_samples(core);
	if (core->new_flows)
		flow_table_expire_if_crowded(&core->flows, core->now_ns, core->new_flows);
	flush_recorder(core);
	if (UNLIKELY(burst->sent_here_mask) &&
	    atomic_load_explicit(&core->shared.learns_sources, memory_order_relaxed))
		core_report_sources(core);
	core_add_counter(core, COUNTER_PACKETS, burst->count);
	core->overload.load.packets += burst->count;
	if (UNLIKELY(core->timing.start_ns))
		end_timing(core, burst->count);
	if (UNLIKELY(stats_ring_should_publish(&core->stats) ||
		     stats_ring_should_publish(&core->long_stats)))
		core_publish(core);
}

void trumpet_observe_frames(struct trumpet_core *core, const struct trumpet_frame *frames,
			    uint32_t count)
{
	for (uint32_t burst_size; count; frames += burst_size, count -= burst_size) {
		burst_size = min_u64(count, BURST_FRAMES);
		begin_burst(core, burst_size, frames->time_ns);
		if (LIKELY(burst_parse_frames(core, frames)))
			scatter_burst(core);
		else
			offload_observe_frames(core, frames, burst_size);
	}
}

void core_observe_rewritten_frames(struct trumpet_core *core, const struct trumpet_frame *frames,
				   const struct departure *const *departures, uint32_t count)
{
	static const struct departure unchanged;

	for (uint32_t first = 0, end; first < count; first = end) {
		const struct departure *departure = departures[first] ?: &unchanged;
		const struct departure_flow *flow = &departure->flow;
		const struct packet packet = {
			.ip = flow->ip, .ports = flow->ports, .tags = flow->tags, .vni = flow->vni};

		for (end = first + 1; end < count && departures[end] == departures[first]; end++)
			;
		core->burst.departure = departure_decides_owner(departure) ? departure : NULL;
		core->burst.departure_packet = departure->has_flow ? &packet : NULL;
		trumpet_observe_frames(core, frames + first, end - first);
	}
	core->burst.departure = NULL;
	core->burst.departure_packet = NULL;
}

static CLONED void observe_mbufs(struct trumpet_core *core, struct rte_mbuf *const *mbufs,
				 const uint64_t *times_ns, uint32_t count, uint64_t now_ns,
				 uint32_t flags)
{
	struct burst *burst = &core->burst;

	begin_burst(core, count, times_ns ? *times_ns : now_ns);
	for (uint32_t i = 0; i < count; i++)
		burst->times_ns[i] = times_ns ? times_ns[i] : now_ns;
	burst->has_times = times_ns;
	burst->frames = NULL;
	burst->mbuf_flags = flags;
	burst->sent_here_mask = flags & TRUMPET_SENT_HERE ? UINT64_MAX : 0;
	if (LIKELY(burst_parse_mbufs(core, mbufs)))
		scatter_burst(core);
	else
		offload_observe_mbufs(core);
}

void core_observe_unflagged(struct trumpet_core *core, struct rte_mbuf *const *mbufs,
			    uint32_t count, uint64_t now_ns, uint32_t flags, uint64_t mbuf_flag)
{
	core->burst.mbuf_flag = mbuf_flag;
	observe_mbufs(core, mbufs, NULL, count, now_ns, flags);
}

void trumpet_observe_mbufs(struct trumpet_core *core, struct rte_mbuf *const *mbufs,
			   const uint64_t *times_ns, uint16_t count, uint64_t now_ns,
			   uint32_t flags)
{
	if (UNLIKELY(!count))
		trumpet_sweep(core, now_ns, 0);
	for (uint32_t done = 0; done < count; done += BURST_FRAMES)
		observe_mbufs(core, mbufs + done, times_ns ? times_ns + done : NULL,
			      min_u64(count - done, BURST_FRAMES), now_ns, flags);
}

void core_observe_merged_mbufs(struct trumpet_core *core, struct rte_mbuf *const *mbufs,
			       const uint64_t *times_ns, const uint16_t *interfaces, uint16_t count,
			       uint32_t flags)
{
	for (uint32_t done = 0; done < count; done += BURST_FRAMES) {
		core->burst.mbuf_interfaces = interfaces + done;
		observe_mbufs(core, mbufs + done, times_ns + done,
			      min_u64(count - done, BURST_FRAMES), 0, flags);
	}
	core->burst.mbuf_interfaces = NULL;
}

void trumpet_observe(struct trumpet_core *core, struct rte_mbuf *const *mbufs, uint16_t count,
		     uint64_t now_ns)
{
	trumpet_observe_mbufs(core, mbufs, NULL, count, now_ns, 0);
}
