/* Dispatches one controller's messages to the parts of the uplink, and sends their output. */
#include "host/uplink/link.h"

#include <inttypes.h>

#include "protocol/threshold_split.h"

/* A capture reads the cores' rings this often, so that they do not overwrite unread packets. */
constexpr uint64_t CAPTURE_POLL_NS = 2 * NS_PER_MS;
/* Past this backlog a capture's packets are dropped, since they would delay the windows. */
enum { MAX_CAPTURE_BACKLOG_BYTES = 1 << 20 };

static void on_recording(void *user, const struct recording_request *request,
			 const struct recording *recording)
{
	struct channel *channel = ((struct uplink_link *)user)->session.channel;

	if (!channel)
		return;

	const bool is_capture = request->capture.until_ns;
	const bool is_dropped = is_capture && recording->packet_count &&
				channel_get_backlog(channel) > MAX_CAPTURE_BACKLOG_BYTES;
	const unsigned flags = (recording->partial || is_dropped ? CAPTURE_PARTIAL : 0) |
			       (request->capture.is_last_part ? CAPTURE_LAST : 0);
	struct buffer *out =
		is_capture ? CHANNEL_WRITE(channel, MESSAGE_CAPTURED, request->capture.event_id,
					   flags, is_dropped ? 0 : recording->packet_count)
			   : CHANNEL_WRITE(channel, MESSAGE_RECORDING, request->incident,
					   recording->partial);

	for (size_t i = 0; !is_dropped && i < recording->vectors.count; i++)
		packet_vector_encode(out, &recording->vectors.items[i]);
}

/* A capture ends with its event, and with the session, which assigned the event's id. */
static bool is_capture_obsolete(void *user, const struct recording_request *request)
{
	const struct remote_trigger *trigger = trigger_set_find(
		&((struct uplink_link *)user)->triggers, request->capture.event_id);

	return !trigger || trigger->schema->event != request->event;
}

/* Returns the time by which every controller has released its windows. */
static uint64_t get_common_release(const struct uplink *uplink)
{
	uint64_t released_ns = NEVER;

	FOR_EACH_LINK (link, uplink)
		if (link->fence || link->triggers.is_synced ||
		    !TAILQ_EMPTY(&link->triggers.triggers))
			released_ns = min_u64(released_ns, link->results.released_ns);
	return released_ns == NEVER ? 0 : released_ns;
}

struct uplink_link *link_new(struct uplink *uplink, const struct uplink_destination *destination)
{
	const struct uplink_link *first = TAILQ_FIRST(&uplink->links);
	struct uplink_link *link = malloc(sizeof(*link));
	struct uplink_settings settings = uplink->settings;

	if (!link)
		return NULL;
	*link = (struct uplink_link){
		.uplink = uplink,
		.results = {.session = &link->session,
			    .triggers = &link->triggers,
			    .delivered_ns = first ? first->results.delivered_ns : 0,
			    .released_ns = get_common_release(uplink),
			    .is_finished = uplink->is_finished},
		.recordings = {uplink->host, on_recording, .user = link},
	};
	if (destination->seed_index == NO_SEED)
		settings.controller =
			endpoint_format(&destination->address.any, link->address_text);
	else if (settings.seed_count)
		settings.controller = settings.seed_names[destination->seed_index];
	session_init(&link->session, &settings, destination, uplink->boot_id);
	link->session.clock = uplink->clock;
	link->session.last_rx_ns = uplink->clock.ns;
	trigger_set_init(&link->triggers, &uplink->pool, &link->session, &link->results);
	address_report_add_cursor(&uplink->addresses, &link->address_cursor);
	if (first)
		gap_report_merge(&link->results.gaps, &first->results.gaps);
	TAILQ_INSERT_TAIL(&uplink->links, link, entry);
	return link;
}

void link_free(struct uplink_link *link)
{
	TAILQ_REMOVE(&link->uplink->links, link, entry);
	recording_jobs_free(&link->recordings);
	inventory_receiver_free(&link->inventory);
	result_log_free(&link->results);
	trigger_set_free(&link->triggers);
	address_cursor_remove(&link->address_cursor);
	session_free(&link->session);
	free(link);
}

/* Resets the record of what was reported, so that the next session reports it again. */
static void reset_session_state(struct uplink_link *link)
{
	link->is_goodbye_sent = link->is_follower = false;
	link->sent_adoption_ns = NEVER;
	link->status_due_ns = 0;
	trigger_set_end_session(&link->triggers);
	recording_jobs_cancel_captures(&link->recordings, is_capture_obsolete);
	result_log_end_session(&link->results);
	address_cursor_end_session(&link->address_cursor);
}

void link_end_session(struct uplink_link *link)
{
	session_close(&link->session);
	reset_session_state(link);
}

/* Receiving */

