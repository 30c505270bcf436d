#include <inttypes.h>

#include "incident/incidents_state.h"

void incidents_notify(struct incident_table *incidents, const struct event_def *event,
		      const struct flow_key *group, const struct trumpet_incident *incident)
{
	const int change = incident->open ? 1 : -1;

	incidents->counts.open += change;
	incidents->counts.blind += incident->blind ? change : 0;
	incidents->counts.opened += incident->open;
	if (incidents->settings.on_incident)
		incidents->settings.on_incident(incidents->settings.user, event, group, incident);
	if (!incident->blind || !incident->open || !incidents->settings.only_actions)
		return;

	SCOPED_BUFFER description = {0};

	gap_describe(&description, incident->cause, incident->host, incident->event_count);
	logger_warn_ratelimited(incidents->settings.logger, &incidents->blind_warning,
				incidents->now_ns, "%s", buffer_cstr(&description));
}

/* Incidents by event */

static struct event_incidents *find_event_incidents(const struct incident_table *incidents,
						    const char *name)
{
	return incidents->by_name.count ? event_map_find(&incidents->by_name, name) : NULL;
}

static bool has_subexpression(const struct expr *expr, const struct expr *part)
{
	return expr && (expr_equal(expr, part) || has_subexpression(expr->left, part) ||
			has_subexpression(expr->right, part));
}

/* Whether the first comparison of `value` in `condition` is true for low values. */
static bool tests_for_low_value(const struct expr *condition, const struct expr *value)
{
	const struct expr *left = condition->left, *right = condition->right;
	const bool is_left = has_subexpression(left, value);

	if (condition->kind == EXPR_NOT)
		return !tests_for_low_value(left, value);
	if (condition->kind == EXPR_AND || condition->kind == EXPR_OR)
		return tests_for_low_value(is_left ? left : right, value);
	if (condition->kind < EXPR_LESS || condition->kind > EXPR_GREATER_EQUAL)
		return false;
	return (condition->kind < EXPR_GREATER) == is_left;
}

static void set_event(struct event_incidents *owner, const struct event_def *event)
{
	owner->event = event_ref(event);
	owner->is_peak_minimum = event->when && event->value_count &&
				 tests_for_low_value(event->when, event->values[0]);
	owner->hook_count = owner->close_hook_count = 0;
	for (uint32_t i = 0; i < event->action_count; i++)
		if (event->actions[i].kind == ACTION_NOTIFY)
			owner->hooks[owner->hook_count++] = event->actions[i].name;
	for (uint32_t i = 0; i < event->action_count; i++)
		if (event->actions[i].kind == ACTION_NOTIFY_CLOSE)
			owner->hooks[owner->hook_count + owner->close_hook_count++] =
				event->actions[i].name;
}

struct event_incidents *event_incidents_get_or_insert(struct incident_table *incidents,
						      const struct event_def *event)
{
	struct event_incidents *owner = find_event_incidents(incidents, event->name);

	if (owner)
		return owner;
	owner = calloc(1, sizeof(*owner));
	if (!owner || !map_add(&incidents->by_name, hash_string(event->name), owner)) {
		free(owner);
		return NULL;
	}
	set_event(owner, event);
	TAILQ_INIT(&owner->waiting);
	TAILQ_INIT(&owner->open);
	TAILQ_INSERT_TAIL(&incidents->events, owner, link);
	return owner;
}

static void free_if_empty(struct incident_table *incidents, struct event_incidents *owner)
{
	if (owner->by_group.count)
		return;
	TAILQ_REMOVE(&incidents->events, owner, link);
	map_remove(&incidents->by_name, hash_string(owner->event->name), owner);
	map_free(&owner->by_group);
	event_unref(owner->event);
	free(owner);
}

/* Incidents */

static uint32_t count_key_words(const struct event_incidents *owner)
{
	return group_key_count_words(owner->event->per.fields);
}

/* Points the incident's names and hooks into its owner's current event. */
static void bind_event(struct incident *incident)
{
	const struct event_incidents *owner = incident->owner;

	incident->latest.event = owner->event->name;
	incident->latest.value_names = owner->event->value_names;
	incident->latest.value_units = owner->event->value_units;
	incident->info.label_count = owner->event->label_count;
	incident->info.labels = owner->event->labels;
	incident->info.summary_template = owner->event->summary;
	incident->info.hook_count = owner->hook_count;
	incident->info.hooks = owner->hooks;
	incident->info.close_hook_count = owner->close_hook_count;
	incident->info.close_hooks = owner->hooks + owner->hook_count;
}

