#include "history/schema.h"

#include <math.h>

#include "app/output/format.h"
#include "app/output/incident_labels.h"
#include "language/event.h"
#include "packet/packet.h"

#define V1(name, type) {name, type, 0}
#define V2(name, type) {name, type, 2}
#define SUBJECT_COLUMNS                                                                        \
	V1("event", SQL_TEXT), V1("src", SQL_ADDRESS), V1("dst", SQL_ADDRESS),                 \
		V1("group_text", SQL_TEXT), V1("group_json", SQL_TEXT), V1("value", SQL_REAL), \
		V1("values_json", SQL_TEXT), V1("hosts_json", SQL_TEXT),                       \
		V2("missing_hosts_json", SQL_TEXT), V2("attributes_json", SQL_TEXT),           \
		V2("units_json", SQL_TEXT)

const struct table_spec history_tables[HISTORY_TABLES] = {
	[TABLE_INCIDENT_CHANGES] = {"incident_changes",
				    {V1("time_ms", SQL_BIGINT), V1("incident", SQL_BIGINT),
				     V1("opened_ms", SQL_BIGINT), V1("closed_ms", SQL_BIGINT),
				     V1("firings", SQL_BIGINT), V1("blind", SQL_INTEGER),
				     V1("partial", SQL_INTEGER), SUBJECT_COLUMNS,
				     V2("first_values_json", SQL_TEXT), V2("peak", SQL_REAL),
				     V2("peak_values_json", SQL_TEXT), V2("peak_ms", SQL_BIGINT),
				     V2("last_ms", SQL_BIGINT), V2("cause", SQL_TEXT),
				     V2("events", SQL_INTEGER), V2("labels_json", SQL_TEXT),
				     V2("summary", SQL_TEXT)}},
	[TABLE_FIRINGS] = {"firings",
			   {V1("time_ms", SQL_BIGINT), V1("incident", SQL_BIGINT),
			    V1("interval_ms", SQL_INTEGER), V1("partial", SQL_INTEGER),
			    SUBJECT_COLUMNS}},
	[TABLE_RECORDINGS] = {"recordings",
			      {V1("time_ms", SQL_BIGINT), V1("incident", SQL_BIGINT),
			       V1("host", SQL_TEXT), V1("state", SQL_TEXT)}},
	[TABLE_VECTORS] = {"vectors",
			   {V1("time_ms", SQL_BIGINT), V1("incident", SQL_BIGINT),
			    V1("bytes", SQL_BIGINT), V1("packets", SQL_INTEGER),
			    V1("src_port", SQL_INTEGER), V1("dst_port", SQL_INTEGER),
			    V1("protocol", SQL_INTEGER), V1("vlan", SQL_INTEGER),
			    V1("vni", SQL_INTEGER), V1("src", SQL_ADDRESS), V1("dst", SQL_ADDRESS),
			    V1("host", SQL_TEXT), V1("features", SQL_BYTES)}},
	[TABLE_GAPS] = {"gaps",
			{V2("time_ms", SQL_BIGINT), V2("end_ms", SQL_BIGINT), V2("host", SQL_TEXT),
			 V2("cause", SQL_TEXT), V2("events", SQL_INTEGER), V2("event", SQL_TEXT)}},
};

static void create_table(struct buffer *sql, const struct table_spec *table,
			 const char *const *type_names)
{
	buffer_printf(sql, "CREATE TABLE %s (", table->name);
	for (size_t i = 0; table->columns[i].name; i++)
		buffer_printf(sql, "%s%s %s", i ? ", " : "", table->columns[i].name,
			      type_names[table->columns[i].type]);
	buffer_printf(sql, "); CREATE INDEX %1$s_time ON %1$s (time_ms);", table->name);
	if (table != &history_tables[TABLE_GAPS])
		buffer_printf(sql, "CREATE INDEX %1$s_incident ON %1$s (incident);", table->name);
}

static void define_view(struct buffer *sql, const char *create_view)
{
	buffer_printf(sql,
		      "%s incidents AS SELECT * FROM incident_changes this"
		      " WHERE closed_ms IS NOT NULL OR NOT EXISTS (SELECT 1 FROM incident_changes"
		      " WHERE incident = this.incident AND closed_ms IS NOT NULL);",
		      create_view);
}

/* Neither backend rewrites a table to add a nullable column, so migration is fast at any size. */
void schema_write(struct buffer *sql, uint64_t version, const char *const *type_names,
		  const char *create_view)
{
	/* This locks the view before its table, as a query does, so the two cannot deadlock. */
	if (version)
		define_view(sql, create_view);
	for (const struct table_spec *table = history_tables;
	     table < history_tables + HISTORY_TABLES; table++) {
		if (!version || table->columns[0].added_in > version) {
			create_table(sql, table, type_names);
			continue;
		}
		for (size_t i = 0; table->columns[i].name; i++)
			if (table->columns[i].added_in > version)
				buffer_printf(sql, "ALTER TABLE %s ADD COLUMN %s %s;", table->name,
					      table->columns[i].name,
					      type_names[table->columns[i].type]);
	}
	define_view(sql, create_view);
	if (version < 1)
		buffer_puts(sql, "CREATE TABLE size_marks (time_ms bigint, bytes bigint);"
				 "CREATE TABLE trumpet_schema (version integer);");
	if (version < 2)
		buffer_puts(
			sql,
			"CREATE TABLE last_batches (time_ms bigint, writer bigint, batch bigint);");
	buffer_printf(sql, "DELETE FROM trumpet_schema; INSERT INTO trumpet_schema VALUES (%d);",
		      HISTORY_VERSION);
}

