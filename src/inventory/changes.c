#include "inventory/changes.h"

enum { TAG_NONE, TAG_LITERAL, TAG_FIRST_SLOT, DICTIONARY_SLOTS = 1024 };

/* What a chunk has defined so far, by id. */
struct dictionary {
	const struct attribute_set *sets[DICTIONARY_SLOTS];
	const struct symbol *symbols[DICTIONARY_SLOTS];
};

struct chunk_encoder {
	struct buffer *out;
	size_t max_count; /* of the bytes in `out` */
	struct dictionary dictionary;
};

static void encode_symbol(struct chunk_encoder *encoder, const struct symbol *symbol)
{
	const size_t slot = symbol->id % DICTIONARY_SLOTS;

	if (encoder->dictionary.symbols[slot] == symbol)
		return wire_put_varint(encoder->out, TAG_FIRST_SLOT + slot);
	encoder->dictionary.symbols[slot] = symbol;
	wire_put_varint(encoder->out, TAG_LITERAL);
	wire_put_block(encoder->out, symbol->text, symbol->size);
}

static void encode_set(struct chunk_encoder *encoder, const struct attribute_set *set)
{
	if (!set)
		return wire_put_varint(encoder->out, TAG_NONE);

	const size_t slot = set->id % DICTIONARY_SLOTS;

	if (encoder->dictionary.sets[slot] == set)
		return wire_put_varint(encoder->out, TAG_FIRST_SLOT + slot);
	encoder->dictionary.sets[slot] = set;
	wire_put_varint(encoder->out, TAG_LITERAL);
	wire_put_varint(encoder->out, set->count);
	for (uint32_t i = 0; i < set->count; i++) {
		encode_symbol(encoder, set->items[i].name);
		encode_symbol(encoder, set->items[i].value);
	}
}

static bool encode_change(void *user, const struct inventory_prefix *prefix,
			  const struct attribute_set *set)
{
	struct chunk_encoder *encoder = user;
	const struct inventory_address *first = &prefix->first;

	wire_put_varint(encoder->out, FAMILIES * prefix->length + first->family);
	wire_put_varint(encoder->out, (uint32_t)(first->vni + 1));
	for (unsigned bit = 0; bit < prefix->length; bit += 8)
		buffer_append(encoder->out,
			      &(uint8_t){first->address >> (address_bits(first->family) - 8 - bit)},
			      1);
	encode_set(encoder, set);
	return encoder->out->bytes.count < encoder->max_count;
}

bool inventory_encode_changes(const struct inventory *from, const struct inventory *to,
			      struct inventory_cursor *cursor, size_t max_bytes, struct buffer *out)
{
	struct chunk_encoder encoder = {out, .max_count = out->bytes.count + max_bytes};

	return inventory_visit_changes(from, to, cursor, encode_change, &encoder);
}

/* Decoding */

static uint64_t decode_tag(struct wire_reader *in)
{
	return wire_get_bounded(in, TAG_FIRST_SLOT + DICTIONARY_SLOTS - 1);
}

/* Returns a new reference, or NULL. */
static const struct symbol *decode_symbol(struct dictionary *dictionary, struct wire_reader *in)
{
	const uint64_t tag = decode_tag(in);
	const struct symbol *symbol =
		tag >= TAG_FIRST_SLOT ? dictionary->symbols[tag - TAG_FIRST_SLOT] : NULL;

	if (tag != TAG_LITERAL)
		return symbol ? symbol_ref(symbol) : NULL;

	const struct wire_reader text = wire_get_block(in);
	const size_t size = wire_remaining(&text);

	if (!size || size > ATTRIBUTE_MAX_VALUE_BYTES || memchr(text.next, 0, size) ||
	    !(symbol = symbol_intern((const char *)text.next, size)))
		return NULL;
	symbol_unref(dictionary->symbols[symbol->id % DICTIONARY_SLOTS]);
	dictionary->symbols[symbol->id % DICTIONARY_SLOTS] = symbol_ref(symbol);
	return symbol;
}

/* The dictionary holds the reference to the result. */
static const struct attribute_set *decode_literal_set(struct dictionary *dictionary,
						      struct wire_reader *in)
{
	struct attribute_builder builder = {0};
	const struct attribute_set *set;

	for (uint64_t count = wire_get_bounded(in, INVENTORY_MAX_ATTRIBUTES); count && !in->failed;
	     count--) {
		const struct symbol *name = decode_symbol(dictionary, in);
		const struct symbol *value = decode_symbol(dictionary, in);

		if (!name || !value || !attribute_is_valid_name(name->text, name->size) ||
		    attribute_builder_put(&builder, name, value))
			wire_fail(in);
		symbol_unref(name);
		symbol_unref(value);
	}
	if (attribute_builder_finish(&builder, &set) || !set)
		return NULL;
	attribute_set_unref(dictionary->sets[set->id % DICTIONARY_SLOTS]);
	return dictionary->sets[set->id % DICTIONARY_SLOTS] = set;
}

static const struct attribute_set *decode_set(struct dictionary *dictionary, struct wire_reader *in)
{
	const uint64_t tag = decode_tag(in);

	if (tag == TAG_NONE)
		return NULL;

	const struct attribute_set *set = tag == TAG_LITERAL
						  ? decode_literal_set(dictionary, in)
						  : dictionary->sets[tag - TAG_FIRST_SLOT];
	if (!set)
		wire_fail(in);
	return set;
}

static struct inventory_prefix decode_prefix(struct wire_reader *in)
{
	const uint64_t header = wire_get_bounded(in, FAMILIES * 128 + IPV6);
	struct inventory_prefix prefix = {
		{.family = header % FAMILIES,
		 .vni = (uint32_t)wire_get_bounded(in, INVENTORY_MAX_VNI + 1) - 1},
		header / FAMILIES};
	const unsigned bits = address_bits(prefix.first.family);

	if (prefix.length > bits || wire_remaining(in) * 8 < prefix.length) {
		wire_fail(in);
		return prefix;
	}
	for (unsigned bit = 0; bit < prefix.length; bit += 8)
		prefix.first.address |= (u128)*in->next++ << (bits - 8 - bit);
	if (prefix.first.address & ~prefix_mask(prefix.length, bits))
		wire_fail(in);
	return prefix;
}

void inventory_apply_changes(struct inventory **inventory, struct wire_reader *in)
{
	struct dictionary dictionary = {0};

	while (wire_remaining(in)) {
		const struct inventory_prefix prefix = decode_prefix(in);
		const struct attribute_set *set = decode_set(&dictionary, in);

		if (!in->failed && inventory_set(inventory, &prefix, set))
			wire_fail(in);
	}
	for (size_t slot = 0; slot < DICTIONARY_SLOTS; slot++) {
		attribute_set_unref(dictionary.sets[slot]);
		symbol_unref(dictionary.symbols[slot]);
	}
}
