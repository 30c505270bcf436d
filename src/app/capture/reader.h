/*
 * Decodes one capture file into batches of frames, which point into the input's window.
 *
 * pcap.c and pcapng.c follow draft-ietf-opsawg-pcap and draft-ietf-opsawg-pcapng. A file may hold
 * several captures of either format end to end, as `cat` makes them.
 */
#pragma once

#include <string.h>

#include "app/capture/input.h"
#include "app/capture/link_headers.h"
#include "packet/packet.h"
#include "util/vector.h"

enum {
	READER_BATCH_SIZE = 256,
	DEFAULT_MAX_CAPLEN = 262144, /* unless the file's snap length is larger */
	MAX_RECORD_SIZE = 16 << 20,
	MAX_INTERFACES = 65536,
};

struct capture_interface {
	struct link_type type;
	uint8_t link;	  /* a trumpet_link */
	uint16_t name_id; /* from `interface_names`, or 0 */
	uint32_t snap_length;
	uint64_t ticks_per_second;
	uint64_t ns_per_tick; /* 0 if a tick is not an integer number of ns */
	int64_t offset_seconds;
};

struct capture_reader {
	struct trumpet_frame frames[READER_BATCH_SIZE];
	struct link_type types[READER_BATCH_SIZE];
	struct observation_point points[READER_BATCH_SIZE]; /* if `has_points` */
	uint32_t count;
	bool has_metadata; /* some interface's frames need link_headers_read */
	bool has_points;   /* the file may hold a packet at several points */

	/* INPUT_OPEN until the last frame has been decoded. The next two describe a fault. */
	enum input_state state;
	uint64_t fault_offset;
	char cause[160];

	struct capture_input input;
	/* adds frames, or sets `state` or `decode` */
	void (*decode)(struct capture_reader *reader);
	bool is_swapped;
	VECTOR(struct capture_interface) interfaces; /* pcap has one */
	struct interface_names interface_names;
	uint64_t previous_ns;	     /* of the last frame; 0 before any */
	bool has_timestamp;	     /* pcapng: a packet has had a time */
	uint32_t record_header_size; /* pcap */
	uint32_t minor_version;	     /* pcap */
};

/* Fails unless the file begins as a capture does. The options must outlive the reader. */
int reader_open(const char *path, const struct capture_options *options,
		struct capture_reader **opened, struct trumpet_error *error);
void reader_close(struct capture_reader *reader);
/* Replaces the batch. Returns false, with an empty batch, once the state is not INPUT_OPEN. */
bool reader_read_batch(struct capture_reader *reader);

/* For a loop that removes frames, after it has set `count` to 0: appends the frame at `index`. */
static inline void reader_keep_frame(struct capture_reader *reader, uint32_t index)
{
	reader->frames[reader->count] = reader->frames[index];
	reader->types[reader->count] = reader->types[index];
	reader->points[reader->count++] = reader->points[index];
}

/* For the format decoders */

bool pcap_has_magic(const uint8_t *bytes);
void pcap_decode_header(struct capture_reader *reader);
bool pcapng_has_magic(const uint8_t *bytes);
void pcapng_decode(struct capture_reader *reader);
bool erf_probe(struct capture_input *input);
void erf_decode(struct capture_reader *reader);

/* If a pcap or pcapng header starts at the window, selects its decoder and returns true. */
bool reader_detect_format(struct capture_reader *reader);
/*
 * Makes the window hold `size` bytes of the current record. On false the decoder must return: the
 * file has ended, or the batch must be consumed before the window can move.
 */
bool reader_ensure(struct capture_reader *reader, size_t size);
/* Ends the file with the state of its input, in the record that begins at `offset`. */
void reader_end_input(struct capture_reader *reader, uint64_t offset);
/* Ends the file at the window's start, with a formatted cause. Returns false. */
bool reader_set_damaged(struct capture_reader *reader, const char *format, ...) PRINTF_LIKE(2, 3);
/* Adds an interface with microsecond ticks. On failure, sets INPUT_DAMAGED and returns NULL. */
struct capture_interface *reader_add_interface(struct capture_reader *reader, uint16_t type,
					       uint32_t snap_length);

static inline uint16_t load_file16(const uint8_t *bytes, bool is_swapped)
{
	return is_swapped ? __builtin_bswap16(load_raw16(bytes)) : load_raw16(bytes);
}

static inline uint32_t load_file32(const uint8_t *bytes, bool is_swapped)
{
	return is_swapped ? __builtin_bswap32(load_raw32(bytes)) : load_raw32(bytes);
}

static inline uint64_t load_file64(const uint8_t *bytes, bool is_swapped)
{
	return is_swapped ? __builtin_bswap64(load_raw64(bytes)) : load_raw64(bytes);
}
