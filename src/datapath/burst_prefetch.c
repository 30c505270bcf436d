/* Runs between the two passes, so that the cache misses of the second overlap. */
#include "datapath/burst_prefetch.h"

enum { CACHED_UNITS = (256 << 10) / STATS_UNIT_BYTES };

/* The slot at `distance` from `home` if a lookup would probe it, or else `home`. Branch-free. */
static ALWAYS_INLINE const struct flow *get_probe_slot(const struct flow *home, size_t distance)
{
	return home + (distance & -(size_t)(home->max_probe_distance >= distance));
}

/*
 * Prefetches further slots for the flows that are not in their home slots, and returns their mask.
 */
static uint64_t prefetch_displaced(const struct trumpet_core *core, const struct burst *burst)
{
	const bool for_acks = core->plan->read_mask & VARS_TCP_STATE && !burst->has_reverse;
	const size_t is_crowded = core->flows.count > core->flows.home_count / 4;
	uint64_t displaced = 0;

	for (uint32_t i = 0; i < burst->count; i++)
		displaced |= (uint64_t)(burst->forward.home[i]->id.a != burst->forward.id_a[i])
			     << i;
	for (uint64_t remaining = displaced; remaining; remaining &= remaining - 1) {
		const size_t i = __builtin_ctzll(remaining);
		const struct flow_lookup lookup = burst_get_lookup(&burst->forward, i);
		const struct flow *home = lookup.home;
		const size_t is_used = home->id.b || home->max_probe_distance;

		prefetch(home + is_used);
		prefetch(home + 2 * (is_used & (is_crowded | (home->max_probe_distance >= 2))));
		prefetch(home + 3 * (is_used & (is_crowded | (home->max_probe_distance >= 3))));
		prefetch(get_probe_slot(home, 4));
		if (for_acks && prediction_get_flags(burst->prediction[i]) & TCP_ACK)
			prefetch(flow_table_get_home(&core->flows,
						     flow_id_guess_reverse(lookup.id)));
	}
	return displaced & ~burst->skip_mask;
}

/* The packets in `displaced` whose flows are not in the next three slots either. */
static uint64_t guess_new_flows(const struct burst *burst, uint64_t displaced)
{
	for (uint64_t remaining = displaced; remaining; remaining &= remaining - 1) {
		const size_t i = __builtin_ctzll(remaining);
		bool found = false;

		for (size_t distance = 1; distance <= 3; distance++)
			found |= get_probe_slot(burst->forward.home[i], distance)->id.a ==
				 burst->forward.id_a[i];
		displaced &= ~((uint64_t)found << i);
	}
	return displaced;
}

static NOINLINE void prefetch_new_flows(struct trumpet_core *core, struct burst *burst)
{
	const bool is_flood = core->new_flows > burst->count / 2;

	/* In a flood, classify every packet while the home slots are still being fetched. */
	if (is_flood)
		core_prefetch_classes(core, low_bits(burst->count) & ~burst->skip_mask);

	const uint64_t displaced = prefetch_displaced(core, burst);
	const uint64_t new_mask = is_flood	    ? displaced
				  : core->new_flows ? guess_new_flows(burst, displaced)
						    : 0;

	if (new_mask & ~burst->class_slot_mask)
		core_prefetch_classes(core, new_mask);
	burst->slow_path_mask |= new_mask;
	core->new_flows = 0;
}

/* Per-flow accumulators are scattered over the open part of their ring. */
static ALWAYS_INLINE void prefetch_accum(const struct stats_ring *ring, const struct flow *flow,
					 size_t size)
{
	const char *record =
		stats_buffer_at(ring->buffer, max_u64(flow->accum, ring->open_position));

	for (size_t offset = 0; offset < size; offset += CACHE_LINE)
		prefetch(record + offset);
	prefetch(record + size);
}

static void prefetch_accums(const struct trumpet_core *core, const struct burst *burst,
			    const struct stats_ring *ring)
{
	enum { MAX_CELLS = 16 };
	/* A class has at most the plan's ops, and most often nearly all. */
	const size_t size =
		min_u64(core->plan->op_count - BUILT_IN_OP_COUNT, MAX_CELLS) * sizeof(union cell);

	for (uint32_t i = 0; i < burst->count; i++)
		prefetch_accum(ring, burst->forward.home[i],
			       size ? size + sizeof(struct accumulator) : 0);
}

/* Prefetches what TCP tracking reads of each packet's flow and of the flow that it acknowledges. */
static ALWAYS_INLINE void prefetch_tcp_state(const struct trumpet_core *core,
					     const struct burst *burst)
{
	for (uint32_t i = 0; i < burst->count; i++) {
		const struct flow *flows[] = {burst->reverse.home[i], burst->forward.home[i]};

		/* Without FLOW_HAS_TCP_STATE the id is not valid, which a prefetch tolerates. */
		prefetch(flow_get_tcp_state(&core->flows, flows[0]));
		if (UNLIKELY(core->plan->read_mask & VAR_BIT(GAP)))
			prefetch(flow_get_tcp_state(&core->flows, flows[1]));
		prefetch(segment_get_slot(&core->segments,
					  flows[burst->segment[i].payload != 0]->last_segment));
	}
}

void burst_prefetch(struct trumpet_core *core, struct burst *burst)
{
	/* Prefetch the next slot now: waiting to see that a flow is displaced would miss twice. */
	for (uint32_t i = 0; core->flows.count > core->flows.home_count / 8 && i < burst->count;
	     i++)
		prefetch(burst->forward.home[i] + 1);
	if (core->flows.count > core->flows.home_count / 16 || core->new_flows)
		prefetch_new_flows(core, burst);

	const struct stats_ring *ring =
		core->long_stats.open_position == NEVER ? &core->stats : &core->long_stats;

	if (ring->head > ring->open_position + CACHED_UNITS)
		prefetch_accums(core, burst, ring);
	if (burst->has_reverse && core->flows.count > CACHED_CONNECTION_FLOWS)
		prefetch_tcp_state(core, burst);
}
