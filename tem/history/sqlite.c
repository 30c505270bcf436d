#include <arpa/inet.h>
#include <errno.h>
#include <sqlite3.h>

#include "history/database.h"
#include "packet/packet.h"

enum { BUSY_TIMEOUT_MS = 2000, MAX_RESULT_COLUMNS = 256, INSTRUCTIONS_PER_CHECK = 100000 };

struct sqlite {
	struct database base;
	sqlite3_stmt *cached; /* the last statement that finished, for a caller that repeats it */
};

static int set_sqlite_error(sqlite3 *handle, struct trumpet_error *error)
{
	return error_set(error, EIO, "SQLite: %s",
			 sqlite3_errcode(handle) == SQLITE_FULL ? "the disk is full"
								: sqlite3_errmsg(handle));
}

static int execute_sql(struct database *database, const char *sql, struct trumpet_error *error)
{
	sqlite3 *handle = database->connection;

	return sqlite3_exec(handle, sql, NULL, NULL, NULL) ? set_sqlite_error(handle, error) : 0;
}

static void visit_row(sqlite3_stmt *statement, const struct sql_query *query)
{
	const char *names[MAX_RESULT_COLUMNS], *cells[MAX_RESULT_COLUMNS];
	bool is_number[MAX_RESULT_COLUMNS];
	const int count = sqlite3_column_count(statement);

	for (int i = 0; i < count; i++) {
		const int type = sqlite3_column_type(statement, i);

		is_number[i] = type == SQLITE_INTEGER || type == SQLITE_FLOAT;
		names[i] = sqlite3_column_name(statement, i);
		cells[i] = (const char *)sqlite3_column_text(statement, i);
	}
	query->visit(query->user, &(struct sql_row){(size_t)count, names, cells, is_number});
}

static int prepare_statement(struct sqlite *sqlite, const char *sql, sqlite3_stmt **statement,
			     struct trumpet_error *error)
{
	sqlite3_stmt *second = NULL;
	const char *tail;

	if (sqlite->cached && !strcmp(sqlite3_sql(sqlite->cached), sql)) {
		*statement = sqlite->cached;
		sqlite->cached = NULL;
		return 0;
	}
	if (sqlite3_prepare_v2(sqlite->base.connection, sql, -1, statement, &tail) ||
	    sqlite3_prepare_v2(sqlite->base.connection, tail, -1, &second, NULL))
		return set_sqlite_error(sqlite->base.connection, error);
	sqlite3_finalize(second);
	return !*statement || second ? error_set(error, EIO, "give exactly one statement") : 0;
}

static int run_query(struct database *database, const struct sql_query *query,
		     struct trumpet_error *error)
{
	struct sqlite *sqlite = (struct sqlite *)database;
	sqlite3_stmt *statement = NULL;
	int step, rc = prepare_statement(sqlite, query->sql, &statement, error);

	for (int i = 1; !rc && i <= sqlite3_bind_parameter_count(statement); i++) {
		const long number =
			strtol((sqlite3_bind_parameter_name(statement, i) ?: "?") + 1, NULL, 10);

		if (number >= 1 && number <= query->parameter_count)
			sqlite3_bind_text(statement, i, query->parameters[number - 1], -1,
					  SQLITE_STATIC);
	}
	while (!rc && (step = sqlite3_step(statement)) != SQLITE_DONE)
		if (step == SQLITE_ROW)
			visit_row(statement, query);
		else
			rc = database_check_limits(database, error)
				     ?: set_sqlite_error(sqlite->base.connection, error);
	sqlite3_reset(statement);
	sqlite3_finalize(sqlite->cached);
	sqlite->cached = statement;
	return rc;
}

static void bind_cell(sqlite3_stmt *insert, int column, enum column_type type, const uint8_t *cell,
		      int size, struct buffer *scratch)
{
	const uint64_t bits =
		type == SQL_BIGINT || type == SQL_REAL ? be64toh(load_raw64(cell)) : 0;
	double real;

	switch (type) {
	case SQL_BIGINT:
	case SQL_INTEGER:
		sqlite3_bind_int64(insert, column,
				   type == SQL_BIGINT ? (int64_t)bits : load_be32(cell));
		break;
	case SQL_REAL:
		memcpy(&real, &bits, sizeof(real));
		sqlite3_bind_double(insert, column, real);
		break;
	case SQL_ADDRESS:
		buffer_clear(scratch);
		buffer_put_prefix(scratch, cell[0] == INET_IPV4 ? 4 : 6, cell + INET_HEADER,
				  cell[1]);
		sqlite3_bind_text(insert, column, buffer_cstr(scratch), -1, SQLITE_TRANSIENT);
		break;
	case SQL_TEXT:
		sqlite3_bind_text(insert, column, (const char *)cell, size, SQLITE_STATIC);
		break;
	default:
		sqlite3_bind_blob(insert, column, cell, size, SQLITE_STATIC);
	}
}

