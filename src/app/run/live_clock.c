#include "app/run/live_clock.h"

#include <sys/prctl.h>

#include "datapath/core.h"

/* The coarse clocks move together, once a tick, so their difference is exact on every thread. */
static uint64_t read_offset(void)
{
	uint64_t monotonic_ns, wall_ns;

	do {
		monotonic_ns = clock_get_ns(CLOCK_MONOTONIC_COARSE);
		wall_ns = clock_get_ns(CLOCK_REALTIME_COARSE);
	} while (monotonic_ns != clock_get_ns(CLOCK_MONOTONIC_COARSE));
	return wall_ns - monotonic_ns;
}

void live_clock_check(struct live_clock *clock, struct trumpet_core *core, uint64_t monotonic_ns)
{
	const uint64_t offset_ns = read_offset();
	const uint64_t before_ns = monotonic_ns + clock->offset_ns,
		       after_ns = monotonic_ns + offset_ns;

	if (clock->next_check_ns && offset_ns != clock->offset_ns)
		core_report_clock_step(core, min_u64(before_ns, after_ns),
				       max_u64(before_ns, after_ns));
	clock->offset_ns = offset_ns;
	clock->next_check_ns = monotonic_ns + NS_PER_MS;
}

void live_clock_sleep(const struct live_clock *clock, uint64_t until_ns)
{
	const struct timespec deadline = timespec_from_ns(until_ns - clock->offset_ns);

	clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &deadline, NULL);
}

void live_clock_reduce_timer_slack(void)
{
	prctl(PR_SET_TIMERSLACK, NS_PER_US);
}
