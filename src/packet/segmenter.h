/*
 * Splits an offloaded frame into the packets that it is on the wire, as TSO or UDP segmentation
 * would. Each result is an ordinary frame that has only its headers captured, so nothing after this
 * step knows of offloads.
 *
 * A segmenter belongs to one thread and never allocates. It parses a frame once for each tunnel
 * level, and then copies the headers once for each segment.
 */
#pragma once

#include "packet/parse.h"

/* An odd number of cache lines, so that consecutive buffers use different cache sets. */
enum { SEGMENT_BUFFER_SIZE = 7 * CACHE_LINE };

/* One IP header of the frame, outermost first. Offsets are from the start of the frame. */
struct ip_level {
	uint32_t ip_offset;
	uint32_t udp_offset; /* 0 unless it carries UDP */
};

struct segmenter {
	struct packet_parser parser;
	struct trumpet_frame frame;
	uint32_t payload_offset, payload_size; /* in `frame` */
	uint32_t next_offset, next_index;      /* of the next segment, within the payload */

	/* Of `headers`. It omits a jumbo payload option, so it may be shorter than the frame's. */
	uint32_t header_size, captured_header_size;
	uint32_t tcp_offset; /* 0 for UDP */
	uint32_t level_count;
	struct ip_level levels[TRUMPET_MAX_TUNNEL_LEVELS + 1];
	uint8_t headers[SEGMENT_BUFFER_SIZE];
};

/* It uses the ports of `tunnels`, and opens every level whatever their `max_levels`. */
void segmenter_init(struct segmenter *segmenter, const struct tunnel_settings *tunnels);

/*
 * Begins a frame that has TRUMPET_OFFLOADED, whose data must last until its last segment. False if
 * the frame is one packet: it is not TCP or UDP, fits in a segment, or has too few bytes captured.
 */
bool segmenter_start(struct segmenter *segmenter, const struct trumpet_frame *frame);

/* Describes the next segment, with its data in `buffer`. Returns whether another follows. */
bool segmenter_next(struct segmenter *segmenter, uint8_t buffer[SEGMENT_BUFFER_SIZE],
		    struct trumpet_frame *segment);
