/* Each push_ function prepends a field or header at `head`, and returns the new head. */
#include "app/synthetic/frame.h"

#include "packet/parse.h"

enum { MIN_FRAME_BYTES = 60, TTL = 64, SOURCE_PORT = 49152 };

static ALWAYS_INLINE uint8_t *push_be(uint8_t *head, uint64_t value, size_t size)
{
	const uint64_t bytes = htobe64(value);

	return memcpy(head - size, (const uint8_t *)&bytes + sizeof(bytes) - size, size);
}

static uint8_t *push_udp(uint8_t *head, const uint8_t *end, uint16_t src_port, uint16_t dst_port)
{
	head = push_be(head, (uint64_t)(end - head + UDP_HEADER_LEN) << 16, 4);
	return push_be(push_be(head, dst_port, 2), src_port, 2);
}

static uint8_t *push_tcp(uint8_t *head, const struct flow_key *key, struct tcp_fields segment)
{
	const unsigned words = TCP_HEADER_LEN / 4, window = 65535;

	head = push_be(push_be(push_be(head, 0, 4), window, 2), words << 12 | segment.flags, 2);
	head = push_be(push_be(head, segment.ack, 4), segment.seq, 4);
	return push_be(push_be(head, key->dst_port, 2), key->src_port, 2);
}

static uint8_t *push_ip(uint8_t *head, const uint8_t *end, const struct flow_key *key)
{
	const uint64_t payload_size = (uint64_t)(end - head);

	if (key->family == IPV4) {
		head = push_be(push_be(head, (uint32_t)key->dst, 4), (uint32_t)key->src, 4);
		head = push_be(head, TTL << 24 | key->protocol << 16, 8);
		return push_be(head, 0x45000000 | (IPV4_HEADER_LEN + payload_size), 4);
	}
	head = push_be(push_be(head, (uint64_t)key->dst, 8), (uint64_t)(key->dst >> 64), 8);
	head = push_be(push_be(head, (uint64_t)key->src, 8), (uint64_t)(key->src >> 64), 8);
	return push_be(push_be(head, payload_size << 16 | key->protocol << 8 | TTL, 4), 0x60000000,
		       4);
}

static uint8_t *push_ethernet(uint8_t *head, uint16_t type, uint16_t vlan)
{
	head = push_be(head, type, 2);
	if (vlan)
		head = push_be(push_be(head, vlan, 2), ETHERTYPE_VLAN, 2);
	return push_be(push_be(head, 0x020000000001, 6), 0x020000000002, 6);
}

static uint8_t *push_outer_headers(uint8_t *head, const uint8_t *end, uint8_t protocol,
				   uint16_t vlan)
{
	const struct flow_key outer_key = {
		.src = 0xc0000201, .dst = 0xc0000202, .protocol = protocol};

	return push_ethernet(push_ip(head, end, &outer_key), ETHERTYPE_IP4, vlan);
}

static uint8_t *push_encap(uint8_t *head, const uint8_t *end, const struct flow_key *key,
			   enum frame_encap encap)
{
	const bool ipv4 = key->family == IPV4;
	const uint16_t type = ipv4 ? ETHERTYPE_IP4 : ETHERTYPE_IP6;
	const bool vxlan = encap == FRAME_VXLAN;

	switch (encap) {
	case FRAME_MPLS:
		return push_ethernet(push_be(head, 16 << 12 | 1 << 8 | TTL, 4), 0x8847, key->vlan);
	case FRAME_PPPOE:
		head = push_be(head, ipv4 ? 0x21 : 0x57, 2);
		head = push_be(push_be(head, (uint64_t)(end - head), 2), 0x11000001, 4);
		return push_ethernet(head, 0x8864, key->vlan);
	case FRAME_VXLAN:
	case FRAME_GENEVE:
		head = push_be(push_ethernet(head, type, key->vlan), key->vni << 8, 4);
		head = push_be(head, vxlan ? 0x08000000 : ETHERTYPE_ETHERNET, 4);
		head = push_udp(head, end, SOURCE_PORT, vxlan ? PORT_VXLAN : PORT_GENEVE);
		return push_outer_headers(head, end, IPPROTO_UDP, 0);
	case FRAME_GRE:
		return push_outer_headers(push_be(head, type, 4), end, IPPROTO_GRE, key->vlan);
	case FRAME_IPIP:
		return push_outer_headers(head, end, ipv4 ? IPPROTO_IPIP : IPPROTO_IPV6, key->vlan);
	default:
		return push_ethernet(head, type, key->vlan);
	}
}

uint16_t frame_write(uint8_t frame[FRAME_CAPACITY], const struct flow_key *key,
		     struct tcp_fields segment, enum frame_encap encap)
{
	uint8_t scratch[FRAME_CAPACITY + MIN_FRAME_BYTES], *const end = scratch + FRAME_CAPACITY;
	uint8_t *head = segment.has_payload ? push_be(end, 0, FRAME_PAYLOAD) : end;

	memset(end, 0, MIN_FRAME_BYTES);
	head = key->protocol == IPPROTO_TCP ? push_tcp(head, key, segment)
					    : push_udp(head, end, key->src_port, key->dst_port);
	head = push_encap(push_ip(head, end, key), end, key,
			  key->vni && !encap ? FRAME_VXLAN : encap);

	const uint16_t length = (uint16_t)max_u64((uint64_t)(end - head), MIN_FRAME_BYTES);

	memcpy(frame, head, length);
	return length;
}
