/* The state that tuning.c collects and tuning_report.c presents. */
#pragma once

#include "aggregate/sketch.h"
#include "app/run/tuning.h"
#include "util/arena.h"

enum { MAX_TUNED_COMPARISONS = 8 };

/* A group in one window, which fires under some threshold. */
struct tuning_sample {
	double score; /* the value times `sign`; infinite if it fires under every threshold */
	uint64_t window_index, group_hash;
};

/* A comparison of `when`, rearranged as `value OPERATOR threshold`. */
struct tuned_comparison {
	const struct expr *source; /* the node of `when`; NULL if there is no such comparison */
	const struct expr *value;
	enum expr_kind operation;
	double threshold; /* as written; NaN without `source` */
	double sign;	  /* 1 if high values fire, and -1 if low ones do */
	bool is_adjustable;

	/* The distribution of the finite values */
	struct sketch *sketch;
	uint64_t value_count;
	double min, max, min_positive;
	struct buffer extreme_group; /* as text; the first with the highest score */
	uint64_t extreme_ns;

	/* Every sample with a score above `floor`, in the order of the firings */
	VECTOR(struct tuning_sample) samples;
	double floor;
};

struct tuning {
	const struct event_def *event, *report;
	struct tuned_comparison comparisons[MAX_TUNED_COMPARISONS];
	size_t comparison_count;
	struct arena arena; /* of the rearranged values */
	struct sketch_pool sketches;
	struct buffer group_text; /* scratch */
	uint64_t from_ns, until_ns, partial_count;
	bool is_out_of_memory;
};

static inline bool tuned_comparison_passes(const struct tuned_comparison *comparison, double score,
					   double threshold)
{
	return comparison->operation == EXPR_GREATER || comparison->operation == EXPR_LESS
		       ? score > comparison->sign * threshold
		       : score >= comparison->sign * threshold;
}
