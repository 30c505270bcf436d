#include "host/uplink/host_map.h"

/* A core may already have passed an effective time that is this close. */
constexpr uint64_t LATE_MARGIN_NS = NS_PER_MS;
/* Limits the cost of sorting while addresses are being learned quickly. */
constexpr uint64_t ADDRESS_CHECK_INTERVAL_NS = 10 * NS_PER_MS;

void host_map_init(struct host_map *map)
{
	*map = (struct host_map){
		.received.due_ns = NEVER, .committed.due_ns = NEVER, .resend_from_ns = NEVER};
}

static void drop_cache(struct host_map *map)
{
	free(map->cache);
	map->cache = NULL;
}

void host_map_free(struct host_map *map)
{
	drop_cache(map);
	owned_ranges_free(&map->ranges);
	owned_ranges_free(&map->received.changed_ranges);
	owned_ranges_free(&map->committed.changed_ranges);
	new_addresses_free(&map->new_addresses);
	arena_free(&map->arena);
	for (size_t i = 0; i < ARRAY_SIZE(map->recent); i++)
		arena_free(&map->recent[i].arena);
}

/* Appends to `changed` the ranges that are in only one of the two lists. */
static bool append_difference(struct owned_ranges *changed, const struct owned_ranges *a,
			      const struct owned_ranges *b)
{
	return owned_ranges_subtract(a, b, changed) && owned_ranges_subtract(b, a, changed);
}

void host_map_receive(struct host_map *map, struct wire_reader *in)
{
	const uint64_t effective_ns = wire_get_time(in), due_ns = wire_get_bounded(in, NEVER - 1);
	const uint32_t host_number = wire_get_bounded(in, MAX_HOSTS - 1);
	const bool is_full_map = wire_get_bounded(in, 1);
	struct owned_ranges *changed = &map->received.changed_ranges;
	struct owned_ranges removed = {0}, added = {0};

	owned_ranges_decode(in, &removed, ENCODING_MAP);
	owned_ranges_decode(in, &added, ENCODING_MAP);

	/* Before its first map, a host has none of the controller's events. */
	const bool is_first = !map->committed.effective_ns;
	const bool has_changes =
		!in->failed &&
		(is_first || (owned_ranges_append(changed, &removed) &&
			      (is_full_map ? append_difference(changed, &map->ranges, &added)
					   : owned_ranges_append(changed, &added))));

	if (has_changes &&
	    owned_ranges_update(&map->ranges, is_full_map ? &map->ranges : &removed, &added)) {
		map->host_number = host_number;
		map->received.effective_ns = effective_ns;
		map->received.due_ns = min_u64(map->received.due_ns, due_ns);
	} else {
		wire_fail(in);
	}
	owned_ranges_free(&removed);
	owned_ranges_free(&added);
}

static bool add_recent_changes(struct recent_changes *recent, const struct map_update *update)
{
	struct arena arena = {0};
	struct value_set changed;

	if (!owned_ranges_to_set(&update->changed_ranges, OWNER_FILTER_ALL, &arena, &changed) ||
	    !value_set_union(&arena, &recent->addresses, &changed, &recent->addresses)) {
		arena_free(&arena);
		return false;
	}
	arena_free(&recent->arena);
	recent->arena = arena;
	recent->effective_ns = max_u64(recent->effective_ns, update->effective_ns);
	return true;
}

/*
 * An address that has left this host counts as another host's until the map follows. Otherwise the
 * packets that this host sends to its new owner would count twice.
 */
static bool exclude_departed_addresses(const struct host *host, const struct owner_sets *owners,
				       const struct address_report *addresses, struct arena *arena,
				       struct owner_sets *effective)
{
	const uint32_t kind_mask =
		DECIDING_KINDS | (host_excludes_overlay_addresses(host) ? 0 : 1 << OWNED_OVERLAY);
	struct value_set owned;

	*effective = *owners;
	return address_report_to_set(addresses, kind_mask, arena, &owned) &&
	       (value_set_covers(&owned, &owners->own) ||
		(value_set_intersection(arena, &owners->own, &owned, &effective->own) &&
		 value_set_union(arena, &owners->own, &owners->others, &effective->others)));
}