static void handle_shares(struct uplink_link *link, struct wire_reader *in)
{
	const uint64_t from_ns = wire_get_time(in), delivered_ns = link->results.delivered_ns;

	while (wire_remaining(in)) {
		const uint64_t id = wire_get_varint(in), share = wire_get_bounded(in, SHARE_TOTAL);
		struct remote_trigger *trigger = trigger_set_find(&link->triggers, id);

		if (trigger && remote_trigger_set_share(trigger, share, from_ns, delivered_ns))
			result_log_send_suppressed(&link->results, trigger, from_ns);
	}
}

static void handle_release(struct uplink_link *link, struct wire_reader *in)
{
	struct uplink *uplink = link->uplink;
	struct result_log *log = &link->results;
	/* An unevaluated window ends after the release, and may start this much before it. */
	const uint64_t window_ns = host_get_longest_window(uplink->host);

	result_log_handle_message(log, MESSAGE_RELEASE, in);

	/* Any link may take over another's unevaluated windows, and then needs their gaps. */
	const uint64_t released_ns = get_common_release(uplink);

	FOR_EACH_LINK (other, uplink) {
		gap_report_expire(&other->results.gaps, sub_saturate_u64(released_ns, window_ns));
		if (other == link || !other->fence)
			address_cursor_release(&other->address_cursor, &uplink->addresses,
					       other == link ? log->released_ns : released_ns);
	}
	host_map_expire(&uplink->pool.map, sub_saturate_u64(log->delivered_ns, window_ns));
}

static void handle_record(struct uplink_link *link, struct wire_reader *in)
{
	const uint64_t incident = wire_get_varint(in), id = wire_get_varint(in);
	const struct remote_trigger *trigger = trigger_set_find(&link->triggers, id);
	struct recording_request request = {incident, trigger ? trigger->schema->event : NULL,
					    .group = wire_get_flow_key(in)};

	request.opened_ns = wire_get_time(in);
	for (size_t i = 0; i < ARRAY_SIZE(request.attribute_keys) && wire_remaining(in); i++)
		request.attribute_keys[i] = wire_get_varint(in);
	if (!in->failed)
		recording_jobs_start(&link->recordings, &request);
}

/* The capture begins with the packets that the cores have recorded since they got the event. */
static void handle_capture(struct uplink_link *link, struct wire_reader *in)
{
	const uint32_t id = wire_get_bounded(in, UINT32_MAX);
	const uint64_t duration_ns = wire_get_bounded(in, NEVER / 4);
	const struct remote_trigger *trigger = trigger_set_find(&link->triggers, id);
	const uint64_t now_ns = host_get_time(link->uplink->host) ?: link->session.clock.unix_ns;
	const struct recording_request request = {
		.event = trigger ? trigger->schema->event : NULL,
		.capture = {trigger ? min_u64(trigger->started_ns, now_ns) : now_ns,
			    now_ns + duration_ns + 1, id, .is_last_part = true}};

	if (!in->failed)
		recording_jobs_start(&link->recordings, &request);
}

static void handle_synced(struct uplink_link *link, struct wire_reader *in)
{
	trigger_set_handle_synced(&link->triggers, in);
	membership_handle_synced(link);
	/* This controller does not know the shares by which rows were suppressed so far. */
	result_log_send_suppressed(&link->results, NULL, 0);
}

static void dispatch_message(struct uplink_link *link, uint64_t type, struct wire_reader *in)
{
	switch (type) {
	case MESSAGE_CLUSTER:
		return membership_handle_view(link, in);
	case MESSAGE_ADDRESS_MAP:
		return host_map_receive(&link->uplink->pool.map, in);
	case MESSAGE_EVENTS:
		trigger_set_handle_events(&link->triggers, in);
		return membership_adopt_results(link);
	case MESSAGE_REMOVE:
		return trigger_set_handle_remove(&link->triggers, in);
	case MESSAGE_SYNCED:
		return handle_synced(link, in);
	case MESSAGE_SHARES:
		return handle_shares(link, in);
	case MESSAGE_RELEASE:
		return handle_release(link, in);
	case MESSAGE_SHED:
		return host_set_shed_bytes(link->uplink->host, wire_get_bounded(in, UINT32_MAX));
	case MESSAGE_CAPTURE:
		return handle_capture(link, in);
	case MESSAGE_RECORD:
		return handle_record(link, in);
	case MESSAGE_INVENTORY_CHANGES:
		return inventory_receiver_handle_changes(&link->inventory, in);
	case MESSAGE_INVENTORY_COMMIT:
		return inventory_receiver_handle_commit(&link->inventory, link->uplink->host,
							&link->session,
							&link->uplink->inventory_change, in);
	default:
		return result_log_handle_message(&link->results, type, in);
	}
}

