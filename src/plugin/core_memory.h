/*
 * Controls whether a core's tables are resident, without changing their contents. A live core is
 * opened resident, which is wasteful for one that may never be used. Releasing or populating
 * them takes tens of milliseconds.
 */
#pragma once

#include "util/util.h"

/*
 * Gives the pages that are all zeros back to the kernel. No thread may be using the core. Returns
 * whether that included the page that core_memory_is_resident tests.
 */
bool core_memory_release(struct trumpet_core *core);

/* Tests one page, near the end of the tables. */
bool core_memory_is_resident(struct trumpet_core *core);

/*
 * Faults every page in. Another thread may be using the core. Before Linux 5.14 this does nothing,
 * and that thread takes each fault itself.
 */
void core_memory_populate(struct trumpet_core *core);
