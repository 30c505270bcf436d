#include "app/dedup/dedup_table.h"

#include <stdlib.h>

#include "app/dedup/fingerprint.h"
#include "datapath/core.h"

/* A packet passes between stacked devices, or to all ports of a flood, within this time. */
constexpr uint64_t MAX_STACK_DELAY_NS = 250 * NS_PER_US;
constexpr uint64_t MIN_RETRANSMISSION_DELAY_NS = 50 * NS_PER_US;

enum { WAY_COUNT = 8, FOLLOWER_COUNT = 4, SAVED_COUNT = 512, LINK_COUNT = 1024, TICK_SHIFT = 10 };
enum { REMAINDER_CAPACITY = 1024 };
enum { MIN_SPLIT_DATAGRAM_SIZE = 1200 }; /* a smaller payload fits IPv6's minimum MTU */

typedef uint32_t u32x4 __attribute__((vector_size(4 * sizeof(uint32_t))));

/* One set of a set-associative table. The ticks wrap, and only select the way to evict. */
struct dedup_bucket {
	u32x4 tags[WAY_COUNT / 4], ticks[WAY_COUNT / 4];
};

/* Maps a key to candidate slots of an array. The array's owner must confirm each match. */
struct dedup_index {
	struct dedup_bucket *buckets;
	size_t bucket_mask;
};

/* One packet at one observation point. */
struct dedup_observation {
	struct fingerprint fingerprint;
	uint64_t time_ns;
	struct observation_point point;
};

/* A point at which copies of an entry's packets appear. */
struct dedup_follower {
	struct observation_point point;
	uint32_t seen_count; /* at most the entry's packet_count, modulo 2^32 */
};

/* A run of identical packets at one point. */
struct dedup_entry {
	struct dedup_observation first;
	uint64_t last_ns;
	uint32_t last_gap_ns; /* before the last packet, saturated; 0 while there is only one */
	uint32_t packet_count, follower_count;
	struct dedup_follower followers[FOLLOWER_COUNT];
};

/* The point is repeated here, so that a lookup need not fetch the entries of its own point. */
struct entry_reference {
	uint32_t slot;
	struct observation_point point;
};

/* The payload that is still to pass a point, of a packet that was split before that point. */
struct dedup_remainder {
	uint64_t key, time_ns;
	uint32_t seq, size;
};

/* A packet that dedup_table_save_burst has saved. */
struct saved_packet {
	alignas(CACHE_LINE) union {
		struct fingerprint fingerprint;
		uint8_t headers[IPV6_HEADER_LEN + TCP_PARSED_LEN]; /* from the IP header on */
	};
	uint64_t tick : 47, interface : 16, has_fingerprint : 1;
};
static_assert(sizeof(struct saved_packet) == CACHE_LINE, "a saved packet is one cache line");

struct dedup_table {
	struct saved_packet saved[SAVED_COUNT];
	uint64_t saved_count, inserted_count; /* the difference is not yet in `entries` */
	uint64_t retention_ns;
	uint32_t max_digest_size;

	struct dedup_index by_exact_key, by_invariant_key, by_remainder_key;
	struct dedup_entry *entries;
	struct entry_reference *references; /* the slots of by_invariant_key */
	struct dedup_remainder remainders[REMAINDER_CAPACITY];
	uint64_t last_split_ns;
	uint64_t links[LINK_COUNT]; /* hashes of pairs of points between which a copy has passed */

	struct packet_parser parser;
};

/* The index */

static bool init_index(struct dedup_index *index, size_t capacity)
{
	index->bucket_mask = capacity / WAY_COUNT - 1;
	index->buckets = calloc(capacity / WAY_COUNT, sizeof(*index->buckets));
	return index->buckets;
}

static size_t get_first_slot(const struct dedup_index *index, uint64_t key)
{
	return (key & index->bucket_mask) * WAY_COUNT;
}

/* Never 0, which an unused way has. */
static uint32_t get_tag(uint64_t key)
{
	return (uint32_t)(key >> 32) | 1;
}

/* Returns a bit for each way that may hold the key. */
static ALWAYS_INLINE uint64_t find_ways(const struct dedup_index *index, uint64_t key)
{
	const u32x4 *tags = index->buckets[key & index->bucket_mask].tags;
	u32x4 bits = ((tags[0] == get_tag(key)) & (u32x4){1, 2, 4, 8}) |
		     ((tags[1] == get_tag(key)) & (u32x4){16, 32, 64, 128});

	bits |= __builtin_shufflevector(bits, bits, 2, 3, 0, 1);
	return bits[0] | bits[1];
}

