/*
 * The wire form of the changes between two versions of the inventory, in independent chunks.
 * Stateless. A chunk is a series of changes, each with these varints:
 *
 *   2 * length + family; VNI + 1, or 0 for any; the address's significant bytes; an attribute set
 *
 * A set is 0 for none, or 1 followed by its count and as many pairs of symbols. A symbol is 1
 * followed by a block of text. Either is 2 + N if it repeats the chunk's latest one whose id is N
 * modulo 1024.
 */
#pragma once

#include "inventory/inventory.h"
#include "util/wire.h"

/* Appends one chunk of about `max_bytes` at most. Returns as inventory_visit_changes does. */
bool inventory_encode_changes(const struct inventory *from, const struct inventory *to,
			      struct inventory_cursor *cursor, size_t max_bytes,
			      struct buffer *out);
/* Applies the rest of `in`, which is untrusted. If that fails `in`, only some changes were made. */
void inventory_apply_changes(struct inventory **inventory, struct wire_reader *in);
