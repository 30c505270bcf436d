#include "ownership.h"

#include <errno.h>

/* What is derived for a device. One more node stands for Open vSwitch's datapath. */
struct topology_node {
	bool is_guest_port;
	bool is_covered; /* all that reaches it from other hosts crosses a watched interface */
	uint32_t parent; /* union-find: bridges, their ports and local veths form a segment */
	/* These are sums over the members, in a segment's root and in a bond. */
	struct member_counts {
		uint32_t uplinks, uncovered_uplinks, tunnels, guests, unwatched_guests;
	} segment, bond;
};

struct topology {
	const struct ownership_facts *facts;
	const struct netdev *devices;
	uint32_t count;
	struct topology_node *nodes;
	bool is_routing_covered; /* the same as is_covered, for what is routed to this host */
	const struct netdev *main_uplink;
};

static bool is_active(const struct netdev *device)
{
	return device && device->is_up && !device->removed_ns;
}

static const struct netdev *find_device(const struct topology *graph, uint32_t ifindex)
{
	const struct netdev *device = netdev_table_find(graph->facts->devices, ifindex);

	return is_active(device) ? device : NULL;
}

static struct topology_node *get_node(const struct topology *graph, const struct netdev *device)
{
	return &graph->nodes[device - graph->devices];
}

/* Roles. A container's own eth0, a link to a switch and a port for a guest are all veths. */

/* A VM that routes some prefix is still a guest. */
static bool is_uplink_route(const struct next_hop *hop, const struct netdev *port)
{
	return hop->is_default || port->kind == NETDEV_VETH;
}

static bool is_gateway_behind_bridge(const struct topology *graph, const struct guest_entry *guest,
				     const struct netdev *port)
{
	for (size_t i = 0; port->master && i < graph->facts->next_hops.count; i++) {
		const struct next_hop *hop = &graph->facts->next_hops.items[i];

		if (hop->ifindex == port->master && is_uplink_route(hop, port) &&
		    !ip_address_compare(&hop->gateway, &guest->address))
			return true;
	}
	return false;
}

static void find_uplinks_by_neighbours(struct topology *graph)
{
	const struct guest_entry *previous = NULL;

	for (size_t i = 0; i < graph->facts->guests.guests.count; i++) {
		const struct guest_entry *guest = &graph->facts->guests.guests.items[i];
		const struct netdev *port = find_device(graph, guest->ifindex);

		if (!port || guest->is_removed)
			continue;

		/* A container has one MAC address, and a switch has many behind it. */
		const bool has_several_macs = previous && previous->ifindex == guest->ifindex &&
					      memcmp(previous->mac, guest->mac, ETH_ALEN) != 0;

		if ((port->kind == NETDEV_VETH && has_several_macs) ||
		    is_gateway_behind_bridge(graph, guest, port))
			get_node(graph, port)->is_guest_port = false;
		previous = guest;
	}
}

static void assign_roles(struct topology *graph)
{
	const struct netdev *device, *const end = graph->devices + graph->count;
	bool has_uplink = false;

	for (device = graph->devices; device < end; device++)
		get_node(graph, device)->is_guest_port =
			device->is_guest_candidate && !device->has_upper;
	for (device = graph->devices; device < end; device++) {
		const struct netdev *underlay = find_device(graph, device->lower);

		if (underlay && is_active(device))
			get_node(graph, underlay)->is_guest_port = false;
	}
	for (size_t i = 0; i < graph->facts->next_hops.count; i++) {
		const struct next_hop *hop = &graph->facts->next_hops.items[i];

		if ((device = find_device(graph, hop->ifindex)) && is_uplink_route(hop, device))
			get_node(graph, device)->is_guest_port = false;
	}
	find_uplinks_by_neighbours(graph);
	for (device = graph->devices; device < end; device++)
		has_uplink |= is_active(device) && !get_node(graph, device)->is_guest_port &&
			      (netdev_is_boundary(device) || device->kind == NETDEV_TUNNEL);
	/* A namespace that has only veths, none of them an uplink, is a router between them. */
	for (device = graph->devices; !has_uplink && device < end; device++)
		get_node(graph, device)->is_guest_port &= device->kind != NETDEV_VETH;
}

