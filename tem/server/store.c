#include "server/store.h"

#include <errno.h>

#include "server/records.h"

#define FILE_NAME "events.db"
enum { SCHEMA_VERSION = 2 };

/* Events are stored as their source text, since a file's events share its lists. */
static const char schema[] =
	"BEGIN IMMEDIATE;"
	"CREATE TABLE sources (id INTEGER PRIMARY KEY, text TEXT NOT NULL);"
	"CREATE TABLE events (name TEXT PRIMARY KEY, source INTEGER NOT NULL REFERENCES sources,"
	" slot INTEGER NOT NULL) WITHOUT ROWID;"
	"CREATE TABLE settings (shed_bytes INTEGER NOT NULL);"
	"INSERT INTO settings VALUES (0);"
	"PRAGMA user_version = 1;"
	"COMMIT;";
static const char version_2_migration[] =
	"BEGIN IMMEDIATE;" RECORDS_SCHEMA_SQL "PRAGMA user_version = 2; COMMIT;";

int store_open(const struct state_dir *state, struct database **store, struct trumpet_error *error)
{
	/* A rollback journal, unlike a write-ahead log, lets a server start on a full disk. */
	static const char setup_sql[] = "PRAGMA busy_timeout = 5000; PRAGMA synchronous = EXTRA";
	int rc = database_open_file(state, FILE_NAME, setup_sql, SCHEMA_VERSION, store, error);

	if (rc)
		return rc;
	if ((*store)->version < 1)
		rc = (*store)->execute(*store, schema, error);
	if (!rc && (*store)->version < 2)
		rc = (*store)->execute(*store, version_2_migration, error);
	return error_add_context(error, rc, "cannot write %s/" FILE_NAME, state->path);
}

int store_begin(struct database *store, struct trumpet_error *error)
{
	return store->execute(store, "BEGIN IMMEDIATE", error);
}

int store_end(struct database *store, int rc, struct trumpet_error *error)
{
	if (rc || (rc = store->execute(store, "COMMIT", error)))
		store->execute(store, "ROLLBACK", NULL);
	return error_add_context(error, rc, "cannot change " FILE_NAME);
}

struct store_loader {
	struct database *store;
	store_visitor *visit;
	void *user;
	const struct event_def *event; /* the one being looked up */
	int rc;
	struct trumpet_error *error;
};

static void on_event_row(void *user, const struct sql_row *row)
{
	struct store_loader *loader = user;

	if (!loader->visit(loader->user, loader->event, sql_get_u64(row, 0) % CATALOG_SLOTS))
		loader->rc = error_no_memory(loader->error);
}

/* Visits those events of the source that have not since been replaced or removed. */
static void on_source_row(void *user, const struct sql_row *row)
{
	static const char sql[] = "SELECT slot FROM events WHERE name = $1 AND source = $2";
	struct store_loader *loader = user;
	struct event_file file = {0};
	const char *text = row->cells[1] ?: "";

	if (!loader->rc && event_file_parse(text, strlen(text), FILE_NAME, &file, loader->error))
		loader->rc = -EIO;
	for (size_t i = 0; !loader->rc && i < file.count; i++) {
		loader->event = file.events[i];
		loader->rc = DATABASE_RUN(loader->store, on_event_row, loader, loader->error, sql,
					  loader->event->name, row->cells[0])
				     ?: loader->rc;
	}
	event_file_free(&file);
}

int store_load(struct database *store, store_visitor *visit, void *user,
	       struct trumpet_error *error)
{
	struct store_loader loader = {store, visit, user, .error = error};
	const int rc = database_queryf(store, SQL_VISIT(on_source_row, &loader), error,
				       "SELECT id, text FROM sources ORDER BY id");

	return error_add_context(error, rc ?: loader.rc, "cannot read " FILE_NAME);
}

static int write_steps(struct database *store, const struct change *change,
		       struct trumpet_error *error)
{
	size_t source_count = 0;
	int rc = 0;

	for (size_t i = 0; !rc && i < change->steps.count; i++) {
		const struct change_step *step = &change->steps.items[i];

		if (step->kind == CHANGE_REMOVED)
			rc = DATABASE_RUN(store, NULL, NULL, error,
					  "DELETE FROM events WHERE name = $1", step->event->name);
		if (step->kind == CHANGE_REMOVED || step->kind == CHANGE_NONE)
			continue;
		if (step->source == source_count)
			rc = DATABASE_RUN(store, NULL, NULL, error,
					  "INSERT INTO sources (text) VALUES ($1)",
					  change->sources.items[step->source]);
		source_count = step->source + 1;
		/* The table has no rowid, so the last one that was inserted is the source's. */
		rc = rc
			     ?: DATABASE_RUN(
					store, NULL, NULL, error,
					"REPLACE INTO events VALUES ($1, last_insert_rowid(), $2)",
					step->event->name, UINT_TEXT(step->slot));
	}
	if (rc || !(change->counts[CHANGE_REPLACED] + change->counts[CHANGE_REMOVED]))
		return rc;
	return store->execute(
		store, "DELETE FROM sources WHERE id NOT IN (SELECT source FROM events)", error);
}

int store_apply_change(struct database *store, const struct change *change,
		       struct trumpet_error *error)
{
	if (change->counts[CHANGE_NONE] == change->steps.count)
		return 0;
	return store_end(store, store_begin(store, error) ?: write_steps(store, change, error),
			 error);
}

int store_get_shed_bytes(struct database *store, uint64_t *bytes, struct trumpet_error *error)
{
	const int rc = database_queryf(store, SQL_VISIT(sql_store_u64, bytes), error,
				       "SELECT max(shed_bytes) FROM settings");

	return error_add_context(error, rc, "cannot read " FILE_NAME);
}

int store_set_shed_bytes(struct database *store, uint32_t bytes, struct trumpet_error *error)
{
	const int rc = DATABASE_EXECF(store, error, "UPDATE settings SET shed_bytes = %u", bytes);

	return error_add_context(error, rc, "cannot change " FILE_NAME);
}
