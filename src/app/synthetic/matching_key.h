/* Generates flow keys that pass an event's filter, so that synthetic traffic exercises it. */
#pragma once

#include "language/event.h"

/*
 * Sets the fields of `key` that `filter` tests to values drawn from `random`. Returns whether the
 * filter, which may be NULL, accepts the key within a few attempts.
 */
bool key_fit_to_filter(struct flow_key *key, const struct expr *filter, uint64_t *random);
