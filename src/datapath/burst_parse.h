/*
 * The first pass: parses core->burst.count mbufs or frames into core->burst, and prefetches their
 * flows. Each function returns false, with nothing parsed, if the burst must go through offload.h.
 */
#pragma once

#include "datapath/core.h"

bool burst_parse_mbufs(struct trumpet_core *core, struct rte_mbuf *const *mbufs);
bool burst_parse_frames(struct trumpet_core *core, const struct trumpet_frame *frames);
