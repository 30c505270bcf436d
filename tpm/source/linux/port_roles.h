/*
 * The roles of the guest candidates, which ownership_derive finds and the tracker reads. One thread
 * writes and any thread reads, without locks. A lookup is one load.
 */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

enum port_role : uint32_t {
	PORT_GUEST, /* also a port that has no slot */
	PORT_UPLINK,
	PORT_OVERLAY, /* of a guest that other hosts reach only through a tunnel */
};

struct port_assignment {
	alignas(uint64_t) uint32_t ifindex;
	enum port_role role;
};

enum { PORT_ROLE_SLOTS = 4096 };

/* All zeros is empty. A port is at ifindex % PORT_ROLE_SLOTS. */
struct port_roles {
	_Atomic struct port_assignment slots[PORT_ROLE_SLOTS];
};

static inline enum port_role port_roles_get(const struct port_roles *roles, uint32_t ifindex)
{
	const struct port_assignment port = atomic_load_explicit(
		&roles->slots[ifindex % PORT_ROLE_SLOTS], memory_order_relaxed);

	return port.ifindex == ifindex ? port.role : PORT_GUEST;
}
