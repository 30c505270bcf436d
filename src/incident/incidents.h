/*
 * Groups firings into incidents, and installs template instances when they open. Groups gaps into
 * blind incidents, one for each host and cause. It reads no clock: an event's time is its
 * watermark, the end of its last evaluated window.
 *
 * Events are identified by name. The table holds a reference to each event that has incidents, and
 * other events cost nothing. A firing costs two hash lookups. Not thread-safe. Callbacks run inside
 * these calls and must not re-enter them.
 */
#pragma once

#include "incident/checkpoint.h"
#include "language/event.h"
#include "util/gap.h"
#include "util/log.h"

struct incident_table;

enum {
	/* A group beyond these limits gets no incident, which is reported as a gap. */
	MAX_INCIDENTS_PER_EVENT = 250000,
	MAX_INCIDENTS = 1000000,
	MAX_INSTANCES_PER_TEMPLATE = 100,
	MAX_INSTANCES = 1000,
};

/* A gap opens a blind incident once it has lasted this long. */
constexpr uint64_t BLIND_AFTER_NS = 5 * NS_PER_S;

/* Any callback may be NULL. Templates need `find_event`, `install` and `uninstall`. */
struct incident_settings {
	/* An incident opened or closed. `event` and `group` are NULL for a blind one. */
	void (*on_incident)(void *user, const struct event_def *event, const struct flow_key *group,
			    const struct trumpet_incident *incident);
	/*
	 * A gap ended before it could open an incident. `gap->event` is set if it affected one
	 * event.
	 */
	void (*on_short_gap)(void *user, const struct gap *gap);
	/* If it is set, it gets every gap, and the table tracks none. */
	void (*forward_gap)(void *user, const struct gap *gap);
	/* Called inside incidents_advance_event: whether `group` was partial in those windows. */
	bool (*is_partial)(void *user, const struct event_def *event, const struct flow_key *group);

	/* Returns the event or template of that name, or NULL. */
	const struct event_def *(*find_event)(void *user, const char *name);
	/*
	 * Starts the instance "TEMPLATE.ID", which must not be stored. `resume_ns` is as in
	 * controller_add_event. Returns 0 or a negative errno.
	 */
	int (*install)(void *user, const struct event_def *event, uint64_t resume_ns);
	/* Stops an expired instance. It must not call incidents_remove_event. */
	void (*uninstall)(void *user, const struct event_def *event);
	void *user;

	struct logger logger;
	uint64_t first_id;     /* 0 means 1 */
	bool has_reserved_ids; /* the ids from `first_id` on are unused, so none is saved or
				  restored */
	/* Tracks only events that have actions, for a caller that prints only firings. */
	bool only_actions;
	const char *host; /* the host name in GAP_INCIDENT_LIMIT gaps; NULL means "" */
	/* Receives the changes for incidents_restore, or NULL. See incidents_save. */
	struct buffer *checkpoint_log;
};

/* Whether this call of `on_incident` should start collecting the incident's packets. */
static inline bool incident_starts_recording(const struct event_def *event,
					     const struct trumpet_incident *incident)
{
	return !incident->blind && incident->open && event->has_record_action;
}

/* Returns NULL when memory runs out. */
struct incident_table *incidents_new(const struct incident_settings *settings);
/* Makes no callbacks, and logs nothing. */
void incidents_free(struct incident_table *incidents);

/* Whether `event` is an instance that expired by `start_ns`. The caller drops its firings. */
bool incidents_is_instance_expired(struct incident_table *incidents, const struct event_def *event,
				   uint64_t start_ns);

/*
 * Call after the firing has been output. `evaluated_ns` is the event's watermark, which is the
 * start of the firing's window unless the firing is late. Returns the id of its incident, which
 * opens once it has lasted for the event's `for`. Returns 0 if the firing is not tracked.
 */
uint64_t incidents_add_firing(struct incident_table *incidents, const struct event_def *event,
			      const struct flow_key *group, const struct trumpet_firing *firing,
			      uint64_t evaluated_ns);
/*
 * Follows the firings of the event's windows in [start_ns, end_ns). `is_partial` applies to all
 * groups.
 */
void incidents_advance_event(struct incident_table *incidents, const struct event_def *event,
			     uint64_t start_ns, uint64_t end_ns, bool is_partial);
/*
 * For a caller that skips empty windows: every window that ends by `watermark_ns` has been
 * evaluated.
 */
void incidents_advance_all(struct incident_table *incidents, uint64_t watermark_ns);

/* Gaps of one host and cause that are less than a second apart are merged. */
void incidents_add_gap(struct incident_table *incidents, const struct gap *gap);
/* Ends the gaps that have not been extended recently. Call it periodically, with Unix time. */
void incidents_expire_gaps(struct incident_table *incidents, uint64_t now_ns);
/* No gap that is open now ends before this time. For a time in which none will be added to. */
void incidents_postpone_gaps(struct incident_table *incidents, uint64_t until_ns);

/*
 * `event` replaces the event of the same name. Its incidents stay open if the keys and the units of
 * the values are unchanged, and otherwise close.
 */
void incidents_replace_event(struct incident_table *incidents, const struct event_def *event,
			     uint64_t now_ns);
/* Closes the incidents of an event that is being removed. */
void incidents_remove_event(struct incident_table *incidents, const char *name);
/* Closes every incident and ends every gap, after the last window. */
void incidents_close_all(struct incident_table *incidents);

/* `event` is NULL for a blind incident. Returns false to stop the iteration. */
typedef bool incident_visitor(void *user, const struct event_def *event,
			      const struct trumpet_incident *incident);

/* Visits the open incidents, event by event, and then the blind ones. */
void incidents_visit_open(const struct incident_table *incidents, incident_visitor *visit,
			  void *user);
/*
 * Visits the open incidents that have fired since they opened or were last visited, oldest first.
 */
void incidents_visit_updated(struct incident_table *incidents, incident_visitor *visit, void *user);
/* Returns the time at which the template instance expires, or 0 for any other event. */
uint64_t incidents_get_instance_end(const struct incident_table *incidents, const char *name);

struct incident_counts {
	uint64_t open, blind, installed;       /* current; `open` includes `blind` */
	uint64_t opened;		       /* cumulative */
	uint64_t untracked, rejected_installs; /* firings and actions that exceeded a limit */
};

struct incident_counts incidents_get_counts(const struct incident_table *incidents);

/* incidents_save.c */

/* Brings `checkpoint_log` up to date. With `is_full` it writes all state, and not only changes. */
void incidents_save(struct incident_table *incidents, bool is_full);
/*
 * For new `incidents`, once `find` knows the events: installs the templates' events again, and
 * takes up the incidents and gaps without calling `changed`. A gap that is not added to again ends
 * at `gaps_end_ns`. After a loss the incidents are partial, and count as firing until its end.
 */
void incidents_restore(struct incident_table *incidents, const struct checkpoint *checkpoint,
		       uint64_t gaps_end_ns);
