/*
 * One open or close that is pending for one hook. The hook owns it until it is done, and the writer
 * then frees it. The hooks' lock protects every member. Private to this directory.
 */
#pragma once

#include <sys/queue.h>

#include "app/export/hooks/message.h"
#include "app/export/hooks/storage.h"

TAILQ_HEAD(notification_list, notification);

struct notification {
	struct notification_record record;
	struct hook_message *message; /* record.message is its text */

	/* hook.c */
	struct hook *hook;
	TAILQ_ENTRY(notification) hook_link;
	uint64_t queued_ns; /* monotonic */
	bool is_orphan;	    /* reserved by an earlier process, and not resumed since */

	/* queue.c, or for an alert alerts.c */
	TAILQ_ENTRY(notification) link;
	union {
		struct subject_queue *subject_queue;
		struct notification_list *alert_list; /* NULL while it is being sent */
	};

	/* writer.c */
	TAILQ_ENTRY(notification) dirty_link;
	bool is_dirty;	  /* it is on the dirty list */
	bool is_modified; /* since the writer last copied it */
	bool may_be_stored, is_stored;
};
