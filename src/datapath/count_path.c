/* The count path: one flow lookup, one header prediction and two additions per packet. */
#include "datapath/paths.h"

/* Advances the flow's next_seq if needed. False if the packet needs more than counting. */
static ALWAYS_INLINE bool try_advance_flow(struct flow *flow, const struct burst *burst, size_t i)
{
	const uint64_t prediction = burst->prediction[i];
	const uint32_t seq = burst->segment[i].seq;

	/* A 1-byte segment may be a keep-alive or a window probe. */
	if (LIKELY(prediction == flow->predicted) && LIKELY(seq == flow->next_seq) &&
	    LIKELY(burst->segment[i].payload > 1)) {
		flow->next_seq = seq + burst->segment[i].payload;
		return true;
	}
	if (!flow->is_count_only || prediction == NOT_TCP)
		return flow->is_count_only;
	return tcp_can_ignore(flow, prediction);
}

/* Points flow->accum at its class's accumulator, if it counts there and the epoch is open. */
static ALWAYS_INLINE bool attach_class_accum(struct trumpet_core *core, struct flow *flow)
{
	if (!flow->is_count_only || !class_is_valid(&core->classes, flow->class))
		return false;

	struct flow_class *class = class_get(&core->classes, flow->class);
	if (!class_shares_accum(class) ||
	    (class->accum < core->stats.open_position && !accum_try_open_class(core, class)))
		return false;
	flow->accum = class->accum;
	return true;
}

/* The checks that the loop makes. Each variant includes those of the one before. */
enum count_variant { COUNT_PLAIN, COUNT_CHECK_CLASS, COUNT_CHECK_SIDES };

/*
 * Counts packets from `first` on, while their flow is known, has an accumulator, and no op needs a
 * sample of them. Returns the index of the first packet that it did not count.
 */
static ALWAYS_INLINE size_t count_packets(struct trumpet_core *core, size_t first, size_t end,
					  bool has_times, enum count_variant variant,
					  bool has_fields)
{
	const struct burst *burst = &core->burst;
	const struct stats_buffer buffer = core->stats.buffer;
	const uint64_t open_position = core->stats.open_position;
	uint64_t now_ns = core->now_ns, record_mask = 0;
	size_t i = first;

	for (; i < end; i++) {
		const uint64_t time_ns = has_times ? burst->times_ns[i] : now_ns;
		struct flow *flow = burst_find_flow(&burst->forward, i);

		if (has_times && UNLIKELY(time_ns < now_ns || time_ns >= core->next_tick_ns))
			break;
		if (UNLIKELY(!flow))
			break;
		if (UNLIKELY(flow->accum < open_position) && !attach_class_accum(core, flow))
			break;
		if ((variant >= COUNT_CHECK_CLASS || has_fields) &&
		    UNLIKELY(!class_is_valid(&core->classes, flow->class)))
			break;
		if (has_fields && UNLIKELY(!core_has_same_fields(core, flow, i)))
			break;

		const uint8_t state =
			variant == COUNT_CHECK_SIDES ? core_get_flow_state(core, i, false) : 0;

		if (variant == COUNT_CHECK_SIDES &&
		    UNLIKELY((flow->state & ~FLOW_UNCONFIRMED) != state))
			break;

		struct accumulator *accum = stats_buffer_at(buffer, flow->accum);

		if (UNLIKELY(!try_advance_flow(flow, burst, i)))
			break;
		flow->last_ns = now_ns = time_ns;
		flow->state = state;
		accum->packets++;
		accum->bytes += burst->ip[i].volume;
		if (variant >= COUNT_CHECK_CLASS)
			record_mask |= class_is_recorded(class_get(&core->classes, flow->class))
				       << i;
	}
	core->record_mask |= record_mask;
	core->packet_serial += (uint32_t)(i - first);
	core->now_ns = now_ns;
	core->last_packet_ns = i > first ? now_ns : core->last_packet_ns;
	return i;
}

static ALWAYS_INLINE size_t count_specialized(struct trumpet_core *core, size_t first, size_t end,
					      enum count_variant variant)
{
	if (UNLIKELY(core->plan->class_fields & VARYING_FIELDS))
		return core->burst.has_times
			       ? count_packets(core, first, end, true, variant, true)
			       : count_packets(core, first, end, false, variant, true);
	return core->burst.has_times ? count_packets(core, first, end, true, variant, false)
				     : count_packets(core, first, end, false, variant, false);
}

size_t count_path_run(struct trumpet_core *core, size_t first, size_t end)
{
	if (UNLIKELY(core->has_outer_sides || (core->burst.tunnel_mask && core->plan->by_owner)))
		return count_specialized(core, first, end, COUNT_CHECK_SIDES);
	if (UNLIKELY(core->plan->records || core->has_stale_accums))
		return count_specialized(core, first, end, COUNT_CHECK_CLASS);
	return count_specialized(core, first, end, COUNT_PLAIN);
}
