#include "plugin/attach.h"

#include <pthread.h>

#include "plugin/bursts.h"
#include "plugin/thread_slots.h"
#include "util/counter.h"
#include "util/thread.h"

/* A port that was polled this recently is not being stopped or reconfigured. */
constexpr uint64_t RECENT_POLL_NS = 2 * NS_PER_MS;
/* A packet that arrives sooner after a request for a reset may have been waiting in the ring. */
constexpr uint64_t RESET_DRAIN_NS = 100 * NS_PER_MS;

static struct attached_port {
	/* While it is held, on_port_event keeps DPDK from freeing the port's data. */
	pthread_mutex_t lock;
	struct rx_queue *rx_queues; /* a list, from the highest queue id */
	_Atomic uint16_t rx_queue_count;
	uint16_t tx_queue_count;
	struct driver_traits traits;
	atomic_bool is_destroyed;
	bool was_started;
	uint64_t stopped_ns;	     /* when it was last seen started, if it is stopped now */
	uint64_t reset_requested_ns; /* or 0 */
} ports[RTE_MAX_ETHPORTS] = {[0 ... RTE_MAX_ETHPORTS - 1] = {.lock = PTHREAD_MUTEX_INITIALIZER}};

static int on_port_event(uint16_t port_id, enum rte_eth_event_type event, void *, void *)
{
	struct attached_port *port = &ports[port_id];

	LOCK_GUARD(&port->lock);
	port->is_destroyed = event == RTE_ETH_EVENT_DESTROY;
	if (port->is_destroyed)
		health_remove_port(port_id);
	return 0;
}

static bool is_present(uint16_t port_id)
{
	return !ports[port_id].is_destroyed && rte_eth_dev_is_valid_port(port_id);
}

static bool is_started(uint16_t port_id)
{
	return ethdev_is_queue_started(&rte_eth_fp_ops[port_id].rxq, 0);
}

/*
 * A port is valid before its probe has returned, and rte_eth_dev_info_get crashes until then. It
 * also uses registers that virtio's configuration needs. So until the port has started, only its
 * name is read.
 */
static void describe_port(uint16_t port_id)
{
	struct attached_port *port = &ports[port_id];
	char name[RTE_ETH_NAME_MAX_LEN];
	struct rte_eth_dev_info info;

	const bool has_name = !driver_get_port_name(port_id, name);

	if (has_name)
		bursts_set_name(port_id, name);
	if (is_started(port_id) && !rte_eth_dev_info_get(port_id, &info)) {
		port->traits = driver_get_traits(&info);
		port->was_started = true;
		port->stopped_ns = port->reset_requested_ns = 0;
		bursts_set_traits(port_id, port->traits);
		health_add_port(port_id, &info);
	} else if (has_name) {
		bursts_set_traits(port_id, driver_guess_traits(name));
	}
}

static bool add_rx_queue(uint16_t port_id)
{
	/* Adding a callback usually fails, so the memory for its queue is kept for the next try. */
	static struct rx_queue *queue;
	struct attached_port *port = &ports[port_id];

	if (!queue && !(queue = aligned_alloc(CACHE_LINE, sizeof(*queue))))
		return false;
	*queue = (struct rx_queue){
		.detector = {.port_id = port_id, .queue_id = port->rx_queue_count},
		.can_overflow = true,
		.next = port->rx_queues};
	overflow_restart(&queue->detector, clock_get_ns(CLOCK_REALTIME));
	if (!rte_eth_add_rx_callback(port_id, port->rx_queue_count, bursts_on_rx, queue))
		return false;
	port->rx_queues = queue;
	queue = NULL;
	return true;
}

/*
 * Adding a callback fails past the last queue, which counts the queues without a call into the
 * driver while the program may be reconfiguring it. Returns whether a new queue was already
 * started, so that packets may have been missed.
 */
static bool add_callbacks(uint16_t port_id)
{
	struct attached_port *port = &ports[port_id];
	const struct rte_eth_fp_ops *operations = &rte_eth_fp_ops[port_id];
	bool is_late = false;

	while (add_rx_queue(port_id))
		is_late |= ethdev_is_queue_started(&operations->rxq, port->rx_queue_count++);
	while (rte_eth_add_tx_callback(port_id, port->tx_queue_count, bursts_on_tx, NULL))
		is_late |= ethdev_is_queue_started(&operations->txq, port->tx_queue_count++);
	return is_late;
}

struct queue_activity {
	uint64_t polled_ns, received_ns; /* the latest of any queue */
};

