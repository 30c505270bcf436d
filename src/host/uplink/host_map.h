/*
 * A host's copy of the controller's address map, and its commit to the cores.
 *
 * Each version has an effective time, in packet time, at which all hosts switch to it. A host that
 * commits a version too late has counted by a stale map since then. That matters only if it saw an
 * address that changed, and then it reports those addresses as a gap.
 *
 * It belongs to the uplink and its thread. A version costs time linear in the map's size.
 */
#pragma once

#include "host/uplink/new_addresses.h"

/* Addresses whose owners changed, in versions up to `effective_ns`. */
struct recent_changes {
	struct value_set addresses;
	struct arena arena;
	uint64_t effective_ns;
};

/* Consecutive versions, combined into one change. */
struct map_update {
	uint64_t effective_ns;
	uint64_t due_ns; /* the effective time of the first of them; NEVER if there is none */
	struct owned_ranges changed_ranges;
};

struct host_map {
	struct owned_ranges ranges; /* the latest from the controller */
	uint32_t host_number;	    /* this host's number in `ranges` */
	struct map_update received, committed;
	bool is_late; /* `committed` reaches the cores after its due_ns */

	struct owner_sets owners;		      /* by the committed version */
	uint64_t addresses_version, addresses_due_ns; /* see host_map_apply_addresses */
	struct arena arena;
	struct new_addresses new_addresses;
	struct cached_range *cache;	 /* of lookups in `owners` and `recent`; may be NULL */
	struct recent_changes recent[2]; /* the newer first */
	uint16_t plan_version, previous_plan_version; /* of the last two commits */

	uint64_t adopted_ns;	 /* the version that the cores have, or will have in time; or 0 */
	uint64_t resend_from_ns; /* controllers ignored later results; or NEVER. The uplink resets
				    it. */
};

void host_map_init(struct host_map *map);
void host_map_free(struct host_map *map);

/* Handles MESSAGE_ADDRESS_MAP. */
void host_map_receive(struct host_map *map, struct wire_reader *in);
/*
 * Stops counting for the addresses that the committed map gives this host and that it no longer
 * owns. Returns whether that needs a host_commit.
 */
bool host_map_apply_addresses(struct host_map *map, struct host *host,
			      const struct address_report *addresses, uint64_t monotonic_ns);
/* Commits the received versions and the host's triggers. False when memory runs out. */
bool host_map_commit(struct host_map *map, struct host *host,
		     const struct address_report *addresses, uint64_t now_ns, bool is_replay);
/* Call once every core has adopted the last commit. Reports a gap if that was late. */
void host_map_finish_commit(struct host_map *map, const struct host *host, struct gap_report *gaps);
/* Whether a session is owed a MESSAGE_MAP_ADOPTED, if its last one had `sent_adopted_ns` or 0. */
bool host_map_is_adopted_due(const struct host_map *map, uint64_t sent_adopted_ns);
/* No window that starts before `time_ns` is still to be delivered. */
void host_map_expire(struct host_map *map, uint64_t time_ns);

enum group_owner {
	GROUP_SHARED, /* any host may count the group, and each has a share of the threshold */
	GROUP_LOCAL,  /* only this host can, and it has the whole threshold */
	GROUP_REMOTE, /* another host's, or in doubt: no row of it is suppressed */
};

/* group_owner.c */

/*
 * Sets `owners` to the enum group_owner of each row's group, in the event's window that starts at
 * `start_ns`. A row may have more keys than the event.
 */
void host_map_find_owners(struct host_map *map, const struct event_def *event, uint64_t start_ns,
			  const struct row_table *rows, uint8_t *owners);
