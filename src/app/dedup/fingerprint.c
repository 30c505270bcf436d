#include "app/dedup/fingerprint.h"

static uint64_t hash_range(const uint8_t *bytes, size_t size)
{
	uint64_t hash = size, tail = 0;

	for (; size >= sizeof(uint64_t); bytes += sizeof(uint64_t), size -= sizeof(uint64_t))
		hash = hash_fold(hash ^ load_raw64(bytes) ^ HASH_GOLDEN_RATIO, ~HASH_GOLDEN_RATIO);
	while (size--)
		tail = tail << 8 | bytes[size];
	return hash_fold(hash ^ tail, HASH_GOLDEN_RATIO);
}

static ALWAYS_INLINE uint64_t hash_endpoint(const uint8_t *ip, bool is_destination, uint16_t port)
{
	const uint64_t address =
		ip_get_family(ip) == IPV4
			? load_raw32(ip + IPV4_ADDRESSES + is_destination * sizeof(uint32_t))
			: hash_range(ip + IPV6_ADDRESSES + is_destination * sizeof(u128),
				     sizeof(u128));

	return hash_fold(address ^ (uint64_t)port << 32, HASH_GOLDEN_RATIO);
}

/* Segmentation changes the flags of data, so only those of other segments are included. */
static uint64_t hash_tcp(const struct packet *packet)
{
	const uint32_t flags = packet->payload ? UINT8_MAX + 1 : packet->tcp[TCP_FLAGS];

	return fingerprint_mix(load_raw64(packet->tcp + TCP_SEQ),
			       flags << 16 | load_raw16(packet->tcp + TCP_WINDOW));
}

/* Returns what the transport header and the payload add to the invariant key. */
static uint64_t digest_payload(struct fingerprint *fingerprint, const struct packet *packet,
			       const uint8_t *captured_end, uint32_t max_digest_size)
{
	enum { ICMP_HEADER = 8, ICMP_SEQUENCE = 6 };
	const uint8_t protocol = packet->tags & TAGS_PROTOCOL;
	const uint32_t offset = packet->volume - packet->payload;

	if (packet->ip == packet->inner_ip_copy || offset > (size_t)(captured_end - packet->ip))
		return 0;

	const uint8_t *payload = packet->ip + offset;
	const uint32_t size =
		min_u64(min_u64(packet->payload, max_digest_size), captured_end - payload);
	const uint32_t prefix_size = min_u64(packet->payload, PREFIX_SIZE);
	uint64_t key = 0;

	fingerprint->digest_size = (uint8_t)size;
	fingerprint->digest = (uint32_t)hash_range(payload, size);
	if (size >= prefix_size)
		fingerprint->prefix = size == prefix_size
					      ? fingerprint->digest
					      : (uint32_t)hash_range(payload, prefix_size);
	/* NAT rewrites an echo's identifier and checksum, but not its type or sequence number. */
	if ((protocol == IPPROTO_ICMP || protocol == IPPROTO_ICMPV6) &&
	    offset >= IPV4_HEADER_LEN + ICMP_HEADER)
		key = (uint64_t)load_raw16(payload - ICMP_HEADER) << 48 |
		      (uint64_t)load_raw16(payload - ICMP_HEADER + ICMP_SEQUENCE) << 32;
	return fingerprint->has_id ? key : key | fingerprint->prefix;
}

void fingerprint_packet(struct fingerprint *fingerprint, const struct packet *packet,
			const uint8_t *captured_end, uint32_t max_digest_size)
{
	const uint32_t id_and_offset_bits = 0xffff1fff, ports = be32toh(packet->ports);
	const uint8_t *ip = packet->ip;
	const uint32_t id_and_offset =
		ip_get_family(ip) == IPV4 ? load_be32(ip + 4) & id_and_offset_bits : 0;

	*fingerprint = (struct fingerprint){
		.source = hash_endpoint(ip, false, ports >> 16),
		.destination = hash_endpoint(ip, true, (uint16_t)ports),
		.payload_size = packet->payload,
		.seq = packet->tcp ? load_be32(packet->tcp + TCP_SEQ) : 0,
		.vni = packet->vni,
		.vlan = packet->tags >> TAGS_VLAN_SHIFT & VLAN_ID_MASK,
		.ttl = ip_get_ttl(ip),
		.has_id = id_and_offset >> 16,
		.is_tcp = packet->tcp,
		.uses_sequence = packet->tcp &&
				 (packet->payload || packet->tcp[TCP_FLAGS] & (TCP_SYN | TCP_FIN)),
	};
	fingerprint->invariant_key = fingerprint_mix(
		packet->tcp ? hash_tcp(packet)
			    : digest_payload(fingerprint, packet, captured_end, max_digest_size),
		(uint64_t)(packet->tags & (TAGS_PROTOCOL | TAGS_IPV6)) << 32 | id_and_offset);
}

void fingerprint_bytes(struct fingerprint *fingerprint, const struct trumpet_frame *frame)
{
	*fingerprint = (struct fingerprint){
		.invariant_key = hash_range(frame->data, min_u64(frame->captured, CACHE_LINE))};
}

uint32_t fingerprint_link_source(const struct trumpet_frame *frame)
{
	enum { ADDRESS_SIZE = 6, ETHERNET_SOURCE = 6, SLL_SOURCE = 6, SLL2_SOURCE = 12 };
	const uint8_t *data = frame->data;
	const uint32_t offset = frame->link == TRUMPET_LINK_ETHERNET ? ETHERNET_SOURCE
				: frame->link == TRUMPET_LINK_SLL    ? SLL_SOURCE
				: frame->link == TRUMPET_LINK_SLL2   ? SLL2_SOURCE
								     : 0;

	/* In a cooked header, the address follows its size. */
	if (!offset || frame->captured < offset + ADDRESS_SIZE ||
	    (frame->link != TRUMPET_LINK_ETHERNET && data[offset - 1] != ADDRESS_SIZE))
		return 0;
	return load_raw32(data + offset + 2) ^ load_raw16(data + offset);
}
