/*
 * The server side of `tem watch`: a replay of the history from a given time, and then live results.
 * Each result has an id. The stream also gives the time from which a new request must replay so as
 * to miss nothing. That overlaps what was sent, so the client drops the ids that it has seen.
 *
 * Except for the request handler, the caller holds server_lock, and nothing blocks.
 */
#pragma once

#include "server/requests.h"
#include "server/watch_record.h"

struct watch_settings {
	bool incidents;
	const char *since;
};

/* The options of `tem watch`, for a struct watch_settings. */
extern const struct option_spec watch_options[];

command_handler watch_handle_request;

/* Queues a result for the clients that follow it. */
void watch_publish(struct server *server, const struct watch_record *record);
void watch_publish_firing(struct server *server, const char *event,
			  const struct trumpet_firing *firing);
/* `event` is NULL for a blind incident. */
void watch_publish_incident(struct server *server, const char *event,
			    const struct trumpet_incident *incident);
/* Sends what is queued. Call it after the commit, so that a client sees only what is stored. */
void watch_flush(struct server *server);
/* Ends every stream within a second. The clients resume, and so get what was not published. */
void watch_interrupt(struct server *server);
