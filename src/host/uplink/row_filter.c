#include "host/uplink/row_filter.h"

#include "protocol/threshold_split.h"

/* The one cell of a row in `followed` says whether the group has rows in the current window. */
static const union cell is_present = {false};

static void init_followed(struct row_filter *filter)
{
	row_table_init_raw(&filter->followed, &is_present, 1, 0);
	row_table_set_fields(&filter->followed, filter->schema->event->per.fields);
}

bool row_filter_init(struct row_filter *filter, const struct row_schema *schema)
{
	*filter = (struct row_filter){.schema = schema};
	init_followed(filter);
	/* A window's groups are at most its rows, whose memory is limited already. */
	return !row_schema_is_screened(schema) ||
	       (filter->evaluator = evaluator_new(schema, SIZE_MAX));
}

void row_filter_free(struct row_filter *filter)
{
	evaluator_free(filter->evaluator);
	row_table_free(&filter->followed);
	free(filter->omitted);
}

static bool find_owners(const struct row_filter *filter, struct host_map *map, uint64_t start_ns,
			const struct row_table *rows, struct window_decisions *decisions)
{
	if (!VECTOR_RESERVE(&decisions->owners, (size_t)rows->count + 1))
		return false;
	host_map_find_owners(map, filter->schema->event, start_ns, rows, decisions->owners.items);
	return true;
}

bool row_filter_omit(struct row_filter *filter, struct host_map *map, uint64_t start_ns,
		     uint32_t share, struct unmerged_rows rows, struct bound_filter *bound_filter,
		     struct window_decisions *decisions)
{
	const struct row_schema *schema = filter->schema;
	const bool has_share = schema->is_split && schema->are_bounds_gates && share;
	const double factors[] = {[GROUP_SHARED] =
					  has_share ? (double)SHARE_TOTAL / share : INFINITY,
				  [GROUP_LOCAL] = 1,
				  [GROUP_REMOTE] = INFINITY};

	if (!filter->evaluator || filter->omitted ||
	    !find_owners(filter, map, start_ns, rows.table, decisions) ||
	    !bound_filter_run(bound_filter, schema, rows,
			      &(struct row_weights){decisions->owners.items, factors}) ||
	    bound_filter->passed.count == rows.table->count)
		return false;
	filter->omitted = omitted_rows_new(schema, rows, decisions->owners.items, bound_filter);
	if (filter->omitted && filter->omitted->has_shared_groups)
		filter->peak_load = max_u64(
			filter->peak_load, (uint32_t)(bound_filter_get_peak(bound_filter) * share));
	return filter->omitted;
}

/* Returns whether the group was in `previous`, and follows it into the next window if needed. */
static bool update_followed(struct row_filter *filter, struct row_table *previous,
			    const struct screened_group *group, enum group_owner owner)
{
	const uint64_t hash = row_table_hash(previous, group->key);
	struct row *row = row_table_find(previous, group->key, hash);

	if (row)
		row->cells[0].number = true;
	if (owner != GROUP_LOCAL || group->affects_next)
		row_table_upsert(&filter->followed, group->key, hash);
	return row;
}

static struct group_decision decide_group(struct row_filter *filter, struct row_table *previous,
					  const struct screened_group *group,
					  enum group_owner owner, uint32_t share)
{
	const struct row_schema *schema = filter->schema;
	const bool was_followed =
		schema->max_lag && update_followed(filter, previous, group, owner);
	struct group_decision decision = {.scope = POLL_NONE};

	if (owner == GROUP_LOCAL) {
		decision.is_suppressed = !group->may_fire && !group->affects_next && !was_followed;
	} else if (owner == GROUP_REMOTE) {
		decision.scope = POLL_ALL;
	} else if (schema->is_split) {
		const uint32_t load = load_from_fraction(group->load);

		decision.scope = POLL_SHARED;
		decision.is_suppressed = load <= share;
		/* No share would suppress this group, so it must not take the other groups'. */
		if (load <= SHARE_TOTAL || !schema->event->per.fields)
			filter->peak_load = max_u64(filter->peak_load, load);
	}
	if (decision.is_suppressed && schema->keyed)
		decision.fingerprint = group_key_fingerprint(group->key, schema->event->per.fields);
	return decision;
}

static bool decide_groups(struct row_filter *filter, struct row_table *previous,
			  const struct row_table *rows, uint32_t share,
			  struct window_decisions *decisions)
{
	struct screening screening;

	if (!evaluator_screen(filter->evaluator, rows, &screening) ||
	    !VECTOR_RESERVE(&decisions->groups, screening.group_count) ||
	    !VECTOR_RESERVE(&decisions->group_owners, screening.group_count))
		return false;

	uint8_t *owners = decisions->group_owners.items;

	decisions->row_groups = screening.row_groups;
	for (uint32_t i = 0; i < rows->count; i++)
		owners[screening.row_groups ? screening.row_groups[i] : i] =
			decisions->owners.items[i];
	for (uint32_t i = 0; i < screening.group_count; i++)
		decisions->groups.items[decisions->groups.count++] =
			decide_group(filter, previous, &screening.groups[i], owners[i], share);
	return true;
}

/* The owner does not know that this host has reported the group, and may suppress it. */
static bool find_absent_groups(const struct row_table *previous, struct window_decisions *decisions)
{
	bool ok = true;

	for (uint32_t i = 0; i < previous->count; i++) {
		const struct row *row = row_table_at(previous, i);

		if (!row->cells[0].number && decisions->owners.items[i] == GROUP_REMOTE)
			ok &= VECTOR_PUSH(
				&decisions->absent_groups,
				group_key_fingerprint(&row->key, previous->extended_fields));
	}
	return ok;
}

bool row_filter_run(struct row_filter *filter, struct host_map *map, const struct window *window,
		    uint32_t share, struct window_decisions *decisions)
{
	decisions->groups.count = decisions->absent_groups.count = 0;
	decisions->all = (struct group_decision){.scope = filter->evaluator ? POLL_ALL : POLL_NONE};
	if (!filter->evaluator)
		return true;

	struct row_table previous = filter->followed;

	init_followed(filter);

	bool ok = !window->rows->count ||
		  (find_owners(filter, map, window->start_ns, window->rows, decisions) &&
		   decide_groups(filter, &previous, window->rows, share, decisions));

	ok &= !previous.count ||
	      (find_owners(filter, map, window->start_ns, &previous, decisions) &&
	       find_absent_groups(&previous, decisions));
	row_table_free(&previous);
	return ok && !filter->followed.overflowed;
}
