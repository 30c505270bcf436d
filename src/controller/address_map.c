#include "controller/address_map.h"

enum { MAX_LOGGED_CHANGES = 1 << 17, MAX_SAVED_CHANGES = 1024 };

void address_map_free(struct address_map *map)
{
	owned_ranges_free(&map->reports);
	owned_ranges_free(&map->ranges);
	owned_ranges_free(&map->index);
	VECTOR_FREE(&map->max_highs);
	arena_free(&map->arena);
	VECTOR_FREE(&map->log);
	VECTOR_FREE(&map->open_gaps);
}

/* Resolving conflicts between reports */

static bool is_same_range(const struct owned_range *a, const struct owned_range *b)
{
	return a->family == b->family && a->range.low == b->range.low &&
	       a->range.high == b->range.high;
}

/*
 * Whether the guest is itself a monitored host: one that has this address assigned, with the same
 * MAC.
 */
static bool is_guest_monitored(const struct owned_range *guest,
			       const struct owned_range *const *assigned, size_t assigned_count)
{
	static const uint8_t unknown_mac[MAC_BYTES];

	for (size_t i = 0; i < assigned_count; i++)
		if (assigned[i]->host != guest->host &&
		    !memcmp(assigned[i]->mac, guest->mac, MAC_BYTES))
			return memcmp(guest->mac, unknown_mac, MAC_BYTES) != 0;
	return false;
}

struct range_resolver {
	struct value_set declared, assigned, exposed;
	struct owned_ranges ranges, index;
	/* reports of the range that is being resolved */
	VECTOR(const struct owned_range *) current_assigned;
};

/* Whether a report of higher priority overrides `owned`. That report may be from the same host. */
static bool is_overridden(const struct range_resolver *resolver, const struct owned_range *owned)
{
	const struct value_set addresses = owned_range_as_set(owned);

	if (owned->kind == OWNED_DECLARED || owned->kind == OWNED_OVERLAY)
		return false;
	if (owned->kind == OWNED_GUEST &&
	    is_guest_monitored(owned, resolver->current_assigned.items,
			       resolver->current_assigned.count))
		return true;
	return value_set_covers(owned->kind == OWNED_LEARNED ? &resolver->assigned
							     : &resolver->declared,
				&addresses);
}

/* An overlay address decides once a gateway exposes it, unless it is some host's own. */
static bool is_deciding(const struct range_resolver *resolver, const struct owned_range *owned)
{
	const struct value_set addresses = owned_range_as_set(owned);

	return owned->kind != OWNED_OVERLAY ||
	       (value_set_overlaps(&resolver->exposed, &addresses) &&
		!value_set_covers(&resolver->assigned, &addresses));
}

/* Resolves the reports in [first, end), which all have the same range. */
static bool resolve_range(struct range_resolver *resolver, const struct owned_range *first,
			  const struct owned_range *end)
{
	resolver->current_assigned.count = 0;
	for (const struct owned_range *owned = first; owned < end; owned++)
		if (owned->kind == OWNED_ASSIGNED &&
		    !VECTOR_PUSH(&resolver->current_assigned, owned))
			return false;
	for (const struct owned_range *owned = first; owned < end; owned++) {
		const struct owned_range map_entry = {owned->range, owned->host,
						      .family = owned->family};

		if (owned->kind == OWNED_EXPOSED || is_overridden(resolver, owned))
			continue;
		if (!VECTOR_PUSH(&resolver->index.list, map_entry) ||
		    (is_deciding(resolver, owned) &&
		     !VECTOR_PUSH(&resolver->ranges.list, map_entry)))
			return false;
	}
	return true;
}

static bool resolve_reports(struct range_resolver *resolver, const struct owned_ranges *reports,
			    struct arena *arena)
{
	const struct owned_range *items = reports->list.items;
	bool ok = owned_ranges_to_set(reports, OWNER_FILTER_KINDS(1 << OWNED_DECLARED), arena,
				      &resolver->declared) &&
		  owned_ranges_to_set(reports,
				      OWNER_FILTER_KINDS(1 << OWNED_DECLARED | 1 << OWNED_ASSIGNED),
				      arena, &resolver->assigned) &&
		  owned_ranges_to_set(reports, OWNER_FILTER_KINDS(1 << OWNED_EXPOSED), arena,
				      &resolver->exposed);

	for (size_t first = 0, end; ok && first < reports->list.count; first = end) {
		for (end = first + 1;
		     end < reports->list.count && is_same_range(&items[first], &items[end]); end++)
			;
		ok = resolve_range(resolver, items + first, items + end);
	}
	VECTOR_FREE(&resolver->current_assigned);
	owned_ranges_deduplicate(&resolver->ranges);
	owned_ranges_deduplicate(&resolver->index);
	return ok;
}

