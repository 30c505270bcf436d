/*
 * The layouts that capture.bpf.c shares with user space. Both sides are built from this file, so
 * they may change freely.
 */
#pragma once

#include <linux/types.h>

enum { CAPTURE_MAX_RINGS = 8, CAPTURE_POLICY_SLOTS = 4096 };

/* One frame, as it crossed one interface. */
struct capture_record {
	__u64 time_ns; /* CLOCK_MONOTONIC */
	__u32 ifindex;
	/* skb_iif: on egress, the last interface that received the packet, or 0 if none did. */
	__u32 ingress_ifindex;
	__u32 length;
	__u16 captured_length;
	__u16 segment_size; /* gso_size: 0 unless the frame is offloaded */
	__u16 vlan;	    /* the id of a tag that is not in `data`, or 0 */
	__u8 is_egress;
	__u8 padding[3];
	__u8 data[];
};

/* The classes of frames on an interface. A policy is the set of those that are not captured. */
enum capture_class {
	CAPTURE_INGRESS_UNICAST = 1 << 0,
	CAPTURE_INGRESS_MULTICAST = 1 << 1,
	CAPTURE_EGRESS_LOCAL = 1 << 2,
	CAPTURE_EGRESS_FORWARDED = 1 << 3,
	CAPTURE_INGRESS = CAPTURE_INGRESS_UNICAST | CAPTURE_INGRESS_MULTICAST,
	CAPTURE_ALL = CAPTURE_INGRESS | CAPTURE_EGRESS_LOCAL | CAPTURE_EGRESS_FORWARDED,
};

/* The program's global data. Both arrays are indexed by ifindex % CAPTURE_POLICY_SLOTS. */
struct capture_shared {
	__u64 ring_count;
	__u64 clock_offset_ns; /* of the monitor's time namespace */
	/* ifindex << 32 | skipped classes. An interface that is not listed is captured in full. */
	__u64 policies[CAPTURE_POLICY_SLOTS];
	__u64 drop_counts[CAPTURE_POLICY_SLOTS];
	__u64 total_drop_count;
};
