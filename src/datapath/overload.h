/*
 * Chooses the size below which an overloaded core sheds new flows (the paper's section 5.6). It is
 * part of a core, and all zeros is its initial state.
 *
 * A packet costs P and starting a flow costs F more; both are measured on a sample of bursts. At R
 * packets per second, the core keeps up if it starts a flow for at most one packet in k = F / (1/R
 * - P). So it sheds each flow until that has sent k packets' worth of bytes.
 */
#pragma once

#include "util/util.h"

/* Counts since the last update. */
struct load_counts {
	uint64_t packets, missed;
	uint64_t new_flows, new_flow_bytes; /* of their first packets, whether shed or not */
};

struct overload {
	uint32_t shed_bytes; /* 0 while the core keeps up */
	struct load_counts load;
	double packet_ns, flow_ns;
	uint64_t updated_ns, overloaded_ns;
};

/* Adds a sample: a burst took `burst_ns`, of which `flows_ns` went to starting flows. */
void overload_add_timing(struct overload *overload, uint32_t packets, uint64_t burst_ns,
			 uint32_t flow_count, uint64_t flows_ns);
/* Updates shed_bytes. Call it about every millisecond. */
void overload_update(struct overload *overload, uint64_t now_ns);
