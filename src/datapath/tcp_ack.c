/* Processes a packet as an ACK for the reverse flow, which may be on another core. */
#include "datapath/tcp.h"

enum { DUPLICATE_ACK_BYTES = 1460 }; /* as in the paper's footnote 3 */

struct ack_arrival {
	size_t index; /* of its packet in the burst, and of its row in core->acks */
	uint64_t time_ns;
	uint64_t data_mask; /* see tcp_process_acks */
};

/* Finds the first unacknowledged segment when ack_cursor is unset or has been overwritten. */
static NOINLINE uint32_t seek_first_unacked(struct trumpet_core *core, struct flow_class *class,
					    const struct flow *flow, const struct tcp_state *tcp,
					    uint32_t ack)
{
	const uint32_t starts[] = {flow->last_segment, tcp->seek_cursor, 0};
	bool incomplete = false;
	const uint32_t id =
		segment_ring_seek(&core->segments, starts,
				  tcp->has_ack ? tcp->acked : flow->first_seq - 1, &incomplete);
	const struct segment_entry *found = segment_find(&core->segments, id);

	if (incomplete && class->read_mask & VAR_BIT(RTT) &&
	    (!found || !seq_before(found->seq, ack)))
		accum_mark_incomplete(core, class);
	return id;
}

/*
 * Returns the segment that ends at a new `ack`, or NULL if there is none or the ACK covers a
 * retransmission (Karn's rule). Walks from the valid segment `id`, and updates ack_cursor.
 */
static ALWAYS_INLINE const struct segment_entry *
find_acked_segment(const struct segment_ring *segments, struct tcp_state *tcp, uint32_t id,
		   uint32_t ack)
{
	const struct segment_entry *segment = segment_get_slot(segments, id);
	bool retransmitted = false;

	for (uint32_t remaining = segments->mask; !seq_before(ack, segment->end); remaining--) {
		if (UNLIKELY(segment->flags & SEGMENT_RETRANSMITTED))
			retransmitted |= !tcp->has_ack || seq_before(tcp->acked, segment->end);
		if (LIKELY(segment->end == ack) && LIKELY(!(segment->flags & SEGMENT_GAP))) {
			tcp->ack_cursor = segment->next ?: id;
			tcp->no_retransmits |= !segment->next;
			return retransmitted ? NULL : segment;
		}
		if (!segment_is_valid(segments, segment->next) || UNLIKELY(!remaining))
			break;
		segment = segment_get_slot(segments, id = segment->next);
	}
	tcp->ack_cursor = id;
	return NULL;
}

/* The flow's next_seq when the ACK arrived. */
static NOINLINE uint32_t get_next_seq_at(const struct trumpet_core *core, const struct flow *flow,
					 struct ack_arrival arrival)
{
	FOR_EACH_BIT (i, arrival.data_mask & ~low_bits(arrival.index + 1))
		if (core->packets.flows[i] == flow)
			return core->burst.segment[i].seq;
	return flow->next_seq;
}

/* Returns the segment that a new `ack` times, or NULL. */
static ALWAYS_INLINE const struct segment_entry *
find_timed_segment(struct trumpet_core *core, struct flow_class *class, const struct flow *flow,
		   struct tcp_state *tcp, uint32_t ack, struct ack_arrival arrival)
{
	uint32_t id =
		tcp->no_retransmits && ack == flow->next_seq ? flow->last_segment : tcp->ack_cursor;

	if (UNLIKELY(!flow->last_segment))
		return NULL;
	if (UNLIKELY(!segment_is_valid(&core->segments, id)) &&
	    !segment_is_valid(&core->segments,
			      id = seek_first_unacked(core, class, flow, tcp, ack)))
		return NULL;

	const struct segment_entry *segment = find_acked_segment(&core->segments, tcp, id, ack);

	if (UNLIKELY(!segment))
		return NULL;

	const uint32_t next_seq = LIKELY(segment->time_ns < arrival.time_ns)
					  ? flow->next_seq
					  : get_next_seq_at(core, flow, arrival);

	return UNLIKELY(seq_before(next_seq, ack)) ? NULL : segment;
}

/* Gives an ACK's sample `rtt`, and the variables of the segment that it times. */
static ALWAYS_INLINE void sample_segment(struct sample_batch *batch, const struct flow_class *class,
					 size_t row, const struct segment_entry *segment,
					 uint64_t rtt_ns)
{
	const uint32_t var_mask = segment->flags & VARS_SEGMENT;

	sample_batch_set_value(batch, row, VAR_RTT, (int64_t)rtt_ns);
	if (!(class->flags & CLASS_READS_SEGMENTS))
		return;
	sample_batch_set_variables(batch, row,
				   var_mask | is_congested(segment->traffic_class) << VAR_ECN);
	batch->values[VAR_VOLUME][row] = segment->volume;
	batch->values[VAR_PAYLOAD][row] = segment->end - segment->seq -
					  !!(var_mask & (VAR_BIT(SYN) | VAR_BIT(SYNACK))) -
					  !!(var_mask & VAR_BIT(FIN));
	batch->values[VAR_TTL][row] = segment->ttl;
	batch->values[VAR_DSCP][row] = segment->traffic_class >> DSCP_SHIFT;
}

