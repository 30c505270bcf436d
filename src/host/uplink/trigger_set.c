#include "host/uplink/trigger_set.h"

#include "host/uplink/result_log.h"
#include "protocol/threshold_split.h"

constexpr uint64_t ADOPTION_POLL_NS = NS_PER_MS;

enum { WINDOWS_PER_LOAD_PERIOD = 8, MIN_LOAD_CHANGE = SHARE_TOTAL / 8192 };

static bool has_name(const void *item, const void *name)
{
	return strcmp(((const struct remote_trigger *)item)->schema->event->name, name) == 0;
}

static bool has_id(const void *item, const void *id)
{
	return ((const struct remote_trigger *)item)->id == *(const uint64_t *)id;
}

struct remote_trigger *trigger_set_find(const struct trigger_set *set, uint64_t id)
{
	return map_find(&set->by_id, hash_pair(id, 0), has_id, &id);
}

static void clear_id(struct remote_trigger *trigger)
{
	if (trigger->id)
		map_remove(&trigger->set->by_id, hash_pair(trigger->id, 0), trigger);
	trigger->id = 0;
}

void remote_trigger_unref(struct remote_trigger *trigger)
{
	if (--trigger->references == 0)
		free(trigger);
}

static void remove_trigger(struct remote_trigger *trigger)
{
	struct trigger_set *set = trigger->set;

	clear_id(trigger);
	map_remove(&set->pool->by_name, hash_string(trigger->schema->event->name), trigger);
	TAILQ_REMOVE(&set->triggers, trigger, link);
	TAILQ_REMOVE(&set->pool->triggers, trigger, pool_link);
	row_filter_free(&trigger->filter);
	host_remove_trigger(set->pool->host, trigger->host_trigger);
	trigger->set = NULL;
	trigger->schema = NULL;
	set->pool->needs_commit = set->is_interval_stale = true;
	remote_trigger_unref(trigger);
}

static struct remote_trigger *create_trigger(struct trigger_set *set, const struct event_def *event)
{
	struct remote_trigger *trigger = malloc(sizeof(*trigger));
	const struct window_handler handler = {result_log_add_window, trigger,
					       result_log_filter_rows, .skips_empty_gaps = true,
					       .by_owner = true};
	struct trigger *host_trigger =
		trigger ? host_add_trigger(set->pool->host, event, &handler) : NULL;
	struct row_filter filter = {0};

	if (!host_trigger || !row_filter_init(&filter, trigger_get_schema(host_trigger)) ||
	    !map_add(&set->pool->by_name, hash_string(event->name), trigger)) {
		row_filter_free(&filter);
		if (host_trigger)
			host_remove_trigger(set->pool->host, host_trigger);
		free(trigger);
		return NULL;
	}
	*trigger = (struct remote_trigger){.set = set,
					   .host_trigger = host_trigger,
					   .schema = filter.schema,
					   .filter = filter,
					   .references = 1,
					   .serial = set->pool->next_serial++,
					   .started_ns = NEVER};
	TAILQ_INSERT_TAIL(&set->triggers, trigger, link);
	TAILQ_INSERT_TAIL(&set->pool->triggers, trigger, pool_link);
	set->pool->needs_commit = true;
	return trigger;
}

void trigger_pool_init(struct trigger_pool *pool, struct host *host, bool is_replay,
		       const struct monotonic_clock *clock)
{
	*pool = (struct trigger_pool){host, clock, .is_replay = is_replay};
	TAILQ_INIT(&pool->triggers);
	host_map_init(&pool->map);
}

void trigger_pool_free(struct trigger_pool *pool)
{
	map_free(&pool->by_name);
	host_map_free(&pool->map);
}

void trigger_set_init(struct trigger_set *set, struct trigger_pool *pool,
		      const struct uplink_session *session, struct result_log *log)
{
	*set = (struct trigger_set){pool, session, log, .resend_from_ns = NEVER};
	TAILQ_INIT(&set->triggers);
}

void trigger_set_end_session(struct trigger_set *set)
{
	const uint64_t released_ns = max_u64(set->log->released_ns, set->log->evicted_ns);
	struct remote_trigger *trigger;

	TAILQ_FOREACH (trigger, &set->triggers, link) {
		clear_id(trigger);
		trigger->released_ns = max_u64(trigger->released_ns, released_ns);
	}
	set->is_synced = false;
	set->sent_adopted_ns = 0;
	set->sent_released_ns = NEVER;
}

static void move_trigger(struct remote_trigger *trigger, struct trigger_set *target)
{
	struct trigger_set *source = trigger->set;
	const struct result_log *log = source->log;

	clear_id(trigger);
	trigger->released_ns = max_u64(max_u64(trigger->released_ns, log->released_ns),
				       max_u64(log->evicted_ns, log->lost_ns));
	target->log->released_ns =
		TAILQ_EMPTY(&target->triggers)
			? trigger->released_ns
			: min_u64(target->log->released_ns, trigger->released_ns);
	TAILQ_REMOVE(&source->triggers, trigger, link);
	TAILQ_INSERT_TAIL(&target->triggers, trigger, link);
	trigger->set = target;
	source->has_departed_triggers = source->is_interval_stale = true;
}

