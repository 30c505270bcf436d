/*
 * Rollups let the events of one rule share their aggregation. A rollup is a row table with the
 * union of its targets' keys and measures, and an interval that divides each of theirs. It takes
 * accumulators, or the rows of a finer rollup, and is emptied into its targets at the end of each
 * interval. So a target pays for each of the rollup's rows, not for each flow in each epoch.
 *
 * When a rollup holds a target's whole window, the rows of groups that cannot fire are dropped; see
 * bound_filter.h. A log is a rollup for that purpose alone: it appends rows and merges none.
 *
 * A rollup only delays merging, so emptying it early changes no result. That is done when it is
 * full, and when its plan version, which owns it, is freed. Only the thread that calls host_gather
 * uses rollups. Choosing them takes time in proportion to the number of events.
 */
#pragma once

#include "host/host_state.h"

struct rollup {
	struct shared_rows table; /* has no triggers */
	struct row_schema schema; /* has no event */
	struct merge_targets targets;
	uint64_t interval_ns;
	struct rollup_set *set;
	uint32_t index;	     /* in `set` */
	struct row *scratch; /* one row, for cells that bypass the table */
};

/* Records that the rollup has rows of the interval that contains `time_ns`. */
static inline void rollup_schedule(const struct rollup *rollup, uint64_t time_ns)
{
	const uint64_t end_ns = next_multiple(time_ns, rollup->interval_ns);

	rollup->set->entries.items[rollup->index].end_ns = end_ns;
	rollup->set->next_end_ns = min_u64(rollup->set->next_end_ns, end_ns);
}

/* Creates the version's rollups and its `rule_routes`. False when memory runs out. */
bool rollups_build(const struct host *host, struct plan_version *version);
/* Empties the rollups of all versions whose intervals end by `watermark_ns`. */
void rollups_advance(struct host *host, uint64_t watermark_ns);
/* Empties and frees the version's rollups. */
void rollups_free(struct host *host, struct plan_version *version);
