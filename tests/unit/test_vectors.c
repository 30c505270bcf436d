/* trumpet/vectors.h: a monitor's callback, and the decoder on what the stream's writer makes. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <errno.h>
#include <stdatomic.h>
#include <unistd.h>

#include "frame_builder.h"
#include "protocol/vector_stream.h"

constexpr uint64_t START_NS = 1700000000 * NS_PER_S;

enum { PORT_COUNT = 7, PAYLOAD_SIZE = 100 };

struct received_totals {
	uint64_t packet_count, lost_count;
	uint32_t next_seq[PORT_COUNT];
	bool has_disorder;
	atomic_bool is_blocked;
};

static void on_vector(const struct trumpet_vector *vector, void *user)
{
	struct received_totals *totals = user;
	uint32_t *next_seq = &totals->next_seq[vector->flow.src_port];

	for (uint32_t i = 0; i < vector->packet_count; i++) {
		totals->has_disorder |= vector->packets[i].seq < *next_seq ||
					vector->packets[i].payload != PAYLOAD_SIZE;
		*next_seq = vector->packets[i].seq + PAYLOAD_SIZE;
	}
	totals->packet_count += vector->packet_count;
	while (totals->is_blocked)
		usleep(1000);
}

static void on_loss(uint64_t packet_count, void *user)
{
	((struct received_totals *)user)->lost_count += packet_count;
}

/* Observes a packet every 100 us. A live monitor's callback is blocked meanwhile. */
static void stream_packets(bool is_replay, const char *filter, uint32_t packet_count,
			   struct received_totals *totals)
{
	const struct trumpet_options options = {
		.size = sizeof(options), .replay = is_replay, .core_memory = 1 << 20};
	const struct trumpet_vector_options vectors = {sizeof(vectors), filter, on_vector, on_loss,
						       totals};
	struct trumpet *monitor;
	struct trumpet_core *core;
	uint8_t bytes[BUILT_FRAME_CAPACITY];

	totals->is_blocked = !is_replay;
	assert_int_equal(trumpet_open(&options, &monitor, NULL), 0);
	assert_int_equal(trumpet_stream_vectors(monitor, &vectors, NULL), 0);
	assert_int_equal(trumpet_stream_vectors(monitor, &vectors, NULL), -EBUSY);
	assert_int_equal(trumpet_core_open(monitor, &core, NULL), 0);
	for (uint32_t i = 0; i < packet_count; i++) {
		const struct frame_spec spec = {.source_port = i % PORT_COUNT,
						.seq = i / PORT_COUNT * PAYLOAD_SIZE,
						.payload_size = PAYLOAD_SIZE};
		const struct trumpet_frame frame =
			build_frame(bytes, spec, START_NS + i * 100 * NS_PER_US);

		trumpet_observe_frames(core, &frame, 1);
	}
	totals->is_blocked = false;
	trumpet_core_close(core);
	trumpet_close(monitor);
	assert_false(totals->has_disorder);
}

static void test_callback_gets_the_selected_packets_in_order(void **)
{
	struct received_totals totals = {0};

	stream_packets(true, "srcPort < 2", PORT_COUNT * 5000, &totals);
	assert_int_equal(totals.packet_count, 2 * 5000);
	assert_int_equal(totals.lost_count, 0);
}

static void test_blocked_callback_loses_packets_and_counts_each(void **)
{
	struct received_totals totals = {0};

	stream_packets(false, NULL, 30000, &totals);
	assert_true(totals.lost_count > 0);
	assert_int_equal(totals.packet_count + totals.lost_count, 30000);
}

static void test_varint_without_branches_equals_the_plain_one(void **)
{
	for (unsigned bits = 0; bits < 64; bits++) {
		for (uint64_t value = (UINT64_C(1) << bits) - 1, i = 0; i < 3; value++, i++) {
			uint8_t expected[MAX_VARINT_BYTES], actual[MAX_VARINT_BYTES];
			const size_t size = wire_store_varint(expected, value) - expected;

			assert_int_equal(vector_store_varint(actual, value) - actual, size);
			assert_memory_equal(actual, expected, size);
		}
	}
}