/* Cells */

static void put_be32(struct buffer *rows, uint32_t value)
{
	buffer_append(rows, &(uint32_t){htobe32(value)}, sizeof(value));
}

static uint16_t count_columns(const struct table_spec *table)
{
	uint16_t count = 0;

	while (table->columns[count].name)
		count++;
	return count;
}

static void begin_row(struct buffer *rows, enum history_table table)
{
	const uint16_t count = count_columns(&history_tables[table]);

	buffer_append(rows, &(uint16_t){htobe16(count)}, sizeof(count));
}

static void put_null(struct buffer *rows)
{
	put_be32(rows, UINT32_MAX);
}

static void put_cell(struct buffer *rows, const void *bytes, size_t size)
{
	put_be32(rows, (uint32_t)size);
	buffer_append(rows, bytes, size);
}

static void put_bigint(struct buffer *rows, uint64_t value)
{
	put_cell(rows, &(uint64_t){htobe64(value)}, sizeof(value));
}

static void put_bigint_or_null(struct buffer *rows, uint64_t value)
{
	if (value)
		put_bigint(rows, value);
	else
		put_null(rows);
}

static void put_integer(struct buffer *rows, uint32_t value)
{
	put_cell(rows, &(uint32_t){htobe32(value)}, sizeof(value));
}

/* Sets the size of the cell whose header is at `offset`. */
static void end_cell(struct buffer *rows, size_t offset)
{
	const uint32_t size = htobe32((uint32_t)(rows->bytes.count - offset - sizeof(size)));

	if (!rows->failed)
		memcpy(rows->bytes.items + offset, &size, sizeof(size));
}

/* Appends a cell with what `format` appends for the remaining arguments. */
#define PUT_FORMATTED(rows, format, ...)                    \
	do {                                                \
		const size_t offset_ = (rows)->bytes.count; \
		put_be32(rows, 0);                          \
		format(rows, __VA_ARGS__);                  \
		end_cell(rows, offset_);                    \
	} while (0)

/* Escapes invalid UTF-8, which PostgreSQL rejects. `string` may be NULL. */
static void put_text(struct buffer *rows, const char *string)
{
	if (!string)
		return put_null(rows);
	PUT_FORMATTED(rows, buffer_put_escaped, string);
}

static void put_addresses(struct buffer *rows, const struct trumpet_group *group)
{
	const bool is_ipv6 = group->ip_version == 6;

	for (enum field field = FIELD_SRC_IP; field <= FIELD_DST_IP; field++) {
		const bool is_source = field == FIELD_SRC_IP;
		uint8_t cell[INET_HEADER + sizeof(group->src_ip)] = {
			is_ipv6 ? INET_IPV6 : INET_IPV4,
			is_source ? group->src_length : group->dst_length, 0, is_ipv6 ? 16 : 4};

		memcpy(cell + INET_HEADER, is_source ? group->src_ip : group->dst_ip,
		       sizeof(group->src_ip));
		if (group->fields & 1U << field)
			put_cell(rows, cell, INET_HEADER + cell[INET_HEADER - 1]);
		else
			put_null(rows);
	}
}

static void put_first_value(struct buffer *rows, const struct trumpet_firing *firing,
			    const double *values)
{
	uint64_t bits;

	if (!firing->value_count || !isfinite(values[0]))
		return put_null(rows);
	memcpy(&bits, values, sizeof(bits));
	put_bigint(rows, bits);
}

static bool is_valid_cell(enum column_type type, const uint8_t *cell, size_t size)
{
	const size_t address_size = size - INET_HEADER;

	switch (type) {
	case SQL_BIGINT:
	case SQL_REAL:
		return size == sizeof(uint64_t);
	case SQL_INTEGER:
		return size == sizeof(uint32_t);
	case SQL_ADDRESS:
		return size > INET_HEADER && address_size == (cell[0] == INET_IPV4 ? 4 : 16) &&
		       cell[1] <= 8 * address_size;
	default:
		return true;
	}
}

/* NULL, with the reader failed, if it has fewer. */
static const uint8_t *get_bytes(struct wire_reader *in, size_t size)
{
	if (in->failed || size > wire_remaining(in)) {
		wire_fail(in);
		return NULL;
	}
	in->next += size;
	return in->next - size;
}

/* Rows */

