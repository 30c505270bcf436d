/*
 * The rows of one window whose groups cannot fire by this host's counts. They are copied and not
 * merged, since only a poll needs them, and few windows get one. One allocation; release it with
 * free.
 */
#pragma once

#include "aggregate/bound_filter.h"
#include "host/uplink/host_map.h"

struct omitted_rows {
	size_t size; /* of the allocation */
	uint32_t count, row_size;
	bool has_shared_groups;
	uint8_t *owners; /* each row's enum group_owner: GROUP_LOCAL or GROUP_SHARED */
	alignas(struct row) char bytes[];
};

/* Copies the rows that `filter` has not passed, in the layout of `schema`. NULL without memory. */
struct omitted_rows *omitted_rows_new(const struct row_schema *schema, struct unmerged_rows rows,
				      const uint8_t *owners, const struct bound_filter *filter);
/* Merges the rows of groups with that owner into `table`. */
void omitted_rows_merge(const struct omitted_rows *omitted, enum group_owner owner,
			struct row_table *table);
