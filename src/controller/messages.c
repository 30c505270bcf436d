/* Handlers for the hosts' messages. protocol/messages.h lists their fields. */
#include "controller/controller_state.h"

static void handle_join(struct controller *controller, struct remote_host *host,
			struct wire_reader *in)
{
	const bool learns_addresses = wire_get_bounded(in, 1),
		   has_tunnels = wire_get_bounded(in, 1);
	const uint64_t effective_ns = wire_get_time(in);

	host->prior_release_ns = wire_get_time(in);
	if (in->failed)
		return;
	controller->is_map_stale |= !host->is_known;
	controller->needs_save |= host->is_stopped || host->down_since_ns ||
				  learns_addresses != host->learns_addresses;
	host->learns_addresses = learns_addresses;
	if (has_tunnels)
		remote_host_set_tunnels(controller, host);

	host->is_joined = true;
	host->is_stopped = host->has_been_up = host->has_reported_addresses = false;
	host->progress_ns = host->timed_out_ns = host->last_status_ns = host->down_since_ns = 0;
	host->claimed_progress_ns = 0;
	host->grace_until_ns = controller->clock.ns + controller->settings.deadline_ns;
	session_send_cluster_view(controller, host);
	wire_put_varint(channel_begin_message(session_get_channel(controller, host), MESSAGE_SHED),
			controller->shed_bytes);
	address_sync_host(controller, host, effective_ns);
	placement_sync_host(controller, host);
	reports_expect_duplicates(controller);
}

static void handle_adopted(struct controller *controller, struct remote_host *host,
			   struct wire_reader *in)
{
	host->adopted_ns = wire_get_time(in);
	host->unacked_map_ns =
		address_map_find_next_version(&controller->address_map, host->adopted_ns);

	const bool resends_rows = wire_get_bounded(in, true);

	if (!controller_is_follower(controller))
		return;
	follower_update_host(controller, host);
	/* A follower that learned of the version late has not ignored those rows. */
	if (resends_rows)
		reports_expect_duplicates(controller);
}

static void handle_started(struct controller *controller, struct remote_host *host,
			   struct wire_reader *in)
{
	const uint64_t time_ns = wire_get_bounded(in, NEVER - 1);

	if (host->restart_gap_ns)
		remote_host_report_gap(controller, host, GAP_DOWN,
				       max_u64(host->restart_gap_ns, host->gap_reported_ns),
				       time_ns ?: controller->fleet_ns);
	host->restart_gap_ns = 0;
	while (wire_remaining(in)) {
		struct global_event *event = event_table_get(controller, wire_get_varint(in));
		struct placement *placement = event ? placement_find_any(event, host->index) : NULL;

		if (!placement || placement->installed_ns != NEVER)
			continue;
		placement->installed_ns = time_ns;

		/* The host has dropped the windows that an earlier controller released. */
		const uint64_t released_ns = round_down(host->prior_release_ns, event->every_ns);

		if (released_ns > max_u64(event->evaluated_ns, time_ns)) {
			placement->installed_ns = released_ns;
			remote_host_report_gap(controller, host, GAP_BACKLOG, event->evaluated_ns,
					       released_ns);
		}
	}
}

static void handle_event_gap(struct controller *controller, struct remote_host *host,
			     struct wire_reader *in)
{
	struct global_event *event = event_table_get(controller, wire_get_varint(in));
	const enum gap_cause cause = wire_get_bounded(in, GAP_CAUSE_COUNT - 1);
	const uint64_t from_ns = wire_get_time(in), until_ns = wire_get_time(in);

	if (!event || in->failed)
		return;
	global_event_add_partial(event, host->id, from_ns, until_ns);
	if (until_ns > host->delivered_ns)
		global_event_report_gap(controller, event, host->name, cause, from_ns, until_ns);
}

static void handle_gap(struct controller *controller, struct remote_host *host,
		       struct wire_reader *in)
{
	const enum gap_cause cause = wire_get_bounded(in, GAP_CAUSE_COUNT - 1);
	const uint64_t from_ns = wire_get_time(in), until_ns = wire_get_time(in);
	const bool is_duplicate = wire_get_bounded(in, 1);

	if (in->failed)
		return;
	time_set_add(&host->gaps, from_ns, until_ns);
	/* After a step of the host's clock, `until_ns` can be far in the future. */
	if (!is_duplicate)
		remote_host_report_gap(controller, host, cause, from_ns,
				       min_u64(until_ns, controller->fleet_ns + NS_PER_S));
}

void remote_host_advance_progress(struct controller *controller, struct remote_host *host)
{
	const uint64_t watermark_ns = min_u64(host->claimed_progress_ns, host->unacked_map_ns);

	controller->needs_evaluation = true;
	if (watermark_ns <= host->progress_ns || host->is_ahead_of_map)
		return;
	controller->counters[CONTROLLER_PROGRESS]++;
	host->delivered_ns = max_u64(host->delivered_ns, watermark_ns);
	host->progress_ns = watermark_ns;
	host->last_advance_ns = controller->clock.ns;
	host->report_delay_ns =
		sub_saturate_u64(controller->clock.unix_ns + host->clock_error_ns, watermark_ns);
	if (host->has_been_up || !host->is_known || !host->has_reported_addresses ||
	    host->has_new_ranges || inventory_sync_is_loading(controller, host) ||
	    watermark_ns <= max_u64(host->from_ns, host->ranges_effective_ns))
		return;
	host->has_been_up = true;
	logger_printf(controller->settings.logger, TRUMPET_LOG_INFO, "host %s is up", host->name);
}

