/* The controller with simulated hosts: reports a second, a thousand hosts, and control traffic. */
#include <stdio.h>

#include "language/literal.h"
#include "simulation.h"

constexpr uint64_t WINDOW_NS = 10 * NS_PER_MS;

struct scenario {
	unsigned host_count, event_count;
	unsigned hosts_per_event; /* each event filters one port on adjacent hosts */
	const char *condition;
	bool is_skewed; /* an event's first host gets 40 times the bytes of the others */
	uint64_t warm_up_ns, duration_ns;
};

struct controller_cost {
	double receiving_ns, total_ns, reports, bytes, seconds;
};

static struct arena arena;

static void add_events(struct simulation *simulation, const struct scenario *scenario)
{
	struct buffer text = {0};
	struct event_file file;

	for (unsigned i = 0; i < scenario->event_count; i++) {
		const unsigned first = i * scenario->hosts_per_event % scenario->host_count,
			       last = first + scenario->hosts_per_event - 1;

		buffer_printf(
			&text,
			"event e%u where dstIP = 10.0.%u.%u..10.0.%u.%u and dstPort = %u when %s\n",
			i, first >> 8, first & 255, last >> 8, last & 255, 10000 + i,
			scenario->condition);
	}
	if (event_file_parse(text.bytes.items, text.bytes.count, "bench", &file, NULL))
		abort();
	for (size_t i = 0; i < file.count; i++)
		if (controller_add_event(simulation->controller, file.events[i], 0, NULL))
			abort();
	event_file_free(&file);
	buffer_free(&text);
}

/* Sends one packet to each host of each event. Its length represents the window's bytes. */
static void send_window(struct simulation *simulation, const struct scenario *scenario)
{
	enum { IP_LENGTH_OFFSET = 16, LOW_VOLUME = 100, HIGH_VOLUME = 4000 };

	for (unsigned i = 0; i < scenario->event_count; i++) {
		for (unsigned j = 0; j < scenario->hosts_per_event; j++) {
			const unsigned host =
				i * scenario->hosts_per_event % scenario->host_count + j;
			const struct flow_key key = {.src = 0x0b000001,
						     .dst = 0x0a000000 + host,
						     .dst_port = 10000 + i,
						     .protocol = IPPROTO_TCP};
			const unsigned max_volume =
				scenario->is_skewed && !j ? HIGH_VOLUME : LOW_VOLUME;
			const uint16_t volume = max_volume - random_below(&simulation->random_state,
									  max_volume / 2);
			uint8_t bytes[FRAME_CAPACITY];
			const struct trumpet_frame frame = {
				.data = bytes,
				.time_ns = simulation->now_ns,
				.length = 14 + volume,
				.captured =
					frame_write(bytes, &key, (struct tcp_fields){.flags = 0x10},
						    FRAME_PLAIN)};

			memcpy(bytes + IP_LENGTH_OFFSET, &(uint16_t){htobe16(volume)},
			       sizeof(volume));
			trumpet_observe_frames(simulation->hosts[host].core, &frame, 1);
		}
	}
}

static struct controller_cost get_total_cost(const struct simulation *simulation)
{
	const uint64_t *counters = controller_get_counters(simulation->controller);
	enum { HEADER_BYTES = 28 };

	return (struct controller_cost){
		(double)simulation->receive_cpu_ns,
		(double)(simulation->receive_cpu_ns + simulation->run_cpu_ns),
		(double)counters[CONTROLLER_REPORTS],
		(double)(counters[CONTROLLER_BYTES_IN] + counters[CONTROLLER_BYTES_OUT] +
			 HEADER_BYTES * (counters[CONTROLLER_DATAGRAMS_IN] +
					 counters[CONTROLLER_DATAGRAMS_OUT])),
		(double)(simulation->now_ns - TRAFFIC_START_NS) / NS_PER_S};
}

static void run_for(struct simulation *simulation, const struct scenario *scenario,
		    uint64_t duration_ns)
{
	for (uint64_t i = 0; i < duration_ns / WINDOW_NS; i++) {
		if (scenario)
			send_window(simulation, scenario);
		for (int step = 0; step < 4; step++)
			simulation_step(simulation, WINDOW_NS / 4);
	}
}

static struct controller_cost run_scenario(const struct scenario *scenario)
{
	struct simulation *simulation = simulation_new(scenario->host_count, 1, TRAFFIC_START_NS);
	char address[sizeof("10.0.4294967295.255")];

	simulation->core_memory = 4 << 20;
	simulation_start_controller(simulation);
	for (unsigned i = 0; i < scenario->host_count; i++) {
		snprintf(address, sizeof(address), "10.0.%u.%u", i >> 8, i & 255);
		if (literal_parse_prefixes(address, &arena, &simulation->hosts[i].owned, NULL))
			abort();
		simulated_host_start(&simulation->hosts[i]);
	}
	run_for(simulation, NULL, NS_PER_S / 2);
	add_events(simulation, scenario);
	run_for(simulation, scenario, scenario->warm_up_ns);

	const struct controller_cost before = get_total_cost(simulation);
	run_for(simulation, scenario, scenario->duration_ns);

	const struct controller_cost after = get_total_cost(simulation);
	simulation_free(simulation);
	return (struct controller_cost){after.receiving_ns - before.receiving_ns,
					after.total_ns - before.total_ns,
					after.reports - before.reports, after.bytes - before.bytes,
					after.seconds - before.seconds};
}

int main(void)
{
	const char *const unsplit = "sum(volume) < 10 * count()", *const split =
									  "sum(volume) > 8KB";
	const struct controller_cost rate = run_scenario(
		&(struct scenario){100, 500, 100, unsplit, false, NS_PER_S / 5, NS_PER_S / 2});

	printf("100 hosts each report 500 events in every window\n");
	printf("  %.1f million reports a second to authenticate, decode and merge; %.1f with "
	       "judging\n",
	       rate.reports / rate.receiving_ns * 1e3, rate.reports / rate.total_ns * 1e3);

	const struct controller_cost split_cost = run_scenario(
		&(struct scenario){1000, 10000, 10, split, true, 4 * NS_PER_S, NS_PER_S});
	const struct controller_cost unsplit_cost = run_scenario(
		&(struct scenario){1000, 10000, 10, unsplit, true, NS_PER_S / 5, NS_PER_S / 2});

	printf("1,000 hosts, and 10,000 events on 10 hosts each, with skewed traffic below the "
	       "thresholds\n");
	printf("  split:        %5.1f%% of a core, %6.2f MB/s of control traffic\n",
	       split_cost.total_ns / split_cost.seconds / 1e7,
	       split_cost.bytes / split_cost.seconds / 1e6);
	printf("  every window: %5.1f%% of a core, %6.2f MB/s\n",
	       unsplit_cost.total_ns / unsplit_cost.seconds / 1e7,
	       unsplit_cost.bytes / unsplit_cost.seconds / 1e6);
	arena_free(&arena);
	return EXIT_SUCCESS;
}
