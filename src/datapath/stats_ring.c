#include "datapath/stats_ring.h"

static uint64_t get_capacity(const struct stats_ring *ring)
{
	return ring->buffer.mask + 1;
}

void stats_ring_init(struct stats_ring *ring, struct ring_shared *shared)
{
	*ring = (struct stats_ring){
		.buffer = shared->buffer, .open_position = NEVER, .shared = shared};
	stats_ring_rewind(ring);
}

/* The acquire pairs with the host's release of `tail`, below which it reads nothing more. */
static uint64_t get_write_limit(const struct stats_ring *ring, bool low_priority)
{
	return atomic_load_explicit(&ring->shared->tail, memory_order_acquire) - ring->base +
	       get_capacity(ring) - (low_priority ? get_capacity(ring) / 4 : 0);
}

static void *reserve_units(struct stats_ring *ring, uint32_t units, bool low_priority)
{
	const uint64_t position = ring->head;

	if (units > get_capacity(ring) / STATS_OVERHANG_DIVISOR ||
	    position + units > get_write_limit(ring, low_priority))
		return NULL;
	ring->head += units;
	return stats_buffer_at(ring->buffer, position);
}

void *stats_ring_add_control(struct stats_ring *ring, enum stats_record_kind kind, uint32_t number,
			     size_t bytes)
{
	struct control_record *record = reserve_units(ring, bytes_to_units(bytes), false);

	if (record)
		*record = (struct control_record){kind | number << RECORD_NUMBER_SHIFT,
						  bytes_to_units(bytes), 0};
	return record;
}

/*
 * Writes the pending partial intervals. Returns the earliest start of those that did not fit, or 0.
 */
static uint64_t write_partials(struct stats_ring *ring)
{
	uint64_t unwritten_ns = 0;

	for (enum partial_scope scope = 0; scope < PARTIAL_SCOPE_COUNT; scope++) {
		struct partial_range *interval = &ring->partials[scope];

		if (!interval->first_ns)
			continue;

		struct interval_record *record =
			stats_ring_add_control(ring, RECORD_PARTIAL, scope, sizeof(*record));
		if (record) {
			/* The host ends windows up to first_ns, so it must not be in the future. */
			record->header.first_ns =
				min_u64(interval->first_ns, counter_get(&ring->shared->now_ns));
			record->range = *interval;
			*interval = (struct partial_range){0};
		} else {
			unwritten_ns = min_u64(unwritten_ns ?: NEVER, interval->first_ns);
		}
	}
	return unwritten_ns;
}

static bool open_epoch(struct stats_ring *ring, uint64_t now_ns)
{
	/* The host may stop reading at the epoch's record, so partial intervals must precede it. */
	struct epoch_record *record =
		write_partials(ring)
			? NULL
			: stats_ring_add_control(ring, RECORD_EPOCH, 0, sizeof(*record));

	if (!record)
		return false;
	record->header.first_ns = ring->late_ns ?: now_ns;
	record->slice_start_ns = ring->slice_start_ns;
	ring->open_position = ring->head;
	atomic_store_explicit(&ring->shared->open_ns, now_ns, memory_order_release);
	return true;
}

void *stats_ring_append_slow(struct stats_ring *ring, uint32_t units, uint64_t now_ns,
			     bool low_priority)
{
	if (ring->open_position == NEVER && !open_epoch(ring, now_ns))
		return NULL;

	void *record = reserve_units(ring, units, low_priority);

	ring->limit = min_u64(get_write_limit(ring, true),
			      ring->head + get_capacity(ring) / STATS_OVERHANG_DIVISOR);
	return record;
}

void stats_ring_publish(struct stats_ring *ring)
{
	struct ring_shared *shared = ring->shared;
	const uint64_t unreported_ns = write_partials(ring);

	ring->open_position = NEVER;
	ring->limit = 0;
	atomic_store_explicit(&shared->head, stats_ring_get_head(ring), memory_order_release);
	atomic_store_explicit(&shared->unreported_ns, unreported_ns, memory_order_release);
	atomic_store_explicit(&shared->open_ns, 0, memory_order_release);
}

void stats_ring_publish_block(struct stats_ring *ring, struct stats_ring *long_ring,
			      uint64_t start_ns)
{
	if (long_ring->open_position == NEVER)
		return;

	/* The host may stop reading at this record, so partial intervals must precede it. */
	struct block_record *record =
		write_partials(ring)
			? NULL
			: stats_ring_add_control(ring, RECORD_BLOCK, 0, sizeof(*record));

	if (record) {
		record->header.first_ns = max_u64(start_ns, 1);
		record->start = long_ring->base + long_ring->open_position;
		record->end = stats_ring_get_head(long_ring);
	} else {
		stats_ring_mark_partial(ring, PARTIAL_ALL, start_ns,
					max_u64(start_ns, counter_get(&ring->shared->now_ns)));
	}
	/* In this order, so that the host never takes the accumulators for neither open nor sent.
	 */
	stats_ring_publish(ring);
	stats_ring_publish(long_ring);
}

bool stats_ring_rebase(struct stats_ring *ring)
{
	if (LIKELY(ring->head < UINT64_C(1) << (POSITION_BITS - 1)) || ring->open_position != NEVER)
		return false;

	/* Position 0 means no accumulator, and the reader may be a whole ring behind. */
	const uint64_t shift = (ring->head & ~ring->buffer.mask) - 2 * get_capacity(ring);

	ring->base += shift;
	ring->head -= shift;
	return true;
}

void stats_ring_rewind(struct stats_ring *ring)
{
	ring->base = 0;
	ring->head = (ring->head | ring->buffer.mask) + 1;
	counter_set(&ring->shared->head, ring->head);
	counter_set(&ring->shared->tail, ring->head);
}
