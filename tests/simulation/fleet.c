/*
 * Usage: fleet HOST_COUNT SECONDS EVENTS [PREFIX CAPTURE]...
 *
 * Runs the events on a fleet in which 1% of the hosts are down and one restarts every 10 s. The
 * first hosts own the prefixes, see the captures, and stay up. The others get steady traffic that
 * fires no event, some of them enough that its absence would. Prints the incidents and the firings
 * as JSON lines, without periodic reports.
 */
#include <inttypes.h>

#include "app/output/format.h"
#include "input.h"
#include "language/literal.h"
#include "service.h"

constexpr uint64_t STEP_NS = 50 * NS_PER_MS;
constexpr uint64_t LEAD_IN_NS = 2 * NS_PER_S; /* for the hosts to join */
constexpr uint64_t RESTART_INTERVAL_NS = 10 * NS_PER_S;
constexpr uint64_t RESTART_DURATION_NS = 1050 * NS_PER_MS;
/* Another 1% of the hosts goes down before the last is forgotten. */
constexpr uint64_t OUTAGE_DURATION_NS = 300 * NS_PER_S;

enum {
	STEPS_PER_SECOND = NS_PER_S / STEP_NS,
	HOSTS_PER_RACK = 40,
	/*
	 * One busy host is alone in its /24. The others share another /24 and split its traffic
	 * equally.
	 */
	BUSY_HOST_COUNT = 5,
	BUSY_RACK_SOURCES = 28, /* each sends one packet in a step */
	BUSY_VOLUME = 56000,	/* which makes 9 Mb/s for a source, and 250 Mb/s for a rack */
	FAST_FLOW_PACKETS = 10, /* in a step, to each busy host */
	LIGHT_VOLUME = 100,
	IP_LENGTH_OFFSET = 16,
	ETHERNET_HEADER_BYTES = 14,
};

static struct event_file events;
static frame_list frames;
static struct arena arena;
static size_t first_busy_host, first_light_host;
static uint64_t report_count;

static void print_line(struct buffer *line)
{
	puts(buffer_cstr(line));
	buffer_free(line);
}

static void print_firing(const struct trumpet_firing *firing, uint64_t incident_id, bool)
{
	struct buffer line = {0};

	report_count += !incident_id;
	if (!incident_id)
		return;
	format_firing_json(&line, firing);
	print_line(&line);
}

static void print_incident(const struct trumpet_incident *incident)
{
	struct buffer line = {0};

	format_incident_json(&line, incident);
	print_line(&line);
}

/* For the hosts from `first_busy_host` on. */
static uint32_t get_address(size_t host_index)
{
	const uint32_t busy_index = host_index - first_busy_host;

	if (host_index < first_light_host)
		return busy_index ? 0x0a030100 + busy_index : 0x0a030001;
	return 0x0a020001 + (host_index / HOSTS_PER_RACK << 8) + host_index % HOSTS_PER_RACK;
}

static void observe_packet(struct simulation *sim, size_t host_index, uint32_t source,
			   uint16_t volume, uint64_t time_ns)
{
	const struct flow_key key = {0x0b000000 + source, get_address(host_index), 4000, 4000,
				     .protocol = IPPROTO_UDP};
	uint8_t bytes[FRAME_CAPACITY];
	const struct trumpet_frame frame = {
		.data = bytes,
		.time_ns = time_ns,
		.length = ETHERNET_HEADER_BYTES + volume,
		.captured = frame_write(bytes, &key, (struct tcp_fields){0}, FRAME_PLAIN)};

	memcpy(bytes + IP_LENGTH_OFFSET, &(uint16_t){htobe16(volume)}, sizeof(volume));
	if (sim->hosts[host_index].monitor)
		trumpet_observe_frames(sim->hosts[host_index].core, &frame, 1);
}

static void observe_steady_traffic(struct simulation *sim)
{
	const uint64_t now_ns = sim->now_ns;

	for (size_t host_index = first_busy_host; host_index < first_light_host; host_index++)
		for (int i = 0; i < FAST_FLOW_PACKETS; i++)
			observe_packet(sim, host_index, 0x100, LIGHT_VOLUME, now_ns);
	for (uint32_t i = 0; i < BUSY_RACK_SOURCES; i++) {
		const uint64_t time_ns = now_ns + i * STEP_NS / BUSY_RACK_SOURCES;

		observe_packet(sim, first_busy_host, i, BUSY_VOLUME, time_ns);
		observe_packet(sim, first_busy_host + 1 + i % (BUSY_HOST_COUNT - 1),
			       BUSY_RACK_SOURCES + i, BUSY_VOLUME, time_ns);
	}
	for (size_t host_index = first_light_host + now_ns / STEP_NS % STEPS_PER_SECOND;
	     host_index < sim->count; host_index += STEPS_PER_SECOND)
		observe_packet(sim, host_index, 0x10000 + host_index, LIGHT_VOLUME, now_ns);
}

