/* The controller's main loop and its clocks. */
#include <errno.h>
#include <sodium.h>

#include "controller/controller_state.h"

constexpr uint64_t DEFAULT_DEADLINE_NS = 2 * NS_PER_S;
constexpr uint64_t DEFAULT_FORGET_AFTER_NS = 600 * NS_PER_S;
/* Between releases, acknowledgements of its progress keep a host's session alive. */
constexpr uint64_t RELEASE_INTERVAL_NS = 5 * HEARTBEAT_NS;
constexpr uint64_t EXPIRY_INTERVAL_NS = 10 * NS_PER_S;
/* A longer interval between two calls means that the controller itself was stalled. */
constexpr uint64_t STALL_NS = 5 * HEARTBEAT_NS;

int controller_new(const struct controller_settings *settings,
		   const struct controller_callbacks *callbacks, uint64_t now_ns,
		   struct controller **result, struct trumpet_error *error)
{
	struct controller *controller = calloc(1, sizeof(*controller));

	if (!controller)
		return error_no_memory(error);
	controller->settings = *settings;
	controller->settings.deadline_ns = settings->deadline_ns ?: DEFAULT_DEADLINE_NS;
	controller->settings.forget_after_ns = settings->forget_after_ns ?: DEFAULT_FORGET_AFTER_NS;
	controller->callbacks = *callbacks;
	controller->clock = (struct monotonic_clock){now_ns, now_ns};
	controller->fleet_ns = controller->resumed_ns = now_ns;
	controller->address_map.effective_ns = controller->address_map.log_start_ns =
		controller_is_follower(controller) ? 0 : max_u64(now_ns, 1);
	controller->stored_ns = settings->cluster.version ? 0 : NEVER;
	controller->replay_end_ns = controller->retry_due_ns = NEVER;
	randombytes_buf(controller->cookie_secret, sizeof(controller->cookie_secret));

	const int rc = VECTOR_PUSH(&controller->events, NULL) && reactions_init(controller) &&
				       inventory_sync_init(controller)
			       ? hosts_file_load(controller, error)
			       : error_no_memory(error);
	if (rc)
		controller_free(controller);
	else
		*result = controller;
	return rc;
}

/* Hosts back off while there is no controller, so they need time to reconnect. */
uint64_t controller_get_start_timeout(const struct controller *controller)
{
	if (controller->settings.is_takeover)
		return max_u64(controller->settings.deadline_ns, MAX_HELLO_INTERVAL_NS);
	return controller->settings.deadline_ns + 2 * MAX_HELLO_INTERVAL_NS;
}

void controller_free(struct controller *controller)
{
	incidents_free(controller->incidents);
	event_table_free(controller);
	VECTOR_FREE(&controller->names);
	VECTOR_FREE(&controller->missing_names);
	FOR_EACH_POINTER (struct remote_host, host, controller->hosts)
		host_table_remove(controller, host);
	VECTOR_FREE(&controller->hosts);
	VECTOR_FREE(&controller->flush_list);
	map_free(&controller->by_name);
	map_free(&controller->by_session);
	address_map_free(&controller->address_map);
	inventory_sync_free(&controller->inventory);
	arena_free(&controller->owned_sets);
	sodium_memzero(controller, sizeof(*controller));
	free(controller);
}

void controller_set_key(struct controller *controller, const struct auth_key *key)
{
	if (sodium_memcmp(controller->settings.key.bytes, key->bytes, KEY_BYTES) == 0)
		return;
	controller->settings.key = *key;
	FOR_EACH_POINTER (struct remote_host, host, controller->hosts)
		session_end(controller, host);
}

void controller_set_cluster_view(struct controller *controller, const struct cluster_view *view)
{
	controller->settings.cluster = *view;
	FOR_EACH_POINTER (struct remote_host, host, controller->hosts)
		if (host->is_joined)
			session_send_cluster_view(controller, host);
}

uint64_t controller_get_watermark(const struct controller *controller)
{
	return controller->releasable_ns;
}

void controller_set_stored_watermark(struct controller *controller, uint64_t stored_ns)
{
	controller->stored_ns = stored_ns;
}

void controller_set_time(struct controller *controller, uint64_t now_ns)
{
	/* A step or stall must be detected before it can exhaust a short deadline. */
	const uint64_t jump_ns =
		max_u64(2 * HEARTBEAT_NS, min_u64(STALL_NS, controller->settings.deadline_ns / 2));
	const bool has_stepped_back = now_ns + jump_ns < controller->clock.unix_ns;

	if (monotonic_clock_advance(&controller->clock, now_ns) > jump_ns || has_stepped_back) {
		FOR_EACH_POINTER (struct remote_host, host, controller->hosts) {
			host->grace_until_ns =
				max_u64(host->grace_until_ns,
					controller->clock.ns + controller->settings.deadline_ns);
			host->last_rx_ns = host->channel ? controller->clock.ns : host->last_rx_ns;
			host->error_period_end_ns = 0;
		}
		controller->clock_hold_ns =
			controller->settings.is_replay ? 0 : controller->clock.ns + STALL_NS;
	}
	controller->fleet_ns = now_ns + controller->fleet_offset_ns;
}

static int compare_int64(const void *a, const void *b)
{
	return COMPARE(*(const int64_t *)a, *(const int64_t *)b);
}

