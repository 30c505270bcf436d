/*
 * What dedup_table.c compares of a packet: hashes of the fields that forwarding preserves, and the
 * few fields whose change shows how it was forwarded.
 *
 * A fingerprint is a plain value. The hashes have no secret, so that a replay always evicts the
 * same packets from a full table. At most MAX_DIGEST_SIZE bytes of payload are read.
 */
#pragma once

#include "packet/packet.h"

enum { PREFIX_SIZE = 8, MAX_DIGEST_SIZE = 64 };

struct fingerprint {
	/* Survives NAT and any snap length, and is the same for a frame and its first segment. */
	uint64_t invariant_key;
	uint64_t source, destination; /* hashes of an address and its port */
	uint32_t payload_size;
	uint32_t seq;
	/* Outside TCP: hashes of the first digest_size and PREFIX_SIZE bytes of the payload. */
	uint32_t digest, prefix;
	uint32_t link_source; /* a hash of the link-layer source address, or 0 if unknown */
	uint32_t vni;
	uint16_t vlan;
	uint8_t digest_size;
	uint8_t ttl;
	bool has_id; /* a non-zero IPv4 identification */
	bool is_tcp;
	bool uses_sequence; /* TCP data, SYN or FIN, which is repeated only after a delay */
};

static inline uint64_t fingerprint_mix(uint64_t a, uint64_t b)
{
	return hash_fold(hash_fold(a, ~HASH_GOLDEN_RATIO) ^ b, HASH_GOLDEN_RATIO);
}

/* Equal for packets that differ at most in TTL, traffic class and the headers around them. */
static inline uint64_t fingerprint_get_exact_key(const struct fingerprint *fingerprint)
{
	return fingerprint_mix(fingerprint->invariant_key + fingerprint->source,
			       fingerprint->destination ^ fingerprint->payload_size ^
				       (uint64_t)fingerprint->digest << 32);
}

/* Reads nothing from `captured_end` on, and up to `max_digest_size` bytes of payload. */
void fingerprint_packet(struct fingerprint *fingerprint, const struct packet *packet,
			const uint8_t *captured_end, uint32_t max_digest_size);
/* For a frame that holds no IP packet. */
void fingerprint_bytes(struct fingerprint *fingerprint, const struct trumpet_frame *frame);
/* The value for `link_source`. */
uint32_t fingerprint_link_source(const struct trumpet_frame *frame);
