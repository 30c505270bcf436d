/*
 * Parses everything below IP. Each static function advances `span` past one header and returns the
 * EtherType of the next.
 */
#include "packet/parse.h"

enum {
	ETHERTYPE_SERVICE_VLAN = 0x88a8,
	ETHERTYPE_OLD_SERVICE_VLAN = 0x9100,
	ETHERTYPE_MPLS_MULTICAST = 0x8848,
	ETHERTYPE_PPPOE = 0x8864,
	ETHERTYPE_PPP = 0x880b,
	ETHERTYPE_MACSEC = 0x88e5,
	ETHERTYPE_PBB = 0x88e7,
	ETHERTYPE_FABRICPATH = 0x8903,
	ETHERTYPE_VN_TAG = 0x8926,
	MAX_802_3_LENGTH = 1500, /* a smaller type is a length, and LLC follows */

	/* Internal values, from a range that is neither a length nor an EtherType. */
	TYPE_NOT_IP = 0x05f0,
	TYPE_TRUNCATED,
};

/* Skips a header of `size` bytes, and returns the EtherType at `offset` in it. */
static uint16_t pull_header(struct frame_span *span, uint32_t size, uint32_t offset)
{
	if (span->captured < size)
		return TYPE_TRUNCATED;

	const uint16_t type = load_be16(span->data + offset);
	*span = span_skip(*span, size);
	return type == TYPE_TRUNCATED ? TYPE_NOT_IP : type;
}

static uint16_t get_ip_ethertype(struct frame_span span)
{
	if (!span.captured)
		return TYPE_TRUNCATED;
	return span.data[0] >> 4 == 4	? ETHERTYPE_IP4
	       : span.data[0] >> 4 == 6 ? ETHERTYPE_IP6
					: TYPE_NOT_IP;
}

static uint16_t parse_vlan(struct frame_span *span, struct packet *packet)
{
	if (span->captured >= 2)
		packet->tags = (uint32_t)(load_be16(span->data) & VLAN_ID_MASK) << TAGS_VLAN_SHIFT;
	return pull_header(span, 4, 2);
}

/* A label stack does not name its payload, so the payload's first nibble decides (RFC 4385). */
static uint16_t parse_mpls(struct frame_span *span)
{
	const uint32_t label = 4, control_word = 4;
	enum { BOTTOM_BYTE = 2, IS_BOTTOM = 1 };
	bool bottom = false;

	while (!bottom) {
		if (span->captured < label)
			return TYPE_TRUNCATED;
		bottom = span->data[BOTTOM_BYTE] & IS_BOTTOM;
		*span = span_skip(*span, label);
	}
	if (span->captured < control_word || span->data[0] >> 4 != 0)
		return get_ip_ethertype(*span);
	*span = span_skip(*span, control_word);
	return ETHERTYPE_ETHERNET;
}

/* RFC 1661 and 1662: address and control are optional, and an odd first byte is the protocol. */
static uint16_t parse_ppp(struct frame_span *span)
{
	enum { ADDRESS_CONTROL = 0xff03, PPP_IP4 = 0x21, PPP_IP6 = 0x57, PPP_MPLS = 0x281 };

	if (span->captured >= 2 && load_be16(span->data) == ADDRESS_CONTROL)
		*span = span_skip(*span, 2);
	if (span->captured < 2)
		return TYPE_TRUNCATED;

	const bool compressed = span->data[0] & 1;
	const uint16_t protocol = compressed ? span->data[0] : load_be16(span->data);
	*span = span_skip(*span, compressed ? 1 : 2);
	return protocol == PPP_IP4    ? ETHERTYPE_IP4
	       : protocol == PPP_IP6  ? ETHERTYPE_IP6
	       : protocol == PPP_MPLS ? ETHERTYPE_MPLS
				      : TYPE_NOT_IP;
}

/* Cisco's framing (RFC 1547, section 4.3.1) shares its link types with PPP's. */
static uint16_t parse_hdlc(struct frame_span *span)
{
	enum { SIZE = 4, UNICAST = 0x0f00, MULTICAST = 0x8f00 };
	const uint16_t address = span->captured >= 2 ? load_be16(span->data) : 0;

	return address == UNICAST || address == MULTICAST ? pull_header(span, SIZE, 2)
							  : ETHERTYPE_PPP;
}

/* Skips a header of `size` bytes, after which `type` follows. */
static uint16_t skip_header(struct frame_span *span, uint32_t size, uint16_t type)
{
	if (span->captured < size)
		return TYPE_TRUNCATED;
	*span = span_skip(*span, size);
	return type;
}

/* IEEE 802.1AE. The bits E and C mean that the data is encrypted or otherwise changed. */
static uint16_t parse_macsec(struct frame_span *span)
{
	enum { TAG_SIZE = 6, CHANNEL_SIZE = 8, HAS_CHANNEL = 0x20, IS_CHANGED = 0x0c };

	if (!span->captured)
		return TYPE_TRUNCATED;
	if (span->data[0] & IS_CHANGED)
		return TYPE_NOT_IP;

	const uint32_t size = TAG_SIZE + (span->data[0] & HAS_CHANNEL ? CHANNEL_SIZE : 0);

	return pull_header(span, size + 2, size);
}

/* RFC 8300 */
static uint16_t parse_nsh(struct frame_span *span)
{
	enum { MIN_SIZE = 8, WORD_COUNT = 1, WORD_COUNT_MASK = 0x3f, NEXT_PROTOCOL = 3 };

	if (span->captured < MIN_SIZE)
		return TYPE_TRUNCATED;

	const uint32_t size = (span->data[WORD_COUNT] & WORD_COUNT_MASK) * 4;

	return size < MIN_SIZE ? TYPE_NOT_IP
			       : skip_header(span, size,
					     get_next_protocol_type(span->data[NEXT_PROTOCOL])
						     ?: TYPE_NOT_IP);
}

