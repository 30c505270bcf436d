/* Receives the hosts' address reports, and distributes each new version of the address map. */
#include "controller/controller_state.h"

constexpr uint64_t MIN_LEAD_NS = 60 * NS_PER_MS;
constexpr uint64_t MAX_SKEW_NS = NS_PER_S;
/* A host recompiles its events for each version. */
constexpr uint64_t LEAD_NS_PER_EVENT = 10 * NS_PER_US;
/* from one version taking effect to the next */
constexpr uint64_t VERSION_INTERVAL_NS = 20 * NS_PER_MS;

/* Reports */

static void add_open_gap(struct controller *controller, const struct remote_host *host,
			 const struct owned_range *owned, uint64_t from_ns)
{
	const struct address_change gap = {owned->range,
					   from_ns,
					   NEVER,
					   .host_id = host->id,
					   .family = owned->family,
					   .kind = ADDRESS_UNDERCOUNTED};

	(void)VECTOR_PUSH(&controller->address_map.open_gaps, gap);
}

/*
 * Until the next version takes effect, no host counts the packets to an address that has left its
 * host. For an address that had no owner, its host reports a gap if there are packets.
 */
static void open_address_gaps(struct controller *controller, const struct remote_host *host,
			      const struct owned_ranges *removed, const struct owned_ranges *added,
			      uint64_t from_ns)
{
	const struct address_map *map = &controller->address_map;
	struct arena arena = {0};
	struct value_set reported = {0};

	owned_ranges_to_set(&host->reported, OWNER_FILTER_KINDS(DECIDING_KINDS), &arena, &reported);
	VECTOR_FOR_EACH (owned, &removed->list) {
		const struct value_set addresses = owned_range_as_set(owned);

		if (owned->kind != OWNED_EXPOSED && value_set_overlaps(&host->owned, &addresses) &&
		    !value_set_covers(&reported, &addresses))
			add_open_gap(controller, host, owned, from_ns);
	}
	VECTOR_FOR_EACH (owned, &added->list) {
		const struct value_set addresses = owned_range_as_set(owned);

		if (DECIDING_KINDS >> owned->kind & 1 &&
		    value_set_overlaps(&map->owned, &addresses) &&
		    !value_set_covers(&host->owned, &addresses) &&
		    !(owned->kind == OWNED_LEARNED && value_set_covers(&map->assigned, &addresses)))
			add_open_gap(controller, host, owned, from_ns);
	}
	arena_free(&arena);
}

/* Adds to `set` the addresses of that kind in the reports that the map may still lack. */
static void add_unpublished_addresses(const struct controller *controller, enum ownership_kind kind,
				      struct arena *arena, struct value_set *set)
{
	struct owned_ranges ranges = {0};
	struct value_set unpublished;

	FOR_EACH_POINTER (const struct remote_host, host, controller->hosts)
		if (host->has_new_ranges)
			owned_ranges_append(&ranges, &host->reported);
	owned_ranges_sort(&ranges);
	if (owned_ranges_to_set(&ranges, OWNER_FILTER_KINDS(1 << kind), arena, &unpublished))
		value_set_union(arena, set, &unpublished, set);
	owned_ranges_free(&ranges);
}

/*
 * A packet between an exposed overlay address and a host outside the overlay counts at both ends
 * until the map has the address. The later of its two reports, which has this `kind`, opens the
 * gap.
 */
static void open_exposure_gaps(struct controller *controller, const struct remote_host *host,
			       const struct owned_ranges *added, enum ownership_kind kind,
			       uint64_t from_ns)
{
	const struct address_map *map = &controller->address_map;
	struct value_set counterparts = kind == OWNED_EXPOSED ? map->indexed : map->exposed;
	struct arena arena = {0};
	bool has_unpublished = false;

	VECTOR_FOR_EACH (owned, &added->list) {
		const struct value_set addresses = owned_range_as_set(owned);

		if (owned->kind != kind || value_set_covers(&map->owned, &addresses))
			continue;
		if (!has_unpublished)
			add_unpublished_addresses(
				controller, kind == OWNED_EXPOSED ? OWNED_OVERLAY : OWNED_EXPOSED,
				&arena, &counterparts);
		has_unpublished = true;
		if (value_set_overlaps(&counterparts, &addresses))
			add_open_gap(controller, host, owned, from_ns);
	}
	arena_free(&arena);
}

