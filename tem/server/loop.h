/*
 * The detection thread's event loop: the hosts' UDP socket, a timer and the stop signals. It sends
 * and receives in batches. Only loop_wake may be called from another thread. A process has one
 * loop.
 */
#pragma once

#include "util/endpoint.h"

struct loop_callbacks {
	/* An iteration calls `begin`, then `receive` for each pending datagram, then `end`. */
	void (*begin)(void *user);
	/* `local_address` is the datagram's destination, IPv4-mapped for IPv4. */
	void (*receive)(void *user, const struct endpoint *from,
			const struct in6_addr *local_address, const uint8_t *datagram, size_t size);
	/* Returns the delay in ns until the next iteration is due. */
	uint64_t (*end)(void *user);
	void *user;
};

/* `address` is ADDR:PORT, or NULL for every address. Returns -EINVAL for a usage error. */
int loop_open(const char *address, const struct loop_callbacks *callbacks,
	      struct trumpet_error *error);
/* Closes the socket, and restores the default handling of the signals. */
void loop_close(void);
const char *loop_get_address(void);

/* Iterates until SIGINT or SIGTERM. */
void loop_run(void);
/* Schedules an iteration. */
void loop_wake(void);
/*
 * Call from a callback. The datagram is sent by the end of the iteration, or dropped if the socket
 * is full. Its source is `local_address`, as passed to `receive`; if that is unspecified, the
 * kernel chooses.
 */
void loop_send(const struct sockaddr *to, socklen_t to_size, const struct in6_addr *local_address,
	       const uint8_t *datagram, size_t size);
