/* Compiles an event's expressions into levels and instructions. */
#include "aggregate/program.h"

#include "language/evaluate.h"

static uint32_t compile_expr(struct eval_program *program, struct group_level *level,
			     const struct expr *expr, uint32_t lag);

static uint32_t get_prev_depth(const struct expr *expr)
{
	if (!expr)
		return 0;
	return (expr->kind == EXPR_PREV) +
	       max_u64(get_prev_depth(expr->left), get_prev_depth(expr->right));
}

static bool has_same_keys(const struct key_set *a, const struct key_set *b)
{
	return !memcmp(a, b, offsetof(struct key_set, hide_zero_tags));
}

static uint64_t get_keep_windows(const struct event_def *event, bool uses_prev)
{
	return (event->keep_ns + event->every_ns - 1) / event->every_ns + uses_prev;
}

static struct group_level *add_level(struct eval_program *program, struct group_level *parent,
				     struct key_set keys, uint64_t keep_windows)
{
	struct group_level *level = malloc(sizeof(*level));

	if (!level || !VECTOR_PUSH(&program->levels, level)) {
		free(level);
		program->out_of_memory = true;
		return NULL;
	}
	*level = (struct group_level){
		.index = program->levels.count - 1,
		.keys = keys,
		.masks = {key_set_mask(&keys, IPV4), key_set_mask(&keys, IPV6)},
		.parent = parent,
		.slice_ns = event_get_slice_ns(program->event, keys.fields),
		.keep_windows = keys.fields ? keep_windows : 0,
	};
	if (parent)
		parent->has_children = true;
	program->keys = key_set_union(program->keys, keys);
	return level;
}

static struct group_level *get_child_level(struct eval_program *program, struct group_level *parent,
					   const struct expr *expr)
{
	const struct key_set keys = key_set_union(parent->keys, expr->keys);
	const uint64_t keep_windows =
		expr->kind == EXPR_DISTINCT || keys.fields & SLICE_FIELDS
			? 0
			: get_keep_windows(program->event, get_prev_depth(expr->left));

	for (size_t i = parent->index; i < program->levels.count; i++) {
		struct group_level *level = program->levels.items[i];

		if (level->parent == parent && level->keep_windows == keep_windows &&
		    has_same_keys(&level->keys, &keys))
			return level;
	}
	return add_level(program, parent, keys, keep_windows);
}

static uint32_t add_instruction(struct eval_program *program, struct group_level *level,
				struct instruction insn)
{
	PROGRAM_PUSH(program, &level->insns, insn);
	return level->insns.count - 1;
}

static uint32_t add_number(struct eval_program *program, struct group_level *level, double number)
{
	return add_instruction(program, level,
			       (struct instruction){.kind = INSN_NUMBER, .number = number});
}

static uint32_t add_history_cell(struct eval_program *program, struct group_level *level,
				 double initial_value)
{
	PROGRAM_PUSH(program, &level->history, (union cell){initial_value});
	return HISTORY_CELLS + level->history.count - 1;
}

/* Returns an index relative to the end of the row's own cells, which lay_out_cells adjusts. */
static uint32_t add_cells(struct eval_program *program, struct group_level *level,
			  enum measure_kind kind)
{
	union cell cells[2] = {{.sketch = NULL}};

	if (kind != MEASURE_SAMPLES)
		measure_clear(kind, cells);
	for (uint32_t i = 0; i < measure_cell_count(kind); i++)
		PROGRAM_PUSH(program, &level->initial_cells, cells[i]);
	return level->initial_cells.count - measure_cell_count(kind);
}

static double get_empty_value(const struct event_def *event, const struct expr *expr,
			      uint64_t interval_ns);

/* Returns what a slice without rows gives to `aggregate`, or NaN if it gives nothing. */
static double get_empty_slice_sample(const struct event_def *event, const struct expr *aggregate)
{
	const double value = get_empty_value(event, aggregate->left,
					     event_get_slice_ns(event, aggregate->keys.fields));

	return aggregate->function == FN_COUNT && aggregate->left->is_condition && value == 0
		       ? NAN
		       : value;
}

