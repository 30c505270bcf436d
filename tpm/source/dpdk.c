/* The source for DPDK ports: assigns their queues to the lcores, and runs a poller on each. */
#include <errno.h>

#include <rte_launch.h>
#include <rte_mbuf_dyn.h>

#include "app/ethdev/health.h"
#include "eal.h"
#include "source.h"
#include "supervisor.h"
#include "util/clock.h"
#include "util/pages.h"

struct lcore_worker {
	struct poller poller;
	int rc;
	struct trumpet_error error;
};

struct dpdk_input {
	struct packet_source source;
	struct poller_shared shared;
	struct trumpet *monitor;
	struct dpdk_port ports[RTE_MAX_ETHPORTS];
	struct lcore_worker *workers; /* by rte_lcore_index, for the lcores that have queues */
	unsigned worker_count;
	atomic_uint ready_count;
};

static int pair_ports(struct dpdk_input *dpdk, struct trumpet_error *error)
{
	const size_t count = dpdk->source.port_count;

	if (count % 2)
		return error_set(error, EINVAL, "--forward needs ports in pairs, and there %s %zu",
				 count == 1 ? "is" : "are", count);
	for (size_t i = 0; i < count; i++) {
		struct dpdk_port *port = &dpdk->ports[i], *peer = &dpdk->ports[i ^ 1];

		port->peer = peer;
		if (port->queue_count > peer->info.max_tx_queues)
			return error_set(error, EINVAL,
					 "port %s has %u queues, but %s can send from only %u",
					 port->name, port->queue_count, peer->name,
					 peer->info.max_tx_queues);
	}
	return 0;
}

static int describe_ports(struct dpdk_input *dpdk, struct trumpet_error *error)
{
	const struct source_settings *settings = dpdk->shared.settings;
	bool has_guests = false, has_captures = false, has_timestamps = false;
	uint16_t id;

	RTE_ETH_FOREACH_DEV (id) {
		struct dpdk_port *port = &dpdk->ports[dpdk->source.port_count++];
		const int rc = port_describe(port, id, settings, error);

		if (rc)
			return rc;
		has_guests |= port->traits.flags & DRIVER_GUEST;
		has_captures |= port->traits.flags & DRIVER_PCAP_FILE;
		has_timestamps |= port->has_timestamps;
		dpdk->shared.queue_count += port->queue_count;
		if (settings->pace && port->traits.flags & DRIVER_PCAP_FILE &&
		    strstr(driver_get_arguments(&port->info), "infinite_rx=1"))
			return error_set(error, EINVAL, "--pace cannot play %s with infinite_rx",
					 port->name);
	}
	if (settings->pace && !has_captures)
		return error_set(error, EINVAL,
				 "--pace needs a port such as --vdev net_pcap0,rx_pcap=FILE");
	dpdk->source.undirected_port = has_guests ? NULL : dpdk->ports[0].name;
	/* In line, an ACK cannot arrive before its segment has been observed and forwarded. */
	dpdk->shared.can_pair =
		dpdk->source.port_count > 1 && !settings->forward && !has_timestamps;
	return settings->forward ? pair_ports(dpdk, error) : 0;
}

/*
 * For balance, the queues are assigned round-robin. Queue N of both ports of a forwarding pair goes
 * to one core, which then sees both directions of a connection and is the only one to use the
 * transmit queues N. For RTT samples, queue N of every port goes to one core.
 */
static int assign_queues(struct dpdk_input *dpdk, struct trumpet_error *error)
{
	struct poller_shared *shared = &dpdk->shared;
	const unsigned lcore_count = rte_lcore_count();
	unsigned first = 0;

	shared->queues = pages_map(shared->queue_count * sizeof(struct port_queue), PAGES_RESIDENT);
	if (!shared->queues)
		return error_no_memory(error);

	struct port_queue *queue = shared->queues;

	for (size_t i = 0; i < dpdk->source.port_count; i++) {
		struct dpdk_port *port = &dpdk->ports[i];

		for (uint16_t id = 0; id < port->queue_count; id++, queue++) {
			queue->port = port;
			queue->id = id;
			queue->balanced_poller = (first + id) % lcore_count;
			queue->paired_poller = id % lcore_count;
		}
		if (!port->peer || i % 2)
			first += max_u64(port->queue_count,
					 port->peer ? port->peer->queue_count : 0);
	}
	dpdk->worker_count = min_u64(first, lcore_count);
	return 0;
}

