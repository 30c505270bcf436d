/* The parsed headers of one frame. A packet points into its frame and must not outlive it. */
#pragma once

#include <netinet/in.h>

#include "packet/key.h"

/* Header fields, by offset. A header's destination address follows its source address. */
enum {
	IPV4_TRAFFIC_CLASS = 1,
	IPV4_LENGTH = 2,
	IPV4_ID = 4,
	IPV4_FRAGMENT = 6,
	IPV4_TTL = 8,
	IPV4_PROTOCOL = 9,
	IPV4_CHECKSUM = 10,
	IPV4_ADDRESSES = 12,
	IPV4_HEADER_LEN = 20,
};
enum {
	IPV6_LENGTH = 4,
	IPV6_NEXT_HEADER = 6,
	IPV6_HOP_LIMIT = 7,
	IPV6_ADDRESSES = 8,
	IPV6_HEADER_LEN = 40,
};
enum { UDP_DESTINATION_PORT = 2, UDP_LENGTH = 4, UDP_HEADER_LEN = 8 };

enum {
	IPV4_NO_OPTIONS = 0x45,	     /* the first byte: the version and the header's length */
	IPV4_FRAGMENT_BITS = 0x3fff, /* "more fragments" and the offset */
};

/* The fields of a flow key other than addresses, ports and VNI, packed into packet.tags. */
enum { TAGS_PROTOCOL = 0xff, TAGS_VLAN_SHIFT = 8, VLAN_ID_MASK = 0xfff, TAGS_IPV6 = 1 << 20 };

struct packet {
	const uint8_t *ip;	 /* the complete fixed header */
	const uint8_t *tcp;	 /* at least TCP_PARSED_LEN bytes of a valid header, or NULL */
	const uint8_t *outer;	 /* the IP header of the outermost tunnel, or NULL */
	const uint8_t *ethernet; /* the innermost Ethernet header, which is complete; or NULL */
	const uint8_t
		*transport; /* where the transport header starts, or NULL; it may be truncated */
	uint32_t volume, payload;
	uint32_t ports; /* source and destination, in network byte order */
	uint32_t tags;
	uint32_t vni;
	bool is_fragment; /* it is, or its tunnel's packet */
	/* Only with `is_fragment` */
	bool is_last_fragment;
	uint32_t fragment_id; /* the same in all fragments of a datagram */
	/* A later fragment of a tunnel packet has no inner header, so `ip` points here. */
	uint8_t inner_ip_copy[IPV6_HEADER_LEN];
};

/* What this host's NAT, tunnels or VLANs made of a packet after the point where it is measured. */
struct departure {
	/* The outermost IP header with which it left this host or was delivered. */
	uint8_t header[IPV6_HEADER_LEN];
	/* Its flow at the last watched interface, which is where its replies are measured. */
	struct departure_flow {
		uint8_t ip[IPV6_HEADER_LEN];
		uint32_t ports, tags, vni; /* as in struct packet */
	} flow;
	bool has_header, has_flow; /* false if that part is unchanged */
	bool is_guest_tunnel;	   /* `header` encapsulates a packet of one of this host's guests */
	/* It entered or left at the port of a guest that other hosts reach through a tunnel. */
	bool is_from_overlay_port, is_to_overlay_port;
};

static inline bool departure_decides_owner(const struct departure *departure)
{
	return departure->has_header || departure->is_from_overlay_port ||
	       departure->is_to_overlay_port;
}

/* Unaligned loads: `raw` keeps the byte order, and `be` converts from network byte order. */

static inline uint16_t load_raw16(const void *bytes)
{
	uint16_t value;

	memcpy(&value, bytes, sizeof(value));
	return value;
}

static inline uint32_t load_raw32(const void *bytes)
{
	uint32_t value;

	memcpy(&value, bytes, sizeof(value));
	return value;
}

