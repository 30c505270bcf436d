/*
 * One DPDK port of `tpm run`: its configuration, its mbufs, and starting it, also after a reset.
 * One thread at a time may call these functions for a port, and none may be polling it.
 */
#pragma once

#include <stdatomic.h>

#include <rte_dev.h>

#include "app/ethdev/driver.h"
#include "source.h"

struct dpdk_port {
	uint16_t id;
	uint16_t interface; /* of `name`, from trumpet_interface_open */
	char name[RTE_ETH_NAME_MAX_LEN];
	char device_name[RTE_DEV_NAME_MAX_LEN]; /* a device can have several ports */
	struct rte_eth_dev_info info;
	struct driver_traits traits;
	uint16_t queue_count, mtu;
	bool is_promiscuous;
	bool has_timestamps;	    /* its packets' own times are used */
	uint32_t timestamp_unit_ns; /* of those times */
	struct dpdk_port *peer;	    /* the port to forward to, or NULL */

	/* Set by port_start: */
	struct rte_mempool *pool;
	uint32_t ring_size;	  /* descriptors in each receive queue */
	uint32_t buffer_capacity; /* the mbufs that the pool can spare for each rx_buffer */

	atomic_bool is_paused; /* no poller may use its queues */
	bool is_closed;
};

/* Fills in what is known before the port starts, and chooses its queue count and MTU. */
int port_describe(struct dpdk_port *port, uint16_t id, const struct source_settings *settings,
		  struct trumpet_error *error);
/* Its peer, if it has one, must have been described. `mbuf_count` is 0 for the default. */
int port_start(struct dpdk_port *port, uint32_t mbuf_count, struct trumpet_error *error);
/* Stops the port and starts it again, with a device reset in between if `should_reset`. */
int port_restart(struct dpdk_port *port, bool should_reset, struct trumpet_error *error);
/* Leaves the pool. */
void port_close(struct dpdk_port *port);
