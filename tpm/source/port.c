#include "port.h"

#include <errno.h>

#include <rte_version.h>

#include "eal.h"
#include "rx_buffer.h"

enum {
	RX_RING_SIZE = 4096, /* outlasts a sleep of 250 us at 10 Gb/s */
	TX_RING_SIZE = 1024,
	POOL_CACHE_SIZE = 256,
	/* Ethernet's header and checksum, two VLAN tags, and virtio's header. */
	MAX_FRAME_OVERHEAD = RTE_ETHER_HDR_LEN + RTE_ETHER_CRC_LEN + 2 * RTE_VLAN_HLEN + 12,
	BUFFER_SIZE_UNIT = 1024, /* Intel's NICs round a buffer's size down to a multiple of this */
	MAX_BUFFER_SIZE = 63 * BUFFER_SIZE_UNIT,
};

static int choose_queue_count(struct dpdk_port *port, uint32_t requested,
			      struct trumpet_error *error)
{
	const uint16_t maximum = port->info.max_rx_queues;
	/* A queue of such a port that nobody polled would go unwatched. */
	const bool is_fixed = port->traits.flags & DRIVER_FIXED_QUEUES;

	if (requested > maximum || (requested && requested < maximum && is_fixed))
		return error_set(error, EINVAL, "--queues is %u, but port %s has %u", requested,
				 port->name, maximum);
	if (requested || is_fixed) {
		port->queue_count = (uint16_t)(requested ?: maximum);
		return 0;
	}
	port->queue_count = (uint16_t)min_u64(
		maximum, port->info.flow_type_rss_offloads ? rte_lcore_count() : 1);
	if (port->traits.flags & DRIVER_POWER_OF_TWO_QUEUES)
		port->queue_count = (uint16_t)rte_align32prevpow2(port->queue_count);
	return 0;
}

/* The limit that rte_eth_dev_configure applies. */
static uint16_t get_max_mtu(const struct rte_eth_dev_info *info)
{
	if (info->max_mtu != UINT16_MAX && info->max_rx_pktlen > info->max_mtu)
		return info->max_mtu;
	return (uint16_t)min_u64(info->max_mtu,
				 info->max_rx_pktlen - RTE_ETHER_HDR_LEN - RTE_ETHER_CRC_LEN);
}

/* Left unset, the MTU would become 1500, and mlx5 would give that to its kernel interface too. */
static int choose_mtu(struct dpdk_port *port, uint32_t requested, struct trumpet_error *error)
{
	const uint16_t maximum = get_max_mtu(&port->info);
	uint16_t current = RTE_ETHER_MTU;

	if (requested && (requested < port->info.min_mtu || requested > maximum))
		return error_set(error, EINVAL, "--mtu is %u, but port %s supports %u to %u",
				 requested, port->name, port->info.min_mtu, maximum);
	rte_eth_dev_get_mtu(port->id, &current);
	port->mtu = (uint16_t)(requested ?: min_u64(current, maximum));
	return 0;
}

int port_describe(struct dpdk_port *port, uint16_t id, const struct source_settings *settings,
		  struct trumpet_error *error)
{
	port->id = id;
	driver_get_port_name(id, port->name);
	eal_pop_error();

	const int rc = rte_eth_dev_info_get(id, &port->info);

	if (rc)
		return error_set(error, EIO, "port %s does not answer: %s", port->name,
				 eal_describe_error(rc).message);
	snprintf(port->device_name, sizeof(port->device_name), "%s",
		 rte_dev_name(port->info.device));
	port->traits = driver_get_traits(&port->info);
	port->interface = trumpet_interface_open(port->name);
	port->is_promiscuous = !settings->no_promiscuous;
	port->has_timestamps = port->traits.flags & DRIVER_PCAP_INTERFACE ||
			       (port->traits.flags & DRIVER_PCAP_FILE && settings->pace);
	/* DPDK 26.07 made net_pcap's timestamps an offload, and changed their unit. */
	port->timestamp_unit_ns =
		port->info.rx_offload_capa & RTE_ETH_RX_OFFLOAD_TIMESTAMP ? 1 : NS_PER_US;
	return choose_queue_count(port, settings->queue_count, error)
		       ?: choose_mtu(port, settings->mtu, error);
}