struct incident *incident_new(struct incident_table *incidents, struct event_incidents *owner,
			      const struct flow_key *group, uint64_t id)
{
	const size_t value_count = owner->event->value_count;

	/* An event's first incident is exempt from the global limit. */
	if (owner->by_group.count >= MAX_INCIDENTS_PER_EVENT ||
	    (incidents->incident_count >= MAX_INCIDENTS && owner->by_group.count))
		return NULL;

	const uint32_t word_count = count_key_words(owner);
	const size_t key_offset = sizeof(struct incident) +
				  VALUE_SETS_PER_INCIDENT * value_count * sizeof(double) +
				  word_count * sizeof(key_word);
	struct incident *incident = calloc(1, key_offset + sizeof(*group));

	if (!incident || !map_add(&owner->by_group, group_key_hash(group, word_count), incident)) {
		free(incident);
		return NULL;
	}
	incident->owner = owner;
	incident->key = (struct flow_key *)((char *)incident + key_offset);
	group_key_copy(incident->key, group, word_count);
	incident->info =
		(struct trumpet_incident){.id = id,
					  .latest = &incident->latest,
					  .first_values = incident->values + value_count,
					  .peak_values = incident->values + 2 * value_count};
	incidents->incident_count++;
	return incident;
}

static struct incident_list *get_list(const struct incident *incident)
{
	return incident->info.open ? &incident->owner->open : &incident->owner->waiting;
}

/* Returns the end of the first window in which the incident expires unless it fires again. */
static uint64_t get_expiry_ns(const struct event_incidents *owner, const struct incident *incident)
{
	const uint64_t every_ns = owner->event->every_ns;
	const uint64_t hold_ns = incident->info.open ? owner->event->hold_ns : 0;

	return max_u64(incident->active_ns, owner->replaced_until_ns) +
	       max_u64((hold_ns + every_ns - 1) / every_ns, 1) * every_ns;
}

void incident_enqueue(struct incident_table *incidents, struct incident *incident)
{
	struct incident_list *list = get_list(incident);

	TAILQ_INSERT_TAIL(list, incident, link);
	incidents->due_ns = min_u64(incidents->due_ns, get_expiry_ns(incident->owner, incident));
}

static void close_incident(struct incident_table *incidents, struct event_incidents *owner,
			   struct incident *incident, uint64_t time_ns)
{
	const struct incident_settings *settings = &incidents->settings;
	struct incident_list *list = get_list(incident);

	TAILQ_REMOVE(list, incident, link);
	map_remove(&owner->by_group, group_key_hash(incident->key, count_key_words(owner)),
		   incident);
	incidents->incident_count--;
	incidents_log_removal(incidents, incident);
	if (incident->info.open) {
		incident->info.open = false;
		incident->info.closed_ns = max_u64(time_ns, incident->end_ns);
		incident->info.partial |=
			owner->partial_until_ns > incident->end_ns ||
			(incidents->is_advancing && settings->is_partial &&
			 settings->is_partial(settings->user, owner->event, incident->key));
		incidents_notify(incidents, owner->event, incident->key, &incident->info);
	}
	VECTOR_FREE(&incident->names);
	VECTOR_FREE(&incident->attributes);
	free(incident);
}

static struct incident *get_first_to_expire(const struct event_incidents *owner)
{
	struct incident *waiting = TAILQ_FIRST(&owner->waiting), *open = TAILQ_FIRST(&owner->open);

	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot follow TAILQ_REMOVE. */
	return !waiting || (open && get_expiry_ns(owner, open) < get_expiry_ns(owner, waiting))
		       ? open
		       : waiting;
}

/* Closes the incidents that expire by `watermark_ns`, and returns the next expiry time. */
static uint64_t expire_incidents(struct incident_table *incidents, struct event_incidents *owner,
				 uint64_t watermark_ns)
{
	for (struct incident *incident; (incident = get_first_to_expire(owner));) {
		const uint64_t due_ns = get_expiry_ns(owner, incident);

		if (due_ns > watermark_ns)
			return due_ns;
		close_incident(incidents, owner, incident, due_ns);
	}
	return NEVER;
}

