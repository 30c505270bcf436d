#include "language/filter_value.h"

#include <arpa/inet.h>
#include <errno.h>

#include "language/sets.h"

static const struct {
	const char *name;
	uint8_t number;
} PROTOCOLS[] = {
	{"tcp", 6},   {"udp", 17},   {"icmp", 1},   {"icmpv6", 58},   {"icmp6", 58}, {"igmp", 2},
	{"ipip", 4},  {"dccp", 33},  {"gre", 47},   {"esp", 50},      {"ah", 51},    {"ospf", 89},
	{"pim", 103}, {"vrrp", 112}, {"sctp", 132}, {"udplite", 136},
};

int protocol_find_number(struct span name)
{
	for (size_t i = 0; i < ARRAY_SIZE(PROTOCOLS); i++)
		if (span_equals_nocase(name, PROTOCOLS[i].name))
			return PROTOCOLS[i].number;
	return -1;
}

const char *protocol_get_name(unsigned number)
{
	for (size_t i = 0; i < ARRAY_SIZE(PROTOCOLS); i++)
		if (PROTOCOLS[i].number == number)
			return PROTOCOLS[i].name;
	return NULL;
}

void suggestion_add_protocols(struct suggestion *suggestion)
{
	for (size_t i = 0; i < ARRAY_SIZE(PROTOCOLS); i++)
		suggestion_add(suggestion, PROTOCOLS[i].name);
}

const char *field_get_value_name(enum field field, uint64_t value)
{
	static const char *const directions[] = {"ingress", "egress"};
	static const char *const rcodes[] = {"NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN",
					     "NOTIMP",	"REFUSED", "YXDOMAIN", "YXRRSET",
					     "NXRRSET", "NOTAUTH", "NOTZONE"};

	if (field == FIELD_DIRECTION && value < ARRAY_SIZE(directions))
		return directions[value];
	return field == FIELD_DNS_RCODE && value < ARRAY_SIZE(rcodes) ? rcodes[value] : NULL;
}

int field_find_value(enum field field, struct span name)
{
	for (int value = 0; field_get_value_name(field, value); value++)
		if (span_equals_nocase(name, field_get_value_name(field, value)))
			return value;
	return -1;
}

void suggestion_add_values(struct suggestion *suggestion, enum field field)
{
	for (int value = 0; field_get_value_name(field, value); value++)
		suggestion_add(suggestion, field_get_value_name(field, value));
}

const char *mac_to_string(uint64_t mac, char text[MAC_STRING_BYTES])
{
	for (size_t i = 0; i < MAC_BITS / 8; i++) {
		const uint8_t byte = mac >> (MAC_BITS - 8 - 8 * i);

		text[3 * i] = "0123456789abcdef"[byte >> 4];
		text[3 * i + 1] = "0123456789abcdef"[byte & 15];
		text[3 * i + 2] = ':';
	}
	text[MAC_STRING_BYTES - 1] = '\0';
	return text;
}

u128 address_load(enum family family, const uint8_t *bytes)
{
	u128 address = 0;

	for (unsigned i = 0; i < address_bits(family) / 8; i++)
		address = address << 8 | bytes[i];
	return address;
}

const char *address_to_string(enum family family, u128 address, char text[ADDRESS_STRING_BYTES])
{
	uint8_t bytes[16];

	for (unsigned i = address_bits(family) / 8; i-- > 0; address >>= 8)
		bytes[i] = (uint8_t)address;
	return inet_ntop(family == IPV4 ? AF_INET : AF_INET6, bytes, text, ADDRESS_STRING_BYTES);
}

/* Accepts only decimal digits. Saturates at UINT32_MAX, which is out of range for every field. */
static bool parse_integer(struct span text, uint64_t *value)
{
	*value = 0;
	for (size_t i = 0; i < text.size; i++) {
		if (!is_digit(text.start[i]))
			return false;
		*value = min_u64(*value * 10 + (uint64_t)(text.start[i] - '0'), UINT32_MAX);
	}
	return text.size;
}

