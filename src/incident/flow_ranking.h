/*
 * A recording's flows by size, and their bytes over time. Building a ranking costs one sort of the
 * vectors and one pass over the packets. It is immutable, and must not outlive its recording.
 */
#pragma once

#include "language/event.h"
#include "protocol/recording.h"

enum { MIN_TIMELINE_STEP_NS = 100000 };

/* If several hosts saw a flow, this is the view of the one that saw the most bytes. */
struct ranked_flow {
	struct trumpet_group group; /* its key, ready for format_group */
	const char *host;	    /* NULL after flow_ranking_regroup */
	size_t flow_count;	    /* 1, except after flow_ranking_regroup */
	uint64_t packets, bytes, first_ns, last_ns;
	const struct packet_vector *const *vectors;
	size_t vector_count;
};

struct flow_ranking {
	struct ranked_flow *flows;		    /* most bytes first, then by key */
	size_t count, flow_count;		    /* they differ after flow_ranking_regroup */
	uint64_t packets, bytes, first_ns, last_ns; /* over all flows */
	const struct packet_vector **sorted_vectors;
};

/* False when memory runs out. */
bool flow_ranking_build(const struct recording *recording, struct flow_ranking *ranking);
/* Fails with -EINVAL if one of `keys` is not recorded. */
int flow_ranking_check_keys(const struct key_set *keys, struct trumpet_error *error);
/*
 * Replaces the flows by their groups under `keys`. With the key `host`, each host's group has all
 * that the host saw, so the groups may add up to more than the total. False when memory runs out.
 */
bool flow_ranking_regroup(struct flow_ranking *ranking, const struct recording *recording,
			  const struct key_set *keys);
void flow_ranking_free(struct flow_ranking *ranking);

/* Adds to bytes[i] what the flow sent in the step that starts at from_ns + i * step_ns. */
void ranked_flow_add_timeline(const struct ranked_flow *flow, uint64_t from_ns, uint64_t step_ns,
			      uint64_t *bytes, size_t step_count);
