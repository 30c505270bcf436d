#include "datapath/duplicates.h"

/* The ring overwrites packets that are still linked, so a chain may be a cycle. */
enum { TICK_SHIFT = 20, MAX_CHAIN_LENGTH = 32 };
static_assert(DUPLICATE_WINDOW_NS <= 1 << TICK_SHIFT, "a duplicate is at most one tick away");

static ALWAYS_INLINE uint32_t get_first_link(uint64_t time_ns)
{
	return (uint32_t)(time_ns >> TICK_SHIFT) * DUPLICATE_CAPACITY;
}

/* Whether the link is from the tick of `time_ns`, or from the one before or after it. */
static ALWAYS_INLINE bool is_recent(uint32_t link, uint64_t time_ns)
{
	return link - get_first_link(time_ns) + DUPLICATE_CAPACITY < 3 * DUPLICATE_CAPACITY;
}

static bool is_in_chain(const struct duplicate_filter *filter, uint32_t link, uint64_t hash,
			uint64_t time_ns)
{
	for (int step = 0; step < MAX_CHAIN_LENGTH && is_recent(link, time_ns); step++) {
		const struct recent_packet *packet = &filter->ring[link % DUPLICATE_CAPACITY];
		const uint32_t offset_ns =
			(uint32_t)(time_ns + DUPLICATE_WINDOW_NS) - packet->time_ns;

		if (packet->hash == hash && offset_ns <= 2 * DUPLICATE_WINDOW_NS)
			return true;
		link = packet->older;
	}
	return false;
}

/* Returns the link to the bucket's previous packet. */
static ALWAYS_INLINE uint32_t add_packet(struct duplicate_filter *filter, uint32_t index,
					 uint64_t hash, uint64_t time_ns)
{
	uint32_t *newest = &filter->newest[hash % DUPLICATE_CAPACITY];
	const uint32_t older = *newest;

	filter->ring[index] = (struct recent_packet){hash, (uint32_t)time_ns, older};
	*newest = get_first_link(time_ns) + index;
	return older;
}

/* The flow id covers the addresses, the ports, the VLAN and the VNI. */
static ALWAYS_INLINE uint64_t hash_headers(const struct burst *burst, size_t index,
					   const uint8_t *ip)
{
	/* This word has the length, the id, the fragment offset and the TTL. */
	return hash_fold(burst->forward.id_a[index] + load_raw64(ip + IPV4_LENGTH),
			 (burst->forward.id_b[index] + burst->segment[index].seq) ^
				 burst->prediction[index]);
}

static uint64_t hash_captured_bytes(const struct burst *burst, size_t index)
{
	const struct packet *packet = &burst->packets[index];
	const uint8_t *ip = !(burst->scalar_mask >> index & 1)	  ? burst_get_frame_ip(burst, index)
			    : packet->ip == packet->inner_ip_copy ? packet->outer
								  : packet->ip;

	return hash_bytes(ip, min_u64(burst->data[index] + burst->sizes[index].captured - ip,
				      burst->ip[index].volume));
}

/* Adds every packet first and searches afterwards, since whether to search cannot be predicted. */
CLONED uint64_t duplicates_find(struct duplicate_filter *restrict filter,
				const struct burst *restrict burst, bool is_tcp_only)
{
	struct recent_packet *added[BURST_FRAMES];
	uint64_t ipv6_mask = 0, search_mask = 0, found = 0;
	uint32_t next_index = filter->next_index;

	for (size_t i = 0; i < burst->count; i++)
		ipv6_mask |= (uint64_t)!!(burst->ip[i].tags & TAGS_IPV6) << i;
	FOR_EACH_BIT (i, low_bits(burst->count) & ~(burst->skip_mask | ipv6_mask)) {
		struct packet scratch;
		const uint8_t *ip = burst_get_packet(burst, i, &scratch)->ip;

		if (!load_raw16(ip + IPV4_ID))
			continue;

		const uint32_t index = next_index++ % DUPLICATE_CAPACITY;
		const uint64_t hash = hash_headers(burst, i, ip) +
				      (is_tcp_only ? 0 : hash_captured_bytes(burst, i));
		const uint32_t older = add_packet(filter, index, hash, burst->times_ns[i]);

		added[i] = &filter->ring[index];
		search_mask |= (uint64_t)is_recent(older, burst->times_ns[i]) << i;
	}
	filter->next_index = next_index;
	FOR_EACH_BIT (i, search_mask) {
		if (LIKELY(!is_in_chain(filter, added[i]->older, added[i]->hash,
					burst->times_ns[i])))
			continue;
		added[i]->hash = 0; /* a duplicate does not extend its original's window */
		found |= (uint64_t)(!is_tcp_only || burst->prediction[i] != NOT_TCP) << i;
	}
	return found;
}
