/* State that the controller's files share. docs/protocol.md describes how they cooperate. */
#pragma once

#include "controller/event_table.h"
#include "protocol/handshake.h"
#include "protocol/monotonic_clock.h"
#include "protocol/threshold_split.h"
#include "util/map.h"

/*
 * Times are on one of three clocks:
 * - monotonic: `clock.ns`, which never steps back. All timers use it.
 * - wall: `clock.unix_ns`, the controller's own Unix time.
 * - fleet: the hosts' Unix time, which `fleet_ns` estimates. Window boundaries, watermarks and the
 *   effective times of address maps use it.
 */

typedef VECTOR(const char *) name_list;

struct controller {
	struct controller_settings settings;
	struct controller_callbacks callbacks;
	uint64_t counters[CONTROLLER_COUNTER_COUNT];
	struct monotonic_clock clock;
	uint64_t fleet_ns, tick_due_ns, replay_end_ns;
	struct window_span replay_span; /* the window of `every all` */
	int64_t fleet_offset_ns;
	/*
	 * approximate fleet time at which the previous controller stopped, or else this one started
	 */
	uint64_t resumed_ns;
	bool has_resumed;
	uint64_t releasable_ns, stored_ns, release_due_ns, expiry_due_ns;
	/* `fleet_ns` is unreliable until this monotonic time, after a clock step */
	uint64_t clock_hold_ns;
	struct log_ratelimit key_warning, name_warning, version_warning;
	struct incident_table *incidents;
	uint32_t shed_bytes;

	/* host_table.c */
	VECTOR(struct remote_host *) hosts;	 /* by index; NULL in a free slot */
	VECTOR(struct remote_host *) flush_list; /* has capacity for all hosts */
	struct map by_name, by_session;
	uint8_t cookie_secret[KEY_BYTES];
	uint64_t last_barrier, forgotten_count, retry_due_ns;
	uint16_t host_generation;

	/* address_sync.c */
	struct address_map address_map;
	struct arena owned_sets; /* backs each host's `owned` */
	bool is_map_stale, needs_save, has_tunnels;
	uint64_t map_due_ns;
	uint64_t copied_change_ns; /* follower.c: the end of the latest change that it has copied */

	struct inventory_sync inventory;

	/* event_table.c */
	VECTOR(struct global_event *) events; /* by id, which starts at 1 */
	struct map events_by_name;
	VECTOR(uint32_t) retired_ids, free_ids;
	uint64_t retired_barrier;
	VECTOR(struct global_event *) removed;
	uint64_t next_serial;
	size_t passive_count; /* passive placements of all events */
	bool holds_events;

	/* reports.c and windows.c */
	/* events that wait for a window; has capacity for all events */
	VECTOR(struct global_event *) active;
	size_t pending_count;
	bool needs_evaluation, is_active_unsorted;
	name_list names, missing_names; /* the current firing's `hosts` and `missing_hosts` */
	uint64_t visit_id;
	/* Caches the coverage for controller_is_partial during `on_evaluated`. */
	struct {
		const struct global_event *event; /* NULL outside `on_evaluated` */
		bool is_built;
		struct coverage coverage;
	} notifying;
};

static inline struct remote_host *host_table_get(const struct controller *controller,
						 uint32_t index)
{
	return controller->hosts.items[index];
}

/* Returns NULL for NO_HOST and for a host that has been freed. */
static inline struct remote_host *host_table_find_by_id(const struct controller *controller,
							uint32_t id)
{
	struct remote_host *host = id % MAX_HOSTS < controller->hosts.count
					   ? host_table_get(controller, id % MAX_HOSTS)
					   : NULL;

	return host && host->id == id ? host : NULL;
}

static inline struct global_event *event_table_get(const struct controller *controller, uint64_t id)
{
	return id < controller->events.count ? controller->events.items[id] : NULL;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): a type cannot have them. */
