#include "simulation.h"

#include "datapath/core.h"
#include "util/clock.h"

static void enqueue_datagram(struct simulation *sim, uint32_t host_index, bool is_to_controller,
			     uint8_t instance_index, const uint8_t *bytes, size_t size)
{
	if (sim->hosts[host_index].is_disconnected ||
	    simulation_draw_uniform(sim) < sim->link_faults.loss)
		return;
	do {
		MUST(VECTOR_RESERVE(&sim->in_flight, sim->in_flight.count + 1));

		struct simulated_datagram *queued = &sim->in_flight.items[sim->in_flight.count++];
		queued->due_ns = sim->now_ns + random_below(&sim->random_state,
							    sim->link_faults.max_delay_ns + 1);
		queued->host_index = host_index;
		queued->instance_index = instance_index;
		queued->is_to_controller = is_to_controller;
		queued->datagram.size = size;
		memcpy(queued->datagram.bytes, bytes, size);
	} while (simulation_draw_uniform(sim) < sim->link_faults.duplication);
}

static void send_to_controller(void *user, const struct uplink_destination *to,
			       const uint8_t *bytes, size_t size)
{
	struct simulated_host *host = user;
	const size_t host_index = host - host->sim->hosts;
	const uint8_t instance_index =
		to->seed_index == NO_SEED
			? ntohs(to->address.v4.sin_port)
			: (host_index + to->seed_index) % max_u64(host->sim->instance_count, 1);

	enqueue_datagram(host->sim, host_index, true, instance_index, bytes, size);
}

static void send_to_host(void *sim, const struct peer_address *to, const uint8_t *bytes,
			 size_t size)
{
	enqueue_datagram(sim, to->v4.sin_addr.s_addr, false, 0, bytes, size);
}

static void save_hosts(void *user, const uint8_t *bytes, size_t size)
{
	struct simulation *sim = user;

	buffer_clear(&sim->saved_hosts);
	buffer_append(&sim->saved_hosts, bytes, size);
}

struct simulation *simulation_new(size_t host_count, uint64_t seed, uint64_t now_ns)
{
	struct simulation *sim =
		calloc(1, sizeof(*sim) + host_count * sizeof(struct simulated_host));

	MUST(sim);
	*sim = (struct simulation){.now_ns = now_ns,
				   .random_state = seed,
				   .count = host_count,
				   .core_memory = MIN_CORE_MEMORY};
	MUST(auth_key_generate(&sim->settings.key, NULL) == 0);
	for (size_t i = 0; i < MAX_SIMULATED_INSTANCES; i++)
		sim->instances[i].sim = sim;
	for (size_t i = 0; i < host_count; i++) {
		sim->hosts[i].sim = sim;
		snprintf(sim->hosts[i].name, sizeof(sim->hosts[i].name), "h%u", (unsigned)i);
	}
	return sim;
}

void simulation_free(struct simulation *sim)
{
	simulation_kill_controller(sim);
	for (size_t i = 0; i < sim->count; i++)
		simulated_host_kill(&sim->hosts[i]);
	VECTOR_FREE(&sim->in_flight);
	VECTOR_FREE(&sim->arrived);
	buffer_free(&sim->saved_hosts);
	free(sim);
}

void simulation_start_controller(struct simulation *sim)
{
	struct controller_callbacks callbacks = sim->callbacks;

	callbacks.send = send_to_host;
	callbacks.save_hosts = save_hosts;
	callbacks.user = callbacks.send_user = sim;
	sim->settings.saved_hosts =
		sim->saved_hosts.bytes.count ? (const uint8_t *)sim->saved_hosts.bytes.items : NULL;
	sim->settings.saved_hosts_size = sim->saved_hosts.bytes.count;
	sim->controller_due_ns = 0;
	MUST(controller_new(&sim->settings, &callbacks, simulation_get_controller_time(sim),
			    &sim->controller, NULL) == 0);
}

void simulation_kill_controller(struct simulation *sim)
{
	if (sim->controller)
		controller_free(sim->controller);
	sim->controller = NULL;
}

void simulated_instance_start(struct simulated_instance *instance,
			      const struct controller_settings *settings,
			      struct controller_callbacks callbacks)
{
	callbacks.send = send_to_host;
	callbacks.send_user = instance->sim;
	instance->due_ns = 0;
	MUST(controller_new(settings, &callbacks, simulation_get_controller_time(instance->sim),
			    &instance->controller, NULL) == 0);
}

struct endpoint simulation_get_instance_address(size_t index)
{
	return (struct endpoint){.v4 = {.sin_family = AF_INET,
					.sin_port = htons(index),
					.sin_addr.s_addr = htonl(INADDR_LOOPBACK)},
				 .size = sizeof(struct sockaddr_in)};
}

static void report_addresses(struct simulated_host *host)
{
	if (!host->has_unreported_addresses || !host->uplink || host->is_stalled)
		return;
	MUST(!uplink_set_addresses(host->uplink, host->addresses, host->address_count,
				   simulated_host_get_time(host), NULL));
	host->has_unreported_addresses = false;
}

void simulated_host_set_addresses(struct simulated_host *host,
				  const struct trumpet_address *addresses, size_t count)
{
	memcpy(host->addresses, addresses, count * sizeof(*addresses));
	host->address_count = count;
	host->has_unreported_addresses = true;
	report_addresses(host);
}

