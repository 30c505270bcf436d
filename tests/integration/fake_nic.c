/*
 * A test driver, for the behaviour of NICs that QEMU does not emulate.
 *
 * Debian does not ship DPDK's driver headers, so this is a library for LD_PRELOAD. It takes over
 * the net_null ports of a program, by replacing ethdev's functions and the ports' receive function.
 * Only queue 0 receives. FAKE_NIC holds `key=value` settings, which fake_nic.py describes.
 *
 * A thread reads lines of commands from a Unix socket, and answers each with a line of JSON. The
 * commands of a line are separated by semicolons, and polling threads wait until all have run.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <rte_ethdev.h>
#include <rte_kvargs.h>
#include <rte_timer.h>

#include "util/clock.h"

/* From ethdev_driver.h. */
struct rte_eth_dev *rte_eth_dev_allocated(const char *name);
int rte_eth_dev_callback_process(struct rte_eth_dev *device, enum rte_eth_event_type event,
				 void *parameter);

#define REAL(function) ((typeof(&(function)))dlsym(RTLD_NEXT, #function))

enum { MAX_PORTS = 4, MAX_RING_SIZE = 4096, MAX_RINGS = 2, MAX_FRAME_SIZE = 9216, MAX_MTU = 9000 };

static struct fake_port {
	struct rte_eth_conf conf;
	uint16_t queue_count, ring_size;
	struct rte_mempool *pool;
	struct rte_mbuf *posted[MAX_RINGS * MAX_RING_SIZE]; /* held, as a NIC would hold them */
	unsigned posted_count;

	struct fake_frame {
		uint8_t bytes[MAX_FRAME_SIZE];
		uint16_t length;
		struct fake_frame *next;
	} *ring[MAX_RING_SIZE];
	unsigned head, tail, used_descriptors;

	bool is_started, is_link_down, is_broken, is_promiscuous, is_allmulticast;
	bool has_watchdog_fired;
	unsigned failing_resets, reset_count;
	uint64_t missed, hidden_missed, errors, oversized;
	struct rte_timer watchdog;
} ports[MAX_PORTS];

static struct rte_kvargs *settings;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_running_commands, are_statistics_blocked, has_blocked_statistics;
static atomic_uint statistics_calls, statistics_calls_while_polling, polls_while_stopped;
static thread_local bool is_polling_thread;

static unsigned get_setting(const char *key, unsigned default_value)
{
	const char *text = rte_kvargs_get(settings, key);

	return text ? (unsigned)strtoul(text, nullptr, 10) : default_value;
}

static void raise_event(const struct fake_port *port, enum rte_eth_event_type event)
{
	char name[RTE_ETH_NAME_MAX_LEN];

	snprintf(name, sizeof(name), "net_null%td", port - ports);
	rte_eth_dev_callback_process(rte_eth_dev_allocated(name), event, nullptr);
}

/* The receive ring */

static uint16_t get_buffer_size(const struct fake_port *port)
{
	return rte_pktmbuf_data_room_size(port->pool) - RTE_PKTMBUF_HEADROOM;
}

static unsigned count_descriptors(const struct fake_port *port, const struct fake_frame *frame)
{
	const unsigned size = get_buffer_size(port);

	if (get_setting("fixed_chains", 0))
		return rte_align32pow2((port->conf.rxmode.mtu + size - 1) / size);
	return (frame->length + size - 1) / size;
}

static void enqueue_frame(struct fake_port *port, struct fake_frame *frame)
{
	if (!port->is_started || port->is_link_down || port->is_broken)
		return;
	if (port->used_descriptors + count_descriptors(port, frame) > port->ring_size) {
		port->hidden_missed++;
		port->missed += get_setting("late_counter", 0) ? 0 : 1;
		return;
	}
	port->used_descriptors += count_descriptors(port, frame);
	port->ring[port->tail++ % MAX_RING_SIZE] = frame;
}

static struct rte_mbuf *copy_to_mbufs(const struct fake_port *port, const struct fake_frame *frame)
{
	struct rte_mbuf *first = nullptr;

	for (unsigned offset = 0; offset < frame->length; offset += get_buffer_size(port)) {
		const uint16_t size = RTE_MIN(frame->length - offset, get_buffer_size(port));
		struct rte_mbuf *mbuf = rte_pktmbuf_alloc(port->pool);

		RTE_VERIFY(mbuf);
		memcpy(rte_pktmbuf_append(mbuf, size), frame->bytes + offset, size);
		if (first)
			rte_pktmbuf_chain(first, mbuf);
		first = first ?: mbuf;
	}
	first->port = (uint16_t)(port - ports);
	first->tso_segsz = get_setting("lro_segment_size", 0);
	first->ol_flags = first->tso_segsz ? RTE_MBUF_F_RX_LRO : 0;
	return first;
}

