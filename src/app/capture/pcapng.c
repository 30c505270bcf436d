#include "app/capture/reader.h"
#include "packet/pcapng_format.h"

constexpr uint64_t MAX_TIME_NS = UINT64_C(1) << 63;

/* A block is a header (type and size), a body and a trailer (size). Each _BODY is a fixed part. */
enum {
	HEADER_SIZE = 8,
	TRAILER_SIZE = 4,
	SECTION_BODY = 16,
	INTERFACE_BODY = 8,
	PACKET_BODY = 20,
	SIMPLE_BODY = 4
};

bool pcapng_has_magic(const uint8_t *bytes)
{
	return load_file32(bytes, false) == BLOCK_SECTION;
}

static bool read_section(struct capture_reader *reader, const uint8_t *body)
{
	const unsigned major = load_file16(body + 4, reader->is_swapped);

	if (major != 1)
		return reader_set_damaged(reader, "pcapng version %u.%u is unknown", major,
					  load_file16(body + 6, reader->is_swapped));
	reader->interfaces.count = 0;
	return true;
}

static bool set_resolution(struct capture_reader *reader, struct capture_interface *interface,
			   uint8_t code)
{
	const unsigned base = code & 0x80 ? 2 : 10;
	u128 ticks = 1;

	for (unsigned power = code & 0x7f; power--;) {
		ticks *= base;
		if (ticks > UINT64_MAX)
			return reader_set_damaged(reader,
						  "an interface's clock is impossibly fine: its "
						  "resolution code is %#x",
						  code);
	}
	interface->ticks_per_second = (uint64_t)ticks;
	interface->ns_per_tick = NS_PER_S % ticks ? 0 : (uint64_t)(NS_PER_S / ticks);
	return true;
}

static bool read_interface(struct capture_reader *reader, const uint8_t *body, size_t size)
{
	const bool is_swapped = reader->is_swapped;
	struct capture_interface *interface = reader_add_interface(
		reader, load_file16(body, is_swapped), load_file32(body + 4, is_swapped));

	for (size_t offset = INTERFACE_BODY; interface && offset + 4 <= size;) {
		const unsigned code = load_file16(body + offset, is_swapped);
		const size_t length = load_file16(body + offset + 2, is_swapped);
		const uint8_t *value = body + offset + 4;

		if (code == OPTION_END)
			break;
		if (length > size - offset - 4)
			return reader_set_damaged(
				reader,
				"an interface's option overruns its block: option %u has %zu bytes",
				code, length);
		if (code == OPTION_TIME_RESOLUTION && length == 1 &&
		    !set_resolution(reader, interface, *value))
			return false;
		if (code == OPTION_INTERFACE_NAME)
			interface->name_id =
				interface_names_get_id(&reader->interface_names, value, length);
		if (code == OPTION_TIME_OFFSET && length == 8)
			interface->offset_seconds = (int64_t)load_file64(value, is_swapped);
		offset += 4 + (length + 3) / 4 * 4;
	}
	return interface;
}

static ALWAYS_INLINE const struct capture_interface *find_interface(struct capture_reader *reader,
								    uint32_t number)
{
	if (LIKELY(number < reader->interfaces.count))
		return &reader->interfaces.items[number];
	reader_set_damaged(reader, "a packet is from interface %u, which was not described",
			   number);
	return NULL;
}

static ALWAYS_INLINE void add_frame(struct capture_reader *reader,
				    const struct capture_interface *interface, const uint8_t *data,
				    uint32_t captured, uint32_t length)
{
	reader->types[reader->count] = interface->type;
	reader->points[reader->count] = (struct observation_point){0};
	reader->frames[reader->count++] = (struct trumpet_frame){.data = data,
								 .time_ns = reader->previous_ns,
								 .captured = captured,
								 .length = length,
								 .link = interface->link,
								 .flags = TRUMPET_HAS_INTERFACE,
								 .interface = interface->name_id};
}

