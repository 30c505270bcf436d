/* Finds the comparisons to tune, and collects their values. */
#include <errno.h>

#include "app/output/format.h"
#include "app/run/tuning_state.h"
#include "language/evaluate.h"
#include "language/query.h"

enum { MAX_SAMPLES = 1 << 20, MEDIAN_PROBES = 255, SKETCH_BYTES = 16 << 20 };

/* Comparisons */

static enum expr_kind mirror_operation(enum expr_kind operation)
{
	switch (operation) {
	case EXPR_LESS:
		return EXPR_GREATER;
	case EXPR_LESS_EQUAL:
		return EXPR_GREATER_EQUAL;
	case EXPR_GREATER:
		return EXPR_LESS;
	case EXPR_GREATER_EQUAL:
		return EXPR_LESS_EQUAL;
	default:
		return operation;
	}
}

static bool can_be_negative(const struct expr *expr)
{
	if (!expr || expr->kind == EXPR_ABS)
		return false;
	return expr->kind == EXPR_NEGATE || expr->kind == EXPR_SUBTRACT ||
	       (expr->kind == EXPR_NUMBER && expr->number < 0) || can_be_negative(expr->left) ||
	       can_be_negative(expr->right);
}

/* Returns the operand through which a constant of `expr` can be isolated, or NULL. */
static const struct expr *find_constant_operand(const struct expr *expr)
{
	const struct expr *const operands[] = {expr->right, expr->left}, *found = NULL;

	if (expr->kind != EXPR_ADD && expr->kind != EXPR_SUBTRACT && expr->kind != EXPR_MULTIPLY)
		return NULL;
	for (size_t i = 0; i < ARRAY_SIZE(operands); i++) {
		if (expr->kind == EXPR_MULTIPLY && can_be_negative(operands[1 - i]))
			continue;
		if (operands[i]->kind == EXPR_NUMBER)
			return operands[i];
		if (!found && find_constant_operand(operands[i]))
			found = operands[i];
	}
	return found;
}

/* Returns `left` when memory runs out. */
static const struct expr *make_operation(struct tuning *tuning, enum expr_kind kind,
					 const struct expr *left, const struct expr *right)
{
	struct expr node = {.kind = kind, .unit = left->unit, .left = left, .right = right};

	if (kind == EXPR_DIVIDE)
		node.unit = (struct value_unit){(int8_t)(left->unit.bytes - right->unit.bytes),
						(int8_t)(left->unit.packets - right->unit.packets),
						(int8_t)(left->unit.seconds - right->unit.seconds)};

	const struct expr *copy = arena_copy(&tuning->arena, &node, sizeof(node));

	tuning->is_out_of_memory |= !copy;
	return copy ?: left;
}

/* Rearranges `value OPERATOR bound` until the bound is a constant: `a > 3 * b` is `a / b > 3`. */
static void isolate_threshold(struct tuning *tuning, struct tuned_comparison *comparison,
			      const struct expr *bound)
{
	for (const struct expr *inner; (inner = find_constant_operand(bound)); bound = inner) {
		const struct expr *other = inner == bound->right ? bound->left : bound->right;
		const struct expr *value = comparison->value;

		if (bound->kind == EXPR_SUBTRACT && inner == bound->right) {
			comparison->value = make_operation(tuning, EXPR_SUBTRACT, other, value);
			comparison->operation = mirror_operation(comparison->operation);
		} else {
			comparison->value =
				make_operation(tuning,
					       bound->kind == EXPR_MULTIPLY ? EXPR_DIVIDE
					       : bound->kind == EXPR_ADD    ? EXPR_SUBTRACT
									    : EXPR_ADD,
					       value, other);
		}
	}
	comparison->threshold = bound->kind == EXPR_NUMBER ? bound->number : 0;
	if (bound->kind != EXPR_NUMBER)
		comparison->value = make_operation(tuning, EXPR_SUBTRACT, comparison->value, bound);
}

