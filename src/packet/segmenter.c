#include "packet/segmenter.h"

enum { MAX_SEGMENT_COUNT = UINT16_MAX }; /* as Linux's gso_segs */
enum { TCP_CWR = 0x80 };

static void store_be16(uint8_t *bytes, uint32_t value)
{
	const uint16_t swapped = htobe16((uint16_t)value);

	memcpy(bytes, &swapped, sizeof(swapped));
}

static void store_be32(uint8_t *bytes, uint32_t value)
{
	const uint32_t swapped = htobe32(value);

	memcpy(bytes, &swapped, sizeof(swapped));
}

void segmenter_init(struct segmenter *segmenter, const struct tunnel_settings *tunnels)
{
	segmenter->parser = (struct packet_parser){.tunnels = *tunnels};
}

static bool is_fragment(const uint8_t *ip)
{
	return ip_get_family(ip) == IPV4 ? load_be16(ip + IPV4_FRAGMENT) & IPV4_FRAGMENT_BITS
					 : ip[IPV6_NEXT_HEADER] == IPPROTO_FRAGMENT;
}

/*
 * Lists the IP headers down to the innermost packet that ends where the frame's outer packet does.
 * One that ends earlier is in the first of several coalesced tunnel datagrams. Returns whether that
 * packet is TCP or UDP.
 */
static bool find_levels(struct segmenter *segmenter)
{
	const struct trumpet_frame *frame = &segmenter->frame;
	const uint8_t *data = frame->data, *previous_ip = NULL;
	bool is_segmentable = false;
	uint32_t outer_end = 0;

	for (uint32_t level = 0; level <= TRUMPET_MAX_TUNNEL_LEVELS; level++) {
		struct packet packet;

		segmenter->parser.tunnels.max_levels = level;
		if (packet_parse(&segmenter->parser, &packet, span_from_frame(frame), frame->link,
				 0) != PARSE_OK ||
		    is_fragment(packet.ip))
			return false;

		const uint32_t ip_offset = (uint32_t)(packet.ip - data);
		const uint32_t end = ip_offset + packet.volume;
		const bool is_udp = (packet.tags & TAGS_PROTOCOL) == IPPROTO_UDP && packet.payload;

		if (packet.ip == previous_ip || end < outer_end)
			break;
		previous_ip = packet.ip;
		outer_end = end;
		segmenter->payload_offset = end - packet.payload;
		segmenter->payload_size = packet.payload;
		segmenter->tcp_offset = packet.tcp ? (uint32_t)(packet.tcp - data) : 0;
		segmenter->levels[level] = (struct ip_level){
			ip_offset, is_udp ? segmenter->payload_offset - UDP_HEADER_LEN : 0};
		segmenter->level_count = level + 1;
		if (packet.tcp)
			return !(packet.tcp[TCP_FLAGS] & (TCP_SYN | TCP_RST));
		is_segmentable = is_udp && segmenter->payload_offset <= frame->captured;
	}
	return is_segmentable;
}

/* BIG TCP over IPv6 puts its length in a hop-by-hop header that no segment has (RFC 2675). */
static void remove_jumbo_option(struct segmenter *segmenter)
{
	enum { SIZE = 8, JUMBO = 0xc2 };
	const uint32_t ip_offset = segmenter->levels[segmenter->level_count - 1].ip_offset;
	uint8_t *ip = segmenter->headers + ip_offset, *option = ip + IPV6_HEADER_LEN;

	if (!segmenter->tcp_offset || ip_get_family(ip) != IPV6 ||
	    ip[IPV6_NEXT_HEADER] != IPPROTO_HOPOPTS || option[1] != 0 || option[2] != JUMBO)
		return;
	ip[IPV6_NEXT_HEADER] = option[0];
	segmenter->tcp_offset -= SIZE;
	segmenter->header_size -= SIZE;
	segmenter->captured_header_size -= SIZE;
	memmove(option, option + SIZE,
		segmenter->captured_header_size - ip_offset - IPV6_HEADER_LEN);
}