static inline uint64_t load_raw64(const void *bytes)
{
	uint64_t value;

	memcpy(&value, bytes, sizeof(value));
	return value;
}

static inline uint16_t load_be16(const void *bytes)
{
	return be16toh(load_raw16(bytes));
}

static inline uint32_t load_be32(const void *bytes)
{
	return be32toh(load_raw32(bytes));
}

static inline u128 load_be128(const uint8_t *bytes)
{
	return (u128)be64toh(load_raw64(bytes)) << 64 | be64toh(load_raw64(bytes + 8));
}

/* IP headers */

static inline enum family ip_get_family(const uint8_t *ip)
{
	return ip[0] >> 4 == 4 ? IPV4 : IPV6;
}

static inline u128 ip_get_source(const uint8_t *ip)
{
	return ip_get_family(ip) == IPV4 ? load_be32(ip + IPV4_ADDRESSES)
					 : load_be128(ip + IPV6_ADDRESSES);
}

static inline u128 ip_get_destination(const uint8_t *ip)
{
	return ip_get_family(ip) == IPV4 ? load_be32(ip + IPV4_ADDRESSES + 4)
					 : load_be128(ip + IPV6_ADDRESSES + 16);
}

static inline uint8_t ip_get_ttl(const uint8_t *ip)
{
	return ip[ip_get_family(ip) == IPV4 ? IPV4_TTL : IPV6_HOP_LIMIT];
}

enum { DSCP_SHIFT = 2, ECN_CONGESTED = 3 };

static inline bool is_congested(uint8_t traffic_class)
{
	return (traffic_class & ECN_CONGESTED) == ECN_CONGESTED;
}

/* Six bits of DSCP, then two of ECN. */
static inline uint8_t ip_get_traffic_class(const uint8_t *ip)
{
	return ip_get_family(ip) == IPV4 ? ip[IPV4_TRAFFIC_CLASS] : (uint8_t)(load_be16(ip) >> 4);
}

/* TCP headers (RFC 9293), by offset */

enum {
	TCP_SEQ = 4,
	TCP_ACK_NUMBER = 8,
	TCP_DATA_OFFSET = 12,
	TCP_FLAGS = 13,
	TCP_WINDOW = 14,
	TCP_PARSED_LEN = 16,
	TCP_HEADER_LEN = 20,
};

enum { TCP_FIN = 0x01, TCP_SYN = 0x02, TCP_RST = 0x04, TCP_PSH = 0x08, TCP_ACK = 0x10 };
enum { TCP_OPTION_WINDOW_SCALE = 3, TCP_OPTION_SACK = 5 };

enum tcp_option_result { OPTION_ABSENT, OPTION_FOUND, OPTION_TRUNCATED };

/* Finds option `kind` within `captured` bytes, and stores the first byte of its data in *value. */
enum tcp_option_result tcp_find_option(const uint8_t *tcp, size_t header_len, size_t captured,
				       uint8_t kind, uint8_t *value);

static ALWAYS_INLINE void packet_get_key(struct flow_key *restrict key, const struct packet *packet)
{
	const uint32_t ports = be32toh(packet->ports);

	if (packet->tags & TAGS_IPV6) {
		key->src = load_be128(packet->ip + IPV6_ADDRESSES);
		key->dst = load_be128(packet->ip + IPV6_ADDRESSES + sizeof(u128));
	} else {
		key->src = load_be32(packet->ip + IPV4_ADDRESSES);
		key->dst = load_be32(packet->ip + IPV4_ADDRESSES + sizeof(uint32_t));
	}
	key->src_port = ports >> 16;
	key->dst_port = (uint16_t)ports;
	key->vlan = packet->tags >> TAGS_VLAN_SHIFT & VLAN_ID_MASK;
	key->protocol = packet->tags & TAGS_PROTOCOL;
	key->family = packet->tags & TAGS_IPV6 ? IPV6 : IPV4;
	key->vni = packet->vni;
	key->host = 0;
}