void simulated_host_start(struct simulated_host *host)
{
	static const char *const seed_names[] = {"first", "second"};
	const struct host_settings settings = {.core_memory = host->sim->core_memory,
					       .lazy_paging = true};
	const bool learns_addresses = host->sim->learns_addresses || host->address_count;
	struct uplink_settings uplink = {
		.local = learns_addresses ? NULL : &host->owned,
		.controller = "simulated",
		.seed_names = seed_names,
		.seed_count = min_u64(host->sim->instance_count, ARRAY_SIZE(seed_names)),
		.send = send_to_controller,
		.user = host};

	MUST(auth_key_derive(&host->sim->settings.key, host->name, &uplink.key, NULL) == 0);
	MUST(host->monitor = host_new(&settings));
	MUST(host->core = host_create_core(host->monitor));
	MUST(host_open_core(host->monitor, host->core, NULL) == 0);
	MUST(host->uplink = uplink_new(host->monitor, &uplink));
	host->has_unreported_addresses = host->address_count;
	report_addresses(host);
	trumpet_sweep(host->core, simulated_host_get_time(host), 0);
}

void simulated_host_kill(struct simulated_host *host)
{
	uplink_free(host->uplink);
	host_free(host->monitor);
	host->uplink = NULL;
	host->monitor = NULL;
}

/* Passes `controller` the arrived datagrams of `instance_index`. Returns whether there were any. */
static bool receive_datagrams(const struct simulation *sim, struct controller *controller,
			      size_t instance_index)
{
	bool has_input = false;

	VECTOR_FOR_EACH (queued, &sim->arrived) {
		if (!queued->is_to_controller || queued->instance_index != instance_index)
			continue;

		const struct peer_address from = {.v4.sin_addr.s_addr = queued->host_index,
						  .size = sizeof(from.v4)};

		has_input = true;
		controller_receive(controller, &from, queued->datagram.bytes, queued->datagram.size,
				   simulation_get_controller_time(sim));
	}
	return has_input;
}

static void run_instance(struct simulated_instance *instance)
{
	const struct simulation *sim = instance->sim;

	if (!instance->controller || instance->is_stalled)
		return;

	const uint64_t start_ns = clock_get_ns(CLOCK_THREAD_CPUTIME_ID);

	if (receive_datagrams(sim, instance->controller, instance - sim->instances) ||
	    sim->now_ns >= instance->due_ns)
		instance->due_ns =
			sim->now_ns +
			controller_run(instance->controller, simulation_get_controller_time(sim));
	instance->cpu_ns += clock_get_ns(CLOCK_THREAD_CPUTIME_ID) - start_ns;
}

/* Datagrams for a stalled process stay queued. Returns whether the controller received any. */
static bool deliver_datagrams(struct simulation *sim)
{
	size_t kept_count = 0;

	for (size_t i = 0; i < sim->in_flight.count; i++) {
		const struct simulated_datagram *queued = &sim->in_flight.items[i];
		const bool is_stalled =
			queued->is_to_controller
				? sim->is_controller_stalled ||
					  sim->instances[queued->instance_index].is_stalled
				: sim->hosts[queued->host_index].is_stalled;

		if (queued->due_ns > sim->now_ns || is_stalled)
			sim->in_flight.items[kept_count++] = *queued;
		else
			MUST(VECTOR_PUSH(&sim->arrived, *queued));
	}
	sim->in_flight.count = kept_count;

	const uint64_t start_ns = clock_get_ns(CLOCK_THREAD_CPUTIME_ID);
	const bool has_controller_input =
		sim->controller && receive_datagrams(sim, sim->controller, 0);

	sim->receive_cpu_ns += clock_get_ns(CLOCK_THREAD_CPUTIME_ID) - start_ns;
	for (const struct simulated_datagram *queued = sim->arrived.items;
	     queued < sim->arrived.items + sim->arrived.count; queued++) {
		struct simulated_host *host = &sim->hosts[queued->host_index];

		if (!queued->is_to_controller && host->uplink)
			uplink_receive(host->uplink, queued->datagram.bytes, queued->datagram.size,
				       simulated_host_get_time(host));
	}
	return has_controller_input;
}

void simulation_step(struct simulation *sim, uint64_t step_ns)
{
	sim->now_ns += step_ns;

	sim->arrived.count = 0;

	const bool has_controller_input = sim->in_flight.count && deliver_datagrams(sim);

	for (struct simulated_host *host = sim->hosts; host < sim->hosts + sim->count; host++) {
		if (!host->monitor || host->is_stalled)
			continue;
		report_addresses(host);
		trumpet_sweep(host->core, simulated_host_get_time(host), 0);
		host_gather(host->monitor);
		uplink_run(host->uplink, simulated_host_get_time(host));
	}
	for (size_t i = 0; i < sim->instance_count; i++)
		run_instance(&sim->instances[i]);
	if (!sim->controller || sim->is_controller_stalled ||
	    (!has_controller_input && sim->now_ns < sim->controller_due_ns))
		return;

	const uint64_t start_ns = clock_get_ns(CLOCK_THREAD_CPUTIME_ID);
	sim->controller_due_ns =
		sim->now_ns + controller_run(sim->controller, simulation_get_controller_time(sim));
	sim->run_cpu_ns += clock_get_ns(CLOCK_THREAD_CPUTIME_ID) - start_ns;
}
