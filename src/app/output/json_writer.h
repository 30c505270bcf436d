/*
 * Streams JSON into a buffer, without building a tree. The caller appends the outermost opening
 * bracket and every closing one; each function appends a member or an element, and any comma before
 * it. `name` is not escaped, and is NULL for an array element. The buffer is the only state.
 */
#pragma once

#include "util/buffer.h"

/* Starts a member, whose value the caller appends. Inlining makes the name's length a constant. */
static ALWAYS_INLINE void jsonw_put_name(struct buffer *out, const char *name)
{
	const char last = out->bytes.count ? out->bytes.items[out->bytes.count - 1] : '{';

	if (last != '{' && last != '[')
		buffer_puts(out, ",");
	if (name) {
		buffer_puts(out, "\"");
		buffer_puts(out, name);
		buffer_puts(out, "\":");
	}
}

/* `json` is an encoded value, or the opening bracket of one. */
static ALWAYS_INLINE void jsonw_put_raw(struct buffer *out, const char *name, const char *json)
{
	jsonw_put_name(out, name);
	buffer_puts(out, json);
}

static ALWAYS_INLINE void jsonw_put_bool(struct buffer *out, const char *name, bool value)
{
	jsonw_put_raw(out, name, value ? "true" : "false");
}

/* A NULL `value` is written as null. */
static ALWAYS_INLINE void jsonw_put_string(struct buffer *out, const char *name, const char *value)
{
	jsonw_put_name(out, name);
	value ? buffer_put_json(out, value) : buffer_puts(out, "null");
}

static ALWAYS_INLINE void jsonw_put_uint(struct buffer *out, const char *name, uint64_t value)
{
	jsonw_put_name(out, name);
	buffer_put_uint(out, value);
}

static ALWAYS_INLINE void jsonw_put_double(struct buffer *out, const char *name, double value)
{
	jsonw_put_name(out, name);
	buffer_put_double(out, value);
}

static ALWAYS_INLINE void jsonw_put_time(struct buffer *out, const char *name, uint64_t time_ns)
{
	jsonw_put_raw(out, name, "\"");
	buffer_put_time(out, time_ns);
	buffer_puts(out, "\"");
}