/* Returns NULL for any queue but the first. */
static struct fake_port *find_port(const void *queue)
{
	for (unsigned id = 0; id < MAX_PORTS; id++)
		if (ports[id].pool && rte_eth_fp_ops[id].rxq.data[0] == queue)
			return &ports[id];
	return nullptr;
}

static uint16_t receive_burst(void *queue, struct rte_mbuf **mbufs, uint16_t capacity)
{
	struct fake_port *port = find_port(queue);
	uint16_t count = 0;

	is_polling_thread = true;
	while (is_running_commands)
		usleep(50);
	pthread_mutex_lock(&lock);
	while (port && count < capacity && port->head != port->tail) {
		const struct fake_frame *frame = port->ring[port->head++ % MAX_RING_SIZE];

		port->used_descriptors -= count_descriptors(port, frame);
		mbufs[count++] = copy_to_mbufs(port, frame);
	}
	pthread_mutex_unlock(&lock);
	return count;
}

static uint16_t receive_while_stopped(void *, struct rte_mbuf **, uint16_t)
{
	polls_while_stopped++;
	return 0;
}

static typeof(rte_eth_fp_ops->rx_queue_count(nullptr)) count_waiting(void *queue)
{
	pthread_mutex_lock(&lock);

	const uint32_t count = find_port(queue) ? find_port(queue)->used_descriptors : 0;

	pthread_mutex_unlock(&lock);
	return count;
}

/* Configuration */

int rte_eth_dev_info_get(uint16_t port_id, struct rte_eth_dev_info *info)
{
	const int rc = REAL(rte_eth_dev_info_get)(port_id, info);

	info->driver_name = rte_kvargs_get(settings, "driver") ?: "net_fake";
	info->max_rx_queues = get_setting("max_queues", 1);
	info->max_mtu = MAX_MTU;
	info->rx_offload_capa |= RTE_ETH_RX_OFFLOAD_SCATTER;
	return rc;
}

int rte_eth_dev_get_mtu(uint16_t port_id, uint16_t *mtu)
{
	*mtu = ports[port_id].conf.rxmode.mtu ?: get_setting("mtu", RTE_ETHER_MTU);
	return 0;
}

int rte_eth_dev_configure(uint16_t port_id, uint16_t nb_rx_queue, uint16_t nb_tx_queue,
			  const struct rte_eth_conf *eth_conf)
{
	ports[port_id].conf = *eth_conf;
	ports[port_id].queue_count = nb_rx_queue;
	return REAL(rte_eth_dev_configure)(port_id, nb_rx_queue, nb_tx_queue,
					   &(struct rte_eth_conf){});
}

int rte_eth_rx_queue_setup(uint16_t port_id, uint16_t rx_queue_id, uint16_t nb_rx_desc,
			   unsigned socket_id, const struct rte_eth_rxconf *,
			   struct rte_mempool *mb_pool)
{
	ports[port_id].pool = mb_pool;
	ports[port_id].ring_size = RTE_MIN(nb_rx_desc ?: MAX_RING_SIZE,
					   (int)get_setting("max_ring_size", MAX_RING_SIZE));
	return REAL(rte_eth_rx_queue_setup)(port_id, rx_queue_id, nb_rx_desc, socket_id, nullptr,
					    mb_pool);
}

int rte_eth_rx_queue_info_get(uint16_t port_id, uint16_t, struct rte_eth_rxq_info *info)
{
	const struct fake_port *port = &ports[port_id];

	*info = (struct rte_eth_rxq_info){.mp = port->pool,
					  .conf.offloads = port->conf.rxmode.offloads,
					  .scattered_rx = get_setting("scattered", 0),
					  .nb_desc = port->ring_size,
					  .queue_state = RTE_ETH_QUEUE_STATE_STARTED};
	return get_setting("queue_info", 1) ? 0 : -ENOTSUP;
}

int rte_eth_promiscuous_enable(uint16_t port_id)
{
	ports[port_id].is_promiscuous = true;
	return 0;
}

int rte_eth_allmulticast_enable(uint16_t port_id)
{
	ports[port_id].is_allmulticast = true;
	return 0;
}

