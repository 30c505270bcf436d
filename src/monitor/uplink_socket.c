#include "monitor/uplink_socket.h"

#include <errno.h>
#include <limits.h>
#include <netdb.h>
#include <poll.h>
#include <sodium.h>
#include <stdlib.h>
#include <unistd.h>

#include "host/uplink/uplink.h"
#include "language/literal.h"
#include "monitor/machine_addresses.h"
#include "monitor/resolver.h"
#include "protocol/handshake.h"
#include "util/clock.h"

constexpr uint64_t SHUTDOWN_TIMEOUT_NS = NS_PER_S;
constexpr uint64_t ADDRESS_CHECK_INTERVAL_NS = 5 * NS_PER_MS;

/*
 * Further datagrams wait for the next run, so that a flood at this socket cannot stall gathering.
 */
enum { MAX_DATAGRAMS_PER_RUN = 256, SOCKET_BUFFER_BYTES = 1 << 20 };

/* A controller address from the options. */
struct controller_seed {
	struct endpoint address; /* has size 0 until it is known */
	char text[sizeof(struct endpoint_name) + sizeof(":65535")];
	struct resolver resolver;
	bool has_host_name, is_lookup_failing;
};

struct uplink_socket {
	struct uplink *uplink;
	int fd; /* -1 until a controller's address is known */
	sa_family_t family;
	struct controller_seed seeds[MAX_CLUSTER_MEMBERS];
	const char *seed_names[MAX_CLUSTER_MEMBERS];
	size_t seed_count;
	char host_name[MAX_HOST_NAME_BYTES + 1]; /* this host's */
	struct machine_addresses machine;
	uint64_t machine_due_ns; /* UINT64_MAX once the program has set this host's addresses */
	struct logger logger;
};

/* Opens a socket, unless the present one can reach `address`. An IPv6 socket reaches IPv4 too. */
static int ensure_socket(struct uplink_socket *sock, const struct endpoint *address,
			 struct trumpet_error *error)
{
	const int buffer_bytes = SOCKET_BUFFER_BYTES, is_ipv6_only = false;
	const sa_family_t family = address->any.sa_family;
	char text[ENDPOINT_TEXT_BYTES];

	if (sock->fd >= 0 && (sock->family == family || sock->family == AF_INET6))
		return 0;

	const int fd = socket(family, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	if (fd < 0)
		return error_set(error, errno, "cannot open a socket to the controller at %s: %m",
				 endpoint_format(&address->any, text));
	setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &buffer_bytes, sizeof(buffer_bytes));
	if (family == AF_INET6)
		setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &is_ipv6_only, sizeof(is_ipv6_only));
	if (sock->fd >= 0)
		close(sock->fd);
	sock->fd = fd;
	sock->family = family;
	return 0;
}

/* The socket is not connected: a controller with several addresses may answer from another. */
static void send_datagram(void *user, const struct uplink_destination *to, const uint8_t *datagram,
			  size_t size)
{
	struct uplink_socket *sock = user;
	struct controller_seed *seed =
		to->seed_index == NO_SEED ? NULL : &sock->seeds[to->seed_index];
	const struct endpoint *address = seed ? &seed->address : &to->address;

	/* Only a hello has no session, and the uplink sends one only while it gets no answer. */
	if (seed && seed->has_host_name && !datagram_get_session_id(datagram, size))
		resolver_request(&seed->resolver, clock_get_ns(CLOCK_MONOTONIC));
	if (address->size && !ensure_socket(sock, address, NULL) && sock->fd >= 0)
		sendto(sock->fd, datagram, size, 0, &address->any, address->size);
}

static int read_host_key(const struct trumpet_options *options, struct auth_key *key,
			 struct trumpet_error *error)
{
	char system_name[HOST_NAME_MAX + 1] = "";
	int rc;

	if (!options->key_file)
		return error_set(
			error, EINVAL,
			"a controller needs a key: give the file `key` from its state directory");
	rc = auth_key_read(options->key_file, key, error);
	if (rc < 0)
		return rc;
	gethostname(system_name, sizeof(system_name) - 1);
	return auth_key_derive(key,
			       options->name
				       ?: key->host[0] ? key->host
						       : system_name,
			       key, error);
}

/* Opens the socket if `text` has an address. A host name is only validated. */
static int parse_seed(struct uplink_socket *sock, struct controller_seed *seed, const char *text,
		      struct trumpet_error *error)
{
	struct endpoint_name *name = &seed->resolver.name;
	const int rc = endpoint_split(text, "127.0.0.1", CONTROLLER_PORT, name, error);

