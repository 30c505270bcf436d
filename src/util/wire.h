/*
 * The primitives of the wire and stored formats. A varint is unsigned LEB128: 7 bits a byte, lowest
 * first, with the top bit set if another byte follows. A buffer or reader records a failure, so
 * that a caller need check only once. A reader borrows its bytes. One thread at a time uses each.
 */
#pragma once

#include "util/buffer.h"

enum { MAX_VARINT_BYTES = 10 };

/* Returns the end of what it wrote. */
static inline uint8_t *wire_store_varint(uint8_t *out, uint64_t value)
{
	for (; value >= 0x80; value >>= 7)
		*out++ = (uint8_t)value | 0x80;
	*out++ = (uint8_t)value;
	return out;
}

static inline void wire_put_varint(struct buffer *out, uint64_t value)
{
	uint8_t *end = (uint8_t *)buffer_reserve(out, MAX_VARINT_BYTES);

	if (end)
		out->bytes.count += wire_store_varint(end, value) - end;
}

static inline void wire_put_block(struct buffer *out, const void *bytes, size_t size)
{
	wire_put_varint(out, size);
	buffer_append(out, bytes, size);
}

/* After a failure no bytes remain, and every read returns 0. */
struct wire_reader {
	const uint8_t *next, *end;
	bool failed;
};

static inline struct wire_reader wire_reader_init(const void *bytes, size_t size)
{
	return (struct wire_reader){.next = bytes, .end = (const uint8_t *)bytes + size};
}

static inline size_t wire_remaining(const struct wire_reader *in)
{
	return in->end - in->next;
}

static inline void wire_fail(struct wire_reader *in)
{
	in->next = in->end;
	in->failed = true;
}

static inline uint64_t wire_get_varint(struct wire_reader *in)
{
	uint64_t value = 0;

	if (LIKELY(in->next < in->end) && *in->next < 0x80)
		return *in->next++;
	for (unsigned shift = 0; shift < 64 && in->next < in->end; shift += 7) {
		const uint8_t byte = *in->next++;
		value |= (uint64_t)(byte & 0x7f) << shift;
		if (byte < 0x80)
			return value;
	}
	wire_fail(in);
	return 0;
}

/* Fails the reader if the varint exceeds `max`. */
static inline uint64_t wire_get_bounded(struct wire_reader *in, uint64_t max)
{
	const uint64_t value = wire_get_varint(in);

	if (value <= max)
		return value;
	wire_fail(in);
	return 0;
}

/* Reads what wire_put_block wrote. The result is empty and failed if `in` is too short. */
static inline struct wire_reader wire_get_block(struct wire_reader *in)
{
	const uint64_t size = wire_get_varint(in);
	struct wire_reader block = {.next = in->next, .end = in->next, .failed = true};

	if (in->failed || size > wire_remaining(in)) {
		wire_fail(in);
		return block;
	}
	in->next += size;
	return wire_reader_init(block.next, size);
}

/* With its bytes reversed, a double that has few significant bits is a short varint. */
static inline void wire_put_double(struct buffer *out, double value)
{
	uint64_t bits;

	memcpy(&bits, &value, sizeof(bits));
	wire_put_varint(out, __builtin_bswap64(bits));
}

static inline double wire_get_double(struct wire_reader *in)
{
	const uint64_t bits = __builtin_bswap64(wire_get_varint(in));
	double value;

	memcpy(&value, &bits, sizeof(value));
	return value;
}

/* The terminating zero is written too, so that a reader need not copy the string. */
static inline void wire_put_string(struct buffer *out, const char *string)
{
	wire_put_block(out, string, strlen(string) + 1);
}

/* Points into the reader's bytes. "" after a failure. */
static inline const char *wire_get_string(struct wire_reader *in)
{
	const struct wire_reader block = wire_get_block(in);

	if (wire_remaining(&block) && !block.end[-1])
		return (const char *)block.next;
	wire_fail(in);
	return "";
}

static inline uint64_t wire_get_time(struct wire_reader *in)
{
	return wire_get_bounded(in, NEVER);
}

/* Windows end on whole milliseconds, which are shorter to send. */
static inline void wire_put_window_end(struct buffer *out, uint64_t end_ns)
{
	wire_put_varint(out, end_ns / NS_PER_MS);
}

static inline uint64_t wire_get_window_end(struct wire_reader *in)
{
	return wire_get_bounded(in, NEVER / NS_PER_MS) * NS_PER_MS;
}
