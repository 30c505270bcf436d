#include "app/ethdev/health.h"

#include <errno.h>
#include <net/if.h>
#include <stdatomic.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "util/clock.h"

constexpr uint64_t MAX_POLL_PERIOD_NS = NS_PER_S;
constexpr uint64_t NO_XSTAT = UINT64_MAX;

/* The period of a reading is this multiple of its cost, since drivers busy-wait for firmware. */
enum { PERIOD_PER_COST = 50 };

/* A time span in which packets were lost. Storing end_ns publishes start_ns. */
struct loss_interval {
	_Atomic uint64_t start_ns;
	_Atomic uint64_t end_ns; /* NEVER while the loss lasts, and 0 before the first */
};

struct driver_counters {
	uint64_t missed, discarded, allocation_failures;
};

enum port_link_state { LINK_UNKNOWN, LINK_DOWN, LINK_UP };

static struct port_health {
	alignas(CACHE_LINE) _Atomic enum port_state state;
	struct loss_interval outage;	  /* the state is not PORT_RUNNING */
	struct loss_interval link_outage; /* the link has gone down */
	struct loss_interval missed;	  /* `imissed` grows, which an overflow may explain */
	struct loss_interval discarded;	  /* another drop counter grows */
	_Atomic uint64_t unreported_drops, overflow_ns;
	_Atomic uint64_t dropped, overflows;
	_Atomic enum port_link_state link;
	atomic_bool is_guest;

	/* Only for the calls that may block: */
	alignas(CACHE_LINE) char name[RTE_ETH_NAME_MAX_LEN];
	struct driver_traits traits;
	unsigned if_index;
	enum port_state logged_state;
	bool has_read_counters, has_logged_oversized;
	struct driver_counters counters;
	uint64_t oversize_xstat;
	uint64_t link_read_ns, counters_read_ns, missed_ns; /* Unix time */
	uint64_t link_due_ns, counters_due_ns;		    /* monotonic time */
} ports[RTE_MAX_ETHPORTS];

static struct health_settings settings;
static _Atomic uint16_t port_id_limit; /* above the id of every port that was ever added */
static struct loss_interval all_links_down, stall;

#define LOG_PORT(port, level, format, ...)                       \
	logger_printf(settings.logger, level, "port %s " format, \
		      (port)->name __VA_OPT__(, ) __VA_ARGS__)

/* Loss intervals */

static void begin_interval(struct loss_interval *interval, uint64_t start_ns)
{
	if (interval->end_ns == NEVER)
		return;
	interval->start_ns = start_ns;
	interval->end_ns = NEVER;
}

static void end_interval(struct loss_interval *interval)
{
	if (interval->end_ns == NEVER)
		interval->end_ns = clock_get_ns(CLOCK_REALTIME);
}

static void update_interval(struct loss_interval *interval, bool is_losing, uint64_t start_ns)
{
	if (is_losing)
		begin_interval(interval, start_ns);
	else
		end_interval(interval);
}

static void report_interval(const struct loss_interval *interval, struct trumpet_core *core,
			    uint64_t reported_ns, uint64_t now_ns)
{
	const uint64_t end_ns = interval->end_ns;

	if (end_ns <= reported_ns)
		return;

	/* A driver reveals a loss some time after it began. Its windows may still be open. */
	const uint64_t last_ns = min_u64(end_ns, now_ns);

	trumpet_core_missed(core, 0, min_u64(interval->start_ns, last_ns), last_ns);
}

static void report_port(struct port_health *port, struct trumpet_core *core, uint64_t reported_ns,
			uint64_t now_ns)
{
	const uint64_t overflow_ns = port->overflow_ns;
	const bool is_explained = overflow_ns >= port->missed.start_ns;

	if (port->unreported_drops) {
		const bool by_overflow = is_explained && port->discarded.end_ns <= reported_ns;
		const uint64_t time_ns = by_overflow && overflow_ns ? overflow_ns : now_ns;

		trumpet_core_missed(core, atomic_exchange(&port->unreported_drops, 0), time_ns,
				    time_ns);
	}
	if (!is_explained)
		report_interval(&port->missed, core, reported_ns, now_ns);
	report_interval(&port->discarded, core, reported_ns, now_ns);
	report_interval(&port->outage, core, reported_ns, now_ns);
	report_interval(&port->link_outage, core, reported_ns, now_ns);
}

