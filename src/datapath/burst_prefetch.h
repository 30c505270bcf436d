/* Overlaps the cache misses of a burst, between its two passes. It runs on the core's thread. */
#pragma once

#include "datapath/core.h"

/* Prefetches what the second pass will read. Adds probably new flows' packets to slow_path_mask. */
void burst_prefetch(struct trumpet_core *core, struct burst *burst);