/* Returns the value for a group without packets in `interval_ns`, and without kept subgroups. */
static double get_empty_value(const struct event_def *event, const struct expr *expr,
			      uint64_t interval_ns)
{
	if (expr->kind == EXPR_NUMBER)
		return expr->number;
	if (expr_is_operator(expr))
		return expr_apply(expr->kind, get_empty_value(event, expr->left, interval_ns),
				  expr->right ? get_empty_value(event, expr->right, interval_ns)
					      : 0);
	if (expr->kind != EXPR_AGGREGATE && expr->kind != EXPR_SUBGROUPS)
		return expr->kind == EXPR_DISTINCT ? 0 : NAN;

	const bool has_only_slices = expr_has_slices(expr) && !(expr->keys.fields & ~SLICE_FIELDS);
	const double sample = has_only_slices ? get_empty_slice_sample(event, expr) : NAN;

	if (isnan(sample))
		return expr->function <= FN_SUM || expr->function == FN_RATE ? 0 : NAN;

	const uint64_t slice_count = interval_ns / event_get_slice_ns(event, expr->keys.fields);
	const struct statistic statistic = {expr->function, function_get_measure(expr->function),
					    .fraction = expr->number};
	union cell cells[2] = {};

	if (statistic.kind != MEASURE_SAMPLES)
		measure_clear(statistic.kind, cells);
	return statistic_get_value_with(&statistic, cells, interval_ns,
					(struct repeated_sample){sample, (double)slice_count});
}

/* Returns an instruction of `level` that counts the groups of `child`. */
static uint32_t compile_subgroup_count(struct eval_program *program, struct group_level *level,
				       struct group_level *child)
{
	if (!child)
		return 0;

	const struct subgroup_fold fold = {add_number(program, child, 1),
					   .target = level->insns.count};

	PROGRAM_PUSH(program, &child->folds, fold);
	return add_instruction(
		program, level,
		(struct instruction){
			INSN_STATISTIC, .of_subgroups = true,
			.statistic = {FN_COUNT, MEASURE_COUNT,
				      .value = add_cells(program, level, MEASURE_COUNT)}});
}

/* Slices without rows are only counted, since they all have one value, and may be billions. */
static void compile_empty_slices(struct eval_program *program, struct group_level *level,
				 struct group_level *child, struct instruction *insn)
{
	struct expr unsliced = *insn->expr;

	unsliced.keys.fields &= ~SLICE_FIELDS;
	insn->number = get_empty_slice_sample(program->event, insn->expr);
	if (isnan(insn->number))
		return;
	insn->slice_ns = event_get_slice_ns(program->event, insn->expr->keys.fields);
	insn->left = compile_subgroup_count(program, level, child);
	insn->right = unsliced.keys.fields
			      ? compile_subgroup_count(program, level,
						       get_child_level(program, level, &unsliced))
			      : add_number(program, level, 1);
}

static void compile_subgroups(struct eval_program *program, struct group_level *level,
			      struct instruction *insn)
{
	const struct expr *expr = insn->expr;
	const enum aggregate_function function =
		expr->kind == EXPR_DISTINCT ? FN_COUNT : expr->function;
	struct group_level *child = get_child_level(program, level, expr);
	struct statistic *statistic = &insn->statistic;
	struct subgroup_fold fold = {.only_true = true};

	if (!child)
		return;
	if (expr_has_slices(expr))
		compile_empty_slices(program, level, child, insn);
	fold.target = level->insns.count;
	if (expr->kind == EXPR_DISTINCT) {
		const struct statistic packets = program_add_aggregate(program, child, NULL);

		fold.source = add_instruction(
			program, child,
			(struct instruction){.kind = INSN_STATISTIC, .statistic = packets});
	} else {
		fold.source = compile_expr(program, child, expr->left, 0);
		fold.only_true = function == FN_COUNT && expr->left->is_condition;
	}
	PROGRAM_PUSH(program, &child->folds, fold);

