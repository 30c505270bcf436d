/* Transport headers other than complete TCP and UDP headers, and TCP options. */
#include "packet/parse.h"

static bool has_ports(uint8_t protocol)
{
	return protocol == IPPROTO_TCP || protocol == IPPROTO_UDP || protocol == IPPROTO_SCTP ||
	       protocol == IPPROTO_UDPLITE || protocol == IPPROTO_DCCP;
}

static uint32_t get_header_size(uint8_t protocol, struct frame_span span)
{
	enum { ICMP_HEADER = 8, SCTP_HEADER = 12, DCCP_HEADER = 12, DCCP_DATA_OFFSET = 4 };

	switch (protocol) {
	case IPPROTO_TCP:
		return span.captured > TCP_DATA_OFFSET
			       ? max_u64(TCP_HEADER_LEN, (span.data[TCP_DATA_OFFSET] >> 4) * 4)
			       : TCP_HEADER_LEN;
	case IPPROTO_DCCP:
		return span.captured > DCCP_DATA_OFFSET ? span.data[DCCP_DATA_OFFSET] * 4
							: DCCP_HEADER;
	case IPPROTO_UDP:
	case IPPROTO_UDPLITE:
		return UDP_HEADER_LEN;
	case IPPROTO_ICMP:
	case IPPROTO_ICMPV6:
		return ICMP_HEADER;
	case IPPROTO_SCTP:
		return SCTP_HEADER;
	default:
		return 0;
	}
}

void parse_other_transport(struct packet_parser *parser, struct packet *packet,
			   struct frame_span span)
{
	const uint8_t protocol = packet->tags & TAGS_PROTOCOL;
	const bool ports_captured = span.captured >= sizeof(packet->ports);

	packet->tcp = NULL;
	packet->ports = has_ports(protocol) && ports_captured ? load_raw32(span.data) : 0;
	packet->payload =
		span.length - (uint32_t)min_u64(span.length, get_header_size(protocol, span));
	if (protocol == IPPROTO_TCP || (has_ports(protocol) && !ports_captured))
		counter_add(&parser->truncated_count, 1);
	else if (!has_ports(protocol))
		parse_tunnel(parser, packet, span);
}

enum tcp_option_result tcp_find_option(const uint8_t *tcp, size_t header_len, size_t captured,
				       uint8_t kind, uint8_t *value)
{
	enum { END_OF_LIST = 0, PADDING = 1 };

	for (size_t offset = TCP_HEADER_LEN; offset + 2 < header_len;) {
		if (offset + 2 >= captured)
			return OPTION_TRUNCATED;
		if (tcp[offset] == END_OF_LIST || (tcp[offset] != PADDING && tcp[offset + 1] < 2))
			break;
		if (tcp[offset] == kind) {
			*value = tcp[offset + 2];
			return OPTION_FOUND;
		}
		offset += tcp[offset] == PADDING ? 1 : tcp[offset + 1];
	}
	return OPTION_ABSENT;
}
