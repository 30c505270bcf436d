/* Dropping the privilege that the controller needs only to size its socket buffers. */
#pragma once

#include "util/util.h"

/*
 * Removes CAP_NET_ADMIN from the calling thread, and so from the threads and the programs that it
 * starts later. Call it before the process has a second thread.
 */
int capability_drop_net_admin(struct trumpet_error *error);
