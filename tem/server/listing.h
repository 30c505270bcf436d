/*
 * A server's events and hosts as a table or as JSON lines, for the commands and the page. Any
 * thread may call these. They take the server's lock themselves, for one event or host at a time.
 */
#pragma once

#include "server/server.h"

/* Gets the events whose names contain `match`, sorted. Returns false when memory runs out. */
bool listing_find_events(struct server *server, const char *match, event_list *events);
/* Appends the first `limit` matching events. */
void listing_put_events(struct server *server, bool json, const char *match, size_t limit,
			struct buffer *out);
void listing_put_hosts(struct server *server, bool json, struct buffer *out);

struct host_totals {
	size_t known, connected, up;
};

struct host_totals listing_count_hosts(struct server *server);
