#include "server/outbox.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "history/database.h"

#define FILE_NAME "notifications.db"

enum { SCHEMA_VERSION = 1 };

static const char CONFIGURE[] = "PRAGMA journal_mode = WAL;"
				"PRAGMA synchronous = NORMAL;";

/* The columns are the members of struct notification_record. */
static const char CREATE_SCHEMA[] =
	"PRAGMA auto_vacuum = FULL;"
	"BEGIN;"
	"CREATE TABLE notifications (id INTEGER PRIMARY KEY, sequence INTEGER NOT NULL,"
	" state INTEGER NOT NULL, is_alert INTEGER NOT NULL, incident INTEGER NOT NULL,"
	" subject INTEGER NOT NULL, start_ns INTEGER NOT NULL, closed_ns INTEGER NOT NULL,"
	" resolve_after_ns INTEGER NOT NULL, hook TEXT NOT NULL, message TEXT NOT NULL);"
	"PRAGMA user_version = 1;"
	"COMMIT;";

enum { COLUMN_HOOK = NOTIFICATION_NUMBERS, COLUMN_MESSAGE };

/* With an exclusive lock the log needs no shared-memory file, so it opens on a full disk. */
static int open_database(struct outbox *outbox, struct trumpet_error *error)
{
	return database_open_file(outbox->state, FILE_NAME,
				  "PRAGMA busy_timeout = 0; PRAGMA locking_mode = EXCLUSIVE",
				  SCHEMA_VERSION, &outbox->database, error);
}

struct outbox_loader {
	notification_visitor *visit;
	void *user;
	bool is_out_of_memory;
};

static void on_row(void *user, const struct sql_row *row)
{
	struct outbox_loader *loader = user;
	struct notification_record record = {.hook = row->cells[COLUMN_HOOK],
					     .message = row->cells[COLUMN_MESSAGE]};

	for (size_t i = 0; i < NOTIFICATION_NUMBERS; i++)
		record.numbers[i] = sql_get_u64(row, i);

	loader->is_out_of_memory |=
		!record.hook || !record.message || !loader->visit(loader->user, &record);
}

int outbox_load(void *argument, notification_visitor *visit, void *user,
		struct trumpet_error *error)
{
	struct outbox *outbox = argument;
	struct outbox_loader loader = {visit, user, false};

	if (faccessat(outbox->state->fd, FILE_NAME, F_OK, 0) && errno == ENOENT)
		return 0;
	int rc = open_database(outbox, error);

	if (!rc && outbox->database->version &&
	    database_queryf(outbox->database, SQL_VISIT(on_row, &loader), error,
			    "SELECT * FROM notifications ORDER BY sequence"))
		rc = error_add_context(error, -EIO, "cannot read %s/" FILE_NAME,
				       outbox->state->path);
	outbox_close(outbox);
	return loader.is_out_of_memory ? error_no_memory(error) : rc;
}

static int write_record(struct database *database, const struct notification_record *record,
			struct trumpet_error *error)
{
	static const char sql[] =
		"REPLACE INTO notifications VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)";
	const char *cells[] = {[COLUMN_HOOK] = record->hook, [COLUMN_MESSAGE] = record->message};
	struct short_text texts[NOTIFICATION_NUMBERS];

	/* SQLite's integers are signed. */
	for (size_t i = 0; i < NOTIFICATION_NUMBERS; i++) {
		snprintf(texts[i].chars, sizeof(texts[i].chars), "%" PRId64,
			 (int64_t)record->numbers[i]);
		cells[i] = texts[i].chars;
	}
	if (record->state == NOTIFICATION_DONE)
		return DATABASE_RUN(database, NULL, NULL, error,
				    "DELETE FROM notifications WHERE id = $1", cells[0]);
	return database->query(
		database, &(struct sql_query){sql, cells, .parameter_count = ARRAY_SIZE(cells)},
		error);
}

int outbox_write(void *argument, const struct notification_record *records, size_t count,
		 struct trumpet_error *error)
{
	struct outbox *outbox = argument;
	int rc = 0;

	if (!outbox->database && !(rc = open_database(outbox, error)))
		rc = DATABASE_EXECF(outbox->database, error, "%s%s",
				    outbox->database->version ? "" : CREATE_SCHEMA, CONFIGURE);
	rc = rc ?: DATABASE_EXECF(outbox->database, error, "BEGIN");
	for (size_t i = 0; !rc && i < count; i++)
		rc = write_record(outbox->database, &records[i], error);
	/* Closing the database also rolls back the transaction. The next write opens it again. */
	if (rc || (rc = DATABASE_EXECF(outbox->database, error, "COMMIT")))
		outbox_close(outbox);
	return error_add_context(error, rc, "cannot write %s/" FILE_NAME, outbox->state->path);
}

void outbox_close(struct outbox *outbox)
{
	database_close(outbox->database);
	outbox->database = NULL;
}

void outbox_encode_record(struct buffer *out, const struct notification_record *record)
{
	for (size_t i = 0; i < NOTIFICATION_NUMBERS; i++)
		wire_put_varint(out, record->numbers[i]);
	wire_put_string(out, record->hook);
	wire_put_string(out, record->message);
}

struct notification_record outbox_decode_record(struct wire_reader *in)
{
	struct notification_record record;

	for (size_t i = 0; i < NOTIFICATION_NUMBERS; i++)
		record.numbers[i] = wire_get_varint(in);
	if (record.state > NOTIFICATION_CLOSE)
		wire_fail(in);
	record.hook = wire_get_string(in);
	record.message = wire_get_string(in);
	return record;
}
