#include "server/watch_record.h"

#include <endian.h>
#include <sodium.h>

enum { GROUP_COLUMN = 3 };

/* The hash has no secret, since processes must agree on it. It is never 0. */
static uint64_t hash_identity(struct buffer *identity)
{
	uint8_t digest[crypto_generichash_BYTES_MIN];
	uint64_t hash;

	crypto_generichash(digest, sizeof(digest), (const uint8_t *)identity->bytes.items,
			   identity->bytes.count, NULL, 0);
	memcpy(&hash, digest, sizeof(hash));
	buffer_clear(identity);
	return le64toh(hash) | 1;
}

/* A stored row has its group only as text, so it is formatted without one, which this inserts. */
static void append_cells(struct buffer *out, const char *cells, const struct stored_fields *stored)
{
	const bool has_group = stored && *stored->group_text && *cells;
	const char *group = cells;

	for (int column = 0; has_group && column < GROUP_COLUMN; column++)
		group = strchr(group, '\t') + 1;
	if (has_group) {
		buffer_append(out, cells, (size_t)(group - cells));
		buffer_put_escaped(out, stored->group_text);
	}
	buffer_puts(out, has_group ? strchr(group, '\t') : cells);
}

/* `scratch` has the members of the JSON object. Completes it, and appends the table row. */
static void finish_record(struct watch_record *record, struct buffer *scratch, struct buffer *cells,
			  const struct stored_fields *stored)
{
	buffer_append(scratch, "}\n", sizeof("}\n"));

	const size_t json_size = scratch->bytes.count;

	append_cells(scratch, buffer_cstr(cells), stored);
	scratch->failed |= cells->failed;
	record->json = buffer_cstr(scratch);
	record->cells = scratch->failed ? "" : record->json + json_size;
}

static struct watch_record make_firing_record(struct buffer *scratch, const char *event,
					      const struct trumpet_firing *firing, bool is_report,
					      const struct stored_fields *stored)
{
	SCOPED_BUFFER cells = {0};
	const uint64_t start_ms = firing->start_ns / NS_PER_MS;
	struct watch_record record = {is_report ? WATCH_REPORT : WATCH_FIRING,
				      {.time_ms = start_ms + firing->interval_ms},
				      .event = event};

	buffer_clear(scratch);
	wire_put_string(scratch, event);
	wire_put_varint(scratch, start_ms);
	if (stored)
		buffer_puts(scratch, stored->group_json);
	else
		format_firing_group_json(scratch, firing);
	record.id.hash = hash_identity(scratch);
	buffer_puts(scratch, "{");
	format_firing_members(scratch, firing, stored);
	if (is_report)
		format_firing_row(&cells, firing, "report", ROW_CELLS);
	finish_record(&record, scratch, &cells, stored);
	return record;
}

static struct watch_record make_incident_record(struct buffer *scratch, const char *event,
						const struct trumpet_incident *incident,
						const struct stored_fields *stored)
{
	SCOPED_BUFFER cells = {0};
	const uint64_t time_ns = incident->open ? incident->opened_ns : incident->closed_ns;
	struct watch_record record = {
		WATCH_INCIDENT, {.time_ms = time_ns / NS_PER_MS}, .event = event ?: ""};

	buffer_clear(scratch);
	wire_put_varint(scratch, 2 * incident->id + incident->open);
	record.id.hash = hash_identity(scratch);
	buffer_puts(scratch, "{");
	format_incident_members(scratch, incident, stored);
	format_incident_row(&cells, incident, stored ? time_ns : get_incident_change_ns(incident),
			    ROW_CELLS);
	finish_record(&record, scratch, &cells, stored);
	return record;
}

struct watch_record watch_record_from_firing(struct buffer *scratch, const char *event,
					     const struct trumpet_firing *firing)
{
	return make_firing_record(scratch, event, firing, firing->periodic, NULL);
}

struct watch_record watch_record_from_incident(struct buffer *scratch, const char *event,
					       const struct trumpet_incident *incident)
{
	return make_incident_record(scratch, event, incident, NULL);
}

struct watch_record watch_record_from_history(struct buffer *scratch, const struct stored_row *row)
{
	struct trumpet_incident incident = row->incident;

	if (!row->is_incident)
		return make_firing_record(scratch, row->firing.event, &row->firing, !incident.id,
					  &row->fields);
	/* A row of schema 1 lacks these. */
	incident.peak_values = incident.peak_values ?: row->firing.values;
	incident.cause = incident.cause ?: "unknown";
	incident.host = incident.host ?: "";
	return make_incident_record(scratch, incident.blind ? NULL : row->firing.event, &incident,
				    &row->fields);
}

void watch_record_encode(struct buffer *out, const struct watch_record *record)
{
	wire_put_varint(out, record->kind);
	wire_put_varint(out, record->id.hash);
	wire_put_varint(out, record->id.time_ms);
	wire_put_string(out, record->event);
	wire_put_string(out, record->json);
	wire_put_string(out, record->cells);
}

struct watch_record watch_record_decode(struct wire_reader *in)
{
	struct watch_record record;

	record.kind = wire_get_bounded(in, WATCH_INCIDENT);
	record.id.hash = wire_get_varint(in);
	record.id.time_ms = wire_get_varint(in);
	record.event = wire_get_string(in);
	record.json = wire_get_string(in);
	record.cells = wire_get_string(in);
	return record;
}
