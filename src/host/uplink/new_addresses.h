/*
 * The addresses that this host has and that the map gives to no host yet. Until it does, their
 * packets count at their other end, or at every host that sees them if that end has no owner
 * either. So this host reports a gap for each such address that its cores have seen.
 *
 * It belongs to the host_map and its thread. It takes time only after the host's addresses change,
 * and while some are new. Times are packet time.
 */
#pragma once

#include "host/host.h"
#include "host/uplink/address_report.h"
#include "host/uplink/gap_report.h"

struct host_map;

/* All zeros is empty. */
struct new_addresses {
	struct owned_ranges ranges; /* those that were new at any time since `gap.from_ns` */
	bool has_overflowed;	    /* `ranges` is incomplete */
	struct time_range gap;	    /* as last reported */
	size_t seen_count;	    /* of ranges in that report */
	uint16_t first_plan_version;
	/* The versions of the address report and of the map that `ranges` follows from. */
	uint64_t addresses_version, map_effective_ns;
};

void new_addresses_free(struct new_addresses *tracked);

/*
 * Updates the map's new addresses and reports their gap. Call it before each commit of the map, and
 * before sending addresses or a watermark. `is_adopted` means that every core has the last commit.
 */
void new_addresses_update(struct host_map *map, const struct host *host,
			  const struct address_report *addresses, struct gap_report *gaps,
			  bool is_adopted);
