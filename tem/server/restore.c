#include "server/restore.h"

#include <errno.h>

#include "util/clock.h"

/* Notifications that were committed, and that the outbox did not get before a kill */

struct notification_search {
	uint64_t stored_sequence;
	VECTOR(struct notification_record) records;
	bool is_out_of_memory;
};

static void on_notification_entry(void *user, struct checkpoint_entry entry)
{
	struct notification_search *search = user;
	const struct notification_record record = outbox_decode_record(&entry.value);

	if (!entry.value.failed && record.sequence >= search->stored_sequence)
		search->is_out_of_memory |= !VECTOR_PUSH(&search->records, record);
}

static int recover_notifications(struct server *server, const struct checkpoint *checkpoint,
				 struct trumpet_error *error)
{
	_Atomic uint64_t *stored_sequence = &server->watermarks->notification_sequence;
	struct notification_search search = {.stored_sequence = *stored_sequence};
	int rc = 0;

	checkpoint_visit(checkpoint, CHECKPOINT_NOTIFICATION, on_notification_entry, &search);
	if (search.is_out_of_memory)
		rc = error_no_memory(error);
	else if (search.records.count)
		rc = outbox_write(&server->outbox, search.records.items, search.records.count,
				  error);
	outbox_close(&server->outbox);
	if (rc == -EIO) {
		logger_printf(server->logger, TRUMPET_LOG_WARNING,
			      "%s; up to %zu undelivered notifications are lost", error->message,
			      search.records.count);
		rc = 0;
	}
	for (size_t i = 0; !rc && i < search.records.count; i++)
		*stored_sequence = max_u64(*stored_sequence, search.records.items[i].sequence + 1);
	VECTOR_FREE(&search.records);
	return rc;
}

/* Loading */

static bool is_incident_closed(void *history, uint64_t id)
{
	return history_is_closed(history, id);
}

int saved_state_load(struct server *server, struct trumpet_error *error)
{
	struct watermark_file *watermarks = server->watermarks;
	struct checkpoint *checkpoint = &server->saved.checkpoint;
	const struct state_log_settings settings = {&server->state, server->history,
						    watermarks->change_ns, server->logger};
	const int rc =
		state_log_open(&settings, &server->saved.checkpoint_log, &server->state_log, error);

	if (rc)
		return rc;
	if (!checkpoint_load(checkpoint, &server->saved.checkpoint_log))
		return error_no_memory(error);
	if (state_log_get_time(server->state_log) < watermarks->change_ns)
		checkpoint->loss = (struct checkpoint_loss){watermarks->change_ns,
							    is_incident_closed, server->history};
	watermarks->next_incident_id = history_raise_first_id(
		server->history,
		max_u64(watermarks->next_incident_id,
			checkpoint_get_number(checkpoint, CHECKPOINT_NEXT_ID_KEY)));
	return recover_notifications(server, checkpoint, error);
}

/* Restoring */

static bool resume_incident(void *user, const struct event_def *,
			    const struct trumpet_incident *incident)
{
	struct server *server = user;

	history_keep_open(server->history, incident->id);
	hooks_resume(server->hooks, incident);
	if (server->series)
		series_record_incident(server->series, incident, true);
	return true;
}

void saved_state_restore(struct server *server)
{
	controller_restore(server->controller, &server->saved.checkpoint,
			   clock_get_ns(CLOCK_REALTIME));
	incidents_visit_open(server->incidents, resume_incident, server);
	checkpoint_free(&server->saved.checkpoint);
	buffer_free(&server->saved.checkpoint_log);
}
