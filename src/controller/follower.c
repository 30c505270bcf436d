/*
 * A follower's copy of the coordinator's hosts and address map.
 *
 * Hosts report their addresses to a follower too. So it opens an address gap before it evaluates a
 * window that the change affects, however late the coordinator's next version reaches it.
 */
#include <errno.h>

#include "controller/controller_state.h"

static bool has_same_ranges(const struct owned_ranges *a, const struct owned_ranges *b)
{
	struct owned_ranges difference = {0};
	const bool is_same = a->list.count == b->list.count &&
			     owned_ranges_subtract(a, b, &difference) && !difference.list.count;

	owned_ranges_free(&difference);
	return is_same;
}

void follower_close_address_gaps(struct controller *controller)
{
	struct address_map *map = &controller->address_map;
	size_t kept_count = 0;

	controller->is_map_stale = controller->needs_save = false;
	FOR_EACH_POINTER (struct remote_host, host, controller->hosts)
		if (host->has_new_ranges)
			host->has_new_ranges = !has_same_ranges(&host->reported, &host->published);
	VECTOR_FOR_EACH (gap, &map->open_gaps) {
		const struct remote_host *host = host_table_find_by_id(controller, gap->host_id);

		if (host && host->has_new_ranges) {
			map->open_gaps.items[kept_count++] = *gap;
			continue;
		}
		gap->until_ns = max_u64(map->effective_ns, controller->fleet_ns);
		address_map_log_change(map, *gap);
	}
	map->open_gaps.count = kept_count;
}

void follower_update_host(struct controller *controller, struct remote_host *host)
{
	const struct address_map *map = &controller->address_map;

	host->is_ahead_of_map = host->adopted_ns > map->effective_ns;
	if (host->is_ahead_of_map)
		host->unacked_map_ns = NEVER;
	else if (host->adopted_ns)
		host->unacked_map_ns = address_map_find_next_version(map, host->adopted_ns);
	remote_host_advance_progress(controller, host);
}

/* The coordinator has reused the index of a host that windows here may still be missing. */
static void evict_host(struct controller *controller, struct remote_host *host)
{
	FOR_EACH_POINTER (struct global_event, event, controller->events)
		if (placement_find(event, host->index))
			global_event_add_partial(event, NO_HOST, 0,
						 min_u64(host->until_ns, controller->fleet_ns));
	placement_remove_host(controller, host);
	host_table_remove(controller, host);
}

/* Frees the index of `saved` for `host`, which may be NULL. False when memory runs out. */
static bool vacate_index(struct controller *controller, const struct saved_host *saved,
			 const struct remote_host *host)
{
	const uint32_t index = saved->id % MAX_HOSTS;
	struct remote_host *occupant =
		index < controller->hosts.count ? host_table_get(controller, index) : NULL;

	if (!occupant || occupant == host)
		return true;
	if (!occupant->is_known)
		return host_table_set_id(controller, occupant, NO_HOST);
	evict_host(controller, occupant);
	return true;
}

/* A host that connected before the coordinator published it has had a provisional id. */
static struct remote_host *get_or_add_host(struct controller *controller,
					   const struct saved_host *saved)
{
	struct remote_host *host = host_table_find(controller, saved->name);

	if (host && host->is_known && host->id != saved->id) {
		host_table_forget(controller, host);
		host = NULL;
	}
	if (!vacate_index(controller, saved, host))
		return NULL;
	if (!host)
		return saved_host_add(controller, saved);
	if (host->is_known)
		return host;
	if (!host_table_set_id(controller, host, saved->id))
		return NULL;
	host->is_known = host->has_map = true;
	host->from_ns = saved->from_ns;
	if (host->is_joined)
		session_get_channel(controller, host);
	return host;
}

/* Takes over `saved->reported`. Returns NULL when memory runs out. */
static struct remote_host *copy_host(struct controller *controller, struct saved_host *saved)
{
	struct remote_host *host = get_or_add_host(controller, saved);

	if (!host)
		return NULL;
	if (saved->has_tunnels)
		remote_host_set_tunnels(controller, host);
	owned_ranges_free(&host->published);
	host->published = saved->reported;
	saved->reported = (struct owned_ranges){0};
	host->has_new_ranges = true;
	if (host->is_joined && host->has_reported_addresses)
		return host;
	owned_ranges_free(&host->reported);
	return owned_ranges_append(&host->reported, &host->published) ? host : NULL;
}

