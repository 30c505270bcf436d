/*
 * Queue-adaptive sweeps, for one polling thread: deferred work waits while packets are queued, and
 * is otherwise done in short steps. Under constant backlog, one round in 64 still does a step.
 */
#pragma once

#include "util/util.h"

constexpr uint64_t SWEEP_BUDGET_NS = 5 * NS_PER_US;

enum { MAX_ROUNDS_WITHOUT_SWEEP = 64 };

struct sweeper {
	uint32_t rounds_skipped;
};

/* Call it after each round of polling. Returns whether packets or deferred work are waiting. */
static inline bool sweeper_step(struct sweeper *sweeper, struct trumpet_core *core, uint64_t now_ns,
				bool has_backlog)
{
	if (has_backlog && ++sweeper->rounds_skipped < MAX_ROUNDS_WITHOUT_SWEEP)
		return true;
	sweeper->rounds_skipped = 0;
	return trumpet_sweep(core, now_ns, SWEEP_BUDGET_NS) || has_backlog;
}
