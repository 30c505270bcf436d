#include "protocol/owned_ranges.h"

void owned_ranges_free(struct owned_ranges *ranges)
{
	VECTOR_FREE(&ranges->list);
}

static int compare_owned_ranges(const void *left, const void *right)
{
	const struct owned_range *a = left, *b = right;

	if (a->family != b->family)
		return COMPARE(a->family, b->family);
	if (a->range.low != b->range.low)
		return COMPARE(a->range.low, b->range.low);
	if (a->range.high != b->range.high)
		return COMPARE(a->range.high, b->range.high);
	if (a->host != b->host)
		return COMPARE(a->host, b->host);
	return a->kind != b->kind ? COMPARE(a->kind, b->kind) : memcmp(a->mac, b->mac, MAC_BYTES);
}

void owned_ranges_deduplicate(struct owned_ranges *ranges)
{
	struct owned_range *items = ranges->list.items;
	size_t kept = 0;

	for (size_t i = 0; i < ranges->list.count; i++)
		if (!kept || compare_owned_ranges(&items[kept - 1], &items[i]) != 0)
			items[kept++] = items[i];
	ranges->list.count = kept;
}

void owned_ranges_sort(struct owned_ranges *ranges)
{
	struct owned_range *items = ranges->list.items;
	size_t sorted_count = 1;

	while (sorted_count < ranges->list.count &&
	       compare_owned_ranges(&items[sorted_count - 1], &items[sorted_count]) <= 0)
		sorted_count++;
	if (sorted_count < ranges->list.count)
		qsort(items, ranges->list.count, sizeof(*items), compare_owned_ranges);
	owned_ranges_deduplicate(ranges);
}

bool owned_ranges_add_set(struct owned_ranges *ranges, const struct value_set *set,
			  enum ownership_kind kind)
{
	for (enum family family = 0; family < FAMILIES; family++)
		for (uint32_t i = 0; i < set->count[family]; i++)
			if (!VECTOR_PUSH(&ranges->list,
					 (struct owned_range){set->ranges[family][i],
							      .family = family, .kind = kind}))
				return false;
	return true;
}

bool owned_ranges_append(struct owned_ranges *ranges, const struct owned_ranges *source)
{
	return owned_ranges_subtract(source, &(struct owned_ranges){0}, ranges);
}

bool owned_ranges_subtract(const struct owned_ranges *a, const struct owned_ranges *b,
			   struct owned_ranges *difference)
{
	size_t b_index = 0;

	VECTOR_FOR_EACH (owned, &a->list) {
		while (b_index < b->list.count &&
		       compare_owned_ranges(&b->list.items[b_index], owned) < 0)
			b_index++;
		if (b_index < b->list.count &&
		    compare_owned_ranges(&b->list.items[b_index], owned) == 0)
			continue;
		if (!VECTOR_PUSH(&difference->list, *owned))
			return false;
	}
	return true;
}

bool owned_ranges_update(struct owned_ranges *ranges, const struct owned_ranges *removed,
			 const struct owned_ranges *added)
{
	struct owned_ranges merged = {0};

	if (!VECTOR_RESERVE(&merged.list, ranges->list.count + added->list.count))
		return false;
	owned_ranges_subtract(ranges, removed, &merged);

	/* Merges from the end, where the free capacity is. */
	struct owned_range *items = merged.list.items;
	size_t old_count = merged.list.count, added_count = added->list.count;

	merged.list.count += added_count;
	while (added_count) {
		const struct owned_range *last_added = &added->list.items[added_count - 1];
		struct owned_range *target = &items[old_count + added_count - 1];

		if (old_count && compare_owned_ranges(&items[old_count - 1], last_added) > 0)
			*target = items[--old_count];
		else
			*target = added->list.items[--added_count];
	}
	owned_ranges_deduplicate(&merged);
	owned_ranges_free(ranges);
	*ranges = merged;
	return true;
}

static bool is_selected(const struct owned_range *owned, struct owner_filter filter)
{
	return filter.kind_mask >> owned->kind & 1 &&
	       (owned->host == filter.host) != filter.is_host_excluded;
}

bool owned_ranges_to_set(const struct owned_ranges *ranges, struct owner_filter filter,
			 struct arena *arena, struct value_set *set)
{
	size_t counts[FAMILIES] = {0};
	struct value_range *selected[FAMILIES];

	for (size_t i = 0; i < ranges->list.count; i++)
		counts[ranges->list.items[i].family] += is_selected(&ranges->list.items[i], filter);
	for (enum family family = 0; family < FAMILIES; family++) {
		selected[family] = ARENA_NEW(arena, struct value_range, counts[family]);
		if (!selected[family])
			return false;
		counts[family] = 0;
	}
	VECTOR_FOR_EACH (owned, &ranges->list) {
		if (is_selected(owned, filter))
			selected[owned->family][counts[owned->family]++] = owned->range;
	}
	for (enum family family = 0; family < FAMILIES; family++) {
		set->ranges[family] = selected[family];
		set->count[family] = ranges_normalize(selected[family], counts[family]);
	}
	return true;
}

void wire_put_range(struct buffer *out, enum family family, struct value_range range)
{
	wire_put_address(out, family, range.low);
	wire_put_address(out, family, range.high - range.low);
}

struct value_range wire_get_range(struct wire_reader *in, enum family *family)
{
	enum family span_family;
	const u128 low = wire_get_address(in, family), span = wire_get_address(in, &span_family);

	if (span_family != *family || span > field_get_max(FIELD_SRC_IP, *family) - low)
		wire_fail(in);
	return (struct value_range){low, low + span};
}

void owned_ranges_encode(struct buffer *out, const struct owned_ranges *ranges,
			 enum ranges_encoding encoding)
{
	wire_put_varint(out, ranges->list.count);
	VECTOR_FOR_EACH (owned, &ranges->list) {
		uint64_t mac = 0;

		wire_put_varint(out, encoding == ENCODING_MAP ? owned->host : owned->kind);
		wire_put_range(out, owned->family, owned->range);
		for (size_t byte = 0; encoding == ENCODING_REPORT && byte < MAC_BYTES; byte++)
			mac = mac << 8 | owned->mac[byte];
		if (encoding == ENCODING_REPORT)
			wire_put_varint(out, mac);
	}
}

void owned_ranges_decode(struct wire_reader *in, struct owned_ranges *ranges,
			 enum ranges_encoding encoding)
{
	for (uint64_t count = wire_get_varint(in); count && !in->failed; count--) {
		struct owned_range owned = {0};
		enum family family;

		if (encoding == ENCODING_MAP)
			owned.host = wire_get_bounded(in, MAX_HOSTS - 1);
		else
			owned.kind = wire_get_bounded(in, OWNED_DECLARED);
		owned.range = wire_get_range(in, &family);
		owned.family = family;

		uint64_t mac = encoding == ENCODING_REPORT ? wire_get_varint(in) : 0;

		for (size_t byte = MAC_BYTES; byte-- > 0; mac >>= 8)
			owned.mac[byte] = (uint8_t)mac;
		if (!VECTOR_PUSH(&ranges->list, owned))
			wire_fail(in);
	}
	owned_ranges_sort(ranges);
}