/* Sets the observation point of the last frame, from its block's `size` bytes of `options`. */
static void read_point(struct capture_reader *reader, uint32_t interface_number,
		       const uint8_t *options, size_t size)
{
	enum { DIRECTION_MASK = 3, INBOUND = 1, OUTBOUND = 2 };
	struct observation_point *point = &reader->points[reader->count - 1];

	point->interface = interface_number;
	for (size_t offset = 0; offset + 8 <= size;
	     offset += 4 + (load_file16(options + offset + 2, reader->is_swapped) + 3) / 4 * 4) {
		if (load_file16(options + offset, reader->is_swapped) != OPTION_PACKET_FLAGS)
			continue;

		const uint32_t bits =
			load_file32(options + offset + 4, reader->is_swapped) & DIRECTION_MASK;

		point->direction = bits == INBOUND    ? DIRECTION_INGRESS
				   : bits == OUTBOUND ? DIRECTION_EGRESS
						      : DIRECTION_UNKNOWN;
		frame_set_direction(&reader->frames[reader->count - 1], point->direction);
	}
}

static ALWAYS_INLINE bool read_packet(struct capture_reader *reader, uint32_t interface_number,
				      const uint8_t *body, size_t size, bool is_swapped)
{
	const struct capture_interface *interface = find_interface(reader, interface_number);
	const uint64_t ticks = (uint64_t)load_file32(body + 4, is_swapped) << 32 |
			       load_file32(body + 8, is_swapped);
	const uint32_t captured = load_file32(body + 12, is_swapped);

	if (!interface)
		return false;
	if (UNLIKELY(captured > size - PACKET_BODY))
		return reader_set_damaged(reader, "a packet of %u bytes overruns its block",
					  captured);

	u128 time_ns = LIKELY(interface->ns_per_tick)
			       ? (u128)ticks * interface->ns_per_tick
			       : (u128)ticks * NS_PER_S / interface->ticks_per_second;

	if (UNLIKELY(interface->offset_seconds))
		time_ns += (u128)((__int128)interface->offset_seconds * NS_PER_S);
	if (UNLIKELY(time_ns >= MAX_TIME_NS))
		return reader_set_damaged(reader, "a packet's time is before 1970 or after 2262");

	/* Simple packets have no time. Those at the start take this one, in place of 1970. */
	if (UNLIKELY(!reader->has_timestamp)) {
		for (uint32_t i = 0; i < reader->count; i++)
			reader->frames[i].time_ns = (uint64_t)time_ns;
		reader->has_timestamp = true;
	}
	reader->previous_ns = (uint64_t)time_ns;
	add_frame(reader, interface, body + PACKET_BODY, captured,
		  load_file32(body + 16, is_swapped));

	const size_t options = PACKET_BODY + (captured + 3) / 4 * 4;

	if (reader->has_points || size > options)
		read_point(reader, interface_number, body + options, size - options);
	return true;
}

static bool read_simple_packet(struct capture_reader *reader, const uint8_t *body, size_t size)
{
	const struct capture_interface *interface = find_interface(reader, 0);
	const uint32_t length = load_file32(body, reader->is_swapped);

	if (!interface)
		return false;

	const size_t limit = interface->snap_length ? interface->snap_length : length;

	add_frame(reader, interface, body + SIMPLE_BODY,
		  (uint32_t)min_u64(min_u64(length, limit), size - SIMPLE_BODY), length);
	return true;
}

/* Returns 0 for a block type that the reader skips. */
static size_t get_min_body_size(uint32_t type)
{
	static const uint8_t sizes[] = {[BLOCK_INTERFACE] = INTERFACE_BODY,
					[BLOCK_OLD_PACKET] = PACKET_BODY,
					[BLOCK_SIMPLE_PACKET] = SIMPLE_BODY,
					[BLOCK_PACKET] = PACKET_BODY};

	return type == BLOCK_SECTION ? SECTION_BODY : type < ARRAY_SIZE(sizes) ? sizes[type] : 0;
}

