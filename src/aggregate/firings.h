/*
 * Collects the groups that fire in one window, keeps the `top` ones, and delivers them in order.
 * Private to this directory. Adding costs O(log top), and delivery one radix sort.
 */
#pragma once

#include "aggregate/evaluator.h"
#include "util/vector.h"

struct fired_group {
	struct flow_key key;
	uint64_t rank; /* lower is better; 0 without `top` */
	double values[];
};

struct sort_entry {
	uint64_t sort_word; /* the word of the sort key that is being compared */
	uint32_t index;
};

/* All zeros, with the first three members set, is empty. */
struct firings {
	const struct event_def *event;
	const struct firing_sink *sink;
	uint32_t extension_words; /* of the event's groups; they precede each fired_group */
	VECTOR(char) bytes;
	VECTOR(struct sort_entry) order; /* under `top`, a heap with the worst first */
	bool out_of_memory;
};

/* Returns where to store the group's values, or NULL if it is not among the `top`. */
double *firings_add(struct firings *firings, const struct flow_key *key, double rank);
/* Leaves `firings` empty, and keeps its memory. */
void firings_deliver(struct firings *firings, uint64_t start_ns, bool partial);
void firings_free(struct firings *firings);

void firing_deliver(const struct event_def *event, const struct flow_key *key, const double *values,
		    uint64_t start_ns, bool partial, const struct firing_sink *sink);