static void begin_session(struct uplink_link *link)
{
	const struct uplink *uplink = link->uplink;

	reset_session_state(link);
	link->has_sent_tunnels = uplink->has_tunnels;
	link->joined_map_ns = uplink->pool.map.received.effective_ns;
	CHANNEL_WRITE(link->session.channel, MESSAGE_JOIN, uplink->learns_addresses,
		      uplink->has_tunnels, link->joined_map_ns, link->results.released_ns);
	inventory_receiver_begin_session(&link->inventory, uplink->host, link->session.channel);
}

bool link_receive(struct uplink_link *link, const uint8_t *datagram, size_t size)
{
	struct uplink_session *session = &link->session;
	const uint32_t previous_number = session->number;
	struct wire_reader body;
	uint64_t type;

	if (!session_receive(session, datagram, size))
		return false;
	if (session->number != previous_number)
		begin_session(link);
	while (session->channel && channel_read(session->channel, &type, &body)) {
		dispatch_message(link, type, &body);
		if (!body.failed)
			continue;
		logger_printf(session->settings.logger, TRUMPET_LOG_ERROR,
			      "cannot apply a message of type %" PRIu64
			      " from the controller at %s; starting a new session",
			      type, session->settings.controller);
		link_end_session(link);
	}
	return true;
}

/* Sending */

static void send_status(struct uplink_link *link)
{
	const struct uplink_session *session = &link->session;
	const bool is_due = session->clock.ns >= link->status_due_ns;
	uint64_t counters[COUNTER_COUNT];

	if (link->has_sent_tunnels && !is_due)
		return;
	host_get_counters(link->uplink->host, counters);
	if (!link->has_sent_tunnels && counters[COUNTER_TUNNELLED]) {
		link->has_sent_tunnels = link->uplink->has_tunnels = true;
		channel_begin_message(session->channel, MESSAGE_TUNNELS);
	}
	if (!is_due || !session_can_send(session))
		return;
	link->status_due_ns = session->clock.ns + NS_PER_S;
	channel_write_varints(session->channel, MESSAGE_STATUS, counters, COUNTER_COUNT);
	trigger_set_send_loads(&link->triggers);
}

/* Returns the monotonic time at which it is next due. */
static uint64_t send_pending(struct uplink_link *link)
{
	struct uplink_session *session = &link->session;
	struct result_log *log = &link->results;
	const struct inventory_adoption *adoption = &link->uplink->inventory_change;

	send_status(link);
	if (link->is_follower && link->sent_adoption_ns != adoption->adopted_ns) {
		link->sent_adoption_ns = adoption->adopted_ns;
		inventory_adoption_send(adoption, session->channel);
	}
	/* Until its first core runs, the program may still replace the default addresses. */
	if (!link->uplink->learns_addresses || log->delivered_ns)
		address_report_send(&link->uplink->addresses, &link->address_cursor,
				    session->channel, session->clock);
	if (result_log_send(log) && log->is_finished && !link->is_goodbye_sent) {
		link->is_goodbye_sent = true;
		channel_begin_message(session->channel, MESSAGE_GOODBYE);
	}
	return min_u64(session_flush(session), log->progress_due_ns);
}

static void send_adopted(struct uplink_link *link)
{
	struct trigger_set *set = &link->triggers;
	struct result_log *log = &link->results;
	const struct host_map *map = &link->uplink->pool.map;

	if (!set->is_synced || !host_map_is_adopted_due(map, set->sent_adopted_ns))
		return;
	/* The controller must first know which rows a stale map affected. */
	gap_report_send(&log->gaps, link->session.channel, log->released_ns);
	CHANNEL_WRITE(link->session.channel, MESSAGE_MAP_ADOPTED, map->adopted_ns,
		      set->sent_adopted_ns && set->resend_from_ns <= log->delivered_ns);
	result_log_resend(log, set->resend_from_ns);
	set->sent_adopted_ns = map->adopted_ns;
	set->resend_from_ns = NEVER;
}

uint64_t link_run(struct uplink_link *link)
{
	struct uplink_session *session = &link->session;
	const struct result_log *log = &link->results;

	if (session->channel && channel_is_broken(session->channel))
		link_end_session(link);
	trigger_set_update_progress_interval(&link->triggers);
	if (!log->is_finished)
		send_adopted(link);

	const uint64_t due_ns =
		recording_jobs_cancel_captures(&link->recordings, is_capture_obsolete)
			? session->clock.ns + CAPTURE_POLL_NS
			: NEVER;

	recording_jobs_advance(&link->recordings, log->is_finished ? NEVER : log->delivered_ns);
	if (session_is_up(session))
		return min_u64(due_ns, send_pending(link));
	if (membership_needs_connection(link))
		return min_u64(due_ns, session_connect(session));
	/* An idle link does not count this time as its controller's silence. */
	if (!session->channel)
		session->last_rx_ns = session->clock.ns;
	return due_ns;
}
