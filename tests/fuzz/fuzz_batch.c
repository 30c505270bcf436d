/* A stored batch of the history. SQLite must take a valid one, and take it only once. */
#include "fuzz.h"
#include "history/batch.h"

static struct database *open_database(void)
{
	struct database *database;
	struct buffer schema = {0};

	REQUIRE(!sqlite_open(":memory:", true, &database, NULL));
	schema_write(&schema, 0, database->type_names, database->create_view_sql);
	REQUIRE(!database->execute(database, buffer_cstr(&schema), NULL));
	buffer_free(&schema);
	return database;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct database *database;
	uint64_t first_bytes = 0, second_bytes = 0;
	struct buffer batch = {0};

	if (!batch_is_valid(wire_reader_init(data, size)))
		return 0;
	database = database ?: open_database();
	buffer_append(&batch, data, size);
	REQUIRE(!batch_write_all(database, &batch, &first_bytes, NULL));
	REQUIRE(!batch_write_all(database, &batch, &second_bytes, NULL) && !second_bytes);
	REQUIRE(!database->execute(database, "DELETE FROM last_batches", NULL));
	for (size_t i = 0; i < HISTORY_TABLES; i++)
		REQUIRE(!DATABASE_EXECF(database, NULL, "DELETE FROM %s", history_tables[i].name));
	buffer_free(&batch);
	return 0;
}
