/*
 * A growable byte buffer, and formatters that append numbers, times, addresses and strings to it.
 * They avoid printf, to write millions of lines a second. The caller owns the memory and frees it
 * with buffer_free. Not thread-safe. Appending costs amortised O(1) a byte.
 */
#pragma once

#include <stdarg.h>
#include <string.h>

#include "util/vector.h"

/* Zero-initialise. A failed allocation sets `failed`, which stays set until buffer_free. */
struct buffer {
	VECTOR(char) bytes; /* NUL-terminated only by buffer_cstr */
	bool failed;
};

void buffer_free(struct buffer *buffer);
/* The type of a local buffer that is freed when it goes out of scope. */
#define SCOPED_BUFFER CLEANUP(buffer_free) struct buffer

/* Returns the contents as a C string, valid until the next change; "" if `failed` is set. */
const char *buffer_cstr(struct buffer *buffer);
/* Blocks until the contents are written to `fd`. Returns 0 or a negative errno. */
int buffer_write(const struct buffer *buffer, int fd);
/*
 * Appends the file `path`, or standard input for NULL, and a terminator as buffer_cstr does. It
 * stops reading once it has more than `max_size` bytes. Fails with -ENOENT, -EIO or -ENOMEM.
 */
int buffer_read_file(struct buffer *out, const char *path, size_t max_size,
		     struct trumpet_error *error);

static inline void buffer_clear(struct buffer *buffer)
{
	buffer->bytes.count = 0;
}

/* Returns space for `size` more bytes, or NULL. The caller adds what it writes to bytes.count. */
static inline char *buffer_reserve(struct buffer *buffer, size_t size)
{
	if (LIKELY(VECTOR_RESERVE(&buffer->bytes, buffer->bytes.count + size + 1)))
		return &buffer->bytes.items[buffer->bytes.count];
	buffer->failed = true;
	return NULL;
}

static inline void buffer_append(struct buffer *out, const void *bytes, size_t size)
{
	char *tail = buffer_reserve(out, size);

	if (tail) {
		memcpy(tail, bytes, size);
		out->bytes.count += size;
	}
}

static inline void buffer_puts(struct buffer *out, const char *string)
{
	buffer_append(out, string, strlen(string));
}

void buffer_printf(struct buffer *out, const char *format, ...) PRINTF_LIKE(2, 3);
void buffer_vprintf(struct buffer *out, const char *format, va_list arguments) PRINTF_LIKE(2, 0);
void buffer_put_spaces(struct buffer *out, size_t count);

void buffer_put_uint(struct buffer *out, uint64_t value);
/* With thousands separators: 1,234,567. */
void buffer_put_count(struct buffer *out, uint64_t value);
/* Appends the shortest decimal that parses back to `value`, or `null` if it is not finite. */
void buffer_put_double(struct buffer *out, double value);
/* Rounds the fraction to `digits` significant digits in all. The integer part is kept. */
void buffer_put_rounded(struct buffer *out, double value, int digits);
/* RFC 3339, in UTC: 2023-11-14T22:13:20.010Z. */
void buffer_put_time(struct buffer *out, uint64_t time_ns);
/* In the largest unit that fits: 250us, 10ms, 1.5s, 3min, 2h. */
void buffer_put_duration(struct buffer *out, uint64_t duration_ns);
/* `address` is in network byte order. "/length" is omitted for a host address. */
void buffer_put_prefix(struct buffer *out, unsigned ip_version, const uint8_t *address,
		       unsigned length);

/* Appends a quoted JSON string. Invalid UTF-8 becomes U+FFFD. */
void buffer_put_json(struct buffer *out, const char *string);
/* Escapes control characters and invalid UTF-8 as \xNN, for a terminal. */
void buffer_put_escaped(struct buffer *out, const char *string);
bool text_is_utf8(const char *text);

struct short_text {
	char chars[40];
};

struct short_text short_text_format(void (*put)(struct buffer *out, uint64_t value),
				    uint64_t value);

/* Strings for "%s", which are valid until the end of the full expression. */
#define COUNT_TEXT(value) (short_text_format(buffer_put_count, value).chars)
#define UINT_TEXT(value) (short_text_format(buffer_put_uint, value).chars)
#define TIME_TEXT(time_ns) (short_text_format(buffer_put_time, time_ns).chars)
#define DURATION_TEXT(duration_ns) (short_text_format(buffer_put_duration, duration_ns).chars)
#define PLURAL_SUFFIX(count) ((count) == 1 ? "" : "s")
