/*
 * The C half of bench_hypervisor.py.
 *
 *   write SEED PACKETS [geneve] [payloads]  writes the traffic to standard output
 *   observe CAPTURE EVENTS_FILE [vectors]   times a live monitor with one core, and prints JSON
 *
 * `observe` copies frames, untimed, into a ring of mbufs that replaces the NIC. The core observes
 * them in bursts, with a sweep step after each, no faster than the capture's own timestamps.
 */
#include <err.h>
#include <inttypes.h>
#include <pcap/pcap.h>
#include <rte_mbuf_core.h>
#include <stdlib.h>
#include <string.h>
#include <trumpet/vectors.h>

#include "hypervisor_traffic.h"
#include "monitor/sweeper.h"
#include "util/clock.h"
#include "util/vector.h"

enum {
	RING_SIZE = 1024,
	BURST_SIZE = 32,
	MBUF_BYTES = RTE_MBUF_DEFAULT_BUF_SIZE,
	MAX_COUNTERS = 256
};

struct mbuf_ring {
	struct rte_mbuf mbufs[RING_SIZE];
	uint8_t frames[RING_SIZE][MBUF_BYTES];
	struct rte_mbuf *pointers[RING_SIZE];
	uint64_t times_ns[RING_SIZE];
};

struct core_timings {
	uint64_t packet_count;
	uint64_t cpu_ns;
	VECTOR(uint64_t) bursts_ns; /* elapsed time of each burst with its sweep step */
};

static uint32_t fill_ring(struct mbuf_ring *ring, pcap_t *capture)
{
	struct pcap_pkthdr *record;
	const uint8_t *data;
	uint32_t count = 0;

	for (; count < RING_SIZE && pcap_next_ex(capture, &record, &data) == 1; count++) {
		const size_t size = min_u64(record->caplen, MBUF_BYTES);

		ring->mbufs[count] =
			(struct rte_mbuf){.buf_addr = memcpy(ring->frames[count], data, size),
					  .buf_len = MBUF_BYTES,
					  .data_len = record->len,
					  .pkt_len = record->len,
					  .nb_segs = 1};
		ring->pointers[count] = &ring->mbufs[count];
		ring->times_ns[count] = record->ts.tv_sec * NS_PER_S + record->ts.tv_usec;
	}
	return count;
}

static void drain_ring(struct mbuf_ring *ring, uint32_t count, struct trumpet_core *core,
		       struct core_timings *timings)
{
	const uint64_t start_cpu_ns = clock_get_ns(CLOCK_THREAD_CPUTIME_ID);
	uint64_t start_ns = clock_get_ns(CLOCK_MONOTONIC);

	for (uint32_t first = 0; first < count; first += BURST_SIZE) {
		const uint16_t size = min_u64(BURST_SIZE, count - first);
		const uint64_t now_ns = ring->times_ns[first + size - 1];

		trumpet_observe(core, ring->pointers + first, size, now_ns);
		trumpet_sweep(core, now_ns, SWEEP_BUDGET_NS);

		const uint64_t end_ns = clock_get_ns(CLOCK_MONOTONIC);

		if (!VECTOR_PUSH(&timings->bursts_ns, end_ns - start_ns))
			errx(EXIT_FAILURE, "out of memory");
		start_ns = end_ns;
	}
	while (trumpet_sweep(core, ring->times_ns[count - 1], SWEEP_BUDGET_NS))
		;
	timings->cpu_ns += clock_get_ns(CLOCK_THREAD_CPUTIME_ID) - start_cpu_ns;
	timings->packet_count += count;
}

static void observe_capture(pcap_t *capture, struct trumpet_core *core,
			    struct core_timings *timings)
{
	static struct mbuf_ring ring;
	uint64_t due_ns = 0;

	for (uint32_t count; (count = fill_ring(&ring, capture));) {
		/* A core that has fallen behind does not make up for it with a higher rate. */
		due_ns = max_u64(due_ns, clock_get_ns(CLOCK_MONOTONIC));
		clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME,
				&(struct timespec){due_ns / NS_PER_S, due_ns % NS_PER_S}, NULL);
		due_ns += ring.times_ns[count - 1] - ring.times_ns[0];
		drain_ring(&ring, count, core, timings);
	}
}

static uint64_t count_unmeasured(struct trumpet *monitor)
{
	struct trumpet_counter counters[MAX_COUNTERS];
	const size_t count =
		min_u64(trumpet_counters(monitor, counters, MAX_COUNTERS), MAX_COUNTERS);
	uint64_t total = 0;

	for (size_t i = 0; i < count; i++)
		total += counters[i].unmeasured ? counters[i].value : 0;
	return total;
}

