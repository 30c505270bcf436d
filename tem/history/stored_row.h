/*
 * A row of `incidents` or `firings`, decoded into the structs that live results use, so that both
 * share their formatters. A row owns its strings, and points into itself, so it cannot be copied.
 */
#pragma once

#include "app/output/format.h"
#include "app/output/table.h"
#include "history/database.h"

/* Zero-initialise, and free with arena_free. */
struct stored_row {
	struct arena arena;
	bool is_incident;
	struct trumpet_incident incident; /* a firing has only `id`, which is 0 for no incident */
	struct trumpet_firing firing;	  /* of an incident, its latest */
	struct stored_fields fields;
};

/* Returns "COLUMNS FROM TABLE", which selects what stored_row_decode reads. */
const char *stored_row_get_sql(const struct database *database, bool is_incident);
/* Set row->is_incident first. Returns false when memory runs out. */
bool stored_row_decode(struct stored_row *row, const struct sql_row *columns);

/* Appends the row's members to an open JSON object. */
void stored_row_put_members(struct buffer *out, const struct stored_row *row);
/* Appends `values` as format_values does, with the names and units of the row's firing. */
void stored_row_put_values(struct buffer *out, const struct stored_row *row, const double *values);
/* Adds the row to `table`, and sets the table's headings. */
void stored_row_add_to_table(struct table *table, const struct stored_row *row);
