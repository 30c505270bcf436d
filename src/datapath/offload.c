#include "datapath/core.h"

/* Returns the new number of pending frames, which is 0 once a full burst has been measured. */
static uint32_t flush_if_full(struct trumpet_core *core, uint32_t pending_count)
{
	if (pending_count < BURST_FRAMES)
		return pending_count;
	trumpet_observe_frames(core, core->offload.frames, pending_count);
	return 0;
}

void offload_observe_frames(struct trumpet_core *core, const struct trumpet_frame *frames,
			    uint32_t count)
{
	struct offload *offload = &core->offload;
	uint32_t pending_count = 0;

	for (const struct trumpet_frame *frame = frames; frame < frames + count; frame++) {
		bool has_next = frame->flags & TRUMPET_OFFLOADED &&
				segmenter_start(&offload->segmenter, frame);

		if (!has_next) {
			offload->frames[pending_count] = *frame;
			offload->frames[pending_count].flags &= ~TRUMPET_OFFLOADED;
			pending_count = flush_if_full(core, pending_count + 1);
		}
		while (has_next) {
			has_next =
				segmenter_next(&offload->segmenter, offload->buffers[pending_count],
					       &offload->frames[pending_count]);
			pending_count = flush_if_full(core, pending_count + 1);
		}
	}
	trumpet_observe_frames(core, offload->frames, pending_count);
}

void offload_observe_mbufs(struct trumpet_core *core)
{
	struct offload *offload = &core->offload;
	struct burst *burst = &core->burst;
	const uint64_t offloaded = burst->offloaded_mask;

	offload->original_count = burst->count;
	for (size_t i = 0; i < burst->count; i++)
		offload->originals[i] = (struct trumpet_frame){
			.data = burst->data[i],
			.time_ns = burst->times_ns[i],
			.captured = burst->sizes[i].captured,
			.length = burst->sizes[i].length,
			.vlan = burst->sizes[i].vlan,
			.flags = (burst->mbuf_flags &
				  (TRUMPET_SENT_HERE | TRUMPET_INGRESS | TRUMPET_EGRESS)) |
				 TRUMPET_HAS_INTERFACE |
				 (offloaded >> i & 1 ? TRUMPET_OFFLOADED : 0),
			.segment_size = burst->segment_sizes[i],
			.interface = burst_get_mbuf_interface(burst, i),
		};
	offload_observe_frames(core, offload->originals, offload->original_count);
	burst->offloaded_mask = offloaded;
}
