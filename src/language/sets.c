/* Sets of field values and sets of group keys. */
#include "language/sets.h"

#include <endian.h>
#include <stdlib.h>

#include "language/filter_value.h"

/* Returns the first range that ends at or above `value`, or NULL. */
static const struct value_range *find_lower_bound(const struct value_set *set, enum family family,
						  u128 value)
{
	const struct value_range *ranges = set->ranges[family];
	uint32_t low = 0, high = set->count[family];

	while (low < high) {
		const uint32_t middle = low + (high - low) / 2;
		if (value > ranges[middle].high)
			low = middle + 1;
		else
			high = middle;
	}
	return low < set->count[family] ? &ranges[low] : NULL;
}

bool value_set_contains(const struct value_set *set, enum family family, u128 value)
{
	const struct value_range *range = find_lower_bound(set, family, value);

	return range && range->low <= value;
}

struct key_set key_set_union(struct key_set a, struct key_set b)
{
	a.fields |= b.fields;
	a.hide_zero_tags |= b.hide_zero_tags;
	for (int family = 0; family < FAMILIES; family++) {
		a.src_length[family] = (uint8_t)max_u64(a.src_length[family], b.src_length[family]);
		a.dst_length[family] = (uint8_t)max_u64(a.dst_length[family], b.dst_length[family]);
		for (size_t i = 0; i < ARRAY_SIZE(a.extended_lengths); i++)
			a.extended_lengths[i][family] = (uint8_t)max_u64(
				a.extended_lengths[i][family], b.extended_lengths[i][family]);
	}
	return a;
}

static bool has_field(const struct key_set *keys, enum field field)
{
	return keys->fields >> field & 1;
}

struct flow_key key_set_mask(const struct key_set *keys, enum family family)
{
	const unsigned bits = address_bits(family);

	return (struct flow_key){
		.src = has_field(keys, FIELD_SRC_IP) ? prefix_mask(keys->src_length[family], bits)
						     : 0,
		.dst = has_field(keys, FIELD_DST_IP) ? prefix_mask(keys->dst_length[family], bits)
						     : 0,
		.src_port = has_field(keys, FIELD_SRC_PORT) ? UINT16_MAX : 0,
		.dst_port = has_field(keys, FIELD_DST_PORT) ? UINT16_MAX : 0,
		.vlan = has_field(keys, FIELD_VLAN) ? UINT16_MAX : 0,
		.protocol = has_field(keys, FIELD_PROTOCOL) ? UINT8_MAX : 0,
		.family = has_field(keys, FIELD_SRC_IP) || has_field(keys, FIELD_DST_IP) ? UINT8_MAX
											 : 0,
		.vni = has_field(keys, FIELD_VNI) ? UINT32_MAX : 0,
		.host = has_field(keys, FIELD_HOST) ? UINT32_MAX : 0,
	};
}

static void write_address(uint8_t out[16], u128 address, enum family family)
{
	const u128 aligned = family == IPV4 ? address << 96 : address;
	const uint64_t halves[] = {htobe64(aligned >> 64), htobe64(aligned)};

	memcpy(out, halves, sizeof(halves));
}

void key_set_describe(const struct key_set *keys, const struct flow_key *key,
		      struct trumpet_group *group)
{
	*group = (struct trumpet_group){
		.fields = keys->fields & ~EXTENDED_FIELDS,
		.protocol = key->protocol,
		.src_port = key->src_port,
		.dst_port = key->dst_port,
		.vlan = key->vlan,
		.vni = key->vni,
	};
	if (keys->hide_zero_tags)
		group->fields &= ~((key->vlan ? 0 : TRUMPET_VLAN) | (key->vni ? 0 : TRUMPET_VNI));
	if (keys->fields & (TRUMPET_SRC_IP | TRUMPET_DST_IP)) {
		group->ip_version = key->family == IPV4 ? 4 : 6;
		group->src_length = keys->src_length[key->family];
		group->dst_length = keys->dst_length[key->family];
		write_address(group->src_ip, key->src, key->family);
		write_address(group->dst_ip, key->dst, key->family);
	}
}

struct value_range key_set_get_range(const struct key_set *keys, const struct flow_key *key,
				     enum field field)
{
	const uint8_t *lengths = field == FIELD_SRC_IP ? keys->src_length : keys->dst_length;

	return range_from_prefix(key->family, key_get_field(key, field), lengths[key->family]);
}

struct flow_key key_from_group(const struct trumpet_group *group)
{
	const enum family family = group->ip_version == 6 ? IPV6 : IPV4;

	return (struct flow_key){
		.src = address_load(family, group->src_ip),
		.dst = address_load(family, group->dst_ip),
		.src_port = group->src_port,
		.dst_port = group->dst_port,
		.vlan = group->vlan,
		.protocol = group->protocol,
		.family = family,
		.vni = group->vni,
	};
}

u128 field_get_max(enum field field, enum family family)
{
	if (is_address_field(field))
		return prefix_mask(address_bits(family), address_bits(family));
	switch (field) {
	case FIELD_SRC_MAC:
	case FIELD_DST_MAC:
		return prefix_mask(MAC_BITS, MAC_BITS);
	case FIELD_DIRECTION:
		return 1;
	case FIELD_DSCP:
		return 63;
	case FIELD_DNS_RCODE:
		return 15;
	case FIELD_ICMP_TYPE:
	case FIELD_ICMP_CODE:
	case FIELD_PROTOCOL:
		return UINT8_MAX;
	case FIELD_VLAN:
		return 4095;
	case FIELD_VNI:
		return (1 << 24) - 1;
	default:
		return UINT16_MAX;
	}
}

