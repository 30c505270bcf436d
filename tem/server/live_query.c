#include "server/live_query.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <sodium.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "language/query.h"
#include "protocol/messages.h"
#include "server/loop.h"
#include "util/clock.h"

/* A host that takes longer to install the event is missing from its first windows. */
constexpr uint64_t INSTALL_TIMEOUT_NS = 5 * NS_PER_S;
constexpr uint64_t INSTALL_POLL_NS = NS_PER_MS;
/* How long after a capture's end a host's last packets may arrive. */
constexpr uint64_t CAPTURE_TIMEOUT_NS = 10 * NS_PER_S;

struct live_query {
	struct server *server;
	const struct live_query_options *options;
	const struct event_def *event; /* the options' event, under a unique name */
	int done_eventfd;

	/* The server's lock guards these. */
	uint64_t from_ns, until_ns; /* windows that end in (from_ns, until_ns] are delivered */
	size_t sending_host_count;  /* of a capture */
};

static void on_firing(void *user, const struct trumpet_firing *firing)
{
	const struct live_query *query = user;
	const uint64_t end_ns = firing->start_ns + query->event->every_ns;
	struct trumpet_firing renamed = *firing;

	renamed.event = query->options->event->name;
	if (end_ns > query->from_ns && end_ns <= query->until_ns)
		query->options->on_firing(query->options->user, &renamed);
}

static void on_evaluated(void *user, uint64_t end_ns)
{
	const struct live_query *query = user;

	if (query->options->on_evaluated)
		query->options->on_evaluated(query->options->user);
	if (end_ns >= query->until_ns && !query->options->on_packets)
		eventfd_write(query->done_eventfd, 1);
}

static void on_packets(void *user, const char *host, unsigned flags, uint64_t packet_count,
		       const uint8_t *vectors, size_t size)
{
	struct live_query *query = user;
	const struct live_query_options *options = query->options;

	if (!options->on_packets(options->user, host, flags, packet_count, vectors, size) ||
	    (flags & CAPTURE_LAST && !--query->sending_host_count))
		eventfd_write(query->done_eventfd, 1);
}

/* Returns whether the query, its client or the server ended within `timeout_ns`, or NEVER. */
static bool wait_for_end(const struct live_query *query, uint64_t timeout_ns)
{
	struct pollfd fds[] = {{query->options->client_fd, POLLRDHUP, 0},
			       {query->server->stop_eventfd, POLLIN, 0},
			       {query->done_eventfd, POLLIN, 0}};
	const struct timespec timeout = timespec_from_ns(timeout_ns);

	return TEMP_FAILURE_RETRY(
		ppoll(fds, ARRAY_SIZE(fds), timeout_ns == NEVER ? NULL : &timeout, NULL));
}

/* Returns false if the query ended first. */
static bool wait_for_hosts(const struct live_query *query)
{
	const uint64_t deadline_ns = clock_get_ns(CLOCK_MONOTONIC) + INSTALL_TIMEOUT_NS;

	for (;;) {
		server_lock(query->server);
		const bool is_installed =
			controller_is_installed(query->server->controller, query->event->name);
		server_unlock(query->server);

		if (is_installed || clock_get_ns(CLOCK_MONOTONIC) > deadline_ns)
			return true;
		if (wait_for_end(query, INSTALL_POLL_NS))
			return false;
	}
}

static uint64_t get_fleet_time(const struct live_query *query)
{
	return controller_get_fleet_time(query->server->controller, clock_get_ns(CLOCK_REALTIME));
}

/* Starts the query's duration, and returns the timeout for its end. The caller holds the lock. */
static uint64_t start_duration(struct live_query *query)
{
	const struct live_query_options *options = query->options;
	struct controller *controller = query->server->controller;
	const uint64_t every_ns = query->event->every_ns;
	struct controller_event_status status = {0};
	uint64_t start_ns = get_fleet_time(query);

	if (options->skips_first_window)
		query->from_ns = start_ns = next_multiple(start_ns, every_ns);
	if (options->duration_ns)
		query->until_ns = next_multiple(start_ns + options->duration_ns - 1, every_ns);
	controller_get_event_status(controller, query->event->name, &status);
	options->on_started(options->user, status.hosts_up);
	if (!options->on_packets)
		return NEVER;
	query->sending_host_count =
		controller_request_capture(controller, query->event->name, options->duration_ns);
	return query->sending_host_count ? options->duration_ns + CAPTURE_TIMEOUT_NS : 0;
}

static int install_and_wait(struct live_query *query, struct trumpet_error *error)
{
	const struct query_sink sink = {on_firing, on_evaluated, on_packets, query};
	struct server *server = query->server;

	server_lock(server);
	query->from_ns = query->options->skips_first_window ? NEVER : get_fleet_time(query);
	const int rc = controller_add_query(server->controller, query->event, &sink);
	server_unlock(server);
	if (rc)
		return error_set(error, -rc, "cannot start the query: %s", strerror(-rc));
	loop_wake();
	if (wait_for_hosts(query)) {
		server_lock(server);
		const uint64_t timeout_ns = start_duration(query);
		server_unlock(server);
		loop_wake();
		wait_for_end(query, timeout_ns);
	}
	server_lock(server);
	controller_remove_event(server->controller, query->event->name);
	server_unlock(server);
	loop_wake();
	return server->is_stopping ? error_set(error, EPIPE, "the controller on %s has stopped",
					       server->state.path)
				   : 0;
}

int live_query_run(struct server *server, const struct live_query_options *options,
		   struct trumpet_error *error)
{
	struct live_query query = {server, options, .until_ns = NEVER};
	char name[EVENT_MAX_NAME];
	uint64_t nonce;

	/* Hosts identify events by name, also across controllers, so no name may recur. */
	randombytes_buf(&nonce, sizeof(nonce));
	snprintf(name, sizeof(name), "_query_%016" PRIx64, nonce);

	int rc = event_check_live(options->event, error)
			 ?: query_rename(options->event, name, &query.event, error);

	if (rc)
		return rc;
	query.done_eventfd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (query.done_eventfd < 0) {
		rc = error_set(error, EIO, "cannot create the query's eventfd: %m");
	} else {
		rc = install_and_wait(&query, error);
		close(query.done_eventfd);
	}
	event_unref(query.event);
	return rc;
}
