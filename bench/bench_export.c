/* The driver of bench_export.py: times consumers of a file of packet vectors, on one core. */
#include <err.h>
#include <stdio.h>
#include <trumpet/vectors.h>

#include "util/buffer.h"
#include "util/clock.h"
#include "util/hash.h"

enum { RUN_COUNT = 5, SOURCE_BITS = 18, READ_BYTES = 512 << 10 };

/* A hash table with linear probing, which must not fill. */
static struct source_total {
	uint64_t address[2], bytes;
} sources[1 << SOURCE_BITS];

static void sum_bytes_by_source(const struct trumpet_vector *vector, void *)
{
	uint64_t address[2], bytes = 0;

	memcpy(address, vector->flow.src_ip, sizeof(address));
	for (uint32_t i = 0; i < vector->packet_count; i++)
		bytes += vector->packets[i].volume;

	size_t index = hash_pair(address[0], address[1]) % ARRAY_SIZE(sources);

	while (sources[index].bytes &&
	       memcmp(sources[index].address, address, sizeof(address)) != 0)
		index = (index + 1) % ARRAY_SIZE(sources);
	sources[index] =
		(struct source_total){{address[0], address[1]}, sources[index].bytes + bytes};
}

/* Decoded vectors, as a monitor gives them to its callback. */
static VECTOR(struct trumpet_vector) vectors;
static struct trumpet_packet *packets, *next_packet;

static void keep_vector(const struct trumpet_vector *vector, void *)
{
	if (!VECTOR_PUSH(&vectors,
			 (struct trumpet_vector){vector->flow, vector->packet_count, next_packet}))
		err(EXIT_FAILURE, "cannot keep the vectors");
	memcpy(next_packet, vector->packets, vector->packet_count * sizeof(*next_packet));
	next_packet += vector->packet_count;
}

enum consumer { CONSUMER_CALLBACK, CONSUMER_STREAM, CONSUMER_ROWS, CONSUMER_COUNT };

static void run_consumer(enum consumer consumer, const struct buffer *file)
{
	static struct trumpet_packet_row rows[READ_BYTES / 2];
	struct trumpet_vector_totals totals;
	struct trumpet_error error = {"a block is longer than READ_BYTES"};

	for (size_t i = 0; consumer == CONSUMER_CALLBACK && i < vectors.count; i++)
		sum_bytes_by_source(&vectors.items[i], NULL);
	for (size_t offset = 0; consumer != CONSUMER_CALLBACK && offset < file->bytes.count;
	     offset += totals.size) {
		const char *bytes = file->bytes.items + offset;

		if (trumpet_vectors_scan(bytes, min_u64(file->bytes.count - offset, READ_BYTES),
					 &totals, &error) ||
		    !totals.size ||
		    (consumer == CONSUMER_STREAM
			     ? trumpet_vectors_decode(bytes, totals.size, sum_bytes_by_source, NULL,
						      &error)
			     : trumpet_vectors_decode_rows(bytes, totals.size, rows,
							   ARRAY_SIZE(rows), &error)))
			errx(EXIT_FAILURE, "%s", error.message);
	}
}

int main(int argc, char **argv)
{
	static const char *const names[] = {"sum bytes by source, of decoded vectors",
					    "decode, and sum bytes by source", "decode into rows"};
	struct trumpet_vector_totals totals;
	struct trumpet_error error = {"usage: bench_export VECTORS_FILE"};
	SCOPED_BUFFER file = {0};

	if (argc != 2 || buffer_read_file(&file, argv[1], SIZE_MAX / 2, &error) ||
	    trumpet_vectors_scan(file.bytes.items, file.bytes.count, &totals, &error))
		errx(EXIT_FAILURE, "%s", error.message);
	next_packet = packets = calloc(totals.packet_count, sizeof(*packets));
	if (!packets ||
	    trumpet_vectors_decode(file.bytes.items, totals.size, keep_vector, NULL, &error))
		errx(EXIT_FAILURE, "%s", packets ? error.message : "out of memory");
	printf("%-44s %s\n", "a C consumer", "million packets a second");
	for (enum consumer consumer = 0; consumer < CONSUMER_COUNT; consumer++) {
		uint64_t best_ns = NEVER;

		for (int run = 0; run < RUN_COUNT; run++) {
			const uint64_t start_ns = clock_get_ns(CLOCK_THREAD_CPUTIME_ID);

			run_consumer(consumer, &file);
			best_ns =
				min_u64(best_ns, clock_get_ns(CLOCK_THREAD_CPUTIME_ID) - start_ns);
		}
		printf("%-44s %8.1f\n", names[consumer],
		       (double)totals.packet_count * 1e3 / (double)best_ns);
	}
	return EXIT_SUCCESS;
}
