#include "history/database.h"

#include <errno.h>
#include <poll.h>

#include "util/clock.h"

#define URI_FILE "database"

uint64_t sql_get_u64(const struct sql_row *row, size_t column)
{
	return strtoull(row->cells[column] ?: "0", NULL, 10);
}

void sql_store_u64(void *user, const struct sql_row *row)
{
	*(uint64_t *)user = sql_get_u64(row, 0);
}

void database_set_limits(struct database *database, int cancel_fd)
{
	database->deadline_ns = clock_get_ns(CLOCK_MONOTONIC) + DATABASE_TIMEOUT_S * NS_PER_S;
	database->cancel_fd = cancel_fd;
}

int database_check_limits(const struct database *database, struct trumpet_error *error)
{
	if (!database->deadline_ns)
		return 0;
	if (poll(&(struct pollfd){database->cancel_fd, POLLRDHUP, 0}, 1, 0) > 0)
		return error_set(error, ECANCELED, "the query was cancelled");
	if (clock_get_ns(CLOCK_MONOTONIC) > database->deadline_ns)
		return error_set(error, ETIMEDOUT,
				 "the query exceeded %d s, the limit for a remote query",
				 DATABASE_TIMEOUT_S);
	return 0;
}

int database_queryf(struct database *database, struct sql_query query, struct trumpet_error *error,
		    const char *format, ...)
{
	SCOPED_BUFFER sql = {0};
	va_list arguments;

	va_start(arguments, format);
	buffer_vprintf(&sql, format, arguments);
	va_end(arguments);
	query.sql = buffer_cstr(&sql);
	if (sql.failed)
		return error_no_memory(error);
	return query.visit ? database->query(database, &query, error)
			   : database->execute(database, query.sql, error);
}

static int migrate_schema(struct database *database, uint64_t version, struct trumpet_error *error)
{
	SCOPED_BUFFER tables = {0};

	schema_write(&tables, version, database->type_names, database->create_view_sql);

	const int rc =
		DATABASE_EXECF(database, error, "%s; %s %s COMMIT;", database->begin_migration_sql,
			       version ? "" : database->functions_sql, buffer_cstr(&tables));

	return rc;
}

static int check_schema(struct database *database, bool is_writer, struct trumpet_error *error)
{
	uint64_t version = 0;
	const struct sql_query query = SQL_VISIT(sql_store_u64, &version);
	int rc = database_queryf(database, query, error, "%s", database->version_table_sql);

	if (!rc && version)
		rc = database_queryf(database, query, error, "SELECT version FROM trumpet_schema");
	if (rc)
		return rc;
	if (version > HISTORY_VERSION)
		return state_set_version_error(error, "the history", version, HISTORY_VERSION);
	database->version = is_writer ? HISTORY_VERSION : version;
	if (!is_writer)
		return version ? 0 : error_set(error, ENOENT, "there is no history yet");
	rc = database->execute(database, database->writer_setup_sql, error);
	return rc || version == HISTORY_VERSION ? rc : migrate_schema(database, version, error);
}

int database_open(const struct state_dir *state, const char *uri, bool is_writer,
		  struct database **result, struct trumpet_error *error)
{
	char path[PATH_MAX];

	*result = NULL;

	int rc = *uri ? postgres_open(uri, is_writer, result, error)
		      : sqlite_open(state_get_path(state, "history.db", path), is_writer, result,
				    error);
	if (rc || (rc = check_schema(*result, is_writer, error))) {
		database_close(*result);
		*result = NULL;
	}
	return rc;
}

int database_open_file(const struct state_dir *state, const char *name, const char *setup_sql,
		       int max_version, struct database **result, struct trumpet_error *error)
{
	char path[PATH_MAX];
	int rc = sqlite_open(state_get_path(state, name, path), true, result, error);

	if (rc)
		return rc;
	struct database *database = *result;

	rc = database->execute(database, setup_sql, error)
		     ?: database_queryf(database, SQL_VISIT(sql_store_u64, &database->version),
					error, "PRAGMA user_version");
	if (database->version > (uint64_t)max_version)
		return state_set_version_error(error, path, database->version, max_version);
	return error_add_context(error, rc, "cannot read %s", path);
}

int database_save_uri(const struct state_dir *state, const char *uri, struct trumpet_error *error)
{
	return state_write(state, URI_FILE, uri, strlen(uri), error);
}

int database_open_readonly(const struct state_dir *state, struct database **result,
			   struct trumpet_error *error)
{
	SCOPED_BUFFER uri = {0};

	return state_read(state, URI_FILE, &uri, error)
		       ?: database_open(state, buffer_cstr(&uri), false, result, error);
}

void database_close(struct database *database)
{
	if (database)
		database->close(database);
}
