/* The files are named `log.NUMBER`. Each begins with a record that has the whole checkpoint. */
#include "server/state_log.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "server/state_record.h"
#include "util/clock.h"
#include "util/thread.h"

#define FILE_PREFIX "log."
constexpr uint64_t RETRY_INTERVAL_NS = NS_PER_S;

enum {
	/* A file ends at this size, or at this multiple of its snapshot if that is more. */
	MIN_FILE_BYTES = 4 << 20,
	FILE_BYTES_PER_SNAPSHOT_BYTE = 4,
	MAX_KEPT_BUFFER_BYTES = 1 << 20,
};

struct log_file {
	uint64_t number;
	uint64_t batch_count; /* deletable, once superseded, after the history commits this many */
	bool is_compacted;
};

struct state_log {
	struct state_log_settings settings;

	/* Owned by the appending thread */
	int fd; /* -1 until the next snapshot */
	uint64_t size, max_size, retry_ns, time_ns;
	bool is_failing;
	struct buffer record;
	struct log_file current; /* number 0 if there is none */
	uint64_t next_number;

	pthread_t thread;
	pthread_mutex_t lock; /* guards the members below */
	pthread_cond_t wake;
	VECTOR(struct log_file) old_files;
	uint64_t snapshot_number; /* the file that supersedes old_files */
	bool is_stopping;
};

static const char *format_name(uint64_t number, char name[NAME_MAX + 1])
{
	snprintf(name, NAME_MAX + 1, FILE_PREFIX "%" PRIu64, number);
	return name;
}

/* Older files */

/* Makes a snapshot durable, which must precede deleting the files that it supersedes. */
static void sync_file(const struct state_log *state_log, uint64_t number)
{
	char name[NAME_MAX + 1];
	const int directory_fd = state_log->settings.state->fd;
	const int fd = openat(directory_fd, format_name(number, name), O_RDONLY | O_CLOEXEC);

	if (fd >= 0) {
		fdatasync(fd);
		close(fd);
	}
	fsync(directory_fd);
}

static struct wire_reader make_reader(const struct buffer *text)
{
	return wire_reader_init(text->bytes.items ?: "", text->bytes.count);
}

/* Leaves only the batches, whose size --history-queue limits. A failure changes nothing. */
static void compact_file(const struct state_log *state_log, const char *name)
{
	const struct state_dir *state = state_log->settings.state;
	SCOPED_BUFFER bytes = {0}, compacted = {0};
	struct state_record record;

	state_read(state, name, &bytes, NULL);

	struct wire_reader file = make_reader(&bytes);

	while (state_record_read(&file, &record) == STATE_RECORD_VALID) {
		if (!wire_remaining(&record.batch))
			continue;

		const size_t offset =
			state_record_begin(&compacted, record.time_ns, wire_reader_init("", 0));

		buffer_append(&compacted, record.batch.next, wire_remaining(&record.batch));
		state_record_end(&compacted, offset);
	}
	if (compacted.bytes.count && !compacted.failed && !wire_remaining(&file))
		state_write(state, name, compacted.bytes.items, compacted.bytes.count, NULL);
}

enum file_action { FILE_KEEP, FILE_COMPACT, FILE_DELETE };

/* Chooses a file, and updates `old_files` as if the action had been taken. */
static enum file_action choose_action(struct state_log *state_log, uint64_t *number)
{
	const struct history_status history = history_get_status(state_log->settings.history);
	/* A single file is normally about to be deleted. */
	const bool is_backlogged = state_log->old_files.count > 1;
	struct log_file *uncompacted = NULL;

	for (size_t i = 0; i < state_log->old_files.count; i++) {
		struct log_file *file = &state_log->old_files.items[i];

		if (file->batch_count <= history.committed_batches) {
			*number = file->number;
			*file = state_log->old_files.items[--state_log->old_files.count];
			return FILE_DELETE;
		}
		uncompacted = uncompacted || file->is_compacted ? uncompacted : file;
	}
	if (!uncompacted || !is_backlogged || state_log->is_stopping)
		return FILE_KEEP;
	uncompacted->is_compacted = true;
	*number = uncompacted->number;
	return FILE_COMPACT;
}

static void *maintain_old_files(void *argument)
{
	struct state_log *state_log = argument;
	uint64_t number, synced_number = 0;
	char name[NAME_MAX + 1];

	pthread_mutex_lock(&state_log->lock);
	for (bool is_last = false; !is_last;) {
		if (!state_log->is_stopping)
			thread_wait_until(&state_log->wake, &state_log->lock,
					  clock_get_ns(CLOCK_MONOTONIC) + NS_PER_S);
		is_last = state_log->is_stopping;
		for (enum file_action action; (action = choose_action(state_log, &number));) {
			const uint64_t snapshot_number = state_log->snapshot_number;

			pthread_mutex_unlock(&state_log->lock);
			if (synced_number < snapshot_number)
				sync_file(state_log, synced_number = snapshot_number);
			format_name(number, name);
			if (action == FILE_DELETE)
				unlinkat(state_log->settings.state->fd, name, 0);
			else
				compact_file(state_log, name);
			pthread_mutex_lock(&state_log->lock);
		}
	}
	pthread_mutex_unlock(&state_log->lock);
	return NULL;
}

