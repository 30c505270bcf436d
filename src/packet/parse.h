/*
 * Parses a frame into a struct packet. It never allocates or reads beyond the captured bytes.
 *
 * Ethernet, IP, TCP and UDP are parsed inline, so that a burst loop makes no call for them. All
 * other headers are parsed out of line, by functions that continue with the same inline steps.
 */
#pragma once

#include "packet/fragments.h"
#include "packet/tunnel_settings.h"
#include "util/counter.h"

enum parse_result { PARSE_OK, PARSE_NOT_IP, PARSE_UNKNOWN_LINK, PARSE_TRUNCATED, PARSE_MALFORMED };

/* One per core. All zeros is valid, for live traffic with tunnel parsing off. */
struct packet_parser {
	uint8_t tunnel_depth;	/* tunnels around the header that is being parsed */
	bool trust_ip_length;	/* it may exceed the frame's length, as in anonymised captures */
	uint16_t unparsed_type; /* after PARSE_NOT_IP: the EtherType at which parsing stopped */
	uint64_t now_ns;
	_Atomic uint64_t truncated_count, tunnelled_count; /* packets; any thread may read these */
	struct fragment_cache *fragments; /* NULL leaves every later fragment without ports */
	struct tunnel_settings tunnels;
};

/* The unparsed remainder of a frame. */
struct frame_span {
	const uint8_t *data;
	uint32_t captured; /* bytes that may be read */
	uint32_t length;   /* bytes on the wire, and at least `captured` */
};

static inline struct frame_span span_from_frame(const struct trumpet_frame *frame)
{
	return (struct frame_span){frame->data, frame->captured,
				   max_u64(frame->length, frame->captured)};
}

/* `bytes` must not exceed span.captured. */
static ALWAYS_INLINE struct frame_span span_skip(struct frame_span span, uint32_t bytes)
{
	return (struct frame_span){span.data + bytes, span.captured - bytes, span.length - bytes};
}

/* `bytes` must not exceed span.length. */
static inline struct frame_span span_skip_beyond_capture(struct frame_span span, uint32_t bytes)
{
	const uint32_t skipped = bytes < span.captured ? bytes : span.captured;

	return (struct frame_span){span.data + skipped, span.captured - skipped,
				   span.length - bytes};
}

enum ethertype {
	ETHERTYPE_IP4 = 0x0800,
	ETHERTYPE_IP6 = 0x86dd,
	ETHERTYPE_ARP = 0x0806,
	ETHERTYPE_VLAN = 0x8100,
	ETHERTYPE_MPLS = 0x8847,
	ETHERTYPE_NSH = 0x894f,
	ETHERTYPE_ETHERNET = 0x6558, /* a complete Ethernet frame follows, as in a tunnel */
};

/* The EtherType for a "next protocol" of VXLAN-GPE or NSH, or 0. */
static inline uint16_t get_next_protocol_type(uint8_t next_protocol)
{
	static const uint16_t types[] = {
		0, ETHERTYPE_IP4, ETHERTYPE_IP6, ETHERTYPE_ETHERNET, ETHERTYPE_NSH, ETHERTYPE_MPLS};

	return next_protocol < ARRAY_SIZE(types) ? types[next_protocol] : 0;
}

enum { ETH_HEADER_LEN = 14, ETH_TYPE_OFFSET = 12, VLAN_TAG_LEN = 4 };

/*
 * In each of these, `span` starts at the header to parse. On entry packet->tags holds the VLAN so
 * far, and packet->outer and packet->vni describe the enclosing tunnel, if any.
 */
enum parse_result parse_link(struct packet_parser *parser, struct packet *packet,
			     struct frame_span span, enum trumpet_link link);
enum parse_result parse_ethertype(struct packet_parser *parser, struct packet *packet,
				  struct frame_span span, uint16_t type);
/* Parses what follows the fixed IP header if there are options, extension headers or fragments. */
enum parse_result parse_ip_extras(struct packet_parser *parser, struct packet *packet,
				  struct frame_span body);
/* Parses any transport header but a complete TCP or UDP header. */
void parse_other_transport(struct packet_parser *parser, struct packet *packet,
			   struct frame_span span);
/*
 * Replaces `packet` by the packet that it encapsulates, if any. `span` starts after any UDP header.
 */
void parse_tunnel(struct packet_parser *parser, struct packet *packet, struct frame_span span);
/* The volume of a packet whose `ip_length` is 0, too small or larger than the frame. */
uint32_t parse_irregular_length(const struct packet_parser *parser, struct frame_span span,
				uint32_t ip_length);

