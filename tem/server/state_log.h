/*
 * Makes each iteration's changes outlive `kill -9`: the checkpoint entries, and the history's rows
 * until the database has them. They are appended to a file in the state directory as one record,
 * which the next controller finds whole or not at all.
 *
 * Appending costs one write to the page cache, and never waits for the disk. One thread at a time
 * appends. A thread of the log's own syncs, compacts and deletes the older files.
 */
#pragma once

#include "history/writer.h"
#include "util/log.h"

struct state_log;

/* Its pointers must outlive the log. */
struct state_log_settings {
	const struct state_dir *state;
	struct history *history;
	/* An earlier state_log_get_time, or 0. A log that ends before it has lost records. */
	uint64_t expected_ns;
	struct logger logger;
};

/*
 * Queues the stored batches in the history, and gives the checkpoint's entries. Lost records become
 * a warning and a gap. Fails for a log from a newer tem, but not for a full disk or for damage.
 */
int state_log_open(const struct state_log_settings *settings, struct buffer *checkpoint_log,
		   struct state_log **result, struct trumpet_error *error);
/* Call after history_stop. Accepts NULL. */
void state_log_close(struct state_log *state_log);

/* Whether the next record should be a full checkpoint, so that older files can be deleted. */
bool state_log_needs_snapshot(const struct state_log *state_log);
/* Stores the entries together with the history's new rows, and then queues those rows. */
void state_log_commit(struct state_log *state_log, const struct buffer *checkpoint_log,
		      bool is_snapshot);
/* The time of the last record that was read, or committed even if its write failed. It only rises.
 */
uint64_t state_log_get_time(const struct state_log *state_log);
