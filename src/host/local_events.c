#include "host/local_events.h"

#include <errno.h>

#include "aggregate/evaluator.h"
#include "host/host_inventory.h"
#include "host/recording_jobs.h"
#include "incident/incidents.h"
#include "incident/recording_pcapng.h"
#include "language/event_set.h"

/* An event or a template. */
struct local_trigger {
	const struct event_def *event;
	struct local_events *local;
	struct trigger *host_trigger; /* NULL for a template */
	struct evaluator *evaluator;
	bool is_retired; /* an expired instance of a template; freed at the next watermark */
};

struct local_events {
	struct host *host;
	struct trumpet_options options;
	char *name;
	struct map triggers;  /* an event map */
	uint32_t event_count; /* the triggers that are not templates */
	struct incident_table *incidents;
	struct recording_jobs recording_jobs;
	VECTOR(struct local_trigger *) retired;
	bool changed; /* since the last commit */
};

/* Windows */

static void on_firing(void *user, const struct event_def *event, const struct flow_key *group,
		      struct trumpet_firing *firing)
{
	const struct local_events *local = user;
	struct trumpet_attribute attributes[FIRING_MAX_ATTRIBUTES];

	if (incidents_is_instance_expired(local->incidents, event, firing->start_ns))
		return;
	inventory_timeline_describe_firing(host_get_inventory_timeline(local->host), event, group,
					   firing, attributes);
	if (local->options.on_firing)
		local->options.on_firing(firing, local->options.user);
	incidents_add_firing(local->incidents, event, group, firing, firing->start_ns);
}

static const char *get_host_name(void *user, uint32_t)
{
	return ((const struct local_events *)user)->name;
}

static bool on_window(void *user, const struct window *window)
{
	struct local_trigger *trigger = user;
	struct local_events *local = trigger->local;

	if (trigger->is_retired)
		return false;

	const struct window_span span =
		trigger->event->spans_capture
			? window_span_from_packets(host_get_first_time(local->host),
						   host_get_time(local->host))
			: (struct window_span){window->start_ns, window->end_ns};
	const struct window_outcome outcome =
		evaluator_run(trigger->evaluator, window, NULL,
			      &(struct firing_sink){on_firing, get_host_name, local, span});
	const enum gap_cause cause = outcome.has_overflowed ? GAP_GROUP_MEMORY : window->cause;

	if (cause != GAP_START)
		incidents_add_gap(local->incidents,
				  &(struct gap){local->name, cause, span.start_ns, span.end_ns,
						trigger->event->name, trigger->event->every_ns,
						.event_count = 1});
	incidents_advance_event(local->incidents, trigger->event, window->start_ns, window->end_ns,
				outcome.is_partial);
	return evaluator_needs_empty_window(trigger->evaluator);
}

/* Triggers */

static void free_trigger(struct local_trigger *trigger)
{
	evaluator_free(trigger->evaluator);
	if (trigger->host_trigger)
		host_remove_trigger(trigger->local->host, trigger->host_trigger);
	trigger->local->changed = true;
	trigger->local->event_count -= !trigger->event->is_template;
	event_unref(trigger->event);
	free(trigger);
}

static struct local_trigger *create_trigger(struct local_events *local,
					    const struct event_def *event)
{
	struct local_trigger *trigger = calloc(1, sizeof(*trigger));

	if (!trigger)
		return NULL;
	*trigger = (struct local_trigger){.local = local, .event = event_ref(event)};
	local->changed = true;
	if (!event->is_template) {
		local->event_count++;
		trigger->host_trigger = host_add_trigger(
			local->host, event,
			&(struct window_handler){on_window, trigger, .needs_empty_window = true,
						 .skips_below_threshold = true});
		trigger->evaluator =
			trigger->host_trigger
				? evaluator_new(trigger_get_schema(trigger->host_trigger),
						local->options.group_memory)
				: NULL;
	}
	if ((event->is_template || trigger->evaluator) &&
	    map_add(&local->triggers, hash_string(event->name), trigger))
		return trigger;
	free_trigger(trigger);
	return NULL;
}

static void remove_trigger(struct local_trigger *trigger)
{
	map_remove(&trigger->local->triggers, hash_string(trigger->event->name), trigger);
	free_trigger(trigger);
}

static int commit_changes(struct local_events *local, struct trumpet_error *error)
{
	if (local->changed && host_commit(local->host, 0))
		return error_no_memory(error);
	local->changed = false;
	return 0;
}

