#include "server/watch.h"

#include <errno.h>
#include <poll.h>

#include "app/cli/timestamp.h"
#include "history/reader.h"
#include "protocol/messages.h"
#include "server/listing.h"
#include "server/loop.h"
#include "util/clock.h"

/* A host delivers a window up to this late, so a resumed stream starts this far back. */
constexpr uint64_t OVERLAP_MS = HOST_RETENTION_NS / NS_PER_MS;

enum {
	RESUME_INTERVAL_MS = 1000,
	COMMIT_POLL_MS = 5,
	MAX_HELD_BYTES = 64 << 20,
	BATCH_BYTES = 256 << 10,
};

const struct option_spec watch_options[] = {
	{"incidents", 0, NULL, "show only incidents, also with --json", option_set_flag,
	 offsetof(struct watch_settings, incidents)},
	{"since", 0, "TIME", "start at this RFC 3339 time, or this long ago", option_set_string,
	 offsetof(struct watch_settings, since)},
	{0},
};

struct watcher {
	struct server *server;
	const struct request *request;
	uint32_t kinds; /* 1 << watch_record_kind for each that it shows */
	uint64_t since_ms;
	struct subscriber subscriber;

	/* While `is_held`, these are the request thread's. Otherwise server_lock guards them. */
	struct table table;
	struct buffer messages, scratch;
	size_t line_count; /* in `messages` */

	/* server_lock guards these. */
	bool is_held; /* during the replay: live records go to `held_records` */
	struct buffer held_records;
	bool is_interrupted;
};

static bool is_shown(struct watcher *watcher, enum watch_record_kind kind, const char *event)
{
	return watcher->kinds >> kind & 1 &&
	       subscriber_get_writer(&watcher->subscriber, event && *event ? event : NULL);
}

static void append_line(struct watcher *watcher, struct record_id id, const char *line, size_t size)
{
	message_encode(&watcher->messages, MESSAGE_RECORD_ID, (const char *)&id, sizeof(id));
	message_encode(&watcher->messages, MESSAGE_OUTPUT, line, size);
	watcher->line_count++;
}

static void append_record(struct watcher *watcher, const struct watch_record *record)
{
	if (watcher->request->json)
		return append_line(watcher, record->id, record->json, strlen(record->json));

	SCOPED_BUFFER lines = {0};
	const bool has_headings = !watcher->table.has_printed_headings;

	buffer_puts(&watcher->table.cells, record->cells);
	table_render(&watcher->table, &lines);

	const char *text = buffer_cstr(&lines);
	const size_t headings_size = has_headings && *text ? strcspn(text, "\n") + 1 : 0;

	/* The headings have the id 0, so that a client that resumes drops them too. */
	if (headings_size)
		append_line(watcher, (struct record_id){0, record->id.time_ms}, text,
			    headings_size);
	append_line(watcher, record->id, text + headings_size, strlen(text) - headings_size);
}

static void append_resume_time(struct buffer *messages, uint64_t time_ms)
{
	message_encode(messages, MESSAGE_RESUME_TIME, (const char *)&time_ms, sizeof(time_ms));
}

/* Live results */

void watch_publish(struct server *server, const struct watch_record *record)
{
	VECTOR_FOR_EACH (item, &server->watchers) {
		struct watcher *watcher = *item;

		if (!is_shown(watcher, record->kind, record->event))
			continue;
		if (!watcher->is_held)
			append_record(watcher, record);
		else if (watcher->held_records.bytes.count < MAX_HELD_BYTES)
			watch_record_encode(&watcher->held_records, record);
		else
			watcher->is_interrupted = true;
	}
}

static bool has_watcher(const struct server *server, enum watch_record_kind kind, const char *event)
{
	VECTOR_FOR_EACH (watcher, &server->watchers)
		if (is_shown(*watcher, kind, event))
			return true;
	return false;
}

static void publish_formatted(struct server *server, struct watch_record record,
			      const struct buffer *scratch)
{
	if (scratch->failed)
		watch_interrupt(server);
	else
		watch_publish(server, &record);
}

void watch_publish_firing(struct server *server, const char *event,
			  const struct trumpet_firing *firing)
{
	SCOPED_BUFFER scratch = {0};

	if (has_watcher(server, firing->periodic ? WATCH_REPORT : WATCH_FIRING, event))
		publish_formatted(server, watch_record_from_firing(&scratch, event, firing),
				  &scratch);
}

void watch_publish_incident(struct server *server, const char *event,
			    const struct trumpet_incident *incident)
{
	SCOPED_BUFFER scratch = {0};

	if (has_watcher(server, WATCH_INCIDENT, event))
		publish_formatted(server, watch_record_from_incident(&scratch, event, incident),
				  &scratch);
}

