/*
 * The history of one level's groups between windows. Private to this directory. Only groups that
 * are still evaluated cost time: an expired one is untouched until it returns or a sweep removes
 * it.
 *
 * Windows are numbered by their start, in intervals since 1970, which a double holds exactly.
 */
#pragma once

#include "aggregate/instructions.h"

typedef VECTOR(uint32_t) index_list;

struct group_state {
	const struct group_level *level;
	struct row_table groups;
	index_list kept_next, kept_now; /* groups to evaluate in the next window, and in this one */
	uint32_t prev_depth;
	double now, lifetime;
	size_t work_since_sweep;
};

void group_state_init(struct group_state *state, const struct eval_program *program,
		      const struct group_level *level, size_t memory_limit);
void group_state_free(struct group_state *state);

/* For row_table_retain and row_table_save; `state` is the struct group_state. */
bool group_state_is_retained(const struct row *row, const void *state);
/*
 * Call after restoring `groups`, for an evaluator whose next window is `next`. Unless `is_current`,
 * the flows' state is dropped.
 */
void group_state_resume(struct group_state *state, uint64_t next, bool is_current);

/* Starts a window that has these groups. If they do not all fit, `groups.overflowed` is set. */
void group_state_begin_window(struct group_state *state, uint64_t now,
			      const struct row_table *groups);
/* Sets `batch->history`. The first `active_count` of the batch's groups had packets. */
void group_state_attach(struct group_state *state, struct eval_batch *batch, uint32_t active_count);
/*
 * Call after the window's own groups. Fills the batch with the next kept groups that had no
 * packets. `cursor` starts at 0. False when there are no more.
 */
bool group_state_next_absent(struct group_state *state, size_t *cursor, struct eval_batch *batch);