static void on_recording_done(void *user, const struct recording_request *request,
			      const struct recording *recording)
{
	const struct local_events *local = user;
	struct buffer file = {0};

	recording_to_pcapng(&file, recording, request->event->definition);
	if (!file.failed)
		local->options.on_recording(
			&(struct trumpet_recording){request->event->name, request->incident,
						    request->opened_ns, recording->packet_count,
						    recording->partial, file.bytes.items,
						    file.bytes.count},
			local->options.user);
	else if (local->options.on_log)
		local->options.on_log(TRUMPET_LOG_ERROR, "a recording was lost for lack of memory",
				      local->options.user);
	buffer_free(&file);
}

/* Callbacks of the incidents */

static void start_recording(struct local_events *local, const struct event_def *event,
			    const struct flow_key *group, const struct trumpet_incident *incident)
{
	struct recording_request request = {incident->id, event,
					    group_key_to_flow_key(&event->per, group),
					    .opened_ns = incident->opened_ns};
	uint64_t *attribute_key = request.attribute_keys;

	FOR_EACH_FIELD (field, event->per.fields & ATTRIBUTE_FIELDS)
		*attribute_key++ = *group_key_get_word(group, event->per.fields, field);
	recording_jobs_start(&local->recording_jobs, &request);
}

static void on_incident_changed(void *user, const struct event_def *event,
				const struct flow_key *group,
				const struct trumpet_incident *incident)
{
	struct local_events *local = user;

	if (incident_starts_recording(event, incident) && local->options.on_recording)
		start_recording(local, event, group, incident);
	if (local->options.on_incident)
		local->options.on_incident(incident, local->options.user);
}

static const struct event_def *find_event(void *user, const char *name)
{
	return event_map_find_event(&((struct local_events *)user)->triggers, name);
}

static int on_install(void *user, const struct event_def *event, uint64_t)
{
	struct local_events *local = user;

	return VECTOR_RESERVE(&local->retired, local->triggers.count + local->retired.count + 1) &&
			       create_trigger(local, event)
		       ? 0
		       : -ENOMEM;
}

static void on_uninstall(void *user, const struct event_def *event)
{
	struct local_events *local = user;
	struct local_trigger *trigger = event_map_find(&local->triggers, event->name);

	map_remove(&local->triggers, hash_string(event->name), trigger);
	trigger->is_retired = true;
	local->retired.items[local->retired.count++] = trigger;
}

static void free_retired(struct local_events *local)
{
	while (local->retired.count)
		free_trigger(local->retired.items[--local->retired.count]);
}

static void on_watermark(void *user, uint64_t watermark_ns)
{
	struct local_events *local = user;

	incidents_advance_all(local->incidents, watermark_ns);
	incidents_expire_gaps(local->incidents, watermark_ns);
	recording_jobs_advance(&local->recording_jobs, watermark_ns);
	free_retired(local);
	commit_changes(local, NULL);
}

static void on_gap(void *user, enum gap_cause cause, uint64_t from_ns, uint64_t until_ns)
{
	const struct local_events *local = user;

	if (cause != GAP_START && local->event_count)
		incidents_add_gap(local->incidents,
				  &(struct gap){local->name, cause, from_ns, until_ns,
						.event_count = local->event_count});
}

struct local_events *local_events_new(struct host *host, const struct trumpet_options *options,
				      const char *name)
{
	struct local_events *local = calloc(1, sizeof(*local));

	if (!local)
		return NULL;
	host_set_name(host, name);
	*local = (struct local_events){.host = host, .options = *options, .name = strdup(name)};
	local->recording_jobs = (struct recording_jobs){host, on_recording_done, .user = local};
	local->incidents = incidents_new(&(struct incident_settings){
		.on_incident = on_incident_changed,
		.find_event = find_event,
		.install = on_install,
		.uninstall = on_uninstall,
		.logger = {options->on_log, options->user},
		.user = local,
		.host = local->name,
		.only_actions = !options->on_incident || options->only_actions,
	});
	if (!local->name || !local->incidents) {
		local_events_free(local);
		return NULL;
	}
	host_add_listener(host, &(struct host_listener){.on_watermark = on_watermark,
							.on_gap = on_gap,
							.user = local});
	return local;
}

void local_events_free(struct local_events *local)
{
	if (!local)
		return;
	recording_jobs_free(&local->recording_jobs);
	incidents_free(local->incidents);
	free_retired(local);
	for (size_t i = 0; i < local->triggers.capacity; i++)
		if (local->triggers.slots[i].item)
			free_trigger(local->triggers.slots[i].item);
	map_free(&local->triggers);
	VECTOR_FREE(&local->retired);
	free(local->name);
	free(local);
}

void local_events_finish(struct local_events *local)
{
	recording_jobs_advance(&local->recording_jobs, NEVER);
	incidents_close_all(local->incidents);
}

