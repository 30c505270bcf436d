#include "history/reader.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <sodium.h>

#include "app/cli/timestamp.h"
#include "incident/recording_pcapng.h"
#include "language/literal.h"
#include "util/clock.h"

enum { DEFAULT_LIMIT = 100, FILTER_PARAMETERS = 3 };

/* Filters */

static int parse_incident_id(const char *text, uint64_t *id, struct trumpet_error *error)
{
	const char *digits = text + (*text == '#');
	char *end;

	*id = strtoull(digits, &end, 10);
	return *end || end == digits || *id > INT64_MAX
		       ? error_set(error, EINVAL, "'%s' is not an incident number", text)
		       : 0;
}

struct select_builder {
	struct buffer sql, host;
	const char *parameters[FILTER_PARAMETERS];
	int parameter_count;
};

/* Returns the parameter's number, N of $N. */
static int add_parameter(struct select_builder *builder, const char *value)
{
	builder->parameters[builder->parameter_count] = value;
	return ++builder->parameter_count;
}

static int add_conditions(struct select_builder *builder, const struct history_filter *filter,
			  struct trumpet_error *error)
{
	const char *end_column = filter->firings ? "time_ms" : "coalesce(closed_ms, 9e15)";
	const uint64_t now_ns = clock_get_ns(CLOCK_REALTIME);
	struct buffer *sql = &builder->sql;
	uint64_t number = 0;
	int rc = 0;

	if (filter->incident && !(rc = parse_incident_id(filter->incident, &number, error)))
		buffer_printf(sql, " AND incident = %" PRIu64, number);
	if (!rc && filter->since &&
	    !(rc = timestamp_parse_ms(filter->since, now_ns, &number, error)))
		buffer_printf(sql, " AND %s >= %" PRIu64, end_column, number);
	if (!rc && filter->until &&
	    !(rc = timestamp_parse_ms(filter->until, now_ns, &number, error)))
		buffer_printf(sql, " AND time_ms < %" PRIu64, number);
	/* A template instance is named TEMPLATE.INCIDENT. */
	if (filter->event)
		buffer_printf(sql, " AND substr(event || '.', 1, length($%1$d) + 1) = $%1$d || '.'",
			      add_parameter(builder, filter->event));
	if (filter->prefix)
		buffer_printf(sql, " AND (in_prefix(src, $%1$d) OR in_prefix(dst, $%1$d))",
			      add_parameter(builder, filter->prefix));
	if (filter->host) {
		buffer_put_json(&builder->host, filter->host);
		buffer_printf(sql, " AND replace(hosts_json, $%d, '') <> hosts_json",
			      add_parameter(builder, buffer_cstr(&builder->host)));
	}
	return rc;
}

static int check_prefix(const char *prefix, struct trumpet_error *error)
{
	struct arena arena = {0};
	struct value_set set;
	const int rc = prefix ? literal_parse_prefixes(prefix, &arena, &set, error) : 0;

	arena_free(&arena);
	if (!rc && prefix &&
	    (prefix[strspn(prefix, "0123456789abcdefABCDEF.:/")] || strstr(prefix, "..")))
		return error_set(error, EINVAL, "'%s' is not one address or prefix", prefix);
	return rc;
}

/* Visits the latest rows that pass `filter`, oldest first. */
static int select_rows(struct database *database, const struct history_filter *filter,
		       sql_visitor *visit, void *user, struct trumpet_error *error)
{
	struct select_builder builder = {0};
	int rc = check_prefix(filter->prefix, error) ?: add_conditions(&builder, filter, error);

	if (!rc)
		rc = database_queryf(
			database,
			(struct sql_query){NULL, builder.parameters, builder.parameter_count, visit,
					   user},
			error,
			"SELECT * FROM (SELECT %s WHERE 1 = 1%s ORDER BY time_ms DESC, incident "
			"DESC"
			" LIMIT %u) latest ORDER BY time_ms, incident, event, group_text",
			stored_row_get_sql(database, !filter->firings), buffer_cstr(&builder.sql),
			filter->limit ?: DEFAULT_LIMIT);
	if (builder.sql.failed || builder.host.failed)
		rc = error_no_memory(error);
	buffer_free(&builder.sql);
	buffer_free(&builder.host);
	return rc;
}

