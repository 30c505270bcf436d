/*
 * The events that incidents have created from templates. Part of the incident table, and private to
 * it.
 */
#pragma once

#include "incident/incidents.h"
#include "util/map.h"
#include "util/vector.h"

enum { TEMPLATE_DIGEST_BYTES = 16 };

struct template_instance {
	struct event_file file; /* holds exactly one event */
	char template_name[EVENT_MAX_NAME + 1];
	uint8_t template_digest[TEMPLATE_DIGEST_BYTES];
	struct flow_key parameters;
	uint64_t evaluated_ns, until_ns;
};

/* A zeroed table is empty. */
struct instance_table {
	VECTOR(struct template_instance *) list; /* oldest first */
	struct map by_name;
};

static inline const struct event_def *instance_get_event(const struct template_instance *instance)
{
	return instance->file.events[0];
}

/*
 * Executes an ACTION_INSTALL. If an instance with the same parameters exists, extends its lifetime
 * instead. Returns the instance, or NULL with `error` set.
 */
struct template_instance *
instances_start(struct instance_table *instances, const struct incident_settings *settings,
		const struct event_def *event, const struct event_action *action,
		const struct flow_key *group, const struct trumpet_incident *incident,
		struct trumpet_error *error);
void instance_encode(const struct template_instance *instance, struct buffer *out);
/* Starts again what instance_encode wrote. NULL if it has ended or is damaged, or when memory runs
 * out. */
struct template_instance *instances_restore(struct instance_table *instances,
					    const struct incident_settings *settings,
					    struct wire_reader in, uint64_t evaluated_ns);
struct template_instance *instances_find(const struct instance_table *instances, const char *name);
void instances_remove(struct instance_table *instances, struct template_instance *instance);
void instances_free(struct instance_table *instances);
