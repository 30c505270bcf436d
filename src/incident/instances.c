#include "incident/instances.h"

#include <errno.h>
#include <inttypes.h>
#include <sodium.h>

#include "protocol/owned_ranges.h"

static bool has_name(const void *instance, const void *name)
{
	return !strcmp(instance_get_event(instance)->name, name);
}

struct template_instance *instances_find(const struct instance_table *instances, const char *name)
{
	return instances->list.count
		       ? map_find(&instances->by_name, hash_string(name), has_name, name)
		       : NULL;
}

static void free_instance(struct template_instance *instance)
{
	event_file_free(&instance->file);
	free(instance);
}

void instances_remove(struct instance_table *instances, struct template_instance *instance)
{
	struct template_instance **items = instances->list.items;
	size_t index = 0;

	while (items[index] != instance)
		index++;
	memmove(&items[index], &items[index + 1],
		(--instances->list.count - index) * sizeof(*items));
	map_remove(&instances->by_name, hash_string(instance_get_event(instance)->name), instance);
	free_instance(instance);
}

void instances_free(struct instance_table *instances)
{
	for (size_t i = 0; i < instances->list.count; i++)
		free_instance(instances->list.items[i]);
	VECTOR_FREE(&instances->list);
	map_free(&instances->by_name);
}

/* Returns the FLOW_FIELDS of `group` that the template uses as parameters. */
static struct flow_key get_parameters(const struct event_def *template,
				      const struct event_def *event, const struct flow_key *group)
{
	struct key_set keys = event->per;

	keys.fields &= template->parameters & FLOW_FIELDS;
	const struct flow_key mask = key_set_mask(&keys, group->family);
	struct flow_key parameters = key_masked(group, &mask);

	/*
	 * The prefix lengths distinguish 10.0.0.0/24 from /16. They go in `host`, which is
	 * otherwise unused.
	 */
	parameters.host = (keys.fields & TRUMPET_SRC_IP ? keys.src_length[group->family] << 8 : 0) |
			  (keys.fields & TRUMPET_DST_IP ? keys.dst_length[group->family] : 0);
	return parameters;
}

static int create_event(struct template_instance *instance, const struct event_def *template,
			const struct incident_settings *settings,
			const struct trumpet_incident *incident, struct trumpet_error *error)
{
	enum { MAX_SUFFIX_LENGTH = sizeof(".18446744073709551615") - 1 };
	char name[EVENT_MAX_NAME + 1];

	snprintf(name, sizeof(name), "%.*s.%" PRIu64, EVENT_MAX_NAME - MAX_SUFFIX_LENGTH,
		 template->name, incident->id);
	if (settings->find_event(settings->user, name))
		return error_set(error, EEXIST, "there is already an event %s", name);
	return event_instantiate(template, name, incident->latest, &instance->file, error);
}

static int register_instance(struct instance_table *instances, struct template_instance *instance,
			     const struct incident_settings *settings, uint64_t resume_ns,
			     struct trumpet_error *error)
{
	const struct event_def *event = instance_get_event(instance);

	if (instances_find(instances, event->name))
		return error_set(error, EEXIST, "there is already an event %s", event->name);
	if (!VECTOR_RESERVE(&instances->list, instances->list.count + 1) ||
	    !map_add(&instances->by_name, hash_string(event->name), instance))
		return error_no_memory(error);

	const int rc = settings->install(settings->user, event, resume_ns);
	if (rc) {
		map_remove(&instances->by_name, hash_string(event->name), instance);
		return error_set(error, -rc, "%s", strerror(-rc));
	}
	instances->list.items[instances->list.count++] = instance;
	return 0;
}

/* Rounds up to a window boundary, so that the last window is complete. */
static void extend_lifetime(struct template_instance *instance, uint64_t until_ns)
{
	const uint64_t every_ns = instance_get_event(instance)->every_ns;

	instance->until_ns =
		max_u64(instance->until_ns, (until_ns + every_ns - 1) / every_ns * every_ns);
}

/*
 * The digest is the same in every process for templates that event_equal considers equal. It also
 * covers the parameters that get_parameters omits.
 */
