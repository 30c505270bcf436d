/*
 * The events that a host evaluates by itself, with their incidents and templates. It belongs to the
 * thread that calls host_gather, and calls the options' callbacks from there. Each change builds a
 * new plan.
 */
#pragma once

#include "host/host.h"

struct local_events;

/* Takes one of the host's listeners. `name` is copied. NULL when memory runs out. */
struct local_events *local_events_new(struct host *host, const struct trumpet_options *options,
				      const char *name);
/* The host must still exist, and must not gather again. */
void local_events_free(struct local_events *local);

/* Adds the file's events, replacing those of the same name that differ. Atomic on error. */
int local_events_add(struct local_events *local, const struct event_file *file,
		     struct trumpet_error *error);
/*
 * As local_events_add, and removes the events and templates that `file` lacks. Running instances of
 * templates stay.
 */
int local_events_replace_all(struct local_events *local, const struct event_file *file,
			     struct trumpet_error *error);
int local_events_remove(struct local_events *local, const char *name, struct trumpet_error *error);
/* Call after host_finish: closes the incidents. */
void local_events_finish(struct local_events *local);
