#include "history/stored_row.h"

#include <inttypes.h>
#include <jansson.h>
#include <math.h>

#define COMMON_COLUMNS \
	"time_ms, incident, partial, event, group_text, group_json, values_json, hosts_json, "
#define INCIDENT_COLUMNS "NULL, opened_ms, closed_ms, firings, blind"

/* The order of the selected columns. Schema 1 has none after BLIND, and none from
 * MISSING_HOSTS to UNITS. */
enum { TIME, INCIDENT, PARTIAL, EVENT, GROUP_TEXT, GROUP_JSON, VALUES, HOSTS, MISSING_HOSTS };
enum { ATTRIBUTES = MISSING_HOSTS + 1, UNITS, INTERVAL, OPENED, CLOSED, FIRING_COUNT, BLIND };
enum { FIRST_VALUES = BLIND + 1, PEAK_VALUES, PEAK_TIME, LAST_TIME, CAUSE, EVENT_COUNT };
enum { LABELS = EVENT_COUNT + 1, SUMMARY };

/* A read-only connection cannot migrate the schema, so it may find version 1. */
const char *stored_row_get_sql(const struct database *database, bool is_incident)
{
	if (database->version < 2)
		return is_incident ? COMMON_COLUMNS "NULL, NULL, NULL, " INCIDENT_COLUMNS
						    " FROM incidents"
				   : COMMON_COLUMNS "NULL, NULL, NULL, interval_ms FROM firings";
	if (!is_incident)
		return COMMON_COLUMNS
			"missing_hosts_json, attributes_json, units_json, interval_ms FROM firings";
	return COMMON_COLUMNS "missing_hosts_json, attributes_json, units_json, " INCIDENT_COLUMNS
			      ", first_values_json,"
			      " peak_values_json, peak_ms, last_ms, cause, events, labels_json, "
			      "summary FROM incidents";
}

/* Decoding */

struct row_decoder {
	struct arena *arena;
	const char *const *cells;
	bool is_out_of_memory;
};

static void *allocate(struct row_decoder *decoder, size_t size)
{
	void *memory = arena_alloc(decoder->arena, size + 1);

	decoder->is_out_of_memory |= !memory;
	return memory;
}

/* A NULL `string` gives "". */
static const char *copy_string(struct row_decoder *decoder, const char *string)
{
	const size_t size = strlen(string ?: "") + 1;
	char *copy = allocate(decoder, size);

	return copy && string ? memcpy(copy, string, size) : "";
}

/* Returns the strings of a JSON array, or the keys of an object. */
static const char **decode_names(struct row_decoder *decoder, size_t column, uint32_t *count)
{
	json_t *json = json_loads(decoder->cells[column] ?: "[]", JSON_DECODE_INT_AS_REAL, NULL);
	const size_t size = json_array_size(json) + json_object_size(json);
	const char **names = allocate(decoder, size * sizeof(*names));
	void *member = json_object_iter(json);

	*count = names ? size : 0;
	for (size_t i = 0; i < *count; i++, member = json_object_iter_next(json, member))
		names[i] =
			copy_string(decoder, json_object_iter_key(member)
						     ?: json_string_value(json_array_get(json, i)));
	json_decref(json);
	return names;
}

/* Returns the first `count` values of a JSON object, by position. A null or missing one is NaN. */
static const double *decode_values(struct row_decoder *decoder, size_t column, uint32_t count)
{
	json_t *json = json_loads(decoder->cells[column] ?: "{}", JSON_DECODE_INT_AS_REAL, NULL);
	double *values = allocate(decoder, count * sizeof(*values));
	void *member = json_object_iter(json);

	for (size_t i = 0; values && i < count; i++, member = json_object_iter_next(json, member)) {
		const json_t *value = json_object_iter_value(member);

		values[i] = json_is_number(value) ? json_number_value(value) : NAN;
	}
	json_decref(json);
	return values;
}

static void decode_attributes(struct row_decoder *decoder, struct trumpet_firing *firing)
{
	json_t *json = json_loads(decoder->cells[ATTRIBUTES] ?: "{}", 0, NULL), *value;
	struct trumpet_attribute *attributes =
		allocate(decoder, json_object_size(json) * sizeof(*attributes));
	const char *key;

	firing->attributes = attributes;
	json_object_foreach (json, key, value) {
		const char *end = copy_string(decoder, key);
		char *dot = (char *)strchr(end, '.');

		if (!dot || !attributes)
			continue;
		*dot = 0;
		attributes[firing->attribute_count++] = (struct trumpet_attribute){
			end, dot + 1, copy_string(decoder, json_string_value(value))};
	}
	json_decref(json);
}

static const uint8_t *decode_units(struct row_decoder *decoder, uint32_t value_count)
{
	uint32_t name_count;
	const char **names = decode_names(decoder, UNITS, &name_count);
	uint8_t *units = allocate(decoder, value_count);

	for (uint32_t i = 0; units && i < min_u64(name_count, value_count); i++)
		units[i] = (uint8_t)find_unit(names[i]);
	return units;
}