static int create_workers(struct dpdk_input *dpdk, struct trumpet_error *error)
{
	const size_t queue_count = dpdk->shared.queue_count;

	dpdk->workers = pages_map(dpdk->worker_count * sizeof(*dpdk->workers), PAGES_RESIDENT);
	if (!dpdk->workers)
		return error_no_memory(error);
	for (unsigned i = 0; i < dpdk->worker_count; i++) {
		struct poller *poller = &dpdk->workers[i].poller;

		poller->shared = &dpdk->shared;
		poller->index = i;
		poller->queues = pages_map(queue_count * sizeof(*poller->queues), PAGES_SMALL);
		poller->streams = pages_map(queue_count * sizeof(*poller->streams), PAGES_SMALL);
		if (!poller->queues || !poller->streams)
			return error_no_memory(error);
	}
	return 0;
}

static void close_dpdk(struct packet_source *source)
{
	struct dpdk_input *dpdk = (struct dpdk_input *)source;

	supervisor_stop(NULL);
	for (size_t i = 0; i < source->port_count; i++)
		port_close(&dpdk->ports[i]);
	/* The ports hold one another's packets, so all are closed first. */
	for (size_t i = 0; i < source->port_count; i++)
		rte_mempool_free(dpdk->ports[i].pool);
	rte_eal_cleanup();
}

static int open_dpdk(const struct source_settings *settings, struct packet_source **source,
		     struct trumpet_error *error)
{
	static struct dpdk_input input; /* EAL starts only once in a process */
	struct dpdk_input *dpdk = &input;
	int rc = eal_start(settings->eal_count, settings->eal_arguments, error);

	if (rc)
		return rc;
	dpdk->source.ops = &dpdk_source_ops;
	dpdk->shared.settings = settings;
	dpdk->shared.shift_seconds =
		settings->shift.is_set ? settings->shift.seconds : SHIFT_UNKNOWN;
	rc = describe_ports(dpdk, error) ?: assign_queues(dpdk, error) ?: create_workers(dpdk, error);
	for (size_t i = 0; !rc && i < dpdk->source.port_count; i++)
		rc = port_start(&dpdk->ports[i], settings->mbuf_count, error);
	if (!rc)
		rc = supervisor_start(dpdk->ports, dpdk->source.port_count, &dpdk->shared, error);
	if (rc) {
		close_dpdk(&dpdk->source);
		return rc;
	}
	/* The pcap driver has registered it by now, if any port needs it. */
	dpdk->shared.timestamp_offset =
		rte_mbuf_dynfield_lookup(RTE_MBUF_DYNFIELD_TIMESTAMP_NAME, NULL);
	*source = &dpdk->source;
	return 0;
}

static int run_lcore(void *argument)
{
	struct dpdk_input *dpdk = argument;
	const unsigned index = (unsigned)rte_lcore_index(-1);

	if (index >= dpdk->worker_count)
		return 0;

	struct lcore_worker *worker = &dpdk->workers[index];

	/* Opened here, so that the core's memory is on this processor's node. */
	worker->rc = trumpet_core_open(dpdk->monitor, &worker->poller.core, &worker->error);
	if (worker->rc) {
		stop_request();
		return 0;
	}
	if (++dpdk->ready_count == dpdk->worker_count)
		source_announce(&dpdk->source, dpdk->worker_count);
	poller_run(&worker->poller);
	if (index == 0) {
		/* So that the monitor's counters include the last drops. */
		worker->rc = supervisor_stop(&worker->error);
		health_report_loss(worker->poller.core, &worker->poller.clock.reported_ns,
				   clock_get_ns(CLOCK_REALTIME));
	}
	trumpet_core_close(worker->poller.core);
	return 0;
}

static int run_dpdk(struct packet_source *source, struct trumpet *monitor,
		    struct trumpet_error *error)
{
	struct dpdk_input *dpdk = (struct dpdk_input *)source;

	dpdk->monitor = monitor;
	rte_eal_mp_remote_launch(run_lcore, dpdk, CALL_MAIN);
	rte_eal_mp_wait_lcore();
	for (unsigned i = 0; i < dpdk->worker_count; i++) {
		const struct lcore_worker *worker = &dpdk->workers[i];

		if (worker->rc)
			return error_set(error, -worker->rc, "%s", worker->error.message);
	}
	return 0;
}

static struct source_port_stats get_port_stats(const struct packet_source *source, size_t index)
{
	const struct dpdk_input *dpdk = (const struct dpdk_input *)source;
	const struct dpdk_port *port = &dpdk->ports[index];
	const struct port_losses losses = health_get_losses(port->id);
	struct source_port_stats stats = {.dropped = losses.dropped, .overflows = losses.overflows};

	snprintf(stats.name, sizeof(stats.name), "%s", port->name);
	for (size_t i = 0; i < dpdk->shared.queue_count; i++) {
		const struct port_queue *queue = &dpdk->shared.queues[i];

		if (queue->port == port) {
			stats.received += queue->received_count;
			stats.unsent += queue->unsent_count;
		}
	}
	return stats;
}

const struct source_ops dpdk_source_ops = {open_dpdk, run_dpdk, get_port_stats, close_dpdk};
