/*
 * Tracks TCP connections on one core: retransmissions, RTT, windows and progress, as
 * docs/packets.md defines them. Every packet is a segment of its own flow, and may be an ACK for
 * the reverse flow.
 */
#pragma once

#include "datapath/accumulator.h"

/* An extra bit in a packet's variable mask: call tcp_process_acks after counting the packet. */
enum { ACK_PENDING = FIRST_IN_FLOW << 1 };

/* Adds a packet to the flow's burst_length and returns `is_burst`, without a branch. */
static ALWAYS_INLINE uint32_t update_burst_length(struct burst_rule rule, struct flow *flow,
						  uint64_t iat_ns)
{
	const uint32_t length = (flow->burst_length & -(uint32_t)(iat_ns < rule.pause_ns)) + 1;
	const uint32_t is_burst = length >= rule.packets;

	flow->burst_length = length - is_burst;
	return is_burst;
}

/* Returns `var_mask` with the TCP flags, `ecn` and `is_burst` added. Updates burst_length. */
static ALWAYS_INLINE uint32_t add_packet_flags(const struct trumpet_core *core,
					       const struct flow_class *class, struct flow *flow,
					       struct packet_arrival arrival, uint32_t var_mask)
{
	const uint8_t flags = prediction_get_flags(core->burst.prediction[arrival.index]);

	if (UNLIKELY(flags & (TCP_SYN | TCP_FIN | TCP_RST)))
		var_mask |= (flags & TCP_FIN ? VAR_BIT(FIN) : 0) |
			    (flags & TCP_RST ? VAR_BIT(RST) : 0) |
			    (!(flags & TCP_SYN) ? 0
			     : flags & TCP_ACK	? VAR_BIT(SYNACK)
						: VAR_BIT(SYN));
	if (class->read_mask & VAR_BIT(ECN) &&
	    is_congested(core->burst.ip_extra[arrival.index].traffic_class))
		var_mask |= VAR_BIT(ECN);
	if (class->read_mask & VAR_BIT(IS_BURST))
		var_mask |= VAR_BIT(IS_BURST) *
			    update_burst_length(
				    core->settings.burst_rule, flow,
				    var_mask & FIRST_IN_FLOW
					    ? NEVER
					    : sub_saturate_u64(arrival.time_ns, flow->last_ns));
	return var_mask;
}

/* Updates the flow for a segment. As add_packet_flags, with VARS_RETRANSMIT and ACK_PENDING. */
uint32_t tcp_process_segment(struct trumpet_core *core, struct flow_class *class, struct flow *flow,
			     struct packet_arrival arrival, uint32_t var_mask);

/* Whether the packet can skip TCP tracking: the flow is untracked and it has no SYN, FIN or RST. */
static ALWAYS_INLINE bool tcp_can_ignore(const struct flow *flow, uint64_t prediction)
{
	return !(flow->flags & FLOW_TCP_TRACKED) &&
	       !(prediction_get_flags(prediction) & (TCP_SYN | TCP_FIN | TCP_RST));
}

/* Discards the flow's connection state. */
static inline void tcp_reset_state(struct trumpet_core *core, struct flow *flow)
{
	flow_free_tcp_state(&core->flows, flow);
	flow->flags &= FLOW_TCP_TRACKED;
	flow->predicted = flow->last_segment = flow->one_way_segments = 0;
}

static inline void tcp_stop_tracking(struct trumpet_core *core, struct flow *flow)
{
	tcp_reset_state(core, flow);
	flow->flags = 0;
}

enum { NO_SCALE = 15 };	     /* flow.scale if the SYN had no such option */
enum { UNKNOWN_SHIFT = 16 }; /* tcp_state.shift; no valid scale has this bit */

static ALWAYS_INLINE struct tcp_state *tcp_ensure_state(struct trumpet_core *core,
							struct flow *flow)
{
	if (UNLIKELY(!(flow->flags & FLOW_HAS_TCP_STATE))) {
		flow_alloc_tcp_state(&core->flows, flow);
		flow->predicted &= ~PREDICTED_COUNT_ONLY;
	}
	return flow_get_tcp_state(&core->flows, flow);
}

/* The flow's TCP state, or an empty one if it has none. */
static ALWAYS_INLINE const struct tcp_state *tcp_peek_state(const struct trumpet_core *core,
							    const struct flow *flow)
{
	static const struct tcp_state none = {.min_rtt_ns = RTT_UNKNOWN};

	return LIKELY(flow->flags & FLOW_HAS_TCP_STATE) ? flow_get_tcp_state(&core->flows, flow)
							: &none;
}

/* Whether the class's ops read stored segments. Reordering is detected by the minimum RTT. */
static ALWAYS_INLINE bool class_needs_segments(const struct flow_class *class)
{
	return class->read_mask & (VARS_RETRANSMIT | VAR_BIT(RTT) | VAR_BIT(IS_BURST));
}

enum {
	/*
	 * If only one direction is visible, no segment is ever acknowledged. So limit the segments
	 * stored per flow before its first ACK, and per core since the last ACK for any flow.
	 */
	MAX_ONE_WAY_SEGMENTS = 7,
	MAX_UNACKED_SEGMENTS = 1 << 16,
};

