/* The vector stream's decoder. The input is one block's counts of vectors and packets, and body. */
#include "fuzz.h"
#include "protocol/vector_stream.h"

static void decode_stream(const void *bytes, size_t size)
{
	struct trumpet_vector_totals totals;

	if (trumpet_vectors_scan(bytes, size, &totals, NULL))
		return;
	REQUIRE(totals.size <= size && totals.packet_count <= size / 2);

	struct trumpet_packet_row *rows = calloc(totals.packet_count ?: 1, sizeof(*rows));

	if (!trumpet_vectors_decode_rows(bytes, totals.size, rows, totals.packet_count, NULL))
		for (size_t i = 0; i < totals.packet_count; i++)
			REQUIRE(rows[i].flow.ip_version && rows[i].vector < totals.vector_count &&
				rows[i].packet.payload <= rows[i].packet.volume &&
				rows[i].packet.time_ns <= NEVER);
	free(rows);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	decode_stream(data, size);
	if (size < 2)
		return 0;

	/* Exactly its size, so that ASan sees a read past the end. */
	const size_t block_size = sizeof(struct vector_block_header) + size - 2;
	struct vector_block_header *block = malloc(block_size);

	*block = vector_block_make_header(
		(struct trumpet_vector_totals){block_size, data[0], data[1], 0});
	memcpy(block + 1, data + 2, size - 2);
	decode_stream(block, block_size);
	free(block);
	return 0;
}
