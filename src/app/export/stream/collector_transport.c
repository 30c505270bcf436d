/*
 * An IPFIX collector, over a non-blocking socket. Messages wait in a queue until the socket takes
 * them. A TCP connection that fails is opened again, as a new transport session: it starts with the
 * templates, and with sequence number 0 (RFC 7011, section 10.4).
 */
#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "app/export/stream/transport.h"
#include "packet/packet.h"
#include "util/clock.h"

constexpr uint64_t RECONNECT_INTERVAL_NS = NS_PER_S;
constexpr uint64_t CONNECT_TIMEOUT_NS = 5 * NS_PER_S;

enum { SEQUENCE_OFFSET = 8 }; /* in a message's header */
enum { POLL_TIMEOUT_MS = 100 };
/* UDP has no flow control, so a replay would overflow the collector's socket without this. */
enum { REPLAY_DATAGRAMS_PER_PAUSE = 8, REPLAY_PAUSE_US = 1000 };

/* Precedes each message in the queue. */
struct queued_header {
	uint32_t size, record_count;
};

struct collector_transport {
	struct transport base;
	struct endpoint endpoint;
	int fd;		     /* -1 between TCP connections */
	uint64_t connect_ns; /* monotonic time of the last attempt */
	uint64_t message_count;
	uint32_t last_record_count;

	struct buffer queue;
	size_t first_offset; /* of the first message in `queue` */
	size_t sent_size;    /* of that message */

	/* For TCP */
	struct buffer templates; /* the first message */
	size_t sent_template_size;
	uint32_t first_sequence; /* of this session, as the encoder counts */
	bool has_first_sequence;
};

static bool is_tcp(const struct collector_transport *collector)
{
	return collector->base.target->scheme == SCHEME_TCP;
}