bool segmenter_start(struct segmenter *segmenter, const struct trumpet_frame *frame)
{
	const uint32_t segment_size = frame->segment_size;

	segmenter->frame = *frame;
	if (!segment_size || frame->length <= segment_size || !find_levels(segmenter) ||
	    segmenter->payload_size <= segment_size ||
	    segmenter->payload_size > segment_size * MAX_SEGMENT_COUNT ||
	    segmenter->payload_offset > SEGMENT_BUFFER_SIZE ||
	    segmenter->payload_offset + segment_size > UINT16_MAX)
		return false;
	segmenter->next_offset = segmenter->next_index = 0;
	segmenter->header_size = segmenter->payload_offset;
	segmenter->captured_header_size = min_u64(frame->captured, segmenter->payload_offset);
	memcpy(segmenter->headers, frame->data, segmenter->captured_header_size);
	remove_jumbo_option(segmenter);
	return true;
}

/* `length` is the segment's wire length. Checksums are not updated, since nothing reads them. */
static void set_lengths(const struct segmenter *segmenter, uint8_t *buffer, uint32_t length)
{
	for (uint32_t i = 0; i < segmenter->level_count; i++) {
		const struct ip_level level = segmenter->levels[i];
		const uint8_t *original = segmenter->headers + level.ip_offset;
		uint8_t *ip = buffer + level.ip_offset;

		if (ip_get_family(original) == IPV4) {
			const uint16_t id = load_be16(original + IPV4_ID);

			store_be16(ip + IPV4_LENGTH, length - level.ip_offset);
			store_be16(ip + IPV4_ID, id ? id + segmenter->next_index : 0);
		} else {
			store_be16(ip + IPV6_LENGTH, length - level.ip_offset - IPV6_HEADER_LEN);
		}
		if (level.udp_offset)
			store_be16(buffer + level.udp_offset + UDP_LENGTH,
				   length - level.udp_offset);
	}
}

/* As Linux's tcp_gso_segment: CWR stays on the first segment, and FIN and PSH on the last. */
static void set_tcp_fields(const struct segmenter *segmenter, uint8_t *buffer, bool is_last)
{
	const uint8_t *original = segmenter->headers + segmenter->tcp_offset;
	const uint8_t cleared =
		(segmenter->next_index ? TCP_CWR : 0) | (is_last ? 0 : TCP_FIN | TCP_PSH);
	uint8_t *tcp = buffer + segmenter->tcp_offset;

	store_be32(tcp + TCP_SEQ, load_be32(original + TCP_SEQ) + segmenter->next_offset);
	tcp[TCP_FLAGS] = original[TCP_FLAGS] & ~cleared;
}

/* A datagram may itself hold a tunnel's headers. Returns how many payload bytes it copied. */
static uint32_t copy_udp_payload(const struct segmenter *segmenter, uint8_t *buffer, uint32_t size)
{
	const uint32_t offset = segmenter->payload_offset + segmenter->next_offset;

	if (offset >= segmenter->frame.captured)
		return 0;
	size = min_u64(size, min_u64(segmenter->frame.captured - offset,
				     SEGMENT_BUFFER_SIZE - segmenter->header_size));
	memcpy(buffer + segmenter->header_size, (const uint8_t *)segmenter->frame.data + offset,
	       size);
	return size;
}

bool segmenter_next(struct segmenter *segmenter, uint8_t buffer[SEGMENT_BUFFER_SIZE],
		    struct trumpet_frame *segment)
{
	const uint32_t remaining = segmenter->payload_size - segmenter->next_offset;
	const uint32_t size = min_u64(remaining, segmenter->frame.segment_size);

	*segment = segmenter->frame;
	segment->data = memcpy(buffer, segmenter->headers, segmenter->captured_header_size);
	segment->captured = segmenter->captured_header_size;
	segment->length = segmenter->header_size + size;
	segment->flags &= ~TRUMPET_OFFLOADED;
	set_lengths(segmenter, buffer, segment->length);
	if (segmenter->tcp_offset)
		set_tcp_fields(segmenter, buffer, size == remaining);
	else
		segment->captured += copy_udp_payload(segmenter, buffer, size);
	segmenter->next_offset += size;
	segmenter->next_index++;
	return size < remaining;
}
