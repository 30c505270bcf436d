#include "incident/checkpoint.h"

#include "util/hash.h"

void checkpoint_put(struct buffer *log, struct checkpoint_key key, const void *value, size_t size)
{
	wire_put_varint(log, key.kind);
	wire_put_string(log, key.name);
	wire_put_varint(log, key.number);
	wire_put_block(log, value ?: "", size);
}

void checkpoint_put_number(struct buffer *log, struct checkpoint_key key, uint64_t value)
{
	uint8_t bytes[MAX_VARINT_BYTES];

	checkpoint_put(log, key, bytes, wire_store_varint(bytes, value) - bytes);
}

void checkpoint_put_buffer(struct buffer *log, struct checkpoint_key key, struct buffer *value)
{
	checkpoint_put(log, key, value->bytes.items, value->failed ? 0 : value->bytes.count);
	buffer_clear(value);
	value->failed = false;
}

static uint64_t hash_key(const struct checkpoint_key *key)
{
	return hash_pair(hash_string(key->name) + key->kind, key->number);
}

static bool has_key(const void *entry, const void *key)
{
	const struct checkpoint_key *a = entry, *b = key;

	return a->kind == b->kind && a->number == b->number && !strcmp(a->name, b->name);
}

bool checkpoint_load(struct checkpoint *checkpoint, const struct buffer *log)
{
	for (struct wire_reader in = wire_reader_init(log->bytes.items ?: "", log->bytes.count);
	     wire_remaining(&in);) {
		struct checkpoint_entry entry;

		entry.key.kind = wire_get_bounded(&in, UINT8_MAX);
		entry.key.name = wire_get_string(&in);
		entry.key.number = wire_get_varint(&in);
		entry.value = wire_get_block(&in);
		if (!in.failed && !VECTOR_PUSH(&checkpoint->entries, entry))
			return false;
	}
	for (size_t i = checkpoint->entries.count; i-- > 0;) {
		struct checkpoint_entry *entry = &checkpoint->entries.items[i];
		const uint64_t hash = hash_key(&entry->key);

		if (map_find(&checkpoint->by_key, hash, has_key, &entry->key))
			entry->value.end = entry->value.next;
		else if (!map_add(&checkpoint->by_key, hash, entry))
			return false;
	}
	return true;
}

void checkpoint_free(struct checkpoint *checkpoint)
{
	VECTOR_FREE(&checkpoint->entries);
	map_free(&checkpoint->by_key);
}

uint64_t checkpoint_get_number(const struct checkpoint *checkpoint, struct checkpoint_key key)
{
	const struct checkpoint_entry *entry =
		map_find(&checkpoint->by_key, hash_key(&key), has_key, &key);
	struct wire_reader value = entry ? entry->value : (struct wire_reader){0};

	return entry ? wire_get_varint(&value) : 0;
}

void checkpoint_visit(const struct checkpoint *checkpoint, enum checkpoint_kind kind,
		      void (*visit)(void *user, struct checkpoint_entry entry), void *user)
{
	for (size_t i = 0; i < checkpoint->entries.count; i++)
		if (checkpoint->entries.items[i].key.kind == kind &&
		    wire_remaining(&checkpoint->entries.items[i].value))
			visit(user, checkpoint->entries.items[i]);
}
