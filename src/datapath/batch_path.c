/*
 * The batch path takes consecutive in-order packets through small loops: one advances their flows,
 * and others count them, sample them, store their segments and apply their ACKs. So no branch
 * depends on whether a packet is data or an ACK. In-order data does not depend on ACKs, so this
 * order changes no result.
 */
#include "datapath/paths.h"

static ALWAYS_INLINE bool is_next_in_order(const struct flow *flow, const struct burst *burst,
					   size_t i)
{
	const uint32_t payload = burst->segment[i].payload;

	/* flow->predicted is always plain. A 1-byte segment may be a keep-alive or window probe. */
	return LIKELY(burst->segment[i].seq == flow->next_seq) &&
	       LIKELY(!((burst->prediction[i] ^ flow->predicted) & PREDICTED_CONTROLS)) &&
	       LIKELY(payload != 1) && LIKELY(!tcp_will_wrap(flow, flow->next_seq + payload));
}

static ALWAYS_INLINE bool is_untracked(const struct flow *flow, uint64_t prediction)
{
	return prediction == NOT_TCP ? !(flow->flags & FLOW_SEQ_VALID)
				     : tcp_can_ignore(flow, prediction);
}

/*
 * An ACK that rides on data and repeats the last one is applied only if the flow's last_ns is below
 * the result. For an idempotent op, once per epoch is enough.
 */
static uint64_t get_repeated_ack_bound(const struct trumpet_core *core)
{
	if (core->plan->counts_acks)
		return UINT64_MAX;
	if (core->plan->short_read_mask & VARS_EVERY_ACK)
		return core->epoch_start_ns;
	return core->plan->read_mask & VARS_EVERY_ACK ? core->long_epoch_start_ns : 0;
}

/* Compares `ack_bits` of the prediction, and whether the window is closed, which marks probes. */
static ALWAYS_INLINE bool is_ack_changed(const struct flow *flow, uint64_t prediction,
					 uint64_t ack_bits)
{
	return ((prediction ^ flow->predicted) & ack_bits) |
	       (!prediction_get_window(prediction) ^ !prediction_get_window(flow->predicted));
}

/* Returns the first packet that is out of time order or in a later tick, or else `end`. */
static ALWAYS_INLINE size_t find_tick_end(const struct trumpet_core *core, size_t i, size_t end)
{
	if (i == end ||
	    LIKELY(core->burst.is_sorted && core_is_in_tick(core, core->burst.times_ns[i]) &&
		   core->burst.times_ns[end - 1] < core->next_tick_ns))
		return end;
	for (uint64_t now_ns = core->now_ns; i < end; now_ns = core->burst.times_ns[i++])
		if (UNLIKELY(core->burst.times_ns[i] < now_ns ||
			     core->burst.times_ns[i] >= core->next_tick_ns))
			break;
	return i;
}

/* What the first loop tells the others. Its flows and classes are in core->packets. */
struct batch {
	size_t first, end;
	uint64_t untracked_mask;	    /* no event needs the packet's TCP state */
	uint64_t new_ack_mask;		    /* its ACK must be applied even if it has data */
	uint64_t previous_ns[BURST_FRAMES]; /* the time of its flow's previous packet */
};

