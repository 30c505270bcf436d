/*
 * The events and templates that operators have added, in a hash table by name. Each entry holds a
 * reference to its event. Not thread-safe.
 */
#pragma once

#include "language/event_set.h"

enum {
	CATALOG_MAX_EVENTS = EVENT_FILE_MAX_EVENTS,
	CATALOG_SLOTS = 2 * CATALOG_MAX_EVENTS, /* one change may replace every event */
};

struct catalog_entry {
	const struct event_def *event; /* counted reference */
	uint32_t slot;		       /* index into the watermark file, below CATALOG_SLOTS */
	bool is_committed;
};

/* Zero-initialise. */
struct catalog {
	struct map entries; /* an event map */
};

struct catalog_entry *catalog_find(const struct catalog *catalog, const char *name);
/*
 * Adds or replaces an event in two phases, around work that may fail. catalog_reserve finds or adds
 * the entry for the event's name, and returns NULL when memory runs out. catalog_commit or
 * catalog_cancel must follow. Neither allocates, and catalog_cancel restores the previous contents.
 */
struct catalog_entry *catalog_reserve(struct catalog *catalog, const struct event_def *event);
void catalog_commit(struct catalog_entry *entry, const struct event_def *event, uint32_t slot);
void catalog_cancel(struct catalog *catalog, struct catalog_entry *entry);
void catalog_remove(struct catalog *catalog, const char *name);

/* Drops the reference to each event, and frees the list. */
void event_list_release(event_list *events);
