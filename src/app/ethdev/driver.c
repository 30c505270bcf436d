#include "app/ethdev/driver.h"

#include <rte_devargs.h>
#include <rte_kvargs.h>
#include <rte_version.h>

#include "datapath/core.h"

enum {
	AF_PACKET_FRAME_SIZE = 2048,
	/* Of the Ethernet header in a TPACKET_V2 slot. The kernel truncates the frame to fit. */
	AF_PACKET_FRAME_OFFSET = 66,
	MEMIF_LOG2_RING_SIZE = 10,
	MEMIF_MAX_LOG2_RING_SIZE = 14,

	SOFTWARE_QUEUES = DRIVER_SOFTWARE | DRIVER_FIXED_QUEUES,
	VIRTIO_FLAGS = DRIVER_ERRORS_ARE_DROPS | DRIVER_STALE_FLAGS,
};

static const struct known_driver {
	const char *name;
	struct driver_traits traits;
	const char *ring_size_argument; /* the device argument that overrides traits.ring_size */
} known_drivers[] = {
	{.name = "mlx5_auxiliary", {.flags = DRIVER_FIXED_CHAINS}},
	{.name = "mlx5_pci", {.flags = DRIVER_FIXED_CHAINS}},
	{"net_af_packet",
	 {.flags = SOFTWARE_QUEUES | DRIVER_KERNEL_LINK, .ring_size = 512},
	 "framecnt"},
	{.name = "net_af_xdp", {.flags = SOFTWARE_QUEUES, .ring_size = 2048}},
	{.name = "net_bnxt", {.flags = DRIVER_COUNTS_PACKETS}},
	{.name = "net_bonding", {.flags = DRIVER_SOFTWARE | DRIVER_STACKED}},
	{.name = "net_e1000_em", {.flags = DRIVER_ERRORS_ARE_DROPS}},
	/* The drop count arrives in the device's keep-alive message, once a second. */
	{.name = "net_ena", {.flags = DRIVER_NEEDS_TIMERS, .counter_delay_ms = 1500}},
	{.name = "net_failsafe", {.flags = DRIVER_SOFTWARE | DRIVER_STACKED}},
	{.name = "net_memif", {.flags = DRIVER_SOFTWARE}},
	{.name = "net_mlx4", {.flags = DRIVER_FIXED_CHAINS}},
	{.name = "net_netvsc", {.flags = DRIVER_STACKED | DRIVER_NO_QUEUE_COUNT}},
	{.name = "net_null", {.flags = DRIVER_SOFTWARE | DRIVER_LOSSLESS}},
	/* On an interface, libpcap's buffer of 2 MiB holds this many full-sized frames. */
	{.name = "net_pcap",
	 {.flags = SOFTWARE_QUEUES | DRIVER_ERRORS_ARE_DROPS, .ring_size = 1024}},
	{.name = "net_ring", {.flags = SOFTWARE_QUEUES | DRIVER_STACKED, .ring_size = 1024}},
	{.name = "net_softnic", {.flags = DRIVER_SOFTWARE | DRIVER_STACKED}},
	/* The kernel's default transmit queue lengths. */
	{.name = "net_tap",
	 {.flags = DRIVER_SOFTWARE | DRIVER_ERRORS_ARE_DROPS, .ring_size = 1000}},
	{.name = "net_tun", {.flags = DRIVER_SOFTWARE | DRIVER_ERRORS_ARE_DROPS, .ring_size = 500}},
	/* The hypervisor chooses a virtqueue's size. QEMU's default is also its minimum. */
	{.name = "net_vhost",
	 {.flags = SOFTWARE_QUEUES | DRIVER_GUEST | DRIVER_NO_QUEUE_COUNT, .ring_size = 256}},
	{.name = "net_virtio", {.flags = VIRTIO_FLAGS, .ring_size = 256}},
	{"net_virtio_user",
	 {.flags = DRIVER_SOFTWARE | VIRTIO_FLAGS, .ring_size = 256},
	 "queue_size"},
	{.name = "net_vmxnet3",
	 {.flags = DRIVER_POWER_OF_TWO_QUEUES | DRIVER_TWO_RINGS | DRIVER_COUNTS_PACKETS}},
};

const char *driver_get_arguments(const struct rte_eth_dev_info *info)
{
	const struct rte_devargs *devargs = rte_dev_devargs(info->device);

	return devargs && devargs->args ? devargs->args : "";
}

/* `arguments` may be NULL. The result is at most UINT16_MAX. */
static uint16_t get_integer_argument(const struct rte_kvargs *arguments, const char *key,
				     uint16_t default_value)
{
	const char *text = rte_kvargs_get(arguments, key);

	return text ? (uint16_t)min_u64(strtoul(text, NULL, 0), UINT16_MAX) : default_value;
}