void health_report_loss(struct trumpet_core *core, uint64_t *reported_ns, uint64_t now_ns)
{
	for (uint16_t id = 0, limit = port_id_limit; id < limit; id++)
		report_port(&ports[id], core, *reported_ns, now_ns);
	report_interval(&all_links_down, core, *reported_ns, now_ns);
	report_interval(&stall, core, *reported_ns, now_ns);
	*reported_ns = now_ns;
}

void health_record_overflow(uint16_t port_id, uint64_t now_ns)
{
	ports[port_id].overflow_ns = now_ns;
	ports[port_id].overflows++;
}

void health_record_stall(uint64_t since_ns)
{
	update_interval(&stall, since_ns, since_ns);
}

struct port_losses health_get_losses(uint16_t port_id)
{
	return (struct port_losses){ports[port_id].dropped, ports[port_id].overflows};
}

/* States */

enum port_state health_get_state(uint16_t port_id)
{
	return ports[port_id].state;
}

void health_set_state(uint16_t port_id, enum port_state state)
{
	struct port_health *port = &ports[port_id];
	enum port_state previous = port->state;

	do {
		if (previous == PORT_ABSENT || previous == PORT_REMOVED)
			return;
	} while (!atomic_compare_exchange_weak(&port->state, &previous, state));
	/* The interval ends in health_poll_port, so that a concurrent event cannot be lost. */
	if (state != PORT_RUNNING)
		begin_interval(&port->outage, clock_get_ns(CLOCK_REALTIME));
}

static const struct {
	enum rte_eth_event_type event;
	enum port_state state;
} transitions[] = {
	{RTE_ETH_EVENT_INTR_RESET, PORT_NEEDS_RESET},
	{RTE_ETH_EVENT_ERR_RECOVERING, PORT_RECOVERING},
	{RTE_ETH_EVENT_RECOVERY_SUCCESS, PORT_RUNNING},
	{RTE_ETH_EVENT_RECOVERY_FAILED, PORT_REMOVED},
	{RTE_ETH_EVENT_INTR_RMV, PORT_REMOVED},
};

static int on_port_event(uint16_t port_id, enum rte_eth_event_type event, void *, void *)
{
	for (size_t i = 0; i < ARRAY_SIZE(transitions); i++)
		if (transitions[i].event == event)
			health_set_state(port_id, transitions[i].state);
	return 0;
}

static void update_state(struct port_health *port)
{
	static const char *const descriptions[] = {
		[PORT_RUNNING] = "is receiving again",
		[PORT_NEEDS_RESET] = "needs a reset; windows are partial until it has restarted",
		[PORT_RECOVERING] = "is recovering from a device error; windows are partial",
		[PORT_REMOVED] = "was removed or has failed permanently",
	};
	const enum port_state state = port->state;

	update_interval(&port->outage,
			state != PORT_RUNNING &&
				!(state == PORT_REMOVED && settings.are_ports_optional),
			clock_get_ns(CLOCK_REALTIME));
	if (state == port->logged_state)
		return;
	port->logged_state = state;
	LOG_PORT(port, state == PORT_RUNNING ? TRUMPET_LOG_INFO : TRUMPET_LOG_WARNING, "%s",
		 descriptions[state]);
}

/* Links */

static void update_all_links_down(void)
{
	bool has_down = false, has_up = false;

	for (uint16_t id = 0, limit = port_id_limit; id < limit; id++) {
		const struct port_health *port = &ports[id];

		if (port->state == PORT_ABSENT || port->is_guest)
			continue;
		if (port->state == PORT_REMOVED || port->link == LINK_DOWN)
			has_down = true;
		else
			has_up = true;
	}
	update_interval(&all_links_down, has_down && !has_up, clock_get_ns(CLOCK_REALTIME));
}