static void fill_max_highs(struct address_map *map)
{
	const struct owned_range *ranges = map->index.list.items;

	map->max_highs.count = map->index.list.count;
	for (size_t i = 0; i < map->max_highs.count; i++) {
		const u128 previous_max = i && ranges[i - 1].family == ranges[i].family
						  ? map->max_highs.items[i - 1]
						  : 0;

		map->max_highs.items[i] =
			ranges[i].range.high > previous_max ? ranges[i].range.high : previous_max;
	}
}

static void swap_ranges(struct owned_ranges *a, struct owned_ranges *b)
{
	const struct owned_ranges old = *a;

	*a = *b;
	*b = old;
}

bool address_map_update(struct address_map *map, const bool is_replaced[MAX_HOSTS],
			const struct owned_ranges *reports, struct owned_ranges *removed,
			struct owned_ranges *added)
{
	struct range_resolver next = {0};
	struct value_set owned, indexed;
	struct arena arena = {0};
	size_t kept_count = 0;

	for (size_t i = 0; i < map->reports.list.count; i++)
		if (!is_replaced[map->reports.list.items[i].host])
			map->reports.list.items[kept_count++] = map->reports.list.items[i];
	map->reports.list.count = kept_count;

	const bool ok = owned_ranges_update(&map->reports, &(struct owned_ranges){0}, reports) &&
			resolve_reports(&next, &map->reports, &arena) &&
			owned_ranges_to_set(&next.ranges, OWNER_FILTER_ALL, &arena, &owned) &&
			owned_ranges_to_set(&next.index, OWNER_FILTER_ALL, &arena, &indexed) &&
			owned_ranges_subtract(&map->ranges, &next.ranges, removed) &&
			owned_ranges_subtract(&next.ranges, &map->ranges, added) &&
			VECTOR_RESERVE(&map->max_highs, next.index.list.count);

	if (ok) {
		swap_ranges(&map->ranges, &next.ranges);
		swap_ranges(&map->index, &next.index);
		fill_max_highs(map);
		map->owned = owned;
		map->indexed = indexed;
		map->assigned = next.assigned;
		map->exposed = next.exposed;
		arena_free(&map->arena);
		map->arena = arena;
	} else {
		arena_free(&arena);
	}
	owned_ranges_free(&next.ranges);
	owned_ranges_free(&next.index);
	return ok;
}

/* The log */

static void drop_changes(struct address_map *map, size_t count)
{
	if (!count)
		return;
	map->log_start_ns = max_u64(map->log_start_ns, map->log.items[count - 1].max_until_ns);
	map->log.count -= count;
	memmove(map->log.items, map->log.items + count, map->log.count * sizeof(*map->log.items));
}

void address_map_log_change(struct address_map *map, struct address_change change)
{
	if (map->log.count == MAX_LOGGED_CHANGES)
		drop_changes(map, MAX_LOGGED_CHANGES / 4);
	change.max_until_ns =
		max_u64(change.until_ns,
			map->log.count ? map->log.items[map->log.count - 1].max_until_ns : 0);
	if (!VECTOR_PUSH(&map->log, change))
		map->log_start_ns = change.max_until_ns;
}

void address_map_log_ranges(struct address_map *map, const struct owned_ranges *ranges,
			    uint64_t effective_ns)
{
	for (size_t i = 0; i < ranges->list.count; i++)
		address_map_log_change(
			map, (struct address_change){ranges->list.items[i].range, effective_ns,
						     effective_ns,
						     .family = ranges->list.items[i].family,
						     .kind = ADDRESS_CHANGED});
}

void address_map_commit(struct address_map *map, uint64_t effective_ns,
			const struct owned_ranges *removed, const struct owned_ranges *added)
{
	for (size_t i = 0; i < map->open_gaps.count; i++) {
		map->open_gaps.items[i].until_ns = effective_ns;
		address_map_log_change(map, map->open_gaps.items[i]);
	}
	VECTOR_FREE(&map->open_gaps);
	address_map_log_ranges(map, removed, effective_ns);
	address_map_log_ranges(map, added, effective_ns);
	if (removed->list.count || added->list.count)
		map->effective_ns = effective_ns;
}