static void digest_template(const struct event_def *template, const struct trumpet_firing *firing,
			    uint8_t digest[TEMPLATE_DIGEST_BYTES])
{
	crypto_generichash_state state;

	crypto_generichash_init(&state, NULL, 0, TEMPLATE_DIGEST_BYTES);
	crypto_generichash_update(&state, (const uint8_t *)template->definition,
				  strlen(template->definition));
	for (uint32_t i = 0; i < template->list_count; i++)
		crypto_generichash_update(&state, template->lists[i]->digest,
					  sizeof(template->lists[i]->digest));
	FOR_EACH_FIELD (field, template->parameters & ~FLOW_FIELDS) {
		const char *text = firing_find_key_text(firing, field) ?: "";

		crypto_generichash_update(&state, (const uint8_t *)text, strlen(text) + 1);
	}
	crypto_generichash_final(&state, digest, TEMPLATE_DIGEST_BYTES);
}

struct template_instance *
instances_start(struct instance_table *instances, const struct incident_settings *settings,
		const struct event_def *event, const struct event_action *action,
		const struct flow_key *group, const struct trumpet_incident *incident,
		struct trumpet_error *error)
{
	const struct event_def *template =
		settings->find_event ? settings->find_event(settings->user, action->name) : NULL;
	const uint64_t until_ns = incident->opened_ns + action->lasting_ns;
	size_t same_template_count = 0;

	if (event_check_install(event, action, template, error) || !template)
		return NULL;
	const struct flow_key parameters = get_parameters(template, event, group);
	uint8_t digest[TEMPLATE_DIGEST_BYTES];

	digest_template(template, incident->latest, digest);
	for (size_t i = 0; i < instances->list.count; i++) {
		struct template_instance *running = instances->list.items[i];

		if (strcmp(running->template_name, template->name) != 0)
			continue;
		same_template_count++;
		if (!memcmp(&running->parameters, &parameters, sizeof(parameters)) &&
		    !memcmp(running->template_digest, digest, sizeof(digest))) {
			extend_lifetime(running, until_ns);
			return running;
		}
	}
	if (same_template_count >= MAX_INSTANCES_PER_TEMPLATE ||
	    instances->list.count >= MAX_INSTANCES) {
		error_set(error, ENOSPC, "at most %d of one template can run, and %d in all",
			  MAX_INSTANCES_PER_TEMPLATE, MAX_INSTANCES);
		return NULL;
	}

	struct template_instance *instance = malloc(sizeof(*instance));
	if (!instance) {
		error_no_memory(error);
		return NULL;
	}
	*instance = (struct template_instance){.parameters = parameters,
					       .evaluated_ns = incident->opened_ns};
	snprintf(instance->template_name, sizeof(instance->template_name), "%s", template->name);
	memcpy(instance->template_digest, digest, sizeof(digest));
	if (create_event(instance, template, settings, incident, error) ||
	    register_instance(instances, instance, settings, 0, error)) {
		free_instance(instance);
		return NULL;
	}
	extend_lifetime(instance, until_ns);
	return instance;
}

void instance_encode(const struct template_instance *instance, struct buffer *out)
{
	char *source = NULL;
	size_t size = 0;
	FILE *stream = open_memstream(&source, &size);

	if (stream)
		event_file_print(stream, instance->file.events, 1);
	out->failed |= !stream || fclose(stream) != 0;
	wire_put_string(out, instance->template_name);
	wire_put_block(out, instance->template_digest, TEMPLATE_DIGEST_BYTES);
	wire_put_group_key(out, &instance->parameters, 0);
	wire_put_varint(out, instance->until_ns);
	wire_put_block(out, source ?: "", size);
	free(source);
}

struct template_instance *instances_restore(struct instance_table *instances,
					    const struct incident_settings *settings,
					    struct wire_reader in, uint64_t evaluated_ns)
{
	struct template_instance *instance = calloc(1, sizeof(*instance));

	if (!instance)
		return NULL;
	snprintf(instance->template_name, sizeof(instance->template_name), "%s",
		 wire_get_string(&in));

	const struct wire_reader digest = wire_get_block(&in);

	memcpy(instance->template_digest, digest.next,
	       min_u64(wire_remaining(&digest), TEMPLATE_DIGEST_BYTES));
	instance->parameters = *wire_get_group_key(&in, 0, &(struct group_key){0});
	instance->until_ns = wire_get_time(&in);
	instance->evaluated_ns = evaluated_ns;

	const struct wire_reader source = wire_get_block(&in);

	if (in.failed || event_file_parse((const char *)source.next, wire_remaining(&source),
					  "an installed template", &instance->file, NULL)) {
		free(instance);
		return NULL;
	}
	if (instance->file.count == 1 && !instance_get_event(instance)->is_template &&
	    evaluated_ns < instance->until_ns &&
	    !settings->find_event(settings->user, instance_get_event(instance)->name) &&
	    !register_instance(instances, instance, settings, evaluated_ns, NULL))
		return instance;
	free_instance(instance);
	return NULL;
}