static ALWAYS_INLINE u32x4 max_u32x4(u32x4 a, u32x4 b)
{
	for (size_t i = 0; i < 4; i++)
		a[i] = a[i] > b[i] ? a[i] : b[i];
	return a;
}

static ALWAYS_INLINE size_t find_oldest_slot(const struct dedup_index *index, uint64_t key,
					     uint64_t time_ns)
{
	const struct dedup_bucket *bucket = &index->buckets[key & index->bucket_mask];
	/* One second ahead, since frames may arrive out of order. */
	const uint32_t horizon = (uint32_t)((time_ns + NS_PER_S) >> TICK_SHIFT);
	/* Each element is a way's age (the maximum if unused), with its index in the low bits. */
	const u32x4 first = ((horizon - bucket->ticks[0]) | (bucket->tags[0] == 0)) * WAY_COUNT,
		    second = ((horizon - bucket->ticks[1]) | (bucket->tags[1] == 0)) * WAY_COUNT;
	u32x4 ages = max_u32x4(first | (u32x4){0, 1, 2, 3}, second | (u32x4){4, 5, 6, 7});

	ages = max_u32x4(ages, __builtin_shufflevector(ages, ages, 2, 3, 0, 1));
	return get_first_slot(index, key) + max_u64(ages[0], ages[1]) % WAY_COUNT;
}

static ALWAYS_INLINE void assign_slot(struct dedup_index *index, size_t slot, uint64_t key,
				      uint64_t time_ns)
{
	struct dedup_bucket *bucket = &index->buckets[slot / WAY_COUNT];

	((uint32_t *)bucket->tags)[slot % WAY_COUNT] = get_tag(key);
	((uint32_t *)bucket->ticks)[slot % WAY_COUNT] = (uint32_t)(time_ns >> TICK_SHIFT);
}

/* The table */

struct dedup_table *dedup_table_new(size_t capacity, uint64_t retention_ns)
{
	struct dedup_table *table = aligned_alloc(alignof(struct dedup_table), sizeof(*table));
	const struct trumpet_options all_levels = {.tunnel_levels = TRUMPET_MAX_TUNNEL_LEVELS};

	if (!table)
		return NULL;
	memset(table, 0, sizeof(*table));
	table->retention_ns = retention_ns;
	table->max_digest_size = MAX_DIGEST_SIZE;
	table->entries = calloc(capacity, sizeof(*table->entries));
	table->references = calloc(capacity, sizeof(*table->references));
	table->parser.fragments = calloc(1, sizeof(*table->parser.fragments));
	tunnel_settings_init(&table->parser.tunnels, &all_levels, NULL);
	if (table->entries && table->references && table->parser.fragments &&
	    init_index(&table->by_exact_key, capacity) &&
	    init_index(&table->by_invariant_key, capacity) &&
	    init_index(&table->by_remainder_key, REMAINDER_CAPACITY))
		return table;
	dedup_table_free(table);
	return NULL;
}

void dedup_table_free(struct dedup_table *table)
{
	if (!table)
		return;
	free(table->by_exact_key.buckets);
	free(table->by_invariant_key.buckets);
	free(table->by_remainder_key.buckets);
	free(table->entries);
	free(table->references);
	free(table->parser.fragments);
	free(table);
}

void dedup_table_set_tunnel_ports(struct dedup_table *table, const struct tunnel_settings *tunnels)
{
	table->parser.tunnels = *tunnels;
	table->parser.tunnels.max_levels = TRUMPET_MAX_TUNNEL_LEVELS;
}

static uint64_t get_distance(uint64_t a, uint64_t b)
{
	return a > b ? a - b : b - a;
}

static uint32_t get_point_id(struct observation_point point)
{
	return (uint32_t)point.interface << 2 | point.direction;
}

static bool is_same_point(struct observation_point a, struct observation_point b)
{
	return get_point_id(a) == get_point_id(b);
}

static bool is_retained(const struct dedup_table *table, const struct dedup_entry *entry,
			uint64_t time_ns)
{
	return time_ns <= entry->last_ns + table->retention_ns &&
	       time_ns + table->retention_ns >= entry->first.time_ns;
}

