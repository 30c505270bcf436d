/*
 * The encoding of one packet vector, which recordings and the vector stream share. It is a sequence
 * of varints: the version, the flow's fields, a count, then the packets. A packet is a mask of the
 * features that differ from what the previous packet predicts, the time since that packet, and
 * those features' differences. docs/export.md specifies it. The functions keep no state.
 */
#pragma once

#include <trumpet/vectors.h>

#include "packet/packet.h"
#include "util/wire.h"

/* The seven that change most often come first, so that their mask is one byte. */
enum packet_feature {
	FEATURE_VOLUME,
	FEATURE_SEQ,
	FEATURE_ACK,
	FEATURE_WINDOW,
	FEATURE_IP_ID,
	FEATURE_TCP_FLAGS,
	FEATURE_HEADERS,
	FEATURE_TTL,
	FEATURE_TRAFFIC_CLASS,
	FEATURE_HAS_TCP,
	FEATURE_COUNT
};

/* The space that the two vector_store functions need. They may write past the end they return. */
enum { MAX_VECTOR_HEADER_BYTES = 80, MAX_VECTOR_PACKET_BYTES = 64 };

/* What the packets so far predict of the next. All zeros starts a vector. */
struct vector_state {
	uint64_t last_ns;
	uint32_t expected[FEATURE_COUNT];
};

/* A vector whose packets are encoded, and whose header is not. */
struct encoded_vector {
	const struct trumpet_flow *flow;
	uint32_t packet_count, size;
	const uint8_t *packets;
};

/* As wire_store_varint, but below 2^56 it has no branch and always writes eight bytes. */
static ALWAYS_INLINE uint8_t *vector_store_varint(uint8_t *out, uint64_t value)
{
	if (UNLIKELY(value >> 56))
		return wire_store_varint(out, value);

	/* Multiplying by 37/256 divides these bit indexes by 7. */
	const unsigned last = (63 - __builtin_clzll(value | 1)) * 37 >> 8;

	value = (value & 0x000000000fffffff) | (value & 0x00fffffff0000000) << 4;
	value = (value & 0x00003fff00003fff) | (value & 0x0fffc0000fffc000) << 2;
	value += value & 0x3f803f803f803f80;
	value = htole64(value | UINT64_C(0x0080808080808080) >> (56 - 8 * last));
	memcpy(out, &value, sizeof(value));
	return out + last + 1;
}

/* The packet's time must be at least state->last_ns. Returns the end of what it wrote. */
static ALWAYS_INLINE uint8_t *vector_store_packet(uint8_t *restrict out,
						  struct vector_state *restrict state,
						  const struct trumpet_packet *packet)
{
	const uint32_t features[FEATURE_COUNT] = {
		[FEATURE_VOLUME] = packet->volume,
		[FEATURE_SEQ] = packet->seq,
		[FEATURE_ACK] = packet->ack,
		[FEATURE_WINDOW] = packet->window,
		[FEATURE_IP_ID] = packet->ip_id,
		[FEATURE_TCP_FLAGS] = packet->tcp_flags,
		[FEATURE_HEADERS] = packet->volume - packet->payload,
		[FEATURE_TTL] = packet->ttl,
		[FEATURE_TRAFFIC_CLASS] = packet->traffic_class,
		[FEATURE_HAS_TCP] = packet->has_tcp,
	};
	uint32_t deltas[FEATURE_COUNT], mask = 0;

#pragma GCC unroll 10
	for (int i = FEATURE_COUNT - 1; i >= 0; i--) {
		deltas[i] = features[i] - state->expected[i];
		mask = 2 * mask + (deltas[i] != 0);
		state->expected[i] = features[i];
	}
	state->expected[FEATURE_SEQ] += packet->payload & -(uint32_t)packet->has_tcp;
	state->expected[FEATURE_IP_ID] += packet->ip_id != 0;
	out[0] = (uint8_t)(mask | (mask > 0x7f) << 7);
	out[1] = (uint8_t)(mask >> 7);
	out = vector_store_varint(out + 1 + (mask > 0x7f), packet->time_ns - state->last_ns);
	state->last_ns = packet->time_ns;
	for (; mask; mask &= mask - 1) {
		const uint32_t delta = deltas[__builtin_ctz(mask)];

		out = vector_store_varint(out, delta << 1 ^ -(delta >> 31)); /* zigzag encoding */
	}
	return out;
}

/* Returns the end of what it wrote. */
uint8_t *vector_store_header(uint8_t *out, const struct trumpet_flow *flow, size_t packet_count);

/* These two fail the reader if the bytes are invalid. This one returns the count of packets. */
size_t vector_read_header(struct wire_reader *in, struct trumpet_flow *flow);
void vector_read_packets(struct wire_reader *in, struct trumpet_packet *packets, size_t count);

struct trumpet_flow flow_from_key(const struct flow_key *key);
struct flow_key flow_to_key(const struct trumpet_flow *flow);

static inline struct trumpet_flow flow_reverse(const struct trumpet_flow *flow)
{
	struct trumpet_flow reversed = *flow;

	memcpy(reversed.src_ip, flow->dst_ip, sizeof(flow->dst_ip));
	memcpy(reversed.dst_ip, flow->src_ip, sizeof(flow->src_ip));
	reversed.src_port = flow->dst_port;
	reversed.dst_port = flow->src_port;
	return reversed;
}

/* True for exactly one direction of a connection, unless its two ends are equal. */
static inline bool flow_is_descending(const struct trumpet_flow *flow)
{
	return flow->src_port != flow->dst_port
		       ? flow->src_port > flow->dst_port
		       : memcmp(flow->src_ip, flow->dst_ip, sizeof(flow->src_ip)) > 0;
}
