/*
 * The recent TCP segments and sequence gaps of all of a core's flows, linked per flow in sequence
 * order. One ring holds them and overwrites the oldest, so a flow owns no memory, and every link
 * must be validated before use. Ids count insertions modulo 2^32; 0 is no segment.
 */
#pragma once

#include "plan/measure_op.h"

/* Bits of segment_entry.flags, above the packet's VARS_SEGMENT */
enum { SEGMENT_GAP = 1 << 14, SEGMENT_RETRANSMITTED = 1 << 15 };
static_assert((int)VARS_SEGMENT < (int)SEGMENT_GAP, "the marks lie above the facts");

struct segment_entry {
	uint64_t time_ns; /* for a gap: when it opened */
	uint32_t seq, end;
	uint32_t prev, next; /* ids */
	uint32_t volume;
	uint16_t flags;
	uint8_t ttl, traffic_class;
};

enum { STEPS_PER_SEGMENT = 4, STEPS_PER_SEEK = 64 };
enum { SEGMENT_PREFETCH_DISTANCE = 192 }; /* the ring does not fit in the cache */

struct segment_ring {
	struct segment_entry *slots;
	uint32_t mask, last_id;
	uint32_t id_at_last_ack;    /* the last ACK that found its flow */
	uint32_t id_at_last_credit; /* when step_budget was last raised */
	uint64_t step_budget;	    /* links that seeks may follow, which bounds a sender's cost */
};

static inline bool seq_before(uint32_t a, uint32_t b)
{
	return (int32_t)(a - b) < 0;
}

/* Whether segment `id` has not been overwritten, and will survive two more insertions. */
static ALWAYS_INLINE bool segment_is_recent(const struct segment_ring *segments, uint32_t id)
{
	return LIKELY(segments->last_id - id < segments->mask - 2);
}

static ALWAYS_INLINE bool segment_is_valid(const struct segment_ring *segments, uint32_t id)
{
	return LIKELY(id) && segment_is_recent(segments, id);
}

static ALWAYS_INLINE struct segment_entry *segment_get_slot(const struct segment_ring *segments,
							    uint32_t id)
{
	return &segments->slots[id & segments->mask];
}

/* NULL if `id` is 0 or has been overwritten. */
static ALWAYS_INLINE struct segment_entry *segment_find(const struct segment_ring *segments,
							uint32_t id)
{
	return segment_is_valid(segments, id) ? segment_get_slot(segments, id) : NULL;
}

/* Call before up to `count` insertions, so that none of them gets id 0. */
static ALWAYS_INLINE void segment_ring_reserve(struct segment_ring *segments, uint32_t count)
{
	if (UNLIKELY(segments->last_id > UINT32_MAX - count))
		segments->last_id = 0;
}

/* Appends a segment after *last, and updates that. The caller fills in all but the links. */
static ALWAYS_INLINE struct segment_entry *segment_ring_append(struct segment_ring *segments,
							       uint32_t *last)
{
	const uint32_t prev = *last, id = segments->last_id + 1;
	struct segment_entry *segment = segment_get_slot(segments, id);

	if (segment_is_recent(segments, prev)) /* writing to the slot of id 0 is harmless */
		segment_get_slot(segments, prev)->next = id;
	*last = segments->last_id = id;
	segment->prev = prev;
	segment->next = 0;
	prefetch(segment + SEGMENT_PREFETCH_DISTANCE);
	return segment;
}

/* As segment_ring_append, after `prev`. The new segment's id is segments->last_id. */
struct segment_entry *segment_ring_insert(struct segment_ring *segments, uint32_t *last,
					  uint32_t prev);

/*
 * Walks from the nearest of `starts` to the last segment or gap that begins at or before `seq`, or
 * else to the earliest that remains. Returns its id, or 0 if no start is valid. Sets *incomplete if
 * the right one may have been overwritten.
 */
uint32_t segment_ring_seek(struct segment_ring *segments, const uint32_t starts[3], uint32_t seq,
			   bool *incomplete);
