/* The state behind `struct incident_table`. Private to this directory. */
#pragma once

#include <sys/queue.h>

#include "aggregate/row_table.h"
#include "incident/gap_log.h"
#include "incident/instances.h"
#include "language/event_set.h"

/* A sequence of firings of one event and group. */
struct incident {
	TAILQ_ENTRY(incident) link;
	struct flow_key *key;	      /* after `values`, in the same allocation */
	struct trumpet_incident info; /* not `open` until it has lasted for the event's `for` */
	struct trumpet_firing latest;
	VECTOR(char) names;	 /* backs the host names and keys in `latest` */
	VECTOR(char) attributes; /* backs those of `latest` */
	uint64_t end_ns;	 /* of the latest window that fired */
	/*
	 * `hold` counts from here: `end_ns`, or the event's watermark when a late firing arrived.
	 */
	uint64_t active_ns;

	struct event_incidents *owner;
	TAILQ_ENTRY(incident) unsaved_link, updated_link;
	bool is_unsaved, is_updated; /* membership of the table's `unsaved` and `updated` */
	double values[];	     /* the latest values, then the first, then those at the peak */
};

enum { VALUE_SETS_PER_INCIDENT = 3 }; /* latest, first and peak */

TAILQ_HEAD(incident_list, incident);

/* The incidents of one event. It exists only while there are any. */
struct event_incidents {
	const struct event_def *event;
	TAILQ_ENTRY(event_incidents) link;
	struct map by_group;
	struct incident_list waiting, open; /* sorted by `active_ns`, and so by expiry */
	uint64_t partial_until_ns, evaluated_ns;
	/* no incident expires before this, while a replaced event starts */
	uint64_t replaced_until_ns;
	bool is_peak_minimum; /* the condition tests for a low first value */
	uint32_t hook_count, close_hook_count;
	const char *hooks[EVENT_MAX_ACTIONS]; /* those of `then`, followed by those of `on close` */
};

struct incident_table {
	struct incident_settings settings;
	struct map by_name;		      /* an event map of `events` */
	TAILQ_HEAD(, event_incidents) events; /* oldest first */
	struct instance_table instances;
	struct gap_log gaps;
	struct incident_list unsaved, updated; /* only with a `checkpoint_log` */
	size_t incident_count;
	bool is_advancing; /* inside incidents_advance_event */
	uint64_t next_id, saved_next_id, now_ns;
	uint64_t due_ns; /* no incident or instance expires before this */
	struct log_ratelimit limit_warning, install_warning, blind_warning;
	struct incident_counts counts;
};

/* incidents.c */

/* Counts an incident that has opened or closed, and calls `on_incident`. */
void incidents_notify(struct incident_table *incidents, const struct event_def *event,
		      const struct flow_key *group, const struct trumpet_incident *incident);
/* Returns NULL when memory runs out. */
struct event_incidents *event_incidents_get_or_insert(struct incident_table *incidents,
						      const struct event_def *event);
/* Adds an incident that is on no list yet. Returns NULL at a limit or when memory runs out. */
struct incident *incident_new(struct incident_table *incidents, struct event_incidents *owner,
			      const struct flow_key *group, uint64_t id);
void incident_set_latest(struct incident *incident, const struct trumpet_firing *firing);
/* Appends the incident to its event's `open` or `waiting` list. */
void incident_enqueue(struct incident_table *incidents, struct incident *incident);

/* incidents_save.c */

void incidents_log_removal(struct incident_table *incidents, struct incident *incident);
void incidents_log_instance(struct incident_table *incidents,
			    const struct template_instance *instance);
void incidents_log_instance_progress(struct incident_table *incidents,
				     const struct template_instance *instance);
void incidents_log_instance_removal(struct incident_table *incidents,
				    const struct template_instance *instance);
