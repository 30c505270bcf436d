/* Finds out from an event's program which rows a host need not send. See screening.h. */
#include "aggregate/instructions.h"
#include "language/evaluate.h"

/* A smaller count is usually a minimum sample size, and divides badly among many hosts. */
enum { MIN_DIVISIBLE_COUNT = 1000 };

enum gate_rank { GATE_SMALL_COUNT, GATE_LOCAL, GATE_DIVISIBLE };

/* Whether the value over all hosts is at most the sum of the hosts' positive values. */
static bool is_subadditive(const struct expr *expr)
{
	if (expr->kind == EXPR_SUBGROUPS)
		return expr->function == FN_MAX && is_subadditive(expr->left);
	return expr->kind == EXPR_DISTINCT ||
	       (expr->kind == EXPR_AGGREGATE &&
		(expr->function <= FN_SUM || expr->function == FN_RATE));
}

/* Whether a comparison of `value` with a constant can hold overall only if it does on some host. */
static bool holds_on_some_host(const struct instruction *value, enum expr_kind comparison)
{
	const enum aggregate_function function = value->statistic.function;

	if (value->expr->kind != EXPR_AGGREGATE)
		return false;
	/* Only a sum of integers is exact, so that rounding keeps the order of averages. */
	if (function == FN_QUANTILE || (function == FN_AVG && value->statistic.kind <= MEASURE_SUM))
		return comparison >= EXPR_LESS;
	return function == FN_MIN || function == FN_MAX;
}

static bool add_gate(struct eval_program *program, uint32_t index, enum gate_rank min_rank)
{
	const struct instruction *insns = program->groups->insns.items;
	const struct constant_comparison test = program_get_comparison(program, index);

	if (!test.value)
		return false;

	const bool is_lower_bound = test.kind == EXPR_EQUAL || test.kind >= EXPR_GREATER;
	struct gate gate = {index, 0};
	enum gate_rank rank = GATE_LOCAL;

	if (is_subadditive(test.value->expr) && is_lower_bound && test.constant > 0) {
		gate = (struct gate){test.value - insns, test.constant};
		rank = test.value->statistic.function == FN_COUNT &&
				       test.constant < MIN_DIVISIBLE_COUNT
			       ? GATE_SMALL_COUNT
			       : GATE_DIVISIBLE;
	} else if (is_subadditive(test.value->expr) ? test.kind != EXPR_GREATER || test.constant
						    : !holds_on_some_host(test.value, test.kind)) {
		return false;
	}
	if (rank >= min_rank)
		PROGRAM_PUSH(program, &program->gates, gate);
	return rank >= min_rank;
}

static bool add_gates(struct eval_program *program, uint32_t index, enum gate_rank min_rank)
{
	const struct instruction *insn = &program->groups->insns.items[index];
	const size_t old_count = program->gates.count;

	if (insn->kind != INSN_OPERATOR)
		return false;
	if (insn->operation == EXPR_AND)
		return add_gates(program, insn->left, min_rank) ||
		       add_gates(program, insn->right, min_rank);
	if (insn->operation != EXPR_OR)
		return add_gate(program, index, min_rank);
	if (add_gates(program, insn->left, min_rank) && add_gates(program, insn->right, min_rank))
		return true;
	program->gates.count = old_count;
	return false;
}

/* Tests the condition on a group that has no rows in this window or the previous one. */
static void test_empty_group(struct eval_program *program)
{
	const struct group_level *level = program->groups;
	struct eval_batch batch = {.count = 1,
				   .cells = {level->initial_cells.items},
				   .values = calloc(level->insns.count, sizeof(double)),
				   .width = 1,
				   .every_ns = program->event->every_ns};

	if (!batch.values) {
		program->out_of_memory = true;
		return;
	}
	instructions_run(level, 0, program->condition_insns, &batch, 0, 1);
	instructions_shift_window(level, program->condition_insns, &batch, true);
	program->is_decided_by_owner = !value_is_true(batch.values[program->when[COMPLETE]]);
	instructions_shift_window(level, program->condition_insns, &batch, false);
	program->needs_previous_rows = batch.values[program->when[COMPLETE]] == 0;
	free(batch.values);
}

void program_plan_screening(struct eval_program *program)
{
	const struct event_def *event = program->event;
	const struct group_level *level = program->groups;
	bool has_prev = false;

	if (!event->when || event->spans_capture || program->roots.count > 1 ||
	    program->prev_depth > 1)
		return;
	for (size_t i = level->index + 1; i < program->levels.count; i++)
		if (program->levels.items[i]->history.count)
			return;
	VECTOR_FOR_EACH (insn, &level->insns) {
		if (insn->kind == INSN_STATE || insn->kind == INSN_EWMA)
			return;
		has_prev |= insn->kind == INSN_PREV;
	}
	for (int rank = GATE_DIVISIBLE; !has_prev && !program->gates.count && rank >= 0; rank--)
		add_gates(program, program->when[COMPLETE], rank);
	program->is_decided_by_owner =
		event->per.fields & (TRUMPET_HOST | 1U << event_get_deciding_field(event, 0));
	if (program->is_decided_by_owner && level->history.count)
		test_empty_group(program);
}
