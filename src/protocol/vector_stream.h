/*
 * Writes the blocks of the vector stream, which docs/export.md specifies and trumpet/vectors.h
 * decodes. A block is built in a buffer of its own. The functions keep no other state.
 */
#pragma once

#include "protocol/packet_vector.h"

/* Little-endian. The encoded vectors follow. */
struct vector_block_header {
	char magic[3];
	uint8_t version;
	uint32_t body_size, vector_count, packet_count;
	uint64_t lost_packet_count;
};

enum { VECTOR_STREAM_VERSION = 1, MAX_VECTOR_BLOCK_BYTES = 16 << 20 };

static inline struct vector_block_header vector_block_make_header(struct trumpet_vector_totals sum)
{
	return (struct vector_block_header){
		{'T', 'P', 'V'},
		VECTOR_STREAM_VERSION,
		htole32(sum.size - sizeof(struct vector_block_header)),
		htole32(sum.vector_count),
		htole32(sum.packet_count),
		htole64(sum.lost_packet_count),
	};
}

/* Appends a vector to a block's body. */
static inline void vector_block_add(struct buffer *block, const struct encoded_vector *vector)
{
	uint8_t *start = (uint8_t *)buffer_reserve(block, MAX_VECTOR_HEADER_BYTES + vector->size);

	if (!start)
		return;

	uint8_t *packets = vector_store_header(start, vector->flow, vector->packet_count);

	memcpy(packets, vector->packets, vector->size);
	block->bytes.count += packets - start + vector->size;
}
