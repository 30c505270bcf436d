/* Processes a packet as a segment of its own flow. */
#include "datapath/tcp.h"

constexpr uint64_t DEFAULT_RTT_NS = 3 * NS_PER_MS;

enum { MAX_WINDOW_SCALE = 14 }; /* RFC 7323, section 2.3 */
enum { MAX_INSERTIONS = 4 };	/* of segments and gaps, for one packet */

static bool is_new_connection(const struct flow *flow, uint32_t seq)
{
	return (flow->flags & (FLOW_SENT_SYN | FLOW_ENDED)) != FLOW_SENT_SYN ||
	       seq + 1 != flow->first_seq;
}

struct flow *tcp_find_reverse(const struct trumpet_core *core, size_t index)
{
	const struct flow_lookup lookup = get_reverse_lookup(core, index);

	return flow_table_find(lookup.home, lookup.id);
}

/* A SYN ends the old connection in both directions. A SYN-ACK keeps the reverse flow's new one. */
static NOINLINE void restart_connection(struct trumpet_core *core, struct flow *flow, size_t index)
{
	struct flow *reverse = tcp_find_reverse(core, index);

	core_flush_samples(core);
	tcp_reset_state(core, flow);
	accum_close_flow(core, flow);
	if (!reverse || reverse == flow)
		return;
	if (!(prediction_get_flags(core->burst.prediction[index]) & TCP_ACK))
		flow_table_remove(&core->flows, reverse);
	else if (!(reverse->state & FLOW_SHED))
		tcp_force_next_ack(reverse);
}

static uint32_t process_syn(struct trumpet_core *core, struct flow *flow, size_t index,
			    uint32_t var_mask)
{
	const struct burst *burst = &core->burst;
	uint8_t scale = 0;

	if (!(var_mask & FIRST_IN_FLOW)) {
		if (!is_new_connection(flow, burst->segment[index].seq))
			return var_mask;
		restart_connection(core, flow, index);
	}

	const enum tcp_option_result result =
		burst_find_option(burst, index, TCP_OPTION_WINDOW_SCALE, &scale);
	flow->flags |= FLOW_SENT_SYN | (result == OPTION_TRUNCATED ? 0 : FLOW_SCALE_KNOWN);
	flow->scale = result == OPTION_FOUND ? min_u64(scale, MAX_WINDOW_SCALE) : NO_SCALE;
	return var_mask | FIRST_IN_FLOW;
}

/* A keep-alive (RFC 9293, section 3.8.4), or one byte sent at a closed window (3.8.6.1). */
static bool is_probe(const struct trumpet_core *core, const struct flow *flow, uint8_t flags,
		     uint32_t seq, uint32_t payload)
{
	const struct tcp_state *tcp = tcp_peek_state(core, flow);

	if (payload > 1 || flags & (TCP_SYN | TCP_FIN))
		return false;
	return seq + 1 == flow->next_seq ||
	       (payload == 1 && seq == flow->next_seq && tcp->has_ack && !tcp->window);
}

static void fill_gap_segment(struct segment_entry *gap, uint64_t opened_ns, uint32_t seq,
			     uint32_t end)
{
	gap->time_ns = opened_ns;
	gap->seq = seq;
	gap->end = end;
	gap->flags = SEGMENT_GAP;
}

/* A segment in a gap is reordered if it comes within the minimum RTT, and otherwise was lost. */
static uint32_t process_gap_fill(struct trumpet_core *core, struct flow *flow, uint32_t gap_id,
				 struct packet_arrival arrival, struct segment_entry range,
				 uint32_t var_mask)
{
	struct segment_entry *gap = segment_find(&core->segments, gap_id);
	const struct segment_entry old_gap = *gap;
	const uint32_t min_rtt_ns = tcp_peek_state(core, flow)->min_rtt_ns;

	if (arrival.time_ns <=
	    gap->time_ns + (min_rtt_ns == RTT_UNKNOWN ? DEFAULT_RTT_NS : min_rtt_ns))
		var_mask |= VAR_BIT(IS_REORDERED);
	else
		var_mask = (var_mask & ~VAR_BIT(IS_BURST)) | VAR_BIT(IS_LOST);
	gap->end = range.seq;
	tcp_fill_segment(segment_ring_insert(&core->segments, &flow->last_segment, gap_id),
			 &core->burst, arrival, range.seq, range.end, var_mask);
	if (seq_before(range.end, old_gap.end))
		fill_gap_segment(segment_ring_insert(&core->segments, &flow->last_segment,
						     core->segments.last_id),
				 old_gap.time_ns, range.end, old_gap.end);
	return var_mask;
}

/* Karn's rule: an ACK for these bytes could answer either transmission. */
static void mark_retransmitted(struct segment_ring *segments, struct segment_entry *segment,
			       struct segment_entry range)
{
	for (; segment && seq_before(segment->seq, range.end) && segments->step_budget;
	     segments->step_budget--) {
		if (seq_before(range.seq, segment->end))
			segment->flags |= SEGMENT_RETRANSMITTED;
		segment = segment_find(segments, segment->next);
	}
}

/* For a segment that starts below next_seq: a retransmission, or the filling of a gap. */
static NOINLINE uint32_t process_old_segment(struct trumpet_core *core, struct flow_class *class,
					     struct flow *flow, struct packet_arrival arrival,
					     struct segment_entry range, uint32_t var_mask)
{
	/* A flow that has stopped storing segments need not fetch its old ones to mark them. */
	if (!(flow->flags & (FLOW_HAS_TCP_STATE | FLOW_HAD_GAP)) &&
	    !tcp_should_store(core, class, flow))
		flow->last_segment = 0;

