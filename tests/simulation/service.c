#include "service.h"

static struct simulated_service *get_service(void *sim)
{
	return ((struct simulation *)sim)->user;
}

static void on_firing_tracked(void *sim, const struct trumpet_firing *firing, uint64_t incident_id,
			      bool is_late)
{
	get_service(sim)->on_firing(firing, incident_id, is_late);
}

void service_report_evaluated(const struct simulated_service *service,
			      struct controller *controller, const struct event_def *event,
			      uint64_t start_ns, uint64_t end_ns)
{
	const char *const *missing_hosts;

	if (!service->on_evaluated)
		return;

	const bool is_partial =
		controller_is_partial(controller, event->name, NULL, &missing_hosts);

	MUST(missing_hosts);
	service->on_evaluated(event, start_ns, end_ns, is_partial, missing_hosts);
}

static void on_evaluated(void *sim, void *watermark, const struct event_def *event,
			 uint64_t start_ns, uint64_t end_ns)
{
	const struct simulated_service *service = get_service(sim);

	if (watermark)
		*(uint64_t *)watermark = end_ns;
	service_report_evaluated(service, service->sim->controller, event, start_ns, end_ns);
}

static void on_incident(void *sim, const struct event_def *, const struct flow_key *,
			const struct trumpet_incident *incident)
{
	get_service(sim)->on_incident(incident);
}

static const struct event_def *find_event(void *sim, const char *name)
{
	const struct event_file *events = get_service(sim)->events;

	for (size_t i = 0; i < events->count; i++)
		if (!strcmp(events->events[i]->name, name))
			return events->events[i];
	return NULL;
}

void service_start(struct simulated_service *service)
{
	struct simulation *sim = service->sim;
	const struct event_file *events = service->events;
	struct checkpoint checkpoint = {0};

	if (!service->watermarks) {
		MUST(service->watermarks = calloc(events->count, sizeof(*service->watermarks)));
		for (size_t i = 0; i < events->count; i++)
			service->watermarks[i] = sim->now_ns;
	}
	sim->user = service;
	sim->callbacks = (struct controller_callbacks){.on_firing_tracked = on_firing_tracked,
						       .on_evaluated = on_evaluated,
						       .on_incident = on_incident,
						       .find_event = find_event};
	sim->settings.checkpoint_log = &service->checkpoint_log;
	simulation_start_controller(sim);
	MUST(checkpoint_load(&checkpoint, &service->stored_log));
	for (size_t i = 0; i < events->count; i++)
		MUST(events->events[i]->is_template ||
		     !controller_add_event(sim->controller, events->events[i],
					   service->watermarks[i], &service->watermarks[i]));
	controller_restore(sim->controller, &checkpoint, simulation_get_controller_time(sim));
	checkpoint_free(&checkpoint);
}

static void store_state(struct simulated_service *service, bool is_snapshot)
{
	struct buffer *entries = &service->checkpoint_log;

	controller_save(service->sim->controller, is_snapshot);
	if (is_snapshot)
		buffer_clear(&service->stored_log);
	buffer_append(&service->stored_log, entries->bytes.items, entries->bytes.count);
	buffer_clear(entries);
}

void service_stop(struct simulated_service *service, bool is_clean)
{
	if (!service->sim->controller)
		return;
	if (is_clean)
		store_state(service, true);
	buffer_free(&service->checkpoint_log);
	simulation_kill_controller(service->sim);
}

void service_step(struct simulated_service *service, uint64_t step_ns)
{
	enum { MAX_LOG_BYTES = 64 << 20 };
	struct simulation *sim = service->sim;

	simulation_step(sim, step_ns);
	if (!sim->controller || sim->is_controller_stalled)
		return;
	incidents_expire_gaps(controller_get_incidents(service->sim->controller),
			      simulation_get_controller_time(sim));
	store_state(service, service->stored_log.bytes.count > MAX_LOG_BYTES);
}

void service_finish(struct simulated_service *service)
{
	incidents_close_all(controller_get_incidents(service->sim->controller));
	service_stop(service, false);
	buffer_free(&service->stored_log);
	free(service->watermarks);
}
