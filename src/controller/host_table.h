/*
 * The hosts that the controller knows: their sessions' state, watermarks, timeouts and gaps. The
 * controller owns them, on its thread. A lookup takes constant time, and a timeout check visits
 * all. controller_state.h defines the clocks.
 */
#pragma once

#include "controller/controller.h"
#include "controller/inventory_sync.h"
#include "protocol/channel.h"
#include "protocol/owned_ranges.h"
#include "util/time_set.h"

/* A host that sent a datagram this recently is running, so another host cannot use its name. */
constexpr uint64_t HOST_LIVENESS_NS = 3 * HEARTBEAT_NS;

#define NO_HOST UINT32_MAX

/* The controller's state for one monitor. */
struct remote_host {
	/*
	 * Watermarks of the current session, in fleet time. The host has delivered every window
	 * that ends by `progress_ns`. Windows that end by `timed_out_ns` no longer wait for it.
	 */
	uint64_t progress_ns, timed_out_ns;
	/*
	 * It counts packets in [from_ns, until_ns), in fleet time. `until_ns` is NEVER until it is
	 * forgotten.
	 */
	uint64_t from_ns, until_ns;
	struct time_set gaps; /* fleet times at which all of its events miss packets */
	/* equals the controller's `visit_id` once the current pass has visited it */
	uint64_t visit_id;
	/*
	 * `index` is its slot in the controller's `hosts`, and is reused. `id` has the index in its
	 * low bits and a generation above them, and identifies the host in rows and in saved state.
	 */
	uint32_t index, id;

	/* The host acknowledges a barrier once it has processed every earlier message. */
	uint64_t barrier_requested, barrier_sent, barrier_acked;
	uint64_t progress_requested_ns;
	/* effective time of the first map version that it has not adopted, or NEVER */
	uint64_t unacked_map_ns;
	uint64_t adopted_ns, claimed_progress_ns; /* from its last MAP_ADOPTED and PROGRESS */
	bool is_ahead_of_map;	    /* it has adopted a version that this follower lacks */
	struct channel *channel;    /* NULL without a session */
	bool is_joined;		    /* it has sent MESSAGE_JOIN in this session */
	bool needs_release;	    /* see PROGRESS_NEEDS_RELEASE */
	bool needs_flush;	    /* it is in the controller's `flush_list` */
	bool has_map, needs_synced; /* in this session */
	bool is_known;		    /* it has joined at least once, so events are placed on it */
	bool is_forgotten;	    /* it is kept only until its last windows have been evaluated */
	bool is_stopped, learns_addresses, has_tunnels, has_been_up;

	uint64_t boot_id, session_serial;
	uint16_t incarnation;  /* counts the changes of `boot_id` */
	uint64_t delivered_ns; /* the maximum `progress_ns` of any session; initially 0 */
	/* the last MESSAGE_RELEASE that it received before this session */
	uint64_t prior_release_ns;
	uint64_t gap_reported_ns; /* its outages up to this fleet time have been reported */
	uint64_t restart_gap_ns;  /* start of a restart's unreported gap, or 0 */
	uint64_t down_since_ns;	  /* wall time; 0 while it is connected */
	/*
	 * When a second monitor first requested this name (monotonic), and this host's `boot_id`
	 * then.
	 */
	uint64_t conflict_since_ns, conflict_boot_id;
	struct peer_address peer;

	struct owned_ranges reported;  /* its address ranges as it reported them, with `host` 0 */
	struct owned_ranges published; /* in a follower: the coordinator's `reported` */
	bool has_reported_addresses;   /* in this session */
	bool has_new_ranges;	       /* `reported` has changes that the map does not have yet */
	/* effective time of the last map version that applied its changes */
	uint64_t ranges_effective_ns;
	struct value_set owned;		 /* the addresses that the map assigns to it */
	struct time_set stale_map_times; /* the intervals of its ADDRESS_OVERCOUNTED changes */

	struct inventory_peer inventory;

	uint32_t event_count;
	VECTOR(uint32_t) unsent_ids; /* events that are placed on it and not yet sent */

	uint64_t last_rx_ns, last_advance_ns, grace_until_ns, last_status_ns;
	uint64_t planning_until_ns; /* It may be silent until then, while it compiles new events. */
	int64_t clock_error_ns, period_error_ns;
	uint64_t error_period_end_ns, report_delay_ns;
	double packets_per_second;
	uint64_t counters[COUNTER_COUNT];
	char name[MAX_HOST_NAME_BYTES + 1];
};

/* Pass NO_HOST to allocate an id. Returns NULL when memory or indexes run out. */
struct remote_host *host_table_add(struct controller *controller, const char *name, uint32_t id);
/*
 * Changes the id of a host that is not known yet. The new index must be unused; NO_HOST allocates
 * one. Returns false when memory or indexes run out.
 */
bool host_table_set_id(struct controller *controller, struct remote_host *host, uint32_t id);
struct remote_host *host_table_find(const struct controller *controller, const char *name);
enum host_state remote_host_get_state(const struct remote_host *host);
void host_table_remove(struct controller *controller, struct remote_host *host);
/* The host stays missing from windows until a map without its addresses takes effect. */
void host_table_forget(struct controller *controller, struct remote_host *host);
/* Records that the host sees tunnels, inside which it can count any event's packets. */
void remote_host_set_tunnels(struct controller *controller, struct remote_host *host);
/*
 * Returns the earliest fleet time that the host has not delivered and that no reported gap covers.
 */
uint64_t remote_host_get_gap_start(const struct controller *controller,
				   const struct remote_host *host);
void remote_host_report_gap(struct controller *controller, const struct remote_host *host,
			    enum gap_cause cause, uint64_t from_ns, uint64_t until_ns);
/* Ends sessions that timed out, reports the gaps, and forgets hosts after `forget_after_ns`. */
void host_table_check_timeouts(struct controller *controller);
/* Frees the hosts and gaps that concern only windows that end by `time_ns`. */
void host_table_expire(struct controller *controller, uint64_t time_ns);