static bool is_interface_running(unsigned if_index)
{
	struct ifreq request = {};
	const int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);

	if (fd < 0)
		return true;
	request.ifr_ifindex = (int)if_index;

	const bool is_running = !ioctl(fd, SIOCGIFNAME, &request) &&
				!ioctl(fd, SIOCGIFFLAGS, &request) &&
				request.ifr_flags & IFF_RUNNING;

	close(fd);
	return is_running;
}

static bool is_link_up(uint16_t port_id)
{
	const struct port_health *port = &ports[port_id];
	struct rte_eth_link link;

	if (port->traits.flags & DRIVER_KERNEL_LINK)
		return is_interface_running(port->if_index);
	return rte_eth_link_get_nowait(port_id, &link) || link.link_status == RTE_ETH_LINK_UP;
}

/* A link that has never been up, such as an unused port's, has no traffic to lose. */
static void read_link(uint16_t port_id)
{
	struct port_health *port = &ports[port_id];
	const uint64_t previous_read_ns = port->link_read_ns;
	const enum port_link_state previous = port->link;

	/* A guest's link is down while the guest is off, which loses nothing. */
	if (port->is_guest)
		return;
	port->link_read_ns = clock_get_ns(CLOCK_REALTIME);
	port->link = is_link_up(port_id) ? LINK_UP : LINK_DOWN;
	if (port->link == LINK_DOWN && previous == LINK_UP)
		begin_interval(&port->link_outage, previous_read_ns);
	if (port->link == LINK_UP || settings.are_ports_optional)
		end_interval(&port->link_outage);
	update_all_links_down();
	if (port->link == LINK_DOWN && previous != LINK_DOWN)
		LOG_PORT(port, TRUMPET_LOG_WARNING, "has no link");
	if (port->link == LINK_UP && previous == LINK_DOWN)
		LOG_PORT(port, TRUMPET_LOG_INFO, "has a link");
}

/* Counters */

/* Frames above the MTU are in `ierrors` too, but so are delivered ones with a wrong checksum. */
static uint64_t find_oversize_xstat(uint16_t port_id)
{
	static const char *const names[] = {"rx_oversize_errors", "rx_ovrsz_frames",
					    "rx_packet_too_big_discards", "rx_too_long_packets"};
	uint64_t id;

	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		if (!rte_eth_xstats_get_id_by_name(port_id, names[i], &id))
			return id;
	return NO_XSTAT;
}

/* A counter that has fallen was cleared, by a reset or by the program. */
static uint64_t advance_counter(uint64_t *counter, uint64_t value)
{
	const uint64_t increase = value >= *counter ? value - *counter : value;

	*counter = value;
	return increase;
}

static uint64_t read_oversized(uint16_t port_id)
{
	struct port_health *port = &ports[port_id];
	uint64_t value;

	if (!port->has_read_counters)
		port->oversize_xstat = find_oversize_xstat(port_id);
	port->has_read_counters = true;
	if (port->oversize_xstat == NO_XSTAT ||
	    rte_eth_xstats_get_by_id(port_id, &port->oversize_xstat, &value, 1) != 1)
		return 0;

	const uint64_t increase = advance_counter(&port->counters.discarded, value);
	uint16_t mtu;

	if (increase && !port->has_logged_oversized && !rte_eth_dev_get_mtu(port_id, &mtu)) {
		port->has_logged_oversized = true;
		LOG_PORT(port, TRUMPET_LOG_WARNING, "drops frames that exceed its MTU of %u%s", mtu,
			 settings.are_ports_optional ? "" : "; raise it with --mtu");
	}
	return increase;
}

