/*
 * Defines parse_burst, a simd_parser_fn. The including file must first define:
 *
 *   LANES, vec          a vector of LANES 64-bit words, one per frame
 *   vmask               a boolean per lane, on which `&`, `|` and `~` work
 *   vec_load_pairs      16 bytes from every other header copy
 *   vec_unpack_low, vec_unpack_high   the first or second words of two such loads, in frame order
 *   vec_shuffle_pairs   permutes the bytes within each 16
 *   vec_mul_u32, vec_equal, vec_greater (signed), vec_blend and vmask_to_bits
 */
#pragma once

#include "datapath/simd/copy_headers.h"
#include "datapath/simd/parse_headers.h"

struct __attribute__((may_alias)) vec_column {
	vec value;
};

/* LANES elements of one of the burst's arrays, from `cell` on, as a vector. */
#define COLUMN(cell) (((struct vec_column *)&(cell))->value)

enum { ALL_LANES = (1 << LANES) - 1 };

/* What the frames of a burst may have. The vector loop is compiled for each combination. */
struct parse_variant {
	bool has_ipv6, has_encap;
};

/* Flows */

SIMD_INLINE vec vec_nh_hash(vec words, uint64_t secret)
{
	typedef uint32_t halves __attribute__((vector_size(sizeof(vec))));
	const vec keyed = (vec)((halves)words + (halves)vec_broadcast(secret));

	return vec_mul_u32(keyed, keyed >> 32);
}

SIMD_INLINE void store_flow_ids(const struct flow_table *table, struct flow_lookups *lookups,
				size_t i, const struct header_fields *fields, vec tags, vec vni,
				struct parse_variant variant, bool reversed)
{
	const vec ports_tags =
		tags | (reversed ? vec_shuffle(fields->ports_and_seq, 0x8080808001000302)
				 : fields->ports_and_seq & UINT32_MAX);
	const struct vec_pair from = reversed ? fields->destination : fields->source;
	const struct vec_pair to = reversed ? fields->source : fields->destination;
	vec id[2] = {reversed ? vec_shuffle(fields->ipv4_addresses, 0x0302010007060504)
			      : fields->ipv4_addresses,
		     ports_tags};

	for (size_t half = 0; half < 2; half++) {
		const struct flow_id_secret *secret = &table->id_secrets[half];

		if (variant.has_ipv6)
			id[half] = vec_blend(
				fields->is_ipv6,
				(half ? to.second : from.second) +
					vec_nh_hash(from.first, secret->source) +
					vec_nh_hash(to.first, secret->destination) +
					vec_nh_hash(ports_tags | (to.second & FLOW_ID_IN_USE),
						    secret->ports_tags),
				id[half]);
		if (variant.has_encap)
			id[half] += vec_mul_u32(vni, vec_broadcast(secret->vni));
	}
	COLUMN(lookups->id_a[i]) = id[0];
	COLUMN(lookups->id_b[i]) = id[1] | FLOW_ID_IN_USE;
}

SIMD_INLINE void store_home_slots(const struct flow_table *restrict table,
				  struct flow_lookups *restrict lookups, size_t count)
{
	for (size_t i = 0; i < count; i += LANES) {
		const vec sum = vec_nh_hash(COLUMN(lookups->id_a[i]), table->secret[0]) +
				vec_nh_hash(COLUMN(lookups->id_b[i]), table->secret[1]);
		const vec mixed = vec_mul_u32(sum ^ sum >> 32, vec_broadcast(table->secret[2]));

		COLUMN(lookups->home[i]) = (uintptr_t)table->slots +
					   (vec_mul_u32(mixed, vec_broadcast(table->home_count)) >>
					    32) * sizeof(struct flow);
		for (size_t lane = 0; lane < LANES; lane++)
			prefetch(lookups->home[i + lane]);
	}
}

/* Frames */

/* As in burst.ip. */
SIMD_INLINE vec get_stripped_vlans(struct burst *burst, size_t i)
{
	return (COLUMN(burst->sizes[i]) >> 48 & VLAN_ID_MASK) << (32 + TAGS_VLAN_SHIFT);
}

