/* An mbuf with a frame of frame_builder.h, outside any pool. */
#pragma once

#include <rte_mbuf_core.h>

#include "frame_builder.h"

struct test_mbuf {
	struct rte_mbuf mbuf;
	uint8_t bytes[BUILT_FRAME_CAPACITY];
};

static inline struct rte_mbuf *build_mbuf(struct test_mbuf *storage, struct frame_spec spec)
{
	const struct trumpet_frame frame = build_frame(storage->bytes, spec, 0);

	storage->mbuf = (struct rte_mbuf){.buf_addr = storage->bytes,
					  .data_len = (uint16_t)frame.captured,
					  .pkt_len = frame.length,
					  .nb_segs = 1};
	return &storage->mbuf;
}
