/*
 * The stats ring carries records from one core, its only writer, to the host, its only reader.
 *
 * The core counts directly in the ring. A class or flow appends an accumulator at its first packet
 * of an epoch and updates it in place, and one store publishes them all when the epoch ends. So the
 * host reads earlier epochs while the core fills the next, idle flows and events cost nothing, and
 * no core iterates over its flows.
 *
 * ACCUM_LONG accumulators outlive the epoch, so they are in a second ring. When the long epoch
 * ends, a block_record in the first ring hands them to the host, in order with all other records.
 *
 * A position is a 64-bit count of units. The writer's positions are relative to a base, which it
 * advances so that they fit in POSITION_BITS. A record never wraps: it runs into an overhang.
 */
#pragma once

#include "plan/plan.h"
#include "util/counter.h"

enum { POSITION_BITS = 46 };
enum { STATS_UNIT_BYTES = 16, KEY_UNITS = sizeof(struct flow_key) / STATS_UNIT_BYTES };

/* The low bits of each record's tag. Flags follow, then a number: for an accumulator, its class. */
enum stats_record_kind {
	RECORD_CLASS_ACCUM, /* for the unkeyed events */
	RECORD_FLOW_ACCUM,  /* for the keyed events; the flow key follows the cells */
	RECORD_EPOCH, /* an epoch_record: the accumulators that follow are of the epoch of first_ns
		       */
	RECORD_CLASS, /* a class_record; number 0 discards all earlier classes */
	RECORD_PLAN,  /* the core installed a plan; its earlier packets precede first_ns */
	RECORD_PARTIAL, /* `range` is incomplete, as of first_ns; number is its partial_scope */
	RECORD_SOURCE,	/* a source_record; number is source_origin * FAMILIES + family */
	RECORD_BLOCK,	/* a block_record, for the long epoch that starts at first_ns */
};

enum {
	RECORD_KIND_MASK = 7,
	/* Flags of a class's accumulator */
	ACCUM_STATE_INCOMPLETE = 1 << 3, /* some flow's state was lost */
	ACCUM_MISSING_FLOWS = 1 << 4,	 /* some flow's accumulator did not fit */
	/* An accumulator's size, for the reader's prefetching, or 0 if it does not fit here. */
	RECORD_UNITS_SHIFT = 5,
	RECORD_UNITS_MASK = 31,
	RECORD_NUMBER_SHIFT = 10,
};

/* The events that a partial interval affects. PARTIAL_CLOCK is PARTIAL_ALL with a known cause. */
enum partial_scope { PARTIAL_ALL, PARTIAL_FLOW_STATE, PARTIAL_CLOCK, PARTIAL_SCOPE_COUNT };

/* The origin of a packet whose source address is reported. */
enum source_origin {
	SOURCE_LOCAL,	      /* this host or one of its guests */
	SOURCE_LOCAL_OVERLAY, /* the same, and the address is inside a tunnel */
	SOURCE_REMOTE,
};

struct accumulator {
	uint32_t tag;
	uint32_t packets;
	uint64_t bytes;
	union cell cells[];
};

/* The header of every record that is not an accumulator. */
struct control_record {
	uint32_t tag;
	uint32_t units;
	uint64_t first_ns;
};

/* An interval in which packets are missing. All zeros is empty. */
struct partial_range {
	uint64_t first_ns, last_ns;
};

struct interval_record {
	struct control_record header;
	union {
		struct partial_range range;
		struct core_plan *core_plan;
	};
};

struct epoch_record {
	struct control_record header;
	uint64_t slice_start_ns; /* of the accumulators that follow, if the plan has time slices */
};

struct source_record {
	struct control_record header;
	u128 address;
};

/* The positions of a run of accumulators in the second ring. */
struct block_record {
	struct control_record header;
	uint64_t start, end;
};

struct class_record {
	struct control_record header;
	uint32_t rule_count, op_counts[ACCUM_KINDS];
	bool merges_tiers; /* the ACCUM_LONG events read the ACCUM_FLOW accumulators */
	uint32_t ids[];	   /* the rules, then each accum_kind's ops in cell order */
};

/* If the plan has `class_fields`, the record's last units are the class's packet_fields. */
enum {
	CLASS_FIELDS_UNITS =
		(sizeof(struct packet_fields) + STATS_UNIT_BYTES - 1) / STATS_UNIT_BYTES
};

static inline struct packet_fields *class_record_get_fields(const struct class_record *record)
{
	return (struct packet_fields *)((char *)record +
					(size_t)(record->header.units - CLASS_FIELDS_UNITS) *
						STATS_UNIT_BYTES);
}

/* Before those are the symbols of the plan's first `count` attributes, or 0 where undefined. */
static inline uint64_t *class_record_get_attributes(const struct class_record *record,
						    uint32_t count)
{
	return (uint64_t *)class_record_get_fields(record) - count;
}

static inline uint32_t bytes_to_units(size_t bytes)
{
	return (uint32_t)((bytes + STATS_UNIT_BYTES - 1) / STATS_UNIT_BYTES);
}

static inline uint32_t accum_count_units(enum accum_kind kind, uint32_t cells)
{
	return bytes_to_units(sizeof(struct accumulator) + cells * sizeof(union cell)) +
	       (kind == ACCUM_CLASS ? 0 : KEY_UNITS);
}

