/* Helper threads, which block all signals and stay off the CPU that their creator is pinned to. */
#pragma once

#include <pthread.h>

#include "util/clock.h"

/* The name has at most 15 characters. A `thread` of 0, which a failure leaves, stands for none. */
int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
		 struct trumpet_error *error);
/* Joins the thread, if there is one, and sets `thread` to 0. */
void thread_join(pthread_t *thread);

/* pthread_cond_wait, until the monotonic time `deadline_ns` at the latest. */
void thread_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, uint64_t deadline_ns);

static inline void unlock_guarded_mutex(pthread_mutex_t *const *mutex)
{
	pthread_mutex_unlock(*mutex);
}

/* Holds the mutex until the end of the enclosing block. */
#define LOCK_GUARD(mutex)                                                        \
	CLEANUP(unlock_guarded_mutex) pthread_mutex_t *const guarded_ = (mutex); \
	pthread_mutex_lock(guarded_)
