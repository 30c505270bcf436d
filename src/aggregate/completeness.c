#include "aggregate/completeness.h"

bool expr_contains(const struct expr *expr, enum expr_kind kind)
{
	return expr && (expr->kind == kind || expr_contains(expr->left, kind) ||
			expr_contains(expr->right, kind));
}

static bool is_comparison(const struct expr *expr)
{
	return expr->kind >= EXPR_EQUAL && expr->kind <= EXPR_GREATER_EQUAL;
}

/* 1 if the comparison holds for a large left side, -1 if for a small one, and 0 for = and !=. */
static int get_direction(const struct expr *comparison, bool is_negated)
{
	const int direction = comparison->kind >= EXPR_GREATER ? 1
			      : comparison->kind >= EXPR_LESS  ? -1
							       : 0;

	return is_negated ? -direction : direction;
}

/* Monotonic values */

static bool is_never_negative(const struct expr *expr)
{
	if (!expr || expr->is_condition || expr->kind == EXPR_ABS)
		return true;
	if (expr->kind == EXPR_NUMBER)
		return expr->number >= 0;
	if (expr->kind == EXPR_AGGREGATE || expr->kind == EXPR_SUBGROUPS)
		return expr->function == FN_COUNT || is_never_negative(expr->left);
	return expr->kind != EXPR_NEGATE && expr->kind != EXPR_SUBTRACT &&
	       is_never_negative(expr->left) && is_never_negative(expr->right);
}

static bool is_testable(const struct expr *condition, bool is_negated, enum completeness level)
{
	if (condition->kind == EXPR_NOT)
		return is_testable(condition->left, !is_negated, level);
	if (condition->kind == EXPR_AND || condition->kind == EXPR_OR)
		return is_testable(condition->left, is_negated, level) &&
		       is_testable(condition->right, is_negated, level);
	return comparison_is_testable(condition, is_negated, level);
}

static bool is_monotonic(const struct expr *expr, int direction, enum completeness level);

static bool is_monotonic_aggregate(const struct expr *expr, int direction, enum completeness level)
{
	const struct expr *operand = expr->left;

	if (expr->kind == EXPR_SUBGROUPS &&
	    !(operand->is_condition ? direction > 0 && is_testable(operand, false, level)
				    : is_monotonic(operand, direction, level)))
		return false;
	if (direction < 0)
		return expr->function == FN_MIN;
	if (expr->function == FN_SUM || expr->function == FN_RATE)
		return is_never_negative(operand);
	return expr->function == FN_COUNT || expr->function == FN_MAX;
}

/* Whether more packets can only raise the value (`direction` 1), or only lower it (-1). */
static bool is_monotonic(const struct expr *expr, int direction, enum completeness level)
{
	const struct expr *left = expr->left, *right = expr->right;

	switch (expr->kind) {
	case EXPR_NUMBER:
		return true;
	case EXPR_DISTINCT:
		return direction > 0;
	case EXPR_AGGREGATE:
	case EXPR_SUBGROUPS:
		return is_monotonic_aggregate(expr, direction, level);
	case EXPR_OVERALL:
		return is_monotonic(left, direction, level);
	case EXPR_NEGATE:
		return is_monotonic(left, -direction, level);
	case EXPR_ADD:
	case EXPR_SUBTRACT:
		return is_monotonic(left, direction, level) &&
		       is_monotonic(right, expr->kind == EXPR_ADD ? direction : -direction, level);
	case EXPR_MULTIPLY:
	case EXPR_DIVIDE:
		if (right->kind == EXPR_NUMBER)
			return is_monotonic(left, right->number < 0 ? -direction : direction,
					    level);
		return expr->kind == EXPR_MULTIPLY && left->kind == EXPR_NUMBER &&
		       is_monotonic(right, left->number < 0 ? -direction : direction, level);
	default:
		return false;
	}
}

/*
 * Ratios. A value has degree d if it grows with the d-th power of the traffic: 1 for a count, and 0
 * for an average. A comparison of values of one degree does not depend on the amount of traffic, so
 * it can be tested on a part of the hosts.
 */

/* Bit DEGREE_OFFSET + d is set if the value can be taken to have degree d. */
typedef uint32_t degree_set;

enum {
	DEGREE_OFFSET = 8,
	DEGREE_COUNT = 16,
	DEGREE_0 = 1 << DEGREE_OFFSET,
	DEGREE_1 = DEGREE_0 << 1
};

static degree_set multiply_degrees(degree_set left, degree_set right, int right_exponent)
{
	degree_set product = 0;

	for (int bit = 0; bit < DEGREE_COUNT; bit++) {
		const int shift = right_exponent * (bit - DEGREE_OFFSET);

		if (right >> bit & 1)
			product |= shift < 0 ? left >> -shift : left << shift;
	}
	return product & ((1 << DEGREE_COUNT) - 1);
}

static degree_set find_degrees(const struct expr *expr, bool in_ratio);

