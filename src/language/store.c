#include "language/store.h"

struct event_store *event_store_new(struct event_store *parent)
{
	struct event_store *store = calloc(1, sizeof(*store));

	if (!store || (parent && !VECTOR_PUSH(&parent->children, store))) {
		free(store);
		return NULL;
	}
	atomic_init(&store->references, 1);
	return store;
}

bool event_store_hold(struct event_store *parent, struct event_store *store)
{
	if (!VECTOR_PUSH(&parent->children, store))
		return false;
	atomic_fetch_add_explicit(&store->references, 1, memory_order_relaxed);
	return true;
}

void event_store_release(struct event_store *store)
{
	/* Pairs with the other threads' releases, so that their reads come before the free. */
	if (!store || atomic_fetch_sub_explicit(&store->references, 1, memory_order_acq_rel) > 1)
		return;
	for (size_t i = 0; i < store->children.count; i++)
		event_store_release(store->children.items[i]);
	VECTOR_FREE(&store->children);
	arena_free(&store->arena);
	free(store);
}

const struct event_def *event_ref(const struct event_def *event)
{
	atomic_fetch_add_explicit(&event->store->references, 1, memory_order_relaxed);
	return event;
}

void event_unref(const struct event_def *event)
{
	if (event)
		event_store_release(event->store);
}

void event_file_free(struct event_file *file)
{
	event_store_release(file->store);
	*file = (struct event_file){0};
}
