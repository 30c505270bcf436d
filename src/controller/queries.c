#include "controller/queries.h"

#include <errno.h>

#include "controller/controller_state.h"

int controller_add_query(struct controller *controller, const struct event_def *def,
			 const struct query_sink *sink)
{
	const int rc = event_table_find(controller, def->name)
			       ? -EEXIST
			       : controller_add_event(controller, def, 0, NULL);

	if (!rc)
		event_table_find(controller, def->name)->query = sink;
	return rc;
}

/* Returns the number of hosts that were sent the request. */
static size_t request_from_hosts(struct controller *controller, const struct global_event *event,
				 const placement_list *placements, uint64_t duration_ns)
{
	size_t sent_count = 0;

	VECTOR_FOR_EACH (placement, placements) {
		struct remote_host *host = host_table_get(controller, placement->host_index);
		const bool is_reachable = host->is_joined && !host->is_stopped;

		if (host->is_forgotten || placement->is_standby)
			continue;
		event->query->on_packets(event->query->user, host->name,
					 is_reachable ? 0 : CAPTURE_PARTIAL, 0, NULL, 0);
		if (is_reachable)
			CHANNEL_WRITE(session_get_channel(controller, host), MESSAGE_CAPTURE,
				      event->id, duration_ns);
		sent_count += is_reachable;
	}
	return sent_count;
}

size_t controller_request_capture(struct controller *controller, const char *name,
				  uint64_t duration_ns)
{
	const struct global_event *event = event_table_find(controller, name);

	return event ? request_from_hosts(controller, event, &event->placements, duration_ns) +
			       request_from_hosts(controller, event, &event->passive, duration_ns)
		     : 0;
}

void queries_handle_captured(struct controller *controller, const struct remote_host *host,
			     struct wire_reader *in)
{
	const struct global_event *event = event_table_get(controller, wire_get_varint(in));
	const unsigned flags = wire_get_bounded(in, CAPTURE_PARTIAL | CAPTURE_LAST);
	const uint64_t packet_count = wire_get_bounded(in, wire_remaining(in));

	if (!in->failed && event && event->query && event->schema->event->has_record_action)
		event->query->on_packets(event->query->user, host->name, flags, packet_count,
					 in->next, wire_remaining(in));
}

uint64_t controller_get_fleet_time(const struct controller *controller, uint64_t now_ns)
{
	return now_ns + controller->fleet_offset_ns;
}