/* RFC 1042: LLC with a SNAP header whose organisation is 0 carries an EtherType. */
static uint16_t parse_snap(struct frame_span *span)
{
	static const uint8_t snap[] = {0xaa, 0xaa, 0x03, 0, 0, 0};

	if (span->captured < sizeof(snap) || memcmp(span->data, snap, sizeof(snap)) != 0)
		return TYPE_NOT_IP;
	return pull_header(span, sizeof(snap) + 2, sizeof(snap));
}

/* Dispatches on the version field and ignores the EtherType, which routers' captures get wrong. */
static enum parse_result parse_ip(struct packet_parser *parser, struct packet *packet,
				  struct frame_span span)
{
	switch (get_ip_ethertype(span)) {
	case ETHERTYPE_IP4:
		return span.captured < IPV4_HEADER_LEN ? PARSE_TRUNCATED
						       : parse_ipv4(parser, packet, span);
	case ETHERTYPE_IP6:
		return span.captured < IPV6_HEADER_LEN ? PARSE_TRUNCATED
						       : parse_ipv6(parser, packet, span);
	case TYPE_TRUNCATED:
		return PARSE_TRUNCATED;
	default:
		return PARSE_MALFORMED;
	}
}

enum parse_result parse_ethertype(struct packet_parser *parser, struct packet *packet,
				  struct frame_span span, uint16_t type)
{
	enum { PPPOE_SIZE = 6, PBB_SIZE = 4, FABRICPATH_SIZE = 2, VN_TAG_SIZE = 4 };

	/*
	 * Each iteration consumes at least one byte or sets a final type, so the loop terminates.
	 */
	while (type != ETHERTYPE_IP4 && type != ETHERTYPE_IP6) {
		switch (type) {
		case ETHERTYPE_ETHERNET:
			packet->ethernet = span.data;
			type = pull_header(&span, ETH_HEADER_LEN, ETH_TYPE_OFFSET);
			break;
		case ETHERTYPE_VLAN:
		case ETHERTYPE_SERVICE_VLAN:
		case ETHERTYPE_OLD_SERVICE_VLAN:
			type = parse_vlan(&span, packet);
			break;
		case ETHERTYPE_MPLS:
		case ETHERTYPE_MPLS_MULTICAST:
			type = parse_mpls(&span);
			break;
		case ETHERTYPE_PPPOE:
			type = skip_header(&span, PPPOE_SIZE, ETHERTYPE_PPP);
			break;
		case ETHERTYPE_PBB:
			type = skip_header(&span, PBB_SIZE, ETHERTYPE_ETHERNET);
			break;
		case ETHERTYPE_FABRICPATH:
			type = skip_header(&span, FABRICPATH_SIZE, ETHERTYPE_ETHERNET);
			break;
		case ETHERTYPE_VN_TAG:
			type = pull_header(&span, VN_TAG_SIZE + 2, VN_TAG_SIZE);
			break;
		case ETHERTYPE_MACSEC:
			type = parse_macsec(&span);
			break;
		case ETHERTYPE_NSH:
			type = parse_nsh(&span);
			break;
		case ETHERTYPE_PPP:
			type = parse_ppp(&span);
			break;
		case TYPE_TRUNCATED:
			return PARSE_TRUNCATED;
		default:
			parser->unparsed_type = type;
			if (type > MAX_802_3_LENGTH)
				return PARSE_NOT_IP;
			type = parse_snap(&span);
		}
	}
	return parse_ip(parser, packet, span);
}

/* The address family is in the writer's byte order, and each BSD numbers IPv6 differently. */
static uint16_t parse_loopback(struct frame_span *span)
{
	enum { SIZE = 4, INET = 2, LINUX6 = 10, NETBSD6 = 24, FREEBSD6 = 28, DARWIN6 = 30 };

	if (span->captured < SIZE)
		return TYPE_TRUNCATED;

	const uint8_t family = span->data[0] | span->data[SIZE - 1];
	*span = span_skip(*span, SIZE);
	if (family == LINUX6 || family == NETBSD6 || family == FREEBSD6 || family == DARWIN6)
		return ETHERTYPE_IP6;
	return family == INET ? ETHERTYPE_IP4 : TYPE_NOT_IP;
}

enum parse_result parse_link(struct packet_parser *parser, struct packet *packet,
			     struct frame_span span, enum trumpet_link link)
{
	enum { SLL_HEADER = 16, SLL_TYPE = 14, SLL2_HEADER = 20, SLL2_TYPE = 0 };
	uint16_t type;

	switch (link) {
	case TRUMPET_LINK_ETHERNET:
		type = ETHERTYPE_ETHERNET;
		break;
	case TRUMPET_LINK_RAW:
		type = get_ip_ethertype(span);
		break;
	case TRUMPET_LINK_LOOPBACK:
		type = parse_loopback(&span);
		break;
	case TRUMPET_LINK_SLL:
		type = pull_header(&span, SLL_HEADER, SLL_TYPE);
		break;
	case TRUMPET_LINK_SLL2:
		type = pull_header(&span, SLL2_HEADER, SLL2_TYPE);
		break;
	case TRUMPET_LINK_PPP:
		type = parse_hdlc(&span);
		break;
	default:
		return PARSE_UNKNOWN_LINK;
	}
	return parse_ethertype(parser, packet, span, type);
}
