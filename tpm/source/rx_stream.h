/*
 * Merges the packets of several queues by timestamp. A stream holds the times of the packets that
 * were received from one queue and are not yet observed; the mbufs stay in the queue's buffer.
 * Everything belongs to one polling thread, and nothing allocates.
 */
#pragma once

#include "util/util.h"

enum { RX_STREAM_CAPACITY = 32 };

struct rx_stream {
	uint32_t next, count;
	bool has_more; /* the queue may hold further packets that are already due */
	uint64_t times_ns[RX_STREAM_CAPACITY];
};

static inline bool rx_stream_is_empty(const struct rx_stream *stream)
{
	return stream->next == stream->count;
}

/* Consecutive packets of one stream. */
struct rx_stream_range {
	size_t stream_index;
	uint32_t first, count;
};

struct stream_merger {
	struct rx_stream *streams;
	size_t stream_count;
	uint64_t latest_ns; /* the time that the core has reached */
};

/*
 * Consumes the earliest packets, up to `horizon_ns`. Returns false if there are none, or if the
 * order is unknown until a stream is refilled.
 */
bool stream_merger_pop(struct stream_merger *merger, uint64_t horizon_ns,
		       struct rx_stream_range *range);
/* Whether an empty stream has more packets in its queue, which may be the earliest. */
bool stream_merger_needs_refill(const struct stream_merger *merger);
