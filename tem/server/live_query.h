/*
 * Runs one event on the fleet for one consumer, and removes it again. Nothing of it is stored, and
 * `tem watch`, the hooks and the metrics never see it. Any thread except detection's may run a
 * query. The callbacks run under the server's lock, so they must not block.
 */
#pragma once

#include "controller/queries.h"
#include "server/server.h"

struct live_query_options {
	const struct event_def *event;
	/* It ends with the window in which this time has passed. 0 means no limit. */
	uint64_t duration_ns;
	/* Starts with the first window that every host measures in full. */
	bool skips_first_window;
	int client_fd; /* the query ends when the peer of this socket stops sending */

	/* The connected hosts have the event. `host_count` of them can count its packets. */
	void (*on_started)(void *user, uint32_t host_count);
	/* The firing has the name of `event`. */
	void (*on_firing)(void *user, const struct trumpet_firing *firing);
	/* Follows the firings of each window. May be NULL. */
	void (*on_evaluated)(void *user);
	/*
	 * If it is set, the query is a capture: `event` has `then record`, and the query ends when
	 * the hosts have sent the packets of `duration_ns`. Returns false to end it early. The
	 * arguments are as in query_sink.
	 */
	bool (*on_packets)(void *user, const char *host, unsigned flags, uint64_t packet_count,
			   const uint8_t *vectors, size_t size);
	void *user;
};

/* Blocks until the query ends. No callback follows. Fails with -EPIPE if the server stops. */
int live_query_run(struct server *server, const struct live_query_options *options,
		   struct trumpet_error *error);