static void close_event_incidents(struct incident_table *incidents, struct event_incidents *owner,
				  uint64_t time_ns)
{
	for (struct incident *incident; (incident = get_first_to_expire(owner));)
		close_incident(incidents, owner, incident,
			       min_u64(time_ns, get_expiry_ns(owner, incident)));
	free_if_empty(incidents, owner);
}

/* Firings */

static const char *append_string(char **end, const char *string)
{
	const char *copy = *end;

	*end = stpcpy(*end, string) + 1;
	return copy;
}

static size_t get_names_size(const char *const *names, uint32_t count)
{
	size_t size = count * sizeof(char *);

	for (uint32_t i = 0; i < count; i++)
		size += strlen(names[i]) + 1;
	return size;
}

/* Replaces the attributes of `latest` by copies. It loses them when memory runs out. */
static void copy_attributes(struct incident *incident)
{
	struct trumpet_firing *latest = &incident->latest;
	const struct trumpet_attribute *sources = latest->attributes;
	size_t size = latest->attribute_count * sizeof(*sources);

	for (uint32_t i = 0; i < latest->attribute_count; i++)
		size += get_names_size(
			(const char *[]){sources[i].end, sources[i].name, sources[i].value}, 3);
	if (!size || !VECTOR_RESERVE(&incident->attributes, size)) {
		latest->attributes = NULL;
		latest->attribute_count = 0;
		return;
	}

	struct trumpet_attribute *copies = (struct trumpet_attribute *)incident->attributes.items;
	char *end = (char *)(copies + latest->attribute_count);

	for (uint32_t i = 0; i < latest->attribute_count; i++) {
		copies[i].end = append_string(&end, sources[i].end);
		copies[i].name = append_string(&end, sources[i].name);
		copies[i].value = append_string(&end, sources[i].value);
	}
	latest->attributes = copies;
}

static size_t get_keys_size(const struct trumpet_firing *firing)
{
	size_t size = firing->key_count * sizeof(struct trumpet_key);

	for (const struct trumpet_key *key = firing->keys; key < firing->keys + firing->key_count;
	     key++)
		size += strlen(key->name) + strlen(key->text ?: "") + 2;
	return size;
}

static void copy_keys(struct trumpet_key *keys, const struct trumpet_firing *firing, char **end)
{
	for (uint32_t i = 0; i < firing->key_count; i++) {
		keys[i] = firing->keys[i];
		keys[i].name = append_string(end, keys[i].name);
		keys[i].text = keys[i].text ? append_string(end, keys[i].text) : NULL;
	}
}

void incident_set_latest(struct incident *incident, const struct trumpet_firing *firing)
{
	struct trumpet_firing *latest = &incident->latest;
	const uint32_t host_count = firing->host_count, missing_count = firing->missing_host_count;
	const size_t size = get_names_size(firing->hosts, host_count) +
			    get_names_size(firing->missing_hosts, missing_count) +
			    get_keys_size(firing) +
			    (firing->group.host ? strlen(firing->group.host) + 1 : 0);

	*latest = *firing;
	copy_attributes(incident);
	bind_event(incident);
	latest->values = incident->values;
	for (uint32_t i = 0; i < firing->value_count; i++)
		incident->values[i] = firing->values[i];
	if (!size || !VECTOR_RESERVE(&incident->names, size)) {
		latest->group.host = NULL;
		latest->hosts =
			/* any non-NULL pointer: the count is 0 */
			firing->hosts ? incident->owner->hooks : NULL;
		latest->missing_hosts = NULL;
		latest->host_count = latest->missing_host_count = latest->key_count = 0;
		return;
	}

	struct trumpet_key *keys = (struct trumpet_key *)incident->names.items;
	const char **hosts = (const char **)(keys + firing->key_count);
	char *end = (char *)(hosts + host_count + missing_count);

	for (uint32_t i = 0; i < host_count + missing_count; i++)
		hosts[i] =
			append_string(&end, i < host_count ? firing->hosts[i]
							   : firing->missing_hosts[i - host_count]);
	copy_keys(keys, firing, &end);
	latest->keys = keys;
	latest->hosts = firing->hosts ? hosts : NULL;
	latest->missing_hosts = hosts + host_count;
	latest->group.host = firing->group.host ? append_string(&end, firing->group.host) : NULL;
}

