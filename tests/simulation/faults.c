/*
 * Usage: faults INSTANCE_COUNT FIRST_SEED LAST_SEED EVENTS ADDRESSES CAPTURE...
 *
 * For each seed, replays each capture through its own host, under a schedule of faults drawn from
 * the seed. Each line of ADDRESSES gives a host an IPv4 address for an interval: HOST_INDEX KIND
 * FROM_NS UNTIL_NS ADDRESS, where KIND is a trumpet_address_kind. Prints the schedule, and then the
 * controller's firings, incidents and evaluated windows, as JSON lines. With an INSTANCE_COUNT
 * other than 0 the controller is a cluster, and the output is what it commits.
 */
#include <arpa/inet.h>
#include <inttypes.h>
#include <stdio.h>

#include "app/output/format.h"
#include "cluster.h"
#include "datapath/core.h"
#include "input.h"
#include "language/literal.h"
#include "service.h"

constexpr uint64_t STEP_NS = NS_PER_MS;
constexpr uint64_t LEAD_IN_NS = 700 * NS_PER_MS; /* for the hosts to join before the first packet */
constexpr uint64_t RECOVERY_NS = 2500 * NS_PER_MS; /* at the end of the traffic, with no fault */
constexpr uint64_t DEADLINE_NS = 400 * NS_PER_MS;
constexpr uint64_t LEASE_NS = 200 * NS_PER_MS;

enum { MAX_HOSTS = 8, MAX_FAULTS = 5 };

enum fault_kind {
	HOST_KILLED,
	HOST_STALLED,
	HOST_DISCONNECTED,
	HOST_CLOCK_STEPPED,
	HOST_DROPS,
	CONTROLLER_KILLED,
	CONTROLLER_STOPPED,
	CONTROLLER_STALLED,
	CONTROLLER_CLOCK_STEPPED,
	/* A host whose addresses match no packet joins, is killed and is forgotten. */
	EXTRA_HOST_JOINS,
	/* Only a cluster has these. */
	CONTROLLER_PARTITIONED,
	DATABASE_AWAY,
	FAULT_KIND_COUNT,
};

static const char *const fault_names[FAULT_KIND_COUNT] = {
	"host_killed",
	"host_stalled",
	"host_cut_off",
	"host_clock_stepped",
	"host_drops",
	"controller_killed",
	"controller_stopped",
	"controller_stalled",
	"controller_clock_stepped",
	"extra_host_joins",
	"controller_partitioned",
	"database_away",
};

struct fault {
	enum fault_kind kind;
	uint32_t host_index; /* or that of a cluster's instance */
	uint64_t from_ns, until_ns;
	int64_t step_ns;
};

struct fault_schedule {
	struct link_faults link_faults;
	size_t fault_count;
	struct fault faults[MAX_FAULTS];
};

struct address_lease {
	uint32_t host_index;
	uint64_t from_ns, until_ns;
	struct trumpet_address address;
};

static struct event_file events;
static frame_list frames;
static VECTOR(struct address_lease) leases;
static struct arena arena;
static struct value_set extra_host_addresses;
static size_t host_count, instance_count;
static struct simulated_cluster cluster;
static struct buffer out;

/* Output */

static void print_firing(const struct trumpet_firing *firing, uint64_t incident_id, bool is_late)
{
	buffer_printf(&out, "[\"firing\",%" PRIu64 ",%d,", incident_id, is_late);
	format_firing_json(&out, firing);
	buffer_puts(&out, "]\n");
}

static void print_incident(const struct trumpet_incident *incident)
{
	buffer_puts(&out, "[\"incident\",");
	format_incident_json(&out, incident);
	buffer_puts(&out, "]\n");
}

static void print_evaluated(const struct event_def *event, uint64_t start_ns, uint64_t end_ns,
			    bool is_partial, const char *const *missing_hosts)
{
	buffer_printf(&out, "[\"judged\",\"%s\",%" PRIu64 ",%" PRIu64 ",%d", event->name, start_ns,
		      end_ns, is_partial);
	for (; *missing_hosts; missing_hosts++)
		buffer_printf(&out, ",\"%s\"", *missing_hosts);
	buffer_puts(&out, "]\n");
}

