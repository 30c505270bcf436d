/*
 * Over-approximates a filter by a list of prefix matches, each with one prefix per field. Every
 * flow that passes the filter satisfies one of them, but not conversely, so ranges and negations
 * need no expansion. Only the index builder uses it.
 */
#pragma once

#include "language/event.h"
#include "util/vector.h"

struct prefix_match {
	struct flow_key value, mask; /* any address prefix also masks the family */
};

struct prefix_cover {
	VECTOR(struct prefix_match) matches;
	size_t max_matches;   /* beyond this, a subexpression gets one wide match */
	unsigned granularity; /* prefix lengths are rounded down to a multiple of this */
};

/* Replaces cover->matches. A NULL filter passes every flow. False when memory runs out. */
bool prefix_cover_build(struct prefix_cover *cover, const struct expr *filter);
