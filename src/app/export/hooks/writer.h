/*
 * Copies changed notifications to the owner's storage, in batches, on a thread of its own. The
 * backlog is a list of the notifications themselves, so a failing disk costs no further memory.
 * Without storage there is no thread. Private to this directory.
 *
 * The caller holds the context's lock, except for hook_writer_start and hook_writer_stop.
 */
#pragma once

#include "app/export/hooks/context.h"
#include "app/export/hooks/notification.h"

struct hook_writer {
	struct hook_context *context;
	struct notification_list dirty;
	pthread_cond_t has_work;
	pthread_t thread; /* 0 unless it is running */
	bool is_stopping, is_failing;
	uint64_t committed_sequence; /* see hooks_commit */
	struct log_ratelimit log_limit;
};

int hook_writer_start(struct hook_writer *writer, struct hook_context *context,
		      struct trumpet_error *error);
/* Writes the backlog, unless the storage fails, and joins the thread. */
void hook_writer_stop(struct hook_writer *writer);

/* The notification is new, or its record has changed. */
void hook_writer_update(struct hook_writer *writer, struct notification *notification);
/* Takes ownership: deletes the notification from the storage, if that is running, and frees it. */
void hook_writer_delete(struct hook_writer *writer, struct notification *notification);
/* Visits the backlog's records from that sequence on, unless the storage is failing. */
void hook_writer_visit(const struct hook_writer *writer, uint64_t first_sequence,
		       notification_visitor *visit, void *user);
/* Lets every change so far be written. */
void hook_writer_commit(struct hook_writer *writer);
/*
 * Waits, until a second after it was queued at most, for the notification to be stored. It follows
 * the closes that were reserved with it, so after a crash no delivered open lacks its close.
 */
void hook_writer_wait(struct hook_writer *writer, const struct notification *notification);
