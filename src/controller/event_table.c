/* The table of events: adding and removing them, their status, and recording requests. */
#include <errno.h>

#include "controller/address_bound.h"
#include "controller/controller_state.h"
#include "protocol/recording.h"

static bool has_name(const void *event, const void *name)
{
	return !strcmp(((const struct global_event *)event)->schema->event->name, name);
}

struct global_event *event_table_find(const struct controller *controller, const char *name)
{
	return map_find(&controller->events_by_name, hash_string(name), has_name, name);
}

bool scalar_table_ensure(struct row_table **rows, size_t memory_limit)
{
	static const union cell zero = {0};

	if (!*rows && (*rows = malloc(sizeof(**rows))))
		row_table_init_raw(*rows, &zero, 1, memory_limit);
	return *rows;
}

void optional_table_free(struct row_table **rows)
{
	if (*rows)
		row_table_free(*rows);
	free(*rows);
	*rows = NULL;
}

void global_event_report_gap(struct controller *controller, const struct global_event *event,
			     const char *host_name, enum gap_cause cause, uint64_t from_ns,
			     uint64_t until_ns)
{
	if (event->schema->event->spans_capture) {
		from_ns = controller->replay_span.start_ns;
		until_ns = controller->replay_span.end_ns;
	}
	if (cause != GAP_START && from_ns < until_ns && !event->query)
		incidents_add_gap(controller->incidents,
				  &(struct gap){host_name, cause, from_ns, until_ns,
						event->schema->event->name, event->every_ns,
						.event_count = 1});
}

void global_event_expire_coverages(struct global_event *event, uint64_t time_ns)
{
	size_t kept_count = 0;

	for (size_t i = 0; i < event->recent_coverages.count; i++) {
		if (event->recent_coverages.items[i].end_ns > time_ns)
			event->recent_coverages.items[kept_count++] =
				event->recent_coverages.items[i];
		else
			coverage_free(&event->recent_coverages.items[i]);
	}
	event->recent_coverages.count = kept_count;
}

/* Adding and removing */

static void free_event(struct controller *controller, struct global_event *event)
{
	FOR_EACH_POINTER (struct pending_window, pending, event->windows)
		pending_window_release(controller, event, pending);
	FOR_EACH_POINTER (struct pending_window, pending, event->late_windows)
		pending_window_release(controller, event, pending);
	pending_window_free_cached(event);
	VECTOR_FREE(&event->windows);
	VECTOR_FREE(&event->late_windows);
	VECTOR_FREE(&event->placements);
	VECTOR_FREE(&event->passive);
	VECTOR_FREE(&event->partials);
	global_event_expire_coverages(event, NEVER);
	VECTOR_FREE(&event->recent_coverages);
	optional_table_free(&event->contributors);
	optional_table_free(&event->fired_groups);
	arena_free(&event->bound_arena);
	evaluator_free(event->evaluator);
	row_schema_free(event->schema);
	free(event);
}

void global_event_start(struct controller *controller, struct global_event *event, uint64_t from_ns)
{
	event->evaluated_ns = round_down(from_ns, event->every_ns);
	event->last_start_ns = event->late_floor_ns = event->evaluated_ns;
	event->has_started = true;
	if (evaluator_needs_empty_window(event->evaluator))
		global_event_activate(controller, event);
}

/* Returns NULL when memory runs out. */
static struct global_event *create_event(struct controller *controller, const struct event_def *def,
					 void *user_data)
{
	struct global_event *event = malloc(sizeof(*event));

	if (!event)
		return NULL;
	*event = (struct global_event){.every_ns = def->every_ns,
				       .schema = row_schema_new(def),
				       .user_data = user_data,
				       .serial = controller->next_serial++,
				       .rebalanced_ns = controller->clock.ns};
	event->evaluator = event->schema
				   ? evaluator_new(event->schema, controller->settings.group_memory)
				   : NULL;
	if (!event->evaluator ||
	    !map_add(&controller->events_by_name, hash_string(def->name), event)) {
		free_event(controller, event);
		return NULL;
	}
	for (int rank = 0; rank < 2; rank++)
		event->bounds[rank] = address_bound_find(def, event_get_deciding_field(def, rank),
							 &event->bound_arena);
	return event;
}

