#include "monitor/resolver.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "util/thread.h"

constexpr uint64_t MIN_INTERVAL_NS = NS_PER_S;
constexpr uint64_t MAX_INTERVAL_NS = 8 * NS_PER_S;

/* Shared by the resolver and the thread. The second of them to set `is_released` frees it. */
struct dns_lookup {
	atomic_bool is_released;
	struct endpoint_name name;
	int rc;
	struct endpoint endpoint;
	struct trumpet_error error;
};

static void release_lookup(struct dns_lookup *lookup)
{
	if (atomic_exchange(&lookup->is_released, true))
		free(lookup);
}

static void *run_lookup(void *argument)
{
	struct dns_lookup *lookup = argument;

	lookup->rc = endpoint_resolve(&lookup->name, 0, &lookup->endpoint, &lookup->error);
	release_lookup(lookup);
	return NULL;
}

void resolver_request(struct resolver *resolver, uint64_t now_ns)
{
	pthread_t thread;

	if (resolver->lookup || now_ns < resolver->next_lookup_ns)
		return;

	const bool is_new_outage =
		!resolver->interval_ns || now_ns > resolver->next_lookup_ns + 2 * MAX_INTERVAL_NS;

	resolver->interval_ns = is_new_outage ? MIN_INTERVAL_NS
					      : min_u64(2 * resolver->interval_ns, MAX_INTERVAL_NS);
	resolver->next_lookup_ns = now_ns + resolver->interval_ns;

	struct dns_lookup *lookup = calloc(1, sizeof(*lookup));

	if (!lookup)
		return;
	lookup->name = resolver->name;
	if (thread_start(&thread, "trumpet-resolve", run_lookup, lookup, NULL)) {
		free(lookup);
		return;
	}
	pthread_detach(thread);
	resolver->lookup = lookup;
}

int resolver_poll(struct resolver *resolver, struct endpoint *endpoint, struct trumpet_error *error)
{
	const struct dns_lookup *lookup = resolver->lookup;

	if (!lookup || !atomic_load(&lookup->is_released))
		return -EAGAIN;

	const int rc = lookup->rc;

	*endpoint = lookup->endpoint;
	*error = lookup->error;
	resolver_free(resolver);
	return rc;
}

void resolver_free(struct resolver *resolver)
{
	if (resolver->lookup)
		release_lookup(resolver->lookup);
	resolver->lookup = NULL;
}
