/*
 * A progress bar on standard error, drawn only on a terminal and only for a long job. Its state is
 * global. One thread may update it, and any thread may clear it.
 */
#pragma once

#include "util/util.h"

/* Cheap enough to call for every batch. `total_bytes` is 0 if unknown. */
void progress_update(uint64_t bytes, uint64_t total_bytes, uint64_t packets);
/* Erases the bar until its next redraw. Call before writing to the terminal. */
void progress_clear(void);