static void clear_messages(struct watcher *watcher)
{
	buffer_clear(&watcher->messages);
	if (watcher->messages.failed || watcher->messages.bytes.capacity > MAX_HELD_BYTES)
		buffer_free(&watcher->messages);
	watcher->line_count = 0;
}

void watch_flush(struct server *server)
{
	VECTOR_FOR_EACH (item, &server->watchers) {
		struct watcher *watcher = *item;

		if (watcher->is_held)
			continue;
		if (watcher->messages.bytes.count)
			subscriber_queue_messages(&watcher->subscriber, &watcher->messages,
						  watcher->line_count);
		clear_messages(watcher);
		server->lines_lost += subscriber_flush(&watcher->subscriber);
	}
}

void watch_interrupt(struct server *server)
{
	VECTOR_FOR_EACH (watcher, &server->watchers)
		(*watcher)->is_interrupted = true;
}

/* The replay. It writes to the socket itself, and so waits for a slow client. */

/* Returns false at once if the client has disconnected or the server is stopping. */
static bool sleep_while_connected(const struct watcher *watcher, int timeout_ms)
{
	struct pollfd fds[] = {{watcher->request->fd, POLLRDHUP, 0},
			       {watcher->server->stop_eventfd, POLLIN, 0}};

	return poll(fds, ARRAY_SIZE(fds), timeout_ms) <= 0;
}

static void write_messages(struct watcher *watcher)
{
	/* A later write must not succeed, or the stream would have a gap. */
	if (watcher->messages.failed || watcher->scratch.failed ||
	    buffer_write(&watcher->messages, watcher->request->fd))
		shutdown(watcher->request->fd, SHUT_RDWR);
	clear_messages(watcher);
}

static void on_stored_row(void *user, struct stored_row *row)
{
	struct watcher *watcher = user;
	const struct watch_record record = watch_record_from_history(&watcher->scratch, row);

	if (is_shown(watcher, record.kind, record.event))
		append_record(watcher, &record);
	if (watcher->messages.bytes.count >= BATCH_BYTES)
		write_messages(watcher);
}

/* Waits until the database has every result that was published before the subscription. */
static int wait_for_commit(const struct watcher *watcher, struct trumpet_error *error)
{
	struct server *server = watcher->server;
	uint64_t batch_count = UINT64_MAX;

	do {
		server_lock(server);
		const struct history_status status = history_get_status(server->history);
		if (batch_count == UINT64_MAX && !history_has_rows(server->history))
			batch_count = status.queued_batches;
		server_unlock(server);
		if (status.committed_batches >= batch_count)
			return 0;
		if (status.is_failing)
			return error_set(error, EIO, "the history cannot be written");
	} while (sleep_while_connected(watcher, COMMIT_POLL_MS));
	return error_set(error, ECANCELED, "the controller is stopping");
}

/* Template instances and removed events are not in the catalog, and get the minimum. */
static uint64_t find_longest_window_ms(struct server *server)
{
	uint64_t window_ms = OVERLAP_MS;
	event_list events = {0};

	if (!listing_find_events(server, "", &events))
		return UINT64_MAX;
	VECTOR_FOR_EACH (event, &events)
		if (!(*event)->is_template)
			window_ms = max_u64(window_ms, (*event)->every_ns / NS_PER_MS);
	event_list_release(&events);
	return window_ms;
}

static int replay_history(struct watcher *watcher, struct trumpet_error *error)
{
	struct database *database = NULL;
	int rc = wait_for_commit(watcher, error)
			 ?: database_open_readonly(&watcher->server->state, &database, error);

	if (rc)
		return rc;
	/* The client sets the pace, so only its disconnection ends the queries. */
	database_set_limits(database, watcher->request->fd);
	database->deadline_ns = NEVER;
	if (watcher->kinds & 1 << WATCH_INCIDENT)
		rc = history_replay(database, STREAM_INCIDENTS, watcher->since_ms, 0, on_stored_row,
				    watcher, error);
	if (!rc && watcher->kinds & 1 << WATCH_REPORT)
		rc = history_replay(database,
				    watcher->kinds & 1 << WATCH_FIRING ? STREAM_FIRINGS
								       : STREAM_REPORTS,
				    watcher->since_ms, find_longest_window_ms(watcher->server),
				    on_stored_row, watcher, error);
	database_close(database);
	return rc;
}

/* Writes the records that were published during the replay, until there are none. */
static void release_held_records(struct watcher *watcher)
{
	for (bool is_held = true; is_held;) {
		write_messages(watcher);
		server_lock(watcher->server);
		SCOPED_BUFFER records = watcher->held_records;
		watcher->held_records = (struct buffer){0};
		watcher->is_interrupted |= records.failed;
		is_held = watcher->is_held = records.bytes.count && !watcher->is_interrupted;
		server_unlock(watcher->server);

		struct wire_reader in = wire_reader_init(records.bytes.items, records.bytes.count);

		while (is_held && wire_remaining(&in)) {
			const struct watch_record record = watch_record_decode(&in);

			append_record(watcher, &record);
		}
	}
}

