/* The routes of `tem serve --http`: the page, its API and /metrics. See docs/monitoring.md. */
#pragma once

#include "server/server.h"

/* An http_handler, whose `user` is the server. */
void routes_handle_request(void *user, struct http_exchange *exchange);

/* Appends the body of /metrics. */
void routes_put_metrics(struct server *server, struct buffer *out);
