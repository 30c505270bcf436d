/* The host's internal state, shared by the files of this directory. All times are packet time. */
#pragma once

#include <sys/queue.h>

#include "datapath/core.h"
#include "host/host.h"
#include "host/host_inventory.h"

enum { INLINE_CELLS = 2, MAX_LISTENERS = 3, HOST_NAME_BYTES = 256 };

/*
 * The part of a trigger that every accumulator touches: half a cache line, packed with those of
 * other triggers. An inline trigger has no keys and at most two sums, which are stored here. So a
 * window below its threshold touches no other memory, and costs nothing when it ends.
 */
struct trigger_hot {
	alignas(CACHE_LINE / 2) union cell cells[INLINE_CELLS];
	union {
		struct interval_group *group;
		struct trigger_hot *next_free;
	};
	float due_threshold;   /* of cells[0]; -infinity if every window is due */
	uint16_t generation;   /* the cells count as 0 unless this equals the group's */
	bool is_due;	       /* in the group's `due`, which counts as a reference */
	bool is_swapped : 1;   /* the cells are reversed, so that the threshold's is first */
	bool is_requested : 1; /* deliver the open window even if it is empty */
	bool partial : 1;      /* the open window */
	bool reads_flow_state : 1;
	uint8_t cause : 4; /* of `partial`, as in struct window */
};

enum { HOT_PER_PAGE = 100, HOT_PAGE_BYTES = 4096 };

/* Aligned to HOT_PAGE_BYTES, so that an entry can find its trigger. */
struct hot_page {
	struct trigger_hot entries[HOT_PER_PAGE];
	struct trigger *triggers[HOT_PER_PAGE];
	struct hot_page *next;
};
static_assert(sizeof(struct hot_page) <= HOT_PAGE_BYTES, "a hot_page fits in HOT_PAGE_BYTES");

static inline struct trigger **get_trigger_slot(struct trigger_hot *hot)
{
	struct hot_page *page = (struct hot_page *)((char *)hot - (uintptr_t)hot % HOT_PAGE_BYTES);

	return &page->triggers[hot - page->entries];
}

/*
 * A row table: a rollup's, or the one for triggers that are added together and have the same
 * measures and groups.
 */
struct shared_rows {
	struct row_table rows;
	uint32_t flush_rows; /* a rollup with more rows is emptied at once; else UINT32_MAX */
	bool is_filtered;    /* during merge_rollup: it has had its rows already */
	struct rollup *rollup;
	LIST_HEAD(, trigger) triggers;
	uint64_t routed_version; /* the last version that routed accumulators to one of them */
};

struct trigger {
	struct trigger_hot *hot;
	uint32_t references;
	bool is_removed;
	bool takes_late_packets; /* see accepts_time; equal for all triggers of a table */
	uint64_t serial;
	/* windows that start earlier are partial; NEVER until committed */
	uint64_t complete_from_ns;
	struct row_schema *schema;
	struct window_handler handler;
	struct shared_rows *table; /* NULL for an inline trigger */
	LIST_ENTRY(trigger) in_table;
	TAILQ_ENTRY(trigger) in_host, in_group;
};

/* The triggers that have one window length. `start_ns` is the start of their open window. */
struct interval_group {
	uint64_t interval_ns, start_ns;
	uint16_t generation; /* changes with start_ns */
	/* Those whose open window must be examined at its end. It has capacity for all of them. */
	VECTOR(struct trigger_hot *) due;
	TAILQ_HEAD(, trigger) triggers;
	size_t trigger_count; /* including removed ones that a plan still references */
	struct partial_range partials[PARTIAL_SCOPE_COUNT];
	bool needs_empty_gaps; /* a trigger without skips_empty_gaps has joined */
};

/* A consumer of accumulators or rows, with the ops that it reads. */
struct route {
	struct trigger_hot *hot; /* of an inline trigger; else NULL */
	struct shared_rows *table;
	union {
		const uint32_t *op_ids; /* for each measure of the table */
		uint32_t inline_op_ids[INLINE_CELLS];
	};
};

