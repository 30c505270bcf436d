/*
 * How a threshold is split among hosts. These pure functions are part of the protocol: hosts and
 * the controller must agree on them.
 *
 * Each host has a share of an event's thresholds, and the shares add up to at most SHARE_TOTAL. A
 * host suppresses a group that passes no threshold scaled by its share, so a group that every host
 * suppresses passes none in the sum and cannot fire. A share of 0 suppresses nothing.
 */
#pragma once

#include "aggregate/row_table.h"
#include "util/hash.h"

enum { SHARE_TOTAL = 1 << 20, MAX_LOAD = 2 * SHARE_TOTAL };

/* Returns the minimum share that suppresses a group with this screened_group.load, or MAX_LOAD. */
static inline uint32_t load_from_fraction(double fraction)
{
	/* Rounded up past any floating-point error, which also covers an inclusive threshold. */
	return fraction < 1.5 ? (uint32_t)(fraction * SHARE_TOTAL * (1 + 1e-9)) + 1 : MAX_LOAD;
}

/*
 * Identifies a group in a poll. All groups with one fingerprint are collected from every host, so a
 * collision costs only traffic.
 */
static inline uint32_t group_key_fingerprint(const struct flow_key *key, uint32_t fields)
{
	const uint64_t multiplier = UINT64_C(0x9e3779b97f4a7c15);
	const uint64_t words[] = {
		(uint64_t)key->src,
		(uint64_t)(key->src >> 64),
		(uint64_t)key->dst,
		(uint64_t)(key->dst >> 64),
		key->src_port | (uint64_t)key->dst_port << 16 | (uint64_t)key->vlan << 32,
		key->vni | (uint64_t)key->protocol << 32,
	};
	uint64_t hash = multiplier;

	for (size_t i = 0; i < ARRAY_SIZE(words); i++)
		hash = hash_fold(hash ^ words[i], multiplier);
	for (uint32_t count = group_key_count_words(fields); count; count--)
		hash = hash_fold(hash ^ *group_key_get_extension(key, count), multiplier);
	return (uint32_t)hash;
}