/* The peak is the firing whose first value is furthest in the direction of the condition. */
static void update_incident(struct incident *incident, const struct trumpet_firing *firing,
			    uint64_t end_ns)
{
	struct trumpet_incident *info = &incident->info;
	const size_t count = firing->value_count, size = count * sizeof(double);
	double *first = incident->values + count, *peak = first + count;
	const bool is_first = !info->firings++;

	if (is_first)
		info->start_ns = firing->start_ns;
	if (is_first && count)
		memcpy(first, firing->values, size);
	if (count && (is_first || isnan(*peak) ||
		      (incident->owner->is_peak_minimum ? *firing->values < *peak
							: *firing->values > *peak))) {
		memcpy(peak, firing->values, size);
		info->peak_ns = firing->start_ns;
	}
	info->partial |= firing->partial;
	if (end_ns > incident->end_ns) {
		incident_set_latest(incident, firing);
		incident->end_ns = end_ns;
	}
	incident->active_ns = max_u64(incident->end_ns, incident->owner->evaluated_ns);
}

static void mark_unsaved(struct incident_table *incidents, struct incident *incident,
			 bool is_updated)
{
	if (!incidents->settings.checkpoint_log)
		return;
	if (incident->is_unsaved)
		TAILQ_REMOVE(&incidents->unsaved, incident, unsaved_link);
	TAILQ_INSERT_TAIL(&incidents->unsaved, incident, unsaved_link);
	incident->is_unsaved = true;
	if (is_updated && !incident->is_updated)
		TAILQ_INSERT_TAIL(&incidents->updated, incident, updated_link);
	incident->is_updated |= is_updated;
}

static void install_templates(struct incident_table *incidents, const struct event_def *event,
			      const struct incident *incident)
{
	for (uint32_t i = 0; i < event->action_count; i++) {
		const struct event_action *action = &event->actions[i];
		struct trumpet_error error;

		if (action->kind != ACTION_INSTALL)
			continue;
		const struct template_instance *instance =
			instances_start(&incidents->instances, &incidents->settings, event, action,
					incident->key, &incident->info, &error);
		if (instance) {
			incidents->due_ns = min_u64(incidents->due_ns, instance->until_ns);
			incidents_log_instance(incidents, instance);
		} else {
			incidents->counts.rejected_installs++;
			logger_warn_ratelimited(incidents->settings.logger,
						&incidents->install_warning, incidents->now_ns,
						"incident %" PRIu64 " did not install %s: %s",
						incident->info.id, action->name, error.message);
		}
	}
}

static bool has_key(const void *item, const void *key)
{
	const struct incident *incident = item;

	return group_keys_equal(incident->key, key, count_key_words(incident->owner));
}

/* Returns the group's incident, which is on no list, or NULL at a limit. */
static struct incident *detach_or_create_incident(struct incident_table *incidents,
						  struct event_incidents *owner,
						  const struct flow_key *group, uint64_t start_ns)
{
	struct incident *incident = map_find(
		&owner->by_group, group_key_hash(group, count_key_words(owner)), has_key, group);

	/* `for` needs consecutive windows, but late firings can keep an incident past its end. */
	if (incident && !incident->info.open && start_ns > incident->end_ns) {
		close_incident(incidents, owner, incident, start_ns);
		incident = NULL;
	}
	if (incident) {
		struct incident_list *list = get_list(incident);

		TAILQ_REMOVE(list, incident, link);
		return incident;
	}
	incident = incident_new(incidents, owner, group, incidents->next_id);
	incidents->next_id += incident != NULL;
	return incident;
}

