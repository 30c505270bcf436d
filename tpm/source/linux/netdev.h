/*
 * The network devices of a namespace: what each one is, how they are stacked, and which are
 * watched.
 *
 * A netdev_table is one allocation, which its holder frees. It does not change once built, so any
 * thread may read it. A lookup is a hash probe.
 */
#pragma once

#include <linux/if_ether.h>
#include <linux/netlink.h>
#include <net/if.h>

#include "app/cli/command.h"
#include "packet/tunnel_settings.h"

enum netdev_kind : uint8_t {
	NETDEV_EXTERNAL, /* a NIC, or any other device whose far side this namespace cannot see */
	NETDEV_LOOPBACK,
	NETDEV_VETH, /* or netkit */
	NETDEV_TAP,
	NETDEV_BRIDGE,
	NETDEV_BOND, /* or team */
	NETDEV_OVS_INTERNAL,
	NETDEV_VLAN,
	NETDEV_MACVTAP, /* or ipvtap: a guest's frames are egress there */
	NETDEV_STACKED, /* macvlan, or any other device that transmits through `lower` */
	NETDEV_TUNNEL,	/* unencrypted */
	NETDEV_VRF,
	NETDEV_IFB,
	NETDEV_DUMMY,
};

/* Stands for the master of every port of Open vSwitch's kernel datapath, the internal ones too. */
constexpr uint32_t NETDEV_OVS_DATAPATH = UINT32_MAX;
enum { NETDEV_UNWATCHED = -1, NETDEV_UNKNOWN_NAMESPACE = -1 };

/* Other devices are given by ifindex, which is 0 if there is none in this namespace. */
struct netdev {
	uint32_t ifindex;
	uint32_t master; /* a bridge or a bond, or NETDEV_OVS_DATAPATH */
	uint32_t vrf;
	uint32_t lower; /* for a tunnel, the device that it is bound to */
	uint32_t peer;	/* the other end of a veth */
	int32_t peer_nsid;
	int32_t pattern_index; /* of the first --interface that selects it, or NETDEV_UNWATCHED */
	enum netdev_kind kind;
	bool is_up, has_carrier, is_ethernet, is_hardware;
	bool has_upper;
	/* By its kind and name, a VM or container is behind it. Routes may show otherwise. */
	bool is_guest_candidate;
	uint8_t mac[ETH_ALEN];
	uint32_t vni;
	struct trumpet_tunnel_port tunnel_port;
	char name[IF_NAMESIZE];
	uint16_t interface; /* of `name`, from trumpet_interface_open; set by the holder */

	/* Records from before a change may still be in the rings. The times are CLOCK_MONOTONIC. */
	uint64_t removed_ns; /* 0 while the device exists */
	uint64_t changed_ns; /* when it last left a master or stopped being watched */
	uint32_t former_master;
	int32_t former_pattern_index;
};

struct netdev_table {
	uint64_t generation;
	struct netdev_table *older;	/* for the holder's use */
	struct tunnel_settings tunnels; /* opens every level, also on the ports of these devices */
	bool has_tunnels;		/* a tunnel device is up */
	/* set by the holder: only one standalone device can be watched */
	bool has_single_standalone;
	uint32_t count, slot_mask;
	uint32_t *slots; /* 1 + an index into `devices`, or 0 */
	struct netdev devices[];
};

/* Whether an --interface value can select more than one device. */
bool netdev_is_pattern(const char *name);
/* Fails for a name without a device. A pattern may be waiting for its devices. */
int netdev_validate_names(const string_list *patterns, struct trumpet_error *error);

/* Reads an RTM_NEWLINK or RTM_DELLINK. False if the message does not fully describe a device. */
bool netdev_parse(const struct nlmsghdr *message, const string_list *patterns,
		  struct netdev *device);

/* Copies the devices and derives the relations between them. NULL when memory runs out. */
struct netdev_table *netdev_table_build(const struct netdev *devices, size_t count);

/* Also finds a device that was recently removed. */
static inline const struct netdev *netdev_table_find(const struct netdev_table *table,
						     uint32_t ifindex)
{
	for (uint32_t slot = ifindex;; slot++) {
		const uint32_t number = table->slots[slot & table->slot_mask];

		if (!number)
			return NULL;
		if (table->devices[number - 1].ifindex == ifindex)
			return &table->devices[number - 1];
	}
}

static inline bool netdev_is_watched(const struct netdev *device)
{
	return device->pattern_index != NETDEV_UNWATCHED;
}

static inline int32_t netdev_get_pattern_index(const struct netdev *device, uint64_t time_ns)
{
	return time_ns < device->changed_ns && !netdev_is_watched(device)
		       ? device->former_pattern_index
		       : device->pattern_index;
}

static inline uint32_t netdev_get_master(const struct netdev *device, uint64_t time_ns)
{
	return time_ns < device->changed_ns && !device->master ? device->former_master
							       : device->master;
}

/* Whether its egress leaves the namespace, and its ingress comes from outside. */
static inline bool netdev_is_boundary(const struct netdev *device)
{
	return device->kind == NETDEV_EXTERNAL || device->kind == NETDEV_TAP ||
	       (device->kind == NETDEV_VETH && !device->peer);
}

/* What the ports of `device` have as their master, or 0 if it is of a kind without ports. */
static inline uint32_t netdev_get_switch_id(const struct netdev *device)
{
	if (device->kind == NETDEV_OVS_INTERNAL)
		return NETDEV_OVS_DATAPATH;
	return device->kind == NETDEV_BRIDGE || device->kind == NETDEV_BOND ? device->ifindex : 0;
}
