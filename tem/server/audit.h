/*
 * The audit log, in the store: who asked for each change, and its outcome. An entry is stored
 * before its request runs, so no change is made without one. The log keeps the latest 100,000
 * entries.
 */
#pragma once

#include "server/requests.h"

struct audit_filter {
	const char *since, *actor; /* NULL matches everything */
	uint32_t limit;		   /* 0 selects 100 */
};

/* The options of `tem audit`, for a struct audit_filter. */
extern const struct option_spec audit_options[];

/* Runs the request's handler between storing its entry and storing its outcome. */
int audit_run_request(struct server *server, const struct request_spec *spec,
		      const struct request *request, struct trumpet_error *error);
/* Lists the entries, oldest first. */
command_handler audit_handle_request;