static void read_counters(uint16_t port_id)
{
	struct port_health *port = &ports[port_id];
	const uint64_t now_ns = clock_get_ns(CLOCK_REALTIME);
	const uint64_t delay_ns = port->traits.counter_delay_ms * NS_PER_MS;
	const uint64_t since_ns = port->counters_read_ns;
	struct rte_eth_stats stats;

	if (rte_eth_stats_get(port_id, &stats))
		return;
	port->counters_read_ns = now_ns;

	const uint64_t missed = advance_counter(&port->counters.missed, stats.imissed);
	const uint64_t discarded =
		port->traits.flags & DRIVER_ERRORS_ARE_DROPS
			? advance_counter(&port->counters.discarded, stats.ierrors)
			: read_oversized(port_id);
	/* Without mbufs a driver leaves packets in a ring that then seems to be empty. */
	const bool lacked_mbufs =
		advance_counter(&port->counters.allocation_failures, stats.rx_nombuf);

	/* Each interval lasts until a reading shows that the loss has stopped. */
	if (missed) {
		port->missed_ns = now_ns;
		port->missed.start_ns = since_ns - delay_ns;
		port->missed.end_ns = NEVER;
	} else if (now_ns - port->missed_ns >= delay_ns) {
		end_interval(&port->missed);
	}
	update_interval(&port->discarded, discarded || lacked_mbufs, since_ns);
	port->dropped += missed + discarded;
	port->unreported_drops += missed + discarded;
}

/* Ports */

static void read_if_due(void (*read)(uint16_t port_id), uint16_t port_id, uint64_t *due_ns,
			enum health_poll poll)
{
	const uint64_t start_ns = clock_get_ns(CLOCK_MONOTONIC);

	if (poll != HEALTH_POLL_NOW && start_ns < *due_ns)
		return;
	read(port_id);

	const uint64_t end_ns = clock_get_ns(CLOCK_MONOTONIC);

	*due_ns = end_ns +
		  max_u64(settings.poll_period_ns,
			  min_u64((end_ns - start_ns) * PERIOD_PER_COST, MAX_POLL_PERIOD_NS));
}

/* Nothing but a reading ends these intervals, so they must not outlast the readings. */
static void end_counter_intervals(struct port_health *port)
{
	end_interval(&port->missed);
	end_interval(&port->discarded);
}

void health_poll_port(uint16_t port_id, enum health_poll poll)
{
	struct port_health *port = &ports[port_id];

	if (port->state == PORT_ABSENT)
		return;
	update_state(port);
	if (poll != HEALTH_POLL_EVENTS && port->state == PORT_RUNNING) {
		read_if_due(read_link, port_id, &port->link_due_ns, poll);
		read_if_due(read_counters, port_id, &port->counters_due_ns, poll);
	} else if (clock_get_ns(CLOCK_MONOTONIC) >= port->counters_due_ns + MAX_POLL_PERIOD_NS) {
		end_counter_intervals(port);
	}
	update_all_links_down();
}

void health_add_port(uint16_t port_id, const struct rte_eth_dev_info *info)
{
	struct port_health *port = &ports[port_id];

	driver_get_port_name(port_id, port->name);
	port->traits = driver_get_traits(info);
	port->if_index = info->if_index;
	port->has_read_counters = port->has_logged_oversized = false;
	port->counters = (struct driver_counters){};
	port->counters_read_ns = clock_get_ns(CLOCK_REALTIME);
	port->is_guest = port->traits.flags & DRIVER_GUEST;
	port->link = LINK_UNKNOWN;
	port->state = port->logged_state = PORT_RUNNING;
	port_id_limit = (uint16_t)max_u64(port_id_limit, port_id + 1);
}

void health_remove_port(uint16_t port_id)
{
	struct port_health *port = &ports[port_id];

	if (port->state == PORT_ABSENT)
		return;
	update_state(port);
	port->state = PORT_ABSENT;
	end_interval(&port->outage);
	end_interval(&port->link_outage);
	end_counter_intervals(port);
	update_all_links_down();
}

int health_init(const struct health_settings *initial_settings, struct trumpet_error *error)
{
	settings = *initial_settings;
	for (size_t i = 0; i < ARRAY_SIZE(transitions); i++)
		if (rte_eth_dev_callback_register(RTE_ETH_ALL, transitions[i].event, on_port_event,
						  NULL))
			return error_set(error, ENOMEM,
					 "DPDK has no memory for a callback on port events");
	return 0;
}