/*
 * A Toeplitz key that repeats every 16 bits gives both directions of a connection the same hash,
 * and so the same core (Woo and Park, "Scalable TCP Session Monitoring with Symmetric RSS").
 */
static void request_symmetric_rss(const struct dpdk_port *port, struct rte_eth_conf *conf,
				  uint8_t key[UINT8_MAX])
{
	const uint64_t fields = (RTE_ETH_RSS_IP | RTE_ETH_RSS_TCP | RTE_ETH_RSS_UDP) &
				port->info.flow_type_rss_offloads;

	if (port->queue_count < 2 || !fields)
		return;
	for (size_t i = 0; i < UINT8_MAX; i++)
		key[i] = i % 2 ? 0x5a : 0x6d;
	conf->rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
	conf->rx_adv_conf.rss_conf = (struct rte_eth_rss_conf){
		.rss_key = port->info.hash_key_size ? key : NULL,
		.rss_key_len = port->info.hash_key_size,
		.rss_hf = fields,
	};
}

/*
 * One mbuf holds a whole frame. Chains of small ones would cost several descriptors a packet, the
 * vectorised receive functions of some drivers, and on bnxt a second ring four times as long.
 */
static uint16_t get_buffer_size(const struct dpdk_port *port)
{
	const uint64_t frame_size =
		max_u64(port->mtu, port->traits.snap_length) + MAX_FRAME_OVERHEAD;

	return (uint16_t)min_u64(
		max_u64(next_multiple(frame_size - 1, BUFFER_SIZE_UNIT), RTE_MBUF_DEFAULT_DATAROOM),
		MAX_BUFFER_SIZE);
}

static bool needs_scatter(const struct dpdk_port *port)
{
#if RTE_VERSION >= RTE_VERSION_NUM(23, 11, 0, 0)
	if (port->mtu > RTE_ETHER_MTU && port->info.max_rx_bufsize < get_buffer_size(port))
		return true;
#endif
	/* These ignore the MTU, and where they offer scatter they drop long frames without it. */
	return port->traits.flags & (DRIVER_PCAP_FILE | DRIVER_PCAP_INTERFACE | DRIVER_KERNEL_LINK);
}

static int configure_port(const struct dpdk_port *port, uint16_t tx_queue_count)
{
	const uint64_t rx_offloads = (needs_scatter(port) ? RTE_ETH_RX_OFFLOAD_SCATTER : 0) |
				     (port->has_timestamps ? RTE_ETH_RX_OFFLOAD_TIMESTAMP : 0);
	/* vhost, virtio and others chain long frames whether or not scatter is on. */
	const uint64_t tx_offloads = port->peer ? RTE_ETH_TX_OFFLOAD_MULTI_SEGS : 0;
	struct rte_eth_conf conf = {
		.rxmode = {.mtu = port->mtu, .offloads = rx_offloads & port->info.rx_offload_capa},
		.txmode.offloads = tx_offloads & port->info.tx_offload_capa,
		.intr_conf.rmv = !!(*port->info.dev_flags & RTE_ETH_DEV_INTR_RMV),
	};
	uint8_t key[UINT8_MAX];

	request_symmetric_rss(port, &conf, key);
	return rte_eth_dev_configure(port->id, port->queue_count, tx_queue_count, &conf);
}

/* The mbufs of one queue that can be in the peer's transmit ring or in a core's cache. */
static uint32_t count_mbufs_in_transit(const struct dpdk_port *port)
{
	return (port->peer ? TX_RING_SIZE : 0) + 2 * POOL_CACHE_SIZE;
}

static int create_pool(struct dpdk_port *port, uint32_t mbuf_count, struct trumpet_error *error)
{
	const uint32_t ring_count = port->traits.flags & DRIVER_TWO_RINGS ? 2 : 1;
	const uint16_t data_size = RTE_PKTMBUF_HEADROOM + get_buffer_size(port);
	uint16_t ring_size = RX_RING_SIZE;
	char name[RTE_MEMPOOL_NAMESIZE];

	rte_eth_dev_adjust_nb_rx_tx_desc(port->id, &ring_size, NULL);
	if (!mbuf_count)
		mbuf_count = port->queue_count * (ring_count * ring_size + RX_BUFFER_CAPACITY +
						  count_mbufs_in_transit(port));
	snprintf(name, sizeof(name), "tpm-port%u", port->id);
	port->pool = rte_pktmbuf_pool_create(name, mbuf_count,
					     (unsigned)min_u64(POOL_CACHE_SIZE, mbuf_count / 16), 0,
					     data_size, rte_eth_dev_socket_id(port->id));
	if (port->pool)
		return 0;
	return error_set(
		error, ENOMEM,
		"DPDK has no memory for the %u packet buffers of port %s (%" PRIu64
		" MB); give it more with -m, or more huge pages",
		mbuf_count, port->name,
		(uint64_t)mbuf_count * (data_size + 2 * sizeof(struct rte_mbuf)) / 1'000'000 + 1);
}

