/* Builds the first bytes of an Ethernet frame of any length, for tests. Checksums are left 0. */
#pragma once

#include "packet/parse.h"

enum { BUILT_FRAME_CAPACITY = 256 };

/* Payload bytes are 0, apart from `marker` at `marker_offset`. */
struct frame_spec {
	bool is_ipv6, is_udp;
	bool is_big;		     /* IP and UDP lengths are 0, as with BIG TCP */
	bool has_jumbo;		     /* IPv6 has a jumbo payload option */
	bool omits_payload;	     /* only the headers are captured */
	uint8_t source, destination; /* the last byte of each address */
	uint8_t hop_count;	     /* subtracted from a TTL of 64 */
	uint8_t source_mac;
	uint8_t tcp_flags; /* beside ACK */
	uint8_t marker_offset;
	uint16_t source_port, destination_port, id;
	uint16_t vxlan_port; /* 0: PORT_VXLAN */
	uint32_t vni;	     /* not 0: in VXLAN over IPv4 */
	uint32_t seq, ack, payload_size, marker;
};

static inline uint8_t *put_number(uint8_t *cursor, uint64_t value, unsigned size)
{
	while (size--)
		*cursor++ = size < sizeof(value) ? (uint8_t)(value >> 8 * size) : 0;
	return cursor;
}

/* Ethernet and IP headers for `body_size` bytes of `protocol`. */
static inline uint8_t *put_ip_headers(uint8_t *cursor, const struct frame_spec *spec,
				      uint8_t protocol, uint32_t body_size)
{
	const uint8_t ttl = 64 - spec->hop_count;

	cursor = put_number(cursor, spec->source_mac, 12);
	if (!spec->is_ipv6) {
		cursor = put_number(cursor, 0x08004500, 4);
		cursor = put_number(cursor, spec->is_big ? 0 : IPV4_HEADER_LEN + body_size, 2);
		cursor = put_number(cursor, (uint32_t)spec->id << 16, 4);
		cursor = put_number(cursor, (uint32_t)ttl << 24 | protocol << 16, 4);
		cursor = put_number(cursor, 0x0a000000 | spec->source, 4);
		return put_number(cursor, 0x0a000000 | spec->destination, 4);
	}
	cursor = put_number(cursor, 0x86dd60000000, 6);
	cursor = put_number(cursor, spec->is_big ? 0 : body_size, 2);
	cursor = put_number(cursor, (spec->has_jumbo ? IPPROTO_HOPOPTS : protocol) << 8 | ttl, 2);
	cursor = put_number(cursor, spec->source, 16);
	cursor = put_number(cursor, spec->destination, 16);
	if (!spec->has_jumbo)
		return cursor;
	cursor = put_number(cursor, (uint32_t)protocol << 24 | 0xc204, 4);
	return put_number(cursor, 8 + body_size, 4);
}

static inline struct trumpet_frame build_frame(uint8_t buffer[BUILT_FRAME_CAPACITY],
					       struct frame_spec spec, uint64_t time_ns)
{
	enum { TCP_SIZE = 32, VXLAN_SIZE = 8 }; /* TCP has 12 bytes of options */
	const uint32_t body_size = (spec.is_udp ? UDP_HEADER_LEN : TCP_SIZE) + spec.payload_size;
	uint8_t *cursor = memset(buffer, 0, BUILT_FRAME_CAPACITY);

	if (spec.vni) {
		const uint32_t udp_size = UDP_HEADER_LEN + VXLAN_SIZE + ETH_HEADER_LEN + body_size +
					  (spec.is_ipv6 ? IPV6_HEADER_LEN : IPV4_HEADER_LEN) +
					  8 * spec.has_jumbo;
		const struct frame_spec outer = {
			.is_big = spec.is_big, .source = 201, .destination = 202};

		cursor = put_ip_headers(cursor, &outer, IPPROTO_UDP, udp_size);
		cursor = put_number(cursor, 1 << 16 | (spec.vxlan_port ?: PORT_VXLAN), 4);
		cursor = put_number(cursor, spec.is_big ? 0 : udp_size << 16, 4);
		cursor = put_number(cursor, UINT64_C(8) << 56 | spec.vni << 8, VXLAN_SIZE);
	}
	cursor = put_ip_headers(cursor, &spec, spec.is_udp ? IPPROTO_UDP : IPPROTO_TCP, body_size);
	cursor = put_number(cursor, (uint32_t)spec.source_port << 16 | spec.destination_port, 4);
	if (spec.is_udp) {
		cursor = put_number(cursor, spec.is_big ? 0 : body_size << 16, 4);
	} else {
		cursor = put_number(cursor, (uint64_t)spec.seq << 32 | spec.ack, 8);
		cursor = put_number(cursor, 0x8010ffff | (uint32_t)spec.tcp_flags << 16, 4);
		cursor += TCP_SIZE - TCP_PARSED_LEN;
	}
	put_number(cursor + spec.marker_offset, spec.marker, 4);

	const uint32_t header_size = (uint32_t)(cursor - buffer);
	const uint32_t length = header_size + spec.payload_size;

	return (struct trumpet_frame){.data = buffer,
				      .time_ns = time_ns,
				      .captured = spec.omits_payload
							  ? header_size
							  : min_u64(length, BUILT_FRAME_CAPACITY),
				      .length = length};
}
