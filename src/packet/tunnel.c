/* Decapsulates tunnels over UDP and over IP, up to the parser's maximum depth. */
#include "packet/udp_tunnel.h"

enum { VNI_MASK = 0xffffff };

/* RFC 2784 and 2890, NVGRE (RFC 7637), PPTP's version 1 (RFC 2637) and the three ERSPANs. */
static struct tunnel_header read_gre(struct frame_span span)
{
	enum { CHECKSUM = 0x8000, ROUTING = 0x4000, KEY = 0x2000, SEQUENCE = 0x1000 };
	enum {
		PPTP_ACK = 0x80,
		VERSION = 7,
		PROTOCOL_TYPE = 2,
		ERSPAN_2 = 0x88be,
		ERSPAN_3 = 0x22eb
	};
	enum { ERSPAN_2_SIZE = 8, ERSPAN_3_SIZE = 12, ERSPAN_3_SUBHEADER = 8 };

	if (span.captured < 4)
		return (struct tunnel_header){0};

	const uint16_t flags = load_be16(span.data);
	const bool pptp = (flags & VERSION) == 1;
	struct tunnel_header tunnel = {flags & CHECKSUM ? 8 : 4, 0,
				       load_be16(span.data + PROTOCOL_TYPE)};

	if (flags & ROUTING || (flags & VERSION) > 1)
		return (struct tunnel_header){0};
	if (flags & KEY) {
		if (!pptp && span.captured >= tunnel.size + 4) {
			const uint32_t key = load_be32(span.data + tunnel.size);
			tunnel.vni = tunnel.type == ETHERTYPE_ETHERNET ? key >> 8 : key & VNI_MASK;
		}
		tunnel.size += 4;
	}
	tunnel.size += (flags & SEQUENCE ? 4 : 0) + (pptp && flags & PPTP_ACK ? 4 : 0);

	if (tunnel.type == ERSPAN_2) { /* without a sequence number it is type I, with no header */
		tunnel.size += flags & SEQUENCE ? ERSPAN_2_SIZE : 0;
		tunnel.type = ETHERTYPE_ETHERNET;
	} else if (tunnel.type == ERSPAN_3 && span.captured >= tunnel.size + ERSPAN_3_SIZE) {
		const uint16_t last_word = load_be16(span.data + tunnel.size + ERSPAN_3_SIZE - 2);
		const bool bare_ip = (last_word >> 10 & 0x1f) == 2;

		tunnel.size += ERSPAN_3_SIZE + (last_word & 1 ? ERSPAN_3_SUBHEADER : 0);
		tunnel.type = bare_ip ? ETHERTYPE_IP4 : ETHERTYPE_ETHERNET;
	}
	return tunnel;
}

/* 3GPP TS 29.281. The TEID is no `vni`, since a connection's two directions have different ones. */
static struct tunnel_header read_gtp_u(struct frame_span span)
{
	enum { SIZE = 8, OPTIONAL_SIZE = 4, VERSION_MASK = 0xf0, VERSION_1 = 0x30 };
	enum { HAS_OPTIONAL = 0x07, HAS_EXTENSION = 0x04, MESSAGE_TYPE = 1, G_PDU = 255 };

	if (span.captured < SIZE || (span.data[0] & VERSION_MASK) != VERSION_1 ||
	    span.data[MESSAGE_TYPE] != G_PDU)
		return (struct tunnel_header){0};

	uint32_t size = SIZE + (span.data[0] & HAS_OPTIONAL ? OPTIONAL_SIZE : 0);

	/* An extension starts with its size in words, and ends with the next one's type or 0. */
	while (span.data[0] & HAS_EXTENSION && size < span.captured && span.data[size - 1]) {
		if (!span.data[size])
			return (struct tunnel_header){0};
		size += span.data[size] * 4;
	}
	return (struct tunnel_header){.size = size, .type = ETHERTYPE_IP4};
}