void trigger_set_move_unassigned(struct trigger_set *set, struct trigger_set *target)
{
	for (struct remote_trigger *trigger = TAILQ_FIRST(&set->triggers), *next; trigger;
	     trigger = next) {
		next = TAILQ_NEXT(trigger, link);
		if (!trigger->id)
			move_trigger(trigger, target);
	}
}

void trigger_set_remove_unassigned(struct trigger_set *set)
{
	for (struct remote_trigger *trigger = TAILQ_FIRST(&set->triggers), *next; trigger;
	     trigger = next) {
		next = TAILQ_NEXT(trigger, link);
		if (!trigger->id)
			remove_trigger(trigger);
	}
}

void trigger_set_free(struct trigger_set *set)
{
	trigger_set_end_session(set);
	trigger_set_remove_unassigned(set);
	map_free(&set->by_id);
}

static void send_started(struct remote_trigger *trigger)
{
	struct trigger_set *set = trigger->set;
	struct channel *channel = set->session->channel;

	if (!set->is_synced || !trigger->id || trigger->started_ns == NEVER)
		return;
	if (trigger->released_ns != set->sent_released_ns)
		CHANNEL_WRITE(channel, MESSAGE_RELEASED, trigger->released_ns);
	set->sent_released_ns = trigger->released_ns;
	wire_put_varint(channel_begin_item(channel, MESSAGE_STARTED, trigger->started_ns),
			trigger->id);
}

/* An event that is already installed keeps its open window and its results. */
static bool install_event(struct trigger_set *set, const struct event_def *event,
			  uint32_t id_and_flag)
{
	const uint32_t id = id_and_flag / 2;
	struct remote_trigger *trigger =
		map_find(&set->pool->by_name, hash_string(event->name), has_name, event->name);

	if (id == 0 || event->is_template || trigger_set_find(set, id))
		return false;
	/* The message was delayed, and the event has since moved to another instance. */
	if (trigger && set->view_version && trigger->view_version > set->view_version)
		return false;
	/* A session that has begun to report cannot go back to an earlier window. */
	if (trigger && ((trigger->set == set ? trigger->id : set->is_synced) ||
			!event_equal(trigger->schema->event, event))) {
		remove_trigger(trigger);
		trigger = NULL;
	}
	if (trigger && trigger->set != set)
		move_trigger(trigger, set);
	if (!trigger)
		trigger = create_trigger(set, event);
	if (!trigger || !map_add(&set->by_id, hash_pair(id, 0), trigger))
		return false;
	trigger->id = id;
	trigger->view_version = set->view_version;
	trigger->is_awaited = id_and_flag % 2;
	trigger->share = trigger->next_share = trigger->reported_load = 0;
	set->is_interval_stale = true;
	send_started(trigger);
	return true;
}

void trigger_set_handle_events(struct trigger_set *set, struct wire_reader *in)
{
	const uint64_t count = wire_get_bounded(in, EVENT_FILE_MAX_EVENTS);
	struct wire_reader ids = *in;
	struct trumpet_error error;
	struct event_file file;

	for (uint64_t i = 0; i < count && !in->failed; i++)
		wire_get_bounded(in, UINT32_MAX);
	if (in->failed)
		return;
	if (event_file_parse((const char *)in->next, wire_remaining(in), "the controller's events",
			     &file, &error) < 0) {
		/* They never start here, so the controller marks their windows partial. */
		logger_printf(set->session->settings.logger, TRUMPET_LOG_ERROR, "%s",
			      error.message);
		return;
	}
	if (file.count != count)
		wire_fail(in);
	for (size_t i = 0; i < file.count && !in->failed; i++)
		if (!install_event(set, file.events[i], wire_get_varint(&ids)))
			wire_fail(in);
	event_file_free(&file);
}

void trigger_set_handle_remove(struct trigger_set *set, struct wire_reader *in)
{
	for (wire_get_varint(in); wire_remaining(in);) {
		struct remote_trigger *trigger = trigger_set_find(set, wire_get_varint(in));
		if (trigger)
			remove_trigger(trigger);
	}
}

void trigger_set_handle_synced(struct trigger_set *set, struct wire_reader *in)
{
	struct remote_trigger *trigger;

	if (set->is_synced)
		return wire_fail(in);
	set->is_synced = true;
	TAILQ_FOREACH (trigger, &set->triggers, link)
		send_started(trigger);
}