static void add_comparison(struct tuning *tuning, struct tuned_comparison comparison)
{
	comparison.sign =
		comparison.operation == EXPR_LESS || comparison.operation == EXPR_LESS_EQUAL ? -1
											     : 1;
	comparison.min = comparison.min_positive = INFINITY;
	comparison.max = comparison.floor = -INFINITY;
	tuning->comparisons[tuning->comparison_count++] = comparison;
}

/* Visits only the operands of `and` and `or`, in which a weaker comparison fires more often. */
static void find_comparisons(struct tuning *tuning, const struct expr *expr)
{
	if (expr->kind == EXPR_AND || expr->kind == EXPR_OR) {
		find_comparisons(tuning, expr->left);
		return find_comparisons(tuning, expr->right);
	}
	if (expr->kind < EXPR_EQUAL || expr->kind > EXPR_GREATER_EQUAL ||
	    tuning->comparison_count == MAX_TUNED_COMPARISONS)
		return;

	const bool is_mirrored =
		expr->left->kind == EXPR_NUMBER ||
		(expr->right->kind != EXPR_NUMBER && !find_constant_operand(expr->right) &&
		 find_constant_operand(expr->left));
	struct tuned_comparison comparison = {
		.source = expr,
		.value = is_mirrored ? expr->right : expr->left,
		.operation = is_mirrored ? mirror_operation(expr->kind) : expr->kind,
		.is_adjustable = expr->kind != EXPR_EQUAL && expr->kind != EXPR_NOT_EQUAL};

	isolate_threshold(tuning, &comparison, is_mirrored ? expr->left : expr->right);
	add_comparison(tuning, comparison);
}

int tuning_new(const struct event_def *event, struct tuning **result, struct trumpet_error *error)
{
	if (event->is_template)
		return error_set(error, EINVAL,
				 "`%s` is a template, which has no values until it is installed",
				 event->name);

	struct tuning *tuning = calloc(1, sizeof(*tuning));

	if (!tuning)
		return error_no_memory(error);
	tuning->event = event_ref(event);
	tuning->sketches.limit = SKETCH_BYTES;
	if (event->when)
		find_comparisons(tuning, event->when);
	/* A report's first value gets candidates for a `when` that it does not have yet. */
	if (!tuning->comparison_count && event->value_count)
		add_comparison(tuning, (struct tuned_comparison){.value = event->values[0],
								 .operation = EXPR_GREATER,
								 .threshold = NAN,
								 .is_adjustable = !event->when});

	const int rc = tuning->is_out_of_memory ? error_no_memory(error)
		       : tuning->comparison_count
			       ? query_derive_report(event, &tuning->report, error)
			       : error_set(error, EINVAL, "`%s` has no value to tune", event->name);

	if (rc)
		tuning_free(tuning);
	*result = rc ? NULL : tuning;
	return rc;
}

void tuning_free(struct tuning *tuning)
{
	if (!tuning)
		return;
	for (size_t i = 0; i < tuning->comparison_count; i++) {
		VECTOR_FREE(&tuning->comparisons[i].samples);
		buffer_free(&tuning->comparisons[i].extreme_group);
	}
	if (tuning->report)
		event_unref(tuning->report);
	event_unref(tuning->event);
	sketch_pool_free(&tuning->sketches);
	buffer_free(&tuning->group_text);
	arena_free(&tuning->arena);
	free(tuning);
}

const struct event_def *tuning_get_report_event(const struct tuning *tuning)
{
	return tuning->report;
}

/* Samples */

struct group_values {
	const struct event_def *event;
	const double *values;
	const struct expr *overridden; /* a node that evaluates to `override`, or NULL */
	double override;
};

static double evaluate(const struct group_values *group, const struct expr *expr)
{
	if (expr == group->overridden)
		return group->override;
	if (expr->kind == EXPR_NUMBER)
		return expr->number;
	if (expr_is_operator(expr))
		return expr_apply(expr->kind, evaluate(group, expr->left),
				  expr->right ? evaluate(group, expr->right) : 0);

	const int index = event_find_value(group->event, expr);

	return index < 0 ? NAN : group->values[index];
}