/* Listings */

struct history_listing {
	bool is_incidents, json;
	struct buffer *out;
	struct table table;
};

static void on_listing_row(void *user, const struct sql_row *columns)
{
	struct history_listing *listing = user;
	struct stored_row row = {.is_incident = listing->is_incidents};

	if (!stored_row_decode(&row, columns)) {
		listing->out->failed = true;
	} else if (listing->json) {
		buffer_puts(listing->out, "{");
		stored_row_put_members(listing->out, &row);
		buffer_puts(listing->out, "}\n");
	} else {
		stored_row_add_to_table(&listing->table, &row);
	}
	arena_free(&row.arena);
}

int history_list(struct database *database, const struct history_filter *filter, bool json,
		 struct buffer *out, struct trumpet_error *error)
{
	struct history_listing listing = {!filter->firings, json, .out = out};
	const int rc = select_rows(database, filter, on_listing_row, &listing, error);

	table_finish(&listing.table, out);
	return rc;
}

/* Replays */

struct history_replay {
	bool is_incidents, is_out_of_memory;
	stored_row_visitor *visit;
	void *user;
};

static void on_replay_row(void *user, const struct sql_row *columns)
{
	struct history_replay *replay = user;
	struct stored_row row = {.is_incident = replay->is_incidents};

	replay->is_out_of_memory |= !stored_row_decode(&row, columns);
	if (replay->is_incidents)
		row.incident.open = !sql_get_u64(columns, columns->count - 1);
	if (!replay->is_out_of_memory)
		replay->visit(replay->user, &row);
	arena_free(&row.arena);
}

int history_replay(struct database *database, enum history_stream stream, uint64_t since_ms,
		   uint64_t max_window_ms, stored_row_visitor *visit, void *user,
		   struct trumpet_error *error)
{
	struct history_replay replay = {stream == STREAM_INCIDENTS, false, visit, user};
	const char *select = stored_row_get_sql(database, replay.is_incidents);
	int rc;

	if (replay.is_incidents)
		rc = database_queryf(
			database, SQL_VISIT(on_replay_row, &replay), error,
			"SELECT * FROM (SELECT *, opened_ms AS change_ms, 0 AS is_close FROM"
			" (SELECT %1$s WHERE opened_ms >= %2$" PRIu64 ") opens"
			" UNION ALL SELECT *, closed_ms, 1 FROM"
			" (SELECT %1$s WHERE closed_ms >= %2$" PRIu64 ") closes) changes"
			" ORDER BY change_ms, incident, is_close",
			select, since_ms);
	else
		rc = database_queryf(database, SQL_VISIT(on_replay_row, &replay), error,
				     "SELECT %s WHERE time_ms >= %" PRIu64
				     " AND time_ms + interval_ms >= %" PRIu64 "%s ORDER BY time_ms",
				     select, sub_saturate_u64(since_ms, max_window_ms), since_ms,
				     stream == STREAM_REPORTS ? " AND incident IS NULL" : "");
	return rc ?: replay.is_out_of_memory ? error_no_memory(error) : 0;
}

/* One incident */

/* The row stays without `latest` if memory runs out. */
static void on_incident_row(void *user, const struct sql_row *columns)
{
	struct stored_row *row = user;

	row->is_incident = true;
	if (!stored_row_decode(row, columns))
		row->incident.latest = NULL;
}

static void on_vector_row(void *user, const struct sql_row *row)
{
	struct recording *recording = user;
	const size_t digits = strlen(row->cells[1]);
	uint8_t *bytes = malloc(digits / 2 + 1);
	size_t size;

	recording->partial |=
		!bytes ||
		sodium_hex2bin(bytes, digits / 2, row->cells[1], digits, NULL, &size, NULL) ||
		recording_decode(recording, row->cells[0], bytes, size);
	free(bytes);
}

/* The recording is complete only if every host has a row in state 'whole'. */
static void on_host_row(void *user, const struct sql_row *row)
{
	struct stored_incident *incident = user;

	incident->is_recorded = true;
	incident->recording.partial |= !sql_get_u64(row, 0);
}

