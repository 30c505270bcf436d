/*
 * Starts DPDK's EAL so that it leaves no files behind, even after a crash, and so that
 * each failure becomes one message. Its log is hidden unless the arguments have --log-level.
 */
#pragma once

#include "util/util.h"

/* Fails unless every device that the arguments name has become a port. rte_eal_cleanup ends it. */
int eal_start(int count, char *const *arguments, struct trumpet_error *error);

/* Moves the calling thread to the process's CPUs that have no lcore, if there are any. */
void eal_leave_polling_cpus(void);

struct eal_error {
	char message[256];
};

/* Returns the first error that DPDK has logged since the last call, or an empty message. */
struct eal_error eal_pop_error(void);
/* As eal_pop_error, but an empty message is replaced by that of `code`, a negative errno. */
struct eal_error eal_describe_error(int code);