static void handle_progress(struct controller *controller, struct remote_host *host,
			    struct wire_reader *in)
{
	const uint64_t watermark_ns = min_u64(wire_get_window_end(in), host->unacked_map_ns);
	const uint64_t barrier = wire_get_bounded(in, host->barrier_sent);
	const uint64_t flags = wire_get_bounded(in, PROGRESS_HAS_BACKLOG | PROGRESS_NEEDS_RELEASE);

	if (in->failed)
		return;
	host->barrier_acked = barrier;
	host->claimed_progress_ns = watermark_ns;
	host->needs_release = flags & PROGRESS_NEEDS_RELEASE;
	if (flags & PROGRESS_HAS_BACKLOG && watermark_ns > host->progress_ns)
		host->grace_until_ns = controller->clock.ns + controller->settings.deadline_ns;
	remote_host_advance_progress(controller, host);
}

static void handle_loads(struct controller *controller, const struct remote_host *host,
			 struct wire_reader *in)
{
	for (wire_get_varint(in); wire_remaining(in);) {
		struct global_event *event = event_table_get(controller, wire_get_varint(in));
		struct placement *placement = event ? placement_find(event, host->index) : NULL;
		const uint32_t load = wire_get_bounded(in, MAX_LOAD);

		if (placement) {
			placement->load = load;
			event->has_new_loads = true;
		}
	}
}

static void handle_status(struct controller *controller, struct remote_host *host,
			  struct wire_reader *in)
{
	const uint64_t packets = host->counters[COUNTER_PACKETS];
	const uint64_t elapsed_ns = controller->clock.ns - host->last_status_ns;

	for (size_t i = 0; i < COUNTER_COUNT && wire_remaining(in); i++)
		host->counters[i] = wire_get_varint(in);
	if (host->last_status_ns && elapsed_ns)
		host->packets_per_second =
			(double)sub_saturate_u64(host->counters[COUNTER_PACKETS], packets) *
			NS_PER_S / (double)elapsed_ns;
	host->last_status_ns = controller->clock.ns;
}

static void handle_goodbye(struct controller *controller, struct remote_host *host)
{
	host->is_stopped = controller->needs_save = true;
	controller->tick_due_ns = 0;
	logger_printf(controller->settings.logger, TRUMPET_LOG_INFO,
		      "host %s stopped; its groups are partial until it returns or is forgotten",
		      host->name);
}

static void handle_recording(struct controller *controller, const struct remote_host *host,
			     struct wire_reader *in)
{
	const uint64_t incident_id = wire_get_bounded(in, INT64_MAX);
	const bool is_partial = wire_get_bounded(in, true);

	if (!in->failed && controller->callbacks.on_recording)
		controller->callbacks.on_recording(controller->callbacks.user, incident_id,
						   host->name, is_partial, in->next,
						   wire_remaining(in));
}

void host_message_dispatch(struct controller *controller, struct remote_host *host, uint64_t kind,
			   struct wire_reader *in)
{
	if (host->is_joined == (kind == MESSAGE_JOIN))
		return wire_fail(in);
	switch (kind) {
	case MESSAGE_JOIN:
		return handle_join(controller, host, in);
	case MESSAGE_MAP_ADOPTED:
		return handle_adopted(controller, host, in);
	case MESSAGE_RELEASED:
		host->prior_release_ns = wire_get_time(in);
		return;
	case MESSAGE_STARTED:
		return handle_started(controller, host, in);
	case MESSAGE_ROWS:
		return reports_handle_rows(controller, host, in);
	case MESSAGE_ASK_POLL:
	case MESSAGE_SUPPRESSED:
		return reports_handle_poll_items(controller, host, kind, in);
	case MESSAGE_EVENT_GAP:
		return handle_event_gap(controller, host, in);
	case MESSAGE_PROGRESS:
		return handle_progress(controller, host, in);
	case MESSAGE_LOADS:
		return handle_loads(controller, host, in);
	case MESSAGE_ADDRESSES:
		return address_sync_handle_report(controller, host, in);
	case MESSAGE_GAP:
		return handle_gap(controller, host, in);
	case MESSAGE_STALE_MAP:
		return address_sync_handle_stale_map(controller, host, in);
	case MESSAGE_TUNNELS:
		return remote_host_set_tunnels(controller, host);
	case MESSAGE_STATUS:
		return handle_status(controller, host, in);
	case MESSAGE_GOODBYE:
		return handle_goodbye(controller, host);
	case MESSAGE_CAPTURED:
		return queries_handle_captured(controller, host, in);
	case MESSAGE_RECORDING:
		return handle_recording(controller, host, in);
	case MESSAGE_INVENTORY_BASE:
		return inventory_sync_handle_base(controller, host, in);
	case MESSAGE_INVENTORY_ADOPTED:
		return inventory_sync_handle_adopted(controller, host, in);
	default:
		wire_fail(in);
	}
}
