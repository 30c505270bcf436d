/*
 * One host: it owns its cores and triggers, and merges the cores' accumulators into one result for
 * each event and window. It reads no clock and opens no socket.
 *
 * One thread at a time calls everything here, and the callbacks run inside host_gather and
 * host_finish. Each core may run on a thread of its own, through trumpet_observe and the like.
 * Gathering costs time for each accumulator and each due trigger; an idle trigger costs none.
 *
 * Every time here is packet time: the Unix time that the program passes to the cores, or a
 * capture's timestamps. It advances only while a core polls, and never steps back.
 */
#pragma once

#include "aggregate/bound_filter.h"
#include "datapath/stats_ring.h"
#include "packet/tunnel_settings.h"
#include "plan/plan.h"
#include "util/counter_ids.h"

struct host;
struct recorder;
struct trigger;

struct host_settings {
	size_t core_memory, group_memory; /* as in trumpet_options; 0 is the default */
	uint32_t burst_packets, burst_gap_ns;
	struct tunnel_settings tunnels; /* all zeros is the default */
	bool dedup;
	/*
	 * The packets are all the traffic there was: the first and last windows are complete, a
	 * jump in time is idle time, and IP lengths are trusted. The core calls host_gather itself.
	 */
	bool replay;
	bool lazy_paging; /* one of many hosts in a process: memory is faulted in on use */
	uint64_t (*read_clock_ns)(void); /* for cores to measure their own cost; may be NULL */
	void *user;
};

/* Copies the measurement options. Fails with -EINVAL if one is out of range. */
int host_settings_init(const struct trumpet_options *options, struct host_settings *settings,
		       struct trumpet_error *error);

/* NULL when memory runs out. */
struct host *host_new(const struct host_settings *settings);
/* Names the host for filters, before its first trigger. Only the first call has an effect. */
void host_set_name(struct host *host, const char *name);
/* Also frees the remaining cores and triggers. */
void host_free(struct host *host);

/* Slow, so it needs no lock: any thread may call it at any time. NULL when memory runs out. */
struct trumpet_core *host_create_core(struct host *host);
/* Takes ownership of the core, even if it fails. */
int host_open_core(struct host *host, struct trumpet_core *core, struct trumpet_error *error);
/* The `user` in the settings of the core's host. */
void *host_get_core_user(const struct trumpet_core *core);
/* The core's thread has finished with it. Its last counts are still gathered. */
void host_close_core(struct host *host, struct trumpet_core *core);

/* Triggers and owners. No change reaches the cores before host_commit. */

struct window_handler {
	/*
	 * Receives the event's window if that has rows, is partial, or was requested. Returns true
	 * to request the next one. Windows come in order of their ends, then of the triggers'
	 * creation.
	 */
	bool (*on_window)(void *user, const struct window *window);
	void *user;
	/*
	 * May be NULL. Receives all unmerged rows of a window, just before on_window, and runs
	 * `filter` on them. The window then has only the rows that passed, and is delivered even if
	 * there are none. Returns false to keep all rows.
	 */
	bool (*filter_rows)(void *user, uint64_t start_ns, struct unmerged_rows rows,
			    struct bound_filter *filter);
	bool needs_empty_window; /* requests the first window, if the event tests empty ones */
	/* The rows of groups that cannot fire, by the schema's bounds, may be omitted. */
	bool skips_below_threshold;
	/*
	 * A window without rows may be omitted if it is partial only because it precedes the
	 * trigger or is in a gap of the whole host. A lagging host then has no work for each idle
	 * trigger.
	 */
	bool skips_empty_gaps;
	/* Count only the packets that belong to this host, by the event's side and the owners. */
	bool by_owner;
	bool logs_packets; /* the cores append the event's packets to their packet logs */
};

/* The trigger owns its schema until host_remove_trigger. NULL when memory runs out. */
struct trigger *host_add_trigger(struct host *host, const struct event_def *event,
				 const struct window_handler *handler);
const struct row_schema *trigger_get_schema(const struct trigger *trigger);
/* The handler is not called again, and the open window is dropped. Callbacks may call this. */
void host_remove_trigger(struct host *host, struct trigger *trigger);

/* Copies the sets. Returns 0 or -ENOMEM. */
int host_set_owners(struct host *host, const struct owner_sets *owners);
const struct owner_sets *host_get_owners(const struct host *host);
/* See monitor_exclude_overlay_addresses. */
void host_exclude_overlay_addresses(struct host *host);
bool host_excludes_overlay_addresses(const struct host *host);
/* The version of the latest plan, for host_has_seen_range. */
uint16_t host_get_plan_version(const struct host *host);
/*
 * Whether a packet with an address in the range may have been seen under that plan version or a
 * later one. There are false positives, and a large range always is one.
 */
bool host_has_seen_range(const struct host *host, struct value_range range, uint16_t first_version);

/*
 * Builds a plan from the triggers and owners, which each core adopts once its time reaches
 * `from_ns` (0: at once). A new trigger's window is partial if it began before that. Callbacks may
 * call this. Returns 0 or -ENOMEM.
 */
int host_commit(struct host *host, uint64_t from_ns);
/* Whether every running core has adopted the last commit. */
bool host_is_plan_adopted(const struct host *host);

/* Sheds flows until they reach this many bytes. 0 leaves the choice to each core. */
void host_set_shed_bytes(struct host *host, uint32_t bytes);

/* Gathering */

struct host_listener {
	/* Every window that ends at or before `watermark_ns` has been delivered. */
	void (*on_watermark)(void *user, uint64_t watermark_ns);
	/* A packet had this source address. Repeats about once a second while such packets last. */
	void (*on_source_seen)(void *user, enum source_origin origin, enum family family,
			       u128 address);
	/*
	 * Every event lacks packets in [from_ns, until_ns). Precedes on_watermark for those times.
	 */
	void (*on_gap)(void *user, enum gap_cause cause, uint64_t from_ns, uint64_t until_ns);
	void *user;
};

/* A host has at most three: local events, uplink and exporter. `on_source_seen` may be NULL. */
void host_add_listener(struct host *host, const struct host_listener *listener);

/*
 * Merges what the cores have published and delivers the windows that have ended. Returns whether
 * the stats rings fill so fast that it should be called again soon.
 */
bool host_gather(struct host *host);
/* Closes the cores, whose threads have finished, and ends the open windows. */
void host_finish(struct host *host);

/* The latest packet time of any core; 0 before the first. */
uint64_t host_get_time(const struct host *host);
/* The earliest such time, once host_gather has seen it. */
uint64_t host_get_first_time(const struct host *host);
/* When the next window ends. Gathering has nothing to deliver before the cores pass that time. */
uint64_t host_get_next_window_end(const struct host *host);
/* The longest window of any trigger, in ns, or 0. */
uint64_t host_get_longest_window(const struct host *host);
/* Summed over all cores past and present. */
void host_get_counters(const struct host *host, uint64_t values[COUNTER_COUNT]);
/* Visits the recorder of each open core. */
void host_for_each_recorder(struct host *host, void (*visit)(void *user, struct recorder *recorder),
			    void *user);
