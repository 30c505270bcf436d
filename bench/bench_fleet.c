/*
 * Control traffic and controller CPU for the bundled alerting events on simulated hosts.
 *
 * Usage: bench_fleet [HOST_COUNT [SECONDS [EVENT_FILE_PATTERN]]]
 *
 * Each host has one address, and opens two TCP connections to each of 16 random others. It sends
 * 400 data segments a second on them with Zipf popularity, and each is acknowledged. Both ends see
 * every packet.
 */
#include <glob.h>
#include <math.h>
#include <stdio.h>

#include "input.h"
#include "language/literal.h"
#include "simulation.h"

constexpr uint64_t STEP_NS = 10 * NS_PER_MS;
constexpr uint64_t ROUND_TRIP_NS = 200 * NS_PER_US;
constexpr uint64_t WARM_UP_NS = 2 * NS_PER_S;

enum {
	CONNECTION_COUNT = 32,
	SEGMENTS_PER_STEP = 4,
	SEGMENTS_PER_CONNECTION = 200, /* on average, before a new one replaces it */
	HOSTS_PER_RACK = 40,
	PAYLOAD_BYTES = 1400,
	TCP_IP_HEADER_BYTES = 40,
	ETHERNET_HEADER_BYTES = 14,
	IP_LENGTH_OFFSET = 16,
	UDP_IP_HEADER_BYTES = 28,
	MAX_FRAMES_PER_STEP = 128,
	TCP_SYN = 0x02,
	TCP_ACK = 0x10,
};

struct connection {
	uint32_t server_index;
	uint32_t seq; /* 0 before the handshake */
	uint16_t client_port;
};

struct host_traffic {
	struct connection connections[CONNECTION_COUNT];
	uint32_t frame_count;
	struct trumpet_frame frames[MAX_FRAMES_PER_STEP];
	uint8_t bytes[MAX_FRAMES_PER_STEP][FRAME_CAPACITY];
};

static struct host_traffic *traffic;

static uint32_t get_address(uint32_t host_index)
{
	return 0x0a000001 + (host_index / HOSTS_PER_RACK << 8) + host_index % HOSTS_PER_RACK;
}

static void add_frame(struct host_traffic *host, const struct flow_key *key,
		      struct tcp_fields segment, uint64_t time_ns)
{
	const uint16_t volume = TCP_IP_HEADER_BYTES + (segment.has_payload ? PAYLOAD_BYTES : 0);

	MUST(host->frame_count < MAX_FRAMES_PER_STEP);

	uint8_t *bytes = host->bytes[host->frame_count];

	host->frames[host->frame_count++] =
		(struct trumpet_frame){.data = bytes,
				       .time_ns = time_ns,
				       .length = ETHERNET_HEADER_BYTES + volume,
				       .captured = frame_write(bytes, key, segment, FRAME_PLAIN)};
	memcpy(bytes + IP_LENGTH_OFFSET, &(uint16_t){htobe16(volume)}, sizeof(volume));
}

/* Adds a client's segment and the server's reply, or a handshake, at both hosts. */
static void add_exchange(struct simulation *sim, uint32_t client_index, uint64_t time_ns)
{
	const size_t rank = (size_t)pow(CONNECTION_COUNT + 1, simulation_draw_uniform(sim)) - 1;
	struct connection *connection = &traffic[client_index].connections[rank];
	const bool is_new =
		!connection->seq || !random_below(&sim->random_state, SEGMENTS_PER_CONNECTION);
	const uint32_t seq = is_new ? 0 : connection->seq;
	const uint32_t ends[] = {client_index, connection->server_index};

	connection->client_port += is_new * CONNECTION_COUNT;
	connection->seq = seq + (is_new ? 1 : PAYLOAD_BYTES);

	const struct flow_key request = {get_address(ends[0]), get_address(ends[1]),
					 connection->client_port, 443, .protocol = IPPROTO_TCP};
	const struct flow_key reply = {request.dst, request.src, request.dst_port, request.src_port,
				       .protocol = IPPROTO_TCP};

	for (size_t i = 0; i < ARRAY_SIZE(ends); i++) {
		add_frame(&traffic[ends[i]], &request,
			  (struct tcp_fields){seq, 1, is_new ? TCP_SYN : TCP_ACK, !is_new},
			  time_ns);
		add_frame(&traffic[ends[i]], &reply,
			  (struct tcp_fields){!is_new, connection->seq,
					      .flags = TCP_ACK | (is_new ? TCP_SYN : 0)},
			  time_ns + ROUND_TRIP_NS);
		if (is_new)
			add_frame(&traffic[ends[i]], &request,
				  (struct tcp_fields){1, 1, .flags = TCP_ACK},
				  time_ns + 2 * ROUND_TRIP_NS);
	}
}