/* Visits each host of the coordinator, and appends its ranges to `reports`. */
static void copy_hosts(struct controller *controller, struct wire_reader *in,
		       struct owned_ranges *reports)
{
	const uint64_t visit_id = ++controller->visit_id;

	while (wire_remaining(in)) {
		struct saved_host saved;
		const size_t first = reports->list.count;
		struct remote_host *host =
			saved_host_decode(in, &saved) ? copy_host(controller, &saved) : NULL;

		owned_ranges_free(&saved.reported);
		if (!host || !owned_ranges_append(reports, &host->published))
			return wire_fail(in);
		host->visit_id = visit_id;
		for (size_t i = first; i < reports->list.count; i++)
			reports->list.items[i].host = host->index;
	}
}

/* Appends the coordinator's changes that the log lacks. Hosts report overcounting to each member.
 */
static void copy_log(struct controller *controller, const struct address_map *source,
		     const struct owned_ranges *removed, const struct owned_ranges *added)
{
	struct address_map *map = &controller->address_map;
	const uint64_t copied_ns = controller->copied_change_ns;

	VECTOR_FOR_EACH (change, &source->log) {
		if (change->kind == ADDRESS_OVERCOUNTED || change->until_ns <= copied_ns)
			continue;
		address_map_log_change(map, *change);
		controller->copied_change_ns =
			max_u64(controller->copied_change_ns, change->until_ns);
	}
	if (!map->effective_ns) {
		map->log_start_ns = source->log_start_ns;
	} else if (source->log_start_ns > map->effective_ns ||
		   source->effective_ns < map->effective_ns) {
		/* The source's log is truncated, or a new coordinator lacks the last version. */
		address_map_log_ranges(map, removed, source->effective_ns);
		address_map_log_ranges(map, added, source->effective_ns);
	}
	map->effective_ns = source->effective_ns;
}

static void finish_version(struct controller *controller, uint64_t previous_ns)
{
	const struct address_map *map = &controller->address_map;

	address_sync_index_hosts(controller);
	FOR_EACH_POINTER (struct remote_host, host, controller->hosts) {
		if (host->is_known && !host->is_forgotten && host->visit_id != controller->visit_id)
			host_table_forget(controller, host);
		if (host->is_forgotten)
			host->until_ns = min_u64(host->until_ns,
						 max_u64(map->effective_ns, controller->fleet_ns));
	}
	follower_close_address_gaps(controller);
	placement_update_all(controller, min_u64(address_map_find_next_version(map, previous_ns),
						 map->effective_ns));
	FOR_EACH_POINTER (struct remote_host, host, controller->hosts)
		if (host->is_joined)
			follower_update_host(controller, host);
}

int controller_follow_hosts(struct controller *controller, const uint8_t *bytes, size_t size,
			    struct trumpet_error *error)
{
	struct wire_reader in = wire_reader_init(bytes, size);
	const uint64_t previous_ns = controller->address_map.effective_ns;
	struct owned_ranges reports = {0}, removed = {0}, added = {0};
	struct address_map source = {0};
	bool *is_replaced = malloc(MAX_HOSTS * sizeof(*is_replaced));

	/* The coordinator converts an older file, and then sends that. */
	if (!is_replaced || wire_get_varint(&in) != HOSTS_FILE_VERSION) {
		free(is_replaced);
		return is_replaced ? 0 : error_no_memory(error);
	}
	memset(is_replaced, true, MAX_HOSTS * sizeof(*is_replaced));
	wire_get_varint(&in); /* the generation of the coordinator's next host id */
	address_map_restore(&source, &in);
	copy_hosts(controller, &in, &reports);
	owned_ranges_sort(&reports);

	const bool ok = !in.failed && address_map_update(&controller->address_map, is_replaced,
							 &reports, &removed, &added);

	if (ok) {
		copy_log(controller, &source, &removed, &added);
		finish_version(controller, previous_ns);
	}
	address_map_free(&source);
	owned_ranges_free(&reports);
	owned_ranges_free(&removed);
	owned_ranges_free(&added);
	free(is_replaced);
	return ok ? 0 : error_set(error, EIO, "cannot apply the coordinator's list of hosts");
}
