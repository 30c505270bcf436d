/*
 * The controller's events, by id and by name. The controller owns them, on its thread. A lookup
 * takes constant time. A removed event stays valid until event_table_reap.
 */
#pragma once

#include "controller/coverage.h"
#include "controller/queries.h"
#include "controller/reports.h"

/* An interval in which one event misses a host's packets, or with NO_HOST, any packets. */
struct partial_interval {
	uint64_t from_ns, until_ns;
	uint32_t host_id;
};

/* The controller's state for one event, across all hosts. */
struct global_event {
	/* the element of `windows` that received the last report, or NULL */
	struct pending_window *last_pending;
	pending_list windows; /* sorted by `end_ns` */
	/* an evaluated window that is kept for reuse, or NULL */
	struct pending_window *cached_window;
	uint64_t evaluated_ns; /* watermark: the start of the next window; valid if `has_started` */
	uint64_t every_ns;
	struct row_schema *schema;
	struct evaluator *evaluator;
	void *user_data;
	const struct query_sink *query; /* NULL unless it is a query */
	uint32_t id;
	uint64_t serial;
	bool has_started, is_active, is_removed;
	bool needs_poll; /* an element of `windows` may need a poll */

	placement_list placements;
	/* Hosts that have the event but that no window waits for: record-only and standby hosts. */
	placement_list passive;
	uint32_t blocking_index; /* the element of `placements` that last held a window back */

	/* By rank of the deciding field: the addresses that the filter allows, or NULL for any. */
	const struct value_set *bounds[2];
	enum address_ownership bound_ownership[2];
	struct arena bound_arena;

	uint64_t last_start_ns; /* start of the interval that was evaluated last */
	VECTOR(struct partial_interval) partials; /* those that end after `last_start_ns` */
	uint64_t unknown_until_ns; /* end of the partial intervals that could not be allocated */
	VECTOR(struct coverage)
	recent_coverages;		/* of the partial windows that `prev` can still read */
	struct row_table *contributors; /* see contributors.c; may be NULL */
	bool tracks_contributors;	/* for all hosts, and not only for those that see tunnels */
	uint64_t save_due_ns;
	/* The saved state's watermark, if the next controller may take late rows by it; or 0. */
	uint64_t saves_late_windows_ns;

	/*
	 * Windows whose rows arrived after evaluation. Those that end by `late_floor_ns` are
	 * dropped.
	 */
	pending_list late_windows;
	uint64_t late_floor_ns;
	struct row_table *fired_groups; /* of the windows after `late_floor_ns`; may be NULL */

	/* shares.c */
	bool has_new_loads, reports_every_window;
	uint32_t polled_window_count;
	uint64_t rebalanced_ns;
	uint64_t suppress_until_ns; /* no host has a share in the windows that end later */
	/* the barrier is 0 unless shares wait to be raised */
	uint64_t lowering_barrier, lowering_from_ns;
};

struct global_event *event_table_find(const struct controller *controller, const char *name);
/* Allocates a table of one-cell rows if `*rows` is NULL. Returns false when memory runs out. */
bool scalar_table_ensure(struct row_table **rows, size_t memory_limit);
void optional_table_free(struct row_table **rows);
void global_event_report_gap(struct controller *controller, const struct global_event *event,
			     const char *host_name, enum gap_cause cause, uint64_t from_ns,
			     uint64_t until_ns);
/* Frees the recent coverages of windows that end by `time_ns`. */
void global_event_expire_coverages(struct global_event *event, uint64_t time_ns);
void global_event_start(struct controller *controller, struct global_event *event,
			uint64_t from_ns);
void event_table_reap(struct controller *controller);
void event_table_free(struct controller *controller);
