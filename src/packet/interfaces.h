/*
 * The process's table of interface names, behind trumpet_interface_open. A packet carries a 16-bit
 * id. Closed ids are reused in rotation, so the name of one outlasts the packets that are still
 * being measured. Reading takes no lock, and any thread may do it.
 */
#pragma once

#include "util/util.h"

enum { INTERFACE_NAME_BYTES = 64 }; /* with the terminator; a longer name is truncated */

/* These return NULL or 0 for id 0, and for one that was never opened. */
const char *interface_get_name(uint16_t id);
uint64_t interface_get_symbol(uint16_t id);
