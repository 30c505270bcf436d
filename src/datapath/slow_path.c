/* The slow path measures any frame, with every TCP rule, before it looks at the next. */
#include "datapath/inspect.h"
#include "datapath/paths.h"

static uint64_t read_timing_clock(struct trumpet_core *core)
{
	core->timing.clock_reads++;
	return core->settings.read_clock_ns();
}

/* `var_mask` has the packet's true booleans, and the VARS_INSPECTED that have their values. */
static ALWAYS_INLINE void sample_packet(struct trumpet_core *core, struct flow_class *class,
					struct flow *flow, struct packet_arrival arrival,
					uint32_t var_mask)
{
	const size_t index = arrival.index;

	sample_batch_add_row(&core->packets, index, class, flow);
	sample_batch_set_variables(&core->packets, index,
				   var_mask & (VARS_BOOLEAN | VARS_INSPECTED));
	sample_gap(core, index, core->packet_serial, flow->last_ns);
	if (var_mask & FIRST_IN_FLOW)
		core->packets.var_rows[VAR_GAP] &= ~(UINT64_C(1) << index);
	else
		sample_batch_set_value(&core->packets, index, VAR_IAT,
				       (int64_t)sub_saturate_u64(arrival.time_ns, flow->last_ns));
	if (UNLIKELY(!(class->flags & CLASS_BATCHABLE)))
		tcp_sample_packet_now(core, flow, index);
}

static ALWAYS_INLINE void measure_packet(struct trumpet_core *core, struct packet_arrival arrival)
{
	const struct burst *burst = &core->burst;
	const size_t i = arrival.index;

	if (UNLIKELY(prediction_get_flags(burst->prediction[i]) & TCP_SYN) &&
	    plan_reads_roles(core->plan))
		inspect_set_reverse_role(core, i);

	struct flow *flow = burst_find_flow(&burst->forward, i);
	const uint64_t start_ns =
		UNLIKELY(!flow && core->timing.start_ns) ? read_timing_clock(core) : 0;
	uint32_t var_mask = 0;

	core->packet_serial++;
	if (!flow || flow->state != core_get_flow_state(core, i, false) ||
	    !class_is_valid(&core->classes, flow->class) ||
	    (UNLIKELY(core->plan->class_fields) && inspect_has_changed(core, flow, i))) {
		const struct flow_admission admission = core_admit_flow(core, i, flow);

		if (!admission.flow)
			return;
		flow = admission.flow;
		var_mask = admission.var_mask;
	}

	struct flow_class *class = class_get(&core->classes, flow->class);

	if (flow->flags & FLOW_TCP_TRACKED && burst->prediction[i] != NOT_TCP &&
	    LIKELY(!(burst->duplicate_mask >> i & 1)))
		var_mask = tcp_process_segment(core, class, flow, arrival, var_mask);
	else if (class->read_mask & VARS_SEGMENT)
		var_mask = add_packet_flags(core, class, flow, arrival, var_mask);
	if (UNLIKELY(prediction_get_flags(burst->prediction[i]) & TCP_SYN))
		flow->role = get_syn_role(burst->prediction[i]);
	if (UNLIKELY(core->plan->inspects_packets))
		var_mask |= inspect_packet(core, class, i);
	accum_count_packets(core, class, flow, i, 1, burst->ip[i].volume);
	if (class->flags & (var_mask | CLASS_SAMPLES_ALL) & CLASS_VAR_MASK ||
	    UNLIKELY(class->read_mask & VAR_BIT(GAP)))
		sample_packet(core, class, flow, arrival, var_mask);
	if (UNLIKELY(class_is_recorded(class)))
		core->record_mask |= UINT64_C(1) << i;
	flow->last_ns = arrival.time_ns;
	core->path = choose_path(core, class, flow);
	if (var_mask & ACK_PENDING && core->plan->read_mask & VARS_TCP_STATE) {
		core->packets.flows[i] = flow;
		tcp_process_acks(core, UINT64_C(1) << i, 0);
	}
	if (UNLIKELY(start_ns)) {
		core->timing.flows++;
		core->timing.flows_ns += read_timing_clock(core) - start_ns;
	}
}

/* Handles a timestamp outside the current tick. Returns whether to measure the packet. */
static NOINLINE bool advance_tick(struct trumpet_core *core, uint64_t time_ns)
{
	const uint16_t version = core->plan->version;

	flush_recorder(core); /* the host may read the recorder once the tick is published */

	const bool is_accepted = core_tick(core, time_ns);

	if (UNLIKELY(core->plan->version != version) && core->plan->inspects_packets)
		inspect_burst(core);
	if (!is_accepted) {
		core_add_counter(core, COUNTER_CLOCK, 1);
		return false;
	}
	core_add_counter(core, COUNTER_TIME_BACK, time_ns < core->epoch_start_ns);
	return true;
}

static ALWAYS_INLINE void process_frame(struct trumpet_core *core, size_t i)
{
	const struct burst *burst = &core->burst;
	const uint64_t time_ns = burst->times_ns[i];

	if (LIKELY(core_is_in_tick(core, time_ns)))
		core->now_ns = time_ns;
	else if (!advance_tick(core, time_ns))
		return;
	static_assert(COUNTER_MALFORMED - COUNTER_NOT_IP == PARSE_MALFORMED - PARSE_NOT_IP,
		      "the reasons are in one order");
	if (UNLIKELY(burst->skip_mask >> i & 1))
		return core_add_counter(core,
					burst->duplicate_mask >> i & 1
						? COUNTER_DUPLICATE
						: COUNTER_NOT_IP +
							  (burst->parse_results[i] - PARSE_NOT_IP),
					1);
	core->last_packet_ns = core->now_ns;
	measure_packet(core, (struct packet_arrival){i, time_ns});
}

size_t slow_path_run(struct trumpet_core *core, size_t first, size_t end)
{
	size_t i = first;

	do
		process_frame(core, i);
	while (++i < end && (core->path == PATH_SLOW || core->burst.slow_path_mask >> i & 1));
	return i;
}