static bool has_same_endpoints(const struct fingerprint *a, const struct fingerprint *b)
{
	return a->source == b->source && a->destination == b->destination;
}

static bool is_identical(const struct fingerprint *a, const struct fingerprint *b)
{
	return a->invariant_key == b->invariant_key && has_same_endpoints(a, b) &&
	       a->payload_size == b->payload_size && a->digest == b->digest;
}

static ALWAYS_INLINE void index_by_invariant_key(struct dedup_table *table, size_t entry_slot,
						 const struct dedup_observation *observed,
						 bool is_new)
{
	struct dedup_index *index = &table->by_invariant_key;
	const uint64_t key = observed->fingerprint.invariant_key;
	const size_t first_slot = get_first_slot(index, key);
	size_t slot = SIZE_MAX;

	FOR_EACH_BIT (way, is_new ? 0 : find_ways(index, key))
		if (table->references[first_slot + way].slot == entry_slot)
			slot = first_slot + way;
	if (slot == SIZE_MAX)
		slot = find_oldest_slot(index, key, observed->time_ns);
	table->references[slot] = (struct entry_reference){entry_slot, observed->point};
	assign_slot(index, slot, key, observed->time_ns);
}

/* Adds the packet to the entry of its own point, so that its copies can be found. */
static ALWAYS_INLINE void insert_observation(struct dedup_table *table,
					     const struct dedup_observation *observed, uint64_t key,
					     uint64_t ways)
{
	struct dedup_index *index = &table->by_exact_key;
	const uint64_t time_ns = observed->time_ns;
	struct dedup_entry *entry = NULL;

	FOR_EACH_BIT (way, ways) {
		struct dedup_entry *candidate = &table->entries[get_first_slot(index, key) + way];

		if (is_same_point(candidate->first.point, observed->point) &&
		    is_retained(table, candidate, time_ns) &&
		    is_identical(&candidate->first.fingerprint, &observed->fingerprint))
			entry = candidate;
	}

	const bool is_new = !entry;

	if (is_new) {
		entry = &table->entries[find_oldest_slot(index, key, time_ns)];
		entry->first = *observed;
		entry->packet_count = entry->follower_count = entry->last_gap_ns = 0;
	} else {
		entry->last_gap_ns =
			min_u64(sub_saturate_u64(time_ns, entry->last_ns), UINT32_MAX) | 1;
	}
	entry->packet_count++;
	entry->last_ns = time_ns;
	assign_slot(index, entry - table->entries, key, time_ns);
	index_by_invariant_key(table, entry - table->entries, observed, is_new);
}

/* Whether a packet can be a copy */

/* Two observations, in order of time. */
struct dedup_hop {
	const struct dedup_observation *from, *to;
};

static bool is_forwarded(struct dedup_hop hop)
{
	return hop.from->point.direction == DIRECTION_INGRESS &&
	       hop.to->point.direction != DIRECTION_INGRESS;
}

static bool is_routed(struct dedup_hop hop)
{
	return hop.from->fingerprint.ttl == hop.to->fingerprint.ttl + 1 &&
	       hop.from->point.direction != DIRECTION_EGRESS &&
	       hop.to->point.direction != DIRECTION_INGRESS;
}

/* 0 stands for a value that is absent or unknown. */
static bool is_conflict(uint32_t a, uint32_t b)
{
	return a && b && a != b;
}

/* Either packet may be the first segment of the other, or have a shorter captured length. */
static bool has_compatible_payload(const struct fingerprint *a, const struct fingerprint *b)
{
	if (a->payload_size != b->payload_size && !a->is_tcp &&
	    max_u64(a->payload_size, b->payload_size) < MIN_SPLIT_DATAGRAM_SIZE)
		return false;
	return a->digest_size == b->digest_size ? a->digest == b->digest
						: !is_conflict(a->prefix, b->prefix);
}

