/* Derives necessary conditions for firing from the form of a predicate. */
#include "aggregate/program.h"

/* The comparison that holds with the operands swapped. */
static enum expr_kind mirror_comparison(enum expr_kind kind)
{
	switch (kind) {
	case EXPR_LESS:
		return EXPR_GREATER;
	case EXPR_LESS_EQUAL:
		return EXPR_GREATER_EQUAL;
	case EXPR_GREATER:
		return EXPR_LESS;
	case EXPR_GREATER_EQUAL:
		return EXPR_LESS_EQUAL;
	default:
		return kind;
	}
}

static double get_value_for_cell(const struct statistic *statistic, double cell,
				 uint64_t interval_ns)
{
	struct statistic rebased = *statistic;

	rebased.value = 0;
	return statistic_get_value(&rebased, &(union cell){cell}, interval_ns);
}

/* Converts `threshold` to the cell's scale, so that rounding excludes no cell that would pass. */
static double get_cell_bound(const struct statistic *statistic, double threshold, bool inclusive,
			     uint64_t interval_ns)
{
	double bound = threshold / get_value_for_cell(statistic, 1, interval_ns);

	if (statistic->kind != MEASURE_MAX && bound >= 0 && bound < 0x1p52) {
		/*
		 * The cell is an integer, and `bound` is within rounding error of the exact bound.
		 */
		const double integer = round(bound),
			     value = get_value_for_cell(statistic, integer, interval_ns);

		if (value == threshold)
			return integer;
		if (fabs(bound - integer) < 0.25)
			return inclusive ? integer + (value < threshold)
					 : integer - (value > threshold);
	}
	return statistic->kind == MEASURE_MAX ? threshold : bound - fabs(bound) * 0x1p-50;
}

struct constant_comparison program_get_comparison(const struct eval_program *program,
						  uint32_t index)
{
	const struct instruction *insns = program->groups->insns.items, *insn = &insns[index];
	const bool swap = insns[insn->left].kind == INSN_NUMBER;
	const struct instruction *value = &insns[swap ? insn->right : insn->left];
	const struct instruction *constant = &insns[swap ? insn->left : insn->right];

	if (insn->operation < EXPR_EQUAL || value->kind != INSN_STATISTIC ||
	    constant->kind != INSN_NUMBER || !isfinite(constant->number))
		return (struct constant_comparison){0};
	return (struct constant_comparison){
		value, swap ? mirror_comparison(insn->operation) : insn->operation,
		constant->number};
}

static bool add_threshold(struct eval_program *program, uint32_t index)
{
	const struct constant_comparison test = program_get_comparison(program, index);

	if (!test.value || test.value->of_subgroups ||
	    (test.kind != EXPR_EQUAL && test.kind < EXPR_GREATER))
		return false;

	const struct statistic *statistic = &test.value->statistic;

	if (function_needs_count(statistic->function) ||
	    (statistic->function == FN_RATE && program->event->spans_capture) ||
	    (statistic->kind > MEASURE_SUM && statistic->kind != MEASURE_MAX))
		return false;

	struct threshold threshold = {statistic->value, statistic->kind,
				      .inclusive = test.kind != EXPR_GREATER};
	threshold.bound = get_cell_bound(statistic, test.constant, threshold.inclusive,
					 program->event->every_ns);
	/* A threshold that an empty group passes would exclude nothing, and could not be split. */
	if (threshold.kind != MEASURE_MAX &&
	    (threshold.inclusive ? threshold.bound <= 0 : threshold.bound < 0))
		return false;
	PROGRAM_PUSH(program, &program->thresholds, threshold);
	return true;
}

bool program_find_thresholds(struct eval_program *program, uint32_t index)
{
	const struct instruction *insn = &program->groups->insns.items[index];
	const size_t old_count = program->thresholds.count;

	if (insn->kind != INSN_OPERATOR)
		return false;
	if (insn->operation == EXPR_AND)
		return program_find_thresholds(program, insn->left) ||
		       program_find_thresholds(program, insn->right);
	if (insn->operation != EXPR_OR)
		return add_threshold(program, index);
	if (program_find_thresholds(program, insn->left) &&
	    program_find_thresholds(program, insn->right))
		return true;
	program->thresholds.count = old_count;
	return false;
}

