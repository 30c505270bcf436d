#include "history/writer.h"

#include <errno.h>
#include <inttypes.h>
#include <sodium.h>
#include <sys/resource.h>

#include "history/batch.h"
#include "history/retention.h"
#include "util/clock.h"
#include "util/thread.h"

/* It came with schema 1, and may be ahead of the database. The watermark file has that number now.
 */
#define LAST_ID_FILE "last_incident"
/* The delay between transactions, so that each carries many rows. */
constexpr uint64_t WRITE_INTERVAL_NS = 50 * NS_PER_MS;
constexpr uint64_t RETRY_NS = NS_PER_S;
constexpr uint64_t STOP_TIMEOUT_NS = 5 * NS_PER_S;

enum { DEFAULT_QUEUE_BYTES = 128 << 20 };

const struct option_spec history_options[] = {
	{"database", 0, "URI", "keep the history in PostgreSQL (default: SQLite)",
	 option_set_string, offsetof(struct history_settings, database)},
	{"history-age", 0, "TIME", "drop history older than this (default 30d)",
	 option_set_duration, offsetof(struct history_settings, keep_ns)},
	{"history-size", 0, "SIZE", "drop the oldest history past about this (default 4GB)",
	 option_set_size, offsetof(struct history_settings, keep_bytes)},
	{"history-queue", 0, "SIZE", "what may wait for the database (default 128MiB)",
	 option_set_size, offsetof(struct history_settings, queue_bytes)},
	{0},
};

/* Concatenated encoded batches. */
struct batch_queue {
	struct buffer bytes;
	uint64_t batch_count, item_count;
};

struct history {
	const struct state_dir *state;
	const char *uri;
	size_t queue_bytes;
	uint64_t first_id;
	struct logger logger;
	pthread_t thread; /* 0 unless it is running */

	/* Owned by the adding thread */
	struct history_batch staged;
	size_t staged_bytes, part_sizes[BATCH_PARTS]; /* of the accepted items */
	struct batch_id last_batch;
	_Atomic uint64_t queued_batch_count;

	/* Owned by the writer thread */
	struct database *database;
	struct retention retention;
	struct batch_queue in_flight;
	uint64_t logged_lost_count;
	VECTOR(uint64_t) kept_open; /* incident ids, sorted by history_start */
	bool has_closed_orphans;

	_Atomic uint64_t queued_bytes, lost_count;

	pthread_mutex_t lock; /* guards the members below; not held during database calls */
	pthread_cond_t wake;
	struct batch_queue pending;
	struct history_status status;
	bool is_stopping;
};

/* Adding */

/* Accounts for the item that was just appended to `part`, or drops it if the queue is full. */
static void end_item(struct history *history, size_t part)
{
	struct buffer *rows = &history->staged.parts[part];
	const size_t size = rows->bytes.count - history->part_sizes[part];
	/* An eighth of the queue is reserved for incidents and gaps. */
	const bool is_priority = part == TABLE_INCIDENT_CHANGES || part == TABLE_GAPS;
	const size_t capacity = history->queue_bytes - (is_priority ? 0 : history->queue_bytes / 8);

	if (rows->failed || history->queued_bytes + history->staged_bytes + size > capacity) {
		rows->bytes.count -= size;
		rows->failed = false;
		history->lost_count += part != INCIDENT_UPDATES;
		return;
	}
	history->staged_bytes += size;
	history->part_sizes[part] += size;
	history->staged.item_count += part != INCIDENT_UPDATES;
}

void history_add_incident(struct history *history, const struct trumpet_incident *incident)
{
	schema_put_incident(&history->staged.parts[TABLE_INCIDENT_CHANGES], incident);
	end_item(history, TABLE_INCIDENT_CHANGES);
}

void history_update_incident(struct history *history, const struct trumpet_incident *incident)
{
	batch_add_incident_update(&history->staged, incident);
	end_item(history, INCIDENT_UPDATES);
}

void history_add_firing(struct history *history, uint64_t incident,
			const struct trumpet_firing *firing)
{
	schema_put_firing(&history->staged.parts[TABLE_FIRINGS], incident, firing);
	end_item(history, TABLE_FIRINGS);
}

void history_add_gap(struct history *history, const struct gap *gap)
{
	schema_put_gap(&history->staged.parts[TABLE_GAPS], gap);
	end_item(history, TABLE_GAPS);
}

void history_add_recording(struct history *history, uint64_t incident, const char *host,
			   bool is_partial, const uint8_t *vectors, size_t size)
{
	if (vectors)
		batch_add_recording(&history->staged, incident, host, is_partial, vectors, size);
	else
		schema_put_recording(&history->staged.parts[TABLE_RECORDINGS],
				     clock_get_ns(CLOCK_REALTIME), incident, host, "asked");
	end_item(history, vectors ? TABLE_VECTORS : TABLE_RECORDINGS);
}

bool history_has_rows(const struct history *history)
{
	return history->staged_bytes;
}

