/*
 * Follows packets from interface to interface, so that each counts once: at the first watched
 * interface that it crosses.
 *
 * The kernel's facts say where a frame can have come from: its direction, skb_iif, and how the
 * devices are stacked. A frame that has no possible predecessor is a new packet, whatever it
 * contains. Otherwise the tracker looks up the frame's flow at that predecessor, which is
 * unaffected by segmentation, fragmentation, encapsulation and queueing. Where NAT has changed the
 * flow, a signature of the fields that NAT preserves links the two flows.
 *
 * One thread at a time uses a tracker. Only tracker_create allocates: about 14 MB. An observation
 * costs a few hash probes.
 */
#pragma once

#include "observation.h"
#include "port_roles.h"

struct packet_tracker;

enum tracker_action {
	TRACKER_SKIP, /* a copy, or on an interface that is not watched */
	TRACKER_COUNT,
	TRACKER_UNKNOWN, /* the state that would tell has been evicted */
};

/* The hashes of an observation's innermost packet. */
struct packet_identity {
	uint64_t flow, signature;
	uint32_t source, destination; /* each of an address and a port */
	bool is_numbered;	      /* the signature has an IPv4 id or TCP's numbers */
};

struct tracker_result {
	enum tracker_action action;
	bool is_new;	     /* the packet enters the namespace here, or was created in it */
	uint64_t stream_key; /* for tracker_find_departure */
	enum exposed_end exposed_end; /* only while headers are recorded */
};

/* `roles` must outlive the tracker. NULL when memory runs out. */
struct packet_tracker *tracker_create(const struct port_roles *roles);
void tracker_destroy(struct packet_tracker *tracker);

/* Which parts of struct departure to record; flows only for TCP. At first it records neither. */
void tracker_enable_departures(struct packet_tracker *tracker, bool records_headers,
			       bool records_flows);

/*
 * Hashes an observation, which must have a `packet`, and prefetches. Doing this for a batch before
 * observing it overlaps the cache misses.
 */
void tracker_prepare(const struct packet_tracker *tracker, const struct observation *observation,
		     struct packet_identity *identity);
/* Observations must come in order of time. */
void tracker_observe(struct packet_tracker *tracker, const struct observation *observation,
		     const struct packet_identity *identity, struct tracker_result *result);

/*
 * Returns how this host changed the stream's packets around `time_ns`, or NULL if it did not. A
 * packet that went to a guest has no departure header. It is valid until the next observation.
 */
const struct departure *tracker_find_departure(struct packet_tracker *tracker, uint64_t stream_key,
					       uint64_t time_ns);
