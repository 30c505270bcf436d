/*
 * The interface through which hooks keep their undelivered notifications across a restart. The
 * owner of the hooks implements it. `load` is called once, from hooks_open; after that, `write` is
 * called from one background thread, so it may block.
 */
#pragma once

#include "util/util.h"

/* The values are stored. */
enum notification_state {
	NOTIFICATION_OPEN = 0,
	/* The close of an incident that is still open. For Alertmanager, a firing alert. */
	NOTIFICATION_RESERVED = 1,
	NOTIFICATION_CLOSE = 2,
	/* Delivered or dropped: `write` deletes the record. */
	NOTIFICATION_DONE = 3,
};

enum { NOTIFICATION_NUMBERS = 9 };

/* One notification of one hook. Times are Unix times. The order of the members is stored. */
struct notification_record {
	union {
		struct {
			uint64_t id;
			uint64_t sequence; /* its position in the order of delivery */
			uint64_t state;	   /* an enum notification_state */
			uint64_t is_alert;
			uint64_t incident;
			uint64_t subject; /* a hash of the event and group, or host and cause */
			uint64_t start_ns, closed_ns;
			/* An alert fires at least until then; 0 until it is sent. */
			uint64_t resolve_after_ns;
		};
		uint64_t numbers[NOTIFICATION_NUMBERS];
	};
	const char *hook;
	const char *message; /* the incident as JSON */
};

/* Returns false when memory runs out. The record's strings are valid only during the call. */
typedef bool notification_visitor(void *user, const struct notification_record *record);

struct hook_storage {
	/* Visits every record, in order of `sequence`. */
	int (*load)(void *storage, notification_visitor *visit, void *user,
		    struct trumpet_error *error);
	/* Inserts, replaces or deletes each record by its `id`, atomically. */
	int (*write)(void *storage, const struct notification_record *records, size_t count,
		     struct trumpet_error *error);
	void *storage;
	/*
	 * NULL unless the owner calls hooks_commit. The hooks advance it, so that `write` has had
	 * every change with a lower `sequence`. The owner keeps it across restarts.
	 */
	_Atomic uint64_t *stored_sequence;
};