uint64_t incidents_add_firing(struct incident_table *incidents, const struct event_def *event,
			      const struct flow_key *group, const struct trumpet_firing *firing,
			      uint64_t evaluated_ns)
{
	const uint64_t end_ns = firing->start_ns + firing->interval_ms * NS_PER_MS;

	if (!event->action_count && (incidents->settings.only_actions || !event->when))
		return 0;
	struct event_incidents *owner = event_incidents_get_or_insert(incidents, event);
	if (!owner)
		return 0;
	incidents->now_ns = max_u64(incidents->now_ns, firing->start_ns);
	if (owner->evaluated_ns < evaluated_ns) {
		owner->evaluated_ns = evaluated_ns;
		expire_incidents(incidents, owner, evaluated_ns);
	}

	struct incident *incident =
		detach_or_create_incident(incidents, owner, group, firing->start_ns);
	if (!incident) {
		incidents->counts.untracked++;
		logger_warn_ratelimited(
			incidents->settings.logger, &incidents->limit_warning, incidents->now_ns,
			"%s fires for too many groups at once, and some get no incident",
			event->name);
		incidents_add_gap(incidents,
				  &(struct gap){incidents->settings.host ?: "", GAP_INCIDENT_LIMIT,
						firing->start_ns, end_ns, event->name,
						event->every_ns, .event_count = 1});
		return 0;
	}
	struct trumpet_incident *info = &incident->info;

	update_incident(incident, firing, end_ns);
	mark_unsaved(incidents, incident, info->open);

	const bool opens = !info->open && incident->end_ns - info->start_ns >= event->for_ns;
	info->open |= opens;
	incident_enqueue(incidents, incident);
	if (opens) {
		info->opened_ns = incident->end_ns;
		incidents_notify(incidents, event, incident->key, info);
		install_templates(incidents, event, incident);
	}
	return info->id;
}

/* Expiry */

static void expire_instance(struct incident_table *incidents, struct template_instance *instance)
{
	struct event_incidents *owner =
		find_event_incidents(incidents, instance_get_event(instance)->name);

	if (owner)
		close_event_incidents(incidents, owner, instance->until_ns);
	incidents->settings.uninstall(incidents->settings.user, instance_get_event(instance));
	incidents_log_instance_removal(incidents, instance);
	instances_remove(&incidents->instances, instance);
}

bool incidents_is_instance_expired(struct incident_table *incidents, const struct event_def *event,
				   uint64_t start_ns)
{
	const uint64_t until_ns = incidents_get_instance_end(incidents, event->name);

	return until_ns && start_ns >= until_ns;
}

void incidents_advance_event(struct incident_table *incidents, const struct event_def *event,
			     uint64_t start_ns, uint64_t end_ns, bool is_partial)
{
	struct template_instance *instance = instances_find(&incidents->instances, event->name);
	const uint64_t until_ns = instance ? instance->until_ns : NEVER;
	struct event_incidents *owner = find_event_incidents(incidents, event->name);

	/* Its one window ends long after the capture, whose end closes its incidents. */
	if (event->spans_capture)
		return;
	incidents->now_ns = max_u64(incidents->now_ns, end_ns);
	end_ns = min_u64(end_ns, until_ns);
	if (owner) {
		expire_incidents(incidents, owner, min_u64(start_ns, end_ns));
		if (is_partial && start_ns < end_ns)
			owner->partial_until_ns = end_ns;
		owner->evaluated_ns = end_ns;
		incidents->is_advancing = true;
		expire_incidents(incidents, owner, end_ns);
		incidents->is_advancing = false;
		free_if_empty(incidents, owner);
	}
	if (!instance)
		return;
	instance->evaluated_ns = end_ns;
	if (end_ns == until_ns)
		expire_instance(incidents, instance);
	else
		incidents_log_instance_progress(incidents, instance);
}

/*
 * Ends the instances and incidents that expire by `watermark_ns`, and returns the next expiry time.
 */
static uint64_t expire_all(struct incident_table *incidents, uint64_t watermark_ns)
{
	uint64_t due_ns = NEVER;

	for (size_t i = 0; i < incidents->instances.list.count;) {
		struct template_instance *instance = incidents->instances.list.items[i];

		if (instance->until_ns <= watermark_ns) {
			expire_instance(incidents, instance);
		} else {
			due_ns = min_u64(due_ns, instance->until_ns);
			i++;
		}
	}
	for (struct event_incidents *next, *owner = TAILQ_FIRST(&incidents->events); owner;
	     owner = next) {
		next = TAILQ_NEXT(owner, link);
		due_ns = min_u64(due_ns, expire_incidents(incidents, owner, watermark_ns));
		free_if_empty(incidents, owner);
	}
	return due_ns;
}

void incidents_advance_all(struct incident_table *incidents, uint64_t watermark_ns)
{
	incidents->now_ns = max_u64(incidents->now_ns, watermark_ns);
	/* One expiry time per iteration, so that incidents of all events close in order of time. */
	while (incidents->due_ns <= watermark_ns && incidents->due_ns != NEVER)
		incidents->due_ns = expire_all(incidents, incidents->due_ns);
}

