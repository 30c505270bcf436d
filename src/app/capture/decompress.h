/*
 * Decompresses gzip, zstd, xz, bzip2 or lz4 with libarchive, which recognises the format and passes
 * any other bytes through. Members or frames may be concatenated.
 *
 * libarchive returns output in blocks, of 64 KiB for gzip, and discards the block in which it finds
 * truncation or damage. One thread at a time may use a decompressor.
 */
#pragma once

#include <sys/types.h>

#include "util/util.h"

struct decompressor;

/* Reads up to `size` compressed bytes into `buffer`. Returns their count, or 0 at the end. */
typedef size_t raw_read_fn(void *user, uint8_t *buffer, size_t size);

/* `head` is the input that was already read, and is copied. NULL when memory runs out. */
struct decompressor *decompressor_new(const uint8_t *head, size_t head_size, raw_read_fn *read_raw,
				      void *user);
void decompressor_free(struct decompressor *decompressor);

/* Returns the number of bytes that it put in `buffer`, 0 at the end, or -1 after an error. */
ssize_t decompressor_read(struct decompressor *decompressor, uint8_t *buffer, size_t size);
/* After an error: whether the decompressor needed more data than there was. */
bool decompressor_is_truncated(const struct decompressor *decompressor);
const char *decompressor_get_error(struct decompressor *decompressor);
/* False if it passes the bytes through. */
bool decompressor_is_compressed(struct decompressor *decompressor);
