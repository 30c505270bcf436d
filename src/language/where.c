/* Splits `where` into a per-flow filter and a per-packet guard. */
#include "language/parser.h"

static bool is_field_test(const struct expr *expr)
{
	return expr->kind == EXPR_IN || expr->kind == EXPR_MATCH;
}

static bool is_filter(const struct expr *expr)
{
	if (expr->kind == EXPR_AND || expr->kind == EXPR_OR)
		return !expr->variables && is_filter(expr->left) && is_filter(expr->right);
	return is_field_test(expr) || (expr->kind == EXPR_NOT && is_filter(expr->left));
}

/*
 * Returns a filter that `expr` (or its negation) implies, or NULL if every flow might pass. For
 * `(dstPort = 80 and syn) or dstPort = 53`, it excludes the flows of all other ports.
 */
static const struct expr *derive_filter(struct event_parser *p, const struct expr *expr,
					bool is_negated)
{
	if (is_field_test(expr))
		return is_negated ? expr_make_logical(p, EXPR_NOT, expr, NULL) : expr;
	if (expr->kind == EXPR_NOT)
		return derive_filter(p, expr->left, !is_negated);
	if (!expr->fields || (expr->kind != EXPR_AND && expr->kind != EXPR_OR))
		return NULL;

	const bool is_conjunction = (expr->kind == EXPR_AND) != is_negated;
	const struct expr *left = derive_filter(p, expr->left, is_negated);
	const struct expr *right = derive_filter(p, expr->right, is_negated);
	if (left && right)
		return expr_make_logical(p, is_conjunction ? EXPR_AND : EXPR_OR, left, right);
	return !is_conjunction ? NULL : left ? left : right;
}

/* Pushes on `operand_stack` each conjunct's part of the filter, or of the guard. */
static void push_conjuncts(struct event_parser *p, const struct expr *expr, bool is_for_filter)
{
	if (expr->kind == EXPR_AND) {
		push_conjuncts(p, expr->left, is_for_filter);
		push_conjuncts(p, expr->right, is_for_filter);
		return;
	}
	if (is_filter(expr))
		expr = is_for_filter ? expr : NULL;
	else if (is_for_filter)
		expr = derive_filter(p, expr, false);
	else if (expr->kind == EXPR_NUMBER && expr->number != 0)
		expr = NULL;
	if (expr)
		PARSER_PUSH(p, &p->operand_stack, expr);
}

/* Counts the terms of the disjunctive normal form. Saturates at EVENT_MAX_ALTERNATIVES + 1. */
static uint64_t count_alternatives(const struct expr *filter, bool is_negated)
{
	if (is_field_test(filter))
		return 1;
	if (filter->kind == EXPR_NOT)
		return count_alternatives(filter->left, !is_negated);

	const uint64_t left = count_alternatives(filter->left, is_negated);
	const uint64_t right = count_alternatives(filter->right, is_negated);
	return min_u64((filter->kind == EXPR_AND) != is_negated ? left * right : left + right,
		       EVENT_MAX_ALTERNATIVES + 1);
}

void where_split(struct event_parser *p, const struct expr *where)
{
	struct event_def *event = p->event;

	if (is_filter(where)) {
		event->filter = where;
	} else {
		push_conjuncts(p, where, true);
		event->filter = expr_join(p, EXPR_AND, 0);
		push_conjuncts(p, where, false);
		event->guard = expr_join(p, EXPR_AND, 0);
	}
	if (event->filter && count_alternatives(event->filter, false) > EVENT_MAX_ALTERNATIVES)
		parser_fail(p, p->clause_positions[CLAUSE_WHERE],
			    "the filter expands to more than %d alternatives; test lists, as in "
			    "dstPort in {80, 443}, in place of chains of `or`",
			    EVENT_MAX_ALTERNATIVES);
}