	insn->of_subgroups = true;
	*statistic = (struct statistic){function, function_get_measure(function),
					.fraction = expr->number};
	statistic->value = add_cells(program, level, statistic->kind);
	if (function_needs_count(function))
		statistic->count = add_cells(program, level, MEASURE_COUNT);
	if (function_needs_auxiliary(function))
		statistic->auxiliary = add_cells(program, level, MEASURE_SQUARES);
}

static uint32_t compile_overall(struct eval_program *program, const struct expr *expr, uint32_t lag)
{
	struct group_level *level = add_level(program, NULL, (struct key_set){0}, 0);

	if (!level)
		return 0;
	level->result = compile_expr(program, level, expr, lag);
	PROGRAM_PUSH(program, &program->roots, level);
	return level->index;
}

/*
 * A flow's row has its complete state, unless a guard excluded some of its packets. Only then, or
 * for a group that is evaluated without a row, does the state need a history cell.
 */
static void compile_state(struct eval_program *program, struct group_level *level,
			  struct instruction *insn)
{
	const uint32_t cell = program_add_flow_state(program, level, insn->expr);

	if (!level->keep_windows && !program->event->guard) {
		insn->kind = INSN_STATISTIC; /* any plain function yields the cell as it is */
		insn->statistic = (struct statistic){FN_MAX, MEASURE_LATEST, .value = cell};
		return;
	}
	insn->kind = INSN_STATE;
	insn->left = cell;
	insn->history_cell = add_history_cell(program, level, NAN);
	level->has_flow_state = true;
}

/* Compiles a value of the group itself, in the current window. */
static void compile_leaf(struct eval_program *program, struct group_level *level,
			 struct instruction *insn)
{
	const struct expr *expr = insn->expr;

	switch (expr->kind) {
	case EXPR_VARIABLE:
		compile_state(program, level, insn);
		break;
	case EXPR_EWMA:
		insn->kind = INSN_EWMA;
		insn->left = compile_expr(program, level, expr->left, 0);
		insn->number = expr->number;
		insn->history_cell = add_history_cell(program, level, NAN);
		break;
	case EXPR_AGGREGATE:
		insn->kind = INSN_STATISTIC;
		insn->statistic = program_add_aggregate(program, level, expr);
		break;
	default:
		insn->kind = INSN_STATISTIC;
		compile_subgroups(program, level, insn);
	}
}

/*
 * Returns the instruction for the expression's value `lag` windows ago. The lag is pushed down to
 * the leaves, so that a new group still sees the earlier values of an `overall`.
 */
static uint32_t compile_expr(struct eval_program *program, struct group_level *level,
			     const struct expr *expr, uint32_t lag)
{
	struct instruction insn = {.expr = expr, .lag = lag};

	if (expr->kind == EXPR_NUMBER)
		return add_number(program, level, expr->number);
	if (expr->kind == EXPR_PREV)
		return compile_expr(program, level, expr->left, lag + 1);
	for (uint32_t i = 0; i < level->insns.count; i++) {
		const struct instruction *existing = &level->insns.items[i];

		if (existing->expr && existing->expr->hash == expr->hash && existing->lag == lag &&
		    expr_equal(existing->expr, expr))
			return i;
	}
	if (expr->kind >= EXPR_NOT && expr->kind <= EXPR_GREATER_EQUAL) {
		insn.kind = INSN_OPERATOR;
		insn.operation = expr->kind;
		insn.left = compile_expr(program, level, expr->left, lag);
		insn.right =
			expr->right ? compile_expr(program, level, expr->right, lag) : insn.left;
	} else if (expr->kind == EXPR_OVERALL) {
		insn.kind = INSN_OVERALL;
		insn.left = compile_overall(program, expr->left, lag);
	} else if (lag) {
		insn.kind = INSN_PREV;
		insn.left = compile_expr(program, level, expr, lag - 1);
		insn.number = get_empty_value(program->event, expr, program->event->every_ns);
		insn.history_cell = add_history_cell(program, level, insn.number);
		insn.lag_mask = get_lag_bit(lag);
	} else {
		compile_leaf(program, level, &insn);
		/* Otherwise a subgroup whose `prev` is undefined would be omitted silently. */
		for (uint32_t depth = insn.of_subgroups ? get_prev_depth(expr) : 0; depth; depth--)
			insn.lag_mask |= get_lag_bit(depth);
	}
	insn.reads_overall =
		(insn.lag_mask || insn.kind == INSN_EWMA) && expr_contains(expr, EXPR_OVERALL);
	return add_instruction(program, level, insn);
}