static void forget_trigger(struct local_events *local, struct local_trigger *trigger)
{
	incidents_remove_event(local->incidents, trigger->event->name);
	remove_trigger(trigger);
}

/* A trigger and the one that it replaces. Either may be NULL. */
struct trigger_replacement {
	struct local_trigger *previous, *next;
};

typedef VECTOR(struct trigger_replacement) replacement_list;

static void apply_replacement(struct local_events *local, struct trigger_replacement replacement)
{
	const uint64_t now_ns = host_get_time(local->host);

	if (!replacement.next)
		return forget_trigger(local, replacement.previous);
	incidents_replace_event(local->incidents, replacement.next->event, now_ns);
	if (replacement.next->evaluator && replacement.previous->evaluator)
		evaluator_inherit(replacement.next->evaluator, replacement.previous->evaluator,
				  now_ns);
	remove_trigger(replacement.previous);
}

/* Creates a trigger, beside the current one, for each event that is new or differs. */
static bool stage_events(struct local_events *local, const struct event_set *added,
			 replacement_list *staged)
{
	for (size_t i = 0; i < added->list.count; i++) {
		const struct event_def *event = added->list.items[i];
		struct trigger_replacement replacement = {
			.previous = event_map_find(&local->triggers, event->name)};

		if (replacement.previous && event_equal(replacement.previous->event, event))
			continue;
		if (!VECTOR_RESERVE(staged, staged->count + 1) ||
		    !(replacement.next = create_trigger(local, event)))
			return false;
		staged->items[staged->count++] = replacement;
	}
	return true;
}

/* Stages the removal of each trigger that is not in `kept`, except the instances of templates. */
static bool stage_removals(struct local_events *local, const struct event_set *kept,
			   replacement_list *staged)
{
	for (size_t i = 0; i < local->triggers.capacity; i++) {
		struct local_trigger *trigger = local->triggers.slots[i].item;

		if (trigger && !event_set_find(kept, trigger->event->name) &&
		    !incidents_get_instance_end(local->incidents, trigger->event->name) &&
		    !VECTOR_PUSH(staged, (struct trigger_replacement){.previous = trigger}))
			return false;
	}
	return true;
}

/* Every allocation that the change needs, the plan included, precedes the first removal. */
static int apply_change(struct local_events *local, const struct event_set *added, bool prunes,
			struct trumpet_error *error)
{
	replacement_list staged = {0};
	const bool ok = (!prunes || stage_removals(local, added, &staged)) &&
			stage_events(local, added, &staged) && commit_changes(local, NULL) == 0;

	for (size_t i = 0; i < staged.count; i++) {
		if (ok && staged.items[i].previous)
			apply_replacement(local, staged.items[i]);
		if (!ok && staged.items[i].next)
			remove_trigger(staged.items[i].next);
	}
	VECTOR_FREE(&staged);
	/* This plan only omits removed triggers. If it fails, on_watermark builds it again. */
	commit_changes(local, NULL);
	return ok ? 0 : error_no_memory(error);
}

static int apply_file(struct local_events *local, const struct event_file *file, bool prunes,
		      struct trumpet_error *error)
{
	const struct map *current = prunes ? &(struct map){0} : &local->triggers;
	struct event_set added = {0};
	int rc = 0;

	for (size_t i = 0; !rc && !local->options.replay && i < file->count; i++)
		rc = event_check_live(file->events[i], error);
	for (size_t i = 0; !rc && i < file->count; i++)
		rc = event_set_add(&added, file->events[i]) ? 0 : error_no_memory(error);
	if (!rc && !(rc = event_set_check_change(current, &added, &(struct event_set){0}, error)))
		rc = apply_change(local, &added, prunes, error);
	event_set_free(&added);
	return rc;
}

int local_events_add(struct local_events *local, const struct event_file *file,
		     struct trumpet_error *error)
{
	return apply_file(local, file, false, error);
}

int local_events_replace_all(struct local_events *local, const struct event_file *file,
			     struct trumpet_error *error)
{
	return apply_file(local, file, true, error);
}

int local_events_remove(struct local_events *local, const char *name, struct trumpet_error *error)
{
	struct local_trigger *trigger = event_map_find(&local->triggers, name);

	if (!trigger)
		return error_set(error, ENOENT, "there is no event `%s`", name);

	struct event_set removed = {0};
	const int rc = event_set_add(&removed, trigger->event)
			       ? event_set_check_change(&local->triggers, &(struct event_set){0},
							&removed, error)
			       : error_no_memory(error);

	event_set_free(&removed);
	if (rc)
		return rc;
	forget_trigger(local, trigger);
	commit_changes(local, NULL); /* if it fails, on_watermark builds the plan again */
	return 0;
}
