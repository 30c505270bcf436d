/*
 * The controller's current state, for the page and `tem top`. Any thread may call these functions,
 * which take the server's lock themselves and append to `out`.
 */
#pragma once

#include "history/reader.h"
#include "server/server.h"

/* Appends the first `limit` open incidents, as a table or as JSON lines. */
void dashboard_put_incidents(struct server *server, bool json, size_t limit, struct buffer *out);

/* Appends an event's recent values and its threshold as JSON. -ENOENT for an unknown event. */
int dashboard_put_trend(struct server *server, struct database *database, const char *name,
			struct buffer *out, struct trumpet_error *error);
/* One screen of `tem top`. */
void dashboard_put_screen(struct server *server, struct buffer *out);
