/*
 * Small named values in the store, such as silences and keys. The SQL is the same for SQLite and
 * PostgreSQL. The caller holds the server's change_lock, and writes inside store_begin and
 * store_end.
 */
#pragma once

#include "history/database.h"

#define RECORDS_SCHEMA_SQL                                                                   \
	"CREATE TABLE records (kind text NOT NULL, name text NOT NULL, value text NOT NULL," \
	" PRIMARY KEY (kind, name));"                                                        \
	"CREATE TABLE audit_log (id bigint PRIMARY KEY, time_ms bigint NOT NULL,"            \
	" actor text NOT NULL, origin text NOT NULL, command text NOT NULL,"                 \
	" detail text NOT NULL, error text);"

/* Adds or replaces a record, or deletes it if `value` is NULL. Also increments the version. */
int records_put(struct database *store, const char *kind, const char *name, const char *value,
		struct trumpet_error *error);
/* Returns a number that changes with every write, and is 0 before the first. */
int records_get_version(struct database *store, uint64_t *version, struct trumpet_error *error);

/* Returns 0, or a negative errno that ends the visit. */
typedef int record_visitor(void *user, const char *kind, const char *name, const char *value,
			   struct trumpet_error *error);
/* Visits every record, as of one moment. */
int records_visit(struct database *store, record_visitor *visit, void *user,
		  struct trumpet_error *error);
