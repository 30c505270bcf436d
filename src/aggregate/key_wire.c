#include "aggregate/key_wire.h"

#include "language/sets.h"
#include "util/symbol.h"

void wire_put_address(struct buffer *out, enum family family, u128 address)
{
	wire_put_varint(out, family);
	if (family == IPV6)
		wire_put_varint(out, (uint64_t)(address >> 64));
	wire_put_varint(out, (uint64_t)address);
}

u128 wire_get_address(struct wire_reader *in, enum family *family)
{
	*family = wire_get_bounded(in, IPV6);
	if (*family == IPV4)
		return wire_get_bounded(in, UINT32_MAX);

	const u128 high = wire_get_varint(in);

	return high << 64 | wire_get_varint(in);
}

void wire_put_flow_key(struct buffer *out, const struct flow_key *key)
{
	wire_put_address(out, key->family, key->src);
	wire_put_address(out, key->family, key->dst);
	for (enum field field = FIELD_SRC_PORT; field < PACKET_FIELDS; field++)
		wire_put_varint(out, (uint64_t)key_get_field(key, field));
}

struct flow_key wire_get_flow_key(struct wire_reader *in)
{
	struct flow_key key = {0};
	enum family family, dst_family;

	key.src = wire_get_address(in, &family);
	key.dst = wire_get_address(in, &dst_family);
	key.family = family;
	if (family != dst_family)
		wire_fail(in);
	for (enum field field = FIELD_SRC_PORT; field < PACKET_FIELDS; field++)
		key_set_field(&key, field,
			      wire_get_bounded(in, (uint64_t)field_get_max(field, IPV4)));
	return key;
}

static size_t store_varint(uint8_t *out, size_t offset, uint64_t value)
{
	uint8_t scratch[MAX_VARINT_BYTES];
	uint8_t *start = out ? out + offset : scratch;

	return wire_store_varint(start, value) - start;
}

size_t wire_store_extension(uint8_t *out, const struct flow_key *key, uint32_t fields)
{
	size_t size = 0;

	FOR_EACH_FIELD (field, fields & EXTENDED_FIELDS) {
		const key_word *words = group_key_get_word(key, fields, field);

		if (TEXT_FIELDS >> field & 1 && *words) {
			const char *text = symbol_find_text(*words) ?: "";
			const size_t text_size = strlen(text);

			size += store_varint(out, size, text_size + 1);
			if (out)
				/* NOLINTNEXTLINE(bugprone-not-null-terminated-result) */
				memcpy(out + size, text, text_size);
			size += text_size;
			continue;
		}
		for (uint32_t i = 0; i < group_key_count_words(1U << field); i++)
			size += store_varint(out, size, words[i]);
	}
	return size;
}

/* The symbol table retains the text for as long as groups keep using it. */
static uint64_t get_symbol(struct wire_reader *in)
{
	const uint64_t code = wire_get_varint(in);
	const char *text = (const char *)in->next;

	if (!code)
		return 0;

	const struct symbol *symbol = code - 1 <= wire_remaining(in) && !memchr(text, 0, code - 1)
					      ? symbol_intern(text, code - 1)
					      : NULL;
	const uint64_t id = symbol ? symbol->id : 0;

	if (symbol)
		in->next += code - 1;
	else
		wire_fail(in);
	symbol_unref(symbol);
	return id;
}

void wire_get_extension(struct wire_reader *in, struct flow_key *key, uint32_t fields)
{
	FOR_EACH_FIELD (field, fields & EXTENDED_FIELDS) {
		key_word *words = group_key_get_word(key, fields, field);

		if (TEXT_FIELDS >> field & 1) {
			*words = get_symbol(in);
		} else if (is_address_field(field)) {
			words[0] = wire_get_bounded(in, FAMILIES);
			words[1] = wire_get_varint(in);
			words[2] = wire_get_varint(in);
		} else {
			*words = wire_get_bounded(
				in, field >= FIELD_SLICE
					    ? NEVER
					    : (uint64_t)field_get_max(field, IPV4) + 1);
		}
	}
}

void wire_put_group_key(struct buffer *out, const struct flow_key *key, uint32_t fields)
{
	wire_put_flow_key(out, key);
	wire_put_varint(out, key->host);
	if (!(fields & EXTENDED_FIELDS))
		return;

	uint8_t *end = (uint8_t *)buffer_reserve(out, wire_store_extension(NULL, key, fields));

	if (end)
		out->bytes.count += wire_store_extension(end, key, fields);
}

const struct flow_key *wire_get_group_key(struct wire_reader *in, uint32_t fields,
					  struct group_key *storage)
{
	storage->key = wire_get_flow_key(in);
	storage->key.host = wire_get_bounded(in, UINT32_MAX);
	wire_get_extension(in, &storage->key, fields);
	return &storage->key;
}
