/*
 * Chooses the rows of a window that a host sends without being polled: those of a group that may
 * fire, judged by this host's rows. docs/protocol.md has the rules. A filter belongs to one
 * trigger and the uplink's thread. A window costs one evaluation, and a map lookup for each group.
 */
#pragma once

#include "aggregate/screening.h"
#include "host/uplink/omitted_rows.h"
#include "protocol/messages.h"

struct row_filter {
	const struct row_schema *schema;
	struct evaluator *evaluator; /* NULL if every row is sent */
	/* Groups whose rows in the next window the controller needs, since it has their `prev`. */
	struct row_table followed;
	struct omitted_rows
		*omitted;   /* of the window that is ending, until the caller takes them */
	uint32_t peak_load; /* of the shared groups, in the unit of a share; the caller resets it */
};

struct group_decision {
	uint32_t fingerprint;
	enum poll_scope scope; /* the poll that finds the group's rows on the other hosts */
	bool is_suppressed;
};

/* All zeros is empty, and the memory is reused. */
struct window_decisions {
	VECTOR(struct group_decision) groups;
	VECTOR(uint8_t)
	owners, group_owners;	    /* scratch: an enum group_owner for each row and group */
	const uint32_t *row_groups; /* as in struct screening */
	struct group_decision all;  /* applies to every row if there are no `groups` */
	VECTOR(uint32_t)
	absent_groups; /* fingerprints to poll for, although they have no rows here */
};

/* Returns false when memory runs out. */
bool row_filter_init(struct row_filter *filter, const struct row_schema *schema);
void row_filter_free(struct row_filter *filter);

/*
 * For window_handler.filter_rows. It runs `bound_filter` with the share that applies to each row's
 * group, and sets filter->omitted to the rows that do not pass, if any.
 */
bool row_filter_omit(struct row_filter *filter, struct host_map *map, uint64_t start_ns,
		     uint32_t share, struct unmerged_rows rows, struct bound_filter *bound_filter,
		     struct window_decisions *decisions);

/*
 * Call for each window with rows, and for the next window while `followed` has rows. When memory
 * runs out it returns false, and the window is to be reported as partial.
 */
bool row_filter_run(struct row_filter *filter, struct host_map *map, const struct window *window,
		    uint32_t share, struct window_decisions *decisions);

static inline struct group_decision window_decisions_get(const struct window_decisions *decisions,
							 uint32_t row_index)
{
	if (!decisions->groups.count)
		return decisions->all;
	return decisions->groups
		.items[decisions->row_groups ? decisions->row_groups[row_index] : row_index];
}