static int compare_times(const void *a, const void *b)
{
	return COMPARE(((const struct trumpet_frame *)a)->time_ns,
		       ((const struct trumpet_frame *)b)->time_ns);
}

static void run_traffic(struct simulation *sim, uint64_t duration_ns)
{
	/* Each exchange has its own slot, so that a connection's segments stay in order. */
	const uint64_t slot_ns = STEP_NS / SEGMENTS_PER_STEP;

	for (uint64_t step = 0; step < duration_ns / STEP_NS; step++) {
		for (uint32_t i = 0; i < sim->count * SEGMENTS_PER_STEP; i++)
			add_exchange(sim, i / SEGMENTS_PER_STEP,
				     sim->now_ns + i % SEGMENTS_PER_STEP * slot_ns +
					     random_below(&sim->random_state,
							  slot_ns - 2 * ROUND_TRIP_NS));
		for (uint32_t i = 0; i < sim->count; i++) {
			struct host_traffic *host = &traffic[i];

			qsort(host->frames, host->frame_count, sizeof(*host->frames),
			      compare_times);
			trumpet_observe_frames(sim->hosts[i].core, host->frames, host->frame_count);
			host->frame_count = 0;
		}
		simulation_step(sim, STEP_NS);
	}
}

static void start_hosts(struct simulation *sim, struct arena *arena)
{
	for (uint32_t i = 0; i < sim->count; i++) {
		const uint32_t address = get_address(i);
		struct connection *connections = traffic[i].connections;
		char text[sizeof("10.255.255.255")];

		snprintf(text, sizeof(text), "10.%u.%u.%u", address >> 16 & 255, address >> 8 & 255,
			 address & 255);
		MUST(!literal_parse_prefixes(text, arena, &sim->hosts[i].owned, NULL));
		simulated_host_start(&sim->hosts[i]);
		for (uint32_t j = 0; j < CONNECTION_COUNT; j++) {
			const uint32_t peer =
				(i + 1 + random_below(&sim->random_state, sim->count - 1)) %
				sim->count;

			connections[j] =
				(struct connection){j % 2 ? connections[j - 1].server_index : peer,
						    .client_port = 32768 + j};
		}
	}
}

static void add_alerting_events(struct controller *controller, const char *pattern)
{
	glob_t paths;

	MUST(!glob(pattern, GLOB_BRACE, NULL, &paths));
	for (size_t i = 0; i < paths.gl_pathc; i++) {
		struct event_file file;

		load_events(paths.gl_pathv[i], &file);
		for (size_t j = 0; j < file.count; j++)
			MUST(!file.events[j]->when ||
			     !controller_add_event(controller, file.events[j], 0, NULL));
		event_file_free(&file);
	}
	globfree(&paths);
}

struct fleet_cost {
	uint64_t bytes, rows, cpu_ns;
};

static struct fleet_cost get_cost(const struct simulation *sim)
{
	const uint64_t *counters = controller_get_counters(sim->controller);

	return (struct fleet_cost){
		counters[CONTROLLER_BYTES_IN] + counters[CONTROLLER_BYTES_OUT] +
			UDP_IP_HEADER_BYTES * (counters[CONTROLLER_DATAGRAMS_IN] +
					       counters[CONTROLLER_DATAGRAMS_OUT]),
		counters[CONTROLLER_REPORTS], sim->receive_cpu_ns + sim->run_cpu_ns};
}

int main(int argc, char **argv)
{
	const size_t host_count = argc > 1 ? strtoul(argv[1], NULL, 10) : 200;
	const unsigned seconds = argc > 2 ? strtoul(argv[2], NULL, 10) : 10;
	struct simulation *sim = simulation_new(host_count, 1, TRAFFIC_START_NS);
	struct arena arena = {0};

	MUST(host_count > 1 && seconds && (traffic = calloc(host_count, sizeof(*traffic))));
	sim->core_memory = 4 << 20;
	simulation_start_controller(sim);
	start_hosts(sim, &arena);
	for (int step = 0; step < 10; step++)
		simulation_step(sim, 50 * NS_PER_MS);
	add_alerting_events(sim->controller, argc > 3 ? argv[3] : "events/*.events");
	run_traffic(sim, WARM_UP_NS);

	const struct fleet_cost before = get_cost(sim);

	run_traffic(sim, seconds * NS_PER_S);

	const struct fleet_cost after = get_cost(sim);

	printf("%zu hosts for %u s: %.3f MB/s of control traffic, %.0f rows a second, %.1f%% of a "
	       "core\n",
	       host_count, seconds, (double)(after.bytes - before.bytes) / seconds / 1e6,
	       (double)(after.rows - before.rows) / seconds,
	       (double)(after.cpu_ns - before.cpu_ns) / seconds / 1e7);
	simulation_free(sim);
	arena_free(&arena);
	free(traffic);
	return EXIT_SUCCESS;
}
