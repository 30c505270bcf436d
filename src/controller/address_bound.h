/* Derives from an event's filter the addresses that its packets can have. Stateless. */
#pragma once

#include "language/event.h"
#include "util/arena.h"

/*
 * Returns a superset of the values of the address `field` that pass the filter. The set belongs to
 * the event or to `arena`. Returns NULL if any value may pass, or when memory runs out.
 */
const struct value_set *address_bound_find(const struct event_def *def, enum field field,
					   struct arena *arena);
