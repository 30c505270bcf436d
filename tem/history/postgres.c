#include <errno.h>
#include <libpq-fe.h>
#include <poll.h>

#include "history/database.h"

enum { MAX_RESULT_COLUMNS = 1664, COPY_CHUNK_BYTES = 1 << 20, LIMIT_CHECK_INTERVAL_MS = 100 };

static int set_postgres_error(PGconn *connection, struct trumpet_error *error)
{
	const char *message = PQerrorMessage(connection);

	return error_set(error, EIO, "PostgreSQL: %.*s", (int)strcspn(message, "\n"), message);
}

static void visit_row(const PGresult *result, const struct sql_query *query)
{
	enum { INT8 = 20, INT2 = 21, INT4 = 23, FLOAT4 = 700, FLOAT8 = 701, NUMERIC = 1700 };
	const char *names[MAX_RESULT_COLUMNS], *cells[MAX_RESULT_COLUMNS];
	bool is_number[MAX_RESULT_COLUMNS];
	const int count = (int)min_u64(PQnfields(result), MAX_RESULT_COLUMNS);

	for (int i = 0; i < count; i++) {
		const Oid type = PQftype(result, i);

		is_number[i] = type == INT8 || type == INT2 || type == INT4 || type == FLOAT4 ||
			       type == FLOAT8 || type == NUMERIC;
		names[i] = PQfname(result, i);
		cells[i] = PQgetisnull(result, 0, i) ? NULL : PQgetvalue(result, 0, i);
	}
	query->visit(query->user, &(struct sql_row){(size_t)count, names, cells, is_number});
}

/* Waits until PQgetResult will not block, or cancels the command at the database's limits. */
static int wait_for_result(struct database *database, struct trumpet_error *error)
{
	PGconn *connection = database->connection;
	struct pollfd readable = {PQsocket(connection), POLLIN, 0};
	int rc = 0;

	while (database->deadline_ns && PQisBusy(connection) &&
	       !(rc = database_check_limits(database, error)))
		if (poll(&readable, 1, LIMIT_CHECK_INTERVAL_MS) > 0 && !PQconsumeInput(connection))
			return set_postgres_error(connection, error);
	if (rc) {
		PGcancel *cancel = PQgetCancel(connection);
		char message[256];

		PQcancel(cancel, message, sizeof(message));
		PQfreeCancel(cancel);
	}
	return rc;
}

/* Reads all results of the command that was sent. `query` may be NULL. */
static int read_results(struct database *database, bool is_sent, const struct sql_query *query,
			struct trumpet_error *error)
{
	PGconn *connection = database->connection;
	int rc = is_sent ? 0 : set_postgres_error(connection, error);

	for (PGresult *result;
	     !rc && !(rc = wait_for_result(database, error)) && (result = PQgetResult(connection));
	     PQclear(result)) {
		const ExecStatusType status = PQresultStatus(result);

		if (status == PGRES_SINGLE_TUPLE && query)
			visit_row(result, query);
		else if (status == PGRES_COPY_OUT || status == PGRES_COPY_IN)
			rc = error_set(error, EIO, "COPY gives no rows; use SELECT");
		else if (status == PGRES_FATAL_ERROR || status == PGRES_BAD_RESPONSE)
			rc = set_postgres_error(connection, error);
	}
	return rc;
}

static int execute_sql(struct database *database, const char *sql, struct trumpet_error *error)
{
	return read_results(database, PQsendQuery(database->connection, sql), NULL, error);
}

static int run_query(struct database *database, const struct sql_query *query,
		     struct trumpet_error *error)
{
	PGconn *connection = database->connection;

	return read_results(database,
			    PQsendQueryParams(connection, query->sql, query->parameter_count, NULL,
					      query->parameters, NULL, NULL, 0) &&
				    PQsetSingleRowMode(connection),
			    query, error);
}

static int load_rows(struct database *database, const struct table_spec *table,
		     const struct buffer *rows, struct trumpet_error *error)
{
	static const char header[19] = "PGCOPY\n\377\r\n", trailer[] = {-1, -1};
	PGconn *connection = database->connection;
	SCOPED_BUFFER sql = {0};

	buffer_printf(&sql, "COPY %s FROM STDIN (FORMAT binary)", table->name);

	PGresult *result = PQexec(connection, buffer_cstr(&sql));
	bool is_sent = PQresultStatus(result) == PGRES_COPY_IN &&
		       PQputCopyData(connection, header, sizeof(header)) > 0;

	PQclear(result);
	for (size_t offset = 0; is_sent && offset < rows->bytes.count; offset += COPY_CHUNK_BYTES)
		is_sent = PQputCopyData(
				  connection, rows->bytes.items + offset,
				  (int)min_u64(rows->bytes.count - offset, COPY_CHUNK_BYTES)) > 0;
	return read_results(database,
			    is_sent && PQputCopyData(connection, trailer, sizeof(trailer)) > 0 &&
				    PQputCopyEnd(connection, NULL) > 0,
			    NULL, error);
}

static void close_postgres(struct database *database)
{
	PQfinish(database->connection);
	free(database);
}

int postgres_open(const char *uri, bool is_writer, struct database **result,
		  struct trumpet_error *error)
{
	static const char *const types[SQL_TYPES] = {"bigint", "integer", "double precision",
						     "text",   "inet",	  "bytea"};
	/* Parameters in `uri`, passed as dbname, override the keys before it. */
	static const char *const keys[] = {"connect_timeout",  "tcp_user_timeout",
					   "application_name", "dbname",
					   "client_encoding",  NULL};
	struct database *database = *result = malloc(sizeof(*database));

	if (!database)
		return error_no_memory(error);
	*database = (struct database){
		run_query, execute_sql, load_rows, close_postgres, types,
		.version_table_sql = "SELECT count(to_regclass('trumpet_schema'))",
		/* The server must notice a dead controller, whose session may hold the lock below.
		 */
		.writer_setup_sql = "SET tcp_keepalives_idle = 15; SET tcp_keepalives_interval = 5;"
				    "SET tcp_keepalives_count = 3",
		/* Altering a table waits for its readers, and tem does not start meanwhile. */
		.begin_migration_sql = "BEGIN; SET LOCAL lock_timeout = '1s'",
		/* The session of a controller that was killed may still be committing the batches.
		 */
		.begin_batches_sql =
			"BEGIN ISOLATION LEVEL READ COMMITTED;"
			"SELECT pg_advisory_xact_lock('last_batches'::regclass::bigint)",
		.create_view_sql = "CREATE OR REPLACE VIEW",
		.functions_sql =
			"CREATE FUNCTION in_prefix(address inet, prefix text) RETURNS boolean"
			" LANGUAGE sql IMMUTABLE PARALLEL SAFE AS 'SELECT address && prefix::inet';"
			"CREATE FUNCTION hex(bytes bytea) RETURNS text"
			" LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$SELECT encode(bytes, "
			"'hex')$$;"};
	database->connection = PQconnectdbParams(
		keys, (const char *[]){"3", "30000", "tem", uri, "UTF8", NULL}, true);
	if (PQstatus(database->connection) != CONNECTION_OK)
		return set_postgres_error(database->connection, error);
	/* A reader's transaction is never committed. */
	return is_writer ? 0 : execute_sql(*result, "BEGIN READ ONLY", error);
}
