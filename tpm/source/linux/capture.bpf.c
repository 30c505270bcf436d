/*
 * The filter of a packet socket. It copies each frame's headers and the kernel's metadata into a
 * ring buffer, and accepts nothing for the socket itself. A socket filter cannot modify a packet.
 */
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <linux/in.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "capture_abi.h"

/*
 * The size of a reservation must be a constant. With the ring's 8-byte header, these fill 2, 3 and
 * 7 cache lines. The medium one holds the longest TCP header over IPv6. The large one holds that
 * inside a tunnel with options.
 */
enum { SMALL_SNAP_LENGTH = 88, MEDIUM_SNAP_LENGTH = 152, LARGE_SNAP_LENGTH = 408 };
enum { IPV4_PROTOCOL_OFFSET = 9, IPV6_NEXT_HEADER_OFFSET = 6, VLAN_ID_MASK = 0xfff };

struct ring {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 1 << 16); /* user space creates the rings, in any size */
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, CAPTURE_MAX_RINGS);
	__type(key, __u32);
	__array(values, struct ring);
} rings SEC(".maps");

struct capture_shared shared;

static __always_inline enum capture_class classify_frame(const struct __sk_buff *skb)
{
	const __u32 type = skb->pkt_type;

	if (type == PACKET_OUTGOING)
		return skb->ingress_ifindex ? CAPTURE_EGRESS_FORWARDED : CAPTURE_EGRESS_LOCAL;
	return type == PACKET_BROADCAST || type == PACKET_MULTICAST ? CAPTURE_INGRESS_MULTICAST
								    : CAPTURE_INGRESS_UNICAST;
}

static __always_inline bool is_plain_tcp(const struct __sk_buff *skb)
{
	const bool is_ipv4 = skb->protocol == bpf_htons(ETH_P_IP);
	__u8 protocol = 0;

	if (!is_ipv4 && skb->protocol != bpf_htons(ETH_P_IPV6))
		return false;
	return !bpf_skb_load_bytes_relative(
		       skb, is_ipv4 ? IPV4_PROTOCOL_OFFSET : IPV6_NEXT_HEADER_OFFSET, &protocol,
		       sizeof(protocol), BPF_HDR_START_NET) &&
	       protocol == IPPROTO_TCP;
}

/* Returns false if the ring is full. */
static __always_inline bool write_record(const struct __sk_buff *skb, void *ring, __u64 snap_length)
{
	/* Read before the reservation, so that no record waits behind one from after its commit. */
	const __u64 time_ns = bpf_ktime_get_ns() + shared.clock_offset_ns;
	struct capture_record *record = bpf_ringbuf_reserve(ring, sizeof(*record) + snap_length, 0);

	if (!record)
		return false;

	__u64 last_offset = (__u64)skb->len - 1;

	/* The verifier of Linux 6.1 needs both bounds on the register that the helper receives. */
	barrier_var(last_offset);
	if (last_offset >= snap_length)
		last_offset = snap_length - 1;
	barrier_var(last_offset);
	record->time_ns = time_ns;
	record->ifindex = skb->ifindex;
	record->ingress_ifindex = skb->ingress_ifindex;
	record->length = skb->len;
	record->segment_size = skb->gso_size;
	record->vlan = skb->vlan_present ? skb->vlan_tci & VLAN_ID_MASK : 0;
	record->is_egress = skb->pkt_type == PACKET_OUTGOING;
	record->captured_length = last_offset + 1;
	if (bpf_skb_load_bytes(skb, 0, record->data, last_offset + 1))
		record->captured_length = 0;
	bpf_ringbuf_submit(record, BPF_RB_NO_WAKEUP);
	return true;
}

static __always_inline bool capture_frame(const struct __sk_buff *skb)
{
	const __u32 ring_index = bpf_get_smp_processor_id() & (shared.ring_count - 1);
	void *ring = bpf_map_lookup_elem(&rings, &ring_index);

	if (!ring)
		return false;
	if (skb->len <= SMALL_SNAP_LENGTH)
		return write_record(skb, ring, SMALL_SNAP_LENGTH);
	if (skb->len <= MEDIUM_SNAP_LENGTH || is_plain_tcp(skb))
		return write_record(skb, ring, MEDIUM_SNAP_LENGTH);
	return write_record(skb, ring, LARGE_SNAP_LENGTH);
}

SEC("socket")
int trumpet_capture(const struct __sk_buff *skb)
{
	const __u32 ifindex = skb->ifindex, slot = ifindex % CAPTURE_POLICY_SLOTS;
	const __u64 policy = shared.policies[slot];

	if (policy >> 32 == ifindex && policy & classify_frame(skb))
		return 0;
	if (!capture_frame(skb)) {
		__sync_fetch_and_add(&shared.drop_counts[slot], 1);
		__sync_fetch_and_add(&shared.total_drop_count, 1);
	}
	return 0;
}
