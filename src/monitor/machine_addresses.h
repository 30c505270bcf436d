/*
 * Follows the addresses of the machine's own interfaces, which a monitor owns by default. One
 * thread at a time. A check costs one system call unless something changed.
 */
#pragma once

#include "util/vector.h"

/* Set `netlink_fd` to -1, and the rest to zeros. */
struct machine_addresses {
	int netlink_fd;
	bool is_current;
	VECTOR(struct trumpet_address) list;
};

/* Returns whether `list` has been read again, as it is on the first call and after each change. */
bool machine_addresses_update(struct machine_addresses *addresses);
void machine_addresses_close(struct machine_addresses *addresses);