static int open_socket(struct collector_transport *collector)
{
	const int type = is_tcp(collector) ? SOCK_STREAM : SOCK_DGRAM;

	collector->connect_ns = clock_get_ns(CLOCK_MONOTONIC);
	collector->sent_size = collector->sent_template_size = 0;
	collector->has_first_sequence = false;
	collector->fd =
		socket(collector->endpoint.any.sa_family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	if (collector->fd >= 0 &&
	    (!connect(collector->fd, &collector->endpoint.any, collector->endpoint.size) ||
	     errno == EINPROGRESS))
		return 0;
	return errno;
}

static void close_socket(struct collector_transport *collector)
{
	if (collector->fd >= 0)
		close(collector->fd);
	collector->fd = -1;
}

static void report_error(struct collector_transport *collector, int code)
{
	if (collector->base.owner->is_replay)
		transport_fail(&collector->base, code == EPIPE ? ECONNRESET : code, "%s",
			       strerror(code));
	else
		transport_warn(&collector->base, "%s", strerror(code));
}

/* Returns 0 if the TCP connection may be used, EAGAIN before the next attempt, or its error. */
static int check_connection(struct collector_transport *collector)
{
	const uint64_t age_ns = clock_get_ns(CLOCK_MONOTONIC) - collector->connect_ns;
	char byte;

	if (collector->fd < 0)
		return age_ns < RECONNECT_INTERVAL_NS ? EAGAIN : open_socket(collector);
	if (!collector->sent_template_size && age_ns > CONNECT_TIMEOUT_NS &&
	    poll(&(struct pollfd){collector->fd, POLLOUT, 0}, 1, 0) == 0)
		return ETIMEDOUT;
	/* A send would still succeed, and be lost, on a connection that the collector has closed.
	 */
	const ssize_t size = recv(collector->fd, &byte, sizeof(byte), 0);

	return !size ? ECONNRESET : size < 0 && errno != EAGAIN ? errno : 0;
}

/* Sends `bytes` from *offset on, and advances that. Returns 0 at their end, or an errno. */
static int send_bytes(int fd, const char *bytes, size_t size, size_t *offset)
{
	while (*offset < size) {
		const ssize_t sent_size = send(fd, bytes + *offset, size - *offset, MSG_NOSIGNAL);

		if (sent_size < 0)
			return errno;
		*offset += sent_size;
	}
	return 0;
}

static int send_over_tcp(struct collector_transport *collector, char *message, size_t size)
{
	const uint32_t sequence = load_be32(message + SEQUENCE_OFFSET);

	if (!collector->has_first_sequence)
		collector->first_sequence = sequence;
	collector->has_first_sequence = true;
	memcpy(message + SEQUENCE_OFFSET,
	       &(uint32_t){htobe32(sequence - collector->first_sequence)}, sizeof(sequence));

	const int code =
		send_bytes(collector->fd, collector->templates.bytes.items,
			   collector->templates.bytes.count, &collector->sent_template_size)
			?: send_bytes(collector->fd, message, size, &collector->sent_size);

	memcpy(message + SEQUENCE_OFFSET, &(uint32_t){htobe32(sequence)}, sizeof(sequence));
	return code;
}

/* Returns 0 or EAGAIN. A datagram that fails is lost. */
static int send_over_udp(struct collector_transport *collector, const char *message,
			 struct queued_header header)
{
	const int code = send_bytes(collector->fd, message, header.size, &(size_t){0});

	if (code == EAGAIN)
		return code;
	if (code) {
		/* ECONNREFUSED is the answer to the previous datagram. */
		collector->base.lost_count +=
			header.record_count +
			(code == ECONNREFUSED ? collector->last_record_count : 0);
		collector->base.needs_templates = true;
		report_error(collector, code);
	}
	collector->last_record_count = code ? 0 : header.record_count;
	if (collector->base.owner->is_replay &&
	    (collector->message_count + 1) % REPLAY_DATAGRAMS_PER_PAUSE == 0)
		usleep(REPLAY_PAUSE_US);
	return 0;
}

static struct queued_header get_first_header(const struct collector_transport *collector)
{
	struct queued_header header;

	memcpy(&header, collector->queue.bytes.items + collector->first_offset, sizeof(header));
	return header;
}

static size_t get_queued_size(const struct collector_transport *collector)
{
	return collector->queue.bytes.count - collector->first_offset;
}

static void send_queue(struct transport *transport)
{
	struct collector_transport *collector = (struct collector_transport *)transport;
	int code =
		is_tcp(collector) && get_queued_size(collector) ? check_connection(collector) : 0;

	while (!code && !transport->rc && get_queued_size(collector)) {
		const struct queued_header header = get_first_header(collector);
		char *message =
			collector->queue.bytes.items + collector->first_offset + sizeof(header);

		code = is_tcp(collector) ? send_over_tcp(collector, message, header.size)
					 : send_over_udp(collector, message, header);
		if (code)
			break;
		collector->first_offset += sizeof(header) + header.size;
		collector->sent_size = 0;
		collector->message_count++;
	}
	if (code && code != EAGAIN) {
		close_socket(collector);
		report_error(collector, code);
	}
	if (collector->first_offset > get_queued_size(collector)) {
		memmove(collector->queue.bytes.items,
			collector->queue.bytes.items + collector->first_offset,
			get_queued_size(collector));
		collector->queue.bytes.count -= collector->first_offset;
		collector->first_offset = 0;
	}
}

/* Blocks until the queue is empty, or no message has been sent for `timeout_ns`. */
static void drain_queue(struct collector_transport *collector, uint64_t timeout_ns)
{
	uint64_t progress_ns = clock_get_ns(CLOCK_MONOTONIC);

	for (send_queue(&collector->base); get_queued_size(collector) && !collector->base.rc;) {
		const uint64_t message_count = collector->message_count;

		poll(&(struct pollfd){collector->fd, POLLOUT, 0}, 1, POLL_TIMEOUT_MS);
		send_queue(&collector->base);
		if (collector->message_count != message_count)
			progress_ns = clock_get_ns(CLOCK_MONOTONIC);
		else if (clock_get_ns(CLOCK_MONOTONIC) - progress_ns > timeout_ns)
			return report_error(collector, ETIMEDOUT);
	}
}

static bool send_message(struct transport *transport, const struct export_message *message)
{
	struct collector_transport *collector = (struct collector_transport *)transport;
	const struct buffer *value = message->value;
	const struct queued_header header = {(uint32_t)value->bytes.count, message->record_count};

	if (is_tcp(collector) && !collector->templates.bytes.count) {
		buffer_append(&collector->templates, value->bytes.items, header.size);
		return !collector->templates.failed;
	}
	if (get_queued_size(collector) + header.size > transport_get_queue_size(transport) ||
	    !buffer_reserve(&collector->queue, sizeof(header) + header.size))
		return false;
	buffer_append(&collector->queue, &header, sizeof(header));
	buffer_append(&collector->queue, value->bytes.items, header.size);
	if (transport->owner->is_replay)
		drain_queue(collector, REPLAY_TIMEOUT_NS);
	else
		send_queue(transport);
	return true;
}

static void close_collector(struct transport *transport)
{
	struct collector_transport *collector = (struct collector_transport *)transport;

	drain_queue(collector, CLOSE_TIMEOUT_NS);
	while (get_queued_size(collector)) {
		const struct queued_header header = get_first_header(collector);

		transport->lost_count += header.record_count;
		collector->first_offset += sizeof(header) + header.size;
	}
	close_socket(collector);
	buffer_free(&collector->queue);
	buffer_free(&collector->templates);
}

int collector_transport_open(const struct transport *base, struct transport **opened,
			     struct trumpet_error *error)
{
	static const struct transport_ops ops = {send_message, send_queue, close_collector};
	struct collector_transport *collector = malloc(sizeof(*collector));

	if (!collector)
		return error_no_memory(error);
	*collector = (struct collector_transport){*base, .fd = -1};
	collector->base.ops = &ops;

	int rc = endpoint_parse(base->target->address, NULL, IPFIX_PORT, &collector->endpoint,
				error);

	/* TCP connects when it has a message, and again after each failure. */
	if (!rc && !is_tcp(collector) && open_socket(collector))
		rc = error_set(error, EIO, "%m");
	if (!rc) {
		*opened = &collector->base;
		return 0;
	}
	close_socket(collector);
	free(collector);
	return rc;
}