/* More traffic makes larger slices, but no more of them. */
static degree_set find_slice_degrees(const struct expr *expr, bool in_ratio)
{
	if (expr->function == FN_ENTROPY)
		return DEGREE_0;
	if (expr->function == FN_COUNT ||
	    ((expr->function == FN_MIN || expr->function == FN_MAX) && !in_ratio))
		return 0;
	return find_degrees(expr->left, in_ratio);
}

/* A minimum or maximum has a degree only `in_ratio`: by itself, it depends on every packet. */
static degree_set find_degrees(const struct expr *expr, bool in_ratio)
{
	const struct expr *left = expr->left, *right = expr->right;

	switch (expr->kind) {
	case EXPR_NUMBER:
		return DEGREE_0;
	case EXPR_DISTINCT:
		return expr->keys.fields & SLICE_FIELDS ? 0 : DEGREE_1;
	case EXPR_AGGREGATE:
	case EXPR_SUBGROUPS:
		if (expr_has_slices(expr))
			return find_slice_degrees(expr, in_ratio);
		if (expr->function <= FN_SUM || expr->function == FN_RATE)
			return DEGREE_1;
		if ((expr->function == FN_MIN || expr->function == FN_MAX) && !in_ratio)
			return 0;
		/* More traffic means more subgroups, or larger ones. */
		return DEGREE_0 | (expr->kind == EXPR_SUBGROUPS ? find_degrees(left, true) : 0);
	case EXPR_OVERALL:
	case EXPR_NEGATE:
	case EXPR_ABS:
		return find_degrees(left, in_ratio);
	case EXPR_ADD:
	case EXPR_SUBTRACT:
		return find_degrees(left, in_ratio) & find_degrees(right, in_ratio);
	case EXPR_MULTIPLY:
	case EXPR_DIVIDE:
		in_ratio |= expr->kind == EXPR_DIVIDE && left->kind != EXPR_NUMBER &&
			    right->kind != EXPR_NUMBER;
		return multiply_degrees(find_degrees(left, in_ratio), find_degrees(right, in_ratio),
					expr->kind == EXPR_DIVIDE ? -1 : 1);
	default:
		return 0;
	}
}

/* The left side of a comparison minus its right side, as a sum of terms. */
struct linear_terms {
	double constant;
	bool has_positive, has_negative;      /* among those that are not constant */
	degree_set degrees, degrees_in_ratio; /* that all of those have */
};

static void add_terms(struct linear_terms *terms, const struct expr *expr, double factor)
{
	const struct expr *left = expr->left, *right = expr->right;

	if (expr->kind == EXPR_NUMBER) {
		terms->constant += factor * expr->number;
	} else if (expr->kind == EXPR_ADD || expr->kind == EXPR_SUBTRACT) {
		add_terms(terms, left, factor);
		add_terms(terms, right, expr->kind == EXPR_ADD ? factor : -factor);
	} else if (expr->kind == EXPR_NEGATE) {
		add_terms(terms, left, -factor);
	} else if (expr->kind == EXPR_MULTIPLY && left->kind == EXPR_NUMBER) {
		add_terms(terms, right, factor * left->number);
	} else if (expr->kind == EXPR_MULTIPLY && right->kind == EXPR_NUMBER) {
		add_terms(terms, left, factor * right->number);
	} else {
		*(factor < 0 ? &terms->has_negative : &terms->has_positive) = true;
		terms->degrees &= find_degrees(expr, false);
		terms->degrees_in_ratio &= find_degrees(expr, true);
	}
}

static bool is_ratio(const struct expr *comparison, int direction)
{
	struct linear_terms terms = {.degrees = UINT32_MAX, .degrees_in_ratio = UINT32_MAX};

	if (expr_contains(comparison, EXPR_PREV) || expr_contains(comparison, EXPR_EWMA))
		return false;
	add_terms(&terms, comparison->left, 1);
	add_terms(&terms, comparison->right, -1);
	if (terms.degrees & DEGREE_0)
		return true;
	if (!terms.has_positive || !terms.has_negative)
		return false;
	if (terms.constant == 0)
		return terms.degrees_in_ratio;
	/* As in `a > 3 * b + 100`, where less traffic makes the constant harder to exceed. */
	return terms.degrees >= DEGREE_1 && direction * terms.constant < 0;
}

bool comparison_is_testable(const struct expr *comparison, bool is_negated,
			    enum completeness completeness)
{
	if (completeness == COMPLETE ||
	    (completeness == COMPLETE_GROUP && !expr_contains(comparison, EXPR_OVERALL)))
		return true;
	if (!is_comparison(comparison))
		return false;

	const int direction = get_direction(comparison, is_negated);
	const enum completeness level = max_u64(completeness, SAMPLED);

	return (direction && is_monotonic(comparison->left, direction, level) &&
		is_monotonic(comparison->right, -direction, level)) ||
	       (level == SAMPLED && is_ratio(comparison, direction));
}
