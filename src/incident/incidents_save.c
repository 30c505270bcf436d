/* Saves incidents and template instances as checkpoint entries, and restores them. */
#include "incident/incidents_state.h"
#include "protocol/owned_ranges.h"

/* Incidents */

static struct checkpoint_key get_incident_key(const struct incident *incident)
{
	return (struct checkpoint_key){CHECKPOINT_INCIDENT, "", incident->info.id};
}

static void put_names(struct buffer *out, const char *const *names, uint32_t count)
{
	wire_put_varint(out, count);
	for (uint32_t i = 0; i < count; i++)
		wire_put_string(out, names[i]);
}

static void put_attributes(struct buffer *out, const struct trumpet_firing *firing)
{
	wire_put_varint(out, firing->attribute_count);
	for (uint32_t i = 0; i < firing->attribute_count; i++) {
		wire_put_string(out, firing->attributes[i].end);
		wire_put_string(out, firing->attributes[i].name);
		wire_put_string(out, firing->attributes[i].value);
	}
}

static void save_incident(struct incident_table *incidents, struct incident *incident,
			  struct buffer *value)
{
	const struct trumpet_incident *info = &incident->info;
	const struct trumpet_firing *latest = &incident->latest;
	const uint64_t numbers[] = {info->open,	      info->partial,	   info->start_ns,
				    info->opened_ns,  info->firings,	   info->peak_ns,
				    incident->end_ns, incident->active_ns, latest->start_ns,
				    latest->partial};

	wire_put_string(value, latest->event);
	wire_put_varint(value, incident->owner->event->per.fields);
	wire_put_group_key(value, incident->key, incident->owner->event->per.fields);
	wire_put_varint(value, latest->value_count);
	for (size_t i = 0; i < ARRAY_SIZE(numbers); i++)
		wire_put_varint(value, numbers[i]);
	wire_put_string(value, latest->group.host ?: "");
	put_names(value, latest->hosts, latest->host_count);
	put_names(value, latest->missing_hosts, latest->missing_host_count);
	for (uint32_t i = 0; i < VALUE_SETS_PER_INCIDENT * latest->value_count; i++)
		wire_put_double(value, incident->values[i]);
	put_attributes(value, latest);
	checkpoint_put_buffer(incidents->settings.checkpoint_log, get_incident_key(incident),
			      value);
	if (incident->is_unsaved)
		TAILQ_REMOVE(&incidents->unsaved, incident, unsaved_link);
	incident->is_unsaved = false;
}

void incidents_log_removal(struct incident_table *incidents, struct incident *incident)
{
	if (incident->is_unsaved)
		TAILQ_REMOVE(&incidents->unsaved, incident, unsaved_link);
	if (incident->is_updated)
		TAILQ_REMOVE(&incidents->updated, incident, updated_link);
	if (incidents->settings.checkpoint_log)
		checkpoint_put(incidents->settings.checkpoint_log, get_incident_key(incident), NULL,
			       0);
}

static const char *const *get_names(struct wire_reader *in, struct arena *arena, uint32_t *count)
{
	*count = wire_get_bounded(in, wire_remaining(in));

	const char **names = ARENA_NEW(arena, const char *, *count + 1);

	if (!names) {
		wire_fail(in);
		*count = 0;
	}
	for (uint32_t i = 0; i < *count; i++)
		names[i] = wire_get_string(in);
	return names;
}

static void get_attributes(struct wire_reader *in, struct arena *arena,
			   struct trumpet_firing *firing)
{
	const uint32_t count = wire_get_bounded(in, wire_remaining(in));
	struct trumpet_attribute *attributes =
		ARENA_NEW(arena, struct trumpet_attribute, count + 1);

	for (uint32_t i = 0; attributes && i < count; i++) {
		attributes[i].end = wire_get_string(in);
		attributes[i].name = wire_get_string(in);
		attributes[i].value = wire_get_string(in);
	}
	firing->attributes = attributes;
	firing->attribute_count = attributes ? count : 0;
}

