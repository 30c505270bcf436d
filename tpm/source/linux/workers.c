#include "workers.h"

#include <errno.h>
#include <semaphore.h>

#include "datapath/core.h"
#include "monitor/sweeper.h"
#include "util/clock.h"
#include "util/hash.h"
#include "util/thread.h"

struct capture_worker {
	alignas(CACHE_LINE) _Atomic uint64_t consumed_count;
	atomic_bool is_signalled;
	sem_t wakeup;
	struct worker_pool *workers;
	struct trumpet_core *core;
	uint32_t index;
	pthread_t thread;
};

struct worker_pool {
	struct frame_queue queue;
	uint8_t worker_indexes[FRAME_QUEUE_CAPACITY];

	struct capture_worker items[MAX_WORKERS];
	struct trumpet *monitor;
	_Atomic uint32_t started_count;
	atomic_bool is_stopping;

	/* Only the reader writes these. */
	alignas(CACHE_LINE) _Atomic uint64_t published_count;
	_Atomic uint64_t watermark_ns; /* its release publishes the count */
	uint32_t active_count;
	struct sweeper sweeper;
	struct packet_parser parser; /* finds the flow that the cores will measure */
	struct fragment_cache fragments;
};

static void observe_own_frames(struct capture_worker *worker, uint64_t end_sequence)
{
	const struct worker_pool *workers = worker->workers;
	struct trumpet_frame frames[BURST_FRAMES];
	const struct departure *departures[BURST_FRAMES];
	uint64_t sequence = counter_get(&worker->consumed_count);

	while (sequence < end_sequence) {
		uint32_t count = 0;

		for (; sequence < end_sequence && count < BURST_FRAMES; sequence++) {
			const size_t slot = frame_queue_get_slot(&workers->queue, sequence);

			frames[count] = workers->queue.frames[slot];
			departures[count] = workers->queue.departures[slot];
			count += workers->worker_indexes[slot] == worker->index;
		}
		core_observe_rewritten_frames(worker->core, frames, departures, count);
		atomic_store_explicit(&worker->consumed_count, sequence, memory_order_release);
	}
}

/* A single worker needs no copy. */
static void observe_all_frames(struct worker_pool *workers, uint64_t end_sequence)
{
	struct capture_worker *worker = workers->items;

	for (uint64_t sequence = counter_get(&worker->consumed_count); sequence < end_sequence;) {
		const size_t slot = frame_queue_get_slot(&workers->queue, sequence);
		const uint32_t count =
			min_u64(end_sequence - sequence, FRAME_QUEUE_CAPACITY - slot);

		core_observe_rewritten_frames(worker->core, workers->queue.frames + slot,
					      workers->queue.departures + slot, count);
		sequence += count;
	}
	counter_set(&worker->consumed_count, end_sequence);
}

static void *run_worker(void *argument)
{
	struct capture_worker *worker = argument;
	struct worker_pool *workers = worker->workers;

	while (!sem_wait(&worker->wakeup) || errno == EINTR) {
		/* Only the reader signals, once it has set consumed_count. */
		if (atomic_exchange(&worker->is_signalled, false)) {
			const uint64_t watermark_ns = atomic_load(&workers->watermark_ns);
			const uint64_t published_count = atomic_load(&workers->published_count);

			observe_own_frames(worker, published_count);
			/* The count may be of a later publication than the watermark. */
			while (trumpet_sweep(worker->core,
					     max_u64(watermark_ns, worker->core->now_ns),
					     SWEEP_BUDGET_NS) &&
			       !atomic_load(&worker->is_signalled))
				;
		} else if (atomic_load(&workers->is_stopping)) {
			break;
		}
	}
	return NULL;
}

static int open_worker(struct worker_pool *workers, uint32_t index, struct trumpet_error *error)
{
	struct capture_worker *worker = &workers->items[index];
	int rc = trumpet_core_open(workers->monitor, &worker->core, error);

	if (rc)
		return rc;
	worker->workers = workers;
	worker->index = index;
	if (!index)
		return 0;
	/* Windows end without the core until it has flows. */
	trumpet_core_pause(worker->core);
	sem_init(&worker->wakeup, 0, 0);
	rc = thread_start(&worker->thread, "trumpet-worker", run_worker, worker, error);
	if (rc)
		trumpet_core_close(worker->core);
	return rc;
}

int workers_grow(struct worker_pool *workers, uint32_t count, struct trumpet_error *error)
{
	uint32_t index = workers_get_count(workers);
	int rc = 0;

	while (index < count && !(rc = open_worker(workers, index, error)))
		index++;
	atomic_store(&workers->started_count, index);
	return rc;
}

int workers_create(struct trumpet *monitor, uint32_t count, struct worker_pool **created,
		   struct trumpet_error *error)
{
	struct worker_pool *workers = pages_map(sizeof(*workers), PAGES_RESIDENT);

	if (!workers)
		return error_no_memory(error);
	workers->monitor = monitor;