static uint64_t get_other_threads_cpu_ns(void)
{
	const uint64_t own_ns = clock_get_ns(CLOCK_THREAD_CPUTIME_ID);

	return clock_get_ns(CLOCK_PROCESS_CPUTIME_ID) - own_ns;
}

static int compare_durations(const void *a, const void *b)
{
	const uint64_t first = *(const uint64_t *)a, second = *(const uint64_t *)b;

	return (first > second) - (first < second);
}

static char *read_text_file(const char *path)
{
	FILE *file = fopen(path, "r");
	char *text = NULL;
	size_t capacity = 0;

	if (!file || getdelim(&text, &capacity, '\0', file) < 0)
		err(EXIT_FAILURE, "cannot read %s", path);
	fclose(file);
	return text;
}

static void ignore_firing(const struct trumpet_firing *, void *)
{
}

static void ignore_vector(const struct trumpet_vector *, void *)
{
}

static void add_lost_packets(uint64_t packet_count, void *total)
{
	*(uint64_t *)total += packet_count;
}

static void time_library(const char *capture_path, const char *events_path, bool has_vectors)
{
	char pcap_error[PCAP_ERRBUF_SIZE], *events = read_text_file(events_path);
	pcap_t *capture = pcap_open_offline_with_tstamp_precision(
		capture_path, PCAP_TSTAMP_PRECISION_NANO, pcap_error);
	const struct trumpet_options options = {sizeof(options), events, events_path,
						.on_firing = ignore_firing};
	uint64_t unexported_count = 0;
	const struct trumpet_vector_options vectors = {sizeof(vectors), NULL, ignore_vector,
						       add_lost_packets, &unexported_count};
	struct core_timings timings = {0};
	struct trumpet_error error;
	struct trumpet_core *core;
	struct trumpet *monitor;

	if (!capture)
		errx(EXIT_FAILURE, "%s", pcap_error);
	if (trumpet_open(&options, &monitor, &error) ||
	    (has_vectors && trumpet_stream_vectors(monitor, &vectors, &error)) ||
	    trumpet_core_open(monitor, &core, &error))
		errx(EXIT_FAILURE, "%s", error.message);

	const uint64_t start_ns = get_other_threads_cpu_ns();

	observe_capture(capture, core, &timings);
	trumpet_core_close(core);

	const uint64_t unmeasured_count = count_unmeasured(monitor);
	const uint64_t closing_ns = clock_get_ns(CLOCK_THREAD_CPUTIME_ID);

	/* Ending the open windows is the control thread's work, on whichever thread it runs. */
	trumpet_close(monitor);

	const uint64_t control_ns = clock_get_ns(CLOCK_PROCESS_CPUTIME_ID) - closing_ns - start_ns;
	const size_t burst_count = timings.bursts_ns.count;
	const double packet_count = (double)timings.packet_count;

	if (!burst_count)
		errx(EXIT_FAILURE, "%s has no packets", capture_path);
	qsort(timings.bursts_ns.items, burst_count, sizeof(uint64_t), compare_durations);
	printf("{\"core_ns\": %f, \"control_ns\": %f, \"burst_p99_ns\": %" PRIu64
	       ", \"unmeasured\": %f}\n",
	       (double)timings.cpu_ns / packet_count, (double)control_ns / packet_count,
	       timings.bursts_ns.items[burst_count * 99 / 100],
	       (double)max_u64(unmeasured_count, unexported_count) / packet_count);
	VECTOR_FREE(&timings.bursts_ns);
	pcap_close(capture);
	free(events);
}

static void write_traffic(char **arguments)
{
	struct hypervisor_traffic_options options = {.seed = strtoull(arguments[0], NULL, 10),
						     .packet_count =
							     strtoull(arguments[1], NULL, 10)};

	for (char **flag = arguments + 2; *flag; flag++) {
		options.has_geneve |= !strcmp(*flag, "geneve");
		options.has_payloads |= !strcmp(*flag, "payloads");
	}
	hypervisor_traffic_write(&options, stdout);
	if (fflush(stdout) || ferror(stdout))
		err(EXIT_FAILURE, "cannot write the capture");
}

int main(int argc, char **argv)
{
	if (argc >= 4 && !strcmp(argv[1], "write"))
		write_traffic(argv + 2);
	else if ((argc == 4 || argc == 5) && !strcmp(argv[1], "observe"))
		time_library(argv[2], argv[3], argc == 5);
	else
		errx(2, "usage: write SEED PACKETS [geneve] [payloads] | observe CAPTURE "
			"EVENTS_FILE [vectors]");
	return EXIT_SUCCESS;
}
