#include "app/output/csv_writer.h"

#include <csv.h>
#include <math.h>

#include "app/output/format.h"
#include "language/group_key.h"
#include "util/hash.h"

struct csv_column {
	enum field field; /* of a key */
	double value;	  /* of the current row; NaN between rows */
	char name[];
};

struct csv_event {
	uint32_t fields;
	struct csv_column **value_columns;
	char name[];
};

/* Declaring */

/* Adds a zeroed item that ends with `name` at `name_offset`. NULL when memory runs out. */
static void *add_named_item(struct csv_writer *writer, struct map *map, const char *name,
			    size_t name_offset)
{
	const size_t size = strlen(name) + 1;
	char *item = arena_alloc(&writer->arena, name_offset + size + sizeof(void *));

	if (item && map_add(map, hash_string(name), item)) {
		memcpy(item + name_offset, name, size);
		return item;
	}
	writer->is_out_of_memory = true;
	return NULL;
}

static struct csv_column *find_column(const struct csv_columns *columns, const char *name)
{
	return map_find_by_name(&columns->by_name, name, offsetof(struct csv_column, name));
}

static struct csv_column *get_or_add_column(struct csv_writer *writer, struct csv_columns *columns,
					    const char *name, enum field field)
{
	struct csv_column *column = find_column(columns, name);

	if (column || !(column = add_named_item(writer, &columns->by_name, name,
						offsetof(struct csv_column, name))))
		return column;
	column->field = field;
	column->value = NAN;
	writer->is_out_of_memory |= !VECTOR_PUSH(&columns->list, column);
	return column;
}

void csv_writer_declare_event(struct csv_writer *writer, const struct event_def *event)
{
	struct csv_event *entry = add_named_item(writer, &writer->events, event->name,
						 offsetof(struct csv_event, name));
	struct csv_column **columns =
		ARENA_NEW(&writer->arena, struct csv_column *, event->value_count + 1);

	if (!entry || !columns) {
		writer->is_out_of_memory = true;
		return;
	}
	entry->fields = event->per.fields;
	entry->value_columns = columns;
	FOR_EACH_FIELD (field, event->per.fields)
		get_or_add_column(writer, &writer->keys, event_get_key_name(event, field), field);
	for (uint32_t i = 0; i < event->value_count; i++)
		columns[i] = get_or_add_column(writer, &writer->values, event->value_names[i], 0);
}

void csv_writer_free(struct csv_writer *writer)
{
	VECTOR_FREE(&writer->keys.list);
	VECTOR_FREE(&writer->values.list);
	map_free(&writer->keys.by_name);
	map_free(&writer->values.by_name);
	map_free(&writer->events);
	arena_free(&writer->arena);
	buffer_free(&writer->scratch);
}

/* Writing */

void csv_put_text(struct buffer *out, const char *text)
{
	const char first = text[strspn(text, " ")];
	SCOPED_BUFFER cell = {0};

	buffer_puts(&cell, first && strchr("=+-@\t\r", first) ? "'" : "");
	buffer_puts(&cell, text);
	out->failed |= cell.failed;
	/* In some locales a spreadsheet splits cells at semicolons. */
	if (!strpbrk(text, "\",;\t\r\n"))
		return buffer_puts(out, buffer_cstr(&cell));

	const size_t capacity = 2 * cell.bytes.count + 2;
	char *tail = buffer_reserve(out, capacity);

	if (tail)
		out->bytes.count += csv_write(tail, capacity, cell.bytes.items, cell.bytes.count);
}

static bool is_fixed_column(const char *name)
{
	static const char *const NAMES[] = {"time",    "interval_ms", "event",
					    "partial", "hosts",	      "missing_hosts"};

	for (size_t i = 0; i < ARRAY_SIZE(NAMES); i++)
		if (!strcmp(name, NAMES[i]))
			return true;
	return false;
}

/* Appends a comma and the contents of `scratch` as text, and clears it. */
static void put_scratch_cell(struct csv_writer *writer, struct buffer *out)
{
	buffer_puts(out, ",");
	csv_put_text(out, buffer_cstr(&writer->scratch));
	out->failed |= writer->scratch.failed;
	buffer_clear(&writer->scratch);
}

