/*
 * Merges cells into the triggers' open windows. The cells come from a core's accumulator or from a
 * rollup's row, and go to a list of targets: inline triggers, triggers' tables and other rollups.
 *
 * It runs on the thread that calls host_gather, and costs one row lookup for each table. A table
 * takes a batch of sources at once, so that their cache misses overlap.
 */
#pragma once

#include "host/rollup.h"

/* Allocates for that many calls of merge_targets_add. Each is false when memory runs out. */
bool merge_targets_reserve(struct merge_targets *targets, uint32_t inline_count,
			   uint32_t table_count, struct arena *arena);
/* `op_cells` has the index of each of the route's ops among the source's cells. */
bool merge_targets_add(struct merge_targets *targets, const struct route *route,
		       const uint32_t *op_cells, struct arena *arena);
/* The memory that merge_targets_reserve and merge_targets_add take for the route. */
size_t merge_targets_get_size(const struct route *route);

/* Visits every trigger that the targets feed, directly or through rollups. */
void merge_targets_visit(const struct merge_targets *targets,
			 void (*visit)(struct trigger_hot *hot, uint64_t argument),
			 uint64_t argument);

/* Sources that have one layout. */
struct cell_batch {
	uint32_t count;
	const union cell *cells[ROW_BATCH];
	const struct flow_key *keys[ROW_BATCH];
};

/* Merges into the targets' tables. Each skips the sources that have no sample for it. */
void merge_into_tables(struct host *host, const struct merge_targets *targets,
		       const struct cell_batch *batch);
/* Merges into all targets, for cells of `time_ns`, which may be before an open window. */
void merge_late_cells(struct host *host, const struct merge_targets *targets,
		      const union cell *cells, const struct flow_key *key, uint64_t time_ns);

/*
 * Empties the rollup into its targets. `is_complete` says that its window has ended and no other
 * source holds counts for its targets, so rows that cannot fire need not be passed on.
 */
void merge_rollup(struct host *host, struct rollup *rollup, bool is_complete);

typedef double cell_pair __attribute__((vector_size(2 * sizeof(double)), may_alias));

/* A cell that the trigger does not have gets the source's first, and nothing reads it. */
static ALWAYS_INLINE void merge_inline(const struct inline_target *target, const union cell *cells)
{
	typedef int64_t bits __attribute__((vector_size(sizeof(cell_pair))));
	struct trigger_hot *hot = target->hot;
	const uint16_t generation = hot->group->generation;
	cell_pair *into = (cell_pair *)hot->cells;
	/* With a mask, since a branch here could not be predicted. */
	const cell_pair sums =
		(cell_pair)((bits)*into & -(int64_t)(hot->generation == generation)) +
		(cell_pair){cells[target->from[0]].number, cells[target->from[1]].number};

	*into = sums;
	hot->generation = generation;
	if (UNLIKELY(sums[0] > hot->due_threshold))
		trigger_mark_due(hot);
}