static const struct event_def *find_event(const struct incident_table *incidents, const char *name)
{
	const struct template_instance *instance = instances_find(&incidents->instances, name);
	const struct event_def *event =
		instance ? instance_get_event(instance)
			 : incidents->settings.find_event(incidents->settings.user, name);

	return event && !event->is_template ? event : NULL;
}

struct restore_context {
	struct incident_table *incidents;
	const struct checkpoint *checkpoint;
	uint64_t gaps_end_ns;
};

/* Reads what follows the value count, into a new run. */
static void decode_run(struct wire_reader *in, struct incident *incident)
{
	const struct event_def *event = incident->owner->event;
	struct trumpet_firing latest = {.interval_ms = event->every_ns / NS_PER_MS,
					.value_count = event->value_count,
					.values = incident->values,
					.periodic = !event->when};
	struct key_descriptions descriptions;
	struct arena arena = {0};

	incident->info.open = wire_get_varint(in);
	incident->info.partial = wire_get_varint(in);
	incident->info.start_ns = wire_get_time(in);
	incident->info.opened_ns = wire_get_time(in);
	incident->info.firings = wire_get_varint(in);
	incident->info.peak_ns = wire_get_time(in);
	incident->end_ns = wire_get_time(in);
	incident->active_ns = wire_get_time(in);
	latest.start_ns = wire_get_time(in);
	latest.partial = wire_get_varint(in);
	group_key_describe(event, incident->key, &latest, &descriptions);

	const char *host = wire_get_string(in);

	latest.group.host = event->per.fields & TRUMPET_HOST ? host : NULL;
	latest.hosts = get_names(in, &arena, &latest.host_count);
	latest.missing_hosts = get_names(in, &arena, &latest.missing_host_count);
	for (uint32_t i = 0; i < VALUE_SETS_PER_INCIDENT * event->value_count; i++)
		incident->values[i] = wire_get_double(in);
	get_attributes(in, &arena, &latest);
	incident_set_latest(incident, &latest);
	arena_free(&arena);
}

static void restore_incident(void *user, struct checkpoint_entry entry)
{
	const struct restore_context *context = user;
	const struct checkpoint_loss *loss = &context->checkpoint->loss;
	struct incident_table *incidents = context->incidents;
	struct wire_reader *in = &entry.value;
	const struct event_def *event = find_event(incidents, wire_get_string(in));
	const uint32_t fields = wire_get_bounded(in, UINT32_MAX);
	struct group_key storage;
	const struct flow_key *group = wire_get_group_key(in, fields, &storage);

	/* The controller may have been killed just after it stored a change to the event. */
	if (!event || fields != event->per.fields || wire_get_varint(in) != event->value_count ||
	    checkpoint_loss_has_closed(loss, entry.key.number))
		return;

	struct event_incidents *owner = event_incidents_get_or_insert(incidents, event);
	struct incident *incident =
		owner ? incident_new(incidents, owner, group, entry.key.number) : NULL;

	if (!incident)
		return;
	decode_run(in, incident);
	if (loss->until_ns && incident->info.open) {
		incident->info.partial = true;
		incident->active_ns =
			max_u64(incident->active_ns, round_down(loss->until_ns, event->every_ns));
	}
	incident_enqueue(incidents, incident);
	incidents->counts.open += incident->info.open;
	/* The history database may not have received its last firings. */
	incident->is_updated =
		incident->info.open && (incident->info.firings > 1 || loss->until_ns);
	if (incident->is_updated)
		TAILQ_INSERT_TAIL(&incidents->updated, incident, updated_link);
}

/* Template instances */

static struct checkpoint_key get_instance_key(const struct template_instance *instance,
					      enum checkpoint_kind kind)
{
	return (struct checkpoint_key){kind, instance_get_event(instance)->name, 0};
}

