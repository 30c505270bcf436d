/*
 * Runs real hosts and a real controller under a simulated clock and network, in one thread. The
 * simulation owns them. A run is determined by the seed and the caller's calls.
 */
#pragma once

#include <stdio.h>

#include "app/synthetic/traffic.h"
#include "controller/controller.h"
#include "host/uplink/uplink.h"
#include "protocol/datagram.h"

#define MUST(condition) \
	((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), abort()))

enum { MAX_SIMULATED_ADDRESSES = 8, MAX_SIMULATED_INSTANCES = 4 };

struct link_faults {
	double loss, duplication; /* probabilities per datagram */
	uint64_t max_delay_ns;	  /* each datagram draws its own delay, so they are reordered */
};

struct simulated_host {
	struct simulation *sim;
	char name[16];
	struct value_set owned; /* as --local, unless it has `addresses` */
	struct trumpet_address addresses[MAX_SIMULATED_ADDRESSES];
	size_t address_count;
	bool has_unreported_addresses;
	struct host *monitor; /* NULL while it is down */
	struct trumpet_core *core;
	struct uplink *uplink;
	bool is_stalled, is_disconnected;
	int64_t clock_error_ns;
};

/* One controller of a cluster. */
struct simulated_instance {
	struct simulation *sim;
	struct controller *controller; /* NULL while it is down */
	bool is_stalled;
	uint64_t due_ns, cpu_ns;
};

struct simulated_datagram {
	uint64_t due_ns;
	uint32_t host_index;
	uint8_t instance_index; /* of its destination, in a cluster */
	bool is_to_controller;
	struct datagram datagram;
};

struct simulation {
	uint64_t now_ns, random_state;
	struct link_faults link_faults;
	VECTOR(struct simulated_datagram) in_flight, arrived;

	struct controller_settings settings;
	struct controller_callbacks callbacks; /* the caller's; their `user` is the simulation */
	void *user;
	struct controller *controller; /* NULL while it is down */
	struct buffer saved_hosts;
	bool is_controller_stalled;
	int64_t controller_error_ns;
	uint64_t controller_due_ns;
	uint64_t receive_cpu_ns, run_cpu_ns; /* CPU time spent in the controller */

	/* With a count, these replace `controller`. Each host is given the address of two. */
	struct simulated_instance instances[MAX_SIMULATED_INSTANCES];
	size_t instance_count;

	bool learns_addresses; /* the hosts run without --local */
	size_t core_memory, count;
	struct simulated_host hosts[];
};

/* Starts nothing. Set each host's `owned`, and the callbacks, before starting them. */
struct simulation *simulation_new(size_t host_count, uint64_t seed, uint64_t now_ns);
void simulation_free(struct simulation *sim);

void simulation_start_controller(struct simulation *sim);
void simulation_kill_controller(struct simulation *sim);
/* Supplies the `send` callback. */
void simulated_instance_start(struct simulated_instance *instance,
			      const struct controller_settings *settings,
			      struct controller_callbacks callbacks);
struct endpoint simulation_get_instance_address(size_t index);
void simulated_host_start(struct simulated_host *host);
void simulated_host_kill(struct simulated_host *host);
/* As trumpet_set_addresses. A host that is down or stalled reports them when it runs again. */
void simulated_host_set_addresses(struct simulated_host *host,
				  const struct trumpet_address *addresses, size_t count);

static inline uint64_t simulation_get_controller_time(const struct simulation *sim)
{
	return sim->now_ns + sim->controller_error_ns;
}

static inline uint64_t simulated_host_get_time(const struct simulated_host *host)
{
	return host->sim->now_ns + host->clock_error_ns;
}

static inline double simulation_draw_uniform(struct simulation *sim)
{
	return (double)(random_next(&sim->random_state) >> 11) * 0x1p-53;
}

/* Advances the clock, delivers the due datagrams, and runs the hosts and the controller. */
void simulation_step(struct simulation *sim, uint64_t step_ns);
