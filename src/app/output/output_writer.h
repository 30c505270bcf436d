/*
 * Writes firings and incidents, as JSON lines, as CSV or as a table whose columns widen to fit.
 *
 * Output is buffered, so a live caller flushes when it is idle. Writes block. After a write error
 * the writer discards its input, and output_close returns the error. Not thread-safe.
 */
#pragma once

#include "app/output/csv_writer.h"
#include "app/output/format.h"
#include "app/output/table.h"
#include "language/event.h"
#include "util/counter_ids.h"

enum output_style {
	OUTPUT_TABLE,	  /* every firing */
	OUTPUT_JSON,	  /* every firing */
	OUTPUT_INCIDENTS, /* a table of incidents as they open and close, and of periodic reports */
	OUTPUT_CSV,	  /* every firing; each event must be declared */
};

/* Set the first four members, and leave the rest zero. */
struct output_writer {
	enum output_style style;
	/* Gets the complete lines of each flush. If it is NULL, they go to standard output. */
	void (*sink)(void *user, const struct buffer *lines);
	void *user;
	size_t flush_size; /* 0 selects 64 KiB */

	int rc; /* of the first failed write, or 0 */
	/* A caller with rows of its own appends to these, and then calls output_flush_if_full. */
	struct buffer pending;
	struct table table;
	struct csv_writer csv;
};
/* Flushes and frees the buffers. Fails if any write did, except with -EPIPE. */
int output_close(struct output_writer *writer, struct trumpet_error *error);

/* Before the first record, and once `style` is set: makes columns that fit the event's records. */
void output_declare_event(struct output_writer *writer, const struct event_def *event);
/* Both ignore records that the writer's style does not show. */
void output_write_firing(struct output_writer *writer, const struct trumpet_firing *firing);
void output_write_incident(struct output_writer *writer, const struct trumpet_incident *incident);
void output_flush_if_full(struct output_writer *writer);
void output_flush(struct output_writer *writer);

/* Prints to standard error how many packets were measured, and why the others were not. */
void output_print_summary(const uint64_t counters[COUNTER_COUNT]);
