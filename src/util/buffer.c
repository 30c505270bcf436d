#include "util/buffer.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

void buffer_free(struct buffer *buffer)
{
	VECTOR_FREE(&buffer->bytes);
	buffer->failed = false;
}

const char *buffer_cstr(struct buffer *buffer)
{
	char *end = buffer_reserve(buffer, 0);

	if (buffer->failed)
		return "";
	*end = '\0';
	return buffer->bytes.items;
}

int buffer_write(const struct buffer *buffer, int fd)
{
	for (size_t offset = 0; offset < buffer->bytes.count;) {
		const ssize_t size =
			write(fd, buffer->bytes.items + offset, buffer->bytes.count - offset);

		if (size >= 0)
			offset += (size_t)size;
		else if (errno == EAGAIN) /* another process set O_NONBLOCK */
			poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
		else if (errno != EINTR)
			return -errno;
	}
	return 0;
}

int buffer_read_file(struct buffer *out, const char *path, size_t max_size,
		     struct trumpet_error *error)
{
	enum { READ_SIZE = 64 << 10 };
	const int fd = path ? open(path, O_RDONLY | O_CLOEXEC) : STDIN_FILENO;
	ssize_t size = 1;

	if (fd < 0)
		return error_set(error, errno == ENOENT ? ENOENT : EIO, "cannot open %s: %m", path);
	for (char *tail;
	     size > 0 && out->bytes.count <= max_size && (tail = buffer_reserve(out, READ_SIZE));) {
		size = TEMP_FAILURE_RETRY(read(fd, tail, READ_SIZE));
		out->bytes.count += size > 0 ? (size_t)size : 0;
	}
	const int rc =
		size < 0 ? error_set(error, EIO, "cannot read %s: %m", path ?: "standard input")
			 : 0;

	if (path)
		close(fd);
	buffer_cstr(out);
	return out->failed ? error_no_memory(error) : rc;
}

void buffer_vprintf(struct buffer *out, const char *format, va_list arguments)
{
	char *formatted;
	const int size = vasprintf(&formatted, format, arguments);

	if (size < 0) {
		out->failed = true;
		return;
	}
	buffer_append(out, formatted, (size_t)size);
	free(formatted);
}

void buffer_printf(struct buffer *out, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	buffer_vprintf(out, format, arguments);
	va_end(arguments);
}

void buffer_put_spaces(struct buffer *out, size_t count)
{
	char *tail = buffer_reserve(out, count);

	if (tail) {
		memset(tail, ' ', count);
		out->bytes.count += count;
	}
}

static void put_digits(char *out, unsigned value, int count)
{
	for (; count--; value /= 10)
		out[count] = (char)('0' + value % 10);
}

void buffer_put_time(struct buffer *out, uint64_t time_ns)
{
	/* Callers pass nearly sorted times, so the date and minute are cached. */
	static thread_local char cached[sizeof("2023-11-14T22:13:20.010Z")];
	static thread_local time_t cached_minute = -1;
	const time_t minute = (time_t)(time_ns / NS_PER_S / 60 * 60);

	if (minute != cached_minute) {
		struct tm calendar;

		strftime(cached, sizeof(cached), "%Y-%m-%dT%H:%M:00.000Z",
			 gmtime_r(&minute, &calendar));
		cached_minute = minute;
	}
	put_digits(cached + strlen("2023-11-14T22:13:"), time_ns / NS_PER_S % 60, 2);
	put_digits(cached + strlen("2023-11-14T22:13:20."), time_ns / NS_PER_MS % 1000, 3);
	buffer_append(out, cached, sizeof(cached) - 1);
}

void buffer_put_duration(struct buffer *out, uint64_t duration_ns)
{
	static const struct {
		const char *name;
		uint64_t ns;
	} units[] = {{"d", 86400 * NS_PER_S},
		     {"h", 3600 * NS_PER_S},
		     {"min", 60 * NS_PER_S},
		     {"s", NS_PER_S},
		     {"ms", NS_PER_MS},
		     {"us", NS_PER_US},
		     {"ns", 1}};
	size_t unit = 0;

	while (unit + 1 < ARRAY_SIZE(units) && duration_ns < units[unit].ns)
		unit++;
	buffer_put_rounded(out, (double)duration_ns / (double)units[unit].ns, 3);
	buffer_puts(out, duration_ns ? units[unit].name : "s");
}

static void put_ipv4(struct buffer *out, const uint8_t *address)
{
	char *const start = buffer_reserve(out, INET_ADDRSTRLEN), *cursor = start;

	if (!start)
		return;
	for (int i = 0; i < 4; i++) {
		const int digits = 1 + (address[i] >= 10) + (address[i] >= 100);

		put_digits(cursor, address[i], digits);
		cursor += digits;
		*cursor++ = '.';
	}
	out->bytes.count += (size_t)(cursor - start) - 1;
}

