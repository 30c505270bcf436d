/* Finds which host counts a group, by the host's copy of the address map. */
#include "host/uplink/host_map.h"

/* Hosts may disagree on an address's owner in the windows that start this soon after a change. */
constexpr uint64_t OWNER_DOUBT_NS = NS_PER_S;

enum { CACHE_BITS = 15 };

/* How the addresses of a prefix relate to the map. */
enum range_flag {
	RANGE_LOCAL = GROUP_LOCAL,   /* this host owns all of them */
	RANGE_REMOTE = GROUP_REMOTE, /* other hosts do */
	RANGE_UNOWNED = 1 << 2,	     /* no host owns any, so the other end decides */
	RANGE_CHANGED = 1 << 3,	     /* one is in recent[0], and the next bit is for recent[1] */
};

/* All zeros matches no prefix. */
struct __attribute__((packed, aligned(4))) cached_range {
	u128 address;
	uint16_t tag; /* the prefix's length and family */
	uint16_t flags;
};

static NOINLINE uint16_t classify_range(const struct host_map *map, const struct key_set *keys,
					const struct flow_key *key, enum field field)
{
	const struct flow_key mask = key_set_mask(keys, key->family),
			      masked = key_masked(key, &mask);
	const struct value_range range = key_set_get_range(keys, &masked, field);
	const struct value_set group = range_as_set(&range, key->family);
	const bool is_own = value_set_overlaps(&group, &map->owners.own);
	uint16_t flags = 0;

	for (size_t i = 0; i < ARRAY_SIZE(map->recent); i++)
		flags |= value_set_overlaps(&group, &map->recent[i].addresses) ? RANGE_CHANGED << i
									       : 0;
	if (is_own == value_set_overlaps(&group, &map->owners.others))
		return flags | (is_own ? 0 : RANGE_UNOWNED);
	if (!value_set_covers(is_own ? &map->owners.own : &map->owners.others, &group))
		return flags;
	return flags | (is_own ? RANGE_LOCAL : RANGE_REMOTE);
}

/* One of the event's addresses, for all rows of a window. */
struct range_finder {
	const struct key_set *keys;
	enum field field;
	size_t key_offset;
	u128 masks[FAMILIES];
	uint16_t tags[FAMILIES];
};

static struct range_finder create_finder(const struct key_set *keys, enum field field)
{
	const bool is_source = field == FIELD_SRC_IP;
	struct range_finder finder = {keys, field,
				      .key_offset = is_source ? offsetof(struct flow_key, src)
							      : offsetof(struct flow_key, dst)};

	for (enum family family = 0; family < FAMILIES; family++) {
		const unsigned length = (is_source ? keys->src_length : keys->dst_length)[family];

		finder.masks[family] = prefix_mask(length, address_bits(family));
		finder.tags[family] = (length + 1) * FAMILIES + family;
	}
	return finder;
}

static ALWAYS_INLINE uint16_t find_range(struct host_map *map, const struct range_finder *finder,
					 const struct flow_key *key)
{
	const u128 address = *(const u128 *)((const char *)key + finder->key_offset) &
			     finder->masks[key->family];
	const uint16_t tag = finder->tags[key->family];
	const uint64_t hash =
		((uint64_t)address + (uint64_t)(address >> 64) * hash_secret[0] + tag) *
		HASH_GOLDEN_RATIO;
	struct cached_range scratch = {0};
	struct cached_range *entry = map->cache ? &map->cache[hash >> (64 - CACHE_BITS)] : &scratch;

	if (UNLIKELY(entry->address != address || entry->tag != tag))
		*entry = (struct cached_range){
			address, tag, classify_range(map, finder->keys, key, finder->field)};
	return entry->flags;
}

/*
 * Inside a tunnel, a host can still count a group that another host owns. Hosts may also disagree
 * on the owner of a group whose addresses changed recently. Suppressing nothing is safe in both
 * cases.
 */
void host_map_find_owners(struct host_map *map, const struct event_def *event, uint64_t start_ns,
			  const struct row_table *rows, uint8_t *owners)
{
	enum { MIN_CACHED_ROWS = 256 };
	size_t range_count = value_set_count_ranges(&map->owners.own) +
			     value_set_count_ranges(&map->owners.others);
	struct range_finder finders[2];
	uint16_t doubt_flags = 0;
	int finder_count = 0;

	for (size_t i = 0; i < ARRAY_SIZE(map->recent); i++) {
		range_count += value_set_count_ranges(&map->recent[i].addresses);
		if (start_ns < map->recent[i].effective_ns + OWNER_DOUBT_NS)
			doubt_flags |= RANGE_CHANGED << i;
	}
	for (; finder_count < 2; finder_count++) {
		const enum field field = event_get_deciding_field(event, finder_count);

		if (!(event->per.fields & 1U << field))
			break;
		finders[finder_count] = create_finder(&event->per, field);
	}
	if (event->per.fields & TRUMPET_HOST || !finder_count || !range_count) {
		memset(owners, event->per.fields & TRUMPET_HOST ? GROUP_LOCAL : GROUP_SHARED,
		       rows->count);
		return;
	}
	if (!map->cache && rows->count >= MIN_CACHED_ROWS)
		map->cache = calloc(1 << CACHE_BITS, sizeof(*map->cache));
	for (uint32_t i = 0; i < rows->count; i++) {
		const struct flow_key *key = &row_table_at(rows, i)->key;
		uint16_t flags = find_range(map, &finders[0], key);

		if (finder_count > 1 && (flags & (RANGE_UNOWNED | doubt_flags)) == RANGE_UNOWNED)
			flags = find_range(map, &finders[1], key);
		owners[i] =
			flags & doubt_flags ? GROUP_REMOTE : flags & (RANGE_LOCAL | RANGE_REMOTE);
	}
}
