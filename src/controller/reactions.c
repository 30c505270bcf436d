/* Connects the controller to its incidents, which install templates in it, and saves both. */
#include "controller/controller_state.h"

static void on_incident(void *user, const struct event_def *event, const struct flow_key *group,
			const struct trumpet_incident *incident)
{
	const struct controller_callbacks *callbacks = &((struct controller *)user)->callbacks;

	if (callbacks->on_incident)
		callbacks->on_incident(callbacks->user, event, group, incident);
}

static void on_short_gap(void *user, const struct gap *gap)
{
	const struct controller_callbacks *callbacks = &((struct controller *)user)->callbacks;

	if (callbacks->on_short_gap)
		callbacks->on_short_gap(callbacks->user, gap);
}

static void forward_gap(void *user, const struct gap *gap)
{
	const struct controller_callbacks *callbacks = &((struct controller *)user)->callbacks;

	if (callbacks->forward_gap)
		callbacks->forward_gap(callbacks->user, gap);
}

static bool is_partial(void *controller, const struct event_def *event,
		       const struct flow_key *group)
{
	return controller_is_partial(controller, event->name, group, NULL);
}

static const struct event_def *find_event(void *user, const char *name)
{
	const struct controller_callbacks *callbacks = &((struct controller *)user)->callbacks;

	return callbacks->find_event ? callbacks->find_event(callbacks->user, name) : NULL;
}

static int install_instance(void *controller, const struct event_def *event, uint64_t resume_ns)
{
	return controller_add_event(controller, event, resume_ns, NULL);
}

static void uninstall_instance(void *controller, const struct event_def *event)
{
	controller_remove_event(controller, event->name);
}

bool reactions_init(struct controller *controller)
{
	const struct controller_settings *settings = &controller->settings;

	controller->incidents = incidents_new(&(struct incident_settings){
		.on_incident = on_incident,
		.on_short_gap = on_short_gap,
		.forward_gap = controller_is_follower(controller) ? forward_gap : NULL,
		.is_partial = is_partial,
		.find_event = find_event,
		.install = install_instance,
		.uninstall = uninstall_instance,
		.user = controller,
		.logger = settings->logger,
		.first_id = settings->first_incident_id,
		.has_reserved_ids = settings->cluster.version,
		.only_actions = settings->only_actions || !controller->callbacks.on_incident,
		.checkpoint_log = settings->checkpoint_log,
	});
	return controller->incidents;
}

struct incident_table *controller_get_incidents(const struct controller *controller)
{
	return controller->incidents;
}

void controller_save(struct controller *controller, bool is_full)
{
	incidents_save(controller->incidents, is_full);
	if (is_full)
		event_state_save_all(controller);
}

uint64_t checkpoint_get_watermark(const struct checkpoint *checkpoint, const char *name)
{
	return checkpoint_get_number(checkpoint,
				     (struct checkpoint_key){CHECKPOINT_WATERMARK, name, 0});
}

void controller_restore(struct controller *controller, const struct checkpoint *checkpoint,
			uint64_t now_ns)
{
	incidents_expire_gaps(controller->incidents, now_ns);
	incidents_restore(controller->incidents, checkpoint,
			  now_ns + controller_get_start_timeout(controller));
	checkpoint_visit(checkpoint, CHECKPOINT_EVENT, event_state_restore, controller);
}