void schema_skip_row(struct wire_reader *rows, const struct table_spec *table)
{
	const uint8_t *bytes = get_bytes(rows, sizeof(uint16_t));

	if (!bytes || load_be16(bytes) != count_columns(table))
		return wire_fail(rows);
	for (size_t i = 0; table->columns[i].name && (bytes = get_bytes(rows, sizeof(uint32_t)));
	     i++) {
		const uint32_t size = load_be32(bytes);

		if (size != UINT32_MAX && (bytes = get_bytes(rows, size)) &&
		    !is_valid_cell(table->columns[i].type, bytes, size))
			wire_fail(rows);
	}
}

static void put_firing_columns(struct buffer *rows, const struct trumpet_firing *firing)
{

	put_text(rows, firing->event);
	put_addresses(rows, &firing->group);
	PUT_FORMATTED(rows, format_firing_group, firing);
	PUT_FORMATTED(rows, format_firing_group_json, firing);
	put_first_value(rows, firing, firing->values);
	PUT_FORMATTED(rows, format_values_json, firing, firing->values);
	PUT_FORMATTED(rows, format_names_json, firing->hosts, firing->host_count);
	PUT_FORMATTED(rows, format_names_json, firing->missing_hosts, firing->missing_host_count);
	PUT_FORMATTED(rows, format_attributes_json, firing->attributes, firing->attribute_count);
	PUT_FORMATTED(rows, format_units_json, firing);
}

void schema_put_incident(struct buffer *rows, const struct trumpet_incident *incident)
{
	begin_row(rows, TABLE_INCIDENT_CHANGES);
	put_bigint(rows, incident->start_ns / NS_PER_MS);
	put_bigint(rows, incident->id);
	put_bigint(rows, incident->opened_ns / NS_PER_MS);
	put_bigint_or_null(rows, incident->closed_ns / NS_PER_MS);
	put_bigint(rows, incident->firings);
	put_integer(rows, incident->blind);
	put_integer(rows, incident->partial);
	put_firing_columns(rows, incident->latest);
	PUT_FORMATTED(rows, format_values_json, incident->latest, incident->first_values);
	put_first_value(rows, incident->latest, incident->peak_values);
	PUT_FORMATTED(rows, format_values_json, incident->latest, incident->peak_values);
	put_bigint_or_null(rows, incident->peak_ns / NS_PER_MS);
	put_bigint(rows, incident->latest->start_ns / NS_PER_MS);
	put_text(rows, incident->blind ? incident->cause : NULL);
	if (incident->blind)
		put_integer(rows, incident->event_count);
	else
		put_null(rows);
	if (incident->label_count)
		PUT_FORMATTED(rows, format_labels_json, incident);
	else
		put_null(rows);
	if (incident->summary_template)
		PUT_FORMATTED(rows, format_summary, incident);
	else
		put_null(rows);
}

void schema_put_gap(struct buffer *rows, const struct gap *gap)
{
	begin_row(rows, TABLE_GAPS);
	put_bigint(rows, gap->from_ns / NS_PER_MS);
	put_bigint(rows, (gap->until_ns + NS_PER_MS - 1) / NS_PER_MS);
	put_text(rows, gap->host);
	put_text(rows, gap_cause_name(gap->cause));
	if (gap->event_count)
		put_integer(rows, gap->event_count);
	else
		put_null(rows);
	put_text(rows, gap->event);
}

void schema_put_firing(struct buffer *rows, uint64_t incident, const struct trumpet_firing *firing)
{
	begin_row(rows, TABLE_FIRINGS);
	put_bigint(rows, firing->start_ns / NS_PER_MS);
	put_bigint_or_null(rows, incident);
	put_integer(rows, firing->interval_ms);
	put_integer(rows, firing->partial);
	put_firing_columns(rows, firing);
}

void schema_put_recording(struct buffer *rows, uint64_t time_ns, uint64_t incident,
			  const char *host, const char *state)
{
	begin_row(rows, TABLE_RECORDINGS);
	put_bigint(rows, time_ns / NS_PER_MS);
	put_bigint(rows, incident);
	put_text(rows, host);
	put_text(rows, state);
}

void schema_put_vector(struct buffer *rows, uint64_t incident, const struct packet_vector *vector)
{
	const struct trumpet_packet *const end = vector->packets + vector->count;
	struct packet_vector slice = *vector;
	struct trumpet_group group;

	key_set_describe(&FIVE_TUPLE, &vector->key, &group);
	for (; slice.packets < end; slice.packets += slice.count) {
		const uint64_t time_ms = slice.packets->time_ns / NS_PER_MS;
		uint64_t bytes = 0;

		for (slice.count = 0; slice.packets + slice.count < end &&
				      slice.packets[slice.count].time_ns / NS_PER_MS == time_ms;
		     slice.count++)
			bytes += slice.packets[slice.count].volume;
		begin_row(rows, TABLE_VECTORS);
		put_bigint(rows, time_ms);
		put_bigint(rows, incident);
		put_bigint(rows, bytes);
		put_integer(rows, (uint32_t)slice.count);
		for (enum field field = FIELD_SRC_PORT; field < PACKET_FIELDS; field++)
			put_integer(rows, (uint32_t)key_get_field(&vector->key, field));
		put_addresses(rows, &group);
		put_text(rows, vector->host);

		PUT_FORMATTED(rows, packet_vector_encode, &slice);
	}
}
