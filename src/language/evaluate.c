#include "language/evaluate.h"

#include "language/patterns.h"

static double evaluate_match(const struct expr *expr, const struct field_source *source)
{
	const bool is_attribute = expr->field == FIELD_ATTRIBUTE;

	if (is_attribute ? !source->find_attribute : expr->field != FIELD_HOST && !source->fields)
		return NAN;

	const struct symbol *value =
		is_attribute ? source->find_attribute(source, expr->patterns->attribute) : NULL;
	const char *text = value ? value->text : field_source_get_text(source, expr->field);

	if (!expr->patterns->count)
		return !text;
	return text ? (double)pattern_set_matches(expr->patterns, text) : NAN;
}

static double evaluate_test(const struct expr *expr, const struct field_source *source)
{
	if (expr->kind == EXPR_MATCH)
		return evaluate_match(expr, source);

	const struct field_value value = field_source_get_value(source, expr->field);

	return value.is_defined ? (double)value_set_contains(expr->set, value.family, value.number)
				: NAN;
}

double expr_evaluate_fields(const struct expr *expr, const struct field_source *source,
			    const double variables[VARIABLE_COUNT])
{
	if (expr->kind == EXPR_NUMBER)
		return expr->number;
	if (expr->kind == EXPR_VARIABLE)
		return variables[expr->variable];
	if (expr->kind == EXPR_IN || expr->kind == EXPR_MATCH)
		return evaluate_test(expr, source);

	const double left = expr_evaluate_fields(expr->left, source, variables);
	if (expr->kind == EXPR_AND && left == 0)
		return 0;
	if (expr->kind == EXPR_OR && value_is_true(left))
		return 1;
	return expr_apply(expr->kind, left,
			  expr->right ? expr_evaluate_fields(expr->right, source, variables) : 0);
}
