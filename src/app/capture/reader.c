#include "app/capture/reader.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

enum { MAGIC_SIZE = 4 };

struct capture_interface *reader_add_interface(struct capture_reader *reader, uint16_t type,
					       uint32_t snap_length)
{
	const struct capture_interface interface = {.type = {type, reader->is_swapped},
						    .link = link_type_get_link(type),
						    .snap_length = snap_length,
						    .ticks_per_second = NS_PER_S / NS_PER_US,
						    .ns_per_tick = NS_PER_US};

	reader->has_metadata |= link_type_has_metadata(type);
	reader->has_points |= reader->has_metadata || reader->interfaces.count;
	if (reader->interfaces.count == MAX_INTERFACES)
		reader_set_damaged(reader, "a section has more than %d interfaces", MAX_INTERFACES);
	else if (!VECTOR_PUSH(&reader->interfaces, interface))
		reader_set_damaged(reader, "out of memory");
	else
		return &reader->interfaces.items[reader->interfaces.count - 1];
	return NULL;
}

bool reader_set_damaged(struct capture_reader *reader, const char *format, ...)
{
	va_list arguments;

	reader->state = INPUT_DAMAGED;
	reader->fault_offset = input_get_offset(&reader->input);
	va_start(arguments, format);
	vsnprintf(reader->cause, sizeof(reader->cause), format, arguments);
	va_end(arguments);
	return false;
}

void reader_end_input(struct capture_reader *reader, uint64_t offset)
{
	const struct capture_input *input = &reader->input;
	const bool inside_record = input_get_offset(input) + window_size(input->window) > offset;

	reader->state =
		input->state == INPUT_ENDED && inside_record ? INPUT_TRUNCATED : input->state;
	reader->fault_offset = offset;
	memcpy(reader->cause, input->cause, sizeof(reader->cause));
}

bool reader_ensure(struct capture_reader *reader, size_t size)
{
	if (window_size(reader->input.window) >= size)
		return true;
	if (reader->count)
		return false;
	if (input_ensure(&reader->input, size))
		return true;
	reader_end_input(reader, input_get_offset(&reader->input));
	return false;
}

bool reader_detect_format(struct capture_reader *reader)
{
	const uint8_t *magic = reader->input.window.start;

	if (pcap_has_magic(magic))
		reader->decode = pcap_decode_header;
	else if (pcapng_has_magic(magic))
		reader->decode = pcapng_decode;
	else
		return false;
	return true;
}

static void read_link_headers(struct capture_reader *reader)
{
	const uint32_t count = reader->count;

	reader->count = 0;
	for (uint32_t i = 0; i < count; i++)
		if (link_headers_read(&reader->frames[i], &reader->types[i], &reader->points[i],
				      &reader->interface_names))
			reader_keep_frame(reader, i);
}

bool reader_read_batch(struct capture_reader *reader)
{
	reader->count = 0;
	while (!reader->count && reader->state == INPUT_OPEN) {
		reader->decode(reader);
		if (reader->has_metadata)
			read_link_headers(reader);
	}
	return reader->count;
}

static int report_unknown_format(const struct capture_input *input, const char *name,
				 struct trumpet_error *error)
{
	const size_t size = window_size(input->window);

	if (input->state == INPUT_DAMAGED)
		return error_set(error, EIO, "%s: %s", name, input->cause);
	if (!size && input->state == INPUT_ENDED)
		return error_set(error, EILSEQ, "%s is empty", name);
	if (!size)
		return error_set(error, EILSEQ, "%s is cut off before any of it can be read", name);
	return error_set(error, EILSEQ, "%s is not a pcap, pcapng or ERF capture", name);
}

static int find_format(struct capture_reader *reader, const char *name, struct trumpet_error *error)
{
	struct capture_input *input = &reader->input;

	if (!input_ensure(input, MAGIC_SIZE))
		return report_unknown_format(input, name, error);
	if (reader_detect_format(reader))
		return 0;

	const int rc = input_start_decompressing(input, error);

	if (rc || (input_ensure(input, MAGIC_SIZE) && reader_detect_format(reader)))
		return rc;
	if (!erf_probe(input))
		return report_unknown_format(input, name, error);
	reader->decode = erf_decode;
	return 0;
}

int reader_open(const char *path, const struct capture_options *options,
		struct capture_reader **opened, struct trumpet_error *error)
{
	struct capture_reader *reader = calloc(1, sizeof(*reader));

	if (!reader)
		return error_no_memory(error);

	const int rc = input_open(&reader->input, path, options, error)
			       ?: find_format(reader, capture_get_display_name(path), error);

	if (rc)
		reader_close(reader);
	else
		*opened = reader;
	return rc;
}

void reader_close(struct capture_reader *reader)
{
	if (!reader)
		return;
	input_close(&reader->input);
	VECTOR_FREE(&reader->interfaces);
	interface_names_free(&reader->interface_names);
	free(reader);
}
