#include "server/audit.h"

#include <errno.h>
#include <inttypes.h>

#include "app/cli/timestamp.h"
#include "util/thread.h"

#define UNFINISHED_ERROR "no outcome was recorded"

enum { MAX_ENTRIES = 100000, MAX_DETAIL_BYTES = 4096, DEFAULT_LIMIT = 100 };

/* Recording */

/* Appends valid UTF-8 without control characters, which both databases and terminals accept. */
static void append_truncated(struct buffer *out, const char *text)
{
	SCOPED_BUFFER prefix = {0};
	const size_t size = strnlen(text, sub_saturate_u64(MAX_DETAIL_BYTES, out->bytes.count));

	buffer_append(&prefix, text, size);
	buffer_put_escaped(out, buffer_cstr(&prefix));
	buffer_puts(out, text[size] ? "..." : "");
}

static void describe_request(const struct request *request, struct buffer *out)
{
	for (size_t i = 0; i < request->option_count + request->count; i++) {
		if (out->bytes.count >= MAX_DETAIL_BYTES)
			return;
		buffer_printf(out, "%s%s", i ? " " : "", i < request->option_count ? "--" : "");
		append_truncated(out, i < request->option_count
					      ? request->options[i]
					      : request->arguments[i - request->option_count]);
	}
}

struct audit_entry {
	uint64_t id;
	const char *command, *origin;
	struct buffer actor, detail, outcome;
};

static int insert_entry(struct database *store, struct audit_entry *entry,
			struct trumpet_error *error)
{
	const int rc = database_queryf(store, SQL_VISIT(sql_store_u64, &entry->id), error,
				       "SELECT coalesce(max(id), 0) + 1 FROM audit_log");

	return rc ?: DATABASE_RUN(store, NULL, NULL, error,
				  "INSERT INTO audit_log VALUES ($1, $2, $3, $4, $5, $6, $7)",
				  UINT_TEXT(entry->id),
				  UINT_TEXT(clock_get_ns(CLOCK_REALTIME) / NS_PER_MS),
				  buffer_cstr(&entry->actor), entry->origin, entry->command,
				  buffer_cstr(&entry->detail), UNFINISHED_ERROR)
		  ?: DATABASE_EXECF(store, error, "DELETE FROM audit_log WHERE id <= %" PRIu64,
				    sub_saturate_u64(entry->id, MAX_ENTRIES));
}

static int update_entry(struct database *store, struct audit_entry *entry,
			struct trumpet_error *error)
{
	return DATABASE_RUN(store, NULL, NULL, error,
			    "UPDATE audit_log SET detail = $1, error = $2 WHERE id = $3",
			    buffer_cstr(&entry->detail),
			    entry->outcome.bytes.count ? buffer_cstr(&entry->outcome) : NULL,
			    UINT_TEXT(entry->id));
}

static int store_entry(struct server *server, typeof(insert_entry) *write,
		       struct audit_entry *entry, struct trumpet_error *error)
{
	int rc = server_lock_changes(server, error);

	if (rc)
		return rc;
	rc = store_begin(server->store, error) ?: write(server->store, entry, error);
	rc = store_end(server->store, rc, error);
	server_unlock_changes(server);
	return rc;
}

static void record_outcome(struct server *server, const struct request *request,
			   struct audit_entry *entry, const char *failure)
{
	struct trumpet_error error;

	if (request->audit_detail->bytes.count) {
		buffer_clear(&entry->detail);
		append_truncated(&entry->detail, buffer_cstr(request->audit_detail));
	}
	append_truncated(&entry->outcome, failure ?: "");
	logger_printf(server->logger, TRUMPET_LOG_INFO, "audit %" PRIu64 ": %s (%s): %s%s: %s",
		      entry->id, buffer_cstr(&entry->actor), entry->origin, entry->command,
		      failure ? " failed" : "",
		      buffer_cstr(failure ? &entry->outcome : &entry->detail));
	if (store_entry(server, update_entry, entry, &error))
		logger_printf(server->logger, TRUMPET_LOG_WARNING,
			      "the outcome of audit entry %" PRIu64 " is not stored: %s", entry->id,
			      error.message);
}

