/*
 * Resolves one host name in the background, as often as it is asked to. No function here blocks:
 * each lookup runs on a thread of its own, which may outlive the resolver. One thread at a time
 * uses a resolver.
 */
#pragma once

#include "util/endpoint.h"

/* Zero-initialise it, and then set `name`. */
struct resolver {
	struct endpoint_name name;
	struct dns_lookup *lookup; /* the one in progress, or NULL */
	uint64_t next_lookup_ns, interval_ns;
};

/*
 * Starts a lookup, unless one is in progress or the last began too recently. While requests keep
 * coming, the interval between lookups doubles from 1 s to 8 s. `now_ns` is monotonic.
 */
void resolver_request(struct resolver *resolver, uint64_t now_ns);
/* Returns the result of a finished lookup, once, as endpoint_resolve does; else -EAGAIN. */
int resolver_poll(struct resolver *resolver, struct endpoint *endpoint,
		  struct trumpet_error *error);
void resolver_free(struct resolver *resolver);
