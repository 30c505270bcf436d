/*
 * The callbacks that DPDK runs on the host program's threads, for each burst.
 *
 * A packet counts where it is first seen: as an ethdev receives it or, if it came some other way,
 * such as from a vhost-user port, as one sends it. A flag in its mbuf then says that it has been
 * counted, which covers a second port and a second offer. Copies made for flooding and
 * software segments are new mbufs without the flag, so they are recognised by their headers.
 */
#pragma once

#include "app/ethdev/driver.h"

/* Call once EAL has memory, and before adding the callbacks. */
int bursts_init(struct trumpet_error *error);
void bursts_set_traits(uint16_t port, struct driver_traits traits);
void bursts_set_name(uint16_t port, const char *name);

/* `user` is the queue's struct rx_queue. */
uint16_t bursts_on_rx(uint16_t port, uint16_t queue, struct rte_mbuf **mbufs, uint16_t count,
		      uint16_t capacity, void *user);
uint16_t bursts_on_tx(uint16_t port, uint16_t queue, struct rte_mbuf **mbufs, uint16_t count,
		      void *user);
