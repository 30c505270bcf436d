/* The table of hosts: their ids, states, timeouts and gaps. */
#include <errno.h>

#include "controller/controller_state.h"

/* A gap of a host whose clock error is larger than this is attributed to its clock. */
constexpr uint64_t MAX_CLOCK_ERROR_NS = NS_PER_S;

static bool has_name(const void *host, const void *name)
{
	return !strcmp(((const struct remote_host *)host)->name, name);
}

struct remote_host *host_table_find(const struct controller *controller, const char *name)
{
	return map_find(&controller->by_name, hash_string(name), has_name, name);
}

static uint32_t allocate_id(struct controller *controller)
{
	uint32_t index = 0;

	while (index < controller->hosts.count && host_table_get(controller, index))
		index++;
	/* The last generation is skipped, so that no id equals NO_HOST. */
	return index < MAX_HOSTS ? controller->host_generation % UINT16_MAX * MAX_HOSTS + index
				 : NO_HOST;
}

bool host_table_set_id(struct controller *controller, struct remote_host *host, uint32_t id)
{
	id = id == NO_HOST ? allocate_id(controller) : id;

	const size_t count = max_u64(controller->hosts.count, id % MAX_HOSTS + 1);

	if (id == NO_HOST || !VECTOR_RESERVE(&controller->hosts, count) ||
	    !VECTOR_RESERVE(&controller->flush_list, count))
		return false;
	while (controller->hosts.count < count)
		controller->hosts.items[controller->hosts.count++] = NULL;
	if (controller->hosts.items[host->index] == host)
		controller->hosts.items[host->index] = NULL;
	host->id = id;
	host->index = id % MAX_HOSTS;
	controller->hosts.items[host->index] = host;
	return true;
}

struct remote_host *host_table_add(struct controller *controller, const char *name, uint32_t id)
{
	struct remote_host *host = calloc(1, sizeof(*host));

	if (!host || !map_add(&controller->by_name, hash_string(name), host)) {
		free(host);
		return NULL;
	}
	if (!host_table_set_id(controller, host, id)) {
		map_remove(&controller->by_name, hash_string(name), host);
		free(host);
		return NULL;
	}
	snprintf(host->name, sizeof(host->name), "%s", name);
	host->until_ns = NEVER;
	host->session_serial = controller->forgotten_count << 32;
	host->last_rx_ns = controller->clock.ns;
	host->grace_until_ns = controller->clock.ns + controller->settings.deadline_ns;
	return host;
}

void host_table_remove(struct controller *controller, struct remote_host *host)
{
	size_t kept_count = 0;

	for (size_t i = 0; host->needs_flush && i < controller->flush_list.count; i++)
		if (controller->flush_list.items[i] != host)
			controller->flush_list.items[kept_count++] =
				controller->flush_list.items[i];
	controller->flush_list.count -= host->needs_flush;
	session_end(controller, host);
	if (!host->is_forgotten)
		map_remove(&controller->by_name, hash_string(host->name), host);
	controller->hosts.items[host->index] = NULL;
	owned_ranges_free(&host->reported);
	owned_ranges_free(&host->published);
	time_set_free(&host->gaps);
	time_set_free(&host->stale_map_times);
	time_set_free(&host->inventory.stale_times);
	VECTOR_FREE(&host->unsent_ids);
	free(host);
}

void remote_host_set_tunnels(struct controller *controller, struct remote_host *host)
{
	if (host->has_tunnels)
		return;
	host->has_tunnels = controller->has_tunnels = controller->needs_save = true;
	if (host->is_known)
		placement_add_tunnel_host(controller, host);
}

/* Gaps */

uint64_t remote_host_get_gap_start(const struct controller *controller,
				   const struct remote_host *host)
{
	return max_u64(max_u64(host->from_ns, host->gap_reported_ns),
		       host->delivered_ns
			       ?: min_u64(host->down_since_ns ?: NEVER, controller->resumed_ns));
}

void remote_host_report_gap(struct controller *controller, const struct remote_host *host,
			    enum gap_cause cause, uint64_t from_ns, uint64_t until_ns)
{
	from_ns = max_u64(from_ns, host->from_ns);
	if (host->event_count && cause != GAP_START && from_ns < until_ns)
		incidents_add_gap(controller->incidents,
				  &(struct gap){host->name, cause, from_ns, until_ns,
						.event_count = host->event_count});
}

/* Forgetting */

void host_table_forget(struct controller *controller, struct remote_host *host)
{
	session_end(controller, host);
	map_remove(&controller->by_name, hash_string(host->name), host);
	owned_ranges_free(&host->reported);
	owned_ranges_free(&host->published);
	host->is_forgotten = host->has_new_ranges = controller->is_map_stale = true;
	host->timed_out_ns = NEVER;
	controller->forgotten_count++;
	controller->host_generation++;
}