/* Whether NAT explains the changed addresses or ports. A proxied packet or a reply is no copy. */
static bool is_translated(struct dedup_hop hop)
{
	const struct fingerprint *from = &hop.from->fingerprint, *to = &hop.to->fingerprint;
	const enum packet_direction first = hop.from->point.direction,
				    second = hop.to->point.direction;
	const bool has_same_source = from->source == to->source;

	if (from->source == to->destination && from->destination == to->source)
		return false;
	if (first == DIRECTION_INGRESS && second == DIRECTION_EGRESS)
		return is_routed(hop) ||
		       (from->ttl == to->ttl &&
			(has_same_source || from->destination == to->destination));
	/* Linux translates a bridged packet's destination between the port and the bridge. */
	if (first == DIRECTION_INGRESS && second == DIRECTION_INGRESS)
		return has_same_source && from->ttl == to->ttl && (from->has_id || from->is_tcp) &&
		       hop.to->time_ns - hop.from->time_ns <= MAX_STACK_DELAY_NS;
	return first == second && is_routed(hop);
}

/* Whether a host could have turned the first observation into the second. */
static bool is_valid_hop(struct dedup_hop hop)
{
	const struct fingerprint *from = &hop.from->fingerprint, *to = &hop.to->fingerprint;

	if (!has_same_endpoints(from, to))
		return is_translated(hop);
	if (to->ttl > from->ttl && !from->has_id)
		return false;
	if (is_forwarded(hop) || is_routed(hop))
		return true;
	return !is_conflict(from->vni, to->vni) && !is_conflict(from->vlan, to->vlan) &&
	       (from->has_id || from->is_tcp || !is_conflict(from->link_source, to->link_source));
}

/*
 * For an observation at a point that is not yet a follower of `entry`: returns how many of the
 * entry's packets may still be in flight to it. A flow that has moved to another link gets 0.
 */
static uint32_t count_in_flight(struct dedup_table *table, const struct dedup_entry *entry,
				const struct dedup_observation *observed)
{
	const struct dedup_hop hop = observed->time_ns < entry->first.time_ns
					     ? (struct dedup_hop){observed, &entry->first}
					     : (struct dedup_hop){&entry->first, observed};
	const bool is_immediate = hop.to->time_ns - hop.from->time_ns <= MAX_STACK_DELAY_NS;

	if (!is_valid_hop(hop))
		return 0;
	if (is_forwarded(hop))
		return entry->packet_count;
	if (entry->last_gap_ns)
		return is_immediate ? entry->packet_count
				    : get_distance(observed->time_ns, entry->last_ns) <=
					      min_u64(entry->last_gap_ns / 2, MAX_STACK_DELAY_NS);

	/* Allow for queueing delay between two points that have shared a packet before. */
	const uint64_t link =
		fingerprint_mix(get_point_id(hop.from->point), get_point_id(hop.to->point));

	if (!is_immediate && !observed->fingerprint.has_id && !is_routed(hop) &&
	    table->links[link % LINK_COUNT] != link)
		return 0;
	table->links[link % LINK_COUNT] = link;
	return 1;
}

/* Whether an observation at the entry's own point, which stacked devices may share, is a copy. */
static bool is_recurrence(const struct dedup_entry *entry, const struct dedup_observation *observed)
{
	const struct fingerprint *packet = &observed->fingerprint;
	const uint64_t delay_ns = get_distance(observed->time_ns, entry->last_ns);

	if (!observed->point.is_shared ||
	    !is_valid_hop((struct dedup_hop){&entry->first, observed}))
		return false;
	if ((packet->has_id && !entry->last_gap_ns) ||
	    !has_same_endpoints(&entry->first.fingerprint, packet))
		return delay_ns <= MAX_STACK_DELAY_NS;
	/* Linux timestamps a received packet once, whatever devices it then passes. */
	return (!delay_ns && observed->point.direction == DIRECTION_INGRESS) ||
	       (packet->uses_sequence && delay_ns < MIN_RETRANSMISSION_DELAY_NS);
}

/* Returns whether the observation is a copy of one of the entry's packets, and counts it if so. */
static NOINLINE bool match_copy(struct dedup_table *table, struct dedup_entry *entry,
				const struct dedup_observation *observed)
{
	const struct dedup_hop hop = {&entry->first, observed};

	if (!is_retained(table, entry, observed->time_ns))
		return false;
	if (is_same_point(entry->first.point, observed->point))
		return is_recurrence(entry, observed);
	for (uint32_t i = 0; i < entry->follower_count; i++) {
		struct dedup_follower *follower = &entry->followers[i];

		if (!is_same_point(follower->point, observed->point))
			continue;
		if (!is_valid_hop(hop))
			return false;
		if (follower->seen_count == entry->packet_count)
			return observed->point.is_shared &&
			       (is_forwarded(hop) ||
				(observed->fingerprint.has_id && !entry->last_gap_ns));
		follower->seen_count++;
		return true;
	}

	const uint32_t in_flight = count_in_flight(table, entry, observed);

	if (!in_flight)
		return false;
	/* With more than FOLLOWER_COUNT egress ports, the last slot is overwritten. */
	entry->follower_count += entry->follower_count < FOLLOWER_COUNT;
	entry->followers[entry->follower_count - 1] =
		(struct dedup_follower){observed->point, entry->packet_count - in_flight + 1};
	return true;
}

