/* Byte order marks. Some editors start a UTF-8 file with one, and `cat` moves it mid-file. */
#pragma once

#include <string.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

/* Detects UTF-16 by its mark, or by the zero bytes in two leading ASCII characters. */
static inline bool is_utf16(const char *bytes, size_t size)
{
	if (size >= 2 && (!memcmp(bytes, "\xff\xfe", 2) || !memcmp(bytes, "\xfe\xff", 2)))
		return true;
	return size >= 4 && !bytes[0] != !bytes[1] && !bytes[0] == !bytes[2] &&
	       !bytes[1] == !bytes[3];
}

/* The length of the prefix of `string` that has only byte order marks and bytes of `blanks`. */
static inline size_t count_leading_blanks(const char *string, const char *blanks)
{
	size_t size = strspn(string, blanks);

	while (!strncmp(string + size, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK))) {
		size += strlen(BYTE_ORDER_MARK);
		size += strspn(string + size, blanks);
	}
	return size;
}
