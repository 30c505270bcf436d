/*
 * Evaluates per-packet expressions over the columns of a sample batch, with the semantics of
 * expr_apply. A condition is a pair of row masks, and a number is a column with a mask.
 */
#include "datapath/sample_batch.h"
#include "language/evaluate.h"

struct evaluation {
	struct sample_batch *batch;
	const struct burst *burst;
};

/* A value is undefined if its row is not in `rows`, or if it is NaN. */
struct number_column {
	const double *values;
	uint64_t rows;
};

/* A row with a NaN is in none of these. */
struct order_masks {
	uint64_t less, equal, greater;
};

static const double zero_column[BURST_FRAMES];

static struct condition_masks evaluate_condition(const struct evaluation *evaluation,
						 const struct expr *expr, uint64_t rows);

static CLONED struct order_masks compare_columns(const double *left, const double *right,
						 uint64_t rows)
{
	uint64_t less = 0, equal = 0, greater = 0;

	if (!rows)
		return (struct order_masks){0};
	for (size_t i = get_row_span(rows).first; i < get_row_span(rows).end; i++) {
		less |= (uint64_t)(left[i] < right[i]) << i;
		equal |= (uint64_t)(left[i] == right[i]) << i;
		greater |= (uint64_t)(left[i] > right[i]) << i;
	}
	return (struct order_masks){less & rows, equal & rows, greater & rows};
}

static ALWAYS_INLINE void apply_to_span(enum expr_kind kind, double *result, const double *left,
					const double *right, struct row_span span)
{
	for (size_t i = span.first; i < span.end; i++)
		result[i] = expr_apply(kind, left[i], right[i]);
}

/* `result` may be `left`. A constant `kind` lets each loop vectorise. */
static CLONED void apply_to_columns(enum expr_kind kind, double *result, const double *left,
				    const double *right, struct row_span span)
{
	if (kind == EXPR_ADD)
		apply_to_span(EXPR_ADD, result, left, right, span);
	else if (kind == EXPR_SUBTRACT)
		apply_to_span(EXPR_SUBTRACT, result, left, right, span);
	else if (kind == EXPR_MULTIPLY)
		apply_to_span(EXPR_MULTIPLY, result, left, right, span);
	else
		apply_to_span(kind, result, left, right, span);
}

static bool is_boolean_variable(const struct expr *expr)
{
	return expr->kind == EXPR_VARIABLE && VARS_BOOLEAN >> expr->variable & 1;
}

static bool yields_truth_value(const struct expr *expr)
{
	return is_boolean_variable(expr) || expr->kind == EXPR_IN || expr->kind == EXPR_MATCH ||
	       expr->kind == EXPR_NOT || expr->kind == EXPR_AND || expr->kind == EXPR_OR ||
	       expr->kind >= EXPR_EQUAL;
}

/* The values are in base units, and may be put in `scratch`. `rows` must not be 0. */
static struct number_column evaluate_number(const struct evaluation *evaluation,
					    const struct expr *expr, uint64_t rows,
					    double scratch[restrict BURST_FRAMES])
{
	const struct sample_batch *batch = evaluation->batch;
	const struct row_span span = get_row_span(rows);

	if (yields_truth_value(expr)) {
		const struct condition_masks condition = evaluate_condition(evaluation, expr, rows);

		for (size_t i = span.first; i < span.end; i++)
			scratch[i] = (int)(condition.is_true >> i & 1);
		return (struct number_column){scratch, condition.is_defined};
	}
	if (expr->kind == EXPR_NUMBER) {
		for (size_t i = span.first; i < span.end; i++)
			scratch[i] = expr->number;
		return (struct number_column){scratch, rows};
	}
	if (expr->kind == EXPR_VARIABLE) {
		const double *values = batch->values[expr->variable];

		rows &= batch->var_rows[expr->variable];
		if (!(VARS_DURATION >> expr->variable & 1))
			return (struct number_column){values, rows};
		for (size_t i = span.first; i < span.end; i++)
			scratch[i] = values[i] / NS_PER_S;
		return (struct number_column){scratch, rows};
	}

	double right_scratch[BURST_FRAMES];
	const struct number_column left = evaluate_number(evaluation, expr->left, rows, scratch);
	const struct number_column right =
		expr->right ? evaluate_number(evaluation, expr->right, rows, right_scratch) : left;

	apply_to_columns(expr->kind, scratch, left.values, right.values, span);
	return (struct number_column){scratch, left.rows & right.rows};
}