/* A caller up the stack may still use the event, so event_table_reap frees it later. */
static void remove_event(struct controller *controller, struct global_event *event)
{
	const uint64_t barrier = ++controller->last_barrier;

	placement_withdraw(controller, event, barrier);
	event->is_removed = true;
	map_remove(&controller->events_by_name, hash_string(event->schema->event->name), event);
	controller->events.items[event->id] = NULL;
	controller->removed.items[controller->removed.count++] = event;
	if (VECTOR_PUSH(&controller->retired_ids, event->id))
		controller->retired_barrier = barrier;
}

int controller_add_event(struct controller *controller, const struct event_def *def,
			 uint64_t resume_ns, void *user_data)
{
	struct global_event *const replaced = event_table_find(controller, def->name), *event;
	const size_t capacity = controller->events.count + controller->removed.count + 1;

	if (replaced && event_equal(replaced->schema->event, def)) {
		replaced->user_data = user_data;
		return 0;
	}
	if (!VECTOR_RESERVE(&controller->events, capacity) ||
	    !VECTOR_RESERVE(&controller->active, capacity) ||
	    !VECTOR_RESERVE(&controller->removed, capacity) ||
	    !(event = create_event(controller, def, user_data)))
		return -ENOMEM;
	if (replaced)
		remove_event(controller, replaced);
	event->id = controller->free_ids.count
			    ? controller->free_ids.items[--controller->free_ids.count]
			    : controller->events.count++;
	controller->events.items[event->id] = event;
	if (controller->fleet_ns)
		global_event_start(controller, event, resume_ns ?: controller->fleet_ns);
	if (resume_ns) {
		evaluator_restore(event->evaluator, (struct wire_reader){0}, event->evaluated_ns,
				  false);
		controller->resumed_ns =
			max_u64(controller->has_resumed ? controller->resumed_ns : 0, resume_ns);
		controller->has_resumed = true;
	} else if (replaced && event->has_started) {
		evaluator_inherit(event->evaluator, replaced->evaluator, event->evaluated_ns);
		event->contributors = replaced->contributors;
		replaced->contributors = NULL;
	}
	placement_update(controller, event, 0);
	return 0;
}

bool controller_remove_event(struct controller *controller, const char *name)
{
	struct global_event *event = event_table_find(controller, name);

	if (event)
		remove_event(controller, event);
	return event;
}

void controller_hold_events(struct controller *controller, bool is_held)
{
	controller->holds_events = is_held;
	if (is_held)
		return;
	FOR_EACH_POINTER (struct remote_host, host, controller->hosts)
		if (host->is_joined)
			session_get_channel(controller, host);
}

/* An id is reused only after every host has acknowledged the removal of its old event. */
static void reclaim_ids(struct controller *controller)
{
	FOR_EACH_POINTER (const struct remote_host, host, controller->hosts)
		if (host->is_joined &&
		    !session_has_acked_barrier(host, controller->retired_barrier))
			return;
	while (controller->retired_ids.count &&
	       VECTOR_PUSH(&controller->free_ids,
			   controller->retired_ids.items[controller->retired_ids.count - 1]))
		controller->retired_ids.count--;
}

void event_table_reap(struct controller *controller)
{
	size_t kept_count = 0;

	if (controller->retired_ids.count)
		reclaim_ids(controller);
	if (!controller->removed.count)
		return;
	FOR_EACH_POINTER (struct global_event, event, controller->active)
		if (!event->is_removed)
			controller->active.items[kept_count++] = event;
	controller->active.count = kept_count;
	while (controller->removed.count)
		free_event(controller, controller->removed.items[--controller->removed.count]);
}

void event_table_free(struct controller *controller)
{
	event_table_reap(controller);
	FOR_EACH_POINTER (struct global_event, event, controller->events)
		free_event(controller, event);
	VECTOR_FREE(&controller->events);
	VECTOR_FREE(&controller->active);
	VECTOR_FREE(&controller->removed);
	VECTOR_FREE(&controller->retired_ids);
	VECTOR_FREE(&controller->free_ids);
	map_free(&controller->events_by_name);
}

/* Status */

static bool is_installed_on_all(const struct controller *controller,
				const placement_list *placements)
{
	for (size_t i = 0; i < placements->count; i++) {
		const struct remote_host *host =
			host_table_get(controller, placements->items[i].host_index);

		if (placements->items[i].installed_ns == NEVER && host->is_joined &&
		    !host->is_stopped)
			return false;
	}
	return true;
}