static bool apply_report(struct controller *controller, struct remote_host *host, bool is_full,
			 struct owned_ranges *removed, struct owned_ranges *added,
			 uint64_t changed_ns)
{
	if (is_full) {
		struct owned_ranges report = *added;

		owned_ranges_free(removed);
		*added = (struct owned_ranges){0};

		const bool ok = owned_ranges_subtract(&host->reported, &report, removed) &&
				owned_ranges_subtract(&report, &host->reported, added);

		owned_ranges_free(&report);
		if (!ok)
			return false;
	}
	if (host->reported.list.count + added->list.count >
		    MAX_RANGES_PER_HOST + removed->list.count ||
	    !owned_ranges_update(&host->reported, removed, added))
		return false;
	host->has_reported_addresses = true;
	if (!removed->list.count && !added->list.count)
		return true;
	host->has_new_ranges = controller->is_map_stale = true;
	if (!host->is_known || controller->settings.is_replay)
		return true;

	/* The windows before the host joined are already partial. */
	const uint64_t from_ns = max_u64(changed_ns ?: controller->fleet_ns, host->from_ns);

	open_address_gaps(controller, host, removed, added, from_ns);
	open_exposure_gaps(controller, host, added, OWNED_EXPOSED, from_ns);
	open_exposure_gaps(controller, host, added, OWNED_OVERLAY, from_ns);
	return true;
}

void address_sync_handle_report(struct controller *controller, struct remote_host *host,
				struct wire_reader *in)
{
	const uint64_t changed_ns = wire_get_time(in);
	const bool is_full = wire_get_bounded(in, 1);
	struct owned_ranges removed = {0}, added = {0};
	bool has_overlay = false;

	owned_ranges_decode(in, &removed, ENCODING_REPORT);
	owned_ranges_decode(in, &added, ENCODING_REPORT);
	for (size_t i = 0; i < added.list.count; i++)
		has_overlay |= added.list.items[i].kind == OWNED_OVERLAY;
	if (in->failed || !apply_report(controller, host, is_full, &removed, &added, changed_ns))
		wire_fail(in);
	else if (has_overlay)
		remote_host_set_tunnels(controller, host);
	owned_ranges_free(&removed);
	owned_ranges_free(&added);
}

void address_sync_handle_stale_map(struct controller *controller, struct remote_host *host,
				   struct wire_reader *in)
{
	const uint64_t from_ns = wire_get_time(in), until_ns = wire_get_time(in);
	const bool is_duplicate = wire_get_bounded(in, 1), is_stale = wire_get_bounded(in, 1);
	struct owned_ranges ranges = {0};

	owned_ranges_decode(in, &ranges, ENCODING_MAP);
	for (size_t i = 0; !in->failed && i < ranges.list.count; i++)
		address_map_log_change(
			&controller->address_map,
			(struct address_change){
				ranges.list.items[i].range, from_ns, until_ns, .host_id = host->id,
				.family = ranges.list.items[i].family,
				.kind = is_stale ? ADDRESS_OVERCOUNTED : ADDRESS_UNDERCOUNTED});
	owned_ranges_free(&ranges);
	if (in->failed)
		return;
	if (is_stale)
		time_set_add(&host->stale_map_times, from_ns, until_ns);
	if (!is_duplicate)
		remote_host_report_gap(controller, host, GAP_ADDRESS_CHANGE,
				       max_u64(from_ns, controller->resumed_ns), until_ns);
}

/* Sending */