int audit_run_request(struct server *server, const struct request_spec *spec,
		      const struct request *request, struct trumpet_error *error)
{
	const struct request_origin *origin = request->origin;
	struct audit_entry entry = {.command = spec->command,
				    .origin = *origin->address ? origin->address : "local"};

	append_truncated(&entry.actor, origin->actor);
	describe_request(request, &entry.detail);

	int rc = store_entry(server, insert_entry, &entry, error);

	if (!rc) {
		rc = spec->run(server, request, error);
		record_outcome(server, request, &entry, rc ? error->message : NULL);
	}
	buffer_free(&entry.actor);
	buffer_free(&entry.detail);
	buffer_free(&entry.outcome);
	return rc;
}

/* Listing */

#define AT(member) offsetof(struct audit_filter, member)
const struct option_spec audit_options[] = {
	{"since", 0, "TIME", "from this RFC 3339 time, or this long ago", option_set_string,
	 AT(since)},
	{"actor", 0, "NAME", "only the changes of this token or user", option_set_string,
	 AT(actor)},
	{"limit", 'n', "N", "the latest so many (default 100)", option_set_count, AT(limit)},
	{0},
};

enum { ID, TIME, ACTOR, ORIGIN, COMMAND, DETAIL, ERROR_TEXT };

static void add_entry_json(void *out, const struct sql_row *row)
{
	buffer_puts(out, "{");
	jsonw_put_uint(out, "id", sql_get_u64(row, ID));
	jsonw_put_time(out, "time", sql_get_u64(row, TIME) * NS_PER_MS);
	for (size_t column = ACTOR; column <= ERROR_TEXT; column++)
		jsonw_put_string(out, row->names[column], row->cells[column]);
	buffer_puts(out, "}\n");
}

static void add_entry_row(void *cells, const struct sql_row *row)
{
	const char *failure = row->cells[ERROR_TEXT];

	buffer_put_time(cells, sql_get_u64(row, TIME) * NS_PER_MS);
	for (size_t column = ACTOR; column <= DETAIL; column++) {
		buffer_puts(cells, "\t");
		buffer_put_escaped(cells,
				   failure && column == DETAIL ? "failed: " : row->cells[column]);
	}
	buffer_put_escaped(cells, failure ?: "");
	buffer_puts(cells, "\t");
}

int audit_handle_request(struct server *server, const struct request *request,
			 struct trumpet_error *error)
{
	static const char *const headings[] = {"TIME", "ACTOR", "FROM", "COMMAND", "DETAIL", NULL};
	struct table table = {.headings = headings};
	struct audit_filter filter = {0};
	uint64_t since_ms = 0;
	int rc = request_parse_options(request, audit_options, &filter, error);

	if (!rc && filter.since)
		rc = timestamp_parse_ms(filter.since, clock_get_ns(CLOCK_REALTIME), &since_ms,
					error);
	if (rc || (rc = server_lock_changes(server, error)))
		return rc;
	rc = database_queryf(
		server->store,
		(struct sql_query){NULL, &filter.actor, 1,
				   request->json ? add_entry_json : add_entry_row,
				   request->json ? request->output : &table.cells},
		error,
		"SELECT * FROM (SELECT id, time_ms, actor, origin, command, detail, error"
		" FROM audit_log WHERE time_ms >= %" PRIu64
		" AND actor = coalesce($1, actor) ORDER BY id DESC LIMIT %u) latest"
		" ORDER BY id",
		since_ms, filter.limit ?: DEFAULT_LIMIT);
	server_unlock_changes(server);
	table_finish(&table, request->output);
	if (!rc && !request->output->bytes.count && !request->json)
		logger_printf(request->notes, TRUMPET_LOG_INFO, "no changes match the filter");
	return rc;
}