static int parse_prefix(struct span text, struct filter_value *item, struct trumpet_error *error)
{
	const char *slash = memchr(text.start, '/', text.size);
	const size_t size = slash ? (size_t)(slash - text.start) : text.size;
	const enum family family = memchr(text.start, ':', size) ? IPV6 : IPV4;
	char address[ADDRESS_STRING_BYTES] = "";
	uint8_t bytes[16];

	if (size < sizeof(address))
		memcpy(address, text.start, size);
	if (inet_pton(family == IPV4 ? AF_INET : AF_INET6, address, bytes) != 1)
		return error_set(
			error, EINVAL, "`%.*s` is not an IP address; write %s", SPAN_FORMAT(text),
			family == IPV4 ? "four numbers from 0 to 255 with no leading zeros, "
					 "as in 10.0.0.1 or 10.0.0.0/24"
				       : "it as in 2001:db8::1 or 2001:db8::/32");

	uint64_t length = address_bits(family);
	if (slash && (!parse_integer((struct span){slash + 1, text.size - size - 1}, &length) ||
		      length > address_bits(family)))
		return error_set(error, EINVAL, "the prefix length in `%.*s` must be from 0 to %u",
				 SPAN_FORMAT(text), address_bits(family));

	const u128 value = address_load(family, bytes);
	*item = (struct filter_value){FILTER_VALUE_ADDRESS, family,
				      range_from_prefix(family, value, (unsigned)length)};
	if (item->range.low == value)
		return 0;
	char network[ADDRESS_STRING_BYTES];
	return error_set(error, EINVAL,
			 "`%.*s` has bits set beyond its prefix; write %s/%u for the network or %s "
			 "for the one address",
			 SPAN_FORMAT(text), address_to_string(family, item->range.low, network),
			 (unsigned)length, address);
}

/* In `layout`, an `x` stands for a hexadecimal digit. */
static bool read_mac(struct span text, const char *layout, uint64_t *mac)
{
	*mac = 0;
	for (size_t i = 0; text.size == strlen(layout) && i < text.size; i++) {
		const char c = to_lower_ascii(text.start[i]);

		if (layout[i] != 'x' ? c != layout[i] : !is_digit(c) && (c < 'a' || c > 'f'))
			return false;
		if (layout[i] == 'x')
			*mac = *mac << 4 | (is_digit(c) ? c - '0' : c - 'a' + 10);
	}
	return text.size == strlen(layout);
}

/* Reads a MAC address or prefix, as Linux, Windows or Cisco IOS prints one. */
static bool parse_mac(struct span text, struct filter_value *item)
{
	const char *slash = memchr(text.start, '/', text.size);
	const struct span address = {text.start, slash ? (size_t)(slash - text.start) : text.size};
	uint64_t mac, length = MAC_BITS;

	if (!(read_mac(address, "xx:xx:xx:xx:xx:xx", &mac) ||
	      read_mac(address, "xx-xx-xx-xx-xx-xx", &mac) ||
	      read_mac(address, "xxxx.xxxx.xxxx", &mac)) ||
	    (slash &&
	     !parse_integer((struct span){slash + 1, text.size - address.size - 1}, &length)) ||
	    length > MAC_BITS)
		return false;

	const uint64_t low_bits = (UINT64_C(1) << (MAC_BITS - length)) - 1;

	*item = (struct filter_value){FILTER_VALUE_MAC, IPV4, {mac & ~low_bits, mac | low_bits}};
	return true;
}

int filter_value_parse(struct span text, struct filter_value *item, struct trumpet_error *error)
{
	uint64_t number;

	if (parse_mac(text, item))
		return 0;
	if (parse_integer(text, &number)) {
		*item = (struct filter_value){FILTER_VALUE_NUMBER, IPV4, {number, number}};
		return 0;
	}
	const bool is_numeric = text.size && is_digit(*text.start);
	if (is_numeric && memchr(text.start, '-', text.size))
		return error_set(error, EINVAL, "`%.*s` is not a value; write a range as LOW..HIGH",
				 SPAN_FORMAT(text));
	if (memchr(text.start, ':', text.size) ||
	    (is_numeric && memchr(text.start, '.', text.size)))
		return parse_prefix(text, item, error);

	const int protocol = protocol_find_number(text);
	if (protocol < 0)
		return error_set(error, EINVAL, "`%.*s` is not an IP address or a whole number",
				 SPAN_FORMAT(text));
	*item = (struct filter_value){
		FILTER_VALUE_PROTOCOL, IPV4, {(u128)protocol, (u128)protocol}};
	return 0;
}

int filter_value_extend(struct filter_value *item, const struct filter_value *last,
			struct span full_text, struct trumpet_error *error)
{
	if ((item->kind == FILTER_VALUE_ADDRESS) != (last->kind == FILTER_VALUE_ADDRESS) ||
	    (item->kind == FILTER_VALUE_MAC) != (last->kind == FILTER_VALUE_MAC) ||
	    item->family != last->family)
		return error_set(error, EINVAL, "the ends of `%.*s` are of different kinds",
				 SPAN_FORMAT(full_text));
	if (last->range.high < item->range.low)
		return error_set(error, EINVAL,
				 "the range `%.*s` is empty; put the lower end first",
				 SPAN_FORMAT(full_text));
	item->range.high = last->range.high;
	return 0;
}
