/*
 * Runs a level's instructions on a batch of groups, column by column: each instruction for all
 * groups before the next. Private to this directory. The caller owns the batch; nothing allocates.
 */
#pragma once

#include "aggregate/evaluator.h"
#include "aggregate/program.h"

/* The data that a group is missing. */
struct group_gaps {
	uint64_t unknown_lags; /* bit n is set if it was partial n windows ago */
	uint8_t flags;	       /* group_gap_flag bits, for this window */
};

struct eval_batch {
	uint32_t count;
	const struct flow_key *keys[ROW_BATCH];
	const union cell *cells[ROW_BATCH];
	union cell *history[ROW_BATCH]; /* if the level has any; NULL at the memory limit */

	double *values; /* a column of `width` values for each instruction */
	uint32_t width;
	const double *overall; /* by level */
	uint64_t start_ns,
		every_ns; /* of the groups' interval; `start_ns` is 0 if slices divide it */
	bool has_gaps;	  /* else the next two are not set, and no instruction needs them */
	struct group_gaps gaps[ROW_BATCH], overall_gaps;
	bool is_absent; /* the groups have no rows */
	bool changed;	/* set when an instruction changes the history */
};

static inline double *eval_batch_values(const struct eval_batch *batch, uint32_t index)
{
	return batch->values + (size_t)index * batch->width;
}

/* Runs the instructions [first, end) for the groups [from, to). */
void instructions_run(const struct group_level *level, uint32_t first, uint32_t end,
		      struct eval_batch *batch, uint32_t from, uint32_t to);
/*
 * After a run of the instructions [0, end), reruns them as in the next window. Its own statistics
 * are the same again if `repeats`, and otherwise undefined. The level has no state but `prev`.
 */
void instructions_shift_window(const struct group_level *level, uint32_t end,
			       struct eval_batch *batch, bool repeats);
