/* The system's clocks. */
#pragma once

#include <time.h>

#include "util/util.h"

/* CLOCK_REALTIME gives Unix time, and CLOCK_MONOTONIC a time that never steps. */
static inline uint64_t clock_get_ns(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return (uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec;
}

static inline struct timespec timespec_from_ns(uint64_t time_ns)
{
	return (struct timespec){(time_t)(time_ns / NS_PER_S), (long)(time_ns % NS_PER_S)};
}
