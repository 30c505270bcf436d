#include "language/event_set.h"

#include <errno.h>
#include <string.h>

#include "util/hash.h"

static bool has_name(const void *event, const void *name)
{
	return !strcmp(((const struct event_def *)event)->name, name);
}

const struct event_def *event_set_find(const struct event_set *set, const char *name)
{
	return map_find(&set->by_name, hash_string(name), has_name, name);
}

bool event_set_add(struct event_set *set, const struct event_def *event)
{
	return VECTOR_RESERVE(&set->list, set->list.count + 1) &&
	       map_add(&set->by_name, hash_string(event->name), (void *)event) &&
	       VECTOR_PUSH(&set->list, event_ref(event));
}

void event_set_free(struct event_set *set)
{
	VECTOR_FOR_EACH (event, &set->list)
		event_unref(*event);
	VECTOR_FREE(&set->list);
	map_free(&set->by_name);
}

static bool has_event_name(const void *item, const void *name)
{
	return has_name(*(const struct event_def *const *)item, name);
}

void *event_map_find(const struct map *map, const char *name)
{
	return map_find(map, hash_string(name), has_event_name, name);
}

const struct event_def *event_map_find_event(const struct map *map, const char *name)
{
	const struct event_def *const *item = event_map_find(map, name);

	return item ? *item : NULL;
}

static int check_installs(const struct event_def *event, const struct map *current,
			  const struct event_set *added, const struct event_set *removed,
			  struct trumpet_error *error)
{
	int rc = 0;

	for (uint32_t i = 0; !rc && !event->is_template && i < event->action_count; i++) {
		const char *name = event->actions[i].name;

		if (event->actions[i].kind != ACTION_INSTALL)
			continue;
		if (event_set_find(removed, name))
			return error_set(error, EINVAL,
					 "cannot remove template `%s` while `%s` installs it", name,
					 event->name);
		rc = event_check_install(
			event, &event->actions[i],
			event_set_find(added, name) ?: event_map_find_event(current, name), error);
	}
	return rc;
}

static bool has_template_change(const struct map *current, const struct event_set *changed)
{
	VECTOR_FOR_EACH (event, &changed->list) {
		const struct event_def *previous = event_map_find_event(current, (*event)->name);

		if (previous && previous->is_template)
			return true;
	}
	return false;
}

int event_set_check_change(const struct map *current, const struct event_set *added,
			   const struct event_set *removed, struct trumpet_error *error)
{
	int rc = 0;

	for (size_t i = 0; !rc && i < added->list.count; i++)
		rc = check_installs(added->list.items[i], current, added, removed, error);
	if (!has_template_change(current, added) && !has_template_change(current, removed))
		return rc;
	for (size_t i = 0; !rc && i < current->capacity; i++) {
		const struct event_def *const *event = current->slots[i].item;

		if (event && !event_set_find(added, (*event)->name) &&
		    !event_set_find(removed, (*event)->name))
			rc = check_installs(*event, current, added, removed, error);
	}
	return rc;
}
