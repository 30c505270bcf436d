/* The less common parts of IP: irregular lengths, options, extension headers and fragments. */
#include "packet/parse.h"

/* Fields of IPv6 extension headers, by offset */
enum { EXTENSION_NEXT_HEADER = 0, EXTENSION_LENGTH = 1, FRAGMENT_OFFSET = 2, FRAGMENT_ID = 4 };

/* RFC 2675: the length of a jumbogram is an option of its hop-by-hop header. 0 if absent. */
static uint32_t get_jumbo_length(struct frame_span span)
{
	enum { PAD1 = 0, JUMBO = 0xc2, JUMBO_SIZE = 6 };

	if (span.data[IPV6_NEXT_HEADER] != IPPROTO_HOPOPTS || span.captured < IPV6_HEADER_LEN + 2)
		return 0;

	const uint64_t end =
		min_u64(span.captured,
			IPV6_HEADER_LEN + (span.data[IPV6_HEADER_LEN + EXTENSION_LENGTH] + 1) * 8);
	for (uint32_t offset = IPV6_HEADER_LEN + 2; offset + JUMBO_SIZE <= end;
	     offset += span.data[offset] == PAD1 ? 1 : 2 + span.data[offset + 1])
		if (span.data[offset] == JUMBO)
			return load_be32(span.data + offset + 2);
	return 0;
}

uint32_t parse_irregular_length(const struct packet_parser *parser, struct frame_span span,
				uint32_t ip_length)
{
	if (ip_get_family(span.data) == IPV6 && ip_length == IPV6_HEADER_LEN &&
	    span.data[IPV6_NEXT_HEADER] != IPPROTO_NONE) {
		const uint32_t jumbo = get_jumbo_length(span);

		ip_length = jumbo && jumbo <= UINT32_MAX - IPV6_HEADER_LEN ? IPV6_HEADER_LEN + jumbo
									   : 0;
	}
	if (!ip_length) /* segmentation offload sets the length later */
		return span.length;
	return parser->trust_ip_length || ip_length < span.length ? ip_length : span.length;
}

static uint8_t get_protocol(const struct packet *packet)
{
	return packet->tags & TAGS_PROTOCOL;
}

/* For a packet without a transport header: no ports, and all of `span` is payload. */
static void set_payload_only(struct packet *packet, struct frame_span span)
{
	packet->tcp = packet->transport = NULL;
	packet->ports = 0;
	packet->payload = span.length;
}

static void mark_fragment(struct packet *packet, struct datagram_id datagram, bool is_last)
{
	packet->is_fragment = true;
	packet->is_last_fragment = is_last;
	packet->fragment_id = (uint32_t)datagram.fingerprint;
}

static void parse_later_fragment(struct packet_parser *parser, struct packet *packet,
				 struct frame_span span, struct datagram_id datagram, bool is_last)
{
	set_payload_only(packet, span);
	mark_fragment(packet, datagram, is_last);
	if (parser->fragments &&
	    fragment_cache_resolve(parser->fragments, datagram, packet, parser->now_ns))
		counter_add(&parser->tunnelled_count, 1);
}

static void parse_first_fragment(struct packet_parser *parser, struct packet *packet,
				 struct frame_span span, struct datagram_id datagram)
{
	const uint8_t *outer_ip = packet->ip;
	const bool saved_trust = parser->trust_ip_length;

	/* The inner IP length includes the later fragments, whose bytes are counted separately. */
	parser->trust_ip_length = false;
	parse_transport(parser, packet, span, get_protocol(packet));
	parser->trust_ip_length = saved_trust;
	mark_fragment(packet, datagram, false);
	if (parser->fragments)
		fragment_cache_add(parser->fragments, datagram, packet, packet->ip != outer_ip,
				   parser->now_ns);
}

static enum parse_result parse_ipv4_extras(struct packet_parser *parser, struct packet *packet,
					   struct frame_span span)
{
	enum { MORE_FRAGMENTS = 0x2000, OFFSET = 0x1fff };
	const uint32_t header_len = (packet->ip[0] & 0xf) * 4;
	const uint16_t fragment = load_be16(packet->ip + IPV4_FRAGMENT);

	if (header_len < IPV4_HEADER_LEN || header_len > packet->volume)
		return PARSE_MALFORMED;
	span = span_skip_beyond_capture(span, header_len - IPV4_HEADER_LEN);
	if (fragment & OFFSET)
		parse_later_fragment(
			parser, packet, span,
			fragment_get_datagram_id(packet, load_be16(packet->ip + IPV4_ID)),
			!(fragment & MORE_FRAGMENTS));
	else if (fragment & MORE_FRAGMENTS)
		parse_first_fragment(
			parser, packet, span,
			fragment_get_datagram_id(packet, load_be16(packet->ip + IPV4_ID)));
	else
		parse_transport(parser, packet, span, get_protocol(packet));
	return PARSE_OK;
}

/* The size of the extension header at `span`, which must hold its first two bytes (RFC 8200). */
static uint32_t get_extension_size(uint8_t protocol, struct frame_span span)
{
	switch (protocol) {
	case IPPROTO_FRAGMENT:
		return 8;
	case IPPROTO_AH:
		return (span.data[EXTENSION_LENGTH] + 2) * 4;
	default:
		return (span.data[EXTENSION_LENGTH] + 1) * 8;
	}
}

/* The mobility header is excluded, since no header follows it. */
static bool is_extension(uint8_t protocol)
{
	const uint8_t shim6 = 140;

	return protocol == IPPROTO_HOPOPTS || protocol == IPPROTO_ROUTING ||
	       protocol == IPPROTO_FRAGMENT || protocol == IPPROTO_DSTOPTS ||
	       protocol == IPPROTO_AH || protocol == shim6;
}

static enum parse_result parse_ipv6_extras(struct packet_parser *parser, struct packet *packet,
					   struct frame_span span)
{
	enum { MORE_FRAGMENTS = 1, OFFSET = 0xfff8, MIN_EXTENSION_LEN = 8 };
	struct datagram_id datagram = {0};
	uint16_t fragment = 0;

	while (is_extension(get_protocol(packet)) && !(fragment & OFFSET)) {
		const uint8_t protocol = get_protocol(packet);

		if (span.captured < MIN_EXTENSION_LEN ||
		    get_extension_size(protocol, span) > span.length) {
			/* The addresses and length are valid; only the transport is unknown. */
			set_payload_only(packet, span);
			counter_add(&parser->truncated_count, 1);
			return PARSE_OK;
		}
		if (protocol == IPPROTO_FRAGMENT) {
			fragment = load_be16(span.data + FRAGMENT_OFFSET);
			datagram = fragment_get_datagram_id(packet,
							    load_be32(span.data + FRAGMENT_ID));
		}
		packet->tags = (packet->tags & ~(uint32_t)TAGS_PROTOCOL) |
			       span.data[EXTENSION_NEXT_HEADER];
		span = span_skip_beyond_capture(span, get_extension_size(protocol, span));
	}
	if (fragment & OFFSET)
		parse_later_fragment(parser, packet, span, datagram, !(fragment & MORE_FRAGMENTS));
	else if (fragment & MORE_FRAGMENTS)
		parse_first_fragment(parser, packet, span, datagram);
	else
		parse_transport(parser, packet, span, get_protocol(packet));
	return PARSE_OK;
}

enum parse_result parse_ip_extras(struct packet_parser *parser, struct packet *packet,
				  struct frame_span body)
{
	return packet->tags & TAGS_IPV6 ? parse_ipv6_extras(parser, packet, body)
					: parse_ipv4_extras(parser, packet, body);
}
