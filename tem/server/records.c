#include "server/records.h"

int records_put(struct database *store, const char *kind, const char *name, const char *value,
		struct trumpet_error *error)
{
	const int rc = value ? DATABASE_RUN(store, NULL, NULL, error,
					    "INSERT INTO records VALUES ($1, $2, $3) ON CONFLICT"
					    " (kind, name) DO UPDATE SET value = excluded.value",
					    kind, name, value)
			     : DATABASE_RUN(store, NULL, NULL, error,
					    "DELETE FROM records WHERE kind = $1 AND name = $2",
					    kind, name);

	return rc
		       ?: store->execute(
				  store,
				  "INSERT INTO records VALUES ('counter', 'version', '1')"
				  " ON CONFLICT (kind, name) DO UPDATE"
				  " SET value = CAST(CAST(records.value AS bigint) + 1 AS text)",
				  error);
}

int records_get_version(struct database *store, uint64_t *version, struct trumpet_error *error)
{
	*version = 0;
	return database_queryf(
		store, SQL_VISIT(sql_store_u64, version), error,
		"SELECT value FROM records WHERE kind = 'counter' AND name = 'version'");
}

struct record_scan {
	record_visitor *visit;
	void *user;
	int rc;
	struct trumpet_error *error;
};

static void on_record_row(void *user, const struct sql_row *row)
{
	struct record_scan *scan = user;

	if (!scan->rc)
		scan->rc = scan->visit(scan->user, row->cells[0] ?: "", row->cells[1] ?: "",
				       row->cells[2] ?: "", scan->error);
}

int records_visit(struct database *store, record_visitor *visit, void *user,
		  struct trumpet_error *error)
{
	struct record_scan scan = {visit, user, .error = error};

	return database_queryf(store, SQL_VISIT(on_record_row, &scan), error,
			       "SELECT kind, name, value FROM records")
		       ?: scan.rc;
}