/* Makes file `number`, which starts with a snapshot, supersede the current file. */
static void switch_file(struct state_log *state_log, uint64_t number)
{
	pthread_mutex_lock(&state_log->lock);
	if (state_log->current.number)
		(void)VECTOR_PUSH(&state_log->old_files, state_log->current);
	state_log->snapshot_number = number;
	pthread_mutex_unlock(&state_log->lock);
	state_log->current = (struct log_file){.number = number};
}

/* Appending */

bool state_log_needs_snapshot(const struct state_log *state_log)
{
	return state_log->fd >= 0 ? state_log->size > state_log->max_size
				  : clock_get_ns(CLOCK_MONOTONIC_COARSE) >= state_log->retry_ns;
}

static void close_file(struct state_log *state_log)
{
	if (state_log->fd >= 0)
		close(state_log->fd);
	state_log->fd = -1;
}

/* Writes the record, a snapshot, as the first of a new file. */
static int start_file(struct state_log *state_log)
{
	const struct buffer *record = &state_log->record;
	const uint64_t number = state_log->next_number++;
	char name[NAME_MAX + 1];

	close_file(state_log);
	state_log->fd = openat(state_log->settings.state->fd, format_name(number, name),
			       O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);

	const int rc = state_log->fd < 0 ? -errno : buffer_write(record, state_log->fd);

	if (rc) {
		unlinkat(state_log->settings.state->fd, name, 0);
		return rc;
	}
	switch_file(state_log, number);
	state_log->size = 0;
	state_log->max_size =
		max_u64(MIN_FILE_BYTES, FILE_BYTES_PER_SNAPSHOT_BYTE * record->bytes.count);
	return 0;
}

/* A failed write may leave a truncated record, so it closes the file until the next snapshot. */
static void handle_write_result(struct state_log *state_log, int rc)
{
	if (rc) {
		close_file(state_log);
		state_log->retry_ns = clock_get_ns(CLOCK_MONOTONIC_COARSE) + RETRY_INTERVAL_NS;
	}
	if (rc && !state_log->is_failing)
		logger_printf(
			state_log->settings.logger, TRUMPET_LOG_WARNING,
			"cannot write the log in %s: %s; until that works, a restart forgets what "
			"incidents and events have seen since",
			state_log->settings.state->path, strerror(-rc));
	state_log->is_failing = rc;
}

void state_log_commit(struct state_log *state_log, const struct buffer *checkpoint_log,
		      bool is_snapshot)
{
	struct history *history = state_log->settings.history;
	struct buffer *record = &state_log->record;
	const bool has_rows = history_has_rows(history);

	if (!has_rows && !is_snapshot && !checkpoint_log->bytes.count && !checkpoint_log->failed)
		return;
	state_log->time_ns =
		max_u64(max_u64(state_log->time_ns, state_log->settings.expected_ns) + 1,
			clock_get_ns(CLOCK_REALTIME));
	state_record_begin(record, state_log->time_ns, make_reader(checkpoint_log));

	const uint64_t batch_count = has_rows ? history_flush(history, record) : 0;

	if (record->failed || checkpoint_log->failed) {
		handle_write_result(state_log, -ENOMEM);
	} else if (is_snapshot || state_log->fd >= 0) {
		state_record_end(record, 0);
		handle_write_result(state_log, is_snapshot ? start_file(state_log)
							   : buffer_write(record, state_log->fd));
		state_log->size += record->bytes.count;
		state_log->current.batch_count =
			max_u64(state_log->current.batch_count, batch_count);
	}
	buffer_clear(record);
	if (record->failed || record->bytes.capacity > MAX_KEPT_BUFFER_BYTES)
		buffer_free(record);
}

uint64_t state_log_get_time(const struct state_log *state_log)
{
	return state_log->time_ns;
}

/* Opening */

/* The records between the last one that was read and `until_ns` are missing. */
static void report_loss(struct state_log *state_log, uint64_t until_ns)
{
	const struct state_log_settings *settings = &state_log->settings;
	const struct gap gap = {"", GAP_STATE_LOG, state_log->time_ns ?: until_ns, until_ns,
				.event = NULL};

	logger_printf(settings->logger, TRUMPET_LOG_WARNING,
		      "the log in %s lacks its records from %s until %s, so the history and the "
		      "open incidents may lack firings of that time",
		      settings->state->path,
		      state_log->time_ns ? TIME_TEXT(gap.from_ns) : "its start",
		      TIME_TEXT(until_ns));
	history_add_gap(settings->history, &gap);
}

