#include "datapath/recorder.h"

enum { PREFETCH_BYTES = 2048, WORD = sizeof(uint64_t) };
/* Where an IP header would begin in a recorded_packet, if `addresses` were part of it. */
enum { HEADER_OFFSET = offsetof(struct recorded_packet, addresses) - IPV6_ADDRESSES };

/* With release, a reader that sees a word also sees the write_count from before its burst. */
static ALWAYS_INLINE void store_word(_Atomic uint64_t *word, uint64_t value)
{
	atomic_store_explicit(word, value, memory_order_release);
}

struct flow_key recorded_packet_get_key(const struct recorded_packet *recorded)
{
	struct flow_key key;

	/* Only the addresses of this header are read. */
	packet_get_key(&key, &(struct packet){.ip = (const uint8_t *)recorded + HEADER_OFFSET,
					      .ports = recorded->ports,
					      .tags = recorded->tags,
					      .vni = recorded->vni});
	return key;
}

void recorded_packet_set_key(struct recorded_packet *recorded, const struct flow_key *key)
{
	const uint32_t ipv4[] = {htobe32((uint32_t)key->src), htobe32((uint32_t)key->dst)};

	*recorded = (struct recorded_packet){
		.tags = key->protocol | key->vlan << TAGS_VLAN_SHIFT |
			(key->family == IPV6 ? TAGS_IPV6 : 0),
		.ports = htobe32((uint32_t)key->src_port << 16 | key->dst_port),
		.vni = key->vni,
		.addresses = {htobe64((uint64_t)(key->src >> 64)), htobe64((uint64_t)key->src),
			      htobe64((uint64_t)(key->dst >> 64)), htobe64((uint64_t)key->dst)},
	};
	if (key->family == IPV4)
		memcpy((uint8_t *)recorded + HEADER_OFFSET + IPV4_ADDRESSES, ipv4, sizeof(ipv4));
}

void recorder_add(struct recorder *recorder, const struct burst *burst, uint64_t mask)
{
	_Atomic uint64_t (*slot)[RECORDED_WORDS] = recorder->ring + recorder->next_slot;
	_Atomic uint64_t (*const end)[RECORDED_WORDS] = recorder->ring + recorder->capacity;

	FOR_EACH_BIT (i, mask) {
		struct recorded_packet packet;

		prefetch((const char *)slot + PREFETCH_BYTES);
		recorded_packet_fill(&packet, burst, i);
#pragma GCC unroll 10
		for (size_t word = 0; word < RECORDED_WORDS; word++)
			store_word(&(*slot)[word], load_raw64((const char *)&packet + word * WORD));
		if (UNLIKELY(++slot == end))
			slot = recorder->ring;
	}
	recorder->next_slot = slot - recorder->ring;
	store_word(&recorder->write_count,
		   counter_get(&recorder->write_count) + __builtin_popcountll(mask));
}
