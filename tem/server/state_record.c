#include "server/state_record.h"

#include <sodium.h>

#include "history/batch.h"

enum { STATE_RECORD_VERSION = 1 };

static_assert(HISTORY_VERSION == 2, "stored batches have the rows of schema 2");

struct record_header {
	uint64_t body_size; /* little-endian */
	uint8_t checksum[crypto_shorthash_BYTES];
};

static struct record_header make_header(const void *body, size_t size)
{
	static const uint8_t public_key[crypto_shorthash_KEYBYTES];
	struct record_header header = {.body_size = htole64(size)};

	crypto_shorthash(header.checksum, body, size, public_key);
	return header;
}

size_t state_record_begin(struct buffer *out, uint64_t time_ns, struct wire_reader entries)
{
	const size_t offset = out->bytes.count;

	buffer_append(out, &(struct record_header){0}, sizeof(struct record_header));
	wire_put_varint(out, STATE_RECORD_VERSION);
	wire_put_varint(out, time_ns);
	wire_put_block(out, entries.next, wire_remaining(&entries));
	return offset;
}

void state_record_end(struct buffer *out, size_t offset)
{
	if (out->failed)
		return;

	const size_t body_offset = offset + sizeof(struct record_header);
	const struct record_header header =
		make_header(out->bytes.items + body_offset, out->bytes.count - body_offset);

	memcpy(out->bytes.items + offset, &header, sizeof(header));
}

enum state_record_status state_record_read(struct wire_reader *file, struct state_record *record)
{
	struct record_header stored;

	if (wire_remaining(file) < sizeof(stored))
		return STATE_RECORD_INVALID;
	memcpy(&stored, file->next, sizeof(stored));
	if (le64toh(stored.body_size) > wire_remaining(file) - sizeof(stored))
		return STATE_RECORD_INVALID;

	struct wire_reader body =
		wire_reader_init(file->next + sizeof(stored), le64toh(stored.body_size));
	const struct record_header expected = make_header(body.next, wire_remaining(&body));

	if (memcmp(&stored, &expected, sizeof(stored)) != 0)
		return STATE_RECORD_INVALID;
	if (wire_get_varint(&body) > STATE_RECORD_VERSION)
		return STATE_RECORD_NEWER;
	record->time_ns = wire_get_time(&body);
	record->entries = wire_get_block(&body);
	record->batch = body;
	if (body.failed || (wire_remaining(&body) && !batch_is_valid(body)))
		return STATE_RECORD_INVALID;
	file->next = body.end;
	return STATE_RECORD_VALID;
}
