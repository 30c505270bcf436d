/* A monotonic time for timers, derived from a Unix time that may step back. It reads no clock. */
#pragma once

#include "util/wire.h"

struct monotonic_clock {
	uint64_t unix_ns;
	uint64_t ns; /* equals unix_ns until that first steps back */
};

/* Returns the elapsed ns. A step forward is indistinguishable from a stall. */
static inline uint64_t monotonic_clock_advance(struct monotonic_clock *clock, uint64_t unix_ns)
{
	const uint64_t elapsed_ns = sub_saturate_u64(unix_ns, clock->unix_ns);

	clock->unix_ns = unix_ns;
	clock->ns += elapsed_ns;
	return elapsed_ns;
}
