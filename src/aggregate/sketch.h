/*
 * A mergeable quantile sketch. Each value is rounded to 7 significant bits, which is within 0.8%
 * and exact for integers up to 128, and the sketch counts the rounded values. A pool owns the
 * sketches' memory, and one thread at a time uses it. Adding takes amortised constant time.
 */
#pragma once

#include <string.h>

#include "util/util.h"

/* A rounded value: the sign, exponent and top of the fraction of a float. */
typedef uint16_t sketch_sample;

enum { SKETCH_DROPPED_BITS = 17 };

static inline sketch_sample sketch_round(double value)
{
	const float single = (float)value;
	uint32_t bits;

	memcpy(&bits, &single, sizeof(bits));
	return (sketch_sample)((bits + (1U << (SKETCH_DROPPED_BITS - 1))) >> SKETCH_DROPPED_BITS);
}

static inline double sketch_sample_get_value(sketch_sample sample)
{
	const uint32_t bits = (uint32_t)sample << SKETCH_DROPPED_BITS;
	float value;

	memcpy(&value, &bits, sizeof(value));
	return value;
}

/* Returns the nearest rank, from 1, of a quantile of `total` samples. */
static inline uint64_t sketch_get_rank(double fraction, uint64_t total)
{
	/* The fraction is a rounded decimal: 0.07 * 100 is just above 7, and must not rank 8th. */
	return min_u64((uint64_t)(fraction * (double)total * (1 - 0x1p-50)) + 1, total);
}

enum { SKETCH_SAMPLE_VALUES = 1 << (32 - SKETCH_DROPPED_BITS) };

/* An accumulator holds this many samples of a quantile; the core then starts another. */
enum { SAMPLE_BLOCK_CAPACITY = 15 };

struct sample_block {
	sketch_sample values[SAMPLE_BLOCK_CAPACITY];
	uint16_t count;
};

/* NULL is empty. It lists its samples while they are few, and then counts each value. */
struct sketch;

/* An arena for sketches, which are freed together. All zeros, with `limit` set, is empty. */
struct sketch_pool {
	struct sketch_block *first, *current;
	size_t size, limit;
};

/* Invalidates the sketches and keeps their memory. Returns the bytes that they used. */
size_t sketch_pool_reset(struct sketch_pool *pool);
void sketch_pool_free(struct sketch_pool *pool);

/* Each may move the sketch, and is false if the pool's limit refused a sample. */
bool sketch_add(struct sketch_pool *pool, struct sketch **sketch, const struct sample_block *block);
bool sketch_add_copies(struct sketch_pool *pool, struct sketch **sketch, sketch_sample sample,
		       uint64_t copies);
bool sketch_merge(struct sketch_pool *pool, struct sketch **into, const struct sketch *from);

/* Visits the samples in no fixed order. Stops and returns false if `visit` returns false. */
bool sketch_for_each(const struct sketch *sketch,
		     bool (*visit)(void *user, sketch_sample sample, uint64_t copies), void *user);
/* By nearest rank; NaN when empty. */
double sketch_quantile(const struct sketch *sketch, double fraction);