static int load_rows(struct database *database, const struct table_spec *table,
		     const struct buffer *rows, struct trumpet_error *error)
{
	const uint8_t *cursor = (const uint8_t *)rows->bytes.items, *const end = cursor +
										 rows->bytes.count;
	sqlite3 *handle = database->connection;
	SCOPED_BUFFER scratch = {0};
	sqlite3_stmt *insert;

	buffer_printf(&scratch, "INSERT INTO %s VALUES (?", table->name);
	for (size_t i = 1; table->columns[i].name; i++)
		buffer_puts(&scratch, ",?");
	buffer_puts(&scratch, ")");

	bool ok = !sqlite3_prepare_v2(handle, buffer_cstr(&scratch), -1, &insert, NULL) && insert;

	while (ok && cursor < end) {
		cursor += sizeof(uint16_t);
		for (int i = 0; table->columns[i].name; i++) {
			const int32_t size = (int32_t)load_be32(cursor);

			cursor += sizeof(size);
			if (size < 0) {
				sqlite3_bind_null(insert, i + 1);
				continue;
			}
			bind_cell(insert, i + 1, table->columns[i].type, cursor, size, &scratch);
			cursor += size;
		}
		ok = sqlite3_step(insert) == SQLITE_DONE && !sqlite3_reset(insert);
	}

	const int rc = ok ? 0 : set_sqlite_error(handle, error);

	sqlite3_finalize(insert);
	return rc;
}

/* in_prefix(ADDRESS, PREFIX): whether the two overlap. */

struct ip_prefix {
	uint8_t bytes[sizeof(struct in6_addr)];
	unsigned bits, length;
};

static bool parse_prefix(sqlite3_value *value, struct ip_prefix *prefix)
{
	const char *text = (const char *)sqlite3_value_text(value) ?: "";
	const size_t size = strcspn(text, "/");
	const bool is_ipv6 = strchr(text, ':');
	char address[INET6_ADDRSTRLEN] = "", *end = "";

	memcpy(address, text, min_u64(size, sizeof(address) - 1));
	prefix->bits = address_bits(is_ipv6 ? IPV6 : IPV4);
	prefix->length = text[size] ? strtoul(text + size + 1, &end, 10) : prefix->bits;
	return !*end && prefix->length <= prefix->bits &&
	       inet_pton(is_ipv6 ? AF_INET6 : AF_INET, address, prefix->bytes) == 1;
}

static void in_prefix(sqlite3_context *context, int, sqlite3_value **values)
{
	struct ip_prefix a = {0}, b = {0};

	if (!parse_prefix(values[1], &b))
		sqlite3_result_error(context, "in_prefix needs a prefix such as '10.0.0.0/8'", -1);
	else if (parse_prefix(values[0], &a))
		sqlite3_result_int(context,
				   a.bits == b.bits &&
					   !((load_be128(a.bytes) ^ load_be128(b.bytes)) &
					     prefix_mask(min_u64(a.length, b.length), 128)));
}

static int on_progress(void *database)
{
	return database_check_limits(database, NULL);
}

static void close_sqlite(struct database *database)
{
	sqlite3_finalize(((struct sqlite *)database)->cached);
	sqlite3_close(database->connection);
	free(database);
}

int sqlite_open(const char *path, bool is_writer, struct database **result,
		struct trumpet_error *error)
{
	static const char *const types[SQL_TYPES] = {"INTEGER", "INTEGER", "REAL",
						     "TEXT",	"TEXT",	   "BLOB"};
	const int mode =
		is_writer ? SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE : SQLITE_OPEN_READONLY;
	struct sqlite *sqlite = calloc(1, sizeof(*sqlite));

	if (!sqlite)
		return error_no_memory(error);
	sqlite->base = (struct database){
		run_query, execute_sql, load_rows, close_sqlite, types,
		.version_table_sql =
			"SELECT count(*) FROM sqlite_master WHERE name = 'trumpet_schema'",
		/* With a write-ahead log, a long query does not block the writer. */
		.writer_setup_sql = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
				    "PRAGMA journal_size_limit = 67108864;",
		.begin_migration_sql = "BEGIN IMMEDIATE", .begin_batches_sql = "BEGIN IMMEDIATE",
		.functions_sql = "",
		/* SQLite expands a view's `*` on each use. */
		.create_view_sql = "CREATE VIEW IF NOT EXISTS"};
	sqlite3 *handle = NULL;
	const int status = sqlite3_open_v2(path, &handle, mode | SQLITE_OPEN_NOMUTEX, NULL);

	sqlite->base.connection = handle;
	*result = &sqlite->base;
	if (status)
		return error_set(error, EIO, "cannot open %s: %s", path, sqlite3_errmsg(handle));
	sqlite3_busy_timeout(handle, BUSY_TIMEOUT_MS);
	sqlite3_progress_handler(handle, INSTRUCTIONS_PER_CHECK, on_progress, &sqlite->base);
	sqlite3_limit(handle, SQLITE_LIMIT_COLUMN, MAX_RESULT_COLUMNS);
	sqlite3_limit(handle, SQLITE_LIMIT_ATTACHED, 0); /* ATTACH could create a file */
	sqlite3_create_function(handle, "in_prefix", 2, SQLITE_UTF8 | SQLITE_DETERMINISTIC, NULL,
				in_prefix, NULL, NULL);
	return 0;
}
