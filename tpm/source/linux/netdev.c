#include "netdev.h"

#include <endian.h>
#include <errno.h>
#include <fnmatch.h>
#include <linux/if.h>
#include <net/if_arp.h>
#include <stdio.h>
#include <string.h>

#include "netlink.h"

static const struct {
	const char *name;
	enum netdev_kind kind;
} kinds[] = {
	{"veth", NETDEV_VETH},	     {"netkit", NETDEV_VETH},
	{"tun", NETDEV_TAP},	     {"bridge", NETDEV_BRIDGE},
	{"bond", NETDEV_BOND},	     {"team", NETDEV_BOND},
	{"vlan", NETDEV_VLAN},	     {"openvswitch", NETDEV_OVS_INTERNAL},
	{"macvtap", NETDEV_MACVTAP}, {"ipvtap", NETDEV_MACVTAP},
	{"macvlan", NETDEV_STACKED}, {"ipvlan", NETDEV_STACKED},
	{"macsec", NETDEV_STACKED},  {"dsa", NETDEV_STACKED},
	{"vxlan", NETDEV_TUNNEL},    {"geneve", NETDEV_TUNNEL},
	{"gre", NETDEV_TUNNEL},	     {"gretap", NETDEV_TUNNEL},
	{"ip6gre", NETDEV_TUNNEL},   {"ip6gretap", NETDEV_TUNNEL},
	{"erspan", NETDEV_TUNNEL},   {"ip6erspan", NETDEV_TUNNEL},
	{"ipip", NETDEV_TUNNEL},     {"sit", NETDEV_TUNNEL},
	{"ip6tnl", NETDEV_TUNNEL},   {"gtp", NETDEV_TUNNEL},
	{"bareudp", NETDEV_TUNNEL},  {"vrf", NETDEV_VRF},
	{"ifb", NETDEV_IFB},	     {"dummy", NETDEV_DUMMY},
};

static enum netdev_kind find_kind(const char *name)
{
	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++)
		if (!strcmp(kinds[i].name, name))
			return kinds[i].kind;
	return NETDEV_EXTERNAL;
}

bool netdev_is_pattern(const char *name)
{
	return !strcmp(name, "any") || strpbrk(name, "*?[");
}

int netdev_validate_names(const string_list *patterns, struct trumpet_error *error)
{
	for (size_t i = 0; i < patterns->count; i++)
		if (!netdev_is_pattern(patterns->items[i]) && !if_nametoindex(patterns->items[i]))
			return error_set(error, ENODEV,
					 "there is no interface '%s'; 'ip link' lists them",
					 patterns->items[i]);
	return 0;
}

static bool has_alternative_name(const struct nlattr *properties, const char *name)
{
	const struct nlattr *property;

	if (!properties)
		return false;
	mnl_attr_for_each_nested(
		property, properties) if (mnl_attr_get_type(property) == IFLA_ALT_IFNAME &&
					  !strcmp(netlink_get_string(property), name)) return true;
	return false;
}

static int32_t match_patterns(const string_list *patterns, const char *name,
			      const struct nlattr *properties)
{
	for (size_t i = 0; i < patterns->count; i++) {
		const char *pattern = patterns->items[i];

		if (!strcmp(pattern, "any") || !fnmatch(pattern, name, FNM_NOESCAPE) ||
		    has_alternative_name(properties, pattern))
			return (int32_t)i;
	}
	return NETDEV_UNWATCHED;
}

static void parse_tunnel_data(const char *kind, const struct nlattr *nest, struct netdev *device)
{
	const struct netlink_attributes data = netlink_parse_nested(nest);
	uint16_t port = 0;

	if (!strcmp(kind, "vxlan")) {
		device->vni = netlink_get_u32(data.items[IFLA_VXLAN_ID]);
		device->lower = netlink_get_u32(data.items[IFLA_VXLAN_LINK]);
		netlink_copy_value(data.items[IFLA_VXLAN_PORT], &port, sizeof(port));
		device->tunnel_port.type = data.items[IFLA_VXLAN_GPE] ? TRUMPET_TUNNEL_VXLAN_GPE
								      : TRUMPET_TUNNEL_VXLAN;
	} else if (!strcmp(kind, "geneve")) {
		device->vni = netlink_get_u32(data.items[IFLA_GENEVE_ID]);
		netlink_copy_value(data.items[IFLA_GENEVE_PORT], &port, sizeof(port));
		device->tunnel_port.type = TRUMPET_TUNNEL_GENEVE;
	}
	device->tunnel_port.port = be16toh(port);
}

static void parse_relations(const struct netlink_attributes *attributes, struct netdev *device)
{
	const struct netlink_attributes info =
		netlink_parse_nested(attributes->items[IFLA_LINKINFO]);
	const char *kind = netlink_get_string(info.items[IFLA_INFO_KIND]);
	const char *master_kind = netlink_get_string(info.items[IFLA_INFO_SLAVE_KIND]);
	const uint32_t master = netlink_get_u32(attributes->items[IFLA_MASTER]);
	const uint32_t link = netlink_get_u32(attributes->items[IFLA_LINK]);
	const bool is_link_foreign = netlink_copy_value(attributes->items[IFLA_LINK_NETNSID],
							&device->peer_nsid, sizeof(int32_t));

	device->kind = find_kind(kind);
	device->is_hardware = !*kind;
	if (!strcmp(master_kind, "vrf"))
		device->vrf = master;
	else
		device->master = strcmp(master_kind, "openvswitch") ? master : NETDEV_OVS_DATAPATH;

	switch (device->kind) {
	case NETDEV_VETH:
		device->peer = is_link_foreign ? 0 : link;
		break;
	case NETDEV_TAP:
		if (!device->is_ethernet) /* tun: a VPN, not a guest */
			device->kind = NETDEV_EXTERNAL;
		break;
	case NETDEV_VLAN:
	case NETDEV_MACVTAP:
	case NETDEV_STACKED:
	case NETDEV_TUNNEL:
		device->lower = link;
		parse_tunnel_data(kind, info.items[IFLA_INFO_DATA], device);
		if (is_link_foreign) {
			device->kind = NETDEV_EXTERNAL;
			device->lower = 0;
		}
		break;
	default:
		break;
	}
}