	if (rc)
		return rc;
	if (endpoint_resolve(name, AI_NUMERICHOST, &seed->address, NULL) == 0) {
		endpoint_format(&seed->address.any, seed->text);
		return ensure_socket(sock, &seed->address, error);
	}
	if (!endpoint_has_valid_host_name(name))
		return error_set(error, EINVAL, "'%s' is neither an address nor a host name",
				 name->host);
	seed->has_host_name = true;

	const struct endpoint_name copy = *name; /* GCC cannot prove that it is apart from `text` */

	snprintf(seed->text, sizeof(seed->text), "%s:%u", copy.host, copy.port);
	return 0;
}

static int parse_seeds(struct uplink_socket *sock, const char *list, struct trumpet_error *error)
{
	char *copy = strdup(list), *rest = copy;
	int rc = copy ? 0 : error_no_memory(error);

	while (!rc && rest) {
		if (sock->seed_count == MAX_CLUSTER_MEMBERS) {
			rc = error_set(error, EINVAL, "at most %d controllers can be given",
				       MAX_CLUSTER_MEMBERS);
			break;
		}

		struct controller_seed *seed = &sock->seeds[sock->seed_count];

		rest += strspn(rest, " ");
		sock->seed_names[sock->seed_count++] = seed->text;
		rc = parse_seed(sock, seed, strsep(&rest, ","), error);
	}
	free(copy);
	return rc;
}

/* Applies the result of a finished lookup. After a failure the last address stays in use. */
static void poll_resolver(struct uplink_socket *sock, struct controller_seed *seed)
{
	char text[ENDPOINT_TEXT_BYTES];
	struct trumpet_error error;
	struct endpoint address;
	int rc = resolver_poll(&seed->resolver, &address, &error);

	if (rc == -EAGAIN)
		return;
	if (!rc && memcmp(&address.any, &seed->address.any, address.size) != 0 &&
	    !(rc = ensure_socket(sock, &address, &error))) {
		seed->address = address;
		logger_printf(sock->logger, TRUMPET_LOG_INFO, "the controller %s resolves to %s",
			      seed->text, endpoint_format(&address.any, text));
	}
	if (rc && !seed->is_lookup_failing)
		logger_printf(sock->logger, TRUMPET_LOG_WARNING, "%s; this host keeps trying",
			      error.message);
	seed->is_lookup_failing = rc;
}

static void free_socket(struct uplink_socket *sock)
{
	uplink_free(sock->uplink);
	for (size_t i = 0; i < sock->seed_count; i++)
		resolver_free(&sock->seeds[i].resolver);
	machine_addresses_close(&sock->machine);
	if (sock->fd >= 0)
		close(sock->fd);
	free(sock);
}

int uplink_socket_open(const struct trumpet_options *options, struct host *host,
		       struct uplink_socket **opened, struct trumpet_error *error)
{
	struct uplink_socket *sock = calloc(1, sizeof(*sock));
	struct uplink_settings settings = {.send = send_datagram, .user = sock};
	struct arena arena = {0};
	struct value_set local;
	int rc;

	if (!sock)
		return error_no_memory(error);
	sock->fd = sock->machine.netlink_fd = -1;
	sock->logger = settings.logger = (struct logger){options->on_log, options->user};
	rc = parse_seeds(sock, options->controller, error);
	settings.seed_names = sock->seed_names;
	settings.seed_count = sock->seed_count;
	if (rc == 0 && options->local) {
		rc = literal_parse_prefixes(options->local, &arena, &local, error);
		settings.local = &local;
		sock->machine_due_ns = UINT64_MAX;
	}
	if (rc == 0)
		rc = read_host_key(options, &settings.key, error);
	memcpy(sock->host_name, settings.key.host, sizeof(sock->host_name));
	if (rc == 0 && !(sock->uplink = uplink_new(host, &settings)))
		rc = error_no_memory(error);
	arena_free(&arena);
	if (rc < 0)
		free_socket(sock);
	else
		*opened = sock;
	return rc;
}

int uplink_socket_read_key(const struct uplink_socket *sock, const char *path, struct auth_key *key,
			   struct trumpet_error *error)
{
	return auth_key_read(path, key, error) ?: auth_key_derive(key, sock->host_name, key, error);
}

void uplink_socket_set_key(struct uplink_socket *sock, const struct auth_key *key)
{
	uplink_set_key(sock->uplink, key);
}

int uplink_socket_get_fd(const struct uplink_socket *sock)
{
	return sock->fd;
}

int uplink_socket_set_addresses(struct uplink_socket *sock, const struct trumpet_address *addresses,
				size_t count, struct trumpet_error *error)
{
	const int rc = uplink_set_addresses(sock->uplink, addresses, count,
					    clock_get_ns(CLOCK_REALTIME), error);

	if (!rc) {
		sock->machine_due_ns = UINT64_MAX;
		machine_addresses_close(&sock->machine);
	}
	return rc;
}

