/* What every datagram starts with: a byte for the version and a byte for the type. */
#pragma once

#include "protocol/auth_key.h"

enum { PROTOCOL_VERSION = 2, DATAGRAM_PREFIX_BYTES = 2 };

enum datagram_type {
	DATAGRAM_DATA,
	DATAGRAM_HELLO,
	DATAGRAM_CHALLENGE,
	DATAGRAM_REJECT,
};

/* The offsets of the bytes that every datagram starts with */
enum { DATAGRAM_VERSION_OFFSET, DATAGRAM_TYPE_OFFSET };

enum rx_status { RX_ACCEPTED, RX_MALFORMED, RX_FORGED, RX_REPLAYED };

struct datagram {
	size_t size;
	uint8_t bytes[MAX_DATAGRAM_BYTES];
};

static inline bool datagram_has_type(const uint8_t *bytes, size_t size, enum datagram_type type)
{
	return size >= DATAGRAM_PREFIX_BYTES && size <= MAX_DATAGRAM_BYTES &&
	       bytes[DATAGRAM_VERSION_OFFSET] == PROTOCOL_VERSION &&
	       bytes[DATAGRAM_TYPE_OFFSET] == type;
}
