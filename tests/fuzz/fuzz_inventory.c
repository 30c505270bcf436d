/*
 * An inventory as CSV, and as a chunk of changes. One that is accepted must cross the wire
 * unchanged, and a CSV error must name a line or the file's encoding.
 */
#include "app/inventory/inventory_csv.h"
#include "fuzz.h"
#include "inventory/changes.h"

static void check_round_trip(const struct inventory *inventory)
{
	struct inventory_cursor cursor = {0};
	struct inventory *copy = NULL;

	for (bool is_done = false; !is_done;) {
		SCOPED_BUFFER chunk = {0};

		is_done = inventory_encode_changes(NULL, inventory, &cursor, 100, &chunk);

		struct wire_reader in = wire_reader_init(buffer_cstr(&chunk), chunk.bytes.count);

		inventory_apply_changes(&copy, &in);
		REQUIRE(!in.failed);
	}
	REQUIRE(inventory_get_digest(copy) == inventory_get_digest(inventory));
	REQUIRE(inventory_count_prefixes(copy) == inventory_count_prefixes(inventory));
	inventory_unref(copy);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct wire_reader in = wire_reader_init(data, size);
	struct trumpet_attribute attributes[INVENTORY_MAX_ATTRIBUTES];
	struct inventory *inventory = NULL;
	struct trumpet_error error;

	if (inventory_csv_parse((const char *)data, size, "f", &inventory, &error))
		REQUIRE(!strncmp(error.message, "f:", 2) || strstr(error.message, "CSV UTF-8"));
	check_round_trip(inventory);
	inventory_apply_changes(&inventory, &in);
	check_round_trip(inventory);
	inventory_describe(inventory, (struct inventory_address){0x0a000001, IPV4, 7}, 32, "src",
			   attributes);
	inventory_unref(inventory);
	return 0;
}
