/*
 * A sliding window over the bytes of a file or pipe, decompressed if necessary. It belongs to one
 * capture_reader.
 *
 * It reads into a buffer that stays in the processor's cache. Mapping the file is no faster, and
 * would raise SIGBUS when a rotating tcpdump truncates it.
 */
#pragma once

#include "app/capture/capture.h"
#include "app/capture/decompress.h"

struct byte_window {
	uint8_t *start, *end;
};

static inline size_t window_size(struct byte_window window)
{
	return (size_t)(window.end - window.start);
}

enum input_state { INPUT_OPEN, INPUT_ENDED, INPUT_TRUNCATED, INPUT_DAMAGED };

struct capture_input {
	struct byte_window window; /* the reader advances `start` over what it has decoded */
	enum input_state state;
	char cause[160];    /* of INPUT_DAMAGED */
	bool can_reopen;    /* a regular file other than standard input */
	uint64_t file_size; /* 0 for a pipe */
	uint64_t file_bytes_read;
	struct decompressor *decompressor; /* NULL for plain bytes */

	const struct capture_options *options;
	int fd;
	uint8_t *buffer;
	size_t capacity;
	uint64_t buffer_offset;
	enum input_state
		file_state; /* of the descriptor; a decompressor may have output after it ends */
};

/* "-" is standard input. Call input_close even after a failure. */
int input_open(struct capture_input *input, const char *path, const struct capture_options *options,
	       struct trumpet_error *error);
void input_close(struct capture_input *input);
/* Passes the window, which must not have moved yet, and all later bytes to a decompressor. */
int input_start_decompressing(struct capture_input *input, struct trumpet_error *error);

/* Grows the window to at least `size` bytes, which may move it. On false, `state` has the cause. */
bool input_ensure(struct capture_input *input, size_t size);
/* Discards `size` bytes, without buffering them all. */
bool input_skip(struct capture_input *input, uint64_t size);
/* Returns the offset of the window's start in the decompressed data. */
uint64_t input_get_offset(const struct capture_input *input);
