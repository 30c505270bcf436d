#include "controller/assignment.h"

bool assignment_is_pinned(const struct event_def *event)
{
	for (uint32_t i = 0; i < event->action_count; i++)
		if (event->actions[i].kind == ACTION_INSTALL)
			return true;
	return false;
}

void assignment_count(struct assignment *assignment, uint64_t owner_fence, bool is_pinned)
{
	const struct cluster_member *member = cluster_view_find(assignment->view, owner_fence);

	if (!member)
		return;
	assignment->event_counts[member - assignment->view->members]++;
	assignment->movable_counts[member - assignment->view->members] += !is_pinned;
}

/* A tie goes to the last member, since the coordinator is usually the first. */
static size_t find_least_loaded(const struct assignment *assignment)
{
	size_t index = 0;

	for (size_t i = 1; i < assignment->view->member_count; i++)
		if (assignment->event_counts[i] <= assignment->event_counts[index])
			index = i;
	return index;
}

static size_t get_own_index(const struct cluster_view *view)
{
	return cluster_view_find(view, view->own_fence) - view->members;
}

uint64_t assignment_add(struct assignment *assignment, bool is_pinned)
{
	const struct cluster_view *view = assignment->view;
	const uint64_t fence = is_pinned ? view->coordinator_fence
					 : view->members[find_least_loaded(assignment)].fence;

	assignment_count(assignment, fence, is_pinned);
	return fence;
}

bool assignment_is_overloaded(const struct assignment *assignment)
{
	const size_t *counts = assignment->event_counts, own = get_own_index(assignment->view);
	const size_t min_count = counts[find_least_loaded(assignment)];

	for (size_t i = 0; i < assignment->view->member_count; i++)
		if (assignment->movable_counts[i] &&
		    (counts[i] > counts[own] || (counts[i] == counts[own] && i < own)))
			return false;
	/* A handover restarts two members' sessions, which a small difference does not justify. */
	return assignment->movable_counts[own] && counts[own] > min_count + 1 + min_count / 8;
}

uint64_t assignment_shed(struct assignment *assignment)
{
	const struct cluster_view *view = assignment->view;
	const size_t own = get_own_index(view), target = find_least_loaded(assignment);
	size_t *counts = assignment->event_counts, total_count = 0;

	for (size_t i = 0; i < view->member_count; i++)
		total_count += counts[i];
	if (!assignment->movable_counts[own] || counts[own] <= counts[target] + 1 ||
	    counts[own] <= total_count / max_u64(view->member_count, 1))
		return 0;
	counts[own]--;
	assignment->movable_counts[own]--;
	return assignment_add(assignment, false);
}
