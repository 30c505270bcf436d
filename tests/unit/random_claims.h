/* Random claims, drawn from so few addresses, hosts and MACs that they collide. */
#pragma once

#include "app/synthetic/traffic.h"
#include "protocol/owned_ranges.h"

/* The addresses are the highest of each family, where sums would overflow. */
enum { ADDRESS_COUNT = 8, HOST_COUNT = 4 };

/* Bit ADDRESS_COUNT * family + n stands for the family's nth address. */
typedef uint32_t address_bitmap;

static inline u128 get_first_address(enum family family)
{
	return field_get_max(FIELD_SRC_IP, family) - (ADDRESS_COUNT - 1);
}

static inline struct owned_range make_random_claim(uint64_t *random)
{
	const enum family family = random_below(random, FAMILIES);
	const uint64_t low = random_below(random, ADDRESS_COUNT);
	const uint64_t span =
		random_below(random, 3) ? 0 : random_below(random, ADDRESS_COUNT - low);
	struct owned_range claim = {.family = family};

	claim.range = (struct value_range){get_first_address(family) + low,
					   get_first_address(family) + low + span};
	claim.host = random_below(random, HOST_COUNT);
	claim.kind = random_below(random, OWNED_DECLARED + 1);
	claim.mac[random_below(random, 2) * (MAC_BYTES - 1)] = random_below(random, 2);
	return claim;
}

static inline bool are_claims_equal(const struct owned_range *a, const struct owned_range *b)
{
	return a->family == b->family && a->range.low == b->range.low &&
	       a->range.high == b->range.high && a->host == b->host && a->kind == b->kind &&
	       !memcmp(a->mac, b->mac, MAC_BYTES);
}

static inline size_t count_claim(const struct owned_ranges *claims, const struct owned_range *claim)
{
	size_t count = 0;

	for (size_t i = 0; i < claims->list.count; i++)
		count += are_claims_equal(&claims->list.items[i], claim);
	return count;
}

static inline address_bitmap get_set_bitmap(const struct value_set *set)
{
	address_bitmap bitmap = 0;

	for (unsigned bit = 0; bit < FAMILIES * ADDRESS_COUNT; bit++) {
		const enum family family = bit / ADDRESS_COUNT;

		bitmap |= value_set_contains(set, family,
					     get_first_address(family) + bit % ADDRESS_COUNT)
			  << bit;
	}
	return bitmap;
}

static inline address_bitmap get_claim_bitmap(const struct owned_range *claim)
{
	const struct value_set set = owned_range_as_set(claim);

	return get_set_bitmap(&set);
}