static void on_watchdog(struct rte_timer *, void *argument)
{
	struct fake_port *port = argument;

	pthread_mutex_lock(&lock);
	if (port->is_broken && !port->has_watchdog_fired) {
		port->has_watchdog_fired = true;
		raise_event(port, RTE_ETH_EVENT_INTR_RESET);
	}
	pthread_mutex_unlock(&lock);
}

int rte_eth_dev_start(uint16_t port_id)
{
	struct fake_port *port = &ports[port_id];
	const unsigned count = get_setting("rings", 1) * port->ring_size;

	if (rte_pktmbuf_alloc_bulk(port->pool, port->posted, count))
		return -ENOMEM;
	port->posted_count = count;

	const int rc = REAL(rte_eth_dev_start)(port_id);

	rte_eth_fp_ops[port_id].rx_pkt_burst = receive_burst;
	if (get_setting("queue_count", 1))
		rte_eth_fp_ops[port_id].rx_queue_count = count_waiting;
	if (get_setting("watchdog", 0)) {
		rte_timer_subsystem_init();
		rte_timer_init(&port->watchdog);
		rte_timer_reset(&port->watchdog, rte_get_timer_hz() / 100, PERIODICAL,
				rte_lcore_id(), on_watchdog, port);
	}
	pthread_mutex_lock(&lock);
	port->is_started = true;
	pthread_mutex_unlock(&lock);
	return rc;
}

int rte_eth_dev_stop(uint16_t port_id)
{
	struct fake_port *port = &ports[port_id];

	if (get_setting("watchdog", 0))
		rte_timer_stop_sync(&port->watchdog);
	pthread_mutex_lock(&lock);
	port->is_started = false;
	port->head = port->tail = port->used_descriptors = 0;
	pthread_mutex_unlock(&lock);
	rte_pktmbuf_free_bulk(port->posted, port->posted_count);
	port->posted_count = 0;

	const int rc = REAL(rte_eth_dev_stop)(port_id);

	rte_eth_fp_ops[port_id].rx_pkt_burst = receive_while_stopped;
	return rc;
}

