/*
 * A set-associative cache of first fragments, which gives later fragments their flow key. It
 * belongs to one core and never allocates. All zeros is empty.
 */
#pragma once

#include "packet/packet.h"

/* A hash of the fields that all fragments of one datagram share. */
struct datagram_id {
	uint64_t fingerprint;
};

/* The flow key fields of a first fragment. */
struct first_fragment {
	struct datagram_id datagram;
	uint64_t seen_ns;
	uint32_t ports, tags, vni;
	bool is_tunnel; /* the other members describe the encapsulated packet */
	uint8_t ip[IPV6_HEADER_LEN];
};

enum { FRAGMENT_SETS = 2048, FRAGMENT_WAYS = 4 };

struct fragment_cache {
	struct first_fragment sets[FRAGMENT_SETS][FRAGMENT_WAYS];
};

struct datagram_id fragment_get_datagram_id(const struct packet *packet, uint32_t identification);

/* Evicts the oldest datagram of the set. */
void fragment_cache_add(struct fragment_cache *cache, struct datagram_id datagram,
			const struct packet *first, bool is_tunnel, uint64_t now_ns);
/*
 * Copies the flow key of the cached first fragment, if any, into `later`. Returns true if that
 * turns `later` from an untunnelled packet into a tunnelled one.
 */
bool fragment_cache_resolve(const struct fragment_cache *cache, struct datagram_id datagram,
			    struct packet *later, uint64_t now_ns);
