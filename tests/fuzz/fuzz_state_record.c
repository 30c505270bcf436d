/*
 * A record of the state log, and the notifications in it. The input is read as it is, and again
 * with the right size and checksum, since little else gets past those.
 */
#include "fuzz.h"
#include "incident/checkpoint.h"
#include "server/outbox.h"
#include "server/state_record.h"

enum { HEADER_BYTES = 16 };

static bool has_same_bytes(struct wire_reader a, struct wire_reader b)
{
	return wire_remaining(&a) == wire_remaining(&b) &&
	       !memcmp(a.next, b.next, wire_remaining(&a));
}

static void check_notification(void *, struct checkpoint_entry entry)
{
	const struct notification_record record = outbox_decode_record(&entry.value);
	struct buffer bytes = {0};

	/* The outbox skips such a record. */
	if (entry.value.failed)
		return;
	outbox_encode_record(&bytes, &record);

	struct wire_reader in = wire_reader_init(bytes.bytes.items, bytes.bytes.count);
	const struct notification_record copy = outbox_decode_record(&in);

	REQUIRE(!in.failed && !wire_remaining(&in) && copy.state != NOTIFICATION_DONE);
	REQUIRE(copy.id == record.id && copy.resolve_after_ns == record.resolve_after_ns);
	REQUIRE(!strcmp(copy.hook, record.hook) && !strcmp(copy.message, record.message));
	buffer_free(&bytes);
}

static void check_record(const struct state_record *record)
{
	struct buffer bytes = {0}, entries = {0};
	struct checkpoint checkpoint = {0};
	struct state_record copy;

	state_record_begin(&bytes, record->time_ns, record->entries);
	buffer_append(&bytes, record->batch.next, wire_remaining(&record->batch));
	state_record_end(&bytes, 0);

	struct wire_reader whole = wire_reader_init(bytes.bytes.items, bytes.bytes.count);
	struct wire_reader truncated = wire_reader_init(bytes.bytes.items, bytes.bytes.count - 1);

	REQUIRE(state_record_read(&truncated, &copy) == STATE_RECORD_INVALID);
	REQUIRE(state_record_read(&whole, &copy) == STATE_RECORD_VALID && !wire_remaining(&whole));
	REQUIRE(copy.time_ns == record->time_ns && has_same_bytes(copy.entries, record->entries) &&
		has_same_bytes(copy.batch, record->batch));
	buffer_append(&entries, record->entries.next, wire_remaining(&record->entries));
	REQUIRE(checkpoint_load(&checkpoint, &entries));
	checkpoint_visit(&checkpoint, CHECKPOINT_NOTIFICATION, check_notification, NULL);
	checkpoint_free(&checkpoint);
	buffer_free(&entries);
	buffer_free(&bytes);
}

static void check_file(struct wire_reader file)
{
	struct state_record record;

	while (state_record_read(&file, &record) == STATE_RECORD_VALID)
		check_record(&record);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct buffer repaired = {0};

	check_file(wire_reader_init(data, size));
	if (size < HEADER_BYTES)
		return 0;
	buffer_append(&repaired, data, size);
	state_record_end(&repaired, 0);
	check_file(wire_reader_init(repaired.bytes.items, size));
	buffer_free(&repaired);
	return 0;
}
