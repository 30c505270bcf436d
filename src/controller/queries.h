/*
 * Queries: events whose results go to one consumer. A query opens no incident, reaches none of the
 * controller's callbacks, and is in no checkpoint. The threading rules are those of controller.h.
 */
#pragma once

#include "controller/controller.h"

struct query_sink {
	void (*on_firing)(void *user, const struct trumpet_firing *firing);
	/* Follows the firings of the windows that end by `end_ns`. */
	void (*on_evaluated)(void *user, uint64_t end_ns);
	/*
	 * One host's next packets, after controller_request_capture. `flags` has capture_flag bits.
	 * `vectors` is not validated.
	 */
	void (*on_packets)(void *user, const char *host, unsigned flags, uint64_t packet_count,
			   const uint8_t *vectors, size_t size);
	void *user;
};

/*
 * As controller_add_event, but fails with -EEXIST if the name is in use. `sink` must stay valid
 * until controller_remove_event.
 */
int controller_add_query(struct controller *controller, const struct event_def *def,
			 const struct query_sink *sink);
/*
 * Asks the hosts for the packets that the query `name`, which has `then record`, has matched so far
 * and matches in the next `duration_ns`. Calls `on_packets` at once for each host, without packets,
 * and returns how many will send more.
 */
size_t controller_request_capture(struct controller *controller, const char *name,
				  uint64_t duration_ns);
/* Converts the controller's Unix time to the hosts', in which windows are defined. */
uint64_t controller_get_fleet_time(const struct controller *controller, uint64_t now_ns);
