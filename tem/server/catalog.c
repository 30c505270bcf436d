#include "server/catalog.h"

#include "util/hash.h"

struct catalog_entry *catalog_find(const struct catalog *catalog, const char *name)
{
	return event_map_find(&catalog->entries, name);
}

struct catalog_entry *catalog_reserve(struct catalog *catalog, const struct event_def *event)
{
	struct catalog_entry *entry = catalog_find(catalog, event->name);

	if (entry)
		return entry;
	entry = calloc(1, sizeof(*entry));
	if (!entry || !map_add(&catalog->entries, hash_string(event->name), entry)) {
		free(entry);
		return NULL;
	}
	entry->event = event_ref(event);
	return entry;
}

void catalog_commit(struct catalog_entry *entry, const struct event_def *event, uint32_t slot)
{
	const struct event_def *previous = entry->event;

	entry->event = event_ref(event);
	entry->slot = slot;
	entry->is_committed = true;
	event_unref(previous);
}

void catalog_cancel(struct catalog *catalog, struct catalog_entry *entry)
{
	if (!entry->is_committed)
		catalog_remove(catalog, entry->event->name);
}

void catalog_remove(struct catalog *catalog, const char *name)
{
	struct catalog_entry *entry = catalog_find(catalog, name);

	if (!entry)
		return;
	map_remove(&catalog->entries, hash_string(name), entry);
	event_unref(entry->event);
	free(entry);
}

void event_list_release(event_list *events)
{
	for (size_t i = 0; i < events->count; i++)
		event_unref(events->items[i]);
	VECTOR_FREE(events);
}
