/*
 * Formats firings as CSV rows under one header, which has a column for each key and each value
 * name of the declared events. Values are in base units and full precision, and a cell that does
 * not apply or is undefined is empty. Not thread-safe. A row costs time linear in the columns.
 */
#pragma once

#include "language/event.h"
#include "util/arena.h"
#include "util/buffer.h"
#include "util/map.h"

struct csv_columns {
	VECTOR(struct csv_column *) list;
	struct map by_name;
};

/* Set `has_hosts`, and leave the rest zero. */
struct csv_writer {
	bool has_hosts; /* adds the columns `hosts` and `missing_hosts` */

	struct csv_columns keys, values;
	struct map events; /* of struct csv_event, by name */
	struct arena arena;
	struct buffer scratch;
	bool has_header, is_out_of_memory;
};

/* Declare every event and template before the header is written. It keeps no pointer to `event`. */
void csv_writer_declare_event(struct csv_writer *writer, const struct event_def *event);
/* Appends the header, unless an earlier call has. A lack of memory fails `out`. */
void csv_writer_put_header(struct csv_writer *writer, struct buffer *out);
/* Appends the row, after the header if it is the first. */
void csv_writer_put_firing(struct csv_writer *writer, const struct trumpet_firing *firing,
			   struct buffer *out);
void csv_writer_free(struct csv_writer *writer);

/* Appends a cell, quoted if needed. Text that a spreadsheet would take for a formula gets a leading
 * `'`. */
void csv_put_text(struct buffer *out, const char *text);
