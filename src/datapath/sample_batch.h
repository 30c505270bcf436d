/*
 * The samples that packets, or their ACKs, give to their flows, as one column per variable. Every
 * packet path appends here, and a flush applies each op to all rows at once. So a layout is read
 * and an expression is interpreted once per burst, not once per packet. Part of a core.
 *
 * A row points to its flow and its class, and takes the flow's progress as it is at the flush. So
 * flush before a tick ends, a class is invalidated, or a flow with a row is reset or replaced.
 */
#pragma once

#include "datapath/burst.h"
#include "datapath/class_table.h"

/* A condition over the rows of a batch, in three-valued logic. */
struct condition_masks {
	uint64_t is_true, is_defined;
};

struct cached_condition {
	uint64_t hash; /* of its expression */
	uint64_t rows; /* for which `result` is valid */
	struct condition_masks result;
};

enum { CONDITION_CACHE_SIZE = 64 };

/* A row is the index of its packet in the burst, except for an ACK from another core. */
struct sample_batch {
	uint64_t rows;
	uint64_t key_rows; /* from another core, so their flow keys are in `keys` */
	enum measure_source source;
	const struct class_table *class_table;
	/* The rows in which a boolean variable is true, or a numeric one is defined. */
	uint64_t var_rows[VARIABLE_COUNT];
	alignas(CACHE_LINE) struct flow *flows[BURST_FRAMES];
	struct flow_class *classes[BURST_FRAMES];
	/*
	 * The flow accumulators that counted a packet. Its samples must go there too, since the
	 * host skips an accumulator that has no count.
	 */
	struct accumulator *counted[ACCUM_KINDS][BURST_FRAMES];
	bool lacks_accums; /* one of those is NULL, since its ring was full */
	const struct class_layout *layouts[BURST_FRAMES]; /* scratch, for a flush */
	double values[VARIABLE_COUNT][BURST_FRAMES];	  /* times are in ns */

	/* Shares conditions between ops during one flush. */
	uint64_t cached_mask; /* the valid entries of `cache` */
	struct cached_condition cache[CONDITION_CACHE_SIZE];
	struct flow_key keys[BURST_FRAMES];
};

/* Sets the bit of `row` for each variable in `var_mask`. */
static ALWAYS_INLINE void sample_batch_set_variables(struct sample_batch *batch, size_t row,
						     uint32_t var_mask)
{
	FOR_EACH_BIT (variable, var_mask)
		batch->var_rows[variable] |= UINT64_C(1) << row;
}

static ALWAYS_INLINE void sample_batch_set_value(struct sample_batch *batch, size_t row,
						 enum packet_variable variable, int64_t value)
{
	batch->var_rows[variable] |= UINT64_C(1) << row;
	batch->values[variable][row] = (double)value;
}

static ALWAYS_INLINE void sample_batch_add_row(struct sample_batch *batch, size_t row,
					       struct flow_class *class, struct flow *flow)
{
	batch->rows |= UINT64_C(1) << row;
	batch->flows[row] = flow;
	batch->classes[row] = class;
}

/* Whether a sample for `op` may wait for a flush, by which time its flow's state has changed. */
static inline bool sample_batch_supports_op(const struct measure_op *op)
{
	return op->kind == MEASURE_LATEST
		       ? !op->measure->guard
		       : op->sources == FROM_ACK || !(op->read_mask & VAR_BIT(RWND));
}

/* The rows from `first` to `end` cover a mask in whole vectors. */
struct row_span {
	size_t first, end;
};

/* `rows` must not be 0. */
static ALWAYS_INLINE struct row_span get_row_span(uint64_t rows)
{
	enum { STEP = 8 };

	return (struct row_span){__builtin_ctzll(rows) & -STEP,
				 (BURST_FRAMES - __builtin_clzll(rows) + STEP - 1) & -STEP};
}

/* The rows of `rows` in which a column of pointers has `pointer`. */
static ALWAYS_INLINE uint64_t find_pointer_rows(const void *column, const void *pointer,
						uint64_t rows)
{
	typedef uintptr_t address __attribute__((may_alias));
	const struct row_span span = get_row_span(rows);
	uint64_t found = 0;

	for (size_t i = span.first; i < span.end; i++)
		found |= (uint64_t)(((const address *)column)[i] == (uintptr_t)pointer) << i;
	return found & rows;
}

/* sample_expr.c */

/* The updates that an op makes: `kind` for each of `rows`, with `values` in the measure's scale. */
struct op_updates {
	enum measure_kind kind;
	uint64_t rows;
	const double *values; /* by row; not read for MEASURE_COUNT */
};

/* Evaluates the guard and value of `measure` for `rows`. The values may be put in `scratch`. */
struct op_updates sample_batch_evaluate(struct sample_batch *batch, const struct burst *burst,
					const struct measure *measure, uint64_t rows,
					double scratch[BURST_FRAMES]);

static ALWAYS_INLINE struct flow_key sample_batch_get_key(const struct sample_batch *batch,
							  const struct burst *burst, size_t row)
{
	struct flow_key key;

	if (UNLIKELY(batch->key_rows >> row & 1))
		return batch->keys[row];
	if (batch->source == FROM_ACK)
		return burst_get_acked_key(burst, row);
	burst_get_key(&key, burst, row);
	return key;
}
