/* The evaluator's state. Private to this directory. */
#pragma once

#include "aggregate/firings.h"
#include "aggregate/group_state.h"
#include "aggregate/screening.h"

enum { LAYOUT_DIGEST_BYTES = 16 };

/* A subgroup's value, which an entropy needs again once the total is known. */
struct entropy_term {
	const struct statistic *statistic;
	uint32_t group;
	double value;
};

/* The working state of one level. */
struct level_state {
	const struct group_level *level;
	struct row_table groups; /* unless the level uses the window's rows */
	index_list row_groups;	 /* each row's group index, if the level has children */
	struct group_state group_state;
};

/* Allocated for the first window that needs it, which keeps an idle event small. */
struct eval_context {
	struct eval_program program;
	struct firings firings;
	VECTOR(double) values;
	VECTOR(struct entropy_term) entropy_terms;
	VECTOR(struct screened_group) screened;
	bool is_screening; /* groups go to `screened`, and not to `firings` */
	double *overall;
	uint32_t peak_rows, underused_windows;
	bool has_layout_digest;
	uint8_t layout_digest[LAYOUT_DIGEST_BYTES]; /* see evaluator_save.c */

	/* The current window */
	const struct row_table *rows;
	uint64_t window_number;
	struct window_span span;	/* from 0, unless the event `spans_capture` */
	const struct window_gaps *gaps; /* or NULL */
	bool lacks_packets;		/* in every group */
	bool has_overflowed;
	uint64_t unknown_lags; /* for every group; as in struct group_gaps */
	struct group_gaps overall_gaps;
	bool has_fired;
	bool state_changed; /* it had groups or changed history, so the next window may differ */

	struct level_state levels[];
};

struct evaluator {
	const struct row_schema *schema;
	struct eval_context *context;
	size_t memory_limit;
	uint64_t next_window;	/* the number after that of the last window, or 0 */
	uint64_t after_partial; /* the same for the last window in which every group was partial */
	bool has_pending_state; /* an empty window would change history */
	bool empty_window_may_fire;
	struct screened_group screened; /* of an event that needs no context */
};

/* Allocates the context if there is none. False when memory runs out. */
bool evaluator_ensure_context(struct evaluator *evaluator);