static void follow_machine_addresses(struct uplink_socket *sock)
{
	const uint64_t monotonic_ns = clock_get_ns(CLOCK_MONOTONIC);

	if (monotonic_ns < sock->machine_due_ns)
		return;
	sock->machine_due_ns = monotonic_ns + ADDRESS_CHECK_INTERVAL_NS;
	if (machine_addresses_update(&sock->machine))
		uplink_set_addresses(sock->uplink, sock->machine.list.items,
				     sock->machine.list.count, clock_get_ns(CLOCK_REALTIME), NULL);
}

uint64_t uplink_socket_run(struct uplink_socket *sock)
{
	uint8_t datagram[MAX_DATAGRAM_BYTES + 1];
	ssize_t size;

	for (size_t i = 0; i < sock->seed_count; i++)
		poll_resolver(sock, &sock->seeds[i]);
	for (int i = 0; sock->fd >= 0 && i < MAX_DATAGRAMS_PER_RUN; i++) {
		size = recv(sock->fd, datagram, sizeof(datagram), 0);
		if (size < 0)
			break;
		uplink_receive(sock->uplink, datagram, size, clock_get_ns(CLOCK_REALTIME));
	}
	follow_machine_addresses(sock);
	return uplink_run(sock->uplink, clock_get_ns(CLOCK_REALTIME));
}

void uplink_socket_close(struct uplink_socket *sock)
{
	const uint64_t deadline_ns = clock_get_ns(CLOCK_MONOTONIC) + SHUTDOWN_TIMEOUT_NS;
	struct pollfd readable = {.fd = sock->fd, .events = POLLIN};

	uplink_finish(sock->uplink);
	for (;;) {
		const uint64_t wait_ns = uplink_socket_run(sock);
		if (!uplink_is_delivering(sock->uplink) ||
		    clock_get_ns(CLOCK_MONOTONIC) >= deadline_ns)
			break;
		poll(&readable, 1, (int)(wait_ns / NS_PER_MS) + 1);
	}
	free_socket(sock);
}

static int await_challenge(struct uplink_socket *sock, const struct controller_seed *seed,
			   const struct auth_key *key, uint64_t *round_trip_ns,
			   struct trumpet_error *error)
{
	enum { MAX_ATTEMPTS = 4, TIMEOUT_MS = 250 };
	struct pollfd readable = {.fd = sock->fd, .events = POLLIN};
	struct hello hello = {0};
	struct datagram datagram;

	memcpy(hello.name, key->host, sizeof(hello.name));
	randombytes_buf(hello.nonce, sizeof(hello.nonce));
	for (int attempt = 0; sock->fd >= 0 && attempt < MAX_ATTEMPTS; attempt++) {
		const uint64_t sent_ns = clock_get_ns(CLOCK_MONOTONIC);

		hello_write(&hello, key, &datagram);
		sendto(sock->fd, datagram.bytes, datagram.size, 0, &seed->address.any,
		       seed->address.size);
		poll(&readable, 1, TIMEOUT_MS);
		*round_trip_ns = clock_get_ns(CLOCK_MONOTONIC) - sent_ns;

		const ssize_t size = recv(sock->fd, datagram.bytes, sizeof(datagram.bytes), 0);
		const enum reject_reason reason =
			size < 0 ? REJECT_NONE : reject_read(datagram.bytes, size, &hello);

		/* The name is in use where this host's monitor is running. */
		if (reason == REJECT_NAME ||
		    (size > 0 && challenge_read(datagram.bytes, size, key, &hello)))
			return 0;
		if (reason)
			return error_set(error, reason == REJECT_VERSION ? EPROTO : EACCES,
					 "%s refused '%s': %s", seed->text, hello.name,
					 reject_describe(reason));
	}
	return error_set(error, ETIMEDOUT, "%s does not answer", seed->text);
}

int uplink_socket_probe(const struct trumpet_options *options, uint64_t *round_trip_ns,
			struct trumpet_error *error)
{
	struct uplink_socket sock = {.fd = -1};
	struct auth_key key;
	int rc = parse_seeds(&sock, options->controller, error)
			 ?: read_host_key(options, &key, error);

	for (struct controller_seed *seed = sock.seeds; !rc && seed < sock.seeds + sock.seed_count;
	     seed++)
		rc = endpoint_resolve(&seed->resolver.name, 0, &seed->address, error)
			     ?: ensure_socket(&sock, &seed->address, error)
			     ?: await_challenge(&sock, seed, &key, round_trip_ns, error);
	if (sock.fd >= 0)
		close(sock.fd);
	return rc;
}
