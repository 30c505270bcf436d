/*
 * Decides which member of a cluster evaluates each event, so that all have about as many. It keeps
 * no state beyond the caller's struct, and each call is linear in the members.
 */
#pragma once

#include "language/event.h"
#include "protocol/cluster_view.h"

/* Set `view`, zero the rest, and call assignment_count for each event. */
struct assignment {
	const struct cluster_view *view;
	/* By member index. */
	size_t event_counts[MAX_CLUSTER_MEMBERS], movable_counts[MAX_CLUSTER_MEMBERS];
};

/*
 * Whether the coordinator must evaluate the event. Events that install templates stay together,
 * since they share instances and the limits on them.
 */
bool assignment_is_pinned(const struct event_def *event);
/* Does nothing if `owner_fence` is no member's. */
void assignment_count(struct assignment *assignment, uint64_t owner_fence, bool is_pinned);
/* Counts an event that has no owner, and returns the fencing number of the member that gets it. */
uint64_t assignment_add(struct assignment *assignment, bool is_pinned);
/* Whether the view's own member should hand events over now. At most one member should. */
bool assignment_is_overloaded(const struct assignment *assignment);
/* Moves one event that is not pinned from the own member. Returns its new owner, or 0 if none. */
uint64_t assignment_shed(struct assignment *assignment);
