#include "controller/controller_state.h"

/* Building */

static void add_missing_host(struct coverage *coverage, struct missing_host missing)
{
	coverage->is_unknown |= !VECTOR_PUSH(&coverage->missing, missing);
	coverage->has_changed_host |= missing.has_changed;
	coverage->has_host_for_any_group |= missing.affects_any_group;
}

static bool is_placed_during(const struct placement *placement, const struct remote_host *host,
			     uint64_t start_ns, uint64_t end_ns)
{
	return placement->from_ns < end_ns && start_ns < host->until_ns;
}

/* Starts a pass, and visits the hosts that have a partial interval in the window. */
static void visit_partial_hosts(struct coverage *coverage, struct controller *controller,
				const struct global_event *event)
{
	controller->visit_id++;
	VECTOR_FOR_EACH (partial, &event->partials) {
		if (partial->from_ns >= coverage->end_ns || partial->until_ns <= coverage->start_ns)
			continue;

		struct remote_host *host = host_table_find_by_id(controller, partial->host_id);

		if (host)
			host->visit_id = controller->visit_id;
		coverage->is_unknown |= partial->host_id == NO_HOST;
	}
}

static void find_missing_hosts(struct coverage *coverage, struct controller *controller,
			       const struct global_event *event)
{
	const uint64_t start_ns = coverage->start_ns, end_ns = coverage->end_ns;
	const bool reads_attributes = event->schema->event->attributes;
	size_t host_count = 0;

	visit_partial_hosts(coverage, controller, event);
	VECTOR_FOR_EACH (placement, &event->placements) {
		const struct remote_host *host = host_table_get(controller, placement->host_index);

		if (!is_placed_during(placement, host, start_ns, end_ns))
			continue;
		host_count++;

		const bool is_silent = host->progress_ns < end_ns;
		const bool is_installed_late =
			placement->installed_ns > max_u64(start_ns, placement->from_ns);
		const bool has_changed =
			host->is_forgotten || (host->from_ns && host->from_ns >= start_ns);

		if (!is_silent && !is_installed_late && !has_changed &&
		    host->visit_id != controller->visit_id &&
		    !time_set_overlaps(&host->gaps, start_ns, end_ns) &&
		    !(reads_attributes &&
		      inventory_peer_is_stale(&host->inventory, start_ns, end_ns)))
			continue;
		add_missing_host(coverage, (struct missing_host){host->id,
								 is_installed_late &&
									 placement->is_for_tunnels,
								 has_changed});
		coverage->expects_late_rows |=
			is_silent && !host->is_stopped && !host->is_forgotten;
	}
	coverage->is_every_host_missing = coverage->missing.count == host_count;
	coverage->is_unknown |= !host_count || start_ns < event->unknown_until_ns;
	coverage->is_unknown |= reads_attributes && start_ns < controller->inventory.known_from_ns;
}

static bool add_address_gap(struct coverage *coverage, const struct address_change *gap,
			    struct owned_ranges *ranges)
{
	return gap->from_ns >= coverage->end_ns || gap->until_ns <= coverage->start_ns ||
	       (VECTOR_PUSH(&coverage->address_gaps, *gap) &&
		VECTOR_PUSH(&ranges->list,
			    (struct owned_range){gap->range, .family = gap->family}));
}

static void find_address_changes(struct coverage *coverage, const struct address_map *map)
{
	struct owned_ranges changed = {0}, gaps = {0};
	bool ok = true;

	for (size_t i = 0; ok && i < map->open_gaps.count; i++)
		ok = add_address_gap(coverage, &map->open_gaps.items[i], &gaps);
	for (size_t i = address_map_find_changes(map, coverage->start_ns); ok && i < map->log.count;
	     i++)
		if (map->log.items[i].kind != ADDRESS_CHANGED)
			ok = add_address_gap(coverage, &map->log.items[i], &gaps);
	if (ok && (gaps.list.count || coverage->missing.count))
		ok = address_map_list_changes(map, coverage->start_ns, &changed) &&
		     owned_ranges_to_set(&changed, OWNER_FILTER_ALL, &coverage->arena,
					 &coverage->changed_addresses) &&
		     owned_ranges_to_set(&gaps, OWNER_FILTER_ALL, &coverage->arena,
					 &coverage->gap_addresses);
	coverage->is_unknown |= !ok;
	coverage->map_effective_ns = map->effective_ns;
	owned_ranges_free(&changed);
	owned_ranges_free(&gaps);
}

