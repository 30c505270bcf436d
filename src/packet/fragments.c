#include "packet/fragments.h"

#include "util/hash.h"

/* RFC 8200 gives reassembly 60 seconds. After that the identification may be a new datagram's. */
constexpr uint64_t FRAGMENT_LIFETIME_NS = 60 * NS_PER_S;

/* The hash is unkeyed, so that every replay evicts the same datagrams from a full set. */
struct datagram_id fragment_get_datagram_id(const struct packet *packet, uint32_t identification)
{
	const u128 source = ip_get_source(packet->ip), destination = ip_get_destination(packet->ip);
	const uint64_t words[] = {
		(uint64_t)source,
		(uint64_t)(source >> 64),
		(uint64_t)destination,
		(uint64_t)(destination >> 64),
		(uint64_t)packet->tags << 32 | identification,
		packet->vni,
	};
	uint64_t hash = HASH_GOLDEN_RATIO;

	for (size_t i = 0; i < ARRAY_SIZE(words); i++)
		hash = hash_fold(hash ^ words[i], HASH_GOLDEN_RATIO);
	return (struct datagram_id){hash};
}

void fragment_cache_add(struct fragment_cache *cache, struct datagram_id datagram,
			const struct packet *first, bool is_tunnel, uint64_t now_ns)
{
	struct first_fragment *set = cache->sets[datagram.fingerprint % FRAGMENT_SETS];
	struct first_fragment *entry = set;

	for (int way = 0; way < FRAGMENT_WAYS; way++) {
		const bool same = set[way].datagram.fingerprint == datagram.fingerprint;

		if (same || set[way].seen_ns < entry->seen_ns)
			entry = &set[way];
		if (same)
			break;
	}
	*entry = (struct first_fragment){datagram,    now_ns,	  first->ports,
					 first->tags, first->vni, .is_tunnel = is_tunnel};
	memcpy(entry->ip, first->ip,
	       ip_get_family(first->ip) == IPV4 ? IPV4_HEADER_LEN : IPV6_HEADER_LEN);
}

bool fragment_cache_resolve(const struct fragment_cache *cache, struct datagram_id datagram,
			    struct packet *later, uint64_t now_ns)
{
	const struct first_fragment *set = cache->sets[datagram.fingerprint % FRAGMENT_SETS];

	for (const struct first_fragment *first = set; first < set + FRAGMENT_WAYS; first++) {
		if (first->datagram.fingerprint != datagram.fingerprint ||
		    now_ns > first->seen_ns + FRAGMENT_LIFETIME_NS)
			continue;

		const bool enters_tunnel = first->is_tunnel && !later->outer;

		later->ports = first->ports;
		later->tags = first->tags;
		if (first->is_tunnel) {
			later->outer = later->outer ?: later->ip;
			later->ip = memcpy(later->inner_ip_copy, first->ip, sizeof(first->ip));
			later->vni = first->vni;
			later->ethernet = NULL;
			later->volume = later->payload;
		}
		return enters_tunnel;
	}
	return false;
}