	const int rc = workers_grow(workers, count, error);

	if (rc) {
		workers_destroy(workers);
		return rc;
	}
	workers->active_count = 1;
	workers->parser.tunnels = workers->items[0].core->parser.tunnels;
	workers->parser.fragments = &workers->fragments;
	*created = workers;
	return 0;
}

void workers_destroy(struct worker_pool *workers)
{
	if (!workers)
		return;

	const uint32_t count = workers_get_count(workers);

	atomic_store(&workers->is_stopping, true);
	for (uint32_t i = 1; i < count; i++) {
		sem_post(&workers->items[i].wakeup);
		pthread_join(workers->items[i].thread, NULL);
		sem_destroy(&workers->items[i].wakeup);
	}
	for (uint32_t i = 0; i < count; i++)
		trumpet_core_close(workers->items[i].core);
	pages_unmap(workers, sizeof(*workers));
}

uint32_t workers_get_count(const struct worker_pool *workers)
{
	return atomic_load(&workers->started_count);
}

uint64_t workers_get_cpu_time_ns(const struct worker_pool *workers)
{
	uint64_t total_ns = 0;
	clockid_t clock;

	for (uint32_t i = 1; i < workers_get_count(workers); i++)
		if (!pthread_getcpuclockid(workers->items[i].thread, &clock))
			total_ns += clock_get_ns(clock);
	return total_ns;
}

struct trumpet_core *workers_get_first_core(const struct worker_pool *workers)
{
	return workers->items[0].core;
}

struct frame_queue *workers_get_queue(struct worker_pool *workers)
{
	return &workers->queue;
}

static uint64_t hash_endpoint(u128 address, uint16_t port)
{
	return hash_pair((uint64_t)address, (uint64_t)(address >> 64) + port);
}

/* When the number of workers doubles, a flow stays where it is or moves to a new worker. */
static uint8_t choose_worker(struct worker_pool *workers, const struct trumpet_frame *frame)
{
	struct packet packet;

	workers->parser.now_ns = frame->time_ns;
	if (packet_parse(&workers->parser, &packet, span_from_frame(frame), frame->link, 0) !=
	    PARSE_OK)
		return 0;

	const uint32_t ports = be32toh(packet.ports);
	const uint32_t hash =
		(uint32_t)(hash_endpoint(ip_get_source(packet.ip), ports >> 16) +
			   hash_endpoint(ip_get_destination(packet.ip), (uint16_t)ports));

	return (uint8_t)(hash % workers->active_count);
}

static void activate_workers(struct worker_pool *workers, uint32_t count, uint64_t watermark_ns)
{
	const uint64_t previous_ns = counter_get(&workers->watermark_ns);

	while (workers->active_count < count) {
		struct capture_worker *worker = &workers->items[workers->active_count++];

		counter_set(&worker->consumed_count, counter_get(&workers->published_count));
		/* Ends the pause here, so that no window can end before the thread has woken. */
		trumpet_sweep(worker->core, previous_ns ?: watermark_ns, 0);
	}
	/* A flow's state follows it to another core only after its first packets there. */
	if (previous_ns)
		trumpet_core_missed(workers->items[0].core, 0, previous_ns,
				    watermark_ns + NS_PER_MS);
}

void workers_publish(struct worker_pool *workers, uint64_t end_sequence, uint64_t watermark_ns)
{
	const uint32_t started_count = workers_get_count(workers);

	if (UNLIKELY(started_count > workers->active_count))
		activate_workers(workers, started_count, watermark_ns);
	for (uint64_t sequence = counter_get(&workers->published_count);
	     workers->active_count > 1 && sequence < end_sequence; sequence++) {
		const size_t slot = frame_queue_get_slot(&workers->queue, sequence);

		workers->worker_indexes[slot] =
			choose_worker(workers, &workers->queue.frames[slot]);
	}
	atomic_store_explicit(&workers->published_count, end_sequence, memory_order_release);
	atomic_store_explicit(&workers->watermark_ns, watermark_ns, memory_order_release);
	for (uint32_t i = 1; i < workers->active_count; i++)
		if (!atomic_exchange(&workers->items[i].is_signalled, true))
			sem_post(&workers->items[i].wakeup);
	if (workers->active_count == 1)
		observe_all_frames(workers, end_sequence);
	else
		observe_own_frames(workers->items, end_sequence);
}

bool workers_sweep(struct worker_pool *workers, bool has_backlog)
{
	return sweeper_step(&workers->sweeper, workers->items[0].core,
			    counter_get(&workers->watermark_ns), has_backlog);
}

uint64_t workers_get_consumed_count(const struct worker_pool *workers)
{
	uint64_t count = UINT64_MAX;

	for (uint32_t i = 0; i < workers->active_count; i++)
		count = min_u64(count, atomic_load_explicit(&workers->items[i].consumed_count,
							    memory_order_acquire));
	return count;
}
