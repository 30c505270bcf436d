/*
 * The membership of a controller cluster, as one instance knows it. An instance sends its view to
 * each host, which opens a session with every member. A view is a plain value.
 */
#pragma once

#include "util/endpoint.h"
#include "util/wire.h"

enum { MAX_CLUSTER_MEMBERS = 16 };

struct cluster_member {
	uint64_t fence; /* the fencing number of its lease, which is never 0 and never reused */
	struct endpoint address;
};

/* All zeros describes a controller that is not in a cluster. */
struct cluster_view {
	/* Rises with each change of the members, the events or their assignment to members. */
	uint64_t version;
	uint64_t own_fence, coordinator_fence;
	/* The instance has stopped events that `version` does not yet assign to another member. */
	bool has_pending_handover;
	size_t member_count;
	struct cluster_member members[MAX_CLUSTER_MEMBERS];
};

void cluster_view_encode(struct buffer *out, const struct cluster_view *view);
/* Fails `in` for an invalid view. */
void cluster_view_decode(struct wire_reader *in, struct cluster_view *view);
/* Returns NULL if no member has that fencing number. */
const struct cluster_member *cluster_view_find(const struct cluster_view *view, uint64_t fence);

/* A follower copies the hosts and the address map from the coordinator. */
static inline bool cluster_view_is_follower(const struct cluster_view *view)
{
	return view->own_fence != view->coordinator_fence;
}
