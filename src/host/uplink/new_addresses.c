#include "host/uplink/host_map.h"

/* The gap is extended this far ahead, so that short epochs need few messages. */
constexpr uint64_t GAP_EXTENSION_NS = 20 * NS_PER_MS;

/* Beyond this, the gap concerns all of the host's groups. */
enum { MAX_NEW_ADDRESSES = 4 * MAX_LEARNED_ADDRESSES };

void new_addresses_free(struct new_addresses *tracked)
{
	owned_ranges_free(&tracked->ranges);
}

static bool is_empty(const struct new_addresses *tracked)
{
	return !tracked->ranges.list.count && !tracked->has_overflowed;
}

/* The controller itself opens the gap of an address that has another owner. */
static void add_unmapped_addresses(struct host_map *map, const struct address_report *addresses)
{
	struct new_addresses *tracked = &map->new_addresses;
	struct owned_ranges ranges = {0};
	const bool is_listed = address_report_list(addresses, &ranges);
	size_t count = 0;

	VECTOR_FOR_EACH (owned, &ranges.list) {
		const struct value_set address = owned_range_as_set(owned);

		if (DECIDING_KINDS >> owned->kind & 1 &&
		    !value_set_covers(&map->owners.own, &address) &&
		    !value_set_covers(&map->owners.others, &address))
			ranges.list.items[count++] =
				(struct owned_range){owned->range, .family = owned->family};
	}
	ranges.list.count = count;
	tracked->has_overflowed |=
		!is_listed || tracked->ranges.list.count + count > MAX_NEW_ADDRESSES ||
		!owned_ranges_update(&tracked->ranges, &(struct owned_ranges){0}, &ranges);
	tracked->addresses_version = addresses->version;
	owned_ranges_free(&ranges);
}

static size_t count_seen_ranges(const struct new_addresses *tracked, const struct host *host)
{
	size_t count = 0;

	VECTOR_FOR_EACH (owned, &tracked->ranges.list)
		count += host_has_seen_range(host, owned->range, tracked->first_plan_version);
	return count;
}

static void report_gap(struct new_addresses *tracked, const struct host *host,
		       struct gap_report *gaps, uint64_t time_ns)
{
	const size_t seen_count = count_seen_ranges(tracked, host);
	struct owned_ranges seen = {0};
	bool is_complete = !tracked->has_overflowed;

	if (seen_count == tracked->seen_count && time_ns <= tracked->gap.until_ns)
		return;
	tracked->seen_count = seen_count;
	tracked->gap.until_ns = max_u64(time_ns, tracked->gap.from_ns) + GAP_EXTENSION_NS;
	VECTOR_FOR_EACH (owned, &tracked->ranges.list)
		if (host_has_seen_range(host, owned->range, tracked->first_plan_version))
			is_complete = is_complete && VECTOR_PUSH(&seen.list, *owned);
	if (!is_complete ||
	    (seen.list.count && !gap_report_add_stale_map(gaps, tracked->gap, &seen, false)))
		gap_report_add(gaps, GAP_ADDRESS_CHANGE, tracked->gap.from_ns,
			       tracked->gap.until_ns);
	owned_ranges_free(&seen);
}

static void restart_gap(struct host_map *map, uint64_t from_ns, bool is_adopted)
{
	struct new_addresses *tracked = &map->new_addresses;

	owned_ranges_free(&tracked->ranges);
	tracked->has_overflowed = false;
	tracked->gap = (struct time_range){from_ns, from_ns};
	tracked->seen_count = 0;
	tracked->first_plan_version =
		is_adopted ? map->plan_version : map->previous_plan_version ?: map->plan_version;
}

void new_addresses_update(struct host_map *map, const struct host *host,
			  const struct address_report *addresses, struct gap_report *gaps,
			  bool is_adopted)
{
	struct new_addresses *tracked = &map->new_addresses;
	const uint64_t effective_ns = map->committed.effective_ns, time_ns = host_get_time(host);

	/* Before its first map, a host has none of the controller's events. */
	if (!effective_ns || addresses->is_declared)
		return;
	if (tracked->addresses_version != addresses->version) {
		if (is_empty(tracked))
			restart_gap(map, addresses->unreported_ns ?: time_ns, is_adopted);
		add_unmapped_addresses(map, addresses);
	}
	if (!is_adopted || tracked->map_effective_ns == effective_ns)
		return report_gap(tracked, host, gaps, time_ns);

	/* If the cores adopted the map late, host_map_finish_commit has reported the rest. */
	tracked->map_effective_ns = effective_ns;
	if (is_empty(tracked))
		return;
	report_gap(tracked, host, gaps, min_u64(time_ns, effective_ns));
	restart_gap(map, max_u64(tracked->gap.from_ns, effective_ns), true);
	add_unmapped_addresses(map, addresses);
	report_gap(tracked, host, gaps, time_ns);
}
