/*
 * Addresses and complete flow keys, as messages and stored state encode them: an address is its
 * family and one or two varints, and each other field is a varint. The functions keep no state.
 * A row has a denser form of its key, which depends on its schema; see row_wire.c.
 */
#pragma once

#include "language/group_key.h"
#include "util/wire.h"

void wire_put_address(struct buffer *out, enum family family, u128 address);
u128 wire_get_address(struct wire_reader *in, enum family *family);
void wire_put_flow_key(struct buffer *out, const struct flow_key *key);
struct flow_key wire_get_flow_key(struct wire_reader *in);
/* A flow key, its `host` and its extension, as group_key.h defines that for `fields`. */
void wire_put_group_key(struct buffer *out, const struct flow_key *key, uint32_t fields);
const struct flow_key *wire_get_group_key(struct wire_reader *in, uint32_t fields,
					  struct group_key *storage);

/*
 * An extension is a varint for each word. A symbol is its text's size plus 1, and then the text.
 * Returns the size of the encoding, and writes it unless `out` is NULL.
 */
size_t wire_store_extension(uint8_t *out, const struct flow_key *key, uint32_t fields);
void wire_get_extension(struct wire_reader *in, struct flow_key *key, uint32_t fields);