/* Lowers batch->end to the first packet that it does not accept. */
static ALWAYS_INLINE void advance_flows(struct trumpet_core *restrict core,
					struct batch *restrict batch, bool has_outer_sides,
					bool has_acks, bool has_fields)
{
	const struct burst *burst = &core->burst;
	const struct class_table classes = {core->classes.items, .base = core->classes.base,
					    .count = core->classes.count};
	const uint64_t repeat_before_ns = get_repeated_ack_bound(core);
	const uint64_t ack_bits =
		~PREDICTED_COUNT_ONLY &
		(core->plan->read_mask & VARS_EVERY_ACK ? UINT64_MAX : ~PREDICTED_WINDOW);
	uint64_t new_ack_mask = 0;
	size_t i = batch->first;

	for (const size_t end = batch->end; i < end; i++) {
		struct flow *flow = burst_find_flow(&burst->forward, i);

		if (UNLIKELY(!flow) ||
		    UNLIKELY(flow->state !=
			     (has_outer_sides ? core_get_flow_state(core, i, false) : 0)) ||
		    UNLIKELY(!class_is_valid(&classes, flow->class)) ||
		    (has_fields && UNLIKELY(!core_has_same_fields(core, flow, i))))
			break;

		struct flow_class *class = class_get(&classes, flow->class);

		if (UNLIKELY(!(class->flags & CLASS_BATCHABLE)))
			break;
		if (LIKELY(is_next_in_order(flow, burst, i))) {
			if (has_acks)
				new_ack_mask |=
					(uint64_t)(is_ack_changed(flow, burst->prediction[i],
								  ack_bits) |
						   (flow->last_ns < repeat_before_ns))
					<< i;
			flow->predicted = burst->prediction[i] & ~PREDICTED_COUNT_ONLY;
			flow->next_seq += burst->segment[i].payload;
		} else if (is_untracked(flow, burst->prediction[i])) {
			batch->untracked_mask |= UINT64_C(1) << i;
		} else {
			break;
		}
		core->packets.flows[i] = flow;
		core->packets.classes[i] = class;
		batch->previous_ns[i] = flow->last_ns;
		flow->last_ns = burst->times_ns[i];
	}
	batch->new_ack_mask = new_ack_mask;
	batch->end = i;
}

static CLONED void admit_packets(struct trumpet_core *core, struct batch *batch)
{
	const bool has_fields = core->plan->class_fields & VARYING_FIELDS;

	if (UNLIKELY(core->burst.tunnel_mask && core->plan->by_owner))
		advance_flows(core, batch, true, true, has_fields);
	else if (UNLIKELY(has_fields))
		advance_flows(core, batch, false, core->plan->read_mask & VARS_TCP_STATE, true);
	else if (core->plan->read_mask & VARS_TCP_STATE)
		advance_flows(core, batch, false, true, false);
	else
		advance_flows(core, batch, false, false, false);
}

/* Counts and records the packets. Returns the union of their classes' flags. */
static ALWAYS_INLINE uint32_t count_packets(struct trumpet_core *core, const struct batch *batch,
					    uint64_t mask)
{
	const struct sample_batch *packets = &core->packets;
	struct flow_class *first_class = packets->classes[batch->first];
	uint32_t flags = 0;

	if (!(first_class->flags & (CLASS_COUNTS_FLOWS | CLASS_COUNTS << ACCUM_LONG)) &&
	    find_pointer_rows(packets->classes, first_class, mask) == mask) {
		uint64_t bytes = 0;

		for (size_t i = batch->first; core->plan->counts_bytes && i < batch->end; i++)
			bytes += core->burst.ip[i].volume;
		accum_count_packets(core, first_class, NULL, 0, batch->end - batch->first, bytes);
		core->record_mask |= class_is_recorded(first_class) ? mask : 0;
		return first_class->flags;
	}
	for (size_t i = batch->first; i < batch->end; i++) {
		flags |= packets->classes[i]->flags;
		accum_count_packets(core, packets->classes[i], packets->flows[i], i, 1,
				    core->burst.ip[i].volume);
	}
	for (size_t i = batch->first; flags & CLASS_RECORDS && i < batch->end; i++)
		core->record_mask |= class_is_recorded(packets->classes[i]) << i;
	return flags;
}

/* Returns the packets for which `is_burst` holds. */
static ALWAYS_INLINE uint64_t find_bursts(struct trumpet_core *core, const struct batch *batch)
{
	const struct burst_rule rule = core->settings.burst_rule;
	uint64_t found = 0;

	for (size_t i = batch->first; i < batch->end; i++)
		found |= (uint64_t)update_burst_length(rule, core->packets.flows[i],
						       core->burst.times_ns[i] -
							       batch->previous_ns[i])
			 << i;
	return found;
}