size_t address_map_find_changes(const struct address_map *map, uint64_t time_ns)
{
	size_t low = 0, high = map->log.count;

	while (low < high) {
		const size_t middle = (low + high) / 2;

		if (map->log.items[middle].max_until_ns <= time_ns)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

void address_map_expire(struct address_map *map, uint64_t time_ns)
{
	const size_t count = address_map_find_changes(map, time_ns);

	/* Dropping moves the remaining entries, so wait for half of the log to amortise that. */
	if (count >= map->log.count / 2)
		drop_changes(map, count);
}

uint64_t address_map_find_next_version(const struct address_map *map, uint64_t effective_ns)
{
	if (effective_ns == map->effective_ns)
		return NEVER;
	for (size_t i = address_map_find_changes(map, effective_ns);
	     effective_ns >= map->log_start_ns && i < map->log.count; i++)
		if (map->log.items[i].kind == ADDRESS_CHANGED &&
		    map->log.items[i].until_ns > effective_ns)
			return map->log.items[i].until_ns;
	return 0;
}

bool address_map_list_changes(const struct address_map *map, uint64_t time_ns,
			      struct owned_ranges *ranges)
{
	bool ok = true;

	if (time_ns < map->log_start_ns) {
		for (enum family family = 0; ok && family < FAMILIES; family++)
			ok = VECTOR_PUSH(&ranges->list,
					 (struct owned_range){range_from_prefix(family, 0, 0),
							      .family = family});
		return ok;
	}
	for (size_t i = address_map_find_changes(map, time_ns); ok && i < map->log.count; i++) {
		const struct address_change *change = &map->log.items[i];

		if (change->kind == ADDRESS_CHANGED && change->until_ns > time_ns)
			ok = VECTOR_PUSH(
				&ranges->list,
				(struct owned_range){change->range, .family = change->family});
	}
	owned_ranges_sort(ranges);
	return ok;
}

/* Queries */

enum address_ownership address_map_get_ownership(const struct address_map *map,
						 const struct value_set *addresses)
{
	if (!addresses)
		return OWNERSHIP_UNKNOWN;
	if (value_set_covers(&map->indexed, addresses))
		return OWNERSHIP_FULL;
	return value_set_overlaps(&map->indexed, addresses) ? OWNERSHIP_PARTIAL : OWNERSHIP_NONE;
}

static void visit_range_owners(const struct address_map *map, enum family family,
			       struct value_range range,
			       void (*visit)(void *user, uint32_t host_number), void *user)
{
	const struct owned_range *ranges = map->index.list.items;
	size_t end = 0;

	for (size_t high = map->index.list.count; end < high;) {
		const size_t middle = (end + high) / 2;

		if (ranges[middle].family < family ||
		    (ranges[middle].family == family && ranges[middle].range.low <= range.high))
			end = middle + 1;
		else
			high = middle;
	}
	for (;
	     end && ranges[end - 1].family == family && map->max_highs.items[end - 1] >= range.low;
	     end--)
		if (ranges[end - 1].range.high >= range.low)
			visit(user, ranges[end - 1].host);
}

void address_map_visit_owners(const struct address_map *map, const struct value_set *addresses,
			      void (*visit)(void *user, uint32_t host_number), void *user)
{
	for (enum family family = 0; family < FAMILIES; family++)
		for (uint32_t i = 0; i < addresses->count[family]; i++)
			visit_range_owners(map, family, addresses->ranges[family][i], visit, user);
}

/* Saving */

void address_change_encode(struct buffer *out, const struct address_change *change)
{
	wire_put_range(out, change->family, change->range);
	wire_put_varint(out, change->from_ns);
	wire_put_varint(out, change->until_ns);
	wire_put_varint(out, change->host_id);
	wire_put_varint(out, change->kind);
}

struct address_change address_change_decode(struct wire_reader *in)
{
	enum family family;
	struct address_change change = {.range = wire_get_range(in, &family)};

	change.family = family;
	change.from_ns = wire_get_time(in);
	change.until_ns = wire_get_time(in);
	change.host_id = wire_get_bounded(in, UINT32_MAX);
	change.kind = wire_get_bounded(in, ADDRESS_OVERCOUNTED);
	return change;
}

void address_map_save(const struct address_map *map, struct buffer *out)
{
	const size_t first = sub_saturate_u64(map->log.count, MAX_SAVED_CHANGES);

	wire_put_varint(out, map->effective_ns);
	owned_ranges_encode(out, &map->ranges, ENCODING_MAP);
	wire_put_varint(out, max_u64(map->log_start_ns,
				     first ? map->log.items[first - 1].max_until_ns : 0));
	wire_put_varint(out, map->log.count - first);
	for (size_t i = first; i < map->log.count; i++)
		address_change_encode(out, &map->log.items[i]);
	wire_put_varint(out, map->open_gaps.count);
	VECTOR_FOR_EACH (gap, &map->open_gaps)
		address_change_encode(out, gap);
}

void address_map_restore(struct address_map *map, struct wire_reader *in)
{
	map->effective_ns = wire_get_time(in);
	owned_ranges_decode(in, &map->ranges, ENCODING_MAP);
	map->log_start_ns = wire_get_time(in);
	for (uint64_t count = wire_get_varint(in); count && !in->failed; count--)
		address_map_log_change(map, address_change_decode(in));
	map->open_gaps.count = 0;
	for (uint64_t count = wire_get_varint(in); count && !in->failed; count--)
		if (!VECTOR_PUSH(&map->open_gaps, address_change_decode(in)))
			wire_fail(in);
}
