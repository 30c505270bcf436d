#include "aggregate/statistic.h"

enum measure_kind function_get_measure(enum aggregate_function function)
{
	switch (function) {
	case FN_COUNT:
		return MEASURE_COUNT;
	case FN_MIN:
		return MEASURE_MIN;
	case FN_MAX:
		return MEASURE_MAX;
	case FN_QUANTILE:
		return MEASURE_SAMPLES;
	default:
		return MEASURE_WIDE_SUM;
	}
}

void statistic_add(const struct statistic *statistic, struct row_table *rows, union cell *cells,
		   double value)
{
	if (statistic->function == FN_QUANTILE) {
		row_table_add_samples(rows, &cells[statistic->value],
				      &(struct sample_block){{sketch_round(value)}, 1});
		return;
	}
	measure_update(statistic->kind, &cells[statistic->value], value);
	if (function_needs_count(statistic->function))
		measure_update(MEASURE_COUNT, &cells[statistic->count], value);
	if (statistic->function == FN_STDDEV)
		measure_update(MEASURE_SQUARES, &cells[statistic->auxiliary], value);
}

void statistic_add_entropy_term(const struct statistic *statistic, union cell *cells, double value)
{
	const double share = value / cells[statistic->value].number;

	measure_update(MEASURE_WIDE_SUM, &cells[statistic->auxiliary], -share * log2(share));
}

/*
 * The count squared, times the variance. The two terms nearly cancel when the values are close,
 * so both are formed in twice a double's precision.
 */
static double compute_scaled_variance(const struct statistic *statistic, const union cell *cells)
{
	const union cell *sum = &cells[statistic->value], *squares = &cells[statistic->auxiliary];
	const double count = cells[statistic->count].number;
	const double sum_low = measure_cell_count(statistic->kind) == 2 ? sum[1].number : 0;
	const double squares_term = count * squares->number, mean_term = sum->number * sum->number;
	const double squares_low =
		fma(count, squares->number, -squares_term) + count * squares[1].number;
	const double mean_low =
		fma(sum->number, sum->number, -mean_term) + 2 * sum->number * sum_low;
	const double difference = (squares_term - mean_term) + (squares_low - mean_low);

	return difference > squares_term * 0x1p-90 ? difference : 0;
}

double statistic_get_value(const struct statistic *statistic, const union cell *cells,
			   uint64_t interval_ns)
{
	const double scale = statistic->in_nanoseconds ? NS_PER_S : 1;
	const union cell *value = &cells[statistic->value];

	if (function_needs_count(statistic->function) && !cells[statistic->count].number)
		return NAN;
	switch (statistic->function) {
	case FN_AVG:
		return value->number / (cells[statistic->count].number * scale);
	case FN_STDDEV:
		return sqrt(compute_scaled_variance(statistic, cells)) /
		       (cells[statistic->count].number * scale);
	case FN_RATE:
		return value->number * 1e6 / ((double)interval_ns / NS_PER_US * scale);
	case FN_QUANTILE:
		return sketch_quantile(value->sketch, statistic->fraction);
	case FN_ENTROPY:
		return value->number > 0 ? cells[statistic->auxiliary].number : NAN;
	default:
		return value->number / scale;
	}
}

/* Repeated samples */

struct sample_counts {
	double pivot;
	double below, total; /* the samples below `pivot`, and all */
};

static bool count_samples(void *user, sketch_sample sample, uint64_t copies)
{
	struct sample_counts *counts = user;

	counts->total += (double)copies;
	counts->below += sketch_sample_get_value(sample) < counts->pivot ? (double)copies : 0;
	return true;
}

static double get_quantile_with(const struct sketch *sketch, double fraction,
				struct repeated_sample repeated)
{
	struct sample_counts counts = {
		.pivot = sketch_sample_get_value(sketch_round(repeated.value))};

	sketch_for_each(sketch, count_samples, &counts);

	double rank = (double)sketch_get_rank(fraction, (uint64_t)(counts.total + repeated.count));

	if (rank > counts.below && rank <= counts.below + repeated.count)
		return counts.pivot;
	rank -= rank > counts.below ? repeated.count : 0;
	return sketch_quantile(sketch, (rank - 0.5) / counts.total);
}

/* By the grouping rule: the entropy between two parts, plus the weighted entropy within each. */
static double get_entropy_with(double weight, double entropy, struct repeated_sample repeated)
{
	const double added_weight = repeated.value * repeated.count, total = weight + added_weight;
	const double share = weight / total, added_share = added_weight / total;

	return added_share * (log2(repeated.count) - log2(added_share)) +
	       (weight > 0 ? share * (entropy - log2(share)) : 0);
}

/* Adds the product of `a` and `b`, with its rounding error, to a sum in two cells. */
static void add_product(union cell *cells, double a, double b)
{
	measure_add_wide(cells, a * b, fma(a, b, -(a * b)));
}

double statistic_get_value_with(const struct statistic *statistic, const union cell *cells,
				uint64_t interval_ns, struct repeated_sample repeated)
{
	enum { VALUE, COUNT = 2, SQUARES, CELL_COUNT = SQUARES + 2 };
	const enum aggregate_function function = statistic->function;
	const double value = repeated.value, square = value * value;
	union cell copy[CELL_COUNT] = {};

	if (function == FN_QUANTILE)
		return get_quantile_with(cells[statistic->value].sketch, statistic->fraction,
					 repeated);
	if (function == FN_ENTROPY)
		return value > 0 ? get_entropy_with(cells[statistic->value].number,
						    cells[statistic->auxiliary].number, repeated)
				 : statistic_get_value(statistic, cells, interval_ns);
	memcpy(&copy[VALUE], &cells[statistic->value],
	       measure_cell_count(statistic->kind) * sizeof(*copy));
	if (function == FN_COUNT)
		copy[VALUE].number += repeated.count;
	else if (statistic->kind == MEASURE_WIDE_SUM)
		add_product(&copy[VALUE], value, repeated.count);
	else
		measure_update(statistic->kind, &copy[VALUE], value);
	if (function_needs_count(function))
		copy[COUNT].number = cells[statistic->count].number + repeated.count;
	if (function == FN_STDDEV) {
		memcpy(&copy[SQUARES], &cells[statistic->auxiliary], 2 * sizeof(*copy));
		add_product(&copy[SQUARES], square, repeated.count);
		add_product(&copy[SQUARES], fma(value, value, -square), repeated.count);
	}
	return statistic_get_value(&(struct statistic){function, statistic->kind, .value = VALUE,
						       .count = COUNT, .auxiliary = SQUARES},
				   copy, interval_ns);
}
