/*
 * The controller's logic. It places events on hosts, splits their thresholds, polls, merges the
 * hosts' rows, evaluates each window once, and groups the firings and gaps into incidents. It reads
 * no clock and opens no socket.
 *
 * The caller passes in each datagram, then calls controller_run, and calls it again within the
 * delay that it returned. `now_ns` is Unix time and may step. A controller is not thread-safe.
 * Callbacks run inside controller_receive and controller_run, and may call any function except
 * those two and controller_free.
 *
 * A report costs one row merge, and an evaluation is linear in the window's rows and the event's
 * hosts. An event without reports is visited once per heartbeat.
 */
#pragma once

#include <netinet/in.h>

#include "incident/incidents.h"
#include "inventory/timeline.h"
#include "protocol/auth_key.h"
#include "protocol/cluster_view.h"
#include "util/buffer.h"
#include "util/counter_ids.h"

struct controller;

/* The source of a datagram, and the destination of the replies. */
struct peer_address {
	union {
		struct sockaddr any;
		struct sockaddr_in v4;
		struct sockaddr_in6 v6;
	};
	socklen_t size;
	/* The address at which the datagram arrived. Opaque to the controller. */
	struct in6_addr local_address;
};

/* Any callback except `send` may be NULL. */
struct controller_callbacks {
	/* `size` is at most MAX_DATAGRAM_BYTES. A datagram that cannot be sent may be dropped. */
	void (*send)(void *send_user, const struct peer_address *to, const uint8_t *datagram,
		     size_t size);
	void *send_user;

	void (*on_firing)(void *user, const struct event_def *event,
			  const struct trumpet_firing *firing);
	/*
	 * Follows `on_firing` and any `on_incident` that the firing causes. `incident_id` is from
	 * incidents_add_firing. A late firing is from a host that was disconnected.
	 */
	void (*on_firing_tracked)(void *user, const struct trumpet_firing *firing,
				  uint64_t incident_id, bool is_late);
	/*
	 * Follows the firings of the event's windows in [start_ns, end_ns). Successive calls cover
	 * all time; empty windows are batched, about 100 ms late. `end_ns` is the `resume_ns` for a
	 * later controller. `user_data` comes from controller_add_event.
	 */
	void (*on_evaluated)(void *user, void *user_data, const struct event_def *event,
			     uint64_t start_ns, uint64_t end_ns);
	/* These three are as in incident_settings. */
	void (*on_incident)(void *user, const struct event_def *event, const struct flow_key *group,
			    const struct trumpet_incident *incident);
	void (*on_short_gap)(void *user, const struct gap *gap);
	const struct event_def *(*find_event)(void *user, const char *name);
	/* A follower passes each gap here, for the coordinator's incidents_add_gap. */
	void (*forward_gap)(void *user, const struct gap *gap);

	/*
	 * Stores the hosts and their addresses for the next controller's `saved_hosts`, before
	 * returning.
	 */
	void (*save_hosts)(void *user, const uint8_t *bytes, size_t size);
	/*
	 * One host's part of a recording. `vectors` is not validated, and is NULL when the request
	 * is made.
	 */
	void (*on_recording)(void *user, uint64_t incident, const char *host, bool partial,
			     const uint8_t *vectors, size_t size);
	/* Adds the events that other controllers run on the same hosts. */
	void (*align_inventory)(void *user, struct inventory_alignment *alignment);
	void *user;
};

struct controller_settings {
	struct auth_key key;	    /* the shared key */
	const uint8_t *saved_hosts; /* what `save_hosts` last stored, or NULL */
	size_t saved_hosts_size;
	uint64_t deadline_ns;	  /* how long a window waits for a host; 0 means 2 s */
	uint64_t forget_after_ns; /* how long a host may be down; 0 means 10 minutes */
	size_t group_memory; /* limit in bytes for one window of one event; 0 means the default */
	bool is_replay;	     /* no host times out, and firings are ordered by window end */
	struct logger logger;
	uint64_t first_incident_id; /* 0 means 1 */
	bool only_actions;	    /* as in incident_settings */
	/* Receives the entries for controller_restore, which the caller stores and clears; or NULL.
	 */
	struct buffer *checkpoint_log;
	const struct inventory *inventory; /* the first version; read only by controller_new */
	/* Instead, hosts keep theirs and attributes are partial until controller_set_inventory. */
	bool awaits_inventory;