static ALWAYS_INLINE bool class_stores_all_segments(const struct flow_class *class)
{
	return class->read_mask & (VAR_BIT(RTT) | VAR_BIT(IS_BURST));
}

static ALWAYS_INLINE bool tcp_should_store(const struct trumpet_core *core,
					   const struct flow_class *class, const struct flow *flow)
{
	return class_stores_all_segments(class) ||
	       (class->read_mask & VARS_RETRANSMIT &&
		(flow->flags & FLOW_HAS_TCP_STATE ||
		 (flow->one_way_segments < MAX_ONE_WAY_SEGMENTS &&
		  core->segments.last_id - core->segments.id_at_last_ack < MAX_UNACKED_SEGMENTS)));
}

static ALWAYS_INLINE void tcp_fill_segment(struct segment_entry *segment, const struct burst *burst,
					   struct packet_arrival arrival, uint32_t seq,
					   uint32_t end, uint32_t var_mask)
{
	segment->time_ns = arrival.time_ns;
	segment->seq = seq;
	segment->end = end;
	segment->flags = (var_mask & VARS_SEGMENT) |
			 (var_mask & VAR_BIT(IS_LOST) ? SEGMENT_RETRANSMITTED : 0);
	segment->volume = burst->ip[arrival.index].volume;

	const uint8_t ttl = burst->ip_extra[arrival.index].ttl,
		      traffic_class = burst->ip_extra[arrival.index].traffic_class;

	segment->ttl = ttl;
	segment->traffic_class = traffic_class;
}

/* Appends a segment to a flow for which tcp_should_store holds. */
static ALWAYS_INLINE struct segment_entry *
tcp_store_segment(struct segment_ring *segments, const struct flow_class *class, struct flow *flow)
{
	if (UNLIKELY(!(flow->flags & FLOW_HAS_TCP_STATE)) && !class_stores_all_segments(class))
		flow->one_way_segments++;
	return segment_ring_append(segments, &flow->last_segment);
}

/* Whether advancing next_seq to `end` passes first_seq, which completes 2^32 bytes. */
static ALWAYS_INLINE bool tcp_will_wrap(const struct flow *flow, uint32_t end)
{
	return end - flow->first_seq < end - flow->next_seq;
}

/* Stores a plain segment's prediction, and whether the count path may match it. */
static ALWAYS_INLINE void tcp_set_prediction(const struct trumpet_core *core,
					     const struct flow_class *class, struct flow *flow,
					     uint64_t prediction)
{
	const bool is_count_only = !(core->plan->read_mask & VARS_EVERY_ACK) &&
				   flow->is_count_only && !tcp_should_store(core, class, flow);

	flow->predicted = is_count_only ? prediction : prediction & ~PREDICTED_COUNT_ONLY;
}

/* Makes the flow's next packet count as a changed ACK, even if it repeats the last one. */
static ALWAYS_INLINE void tcp_force_next_ack(struct flow *flow)
{
	flow->predicted &= ~PREDICTED_SIZE;
}

struct tcp_progress {
	int64_t seq, ack;
};

/* Meaningful only if the flow has FLOW_SEQ_VALID. */
static ALWAYS_INLINE struct tcp_progress tcp_get_progress(const struct flow *flow,
							  const struct tcp_state *tcp)
{
	const int64_t highest = (int64_t)tcp->wraps << 32 | (flow->next_seq - flow->first_seq);
	const int64_t acked = tcp->has_ack ? highest + (int32_t)(tcp->acked - flow->next_seq) : 0;
	struct tcp_progress progress = {highest, acked < 0 ? 0 : acked};

	/* a FIN uses a sequence number but is no data */
	if (UNLIKELY(flow->flags & FLOW_SENT_FIN)) {
		progress.seq -= highest != 0;
		progress.ack = progress.ack > progress.seq ? progress.seq : progress.ack;
	}
	return progress;
}

static ALWAYS_INLINE struct flow_lookup get_reverse_lookup(const struct trumpet_core *core,
							   size_t index)
{
	struct packet scratch;

	return LIKELY(core->burst.has_reverse)
		       ? burst_get_lookup(&core->burst.reverse, index)
		       : flow_lookup_from_packet(
				 &core->flows,
				 core->burst.departure_packet
					 ?: burst_get_packet(&core->burst, index, &scratch),
				 true);
}

/* The flow that packet `index` acknowledges, or NULL. */
struct flow *tcp_find_reverse(const struct trumpet_core *core, size_t index);

/* tcp_ack.c. Each of these may invalidate every class. */

/*
 * Applies the ACKs of the packets in `ack_mask`, whose flows are in core->packets, to the reverse
 * flows. Those may already have advanced past the data of later packets, which are in `data_mask`.
 */
void tcp_process_acks(struct trumpet_core *core, uint64_t ack_mask, uint64_t data_mask);
/* For a class that is not CLASS_BATCHABLE: adds `rwnd` to the packet's sample, and flushes it. */
void tcp_sample_packet_now(struct trumpet_core *core, const struct flow *flow, size_t index);
/* Asks the other cores for the state of a flow that is new on this core. */
void tcp_request_state(struct trumpet_core *core, const struct flow *flow, size_t index);
void tcp_handle_message(struct trumpet_core *core, const struct core_msg *msg);