void coverage_add_later_changes(struct coverage *coverage, const struct address_map *map)
{
	struct owned_ranges ranges = {0};
	struct value_set changed;

	if (coverage->map_effective_ns == map->effective_ns)
		return;
	coverage->map_effective_ns = map->effective_ns;
	coverage->has_unkeyed_flags = false;
	coverage->is_unknown |=
		!address_map_list_changes(map, coverage->start_ns, &ranges) ||
		!owned_ranges_to_set(&ranges, OWNER_FILTER_ALL, &coverage->arena, &changed) ||
		!value_set_union(&coverage->arena, &coverage->changed_addresses, &changed,
				 &coverage->changed_addresses);
	owned_ranges_free(&ranges);
}

bool coverage_build(struct coverage *coverage, struct controller *controller,
		    const struct global_event *event, uint64_t start_ns, uint64_t end_ns)
{
	coverage->start_ns = start_ns;
	coverage->end_ns = end_ns;
	find_missing_hosts(coverage, controller, event);
	find_address_changes(coverage, &controller->address_map);
	return coverage->is_unknown || coverage->missing.count || coverage->address_gaps.count;
}

void coverage_build_for_late_rows(struct coverage *coverage, const struct controller *controller,
				  const struct global_event *event, uint64_t end_ns)
{
	coverage->start_ns = end_ns - event->every_ns;
	coverage->end_ns = end_ns;
	VECTOR_FOR_EACH (placement, &event->placements) {
		const struct remote_host *host = host_table_get(controller, placement->host_index);

		if (host->visit_id != controller->visit_id &&
		    is_placed_during(placement, host, coverage->start_ns, end_ns))
			add_missing_host(coverage, (struct missing_host){.id = host->id});
	}
	find_address_changes(coverage, &controller->address_map);
}

void coverage_free(struct coverage *coverage)
{
	VECTOR_FREE(&coverage->missing);
	VECTOR_FREE(&coverage->address_gaps);
	arena_free(&coverage->arena);
	*coverage = (struct coverage){0};
}

/* A group's addresses */

/* The addresses that a group's packets can have in one of the two deciding fields. */
struct group_end {
	const struct value_set *addresses; /* NULL for any */
	enum address_ownership ownership;
	bool is_keyed; /* the addresses come from the key, and not from the filter */
	struct value_range range;
	struct value_set range_set;
};

static void find_group_ends(struct group_end ends[2], const struct controller *controller,
			    const struct global_event *event, const struct key_set *keys,
			    const struct flow_key *key)
{
	for (int rank = 0; rank < 2; rank++) {
		const enum field field = event_get_deciding_field(event->schema->event, rank);
		struct group_end *end = &ends[rank];

		end->is_keyed = keys->fields & 1U << field;
		end->addresses = event->bounds[rank];
		end->ownership = event->bound_ownership[rank];
		if (!end->is_keyed)
			continue;
		end->range = key_set_get_range(keys, key, field);
		end->range_set = range_as_set(&end->range, key->family);
		end->addresses = &end->range_set;
		if (end->ownership != OWNERSHIP_FULL)
			end->ownership =
				address_map_get_ownership(&controller->address_map, end->addresses);
	}
}

/*
 * Whether `addresses` can decide the owner of a packet. ends[1] decides only if ends[0] has no
 * owner.
 */
static bool has_deciding_overlap(const struct group_end ends[2], const struct value_set *addresses)
{
	if (!ends[0].addresses || value_set_overlaps(ends[0].addresses, addresses))
		return true;
	return ends[0].ownership != OWNERSHIP_FULL &&
	       (!ends[1].addresses || value_set_overlaps(ends[1].addresses, addresses));
}

bool coverage_is_group_affected(const struct controller *controller,
				const struct global_event *event, const struct flow_key *key,
				const struct value_set *addresses)
{
	struct group_end ends[2];

	find_group_ends(ends, controller, event, &event->schema->keys, key);
	return has_deciding_overlap(ends, addresses);
}

/* Classifying */

struct coverage_query {
	const struct coverage *coverage;
	struct controller *controller;
	const struct global_event *event;
	bool collects_names;
	struct group_end ends[2];

	/*
	 * Whether the hosts that are being added set the group's gap flags. If not, they are only
	 * listed in its firings.
	 */
	bool is_required;
	bool has_present_owner;

	bool is_partial;
	uint8_t flags;
};

static void add_host(struct coverage_query *query, uint32_t id, bool has_changed)
{
	struct controller *controller = query->controller;
	struct remote_host *host =
		query->collects_names ? host_table_find_by_id(controller, id) : NULL;

	query->is_partial = true;
	if (query->is_required)
		query->flags |= GROUP_LACKS_HOSTS | (has_changed ? GROUP_HOSTS_CHANGED : 0);
	if (host && host->visit_id != controller->visit_id &&
	    VECTOR_PUSH(&controller->missing_names, host->name))
		host->visit_id = controller->visit_id;
}

