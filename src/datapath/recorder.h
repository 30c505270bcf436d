/*
 * The headers of a core's latest packets that match an event with `then record`. The core
 * overwrites the oldest, and the control thread may copy them out at any time.
 */
#pragma once

#include <trumpet/vectors.h>

#include "datapath/burst.h"
#include "util/counter.h"

/* Header fields in network byte order, so that recording converts nothing. */
struct recorded_packet {
	uint64_t time_ns;
	uint32_t volume, tags;
	uint32_t ports, vni;
	uint64_t ip;		     /* the first 8 bytes of its header */
	uint64_t seq_ack, tcp_flags; /* TCP's bytes 4 to 11; and 12 to 15, with `payload` above */
	uint64_t addresses[4];	     /* IPv4 has its bytes 8 to 19 here, and then any */
};

enum { RECORDED_WORDS = sizeof(struct recorded_packet) / sizeof(uint64_t) };

static ALWAYS_INLINE void pack_headers(struct recorded_packet *restrict out,
				       const struct burst *burst, size_t i,
				       const struct packet *packet)
{
	const uint8_t *ip = packet->ip, *tcp = packet->tcp;

	out->time_ns = burst->times_ns[i];
	memcpy(&out->volume, &burst->ip[i], sizeof(burst->ip[i]));
	memcpy(&out->ports, &burst->key[i], sizeof(burst->key[i]));
	out->ip = load_raw64(ip);
	out->seq_ack = LIKELY(tcp) ? load_raw64(tcp + TCP_SEQ) : 0;
	out->tcp_flags = (LIKELY(tcp) ? load_raw32(tcp + TCP_DATA_OFFSET) : 0) |
			 (uint64_t)packet->payload << 32;
}

/* Copies the headers of packet `i`, which must not be in the burst's `skip_mask`. */
static ALWAYS_INLINE void recorded_packet_fill(struct recorded_packet *restrict out,
					       const struct burst *burst, size_t i)
{
	struct packet scratch;

	/* Two calls, so that the second keeps the packet in registers. */
	if (UNLIKELY(burst->scalar_mask >> i & 1)) {
		pack_headers(out, burst, i, &burst->packets[i]);
		memset(out->addresses, 0, sizeof(out->addresses));
		memcpy(out->addresses, burst->packets[i].ip + IPV6_ADDRESSES,
		       burst_get_ip_header_len(burst, i) - IPV6_ADDRESSES);
	} else {
		pack_headers(out, burst, i, burst_build_packet(burst, i, &scratch));
		/* The copy of an IPv4 header is as long, so no branch depends on the version. */
		memcpy(out->addresses, scratch.ip + IPV6_ADDRESSES, sizeof(out->addresses));
	}
}

static ALWAYS_INLINE uint8_t recorded_packet_get_tcp_flags(const struct recorded_packet *recorded)
{
	const uint32_t flags_and_window = (uint32_t)recorded->tcp_flags;

	return (uint8_t)(be32toh(flags_and_window) >> 16);
}

static ALWAYS_INLINE struct trumpet_packet
recorded_packet_get_headers(const struct recorded_packet *recorded)
{
	const uint64_t ip = be64toh(recorded->ip), seq_ack = be64toh(recorded->seq_ack);
	const uint32_t flags_and_window = be32toh((uint32_t)recorded->tcp_flags);
	/* Arithmetic on the version, which a branch would often mispredict. */
	const unsigned is_ipv6 = !!(recorded->tags & TAGS_IPV6);
	const uint8_t *ip_bytes = (const uint8_t *)recorded;

	return (struct trumpet_packet){
		.time_ns = recorded->time_ns,
		.volume = recorded->volume,
		.payload = (uint32_t)min_u64(recorded->tcp_flags >> 32, recorded->volume),
		.seq = (uint32_t)(seq_ack >> 32),
		.ack = (uint32_t)seq_ack,
		.window = (uint16_t)flags_and_window,
		.ip_id = (uint16_t)(ip >> 16 & (is_ipv6 - 1)),
		.ttl = ip_bytes[offsetof(struct recorded_packet, addresses) -
				is_ipv6 * (offsetof(struct recorded_packet, addresses) -
					   offsetof(struct recorded_packet, ip) - IPV6_HOP_LIMIT)],
		.traffic_class = (uint8_t)(ip >> (48 + 4 * is_ipv6)),
		.tcp_flags = recorded_packet_get_tcp_flags(recorded),
		.has_tcp = flags_and_window >> 24 != 0,
	};
}

struct flow_key recorded_packet_get_key(const struct recorded_packet *recorded);
/* Sets the members that recorded_packet_get_key reads, and clears the others. */
void recorded_packet_set_key(struct recorded_packet *recorded, const struct flow_key *key);

struct recorder {
	_Atomic uint64_t write_count; /* up to BURST_FRAMES more may be in progress */
	uint64_t capacity, next_slot;
	_Atomic uint64_t (*ring)[RECORDED_WORDS];
};

/* Appends the packets of `burst` that are in `mask`. */
void recorder_add(struct recorder *recorder, const struct burst *burst, uint64_t mask);

/* Copies packet `number`, which must be below write_count. False if it has been overwritten. */
static inline bool recorder_read(struct recorder *recorder, uint64_t number,
				 struct recorded_packet *copy)
{
	uint64_t words[RECORDED_WORDS];

	for (size_t i = 0; i < RECORDED_WORDS; i++)
		words[i] = atomic_load_explicit(&recorder->ring[number % recorder->capacity][i],
						memory_order_acquire);
	memcpy(copy, words, sizeof(words));
	return atomic_load_explicit(&recorder->write_count, memory_order_acquire) - number <=
	       recorder->capacity - BURST_FRAMES;
}