#define FOR_EACH_POINTER(type, item, vector)                                         \
	for (size_t item##_index = 0; item##_index < (vector).count; item##_index++) \
		for (type *item = (vector).items[item##_index]; item; (item) = NULL)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline bool controller_is_follower(const struct controller *controller)
{
	return cluster_view_is_follower(&controller->settings.cluster);
}

/* controller.c */
void controller_set_time(struct controller *controller, uint64_t now_ns);

/* reactions.c */
/* Creates `incidents`. Returns false when memory runs out. */
bool reactions_init(struct controller *controller);

/* sessions.c */
void session_end(struct controller *controller, struct remote_host *host);
/* Ends the session at the next flush. For callers that ran out of memory. */
void session_abort(struct controller *controller, struct remote_host *host);
/* Returns the host's channel, and schedules it to be flushed at the end of controller_run. */
struct channel *session_get_channel(struct controller *controller, struct remote_host *host);
/* Requests an acknowledgement of `barrier`, which comes from ++controller->last_barrier. */
static inline void session_request_barrier(struct remote_host *host, uint64_t barrier)
{
	host->barrier_requested = barrier;
}
/* Whether the host has processed every message that it was sent up to `barrier`. */
static inline bool session_has_acked_barrier(const struct remote_host *host, uint64_t barrier)
{
	return host->barrier_acked >= min_u64(barrier, host->barrier_requested);
}
void session_send_cluster_view(struct controller *controller, struct remote_host *host);
void sessions_flush(struct controller *controller);

/* messages.c */
void host_message_dispatch(struct controller *controller, struct remote_host *host, uint64_t kind,
			   struct wire_reader *in);
/* Applies the host's last MESSAGE_PROGRESS, as far as its map version allows. */
void remote_host_advance_progress(struct controller *controller, struct remote_host *host);

/* address_sync.c */
/* Sets each host's `owned` from the map. They are empty if memory runs out. */
void address_sync_index_hosts(struct controller *controller);
void address_sync_handle_report(struct controller *controller, struct remote_host *host,
				struct wire_reader *in);
void address_sync_handle_stale_map(struct controller *controller, struct remote_host *host,
				   struct wire_reader *in);
/* Sends the current map to a host that has just joined with the version `effective_ns`. */
void address_sync_host(struct controller *controller, struct remote_host *host,
		       uint64_t effective_ns);
/* Returns how far in the future a new version must take effect. */
uint64_t address_sync_get_lead(const struct controller *controller);
/* Publishes a new map version if one is due, and saves it. Returns the ns until the next call. */
uint64_t address_sync_run(struct controller *controller);

/* follower.c */
/* Ends the gaps of the hosts whose reported addresses the coordinator has published. */
void follower_close_address_gaps(struct controller *controller);
/* Call when the host's map version or the follower's has changed. */
void follower_update_host(struct controller *controller, struct remote_host *host);

/* hosts_file.c */
enum { HOSTS_FILE_VERSION = 2 };

struct saved_host {
	uint32_t id;
	char name[MAX_HOST_NAME_BYTES + 1];
	uint64_t from_ns, boot_id, down_since_ns;
	bool learns_addresses, has_tunnels, is_stopped;
	struct owned_ranges reported;
};

/* Returns false for an invalid host. The caller frees `reported` in either case. */
bool saved_host_decode(struct wire_reader *in, struct saved_host *saved);
/* Adds the host without its addresses. Returns NULL when memory runs out. */
struct remote_host *saved_host_add(struct controller *controller, const struct saved_host *saved);
int hosts_file_load(struct controller *controller, struct trumpet_error *error);
void hosts_file_save(struct controller *controller);

/* windows.c */
/* Evaluates the complete windows of the active events. */
void windows_evaluate_ready(struct controller *controller);
struct event_watermarks {
	uint64_t evaluated_ns;	/* every window that ends by then has been evaluated */
	uint64_t last_start_ns; /* the minimum over all events */
};

/* Also advances all other events past their empty windows. */
struct event_watermarks windows_evaluate_all(struct controller *controller);

/* contributors.c */
void contributors_add_row(struct controller *controller, struct global_event *event,
			  const struct remote_host *host, const struct flow_key *key,
			  uint64_t end_ns);
/* `addresses` is one range, or NULL for the filter's addresses. NO_HOST matches any host. */
bool contributors_has(const struct global_event *event, const struct value_set *addresses,
		      uint32_t host_id);
void contributors_expire(struct controller *controller);

/* event_state.c */
void event_state_save_if_due(struct controller *controller, struct global_event *event);
/* Ensures that a later controller does not evaluate a late window again. */
void event_state_add_late_firing(struct controller *controller, struct global_event *event);
void event_state_save_all(struct controller *controller);
/* A visitor for the CHECKPOINT_EVENT entries. */
void event_state_restore(void *user, struct checkpoint_entry entry);

/* queries.c */
void queries_handle_captured(struct controller *controller, const struct remote_host *host,
			     struct wire_reader *in);

/* explain.c */
#define PLAN_EVERY_WINDOW "every window"
const char *explain_get_plan_name(const struct row_schema *schema);

/* firing.c */
/*
 * `pending` is NULL for an empty window, and `coverage` for a complete one. Returns whether any
 * group fired.
 */
bool firing_evaluate_window(struct controller *controller, struct global_event *event,
			    const struct pending_window *pending, struct coverage *coverage,
			    struct window window);
/* Evaluates rows that arrived after their window had been evaluated. */
void firing_evaluate_late_window(struct controller *controller, struct global_event *event,
				 const struct pending_window *pending);
/* Stops evaluating late rows for the windows that end by `floor_ns`. */
void firing_expire_groups(struct global_event *event, uint64_t floor_ns);