static void print_schedule(const struct fault_schedule *schedule, uint64_t seed)
{
	buffer_printf(&out, "{\"seed\":%" PRIu64 ",\"loss\":%g,\"faults\":[", seed,
		      schedule->link_faults.loss);
	for (size_t i = 0; i < schedule->fault_count; i++) {
		const struct fault *fault = &schedule->faults[i];

		buffer_printf(&out, "%s[\"%s\",\"h%u\",%" PRIu64 ",%" PRIu64 ",%" PRId64 "]",
			      i ? "," : "", fault_names[fault->kind], fault->host_index,
			      fault->from_ns, fault->until_ns, fault->step_ns);
	}
	buffer_puts(&out, "]}\n");
}

/* Faults */

static bool is_controller_fault(enum fault_kind kind)
{
	return kind >= CONTROLLER_KILLED && kind != EXTRA_HOST_JOINS;
}

static struct fault draw_fault(struct simulation *sim, uint64_t first_ns, uint64_t last_ns)
{
	static const uint64_t durations_ms[] = {3, 30, 250, 900};
	struct fault fault = {
		.kind = random_below(&sim->random_state,
				     instance_count ? FAULT_KIND_COUNT : CONTROLLER_PARTITIONED)};

	fault.host_index = random_below(
		&sim->random_state,
		instance_count && is_controller_fault(fault.kind) ? instance_count : host_count);
	fault.from_ns = round_down(first_ns + random_below(&sim->random_state, last_ns - first_ns),
				   STEP_NS);
	fault.until_ns = fault.from_ns + STEP_NS +
			 random_below(&sim->random_state,
				      durations_ms[random_below(&sim->random_state, 4)]) *
				 STEP_NS;
	fault.until_ns = min_u64(fault.until_ns, next_multiple(last_ns, STEP_NS));
	fault.step_ns =
		(int64_t)(25 * NS_PER_MS + random_below(&sim->random_state, 400 * NS_PER_MS));
	fault.step_ns *= simulation_draw_uniform(sim) < 0.5 ? -1 : 1;
	return fault;
}

static struct fault_schedule draw_schedule(struct simulation *sim, uint64_t first_ns,
					   uint64_t last_ns)
{
	static const double losses[] = {0, 0, 0.05, 0.2, 0.4};
	struct fault_schedule schedule = {.fault_count =
						  random_below(&sim->random_state, MAX_FAULTS + 1)};

	schedule.link_faults.loss = losses[random_below(&sim->random_state, ARRAY_SIZE(losses))];
	schedule.link_faults.duplication = simulation_draw_uniform(sim) < 0.5 ? 0.2 : 0;
	schedule.link_faults.max_delay_ns =
		random_below(&sim->random_state,
			     simulation_draw_uniform(sim) < 0.3 ? 20 * NS_PER_MS : NS_PER_MS);
	for (size_t i = 0; i < schedule.fault_count; i++)
		schedule.faults[i] = draw_fault(sim, first_ns, last_ns);
	return schedule;
}

/* Reports the step to the core, as a polling loop does. */
static void step_clock(struct simulated_host *host, int64_t error_ns)
{
	const uint64_t before_ns = simulated_host_get_time(host);

	host->clock_error_ns = error_ns;
	if (host->monitor)
		core_report_clock_step(host->core,
				       min_u64(before_ns, simulated_host_get_time(host)),
				       max_u64(before_ns, simulated_host_get_time(host)));
}

static void apply_cluster_fault(const struct fault *fault, bool is_start)
{
	struct cluster_instance *instance = &cluster.instances[fault->host_index];

	if (fault->kind == DATABASE_AWAY)
		cluster.is_database_away = is_start;
	else if (fault->kind == CONTROLLER_PARTITIONED)
		instance->is_partitioned = is_start;
	else if (fault->kind == CONTROLLER_STALLED)
		instance->process->is_stalled = is_start;
	else if (is_start)
		cluster_stop_instance(&cluster, fault->host_index,
				      fault->kind == CONTROLLER_STOPPED);
	else
		cluster_start_instance(&cluster, fault->host_index);
}

