#include "app/capture/reader.h"

#define MAGIC_MICROSECONDS UINT32_C(0xa1b2c3d4)
#define MAGIC_NANOSECONDS UINT32_C(0xa1b23c4d)
#define MAGIC_EXTENDED UINT32_C(0xa1b2cd34) /* a patched tcpdump's, with longer record headers */
constexpr uint64_t NS_PER_DAY = 86400 * NS_PER_S;

enum { FILE_HEADER_SIZE = 24, RECORD_HEADER_SIZE = 16, EXTENDED_HEADER_SIZE = 24 };

struct pcap_record {
	uint64_t time_ns, fraction_ns;
	uint32_t captured, length;
};

static bool is_magic(uint32_t word)
{
	return word == MAGIC_MICROSECONDS || word == MAGIC_NANOSECONDS || word == MAGIC_EXTENDED;
}

bool pcap_has_magic(const uint8_t *bytes)
{
	return is_magic(load_file32(bytes, false)) || is_magic(load_file32(bytes, true));
}

static ALWAYS_INLINE struct pcap_record load_record(const uint8_t *header, uint64_t ns_per_tick,
						    bool is_swapped)
{
	const uint64_t fraction_ns = load_file32(header + 4, is_swapped) * ns_per_tick;

	return (struct pcap_record){load_file32(header, is_swapped) * NS_PER_S + fraction_ns,
				    fraction_ns, load_file32(header + 8, is_swapped),
				    load_file32(header + 12, is_swapped)};
}

/* Stores each member directly: copying a temporary struct would stall on store forwarding. */
static ALWAYS_INLINE void store_frame(struct trumpet_frame *frame, struct pcap_record record,
				      const uint8_t *data, uint8_t link)
{
	frame->data = data;
	frame->time_ns = record.time_ns;
	frame->captured = record.captured;
	frame->length = record.length;
	frame->vlan = frame->flags = 0;
	frame->link = link;
}

/* Decodes records while they are complete in the window and need no special handling. */
static ALWAYS_INLINE void decode_fast_path(struct capture_reader *reader, bool is_swapped)
{
	const struct capture_interface interface = reader->interfaces.items[0];
	const size_t header_size = reader->record_header_size;
	struct byte_window window = reader->input.window;
	uint32_t count = 0;

	for (; count < READER_BATCH_SIZE && window_size(window) >= header_size; count++) {
		const struct pcap_record record =
			load_record(window.start, interface.ns_per_tick, is_swapped);

		if (UNLIKELY(record.captured - 1 >= DEFAULT_MAX_CAPLEN ||
			     record.captured > record.length || record.fraction_ns >= NS_PER_S ||
			     record.captured > window_size(window) - header_size))
			break;
		store_frame(&reader->frames[count], record, window.start + header_size,
			    interface.link);
		window.start += header_size + record.captured;
	}
	reader->input.window.start = window.start;
	reader->count = count;
}

/* The format has no checksum, so damage shows only as an implausible record header. */
static bool check_record(struct capture_reader *reader, struct pcap_record record)
{
	const uint32_t snap_length = reader->interfaces.items[0].snap_length;
	const uint64_t previous_ns = reader->previous_ns;
	const uint64_t jump_ns =
		max_u64(record.time_ns, previous_ns) - min_u64(record.time_ns, previous_ns);

	if (record.captured > max_u64(DEFAULT_MAX_CAPLEN, min_u64(snap_length, MAX_RECORD_SIZE)))
		return reader_set_damaged(reader, "a packet claims to hold %u bytes",
					  record.captured);
	if (!record.captured && !record.length && !record.time_ns)
		return reader_set_damaged(reader, "zeros stand in place of a packet");
	/* Some writers get the fraction wrong, but they keep the seconds right. */
	if (record.fraction_ns >= NS_PER_S && previous_ns && jump_ns > NS_PER_DAY)
		return reader_set_damaged(reader, "a packet has an impossible timestamp");
	return true;
}

/* Decodes one record, refilling the window if necessary, or detects a concatenated capture. */
static void decode_slow_path(struct capture_reader *reader)
{
	const struct capture_interface *interface = &reader->interfaces.items[0];
	const size_t header_size = reader->record_header_size;
	struct byte_window *window = &reader->input.window;

	if (!reader_ensure(reader, header_size))
		return;

	struct pcap_record record =
		load_record(window->start, interface->ns_per_tick, reader->is_swapped);
	const uint32_t first = record.captured, second = record.length;

	if ((!first || first > DEFAULT_MAX_CAPLEN) && reader_detect_format(reader))
		return;
	/* Before version 2.4 the two lengths came in either order. */
	if (reader->minor_version < 4 && first > second) {
		record.captured = second;
		record.length = first;
	}
	if (!check_record(reader, record) || !reader_ensure(reader, header_size + record.captured))
		return;
	store_frame(&reader->frames[0], record, window->start + header_size, interface->link);
	reader->count = 1;
	window->start += header_size + record.captured;
}

static void decode_records(struct capture_reader *reader)
{
	const struct link_type type = reader->interfaces.items[0].type;

	if (reader->is_swapped)
		decode_fast_path(reader, true);
	else
		decode_fast_path(reader, false);
	if (!reader->count)
		decode_slow_path(reader);
	for (uint32_t i = 0, count = reader->count; i < count; i++)
		reader->types[i] = type;
	if (reader->has_points)
		memset(reader->points, 0, reader->count * sizeof(*reader->points));
	if (reader->count)
		reader->previous_ns = reader->frames[reader->count - 1].time_ns;
}

void pcap_decode_header(struct capture_reader *reader)
{
	if (!reader_ensure(reader, FILE_HEADER_SIZE))
		return;

	const uint8_t *header = reader->input.window.start;
	const bool is_swapped = !is_magic(load_file32(header, false));
	const uint32_t magic = load_file32(header, is_swapped);
	const unsigned major = load_file16(header + 4, is_swapped),
		       minor = load_file16(header + 6, is_swapped);

	if (major != 2) {
		reader_set_damaged(reader, "pcap version %u.%u is unknown", major, minor);
		return;
	}
	reader->is_swapped = is_swapped;
	reader->minor_version = minor;
	reader->record_header_size =
		magic == MAGIC_EXTENDED ? EXTENDED_HEADER_SIZE : RECORD_HEADER_SIZE;
	reader->interfaces.count = 0;

	/* The upper half of the link type describes the frame check sequence. */
	struct capture_interface *interface =
		reader_add_interface(reader, (uint16_t)load_file32(header + 20, is_swapped),
				     load_file32(header + 16, is_swapped));

	if (interface && magic == MAGIC_NANOSECONDS)
		interface->ns_per_tick = 1;
	reader->input.window.start += FILE_HEADER_SIZE;
	reader->decode = decode_records;
}