/* Segments */

static struct topology_node *find_root(const struct topology *graph, struct topology_node *node)
{
	while (&graph->nodes[node->parent] != node) {
		node->parent = graph->nodes[node->parent].parent;
		node = &graph->nodes[node->parent];
	}
	return node;
}

static struct member_counts *get_segment(const struct topology *graph, const struct netdev *device)
{
	return &find_root(graph, get_node(graph, device))->segment;
}

/* NULL unless the device is a port of a bridge or of Open vSwitch. */
static struct topology_node *find_switch_node(const struct topology *graph,
					      const struct netdev *device)
{
	const struct netdev *master = find_device(graph, device->master);

	if (device->master == NETDEV_OVS_DATAPATH || device->kind == NETDEV_OVS_INTERNAL)
		return &graph->nodes[graph->count];
	return master && master->kind == NETDEV_BRIDGE ? get_node(graph, master) : NULL;
}

static void join_segments(struct topology *graph)
{
	for (uint32_t i = 0; i <= graph->count; i++)
		graph->nodes[i].parent = i;
	for (const struct netdev *device = graph->devices; device < graph->devices + graph->count;
	     device++) {
		const struct netdev *peer = find_device(graph, device->peer);
		struct topology_node *node = get_node(graph, device),
				     *switch_node = find_switch_node(graph, device);

		if (switch_node && is_active(device))
			find_root(graph, node)->parent = find_root(graph, switch_node)->parent;
		if (peer && is_active(device))
			find_root(graph, node)->parent =
				find_root(graph, get_node(graph, peer))->parent;
	}
}

static void count_members(struct topology *graph)
{
	for (uint32_t i = 0; i <= graph->count; i++)
		graph->nodes[i].segment = graph->nodes[i].bond = (struct member_counts){0};
	for (const struct netdev *device = graph->devices; device < graph->devices + graph->count;
	     device++) {
		const struct netdev *master = find_device(graph, device->master);
		const struct topology_node *node = get_node(graph, device);

		if (!is_active(device) || !device->master || device->peer ||
		    device->kind == NETDEV_OVS_INTERNAL || device->kind == NETDEV_DUMMY)
			continue;

		struct member_counts *counts = master && master->kind == NETDEV_BOND
						       ? &get_node(graph, master)->bond
						       : get_segment(graph, device);

		counts->guests += node->is_guest_port;
		counts->unwatched_guests += node->is_guest_port && !netdev_is_watched(device);
		counts->uplinks += !node->is_guest_port;
		counts->uncovered_uplinks += !node->is_guest_port && !node->is_covered;
		counts->tunnels += device->kind == NETDEV_TUNNEL;
	}
}

/* Coverage */

static bool is_covered(const struct topology *graph, uint32_t ifindex)
{
	const struct netdev *device = find_device(graph, ifindex);

	return device && get_node(graph, device)->is_covered;
}

static bool compute_coverage(const struct topology *graph, const struct netdev *device)
{
	const struct member_counts *segment = get_segment(graph, device);
	const struct member_counts *bond = &get_node(graph, device)->bond;

	/* Packets for an address on these arrive by other devices, and do not cross them. */
	if (device->kind == NETDEV_LOOPBACK || device->kind == NETDEV_DUMMY ||
	    device->kind == NETDEV_VRF)
		return graph->is_routing_covered;
	if (netdev_is_watched(device))
		return true;
	if (device->lower)
		return is_covered(graph, device->lower);
	if (device->kind == NETDEV_TUNNEL)
		return graph->is_routing_covered;
	if (device->kind == NETDEV_BOND)
		return bond->uplinks && !bond->uncovered_uplinks;
	if (netdev_is_boundary(device))
		return false;
	if (segment->uplinks)
		return !segment->uncovered_uplinks;
	return graph->is_routing_covered || (segment->guests && !segment->unwatched_guests);
}

