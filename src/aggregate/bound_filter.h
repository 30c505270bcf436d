/*
 * A group that cannot fire needs no row. Given all the unmerged rows of a window, the filter adds
 * up their progress towards the schema's bounds by a hash of their group. A bucket holds an upper
 * bound for each of its groups, so the rows of a bucket that stays below 1 can be omitted.
 *
 * A row with progress costs a hash, in memory that stays in the cache. One thread at a time.
 */
#pragma once

#include "aggregate/row_table.h"
#include "util/vector.h"

/* Rows that have at least the keys and measures of some schema, in any order and with repeats. */
struct unmerged_rows {
	const struct row_table *table;
	const uint32_t *from; /* for each of that schema's cells, the index of the rows' */
};

/* Scales the progress of each row, for a host that has only a share of some groups' bounds. */
struct row_weights {
	const uint8_t *classes; /* for each row, its index in `factors` */
	const double *factors;	/* infinity passes a row even if it has no progress */
};

/* All zeros is valid. */
struct bound_filter {
	VECTOR(uint32_t) passed; /* the indexes of the rows that are needed, in order */
	VECTOR(double) buckets;
};

/* Sets filter->passed. `weights` may be NULL. Returns false when memory runs out. */
bool bound_filter_run(struct bound_filter *filter, const struct row_schema *schema,
		      struct unmerged_rows rows, const struct row_weights *weights);
/* After a run: an upper bound, below 1, for the progress of each omitted group. */
double bound_filter_get_peak(const struct bound_filter *filter);
void bound_filter_free(struct bound_filter *filter);

/*
 * For an event with subgroups, returns a table with all rows of each group that may fire: `rows`,
 * or copies in `kept`. Those share the sketches of `rows` and have no index; free `kept->bytes`.
 */
const struct row_table *bound_filter_copy_rows(const struct row_table *rows,
					       struct row_table *kept);
