#include "history/results.h"

#include <math.h>

#include "app/output/output_writer.h"

enum { FLUSH_BYTES = 1 << 20 };

struct results_printer {
	enum results_style style;
	bool has_header;
	struct output_writer writer;
	struct arena arena;
	const char *headings[MAX_COLUMNS + 1];
};

static void add_json(struct buffer *out, const struct sql_row *row)
{
	for (size_t i = 0; i < row->count; i++) {
		const char *cell = row->cells[i];

		buffer_puts(out, i ? "," : "{");
		buffer_put_json(out, row->names[i]);
		buffer_puts(out, ":");
		if (cell && !row->is_number[i])
			buffer_put_json(out, cell);
		else
			buffer_puts(out, cell && isfinite(strtod(cell, NULL)) ? cell : "null");
	}
	buffer_puts(out, row->count ? "}\n" : "{}\n");
}

/* `is_number` may be NULL. */
static void add_csv(struct buffer *out, const char *const *cells, const bool *is_number,
		    size_t count)
{
	for (size_t i = 0; i < count; i++) {
		buffer_puts(out, i ? "," : "");
		(is_number && is_number[i] ? buffer_puts : csv_put_text)(out, cells[i] ?: "");
	}
	buffer_puts(out, "\n");
}

static void add_to_table(struct results_printer *printer, const struct sql_row *row)
{
	for (size_t i = 0; !printer->has_header && i < row->count; i++) {
		printer->headings[i] =
			arena_copy(&printer->arena, row->names[i], strlen(row->names[i]) + 1) ?: "";
		printer->writer.table.right_aligned |= (uint32_t)row->is_number[i] << i;
	}
	for (size_t i = 0; i < row->count; i++) {
		buffer_put_escaped(&printer->writer.table.cells, row->cells[i] ?: "");
		buffer_puts(&printer->writer.table.cells, "\t");
	}
}

static void on_row(void *user, const struct sql_row *row)
{
	struct results_printer *printer = user;

	if (printer->style == RESULTS_JSON) {
		add_json(&printer->writer.pending, row);
	} else if (printer->style == RESULTS_TABLE && row->count <= MAX_COLUMNS) {
		add_to_table(printer, row);
	} else {
		if (!printer->has_header)
			add_csv(&printer->writer.pending, row->names, NULL, row->count);
		add_csv(&printer->writer.pending, row->cells, row->is_number, row->count);
	}
	printer->has_header = true;
	output_flush_if_full(&printer->writer);
}

int results_print(struct database *database, const char *sql, enum results_style style,
		  void (*sink)(void *user, const struct buffer *lines), void *user,
		  struct trumpet_error *error)
{
	struct results_printer printer = {.style = style,
					  .writer = {.sink = sink,
						     .user = user,
						     .flush_size = FLUSH_BYTES,
						     .table.headings = printer.headings}};
	const int rc = database->query(
		database, &(struct sql_query){sql, .visit = on_row, .user = &printer}, error);
	const int write_rc = output_close(&printer.writer, rc ? NULL : error);

	arena_free(&printer.arena);
	return rc ?: write_rc;
}