/* Segments and fragments after the first */

static uint64_t get_remainder_key(const struct dedup_observation *observed)
{
	return fingerprint_mix(observed->fingerprint.source + get_point_id(observed->point),
			       observed->fingerprint.destination);
}

static struct dedup_remainder *find_remainder(struct dedup_table *table, uint64_t key)
{
	const size_t first_slot = get_first_slot(&table->by_remainder_key, key);

	FOR_EACH_BIT (way, find_ways(&table->by_remainder_key, key))
		if (table->remainders[first_slot + way].key == key)
			return &table->remainders[first_slot + way];
	return NULL;
}

static void expect_remainder(struct dedup_table *table, const struct dedup_observation *first_part,
			     uint32_t total_size)
{
	struct dedup_index *index = &table->by_remainder_key;
	const uint64_t key = get_remainder_key(first_part), time_ns = first_part->time_ns;
	const uint32_t size = first_part->fingerprint.payload_size;
	struct dedup_remainder *remainder =
		find_remainder(table, key)
			?: &table->remainders[find_oldest_slot(index, key, time_ns)];

	*remainder = (struct dedup_remainder){key, time_ns, first_part->fingerprint.seq + size,
					      total_size - size};
	assign_slot(index, remainder - table->remainders, key, time_ns);
	table->last_split_ns = time_ns;
}

/* Whether the packet is a later part of a split one. Earlier TCP segments may have been dropped. */
static bool match_remainder(struct dedup_table *table, const struct dedup_observation *observed)
{
	const struct fingerprint *part = &observed->fingerprint;

	if (!part->payload_size ||
	    get_distance(observed->time_ns, table->last_split_ns) > table->retention_ns)
		return false;

	struct dedup_remainder *remainder = find_remainder(table, get_remainder_key(observed));

	if (!remainder || get_distance(observed->time_ns, remainder->time_ns) > table->retention_ns)
		return false;

	const uint64_t size =
		(uint64_t)(part->is_tcp ? part->seq - remainder->seq : 0) + part->payload_size;

	if (size > remainder->size)
		return false;
	remainder->seq += size;
	remainder->size -= size;
	return true;
}

/* Observing */

static struct dedup_entry *get_referenced_entry(const struct dedup_table *table, size_t slot)
{
	return &table->entries[table->references[slot].slot];
}

/* Matches a packet that NAT, segmentation or the snap length has modified. */
static bool match_modified_copy(struct dedup_table *table, const struct dedup_observation *observed)
{
	/* A retransmission may have another size than its original, so the order matters. */
	enum { SAME_SIZE, LONGER, SHORTER, RANK_COUNT };
	const struct fingerprint *packet = &observed->fingerprint;
	const size_t first_slot = get_first_slot(&table->by_invariant_key, packet->invariant_key);
	uint64_t candidates[RANK_COUNT] = {0};

	FOR_EACH_BIT (way, find_ways(&table->by_invariant_key, packet->invariant_key)) {
		if (is_same_point(table->references[first_slot + way].point, observed->point) &&
		    !observed->point.is_shared)
			continue;

		const struct fingerprint *original =
			&get_referenced_entry(table, first_slot + way)->first.fingerprint;

		if (original->invariant_key == packet->invariant_key &&
		    !is_identical(original, packet) && has_compatible_payload(original, packet))
			candidates[original->payload_size == packet->payload_size  ? SAME_SIZE
				   : original->payload_size > packet->payload_size ? LONGER
										   : SHORTER] |=
				1U << way;
	}
	for (size_t rank = 0; rank < RANK_COUNT; rank++) {
		FOR_EACH_BIT (way, candidates[rank]) {
			struct dedup_entry *entry = get_referenced_entry(table, first_slot + way);

			if (!match_copy(table, entry, observed))
				continue;
			if (rank == LONGER)
				expect_remainder(table, observed,
						 entry->first.fingerprint.payload_size);
			return true;
		}
	}
	return match_remainder(table, observed);
}