/* Every other restart is of a busy host. */
static size_t choose_restarting_host(struct simulation *sim, uint64_t restart_index)
{
	if (restart_index % 2)
		return first_light_host +
		       random_below(&sim->random_state, sim->count - first_light_host);
	return first_busy_host + restart_index / 2 % BUSY_HOST_COUNT;
}

static void update_hosts(struct simulation *sim, uint64_t elapsed_ns)
{
	static size_t restarting_host;
	const uint64_t phase_ns = elapsed_ns % RESTART_INTERVAL_NS;
	const size_t light_count = sim->count - first_light_host,
		     down_count = 1 + (sim->count - 1) / 100;
	const size_t stride = light_count / down_count;

	if (!phase_ns)
		restarting_host = choose_restarting_host(sim, elapsed_ns / RESTART_INTERVAL_NS);
	else if (phase_ns != RESTART_DURATION_NS)
		return;
	for (size_t host_index = first_busy_host; host_index < sim->count; host_index++) {
		const size_t index = host_index - first_light_host;
		const bool is_down =
			(host_index == restarting_host && !phase_ns) ||
			(host_index >= first_light_host && index / stride < down_count &&
			 index % stride == elapsed_ns / OUTAGE_DURATION_NS % stride);

		if (is_down)
			simulated_host_kill(&sim->hosts[host_index]);
		else if (!sim->hosts[host_index].monitor)
			simulated_host_start(&sim->hosts[host_index]);
	}
}

static void start_hosts(struct simulation *sim, char *const *prefixes)
{
	for (size_t host_index = 0; host_index < sim->count; host_index++) {
		const uint32_t address = get_address(host_index);
		char text[sizeof("255.255.255.255")];

		snprintf(text, sizeof(text), "10.%u.%u.%u", address >> 16 & 255, address >> 8 & 255,
			 address & 255);
		MUST(!literal_parse_prefixes(host_index < first_busy_host ? prefixes[2 * host_index]
									  : text,
					     &arena, &sim->hosts[host_index].owned, NULL));
		simulated_host_start(&sim->hosts[host_index]);
	}
}

int main(int argc, char **argv)
{
	MUST(argc >= 6 && argc % 2 == 0);
	first_busy_host = (size_t)(argc - 4) / 2;
	first_light_host = first_busy_host + BUSY_HOST_COUNT;

	const size_t host_count = strtoul(argv[1], NULL, 10);
	const uint64_t duration_ns = strtoull(argv[2], NULL, 10) * NS_PER_S;
	char **paths = ARENA_NEW(&arena, char *, first_busy_host);

	MUST(paths && host_count > first_light_host);
	for (size_t host_index = 0; host_index < first_busy_host; host_index++)
		paths[host_index] = argv[5 + 2 * host_index];
	load_events(argv[3], &events);
	load_frames(paths, first_busy_host, &arena, &frames);

	struct simulation *sim = simulation_new(host_count, 1, TRAFFIC_START_NS - LEAD_IN_NS);
	struct simulated_service service = {sim, &events, print_firing,
					    .on_incident = print_incident};
	size_t next = 0;

	sim->core_memory = 4 << 20;
	service_start(&service);
	start_hosts(sim, argv + 4);
	for (; sim->now_ns < TRAFFIC_START_NS + duration_ns; service_step(&service, STEP_NS)) {
		if (sim->now_ns >= TRAFFIC_START_NS)
			update_hosts(sim, sim->now_ns - TRAFFIC_START_NS);
		observe_steady_traffic(sim);
		for (; next < frames.count &&
		       frames.items[next].frame.time_ns < sim->now_ns + STEP_NS;
		     next++)
			trumpet_observe_frames(sim->hosts[frames.items[next].host_index].core,
					       &frames.items[next].frame, 1);
	}

	const uint64_t *counters = controller_get_counters(sim->controller);

	printf("{\"reports\":%" PRIu64 ",\"control_bytes\":%" PRIu64 ",\"controller_ns\":%" PRIu64
	       "}\n",
	       report_count, counters[CONTROLLER_BYTES_IN] + counters[CONTROLLER_BYTES_OUT],
	       sim->receive_cpu_ns + sim->run_cpu_ns);
	service_finish(&service);
	simulation_free(sim);
	return EXIT_SUCCESS;
}
