/* An IPv4 or IPv6 address, as a value that memcmp can compare. */
#pragma once

#include <string.h>

#include "util/util.h"

enum { IPV4_ADDRESS_SIZE = 4, IPV6_ADDRESS_SIZE = 16 };

struct ip_address {
	uint8_t version;		  /* 4 or 6; 0 for no address */
	uint8_t bytes[IPV6_ADDRESS_SIZE]; /* network byte order, padded with zeros */
};

/* Any other `size` than an address's gives no address. */
static inline struct ip_address ip_address_make(const void *bytes, size_t size)
{
	struct ip_address address = {0};

	if (size == IPV4_ADDRESS_SIZE || size == IPV6_ADDRESS_SIZE) {
		address.version = size == IPV4_ADDRESS_SIZE ? 4 : 6;
		memcpy(address.bytes, bytes, size);
	}
	return address;
}

static inline int ip_address_compare(const struct ip_address *a, const struct ip_address *b)
{
	return memcmp(a, b, sizeof(*a));
}

/* False for unspecified, loopback, multicast and reserved addresses. */
static inline bool ip_address_is_ownable(const struct ip_address *address)
{
	enum { IPV4_LOOPBACK = 127, IPV4_FIRST_MULTICAST = 224, IPV6_MULTICAST = 0xff };
	const uint8_t first = address->bytes[0];

	if (address->version == 4)
		return first && first != IPV4_LOOPBACK && first < IPV4_FIRST_MULTICAST;
	return (first || address->bytes[1]) && first != IPV6_MULTICAST;
}

static inline bool ip_address_is_link_local(const struct ip_address *address)
{
	return address->version == 6 && address->bytes[0] == 0xfe &&
	       (address->bytes[1] & 0xc0) == 0x80;
}
