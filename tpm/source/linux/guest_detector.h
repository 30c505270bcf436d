/*
 * Finds, in captured frames, the addresses that guests use, and queues a report of each about once
 * a second. One thread observes and another pops, without locks. Reports are limited for each port,
 * so a guest that forges addresses cannot crowd out the others. Only guest_detector_create
 * allocates, and only guest_detector_wait blocks.
 */
#pragma once

#include "ip_address.h"
#include "observation.h"

struct guest_detector;

enum guest_evidence : uint8_t {
	GUEST_SOURCE_ADDRESS, /* of a packet that no router has forwarded */
	GUEST_ANNOUNCED,      /* by ARP or NDP, or in the kernel's neighbour table */
	GUEST_ELSEWHERE,      /* announced from beyond an uplink, which `ifindex` then is */
	GUEST_EXPOSED,	      /* another host's guest, for which this host is a gateway; no `mac` */
};

struct guest_report {
	uint64_t time_ns; /* CLOCK_MONOTONIC */
	uint32_t ifindex;
	struct ip_address address;
	uint8_t mac[ETH_ALEN];
	enum guest_evidence evidence;
	bool is_macvlan; /* the guest has a macvlan of `ifindex`, in a namespace of its own */
	bool is_new;	 /* there was no such report in the last minute */
};

/* NULL when memory runs out. */
struct guest_detector *guest_detector_create(void);
void guest_detector_destroy(struct guest_detector *detector);

/* The observing thread */

/* For a frame that enters the namespace, or was created in it, at this observation. */
void guest_detector_observe(struct guest_detector *detector, const struct observation *observation);
/* For a frame whose `end` the tracker found to be exposed. */
void guest_detector_expose(struct guest_detector *detector, const struct observation *observation,
			   enum exposed_end end);
/* Returns the time of the first new report that has not been applied, or NEVER. */
uint64_t guest_detector_find_first_unapplied(struct guest_detector *detector);

/* The popping thread */

/* Returns once a new report has been queued, or at `deadline_ns` of CLOCK_MONOTONIC. */
void guest_detector_wait(struct guest_detector *detector, uint64_t deadline_ns);
/* False if the queue is empty. */
bool guest_detector_pop_report(struct guest_detector *detector, struct guest_report *report);
/* The monitor has the addresses of all popped reports. This frees their slots in the queue. */
void guest_detector_mark_applied(struct guest_detector *detector);