/* Any other number is true where it is not 0. */
static NOINLINE struct condition_masks evaluate_comparison(const struct evaluation *evaluation,
							   const struct expr *expr, uint64_t rows)
{
	const bool is_comparison = expr->kind >= EXPR_EQUAL;
	const enum expr_kind kind = is_comparison ? expr->kind : EXPR_NOT_EQUAL;
	double scratch[2][BURST_FRAMES];
	const struct number_column left =
		evaluate_number(evaluation, is_comparison ? expr->left : expr, rows, scratch[0]);
	const struct number_column right =
		is_comparison ? evaluate_number(evaluation, expr->right, rows, scratch[1])
			      : (struct number_column){zero_column, rows};
	const struct order_masks order =
		compare_columns(left.values, right.values, left.rows & right.rows);

	return (struct condition_masks){(expr_apply(kind, 0, 1) ? order.less : 0) |
						(expr_apply(kind, 0, 0) ? order.equal : 0) |
						(expr_apply(kind, 1, 0) ? order.greater : 0),
					order.less | order.equal | order.greater};
}

/* Tests a field other than an address against each of a few ranges, in all rows at once. */
static CLONED uint64_t match_burst_field(const struct burst *burst, enum field field,
					 const struct value_set *set, uint64_t rows)
{
	const struct row_span span = get_row_span(rows);
	int64_t values[BURST_FRAMES];
	uint64_t found = 0;

	for (size_t i = span.first; i < span.end; i++)
		values[i] = burst_get_field(burst, i, field);
	for (uint32_t range = 0; range < set->count[IPV4]; range++) {
		const int64_t low = (int64_t)set->ranges[IPV4][range].low;
		const int64_t high = (int64_t)set->ranges[IPV4][range].high;

		for (size_t i = span.first; i < span.end; i++)
			found |= (uint64_t)((values[i] >= low) & (values[i] <= high)) << i;
	}
	return found & rows;
}

static NOINLINE uint64_t find_rows_in_set(const struct evaluation *evaluation,
					  const struct expr *expr, uint64_t rows)
{
	enum { MAX_SCANNED_RANGES = 16 };
	const struct sample_batch *batch = evaluation->batch;
	const bool is_address = is_address_field(expr->field);
	uint64_t found = 0;

	if (!is_address && expr->set->count[IPV4] <= MAX_SCANNED_RANGES &&
	    batch->source == FROM_PACKET)
		return match_burst_field(evaluation->burst, expr->field, expr->set, rows);
	FOR_EACH_BIT (row, rows) {
		const struct flow_key key = sample_batch_get_key(batch, evaluation->burst, row);

		found |= (uint64_t)value_set_contains(expr->set, is_address ? key.family : IPV4,
						      key_get_field(&key, expr->field))
			 << row;
	}
	return found;
}

/* For a field that no flow key has. The rows of a class share a result, unless it depends on an
 * end. */
static NOINLINE struct condition_masks test_class_field(const struct evaluation *evaluation,
							const struct expr *expr, uint64_t rows)
{
	const struct sample_batch *batch = evaluation->batch;
	const struct class_table *classes = batch->class_table;
	struct condition_masks result = {0};

	for (uint64_t tested; rows; rows &= ~tested) {
		const size_t row = __builtin_ctzll(rows);
		const struct flow_class *class = batch->classes[row];
		const struct flow_key key = sample_batch_get_key(batch, evaluation->burst, row);
		const struct attribute_values attributes = {
			&classes->core_plan->plan->attributes,
			class_get_attributes(classes, class_get_index(classes, class))};
		const struct field_source source = {
			&key,
			class_find_fields(classes, classes->base + class_get_index(classes, class)),
			classes->core_plan->plan->host_name, attribute_values_find,
			.attribute_context = &attributes};
		const double value = expr_evaluate_fields(expr, &source, NULL);

		tested = expr->fields & ROLE_FIELDS
				 ? UINT64_C(1) << row
				 : find_pointer_rows(batch->classes, class, rows);
		result.is_true |= value_is_true(value) ? tested : 0;
		result.is_defined |= isnan(value) ? 0 : tested;
	}
	return result;
}