static void send_map(struct controller *controller, struct remote_host *host, uint64_t due_ns,
		     bool is_full, const struct owned_ranges *removed,
		     const struct owned_ranges *added)
{
	struct buffer *out =
		channel_begin_message(session_get_channel(controller, host), MESSAGE_ADDRESS_MAP);

	wire_put_varint(out, controller->address_map.effective_ns);
	wire_put_varint(out, due_ns);
	wire_put_varint(out, host->index);
	wire_put_varint(out, is_full);
	owned_ranges_encode(out, removed, ENCODING_MAP);
	owned_ranges_encode(out, added, ENCODING_MAP);
	host->has_map = true;
}

/* `effective_ns` identifies the host's current version. It is 0 if the host's index has changed. */
static void send_full_map(struct controller *controller, struct remote_host *host,
			  uint64_t effective_ns)
{
	const struct address_map *map = &controller->address_map;
	const uint64_t due_ns = address_map_find_next_version(map, effective_ns);
	struct owned_ranges changed = {0};

	if (address_map_list_changes(map, due_ns ? effective_ns : 0, &changed))
		send_map(controller, host, due_ns, true, &changed, &map->ranges);
	else
		session_abort(controller, host);
	owned_ranges_free(&changed);
}

void address_sync_host(struct controller *controller, struct remote_host *host,
		       uint64_t effective_ns)
{
	host->unacked_map_ns = 0; /* until its first MESSAGE_MAP_ADOPTED */
	host->adopted_ns = 0;
	host->is_ahead_of_map = false;
	host->has_map = host->is_known && (controller_is_follower(controller) ||
					   effective_ns == controller->address_map.effective_ns);
	if (host->is_known && !host->has_map)
		send_full_map(controller, host, effective_ns);
}

/* New versions */

uint64_t address_sync_get_lead(const struct controller *controller)
{
	uint64_t skew_ns = 0;

	FOR_EACH_POINTER (const struct remote_host, host, controller->hosts) {
		const int64_t ahead_ns = host->clock_error_ns - controller->fleet_offset_ns;

		if (host->is_joined && ahead_ns < (int64_t)MAX_SKEW_NS)
			skew_ns = max_u64(skew_ns, (ahead_ns > 0 ? ahead_ns : 0) +
							   2 * channel_get_rtt(host->channel));
	}
	return MIN_LEAD_NS + skew_ns + controller->events_by_name.count * LEAD_NS_PER_EVENT;
}

void address_sync_index_hosts(struct controller *controller)
{
	const struct owned_ranges *ranges = &controller->address_map.ranges;

	arena_free(&controller->owned_sets);
	FOR_EACH_POINTER (struct remote_host, host, controller->hosts)
		host->owned = (struct value_set){0};

	struct value_range *free_ranges =
		ARENA_NEW(&controller->owned_sets, struct value_range, ranges->list.count);

	if (!free_ranges)
		return;
	for (size_t i = 0; i < ranges->list.count; i++)
		host_table_get(controller, ranges->list.items[i].host)
			->owned.count[ranges->list.items[i].family]++;
	FOR_EACH_POINTER (struct remote_host, host, controller->hosts) {
		for (enum family family = 0; family < FAMILIES; family++) {
			host->owned.ranges[family] = free_ranges;
			free_ranges += host->owned.count[family];
			host->owned.count[family] = 0;
		}
	}
	VECTOR_FOR_EACH (owned, &ranges->list) {
		struct value_set *owns = &host_table_get(controller, owned->host)->owned;

		((struct value_range *)owns->ranges[owned->family])[owns->count[owned->family]++] =
			owned->range;
	}
	FOR_EACH_POINTER (struct remote_host, host, controller->hosts)
		for (enum family family = 0; family < FAMILIES; family++)
			host->owned.count[family] =
				ranges_normalize((struct value_range *)host->owned.ranges[family],
						 host->owned.count[family]);
}

static bool update_map(struct controller *controller, struct owned_ranges *removed,
		       struct owned_ranges *added)
{
	bool *is_replaced = calloc(MAX_HOSTS, sizeof(*is_replaced));
	struct owned_ranges reports = {0};
	bool ok = is_replaced;

