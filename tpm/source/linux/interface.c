/*
 * The source for Linux interfaces. It sets up the capture and its threads, and then does on the
 * calling thread the work that may block: addresses, NIC statistics and adding workers.
 */
#include <sched.h>

#include "../source.h"
#include "address_watcher.h"
#include "datapath/core.h"
#include "nic_drops.h"
#include "util/clock.h"

constexpr uint64_t ADDRESS_CHECK_INTERVAL_NS = 20 * NS_PER_MS;
constexpr uint64_t NIC_CHECK_INTERVAL_NS = 100 * NS_PER_MS;
constexpr uint64_t LOAD_CHECK_INTERVAL_NS = NS_PER_S;

enum { DEFAULT_RING_SIZE = 16 << 20, MAX_AUTOMATIC_WORKERS = 8, MAX_LOAD_PERCENT = 70 };

static const struct logger logger = {.on_log = cli_log};

struct interface_input {
	struct packet_source source; /* each --interface option is one of its ports */
	const struct source_settings *settings;
	struct pattern_counters *counters;
	struct iface_capture *capture;

	/* These exist only during run_interfaces. */
	struct worker_pool *workers;
	struct netdev_watcher *netdev_watcher;
	struct netdev_table *devices; /* this thread's copy */
	struct guest_detector *detector;
	struct address_watcher *address_watcher;
	struct ring_reader *reader;
	struct port_roles roles;
	struct nic_drops nic_drops;
	uint32_t max_worker_count;
	uint64_t load_checked_ns, cpu_time_ns;
};

static size_t get_ring_size(const struct source_settings *settings)
{
	return settings->interfaces.buffer ?: DEFAULT_RING_SIZE;
}

static void close_interfaces(struct packet_source *source)
{
	struct interface_input *input = (struct interface_input *)source;

	iface_capture_close(input->capture);
	free(input->counters);
	free(input);
}

static int open_interfaces(const struct source_settings *settings, struct packet_source **source,
			   struct trumpet_error *error)
{
	const string_list *names = &settings->interfaces.names;
	struct interface_input *input = calloc(1, sizeof(*input));

	if (!input)
		return error_no_memory(error);
	input->source =
		(struct packet_source){.ops = &interface_source_ops, .port_count = names->count};
	input->settings = settings;
	input->counters = calloc(names->count, sizeof(*input->counters));

	const int rc = input->counters ? netdev_validate_names(names, error)
						 ?: iface_capture_open(get_ring_size(settings),
								       &input->capture, error)
				       : error_no_memory(error);

	if (rc)
		close_interfaces(&input->source);
	else
		*source = &input->source;
	return rc;
}

static int update_addresses(struct interface_input *input, struct trumpet_error *error)
{
	if (netdev_watcher_update_copy(input->netdev_watcher, &input->devices))
		return error_no_memory(error);
	return input->address_watcher
		       ? address_watcher_update(input->address_watcher, input->devices, error)
		       : 0;
}

/* Doubles the workers when they are busy on average, which one large flow does not make them. */
static void check_load(struct interface_input *input, uint64_t now_ns)
{
	const uint32_t count = workers_get_count(input->workers);
	const uint64_t cpu_time_ns = ring_reader_get_cpu_time_ns(input->reader) +
				     workers_get_cpu_time_ns(input->workers);
	const bool is_busy = 100 * sub_saturate_u64(cpu_time_ns, input->cpu_time_ns) >
			     (now_ns - input->load_checked_ns) * count * MAX_LOAD_PERCENT;
	struct trumpet_error error;

	input->cpu_time_ns = cpu_time_ns;
	input->load_checked_ns = now_ns;
	if (!is_busy || 2 * count > input->max_worker_count)
		return;
	if (workers_grow(input->workers, 2 * count, &error)) {
		logger_printf(logger, TRUMPET_LOG_WARNING, "cannot add a thread: %s",
			      error.message);
		input->max_worker_count = 0;
	} else {
		logger_printf(logger, TRUMPET_LOG_INFO,
			      "measuring on %u threads, to keep up with the traffic", 2 * count);
	}
}

static uint32_t count_usable_processors(void)
{
	cpu_set_t processors;

	return sched_getaffinity(0, sizeof(processors), &processors)
		       ? UINT32_MAX
		       : (uint32_t)CPU_COUNT(&processors);
}