void incidents_remove_event(struct incident_table *incidents, const char *name)
{
	struct template_instance *instance = instances_find(&incidents->instances, name);
	struct event_incidents *owner = find_event_incidents(incidents, name);

	if (owner)
		close_event_incidents(incidents, owner, incidents->now_ns);
	if (instance) {
		incidents_log_instance_removal(incidents, instance);
		instances_remove(&incidents->instances, instance);
	}
}

static bool can_keep_incidents(const struct event_def *old, const struct event_def *event)
{
	/* Labels identify and route an alert, so new ones need a new incident. */
	if (event->is_template || old->value_count != event->value_count ||
	    !event_has_same_labels(old, event))
		return false;
	for (uint32_t i = 0; i < event->value_count; i++)
		if (memcmp(&old->values[i]->unit, &event->values[i]->unit,
			   sizeof(struct value_unit)) != 0)
			return false;
	return event_has_same_groups(old, event);
}

void incidents_replace_event(struct incident_table *incidents, const struct event_def *event,
			     uint64_t now_ns)
{
	struct event_incidents *owner = find_event_incidents(incidents, event->name);

	if (!owner || !can_keep_incidents(owner->event, event) ||
	    instances_find(&incidents->instances, event->name))
		return incidents_remove_event(incidents, event->name);

	const struct event_def *old = owner->event;

	set_event(owner, event);
	/* The replacement's first window is partial, and so is `prev` in its second. */
	owner->replaced_until_ns = next_multiple(now_ns, event->every_ns) + event->every_ns;
	for (size_t i = 0; i < owner->by_group.capacity; i++)
		if (owner->by_group.slots[i].item)
			bind_event(owner->by_group.slots[i].item);
	event_unref(old);
}

void incidents_close_all(struct incident_table *incidents)
{
	for (struct event_incidents *next, *owner = TAILQ_FIRST(&incidents->events); owner;
	     owner = next) {
		next = TAILQ_NEXT(owner, link);
		close_event_incidents(incidents, owner, incidents->now_ns);
	}
	gap_log_close_all(incidents);
}

/* The table */

struct incident_table *incidents_new(const struct incident_settings *settings)
{
	struct incident_table *incidents = malloc(sizeof(*incidents));

	if (!incidents)
		return NULL;
	*incidents = (struct incident_table){
		.settings = *settings,
		.next_id = max_u64(settings->first_id, 1),
		.due_ns = NEVER,
	};
	TAILQ_INIT(&incidents->events);
	TAILQ_INIT(&incidents->unsaved);
	TAILQ_INIT(&incidents->updated);
	gap_log_init(&incidents->gaps);
	return incidents;
}

void incidents_free(struct incident_table *incidents)
{
	if (!incidents)
		return;
	incidents->settings = (struct incident_settings){0};
	incidents_close_all(incidents);
	instances_free(&incidents->instances);
	map_free(&incidents->by_name);
	free(incidents);
}

void incidents_visit_open(const struct incident_table *incidents, incident_visitor *visit,
			  void *user)
{
	const struct event_incidents *owner;
	const struct open_gap *gap;
	const struct incident *incident;

	TAILQ_FOREACH (owner, &incidents->events, link)
		TAILQ_FOREACH (incident, &owner->open, link)
			if (!visit(user, owner->event, &incident->info))
				return;
	TAILQ_FOREACH (gap, &incidents->gaps.list, link)
		if (gap->incident.open && !visit(user, NULL, &gap->incident))
			return;
}

void incidents_visit_updated(struct incident_table *incidents, incident_visitor *visit, void *user)
{
	for (struct incident *incident; (incident = TAILQ_FIRST(&incidents->updated));) {
		TAILQ_REMOVE(&incidents->updated, incident, updated_link);
		incident->is_updated = false;
		if (!visit(user, incident->owner->event, &incident->info))
			return;
	}
}

uint64_t incidents_get_instance_end(const struct incident_table *incidents, const char *name)
{
	const struct template_instance *instance = instances_find(&incidents->instances, name);

	return instance ? instance->until_ns : 0;
}

struct incident_counts incidents_get_counts(const struct incident_table *incidents)
{
	struct incident_counts counts = incidents->counts;

	counts.installed = incidents->instances.list.count;
	return counts;
}