/* Parses LANES frames from `i` on. Returns their volumes, or INT64_MAX for an unsupported frame. */
SIMD_INLINE vec parse_lanes(const struct flow_table *restrict table, struct burst *restrict burst,
			    size_t i, struct parse_variant variant, bool has_vlans)
{
	const uint64_t high_half = (uint64_t)UINT32_MAX << 32;
	const struct header_fields fields =
		parse_header_fields(burst->header_copies[i], variant.has_ipv6);
	const vec vni = variant.has_encap ? COLUMN(burst->key[i]) >> 32 : vec_broadcast(0);
	vec tags = fields.protocol, ip_header_len = vec_broadcast(IPV4_HEADER_LEN);

	if (variant.has_encap)
		tags |= COLUMN(burst->ip[i]) & high_half;
	else if (has_vlans)
		tags |= get_stripped_vlans(burst, i);
	if (variant.has_ipv6) {
		tags = vec_blend(fields.is_ipv6, tags | (uint64_t)TAGS_IPV6 << 32, tags);
		ip_header_len =
			vec_blend(fields.is_ipv6, vec_broadcast(IPV6_HEADER_LEN), ip_header_len);
	}

	vec header_len = fields.ack_and_flags >> 34 & 0x3c;
	vec prediction = vec_shuffle(fields.ack_and_flags, 0x0001020304050607) | NOT_TCP;
	vmask is_supported = has_protocol(fields.protocol, IPPROTO_TCP) &
			     vec_greater(header_len, vec_broadcast(TCP_HEADER_LEN - 1));

	if (UNLIKELY(vmask_to_bits(is_supported) != ALL_LANES)) {
		header_len = vec_blend(is_supported, header_len, vec_broadcast(UDP_HEADER_LEN));
		prediction = vec_blend(is_supported, prediction, vec_broadcast(NOT_TCP));
		is_supported |= is_plain_udp(&fields, burst->tunnels);
	}

	const vec payload = fields.volume - ip_header_len - header_len;

	store_flow_ids(table, &burst->forward, i, &fields, tags, vni, variant, false);
	if (burst->has_reverse)
		store_flow_ids(table, &burst->reverse, i, &fields, tags, vni, variant, true);
	COLUMN(burst->ip[i]) = fields.volume | tags;
	COLUMN(burst->key[i]) = (fields.ports_and_seq & UINT32_MAX) | vni << 32;
	COLUMN(burst->ip_extra[i]) = fields.ttl_class;
	COLUMN(burst->prediction[i]) = prediction;
	COLUMN(burst->segment[i]) =
		vec_extract_be(fields.ports_and_seq, TCP_SEQ, 4) | payload << 32;
	return vec_blend(is_supported & fields.is_valid & vec_greater(payload, vec_broadcast(-1)),
			 fields.volume, vec_broadcast(INT64_MAX));
}

SIMD_INLINE void parse_all_lanes(const struct flow_table *table, struct burst *burst, bool has_ipv6,
				 bool has_encap, bool has_vlans, vec *volumes)
{
	for (size_t i = 0, count = burst->count; i < count; i += LANES)
		*volumes++ = parse_lanes(table, burst, i,
					 (struct parse_variant){has_ipv6, has_encap}, has_vlans);
}

SIMD_INLINE void parse_encapsulated(const struct flow_table *table, struct burst *burst,
				    bool has_vlans, vec *volumes)
{
	for (size_t i = 0; i < burst->count; i += LANES) {
		COLUMN(burst->ip[i]) = has_vlans ? get_stripped_vlans(burst, i) : vec_broadcast(0);
		COLUMN(burst->key[i]) = vec_broadcast(0);
		COLUMN(burst->frame_ends[i]) = COLUMN(burst->sizes[i]) & UINT32_MAX;
	}
	if (copy_inner_headers(burst))
		parse_all_lanes(table, burst, true, true, false, volumes);
	else
		parse_all_lanes(table, burst, false, true, false, volumes);
}

/* Lanes past the last frame read stale data. */
SIMD_INLINE uint64_t parse_burst(const struct flow_table *table, struct burst *burst,
				 struct rte_mbuf *const *mbufs)
{
	const size_t count = burst->count;
	const enum simd_scope scope = burst->simd_scope;
	vec volumes[BURST_FRAMES / LANES];
	uint64_t rejected = 0;

	if (scope == SIMD_IPV4 && copy_headers(burst, mbufs, SIMD_IPV4))
		parse_all_lanes(table, burst, false, false, !mbufs, volumes);
	else if (scope == SIMD_IP && copy_headers(burst, mbufs, SIMD_IP))
		parse_all_lanes(table, burst, true, false, !mbufs, volumes);
	else if (scope == SIMD_ENCAPSULATED && copy_headers(burst, mbufs, SIMD_ENCAPSULATED))
		parse_encapsulated(table, burst, !mbufs, volumes);
	else
		return 0;
	store_home_slots(table, &burst->forward, count);
	if (burst->has_reverse)
		store_home_slots(table, &burst->reverse, count);
	for (size_t i = 0; i < count; i += LANES) {
		const vec max_volumes =
			scope == SIMD_ENCAPSULATED
				? COLUMN(burst->frame_ends[i]) - COLUMN(burst->ip_offsets[i])
				: (COLUMN(burst->sizes[i]) & UINT32_MAX) - ETH_HEADER_LEN;

		rejected |= (uint64_t)vmask_to_bits(vec_greater(volumes[i / LANES], max_volumes))
			    << i;
	}
	return low_bits(count) & ~rejected;
}