/* Takes the median of the controller's and the running hosts' clocks, which ignores an outlier. */
static void estimate_fleet_time(struct controller *controller)
{
	VECTOR(int64_t) errors = {0};

	if (!VECTOR_RESERVE(&errors, controller->hosts.count + 1))
		return;
	errors.items[errors.count++] = 0;
	FOR_EACH_POINTER (const struct remote_host, host, controller->hosts)
		if (host->is_joined && host->last_advance_ns + STALL_NS > controller->clock.ns)
			errors.items[errors.count++] = host->clock_error_ns;
	qsort(errors.items, errors.count, sizeof(int64_t), compare_int64);
	controller->fleet_offset_ns = errors.items[(errors.count - 1) / 2];
	controller->fleet_ns = controller->clock.unix_ns + controller->fleet_offset_ns;
	VECTOR_FREE(&errors);
}

/* A host is never released beyond its own progress. */
static void send_releases(struct controller *controller, uint64_t watermark_ns)
{
	const bool is_due = controller->clock.ns >= controller->release_due_ns;

	if (is_due)
		controller->release_due_ns = controller->clock.ns + RELEASE_INTERVAL_NS;
	FOR_EACH_POINTER (struct remote_host, host, controller->hosts) {
		const uint64_t evaluated_ns = min_u64(watermark_ns, host->progress_ns);

		if (host->is_joined && (is_due || host->needs_release))
			CHANNEL_WRITE(session_get_channel(controller, host), MESSAGE_RELEASE,
				      min_u64(evaluated_ns, controller->stored_ns), evaluated_ns);
	}
}

static void expire_state(struct controller *controller, struct event_watermarks watermarks)
{
	/* Hosts retain their windows for this long, and may send them late. */
	const uint64_t oldest_ns = sub_saturate_u64(controller->fleet_ns, HOST_RETENTION_NS);

	host_table_expire(controller, watermarks.last_start_ns);
	inventory_sync_expire(controller, watermarks.evaluated_ns, watermarks.last_start_ns);
	if (controller->clock.ns < controller->expiry_due_ns)
		return;
	controller->expiry_due_ns = controller->clock.ns + EXPIRY_INTERVAL_NS;
	address_map_expire(&controller->address_map, min_u64(watermarks.last_start_ns, oldest_ns));
	contributors_expire(controller);

	uint64_t delivered_ns = watermarks.evaluated_ns;

	FOR_EACH_POINTER (const struct remote_host, host, controller->hosts)
		if (!host->is_stopped && !host->is_forgotten)
			delivered_ns = min_u64(delivered_ns, host->delivered_ns);
	FOR_EACH_POINTER (struct global_event, event, controller->events)
		if (!event->late_windows.count)
			firing_expire_groups(event, max_u64(delivered_ns, oldest_ns));
}

static void run_heartbeat(struct controller *controller)
{
	controller->tick_due_ns = controller->clock.ns + HEARTBEAT_NS;
	if (!controller->settings.is_replay) {
		estimate_fleet_time(controller);
		host_table_check_timeouts(controller);
	}
	/*
	 * Release only what an earlier run evaluated, so that the caller has had time to store it.
	 */
	send_releases(controller, controller->releasable_ns);

	const struct event_watermarks watermarks = windows_evaluate_all(controller);

	controller->releasable_ns = watermarks.evaluated_ns;
	/* Once a host is released past an address change, it no longer reports the change's time.
	 */
	controller->needs_save |= controller->address_map.open_gaps.count > 0;
	expire_state(controller, watermarks);
	FOR_EACH_POINTER (struct global_event, event, controller->events)
		shares_rebalance(controller, event);
}

uint64_t controller_run(struct controller *controller, uint64_t now_ns)
{
	controller_set_time(controller, now_ns);

	const uint64_t inventory_delay_ns = inventory_sync_run(controller);
	const uint64_t map_delay_ns = address_sync_run(controller);

	if (controller->needs_evaluation)
		windows_evaluate_ready(controller);
	if (controller->clock.ns >= controller->tick_due_ns)
		run_heartbeat(controller);
	event_table_reap(controller);
	sessions_flush(controller);
	return min_u64(min_u64(inventory_delay_ns, map_delay_ns),
		       sub_saturate_u64(min_u64(controller->tick_due_ns, controller->retry_due_ns),
					controller->clock.ns));
}

void controller_begin_replay(struct controller *controller, uint64_t first_ns)
{
	controller_set_time(controller, first_ns);
	controller->replay_span.start_ns = first_ns;
	FOR_EACH_POINTER (struct global_event, event, controller->events)
		global_event_start(controller, event, first_ns);
}

void controller_end_replay(struct controller *controller, uint64_t last_ns)
{
	controller->replay_end_ns = last_ns;
	controller->replay_span =
		window_span_from_packets(controller->replay_span.start_ns, last_ns);
}

void controller_set_shed_bytes(struct controller *controller, uint32_t bytes)
{
	controller->shed_bytes = bytes;
	FOR_EACH_POINTER (struct remote_host, host, controller->hosts)
		if (host->is_joined)
			wire_put_varint(channel_begin_message(session_get_channel(controller, host),
							      MESSAGE_SHED),
					bytes);
}

const uint64_t *controller_get_counters(const struct controller *controller)
{
	return controller->counters;
}