static ALWAYS_INLINE void parse_transport(struct packet_parser *parser, struct packet *packet,
					  struct frame_span span, uint8_t protocol)
{
	packet->transport = span.data;
	if (LIKELY(protocol == IPPROTO_TCP && span.captured >= TCP_PARSED_LEN)) {
		const uint32_t header_len = (span.data[TCP_DATA_OFFSET] >> 4) * 4;

		if (LIKELY(header_len >= TCP_HEADER_LEN && header_len <= span.length)) {
			packet->tcp = span.data;
			packet->ports = load_raw32(span.data);
			packet->payload = span.length - header_len;
			return;
		}
	} else if (LIKELY(protocol == IPPROTO_UDP && span.captured >= UDP_HEADER_LEN)) {
		packet->tcp = NULL;
		packet->ports = load_raw32(span.data);
		packet->payload = span.length - UDP_HEADER_LEN;
		if (is_tunnel_port_candidate(&parser->tunnels,
					     load_be16(span.data + UDP_DESTINATION_PORT)))
			parse_tunnel(parser, packet, span_skip(span, UDP_HEADER_LEN));
		return;
	}
	parse_other_transport(parser, packet, span);
}

/* Sets packet->ip and ->volume. Returns the bytes after the fixed header, without link padding. */
static ALWAYS_INLINE struct frame_span parse_ip_body(struct packet *packet, struct frame_span span,
						     uint32_t volume, uint32_t header_len)
{
	packet->ip = span.data;
	packet->volume = volume;
	span.length = volume;
	span.captured = span.captured < volume ? span.captured : volume;
	return span_skip(span, header_len);
}

/* Here and in parse_ipv6, `span` must hold a complete fixed header of that IP version. */
static ALWAYS_INLINE enum parse_result parse_ipv4(struct packet_parser *parser,
						  struct packet *packet, struct frame_span span)
{
	const uint8_t *ip = span.data, protocol = ip[IPV4_PROTOCOL];
	uint32_t volume = load_be16(ip + IPV4_LENGTH);

	if (UNLIKELY(volume < IPV4_HEADER_LEN || volume > span.length)) {
		volume = parse_irregular_length(parser, span, volume);
		if (volume < IPV4_HEADER_LEN)
			return PARSE_MALFORMED;
	}
	span = parse_ip_body(packet, span, volume, IPV4_HEADER_LEN);
	packet->tags |= protocol;
	if (UNLIKELY(ip[0] != IPV4_NO_OPTIONS ||
		     load_raw16(ip + IPV4_FRAGMENT) & htobe16(IPV4_FRAGMENT_BITS)))
		return parse_ip_extras(parser, packet, span);
	parse_transport(parser, packet, span, protocol);
	return PARSE_OK;
}

static ALWAYS_INLINE enum parse_result parse_ipv6(struct packet_parser *parser,
						  struct packet *packet, struct frame_span span)
{
	const uint8_t protocol = span.data[IPV6_NEXT_HEADER];
	uint32_t volume = IPV6_HEADER_LEN + load_be16(span.data + IPV6_LENGTH);

	if (UNLIKELY(volume == IPV6_HEADER_LEN || volume > span.length))
		volume = parse_irregular_length(parser, span, volume);
	span = parse_ip_body(packet, span, volume, IPV6_HEADER_LEN);
	packet->tags |= TAGS_IPV6 | protocol;
	if (UNLIKELY(protocol != IPPROTO_TCP && protocol != IPPROTO_UDP))
		return parse_ip_extras(parser, packet, span);
	parse_transport(parser, packet, span, protocol);
	return PARSE_OK;
}

static ALWAYS_INLINE enum parse_result parse_ethernet(struct packet_parser *parser,
						      struct packet *packet, struct frame_span span)
{
	if (LIKELY(span.captured >= ETH_HEADER_LEN + IPV4_HEADER_LEN)) {
		const uint16_t type = load_raw16(span.data + ETH_TYPE_OFFSET);
		const uint8_t version = span.data[ETH_HEADER_LEN] >> 4;

		packet->ethernet = span.data;
		if (LIKELY(type == htobe16(ETHERTYPE_IP4) && version == 4))
			return parse_ipv4(parser, packet, span_skip(span, ETH_HEADER_LEN));
		if (type == htobe16(ETHERTYPE_IP6) && version == 6 &&
		    span.captured >= ETH_HEADER_LEN + IPV6_HEADER_LEN)
			return parse_ipv6(parser, packet, span_skip(span, ETH_HEADER_LEN));
	}
	return parse_ethertype(parser, packet, span, ETHERTYPE_ETHERNET);
}

/* `vlan` is a tag that was stripped from the frame, or 0. `packet` is valid only with PARSE_OK. */
static ALWAYS_INLINE enum parse_result packet_parse(struct packet_parser *parser,
						    struct packet *packet, struct frame_span frame,
						    enum trumpet_link link, uint16_t vlan)
{
	packet->outer = packet->ethernet = NULL;
	packet->is_fragment = false;
	packet->vni = 0;
	packet->tags = (uint32_t)(vlan & VLAN_ID_MASK) << TAGS_VLAN_SHIFT;
	if (LIKELY(link == TRUMPET_LINK_ETHERNET))
		return parse_ethernet(parser, packet, frame);
	return parse_link(parser, packet, frame, link);
}