uint64_t history_enqueue_batch(struct history *history, const uint8_t *batch, size_t size)
{
	struct wire_reader in = wire_reader_init(batch, size);
	const struct batch_summary summary = batch_read_summary(&in);
	struct batch_queue *queue = &history->pending;

	LOCK_GUARD(&history->lock);
	buffer_append(&queue->bytes, batch, size);
	if (queue->bytes.failed) {
		queue->bytes.failed = false;
		history->lost_count += summary.item_count;
	} else {
		history->queued_bytes += size;
		history->queued_batch_count++;
		queue->batch_count++;
		queue->item_count += summary.item_count;
	}
	return history->queued_batch_count;
}

uint64_t history_flush(struct history *history, struct buffer *out)
{
	const uint64_t item_count = history->staged.item_count;
	const size_t start = out->bytes.count;

	history->last_batch.number++;
	history->staged_bytes = 0;
	memset(history->part_sizes, 0, sizeof(history->part_sizes));
	batch_encode(&history->staged, history->last_batch, out);
	if (!out->failed)
		return history_enqueue_batch(history, (const uint8_t *)out->bytes.items + start,
					     out->bytes.count - start);
	history->lost_count += item_count;
	return history->queued_batch_count;
}

void history_keep_open(struct history *history, uint64_t incident)
{
	(void)VECTOR_PUSH(&history->kept_open, incident);
}

struct history_status history_get_status(struct history *history)
{
	pthread_mutex_lock(&history->lock);
	struct history_status status = history->status;
	pthread_mutex_unlock(&history->lock);
	status.queued_bytes = history->queued_bytes;
	status.lost_count = history->lost_count;
	status.queued_batches = history->queued_batch_count;
	return status;
}

uint64_t history_raise_first_id(struct history *history, uint64_t min_id)
{
	return history->first_id = max_u64(history->first_id, min_id);
}

bool history_is_closed(struct history *history, uint64_t incident)
{
	uint64_t count = 0;

	if (history->database &&
	    database_queryf(
		    history->database, SQL_VISIT(sql_store_u64, &count), NULL,
		    "SELECT count(closed_ms) FROM incident_changes WHERE incident = %" PRIu64,
		    incident)) {
		database_close(history->database);
		history->database = NULL;
	}
	return count;
}

/* Writing */

static int compare_ids(const void *a, const void *b)
{
	return COMPARE(*(const uint64_t *)a, *(const uint64_t *)b);
}

struct orphan_search {
	const struct history *history;
	struct buffer ids; /* each after a comma */
};

static void on_open_incident(void *user, const struct sql_row *row)
{
	struct orphan_search *search = user;
	const struct history *history = search->history;
	const uint64_t id = sql_get_u64(row, 0);

	if (!history->kept_open.count ||
	    !bsearch(&id, history->kept_open.items, history->kept_open.count, sizeof(id),
		     compare_ids))
		buffer_printf(&search->ids, ",%" PRIu64, id);
}

/* Closes, at its last stored firing, each open incident that this controller did not restore. */
static int close_orphaned_incidents(struct history *history, struct trumpet_error *error)
{
	struct orphan_search search = {.history = history};
	int rc = database_queryf(
		history->database, SQL_VISIT(on_open_incident, &search), error,
		"SELECT incident FROM incidents WHERE closed_ms IS NULL AND incident < %" PRIu64,
		history->first_id);

	if (!rc && search.ids.bytes.count)
		rc = DATABASE_EXECF(
			history->database, error,
			"UPDATE incident_changes SET partial = 1,"
			" closed_ms = coalesce((SELECT max(time_ms + interval_ms) FROM firings"
			" WHERE incident = incident_changes.incident), opened_ms),"
			" firings = coalesce((SELECT count(*) FROM firings"
			" WHERE incident = incident_changes.incident GROUP BY incident"
			" HAVING count(*) > incident_changes.firings), firings)"
			" WHERE incident IN (0%s)",
			buffer_cstr(&search.ids));
	history->has_closed_orphans = !rc;
	buffer_free(&search.ids);
	return rc;
}

/* Returns the first error. `is_written` is set if the batches were committed regardless. */
static int write_in_flight(struct history *history, bool *is_written, struct trumpet_error *error)
{
	int rc = history->database ? 0
				   : database_open(history->state, history->uri, true,
						   &history->database, error);

	/* This comes first, since it may free the space that the batches need. */
	if (!rc)
		rc = retention_enforce(&history->retention, history->database, error);
	if (!rc && history->in_flight.batch_count)
		rc = batch_write_all(history->database, &history->in_flight.bytes,
				     &history->retention.uncommitted_bytes, error);
	*is_written = !rc;
	retention_end_transaction(&history->retention, !rc);
	/* This follows the first write, whose recovered batches may close some of the incidents. */
	if (!rc && !history->has_closed_orphans)
		rc = close_orphaned_incidents(history, error);
	if (rc) {
		database_close(history->database);
		history->database = NULL;
	}
	return rc;
}