static void apply_fault(struct simulated_service *service, const struct fault *fault, bool is_start)
{
	if (instance_count && is_controller_fault(fault->kind) &&
	    fault->kind != CONTROLLER_CLOCK_STEPPED)
		return apply_cluster_fault(fault, is_start);

	struct simulation *sim = service->sim;
	struct simulated_host *host =
		&sim->hosts[fault->kind == EXTRA_HOST_JOINS ? host_count : fault->host_index];

	switch (fault->kind) {
	case HOST_KILLED:
	case EXTRA_HOST_JOINS:
		simulated_host_kill(host);
		if (is_start == (fault->kind == EXTRA_HOST_JOINS))
			simulated_host_start(host);
		return;
	case HOST_STALLED:
		host->is_stalled = is_start;
		return;
	case HOST_DISCONNECTED:
		host->is_disconnected = is_start;
		return;
	case HOST_CLOCK_STEPPED:
		return step_clock(host, is_start ? fault->step_ns : 0);
	case CONTROLLER_KILLED:
	case CONTROLLER_STOPPED:
		service_stop(service, fault->kind == CONTROLLER_STOPPED);
		if (!is_start)
			service_start(service);
		return;
	case CONTROLLER_STALLED:
		sim->is_controller_stalled = is_start;
		return;
	case CONTROLLER_CLOCK_STEPPED:
		sim->controller_error_ns = is_start ? fault->step_ns : 0;
		return;
	default:
		return;
	}
}

/* Traffic */

/* The reference evaluator uses true times, so a host with a clock error drops its packets. */
static void observe_frame(struct simulation *sim, const struct host_frame *item,
			  const struct fault_schedule *schedule)
{
	struct simulated_host *host = &sim->hosts[item->host_index];
	const uint64_t time_ns = item->frame.time_ns;
	bool is_dropped = host->is_stalled || host->clock_error_ns;

	for (const struct fault *fault = schedule->faults;
	     fault < schedule->faults + schedule->fault_count; fault++)
		is_dropped |= fault->kind == HOST_DROPS && fault->host_index == item->host_index &&
			      time_ns >= fault->from_ns && time_ns < fault->until_ns;
	if (host->monitor && is_dropped)
		trumpet_core_missed(host->core, 1, time_ns, time_ns);
	else if (host->monitor)
		trumpet_observe_frames(host->core, &item->frame, 1);
}

static void update_addresses(struct simulation *sim, uint32_t host_index)
{
	struct trumpet_address addresses[MAX_SIMULATED_ADDRESSES];
	size_t count = 0;

	for (const struct address_lease *lease = leases.items; lease < leases.items + leases.count;
	     lease++) {
		if (lease->host_index != host_index || sim->now_ns < lease->from_ns ||
		    sim->now_ns >= lease->until_ns)
			continue;
		MUST(count < MAX_SIMULATED_ADDRESSES);
		addresses[count++] = lease->address;
	}
	simulated_host_set_addresses(&sim->hosts[host_index], addresses, count);
}

static void run_step(struct simulated_service *service, const struct fault_schedule *schedule,
		     size_t *next_frame)
{
	struct simulation *sim = service->sim;
	const uint64_t now_ns = sim->now_ns;

	for (const struct fault *fault = schedule->faults;
	     fault < schedule->faults + schedule->fault_count; fault++)
		if (now_ns == fault->from_ns || now_ns == fault->until_ns)
			apply_fault(service, fault, now_ns == fault->from_ns);
	for (const struct address_lease *lease = leases.items; lease < leases.items + leases.count;
	     lease++)
		if (now_ns == lease->from_ns || now_ns == lease->until_ns)
			update_addresses(sim, lease->host_index);
	for (; *next_frame < frames.count &&
	       frames.items[*next_frame].frame.time_ns < now_ns + STEP_NS;
	     ++*next_frame)
		observe_frame(sim, &frames.items[*next_frame], schedule);
	for (const struct simulated_host *host = sim->hosts; host < sim->hosts + host_count; host++)
		if (host->monitor && host->clock_error_ns)
			trumpet_core_missed(host->core, 0, simulated_host_get_time(host),
					    simulated_host_get_time(host) + STEP_NS);

	struct controller *coordinator =
		instance_count ? cluster_get_coordinator(&cluster) : sim->controller;

	if (coordinator && !sim->is_controller_stalled && !sim->hosts[host_count].monitor)
		controller_forget_host(coordinator, sim->hosts[host_count].name, NULL);
	if (instance_count)
		cluster_step(&cluster, STEP_NS);
	else
		service_step(service, STEP_NS);
}

