#include "app/output/table.h"

/* A cell wider than MAX_WIDTH shifts the rest of its row, and does not widen its column. */
enum { MAX_WIDTH = 100, GUTTER = 2 };

void table_widen_column(struct table *table, size_t column, size_t width)
{
	if (width <= MAX_WIDTH)
		table->widths[column] = max_u64(table->widths[column], width);
}

static void widen_columns(struct table *table, const char *cells)
{
	for (size_t column = 0; *cells; column = table->headings[column + 1] ? column + 1 : 0) {
		const size_t width = strcspn(cells, "\t");

		table_widen_column(table, column, width);
		cells += width + !!cells[width];
	}
}

/* `deferred` counts spaces that are written only before more text, so no line ends in spaces. */
static void add_cell(const struct table *table, size_t column, const char *cell, size_t size,
		     size_t *deferred, struct buffer *out)
{
	const size_t padding = max_u64(table->widths[column], size) - size;
	const bool is_right_aligned = table->right_aligned >> column & 1;

	*deferred += is_right_aligned ? padding : 0;
	if (size) {
		buffer_put_spaces(out, *deferred);
		buffer_append(out, cell, size);
		*deferred = 0;
	}
	*deferred += (is_right_aligned ? 0 : padding) + GUTTER;
}

static void add_headings(struct table *table, struct buffer *out)
{
	size_t deferred = 0;

	for (size_t column = 0; table->headings[column]; column++) {
		const size_t size = strlen(table->headings[column]);

		table->widths[column] = max_u64(table->widths[column], size);
		add_cell(table, column, table->headings[column], size, &deferred, out);
	}
	buffer_puts(out, "\n");
}

void table_render(struct table *table, struct buffer *out)
{
	const char *cells = buffer_cstr(&table->cells);

	out->failed |= table->cells.failed;
	widen_columns(table, cells);
	if (*cells && !table->has_printed_headings) {
		add_headings(table, out);
		table->has_printed_headings = true;
	}
	for (; *cells; buffer_puts(out, "\n")) {
		for (size_t column = 0, deferred = 0; table->headings[column]; column++) {
			const size_t size = strcspn(cells, "\t");

			add_cell(table, column, cells, size, &deferred, out);
			cells += size + !!cells[size];
		}
	}
	buffer_clear(&table->cells);
}

void table_finish(struct table *table, struct buffer *out)
{
	table_render(table, out);
	buffer_free(&table->cells);
}