struct route_list {
	const struct route *routes;
	uint32_t count, inline_count;
};

struct rollup_entry {
	uint64_t end_ns; /* of the interval that its rows belong to; NEVER if it has none */
	struct rollup *rollup;
};

struct rollup_set {
	VECTOR(struct rollup_entry) entries;
	uint64_t next_end_ns; /* the least `end_ns` */
};

/* A plan, with the trigger for each of its events and the rollups that feed them. */
struct plan_version {
	struct plan plan;
	uint32_t references;
	uint64_t next_serial; /* triggers from this serial on are not in it */
	uint32_t *op_cells;   /* scratch: each measure op's cell in an accumulator or rollup */
	struct route_list (*rule_routes)[ACCUM_KINDS]; /* the consumers of a rule's accumulators */
	struct rollup_set rollups;
	struct arena arena;
	LIST_ENTRY(plan_version) in_host;
	struct trigger *triggers[];
};

/* One core's reference to a plan version, with that core's scratch memory in `words`. */
struct plan_ref {
	struct core_plan core_plan;
	struct plan_version *version;
	uint32_t words[];
};

/* The host's read position in one core's stats ring. */
struct core_reader {
	struct trumpet_core *core;
	struct plan_ref *plan_ref; /* the plan that the records at `tail` follow */
	uint64_t tail, head, now_ns;
	uint64_t late_ns;	 /* the time of the accumulators at `tail`, if they are late */
	uint64_t slice_start_ns; /* of those accumulators */
	uint64_t timed_out_ns;	 /* its counts up to here have been declared missing */
	bool paused, closed;
	struct inventory_offer inventory;
	struct fanout *fanouts[ACCUM_KINDS]; /* by class */
	uint32_t class_count;
	struct arena arena;
};

/* For each of the target's cells, `from` has the index of the source's cell. */
struct __attribute__((packed, aligned(4))) inline_target {
	struct trigger_hot *hot;
	uint16_t from[INLINE_CELLS];
};

struct table_target {
	struct shared_rows *table;
	const uint32_t *from;
	const struct packet_fields *fields; /* of the source, if that is a class that has any */
	const uint64_t *attribute_keys;	    /* as in field_source, if the table's keys have any */
};

struct merge_targets {
	struct inline_target *inlines;
	struct table_target *tables;
	uint32_t inline_count, table_count;
};

/* The targets of a class's accumulators of one kind. */
struct fanout {
	struct merge_targets targets;
	uint32_t units;	      /* of an accumulator */
	uint16_t last_queued; /* an entry of the accum_queue, if there is a `queued_count` */
	uint8_t queued_count;
	bool is_incomplete : 1; /* memory ran out */
	bool is_ordered : 1;	/* a target has a MEASURE_LATEST */
	bool has_keys : 1;
};

enum { MAX_QUEUED_ACCUMS = 4096 };

/* Accumulators that wait for others of their class, so that each table takes them in batches. */
struct accum_queue {
	uint32_t count, fanout_count;
	struct fanout *ordered; /* the one among `fanouts` that has `is_ordered`, or NULL */
	struct fanout *fanouts[MAX_QUEUED_ACCUMS]; /* those that have had any; may repeat */
	const union cell *cells[MAX_QUEUED_ACCUMS];
	uint16_t previous[MAX_QUEUED_ACCUMS]; /* the entry before it in the same fanout */
};

struct window_delivery {
	uint64_t serial, start_ns;
	struct trigger *trigger;
};

struct host {
	struct host_settings settings;
	char name[HOST_NAME_BYTES];
	struct host_listener listeners[MAX_LISTENERS];
	size_t listener_count;
	uint32_t shed_bytes;

	/* host.c */
	VECTOR(struct core_reader *) readers;
	struct msg_bus bus;
	struct transaction_table *transactions; /* from the first plan that needs it */
	bool finishing; /* closed cores are kept, for their recorded packets */
	uint64_t now_ns;
	uint64_t counters[COUNTER_COUNT]; /* its own, and those of cores that have closed */

