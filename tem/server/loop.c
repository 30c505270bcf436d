#include "server/loop.h"

#include <errno.h>
#include <event2/event.h>
#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "protocol/auth_key.h"
#include "util/clock.h"

enum {
	BATCH_SIZE = 64,
	MAX_BATCHES_PER_ITERATION = 256, /* so that a flood cannot starve evaluation */
	SOCKET_BUFFER_BYTES = 32 << 20,
};

enum { ON_DATAGRAM, ON_WAKE, ON_TIMER, ON_INTERRUPT, ON_TERMINATE, HANDLER_COUNT };

struct datagram_batch {
	struct mmsghdr headers[BATCH_SIZE];
	struct iovec iovecs[BATCH_SIZE];
	struct endpoint peers[BATCH_SIZE];
	alignas(struct cmsghdr)
		uint8_t controls[BATCH_SIZE][CMSG_SPACE(sizeof(struct in6_pktinfo))];
	/* the extra byte reveals an oversized datagram */
	uint8_t bytes[BATCH_SIZE][MAX_DATAGRAM_BYTES + 1];
};

static struct {
	struct loop_callbacks callbacks;
	int socket, wake_eventfd;
	struct event_base *base;
	struct event *handlers[HANDLER_COUNT];
	char address[ENDPOINT_TEXT_BYTES];
	struct datagram_batch in, out;
	unsigned out_count;
} loop;

static void init_header(struct datagram_batch *batch, unsigned i, socklen_t peer_size, size_t size)
{
	batch->iovecs[i] = (struct iovec){batch->bytes[i], size};
	batch->headers[i].msg_hdr = (struct msghdr){.msg_name = &batch->peers[i].any,
						    .msg_namelen = peer_size,
						    .msg_iov = &batch->iovecs[i],
						    .msg_iovlen = 1};
}

static void send_batch(void)
{
	for (unsigned index = 0; index < loop.out_count;) {
		const int sent_count =
			sendmmsg(loop.socket, &loop.out.headers[index], loop.out_count - index, 0);

		/* Skip a datagram that fails, since the protocol retransmits. */
		index += sent_count > 0 ? (unsigned)sent_count : 1;
	}
	loop.out_count = 0;
}

static void prepare_receive(struct datagram_batch *batch, unsigned i)
{
	init_header(batch, i, sizeof(batch->peers[i].v6), sizeof(batch->bytes[i]));
	batch->headers[i].msg_hdr.msg_control = batch->controls[i];
	batch->headers[i].msg_hdr.msg_controllen = sizeof(batch->controls[i]);
}

/* An IPv6 socket reports the destination of an IPv4 datagram as IPv4-mapped too. */
static struct in6_addr get_destination_address(const struct msghdr *header)
{
	const struct cmsghdr *control = CMSG_FIRSTHDR(header);
	struct in6_addr address = IN6ADDR_ANY_INIT;

	if (control && control->cmsg_level == IPPROTO_IPV6) {
		address = ((const struct in6_pktinfo *)CMSG_DATA(control))->ipi6_addr;
	} else if (control) {
		address.s6_addr32[2] = htonl(0xffff);
		address.s6_addr32[3] =
			((const struct in_pktinfo *)CMSG_DATA(control))->ipi_spec_dst.s_addr;
	}
	return address;
}

/* The interface index stays 0, so the routing table still chooses the interface. */
static void set_source_address(struct datagram_batch *batch, unsigned i,
			       const struct in6_addr *address)
{
	struct cmsghdr *control = (struct cmsghdr *)batch->controls[i];
	const struct in_pktinfo v4 = {.ipi_spec_dst.s_addr = address->s6_addr32[3]};
	const struct in6_pktinfo v6 = {.ipi6_addr = *address};
	const bool is_v6 = batch->peers[i].any.sa_family == AF_INET6;
	const size_t size = is_v6 ? sizeof(v6) : sizeof(v4);

	control->cmsg_len = CMSG_LEN(size);
	control->cmsg_level = is_v6 ? IPPROTO_IPV6 : IPPROTO_IP;
	control->cmsg_type = is_v6 ? IPV6_PKTINFO : IP_PKTINFO;
	memcpy(CMSG_DATA(control), is_v6 ? (const void *)&v6 : &v4, size);
	batch->headers[i].msg_hdr.msg_control = control;
	batch->headers[i].msg_hdr.msg_controllen = CMSG_SPACE(size);
}

void loop_send(const struct sockaddr *to, socklen_t to_size, const struct in6_addr *local_address,
	       const uint8_t *datagram, size_t size)
{
	const unsigned i = loop.out_count++;

	memcpy(&loop.out.peers[i].v6, to, to_size);
	memcpy(loop.out.bytes[i], datagram, size);
	init_header(&loop.out, i, to_size, size);
	if (!IN6_IS_ADDR_UNSPECIFIED(local_address))
		set_source_address(&loop.out, i, local_address);
	if (loop.out_count == BATCH_SIZE)
		send_batch();
}