static inline struct flow_key *accum_get_key(const struct accumulator *accum, uint32_t units)
{
	return (struct flow_key *)((char *)accum + (size_t)(units - KEY_UNITS) * STATS_UNIT_BYTES);
}

struct stats_buffer {
	char *bytes;
	uint64_t mask; /* its size in units, minus 1 */
};

/* The ring's size over this is both the maximum record size and the size of the overhang. */
enum { STATS_OVERHANG_DIVISOR = 16 };

static inline void *stats_buffer_at(struct stats_buffer buffer, uint64_t position)
{
	return buffer.bytes + (position & buffer.mask) * STATS_UNIT_BYTES;
}

/* What a ring's writer shares with its reader. Times are on the core's clock, and 0 means none. */
struct ring_shared {
	struct stats_buffer buffer;

	/* Written by the core, with release, after the records that each one covers. */
	alignas(CACHE_LINE) _Atomic uint64_t head;
	_Atomic uint64_t now_ns;	/* watermark: every epoch that ends by then is published */
	_Atomic uint64_t open_ns;	/* unpublished accumulators exist from this time on */
	_Atomic uint64_t unreported_ns; /* start of a partial interval whose record did not fit */

	alignas(CACHE_LINE) _Atomic uint64_t tail; /* written by the host */
};

/* What a core shares with its host. */
struct core_shared {
	struct ring_shared stats, long_stats;

	/* Written by the core */
	alignas(CACHE_LINE) _Atomic uint64_t first_ns; /* the first time that it was given, or 0 */
	atomic_bool paused;

	/* Written by the host */
	alignas(CACHE_LINE) struct core_plan *_Atomic pending_plan; /* the core resets it to NULL */
	_Atomic uint64_t plan_from_ns;
	const struct inventory_timeline *_Atomic pending_inventory; /* reset in the same way */
	_Atomic uint32_t shed_bytes;
	atomic_bool learns_sources;
};

/* The writer */

static inline void partial_range_extend(struct partial_range *interval, uint64_t first_ns,
					uint64_t last_ns)
{
	interval->first_ns = min_u64(interval->first_ns ?: NEVER, max_u64(first_ns, 1));
	interval->last_ns = max_u64(interval->last_ns, last_ns);
}

struct stats_ring {
	struct stats_buffer buffer;
	uint64_t open_position; /* accumulators from here on are writable; NEVER if none is */
	uint64_t head;
	uint64_t limit;	  /* appending up to here needs no space check */
	uint64_t base;	  /* the three above are relative to this multiple of the ring's size */
	uint64_t late_ns; /* if not 0: the earlier time that a replay has stepped back to */
	uint64_t slice_start_ns; /* of the open accumulators; see plan.slice_ns */
	struct ring_shared *shared;
	struct partial_range partials[PARTIAL_SCOPE_COUNT]; /* not yet written as records */
};

void stats_ring_init(struct stats_ring *ring, struct ring_shared *shared);

/* The head as an absolute position, which is what the reader uses. */
static inline uint64_t stats_ring_get_head(const struct stats_ring *ring)
{
	return ring->base + ring->head;
}

/* The part of stats_ring_append beyond `limit`: opens the epoch and checks for space. */
void *stats_ring_append_slow(struct stats_ring *ring, uint32_t units, uint64_t now_ns,
			     bool low_priority);

/*
 * Reserves `units` in the open epoch, ending at the new head. NULL if the ring is full.
 * `low_priority` records may fill only 3/4 of it, so that a flood of flows leaves space for
 * classes.
 */
static inline void *stats_ring_append(struct stats_ring *ring, uint32_t units, uint64_t now_ns,
				      bool low_priority)
{
	const uint64_t position = ring->head;

	if (UNLIKELY(position + units > ring->limit))
		return stats_ring_append_slow(ring, units, now_ns, low_priority);
	ring->head += units;
	return stats_buffer_at(ring->buffer, position);
}

/* Appends a control record of `bytes` and sets its tag and size. NULL if the ring is full. */
void *stats_ring_add_control(struct stats_ring *ring, enum stats_record_kind kind, uint32_t number,
			     size_t bytes);

static inline void stats_ring_mark_partial(struct stats_ring *ring, enum partial_scope scope,
					   uint64_t first_ns, uint64_t last_ns)
{
	partial_range_extend(&ring->partials[scope], first_ns, last_ns);
}

/* True once a third of the ring is unpublished, so that as much is free while the host reads. */
static inline bool stats_ring_should_publish(const struct stats_ring *ring)
{
	return ring->open_position != NEVER &&
	       ring->head - ring->open_position > ring->buffer.mask / 3;
}

/*
 * Publishes `long_ring`, whose accumulators are of the long epoch that starts at `start_ns`, by a
 * record in `ring`. That ring is then published too.
 */
void stats_ring_publish_block(struct stats_ring *ring, struct stats_ring *long_ring,
			      uint64_t start_ns);
/* Publishes all records, which invalidates every accumulator. */
void stats_ring_publish(struct stats_ring *ring);
/*
 * Once half of the relative positions are used and no accumulator is open, lowers them and returns
 * true. The caller must then discard every position that it has stored.
 */
bool stats_ring_rebase(struct stats_ring *ring);
/* For a writer that is also the reader and has read everything: restarts at the cached front. */
void stats_ring_rewind(struct stats_ring *ring);
