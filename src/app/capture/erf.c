/* Endace's Extensible Record Format, which has no file header. link_headers.c reads the records. */
#include "app/capture/reader.h"
#include "packet/packet.h"

enum { MAX_PROBED_RECORDS = 3, MAX_PROBED_GAP_SECONDS = 7 * 86400 };

/* Little-endian, with 32 bits of seconds and 32 of fraction. */
static uint64_t get_time_ns(const uint8_t *record)
{
	const uint64_t time = le64toh(load_raw64(record));

	return (time >> 32) * NS_PER_S + (((time & UINT32_MAX) * NS_PER_S + (1U << 31)) >> 32);
}

/* The format has no magic number, so this checks that the first few records are plausible. */
bool erf_probe(struct capture_input *input)
{
	uint64_t previous_ns = 0;
	size_t offset = 0;

	for (int count = 0; count < MAX_PROBED_RECORDS; count++) {
		if (!input_ensure(input, offset + ERF_HEADER_SIZE))
			return count > 1 || (count && window_size(input->window) == offset);

		const uint8_t *record = input->window.start + offset;
		const uint64_t time_ns = get_time_ns(record);
		const size_t size = load_be16(record + ERF_RECORD_SIZE);

		if (!is_known_erf_type(record[ERF_TYPE]) || size < ERF_HEADER_SIZE ||
		    (previous_ns && time_ns &&
		     max_u64(time_ns, previous_ns) - min_u64(time_ns, previous_ns) >
			     MAX_PROBED_GAP_SECONDS * NS_PER_S))
			return false;
		previous_ns = time_ns;
		offset += size;
	}
	return true;
}

static void decode_records(struct capture_reader *reader)
{
	struct byte_window *window = &reader->input.window;

	while (reader->count < READER_BATCH_SIZE && reader_ensure(reader, ERF_HEADER_SIZE)) {
		const uint32_t size = load_be16(window->start + ERF_RECORD_SIZE);

		if (size < ERF_HEADER_SIZE) {
			reader_set_damaged(reader, "an ERF record claims to be of %u bytes", size);
			return;
		}
		if (!reader_ensure(reader, size))
			return;
		reader->types[reader->count] = (struct link_type){.number = LINKTYPE_ERF};
		reader->points[reader->count] = (struct observation_point){0};
		reader->frames[reader->count++] =
			(struct trumpet_frame){window->start, get_time_ns(window->start), size,
					       size, .link = TRUMPET_LINK_OTHER};
		window->start += size;
	}
}

void erf_decode(struct capture_reader *reader)
{
	reader_add_interface(reader, LINKTYPE_ERF, 0);
	reader->decode = decode_records;
}
