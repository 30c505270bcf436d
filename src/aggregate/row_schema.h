/*
 * The measures that an event needs, and the layout of its rows. A schema holds a reference to its
 * event and is immutable, so any thread may read it. Creating one compiles the event.
 */
#pragma once

#include "aggregate/measure.h"
#include "util/arena.h"

enum { MAX_LAG = 63 };

/* Passed if the row's `cell` (a COUNT, SUM or MAX) exceeds `bound`, or equals it if `inclusive`. */
struct threshold {
	uint32_t cell;
	enum measure_kind kind;
	bool inclusive;
	double bound; /* in the cell's own scale */
};

static ALWAYS_INLINE bool threshold_is_passed(const struct threshold *threshold, double value)
{
	return value >= threshold->bound && (threshold->inclusive || value > threshold->bound);
}

/* The first two add up over a group's rows. For the others, one row must pass alone. */
enum bound_kind {
	BOUND_SUM,     /* the sum of `cell` reaches `limit`, which is positive */
	BOUND_ROWS,    /* the number of rows does */
	BOUND_ABOVE,   /* `cell` is above `limit` */
	BOUND_BELOW,   /* or below it */
	BOUND_AVERAGE, /* `cell` is above `limit` times `count_cell` */
};

/* A test of a group's rows that holds whether or not they have been merged. */
struct group_bound {
	enum bound_kind kind;
	uint32_t cell, count_cell;
	double limit;
};

struct row_schema {
	const struct event_def *event; /* holds a reference */

	/* The event's keys with those of all its subgroups: one row for each value of these. */
	struct key_set keys;
	struct flow_key masks[FAMILIES];
	bool keyed;	     /* the keys have a packet field; if not, a host has at most one row */
	bool reads_flow_key; /* the flows of one class may belong to different rows */

	/*
	 * The first `presence_count` measures are counts, and a row exists once one of them is not
	 * 0. Measure 0 counts the packets that pass the event's guard.
	 */
	const struct measure *measures;
	uint32_t measure_count, presence_count, cell_count;
	uint32_t sum_count; /* the leading measures that are counts or sums; measure i is in cell i
			     */

	/*
	 * If there are thresholds, a row is a complete group, the event keeps no history, and a
	 * group can fire only if it passes at least one threshold.
	 */
	const struct threshold *thresholds;
	uint32_t threshold_count;
	/* If there are bounds, a group must pass one to fire, and nothing else needs its rows. */
	const struct group_bound *bounds;
	uint32_t bound_count;
	bool are_bounds_gates; /* so a host may scale them by its share; see screening.h */

	/* No keys; the event fires exactly if its one threshold is passed, and shows that cell. */
	bool is_threshold_only;
	bool is_split, is_decided_by_owner; /* see screening.h */
	bool tests_empty_window; /* even an empty first window may fire or change history */
	/* For windows that lack some hosts; see completeness.h. */
	bool tests_ratio; /* part of the condition may see only hosts with complete windows */
	bool fires_if_incomplete; /* a part of it can fire on any subset of the packets */
	bool spans_groups;	  /* through `overall` or `top`, a firing depends on other groups */
	bool has_history;	  /* it keeps state from window to window */
	uint32_t max_lag;	  /* how many windows back `prev` looks; at most MAX_LAG */

	const union cell *initial_cells; /* the cells of an empty row */
	struct arena guards;		 /* guard expressions that are not part of the event */
};

/* Whether a row with these cells passes a threshold, or the schema has none. */
static inline bool row_schema_may_fire(const struct row_schema *schema, const union cell *cells)
{
	for (uint32_t i = 0; i < schema->threshold_count; i++)
		if (threshold_is_passed(&schema->thresholds[i],
					cells[schema->thresholds[i].cell].number))
			return true;
	return !schema->threshold_count;
}

/* Whether hosts may suppress rows. */
static inline bool row_schema_is_screened(const struct row_schema *schema)
{
	return schema->is_split || schema->is_decided_by_owner;
}

/* NULL when memory runs out. */
struct row_schema *row_schema_new(const struct event_def *event);
void row_schema_free(struct row_schema *schema);