bool netdev_parse(const struct nlmsghdr *message, const string_list *patterns,
		  struct netdev *device)
{
	const struct ifinfomsg *header = mnl_nlmsg_get_payload(message);

	/* A bridge describes its ports under AF_BRIDGE, with the same message types. */
	if (mnl_nlmsg_get_payload_len(message) < sizeof(*header) || header->ifi_family != AF_UNSPEC)
		return false;

	const struct netlink_attributes attributes =
		netlink_parse_message(message, sizeof(*header));

	if (!attributes.items[IFLA_MTU]) /* a wireless event */
		return false;
	*device = (struct netdev){
		.ifindex = (uint32_t)header->ifi_index,
		.peer_nsid = NETDEV_UNKNOWN_NAMESPACE,
		.is_up = header->ifi_flags & IFF_UP,
		.has_carrier = header->ifi_flags & IFF_LOWER_UP,
		.is_ethernet =
			header->ifi_type == ARPHRD_ETHER || header->ifi_type == ARPHRD_LOOPBACK,
	};
	snprintf(device->name, sizeof(device->name), "%s",
		 netlink_get_string(attributes.items[IFLA_IFNAME]));
	netlink_copy_value(attributes.items[IFLA_ADDRESS], device->mac, sizeof(device->mac));
	device->pattern_index =
		match_patterns(patterns, device->name, attributes.items[IFLA_PROP_LIST]);
	if (header->ifi_flags & IFF_LOOPBACK)
		device->kind = NETDEV_LOOPBACK;
	else
		parse_relations(&attributes, device);
	return true;
}

static struct netdev *find_mutable(struct netdev_table *table, uint32_t ifindex)
{
	return (struct netdev *)netdev_table_find(table, ifindex);
}

/* When one end of a veth changes namespace, the kernel sends no message about the other end. */
static void pair_veths(struct netdev_table *table)
{
	for (struct netdev *device = table->devices; device < table->devices + table->count;
	     device++) {
		struct netdev *peer = find_mutable(table, device->peer);

		if (peer && peer->kind == NETDEV_VETH && !peer->removed_ns == !device->removed_ns)
			peer->peer = device->ifindex;
		else
			device->peer = 0;
	}
}

/* Container runtimes and udev give these names to a host's own NIC, never to a host-side port. */
static bool has_uplink_name(const struct netdev *device)
{
	return !fnmatch("eth[0-9]*", device->name, 0) || !fnmatch("net[0-9]*", device->name, 0) ||
	       !fnmatch("en[ops][0-9]*", device->name, 0) || !strcmp(device->name, "host0");
}

static void derive_relations(struct netdev_table *table, struct netdev *device)
{
	struct netdev *lower = find_mutable(table, device->lower);
	const struct netdev *vrf = netdev_table_find(table, device->vrf);

	if (lower && device->kind != NETDEV_TUNNEL)
		lower->has_upper = true;
	/* A VRF device shows what it receives only to sockets that are bound to it. */
	if (vrf && !netdev_is_watched(device))
		device->pattern_index = vrf->pattern_index;
	device->is_guest_candidate =
		device->kind == NETDEV_TAP ||
		(device->kind == NETDEV_VETH && !device->peer && !has_uplink_name(device));
	table->has_tunnels |= device->kind == NETDEV_TUNNEL && device->is_up;
}

static void collect_tunnel_ports(struct netdev_table *table)
{
	struct trumpet_options options = {.tunnel_levels = TRUMPET_MAX_TUNNEL_LEVELS};
	size_t port_count = 0;

	tunnel_settings_init(&table->tunnels, &options, NULL);
	for (size_t i = 0; i < table->count && port_count < TRUMPET_MAX_TUNNEL_PORTS; i++) {
		const struct trumpet_tunnel_port *port = &table->devices[i].tunnel_port;

		if (!port->port || tunnel_settings_get_type(&table->tunnels, port->port))
			continue;
		options.tunnel_ports[port_count++] = *port;
		tunnel_settings_init(&table->tunnels, &options, NULL);
	}
}

struct netdev_table *netdev_table_build(const struct netdev *devices, size_t count)
{
	size_t slot_count = 4;

	while (slot_count < 4 * count)
		slot_count *= 2;

	struct netdev_table *table = calloc(1, sizeof(*table) + count * sizeof(*devices) +
						       slot_count * sizeof(uint32_t));

	if (!table)
		return NULL;
	table->count = (uint32_t)count;
	table->slots = (uint32_t *)(table->devices + count);
	table->slot_mask = (uint32_t)slot_count - 1;
	for (uint32_t i = 0; i < count; i++) {
		uint32_t slot = devices[i].ifindex;

		while (table->slots[slot & table->slot_mask])
			slot++;
		table->slots[slot & table->slot_mask] = i + 1;
		table->devices[i] = devices[i];
	}
	pair_veths(table);
	for (size_t i = 0; i < count; i++)
		derive_relations(table, &table->devices[i]);
	collect_tunnel_ports(table);
	return table;
}
