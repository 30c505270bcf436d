/*
 * The frames that NICs dropped before the kernel saw them: rx_missed_errors and rx_fifo_errors of
 * each NIC that is watched or lies below a watched device. One thread at a time uses the state.
 */
#pragma once

#include "ring_reader.h"

/* All zeros is ready to use. */
struct nic_drops {
	VECTOR(struct nic_counter {
		uint32_t ifindex;
		uint64_t drop_count;
	})
	nics;
	uint64_t checked_ns;
};

/* Reads each NIC's statistics, which may block, and reports what is new since the last call. */
void nic_drops_check(struct nic_drops *drops, const struct netdev_table *table,
		     struct pattern_counters *counters, struct ring_reader *reader);
void nic_drops_free(struct nic_drops *drops);
