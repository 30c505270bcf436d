/* The request to stop a command in order, from a signal or from any thread. It is process-wide. */
#pragma once

#include <stdatomic.h>

/* 0 until the request, and then the signal's number, or STOP_WITHOUT_SIGNAL. */
extern atomic_int stop_cause;
enum { STOP_WITHOUT_SIGNAL = -1 };

/*
 * Makes the signal request a stop. The same signal again ends the process at once, and SIGTERM
 * starts the exit watchdog. With `can_be_ignored`, a signal that is ignored, as by nohup, stays so.
 */
void stop_catch_signal(int signal_number, bool can_be_ignored);
void stop_request(void);

static inline bool stop_is_requested(void)
{
	return atomic_load_explicit(&stop_cause, memory_order_relaxed);
}
