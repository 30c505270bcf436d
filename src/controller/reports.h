/*
 * The rows that hosts have reported for windows that are not yet evaluated, and the polls for the
 * rest. An event owns its windows, on the controller's thread. A report costs one row merge.
 */
#pragma once

#include "aggregate/row_table.h"
#include "controller/placement.h"

/*
 * One host's report of one row. It has no bit fields, since writing one would load a cold cache
 * line.
 */
struct contribution {
	uint32_t host_id;
	uint16_t incarnation;
	bool is_partial; /* the host's window was partial */
	uint32_t next;	 /* index of the row's next contribution, or NO_ROW */
};

/* The suppressed rows that a window needs: all in `scope`, and those of `groups`. */
struct window_polls {
	enum poll_scope scope, polled_scope;
	bool has_requested_progress;
	struct row_table groups; /* without cells; a key's `src` is a group's fingerprint */
	uint32_t polled_count;	 /* how many of `groups` have been polled */
	uint32_t listed_counts[POLL_SCOPE_COUNT]; /* of `groups`, by the scope that they needed */
	uint64_t max_suppressed_rows;		  /* of the hosts that have caused a poll */
	uint64_t barrier, polled_ns;		  /* of the latest poll; the time is monotonic */
};

/* One window of one event, from its first report until it is evaluated. */
struct pending_window {
	/* The fast path for reports accesses only the first cache line and the row. */
	alignas(CACHE_LINE) uint64_t end_ns;
	struct row *single_row; /* row 0 while the fast path applies, otherwise NULL */
	uint32_t inline_sum_count;
	VECTOR(struct contribution) contributions;
	VECTOR(uint32_t) first_contribution; /* by row index: the head of its list */
	struct row_table rows;
	/*
	 * For an event that tests a ratio, once a host reports a partial window: the rows of the
	 * other hosts alone.
	 */
	struct row_table *complete_rows;
	struct window_polls polls;
	bool expects_duplicates; /* a host has a new session, in which it sends its rows again */
};

typedef VECTOR(struct pending_window *) pending_list;

void reports_handle_rows(struct controller *controller, struct remote_host *host,
			 struct wire_reader *message);
/* Handles MESSAGE_ASK_POLL and MESSAGE_SUPPRESSED. */
void reports_handle_poll_items(struct controller *controller, const struct remote_host *host,
			       enum message_type type, struct wire_reader *in);
void global_event_add_partial(struct global_event *event, uint32_t host_id, uint64_t from_ns,
			      uint64_t until_ns);
void global_event_activate(struct controller *controller, struct global_event *event);
void pending_window_release(struct controller *controller, struct global_event *event,
			    struct pending_window *pending);
void pending_window_free_cached(struct global_event *event);
void reports_expect_duplicates(struct controller *controller);

/* polls.c */
/* Other hosts may have suppressed rows of this group, within `scope`. */
void polls_add_group(struct global_event *event, struct window_polls *polls, enum poll_scope scope,
		     uint32_t fingerprint);
/* Sends the polls and requests for progress that the event's windows need. */
void polls_send(struct controller *controller, struct global_event *event);
/* Starts a pass, and visits the hosts that can have no more rows for the window. */
void pending_window_visit_finished_hosts(struct controller *controller,
					 const struct global_event *event,
					 const struct pending_window *pending);