bool program_is_threshold_only(const struct eval_program *program)
{
	if (program->thresholds.count != 1 || program->keys.fields || program->values.count != 1 ||
	    program->when[INCOMPLETE] != program->when[COMPLETE])
		return false;

	const struct instruction *insns = program->groups->insns.items,
				 *when = &insns[program->when[COMPLETE]];
	const struct instruction *value = &insns[program->values.items[0]];

	return when->operation >= EXPR_GREATER && value == &insns[when->left] &&
	       statistic_is_plain(&value->statistic) &&
	       program->thresholds.items->bound == insns[when->right].number;
}

/* Group bounds */

/* A bound that a group passes if `value` reaches the positive `constant`. */
static bool add_additive_bound(struct eval_program *program, const struct instruction *value,
			       double constant)
{
	const struct statistic *statistic = &value->statistic;

	/* An empty slice has no row, and the length of `every all` is not known yet. */
	if (value->slice_ns || (statistic->function == FN_RATE && program->event->spans_capture))
		return false;
	/* Each subgroup has a row. */
	if (value->of_subgroups && statistic->function == FN_COUNT)
		PROGRAM_PUSH(program, &program->bounds,
			     (struct group_bound){BOUND_ROWS, .limit = constant});
	else if (value->of_subgroups || statistic->kind > MEASURE_SUM ||
		 function_needs_count(statistic->function))
		return false;
	else
		PROGRAM_PUSH(
			program, &program->bounds,
			(struct group_bound){
				BOUND_SUM, statistic->value,
				.limit = constant / get_value_for_cell(statistic, 1,
								       program->event->every_ns)});
	return true;
}

/* A bound that one of a group's rows passes if the comparison holds for the group. */
static bool add_row_bound(struct eval_program *program, struct constant_comparison test)
{
	const struct statistic *statistic = &test.value->statistic;
	const bool is_extreme = statistic->kind == MEASURE_MIN || statistic->kind == MEASURE_MAX;
	const bool is_below =
		test.kind == EXPR_EQUAL ? test.constant <= 0 : test.kind < EXPR_GREATER;
	const bool is_average = statistic->function == FN_AVG;
	const bool is_strict = test.kind == EXPR_LESS || test.kind == EXPR_GREATER;
	struct group_bound bound = {is_below ? BOUND_BELOW : BOUND_ABOVE, statistic->value,
				    .limit = test.constant};

	if (test.value->of_subgroups || test.kind == EXPR_NOT_EQUAL)
		return false;
	if (is_extreme) {
		if (!is_strict)
			bound.limit = nextafter(bound.limit, is_below ? INFINITY : -INFINITY);
	} else if (statistic->kind > MEASURE_SUM || is_below || test.constant < 0 ||
		   (test.constant == 0 && !is_strict) ||
		   (!is_average && (function_needs_count(statistic->function) || test.constant))) {
		return false;
	} else if (is_average) {
		bound.kind = BOUND_AVERAGE;
		bound.count_cell = statistic->count;
		bound.limit *= statistic->in_nanoseconds ? NS_PER_S : 1;
	}
	PROGRAM_PUSH(program, &program->bounds, bound);
	return true;
}

/* Adds bounds of which one must be passed for instruction `index` to be true, if there are any. */
static bool add_bounds(struct eval_program *program, uint32_t index)
{
	const struct instruction *insn = &program->groups->insns.items[index];
	const size_t old_count = program->bounds.count;

	if (insn->kind != INSN_OPERATOR)
		return false;
	if (insn->operation == EXPR_AND)
		return add_bounds(program, insn->left) || add_bounds(program, insn->right);
	if (insn->operation == EXPR_OR) {
		if (add_bounds(program, insn->left) && add_bounds(program, insn->right))
			return true;
		program->bounds.count = old_count;
		return false;
	}

	const struct constant_comparison test = program_get_comparison(program, index);
	const bool is_lower_bound = test.kind == EXPR_EQUAL || test.kind >= EXPR_GREATER;

	return test.value && ((is_lower_bound && test.constant > 0 &&
			       add_additive_bound(program, test.value, test.constant)) ||
			      add_row_bound(program, test));
}

/* The gates are preferred, since they are the most selective part of the condition. */
void program_find_group_bounds(struct eval_program *program)
{
	const struct instruction *insns = program->groups->insns.items;

	program->are_bounds_gates = program->gates.count;
	VECTOR_FOR_EACH (gate, &program->gates)
		program->are_bounds_gates &=
			gate->bound ? add_additive_bound(program, &insns[gate->insn], gate->bound)
				    : add_row_bound(program,
						    program_get_comparison(program, gate->insn));
	if (program->are_bounds_gates)
		return;
	program->bounds.count = 0;
	add_bounds(program, program->when[COMPLETE]);
}