static bool is_any_host(const struct coverage_query *, const struct missing_host *)
{
	return true;
}

static bool affects_any_group(const struct coverage_query *, const struct missing_host *missing)
{
	return missing->affects_any_group;
}

static bool has_tunnels(const struct coverage_query *query, const struct missing_host *missing)
{
	const struct remote_host *host = host_table_find_by_id(query->controller, missing->id);

	return host && host->has_tunnels;
}

static bool has_contributed(const struct coverage_query *query, const struct missing_host *missing)
{
	const struct group_end *end = &query->ends[0];

	return contributors_has(query->event, end->is_keyed ? end->addresses : NULL, missing->id);
}

static void add_missing_hosts(struct coverage_query *query,
			      bool (*is_selected)(const struct coverage_query *,
						  const struct missing_host *))
{
	const struct coverage *coverage = query->coverage;

	VECTOR_FOR_EACH (missing, &coverage->missing) {
		if (!is_selected(query, missing))
			continue;
		add_host(query, missing->id, missing->has_changed);
		if (!query->collects_names && !coverage->has_changed_host)
			return;
	}
}

static int compare_host_indexes(const void *host_index, const void *missing)
{
	return COMPARE(*(const uint32_t *)host_index,
		       ((const struct missing_host *)missing)->id % MAX_HOSTS);
}

static void on_owner(void *user, uint32_t host_index)
{
	struct coverage_query *query = user;
	const struct missing_host *missing =
		bsearch(&host_index, query->coverage->missing.items, query->coverage->missing.count,
			sizeof(*missing), compare_host_indexes);

	if (missing)
		add_host(query, missing->id, missing->has_changed);
	query->has_present_owner |= !missing;
}

/* Returns whether every owner of `end` is missing. */
static bool add_missing_owners(struct coverage_query *query, const struct group_end *end)
{
	query->has_present_owner = false;
	address_map_visit_owners(&query->controller->address_map, end->addresses, on_owner, query);
	return !query->has_present_owner;
}

static void add_address_gaps(struct coverage_query *query, const struct key_set *keys,
			     const struct flow_key *key)
{
	const struct coverage *coverage = query->coverage;

	if (!coverage->address_gaps.count ||
	    !has_deciding_overlap(query->ends, &coverage->gap_addresses))
		return;
	VECTOR_FOR_EACH (gap, &coverage->address_gaps) {
		const struct value_set addresses = range_as_set(&gap->range, gap->family);

		if ((keys->fields & TRUMPET_HOST && key->host != gap->host_id) ||
		    !has_deciding_overlap(query->ends, &addresses))
			continue;
		query->is_required = query->ends[0].ownership != OWNERSHIP_PARTIAL ||
				     value_set_overlaps(query->ends[0].addresses, &addresses);
		add_host(query, gap->host_id, false);
		if (query->flags & GROUP_LACKS_HOSTS && !query->collects_names)
			return;
	}
}

/*
 * Adds the hosts for packets whose first end has no owner. Returns whether all of those are
 * missing.
 */
static bool add_hosts_for_unowned_end(struct coverage_query *query)
{
	if (query->ends[1].ownership != OWNERSHIP_FULL) {
		add_missing_hosts(query, is_any_host);
		return false;
	}
	/* A tunnelled packet is attributed by its outer addresses. */
	if (query->controller->has_tunnels)
		add_missing_hosts(query, has_tunnels);
	return add_missing_owners(query, &query->ends[1]);
}

static void add_hosts_by_address(struct coverage_query *query)
{
	const struct coverage *coverage = query->coverage;
	struct group_end *first = &query->ends[0];
	bool is_every_owner_missing = false;

	for (struct group_end *end = first; end < first + 2; end++)
		if (end->addresses &&
		    value_set_overlaps(end->addresses, &coverage->changed_addresses))
			end->ownership = OWNERSHIP_UNKNOWN;
	if (first->ownership == OWNERSHIP_UNKNOWN)
		add_missing_hosts(query, is_any_host);
	else if (first->ownership == OWNERSHIP_NONE)
		is_every_owner_missing = add_hosts_for_unowned_end(query);
	else
		is_every_owner_missing = add_missing_owners(query, first);
	if (coverage->has_host_for_any_group)
		add_missing_hosts(query, affects_any_group);
	if (first->ownership >= OWNERSHIP_PARTIAL &&
	    contributors_has(query->event, first->is_keyed ? first->addresses : NULL, NO_HOST))
		add_missing_hosts(query, has_contributed);
	if (first->ownership == OWNERSHIP_PARTIAL) {
		/*
		 * Few prefixes are fully owned, so requiring all hosts would let any outage block
		 * their groups. A host that counts packets for the unowned part was added above as
		 * a contributor, unless it can suppress its rows.
		 */
		query->is_required = query->event->schema->is_split;
		add_hosts_for_unowned_end(query);
	}
	if (is_every_owner_missing || coverage->is_every_host_missing)
		query->flags |= GROUP_LACKS_ALL_HOSTS |
				(first->ownership == OWNERSHIP_PARTIAL ? 0 : GROUP_LACKS_PACKETS);
}