/* Returns false if the frame is too truncated to be distinguished from others. */
static ALWAYS_INLINE bool fingerprint_frame(struct dedup_table *table,
					    const struct trumpet_frame *frame,
					    struct fingerprint *fingerprint)
{
	struct packet packet;

	table->parser.now_ns = frame->time_ns;

	const enum parse_result result =
		packet_parse(&table->parser, &packet, span_from_frame(frame), frame->link, 0);

	if (result != PARSE_OK) {
		fingerprint_bytes(fingerprint, frame);
		return result != PARSE_TRUNCATED;
	}
	fingerprint_packet(fingerprint, &packet, (const uint8_t *)frame->data + frame->captured,
			   table->max_digest_size);
	if (!packet.outer)
		fingerprint->link_source = fingerprint_link_source(frame);
	return true;
}

/* `saved` must hold an IP header without options or extensions, then TCP or UDP. */
static void fingerprint_saved(const struct saved_packet *saved, struct fingerprint *fingerprint)
{
	const uint8_t *ip = saved->headers;
	const bool is_ipv4 = ip_get_family(ip) == IPV4;
	const uint32_t ip_size = is_ipv4 ? IPV4_HEADER_LEN : IPV6_HEADER_LEN;
	const uint8_t protocol = ip[is_ipv4 ? IPV4_PROTOCOL : IPV6_NEXT_HEADER],
		      *transport = ip + ip_size;
	const bool is_tcp = protocol == IPPROTO_TCP;
	struct packet packet;

	packet.ip = ip;
	packet.tcp = is_tcp ? transport : NULL;
	packet.volume = is_ipv4 ? load_be16(ip + IPV4_LENGTH)
				: IPV6_HEADER_LEN + load_be16(ip + IPV6_LENGTH);
	packet.payload = packet.volume - ip_size -
			 (is_tcp ? (transport[TCP_DATA_OFFSET] >> 4) * 4 : UDP_HEADER_LEN);
	packet.ports = load_raw32(transport);
	packet.tags = protocol | (is_ipv4 ? 0 : TAGS_IPV6);
	packet.vni = 0;
	fingerprint_packet(fingerprint, &packet, transport + TCP_PARSED_LEN, PREFIX_SIZE);
}

static NOINLINE void insert_saved_packets(struct dedup_table *table, uint64_t now_ns)
{
	const uint64_t tick_mask = (UINT64_C(1) << 47) - 1;

	if (table->saved_count - table->inserted_count > SAVED_COUNT)
		table->inserted_count = table->saved_count - SAVED_COUNT;
	while (table->inserted_count < table->saved_count) {
		const struct saved_packet *saved =
			&table->saved[table->inserted_count++ % SAVED_COUNT];
		const uint64_t age_ns = (((now_ns >> TICK_SHIFT) - saved->tick) & tick_mask)
					<< TICK_SHIFT;
		struct dedup_observation observed;

		if (age_ns > table->retention_ns)
			continue;
		observed.time_ns = now_ns - age_ns;
		observed.point = (struct observation_point){.interface = saved->interface,
							    .direction = DIRECTION_INGRESS};
		if (saved->has_fingerprint)
			observed.fingerprint = saved->fingerprint;
		else
			fingerprint_saved(saved, &observed.fingerprint);

		const uint64_t key = fingerprint_get_exact_key(&observed.fingerprint);

		insert_observation(table, &observed, key, find_ways(&table->by_exact_key, key));
	}
}

bool dedup_table_observe(struct dedup_table *table, const struct trumpet_frame *frame,
			 struct observation_point point)
{
	struct dedup_observation observed;

	if (table->inserted_count < table->saved_count)
		insert_saved_packets(table, frame->time_ns);
	if (!fingerprint_frame(table, frame, &observed.fingerprint))
		return false;
	observed.time_ns = frame->time_ns;
	observed.point = point;

	const uint64_t key = fingerprint_get_exact_key(&observed.fingerprint);
	const uint64_t ways = find_ways(&table->by_exact_key, key);

