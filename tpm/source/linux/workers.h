/*
 * The queue between the thread that reads the capture and the monitor's cores.
 *
 * The reader appends frames in order of time, and later publishes them. Each worker has a core and
 * measures the frames of its share of the flows, with both directions of a flow on one worker
 * unless NAT changes it. Worker 0 is the reader's own thread, so one worker costs no thread switch.
 * The frames' bytes stay where they are until the workers have consumed them. After workers_create
 * the reader's calls neither allocate nor block.
 */
#pragma once

#include "packet/packet.h"
#include "util/counter.h"

enum { MAX_WORKERS = 64, FRAME_QUEUE_CAPACITY = 1 << 14 };

struct frame_queue {
	struct trumpet_frame frames[FRAME_QUEUE_CAPACITY];
	const struct departure *departures[FRAME_QUEUE_CAPACITY]; /* NULL, or into the copies */
	struct departure departure_copies[FRAME_QUEUE_CAPACITY];
	/* The sequence number of slot 0. An empty queue restarts there, to stay in the cache. */
	_Atomic uint64_t base;
};

static inline size_t frame_queue_get_slot(const struct frame_queue *queue, uint64_t sequence)
{
	return (sequence - counter_get(&queue->base)) % FRAME_QUEUE_CAPACITY;
}

struct worker_pool;

/* Opens `count` workers, which must be at least one. */
int workers_create(struct trumpet *monitor, uint32_t count, struct worker_pool **created,
		   struct trumpet_error *error);
/* Drains the workers and closes their cores. The reader must have ended. */
void workers_destroy(struct worker_pool *workers);

/* For any one thread, also while the reader runs. */

/* Adds workers until there are `count`. Flows move to them at the reader's next publication. */
int workers_grow(struct worker_pool *workers, uint32_t count, struct trumpet_error *error);
uint32_t workers_get_count(const struct worker_pool *workers);
/* The CPU time of the workers other than the reader. */
uint64_t workers_get_cpu_time_ns(const struct worker_pool *workers);

/* For the reader. A sequence number counts frames from the start. */

struct trumpet_core *workers_get_first_core(const struct worker_pool *workers);

/* A frame's slot is free if sequence < workers_get_consumed_count() + FRAME_QUEUE_CAPACITY. */
struct frame_queue *workers_get_queue(struct worker_pool *workers);

/* Hands over the frames before `end_sequence`. No later frame is from before `watermark_ns`. */
void workers_publish(struct worker_pool *workers, uint64_t end_sequence, uint64_t watermark_ns);
/* Does a step of the first core's deferred work, and returns whether more is waiting. */
bool workers_sweep(struct worker_pool *workers, bool has_backlog);
uint64_t workers_get_consumed_count(const struct worker_pool *workers);
