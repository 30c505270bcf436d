/* The flow key. With some fields masked out, it is also the key of a group. */
#pragma once

#include <string.h>

#include "util/hash.h"
#include "util/util.h"

/* Up to FIELD_HOST, in the order of enum trumpet_field, whose values are 1 << these. */
enum field {
	FIELD_SRC_IP,
	FIELD_DST_IP,
	FIELD_SRC_PORT,
	FIELD_DST_PORT,
	FIELD_PROTOCOL,
	FIELD_VLAN,
	FIELD_VNI,
	PACKET_FIELDS, /* the fields above identify a flow */
	FIELD_HOST = PACKET_FIELDS,

	/* The extended fields, which no flow key holds. See fields.h and language/group_key.h. */
	FIELD_CLIENT_IP,
	FIELD_SERVER_IP,
	FIELD_SERVER_PORT,
	FIELD_OUTER_SRC_IP,
	FIELD_OUTER_DST_IP,
	FIELD_SRC_MAC,
	FIELD_DST_MAC,
	FIELD_INTERFACE,
	FIELD_DIRECTION,
	FIELD_DSCP,
	FIELD_ICMP_TYPE,
	FIELD_ICMP_CODE,
	FIELD_DNS_RCODE,
	/* Slots, to which each event gives its own meaning in `local_keys`. */
	FIELD_ATTRIBUTE,
	FIELD_SLICE = FIELD_ATTRIBUTE + 8,
	FIELD_COUNT = FIELD_SLICE + 3,
};

#define FIELD_BIT(name) (1U << FIELD_##name)

/* Field masks, with a bit for each field */
enum : uint32_t {
	FLOW_FIELDS = FIELD_BIT(HOST) - 1,
	EXTENDED_FIELDS = ~(FLOW_FIELDS | FIELD_BIT(HOST)),
	/* These select an end of the flow key, by the flow's role in its connection. */
	ROLE_FIELDS = FIELD_BIT(CLIENT_IP) | FIELD_BIT(SERVER_IP) | FIELD_BIT(SERVER_PORT),
	/* These may differ between the packets of a flow. */
	VARYING_FIELDS = FIELD_BIT(ATTRIBUTE) - FIELD_BIT(OUTER_SRC_IP),
	ATTRIBUTE_FIELDS = FIELD_BIT(SLICE) - FIELD_BIT(ATTRIBUTE),
	SLICE_FIELDS = ~(FIELD_BIT(SLICE) - 1),

	OUTER_FIELDS = FIELD_BIT(OUTER_SRC_IP) | FIELD_BIT(OUTER_DST_IP),
	MAC_FIELDS = FIELD_BIT(SRC_MAC) | FIELD_BIT(DST_MAC),
	ICMP_FIELDS = FIELD_BIT(ICMP_TYPE) | FIELD_BIT(ICMP_CODE),
	ADDRESS_FIELDS = FIELD_BIT(SRC_IP) | FIELD_BIT(DST_IP) | FIELD_BIT(CLIENT_IP) |
			 FIELD_BIT(SERVER_IP) | OUTER_FIELDS,
	TEXT_FIELDS = FIELD_BIT(HOST) | FIELD_BIT(INTERFACE) | ATTRIBUTE_FIELDS,
	/* These are undefined for some packets. */
	NULLABLE_FIELDS = (VARYING_FIELDS & ~FIELD_BIT(DSCP)) | ATTRIBUTE_FIELDS,
};

/* NOLINTBEGIN(bugprone-macro-parentheses): a declared name cannot have them. */
#define FOR_EACH_FIELD(field, mask)                                                               \
	for (uint32_t fields_ = (mask), field; fields_ && (field = __builtin_ctz(fields_), true); \
	     fields_ &= fields_ - 1)
/* NOLINTEND(bugprone-macro-parentheses) */

enum family { IPV4, IPV6, FAMILIES };

