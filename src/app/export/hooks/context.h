/* What the threads of one set of hooks share. Private to this directory. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "app/export/hooks/hooks.h"
#include "util/clock.h"
#include "util/map.h"
#include "util/thread.h"

struct hook_context {
	/* Constant after hooks_open */
	struct hook_owner owner;
	uint64_t timeout_ns, min_alert_duration_ns;
	size_t memory_limit; /* for each hook */

	/* Protects the rest, and all hooks and notifications. It is never held across I/O. */
	pthread_mutex_t lock;
	pthread_cond_t changed;
	struct map subjects; /* of queue.c */
	uint64_t next_sequence;
	bool is_draining;	  /* the process is exiting, and nothing stores what is left */
	bool is_stopping;	  /* no further attempt starts */
	atomic_bool is_abandoned; /* the attempts in flight end too */
};
