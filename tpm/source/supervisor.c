#define ALLOW_EXPERIMENTAL_API /* rte_dev_event_callback_register, in DPDK 22.11 */

#include "supervisor.h"

#include <errno.h>
#include <unistd.h>

#include <rte_timer.h>

#include "app/ethdev/health.h"
#include "app/output/spool.h"
#include "eal.h"
#include "util/clock.h"
#include "util/thread.h"

constexpr uint64_t POLL_PERIOD_NS = 10 * NS_PER_MS;
constexpr uint64_t RESET_RETRY_NS = NS_PER_S;
constexpr uint64_t ERROR_LOG_PERIOD_NS = NS_PER_S;

enum { PAUSE_POLL_US = 200 };

static struct {
	struct dpdk_port *ports;
	size_t port_count;
	struct poller_shared *shared;
	pthread_t thread;
	atomic_bool is_stopping;
	bool has_lost_all_ports;
	struct logger logger; /* spooled, so that a blocked standard error cannot delay a reset */
	uint64_t error_log_due_ns;
	struct {
		uint64_t due_ns;
		struct trumpet_error error; /* of the last attempt, if that failed */
	} resets[RTE_MAX_ETHPORTS];	    /* by port id */
} supervisor;

/* vfio-pci blocks the unplugging of a device until the process has released it. */
static void on_device_event(const char *device_name, enum rte_dev_event_type event, void *)
{

	for (size_t i = 0; event == RTE_DEV_EVENT_REMOVE && i < supervisor.port_count; i++)
		if (!strcmp(supervisor.ports[i].device_name, device_name))
			health_set_state(supervisor.ports[i].id, PORT_REMOVED);
}

static void configure_detectors(struct poller_shared *shared, const struct dpdk_port *port)
{
	for (size_t i = 0; i < shared->queue_count; i++) {
		struct port_queue *queue = &shared->queues[i];

		if (queue->port != port)
			continue;
		queue->detector =
			(struct overflow_detector){.port_id = port->id, .queue_id = queue->id};
		overflow_configure(&queue->detector, port->traits, port->ring_size);
		overflow_restart(&queue->detector, clock_get_ns(CLOCK_REALTIME));
	}
}

/* Returns once no poller receives from the port or transmits on it. */
static void pause_port(struct poller_shared *shared, struct dpdk_port *port)
{
	port->is_paused = true;
	shared->generation++;
	for (size_t i = 0; i < shared->queue_count; i++) {
		const struct port_queue *queue = &shared->queues[i];

		while ((queue->port == port || queue->port == port->peer) && queue->owner)
			usleep(PAUSE_POLL_US);
	}
}

static void restart_port(struct dpdk_port *port, bool should_reset)
{
	struct trumpet_error *last_error = &supervisor.resets[port->id].error, error = {};

	/* Another request for a reset changes this state, and so is not lost. */
	health_set_state(port->id, PORT_RECOVERING);
	pause_port(supervisor.shared, port);
	if (port_restart(port, should_reset, &error)) {
		if (strcmp(error.message, last_error->message) != 0)
			logger_printf(supervisor.logger, TRUMPET_LOG_WARNING,
				      "%s; retrying every second", error.message);
		health_set_state(port->id, PORT_NEEDS_RESET);
	} else if (health_get_state(port->id) == PORT_RECOVERING) {
		configure_detectors(supervisor.shared, port);
		port->is_paused = false;
		supervisor.shared->generation++;
		health_set_state(port->id, PORT_RUNNING);
	}
	*last_error = error;
	supervisor.resets[port->id].due_ns = clock_get_ns(CLOCK_MONOTONIC) + RESET_RETRY_NS;
}

static void close_removed_port(struct dpdk_port *removed)
{
	bool is_device_in_use = false, has_pollable_port = false;

	pause_port(supervisor.shared, removed);
	port_close(removed);
	for (size_t i = 0; i < supervisor.port_count; i++) {
		const struct dpdk_port *port = &supervisor.ports[i];

		if (port->is_closed)
			continue;
		is_device_in_use |= port->info.device == removed->info.device;
		has_pollable_port |= !port->peer || !port->peer->is_closed;
	}
	if (!is_device_in_use)
		rte_dev_remove(removed->info.device);
	eal_pop_error(); /* a driver reports that its device does not answer */
	if (!has_pollable_port) {
		supervisor.has_lost_all_ports = true;
		stop_request();
	}
}

