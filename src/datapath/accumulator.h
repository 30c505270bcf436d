/*
 * Opens the accumulators of classes and flows and counts packets in them, on the core's thread.
 *
 * flow.accum and flow_class.accum are positions in the stats ring. One is valid, and its
 * accumulator writable, only if it is at least stats.open_position; otherwise the next update
 * appends a new accumulator. The host merges them all. A position is invalidated in three ways:
 * - Publishing sets open_position to NEVER, and the next epoch opens above every old position.
 * - Storing 0 closes one accumulator: when its quantile buffer is full, or when its flow is
 *   classified again, starts a new connection or receives state from another core.
 * - Rebasing lowers positions, so an old one could pass the test. It therefore invalidates all
 *   classes too, and sets has_stale_accums so that the count path checks each flow's class.
 *
 * flow.accum has one position: that of the flow's ACCUM_LONG accumulator, in `long_stats`, if its
 * class has one; else its class's, if it only counts there; else its ACCUM_FLOW one. In the first
 * two cases the last is in core.accum_cache, where a collision only costs another accumulator.
 */
#pragma once

#include "datapath/core.h"

/* Each appends an empty accumulator. If the ring is full, it reports the loss and returns NULL. */
struct accumulator *accum_open_class(struct trumpet_core *core, struct flow_class *class);
/* For the flow of packet `index`. */
struct accumulator *accum_open_flow(struct trumpet_core *core, struct flow_class *class,
				    struct flow *flow, enum accum_kind kind, size_t index);
/* The caller fills in **key. */
struct accumulator *accum_append_flow(struct trumpet_core *core, struct flow_class *class,
				      struct flow *flow, enum accum_kind kind,
				      struct flow_key **key);

static ALWAYS_INLINE struct stats_ring *accum_get_ring(struct trumpet_core *core,
						       enum accum_kind kind)
{
	return kind == ACCUM_LONG ? &core->long_stats : &core->stats;
}

static ALWAYS_INLINE struct accum_cache_entry *accum_get_cache_entry(struct trumpet_core *core,
								     const struct flow *flow)
{
	return &core->accum_cache[(uintptr_t)flow / sizeof(*flow) % ACCUM_CACHE_SIZE];
}

static ALWAYS_INLINE bool accum_is_cached(const struct flow_class *class, enum accum_kind kind)
{
	return kind == ACCUM_FLOW && (class->flags & CLASS_HAS_LONG || class_shares_accum(class));
}

/* The open accumulator of that kind, or NULL. */
static ALWAYS_INLINE struct accumulator *accum_find(struct trumpet_core *core,
						    const struct flow_class *class,
						    const struct flow *flow, enum accum_kind kind)
{
	const struct stats_ring *ring = accum_get_ring(core, kind);
	uint64_t position = kind == ACCUM_CLASS ? class->accum : flow->accum;

	if (accum_is_cached(class, kind)) {
		const struct accum_cache_entry *entry = accum_get_cache_entry(core, flow);

		position = entry->position & -(uint64_t)(entry->flow == flow);
	}
	return LIKELY(position >= ring->open_position) ? stats_buffer_at(ring->buffer, position)
						       : NULL;
}

/* Position 0 closes the accumulator, so that the next update appends a new one. */
static ALWAYS_INLINE void accum_set_position(struct trumpet_core *core, struct flow_class *class,
					     struct flow *flow, enum accum_kind kind,
					     uint64_t position)
{
	if (kind == ACCUM_CLASS)
		class->accum = position;
	else if (accum_is_cached(class, kind))
		*accum_get_cache_entry(core, flow) = (struct accum_cache_entry){flow, position};
	else
		flow->accum = position;
}

static ALWAYS_INLINE void accum_close_flow(struct trumpet_core *core, struct flow *flow)
{
	flow->accum = 0;
	accum_get_cache_entry(core, flow)->position = 0;
}

/* Opens the class's accumulator only if the epoch is open and the ring certainly has space. */
static ALWAYS_INLINE bool accum_try_open_class(struct trumpet_core *core, struct flow_class *class)
{
	return core->stats.head + class->layout->accums[ACCUM_CLASS].units <= core->stats.limit &&
	       accum_open_class(core, class);
}

static ALWAYS_INLINE struct accumulator *accum_get_class(struct trumpet_core *core,
							 struct flow_class *class)
{
	return LIKELY(class->accum >= core->stats.open_position)
		       ? stats_buffer_at(core->stats.buffer, class->accum)
		       : accum_open_class(core, class);
}

static ALWAYS_INLINE struct accumulator *accum_get_flow(struct trumpet_core *core,
							struct flow_class *class, struct flow *flow,
							enum accum_kind kind, size_t index)
{
	return accum_find(core, class, flow, kind)
		       ?: accum_open_flow(core, class, flow, kind, index);
}

static ALWAYS_INLINE void accum_add_counts(struct accumulator *accum, uint32_t packets,
					   uint64_t bytes)
{
	if (LIKELY(accum)) {
		accum->packets += packets;
		accum->bytes += bytes;
	}
}

static ALWAYS_INLINE void accum_count_packets(struct trumpet_core *core, struct flow_class *class,
					      struct flow *flow, size_t index, uint32_t packets,
					      uint64_t bytes)
{
	if (class->flags & CLASS_COUNTS)
		accum_add_counts(accum_get_class(core, class), packets, bytes);
#pragma GCC unroll 2
	for (enum accum_kind kind = ACCUM_FLOW; kind < ACCUM_KINDS; kind++)
		if (class->flags & CLASS_COUNTS << kind)
			accum_add_counts(core->packets.counted[kind][index] =
						 accum_get_flow(core, class, flow, kind, index),
					 packets, bytes);
}

static ALWAYS_INLINE void accum_set_flag(struct trumpet_core *core, struct flow_class *class,
					 uint32_t flag)
{
	struct accumulator *accum = accum_get_class(core, class);

	if (accum)
		accum->tag |= flag;
}

/* Reports that a flow of `class` lost state, which makes the events that read it partial. */
static inline void accum_mark_incomplete(struct trumpet_core *core, struct flow_class *class)
{
	if (class->read_mask & VARS_FLOW_STATE)
		accum_set_flag(core, class, ACCUM_STATE_INCOMPLETE);
}