static uint32_t add_operator(struct eval_program *program, enum expr_kind operation, uint32_t left,
			     uint32_t right)
{
	return add_instruction(
		program, program->groups,
		(struct instruction){INSN_OPERATOR, operation, .left = left, .right = right});
}

/*
 * Returns an instruction that is true where the condition at `index` (or its negation) follows from
 * the comparisons that `level` may test. `never` is an instruction that is always false.
 */
static uint32_t compile_testable(struct eval_program *program, uint32_t index, bool is_negated,
				 enum completeness level, uint32_t never)
{
	const struct instruction insn = program->groups->insns.items[index];
	const bool is_operator = insn.kind == INSN_OPERATOR && !insn.lag;

	if (is_operator && insn.operation == EXPR_NOT)
		return compile_testable(program, insn.left, !is_negated, level, never);
	if (is_operator && (insn.operation == EXPR_AND || insn.operation == EXPR_OR)) {
		const uint32_t left =
			compile_testable(program, insn.left, is_negated, level, never);
		const uint32_t right =
			compile_testable(program, insn.right, is_negated, level, never);
		const bool is_and = (insn.operation == EXPR_AND) != is_negated;

		if (left == insn.left && right == insn.right && !is_negated)
			return index;
		if (left == never || right == never)
			return is_and ? never : left + right - never;
		return add_operator(program, is_and ? EXPR_AND : EXPR_OR, left, right);
	}
	if (!insn.expr || (insn.lag && level != COMPLETE_GROUP) ||
	    !comparison_is_testable(insn.expr, is_negated, level))
		return never;
	program->tests_ratio |=
		level == SAMPLED && !comparison_is_testable(insn.expr, is_negated, INCOMPLETE);
	return is_negated ? add_operator(program, EXPR_NOT, index, index) : index;
}

static void compile_when(struct eval_program *program)
{
	const struct expr *when = program->event->when;

	program->when[COMPLETE] = when ? compile_expr(program, program->groups, when, 0)
				       : add_number(program, program->groups, 1);

	const uint32_t never = when ? add_number(program, program->groups, 0) : NO_ROW;

	for (enum completeness level = COMPLETE_GROUP; level < COMPLETENESS_LEVELS; level++) {
		const bool is_all_testable =
			!when || (level == COMPLETE_GROUP && !expr_contains(when, EXPR_OVERALL));

		program->when[level] = is_all_testable || program->out_of_memory
					       ? program->when[COMPLETE]
					       : compile_testable(program, program->when[COMPLETE],
								  false, level, never);
	}
	program->fires_if_incomplete = program->when[INCOMPLETE] != never;
}

static void compile_groups(struct eval_program *program)
{
	const struct event_def *event = program->event;
	struct group_level *level = program->groups;

	compile_when(program);
	if (event->top)
		program->rank = compile_expr(program, level, event->top_by, 0);
	program->condition_insns = level->insns.count;
	for (uint32_t i = 0; i < event->value_count; i++) {
		const size_t history_cells = level->history.count;
		const uint32_t insn = compile_expr(program, level, event->values[i], 0);

		PROGRAM_PUSH(program, &program->values, insn);
		if (level->history.count > history_cells)
			program->condition_insns = level->insns.count;
	}
	PROGRAM_PUSH(program, &program->roots, level);
}