static void supervise_port(struct dpdk_port *port)
{
	/* A driver may report its own recovery while a failed restart has left the port stopped. */
	if (port->is_paused)
		health_set_state(port->id, PORT_NEEDS_RESET);

	/* Read first, so that the poll logs this state before it is acted on. */
	const enum port_state state = health_get_state(port->id);

	health_poll_port(port->id, HEALTH_POLL_IF_DUE);
	if (state == PORT_REMOVED && !port->is_closed)
		close_removed_port(port);
	else if (state == PORT_NEEDS_RESET &&
		 clock_get_ns(CLOCK_MONOTONIC) >= supervisor.resets[port->id].due_ns)
		restart_port(port, true);
}

static void log_driver_error(void)
{
	const uint64_t now_ns = clock_get_ns(CLOCK_MONOTONIC);

	if (now_ns < supervisor.error_log_due_ns)
		return;

	const struct eal_error error = eal_pop_error();

	if (!*error.message)
		return;
	logger_printf(supervisor.logger, TRUMPET_LOG_WARNING, "DPDK: %s", error.message);
	supervisor.error_log_due_ns = now_ns + ERROR_LOG_PERIOD_NS;
}

/*
 * A driver's timer runs on the lcore that started its port, so this thread becomes an lcore and
 * starts such ports again. That rules out secondary processes, so it is done only where needed.
 */
static bool adopt_timers(void)
{
	bool is_lcore = false;

	for (size_t i = 0; i < supervisor.port_count; i++) {
		struct dpdk_port *port = &supervisor.ports[i];

		if (port->traits.flags & DRIVER_NEEDS_TIMERS &&
		    (is_lcore = is_lcore || !rte_thread_register()))
			restart_port(port, false);
	}
	return is_lcore;
}

static void *run_supervisor(void *)
{

	eal_leave_polling_cpus();

	const bool has_timers = adopt_timers();

	while (!supervisor.is_stopping) {
		if (has_timers)
			rte_timer_manage();
		log_driver_error();
		for (size_t i = 0; i < supervisor.port_count; i++)
			supervise_port(&supervisor.ports[i]);
		usleep(POLL_PERIOD_NS / NS_PER_US);
	}
	for (size_t i = 0; i < supervisor.port_count; i++)
		health_poll_port(supervisor.ports[i].id, HEALTH_POLL_NOW);
	if (has_timers)
		rte_thread_unregister();
	return nullptr;
}

int supervisor_start(struct dpdk_port *ports, size_t port_count, struct poller_shared *shared,
		     struct trumpet_error *error)
{
	supervisor.ports = ports;
	supervisor.port_count = port_count;
	supervisor.shared = shared;
	const int rc =
		spool_open_logger(&supervisor.logger, error)
			?: health_init(&(struct health_settings){POLL_PERIOD_NS,
								 .logger = supervisor.logger},
				       error);

	if (rc)
		return rc;
	for (size_t i = 0; i < supervisor.port_count; i++) {
		health_add_port(supervisor.ports[i].id, &supervisor.ports[i].info);
		configure_detectors(supervisor.shared, &supervisor.ports[i]);
	}
	eal_pop_error();

	rte_dev_event_callback_register(nullptr, on_device_event, nullptr);
	return thread_start(&supervisor.thread, "trumpet-ports", run_supervisor, nullptr, error);
}

int supervisor_stop(struct trumpet_error *error)
{
	while (rte_dev_event_callback_unregister(nullptr, on_device_event, nullptr) == -EAGAIN)
		usleep(PAUSE_POLL_US);
	supervisor.is_stopping = true;
	thread_join(&supervisor.thread);
	spool_close_logger(supervisor.logger);
	supervisor.logger = (struct logger){0};
	return supervisor.has_lost_all_ports ? error_set(error, ENODEV, "no port is left to watch")
					     : 0;
}
