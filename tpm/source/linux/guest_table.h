/*
 * The addresses that are in use behind each port, and when they expire. It does no I/O, and one
 * thread at a time uses it. Refreshing an entry is a binary search; the other changes are linear.
 * The times are CLOCK_MONOTONIC.
 */
#pragma once

#include "guest_detector.h"

enum { MAX_GUESTS = 32768, MAX_GUESTS_PER_PORT = 4096 };

struct guest_entry {
	uint32_t ifindex;
	struct ip_address address;
	uint8_t mac[ETH_ALEN];
	bool is_announced, is_macvlan;
	bool is_removed; /* it stays, so that a report from before `seen_ns` cannot restore it */
	uint64_t seen_ns, expiry_ns;
};

/* All zeros is empty. */
struct guest_table {
	VECTOR(struct guest_entry) guests; /* sorted by ifindex and address */
	bool has_changed;		   /* in more than times; the user clears it */
};

/* An address beyond the limits, or for which memory runs out, is left out. */
void guest_table_apply_report(struct guest_table *table, const struct netdev_table *devices,
			      const struct guest_report *report);

/* The namespace `nsid` has lost `address`. */
void guest_table_remove_in_namespace(struct guest_table *table, const struct netdev_table *devices,
				     const struct ip_address *address, int nsid, uint64_t now_ns);
/* Nothing behind the device `ifindex`, a port or a bridge, answers for `address`. */
void guest_table_remove_unreachable(struct guest_table *table, const struct netdev_table *devices,
				    const struct ip_address *address, uint32_t ifindex,
				    uint64_t now_ns);
/* After missed notifications: expires each guest that is not seen again within seconds. */
void guest_table_revalidate(struct guest_table *table, bool only_macvlans, uint64_t now_ns);

/* Drops the entries that have expired, and those whose port is gone or has no carrier. */
void guest_table_expire(struct guest_table *table, const struct netdev_table *devices,
			uint64_t now_ns);
void guest_table_free(struct guest_table *table);
