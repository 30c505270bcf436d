/*
 * Turns a host's packets into flow records, packet vectors, or the listing of `tpm flows`. It adds
 * one trigger, whose packets the cores append to their packet logs. So the filter, TCP's variables
 * and the choice of the host that counts a packet are those of any event. With a controller that
 * host is the sender, where `rtt` and `is_lost` mean the most.
 *
 * It belongs to the thread that calls host_gather, and makes its callbacks there, or in a replay
 * inside the core's calls. Time is packet time.
 */
#pragma once

#include "host/export/flow_cache.h"
#include "host/export/vector_cache.h"
#include "host/host.h"

struct exporter;
struct packet_log;

/* Zero selects each default. Any callback may be NULL; `on_listing` excludes `on_record`. */
struct exporter_settings {
	const char *filter; /* what follows `where` in an event */
	size_t flow_memory;
	uint64_t active_timeout_ns, idle_timeout_ns;
	flow_record_fn *on_record;
	encoded_vector_fn *on_vector;

	/* Gets the records of each interval that has any, or with an interval of 0 all at the end.
	 */
	void (*on_listing)(void *user, struct flow_cache *cache, uint64_t start_ns,
			   bool is_partial);
	uint64_t interval_ns; /* whole milliseconds */

	/* That many packets were missed, shed, or dropped from a full log. */
	void (*on_loss)(void *user, uint64_t packet_count);
	/* Ten times a second, and at the end: pending output should be sent. */
	void (*on_flush)(void *user, uint64_t now_ns);
	void (*free_user)(void *user); /* called by exporter_free */
	void *user;
};

/* Takes one of the host's listeners. The host must have no core yet. -EINVAL for a bad filter. */
int exporter_new(struct host *host, const struct trumpet_options *options,
		 const struct exporter_settings *settings, struct exporter **created,
		 struct trumpet_error *error);
/* Call it after host_free. Accepts NULL. */
void exporter_free(struct exporter *exporter);

/* Sets core->log. Slow, so any thread may call it at any time. False when memory runs out. */
bool exporter_create_log(struct exporter *exporter, struct trumpet_core *core);
/* Takes ownership of a created log, and starts to read it. */
void exporter_open_log(struct exporter *exporter, struct packet_log *log);
/* The log's core will append no more. The exporter frees the log once it has read it. */
void exporter_close_log(struct packet_log *log);

/*
 * For live traffic, after host_gather: does about a millisecond of work at most, so that it delays
 * no firing for longer. Returns the time in ns until it should be called again.
 */
uint64_t exporter_run(struct exporter *exporter);
/* Call after host_finish: delivers everything that is left. */
void exporter_finish(struct exporter *exporter);