/* No flow's last_ns is later than the core's time, so no `iat` is negative. */
static ALWAYS_INLINE void sample_packets(struct trumpet_core *core, const struct batch *batch,
					 uint64_t mask, uint64_t burst_mask)
{
	const uint32_t read_mask = core->plan->read_mask;
	struct sample_batch *packets = &core->packets;
	uint64_t congested_mask = 0;

	for (size_t i = batch->first; read_mask & VAR_BIT(ECN) && i < batch->end; i++)
		congested_mask |= (uint64_t)is_congested(core->burst.ip_extra[i].traffic_class)
				  << i;
	for (size_t i = batch->first; read_mask & VAR_BIT(IAT) && i < batch->end; i++)
		packets->values[VAR_IAT][i] =
			(double)(int64_t)(core->burst.times_ns[i] - batch->previous_ns[i]);
	packets->rows |= mask;
	packets->var_rows[VAR_IAT] |= mask;
	packets->var_rows[VAR_ECN] |= congested_mask;
	packets->var_rows[VAR_IS_BURST] |= burst_mask;
}

static ALWAYS_INLINE void store_segments(struct trumpet_core *restrict core, uint64_t data_mask,
					 uint64_t burst_mask)
{
	const struct burst *burst = &core->burst;

	segment_ring_reserve(&core->segments, BURST_FRAMES);

	struct segment_ring segments = core->segments;

	FOR_EACH_BIT (i, data_mask) {
		struct flow *flow = core->packets.flows[i];
		const struct flow_class *class = core->packets.classes[i];
		const uint32_t seq = burst->segment[i].seq;

		if (LIKELY(tcp_should_store(core, class, flow)))
			tcp_fill_segment(tcp_store_segment(&segments, class, flow), burst,
					 (struct packet_arrival){i, burst->times_ns[i]}, seq,
					 seq + burst->segment[i].payload,
					 (burst_mask >> i & 1) << VAR_IS_BURST);
		else
			tcp_set_prediction(core, class, flow,
					   flow->predicted | PREDICTED_COUNT_ONLY);
	}
	core->segments.last_id = segments.last_id;
}

static ALWAYS_INLINE void track_tcp(struct trumpet_core *core, const struct batch *batch,
				    uint64_t tracked_mask, uint64_t burst_mask)
{
	const struct row_span span = get_row_span(tracked_mask);
	uint64_t data_mask = 0;

	for (size_t i = span.first; i < span.end; i++)
		data_mask |= (uint64_t)(core->burst.segment[i].payload != 0) << i;
	data_mask &= tracked_mask;
	store_segments(core, data_mask, burst_mask);
	tcp_process_acks(core, tracked_mask & (batch->new_ack_mask | ~data_mask), data_mask);
}

CLONED size_t batch_path_run(struct trumpet_core *core, size_t first, size_t end)
{
	const uint32_t read_mask = core->plan->read_mask;
	struct batch batch;

	batch.first = first;
	batch.end = core->burst.has_times ? find_tick_end(core, first, end) : end;
	batch.untracked_mask = 0;
	admit_packets(core, &batch);
	if (batch.end == first)
		return first;
	core->last_packet_ns = core->now_ns = core->burst.times_ns[batch.end - 1];

	const uint64_t mask = low_bits(batch.end) & ~low_bits(first);
	const uint64_t burst_mask = read_mask & VAR_BIT(IS_BURST) ? find_bursts(core, &batch) : 0;

	if (count_packets(core, &batch, mask) &
		    (CLASS_SAMPLES_ALL | VAR_BIT(ECN) | VAR_BIT(IS_BURST)) ||
	    read_mask & VAR_BIT(GAP))
		sample_packets(core, &batch, mask, burst_mask);
	for (size_t i = first; read_mask & VAR_BIT(GAP) && i < batch.end; i++)
		sample_gap(core, i, core->packet_serial + 1 + (uint32_t)(i - first),
			   batch.previous_ns[i]);
	core->packet_serial += (uint32_t)(batch.end - first);
	if (read_mask & VARS_TCP_STATE && mask & ~batch.untracked_mask)
		track_tcp(core, &batch, mask & ~batch.untracked_mask, burst_mask);
	return batch.end;
}