static void log_status_change(struct history *history, int rc, const struct trumpet_error *cause)
{
	const uint64_t lost_count = rc ? 0 : history->lost_count - history->logged_lost_count;

	history->logged_lost_count += lost_count;
	if (rc && !history->status.is_failing)
		logger_printf(history->logger, TRUMPET_LOG_WARNING,
			      "the history waits for its database: %s", cause->message);
	else if (lost_count)
		logger_printf(history->logger, TRUMPET_LOG_WARNING,
			      "%" PRIu64 " items of history were lost while its queue was full",
			      lost_count);
	else if (!rc && history->status.is_failing)
		logger_printf(history->logger, TRUMPET_LOG_WARNING,
			      "the history is being written again");
}

enum { WRITER_NICENESS = 10 };

static void *run_writer(void *argument)
{
	struct history *history = argument;
	struct trumpet_error error;

	/* Detection has priority on a shared CPU. On Linux this affects only the calling thread. */
	setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + WRITER_NICENESS);
	pthread_mutex_lock(&history->lock);
	for (bool is_last = false;
	     !is_last || (history->pending.batch_count && !history->status.is_failing);) {
		bool is_written;

		is_last = history->is_stopping;
		if (!history->in_flight.batch_count) {
			history->in_flight = history->pending;
			history->pending = (struct batch_queue){0};
		}
		pthread_mutex_unlock(&history->lock);

		const int rc = write_in_flight(history, &is_written, &error);
		const uint64_t deadline_ns =
			clock_get_ns(CLOCK_MONOTONIC) + (rc ? RETRY_NS : WRITE_INTERVAL_NS);
		const struct batch_queue written =
			is_written ? history->in_flight : (struct batch_queue){0};

		log_status_change(history, rc, &error);
		if (is_written) {
			history->queued_bytes -= written.bytes.bytes.count;
			buffer_free(&history->in_flight.bytes);
			history->in_flight = (struct batch_queue){0};
		}
		pthread_mutex_lock(&history->lock);
		history->status.is_failing = rc;
		history->status.written_count += written.item_count;
		history->status.committed_batches += written.batch_count;
		if (!history->is_stopping)
			thread_wait_until(&history->wake, &history->lock, deadline_ns);
	}
	pthread_mutex_unlock(&history->lock);
	return NULL;
}

/* Starting and stopping */

static int find_first_id(struct history *history, struct trumpet_error *error)
{
	SCOPED_BUFFER saved = {0};
	uint64_t stored = 0;
	const int rc = database_open(history->state, history->uri, true, &history->database, error);

	if (rc == -EPROTO)
		return rc;
	if (!rc)
		database_queryf(history->database, SQL_VISIT(sql_store_u64, &stored), NULL,
				"SELECT max(incident) FROM incident_changes");
	state_read(history->state, LAST_ID_FILE, &saved, NULL);
	history->first_id = max_u64(stored, strtoull(buffer_cstr(&saved), NULL, 10)) + 1;
	return 0;
}

void history_free(struct history *history)
{
	/* If the thread is stuck in the database, its memory is left for process exit. */
	if (!history || history->thread)
		return;
	database_close(history->database);
	buffer_free(&history->in_flight.bytes);
	buffer_free(&history->pending.bytes);
	batch_free(&history->staged);
	VECTOR_FREE(&history->kept_open);
	free(history);
}

int history_open(const struct state_dir *state, const struct history_settings *settings,
		 struct logger logger, struct history **result, struct trumpet_error *error)
{
	struct history *history = malloc(sizeof(*history));

	if (!history)
		return error_no_memory(error);
	*history = (struct history){
		.state = state,
		.uri = settings->database ?: "",
		.queue_bytes = settings->queue_bytes ?: DEFAULT_QUEUE_BYTES,
		.logger = logger,
		.retention = {.keep_ns = settings->keep_ns, .keep_bytes = settings->keep_bytes},
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.wake = PTHREAD_COND_INITIALIZER,
	};

	randombytes_buf(&history->last_batch.writer_id, sizeof(history->last_batch.writer_id));
	history->last_batch.writer_id = history->last_batch.writer_id >> 1 | 1;

	const int rc = find_first_id(history, error);

	if (!rc && database_save_uri(state, history->uri, error))
		logger_printf(logger, TRUMPET_LOG_WARNING, "%s", error->message);
	if (rc)
		history_free(history);
	else
		*result = history;
	return rc;
}

int history_start(struct history *history, struct trumpet_error *error)
{
	if (history->kept_open.count)
		qsort(history->kept_open.items, history->kept_open.count, sizeof(uint64_t),
		      compare_ids);
	return thread_start(&history->thread, "tem-history", run_writer, history, error);
}

void history_stop(struct history *history)
{
	const struct timespec deadline =
		timespec_from_ns(clock_get_ns(CLOCK_MONOTONIC) + STOP_TIMEOUT_NS);

	if (!history || !history->thread)
		return;
	pthread_mutex_lock(&history->lock);
	history->is_stopping = true;
	pthread_cond_signal(&history->wake);
	pthread_mutex_unlock(&history->lock);
	if (!pthread_clockjoin_np(history->thread, NULL, CLOCK_MONOTONIC, &deadline))
		history->thread = 0;
	if (history->queued_bytes)
		logger_printf(history->logger, TRUMPET_LOG_WARNING,
			      "the database did not take the last of the history; the next start "
			      "offers it again");
}
