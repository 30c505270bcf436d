/*
 * An event, compiled for the evaluator. Private to this directory, and immutable once compiled.
 *
 * A level is one grouping of the rows: by the event's keys, by those of a subgroup, or all together
 * for an `overall`. Its instructions run for each of its groups and yield one value each. Its folds
 * aggregate values into the parent level's statistics.
 */
#pragma once

#include "aggregate/completeness.h"
#include "aggregate/statistic.h"
#include "util/vector.h"

enum instruction_kind {
	INSN_NUMBER,
	INSN_OPERATOR,	/* `operation` on the instructions `left` and `right` */
	INSN_STATISTIC, /* of the group's packets or subgroups */
	INSN_OVERALL,	/* the result of the level whose index is `left` */

	/* These keep a value from window to window, in the group's `history_cell`. */
	INSN_STATE, /* the row's cell `left`, or its last defined value */
	INSN_PREV,  /* of instruction `left`, whose value without packets is `number` */
	INSN_EWMA,  /* of instruction `left`, with the weight `number` */
};

struct instruction {
	enum instruction_kind kind;
	enum expr_kind operation;
	uint32_t left, right, history_cell;
	bool of_subgroups;
	double number;
	struct statistic statistic;
	/*
	 * If not 0, the statistic also has a sample of `number` for each empty slice of this
	 * length. Instruction `left` counts the slices that have rows, and `right` the subgroups
	 * that are sliced.
	 */
	uint64_t slice_ns;

	/* It computes this expression, `lag` windows ago. */
	const struct expr *expr;
	uint32_t lag;
	/* Its value is undefined if the group was partial at one of these lags. */
	uint64_t lag_mask;
	bool reads_overall; /* so the gaps of all groups concern it */
};

/* Lags above MAX_LAG share the last bit. */
static inline uint64_t get_lag_bit(uint64_t lag)
{
	return UINT64_C(1) << min_u64(lag, MAX_LAG);
}

struct subgroup_fold {
	uint32_t source; /* the instruction that gives each subgroup's value */
	uint32_t target; /* the parent's instruction that reads the statistic */
	bool only_true;
};

struct group_level {
	uint32_t index;
	struct key_set keys;
	struct flow_key masks[FAMILIES];
	struct group_level *parent;
	uint64_t slice_ns; /* the duration of each of its groups; 0 for the whole window */
	bool has_children;
	bool uses_window_rows; /* its groups are the window's rows, without a roll-up */
	uint64_t keep_windows; /* a group is evaluated this long after its last packet */
	bool has_flow_state;

	VECTOR(struct instruction) insns;
	VECTOR(struct subgroup_fold) folds;
	uint32_t result;		  /* the instruction that an `overall` yields */
	VECTOR(uint32_t) measures;	  /* those that its instructions read */
	VECTOR(union cell) initial_cells; /* a row's cells, then those for subgroups */
	VECTOR(union cell) history;	  /* of a new group, after the cells in enum history_cell */
};

enum history_cell { HISTORY_LAST_PACKET, HISTORY_LAST_RUN, HISTORY_CELLS };

/* Passed if instruction `insn` reaches `bound` in the sum over hosts, or for 0 is true on one. */
struct gate {
	uint32_t insn;
	double bound;
};

struct eval_program {
	const struct event_def *event;
	struct key_set keys;
	VECTOR(struct measure) measures;
	uint32_t presence_count, cell_count;
	struct arena guards;
	VECTOR(struct threshold) thresholds;
	VECTOR(struct group_bound) bounds;
	bool are_bounds_gates;

	VECTOR(struct group_level *) levels;
	VECTOR(struct group_level *) roots; /* levels without a parent, in execution order */
	uint32_t prev_depth;		    /* how many windows back the event looks with `prev` */
	bool tests_empty_window;

	/* The level of the event's groups, and indexes of its instructions. */
	struct group_level *groups;
	uint32_t when[COMPLETENESS_LEVELS]; /* the part of the condition that each may test */
	bool tests_ratio;		    /* SAMPLED may test more than INCOMPLETE */
	bool fires_if_incomplete;
	uint32_t rank;
	uint32_t condition_insns; /* later instructions run only for a group that fires */
	VECTOR(uint32_t) values;

	/* For screening.h */
	VECTOR(struct gate) gates;
	bool is_decided_by_owner;
	bool needs_previous_rows; /* a group without rows in the previous window cannot fire */

	bool out_of_memory;
};

/* False when memory runs out. The program is to be freed either way. */
bool program_compile(struct eval_program *program, const struct event_def *event);
void program_free(struct eval_program *program);

/* measure_select.c. Each function adds the measures that the program lacks. */

void program_add_presence_counts(struct eval_program *program);
/* `aggregate` is an EXPR_AGGREGATE, or NULL for count(). */
struct statistic program_add_aggregate(struct eval_program *program, struct group_level *level,
				       const struct expr *aggregate);
/* Returns the cell that holds the latest value of `variable`. */
uint32_t program_add_flow_state(struct eval_program *program, struct group_level *level,
				const struct expr *variable);

/* bounds.c: what follows from the form of a predicate. */

/* A statistic compared with a finite constant, written with the statistic on the left. */
struct constant_comparison {
	const struct instruction *value; /* NULL if the instruction has another form */
	enum expr_kind kind;
	double constant;
};

/* Instruction `index` is an INSN_OPERATOR. */
struct constant_comparison program_get_comparison(const struct eval_program *program,
						  uint32_t index);
/* Adds thresholds of which one must be passed for instruction `index` to be true, if any. */
bool program_find_thresholds(struct eval_program *program, uint32_t index);
/* Sets `bounds`, for a program that may drop whole groups and has its gates. */
void program_find_group_bounds(struct eval_program *program);
bool program_is_threshold_only(const struct eval_program *program);

/* gates.c. Call it once the cells are laid out. */
void program_plan_screening(struct eval_program *program);

#define PROGRAM_PUSH(program, vector, ...) \
	((void)(VECTOR_PUSH(vector, __VA_ARGS__) || ((program)->out_of_memory = true)))