static struct driver_traits apply_arguments(const struct known_driver *driver,
					    const struct rte_kvargs *arguments)
{
	struct driver_traits traits = driver->traits;

	if (driver->ring_size_argument)
		traits.ring_size = get_integer_argument(arguments, driver->ring_size_argument,
							traits.ring_size);
	if (!strcmp(driver->name, "net_af_packet")) {
		traits.snap_length =
			get_integer_argument(arguments, "framesz", AF_PACKET_FRAME_SIZE) -
			AF_PACKET_FRAME_OFFSET;
	} else if (!strcmp(driver->name, "net_memif")) {
		traits.ring_size =
			1 << min_u64(get_integer_argument(arguments, "rsize", MEMIF_LOG2_RING_SIZE),
				     MEMIF_MAX_LOG2_RING_SIZE);
	} else if (!strcmp(driver->name, "net_pcap") && rte_kvargs_get(arguments, "rx_pcap")) {
		/* The driver gives the captured length as pkt_len, whatever the file's snaplen. */
		traits.flags |= DRIVER_PCAP_FILE | DRIVER_LOSSLESS;
		traits.snap_length = 1;
	} else if (!strcmp(driver->name, "net_pcap")) {
		traits.flags |= DRIVER_PCAP_INTERFACE;
	}
	return traits;
}

struct driver_traits driver_get_traits(const struct rte_eth_dev_info *info)
{
	for (size_t i = 0; i < ARRAY_SIZE(known_drivers); i++) {
		if (strcmp(known_drivers[i].name, info->driver_name) != 0)
			continue;

		struct rte_kvargs *arguments = rte_kvargs_parse(driver_get_arguments(info), NULL);
		const struct driver_traits traits = apply_arguments(&known_drivers[i], arguments);

		rte_kvargs_free(arguments);
		return traits;
	}
	return (struct driver_traits){};
}

struct driver_traits driver_guess_traits(const char *port_name)
{
	/* Some drivers have an alias that begins with "eth_" instead of "net_". */
	const size_t skipped = strncmp(port_name, "eth_", strlen("eth_")) ? 0 : strlen("eth_");

	for (size_t i = 0; i < ARRAY_SIZE(known_drivers); i++) {
		const char *name = known_drivers[i].name + skipped;

		if (!strncmp(port_name + skipped, name, strlen(name)))
			return apply_arguments(&known_drivers[i], NULL);
	}
	return (struct driver_traits){};
}

int driver_get_port_name(uint16_t port_id, char name[RTE_ETH_NAME_MAX_LEN])
{
#if RTE_VERSION >= RTE_VERSION_NUM(26, 11, 0, 0)
	return rte_eth_dev_get_name_by_port(port_id, name, RTE_ETH_NAME_MAX_LEN);
#else
	return rte_eth_dev_get_name_by_port(port_id, name);
#endif
}

static bool has_truncated_frame(uint16_t snap_length, struct rte_mbuf *const *mbufs, uint16_t count)
{
	for (uint16_t i = 0; snap_length && i < count; i++)
		if (mbufs[i]->pkt_len >= snap_length)
			return true;
	return false;
}

/* Returns the trumpet_flag bits for the burst. */
static uint32_t prepare_core(struct driver_traits traits, struct trumpet_core *core,
			     struct rte_mbuf *const *mbufs, uint16_t count)
{
	/* Only the IP header still has the length of a truncated frame. */
	core->parser.trust_ip_length = has_truncated_frame(traits.snap_length, mbufs, count);
	return TRUMPET_INGRESS | (traits.flags & DRIVER_GUEST ? TRUMPET_SENT_HERE : 0);
}

void driver_observe_mbufs(struct driver_traits traits, uint16_t interface,
			  struct trumpet_core *core, struct rte_mbuf *const *mbufs,
			  const uint64_t *times_ns, uint16_t count, uint64_t now_ns)
{
	trumpet_observe_mbufs(core, mbufs, times_ns, count, now_ns,
			      prepare_core(traits, core, mbufs, count) |
				      TRUMPET_INTERFACE(interface));
	core->parser.trust_ip_length = false;
}

void driver_observe_merged(struct driver_traits traits, const uint16_t *interfaces,
			   struct trumpet_core *core, struct rte_mbuf *const *mbufs,
			   const uint64_t *times_ns, uint16_t count)
{
	core_observe_merged_mbufs(core, mbufs, times_ns, interfaces, count,
				  prepare_core(traits, core, mbufs, count));
	core->parser.trust_ip_length = false;
}

void driver_observe_unflagged(struct driver_traits traits, uint16_t interface,
			      struct trumpet_core *core, struct rte_mbuf *const *mbufs,
			      uint16_t count, uint64_t now_ns, uint64_t mbuf_flag)
{
	core_observe_unflagged(
		core, mbufs, count, now_ns,
		prepare_core(traits, core, mbufs, count) | TRUMPET_INTERFACE(interface), mbuf_flag);
	core->parser.trust_ip_length = false;
}