/* Host byte order. It has no padding, so it can be compared and hashed as bytes. */
struct flow_key {
	u128 src, dst; /* IPv4 in the low 32 bits */
	uint16_t src_port, dst_port, vlan;
	uint8_t protocol;
	uint8_t family;
	uint32_t vni;
	uint32_t host; /* 0 on a host; the controller numbers the rows of `per host` events */
};
static_assert(sizeof(struct flow_key) == 48, "a flow key has no padding");

/*
 * Keys are accessed by word: a wider load just after the fields' stores defeats store forwarding.
 */
typedef uint64_t key_word __attribute__((may_alias));

enum { KEY_WORDS = sizeof(struct flow_key) / sizeof(key_word) };

static inline u128 key_get_field(const struct flow_key *key, enum field field)
{
	switch (field) {
	case FIELD_SRC_IP:
		return key->src;
	case FIELD_DST_IP:
		return key->dst;
	case FIELD_SRC_PORT:
		return key->src_port;
	case FIELD_DST_PORT:
		return key->dst_port;
	case FIELD_PROTOCOL:
		return key->protocol;
	case FIELD_VLAN:
		return key->vlan;
	case FIELD_VNI:
		return key->vni;
	default:
		return key->host;
	}
}

static inline void key_set_field(struct flow_key *key, enum field field, u128 value)
{
	switch (field) {
	case FIELD_SRC_IP:
		key->src = value;
		break;
	case FIELD_DST_IP:
		key->dst = value;
		break;
	case FIELD_SRC_PORT:
		key->src_port = (uint16_t)value;
		break;
	case FIELD_DST_PORT:
		key->dst_port = (uint16_t)value;
		break;
	case FIELD_PROTOCOL:
		key->protocol = (uint8_t)value;
		break;
	case FIELD_VLAN:
		key->vlan = (uint16_t)value;
		break;
	case FIELD_VNI:
		key->vni = (uint32_t)value;
		break;
	default:
		key->host = (uint32_t)value;
	}
}

/* The key of the opposite direction of the same connection. */
static inline struct flow_key key_reversed(const struct flow_key *key)
{
	struct flow_key reversed = *key;

	reversed.src = key->dst;
	reversed.dst = key->src;
	reversed.src_port = key->dst_port;
	reversed.dst_port = key->src_port;
	return reversed;
}

static inline bool is_address_field(enum field field)
{
	return ADDRESS_FIELDS >> field & 1;
}

static inline unsigned address_bits(enum family family)
{
	return family == IPV4 ? 32 : 128;
}

/* The top `length` bits of a value that is `bits` wide. */
static inline u128 prefix_mask(unsigned length, unsigned bits)
{
	/* NOLINTNEXTLINE(clang-analyzer-core.BitwiseShift): no field is 0 bits wide. */
	return length ? ~(u128)0 << (128 - length) >> (128 - bits) : 0;
}

static ALWAYS_INLINE void key_apply_mask(struct flow_key *masked, const struct flow_key *key,
					 const struct flow_key *mask)
{
#pragma GCC unroll 6
	for (size_t i = 0; i < KEY_WORDS; i++)
		((key_word *)masked)[i] = ((const key_word *)key)[i] & ((const key_word *)mask)[i];
}

static ALWAYS_INLINE struct flow_key key_masked(const struct flow_key *key,
						const struct flow_key *mask)
{
	struct flow_key masked;

	key_apply_mask(&masked, key, mask);
	return masked;
}

static ALWAYS_INLINE bool keys_equal(const struct flow_key *a, const struct flow_key *b)
{
	uint64_t difference = 0;

#pragma GCC unroll 6
	for (size_t i = 0; i < KEY_WORDS; i++)
		difference |= ((const key_word *)a)[i] ^ ((const key_word *)b)[i];
	return !difference;
}

static ALWAYS_INLINE uint64_t key_hash(const struct flow_key *key, uint64_t seed)
{
	const key_word *words = (const key_word *)key;

#pragma GCC unroll 3
	for (size_t i = 0; i < KEY_WORDS; i += 2)
		seed += hash_fold(words[i] ^ hash_secret[i + 2], words[i + 1] ^ hash_secret[i + 3]);
	return hash_fold(seed, hash_secret[0] | 1);
}
