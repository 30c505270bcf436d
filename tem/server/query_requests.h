/*
 * The requests `query`, `tune` and `capture`, each of which runs a live query. Their arguments are
 * a duration such as "10s", or "" for the default, and then the clauses, the event's name or the
 * filter. They run on the request's thread until the query ends.
 */
#pragma once

#include "server/listener.h"
#include "server/server.h"

/* Streams the rows. */
int query_requests_handle_query(struct server *server, const struct request *request,
				struct trumpet_error *error);
/* Replies with a tuning report, also if the client shuts down its sending side before the end. */
int query_requests_handle_tune(struct server *server, const struct request *request,
			       struct trumpet_error *error);
/*
 * Streams lines of "HOST FLAGS VECTORS": capture_flag bits in decimal, and encoded packet vectors
 * in base64. A host's packets are complete if it has a line with CAPTURE_LAST, and none with
 * CAPTURE_PARTIAL.
 */
int query_requests_handle_capture(struct server *server, const struct request *request,
				  struct trumpet_error *error);