static bool receive_batch(void)
{
	struct datagram_batch *in = &loop.in;
	const int count = recvmmsg(loop.socket, in->headers, BATCH_SIZE, 0, NULL);

	for (int i = 0; i < count; i++) {
		const struct in6_addr local_address =
			get_destination_address(&in->headers[i].msg_hdr);

		in->peers[i].size = in->headers[i].msg_hdr.msg_namelen;
		loop.callbacks.receive(loop.callbacks.user, &in->peers[i], &local_address,
				       in->bytes[i], in->headers[i].msg_len);
		prepare_receive(in, i);
	}
	return count == BATCH_SIZE;
}

static void on_iteration(evutil_socket_t fd, short, void *)
{
	eventfd_t wake_count;

	if (fd == loop.wake_eventfd)
		eventfd_read(loop.wake_eventfd, &wake_count);
	loop.callbacks.begin(loop.callbacks.user);
	for (unsigned i = 0; i < MAX_BATCHES_PER_ITERATION && receive_batch(); i++)
		;
	const uint64_t due_ns = min_u64(loop.callbacks.end(loop.callbacks.user), NS_PER_S);
	send_batch();

	const struct timespec due = timespec_from_ns(due_ns + NS_PER_US - 1);

	event_add(loop.handlers[ON_TIMER], &(struct timeval){due.tv_sec, due.tv_nsec / NS_PER_US});
}

static void on_stop_signal(evutil_socket_t, short, void *base)
{
	event_base_loopbreak(base);
}

/* Exceeding the system's limit needs CAP_NET_ADMIN. Without it, the size is that limit. */
static void set_buffer_size(int socket, int force_option, int option)
{
	const int size = SOCKET_BUFFER_BYTES;

	if (setsockopt(socket, SOL_SOCKET, force_option, &size, sizeof(size)))
		setsockopt(socket, SOL_SOCKET, option, &size, sizeof(size));
}

static int enable_packet_info(int socket, sa_family_t family)
{
	const int on = 1;

	return family == AF_INET6
		       ? setsockopt(socket, IPPROTO_IPV6, IPV6_RECVPKTINFO, &on, sizeof(on))
		       : setsockopt(socket, IPPROTO_IP, IP_PKTINFO, &on, sizeof(on));
}

static int open_socket(const char *address, struct trumpet_error *error)
{
	static const char any_address[] = "0.0.0.0";
	struct endpoint local;
	const int rc =
		endpoint_parse(address ?: any_address, any_address, CONTROLLER_PORT, &local, error);

	if (rc)
		return rc;
	endpoint_format(&local.any, loop.address);
	loop.socket = socket(local.any.sa_family, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	if (loop.socket < 0 || enable_packet_info(loop.socket, local.any.sa_family) ||
	    bind(loop.socket, &local.any, local.size) ||
	    getsockname(loop.socket, &local.any, &local.size))
		return error_set(error, EIO, "cannot listen on %s: %m", loop.address);
	endpoint_format(&local.any, loop.address);
	set_buffer_size(loop.socket, SO_RCVBUFFORCE, SO_RCVBUF);
	set_buffer_size(loop.socket, SO_SNDBUFFORCE, SO_SNDBUF);
	for (unsigned i = 0; i < BATCH_SIZE; i++)
		prepare_receive(&loop.in, i);
	return 0;
}

static bool add_handlers(void)
{
	struct event_config *config = event_config_new();

	if (!config)
		return false;
	event_config_set_flag(config,
			      EVENT_BASE_FLAG_PRECISE_TIMER | EVENT_BASE_FLAG_NO_CACHE_TIME);
	struct event_base *base = loop.base = event_base_new_with_config(config);
	event_config_free(config);
	/* readable, for the first iteration */
	loop.wake_eventfd = eventfd(1, EFD_CLOEXEC | EFD_NONBLOCK);
	if (!base || loop.wake_eventfd < 0)
		return false;

	const short flags = EV_READ | EV_PERSIST;
	loop.handlers[ON_DATAGRAM] = event_new(base, loop.socket, flags, on_iteration, NULL);
	loop.handlers[ON_WAKE] = event_new(base, loop.wake_eventfd, flags, on_iteration, NULL);
	loop.handlers[ON_TIMER] = evtimer_new(base, on_iteration, NULL);
	loop.handlers[ON_INTERRUPT] = evsignal_new(base, SIGINT, on_stop_signal, base);
	loop.handlers[ON_TERMINATE] = evsignal_new(base, SIGTERM, on_stop_signal, base);
	for (unsigned i = 0; i < HANDLER_COUNT; i++)
		if (!loop.handlers[i] || (i != ON_TIMER && event_add(loop.handlers[i], NULL)))
			return false;
	return true;
}

int loop_open(const char *address, const struct loop_callbacks *callbacks,
	      struct trumpet_error *error)
{
	const int rc = open_socket(address, error);

	loop.callbacks = *callbacks;
	return rc || add_handlers() ? rc : error_set(error, EIO, "cannot start the event loop: %m");
}

void loop_close(void)
{
	for (unsigned i = 0; i < HANDLER_COUNT && loop.handlers[i]; i++)
		event_del(loop.handlers[i]);
	if (*loop.address && loop.socket >= 0)
		close(loop.socket);
}

const char *loop_get_address(void)
{
	return loop.address;
}

void loop_run(void)
{
	event_base_dispatch(loop.base);
}

void loop_wake(void)
{
	eventfd_write(loop.wake_eventfd, 1);
}
