/*
 * The values of a packet's extended fields, which its flow key does not hold. Packets with equal
 * values have equal bytes here, and a field that no event reads is 0. Stateless.
 */
#pragma once

#include "packet/key.h"
#include "util/symbol.h"

enum packet_direction { DIRECTION_UNKNOWN, DIRECTION_INGRESS, DIRECTION_EGRESS };

/* The members of packet_fields.packed, by bit offset. */
enum {
	PACKED_INTERFACE = 0,
	PACKED_ICMP_TYPE = 16,
	PACKED_ICMP_CODE = 25,
	PACKED_DSCP = 34,
	PACKED_DIRECTION = 41,
	PACKED_DNS_RCODE = 43,
	PACKED_OUTER_FAMILY = 48,
	PACKED_FROM_SERVER = 50,
};

/* Each MAC address and each packed member but the last is its value plus 1, or 0 if undefined. */
struct packet_fields {
	u128 outer_ips[2]; /* source and destination */
	uint64_t macs[2];
	uint64_t packed;
};

/* Returns the member from bit `offset` up to the next member's. */
static inline uint32_t packet_fields_unpack(const struct packet_fields *fields, unsigned offset,
					    unsigned next_offset)
{
	return fields->packed >> offset & ((1U << (next_offset - offset)) - 1);
}

static inline bool packet_fields_is_from_server(const struct packet_fields *fields)
{
	return fields->packed >> PACKED_FROM_SERVER & 1;
}

static ALWAYS_INLINE uint64_t fingerprint_macs(uint64_t source, uint64_t destination)
{
	return hash_fold(source ^ hash_secret[0], destination ^ hash_secret[1]);
}

static ALWAYS_INLINE uint64_t fingerprint_outer_ips(u128 source, u128 destination)
{
	return hash_fold((uint64_t)source ^ hash_secret[2],
			 (uint64_t)destination ^ hash_secret[3]) +
	       hash_fold((uint64_t)(source >> 64) ^ hash_secret[4],
			 (uint64_t)(destination >> 64) ^ hash_secret[5]);
}

/* Identifies the values of the VARYING_FIELDS. It is a sum, so it can be built field by field. */
static inline uint64_t packet_fields_get_fingerprint(const struct packet_fields *fields)
{
	const bool has_outer =
		packet_fields_unpack(fields, PACKED_OUTER_FAMILY, PACKED_FROM_SERVER);

	return (fields->packed & ((UINT64_C(1) << PACKED_FROM_SERVER) - 1)) +
	       (fields->macs[0] ? fingerprint_macs(fields->macs[0], fields->macs[1]) : 0) +
	       (has_outer ? fingerprint_outer_ips(fields->outer_ips[0], fields->outer_ips[1]) : 0);
}

enum attribute_end { END_SRC, END_DST, END_CLIENT, END_SERVER, ATTRIBUTE_END_COUNT };

/* One attribute of one end of a flow, such as `dst.service`. */
struct attribute_subject {
	uint64_t name_id; /* the symbol of "service" */
	enum attribute_end end;
};

/* What is known of a packet. A field is undefined if a member that it needs is NULL. */
struct field_source {
	const struct flow_key *key;
	const struct packet_fields *fields;
	const char *host_name;
	/* For tests of attributes. It returns NULL for one that has no value. */
	const struct symbol *(*find_attribute)(const struct field_source *source,
					       struct attribute_subject subject);
	const void *attribute_context;
	const uint64_t *attribute_keys; /* a symbol or 0 for each slot of the ATTRIBUTE_FIELDS */
};

struct field_value {
	u128 number;
	enum family family; /* IPV4 unless it is an IPv6 address */
	bool is_defined;
};

/* The value of one of the TEXT_FIELDS is its symbol. `field` is not FIELD_HOST. */
struct field_value field_source_get_value(const struct field_source *source, enum field field);
/* For one of the TEXT_FIELDS. NULL if it is undefined. A polling core may call it. */
const char *field_source_get_text(const struct field_source *source, enum field field);