/* A driver without one of the operations has no such filter to turn off. */
static int disable_filters(uint16_t port_id)
{
	int rc = rte_eth_promiscuous_enable(port_id);

	/* On iavf and others, promiscuous mode covers only unicast. */
	if (!rc || rc == -ENOTSUP)
		rc = rte_eth_allmulticast_enable(port_id);
	return rc == -ENOTSUP ? 0 : rc;
}

static int start_queues(struct dpdk_port *port, struct trumpet_error *error)
{
	/* Some drivers need as many transmit queues as receive queues, even if they stay idle. */
	const uint16_t tx_queue_count = (uint16_t)min_u64(
		port->info.max_tx_queues,
		max_u64(port->queue_count, port->peer ? port->peer->queue_count : 0));
	const unsigned node = (unsigned)rte_eth_dev_socket_id(port->id);
	uint16_t rx_ring_size = RX_RING_SIZE, tx_ring_size = TX_RING_SIZE;

	eal_pop_error();

	int rc =
		configure_port(port, tx_queue_count)
			?: rte_eth_dev_adjust_nb_rx_tx_desc(port->id, &rx_ring_size, &tx_ring_size);

	for (uint16_t queue = 0; !rc && queue < port->queue_count; queue++)
		rc = rte_eth_rx_queue_setup(port->id, queue, rx_ring_size, node, NULL, port->pool);
	for (uint16_t queue = 0; !rc && queue < tx_queue_count; queue++)
		rc = rte_eth_tx_queue_setup(port->id, queue, tx_ring_size, node, NULL);
	if (!rc)
		rc = rte_eth_dev_start(port->id);
	if (!rc && port->is_promiscuous)
		rc = disable_filters(port->id);
	if (rc)
		return error_set(error, EIO, "port %s will not start: %s", port->name,
				 eal_describe_error(rc).message);
	port->ring_size = port->ring_size ?: rx_ring_size;
	return 0;
}

int port_start(struct dpdk_port *port, uint32_t mbuf_count, struct trumpet_error *error)
{
	const int rc = create_pool(port, mbuf_count, error) ?: start_queues(port, error);

	if (rc)
		return rc;

	/* A NIC holds an mbuf for each descriptor, which reveals the size of virtio's ring. */
	const uint32_t posted = port->traits.flags & DRIVER_SOFTWARE
					? 0
					: rte_mempool_in_use_count(port->pool) / port->queue_count;
	const uint32_t available = rte_mempool_avail_count(port->pool) / port->queue_count;

	if (posted)
		port->ring_size = min_u64(port->ring_size, posted);
	else if (port->traits.ring_size)
		port->ring_size = port->traits.ring_size;
	port->buffer_capacity =
		min_u64(max_u64(available, count_mbufs_in_transit(port) + RX_BURST_SIZE) -
				count_mbufs_in_transit(port),
			RX_BUFFER_CAPACITY);
	return 0;
}

int port_restart(struct dpdk_port *port, bool reset, struct trumpet_error *error)
{
	eal_pop_error();

	int rc = reset ? rte_eth_dev_reset(port->id) : -ENOTSUP;

	if (rc == -ENOTSUP)
		rc = rte_eth_dev_stop(port->id);
	if (rc)
		return error_set(error, EIO, "port %s cannot be reset: %s", port->name,
				 eal_describe_error(rc).message);
	return start_queues(port, error);
}

void port_close(struct dpdk_port *port)
{
	if (port->is_closed)
		return;
	rte_eth_dev_stop(port->id);
	rte_eth_dev_close(port->id);
	trumpet_interface_close(port->interface);
	port->is_closed = true;
}
