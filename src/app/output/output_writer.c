#include "app/output/output_writer.h"

#include "language/group_key.h"

#include <errno.h>
#include <unistd.h>

#include "app/output/progress.h"

enum { DEFAULT_FLUSH_SIZE = 64 << 10 };

void output_flush(struct output_writer *writer)
{
	struct buffer *pending = &writer->pending;

	table_render(&writer->table, pending);
	if (!writer->rc && pending->failed)
		writer->rc = -ENOMEM;
	if (!writer->rc && pending->bytes.count) {
		if (!writer->sink && isatty(STDOUT_FILENO))
			progress_clear();
		if (writer->sink)
			writer->sink(writer->user, pending);
		else
			writer->rc = buffer_write(pending, STDOUT_FILENO);
	}
	buffer_clear(pending);
}

int output_close(struct output_writer *writer, struct trumpet_error *error)
{
	if (writer->style == OUTPUT_CSV && writer->csv.events.count)
		csv_writer_put_header(&writer->csv, &writer->pending);
	output_flush(writer);

	const int rc = writer->rc;

	buffer_free(&writer->pending);
	buffer_free(&writer->table.cells);
	csv_writer_free(&writer->csv);
	return rc && rc != -EPIPE
		       ? error_set(error, -rc, "cannot write the results: %s", strerror(-rc))
		       : 0;
}

void output_flush_if_full(struct output_writer *writer)
{
	if (writer->pending.bytes.count + writer->table.cells.bytes.count >=
	    (writer->flush_size ?: DEFAULT_FLUSH_SIZE))
		output_flush(writer);
}

static struct buffer *get_cells(struct output_writer *writer)
{
	static const char *const headings[][MAX_COLUMNS] = {
		{"TIME", "EVENT", "GROUP", "VALUES"},
		{"TIME", "INCIDENT", "EVENT", "GROUP", "VALUES"}};

	writer->table.headings = headings[writer->style == OUTPUT_INCIDENTS];
	if (writer->style == OUTPUT_INCIDENTS)
		table_widen_column(&writer->table, 1, strlen("#9999 closed"));
	return &writer->table.cells;
}

void output_declare_event(struct output_writer *writer, const struct event_def *event)
{
	const size_t event_column = writer->style == OUTPUT_INCIDENTS ? 2 : 1;
	struct trumpet_firing firing = {0};
	struct key_descriptions descriptions;
	const struct group_key group = {0};

	if (writer->style == OUTPUT_CSV)
		return csv_writer_declare_event(&writer->csv, event);
	group_key_describe(event, &group.key, &firing, &descriptions);
	table_widen_column(&writer->table, event_column,
			   strlen(event->name) + (event->is_template ? strlen(".9999") : 0));
	table_widen_column(&writer->table, event_column + 1, get_group_width(&firing));
}

void output_write_firing(struct output_writer *writer, const struct trumpet_firing *firing)
{
	const bool has_label = writer->style == OUTPUT_INCIDENTS;

	if (writer->rc || (has_label && !firing->periodic))
		return;
	if (writer->style == OUTPUT_JSON) {
		format_firing_json(&writer->pending, firing);
		buffer_puts(&writer->pending, "\n");
	} else if (writer->style == OUTPUT_CSV) {
		csv_writer_put_firing(&writer->csv, firing, &writer->pending);
	} else {
		format_firing_row(get_cells(writer), firing, has_label ? "report" : NULL,
				  ROW_CELLS);
	}
	output_flush_if_full(writer);
}

void output_write_incident(struct output_writer *writer, const struct trumpet_incident *incident)
{
	if (writer->rc || writer->style != OUTPUT_INCIDENTS)
		return;
	format_incident_row(get_cells(writer), incident, get_incident_change_ns(incident),
			    ROW_CELLS);
	output_flush_if_full(writer);
}