static struct queue_activity get_activity(const struct attached_port *port)
{
	struct queue_activity activity = {};

	for (const struct rx_queue *queue = port->rx_queues; queue; queue = queue->next) {
		activity.polled_ns = max_u64(activity.polled_ns, counter_get(&queue->polled_ns));
		activity.received_ns =
			max_u64(activity.received_ns, counter_get(&queue->received_ns));
	}
	return activity;
}

/* No event announces that the program has restarted a port, after a reset or a new setting. */
static void detect_restart(uint16_t port_id, uint64_t previous_ns, uint64_t now_ns)
{
	struct attached_port *port = &ports[port_id];
	const bool was_started = port->was_started;

	port->was_started = is_started(port_id);
	if (was_started && !port->was_started)
		port->stopped_ns = previous_ns;

	const bool has_restarted = port->was_started && port->stopped_ns;

	if (has_restarted) {
		thread_slots_record_missed(0, port->stopped_ns);
		port->stopped_ns = 0;
	}
	if (health_get_state(port_id) != PORT_NEEDS_RESET)
		port->reset_requested_ns = 0;
	else if (!port->reset_requested_ns)
		port->reset_requested_ns = now_ns;
	if (port->reset_requested_ns &&
	    (has_restarted ||
	     get_activity(port).received_ns > port->reset_requested_ns + RESET_DRAIN_NS))
		health_set_state(port_id, PORT_RUNNING);
}

static int init_after_eal(const struct health_settings *health_settings,
			  struct trumpet_error *error)
{
	if (rte_eth_dev_callback_register(RTE_ETH_ALL, RTE_ETH_EVENT_NEW, on_port_event, NULL) ||
	    rte_eth_dev_callback_register(RTE_ETH_ALL, RTE_ETH_EVENT_DESTROY, on_port_event, NULL))
		return error_set(error, ENOMEM, "DPDK has no memory to follow its ports");
	return health_init(health_settings, error) ?: bursts_init(error);
}

int attach_to_new_queues(const struct health_settings *health_settings, struct trumpet_error *error)
{
	static bool is_initialized;
	static uint64_t last_scan_ns;
	const uint64_t now_ns = clock_get_ns(CLOCK_REALTIME), previous_ns = last_scan_ns ?: now_ns;

	/* A plugin is loaded before EAL has memory. The first port shows that it has some now. */
	for (uint16_t port = 0; !is_initialized && port < RTE_MAX_ETHPORTS; port++) {
		is_initialized = rte_eth_dev_is_valid_port(port);

		const int rc = is_initialized ? init_after_eal(health_settings, error) : 0;

		if (rc)
			return rc;
	}
	for (uint16_t id = 0; is_initialized && id < RTE_MAX_ETHPORTS; id++) {
		/* The health thread holds the lock for as long as a slow driver takes. */
		if (!is_present(id) || pthread_mutex_trylock(&ports[id].lock))
			continue;
		if (is_present(id)) {
			if (health_get_state(id) == PORT_ABSENT)
				describe_port(id);
			else
				detect_restart(id, previous_ns, now_ns);
			if (add_callbacks(id))
				thread_slots_record_missed(0, previous_ns);
		}
		pthread_mutex_unlock(&ports[id].lock);
	}
	last_scan_ns = now_ns;
	return 0;
}

/*
 * ethdev has no lock for control operations. Like DPDK's telemetry, the plugin reads a NIC's
 * counters concurrently with the program, but only while the port is being polled.
 */
static bool can_call_driver(uint16_t port_id)
{
	const struct attached_port *port = &ports[port_id];

	if (port->traits.flags & DRIVER_SOFTWARE || !is_started(port_id))
		return false;
	return sub_saturate_u64(clock_get_ns(CLOCK_REALTIME), get_activity(port).polled_ns) <
	       RECENT_POLL_NS;
}

void attach_poll_health(void)
{
	for (uint16_t id = 0; id < RTE_MAX_ETHPORTS; id++) {
		if (health_get_state(id) == PORT_ABSENT)
			continue;
		pthread_mutex_lock(&ports[id].lock);
		health_poll_port(id, can_call_driver(id) ? HEALTH_POLL_IF_DUE : HEALTH_POLL_EVENTS);
		pthread_mutex_unlock(&ports[id].lock);
	}
}

unsigned attach_count_ports(void)
{
	unsigned count = 0;

	for (uint16_t id = 0; id < RTE_MAX_ETHPORTS; id++)
		count += is_present(id) && ports[id].rx_queue_count;
	return count;
}