	struct cluster_view cluster; /* all zeros outside a cluster */
	/* The cluster was running until now, so its hosts reconnect at once unless they are down.
	 */
	bool is_takeover;
};

int controller_new(const struct controller_settings *settings,
		   const struct controller_callbacks *callbacks, uint64_t now_ns,
		   struct controller **result, struct trumpet_error *error);
/* Does not close the open incidents. */
void controller_free(struct controller *controller);
/* Replaces the shared key. If it differs, every session ends. */
void controller_set_key(struct controller *controller, const struct auth_key *key);

/* Returns how long a new controller waits for the hosts that the previous one knew. */
uint64_t controller_get_start_timeout(const struct controller *controller);

/* Accepts arbitrary bytes. Pass every waiting datagram before the next controller_run. */
void controller_receive(struct controller *controller, const struct peer_address *from,
			const uint8_t *datagram, size_t size, uint64_t now_ns);
/*
 * Polls, evaluates and sends. Also call it after any change. Returns the ns until it is next due.
 */
uint64_t controller_run(struct controller *controller, uint64_t now_ns);

/*
 * A replay creates its controller at time 0, then passes the times of its first and last packets.
 */
void controller_begin_replay(struct controller *controller, uint64_t first_ns);
void controller_end_replay(struct controller *controller, uint64_t last_ns);

/*
 * A cluster. Each member runs one controller, with some of the events. The coordinator publishes
 * the address map. A follower gets the coordinator's `save_hosts`, and never calls its own. Moving
 * events between members, or becoming the coordinator, takes a new controller.
 */

/* Sends the view to the hosts. It must give this controller the role that it had. */
void controller_set_cluster_view(struct controller *controller, const struct cluster_view *view);
/* For a follower. After a failure its hosts are incomplete until the next call succeeds. */
int controller_follow_hosts(struct controller *controller, const uint8_t *bytes, size_t size,
			    struct trumpet_error *error);
/* Every window of every event that ends by the returned time has been evaluated. */
uint64_t controller_get_watermark(const struct controller *controller);
/*
 * Passes an earlier controller_get_watermark, once all that preceded it is stored. In a cluster,
 * hosts keep the later windows for a member that takes over.
 */
void controller_set_stored_watermark(struct controller *controller, uint64_t stored_ns);

/* Incidents and saved state */

struct incident_table *controller_get_incidents(const struct controller *controller);
/* Brings `checkpoint_log` up to date. With `is_full` it holds all state, and replaces earlier logs.
 */
void controller_save(struct controller *controller, bool is_full);
/* Returns the end of the event's last window with a firing, or 0 if the checkpoint has none. */
uint64_t checkpoint_get_watermark(const struct checkpoint *checkpoint, const char *name);
/*
 * Call after the stored events have been added. The history of an event whose state is missing or
 * corrupt is undefined.
 */
void controller_restore(struct controller *controller, const struct checkpoint *checkpoint,
			uint64_t now_ns);

/* Events */

/*
 * Takes a reference to `def`, which must not be a template. It replaces an event of the same name,
 * unless the definitions are equal; then only `user_data` changes. A replacement inherits the
 * history behind `prev`, `ewma` and `keep` if that is compatible.
 *
 * `resume_ns` is 0 for a new event. For one that an earlier controller ran, it is the end of the
 * last window that fired, or else the time at which it was added: later windows are collected from
 * the hosts. Returns 0, or -ENOMEM with nothing changed.
 */
int controller_add_event(struct controller *controller, const struct event_def *def,
			 uint64_t resume_ns, void *user_data);
/* While `is_held`, added events are not sent, so that each host compiles a batch only once. */
void controller_hold_events(struct controller *controller, bool is_held);
/* No callback for the event follows. Returns false if there is no event of that name. */
bool controller_remove_event(struct controller *controller, const char *name);
/* Whether every connected host is measuring the event, or all events if `name` is NULL. */
bool controller_is_installed(const struct controller *controller, const char *name);

struct controller_event_status {
	const char *plan;	  /* "split", "by owner" or "every window" */
	uint32_t hosts, hosts_up; /* of the hosts that can count its packets */
	uint64_t evaluated_ns;	  /* every window that ends by this time has been evaluated */
	bool is_blind;		  /* some group was partial in the last evaluated window */
};

