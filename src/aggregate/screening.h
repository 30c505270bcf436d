/*
 * Tests one host's rows of a window against an event's condition, so that the host can keep back
 * the groups that the controller does not need. The schema says which results apply.
 *
 * `is_split`: the condition has gates, one of which a group must pass to fire. A gate is either a
 * threshold on a sum over the hosts, or a comparison that must hold on at least one host.
 *
 * `is_decided_by_owner`: the only host that counts a group can test the whole condition. With
 * `prev`, it must send the group's rows if `may_fire`, and in this window and the next one if
 * `affects_next`. Without the other rows, the controller still gets the same firings.
 *
 * Screening uses an evaluator of its own, on one thread, and keeps no state between windows. It
 * costs as much as evaluating the window.
 */
#pragma once

#include "aggregate/evaluator.h"

struct screened_group {
	const struct flow_key *key;
	/* The highest fraction of a gate's threshold: 0 or infinity for a gate without one. */
	double load;
	bool may_fire;
	bool affects_next; /* as `prev`, these rows could give another result than no rows */
};

/* Valid until the evaluator's next call, while the rows are unchanged. */
struct screening {
	const struct screened_group *groups;
	uint32_t group_count;
	const uint32_t *row_groups; /* each row's index in `groups`; NULL if rows are groups */
};

/* Returns false when memory runs out. */
bool evaluator_screen(struct evaluator *evaluator, const struct row_table *rows,
		      struct screening *screening);