	/* triggers.c */
	TAILQ_HEAD(trigger_queue, trigger) triggers;
	uint64_t next_serial;
	struct plan_version *version;	    /* the latest */
	LIST_HEAD(, plan_version) versions; /* also those that a core still follows */
	uint64_t version_from_ns, version_count;
	uint64_t closed_core_version; /* when a core last closed, which lost its address_versions */
	struct owner_sets owners;
	bool excludes_overlay_addresses;
	struct arena owner_arena;
	struct hot_page *hot_pages;
	struct trigger_hot *free_hot;

	/* host_inventory.c */
	struct host_inventory inventory;

	/* windows.c */
	VECTOR(struct interval_group *) groups;
	VECTOR(struct window_delivery) deliveries; /* has capacity for every trigger */
	size_t trigger_count;
	uint64_t delivered_ns; /* all windows that end by then are delivered; 0 at first */
	uint64_t merged_ns;    /* the latest time for which counts were merged */
	uint64_t first_ns;     /* the first time of any core */
	uint64_t final_ns;     /* no window starts after this */

	struct accum_queue queue; /* of core_reader.c */

	/* merge.c */
	uint64_t slice_start_ns;		/* of the cells that are being merged */
	struct group_key group_keys[ROW_BATCH]; /* scratch */
	struct bound_filter filter;
};

/* triggers.c */

void trigger_release(struct host *host, struct trigger *trigger);
/* Offers the current plan version to the core. False when memory runs out. */
bool core_reader_offer_plan(struct host *host, struct core_reader *reader);
void plan_ref_free(struct host *host, struct plan_ref *ref);
void core_reader_switch_plan(struct host *host, struct core_reader *reader,
			     const struct interval_record *record);
void triggers_free(struct host *host);

/* shared_rows.c */

/* False when memory runs out. */
bool shared_rows_create(struct trigger *trigger, size_t memory_limit);
void shared_rows_leave(struct trigger *trigger);
/* Lets the triggers from `from_serial` on share tables, as far as memory allows. */
void shared_rows_assign(const struct plan_version *version, uint64_t from_serial);

/* Whether it is the table of one trigger, which needs no rows of groups that cannot fire. */
static inline bool shared_rows_can_filter(const struct shared_rows *table)
{
	const struct trigger *trigger = LIST_FIRST(&table->triggers);

	return trigger && !LIST_NEXT(trigger, in_table) && trigger->schema->bound_count &&
	       (trigger->handler.skips_below_threshold || trigger->handler.filter_rows);
}

/* windows.c */

/* False when memory runs out. */
bool interval_group_join(struct host *host, struct trigger *trigger);
void interval_group_leave(struct trigger *trigger);

static ALWAYS_INLINE void trigger_mark_due(struct trigger_hot *hot)
{
	if (hot->is_due)
		return;
	hot->is_due = true;
	hot->group->due.items[hot->group->due.count++] = hot;
}

/* Marks the trigger's open window. */
static inline void trigger_mark_partial(struct trigger_hot *hot, enum gap_cause cause)
{
	hot->partial = true;
	hot->cause = cause;
	trigger_mark_due(hot);
}

void windows_start(struct host *host, uint64_t first_ns);
/*
 * Marks the windows in [first_ns, last_ns] partial: those of every event, or for GAP_FLOW_TABLE
 * those of the events that read flow state.
 */
void windows_add_gap(struct host *host, enum gap_cause cause, uint64_t first_ns, uint64_t last_ns);
/* Delivers the windows that end by `watermark_ns`. */
void windows_advance(struct host *host, uint64_t watermark_ns);
void windows_free(struct host *host);

/* core_reader.c */

/* Merges the core's records up to the next one that has a time. Returns that time, or NEVER. */
uint64_t core_reader_read(struct host *host, struct core_reader *reader);
/* Reads the record that core_reader_read stopped at. */
void core_reader_read_timed(struct host *host, struct core_reader *reader);
void core_reader_drop_classes(struct core_reader *reader);
