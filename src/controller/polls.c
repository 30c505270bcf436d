/* Collects the groups for which hosts may have suppressed rows, and polls the hosts for those. */
#include "controller/controller_state.h"

void polls_add_group(struct global_event *event, struct window_polls *polls, enum poll_scope scope,
		     uint32_t fingerprint)
{
	const struct flow_key key = {.src = fingerprint};
	const uint32_t old_count = polls->groups.count;

	if (scope <= polls->scope)
		return;
	event->needs_poll = true;
	if (!event->schema->keyed || !row_table_upsert(&polls->groups, &key, row_key_hash(&key)))
		polls->scope = POLL_ALL;
	/* Every host gets the list, so a long one costs more than all of the suppressed rows. */
	else if ((polls->listed_counts[scope] += polls->groups.count - old_count) >
		 max_u64(MIN_LISTED_GROUPS, FINGERPRINTS_PER_ROW * polls->max_suppressed_rows))
		polls->scope = scope;
}

/* Only an unkeyed event has finished hosts, since each host has at most one row. */
void pending_window_visit_finished_hosts(struct controller *controller,
					 const struct global_event *event,
					 const struct pending_window *pending)
{
	controller->visit_id++;
	for (size_t i = 0; !event->schema->keyed && i < pending->contributions.count; i++) {
		struct remote_host *host =
			host_table_find_by_id(controller, pending->contributions.items[i].host_id);

		if (host && host->incarnation == pending->contributions.items[i].incarnation)
			host->visit_id = controller->visit_id;
	}
}

static void request_progress(struct controller *controller, const struct global_event *event,
			     uint64_t end_ns)
{
	VECTOR_FOR_EACH (placement, &event->placements) {
		struct remote_host *host = host_table_get(controller, placement->host_index);

		if (host->is_joined &&
		    end_ns > max_u64(host->progress_requested_ns, host->progress_ns))
			wire_put_window_end(
				channel_begin_message(session_get_channel(controller, host),
						      MESSAGE_ASK_PROGRESS),
				host->progress_requested_ns = end_ns);
	}
}

static void poll_hosts(struct controller *controller, struct global_event *event,
		       struct pending_window *pending)
{
	struct window_polls *polls = &pending->polls;

	event->polled_window_count += !polls->barrier;
	polls->barrier = ++controller->last_barrier;
	polls->polled_ns = controller->clock.ns;
	pending_window_visit_finished_hosts(controller, event, pending);
	VECTOR_FOR_EACH (placement, &event->placements) {
		struct remote_host *host = host_table_get(controller, placement->host_index);

		if (!host->is_joined || !placement->is_sent ||
		    host->visit_id == controller->visit_id)
			continue;

		struct buffer *out = channel_begin_item(session_get_channel(controller, host),
							MESSAGE_POLL, pending->end_ns / NS_PER_MS);
		wire_put_varint(out, event->id);
		wire_put_varint(out, polls->scope);
		wire_put_varint(out, polls->groups.count - polls->polled_count);
		for (uint32_t i = polls->polled_count; i < polls->groups.count; i++)
			wire_put_varint(out, row_table_at(&polls->groups, i)->key.src);
		session_request_barrier(host, polls->barrier);
		host->progress_requested_ns = max_u64(host->progress_requested_ns, pending->end_ns);
		controller->counters[CONTROLLER_POLLS]++;
	}
}

void polls_send(struct controller *controller, struct global_event *event)
{
	if (!event->needs_poll || !row_schema_is_screened(event->schema))
		return;
	event->needs_poll = false;
	FOR_EACH_POINTER (struct pending_window, pending, event->windows) {
		struct window_polls *polls = &pending->polls;

		if (pending->end_ns > event->suppress_until_ns)
			continue;
		if (polls->scope == POLL_ALL)
			polls->polled_count = polls->groups.count;
		if (polls->polled_count < polls->groups.count || polls->polled_scope < polls->scope)
			poll_hosts(controller, event, pending);
		else if (!polls->has_requested_progress)
			request_progress(controller, event, pending->end_ns);
		polls->polled_count = polls->groups.count;
		polls->polled_scope = polls->scope;
		polls->has_requested_progress = true;
	}
}