void csv_writer_put_header(struct csv_writer *writer, struct buffer *out)
{
	out->failed |= writer->is_out_of_memory;
	if (writer->has_header)
		return;
	writer->has_header = true;
	buffer_puts(out, "time,interval_ms,event");
	for (size_t i = 0; i < writer->keys.list.count; i++) {
		const struct csv_column *column = writer->keys.list.items[i];

		buffer_puts(&writer->scratch, column->name);
		put_scratch_cell(writer, out);
	}
	for (size_t i = 0; i < writer->values.list.count; i++) {
		const struct csv_column *column = writer->values.list.items[i];
		const bool is_taken =
			is_fixed_column(column->name) || find_column(&writer->keys, column->name);

		buffer_printf(&writer->scratch, "%s%s", is_taken ? "values." : "", column->name);
		put_scratch_cell(writer, out);
	}
	buffer_puts(out, writer->has_hosts ? ",partial,hosts,missing_hosts\n" : ",partial\n");
}

/* The instances of a template are named TEMPLATE.INCIDENT, and have its columns. */
static const struct csv_event *find_event(const struct csv_writer *writer, const char *name)
{
	const size_t offset = offsetof(struct csv_event, name);
	const struct csv_event *event = map_find_by_name(&writer->events, name, offset);
	const char *dot = event ? NULL : strrchr(name, '.');
	char template_name[EVENT_MAX_NAME + 1];

	if (!dot)
		return event;
	snprintf(template_name, sizeof(template_name), "%.*s", (int)(dot - name), name);
	return map_find_by_name(&writer->events, template_name, offset);
}

static void put_key_cell(struct csv_writer *writer, const struct csv_column *column,
			 const struct trumpet_firing *firing, uint32_t fields, struct buffer *out)
{
	const bool is_in_group = column->field <= FIELD_HOST && fields >> column->field & 1;

	if (is_in_group && column->field != FIELD_HOST && !is_address_field(column->field)) {
		buffer_puts(out, ",");
		return format_group_field(out, &firing->group, column->field);
	}
	if (is_in_group)
		format_group_field(&writer->scratch, &firing->group, column->field);
	for (const struct trumpet_key *key = firing->keys; key < firing->keys + firing->key_count;
	     key++) {
		if (strcmp(key->name, column->name) != 0)
			continue;
		if (key->number >= 0) {
			buffer_puts(out, ",");
			return buffer_put_uint(out, key->number);
		}
		buffer_put_escaped(&writer->scratch, key->text ?: "");
	}
	put_scratch_cell(writer, out);
}

void csv_writer_put_firing(struct csv_writer *writer, const struct trumpet_firing *firing,
			   struct buffer *out)
{
	const struct csv_event *event = find_event(writer, firing->event);

	csv_writer_put_header(writer, out);
	out->failed |= !event;
	if (!event || out->failed)
		return;
	buffer_put_time(out, firing->start_ns);
	buffer_puts(out, ",");
	buffer_put_uint(out, firing->interval_ms);
	buffer_puts(&writer->scratch, firing->event);
	put_scratch_cell(writer, out);
	VECTOR_FOR_EACH (column, &writer->keys.list)
		put_key_cell(writer, *column, firing, event->fields, out);
	for (uint32_t i = 0; i < firing->value_count; i++)
		event->value_columns[i]->value = firing->values[i];
	for (size_t i = 0; i < writer->values.list.count; i++) {
		struct csv_column *column = writer->values.list.items[i];

		buffer_puts(out, ",");
		if (isfinite(column->value))
			buffer_put_double(out, column->value);
		column->value = NAN;
	}
	buffer_puts(out, firing->partial ? ",true" : ",false");
	if (writer->has_hosts) {
		format_names(&writer->scratch, firing->hosts, firing->host_count, " ");
		put_scratch_cell(writer, out);
		format_names(&writer->scratch, firing->missing_hosts, firing->missing_host_count,
			     " ");
		put_scratch_cell(writer, out);
	}
	buffer_puts(out, "\n");
}