void host_table_expire(struct controller *controller, uint64_t time_ns)
{
	FOR_EACH_POINTER (struct remote_host, host, controller->hosts) {
		time_set_expire(&host->gaps, time_ns);
		time_set_expire(&host->stale_map_times, min_u64(time_ns, host->delivered_ns));
		if (host->until_ns > time_ns)
			continue;
		placement_remove_host(controller, host);
		host_table_remove(controller, host);
	}
}

/* State */

enum host_state remote_host_get_state(const struct remote_host *host)
{
	if (host->is_stopped)
		return HOST_STOPPED;
	if (!host->channel)
		return HOST_DOWN;
	if (!host->has_been_up)
		return HOST_JOINING;
	return host->progress_ns < host->timed_out_ns ? HOST_BEHIND : HOST_UP;
}

static void time_out_windows(struct controller *controller, struct remote_host *host)
{
	const bool is_connected = host->channel && !host->is_stopped;
	const bool has_clock_error =
		(uint64_t)llabs(host->clock_error_ns - controller->fleet_offset_ns) >
		MAX_CLOCK_ERROR_NS;

	/* Time out one heartbeat ahead, so that windows need not wait for the next check. */
	host->timed_out_ns = is_connected ? sub_saturate_u64(controller->fleet_ns,
							     controller->settings.deadline_ns)
					  : controller->fleet_ns + HEARTBEAT_NS;
	if (host->progress_ns >= host->timed_out_ns)
		return;
	remote_host_report_gap(controller, host,
			       is_connected && has_clock_error ? GAP_CLOCK : GAP_DOWN,
			       remote_host_get_gap_start(controller, host), controller->fleet_ns);
	host->gap_reported_ns = controller->fleet_ns;
}

static void check_timeouts(struct controller *controller, struct remote_host *host)
{
	const uint64_t now_ns = controller->clock.ns, silent_ns = now_ns - host->last_rx_ns;

	if (host->channel && !host->is_stopped && now_ns < host->planning_until_ns)
		return;
	if (host->channel &&
	    silent_ns > max_u64(controller->settings.deadline_ns, 2 * HOST_LIVENESS_NS)) {
		session_end(controller, host);
		if (host->is_known && !host->is_stopped)
			logger_printf(controller->settings.logger, TRUMPET_LOG_WARNING,
				      "host %s is down", host->name);
	}
	if (!host->is_known && !host->channel) {
		controller->forgotten_count++;
		return host_table_remove(controller, host);
	}
	if (now_ns < host->grace_until_ns && (!host->is_stopped || !host->channel))
		return;
	time_out_windows(controller, host);
	if (host->has_been_up && host->is_joined)
		host->restart_gap_ns = 0;
	if (host->channel)
		return;
	if (!host->down_since_ns) {
		host->down_since_ns = sub_saturate_u64(controller->clock.unix_ns, silent_ns);
		controller->needs_save = true;
	}
	if (silent_ns < controller->settings.forget_after_ns || controller_is_follower(controller))
		return;
	logger_printf(
		controller->settings.logger, TRUMPET_LOG_WARNING,
		"host %s has been down for --forget-after; it is forgotten, and its addresses "
		"are released",
		host->name);
	host_table_forget(controller, host);
}

void host_table_check_timeouts(struct controller *controller)
{
	FOR_EACH_POINTER (struct remote_host, host, controller->hosts)
		if (!host->is_forgotten)
			check_timeouts(controller, host);
	controller->needs_evaluation = true;
}

const char *host_state_name(enum host_state state)
{
	static const char *const names[] = {"joining", "up", "behind", "down", "stopped"};

	return names[state];
}

uint32_t controller_get_host_count(const struct controller *controller)
{
	return controller->hosts.count;
}

bool controller_get_host_status(const struct controller *controller, uint32_t index,
				struct controller_host_status *status)
{
	const struct remote_host *host = host_table_get(controller, index);

	if (!host || !host->is_known || host->is_forgotten)
		return false;
	*status = (struct controller_host_status){
		.name = host->name,
		.state = remote_host_get_state(host),
		.address = host->peer,
		.owned = host->owned,
		.learns_addresses = host->learns_addresses,
		.silent_ns = controller->clock.ns - host->last_rx_ns,
		.clock_error_ns = host->clock_error_ns,
		.round_trip_ns = host->channel ? channel_get_rtt(host->channel) : 0,
		.report_delay_ns = host->report_delay_ns,
		.event_count = host->event_count,
		.packets_per_second = host->is_joined ? host->packets_per_second : 0,
		.counters = host->counters,
	};
	return true;
}

int controller_forget_host(struct controller *controller, const char *name,
			   struct trumpet_error *error)
{
	struct remote_host *host = host_table_find(controller, name);

	if (!host)
		return error_set(error, ENOENT, "there is no host '%s'", name);
	if (host->channel && !host->is_stopped)
		return error_set(error, EBUSY, "host %s is connected; stop its monitor first",
				 name);
	host_table_forget(controller, host);
	return 0;
}
