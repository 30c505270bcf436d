#include "server/commit.h"

/* Updates of open incidents are rate-limited, since each is a separate SQL statement. */
constexpr uint64_t UPDATE_INTERVAL_NS = NS_PER_S / 2;
enum { MAX_UPDATES_PER_INTERVAL = 500, MAX_UPDATES_AT_STOP = 10000 };

void server_stage_watermark(struct server *server, uint32_t slot, uint64_t resume_ns)
{
	if (!VECTOR_PUSH(&server->staged_watermarks, (struct staged_watermark){slot, resume_ns}))
		server->watermarks->resume_ns[slot] = resume_ns;
}

void server_reserve_id(struct server *server, uint64_t incident_id)
{
	if (incident_id >= server->watermarks->next_incident_id)
		server->watermarks->next_incident_id = incident_id + 1;
}

struct update_context {
	struct history *history;
	size_t remaining_count;
};

static bool on_updated_incident(void *user, const struct event_def *,
				const struct trumpet_incident *incident)
{
	struct update_context *context = user;

	history_update_incident(context->history, incident);
	return --context->remaining_count;
}

static bool log_notification(void *entries, const struct notification_record *record)
{
	SCOPED_BUFFER value = {0};

	outbox_encode_record(&value, record);
	checkpoint_put_buffer(
		entries, (struct checkpoint_key){CHECKPOINT_NOTIFICATION, "", record->id}, &value);
	return true;
}

static void commit_iteration(struct server *server, size_t max_updates, bool is_snapshot)
{
	struct buffer *entries = &server->checkpoint_log;

	if (max_updates)
		incidents_visit_updated(server->incidents, on_updated_incident,
					&(struct update_context){server->history, max_updates});
	controller_save(server->controller, false);

	const bool has_changes =
		entries->bytes.count || entries->failed || history_has_rows(server->history);

	if (is_snapshot)
		controller_save(server->controller, true);
	hooks_visit_unstored(server->hooks, is_snapshot, log_notification, entries);
	exports_commit(server->exports); /* first, since a repeat is harmless and a gap is not */
	state_log_commit(server->state_log, entries, is_snapshot);
	hooks_commit(server->hooks);
	buffer_clear(entries);
	if (is_snapshot || entries->failed)
		buffer_free(entries);
	/* Watermarks advance last, or a kill could skip windows whose firings were not stored. */
	if (has_changes)
		server->watermarks->change_ns = state_log_get_time(server->state_log);
	for (size_t i = 0; i < server->staged_watermarks.count; i++)
		server->watermarks->resume_ns[server->staged_watermarks.items[i].slot] =
			server->staged_watermarks.items[i].resume_ns;
	server->staged_watermarks.count = 0;
}

void server_commit(struct server *server)
{
	const bool is_update_due = server->now_ns / UPDATE_INTERVAL_NS != server->update_period;

	server->update_period = server->now_ns / UPDATE_INTERVAL_NS;
	commit_iteration(server, is_update_due ? MAX_UPDATES_PER_INTERVAL : 0,
			 state_log_needs_snapshot(server->state_log));
}

void server_commit_final(struct server *server)
{
	commit_iteration(server, MAX_UPDATES_AT_STOP, true);
}
