#include "aggregate/instructions.h"

#include "language/evaluate.h"

static void run_operator(enum expr_kind operation, double *restrict out, const double *left,
			 const double *right, uint32_t from, uint32_t to)
{
/* A loop for each operator, so that the choice is not made again for each group. */
#define APPLY(kind)                                                   \
	case kind:                                                    \
		for (uint32_t i = from; i < to; i++)                  \
			out[i] = expr_apply(kind, left[i], right[i]); \
		break

	switch (operation) {
		APPLY(EXPR_NOT);
		APPLY(EXPR_NEGATE);
		APPLY(EXPR_ABS);
		APPLY(EXPR_AND);
		APPLY(EXPR_OR);
		APPLY(EXPR_ADD);
		APPLY(EXPR_SUBTRACT);
		APPLY(EXPR_MULTIPLY);
		APPLY(EXPR_DIVIDE);
		APPLY(EXPR_EQUAL);
		APPLY(EXPR_NOT_EQUAL);
		APPLY(EXPR_LESS);
		APPLY(EXPR_LESS_EQUAL);
		APPLY(EXPR_GREATER);
		APPLY(EXPR_GREATER_EQUAL);
	default:
		break;
	}
#undef APPLY
}

static void run_statistic(const struct statistic *statistic, double *restrict out,
			  const struct eval_batch *batch, uint32_t from, uint32_t to)
{
	if (statistic_is_plain(statistic))
		for (uint32_t i = from; i < to; i++)
			out[i] = batch->cells[i][statistic->value].number;
	else
		for (uint32_t i = from; i < to; i++)
			out[i] = statistic_get_value(statistic, batch->cells[i], batch->every_ns);
}

static void run_slice_statistic(const struct instruction *insn, double *restrict out,
				const struct eval_batch *batch, uint32_t from, uint32_t to)
{
	const uint64_t slice_count = (batch->start_ns + batch->every_ns - 1) / insn->slice_ns -
				     batch->start_ns / insn->slice_ns + 1;
	const double *active_counts = eval_batch_values(batch, insn->left);
	const double *subgroup_counts = eval_batch_values(batch, insn->right);

	for (uint32_t i = from; i < to; i++) {
		const struct repeated_sample empty = {
			insn->number, subgroup_counts[i] * (double)slice_count - active_counts[i]};

		out[i] = empty.count > 0
				 ? statistic_get_value_with(&insn->statistic, batch->cells[i],
							    batch->every_ns, empty)
				 : statistic_get_value(&insn->statistic, batch->cells[i],
						       batch->every_ns);
	}
}

static inline double update_ewma(double old, double value, double weight)
{
	return isnan(value) ? old : isnan(old) ? value : old + weight * (value - old);
}

/* Bit patterns can be compared without a branch for NaN. */
static inline uint64_t get_bits(double value)
{
	uint64_t bits;

	memcpy(&bits, &value, sizeof(bits));
	return bits;
}

static struct group_gaps get_gaps(const struct instruction *insn, const struct eval_batch *batch,
				  uint32_t index)
{
	struct group_gaps gaps = batch->gaps[index];

	if (insn->reads_overall) {
		gaps.flags |= batch->overall_gaps.flags;
		gaps.unknown_lags |= batch->overall_gaps.unknown_lags;
	}
	return gaps;
}

static void run_stateful(const struct instruction *insn, double *restrict out,
			 struct eval_batch *batch, uint32_t from, uint32_t to)
{
	const double *input =
		insn->kind == INSN_STATE ? NULL : eval_batch_values(batch, insn->left);
	uint64_t changed = 0;

	for (uint32_t i = from; i < to; i++) {
		double scratch = NAN;
		double *cell = batch->history[i] ? &batch->history[i][insn->history_cell].number
						 : &scratch;
		const double old = *cell;

		if (!input) {
			const double latest = batch->cells[i][insn->left].number;

			*cell = isnan(latest) ? old : latest;
		} else if (insn->kind == INSN_PREV) {
			*cell = input[i];
		} else {
			const uint8_t flags = batch->has_gaps ? get_gaps(insn, batch, i).flags : 0;

			/* A window that lacks packets would lower the average for long after. */
			*cell = flags & GROUP_HOSTS_CHANGED ? NAN
				: flags ? old
					: update_ewma(old, input[i], insn->number);
		}
		out[i] = input ? old : *cell;
		changed |= get_bits(old) ^ get_bits(*cell);
	}
	batch->changed |= changed != 0;
}

void instructions_run(const struct group_level *level, uint32_t first, uint32_t end,
		      struct eval_batch *batch, uint32_t from, uint32_t to)
{
	for (uint32_t index = first; index < end; index++) {
		const struct instruction *insn = &level->insns.items[index];
		double *out = eval_batch_values(batch, index);

		if (insn->kind == INSN_OPERATOR) {
			run_operator(insn->operation, out, eval_batch_values(batch, insn->left),
				     eval_batch_values(batch, insn->right), from, to);
		} else if (insn->slice_ns) {
			run_slice_statistic(insn, out, batch, from, to);
		} else if (insn->kind == INSN_STATISTIC) {
			run_statistic(&insn->statistic, out, batch, from, to);
		} else if (insn->kind >= INSN_STATE) {
			run_stateful(insn, out, batch, from, to);
		} else {
			const double number = insn->kind == INSN_NUMBER
						      ? insn->number
						      : batch->overall[insn->left];

			for (uint32_t i = from; i < to; i++)
				out[i] = number;
		}
		if (!UNLIKELY(batch->has_gaps && insn->lag_mask))
			continue;
		for (uint32_t i = from; i < to; i++)
			if (get_gaps(insn, batch, i).unknown_lags & insn->lag_mask)
				out[i] = NAN;
	}
}

void instructions_shift_window(const struct group_level *level, uint32_t end,
			       struct eval_batch *batch, bool repeats)
{
	const struct instruction *insns = level->insns.items;

	/* A statistic precedes its `prev`, so this reads each before replacing it. */
	for (uint32_t index = end; index-- > 0;) {
		double *out = eval_batch_values(batch, index);

		for (uint32_t i = 0; i < batch->count; i++)
			if (insns[index].kind == INSN_PREV)
				out[i] = eval_batch_values(batch, insns[index].left)[i];
			else if (insns[index].kind == INSN_STATISTIC && !repeats)
				out[i] = NAN;
	}
	for (uint32_t index = 0; index < end; index++)
		if (insns[index].kind == INSN_OPERATOR)
			instructions_run(level, index, index + 1, batch, 0, batch->count);
}
