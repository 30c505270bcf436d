#include "plugin/poll_set.h"

#include "app/run/live_clock.h"

/* A thread that runs this long without polling a queue is no longer taken to serve it. */
constexpr uint64_t MAX_POLL_INTERVAL_NS = 2 * NS_PER_MS;

static bool is_polled_often(const struct rx_queue *queue, uint64_t run_time_ns)
{
	return run_time_ns - queue->run_time_ns <= MAX_POLL_INTERVAL_NS;
}

void poll_set_add(struct poll_set *set, struct rx_queue *queue, uint64_t run_time_ns)
{
	uint32_t index = 0;

	while (index < set->count && set->queues[index] != queue)
		index++;
	if (index == POLL_SET_CAPACITY || !is_polled_often(queue, run_time_ns)) {
		queue->set = NULL;
		return;
	}
	set->queues[index] = queue;
	set->count += index == set->count;
	queue->set = set;
}

static void remove_queue(struct poll_set *set, uint32_t index)
{
	struct poll_set *expected = set;

	atomic_compare_exchange_strong(&set->queues[index]->set, &expected, NULL);
	set->queues[index] = set->queues[--set->count];
}

void poll_set_clear(struct poll_set *set)
{
	while (set->count)
		remove_queue(set, 0);
}

static bool is_served(const struct poll_set *set, const struct rx_queue *queue)
{
	return poll_set_contains(set, queue) &&
	       ethdev_is_queue_started(&rte_eth_fp_ops[queue->detector.port_id].rxq,
				       queue->detector.queue_id);
}

bool poll_set_has_started_queue(const struct poll_set *set)
{
	for (uint32_t i = 0; i < set->count; i++)
		if (is_served(set, set->queues[i]))
			return true;
	return false;
}

uint64_t poll_set_tick(struct poll_set *set, struct trumpet_core *core, uint64_t now_ns,
		       uint64_t run_time_ns)
{
	uint64_t checked_ns = now_ns;

	for (uint32_t i = set->count; i-- > 0;) {
		const struct rx_queue *queue = set->queues[i];

		if (is_served(set, queue) && is_polled_often(queue, run_time_ns))
			checked_ns = min_u64(checked_ns, queue->detector.checked_ns);
		else
			remove_queue(set, i);
	}
	if (now_ns - checked_ns > STALL_NS) {
		trumpet_core_missed(core, 0, checked_ns, now_ns);
		poll_set_clear(set);
		checked_ns = now_ns;
	}
	return overflow_advance_clock(&set->clock, core, checked_ns, now_ns);
}