bool controller_get_event_status(struct controller *controller, const char *name,
				 struct controller_event_status *status);
/*
 * Whether `group`, or any group if it is NULL, was partial in the windows last passed to
 * `on_evaluated`. `missing_hosts` is optional. It receives a NULL-terminated array of names that is
 * valid until the next call, or NULL.
 */
bool controller_is_partial(struct controller *controller, const char *name,
			   const struct flow_key *group, const char *const **missing_hosts);

/*
 * Appends a description of how the event is distributed, and returns its `plan` name. Returns NULL
 * when memory runs out.
 */
const char *explain_event(const struct event_def *event, struct buffer *description);

/* Hosts. Each keeps one index below controller_get_host_count until it is forgotten. */

enum host_state {
	HOST_JOINING, /* connected, but not yet counting */
	HOST_UP,
	HOST_BEHIND,  /* connected, but its windows miss their deadline */
	HOST_DOWN,    /* its session timed out */
	HOST_STOPPED, /* it sent MESSAGE_GOODBYE */
};

const char *host_state_name(enum host_state state);

/* The pointers are valid until the next call that modifies the controller. */
struct controller_host_status {
	const char *name;
	enum host_state state;
	struct peer_address address; /* has size 0 until its first datagram */
	struct value_set owned;	     /* declared or learned */
	bool learns_addresses;	     /* it runs without --local */
	uint64_t silent_ns;	     /* since its last datagram */
	int64_t clock_error_ns;	  /* its clock minus the controller's, within half the round trip */
	uint64_t round_trip_ns;	  /* 0 if unknown, and then so is `clock_error_ns` */
	uint64_t report_delay_ns; /* the age of its latest complete window on arrival */
	uint32_t event_count;
	double packets_per_second;
	const uint64_t *counters; /* one for each counter id, at most a second old */
};

uint32_t controller_get_host_count(const struct controller *controller);
/* Returns false for an unused index or a forgotten host. */
bool controller_get_host_status(const struct controller *controller, uint32_t index,
				struct controller_host_status *status);
/*
 * A host that is down or stopped keeps its addresses, and their groups stay partial, until it
 * returns or is forgotten. Returns 0, -ENOENT, or -EBUSY if the host is connected.
 */
int controller_forget_host(struct controller *controller, const char *name,
			   struct trumpet_error *error);

/* Takes a reference. The version takes effect at a window boundary, once the hosts have it. */
void controller_set_inventory(struct controller *controller, const struct inventory *inventory);

/* Sets the shedding threshold on every current and future host. */
void controller_set_shed_bytes(struct controller *controller, uint32_t bytes);

/* Requests from the hosts the packets of an incident that has just opened. */
void controller_request_recording(struct controller *controller, const struct event_def *def,
				  const struct flow_key *group,
				  const struct trumpet_incident *incident);

/* Counters, declared once: enum suffix, name and meaning. */

#define CONTROLLER_COUNTERS(X)                                                                  \
	X(DATAGRAMS_IN, "datagrams_received", "datagrams received")                             \
	X(BYTES_IN, "bytes_received", "bytes in those")                                         \
	X(DATAGRAMS_OUT, "datagrams_sent", "datagrams sent")                                    \
	X(BYTES_OUT, "bytes_sent", "bytes in those")                                            \
	X(MALFORMED, "refused_malformed", "datagrams cut short, or of another version")         \
	X(FORGED, "refused_forged", "datagrams that were altered or made with the wrong key")   \
	X(REPLAYED, "refused_replayed", "datagrams seen before, or of a session that is over")  \
	X(REPORTS, "reports", "results of an event's window that hosts sent")                   \
	X(LATE_REPORTS, "late_reports", "results that came after their window had been judged") \
	X(PROGRESS, "progress_reports", "messages that advanced a host's watermark")            \
	X(POLLS, "polls", "requests to a host for the rest of an event's window")

enum controller_counter {
#define X(id, name, help) CONTROLLER_##id,
	CONTROLLER_COUNTERS(X)
#undef X
		CONTROLLER_COUNTER_COUNT
};

const uint64_t *controller_get_counters(const struct controller *controller);
