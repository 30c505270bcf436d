/*
 * Distributes the inventory to the hosts, and records when a host counted by a stale one. It
 * belongs to the controller and its thread. controller_state.h defines the clocks.
 *
 * A new version is first staged: each host gets the changes from the version that it has, in chunks
 * and as fast as its session drains. Once all hosts that were up to date have them, the version is
 * published with an effective time slightly ahead. So a large change delays the version, and makes
 * no window partial. While nothing changes, a run costs one comparison.
 */
#pragma once

#include "inventory/timeline.h"
#include "util/time_set.h"
#include "util/wire.h"

struct controller;
struct remote_host;

/* One host's progress. All zeros is that of a new host. */
struct inventory_peer {
	/* These describe the current session. */
	bool has_base;	   /* it has sent MESSAGE_INVENTORY_BASE */
	bool needs_reset;  /* its version is unknown here, so the changes start from none */
	bool is_streaming; /* it has some of the changes from `base` to `target` */
	uint64_t base_digest, base_ns; /* in that message, and the fleet time of its arrival */
	uint64_t committed_serial;
	struct inventory *base, *target;
	struct inventory_cursor cursor;

	/* It has not confirmed the versions from `stale_from_ns` (fleet time) on. */
	bool is_unconfirmed;
	uint64_t stale_from_ns;
	struct time_set stale_times;
};

struct inventory_sync {
	struct inventory *latest, *staged;
	bool has_latest; /* it differs from the last version that was staged */
	bool has_staged;
	struct inventory_timeline timeline; /* the published versions; empty while one is awaited */
	uint64_t serial;		    /* of the last of those */
	uint64_t known_from_ns;		    /* fleet time at which an awaited one took effect */
	uint64_t due_ns, stage_due_ns;	    /* monotonic */
	uint64_t followed_digest, followed_ns; /* in a follower: the hosts' newest version */

	/* Most hosts need the same changes. */
	struct {
		uint64_t base_digest, target_digest;
		struct buffer bytes; /* empty if nothing is cached */
	} cached_chunk;
};

/* Starts from the controller's settings. False when memory runs out. */
bool inventory_sync_init(struct controller *controller);
void inventory_sync_free(struct inventory_sync *sync);
/* Stages, sends and publishes. Returns the ns until it is next due. */
uint64_t inventory_sync_run(struct controller *controller);
/* Takes the members of struct event_watermarks. */
void inventory_sync_expire(struct controller *controller, uint64_t evaluated_ns,
			   uint64_t last_start_ns);
/* Whether the host has joined, and has not yet been sent a complete inventory. */
bool inventory_sync_is_loading(const struct controller *controller, const struct remote_host *host);

void inventory_sync_handle_base(struct controller *controller, struct remote_host *host,
				struct wire_reader *in);
void inventory_sync_handle_adopted(struct controller *controller, struct remote_host *host,
				   struct wire_reader *in);
void inventory_peer_end_session(struct inventory_peer *peer);

/* Whether the host may have counted packets in [start_ns, end_ns) by another inventory. */
bool inventory_peer_is_stale(const struct inventory_peer *peer, uint64_t start_ns, uint64_t end_ns);