int rte_eth_dev_reset(uint16_t port_id)
{
	struct fake_port *port = &ports[port_id];
	int rc = 0;

	rte_eth_dev_stop(port_id);
	usleep(20'000);
	pthread_mutex_lock(&lock);
	port->reset_count++;
	if (port->failing_resets) {
		port->failing_resets--;
		rte_log(RTE_LOG_ERR, RTE_LOGTYPE_USER1, "fake_reset(): the PF does not answer\n");
		rc = -EIO;
	} else {
		port->is_broken = port->is_promiscuous = port->is_allmulticast = false;
		port->missed = port->hidden_missed = 0;
	}
	pthread_mutex_unlock(&lock);
	return rc;
}

/* State and statistics */

int rte_eth_link_get_nowait(uint16_t port_id, struct rte_eth_link *link)
{
	pthread_mutex_lock(&lock);
	*link = (struct rte_eth_link){.link_status = !ports[port_id].is_link_down};
	pthread_mutex_unlock(&lock);
	return 0;
}

int rte_eth_stats_get(uint16_t port_id, struct rte_eth_stats *stats)
{
	const struct fake_port *port = &ports[port_id];

	statistics_calls++;
	statistics_calls_while_polling += is_polling_thread;
	for (; are_statistics_blocked; usleep(1000))
		has_blocked_statistics = true;
	pthread_mutex_lock(&lock);
	REAL(rte_eth_stats_get)(port_id, stats);
	stats->imissed = get_setting("counter", 1) ? port->missed : 0;
	stats->ierrors = port->errors + port->oversized;
	pthread_mutex_unlock(&lock);
	return 0;
}

int rte_eth_xstats_get_id_by_name(uint16_t, const char *name, uint64_t *id)
{
	*id = 0;
	return strcmp(name, "rx_oversize_errors") ? -EINVAL : 0;
}

int rte_eth_xstats_get_by_id(uint16_t port_id, const uint64_t *, uint64_t *values, unsigned)
{
	pthread_mutex_lock(&lock);
	*values = ports[port_id].oversized;
	pthread_mutex_unlock(&lock);
	return 1;
}

/* Commands: NAME PORT VALUE [FRAME] */

/* Rings point to the frame, so it is kept in a list until the process exits. */
static struct fake_frame *parse_frame(const char *hex)
{
	static struct fake_frame *frames;
	struct fake_frame *frame = calloc(1, sizeof(*frame));

	frame->next = frames;
	frames = frame;
	for (; hex[0] && hex[1] && frame->length < MAX_FRAME_SIZE; hex += 2)
		frame->bytes[frame->length++] = strtoul((char[]){hex[0], hex[1], 0}, nullptr, 16);
	return frame;
}

static void run_command(char *command)
{
	const char *name = strsep(&command, " ");
	struct fake_port *port = &ports[strtoul(strsep(&command, " "), nullptr, 10) % MAX_PORTS];
	const unsigned value = strtoul(strsep(&command, " "), nullptr, 10);

	if (!strcmp(name, "send")) {
		struct fake_frame *frame = parse_frame(command);

		for (unsigned i = 0; i < value; i++)
			enqueue_frame(port, frame);
	} else if (!strcmp(name, "sleep_ms")) {
		usleep(value * 1000);
	} else if (!strcmp(name, "publish_counter")) {
		port->missed = port->hidden_missed;
	} else if (!strcmp(name, "missed")) {
		port->missed += value;
	} else if (!strcmp(name, "checksum_errors")) {
		port->errors += value;
	} else if (!strcmp(name, "oversized")) {
		port->oversized += value;
	} else if (!strcmp(name, "link")) {
		port->is_link_down = !value;
	} else if (!strcmp(name, "broken")) {
		port->is_broken = value;
	} else if (!strcmp(name, "failing_resets")) {
		port->failing_resets = value;
	} else if (!strcmp(name, "event")) {
		raise_event(port, value);
	} else if (!strcmp(name, "block_statistics")) {
		are_statistics_blocked = value;
	} else if (!strcmp(name, "log_error")) {
		rte_log(RTE_LOG_ERR, RTE_LOGTYPE_USER1, "fake_interrupt(): error %u\n", value);
	} else {
		RTE_VERIFY(!strcmp(name, "status"));
	}
}

static void write_status(int fd, uint64_t start_ns)
{
	const struct fake_port *port = &ports[0];

	dprintf(fd,
		"{\"start_ns\":%" PRIu64 ",\"end_ns\":%" PRIu64 ",\"statistics_calls\":%u,"
		"\"statistics_calls_while_polling\":%u,\"polls_while_stopped\":%u,\"resets\":%u,"
		"\"queues\":%u,\"mtu\":%u,\"scatter\":%d,\"buffer_size\":%u,\"promiscuous\":%d,"
		"\"allmulticast\":%d,\"has_blocked_statistics\":%d}\n",
		start_ns, clock_get_ns(CLOCK_REALTIME), statistics_calls,
		statistics_calls_while_polling, polls_while_stopped, port->reset_count,
		port->queue_count, port->conf.rxmode.mtu,
		!!(port->conf.rxmode.offloads & RTE_ETH_RX_OFFLOAD_SCATTER), get_buffer_size(port),
		port->is_promiscuous, port->is_allmulticast, has_blocked_statistics);
}

static void *serve_commands(void *)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	char *line = nullptr;
	size_t size = 0;

	snprintf(address.sun_path, sizeof(address.sun_path), "%s",
		 rte_kvargs_get(settings, "socket"));
	RTE_VERIFY(fd >= 0 && !connect(fd, (struct sockaddr *)&address, sizeof(address)));

	FILE *input = fdopen(fd, "r");

	RTE_VERIFY(input);
	while (getline(&line, &size, input) > 0) {
		is_running_commands = true;
		pthread_mutex_lock(&lock);

		const uint64_t start_ns = clock_get_ns(CLOCK_REALTIME);

		for (char *rest = line; rest;)
			run_command(strsep(&rest, ";"));
		write_status(fd, start_ns);
		pthread_mutex_unlock(&lock);
		is_running_commands = false;
	}
	free(line);
	fclose(input);
	return nullptr;
}

int rte_eal_init(int argc, char **argv)
{
	pthread_t thread;

	settings = rte_kvargs_parse(getenv("FAKE_NIC"), nullptr);
	RTE_VERIFY(settings && !pthread_create(&thread, nullptr, serve_commands, nullptr));
	if (get_setting("exit_in_init", 0)) {
		/* What DPDK 25.11 does with an unknown option. */
		rte_log(RTE_LOG_ERR, RTE_LOGTYPE_EAL, "ARGPARSE: unknown argument --wrong!\n");
		exit(-EINVAL);
	}
	return REAL(rte_eal_init)(argc, argv);
}