/* Puts the row's cells before the subgroups' cells, and enum history_cell before the history. */
static bool lay_out_cells(const struct eval_program *program, struct group_level *level)
{
	const uint32_t offset = program->cell_count;
	const size_t subgroup_cells = level->initial_cells.count,
		     history_cells = level->history.count;

	if (!VECTOR_RESERVE(&level->initial_cells, offset + subgroup_cells))
		return false;
	memmove(level->initial_cells.items + offset, level->initial_cells.items,
		subgroup_cells * sizeof(union cell));
	level->initial_cells.count += offset;
	VECTOR_FOR_EACH (measure, &program->measures) {
		if (measure->kind == MEASURE_SAMPLES)
			level->initial_cells.items[measure->cell].sketch = NULL;
		else
			measure_clear(measure->kind, &level->initial_cells.items[measure->cell]);
	}
	VECTOR_FOR_EACH (insn, &level->insns) {
		if (insn->of_subgroups) {
			insn->statistic.value += offset;
			insn->statistic.count += offset;
			insn->statistic.auxiliary += offset;
		}
	}
	level->uses_window_rows =
		!level->has_children && has_same_keys(&level->keys, &program->keys);

	if (!history_cells && !level->keep_windows)
		return true;
	if (!VECTOR_RESERVE(&level->history, HISTORY_CELLS + history_cells))
		return false;
	memmove(level->history.items + HISTORY_CELLS, level->history.items,
		history_cells * sizeof(union cell));
	level->history.count += HISTORY_CELLS;
	level->history.items[HISTORY_LAST_PACKET].number = -INFINITY;
	level->history.items[HISTORY_LAST_RUN].number = -INFINITY;
	return true;
}

bool program_compile(struct eval_program *program, const struct event_def *event)
{
	uint32_t depth = max_u64(get_prev_depth(event->when), get_prev_depth(event->top_by));

	for (uint32_t i = 0; i < event->value_count; i++)
		depth = max_u64(depth, get_prev_depth(event->values[i]));
	*program = (struct eval_program){.event = event, .keys = event->per, .prev_depth = depth};
	program_add_presence_counts(program);
	program->groups = add_level(program, NULL, event->per, get_keep_windows(event, depth));
	if (!program->groups)
		return false;
	compile_groups(program);
	if (program->out_of_memory)
		return false;

	/* An empty group passes no threshold, so it need not be kept. */
	if (program->levels.count == 1 && !program->groups->history.count &&
	    program_find_thresholds(program, program->when[COMPLETE]))
		program->groups->keep_windows = 0;
	program->tests_empty_window = !event->per.fields && !program->thresholds.count;

	bool needs_all_rows = false;

	for (size_t i = 0; i < program->levels.count; i++) {
		struct group_level *level = program->levels.items[i];

		program->tests_empty_window |= !level->keys.fields && level->history.count;
		/* These need every row, for later windows or for all groups together. */
		needs_all_rows |=
			level->history.count || level->keep_windows || !level->keys.fields;
		if (!lay_out_cells(program, level))
			return false;
	}
	program_plan_screening(program);
	if (!needs_all_rows)
		program_find_group_bounds(program);
	return !program->out_of_memory;
}

void program_free(struct eval_program *program)
{
	for (size_t i = 0; i < program->levels.count; i++) {
		struct group_level *level = program->levels.items[i];

		VECTOR_FREE(&level->insns);
		VECTOR_FREE(&level->folds);
		VECTOR_FREE(&level->measures);
		VECTOR_FREE(&level->initial_cells);
		VECTOR_FREE(&level->history);
		free(level);
	}
	VECTOR_FREE(&program->levels);
	VECTOR_FREE(&program->roots);
	VECTOR_FREE(&program->measures);
	VECTOR_FREE(&program->thresholds);
	VECTOR_FREE(&program->bounds);
	VECTOR_FREE(&program->gates);
	VECTOR_FREE(&program->values);
	arena_free(&program->guards);
}