enum { ROW_COUNT = 40, ROWS_PER_VECTOR = 10 };

/* Appends a block of random vectors, and fills `rows` with its packets. */
static void build_block(struct buffer *block, struct trumpet_packet_row rows[ROW_COUNT])
{
	struct vector_block_header header = {0};

	buffer_append(block, &header, sizeof(header));
	for (uint32_t index = 0; index < ROW_COUNT / ROWS_PER_VECTOR; index++) {
		const struct trumpet_flow flow = {.src_ip = {200, [3] = 1, [15] = index % 2},
						  .dst_ip = {10},
						  .vni = index,
						  .dst_port = UINT16_MAX,
						  .ip_version = index % 2 ? 6 : 4};
		uint8_t bytes[ROWS_PER_VECTOR * MAX_VECTOR_PACKET_BYTES], *end = bytes;
		struct vector_state state = {0};

		for (size_t i = 0; i < ROWS_PER_VECTOR; i++, rows++) {
			*rows = (struct trumpet_packet_row){
				{(state.last_ns ?: START_NS) + (lrand48() >> lrand48() % 32),
				 .volume = 1500, .payload = lrand48() % 1500, .seq = mrand48(),
				 .ip_id = lrand48() % 3, .ttl = lrand48() % 2,
				 .has_tcp = lrand48() % 2},
				flow,
				index};
			end = vector_store_packet(end, &state, &rows->packet);
		}
		vector_block_add(block, &(struct encoded_vector){&flow, ROWS_PER_VECTOR,
								 end - bytes, bytes});
	}
	header = vector_block_make_header((struct trumpet_vector_totals){
		block->bytes.count, ROW_COUNT / ROWS_PER_VECTOR, ROW_COUNT, 5});
	memcpy(block->bytes.items, &header, sizeof(header));
}

static void test_decoder_gives_the_rows_of_complete_blocks_only(void **)
{
	struct trumpet_packet_row expected[ROW_COUNT], rows[ROW_COUNT];
	struct trumpet_vector_totals totals;
	struct trumpet_error error;
	SCOPED_BUFFER block = {0};

	srand48(1);
	build_block(&block, expected);

	char *bytes = block.bytes.items;
	const size_t size = block.bytes.count;

	assert_int_equal(trumpet_vectors_decode_rows(bytes, size, rows, ROW_COUNT, NULL), 0);
	assert_memory_equal(rows, expected, sizeof(rows));
	assert_int_equal(trumpet_vectors_decode_rows(bytes, size, rows, ROW_COUNT - 1, NULL),
			 -EINVAL);
	assert_int_equal(trumpet_vectors_scan(bytes, size, &totals, NULL), 0);
	assert_true(totals.size == size && totals.lost_packet_count == 5);
	for (size_t prefix_size = 1; prefix_size < size; prefix_size++) {
		assert_int_equal(trumpet_vectors_scan(bytes, prefix_size, &totals, NULL), 0);
		assert_int_equal(totals.size + totals.packet_count, 0);
		assert_int_equal(
			trumpet_vectors_decode_rows(bytes, prefix_size, rows, ROW_COUNT, NULL),
			-EINVAL);
	}
	bytes[offsetof(struct vector_block_header, packet_count)]--;
	assert_int_equal(trumpet_vectors_decode_rows(bytes, size, rows, ROW_COUNT, NULL), -EINVAL);
	bytes[offsetof(struct vector_block_header, version)] = 2;
	assert_int_equal(trumpet_vectors_scan(bytes, size, &totals, &error), -EINVAL);
	assert_non_null(strstr(error.message, "version 2"));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_callback_gets_the_selected_packets_in_order),
		cmocka_unit_test(test_blocked_callback_loses_packets_and_counts_each),
		cmocka_unit_test(test_varint_without_branches_equals_the_plain_one),
		cmocka_unit_test(test_decoder_gives_the_rows_of_complete_blocks_only),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