/* If this host derives its addresses, this also gives the monitor the first list of them. */
static int open_watchers(struct interface_input *input, struct trumpet *monitor,
			 struct trumpet_error *error)
{
	const bool is_promiscuous = !input->settings->no_promiscuous;
	/* The flag is set with a controller and without --local. */
	const bool derives_ownership =
		workers_get_first_core(input->workers)->shared.learns_sources;

	if (derives_ownership && !(input->detector = guest_detector_create()))
		return error_no_memory(error);

	const struct netdev_watcher_settings links = {&input->settings->interfaces.names,
						      input->capture, logger, is_promiscuous,
						      derives_ownership};
	const struct address_watcher_settings addresses = {monitor, input->detector, &input->roles,
							   logger, is_promiscuous};
	int rc = netdev_watcher_open(&links, &input->netdev_watcher, error);

	if (!rc && derives_ownership)
		rc = address_watcher_open(&addresses, &input->address_watcher, error);
	return rc ?: update_addresses(input, error);
}

static int start_threads(struct interface_input *input, struct trumpet *monitor,
			 struct trumpet_error *error)
{
	const uint32_t thread_count = input->settings->interfaces.thread_count;
	const int rc = workers_create(monitor, thread_count ?: 1, &input->workers, error)
			       ?: open_watchers(input, monitor, error);
	const struct ring_reader_settings settings = {.capture = input->capture,
						      .watcher = input->netdev_watcher,
						      .workers = input->workers,
						      .counters = input->counters,
						      .ring_size = get_ring_size(input->settings),
						      .detector = input->detector,
						      .roles = &input->roles};

	input->max_worker_count =
		thread_count ?: min_u64(count_usable_processors(), MAX_AUTOMATIC_WORKERS);
	return rc ?: ring_reader_start(&settings, &input->reader, error);
}

static int maintain_until_stopped(struct interface_input *input, struct trumpet_error *error)
{
	int rc = 0;

	input->load_checked_ns = clock_get_ns(CLOCK_MONOTONIC);
	while (!stop_is_requested() && !(rc = update_addresses(input, error))) {
		const uint64_t now_ns = clock_get_ns(CLOCK_MONOTONIC);

		if (now_ns >= input->nic_drops.checked_ns + NIC_CHECK_INTERVAL_NS)
			nic_drops_check(&input->nic_drops, input->devices, input->counters,
					input->reader);
		if (now_ns >= input->load_checked_ns + LOAD_CHECK_INTERVAL_NS)
			check_load(input, now_ns);
		if (input->detector)
			guest_detector_wait(input->detector, now_ns + ADDRESS_CHECK_INTERVAL_NS);
		else
			nanosleep(&(struct timespec){.tv_nsec = NIC_CHECK_INTERVAL_NS}, NULL);
	}
	nic_drops_check(&input->nic_drops, input->devices, input->counters, input->reader);
	return rc;
}

static int run_interfaces(struct packet_source *source, struct trumpet *monitor,
			  struct trumpet_error *error)
{
	struct interface_input *input = (struct interface_input *)source;
	int rc = start_threads(input, monitor, error);

	if (!rc) {
		source_announce(source, workers_get_count(input->workers));
		rc = maintain_until_stopped(input, error);

		const int stop_rc = ring_reader_stop(input->reader, rc ? NULL : error);

		rc = rc ?: stop_rc;
	}
	workers_destroy(input->workers);
	address_watcher_close(input->address_watcher);
	netdev_watcher_close(input->netdev_watcher);
	nic_drops_free(&input->nic_drops);
	guest_detector_destroy(input->detector);
	free(input->devices);
	return rc;
}

static struct source_port_stats get_port_stats(const struct packet_source *source, size_t index)
{
	const struct interface_input *input = (const struct interface_input *)source;
	struct source_port_stats port = {.received = input->counters[index].received_count,
					 .dropped = input->counters[index].dropped_count};

	snprintf(port.name, sizeof(port.name), "%s",
		 input->settings->interfaces.names.items[index]);
	return port;
}

const struct source_ops interface_source_ops = {.open = open_interfaces,
						.run = run_interfaces,
						.get_port_stats = get_port_stats,
						.close = close_interfaces};
