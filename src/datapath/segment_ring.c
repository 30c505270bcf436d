#include "datapath/segment_ring.h"

struct segment_entry *segment_ring_insert(struct segment_ring *segments, uint32_t *last,
					  uint32_t prev)
{
	if (prev == *last)
		return segment_ring_append(segments, last);

	const struct segment_entry *before = segment_find(segments, prev);
	const uint32_t next = before ? before->next : 0;
	struct segment_entry *after = segment_find(segments, next);
	struct segment_entry *segment = segment_ring_append(segments, &prev);

	segment->next = next;
	if (after)
		after->prev = prev;
	return segment;
}

static uint32_t find_nearest_start(const struct segment_ring *segments, const uint32_t starts[3],
				   uint32_t seq)
{
	uint32_t best = 0, min_distance = UINT32_MAX;

	for (int i = 0; i < 3; i++) {
		const struct segment_entry *segment = segment_find(segments, starts[i]);

		if (!segment)
			continue;
		if (seq - segment->seq < segment->end - segment->seq)
			return starts[i]; /* reading the others may miss the cache */

		const uint32_t distance = min_u64(segment->seq - seq, seq - segment->seq);
		if (distance < min_distance) {
			best = starts[i];
			min_distance = distance;
		}
	}
	return best;
}

uint32_t segment_ring_seek(struct segment_ring *segments, const uint32_t starts[3], uint32_t seq,
			   bool *incomplete)
{
	uint32_t id = find_nearest_start(segments, starts, seq);
	const struct segment_entry *current = segment_find(segments, id);
	const uint64_t credit =
		(uint64_t)(segments->last_id - segments->id_at_last_credit) * STEPS_PER_SEGMENT;

	segments->step_budget =
		min_u64(segments->step_budget + credit + STEPS_PER_SEEK, segments->mask);
	segments->id_at_last_credit = segments->last_id;
	for (; current && segments->step_budget; segments->step_budget--) {
		const bool is_backward = seq_before(seq, current->seq);
		const uint32_t link = is_backward ? current->prev : current->next;
		const struct segment_entry *next = segment_find(segments, link);

		if (!next || (!is_backward && seq_before(seq, next->seq))) {
			*incomplete |=
				!next && link && (is_backward || !seq_before(seq, current->end));
			return id;
		}
		id = link;
		current = next;
	}
	*incomplete |= starts[0] != 0;
	return id;
}
