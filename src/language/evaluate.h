/* Operator semantics for packets and groups. Undefined (NaN) behaves as NULL in SQL. Stateless. */
#pragma once

#include <math.h>

#include "language/event.h"
#include "packet/fields.h"

static inline bool value_is_true(double value)
{
	return islessgreater(value, 0);
}

/* Applies an operator from EXPR_NOT to EXPR_GREATER_EQUAL. Unary operators ignore `b`. */
static inline double expr_apply(enum expr_kind kind, double a, double b)
{
	switch (kind) {
	case EXPR_NOT:
		return isnan(a) ? a : a == 0;
	case EXPR_NEGATE:
		return -a;
	case EXPR_ABS:
		return fabs(a);
	case EXPR_AND:
		return a == 0 || b == 0 ? 0 : isunordered(a, b) ? NAN : 1;
	case EXPR_OR:
		return value_is_true(a) || value_is_true(b) ? 1 : isunordered(a, b) ? NAN : 0;
	case EXPR_ADD:
		return a + b;
	case EXPR_SUBTRACT:
		return a - b;
	case EXPR_MULTIPLY:
		return a * b;
	case EXPR_DIVIDE:
		return b == 0 ? NAN : a / b;
	default:
		break;
	}
	if (isunordered(a, b))
		return NAN;
	switch (kind) {
	case EXPR_EQUAL:
		return a == b;
	case EXPR_NOT_EQUAL:
		return a != b;
	case EXPR_LESS:
		return a < b;
	case EXPR_LESS_EQUAL:
		return a <= b;
	case EXPR_GREATER:
		return a > b;
	default:
		return a >= b;
	}
}

/* Evaluates a filter, guard or per-packet expression. `variables` may be NULL if it reads none. */
double expr_evaluate_fields(const struct expr *expr, const struct field_source *source,
			    const double variables[VARIABLE_COUNT]);

/* The same, for a packet of which only the flow is known. Its other fields are undefined. */
static inline double expr_evaluate_packet(const struct expr *expr, const struct flow_key *key,
					  const double variables[VARIABLE_COUNT])
{
	return expr_evaluate_fields(expr, &(struct field_source){.key = key}, variables);
}
