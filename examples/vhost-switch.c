/*
 * A switch between a VM's vhost-user port and an uplink, with Trumpet watching both directions.
 *
 *	cc -O2 vhost-switch.c -o vhost-switch $(pkg-config --cflags --libs trumpet libdpdk)
 *	./vhost-switch --vdev net_vhost0,iface=/run/vm.sock -a 3b:00.0 -- \
 *		'event heavy when sum(volume) > 125KB per 5tuple'
 */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include <rte_ethdev.h>
#include <trumpet/trumpet.h>

enum {
	BURST_SIZE = 32,
	RING_SIZE = 1024,
	MBUF_COUNT = 8191,
	POOL_CACHE_SIZE = 256,
	SWEEP_BUDGET_NS = 5000
};

/* Three quarters of the smallest ring in use, a virtqueue of 256. */
enum { FULL_BACKLOG = 192 };

struct switch_direction {
	uint16_t from, to;
	uint32_t flags;
	uint32_t backlog;    /* packets received since the queue was last short */
	uint64_t drained_ns; /* when the queue was last short */
};

static volatile sig_atomic_t stop_signal;

static void on_signal(int signal_number)
{
	stop_signal = signal_number;
}

static uint64_t get_time_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

/* Runs on the monitor's own thread, so printing delays no packet. */
static void on_firing(const struct trumpet_firing *firing, void *user)
{
	(void)user;
	printf("%s at %" PRIu64 " ms", firing->event, firing->start_ns / 1000000);
	for (uint32_t i = 0; i < firing->value_count; i++)
		printf(", %s = %.15g", firing->value_names[i], firing->values[i]);
	puts(firing->partial ? " (partial)" : "");
	fflush(stdout);
}

static void start_port(uint16_t port, struct rte_mempool *pool)
{
	const struct rte_eth_conf conf = {0};

	if (rte_eth_dev_configure(port, 1, 1, &conf) ||
	    rte_eth_rx_queue_setup(port, 0, RING_SIZE, rte_socket_id(), NULL, pool) ||
	    rte_eth_tx_queue_setup(port, 0, RING_SIZE, rte_socket_id(), NULL) ||
	    rte_eth_dev_start(port))
		rte_exit(EXIT_FAILURE, "port %u will not start\n", port);
	rte_eth_promiscuous_enable(port);
	rte_eth_allmulticast_enable(port);
}

/*
 * Many drivers count no drops, and reading the counters of others can block for milliseconds. A
 * long run of full bursts shows that the ring may have been full.
 */
static void report_overflow(struct trumpet_core *core, struct switch_direction *direction,
			    uint16_t count, uint64_t time_ns)
{
	direction->backlog += count;
	if (direction->backlog >= FULL_BACKLOG)
		trumpet_core_missed(core, 0, direction->drained_ns, time_ns);
	if (direction->backlog >= FULL_BACKLOG || count < BURST_SIZE / 2) {
		direction->backlog = 0;
		direction->drained_ns = time_ns;
	}
}

/* Returns whether more packets are likely to be waiting. */
static bool forward_burst(struct trumpet_core *core, struct switch_direction *direction,
			  uint64_t time_ns)
{
	struct rte_mbuf *packets[BURST_SIZE];
	const uint16_t count = rte_eth_rx_burst(direction->from, 0, packets, BURST_SIZE);

	report_overflow(core, direction, count, time_ns);
	if (!count)
		return false;
	trumpet_observe_mbufs(core, packets, NULL, count, time_ns, direction->flags);

	const uint16_t sent = rte_eth_tx_burst(direction->to, 0, packets, count);

	rte_pktmbuf_free_bulk(packets + sent, count - sent);
	return count == BURST_SIZE;
}

static void run_switch(struct trumpet_core *core, uint16_t vm, uint16_t uplink)
{
	struct switch_direction outbound = {vm, uplink, TRUMPET_SENT_HERE, 0, get_time_ns()};
	struct switch_direction inbound = {uplink, vm, 0, 0, get_time_ns()};

	fputs("switching\n", stderr);
	while (!stop_signal) {
		const uint64_t time_ns = get_time_ns();
		const bool is_vm_busy = forward_burst(core, &outbound, time_ns);
		const bool is_uplink_busy = forward_burst(core, &inbound, time_ns);

		if (!is_vm_busy && !is_uplink_busy)
			trumpet_sweep(core, time_ns, SWEEP_BUDGET_NS);
	}
}

int main(int argc, char **argv)
{
	/* Open the monitor first, or its thread would inherit the affinity that EAL sets. */
	const struct trumpet_options options = {
		.size = sizeof(options), .events = argv[argc - 1], .on_firing = on_firing};
	struct trumpet_error error = {"usage: vhost-switch EAL-ARGS -- EVENTS"};
	struct trumpet *monitor;
	struct trumpet_core *core;
	uint16_t vm;

	if (argc < 3 || trumpet_open(&options, &monitor, &error))
		rte_exit(EXIT_FAILURE, "%s\n", error.message);
	if (rte_eal_init(argc, argv) < 0 || rte_eth_dev_count_avail() != 2 ||
	    rte_eth_dev_get_port_by_name("net_vhost0", &vm))
		rte_exit(EXIT_FAILURE, "it needs two ports, of which one is net_vhost0\n");
	if (trumpet_core_open(monitor, &core, &error))
		rte_exit(EXIT_FAILURE, "%s\n", error.message);

	const uint16_t uplink = !vm;
	struct rte_mempool *pool =
		rte_pktmbuf_pool_create("packets", MBUF_COUNT, POOL_CACHE_SIZE, 0,
					RTE_MBUF_DEFAULT_BUF_SIZE, (int)rte_socket_id());

	if (!pool)
		rte_exit(EXIT_FAILURE, "no memory for packets\n");
	start_port(vm, pool);
	start_port(uplink, pool);
	signal(SIGINT, on_signal);
	signal(SIGTERM, on_signal);
	run_switch(core, vm, uplink);

	trumpet_close(monitor);
	rte_eth_dev_stop(vm);
	rte_eth_dev_stop(uplink);
	return rte_eal_cleanup();
}
