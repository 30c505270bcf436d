/*
 * The `hosts` file: a format version, the address map, and each host with the addresses that it
 * reported. Version 1 has a list of effective times in place of the map's log, and reports only for
 * hosts with --local.
 */
#include <errno.h>

#include "controller/controller_state.h"

enum { VERSION_1_TIME_COUNT = 32 };

void hosts_file_save(struct controller *controller)
{
	SCOPED_BUFFER out = {0};

	controller->needs_save = false;
	if (!controller->callbacks.save_hosts)
		return;
	wire_put_varint(&out, HOSTS_FILE_VERSION);
	wire_put_varint(&out, controller->host_generation);
	address_map_save(&controller->address_map, &out);
	FOR_EACH_POINTER (const struct remote_host, host, controller->hosts) {
		if (!host->is_known || host->is_forgotten)
			continue;
		wire_put_varint(&out, host->id);
		wire_put_block(&out, host->name, strlen(host->name));
		wire_put_varint(&out, host->from_ns);
		wire_put_varint(&out, host->learns_addresses);
		wire_put_varint(&out, host->has_tunnels);
		wire_put_varint(&out, host->is_stopped);
		owned_ranges_encode(&out, &host->reported, ENCODING_REPORT);
		wire_put_varint(&out, host->boot_id);
		wire_put_varint(&out, host->down_since_ns);
	}
	if (!out.failed)
		controller->callbacks.save_hosts(controller->callbacks.user,
						 (const uint8_t *)out.bytes.items, out.bytes.count);
}

/* Reads the fields that both versions share. */
static bool decode_common_fields(struct wire_reader *in, struct saved_host *saved)
{
	*saved = (struct saved_host){.id = wire_get_bounded(in, NO_HOST - 1)};

	const struct wire_reader name = wire_get_block(in);

	memcpy(saved->name, name.next, min_u64(wire_remaining(&name), MAX_HOST_NAME_BYTES));
	saved->from_ns = wire_get_time(in);
	saved->learns_addresses = wire_get_bounded(in, 1);
	saved->has_tunnels = wire_get_bounded(in, 1);
	saved->is_stopped = wire_get_bounded(in, 1);
	return !in->failed && host_name_is_valid(saved->name);
}

bool saved_host_decode(struct wire_reader *in, struct saved_host *saved)
{
	if (!decode_common_fields(in, saved))
		return false;
	owned_ranges_decode(in, &saved->reported, ENCODING_REPORT);
	saved->boot_id = wire_get_varint(in);
	saved->down_since_ns = wire_get_time(in);
	return !in->failed;
}

struct remote_host *saved_host_add(struct controller *controller, const struct saved_host *saved)
{
	struct remote_host *host = host_table_add(controller, saved->name, saved->id);
	const bool is_down = saved->down_since_ns || saved->is_stopped;

	if (!host)
		return NULL;
	host->is_known = host->has_new_ranges = true;
	host->from_ns = saved->from_ns;
	host->learns_addresses = saved->learns_addresses;
	host->has_tunnels = saved->has_tunnels;
	controller->has_tunnels |= host->has_tunnels;
	host->is_stopped = saved->is_stopped;
	host->boot_id = saved->boot_id;
	host->down_since_ns = saved->down_since_ns;
	host->last_rx_ns = min_u64(host->last_rx_ns, host->down_since_ns ?: NEVER);
	host->grace_until_ns =
		is_down && controller->settings.is_takeover
			? 0
			: controller->clock.ns + controller_get_start_timeout(controller);
	return host;
}

/* On error, fails the reader and returns NULL. */
static struct remote_host *load_host(struct controller *controller, struct wire_reader *in,
				     bool (*decode)(struct wire_reader *, struct saved_host *))
{
	struct saved_host saved;
	struct remote_host *host =
		decode(in, &saved) && saved.id % MAX_HOSTS >= controller->hosts.count
			? saved_host_add(controller, &saved)
			: NULL;

	if (host) {
		host->reported = saved.reported;
	} else {
		owned_ranges_free(&saved.reported);
		wire_fail(in);
	}
	return host;
}

static void load_version_1(struct controller *controller, struct wire_reader *in)
{
	struct address_map *map = &controller->address_map;
	struct owned_ranges declared = {0};

	map->effective_ns = map->log_start_ns = wire_get_time(in) ?: map->effective_ns;
	for (size_t i = 1; i < VERSION_1_TIME_COUNT; i++)
		wire_get_time(in);
	owned_ranges_decode(in, &map->ranges, ENCODING_MAP);
	while (wire_remaining(in) && load_host(controller, in, decode_common_fields)) {
		owned_ranges_decode(in, &declared, ENCODING_MAP); /* skipped: the map has them */
		owned_ranges_free(&declared);
	}
	for (size_t i = 0; i < map->ranges.list.count; i++) {
		struct owned_range owned = map->ranges.list.items[i];
		struct remote_host *host = owned.host < controller->hosts.count
						   ? host_table_get(controller, owned.host)
						   : NULL;

		owned.host = 0;
		owned.kind = host && host->learns_addresses ? OWNED_LEARNED : OWNED_DECLARED;
		if (host && !VECTOR_PUSH(&host->reported.list, owned))
			wire_fail(in);
	}
}

static void load_version_2(struct controller *controller, struct wire_reader *in)
{
	controller->host_generation = wire_get_bounded(in, UINT16_MAX);
	address_map_restore(&controller->address_map, in);
	while (wire_remaining(in))
		load_host(controller, in, saved_host_decode);
}

int hosts_file_load(struct controller *controller, struct trumpet_error *error)
{
	if (!controller->settings.saved_hosts)
		return 0;
	if (controller_is_follower(controller))
		return controller_follow_hosts(controller, controller->settings.saved_hosts,
					       controller->settings.saved_hosts_size, error);

	struct wire_reader in = wire_reader_init(controller->settings.saved_hosts,
						 controller->settings.saved_hosts_size);
	const uint64_t version = wire_get_varint(&in);

	if (version > HOSTS_FILE_VERSION)
		return error_set(error, EIO, "the list of hosts was saved by a later version");
	if (version == 1)
		load_version_1(controller, &in);
	else
		load_version_2(controller, &in);
	if (in.failed || !version)
		return error_set(error, EIO,
				 "the list of hosts is damaged; remove the file `hosts` from the "
				 "state directory");
	/* The map's indexes are not saved. */
	controller->is_map_stale = true;
	address_sync_run(controller);
	return controller->is_map_stale ? error_no_memory(error) : 0;
}
