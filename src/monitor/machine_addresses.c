#include "monitor/machine_addresses.h"

#include <errno.h>
#include <ifaddrs.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <netinet/in.h>
#include <string.h>
#include <unistd.h>

static int subscribe_to_changes(void)
{
	const struct sockaddr_nl groups = {.nl_family = AF_NETLINK,
					   .nl_groups = RTMGRP_LINK | RTMGRP_IPV4_IFADDR |
							RTMGRP_IPV6_IFADDR};
	const int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_ROUTE);

	if (fd < 0 || bind(fd, (const struct sockaddr *)&groups, sizeof(groups)) == 0)
		return fd;
	close(fd);
	return -1;
}

/* Discards the waiting notifications, and returns whether there were any or some were lost. */
static bool drain_notifications(int fd)
{
	bool has_changed = false;

	while (recv(fd, NULL, 0, MSG_TRUNC) >= 0 || errno == ENOBUFS)
		has_changed = true;
	return has_changed;
}

/* False for a loopback address, or for one that is not IP. */
static bool convert_address(const struct sockaddr *from, struct trumpet_address *address)
{
	const struct sockaddr_in *v4 = (const void *)from;
	const struct sockaddr_in6 *v6 = (const void *)from;

	*address = (struct trumpet_address){.kind = TRUMPET_ADDRESS_ASSIGNED};
	if (from->sa_family == AF_INET) {
		address->ip_version = 4;
		memcpy(address->ip, &v4->sin_addr, sizeof(v4->sin_addr));
		return address->ip[0] != IN_LOOPBACKNET;
	}
	if (from->sa_family != AF_INET6)
		return false;
	address->ip_version = 6;
	memcpy(address->ip, &v6->sin6_addr, sizeof(v6->sin6_addr));
	return !IN6_IS_ADDR_LOOPBACK(&v6->sin6_addr);
}

static bool read_addresses(struct machine_addresses *addresses)
{
	struct trumpet_address address;
	struct ifaddrs *all;
	bool ok = true;

	if (getifaddrs(&all) < 0)
		return false;
	addresses->list.count = 0;
	for (const struct ifaddrs *each = all; ok && each; each = each->ifa_next)
		if (each->ifa_addr && each->ifa_flags & IFF_UP &&
		    convert_address(each->ifa_addr, &address))
			ok = VECTOR_PUSH(&addresses->list, address);
	freeifaddrs(all);
	return ok;
}

bool machine_addresses_update(struct machine_addresses *addresses)
{
	if (addresses->netlink_fd < 0) {
		addresses->netlink_fd = subscribe_to_changes();
		addresses->is_current = false;
	}
	if (addresses->netlink_fd < 0 ||
	    (!drain_notifications(addresses->netlink_fd) && addresses->is_current))
		return false;
	return addresses->is_current = read_addresses(addresses);
}

void machine_addresses_close(struct machine_addresses *addresses)
{
	if (addresses->netlink_fd >= 0)
		close(addresses->netlink_fd);
	addresses->netlink_fd = -1;
	VECTOR_FREE(&addresses->list);
}