static const char *copy_nullable(struct row_decoder *decoder, size_t column)
{
	return decoder->cells[column] ? copy_string(decoder, decoder->cells[column]) : NULL;
}

bool stored_row_decode(struct stored_row *row, const struct sql_row *columns)
{
	struct row_decoder decoder = {&row->arena, columns->cells, false};
	struct trumpet_incident *incident = &row->incident;
	struct trumpet_firing *firing = &row->firing;

	row->fields.group_json = copy_string(&decoder, columns->cells[GROUP_JSON]);
	row->fields.group_text = copy_string(&decoder, columns->cells[GROUP_TEXT]);
	row->fields.is_schema_1 = !columns->cells[MISSING_HOSTS];
	firing->event = copy_string(&decoder, columns->cells[EVENT]);
	firing->interval_ms = sql_get_u64(columns, INTERVAL);
	firing->value_names = decode_names(&decoder, VALUES, &firing->value_count);
	firing->values = decode_values(&decoder, VALUES, firing->value_count);
	firing->value_units = decode_units(&decoder, firing->value_count);
	firing->hosts = decode_names(&decoder, HOSTS, &firing->host_count);
	firing->missing_hosts = decode_names(&decoder, MISSING_HOSTS, &firing->missing_host_count);
	decode_attributes(&decoder, firing);
	incident->start_ns = firing->start_ns = sql_get_u64(columns, TIME) * NS_PER_MS;
	incident->partial = firing->partial = sql_get_u64(columns, PARTIAL);
	incident->id = sql_get_u64(columns, INCIDENT);
	incident->latest = firing;
	if (row->is_incident) {
		incident->open = !columns->cells[CLOSED];
		incident->blind = sql_get_u64(columns, BLIND);
		incident->opened_ns = sql_get_u64(columns, OPENED) * NS_PER_MS;
		incident->closed_ns = sql_get_u64(columns, CLOSED) * NS_PER_MS;
		incident->firings = sql_get_u64(columns, FIRING_COUNT);
	}
	if (row->is_incident && !row->fields.is_schema_1) {
		incident->first_values = decode_values(&decoder, FIRST_VALUES, firing->value_count);
		incident->peak_values = decode_values(&decoder, PEAK_VALUES, firing->value_count);
		incident->peak_ns = sql_get_u64(columns, PEAK_TIME) * NS_PER_MS;
		firing->start_ns = sql_get_u64(columns, LAST_TIME) * NS_PER_MS;
		incident->cause = copy_string(&decoder, columns->cells[CAUSE]);
		incident->event_count = sql_get_u64(columns, EVENT_COUNT);
		row->fields.labels_json = copy_nullable(&decoder, LABELS);
		row->fields.summary = copy_nullable(&decoder, SUMMARY);
		/* A blind incident lists one host, or none for the controller. */
		incident->host = firing->host_count ? firing->hosts[0] : "";
	}
	return !decoder.is_out_of_memory;
}

/* Formatting */

void stored_row_put_members(struct buffer *out, const struct stored_row *row)
{
	if (row->is_incident)
		return format_incident_members(out, &row->incident, &row->fields);
	jsonw_put_double(out, "incident", row->incident.id ? (double)row->incident.id : NAN);
	format_firing_members(out, &row->firing, &row->fields);
}

void stored_row_put_values(struct buffer *out, const struct stored_row *row, const double *values)
{
	struct trumpet_firing firing = row->firing;

	firing.values = values;
	format_values(out, &firing);
}

void stored_row_add_to_table(struct table *table, const struct stored_row *row)
{
	static const char *const headings[][MAX_COLUMNS] = {
		{"TIME", "INCIDENT", "EVENT", "GROUP", "VALUES", "HOSTS"},
		{"TIME", "INCIDENT", "EVENT", "GROUP", "PEAK", "HOSTS"}};
	const struct trumpet_incident *incident = &row->incident;
	struct buffer *out = &table->cells;

	table->headings = headings[row->is_incident];
	buffer_put_time(out, incident->start_ns);
	buffer_printf(out, incident->id ? "\t#%" PRIu64 : "\t-", incident->id);
	buffer_puts(out, incident->blind ? " blind" : "");
	buffer_puts(out, !row->is_incident ? "\t" : incident->open ? " open\t" : " closed\t");
	buffer_put_escaped(out, *row->firing.event ? row->firing.event : "-");
	buffer_puts(&table->cells, "\t");
	buffer_put_escaped(out, row->fields.group_text);
	buffer_puts(&table->cells, "\t");
	if (incident->blind && incident->cause) {
		buffer_puts(out, "cause=");
		buffer_put_escaped(out, incident->cause);
		buffer_printf(out, " events=%u\t", incident->event_count);
	} else {
		stored_row_put_values(out, row, incident->peak_values ?: row->firing.values);
		buffer_puts(out, incident->partial ? " (partial)\t" : "\t");
	}
	format_names(out, row->firing.hosts, row->firing.host_count, " ");
	buffer_puts(&table->cells, "\t");
}
