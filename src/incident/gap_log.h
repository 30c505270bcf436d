/*
 * The gaps that have not ended, by host and cause. Part of the incident table, and private to it.
 */
#pragma once

#include <sys/queue.h>

#include "incident/incidents.h"

struct open_gap {
	TAILQ_ENTRY(open_gap) link;
	enum gap_cause cause;
	uint64_t until_ns;
	uint64_t expires_ns; /* on the clock of incidents_expire_gaps */
	bool is_unsaved;
	struct map event_hashes; /* a set of the name hashes of the affected events */
	uint32_t source_counts[MAX_GAP_SOURCES]; /* the largest `event_count` from each source */

	struct trumpet_incident incident; /* `open` once the gap has lasted for BLIND_AFTER_NS */
	struct trumpet_firing latest;
	const char *hosts[1];
	char event[EVENT_MAX_NAME + 1]; /* "" unless exactly one event is affected */
	char host[];
};

struct gap_log {
	TAILQ_HEAD(, open_gap) list; /* oldest first */
	struct map by_key;
	uint64_t now_ns, due_ns; /* no gap expires before `due_ns` */
	bool has_unsaved;
};

void gap_log_init(struct gap_log *log);
void gap_log_close_all(struct incident_table *incidents);
void gap_log_save(struct incident_table *incidents, bool is_full);
void gap_log_restore(struct incident_table *incidents, struct checkpoint_entry entry,
		     const struct checkpoint_loss *loss, uint64_t expires_ns);
