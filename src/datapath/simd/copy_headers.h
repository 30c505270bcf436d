/*
 * The scalar step of the SIMD parsers: finds each frame's IP header and copies it to a fixed
 * position, so that the vector steps need not know the encapsulation. Part of parse_burst.h.
 */
#pragma once

#include "packet/udp_tunnel.h"

enum {
	IPV4_PARSED_LEN = IPV4_HEADER_LEN + TCP_PARSED_LEN,
	IPV6_PARSED_LEN = IPV6_HEADER_LEN + TCP_PARSED_LEN,
	COPY_STEP = 32,
};

SIMD_INLINE void copy_32_bytes(uint8_t *restrict to, const uint8_t *from)
{
	_mm256_storeu_si256((void *)to, _mm256_loadu_si256((const void *)from));
}

/* Copies `size` bytes from `ip` on, and the EtherType. Without them, no lane accepts the frame. */
SIMD_INLINE void copy_header(uint8_t *restrict copy, const uint8_t *data, uint32_t captured,
			     uint32_t ip, uint32_t size)
{
	if (UNLIKELY(captured < ip + size))
		return (void)memset(copy, 0, HEADER_COPY_IP);
	copy_32_bytes(copy, data + ip - HEADER_COPY_IP);
	copy_32_bytes(copy + HEADER_COPY_IP + size - COPY_STEP, data + ip + size - COPY_STEP);
}

/* As copy_header, for either family. Returns whether it is IPv6. */
SIMD_INLINE uint32_t copy_ip_header(uint8_t *restrict copy, const uint8_t *data, uint32_t captured,
				    uint32_t ip)
{
	enum { VERSION_6_BIT = 5 }; /* of the first byte, which version 4 does not have */
	const uint32_t is_ipv6 = LIKELY(ip < captured) ? data[ip] >> VERSION_6_BIT & 1 : 0;

	copy_header(copy, data, captured, ip,
		    IPV4_PARSED_LEN + is_ipv6 * (IPV6_PARSED_LEN - IPV4_PARSED_LEN));
	return is_ipv6;
}

/* `ip` must have IPV4_PARSED_LEN bytes. */
SIMD_INLINE bool is_plain_udp_over_ipv4(const uint8_t *ip)
{
	return ip[IPV4_PROTOCOL] == IPPROTO_UDP && ip[0] == IPV4_NO_OPTIONS &&
	       load_raw16(ip - sizeof(uint16_t)) == htobe16(ETHERTYPE_IP4) &&
	       !(load_raw16(ip + IPV4_FRAGMENT) & htobe16(IPV4_FRAGMENT_BITS));
}

/*
 * Copies the IP header behind an optional VLAN tag and an optional VXLAN or Geneve tunnel. It
 * overwrites the defaults in `tags`, `vni` and `frame_ends`. Returns whether any packet is IPv6.
 */
static TARGET NOINLINE bool copy_inner_headers(struct burst *restrict burst)
{
	uint64_t outer_mask = 0;
	uint32_t has_ipv6 = 0, last_port = UINT32_MAX;
	uint8_t tunnel_type = 0; /* of last_port */

	for (size_t i = 0, count = burst->count; i < count; i++) {
		const uint8_t *data = burst->data[i];
		const uint32_t captured = burst->sizes[i].captured;
		const bool has_headers =
			captured >= ETH_HEADER_LEN + VLAN_TAG_LEN + IPV4_PARSED_LEN;
		uint32_t ip = ETH_HEADER_LEN;

		if (LIKELY(has_headers) &&
		    load_raw16(data + ETH_TYPE_OFFSET) == htobe16(ETHERTYPE_VLAN)) {
			burst->ip[i].tags = (load_be16(data + ip) & VLAN_ID_MASK)
					    << TAGS_VLAN_SHIFT;
			ip += VLAN_TAG_LEN;
		}
		if (LIKELY(has_headers) && is_plain_udp_over_ipv4(data + ip)) {
			const uint8_t *udp = data + ip + IPV4_HEADER_LEN;
			const uint32_t outer_end = ip + load_be16(data + ip + IPV4_LENGTH);

			if (UNLIKELY(load_raw16(udp + UDP_DESTINATION_PORT) != last_port) &&
			    burst->tunnels->max_levels) {
				last_port = load_raw16(udp + UDP_DESTINATION_PORT);
				tunnel_type = tunnel_settings_get_type(burst->tunnels,
								       be16toh(last_port));
			}

			const struct tunnel_header tunnel = read_common_tunnel(
				tunnel_type,
				(struct frame_span){udp + UDP_HEADER_LEN, TUNNEL_FIXED_LEN, 0});

			if (LIKELY(tunnel.type == ETHERTYPE_ETHERNET) &&
			    LIKELY(outer_end <= burst->sizes[i].length)) {
				outer_mask |= UINT64_C(1) << i;
				burst->outers[i] = data + ip;
				burst->frame_ends[i] = outer_end;
				burst->key[i].vni = tunnel.vni;
				ip += IPV4_HEADER_LEN + UDP_HEADER_LEN + tunnel.size +
				      ETH_HEADER_LEN;
			}
		}
		burst->ip_offsets[i] = ip;
		has_ipv6 |= copy_ip_header(burst->header_copies[i], data, captured, ip);
	}
	burst->outer_mask = outer_mask;
	return has_ipv6;
}

/* Leaves the frame to copy_inner_headers if it may be encapsulated. */
SIMD_INLINE void copy_frame_header(struct burst *restrict burst, size_t i, enum simd_scope scope)
{
	const uint32_t captured = burst->sizes[i].captured;

	if (scope == SIMD_IPV4)
		copy_header(burst->header_copies[i], burst->data[i], captured, ETH_HEADER_LEN,
			    IPV4_PARSED_LEN);
	else if (scope == SIMD_IP)
		copy_ip_header(burst->header_copies[i], burst->data[i], captured, ETH_HEADER_LEN);
	else
		prefetch(burst->data[i]);
}

/*
 * Returns false if an mbuf needs the scalar loader. These loops take the cache misses, so they do
 * little else; unrolling them would defeat the stride prefetcher.
 */
SIMD_INLINE bool copy_headers(struct burst *restrict burst, struct rte_mbuf *const *mbufs,
			      enum simd_scope scope)
{
	const size_t count = burst->count;
	const uint64_t flag = burst->mbuf_flag;
	uint64_t flags = 0;
	uint16_t segments = 0;

	for (size_t i = 0; !mbufs && i < count; i++)
		copy_frame_header(burst, i, scope);
	/* Backwards, since the driver most likely left the last mbuf in the cache. */
	for (size_t i = count; mbufs && i-- > 0;) {
		struct rte_mbuf *mbuf = mbufs[i];

		if (flag && UNLIKELY(!mbuf_try_set_flag(mbuf, flag))) {
			while (++i < count)
				mbufs[i]->ol_flags &= ~flag;
			return false;
		}
		burst_load_mbuf(burst, i, mbuf);
		copy_frame_header(burst, i, scope);
		flags |= mbuf->ol_flags;
		segments |= mbuf->nb_segs;
	}
	burst->mbuf_flag = 0;
	return !(flags & (RTE_MBUF_F_RX_VLAN_STRIPPED | MBUF_OFFLOAD_FLAGS)) && segments <= 1;
}