static void simulate_seed(uint64_t seed)
{
	const uint64_t first_ns = frames.items[0].frame.time_ns,
		       last_ns = frames.items[frames.count - 1].frame.time_ns;
	struct simulation *sim =
		simulation_new(host_count + 1, seed, round_down(first_ns - LEAD_IN_NS, STEP_NS));
	const struct fault_schedule schedule = draw_schedule(sim, first_ns, last_ns - RECOVERY_NS);
	struct simulated_service service = {sim, &events, print_firing, print_incident,
					    .on_evaluated = print_evaluated};

	print_schedule(&schedule, seed);
	sim->settings.deadline_ns = DEADLINE_NS;
	sim->hosts[host_count].owned = extra_host_addresses;
	sim->instance_count = instance_count;
	cluster = (struct simulated_cluster){&service, &out, .lease_ns = LEASE_NS};
	if (instance_count)
		cluster_start(&cluster);
	else
		service_start(&service);
	for (uint32_t host_index = 0; host_index < host_count; host_index++) {
		update_addresses(sim, host_index);
		simulated_host_start(&sim->hosts[host_index]);
	}
	for (size_t next_frame = 0; sim->now_ns < last_ns + 2 * DEADLINE_NS;) {
		const bool is_lossy =
			sim->now_ns >= first_ns && sim->now_ns < last_ns - RECOVERY_NS;

		sim->link_faults = is_lossy ? schedule.link_faults : (struct link_faults){0};
		run_step(&service, &schedule, &next_frame);
	}
	buffer_printf(&out, "[\"moves\",%zu,%zu]\n", cluster.takeover_count,
		      cluster.handover_count);
	if (instance_count)
		cluster_finish(&cluster);
	else
		service_finish(&service);
	simulation_free(sim);
}

/* Input */

static void load_leases(const char *path)
{
	FILE *file = fopen(path, "re");
	char line[128];

	MUST(file);
	while (fgets(line, sizeof(line), file)) {
		struct address_lease lease = {.address.ip_version = 4};
		char *next;

		lease.host_index = strtoul(line, &next, 10);
		lease.address.kind = strtoul(next, &next, 10);
		lease.from_ns = strtoull(next, &next, 10);
		lease.until_ns = strtoull(next, &next, 10);
		next[strcspn(next, "\n")] = '\0';
		/* Guests that share an address have different MACs. */
		lease.address.mac[0] = 2;
		lease.address.mac[5] = lease.host_index;
		MUST(lease.host_index < host_count &&
		     inet_pton(AF_INET, next + 1, lease.address.ip) == 1);
		MUST(VECTOR_PUSH(&leases, lease));
	}
	fclose(file);
}

int main(int argc, char **argv)
{
	MUST(argc > 6 && argc - 6 <= MAX_HOSTS);
	MUST((instance_count = strtoul(argv[1], NULL, 10)) <= MAX_SIMULATED_INSTANCES);
	MUST(!literal_parse_prefixes("198.51.100.0/24", &arena, &extra_host_addresses, NULL));
	host_count = argc - 6;
	load_events(argv[4], &events);
	load_frames(argv + 6, host_count, &arena, &frames);
	load_leases(argv[5]);
	for (uint64_t seed = strtoull(argv[2], NULL, 10); seed <= strtoull(argv[3], NULL, 10);
	     seed++) {
		simulate_seed(seed);
		fputs(buffer_cstr(&out), stdout);
		buffer_clear(&out);
	}
	return EXIT_SUCCESS;
}