static const struct netdev *find_watched_uplink(const struct topology *graph)
{
	for (const struct netdev *device = graph->devices; device < graph->devices + graph->count;
	     device++) {
		const struct member_counts *segment = get_segment(graph, device);
		const bool is_uplink = netdev_is_boundary(device)
					       ? !get_node(graph, device)->is_guest_port
					       : device->kind == NETDEV_BOND ||
							 device->kind == NETDEV_VLAN ||
							 device->kind == NETDEV_STACKED ||
							 segment->uplinks > segment->tunnels;

		if (is_uplink && is_active(device) && netdev_is_watched(device))
			return device;
	}
	return NULL;
}

static bool are_default_routes_covered(struct topology *graph)
{
	for (size_t i = 0; i < graph->facts->next_hops.count; i++) {
		const struct next_hop *hop = &graph->facts->next_hops.items[i];
		const struct netdev *device = find_device(graph, hop->ifindex);

		if (!hop->is_default || !device || device->vrf)
			continue;
		if (!get_node(graph, device)->is_covered)
			return false;
		graph->main_uplink = device;
	}
	return true;
}

/* The greatest fixed point, since a tunnel's underlay may be in the tunnel's own segment. */
static void solve_coverage(struct topology *graph)
{
	for (uint32_t i = 0; i < graph->count; i++)
		graph->nodes[i].is_covered = true;
	count_members(graph);
	graph->main_uplink = find_watched_uplink(graph);
	graph->is_routing_covered = graph->main_uplink;
	for (bool has_changed = true; has_changed;) {
		has_changed = false;
		graph->is_routing_covered =
			graph->is_routing_covered && are_default_routes_covered(graph);
		count_members(graph);
		for (uint32_t i = 0; i < graph->count; i++)
			if (graph->nodes[i].is_covered &&
			    !compute_coverage(graph, &graph->devices[i])) {
				graph->nodes[i].is_covered = false;
				has_changed = true;
			}
	}
}

/* Addresses */

static bool add_address(struct owned_addresses *ownership, const struct ip_address *address,
			enum trumpet_address_kind kind, const uint8_t *mac)
{
	struct trumpet_address entry = {.ip_version = address->version, .kind = kind};

	memcpy(entry.ip, address->bytes, sizeof(entry.ip));
	memcpy(entry.mac, mac, sizeof(entry.mac));
	return VECTOR_PUSH(&ownership->addresses, entry);
}

static bool add_assigned_address(const struct topology *graph,
				 const struct assigned_address *assigned,
				 struct owned_addresses *ownership)
{
	const struct netdev *device = find_device(graph, assigned->ifindex);

	if (!device || !get_node(graph, device)->is_covered ||
	    (get_node(graph, device)->is_guest_port &&
	     ip_address_is_link_local(&assigned->address)))
		return true;

	/* A neighbour knows such an address by the MAC address of the uplink. */
	const bool is_hidden = device->kind == NETDEV_LOOPBACK || device->kind == NETDEV_DUMMY;

	return add_address(ownership, &assigned->address, TRUMPET_ADDRESS_ASSIGNED,
			   (is_hidden && graph->main_uplink ? graph->main_uplink : device)->mac);
}

/* A frame from a bridge or a macvlan of this namespace is the host's own. */
static bool is_own_mac(const struct topology *graph, const uint8_t *mac)
{
	for (uint32_t i = 0; i < graph->count; i++)
		if (is_active(&graph->devices[i]) && !memcmp(graph->devices[i].mac, mac, ETH_ALEN))
			return true;
	return false;
}

