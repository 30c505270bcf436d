#include "plan/measure_op.h"

enum {
	VARS_OFTEN_UNDEFINED = VAR_BIT(RTT) | VAR_BIT(RWND) | VAR_BIT(IAT) | VAR_BIT(GAP) |
			       VARS_PROGRESS | VARS_DURATION
};

static uint32_t get_var_bit(const struct expr *expr)
{
	return expr->kind == EXPR_VARIABLE ? 1U << expr->variable : 0;
}

/* Of two `any_of` masks that must both match, returns the one that fewer samples should match. */
static uint32_t select_rarer(uint32_t a, uint32_t b)
{
	if (a & VARS_ALWAYS || b & VARS_ALWAYS)
		return a & VARS_ALWAYS ? b : a;
	return a & ~(VARS_BOOLEAN | VARS_INSPECTED) ? b : a;
}

/* A mask of which at least one bit is set whenever `expr` is defined. */
static uint32_t get_defined_mask(const struct expr *expr)
{
	if (!expr || expr->kind == EXPR_AND || expr->kind == EXPR_OR)
		return VARS_ALWAYS;
	if (expr->kind == EXPR_VARIABLE)
		return get_var_bit(expr) & VARS_OFTEN_UNDEFINED ? get_var_bit(expr) : VARS_ALWAYS;
	return select_rarer(get_defined_mask(expr->left), get_defined_mask(expr->right));
}

/* A mask of which at least one bit is set whenever `expr` is defined and not 0. */
static uint32_t get_nonzero_mask(const struct expr *expr)
{
	if (!expr)
		return VARS_ALWAYS;
	if (get_var_bit(expr) & VARS_BOOLEAN)
		return get_var_bit(expr);
	if (expr->kind == EXPR_AND || expr->kind == EXPR_MULTIPLY)
		return select_rarer(get_nonzero_mask(expr->left), get_nonzero_mask(expr->right));
	if (expr->kind == EXPR_OR)
		return get_nonzero_mask(expr->left) | get_nonzero_mask(expr->right);
	return get_defined_mask(expr);
}

/* Returns whether `guard` is a conjunction of boolean variables, and adds them to *var_mask. */
static bool collect_conjunction(const struct expr *guard, uint32_t *var_mask)
{
	if (!guard)
		return true;
	if (guard->kind == EXPR_AND)
		return collect_conjunction(guard->left, var_mask) &&
		       collect_conjunction(guard->right, var_mask);
	*var_mask |= get_var_bit(guard) & VARS_BOOLEAN;
	return get_var_bit(guard) & VARS_BOOLEAN;
}

/* Expresses `value` as `all_of` and one variable. Returns false if it must be interpreted. */
static bool compile_value(struct measure_op *op, const struct expr *value)
{
	if (!value)
		return true;
	if (!get_var_bit(value))
		return false;
	if (!(get_var_bit(value) & VARS_BOOLEAN)) {
		op->variable = value->variable;
		op->in_seconds = get_var_bit(value) & VARS_DURATION && !op->measure->in_nanoseconds;
		op->all_of |= get_var_bit(value);
		return true;
	}
	if (op->kind != MEASURE_COUNT && op->kind != MEASURE_SUM)
		return false;
	op->all_of |= op->kind == MEASURE_SUM ? get_var_bit(value) : VAR_BIT(VOLUME);
	op->kind = MEASURE_COUNT;
	return true;
}

struct measure_op measure_op_compile(const struct measure *measure)
{
	const struct expr *guard = measure->guard, *value = measure->value;
	const bool zero_adds_nothing =
		measure->kind == MEASURE_SUM || measure->kind == MEASURE_SQUARES;
	struct measure_op op = {
		.any_of = select_rarer(get_nonzero_mask(guard), zero_adds_nothing
									? get_nonzero_mask(value)
									: get_defined_mask(value)),
		.read_mask = (guard ? guard->variables : 0) | (value ? value->variables : 0),
		.kind = measure->kind,
		.sources = measure->sources,
		.variable = VARIABLE_COUNT,
		.measure = measure,
	};

	op.interpreted = !collect_conjunction(guard, &op.all_of) || !compile_value(&op, value);
	/* An ACK is a sample only if it defines the variable that makes the measure read ACKs. */
	if (op.sources == FROM_ACK && op.read_mask & (VAR_BIT(RTT) | VAR_BIT(RWND)))
		op.all_of |= op.read_mask & VAR_BIT(RTT) ?: VAR_BIT(RWND);
	/* For an ACK, the guard reads the variables of the segment whose RTT it measures. */
	if (op.sources & FROM_ACK && guard && guard->variables & ~VAR_BIT(RWND))
		op.read_mask |= VAR_BIT(RTT);
	return op;
}
