/* The public decoder of the vector stream. */
#include "protocol/vector_stream.h"

#include <errno.h>

static_assert(sizeof(struct vector_block_header) == 24 && sizeof(struct trumpet_packet_row) == 80,
	      "neither has padding");

/* Reads the header at `offset`. block->size is 0 if the block is incomplete. */
static int read_block_header(const uint8_t *bytes, size_t size, size_t offset,
			     struct trumpet_vector_totals *block, struct trumpet_error *error)
{
	struct vector_block_header header = vector_block_make_header(*block = (typeof(*block)){0});

	if (offset == size)
		return 0;
	if (memcmp(bytes + offset, header.magic, min_u64(size - offset, sizeof(header.magic))) != 0)
		return error_set(error, EINVAL,
				 "not a stream of packet vectors: a block must begin with \"TPV\"");
	if (size - offset < sizeof(header))
		return 0;
	memcpy(&header, bytes + offset, sizeof(header));
	if (header.version != VECTOR_STREAM_VERSION)
		return error_set(error, EINVAL,
				 "the vector stream has version %u, and this decoder reads only %d",
				 header.version, VECTOR_STREAM_VERSION);

	const uint64_t body_size = le32toh(header.body_size);

	*block = (struct trumpet_vector_totals){
		sizeof(header) + body_size, le32toh(header.vector_count),
		le32toh(header.packet_count), le64toh(header.lost_packet_count)};
	/* No packet is shorter than two bytes, which bounds the caller's allocation. */
	if (block->size > MAX_VECTOR_BLOCK_BYTES || block->packet_count > body_size / 2 ||
	    block->vector_count > block->packet_count)
		return error_set(error, EINVAL,
				 "a vector block's header is corrupt: %u bytes, %u vectors and %u "
				 "packets",
				 le32toh(header.body_size), le32toh(header.vector_count),
				 le32toh(header.packet_count));
	if (block->size > size - offset)
		block->size = 0;
	return 0;
}

int trumpet_vectors_scan(const void *bytes, size_t size, struct trumpet_vector_totals *totals,
			 struct trumpet_error *error)
{
	struct trumpet_vector_totals block;
	int rc;

	*totals = (struct trumpet_vector_totals){0};
	while (!(rc = read_block_header(bytes, size, totals->size, &block, error)) && block.size) {
		totals->size += block.size;
		totals->vector_count += block.vector_count;
		totals->packet_count += block.packet_count;
		totals->lost_packet_count += block.lost_packet_count;
	}
	return rc;
}

/* Returns whether the body is valid, and has the vectors and packets that `block` says. */
static bool decode_body(struct wire_reader in, struct trumpet_vector_totals block,
			trumpet_vector_fn *on_vector, void *user)
{
	struct trumpet_packet packets[TRUMPET_MAX_VECTOR_PACKETS];
	struct trumpet_vector vector = {.packets = packets};

	for (; block.vector_count; block.vector_count--) {
		const size_t count = vector_read_header(&in, &vector.flow);

		if (count > min_u64(block.packet_count, TRUMPET_MAX_VECTOR_PACKETS))
			return false;
		vector_read_packets(&in, packets, count);
		if (in.failed)
			return false;
		block.packet_count -= count;
		vector.packet_count = (uint32_t)count;
		on_vector(&vector, user);
	}
	return !block.packet_count && !wire_remaining(&in);
}

int trumpet_vectors_decode(const void *bytes, size_t size, trumpet_vector_fn *on_vector, void *user,
			   struct trumpet_error *error)
{
	enum { HEADER_SIZE = sizeof(struct vector_block_header) };
	struct trumpet_vector_totals block;

	for (size_t offset = 0; offset < size; offset += block.size) {
		const int rc = read_block_header(bytes, size, offset, &block, error);

		if (rc)
			return rc;
		if (!block.size)
			return error_set(error, EINVAL,
					 "the vector stream is truncated %zu bytes into a block",
					 size - offset);
		if (!decode_body(wire_reader_init((const uint8_t *)bytes + offset + HEADER_SIZE,
						  block.size - HEADER_SIZE),
				 block, on_vector, user))
			return error_set(error, EINVAL, "a vector block of %zu bytes is corrupt",
					 (size_t)block.size);
	}
	return 0;
}

struct row_cursor {
	struct trumpet_packet_row *next;
	uint32_t vector_index;
};

static void on_vector_to_rows(const struct trumpet_vector *vector, void *user)
{
	struct row_cursor *cursor = user;
	struct trumpet_packet_row *restrict rows = cursor->next;

	for (uint32_t i = 0; i < vector->packet_count; i++) {
		rows[i].packet = vector->packets[i];
		rows[i].flow = vector->flow;
		rows[i].vector = cursor->vector_index;
	}
	cursor->next += vector->packet_count;
	cursor->vector_index++;
}

int trumpet_vectors_decode_rows(const void *bytes, size_t size, struct trumpet_packet_row *rows,
				size_t row_count, struct trumpet_error *error)
{
	struct trumpet_vector_totals totals;
	const int rc = trumpet_vectors_scan(bytes, size, &totals, error);

	if (!rc && totals.packet_count > row_count)
		return error_set(error, EINVAL, "row_count is %zu, but the blocks have %zu packets",
				 row_count, (size_t)totals.packet_count);
	return rc
		       ?: trumpet_vectors_decode(bytes, size, on_vector_to_rows,
						 &(struct row_cursor){rows, 0}, error);
}