int history_get_incident(struct database *database, const char *id_text,
			 struct stored_incident *incident, struct trumpet_error *error)
{
	const struct stored_row *row = &incident->row;
	const int rc = select_rows(database, &(struct history_filter){.incident = id_text},
				   on_incident_row, &incident->row, error);

	if (rc)
		return rc;
	if (!row->is_incident)
		return error_set(error, ENOENT, "there is no incident %s in the history", id_text);
	if (!row->incident.latest)
		return error_no_memory(error);
	return database_queryf(database, SQL_VISIT(on_host_row, incident), error,
			       "SELECT count(CASE state WHEN 'whole' THEN 1 END) FROM recordings"
			       " WHERE incident = %" PRIu64 " GROUP BY host",
			       row->incident.id)
		       ?: database_queryf(database, SQL_VISIT(on_vector_row, &incident->recording),
					  error,
					  "SELECT host, hex(features) FROM vectors"
					  " WHERE incident = %" PRIu64 " ORDER BY host, time_ms",
					  row->incident.id);
}

void stored_incident_free(struct stored_incident *incident)
{
	arena_free(&incident->row.arena);
	recording_free(&incident->recording);
}

static int check_hosts(const struct recording *recording, const struct packet_selection *selection,
		       const char *id_text, struct trumpet_error *error)
{
	for (size_t i = 0; i < selection->host_count; i++) {
		bool is_found = false;

		VECTOR_FOR_EACH (vector, &recording->vectors)
			is_found |= !strcmp(vector->host, selection->hosts[i]);
		if (!is_found)
			return error_set(
				error, ENOENT,
				"incident %s has no packets from the host %s; see `tem show "
				"%s --by host`",
				id_text, selection->hosts[i], id_text);
	}
	return 0;
}

int history_write_pcapng(struct database *database, const char *id_text,
			 const struct packet_selection *selection, struct buffer *out,
			 bool *is_partial, struct trumpet_error *error)
{
	struct stored_incident incident = {0};
	SCOPED_BUFFER comment = {0};
	int rc = history_get_incident(database, id_text, &incident, error);
	const bool needs_hint = !incident.is_recorded && !incident.row.incident.blind;

	if (!rc && !incident.recording.packet_count)
		rc = error_set(error, ENOENT, "incident %s has no packets%s", id_text,
			       needs_hint ? "; an event asks for them with `then record`" : "");
	rc = rc ?: check_hosts(&incident.recording, selection, id_text, error);
	if (!rc && !recording_select(&incident.recording, selection))
		rc = error_no_memory(error);
	if (!rc) {
		buffer_puts(&comment, "{");
		stored_row_put_members(&comment, &incident.row);
		buffer_puts(&comment, "}");
		recording_to_pcapng(out, &incident.recording, buffer_cstr(&comment));
	}
	*is_partial = incident.recording.partial;
	stored_incident_free(&incident);
	return rc;
}

/* Trends */

static void on_trend_row(void *user, const struct sql_row *row)
{
	struct trend *trend = user;
	const uint64_t step = sql_get_u64(row, 0);

	if (step < TREND_STEPS && row->cells[1] && row->cells[2]) {
		trend->high[step] = strtod(row->cells[1], NULL);
		trend->low[step] = strtod(row->cells[2], NULL);
	}
}

int history_get_trend(struct database *database, struct trend *trend, uint64_t now_ns,
		      struct trumpet_error *error)
{
	trend->from_ms =
		round_down(now_ns / NS_PER_MS, trend->step_ms) - (TREND_STEPS - 1) * trend->step_ms;
	for (size_t i = 0; i < TREND_STEPS; i++)
		trend->high[i] = trend->low[i] = NAN;
	return database_queryf(
		database, (struct sql_query){NULL, &trend->event, 1, on_trend_row, trend}, error,
		"SELECT (time_ms - %1$" PRIu64 ") / %2$" PRIu64
		", max(value), min(value) FROM firings WHERE time_ms >= %1$" PRIu64
		" AND event = $1 GROUP BY 1",
		trend->from_ms, trend->step_ms);
}
