/*
 * Maps an aggregate function such as `avg`, over packets or subgroups, to the cells of a row and
 * back to a value. A statistic is immutable; the caller owns the cells.
 */
#pragma once

#include "aggregate/row_table.h"

struct statistic {
	enum aggregate_function function;
	enum measure_kind kind; /* of the measure at `value` */
	bool in_nanoseconds;
	/* Cell indexes. The last two are only for the functions that need them. */
	uint32_t value, count, auxiliary;
	double fraction; /* of FN_QUANTILE */
};

/* The kind of the function's main measure, if its samples may have fractions. */
enum measure_kind function_get_measure(enum aggregate_function function);

static inline bool function_needs_count(enum aggregate_function function)
{
	return function == FN_AVG || function == FN_STDDEV;
}

/* `auxiliary` is the sum of squares for FN_STDDEV, and the sum of -p log p for FN_ENTROPY. */
static inline bool function_needs_auxiliary(enum aggregate_function function)
{
	return function == FN_STDDEV || function == FN_ENTROPY;
}

/* Adds a subgroup's defined value to `cells`, which belong to one of `rows`. */
void statistic_add(const struct statistic *statistic, struct row_table *rows, union cell *cells,
		   double value);
/* The second pass of FN_ENTROPY: call it for each value, after statistic_add for all. */
void statistic_add_entropy_term(const struct statistic *statistic, union cell *cells, double value);

double statistic_get_value(const struct statistic *statistic, const union cell *cells,
			   uint64_t interval_ns);

/* Samples that are in no cell: `count` times the defined `value`. */
struct repeated_sample {
	double value, count;
};

/* As statistic_get_value, for a statistic of subgroups that also has the `repeated` ones. */
double statistic_get_value_with(const struct statistic *statistic, const union cell *cells,
				uint64_t interval_ns, struct repeated_sample repeated);
/* Whether the value is just the number in the cell `value`. */
static inline bool statistic_is_plain(const struct statistic *statistic)
{
	return statistic->function <= FN_MAX && !statistic->in_nanoseconds;
}
