/*
 * The values that filters compare fields with: addresses, prefixes, numbers and protocols.
 * Stateless.
 */
#pragma once

#include "language/keywords.h"

enum filter_value_kind {
	FILTER_VALUE_NUMBER,
	FILTER_VALUE_PROTOCOL,
	FILTER_VALUE_ADDRESS,
	FILTER_VALUE_MAC,
};

struct filter_value {
	enum filter_value_kind kind;
	enum family family; /* IPV4 unless it is an IPv6 address */
	struct value_range range;
};

/* These return 0, or -EINVAL with a message that has no source position. */
int filter_value_parse(struct span text, struct filter_value *item, struct trumpet_error *error);
/* Extends `item` to the end of `last`. `full_text` is for the error message. */
int filter_value_extend(struct filter_value *item, const struct filter_value *last,
			struct span full_text, struct trumpet_error *error);

/* Returns -1 for an unknown name. */
int protocol_find_number(struct span name);
/* Returns NULL for a protocol without a name. */
const char *protocol_get_name(unsigned number);
void suggestion_add_protocols(struct suggestion *suggestion);

/* The names of a `direction` or a `dnsRcode`. These return -1 and NULL if there is none. */
int field_find_value(enum field field, struct span name);
const char *field_get_value_name(enum field field, uint64_t value);
void suggestion_add_values(struct suggestion *suggestion, enum field field);

enum { MAC_BITS = 48, MAC_STRING_BYTES = 18 };
const char *mac_to_string(uint64_t mac, char text[MAC_STRING_BYTES]);

enum { ADDRESS_STRING_BYTES = 46 };
const char *address_to_string(enum family family, u128 address, char text[ADDRESS_STRING_BYTES]);
/* Reads 4 or 16 bytes in network byte order. */
u128 address_load(enum family family, const uint8_t *bytes);
