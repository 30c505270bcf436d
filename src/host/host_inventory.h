/*
 * A host's inventory, and its hand-over to the cores. It comes from the controller or, while that
 * has none, from the host's own file. The functions belong to the thread that calls host_gather.
 *
 * Each core gets a copy of the timeline, and switches versions by its own packet time. So a change
 * needs no new plan, and all cores switch at the same packet time.
 */
#pragma once

#include "inventory/timeline.h"

struct core_reader;
struct host;

/* All zeros is the empty inventory. */
struct host_inventory {
	struct inventory_timeline timeline;
	uint64_t adopted_ns; /* from this time on, every core uses the latest version */
	struct inventory *own;
	bool is_from_controller;
};

/* The timelines that one core may still read. */
struct inventory_offer {
	struct inventory_timeline *previous, *latest;
};

/* Sets the host's own inventory, from a window boundary on. Returns 0 or -ENOMEM. */
int host_set_own_inventory(struct host *host, const struct inventory *inventory);
/*
 * Sets the controller's inventory, from `from_ns` on. If a core may have passed that time, as the
 * Unix time `now_ns` suggests, the open windows that read attributes are partial. Returns the time
 * from which every core uses it, or NEVER when memory runs out.
 */
uint64_t host_set_controller_inventory(struct host *host, const struct inventory *inventory,
				       uint64_t from_ns, uint64_t now_ns);

/* The version at `time_ns`, or with NEVER the latest. It is valid until the next host_gather. */
const struct inventory *host_get_inventory(const struct host *host, uint64_t time_ns);
const struct inventory_timeline *host_get_inventory_timeline(const struct host *host);

/* For host.c */

/* Gives the core a copy of the timeline. False when memory runs out. */
bool core_reader_offer_inventory(const struct host *host, struct core_reader *reader);
void inventory_offer_free(struct inventory_offer *offer);
/* Frees the versions that no core or window needs. */
void host_inventory_expire(struct host *host);
void host_inventory_free(struct host_inventory *inventory);
