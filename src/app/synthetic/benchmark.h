/*
 * Times one core of a live monitor on synthetic traffic, on the calling thread.
 *
 * Frames are written, untimed, into a ring of mbufs that replaces the NIC. The core then observes
 * them in bursts through the public API, with a sweep step after each. Costs are CPU time, so other
 * processes barely affect them. The monitor's timestamps come from a simulated clock.
 */
#pragma once

#include "app/synthetic/traffic.h"

struct benchmark {
	struct traffic_options traffic;
	uint64_t rate;	     /* packets per second; 0 is the core's maximum */
	uint64_t warm_up_ns; /* of traffic before the timing starts */
	uint64_t duration_ns;
	uint16_t burst;	   /* up to BENCHMARK_MAX_BURST; default 32 */
	bool packet_times; /* give each packet its own time */
	bool unpaced;	   /* the simulated clock may run ahead of real time */
};

enum { BENCHMARK_MAX_BURST = 1024 };

struct benchmark_result {
	uint64_t packets, elapsed_ns;
	uint64_t core_ns;    /* spent observing and sweeping */
	uint64_t control_ns; /* spent on all the process's other threads */
	uint64_t unmeasured; /* packets that the monitor shed or discarded */
};

/* The monitor must not have seen traffic before. */
int benchmark_run(struct trumpet *monitor, const struct benchmark *benchmark,
		  struct benchmark_result *result, struct trumpet_error *error);
