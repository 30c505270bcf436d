/*
 * What a monitor must know about a port's driver and cannot learn from ethdev's API. Each fact
 * comes from the driver's source. A driver that is not listed is assumed to follow the API.
 *
 * Nothing here has state. driver_get_traits allocates; a polling thread may call the rest.
 */
#pragma once

#include <rte_ethdev.h>

#include "util/util.h"

/* If base.h was included earlier, DPDK has since replaced its definition by one of type int. */
#undef NS_PER_S
#define NS_PER_S (1000 * NS_PER_MS)

enum driver_flag {
	/* Has no hardware. Its control operations can use memory that rte_eth_dev_stop frees. */
	DRIVER_SOFTWARE = 1 << 0,
	/* Its device arguments set the queue count, and it receives on all of those queues. */
	DRIVER_FIXED_QUEUES = 1 << 1,
	DRIVER_POWER_OF_TWO_QUEUES = 1 << 2,
	/* Receives what a VM or container of this host sends. */
	DRIVER_GUEST = 1 << 3,
	/* Produces packets on demand, so its queues cannot overflow. */
	DRIVER_LOSSLESS = 1 << 4,
	/* Can return mbufs that have already passed through another port. */
	DRIVER_STACKED = 1 << 5,
	/* rte_eth_rx_queue_count takes a lock, or covers only some of the waiting packets. */
	DRIVER_NO_QUEUE_COUNT = 1 << 6,
	/* rte_eth_rx_queue_count counts packets instead of descriptors. */
	DRIVER_COUNTS_PACKETS = 1 << 7,
	/* With scatter, every packet takes as many descriptors as one of the MTU's size. */
	DRIVER_FIXED_CHAINS = 1 << 8,
	/* Fills two rings of nb_rx_desc mbufs for each queue. */
	DRIVER_TWO_RINGS = 1 << 9,
	/* `ierrors` counts only discarded packets. Elsewhere it includes delivered ones. */
	DRIVER_ERRORS_ARE_DROPS = 1 << 10,
	/* Detects a failed device only if the thread that started it calls rte_timer_manage. */
	DRIVER_NEEDS_TIMERS = 1 << 11,
	/* Reports a link that is always up, whatever the state of its kernel interface. */
	DRIVER_KERNEL_LINK = 1 << 12,
	/* net_pcap on a file or on an interface. Both give each packet a timestamp. */
	DRIVER_PCAP_FILE = 1 << 13,
	DRIVER_PCAP_INTERFACE = 1 << 14,
	/* Can return a reused mbuf without writing its ol_flags. */
	DRIVER_STALE_FLAGS = 1 << 15,
};

/* One machine word, so that it can be published atomically. */
struct driver_traits {
	uint16_t flags;		   /* driver_flag bits */
	uint16_t ring_size;	   /* for a driver that ignores nb_rx_desc, else 0 */
	uint16_t snap_length;	   /* a frame this long or longer may be truncated; 0 for never */
	uint16_t counter_delay_ms; /* from a drop until the statistics include it */
};

struct driver_traits driver_get_traits(const struct rte_eth_dev_info *info);
/* From a port's name alone. That of a virtual device begins with its driver's. */
struct driver_traits driver_guess_traits(const char *port_name);

/* The device's arguments, or "". */
const char *driver_get_arguments(const struct rte_eth_dev_info *info);

/* Returns 0 or a negative errno. */
int driver_get_port_name(uint16_t port_id, char name[RTE_ETH_NAME_MAX_LEN]);

/* As trumpet_observe_mbufs, for mbufs that a port with these traits has received. */
void driver_observe_mbufs(struct driver_traits traits, uint16_t interface,
			  struct trumpet_core *core, struct rte_mbuf *const *mbufs,
			  const uint64_t *times_ns, uint16_t count, uint64_t now_ns);

/* The same for core_observe_merged_mbufs and core_observe_unflagged. */
void driver_observe_merged(struct driver_traits traits, const uint16_t *interfaces,
			   struct trumpet_core *core, struct rte_mbuf *const *mbufs,
			   const uint64_t *times_ns, uint16_t count);
void driver_observe_unflagged(struct driver_traits traits, uint16_t interface,
			      struct trumpet_core *core, struct rte_mbuf *const *mbufs,
			      uint16_t count, uint64_t now_ns, uint64_t mbuf_flag);