/* For a flow that has had an ACK. A zero window is known without its scale. */
static ALWAYS_INLINE void sample_rwnd(struct sample_batch *batch, size_t row,
				      const struct tcp_state *tcp)
{
	if (LIKELY(!(tcp->shift & UNKNOWN_SHIFT)) || !tcp->window)
		sample_batch_set_value(batch, row, VAR_RWND, (uint32_t)tcp->window << tcp->shift);
}

void tcp_sample_packet_now(struct trumpet_core *core, const struct flow *flow, size_t index)
{
	if (core->packets.rows >> index & 1 && tcp_peek_state(core, flow)->has_ack)
		sample_rwnd(&core->packets, index, tcp_peek_state(core, flow));
	core_flush_samples(core);
}

static ALWAYS_INLINE uint8_t get_window_shift(const struct flow *flow, struct tcp_ack ack)
{
	if (ack.flags & ACK_WITH_SYN)
		return 0;
	if (!(ack.flags & ACK_SCALE_KNOWN) || !(flow->flags & FLOW_SCALE_KNOWN))
		return UNKNOWN_SHIFT;
	return ack.scale == NO_SCALE || flow->scale == NO_SCALE ? 0 : ack.scale;
}

static ALWAYS_INLINE bool is_duplicate_ack(const struct trumpet_core *core, const struct flow *flow,
					   const struct tcp_state *tcp, struct tcp_ack ack,
					   struct ack_arrival arrival)
{
	return UNLIKELY(ack.flags & ACK_PURE) && ack.number == tcp->acked &&
	       (ack.window == tcp->window || ack.flags & ACK_WITH_SACK) &&
	       flow->flags & FLOW_SEQ_VALID &&
	       seq_before(ack.number, get_next_seq_at(core, flow, arrival));
}

/* An ACK's fields come last in the flow's accumulator. The flush updates them. */
static ALWAYS_INLINE void prefetch_ack_cells(struct trumpet_core *core,
					     const struct flow_class *class,
					     const struct flow *flow)
{
	const enum accum_kind kind = class->flags & CLASS_HAS_LONG ? ACCUM_LONG : ACCUM_FLOW;
	const struct stats_ring *ring = accum_get_ring(core, kind);
	const char *end = stats_buffer_at(ring->buffer, max_u64(flow->accum, ring->open_position) +
								class->layout->accums[kind].units -
								KEY_UNITS - 1);

	prefetch(end);
	prefetch(end - 3 * STATS_UNIT_BYTES);
}

/* The sample goes in row arrival.index. `key` is NULL unless the ACK is from another core. */
static ALWAYS_INLINE void apply_ack(struct trumpet_core *core, struct flow_class *class,
				    struct flow *flow, struct tcp_ack ack,
				    struct ack_arrival arrival, const struct flow_key *key)
{
	struct tcp_state *tcp = tcp_ensure_state(core, flow);
	const size_t row = arrival.index;

	if (!tcp->has_ack || seq_before(tcp->acked, ack.number)) {
		const struct segment_entry *segment =
			find_timed_segment(core, class, flow, tcp, ack.number, arrival);

		if (LIKELY(segment)) {
			const uint64_t rtt_ns = sub_saturate_u64(arrival.time_ns, segment->time_ns);

			tcp->min_rtt_ns =
				min_u64(tcp->min_rtt_ns, min_u64(rtt_ns, RTT_UNKNOWN - 1));
			if (class->flags & CLASS_SAMPLES_ACKS)
				sample_segment(&core->acks, class, row, segment, rtt_ns);
		}
		tcp->dup -= min_u64(tcp->dup, ack.number - tcp->acked);
		tcp->acked = ack.number;
		tcp->has_ack = true;
	} else if (is_duplicate_ack(core, flow, tcp, ack, arrival)) {
		tcp->dup = min_u64((uint64_t)tcp->dup + DUPLICATE_ACK_BYTES, UINT32_MAX);
	}
	core->segments.id_at_last_ack = core->segments.last_id;
	/* A reordered ACK has an outdated window (RFC 9293, section 3.10.7.4). */
	if (LIKELY(ack.number == tcp->acked)) {
		tcp->window = ack.window;
		tcp->shift = get_window_shift(flow, ack);
	}
	if (!(class->flags & CLASS_SAMPLES_ACKS))
		return;
	sample_batch_add_row(&core->acks, row, class, flow);
	if (core->flows.count > CACHED_CONNECTION_FLOWS)
		prefetch_ack_cells(core, class, flow);
	if (class->read_mask & VAR_BIT(RWND))
		sample_rwnd(&core->acks, row, tcp);
	if (key) {
		core->acks.key_rows |= UINT64_C(1) << row;
		core->acks.keys[row] = *key;
	}
	if (UNLIKELY(!(class->flags & CLASS_BATCHABLE)))
		core_flush_samples(core);
}

