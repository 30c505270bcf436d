/*
 * Derives which addresses this host owns: those assigned to it and those of its guests, as far as
 * their traffic from other hosts is sure to cross a watched interface. Other hosts do not count
 * packets for an owned address, so a doubtful address is left out.
 *
 * It is a pure function of the kernel's state, and takes time in proportion to that.
 */
#pragma once

#include "guest_table.h"
#include "port_roles.h"

struct assigned_address {
	uint32_t ifindex;
	struct ip_address address;
};

/* The next hop of a route that has a gateway, or of a default route. */
struct next_hop {
	uint32_t ifindex;
	struct ip_address gateway; /* may be no address */
	bool is_default;
};

struct ownership_facts {
	const struct netdev_table *devices;
	VECTOR(struct assigned_address) addresses;
	VECTOR(struct next_hop) next_hops;
	struct guest_table guests;
	struct guest_table exposed; /* from the reports with GUEST_EXPOSED */
	bool forwards_ipv4, forwards_ipv6;
	bool is_promiscuous; /* a watched bridge sees the frames that it forwards */
};

/* All zeros is empty. */
struct owned_addresses {
	VECTOR(struct trumpet_address) addresses;
	VECTOR(struct port_assignment) ports; /* the guest candidates other than PORT_GUEST */
};

/* Replaces the contents of `ownership`. Returns 0 or -ENOMEM. */
int ownership_derive(const struct ownership_facts *facts, struct owned_addresses *ownership);
void ownership_free(struct owned_addresses *ownership);