struct recovery {
	struct buffer *checkpoint_log;
	bool follows_invalid_record;
};

static void recover_record(struct state_log *state_log, struct recovery *recovery,
			   const struct state_record *record)
{
	if (recovery->follows_invalid_record)
		report_loss(state_log, record->time_ns);
	recovery->follows_invalid_record = false;
	state_log->time_ns = record->time_ns;
	buffer_append(recovery->checkpoint_log, record->entries.next,
		      wire_remaining(&record->entries));
	if (wire_remaining(&record->batch))
		state_log->current.batch_count =
			history_enqueue_batch(state_log->settings.history, record->batch.next,
					      wire_remaining(&record->batch));
}

/*
 * A kill may leave the last file with an incomplete record, which was never committed. That is
 * removed, so an invalid record in any other file stands for a loss.
 */
static int read_file(struct state_log *state_log, uint64_t number, struct recovery *recovery,
		     struct trumpet_error *error)
{
	const struct state_dir *state = state_log->settings.state;
	char name[NAME_MAX + 1], path[PATH_MAX];
	enum state_record_status status;
	struct state_record record;
	SCOPED_BUFFER bytes = {0};
	int rc = state_read(state, format_name(number, name), &bytes, error);
	struct wire_reader file = make_reader(&bytes);

	while ((status = state_record_read(&file, &record)) == STATE_RECORD_VALID) {
		if (state_log->current.number != number) {
			buffer_clear(recovery->checkpoint_log);
			switch_file(state_log, number);
		}
		recover_record(state_log, recovery, &record);
	}
	state_get_path(state, name, path);
	if (status == STATE_RECORD_NEWER)
		rc = error_set(error, EPROTO,
			       "%s was written by a newer tem, so it is left as it is", path);
	if (!rc && state_log->current.number != number)
		unlink(path);
	else if (!rc && wire_remaining(&file))
		(void)!truncate(path, (off_t)(bytes.bytes.count - wire_remaining(&file)));
	recovery->follows_invalid_record |= wire_remaining(&file) != 0;
	state_log->next_number = number + 1;
	return rc ?: recovery->checkpoint_log->failed ? error_no_memory(error) : 0;
}

static uint64_t parse_file_number(const struct dirent *entry)
{
	char name[NAME_MAX + 1];
	const uint64_t number = strncmp(entry->d_name, FILE_PREFIX, strlen(FILE_PREFIX)) != 0
					? 0
					: strtoull(entry->d_name + strlen(FILE_PREFIX), NULL, 10);

	return strcmp(format_name(number, name), entry->d_name) != 0 ? 0 : number;
}

static int is_log_file(const struct dirent *entry)
{
	return parse_file_number(entry) != 0;
}

static int read_files(struct state_log *state_log, struct buffer *checkpoint_log,
		      struct trumpet_error *error)
{
	const struct state_dir *state = state_log->settings.state;
	struct recovery recovery = {.checkpoint_log = checkpoint_log};
	struct dirent **entries;
	const int count = scandirat(state->fd, ".", &entries, is_log_file, versionsort);
	int rc = 0;

	if (count < 0)
		return error_set(error, EIO, "cannot list %s: %m", state->path);
	for (int i = 0; i < count; i++) {
		rc = rc ?: read_file(state_log, parse_file_number(entries[i]), &recovery, error);
		free(entries[i]);
	}
	free(entries);
	if (!rc && state_log->time_ns < state_log->settings.expected_ns)
		report_loss(state_log, state_log->settings.expected_ns);
	return rc;
}

int state_log_open(const struct state_log_settings *settings, struct buffer *checkpoint_log,
		   struct state_log **result, struct trumpet_error *error)
{
	struct state_log *state_log = malloc(sizeof(*state_log));

	if (!state_log)
		return error_no_memory(error);
	*state_log = (struct state_log){*settings, .fd = -1, .next_number = 1,
					.lock = PTHREAD_MUTEX_INITIALIZER,
					.wake = PTHREAD_COND_INITIALIZER};

	const int rc = read_files(state_log, checkpoint_log, error)
			       ?: thread_start(&state_log->thread, "tem-log", maintain_old_files,
					       state_log, error);

	if (rc)
		state_log_close(state_log);
	else
		*result = state_log;
	return rc;
}

void state_log_close(struct state_log *state_log)
{
	if (!state_log)
		return;
	close_file(state_log);
	pthread_mutex_lock(&state_log->lock);
	state_log->is_stopping = true;
	pthread_cond_signal(&state_log->wake);
	pthread_mutex_unlock(&state_log->lock);
	thread_join(&state_log->thread);
	VECTOR_FREE(&state_log->old_files);
	buffer_free(&state_log->record);
	free(state_log);
}
