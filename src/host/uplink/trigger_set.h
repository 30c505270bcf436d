/*
 * The events that controllers have installed on this host, with their threshold shares and the
 * address map, and the commits that take them to the cores. The pool has all triggers, and each
 * link's set has those of its controller. They belong to the uplink and its thread. A commit builds
 * a new plan; a message otherwise costs one hash lookup for each event.
 */
#pragma once

#include <sys/queue.h>

#include "host/uplink/row_filter.h"
#include "host/uplink/session.h"

struct remote_trigger {
	TAILQ_ENTRY(remote_trigger) link, pool_link;
	struct trigger_set *set; /* NULL once it is removed */
	/* These three are invalid once it is removed from the set, which clears `schema` and `id`.
	 */
	struct trigger *host_trigger;
	const struct row_schema *schema;
	struct row_filter filter;
	size_t references;   /* one from the set, and one from each stored result */
	uint64_t serial;     /* in order of creation */
	uint32_t id;	     /* in this session; 0 until the controller assigns it */
	bool is_awaited;     /* the controller evaluates no window before this host has passed it */
	uint64_t started_ns; /* the packet time at which every core had it, or NEVER */
	uint64_t view_version; /* of the cluster view under which it was last assigned */
	uint64_t released_ns;  /* an earlier session or link dropped the windows that end by then */

	/* Windows that end after next_from_ns (packet time) use next_share. */
	uint32_t share, next_share;
	uint64_t next_from_ns;
	uint32_t reported_load; /* the load that the controller has */
	uint64_t load_due_ns;	/* monotonic time */
};

struct trigger_pool {
	struct host *host;
	const struct monotonic_clock *clock;
	bool is_replay;
	TAILQ_HEAD(, remote_trigger) triggers;
	struct map by_name;
	struct host_map map;
	/* Triggers below these serials exist, are committed, and are on every core. */
	uint64_t next_serial, committed_serial, started_serial;
	bool needs_commit, is_committing;
};

struct trigger_set {
	struct trigger_pool *pool;
	const struct uplink_session *session;
	struct result_log *log; /* receives the triggers' windows */
	TAILQ_HEAD(, remote_trigger) triggers;
	struct map by_id;
	uint64_t view_version;	    /* of the controller's last cluster view; 0 outside a cluster */
	bool is_synced;		    /* the controller has sent all events in this session */
	bool has_departed_triggers; /* `log` has results of triggers that another set has taken */
	/* In this session's last MESSAGE_MAP_ADOPTED, or 0; and in its last MESSAGE_RELEASED. */
	uint64_t sent_adopted_ns, sent_released_ns;
	uint64_t resend_from_ns; /* the controller ignored what followed this time; or NEVER */
	uint64_t progress_interval_ns; /* the controller awaits each multiple of it; 0: none */
	bool is_interval_stale;
};

void trigger_pool_init(struct trigger_pool *pool, struct host *host, bool is_replay,
		       const struct monotonic_clock *clock);
/* Call after freeing its sets. */
void trigger_pool_free(struct trigger_pool *pool);
/* Moves changes on to the cores. Returns the ns until it is next due, or NEVER. */
uint64_t trigger_pool_commit(struct trigger_pool *pool, const struct address_report *addresses,
			     struct gap_report *gaps);

void trigger_set_init(struct trigger_set *set, struct trigger_pool *pool,
		      const struct uplink_session *session, struct result_log *log);
void trigger_set_free(struct trigger_set *set);
/* These two apply to the triggers that have no id. A move is completed by result_log_adopt. */
void trigger_set_remove_unassigned(struct trigger_set *set);
void trigger_set_move_unassigned(struct trigger_set *set, struct trigger_set *target);
/* The triggers keep running, but lose their ids. */
void trigger_set_end_session(struct trigger_set *set);
struct remote_trigger *trigger_set_find(const struct trigger_set *set, uint64_t id);

/* Each handles the message of its name, and fails `in` if the session must end. */
void trigger_set_handle_events(struct trigger_set *set, struct wire_reader *in);
void trigger_set_handle_remove(struct trigger_set *set, struct wire_reader *in);
void trigger_set_handle_synced(struct trigger_set *set, struct wire_reader *in);

void trigger_set_update_progress_interval(struct trigger_set *set);
void trigger_set_send_loads(struct trigger_set *set);

/*
 * Sets the share for the windows that end after `from_ns`, given that those up to `delivered_ns`
 * have been delivered. Returns whether it fell, so that rows may have been suppressed wrongly.
 */
bool remote_trigger_set_share(struct remote_trigger *trigger, uint32_t share, uint64_t from_ns,
			      uint64_t delivered_ns);

static inline struct remote_trigger *remote_trigger_ref(struct remote_trigger *trigger)
{
	trigger->references++;
	return trigger;
}

void remote_trigger_unref(struct remote_trigger *trigger);
