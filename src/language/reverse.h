/* Reverses the direction of a filter. Stateless, and linear in the size of the filter. */
#pragma once

#include "language/event.h"
#include "util/arena.h"

/*
 * Returns a filter that matches the replies to the flows that `filter` matches. It shares nodes and
 * sets with `filter`, and has the others in `arena`. NULL when memory runs out.
 */
const struct expr *filter_reverse(const struct expr *filter, struct arena *arena);