/* Requests */

static bool is_history_available(struct server *server)
{
	struct database *database = NULL;
	const bool is_available = !history_get_status(server->history).is_failing &&
				  !database_open_readonly(&server->state, &database, NULL);

	database_close(database);
	return is_available;
}

/* Returns whether it ended so that the client resumes. A pending replay keeps the resume time. */
static bool follow_results(struct watcher *watcher, bool is_replay_pending)
{
	struct server *server = watcher->server;
	bool needs_resume = false;

	while (!needs_resume && sleep_while_connected(watcher, RESUME_INTERVAL_MS)) {
		const uint64_t now_ms = clock_get_ns(CLOCK_REALTIME) / NS_PER_MS;

		needs_resume = is_replay_pending && is_history_available(server);
		server_lock(server);
		needs_resume |= watcher->is_interrupted;
		if (!needs_resume && !is_replay_pending && now_ms > watcher->since_ms + OVERLAP_MS)
			append_resume_time(&watcher->messages, now_ms - OVERLAP_MS);
		server_unlock(server);
	}
	return needs_resume;
}

/* Also sends the first resume time, and a note, which confirm the client's subscription. */
static bool add_watcher(struct watcher *watcher, bool has_since)
{
	struct server *server = watcher->server;
	const struct request *request = watcher->request;
	const char *unknown = NULL;

	server_lock(server);
	const bool is_added = VECTOR_PUSH(&server->watchers, watcher);
	if (!has_since)
		watcher->since_ms = clock_get_ns(CLOCK_REALTIME) / NS_PER_MS;
	for (size_t i = 0; i < request->count; i++)
		if (!catalog_find(&server->catalog, request->arguments[i]))
			unknown = request->arguments[i];
	server_unlock(server);
	if (!is_added)
		return false;
	append_resume_time(&watcher->messages, watcher->since_ms);
	write_messages(watcher);
	logger_printf(request->notes, TRUMPET_LOG_INFO,
		      unknown ? "watching, but there is no event `%s` yet"
			      : "watching; stop with Ctrl-C",
		      unknown);
	return true;
}

static void remove_watcher(struct watcher *watcher)
{
	struct server *server = watcher->server;

	server_lock(server);
	VECTOR_FOR_EACH (item, &server->watchers)
		if (*item == watcher)
			*item = server->watchers.items[--server->watchers.count];
	server_unlock(server);
	subscriber_close(&watcher->subscriber);
	buffer_free(&watcher->table.cells);
	buffer_free(&watcher->messages);
	buffer_free(&watcher->scratch);
	buffer_free(&watcher->held_records);
}

static int serve_watcher(struct watcher *watcher, bool has_since, struct trumpet_error *error)
{
	if (!add_watcher(watcher, has_since))
		return error_no_memory(error);

	const bool is_replay_pending = has_since && replay_history(watcher, error);

	if (is_replay_pending)
		logger_printf(watcher->request->notes, TRUMPET_LOG_INFO,
			      "warning: results since %s follow once the history is available: %s",
			      TIME_TEXT(watcher->since_ms * NS_PER_MS), error->message);
	release_held_records(watcher);
	if (follow_results(watcher, is_replay_pending))
		return error_set(error, EAGAIN, "the stream continues from the history");
	return error_set(error, EPIPE, "the controller has stopped");
}

int watch_handle_request(struct server *server, const struct request *request,
			 struct trumpet_error *error)
{
	static const char *const headings[] = {"TIME",	"INCIDENT", "EVENT",
					       "GROUP", "VALUES",   NULL};
	const struct subscriber_options options = {request->fd, true, request->json,
						   request->arguments, request->count};
	struct watcher watcher = {server, request, .table.headings = headings, .is_held = true};
	struct watch_settings settings = {0};
	int rc = request_parse_options(request, watch_options, &settings, error);

	if (!rc && settings.since)
		rc = timestamp_parse_ms(settings.since, clock_get_ns(CLOCK_REALTIME),
					&watcher.since_ms, error);
	if (rc || (rc = subscriber_open(&watcher.subscriber, &options, error)))
		return rc;
	watcher.kinds = settings.incidents ? 1 << WATCH_INCIDENT
			: request->json	   ? 1 << WATCH_FIRING | 1 << WATCH_REPORT
					   : 1 << WATCH_INCIDENT | 1 << WATCH_REPORT;
	rc = serve_watcher(&watcher, settings.since, error);
	remove_watcher(&watcher);
	return rc;
}
