/*
 * Each event's evaluation watermark, from which a restarted controller resumes, so that no firing
 * is repeated. The times are Unix times and change with every window. They are in a mapped file,
 * `bookmarks`, so an update needs no system call and survives `kill -9`. The server's lock guards
 * it.
 */
#pragma once

#include "server/catalog.h"
#include "state.h"

struct watermark_file {
	uint64_t version;
	uint64_t resume_ns[CATALOG_SLOTS]; /* by catalog slot */

	/*
	 * These are 0 in a file that is too short to have them. They are here because a store
	 * succeeds even on a full disk, when the state log takes nothing.
	 */
	uint64_t next_incident_id;
	uint64_t change_ns; /* state_log_get_time, after the latest commit that changed anything */
	_Atomic uint64_t notification_sequence; /* the `stored_sequence` of struct hook_storage */
};

int watermarks_open(const struct state_dir *state, struct watermark_file **watermarks,
		    struct trumpet_error *error);