static void run_query(struct coverage_query *query, const struct key_set *keys,
		      const struct flow_key *key)
{
	const struct coverage *coverage = query->coverage;

	query->is_partial = coverage->is_unknown;
	query->flags = coverage->is_unknown ? GROUP_LACKS_PACKETS : 0;
	find_group_ends(query->ends, query->controller, query->event, keys, key);
	add_address_gaps(query, keys, key);
	query->is_required = true;
	if (!coverage->missing.count)
		return;
	if (!(keys->fields & TRUMPET_HOST))
		return add_hosts_by_address(query);
	on_owner(query, key->host % MAX_HOSTS);
	if (!query->has_present_owner)
		query->flags |= GROUP_LACKS_ALL_HOSTS | GROUP_LACKS_PACKETS;
}

uint8_t coverage_classify(struct coverage *coverage, struct controller *controller,
			  const struct global_event *event, const struct key_set *keys,
			  const struct flow_key *key)
{
	const bool is_keyed = keys->fields & (TRUMPET_SRC_IP | TRUMPET_DST_IP | TRUMPET_HOST);
	struct coverage_query query = {coverage, controller, event, .collects_names = false};

	if (!is_keyed && coverage->has_unkeyed_flags)
		return coverage->unkeyed_flags;
	run_query(&query, keys, key);
	if (!is_keyed) {
		coverage->has_unkeyed_flags = true;
		coverage->unkeyed_flags = query.flags;
	}
	return query.flags;
}

bool coverage_list_missing_hosts(const struct coverage *coverage, struct controller *controller,
				 const struct global_event *event, const struct key_set *keys,
				 const struct flow_key *key)
{
	struct coverage_query query = {coverage, controller, event, .collects_names = true};

	run_query(&query, keys, key);
	return query.is_partial;
}

/* Saving */

static void save_set(const struct value_set *set, struct buffer *out)
{
	struct owned_ranges ranges = {0};

	out->failed |= !owned_ranges_add_set(&ranges, set, OWNED_ASSIGNED);
	owned_ranges_encode(out, &ranges, ENCODING_MAP);
	owned_ranges_free(&ranges);
}

static void restore_set(struct value_set *set, struct arena *arena, struct wire_reader *in)
{
	struct owned_ranges ranges = {0};

	owned_ranges_decode(in, &ranges, ENCODING_MAP);
	if (!owned_ranges_to_set(&ranges, OWNER_FILTER_ALL, arena, set))
		wire_fail(in);
	owned_ranges_free(&ranges);
}

void coverage_save(const struct coverage *coverage, struct buffer *out)
{
	wire_put_varint(out, coverage->start_ns);
	wire_put_varint(out, coverage->end_ns);
	wire_put_varint(out, coverage->map_effective_ns);
	wire_put_varint(out, coverage->is_unknown);
	save_set(&coverage->changed_addresses, out);
	save_set(&coverage->gap_addresses, out);
	wire_put_varint(out, coverage->missing.count);
	for (size_t i = 0; i < coverage->missing.count; i++) {
		wire_put_varint(out, coverage->missing.items[i].id);
		wire_put_varint(out, coverage->missing.items[i].affects_any_group);
	}
	wire_put_varint(out, coverage->address_gaps.count);
	for (size_t i = 0; i < coverage->address_gaps.count; i++)
		address_change_encode(out, &coverage->address_gaps.items[i]);
}

void coverage_restore(struct coverage *coverage, struct wire_reader *in)
{
	coverage->start_ns = wire_get_time(in);
	coverage->end_ns = wire_get_time(in);
	coverage->map_effective_ns = wire_get_time(in);
	coverage->is_unknown = wire_get_bounded(in, 1);
	restore_set(&coverage->changed_addresses, &coverage->arena, in);
	restore_set(&coverage->gap_addresses, &coverage->arena, in);
	for (uint64_t count = wire_get_bounded(in, MAX_HOSTS); count && !in->failed; count--) {
		struct missing_host missing = {.id = wire_get_bounded(in, UINT32_MAX)};

		missing.affects_any_group = wire_get_bounded(in, 1);
		add_missing_host(coverage, missing);
	}
	for (uint64_t count = wire_get_varint(in); count && !in->failed; count--)
		coverage->is_unknown |=
			!VECTOR_PUSH(&coverage->address_gaps, address_change_decode(in));
}
