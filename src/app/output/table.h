/*
 * Lays tab-separated cells out in columns. Rows accumulate until table_render, which pads each cell
 * to the widest so far, so a table can be printed incrementally and its columns only widen. Not
 * thread-safe.
 */
#pragma once

#include "util/buffer.h"

enum { MAX_COLUMNS = 16 };

/* Set `headings`, and leave the rest zero. */
struct table {
	const char *const *headings; /* ends with NULL; printed before the first row */
	uint32_t right_aligned;	     /* bit N is for column N */
	struct buffer cells;	     /* escaped text, with a tab after every cell of every row */
	size_t widths[MAX_COLUMNS];
	bool has_printed_headings;
};

/* Makes the column at least `width` wide, so that later rows do not shift it. */
void table_widen_column(struct table *table, size_t column, size_t width);
/* Moves the accumulated rows, which must be complete, to `out`. */
void table_render(struct table *table, struct buffer *out);
/* Renders the remaining rows, and frees the table. */
void table_finish(struct table *table, struct buffer *out);