/* Whether an acknowledged flow has a valid class for `state`. */
static ALWAYS_INLINE bool is_classified(const struct trumpet_core *core, const struct flow *flow,
					uint8_t state)
{
	return (flow->state & ~FLOW_UNCONFIRMED) == state &&
	       class_is_valid(&core->classes, flow->class);
}

static NOINLINE bool reclassify_flow(struct trumpet_core *core, struct flow *flow,
				     struct flow_key key, uint8_t state)
{
	core_flush_flow_samples(core, flow);
	return !(flow->state & FLOW_SHED) && core_reclassify(core, flow, &key, state);
}

static NOINLINE bool has_sack(const struct burst *burst, size_t index)
{
	uint8_t unused;

	return burst_find_option(burst, index, TCP_OPTION_SACK, &unused) == OPTION_FOUND;
}

/* `acked_state` is the acknowledged flow's state, or NULL if that flow is on another core. */
static ALWAYS_INLINE struct tcp_ack read_ack(const struct trumpet_core *core,
					     const struct flow *sender, size_t index,
					     const struct tcp_state *acked_state)
{
	const uint64_t prediction = core->burst.prediction[index];
	const uint8_t flags = prediction_get_flags(prediction);
	const bool is_pure = !core->burst.segment[index].payload & !(flags & (TCP_SYN | TCP_FIN));
	/* SACK matters only in a pure ACK that repeats the last acknowledgement number. */
	const bool sack = core->plan->read_mask & VAR_BIT(DUP) &&
			  (is_pure & (!acked_state ||
				      acked_state->acked == prediction_get_ack(prediction))) &&
			  has_sack(&core->burst, index);

	return (struct tcp_ack){
		.number = prediction_get_ack(prediction),
		.window = prediction_get_window(prediction),
		.scale = sender->scale,
		.flags = (sender->flags & FLOW_SCALE_KNOWN ? ACK_SCALE_KNOWN : 0) |
			 (flags & TCP_SYN ? ACK_WITH_SYN : 0) | (is_pure ? ACK_PURE : 0) |
			 (sack ? ACK_WITH_SACK : 0),
	};
}

/* For an ACK whose flow is not on this core, or else is `reverse` and has no class. */
static NOINLINE void handle_unmatched_ack(struct trumpet_core *core, struct flow *sender,
					  const struct flow *reverse, size_t index)
{
	/* The flow may appear later, so the next ACK must be processed even if it is unchanged. */
	if (core->plan->read_mask & VARS_EVERY_ACK)
		tcp_force_next_ack(sender);
	if (!reverse && msg_bus_has_peers(&core->endpoint))
		msg_bus_send(&core->endpoint,
			     &(struct core_msg){core->burst.times_ns[index],
						get_reverse_lookup(core, index).id, CORE_MSG_ACK,
						core_get_flow_state(core, index, true),
						.ack = read_ack(core, sender, index, NULL),
						.key = burst_get_acked_key(&core->burst, index)});
}

/* With `is_plain`, the burst has reverse lookups, and no flow's state depends on a tunnel. */
static ALWAYS_INLINE void process_ack(struct trumpet_core *restrict core,
				      struct ack_arrival arrival, bool is_plain)
{
	const size_t index = arrival.index;
	struct flow *sender = core->packets.flows[index];
	struct flow *flow = is_plain ? burst_find_flow(&core->burst.reverse, index)
				     : tcp_find_reverse(core, index);

	if (UNLIKELY(!flow))
		return handle_unmatched_ack(core, sender, NULL, index);

	/* A rewritten packet's headers do not determine the state of its reverse flow. */
	const uint8_t state = is_plain ? 0
			      : core->burst.departure_packet
				      ? flow->state & ~(FLOW_UNCONFIRMED | FLOW_SHED)
				      : core_get_flow_state(core, index, true);

	core->had_ack = true;
	if (UNLIKELY(!is_classified(core, flow, state)) &&
	    !reclassify_flow(core, flow, burst_get_acked_key(&core->burst, index), state))
		return handle_unmatched_ack(core, sender, flow, index);