static struct condition_masks negate_condition(struct condition_masks condition, bool should_negate)
{
	condition.is_true ^= should_negate ? condition.is_defined : 0;
	return condition;
}

static struct condition_masks compute_condition(const struct evaluation *evaluation,
						const struct expr *expr, uint64_t rows)
{
	if (expr->kind == EXPR_MATCH || (expr->kind == EXPR_IN && expr->field >= PACKET_FIELDS))
		return test_class_field(evaluation, expr, rows);
	if (expr->kind == EXPR_IN)
		return (struct condition_masks){find_rows_in_set(evaluation, expr, rows), rows};
	if (expr->kind == EXPR_NOT)
		return negate_condition(evaluate_condition(evaluation, expr->left, rows), true);
	if (expr->kind != EXPR_AND && expr->kind != EXPR_OR)
		return evaluate_comparison(evaluation, expr, rows);

	/* `a and b` is `not (not a or not b)`. The rows that `left` decides skip `right`. */
	const bool is_and = expr->kind == EXPR_AND;
	const struct condition_masks left =
		negate_condition(evaluate_condition(evaluation, expr->left, rows), is_and);
	const struct condition_masks right = negate_condition(
		evaluate_condition(evaluation, expr->right, rows & ~left.is_true), is_and);
	const uint64_t is_true = left.is_true | right.is_true;

	return negate_condition(
		(struct condition_masks){is_true, is_true | (left.is_defined & right.is_defined)},
		is_and);
}

/* The result has no bits outside `rows`. */
static struct condition_masks evaluate_condition(const struct evaluation *evaluation,
						 const struct expr *expr, uint64_t rows)
{
	struct sample_batch *batch = evaluation->batch;

	if (is_boolean_variable(expr))
		return (struct condition_masks){rows & batch->var_rows[expr->variable],
						rows & batch->var_rows[VAR_VOLUME]};

	/* The hash is keyed with a secret, so that no event can be written to collide. */
	const size_t slot = expr->hash % CONDITION_CACHE_SIZE;
	struct cached_condition entry = batch->cache[slot];

	if (!(batch->cached_mask >> slot & 1) || entry.hash != expr->hash)
		entry = (struct cached_condition){.hash = expr->hash};
	if (rows & ~entry.rows) {
		const struct condition_masks added =
			compute_condition(evaluation, expr, rows & ~entry.rows);

		entry.rows |= rows;
		entry.result.is_true |= added.is_true;
		entry.result.is_defined |= added.is_defined;
		batch->cache[slot] = entry;
		batch->cached_mask |= UINT64_C(1) << slot;
	}
	return (struct condition_masks){rows & entry.result.is_true,
					rows & entry.result.is_defined};
}

struct op_updates sample_batch_evaluate(struct sample_batch *batch, const struct burst *burst,
					const struct measure *measure, uint64_t rows,
					double scratch[BURST_FRAMES])
{
	const struct evaluation evaluation = {batch, burst};

	if (measure->guard)
		rows = evaluate_condition(&evaluation, measure->guard, rows).is_true;
	if (!rows || !measure->value)
		return (struct op_updates){MEASURE_COUNT, rows, zero_column};
	if (measure->kind <= MEASURE_SUM && yields_truth_value(measure->value)) {
		const struct condition_masks condition =
			evaluate_condition(&evaluation, measure->value, rows);

		rows = measure->kind == MEASURE_SUM ? condition.is_true : condition.is_defined;
		return (struct op_updates){MEASURE_COUNT, rows, zero_column};
	}

	const struct number_column number =
		evaluate_number(&evaluation, measure->value, rows, scratch);

	rows = compare_columns(number.values, number.values, number.rows).equal;
	if (!measure->in_nanoseconds)
		return (struct op_updates){measure->kind, rows, number.values};
	FOR_EACH_BIT (row, rows) {
		const double time_ns = number.values[row] * NS_PER_S;

		scratch[row] = measure->is_integer ? nearbyint(time_ns) : time_ns;
	}
	return (struct op_updates){measure->kind, rows, scratch};
}
