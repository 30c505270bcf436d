/*
 * Unix time for one polling thread, as monotonic time plus an offset.
 *
 * NTP slews both of the kernel's clocks equally, so the offset changes only when the wall clock is
 * stepped or the machine was suspended. The clock follows a step, since hosts must agree on
 * windows, and marks the affected windows partial. Reading it makes no system call.
 */
#pragma once

#include "util/clock.h"

/* Packets that have waited longer than this for a poll cannot be assigned to a window. */
constexpr uint64_t STALL_NS = 50 * NS_PER_MS;

/* All zeros is ready to use. */
struct live_clock {
	uint64_t offset_ns;	/* modulo 2^64 */
	uint64_t next_check_ns; /* monotonic time of the next check for a step */
};

void live_clock_check(struct live_clock *clock, struct trumpet_core *core, uint64_t monotonic_ns);

/* Returns the Unix time in ns, and reports a clock step to `core`. */
static inline uint64_t live_clock_now(struct live_clock *clock, struct trumpet_core *core)
{
	const uint64_t monotonic_ns = clock_get_ns(CLOCK_MONOTONIC);

	if (UNLIKELY(monotonic_ns >= clock->next_check_ns))
		live_clock_check(clock, core, monotonic_ns);
	return monotonic_ns + clock->offset_ns;
}

/* Sleeps until the Unix time `until_ns`, or a signal. */
void live_clock_sleep(const struct live_clock *clock, uint64_t until_ns);

/* Sets the calling thread's timer slack to 1 us, from the default of 50 us. */
void live_clock_reduce_timer_slack(void);
