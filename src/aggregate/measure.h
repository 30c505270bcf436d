/*
 * A measure is the smallest mergeable statistic: avg(x) is a MEASURE_SUM over a MEASURE_COUNT. The
 * same cells carry it from packet to flow, flow to group, core to host and host to controller. The
 * functions take constant time and touch only their arguments, so polling cores use them too.
 */
#pragma once

#include <math.h>

#include "language/event.h"

enum measure_kind {
	MEASURE_COUNT, /* samples whose value is defined */
	MEASURE_SUM,   /* of the scaled values: integers, or times */
	/*
	 * These two sums have two cells: the sum and its rounding error. With 106 bits they stay
	 * exact, so the result does not depend on the order of addition.
	 */
	MEASURE_WIDE_SUM, /* of values that may have a fraction */
	MEASURE_SQUARES,  /* of the squares of the scaled values */
	MEASURE_MIN,	  /* NaN when empty, like the next two */
	MEASURE_MAX,
	MEASURE_LATEST,	 /* seq, ack or dup: the later value replaces the earlier */
	MEASURE_SAMPLES, /* a sketch for quantiles */
};

/* Bits: what gives a measure a sample. */
enum measure_source {
	FROM_PACKET = 1, /* a packet of the flow */
	/*
	 * An ACK for the flow. If it times a segment, `rtt` is defined and the variables up to
	 * `is_burst` are that segment's. Otherwise only `rwnd` and the flow's state are defined.
	 */
	FROM_ACK = 2,
};

union cell {
	double number;
	struct sketch *sketch; /* MEASURE_SAMPLES in a row; NULL when empty */
};

struct measure {
	enum measure_kind kind;
	uint8_t sources;
	const struct expr *value; /* NULL: 1 */
	const struct expr *guard; /* NULL: true */
	/*
	 * SUM and SQUARES hold times in nanoseconds, since integers add up exactly in any order.
	 * The other kinds hold the value unscaled.
	 */
	bool in_nanoseconds, is_integer;
	bool is_presence_only; /* a count that is only tested for being 0 */
	uint32_t cell;	       /* its first cell in a row */
};

static inline uint32_t measure_cell_count(enum measure_kind kind)
{
	return kind == MEASURE_WIDE_SUM || kind == MEASURE_SQUARES ? 2 : 1;
}

/* This and the functions below take any kind but MEASURE_SAMPLES. */
static inline void measure_clear(enum measure_kind kind, union cell *cells)
{
	cells[0].number = kind >= MEASURE_MIN ? NAN : 0;
	if (measure_cell_count(kind) == 2)
		cells[1].number = 0;
}

/* Adds high + low to a sum in two cells, by Knuth's error-free addition. */
static inline void measure_add_wide(union cell *cells, double high, double low)
{
	const double old = cells[0].number, sum = old + high, added = sum - old;
	const double error = (old - (sum - added)) + (high - added) + (cells[1].number + low);

	cells[0].number = sum + error;
	cells[1].number = error - (cells[0].number - sum);
}

/* Adds one sample, which must be defined and already scaled. */
static ALWAYS_INLINE void measure_update(enum measure_kind kind, union cell *cells, double value)
{
	switch (kind) {
	case MEASURE_COUNT:
		cells->number += 1;
		break;
	case MEASURE_SUM:
		cells->number += value;
		break;
	case MEASURE_WIDE_SUM:
		measure_add_wide(cells, value, 0);
		break;
	case MEASURE_SQUARES:
		measure_add_wide(cells, value * value, fma(value, value, -(value * value)));
		break;
	case MEASURE_MIN:
		cells->number = cells->number < value ? cells->number : value;
		break;
	case MEASURE_MAX:
		cells->number = cells->number > value ? cells->number : value;
		break;
	default:
		cells->number = value;
	}
}

static inline void measure_merge(enum measure_kind kind, union cell *into, const union cell *later)
{
	if (kind <= MEASURE_SUM)
		into->number += later->number;
	else if (measure_cell_count(kind) == 2)
		measure_add_wide(into, later[0].number, later[1].number);
	else if (!isnan(later->number))
		measure_update(kind, into, later->number);
}