static bool read_body(struct capture_reader *reader, uint32_t type, const uint8_t *body,
		      size_t size)
{
	const bool is_swapped = reader->is_swapped;

	switch (type) {
	case BLOCK_SECTION:
		return read_section(reader, body);
	case BLOCK_INTERFACE:
		return read_interface(reader, body, size);
	case BLOCK_PACKET:
		return read_packet(reader, load_file32(body, is_swapped), body, size, is_swapped);
	case BLOCK_OLD_PACKET:
		return read_packet(reader, load_file16(body, is_swapped), body, size, is_swapped);
	case BLOCK_SIMPLE_PACKET:
		return read_simple_packet(reader, body, size);
	default:
		return true;
	}
}

/* Name resolution and secrets blocks can have any size, so they are skipped without buffering. */
static bool skip_large_block(struct capture_reader *reader, uint32_t size)
{
	struct capture_input *input = &reader->input;
	const uint64_t start = input_get_offset(input);

	if (reader->count)
		return false;
	if (!input_skip(input, size - TRAILER_SIZE) || !input_ensure(input, TRAILER_SIZE)) {
		reader_end_input(reader, start);
		return false;
	}
	if (load_file32(input->window.start, reader->is_swapped) != size) {
		reader_set_damaged(reader, "a block's two sizes differ");
		reader->fault_offset = start;
		return false;
	}
	input->window.start += TRAILER_SIZE;
	return true;
}

/* Decodes one block of any type. Returns false if the batch must end. */
static bool read_block(struct capture_reader *reader)
{
	struct byte_window *window = &reader->input.window;

	if (!reader_ensure(reader, HEADER_SIZE + TRAILER_SIZE))
		return false;
	if (pcapng_has_magic(window->start)) {
		reader->is_swapped =
			load_file32(window->start + HEADER_SIZE, false) != BYTE_ORDER_MAGIC;
		if (load_file32(window->start + HEADER_SIZE, reader->is_swapped) !=
		    BYTE_ORDER_MAGIC)
			return reader_set_damaged(reader, "a section has no byte order mark");
	} else if (reader_detect_format(reader)) {
		return false;
	}

	const uint32_t type = load_file32(window->start, reader->is_swapped);
	const uint32_t size = load_file32(window->start + 4, reader->is_swapped);
	const size_t min_size = get_min_body_size(type);

	if (size % 4 || size < HEADER_SIZE + min_size + TRAILER_SIZE ||
	    (min_size && size > MAX_RECORD_SIZE))
		return reader_set_damaged(reader, "a block claims to be of %u bytes", size);
	if (!min_size && size > DEFAULT_MAX_CAPLEN)
		return skip_large_block(reader, size);
	if (!reader_ensure(reader, size))
		return false;
	if (load_file32(window->start + size - TRAILER_SIZE, reader->is_swapped) != size)
		return reader_set_damaged(reader, "a block's two sizes differ");
	if (!read_body(reader, type, window->start + HEADER_SIZE,
		       size - HEADER_SIZE - TRAILER_SIZE))
		return false;
	window->start += size;
	return true;
}

/* Decodes packet blocks while they are complete in the window and well formed. */
static ALWAYS_INLINE void decode_fast_path(struct capture_reader *reader, bool is_swapped)
{
	struct byte_window *window = &reader->input.window;

	while (reader->count < READER_BATCH_SIZE &&
	       window_size(*window) >= HEADER_SIZE + PACKET_BODY + TRAILER_SIZE) {
		uint8_t *block = window->start;
		const uint32_t size = load_file32(block + 4, is_swapped);

		if (UNLIKELY(load_file32(block, is_swapped) != BLOCK_PACKET || size % 4 ||
			     size < HEADER_SIZE + PACKET_BODY + TRAILER_SIZE ||
			     size > window_size(*window) ||
			     load_file32(block + size - TRAILER_SIZE, is_swapped) != size) ||
		    !read_packet(reader, load_file32(block + HEADER_SIZE, is_swapped),
				 block + HEADER_SIZE, size - HEADER_SIZE - TRAILER_SIZE,
				 is_swapped))
			return;
		window->start = block + size;
	}
}

void pcapng_decode(struct capture_reader *reader)
{
	while (reader->count < READER_BATCH_SIZE && reader->state == INPUT_OPEN &&
	       read_block(reader)) {
		if (reader->is_swapped)
			decode_fast_path(reader, true);
		else
			decode_fast_path(reader, false);
	}
}
