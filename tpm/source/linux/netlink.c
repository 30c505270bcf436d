#include "netlink.h"

#include <errno.h>
#include <string.h>

/* The kernel fills at most 32 KiB for a dump, unless a single message is longer. */
enum { RECEIVE_BUFFER_SIZE = 64 << 10, SOCKET_BUFFER_SIZE = 4 << 20, REQUEST_BUFFER_SIZE = 128 };

static int open_socket(int flags, struct mnl_socket **opened)
{
	struct mnl_socket *socket = mnl_socket_open2(NETLINK_ROUTE, SOCK_CLOEXEC | flags);

	if (socket && !mnl_socket_bind(socket, 0, MNL_SOCKET_AUTOPID)) {
		*opened = socket;
		return 0;
	}

	const int rc = -errno ?: -EIO;

	if (socket)
		mnl_socket_close(socket);
	return rc;
}

int netlink_subscribe(const int *groups, struct mnl_socket **opened)
{
	const int buffer_size = SOCKET_BUFFER_SIZE; /* net.core.rmem_max caps it */
	struct mnl_socket *socket;
	int rc = open_socket(SOCK_NONBLOCK, &socket);

	if (rc)
		return rc;
	setsockopt(mnl_socket_get_fd(socket), SOL_SOCKET, SO_RCVBUF, &buffer_size,
		   sizeof(buffer_size));
	for (; !rc && *groups; groups++)
		if (mnl_socket_setsockopt(socket, NETLINK_ADD_MEMBERSHIP, (void *)groups,
					  sizeof(*groups)))
			rc = -errno;
	if (rc)
		mnl_socket_close(socket);
	else
		*opened = socket;
	return rc;
}

enum { END_OF_REPLY = 1 };

/* Handles the messages of one datagram. libmnl's own receive does not return the namespace id. */
static int receive_datagram(struct mnl_socket *socket, netlink_handler *handler, void *user)
{
	alignas(struct nlmsghdr) char buffer[RECEIVE_BUFFER_SIZE];
	alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
	struct sockaddr_nl sender;
	struct msghdr header = {.msg_name = &sender,
				.msg_namelen = sizeof(sender),
				.msg_iov = &(struct iovec){buffer, sizeof(buffer)},
				.msg_iovlen = 1,
				.msg_control = control,
				.msg_controllen = sizeof(control)};
	int remaining = (int)TEMP_FAILURE_RETRY(recvmsg(mnl_socket_get_fd(socket), &header, 0));
	int nsid = NETLINK_OWN_NAMESPACE, rc = 0;

	if (remaining < 0)
		return -errno;
	if (header.msg_flags & MSG_TRUNC)
		return -ENOBUFS;
	if (sender.nl_pid) /* not the kernel */
		return 0;

	const struct cmsghdr *option = CMSG_FIRSTHDR(&header);

	if (option && option->cmsg_type == NETLINK_LISTEN_ALL_NSID)
		memcpy(&nsid, CMSG_DATA(option), sizeof(nsid));
	for (const struct nlmsghdr *message = (const struct nlmsghdr *)buffer;
	     !rc && mnl_nlmsg_ok(message, remaining);
	     message = mnl_nlmsg_next(message, &remaining)) {
		if (message->nlmsg_flags & NLM_F_DUMP_INTR)
			rc = -EINTR;
		else if (message->nlmsg_type == NLMSG_DONE || message->nlmsg_type == NLMSG_ERROR)
			rc = *(const int *)mnl_nlmsg_get_payload(message) ?: END_OF_REPLY;
		else
			rc = handler(message, nsid, user);
	}
	return rc;
}

int netlink_receive(struct mnl_socket *socket, netlink_handler *handler, void *user)
{
	bool has_overrun = false;

	for (;;) {
		const int rc = receive_datagram(socket, handler, user);

		if (rc == -EAGAIN)
			return has_overrun ? -ENOBUFS : 0;
		if (rc < 0 && rc != -ENOBUFS)
			return rc;
		has_overrun |= rc == -ENOBUFS;
	}
}

int netlink_request(uint16_t type, uint16_t flags, const void *request, size_t request_size,
		    netlink_handler *handler, void *user)
{
	alignas(struct nlmsghdr) char buffer[REQUEST_BUFFER_SIZE] = {0};
	struct nlmsghdr *message = mnl_nlmsg_put_header(buffer);
	struct mnl_socket *socket;
	int rc = open_socket(0, &socket);

	if (rc)
		return rc;
	message->nlmsg_type = type;
	message->nlmsg_flags = NLM_F_REQUEST | flags;
	memcpy(mnl_nlmsg_put_extra_header(message, request_size), request, request_size);
	if (mnl_socket_sendto(socket, message, message->nlmsg_len) < 0)
		rc = -errno;
	while (!rc)
		rc = receive_datagram(socket, handler, user);
	mnl_socket_close(socket);
	return rc == END_OF_REPLY ? 0 : rc;
}

static int on_attribute(const struct nlattr *attribute, void *user)
{
	struct netlink_attributes *attributes = user;
	const uint16_t type = mnl_attr_get_type(attribute);

	if (type <= NETLINK_MAX_ATTRIBUTE_TYPE)
		attributes->items[type] = attribute;
	return MNL_CB_OK;
}

struct netlink_attributes netlink_parse_payload(const void *payload, size_t size)
{
	struct netlink_attributes attributes = {0};

	mnl_attr_parse_payload(payload, size, on_attribute, &attributes);
	return attributes;
}

struct netlink_attributes netlink_parse_message(const struct nlmsghdr *message, size_t header_size)
{
	struct netlink_attributes attributes = {0};

	mnl_attr_parse(message, (unsigned)header_size, on_attribute, &attributes);
	return attributes;
}

struct netlink_attributes netlink_parse_nested(const struct nlattr *nest)
{
	return nest ? netlink_parse_payload(mnl_attr_get_payload(nest),
					    mnl_attr_get_payload_len(nest))
		    : (struct netlink_attributes){0};
}

bool netlink_copy_value(const struct nlattr *attribute, void *value, size_t size)
{
	if (!attribute || mnl_attr_get_payload_len(attribute) != size)
		return false;
	memcpy(value, mnl_attr_get_payload(attribute), size);
	return true;
}

uint32_t netlink_get_u32(const struct nlattr *attribute)
{
	uint32_t value = 0;

	netlink_copy_value(attribute, &value, sizeof(value));
	return value;
}

const char *netlink_get_string(const struct nlattr *attribute)
{
	return attribute && !mnl_attr_validate(attribute, MNL_TYPE_NUL_STRING)
		       ? mnl_attr_get_str(attribute)
		       : "";
}
