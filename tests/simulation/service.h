/*
 * The part of `tem serve` around a simulated controller: stored events, incidents, and the state
 * that survives a restart. It stores that state in memory after each simulation step.
 */
#pragma once

#include "simulation.h"

/* Set the members before `checkpoint_log`, and zero the rest. `on_evaluated` may be NULL. */
struct simulated_service {
	struct simulation *sim;
	const struct event_file *events;
	/* `incident_id` comes from incidents_add_firing. */
	void (*on_firing)(const struct trumpet_firing *firing, uint64_t incident_id, bool is_late);
	void (*on_incident)(const struct trumpet_incident *incident);
	/* `missing_hosts` ends with NULL. */
	void (*on_evaluated)(const struct event_def *event, uint64_t start_ns, uint64_t end_ns,
			     bool is_partial, const char *const *missing_hosts);

	struct buffer checkpoint_log;
	uint64_t *watermarks; /* by event index */
	struct buffer stored_log;
};

/* Calls `on_evaluated`, if there is one, from the controller's callback of that name. */
void service_report_evaluated(const struct simulated_service *service,
			      struct controller *controller, const struct event_def *event,
			      uint64_t start_ns, uint64_t end_ns);

/* Starts the controller from the stored state. The first start adds the events. */
void service_start(struct simulated_service *service);
/* As after SIGTERM, or without `is_clean` as after SIGKILL. Does nothing if it is not running. */
void service_stop(struct simulated_service *service, bool is_clean);
/* Calls simulation_step, and stores the changes. */
void service_step(struct simulated_service *service, uint64_t step_ns);
/* Closes the open incidents, stops the controller and frees the stored state. */
void service_finish(struct simulated_service *service);
