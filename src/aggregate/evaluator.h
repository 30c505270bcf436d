/*
 * Evaluates an event on each window's merged rows and delivers its firings. It owns the state that
 * outlives a window: kept groups, `prev`, `ewma` and the state of idle flows. Hosts and the
 * controller both use it, so they cannot disagree. One thread at a time. A window costs time linear
 * in its rows and kept groups.
 */
#pragma once

#include "aggregate/row_table.h"
#include "util/wire.h"

struct evaluator;

/* The time from `start_ns` up to `end_ns`. */
struct window_span {
	uint64_t start_ns, end_ns;
};

/* Returns the window of `every all`: from the first packet's millisecond to the end of the last's.
 */
static inline struct window_span window_span_from_packets(uint64_t first_ns, uint64_t last_ns)
{
	return (struct window_span){round_down(first_ns, NS_PER_MS),
				    next_multiple(last_ns, NS_PER_MS)};
}

struct firing_sink {
	/* `firing->hosts` is empty. `group` is the firing's key, masked by the event's keys. */
	void (*on_firing)(void *user, const struct event_def *event, const struct flow_key *group,
			  struct trumpet_firing *firing);
	/* Returns the name of a key's `host`, for events that group by it. */
	const char *(*get_host_name)(void *user, uint32_t host);
	void *user;
	struct window_span capture; /* only for an event that `spans_capture` */
};

/* What one group or subgroup lacks in one window. */
enum group_gap_flag {
	GROUP_LACKS_HOSTS = 1 << 0,	/* it has no packets from some host that could count them */
	GROUP_LACKS_ALL_HOSTS = 1 << 1, /* only such hosts could count its packets */
	GROUP_LACKS_PACKETS = 1 << 2,	/* its rows are no sample that a ratio can be tested on */
	GROUP_HOSTS_CHANGED = 1 << 3,	/* a host that can count it joined or was forgotten */
};

/* For a window in which only some groups are partial, or in whose predecessors some were. */
struct window_gaps {
	/* Bit n is set if the window n before this one has gaps; bit 0 is for this one. */
	uint64_t lag_mask;
	/* Returns group_gap_flag bits, for a lag that is in the mask. `key` is masked by `keys`. */
	uint8_t (*classify)(void *user, uint32_t lag, const struct key_set *keys,
			    const struct flow_key *key);
	void *user;
	/*
	 * Evaluate only the groups that have rows, with `prev` and `ewma` undefined, and keep no
	 * state. Such a window may come out of order.
	 */
	bool is_stateless;
};

/* The schema must outlive the evaluator. NULL when memory runs out. */
struct evaluator *evaluator_new(const struct row_schema *schema, size_t memory_limit);
void evaluator_free(struct evaluator *evaluator);

struct window_outcome {
	bool is_partial;     /* for every group; also if `prev` reads such a window */
	bool has_overflowed; /* the rows or the evaluator ran out of memory, so it is partial */
};

/*
 * Evaluates one window. Windows must come in order, and a skipped one counts as empty. Firings are
 * delivered in key order, or by rank under `top`. `gaps` may be NULL. A firing's `partial` is that
 * of the outcome, so the caller sets it for `gaps`.
 */
struct window_outcome evaluator_run(struct evaluator *evaluator, const struct window *window,
				    const struct window_gaps *gaps, const struct firing_sink *sink);

/* Whether the next window could fire or change history even if it is empty. */
bool evaluator_needs_empty_window(const struct evaluator *evaluator);

/* evaluator_save.c */

/* Encodes the evaluator's state, in time linear in the number of retained groups. */
void evaluator_save(struct evaluator *evaluator, struct buffer *out);
/*
 * For a new evaluator whose first window starts at `resume_ns`. `saved` is from evaluator_save, or
 * empty. State that is missing, or of an event with another history layout, is undefined. So is
 * `prev`, unless the state `is_current`: no window was evaluated after it was saved.
 */
void evaluator_restore(struct evaluator *evaluator, struct wire_reader saved, uint64_t resume_ns,
		       bool is_current);

/* As evaluator_restore, from the evaluator of an event that this one replaces. */
void evaluator_inherit(struct evaluator *evaluator, struct evaluator *replaced, uint64_t resume_ns);

/* For a table from row_table_init_raw whose cells are all numbers. A NULL `is_saved` saves all. */
void row_table_save(const struct row_table *rows,
		    bool (*is_saved)(const struct row *row, const void *user), const void *user,
		    struct buffer *out);
/* Running out of memory fails the reader. */
void row_table_restore(struct row_table *rows, struct wire_reader *in);
