/*
 * Events and templates by name, and the validation of a change to them. A set holds a reference to
 * each of its events. One thread at a time uses a set. Lookups are O(1).
 */
#pragma once

#include "language/event.h"
#include "util/map.h"
#include "util/vector.h"

typedef VECTOR(const struct event_def *) event_list;

/* A zeroed set is empty. */
struct event_set {
	event_list list; /* in order of insertion */
	struct map by_name;
};

/* The set must not have an event of that name. Returns false when memory runs out. */
bool event_set_add(struct event_set *set, const struct event_def *event);
const struct event_def *event_set_find(const struct event_set *set, const char *name);
void event_set_free(struct event_set *set);

/*
 * An event map is a map, hashed by hash_string of the event's name, of structs whose first member
 * is a `const struct event_def *`. These return the struct and its event, or NULL.
 */
void *event_map_find(const struct map *map, const char *name);
const struct event_def *event_map_find_event(const struct map *map, const char *name);

/*
 * Checks that every `install` action is valid once the event map `current` has gained `added` and
 * lost `removed`. Returns 0 or -EINVAL. Scans `current` only if one of its templates changes.
 */
int event_set_check_change(const struct map *current, const struct event_set *added,
			   const struct event_set *removed, struct trumpet_error *error);
