/*
 * Packets that were drained from several queues together, and a plausible order for them.
 *
 * A ring does not say when its packets arrived, so the merge interleaves the buffers evenly. It can
 * also respect TCP: where the two directions of a connection arrive on two ports, a segment then
 * precedes its ACK, which an RTT sample needs. That costs one parse and a few hash table operations
 * for each packet, and only when several buffers have packets.
 *
 * Everything belongs to one polling thread, and nothing allocates. All zeros is ready to use.
 */
#pragma once

#include "packet/parse.h"
#include <rte_mbuf_core.h>

enum { RX_BURST_SIZE = 32, RX_BUFFER_CAPACITY = 1024, RX_MERGE_BUCKETS = 4096 };

/* The innermost TCP segment of an mbuf. */
struct tcp_segment {
	uint64_t flow, reverse_flow; /* hashes of the addresses and ports */
	uint32_t seq, length;	     /* `length` includes SYN and FIN */
	uint32_t ack;
	bool has_ack;
};

struct rx_buffer {
	uint32_t count;
	uint32_t merged_count;
	struct rx_buffer *next; /* in the merge */
	struct rte_mbuf *packets[RX_BUFFER_CAPACITY];
	struct buffered_segment {
		struct tcp_segment tcp;
		const struct rx_buffer *buffer;
		struct buffered_segment *next; /* in its bucket */
	} segments[RX_BUFFER_CAPACITY];
};

struct rx_merge {
	struct rx_buffer *buffers; /* a list of those that have unmerged packets */
	bool follows_tcp;
	/* The unmerged segments that use sequence numbers, by flow, each buffer's in order. */
	struct buffered_segment *buckets[RX_MERGE_BUCKETS];
	struct packet_parser parser;
};

/* Adds each buffer, then begins, then takes packets until there are none. */
void rx_merge_add(struct rx_merge *merge, struct rx_buffer *buffer);
void rx_merge_begin(struct rx_merge *merge, bool follows_tcp);
/* Returns the buffer whose packets[merged_count - 1] comes next, or NULL after the last. */
struct rx_buffer *rx_merge_pop(struct rx_merge *merge);