bool remote_trigger_set_share(struct remote_trigger *trigger, uint32_t share, uint64_t from_ns,
			      uint64_t delivered_ns)
{
	const bool has_fallen = share < max_u64(trigger->share, trigger->next_share);

	/* While earlier windows are still to come, the lower share is the safe one. */
	if (delivered_ns >= trigger->next_from_ns || trigger->next_share < trigger->share)
		trigger->share = trigger->next_share;
	trigger->next_share = share;
	trigger->next_from_ns = from_ns;
	trigger->is_awaited = trigger->set->is_interval_stale = true;
	return has_fallen;
}

/* The ns until the committed map takes effect, by the later of packet time and the system's. */
static uint64_t get_map_delay(const struct trigger_pool *pool)
{
	return sub_saturate_u64(pool->map.committed.effective_ns,
				max_u64(host_get_time(pool->host), pool->clock->unix_ns));
}

/* Ends the commit that is under way, if every core has adopted it. */
static void finish_commit(struct trigger_pool *pool, struct gap_report *gaps)
{
	struct remote_trigger *trigger;

	if (!pool->is_committing ||
	    (!pool->is_replay && (get_map_delay(pool) || !host_is_plan_adopted(pool->host))))
		return;

	const uint64_t now_ns = host_get_time(pool->host);

	pool->is_committing = false;
	host_map_finish_commit(&pool->map, pool->host, gaps);
	if (pool->started_serial == pool->committed_serial)
		return;
	pool->started_serial = pool->committed_serial;
	TAILQ_FOREACH (trigger, &pool->triggers, pool_link) {
		if (trigger->started_ns == NEVER && trigger->serial < pool->committed_serial) {
			trigger->started_ns = now_ns;
			send_started(trigger);
		}
	}
}

/* Whether the controller waits for each window. For other events, it asks once it has rows. */
static bool is_every_window_awaited(const struct remote_trigger *trigger)
{
	const struct row_schema *schema = trigger->schema;

	if (schema->is_split)
		return trigger->next_share == 0;
	return !schema->is_decided_by_owner || schema->max_lag;
}

void trigger_set_update_progress_interval(struct trigger_set *set)
{
	struct remote_trigger *trigger;

	if (!set->is_interval_stale)
		return;
	set->is_interval_stale = false;
	set->progress_interval_ns = 0;
	TAILQ_FOREACH (trigger, &set->triggers, link)
		if (trigger->is_awaited && is_every_window_awaited(trigger))
			set->progress_interval_ns = gcd_u64(set->progress_interval_ns,
							    trigger->schema->event->every_ns);
}

/* One commit is under way at a time, so that each takes effect when it is meant to. */
uint64_t trigger_pool_commit(struct trigger_pool *pool, const struct address_report *addresses,
			     struct gap_report *gaps)
{
	const bool has_new_map = pool->map.received.due_ns != NEVER;

	/* A cluster's events may arrive before its map, without which no packet can be assigned. */
	if (!pool->map.received.effective_ns)
		return NEVER;
	finish_commit(pool, gaps);
	if (!pool->is_replay)
		new_addresses_update(&pool->map, pool->host, addresses, gaps, !pool->is_committing);
	if (!pool->is_committing &&
	    host_map_apply_addresses(&pool->map, pool->host, addresses, pool->clock->ns))
		pool->needs_commit = true;
	if (!pool->is_committing && (has_new_map || pool->needs_commit)) {
		if (has_new_map ? !host_map_commit(&pool->map, pool->host, addresses,
						   pool->clock->unix_ns, pool->is_replay)
				: host_commit(pool->host, 0) < 0)
			return HEARTBEAT_NS;
		pool->is_committing = true;
		pool->needs_commit = false;
		pool->committed_serial = pool->next_serial;
		finish_commit(pool, gaps);
	}
	return pool->is_committing ? max_u64(get_map_delay(pool), ADOPTION_POLL_NS) : NEVER;
}

/* A load rises at once and falls by halves, so that steady traffic needs no messages. */
void trigger_set_send_loads(struct trigger_set *set)
{
	const uint64_t now_ns = set->session->clock.ns;
	struct remote_trigger *trigger;

	TAILQ_FOREACH (trigger, &set->triggers, link) {
		const uint32_t peak = trigger->filter.peak_load, reported = trigger->reported_load;
		struct buffer *out;

		if (!trigger->id || now_ns < trigger->load_due_ns)
			continue;
		trigger->load_due_ns =
			now_ns + WINDOWS_PER_LOAD_PERIOD * trigger->schema->event->every_ns;
		trigger->filter.peak_load = 0;
		if (peak > reported + reported / 16 + MIN_LOAD_CHANGE)
			trigger->reported_load = peak;
		else if (peak + MIN_LOAD_CHANGE < reported / 2)
			trigger->reported_load = max_u64(peak, reported / 4);
		else
			continue;
		out = channel_begin_item(set->session->channel, MESSAGE_LOADS, 0);
		wire_put_varint(out, trigger->id);
		wire_put_varint(out, trigger->reported_load);
	}
}
