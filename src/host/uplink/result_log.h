/*
 * The finished windows of the controller's events. The log encodes each window's rows, sends those
 * that are not suppressed, and keeps all until the controller releases them: to answer polls, and
 * to resend in a new session. It belongs to the uplink and its thread. A row costs at most one
 * encoding, and memory is limited by uplink_settings.memory and HOST_RETENTION_NS.
 */
#pragma once

#include "host/uplink/trigger_set.h"

struct result_log {
	const struct uplink_session *session;
	const struct trigger_set *triggers;
	struct gap_report gaps;
	VECTOR(struct result_batch *) batches; /* by window end; those before `first` are freed */
	size_t first, first_unsent, first_with_omitted, first_with_suppressed;
	size_t memory;
	VECTOR(struct pending_poll) polls;
	struct window_decisions decisions; /* of the window that is being added */

	/*
	 * Watermarks: each covers the windows that end by that time. All are packet time, which is
	 * also what the controller evaluates by. reported_ns <= sent_ns <= delivered_ns, except
	 * that a resend lowers sent_ns.
	 */
	uint64_t delivered_ns; /* the host has delivered them to this log */
	uint64_t sent_ns;      /* their rows have been written in this session */
	uint64_t reported_ns;  /* this session's last MESSAGE_PROGRESS covered them */
	uint64_t asked_ns;     /* the controller waits for a MESSAGE_PROGRESS that covers them */
	uint64_t released_ns;  /* the controller has evaluated them */
	/* The controller has evaluated them, but has not stored that; and those that were dropped.
	 */
	uint64_t evaluated_ns, evicted_ns;
	uint64_t lost_ns; /* they were dropped before the controller evaluated them */

	uint64_t barrier, reported_barrier;
	uint64_t progress_due_ns; /* monotonic time */
	bool needs_progress;
	bool is_finished; /* the host delivers no more windows */
};

/* A log starts as zeros, with its first two members set. */
void result_log_free(struct result_log *log);
void result_log_end_session(struct result_log *log);
/* Drops every result. */
void result_log_clear(struct result_log *log);
/*
 * Takes from `source` the results of the triggers that have moved to the set of `log`, whose
 * session must not have sent any. It is linear in the size of both logs.
 */
void result_log_adopt(struct result_log *log, struct result_log *source);

/* The window handler of every remote trigger. */
bool result_log_add_window(void *remote_trigger, const struct window *window);
bool result_log_filter_rows(void *remote_trigger, uint64_t start_ns, struct unmerged_rows rows,
			    struct bound_filter *filter);
/* The host has delivered every window that ends by `watermark_ns`. */
void result_log_advance(struct result_log *log, uint64_t watermark_ns);
/* Sends all that remains, also suppressed rows, since the host will not answer polls. */
void result_log_finish(struct result_log *log);

/* Handles POLL, RELEASE, ASK_PROGRESS and BARRIER, and fails `in` for any other `type`. */
void result_log_handle_message(struct result_log *log, uint64_t type, struct wire_reader *in);
/* Sends the rows that a share suppressed, of windows that end after `after_ns`. NULL is all. */
void result_log_send_suppressed(struct result_log *log, const struct remote_trigger *trigger,
				uint64_t after_ns);
/* Sends again what has been sent of the windows that end after `after_ns`. */
void result_log_resend(struct result_log *log, uint64_t after_ns);
/* Writes the rows and progress that are due. Returns false if a backlog held some back. */
bool result_log_send(struct result_log *log);
