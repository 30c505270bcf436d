/*
 * Writes the history. Adding never blocks: a writer thread drains a bounded queue into the
 * database, and items that do not fit are counted as lost. One thread at a time adds and flushes.
 * Any thread may get the status.
 */
#pragma once

#include "state.h"
#include "util/gap.h"
#include "util/log.h"

/* Zero selects each default. */
struct history_settings {
	const char *database; /* a PostgreSQL connection string or URI */
	uint64_t keep_ns;
	size_t keep_bytes, queue_bytes;
};

/* --database, --history-age, --history-size and --history-queue, for a struct history_settings. */
extern const struct option_spec history_options[];

struct history;

/*
 * Migrates an older schema. Fails for a newer schema, but not for an unreachable database. `logger`
 * may be called on any thread.
 */
int history_open(const struct state_dir *state, const struct history_settings *settings,
		 struct logger logger, struct history **result, struct trumpet_error *error);

/*
 * Before history_start: returns the first number that this controller may give to an incident. It
 * is at least `min_id`, and above those that the database has.
 */
uint64_t history_raise_first_id(struct history *history, uint64_t min_id);
/* Before history_start: asks the database, and is false if that is unreachable. */
bool history_is_closed(struct history *history, uint64_t incident);
/* Before history_start: queues a batch that history_flush encoded. Returns as history_flush. */
uint64_t history_enqueue_batch(struct history *history, const uint8_t *batch, size_t size);
/* Before history_start: exempts `incident` from the closing of orphaned open incidents. */
void history_keep_open(struct history *history, uint64_t incident);
int history_start(struct history *history, struct trumpet_error *error);
/* Drains the queue, unless the database fails or takes over 5 s. Accepts NULL. */
void history_stop(struct history *history);
/* Call after history_stop. Accepts NULL. */
void history_free(struct history *history);

/* Call when the incident opens, and when it closes. */
void history_add_incident(struct history *history, const struct trumpet_incident *incident);
/* Updates the row of an open incident. */
void history_update_incident(struct history *history, const struct trumpet_incident *incident);
void history_add_firing(struct history *history, uint64_t incident,
			const struct trumpet_firing *firing);
void history_add_gap(struct history *history, const struct gap *gap);
/* With NULL `vectors`, records only that packets were requested from `host`. */
void history_add_recording(struct history *history, uint64_t incident, const char *host,
			   bool is_partial, const uint8_t *vectors, size_t size);

/* Whether anything has been added since the last flush. */
bool history_has_rows(const struct history *history);
/*
 * Encodes the items added since the last flush as a batch, and appends it to `out` and to the
 * queue. Returns the total number of batches queued so far.
 */
uint64_t history_flush(struct history *history, struct buffer *out);

struct history_status {
	bool is_failing; /* the last write failed */
	uint64_t queued_bytes;
	uint64_t written_count, lost_count; /* incidents, firings, gaps and hosts' recordings */
	uint64_t queued_batches, committed_batches;
};

struct history_status history_get_status(struct history *history);
