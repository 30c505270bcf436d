/*
 * Bursts that contain offloaded frames. The first pass rejects such a burst, and this replaces it
 * by bursts in which each offloaded frame has become its segments, so other bursts pay nothing. It
 * is part of a core, and never allocates.
 */
#pragma once

#include "datapath/burst.h"
#include "packet/segmenter.h"

struct offload {
	/* The latest such burst, as the caller gave it. */
	struct trumpet_frame originals[BURST_FRAMES];
	uint32_t original_count;

	struct segmenter segmenter;
	struct trumpet_frame frames[BURST_FRAMES];
	alignas(CACHE_LINE) uint8_t buffers[BURST_FRAMES][SEGMENT_BUFFER_SIZE];
};

/* Measures up to BURST_FRAMES frames, of which any may have TRUMPET_OFFLOADED. */
void offload_observe_frames(struct trumpet_core *core, const struct trumpet_frame *frames,
			    uint32_t count);
/* Measures the mbufs that the first pass has left in core->burst. */
void offload_observe_mbufs(struct trumpet_core *core);