	FOR_EACH_BIT (way, ways) {
		struct dedup_entry *entry =
			&table->entries[get_first_slot(&table->by_exact_key, key) + way];

		if (is_identical(&entry->first.fingerprint, &observed.fingerprint) &&
		    match_copy(table, entry, &observed))
			return true;
	}

	const bool is_copy = match_modified_copy(table, &observed);

	/* A modified copy is inserted too, since the next point shows it in its new form. */
	insert_observation(table, &observed, key, ways);
	return is_copy;
}

/* Saving bursts */

/* Saves the headers if fingerprint_saved can read them, and returns whether it did. */
static ALWAYS_INLINE bool save_plain_headers(struct saved_packet *saved,
					     const struct packet *packet,
					     const uint8_t *captured_end)
{
	const uint8_t *ip = packet->ip;
	const uint8_t protocol = packet->tags & TAGS_PROTOCOL;

	if (ip == packet->inner_ip_copy ||
	    !(packet->tcp || (protocol == IPPROTO_UDP && packet->payload)))
		return false;
	if (packet->tags & TAGS_IPV6) {
		if (ip[IPV6_NEXT_HEADER] != protocol ||
		    packet->volume - IPV6_HEADER_LEN != load_be16(ip + IPV6_LENGTH) ||
		    captured_end - ip < IPV6_HEADER_LEN + TCP_PARSED_LEN)
			return false;
		memcpy(saved->headers, ip, IPV6_HEADER_LEN + TCP_PARSED_LEN);
		return true;
	}
	if (*ip != IPV4_NO_OPTIONS || packet->volume != load_be16(ip + IPV4_LENGTH) ||
	    load_be16(ip + IPV4_FRAGMENT) & IPV4_FRAGMENT_BITS ||
	    captured_end - ip < IPV4_HEADER_LEN + TCP_PARSED_LEN)
		return false;
	memcpy(saved->headers, ip, IPV4_HEADER_LEN + TCP_PARSED_LEN);
	return true;
}

static NOINLINE void fingerprint_burst_packet(struct dedup_table *table,
					      const struct trumpet_core *core, size_t packet_index,
					      struct saved_packet *saved)
{
	const struct burst *burst = &core->burst;
	const struct trumpet_frame frame =
		burst->offloaded_mask
			? core->offload.originals[packet_index]
			: (struct trumpet_frame){burst->data[packet_index], core->now_ns,
						 burst->sizes[packet_index].captured,
						 .length = burst->sizes[packet_index].length};

	fingerprint_frame(table, &frame, &saved->fingerprint);
	saved->has_fingerprint = true;
}

void dedup_table_save_burst(struct dedup_table *table, const struct trumpet_core *core,
			    uint64_t time_ns, unsigned interface)
{
	const struct burst *burst = &core->burst;
	const size_t count = burst->offloaded_mask ? core->offload.original_count : burst->count;
	const uint64_t parsed = burst->offloaded_mask ? UINT64_MAX : burst->scalar_mask;
	/* The core's parse is missing for these packets, or describes a tunnel's outer packet. */
	const uint64_t unusable = burst->offloaded_mask || !core->parser.tunnels.max_levels
					  ? UINT64_MAX
					  : burst->skip_mask;
	const uint64_t first = table->saved_count;

	if (UNLIKELY(!first)) {
		table->max_digest_size = PREFIX_SIZE;
		table->parser.tunnels = core->parser.tunnels;
		table->parser.tunnels.max_levels = core->parser.tunnels.max_levels ?: 1;
	}
	for (size_t i = 0; i < count; i++) {
		struct saved_packet *saved = &table->saved[(first + i) % SAVED_COUNT];

		memcpy(saved->headers, burst->header_copies[i] + HEADER_COPY_IP,
		       sizeof(saved->headers));
		saved->tick = time_ns >> TICK_SHIFT;
		saved->interface = interface;
		saved->has_fingerprint = false;
	}
	FOR_EACH_BIT (i, parsed & low_bits(count)) {
		struct saved_packet *saved = &table->saved[(first + i) % SAVED_COUNT];

		if (unusable >> i & 1 ||
		    !save_plain_headers(saved, &burst->packets[i],
					burst->data[i] + burst->sizes[i].captured))
			fingerprint_burst_packet(table, core, i, saved);
	}
	table->saved_count += count;
}