struct value_range range_from_prefix(enum family family, u128 address, unsigned length)
{
	const u128 mask = prefix_mask(length, address_bits(family));

	return (struct value_range){address & mask,
				    address | (field_get_max(FIELD_SRC_IP, family) & ~mask)};
}

static unsigned count_trailing_zeros(u128 value)
{
	if ((uint64_t)value)
		return (unsigned)__builtin_ctzll((uint64_t)value);
	return value ? 64 + (unsigned)__builtin_ctzll((uint64_t)(value >> 64)) : 128;
}

unsigned range_get_first_prefix(struct value_range range, unsigned bits)
{
	const u128 size = range.high - range.low + 1; /* 0 for all of IPv6 */
	unsigned size_bits = 128;

	if (size >> 64)
		size_bits = 127 - (unsigned)__builtin_clzll((uint64_t)(size >> 64));
	else if (size)
		size_bits = 63 - (unsigned)__builtin_clzll((uint64_t)size);
	return bits - (unsigned)min_u64(min_u64(count_trailing_zeros(range.low), size_bits), bits);
}

static int compare_ranges(const void *a, const void *b)
{
	const struct value_range *x = a, *y = b;

	return (x->low > y->low) - (x->low < y->low);
}

uint32_t ranges_normalize(struct value_range *ranges, size_t count)
{
	size_t last = 0, sorted = 1;

	while (sorted < count && ranges[sorted - 1].low <= ranges[sorted].low)
		sorted++;
	if (sorted < count)
		qsort(ranges, count, sizeof(*ranges), compare_ranges);
	for (size_t i = 1; i < count; i++) {
		if (ranges[i].low > ranges[last].high && ranges[i].low - ranges[last].high > 1)
			ranges[++last] = ranges[i];
		else if (ranges[i].high > ranges[last].high)
			ranges[last].high = ranges[i].high;
	}
	return count ? (uint32_t)last + 1 : 0;
}

bool value_set_union(struct arena *arena, const struct value_set *a, const struct value_set *b,
		     struct value_set *result)
{
	struct value_set merged;

	for (int family = 0; family < FAMILIES; family++) {
		const struct value_range *x = a->ranges[family], *y = b->ranges[family];
		const size_t x_count = a->count[family], y_count = b->count[family];
		struct value_range *ranges =
			ARENA_NEW(arena, struct value_range, x_count + y_count);
		if (!ranges)
			return false;
		for (size_t i = 0, j = 0; i < x_count || j < y_count;) {
			struct value_range *next = &ranges[i + j];
			*next = j == y_count || (i < x_count && x[i].low < y[j].low) ? x[i++]
										     : y[j++];
		}
		merged.ranges[family] = ranges;
		merged.count[family] = ranges_normalize(ranges, x_count + y_count);
	}
	*result = merged;
	return true;
}

bool value_set_intersection(struct arena *arena, const struct value_set *a,
			    const struct value_set *b, struct value_set *result)
{
	for (enum family family = 0; family < FAMILIES; family++) {
		const struct value_range *x = a->ranges[family], *y = b->ranges[family];
		struct value_range *ranges =
			ARENA_NEW(arena, struct value_range, a->count[family] + b->count[family]);
		uint32_t count = 0;

		if (!ranges)
			return false;
		for (uint32_t i = 0, j = 0; i < a->count[family] && j < b->count[family];) {
			const bool is_x_first = x[i].high < y[j].high;
			const struct value_range common = {x[i].low > y[j].low ? x[i].low
									       : y[j].low,
							   is_x_first ? x[i].high : y[j].high};

			if (common.low <= common.high)
				ranges[count++] = common;
			i += is_x_first;
			j += !is_x_first;
		}
		result->ranges[family] = ranges;
		result->count[family] = count;
	}
	return true;
}

bool value_set_equal(const struct value_set *a, const struct value_set *b)
{
	for (int family = 0; family < FAMILIES; family++) {
		const uint32_t count = a->count[family];
		if (count != b->count[family] || (count && a->ranges[family] != b->ranges[family] &&
						  memcmp(a->ranges[family], b->ranges[family],
							 count * sizeof(struct value_range)) != 0))
			return false;
	}
	return true;
}

bool value_set_overlaps(const struct value_set *a, const struct value_set *b)
{
	if (value_set_count_ranges(a) > value_set_count_ranges(b))
		return value_set_overlaps(b, a);
	for (int family = 0; family < FAMILIES; family++) {
		for (uint32_t i = 0; i < a->count[family]; i++) {
			const struct value_range *found =
				find_lower_bound(b, family, a->ranges[family][i].low);
			if (found && found->low <= a->ranges[family][i].high)
				return true;
		}
	}
	return false;
}

bool value_set_covers(const struct value_set *superset, const struct value_set *subset)
{
	for (int family = 0; family < FAMILIES; family++) {
		for (uint32_t i = 0; i < subset->count[family]; i++) {
			const struct value_range range = subset->ranges[family][i];
			const struct value_range *found =
				find_lower_bound(superset, family, range.high);
			if (!found || found->low > range.low)
				return false;
		}
	}
	return true;
}
