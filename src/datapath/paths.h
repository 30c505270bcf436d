/*
 * The paths of the second pass, which give the same results. choose_path selects one.
 *
 * Each function measures packets of core->burst from `first` on, up to the first that its path does
 * not accept or else to `end`, and returns the index after them.
 */
#pragma once

#include "datapath/tcp.h"

/* Accepts the packets that only add to the packet and byte counts of one open accumulator. */
size_t count_path_run(struct trumpet_core *core, size_t first, size_t end);
/* Accepts the packets of confirmed flows that, in TCP, are the next in sequence. */
size_t batch_path_run(struct trumpet_core *core, size_t first, size_t end);
/* Accepts every frame, and stops when the next may take a faster path. */
size_t slow_path_run(struct trumpet_core *core, size_t first, size_t end);

/* The fastest path for the packets of a flow that has just been measured. */
static ALWAYS_INLINE enum packet_path choose_path(const struct trumpet_core *core,
						  const struct flow_class *class,
						  const struct flow *flow)
{
	if (UNLIKELY(core->settings.slow_path_only || !(class->flags & CLASS_BATCHABLE)))
		return PATH_SLOW;
	return flow->is_count_only && !(flow->flags & FLOW_HAS_TCP_STATE) &&
			       !(flow->predicted && core->plan->read_mask & VARS_EVERY_ACK)
		       ? PATH_COUNT
		       : PATH_BATCH;
}

static ALWAYS_INLINE void flush_recorder(struct trumpet_core *core)
{
	if (UNLIKELY(core->record_mask))
		recorder_add(&core->recorder, &core->burst, core->record_mask);
	core->record_mask = 0;
}

/*
 * Samples `gap` for packet `index`, whose flow and class are in core->packets. `previous_ns` is the
 * time of its flow's previous packet.
 */
static ALWAYS_INLINE void sample_gap(struct trumpet_core *core, size_t index, uint32_t serial,
				     uint64_t previous_ns)
{
	struct sample_batch *packets = &core->packets;
	uint32_t *last_serial = flow_get_last_serial(&core->flows, packets->flows[index]);

	if (!(packets->classes[index]->read_mask & VAR_BIT(GAP)))
		return;
	if (LIKELY(*last_serial) && LIKELY(core_is_serial_recent(core, previous_ns)))
		sample_batch_set_value(packets, index, VAR_GAP, serial - *last_serial - 1);
	*last_serial = serial;
}
