#include "util/thread.h"

#include <sched.h>
#include <signal.h>
#include <string.h>

/* A caller that is pinned to one CPU polls there. The kernel refuses if there is no other CPU. */
static void avoid_pinned_cpu(pthread_t thread)
{
	cpu_set_t own, others;

	if (sched_getaffinity(0, sizeof(own), &own) || CPU_COUNT(&own) != 1)
		return;
	CPU_ZERO(&others);
	for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
		if (!CPU_ISSET(cpu, &own))
			CPU_SET(cpu, &others);
	pthread_setaffinity_np(thread, sizeof(others), &others);
}

int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
		 struct trumpet_error *error)
{
	sigset_t all, old_mask;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &old_mask);

	const int rc = pthread_create(thread, NULL, run, argument);

	pthread_sigmask(SIG_SETMASK, &old_mask, NULL);
	if (rc) {
		*thread = 0;
		return error_set(error, rc, "cannot start the thread %s: %s", name, strerror(rc));
	}
	pthread_setname_np(*thread, name);
	avoid_pinned_cpu(*thread);
	return 0;
}

void thread_join(pthread_t *thread)
{
	if (*thread)
		pthread_join(*thread, NULL);
	*thread = 0;
}

void thread_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, uint64_t deadline_ns)
{
	const struct timespec deadline = timespec_from_ns(deadline_ns);

	pthread_cond_clockwait(condition, mutex, CLOCK_MONOTONIC, &deadline);
}
