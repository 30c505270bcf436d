#include "app/synthetic/benchmark.h"

#include <rte_mbuf_core.h>
#include <stdlib.h>

#include "monitor/monitor.h"
#include "monitor/sweeper.h"
#include "util/clock.h"

enum { RING_SIZE = BENCHMARK_MAX_BURST, DEFAULT_BURST = 32, CALIBRATION_ROUNDS = 100 };

/* Time for the control thread to close the last windows. */
constexpr uint64_t DRAIN_NS = 20 * NS_PER_MS;

struct benchmark_runner {
	struct rte_mbuf mbufs[RING_SIZE];
	uint8_t frames[RING_SIZE][FRAME_CAPACITY];
	struct rte_mbuf *ring[RING_SIZE];
	uint64_t times[RING_SIZE];

	const struct benchmark *benchmark;
	struct trumpet *monitor;
	struct trumpet_core *core;
	struct traffic *traffic;
	double gap_ns, elapsed_ns; /* on the simulated clock */
	uint64_t real_start_ns, clock_cost_ns;
	uint64_t packets, core_ns;
};

static uint64_t measure_clock_cost(void)
{
	uint64_t min_ns = UINT64_MAX;

	for (int i = 0; i < CALIBRATION_ROUNDS; i++) {
		const uint64_t start = clock_get_ns(CLOCK_THREAD_CPUTIME_ID);

		min_ns = min_u64(min_ns, clock_get_ns(CLOCK_THREAD_CPUTIME_ID) - start);
	}
	return min_ns;
}

static void sleep_until(uint64_t monotonic_ns)
{
	const struct timespec until = timespec_from_ns(monotonic_ns);

	if (clock_get_ns(CLOCK_MONOTONIC) < monotonic_ns)
		clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
}

static void fill_ring(struct benchmark_runner *runner, uint32_t count)
{
	for (uint32_t i = 0; i < count; i++) {
		const uint16_t length = traffic_next(runner->traffic, runner->frames[i]);

		runner->mbufs[i].pkt_len = runner->mbufs[i].data_len = length;
		runner->elapsed_ns += runner->gap_ns;
		runner->times[i] = TRAFFIC_START_NS + (uint64_t)runner->elapsed_ns;
	}
}

/* Observes the first `count` frames of the ring. Returns the CPU time in ns. */
static uint64_t drain_ring(struct benchmark_runner *runner, uint32_t count)
{
	const struct benchmark *benchmark = runner->benchmark;
	const uint16_t burst = benchmark->burst ? benchmark->burst : DEFAULT_BURST;
	const uint64_t start = clock_get_ns(CLOCK_THREAD_CPUTIME_ID);

	for (uint32_t first = 0; first < count; first += burst) {
		const uint16_t size = (uint16_t)min_u64(burst, count - first);
		const uint64_t now_ns = runner->times[first + size - 1];

		if (benchmark->packet_times)
			trumpet_observe_mbufs(runner->core, runner->ring + first,
					      runner->times + first, size, now_ns, 0);
		else
			trumpet_observe(runner->core, runner->ring + first, size, now_ns);
		while (trumpet_sweep(runner->core, now_ns, SWEEP_BUDGET_NS) &&
		       first + size == count)
			;
	}

	const uint64_t cpu_ns = clock_get_ns(CLOCK_THREAD_CPUTIME_ID) - start;

	return cpu_ns - min_u64(cpu_ns, runner->clock_cost_ns);
}

static void run_until(struct benchmark_runner *runner, uint64_t end_ns)
{
	const struct benchmark *benchmark = runner->benchmark;
	/* A paced ring holds at most 1 ms of traffic, so that windows end one at a time. */
	const uint32_t count = benchmark->rate && !benchmark->unpaced
				       ? min_u64(RING_SIZE, 1 + benchmark->rate / 1000)
				       : RING_SIZE;

	while (runner->elapsed_ns < (double)end_ns) {
		fill_ring(runner, count);
		if (!benchmark->unpaced)
			sleep_until(runner->real_start_ns + (uint64_t)runner->elapsed_ns);

		const uint64_t cpu_ns = drain_ring(runner, count);

		runner->packets += count;
		runner->core_ns += cpu_ns;
		if (!benchmark->rate)
			runner->gap_ns = (double)max_u64(cpu_ns, 1) / count;
	}
}

static struct benchmark_result read_totals(const struct benchmark_runner *runner)
{
	uint64_t counters[COUNTER_COUNT];
	struct benchmark_result result = {runner->packets, (uint64_t)runner->elapsed_ns,
					  .core_ns = runner->core_ns};

	sleep_until(clock_get_ns(CLOCK_MONOTONIC) + DRAIN_NS);
	monitor_get_counters(runner->monitor, counters);
	result.unmeasured = counter_sum_unmeasured(counters);

	const uint64_t thread_ns = clock_get_ns(CLOCK_THREAD_CPUTIME_ID);

	result.control_ns = clock_get_ns(CLOCK_PROCESS_CPUTIME_ID) - thread_ns;
	return result;
}

static struct benchmark_result run_phases(struct benchmark_runner *runner)
{
	const struct benchmark *benchmark = runner->benchmark;

	for (size_t i = 0; i < RING_SIZE; i++) {
		runner->mbufs[i] = (struct rte_mbuf){
			.buf_addr = runner->frames[i], .buf_len = FRAME_CAPACITY, .nb_segs = 1};
		runner->ring[i] = &runner->mbufs[i];
	}
	runner->gap_ns =
		(double)NS_PER_S / (double)(benchmark->rate ? benchmark->rate : LINE_RATE_PPS);
	runner->clock_cost_ns = measure_clock_cost();
	runner->real_start_ns = clock_get_ns(CLOCK_MONOTONIC);
	run_until(runner, benchmark->warm_up_ns);

	const struct benchmark_result start = read_totals(runner);

	runner->real_start_ns += DRAIN_NS;
	run_until(runner, start.elapsed_ns + benchmark->duration_ns);

	const struct benchmark_result end = read_totals(runner);

	return (struct benchmark_result){
		.packets = end.packets - start.packets,
		.elapsed_ns = end.elapsed_ns - start.elapsed_ns,
		.core_ns = end.core_ns - start.core_ns,
		.control_ns = end.control_ns - min_u64(end.control_ns, start.control_ns),
		.unmeasured = end.unmeasured - start.unmeasured,
	};
}

int benchmark_run(struct trumpet *monitor, const struct benchmark *benchmark,
		  struct benchmark_result *result, struct trumpet_error *error)
{
	struct benchmark_runner *runner =
		aligned_alloc(alignof(struct benchmark_runner), sizeof(*runner));

	if (!runner)
		return error_no_memory(error);
	memset(runner, 0, sizeof(*runner));
	runner->benchmark = benchmark;
	runner->monitor = monitor;
	runner->traffic = traffic_open(&benchmark->traffic);

	const int rc = runner->traffic ? trumpet_core_open(monitor, &runner->core, error)
				       : error_no_memory(error);

	if (!rc) {
		*result = run_phases(runner);
		trumpet_core_close(runner->core);
	}
	free(runner->traffic);
	free(runner);
	return rc;
}