bool host_map_apply_addresses(struct host_map *map, struct host *host,
			      const struct address_report *addresses, uint64_t monotonic_ns)
{
	struct owner_sets effective;
	struct arena arena = {0};

	if (map->addresses_version == addresses->version || monotonic_ns < map->addresses_due_ns)
		return false;

	const bool ok =
		exclude_departed_addresses(host, &map->owners, addresses, &arena, &effective);
	const bool has_changed =
		ok && !value_set_equal(&effective.own, &host_get_owners(host)->own);

	if (ok && (!has_changed || !host_set_owners(host, &effective)))
		map->addresses_version = addresses->version;
	map->addresses_due_ns = monotonic_ns + ADDRESS_CHECK_INTERVAL_NS;
	arena_free(&arena);
	return has_changed;
}

bool host_map_commit(struct host_map *map, struct host *host,
		     const struct address_report *addresses, uint64_t now_ns, bool is_replay)
{
	const struct owner_filter own = {UINT32_MAX, map->host_number, false},
				  others = {UINT32_MAX, map->host_number, true};
	struct owner_sets owners, effective;
	struct arena arena = {0};

	drop_cache(map);
	owned_ranges_sort(&map->received.changed_ranges);
	if (!owned_ranges_to_set(&map->ranges, own, &arena, &owners.own) ||
	    !owned_ranges_to_set(&map->ranges, others, &arena, &owners.others) ||
	    !address_report_find_contested(addresses, &owners.others, &arena, &owners.contested) ||
	    (!is_replay && !add_recent_changes(&map->recent[0], &map->received)) ||
	    !exclude_departed_addresses(host, &owners, addresses, &arena, &effective) ||
	    host_set_owners(host, &effective) ||
	    host_commit(host, is_replay ? 0 : map->received.effective_ns)) {
		arena_free(&arena);
		return false;
	}
	arena_free(&map->arena);
	map->arena = arena;
	map->owners = owners;
	map->previous_plan_version = map->plan_version;
	map->plan_version = host_get_plan_version(host);
	owned_ranges_free(&map->committed.changed_ranges);
	map->committed = map->received;
	map->received =
		(struct map_update){.effective_ns = map->committed.effective_ns, .due_ns = NEVER};

	/* If it was due before its effective time, this host has skipped a version. */
	map->is_late =
		!is_replay && map->committed.changed_ranges.list.count &&
		(map->committed.due_ns < map->committed.effective_ns ||
		 max_u64(now_ns, host_get_time(host)) + LATE_MARGIN_NS >= map->committed.due_ns);
	if (!map->is_late) {
		map->adopted_ns = map->committed.effective_ns;
		map->resend_from_ns = min_u64(map->resend_from_ns, map->committed.due_ns);
	}
	return true;
}

void host_map_finish_commit(struct host_map *map, const struct host *host, struct gap_report *gaps)
{
	struct owned_ranges *ranges = &map->committed.changed_ranges;
	const uint64_t last_ns = max_u64(host_get_time(host), map->committed.effective_ns);
	const struct time_range time = {map->committed.due_ns, last_ns + 1};
	size_t seen_count = 0;

	if (!map->is_late)
		return;
	for (size_t i = 0; i < ranges->list.count; i++)
		if (host_has_seen_range(host, ranges->list.items[i].range,
					map->previous_plan_version))
			ranges->list.items[seen_count++] = ranges->list.items[i];
	ranges->list.count = seen_count;
	if (seen_count && !gap_report_add_stale_map(gaps, time, ranges, true))
		gap_report_add(gaps, GAP_ADDRESS_CHANGE, time.from_ns, time.until_ns);
	map->is_late = false;
	map->adopted_ns = map->committed.effective_ns;
	map->resend_from_ns = min_u64(map->resend_from_ns, map->committed.due_ns);
}

/* A session's first MAP_ADOPTED waits for the map that the session began with. */
bool host_map_is_adopted_due(const struct host_map *map, uint64_t sent_adopted_ns)
{
	return sent_adopted_ns != map->adopted_ns &&
	       (sent_adopted_ns || (map->received.due_ns == NEVER && !map->is_late));
}

void host_map_expire(struct host_map *map, uint64_t time_ns)
{
	if (map->recent[1].effective_ns > time_ns)
		return;
	if (map->recent[0].effective_ns || map->recent[1].effective_ns)
		drop_cache(map);
	arena_free(&map->recent[1].arena);
	map->recent[1] = map->recent[0];
	map->recent[0] = (struct recent_changes){0};
}
