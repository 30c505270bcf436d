/* Extracts the header fields of LANES frames. Part of parse_burst.h. */
#pragma once

struct vec_pair {
	vec first, second;
};

/* Loads the two words at `first`, and at the same offset in the next LANES - 1 header copies. */
SIMD_INLINE struct vec_pair vec_load_words(const uint8_t *first)
{
	const vec even = vec_load_pairs(first), odd = vec_load_pairs(first + HEADER_COPY_BYTES);

	return (struct vec_pair){vec_unpack_low(even, odd), vec_unpack_high(even, odd)};
}

SIMD_INLINE vec vec_broadcast(uint64_t value)
{
	return (vec){0} + value;
}

/* Each byte of `order` selects the lane's byte for that position, or is 0x80 for zero. */
SIMD_INLINE vec vec_shuffle(vec words, uint64_t order)
{
	return vec_shuffle_pairs(words, order, order + UINT64_C(0x0808080808080808));
}

/* The big-endian number in `size` bytes of each lane, from byte `offset` on. */
SIMD_INLINE vec vec_extract_be(vec words, unsigned offset, unsigned size)
{
	uint64_t order = UINT64_C(0x8080808080808080) << 8 * size;

	for (unsigned i = 0; i < size; i++)
		order |= (uint64_t)(offset + size - 1 - i) << 8 * i;
	return vec_shuffle(words, order);
}

/* Moves byte `offset` of each lane to byte `position`, and clears the rest. */
SIMD_INLINE vec vec_move_byte(vec words, unsigned offset, unsigned position)
{
	return vec_shuffle(words, UINT64_C(0x8080808080808080) ^ (uint64_t)(0x80 ^ offset)
									 << 8 * position);
}

enum { TAGS_BYTE = 4 }; /* where `tags` starts in an element of burst.ip */

struct header_fields {
	vmask is_valid, is_ipv6;
	vec volume;
	vec protocol;  /* as in the `tags` of burst.ip */
	vec ttl_class; /* as in burst.ip_extra */
	vec ipv4_addresses;
	struct vec_pair source, destination; /* of IPv6 */
	vec ports_and_seq, ack_and_flags;
};

SIMD_INLINE vmask has_protocol(vec protocol, uint64_t number)
{
	return vec_equal(protocol, number << 8 * TAGS_BYTE);
}

/* The position of the IP header's byte `offset` in the first or second word of a copy. */
SIMD_INLINE unsigned get_word_offset(unsigned offset)
{
	return (HEADER_COPY_IP + offset) % sizeof(uint64_t);
}

/* With `has_ipv6`, each lane is parsed as both families, and keeps the fields of its own. */
SIMD_INLINE struct header_fields parse_header_fields(const uint8_t *copies, bool has_ipv6)
{
	/* The EtherType and the IP header's first byte, and IPV4_FRAGMENT_BITS, as loaded */
	const uint64_t ipv4_mask = 0xffffff0000, ipv4_without_options = 0x4500080000;
	const uint64_t ipv6_mask = 0xf0ffff0000, ipv6 = 0x60dd860000, fragment_mask = 0xff3f0000;
	const uint8_t *ip = copies + HEADER_COPY_IP;
	const struct vec_pair start = vec_load_words(copies),
			      key = vec_load_words(ip + IPV4_ADDRESSES);
	struct header_fields fields = {
		.is_valid = vec_equal(((start.first & ipv4_mask) ^ ipv4_without_options) |
					      (start.second & fragment_mask),
				      0),
		.volume = vec_extract_be(start.first, get_word_offset(IPV4_LENGTH), 2),
		.protocol = vec_move_byte(start.second, get_word_offset(IPV4_PROTOCOL), TAGS_BYTE),
		.ttl_class = vec_move_byte(start.second, get_word_offset(IPV4_TTL), 0) |
			     vec_move_byte(start.first, get_word_offset(IPV4_TRAFFIC_CLASS), 1),
		.ipv4_addresses = key.first,
		.ports_and_seq = key.second,
		.ack_and_flags = vec_load_words(ip + IPV4_HEADER_LEN).second,
	};

	if (!has_ipv6)
		return fields;

	const struct vec_pair transport = vec_load_words(ip + IPV6_HEADER_LEN);
	const vmask is_ipv6 = vec_equal(start.first & ipv6_mask, ipv6);
	const vec payload_len = vec_extract_be(start.second, get_word_offset(IPV6_LENGTH), 2);
	const vec ttl_class = vec_move_byte(start.second, get_word_offset(IPV6_HOP_LIMIT), 0) |
			      (vec_extract_be(start.first, get_word_offset(0), 2) & 0xff0) << 4;

	fields.is_ipv6 = is_ipv6;
	fields.is_valid |= is_ipv6;
	fields.volume = vec_blend(is_ipv6, payload_len + IPV6_HEADER_LEN, fields.volume);
	fields.protocol = vec_blend(
		is_ipv6, vec_move_byte(start.second, get_word_offset(IPV6_NEXT_HEADER), TAGS_BYTE),
		fields.protocol);
	fields.ttl_class = vec_blend(is_ipv6, ttl_class, fields.ttl_class);
	fields.source = vec_load_words(ip + IPV6_ADDRESSES);
	fields.destination = vec_load_words(ip + IPV6_ADDRESSES + sizeof(u128));
	fields.ports_and_seq = vec_blend(is_ipv6, transport.first, fields.ports_and_seq);
	fields.ack_and_flags = vec_blend(is_ipv6, transport.second, fields.ack_and_flags);
	return fields;
}

/* Compares the destination port with PORTS_PER_WORD tunnel ports at a time. */
SIMD_INLINE vmask is_plain_udp(const struct header_fields *fields,
			       const struct tunnel_settings *tunnels)
{
	typedef uint16_t ports __attribute__((vector_size(sizeof(vec))));
	enum { DEFAULT_WORDS = 2 };
	const ports port = (ports)vec_shuffle(fields->ports_and_seq, 0x0203020302030203);
	vec matches = (vec)(port == (ports)vec_broadcast(tunnels->port_words[0])) |
		      (vec)(port == (ports)vec_broadcast(tunnels->port_words[1]));

	for (size_t i = DEFAULT_WORDS; UNLIKELY(i * PORTS_PER_WORD < tunnels->port_count); i++)
		matches |= (vec)(port == (ports)vec_broadcast(tunnels->port_words[i]));
	return has_protocol(fields->protocol, IPPROTO_UDP) & vec_equal(matches, 0);
}
