/*
 * Keeps the plugin's callbacks on every queue of every port.
 *
 * No event announces a configured queue, so the maintenance thread polls for new ones. DPDK keeps a
 * callback when its port is reconfigured or removed, and removing one does not wait for the threads
 * inside it. So each is added once, is never removed, and serves whichever port next has that id.
 */
#pragma once

#include "app/ethdev/health.h"

/* For the maintenance thread only. Safe to call before EAL has started. */
int attach_to_new_queues(const struct health_settings *health_settings,
			 struct trumpet_error *error);

/* Polls the health of every port. It may block in a driver, so it has a thread of its own. */
void attach_poll_health(void);

/* Ports that exist now and have callbacks. Any thread may call it. */
unsigned attach_count_ports(void);