	struct flow_class *class = class_get(&core->classes, flow->class);

	if (LIKELY(class->read_mask & VARS_TCP_STATE))
		apply_ack(core, class, flow,
			  read_ack(core, sender, index, tcp_ensure_state(core, flow)), arrival,
			  NULL);
	else if (class_is_valid(&core->classes, sender->class) &&
		 !(class_get(&core->classes, sender->class)->read_mask & VARS_FLOW_STATE))
		tcp_stop_tracking(core, sender);
}

CLONED void tcp_process_acks(struct trumpet_core *core, uint64_t ack_mask, uint64_t data_mask)
{
	const struct burst *burst = &core->burst;
	const bool is_plain = burst->has_reverse && !(burst->tunnel_mask && core->plan->by_owner);

	FOR_EACH_BIT (i, is_plain ? ack_mask : 0)
		process_ack(core, (struct ack_arrival){i, burst->times_ns[i], data_mask}, true);
	FOR_EACH_BIT (i, is_plain ? 0 : ack_mask)
		process_ack(core, (struct ack_arrival){i, burst->times_ns[i], data_mask}, false);
}

/* Flows that move between cores */

void tcp_request_state(struct trumpet_core *core, const struct flow *flow, size_t index)
{
	const uint64_t prediction = core->burst.prediction[index];

	if (prediction != NOT_TCP && core->plan->read_mask & VARS_TCP_STATE)
		msg_bus_send(
			&core->endpoint,
			&(struct core_msg){core->now_ns, flow->id, CORE_MSG_STATE_REQUEST,
					   .flags = prediction_get_flags(prediction) & TCP_SYN});
}

static void handle_state_request(struct trumpet_core *core, struct flow *flow,
				 const struct core_msg *request)
{
	if (flow->last_ns > request->time_ns)
		return;
	if (flow->flags & FLOW_SEQ_VALID && !request->flags)
		msg_bus_send(&core->endpoint,
			     &(struct core_msg){request->time_ns, flow->id, CORE_MSG_STATE_REPLY,
						.tcp = *tcp_ensure_state(core, flow),
						.first_seq = flow->first_seq,
						.next_seq = flow->next_seq, .flags = flow->flags,
						.scale = flow->scale});
	flow_table_remove(&core->flows, flow);
}

static void handle_state_reply(struct trumpet_core *core, struct flow *flow,
			       const struct core_msg *msg)
{
	if ((flow->flags & (FLOW_SEQ_VALID | FLOW_SENT_SYN)) != FLOW_SEQ_VALID)
		return;

	struct tcp_state *tcp = tcp_ensure_state(core, flow);

	if (seq_before(flow->next_seq, msg->next_seq))
		flow->next_seq = msg->next_seq;
	flow->first_seq = msg->first_seq;
	flow->flags |= msg->flags;
	flow->scale = msg->scale;
	flow->predicted = 0;
	if (!tcp->has_ack) {
		const uint32_t last_serial = tcp->last_serial;

		*tcp = msg->tcp;
		tcp->last_serial = last_serial;
		tcp->ack_cursor = tcp->seek_cursor = 0;
		tcp->no_retransmits = false;
	}
	tcp->min_rtt_ns = min_u64(tcp->min_rtt_ns, msg->tcp.min_rtt_ns);
	tcp->wraps = msg->tcp.wraps +
		     (flow->next_seq - flow->first_seq < msg->next_seq - flow->first_seq);
}

static void handle_ack_message(struct trumpet_core *core, struct flow *flow,
			       const struct core_msg *msg)
{
	if (core->acks.rows >> (BURST_FRAMES - 1))
		core_flush_samples(core);
	if (!is_classified(core, flow, msg->state) &&
	    !reclassify_flow(core, flow, msg->key, msg->state))
		return;

	struct flow_class *class = class_get(&core->classes, flow->class);
	const size_t free_row =
		core->acks.rows ? BURST_FRAMES - __builtin_clzll(core->acks.rows) : 0;

	if (class->read_mask & VARS_TCP_STATE)
		apply_ack(core, class, flow, msg->ack,
			  (struct ack_arrival){free_row, msg->time_ns, 0}, &msg->key);
}

void tcp_handle_message(struct trumpet_core *core, const struct core_msg *msg)
{
	struct flow *flow = flow_table_find(flow_table_get_home(&core->flows, msg->id), msg->id);

	if (!flow)
		return;
	if (msg->kind == CORE_MSG_ACK)
		return handle_ack_message(core, flow, msg);
	core_flush_flow_samples(core, flow);
	if (msg->kind == CORE_MSG_STATE_REQUEST)
		handle_state_request(core, flow, msg);
	else
		handle_state_reply(core, flow, msg);
}