/* A version, a message type and an encapsulation, then tagged fields up to TAG_END. */
static struct tunnel_header read_tzsp(struct frame_span span)
{
	enum { SIZE = 4, VERSION = 1, TRANSMITTED = 1, ETHERNET = 1, TAG_PADDING = 0, TAG_END = 1 };
	enum { MESSAGE_TYPE = 1, ENCAPSULATION = 2 };

	if (span.captured < SIZE || span.data[0] != VERSION ||
	    span.data[MESSAGE_TYPE] > TRANSMITTED ||
	    load_be16(span.data + ENCAPSULATION) != ETHERNET)
		return (struct tunnel_header){0};
	for (uint32_t offset = SIZE; offset + 1 < span.captured;
	     offset += span.data[offset] == TAG_PADDING ? 1 : 2 + span.data[offset + 1])
		if (span.data[offset] == TAG_END)
			return (struct tunnel_header){.size = offset + 1,
						      .type = ETHERTYPE_ETHERNET};
	return (struct tunnel_header){0};
}

static NOINLINE struct tunnel_header read_rare_tunnel(uint8_t protocol, uint8_t udp_type,
						      struct frame_span span)
{
	if (udp_type == TRUMPET_TUNNEL_GTP_U)
		return read_gtp_u(span);
	if (udp_type == TRUMPET_TUNNEL_TZSP)
		return read_tzsp(span);
	if (udp_type == TRUMPET_TUNNEL_MPLS || protocol == IPPROTO_MPLS) /* RFC 7510 and 4023 */
		return (struct tunnel_header){.type = ETHERTYPE_MPLS};
	if (protocol == IPPROTO_ETHERNET) /* RFC 8986, for SRv6 */
		return (struct tunnel_header){.type = ETHERTYPE_ETHERNET};
	return (struct tunnel_header){0};
}

static ALWAYS_INLINE struct tunnel_header
read_tunnel(const struct packet_parser *parser, const struct packet *packet, struct frame_span span)
{
	const uint8_t protocol = packet->tags & TAGS_PROTOCOL;
	const uint16_t port = (uint16_t)be32toh(packet->ports);
	const uint8_t udp_type =
		protocol == IPPROTO_UDP ? tunnel_settings_get_type(&parser->tunnels, port) : 0;
	const struct tunnel_header common = read_common_tunnel(udp_type, span);

	if (common.type)
		return common;
	if (protocol == IPPROTO_GRE)
		return read_gre(span);
	if (protocol == IPPROTO_IPIP || protocol == IPPROTO_IPV6)
		return (struct tunnel_header){.type = ETHERTYPE_IP4};
	return read_rare_tunnel(protocol, udp_type, span);
}

void parse_tunnel(struct packet_parser *parser, struct packet *packet, struct frame_span span)
{
	if (parser->tunnel_depth == parser->tunnels.max_levels)
		return;

	const struct tunnel_header tunnel = read_tunnel(parser, packet, span);
	if (!tunnel.type || tunnel.size > span.captured)
		return;

	const uint8_t *ip = packet->ip, *outer = packet->outer, *ethernet = packet->ethernet;
	const uint32_t tags = packet->tags, volume = packet->volume, vni = packet->vni;

	span = span_skip(span, tunnel.size);
	packet->outer = outer ?: ip;
	packet->vni = tunnel.vni ?: vni;
	packet->tags &= VLAN_ID_MASK << TAGS_VLAN_SHIFT;
	parser->tunnel_depth++;

	const enum parse_result result =
		tunnel.type == ETHERTYPE_ETHERNET
			? parse_ethernet(parser, packet, span)
			: parse_ethertype(parser, packet, span, tunnel.type);

	parser->tunnel_depth--;
	if (LIKELY(result == PARSE_OK)) {
		counter_add(&parser->tunnelled_count, !outer);
		return;
	}

	/* The payload is not IP: restore the outer packet. Its transport fields are unchanged. */
	packet->ip = ip;
	packet->outer = outer;
	packet->vni = vni;
	packet->ethernet = ethernet;
	packet->tags = tags;
	packet->volume = volume;
}