static bool is_installed(const struct controller *controller, const struct global_event *event)
{
	return is_installed_on_all(controller, &event->placements) &&
	       is_installed_on_all(controller, &event->passive);
}

bool controller_is_installed(const struct controller *controller, const char *name)
{
	const struct global_event *named_event = name ? event_table_find(controller, name) : NULL;

	FOR_EACH_POINTER (const struct remote_host, host, controller->hosts)
		if (host->is_joined &&
		    (!host->is_known || inventory_sync_is_loading(controller, host)))
			return false;
	if (name)
		return !named_event || is_installed(controller, named_event);
	FOR_EACH_POINTER (const struct global_event, event, controller->events)
		if (!is_installed(controller, event))
			return false;
	return true;
}

bool controller_is_partial(struct controller *controller, const char *name,
			   const struct flow_key *group, const char *const **missing_hosts)
{
	const struct global_event *event = event_table_find(controller, name);
	const bool is_notifying = event == controller->notifying.event;
	struct coverage temporary = {0};
	struct coverage *coverage = is_notifying ? &controller->notifying.coverage : &temporary;
	const struct key_set no_keys = {0};

	if (missing_hosts)
		*missing_hosts = NULL;
	if (!event || event->last_start_ns == event->evaluated_ns)
		return false;
	if (!is_notifying || !controller->notifying.is_built)
		coverage_build(coverage, controller, event, event->last_start_ns,
			       event->evaluated_ns);
	controller->notifying.is_built |= is_notifying;
	controller->visit_id++;
	controller->missing_names.count = 0;

	const bool is_partial = coverage_list_missing_hosts(
		coverage, controller, event, group ? &event->schema->event->per : &no_keys,
		group ?: &(struct flow_key){0});

	if (missing_hosts && VECTOR_PUSH(&controller->missing_names, NULL))
		*missing_hosts = controller->missing_names.items;
	coverage_free(&temporary);
	return is_partial;
}

bool controller_get_event_status(struct controller *controller, const char *name,
				 struct controller_event_status *status)
{
	const struct global_event *event = event_table_find(controller, name);

	if (!event)
		return false;
	*status = (struct controller_event_status){
		.plan = event->reports_every_window ? PLAN_EVERY_WINDOW
						    : explain_get_plan_name(event->schema),
		.evaluated_ns = event->evaluated_ns,
		.is_blind = event->placements.count &&
			    controller_is_partial(controller, name, NULL, NULL),
	};
	VECTOR_FOR_EACH (placement, &event->placements) {
		const struct remote_host *host = host_table_get(controller, placement->host_index);

		status->hosts += !host->is_forgotten;
		status->hosts_up += remote_host_get_state(host) == HOST_UP;
	}
	return true;
}

void controller_request_recording(struct controller *controller, const struct event_def *def,
				  const struct flow_key *group,
				  const struct trumpet_incident *incident)
{
	const struct global_event *event = event_table_find(controller, def->name);

	for (size_t i = 0; event && i < event->placements.count + event->passive.count; i++) {
		const struct placement *placement =
			i < event->placements.count
				? &event->placements.items[i]
				: &event->passive.items[i - event->placements.count];
		struct remote_host *host = host_table_get(controller, placement->host_index);

		if (host->is_forgotten || placement->is_standby ||
		    (def->per.fields & TRUMPET_HOST && host->id != group->host))
			continue;
		controller->callbacks.on_recording(controller->callbacks.user, incident->id,
						   host->name, true, NULL, 0);
		if (!host->is_joined)
			continue;

		const struct flow_key flow_group = group_key_to_flow_key(&def->per, group);
		struct buffer *out = channel_begin_message(session_get_channel(controller, host),
							   MESSAGE_RECORD);

		wire_put_varint(out, incident->id);
		wire_put_varint(out, event->id);
		wire_put_flow_key(out, &flow_group);
		wire_put_varint(out, incident->opened_ns);
		FOR_EACH_FIELD (field, def->per.fields & ATTRIBUTE_FIELDS)
			wire_put_varint(out, *group_key_get_word(group, def->per.fields, field));
	}
}