/* RFC 5952. inet_ntop gives the same, but calls sprintf for each group. */
static void put_ipv6(struct buffer *out, const uint8_t *address)
{
	static const uint8_t mapped_prefix[12] = {[10] = 0xff, [11] = 0xff};
	int gap_start = -1, gap_length = 1;
	unsigned groups[8];

	if (!memcmp(address, mapped_prefix, sizeof(mapped_prefix))) {
		buffer_puts(out, "::ffff:");
		put_ipv4(out, address + sizeof(mapped_prefix));
		return;
	}
	for (int i = 0, zeros = 0; i < 8; i++, address += 2) {
		groups[i] = (unsigned)address[0] << 8 | address[1];
		zeros = groups[i] ? 0 : zeros + 1;
		if (zeros > gap_length) {
			gap_length = zeros;
			gap_start = i + 1 - zeros;
		}
	}

	char *const start = buffer_reserve(out, INET6_ADDRSTRLEN), *cursor = start;

	if (!start)
		return;
	for (int i = 0; i < 8; i++) {
		if (i)
			*cursor++ = ':';
		if (i == gap_start) {
			if (i == 0)
				*cursor++ = ':';
			i += gap_length - 1;
			if (i == 7)
				*cursor++ = ':';
			continue;
		}
		for (int shift = (31 - __builtin_clz(groups[i] | 1)) & ~3; shift >= 0; shift -= 4)
			*cursor++ = "0123456789abcdef"[groups[i] >> shift & 15];
	}
	out->bytes.count += (size_t)(cursor - start);
}

void buffer_put_prefix(struct buffer *out, unsigned ip_version, const uint8_t *address,
		       unsigned length)
{
	if (ip_version == 6)
		put_ipv6(out, address);
	else
		put_ipv4(out, address);
	if (length < (ip_version == 6 ? 128 : 32)) {
		buffer_puts(out, "/");
		buffer_put_uint(out, length);
	}
}

/* The length of the well-formed UTF-8 character at `s`, or 0 (Unicode, table 3-7). */
static size_t get_utf8_length(const uint8_t *s)
{
	if (s[0] < 0x80)
		return 1;
	if (s[0] < 0xc2 || s[0] > 0xf4)
		return 0;

	const size_t length = s[0] < 0xe0 ? 2 : s[0] < 0xf0 ? 3 : 4;

	if ((s[0] == 0xe0 && s[1] < 0xa0) || (s[0] == 0xed && s[1] > 0x9f) ||
	    (s[0] == 0xf0 && s[1] < 0x90) || (s[0] == 0xf4 && s[1] > 0x8f))
		return 0;
	for (size_t i = 1; i < length; i++)
		if ((s[i] & 0xc0) != 0x80)
			return 0;
	return length;
}

bool text_is_utf8(const char *text)
{
	for (size_t length; *text; text += length)
		if (!(length = get_utf8_length((const uint8_t *)text)))
			return false;
	return true;
}

/* Appends the leading ASCII characters that need no escaping, and returns the remainder. */
static const uint8_t *copy_unescaped(struct buffer *out, const uint8_t *string)
{
	static const bool is_literal[256] = {
		[' ' ... '!'] = true, ['#' ... '['] = true, [']' ... '~'] = true};
	const uint8_t *end = string;

	while (is_literal[*end])
		end++;
	buffer_append(out, string, (size_t)(end - string));
	return end;
}

static bool is_control(const uint8_t *s)
{
	return s[0] < ' ' || s[0] == 0x7f || (s[0] == 0xc2 && s[1] < 0xa0);
}

void buffer_put_json(struct buffer *out, const char *string)
{
	const uint8_t *s = (const uint8_t *)string;

	buffer_puts(out, "\"");
	while (*(s = copy_unescaped(out, s))) {
		const size_t length = get_utf8_length(s);

		if (!length)
			buffer_puts(out, "\\ufffd");
		else if (*s == '"' || *s == '\\')
			buffer_printf(out, "\\%c", *s);
		else if (is_control(s))
			buffer_printf(out, "\\u%04x", s[length - 1]);
		else
			buffer_append(out, s, length);
		s += length ? length : 1;
	}
	buffer_puts(out, "\"");
}

void buffer_put_escaped(struct buffer *out, const char *string)
{
	const uint8_t *s = (const uint8_t *)string;

	while (*(s = copy_unescaped(out, s))) {
		const size_t length = get_utf8_length(s);

		if (!length || is_control(s)) {
			buffer_printf(out, "\\x%02x", *s++);
		} else {
			buffer_append(out, s, length);
			s += length;
		}
	}
}

struct short_text short_text_format(void (*put)(struct buffer *out, uint64_t value), uint64_t value)
{
	SCOPED_BUFFER out = {0};
	struct short_text text;

	put(&out, value);
	snprintf(text.chars, sizeof(text.chars), "%s", buffer_cstr(&out));
	return text;
}