static bool is_guest_covered(const struct topology *graph, const struct guest_entry *guest,
			     const struct netdev *port)
{
	const struct member_counts *segment = get_segment(graph, port);
	const struct netdev *bridge = find_device(graph, port->master);
	const struct ownership_facts *facts = graph->facts;

	if (guest->is_macvlan)
		return get_node(graph, port)->is_covered && !is_own_mac(graph, guest->mac);
	if (port->kind == NETDEV_MACVTAP)
		return get_node(graph, port)->is_covered;
	if (!get_node(graph, port)->is_guest_port)
		return false;
	if (netdev_is_watched(port) ||
	    (bridge && netdev_is_watched(bridge) && (facts->is_promiscuous || !segment->uplinks)))
		return true;
	if (segment->uplinks)
		return !segment->uncovered_uplinks;
	return graph->is_routing_covered &&
	       (guest->address.version == 4 ? facts->forwards_ipv4 : facts->forwards_ipv6);
}

/* Without a watched underlay, the inner addresses are all that the hosts can go by. */
static bool is_in_overlay(const struct topology *graph, const struct netdev *port)
{
	const struct member_counts *segment = get_segment(graph, port);

	return segment->tunnels && segment->tunnels == segment->uplinks &&
	       graph->is_routing_covered;
}

static bool add_guest_address(const struct topology *graph, const struct guest_entry *guest,
			      struct owned_addresses *ownership)
{
	const struct netdev *port = find_device(graph, guest->ifindex);

	if (!port || guest->is_removed || !is_guest_covered(graph, guest, port))
		return true;

	return add_address(ownership, &guest->address,
			   is_in_overlay(graph, port) ? TRUMPET_ADDRESS_OVERLAY
			   : guest->is_announced      ? TRUMPET_ADDRESS_GUEST
						      : TRUMPET_ADDRESS_LEARNED,
			   guest->mac);
}

static bool add_exposed_address(const struct guest_entry *exposed,
				struct owned_addresses *ownership)
{
	return ownership->addresses.count >= TRUMPET_MAX_ADDRESSES ||
	       add_address(ownership, &exposed->address, TRUMPET_ADDRESS_EXPOSED, exposed->mac);
}

static bool add_port(const struct topology *graph, const struct netdev *port,
		     struct owned_addresses *ownership)
{
	const enum port_role role = !get_node(graph, port)->is_guest_port ? PORT_UPLINK
				    : is_in_overlay(graph, port)	  ? PORT_OVERLAY
									  : PORT_GUEST;

	return !port->is_guest_candidate || role == PORT_GUEST ||
	       VECTOR_PUSH(&ownership->ports, (struct port_assignment){port->ifindex, role});
}

int ownership_derive(const struct ownership_facts *facts, struct owned_addresses *ownership)
{
	struct topology graph = {
		.facts = facts,
		.devices = facts->devices->devices,
		.count = facts->devices->count,
		.nodes = calloc(facts->devices->count + 1, sizeof(struct topology_node))};
	bool has_memory = graph.nodes;

	ownership->addresses.count = ownership->ports.count = 0;
	if (has_memory) {
		assign_roles(&graph);
		join_segments(&graph);
		solve_coverage(&graph);
	}
	for (size_t i = 0; has_memory && i < facts->addresses.count; i++)
		has_memory = add_assigned_address(&graph, &facts->addresses.items[i], ownership);
	for (size_t i = 0; has_memory && i < facts->guests.guests.count; i++)
		has_memory = add_guest_address(&graph, &facts->guests.guests.items[i], ownership);
	for (size_t i = 0; has_memory && i < facts->exposed.guests.count; i++)
		has_memory = add_exposed_address(&facts->exposed.guests.items[i], ownership);
	for (uint32_t i = 0; has_memory && i < graph.count; i++)
		has_memory = add_port(&graph, &graph.devices[i], ownership);
	free(graph.nodes);
	return has_memory ? 0 : -ENOMEM;
}

void ownership_free(struct owned_addresses *ownership)
{
	VECTOR_FREE(&ownership->addresses);
	VECTOR_FREE(&ownership->ports);
}