void incidents_log_instance(struct incident_table *incidents,
			    const struct template_instance *instance)
{
	SCOPED_BUFFER value = {0};

	if (!incidents->settings.checkpoint_log)
		return;
	instance_encode(instance, &value);
	checkpoint_put_buffer(incidents->settings.checkpoint_log,
			      get_instance_key(instance, CHECKPOINT_INSTANCE), &value);
	incidents_log_instance_progress(incidents, instance);
}

void incidents_log_instance_progress(struct incident_table *incidents,
				     const struct template_instance *instance)
{
	if (incidents->settings.checkpoint_log)
		checkpoint_put_number(incidents->settings.checkpoint_log,
				      get_instance_key(instance, CHECKPOINT_WATERMARK),
				      instance->evaluated_ns);
}

void incidents_log_instance_removal(struct incident_table *incidents,
				    const struct template_instance *instance)
{
	if (incidents->settings.checkpoint_log)
		checkpoint_put(incidents->settings.checkpoint_log,
			       get_instance_key(instance, CHECKPOINT_INSTANCE), NULL, 0);
}

/* The table */

void incidents_save(struct incident_table *incidents, bool is_full)
{
	SCOPED_BUFFER value = {0};
	struct event_incidents *owner;
	struct incident *incident;

	if (!incidents->settings.has_reserved_ids &&
	    (is_full || incidents->next_id != incidents->saved_next_id))
		checkpoint_put_number(incidents->settings.checkpoint_log, CHECKPOINT_NEXT_ID_KEY,
				      incidents->saved_next_id = incidents->next_id);
	for (size_t i = 0; is_full && i < incidents->instances.list.count; i++)
		incidents_log_instance(incidents, incidents->instances.list.items[i]);
	gap_log_save(incidents, is_full);
	/* Restoring relies on each list's incidents being written in list order. */
	for (owner = is_full ? TAILQ_FIRST(&incidents->events) : NULL; owner;
	     owner = TAILQ_NEXT(owner, link)) {
		TAILQ_FOREACH (incident, &owner->waiting, link)
			save_incident(incidents, incident, &value);
		TAILQ_FOREACH (incident, &owner->open, link)
			save_incident(incidents, incident, &value);
	}
	while ((incident = TAILQ_FIRST(&incidents->unsaved)))
		save_incident(incidents, incident, &value);
}

static void restore_instance(void *user, struct checkpoint_entry entry)
{
	const struct restore_context *context = user;
	struct incident_table *incidents = context->incidents;
	const struct checkpoint_key watermark = {CHECKPOINT_WATERMARK, entry.key.name, 0};
	const uint64_t evaluated_ns = max_u64(checkpoint_get_number(context->checkpoint, watermark),
					      context->checkpoint->loss.until_ns);
	const struct template_instance *instance = instances_restore(
		&incidents->instances, &incidents->settings, entry.value, evaluated_ns);

	if (instance)
		incidents->due_ns = min_u64(incidents->due_ns, instance->until_ns);
}

static void restore_gap(void *user, struct checkpoint_entry entry)
{
	const struct restore_context *context = user;

	gap_log_restore(context->incidents, entry, &context->checkpoint->loss,
			context->gaps_end_ns);
}

void incidents_restore(struct incident_table *incidents, const struct checkpoint *checkpoint,
		       uint64_t gaps_end_ns)
{
	struct restore_context context = {incidents, checkpoint, gaps_end_ns};

	if (!incidents->settings.has_reserved_ids)
		incidents->next_id =
			max_u64(incidents->next_id,
				checkpoint_get_number(checkpoint, CHECKPOINT_NEXT_ID_KEY));
	checkpoint_visit(checkpoint, CHECKPOINT_INSTANCE, restore_instance, &context);
	checkpoint_visit(checkpoint, CHECKPOINT_INCIDENT, restore_incident, &context);
	if (!incidents->settings.forward_gap)
		checkpoint_visit(checkpoint, CHECKPOINT_GAP, restore_gap, &context);
}