	FOR_EACH_POINTER (const struct remote_host, host, controller->hosts) {
		const size_t first = reports.list.count;

		if (!ok || !host->has_new_ranges || (!host->is_known && !host->is_joined))
			continue;
		is_replaced[host->index] = true;
		ok = owned_ranges_append(&reports, &host->reported);
		for (size_t i = first; i < reports.list.count; i++)
			reports.list.items[i].host = host->index;
	}
	owned_ranges_sort(&reports);
	ok = ok &&
	     address_map_update(&controller->address_map, is_replaced, &reports, removed, added);
	if (ok)
		address_sync_index_hosts(controller);
	owned_ranges_free(&reports);
	free(is_replaced);
	return ok;
}

static void report_open_gaps(struct controller *controller, uint64_t until_ns)
{
	const address_change_list *gaps = &controller->address_map.open_gaps;

	for (size_t i = 0; i < gaps->count; i++) {
		const struct remote_host *host =
			host_table_find_by_id(controller, gaps->items[i].host_id);

		if (host)
			remote_host_report_gap(controller, host, GAP_ADDRESS_CHANGE,
					       gaps->items[i].from_ns, until_ns);
	}
}

static void publish_version(struct controller *controller, const struct owned_ranges *removed,
			    const struct owned_ranges *added)
{
	struct address_map *map = &controller->address_map;
	const bool is_replay = controller->settings.is_replay;
	const bool has_changed = removed->list.count || added->list.count;
	const uint64_t lead_ns = address_sync_get_lead(controller);
	const uint64_t effective_ns =
		is_replay
			? map->effective_ns + 1
			: next_multiple(max_u64(controller->fleet_ns + lead_ns, map->effective_ns),
					NS_PER_MS);

	report_open_gaps(controller, effective_ns);
	address_map_commit(map, effective_ns, removed, added);
	if (has_changed)
		controller->map_due_ns = controller->clock.ns + lead_ns + VERSION_INTERVAL_NS;
	FOR_EACH_POINTER (struct remote_host, host, controller->hosts) {
		if (!host->is_known && host->is_joined) {
			host->is_known = true;
			host->from_ns = is_replay ? 0 : effective_ns;
		}
		if (host->is_forgotten)
			host->until_ns = min_u64(host->until_ns, effective_ns);
		if (host->has_new_ranges && has_changed)
			host->ranges_effective_ns = effective_ns;
		host->has_new_ranges &= !host->is_known;
	}
	hosts_file_save(controller);
	FOR_EACH_POINTER (struct remote_host, host, controller->hosts) {
		if (has_changed)
			host->unacked_map_ns = min_u64(host->unacked_map_ns, effective_ns);
		if (host->is_joined && !host->has_map)
			send_full_map(controller, host, 0);
		else if (host->is_joined && has_changed)
			send_map(controller, host, effective_ns, false, removed, added);
	}
	placement_update_all(controller, is_replay ? 0 : effective_ns);
}

uint64_t address_sync_run(struct controller *controller)
{
	const uint64_t wait_ns =
		controller->settings.is_replay
			? 0
			: sub_saturate_u64(controller->map_due_ns, controller->clock.ns);
	struct owned_ranges removed = {0}, added = {0};

	if (controller_is_follower(controller)) {
		if (controller->is_map_stale)
			follower_close_address_gaps(controller);
		return NEVER;
	}
	if (controller->is_map_stale && !wait_ns && update_map(controller, &removed, &added)) {
		controller->is_map_stale = false;
		publish_version(controller, &removed, &added);
	}
	owned_ranges_free(&removed);
	owned_ranges_free(&added);
	/* Followers compute the map from the saved addresses, which must be the published ones. */
	if (controller->needs_save &&
	    !(controller->settings.cluster.version && controller->is_map_stale))
		hosts_file_save(controller);
	return controller->is_map_stale ? max_u64(wait_ns, NS_PER_MS) : NEVER;
}
