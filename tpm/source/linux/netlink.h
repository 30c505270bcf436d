/*
 * Dumps and notifications of rtnetlink, through libmnl. Every function returns 0 or a negative
 * errno. A dump may block on the kernel's RTNL lock, so no packet thread calls these.
 */
#pragma once

#include <linux/rtnetlink.h>

#include <libmnl/libmnl.h>

#include "util/util.h"

enum { NETLINK_OWN_NAMESPACE = -1, NETLINK_MAX_ATTRIBUTE_TYPE = 63 };

/* `nsid` is the id of the network namespace that sent the message, or NETLINK_OWN_NAMESPACE. */
typedef int netlink_handler(const struct nlmsghdr *message, int nsid, void *user);

/* Opens a non-blocking socket for the RTNLGRP_ groups in a list that ends with 0. */
int netlink_subscribe(const int *groups, struct mnl_socket **opened);
/* Handles all queued notifications. -ENOBUFS means that some were lost before those. */
int netlink_receive(struct mnl_socket *socket, netlink_handler *handler, void *user);

/*
 * Sends a request whose family header is `request`, and handles the replies. `flags` is NLM_F_DUMP
 * or NLM_F_ACK. -EINTR means that the table changed during a dump, so that entries may be missing.
 */
int netlink_request(uint16_t type, uint16_t flags, const void *request, size_t request_size,
		    netlink_handler *handler, void *user);

/* Attributes by type; NULL where absent. They point into the message. */
struct netlink_attributes {
	const struct nlattr *items[NETLINK_MAX_ATTRIBUTE_TYPE + 1];
};

struct netlink_attributes netlink_parse_payload(const void *payload, size_t size);
struct netlink_attributes netlink_parse_message(const struct nlmsghdr *message, size_t header_size);
/* `nest` may be NULL. */
struct netlink_attributes netlink_parse_nested(const struct nlattr *nest);

/* Copies the payload if `attribute` is present and has exactly `size` bytes. */
bool netlink_copy_value(const struct nlattr *attribute, void *value, size_t size);
/* 0 and "" for an attribute that is absent or has another type. */
uint32_t netlink_get_u32(const struct nlattr *attribute);
const char *netlink_get_string(const struct nlattr *attribute);