	struct tcp_state none = {0};
	struct tcp_state *tcp =
		flow->flags & FLOW_HAS_TCP_STATE ? flow_get_tcp_state(&core->flows, flow) : &none;
	const uint32_t starts[] = {flow->last_segment, tcp->ack_cursor, tcp->seek_cursor};
	bool incomplete = false;
	const uint32_t id = segment_ring_seek(&core->segments, starts, range.seq, &incomplete);
	struct segment_entry *found = segment_find(&core->segments, id);
	const bool contains_seq = found && range.seq - found->seq < found->end - found->seq;

	tcp->seek_cursor = id;
	tcp->no_retransmits = false;
	if (incomplete && class->read_mask & VAR_BIT(IS_BURST))
		accum_mark_incomplete(core, class);
	if (contains_seq && found->flags == SEGMENT_GAP)
		return process_gap_fill(core, flow, id, arrival, range, var_mask);
	mark_retransmitted(&core->segments, found, range);
	return (var_mask & ~VAR_BIT(IS_BURST)) |
	       (contains_seq ? found->flags & VAR_BIT(IS_BURST) : 0) | VAR_BIT(IS_LOST);
}

/* One byte just below next_seq looks like a keep-alive, but may be a retransmission. */
static NOINLINE void mark_last_retransmitted(struct trumpet_core *core, struct flow *flow)
{
	struct segment_entry *last = segment_find(&core->segments, flow->last_segment);

	if (last && last->end == flow->next_seq && !(last->flags & SEGMENT_GAP))
		last->flags |= SEGMENT_RETRANSMITTED;
}

/* For a segment that ends above next_seq. Stores it, and any gap before it. */
static ALWAYS_INLINE void advance_next_seq(struct trumpet_core *core,
					   const struct flow_class *class, struct flow *flow,
					   struct packet_arrival arrival, uint32_t seq,
					   uint32_t end, uint32_t var_mask)
{
	const uint32_t highest = flow->next_seq;

	if (UNLIKELY(seq_before(highest, seq)) && class_needs_segments(class)) {
		fill_gap_segment(segment_ring_append(&core->segments, &flow->last_segment),
				 arrival.time_ns, highest, seq);
		flow->flags |= FLOW_HAD_GAP;
	}
	if (end != seq && tcp_should_store(core, class, flow))
		tcp_fill_segment(tcp_store_segment(&core->segments, class, flow), &core->burst,
				 arrival, seq_before(seq, highest) ? highest : seq, end, var_mask);
	/* A SYN lies just before first_seq. */
	if (UNLIKELY(tcp_will_wrap(flow, end)) && !(var_mask & FIRST_IN_FLOW) &&
	    class->read_mask & VARS_PROGRESS)
		tcp_ensure_state(core, flow)->wraps++;
	flow->next_seq = end;
}

uint32_t tcp_process_segment(struct trumpet_core *core, struct flow_class *class, struct flow *flow,
			     struct packet_arrival arrival, uint32_t var_mask)
{
	const uint64_t prediction = core->burst.prediction[arrival.index];
	const uint8_t flags = prediction_get_flags(prediction);
	const uint32_t seq = core->burst.segment[arrival.index].seq,
		       payload = core->burst.segment[arrival.index].payload;
	const uint32_t end = seq + payload + !!(flags & TCP_SYN) + !!(flags & TCP_FIN);

	segment_ring_reserve(&core->segments, MAX_INSERTIONS);
	if (UNLIKELY(flags & TCP_SYN))
		var_mask = process_syn(core, flow, arrival.index, var_mask);
	var_mask = add_packet_flags(core, class, flow, arrival, var_mask);
	if (UNLIKELY(flags & (TCP_FIN | TCP_RST))) {
		flow->flags |= FLOW_ENDED | (flags & TCP_RST ? 0 : FLOW_SENT_FIN);
		flow->predicted = 0;
		if (flags & TCP_RST)
			return var_mask;
	}
	if (UNLIKELY(!(flow->flags & FLOW_SEQ_VALID))) {
		flow->flags |= FLOW_SEQ_VALID;
		flow->first_seq = seq + !!(flags & TCP_SYN);
		flow->next_seq = seq;
		advance_next_seq(core, class, flow, arrival, seq, end, var_mask | FIRST_IN_FLOW);
	} else if (!is_probe(core, flow, flags, seq, payload)) {
		if (UNLIKELY(seq_before(seq, flow->next_seq)) && end != seq)
			var_mask = process_old_segment(
				core, class, flow, arrival,
				(struct segment_entry){.seq = seq, .end = end}, var_mask);
		if (seq_before(flow->next_seq, end))
			advance_next_seq(core, class, flow, arrival, seq, end, var_mask);
	} else if (payload && end == flow->next_seq) {
		mark_last_retransmitted(core, flow);
	}

	/* An unchanged ACK matters only to VARS_EVERY_ACK. */
	const bool ack_changed = prediction != (flow->predicted | PREDICTED_COUNT_ONLY) ||
				 core->plan->read_mask & VARS_EVERY_ACK;

	if (prediction_is_plain(prediction) && !(flow->flags & FLOW_ENDED))
		tcp_set_prediction(core, class, flow, prediction);
	else
		flow->predicted = 0;
	return var_mask | (flags & TCP_ACK && ack_changed ? ACK_PENDING : 0);
}