/* Whether the group fires if `overridden`, which may be NULL, has the truth value `override`. */
static bool is_firing(struct group_values group, const struct expr *overridden, bool override)
{
	group.overridden = overridden;
	group.override = override;
	return value_is_true(evaluate(&group, group.event->when));
}

/* Returns -INFINITY for a group that fires under no threshold. */
static double compute_score(const struct tuned_comparison *comparison, struct group_values group,
			    double value)
{
	if (!group.event->when)
		return isfinite(value) ? value : -INFINITY;
	/* A value is also undefined if its threshold was multiplied by 0. */
	if (!comparison->is_adjustable || !isfinite(value))
		return is_firing(group, NULL, false) ? INFINITY : -INFINITY;
	if (!is_firing(group, comparison->source, true))
		return -INFINITY;
	return is_firing(group, comparison->source, false) ? INFINITY : comparison->sign * value;
}

static int compare_doubles(const void *a, const void *b)
{
	return COMPARE(*(const double *)a, *(const double *)b);
}

/* Raises the floor to about the median score, and removes the samples up to it. */
static void prune_samples(struct tuned_comparison *comparison)
{
	double probes[MEDIAN_PROBES];
	size_t kept_count = 0;

	for (size_t i = 0; i < MEDIAN_PROBES; i++)
		probes[i] = comparison->samples.items[hash_pair(i, 0) % comparison->samples.count]
				    .score;
	qsort(probes, MEDIAN_PROBES, sizeof(*probes), compare_doubles);
	comparison->floor = probes[MEDIAN_PROBES / 2];
	VECTOR_FOR_EACH (sample, &comparison->samples)
		if (sample->score > comparison->floor)
			comparison->samples.items[kept_count++] = *sample;
	comparison->samples.count = kept_count;
}

static void add_to_distribution(struct tuning *tuning, struct tuned_comparison *comparison,
				const struct trumpet_firing *firing, double value)
{
	if (comparison->sign > 0 ? value > comparison->max : value < comparison->min) {
		buffer_clear(&comparison->extreme_group);
		format_firing_group(&comparison->extreme_group, firing);
		comparison->extreme_ns = firing->start_ns;
	}
	comparison->min = fmin(comparison->min, value);
	comparison->max = fmax(comparison->max, value);
	if (value > 0)
		comparison->min_positive = fmin(comparison->min_positive, value);
	comparison->value_count++;
	tuning->is_out_of_memory |=
		!sketch_add_copies(&tuning->sketches, &comparison->sketch, sketch_round(value), 1);
}

static uint64_t hash_group(struct tuning *tuning, const struct trumpet_firing *firing)
{
	buffer_clear(&tuning->group_text);
	format_firing_group(&tuning->group_text, firing);
	return hash_string(buffer_cstr(&tuning->group_text));
}

void tuning_add_firing(struct tuning *tuning, const struct trumpet_firing *firing)
{
	const struct group_values group = {.event = tuning->event, .values = firing->values};
	const uint64_t every_ns = tuning->event->every_ns;
	uint64_t group_hash = 0;

	if (!tuning->until_ns)
		tuning->from_ns = firing->start_ns;
	tuning->until_ns =
		max_u64(tuning->until_ns, firing->start_ns + firing->interval_ms * NS_PER_MS);
	tuning->partial_count += firing->partial;
	for (size_t i = 0; i < tuning->comparison_count; i++) {
		struct tuned_comparison *comparison = &tuning->comparisons[i];
		const double value = comparison->source ? evaluate(&group, comparison->value)
							: firing->values[0];
		const double score = compute_score(comparison, group, value);

		if (isfinite(value))
			add_to_distribution(tuning, comparison, firing, value);
		if (comparison->samples.count >= MAX_SAMPLES / tuning->comparison_count)
			prune_samples(comparison);
		if (score <= comparison->floor)
			continue;
		group_hash = group_hash ?: hash_group(tuning, firing);
		tuning->is_out_of_memory |= !VECTOR_PUSH(
			&comparison->samples,
			(struct tuning_sample){score, firing->start_ns / every_ns, group_hash});
	}
}
