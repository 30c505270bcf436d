/*
 * The thread that makes every control call on the started ports of `tpm run`, away from the polling
 * cores. It polls their health, resets those that need it, closes those that are removed, and logs
 * DPDK's errors. Its state is process-wide.
 */
#pragma once

#include "poller.h"

/* The ports must be started. They and `shared` must outlive the supervisor. Call supervisor_stop
 * even after a failure. */
int supervisor_start(struct dpdk_port *ports, size_t port_count, struct poller_shared *shared,
		     struct trumpet_error *error);

/*
 * Reads the counters a last time. It may be called again. Fails if it stopped
 * the source because no port was left to poll.
 */
int supervisor_stop(struct trumpet_error *error);
