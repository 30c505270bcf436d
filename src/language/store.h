/*
 * Reference-counted memory for events. A large file fills many small stores, so an event that
 * outlives its file retains only one of them. Any thread may take and release references.
 */
#pragma once

#include <stdatomic.h>

#include "language/event.h"
#include "util/arena.h"
#include "util/vector.h"

struct event_store {
	atomic_size_t references;
	struct arena arena;
	size_t bytes;
	VECTOR(struct event_store *) children; /* holds one reference to each */
};

/* The new store's one reference belongs to `parent`, or to the caller if that is NULL. */
struct event_store *event_store_new(struct event_store *parent);
bool event_store_hold(struct event_store *parent, struct event_store *store);
void event_store_release(struct event_store *store);
