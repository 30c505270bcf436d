/*
 * A common interface to SQLite and PostgreSQL, which accept the same SQL from callers. A connection
 * is not thread-safe, and every call may block.
 */
#pragma once

#include "history/schema.h"
#include "state.h"

struct sql_row {
	size_t count;
	const char *const *names;
	const char *const *cells; /* NULL for SQL NULL */
	const bool *is_number;
};

typedef void sql_visitor(void *user, const struct sql_row *row);

struct sql_query {
	const char *sql;	       /* one statement */
	const char *const *parameters; /* $1, $2, ...; NULL for SQL NULL */
	int parameter_count;
	sql_visitor *visit;
	void *user;
};

/* A query without parameters, for database_queryf. */
#define SQL_VISIT(visitor, argument) ((struct sql_query){.visit = (visitor), .user = (argument)})

/* Runs one statement with `visitor`, which may be NULL, and the remaining arguments as $1, $2, ...
 */
#define DATABASE_RUN(database, visitor, user, error, sql, ...)                             \
	(database)->query(database,                                                        \
			  &(struct sql_query){sql, (const char *[]){__VA_ARGS__},          \
					      ARRAY_SIZE(((const char *[]){__VA_ARGS__})), \
					      visitor, user},                              \
			  error)

/* Each backend allocates one, or a struct that begins with one. */
struct database {
	int (*query)(struct database *database, const struct sql_query *query,
		     struct trumpet_error *error);
	/* Any number of statements. */
	int (*execute)(struct database *database, const char *sql, struct trumpet_error *error);
	/* Appends rows as schema.h encodes them. */
	int (*load)(struct database *database, const struct table_spec *table,
		    const struct buffer *rows, struct trumpet_error *error);
	void (*close)(struct database *database);

	const char *const *type_names;	 /* by enum column_type */
	const char *version_table_sql;	 /* counts the tables named trumpet_schema */
	const char *writer_setup_sql;	 /* run on a writer's connection after the version check */
	const char *begin_migration_sql; /* begins a transaction with a short lock timeout */
	const char *begin_batches_sql;	 /* begins a transaction that excludes other writers */
	const char *functions_sql;	 /* defines SQL functions, in a new schema */
	const char *create_view_sql;	 /* see schema_write */
	void *connection;		 /* the backend library's handle */
	uint64_t version; /* of the schema; a read-only connection may find an old one */
	/* Set by database_set_limits. `deadline_ns` is monotonic, and 0 without limits. */
	uint64_t deadline_ns;
	int cancel_fd;
};

enum { DATABASE_TIMEOUT_S = 60 };

/* Makes queries fail once the peer of the socket `cancel_fd` has closed, or after
 * DATABASE_TIMEOUT_S. */
void database_set_limits(struct database *database, int cancel_fd);
/* For the backends. Fails with -ECANCELED or -ETIMEDOUT if a limit has been reached. */
int database_check_limits(const struct database *database, struct trumpet_error *error);

int sqlite_open(const char *path, bool is_writer, struct database **result,
		struct trumpet_error *error);
int postgres_open(const char *uri, bool is_writer, struct database **result,
		  struct trumpet_error *error);

/*
 * Opens the SQLite file `name` of the state directory for writing, and executes `setup_sql`. Sets
 * `version` to its user_version, or fails with -EPROTO if that exceeds `max_version`. The caller
 * closes `*result` even after a failure.
 */
int database_open_file(const struct state_dir *state, const char *name, const char *setup_sql,
		       int max_version, struct database **result, struct trumpet_error *error);
/*
 * `uri` names a PostgreSQL database, or is "" for SQLite in the state directory. A writer creates
 * or migrates the schema. Returns -EPROTO for a newer schema, without modifying it.
 */
int database_open(const struct state_dir *state, const char *uri, bool is_writer,
		  struct database **result, struct trumpet_error *error);
/* Stores `uri` in the state directory, for database_open_readonly. */
int database_save_uri(const struct state_dir *state, const char *uri, struct trumpet_error *error);
/* Opens the history that the state directory names. No server need be running. */
int database_open_readonly(const struct state_dir *state, struct database **result,
			   struct trumpet_error *error);
void database_close(struct database *database);

/*
 * Runs `query` with the formatted statement as its `sql`. Without a visitor it takes no parameters,
 * and any number of statements. It escapes nothing, so no argument may come from a user.
 */
int database_queryf(struct database *database, struct sql_query query, struct trumpet_error *error,
		    const char *format, ...) PRINTF_LIKE(4, 5);
#define DATABASE_EXECF(database, ...) database_queryf(database, (struct sql_query){0}, __VA_ARGS__)
/* A visitor that stores the first column in the uint64_t at `user`. */
sql_visitor sql_store_u64;
/* Returns 0 for NULL. */
uint64_t sql_get_u64(const struct sql_row *row, size_t column);
