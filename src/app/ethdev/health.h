/*
 * Follows each port's link, drop counters, resets and removal, and turns them into partial windows
 * and log messages.
 *
 * Calls into a driver can block for tens of milliseconds, so a maintenance thread makes them all,
 * in health_poll_port. It publishes the intervals in which packets were lost, and the polling
 * threads pass those to their cores, in health_report_loss. Like ethdev's own, the state is global.
 */
#pragma once

#include "app/ethdev/driver.h"
#include "util/log.h"

struct health_settings {
	uint64_t poll_period_ns; /* the minimum; a slow driver is polled less often */
	/*
	 * The ports belong to a program that may leave some down or remove them permanently. A port
	 * that goes down then makes only that moment partial, as long as another is up.
	 */
	bool are_ports_optional;
	struct logger logger; /* called only from the functions that may block */
};

enum port_state {
	PORT_ABSENT,
	PORT_RUNNING,
	PORT_NEEDS_RESET, /* until the program resets the port and starts it again */
	PORT_RECOVERING,  /* the driver is resetting it, and must not be called */
	PORT_REMOVED,
};

/* Call it once, after EAL has memory. */
int health_init(const struct health_settings *initial_settings, struct trumpet_error *error);

/* These three may block. Calls for one port must not overlap. */

void health_add_port(uint16_t port_id, const struct rte_eth_dev_info *info);
void health_remove_port(uint16_t port_id);

enum health_poll {
	HEALTH_POLL_EVENTS, /* makes no call into the driver */
	HEALTH_POLL_IF_DUE,
	HEALTH_POLL_NOW,
};

/* Logs what has changed, and reads the port's link and counters. Call it every few ms. */
void health_poll_port(uint16_t port_id, enum health_poll poll);

/* Any thread may call the rest, which never block. */

enum port_state health_get_state(uint16_t port_id);
/* Packets are lost in every state but PORT_RUNNING. A removed port stays removed. */
void health_set_state(uint16_t port_id, enum port_state state);

/* Records that a ring of the port may have been full until `now_ns`, and that this was reported. */
void health_record_overflow(uint16_t port_id, uint64_t now_ns);
/* Records that some queue has not been polled since `since_ns`, or with 0 that all are again. */
void health_record_stall(uint64_t since_ns);

struct port_losses {
	uint64_t dropped;   /* packets, by the driver's counters */
	uint64_t overflows; /* calls of health_record_overflow */
};

struct port_losses health_get_losses(uint16_t port_id);

/*
 * Reports to `core` every loss since `*reported_ns`, and sets that to `now_ns`. Call it before the
 * core's time enters a new millisecond.
 */
void health_report_loss(struct trumpet_core *core, uint64_t *reported_ns, uint64_t now_ns);
