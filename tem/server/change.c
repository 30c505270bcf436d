#include "server/change.h"

#include <errno.h>
#include <stdio.h>

static int add_step(struct change *change, struct change_step step, struct trumpet_error *error)
{
	struct event_set *owner = step.kind == CHANGE_REMOVED ? &change->removed : &change->defined;

	if (!event_set_add(owner, step.event) || !VECTOR_PUSH(&change->steps, step))
		return error_no_memory(error);
	change->counts[step.kind]++;
	return 0;
}

/* Adds a step for each unchanged event of `file`, and appends the other events to `changed`. */
static int partition_events(struct change *change, const struct catalog *catalog,
			    const struct event_file *file, const char *origin, event_list *changed,
			    struct trumpet_error *error)
{
	for (size_t i = 0; i < file->count; i++) {
		const struct event_def *event = file->events[i];
		const struct catalog_entry *old = catalog_find(catalog, event->name);

		if (event_set_find(&change->defined, event->name))
			return error_set(error, EINVAL,
					 "%s: `%s` is also defined in an earlier file", origin,
					 event->name);
		if (old && event_equal(old->event, event)
			    ? add_step(change,
				       (struct change_step){old->event, CHANGE_NONE, old->slot, 0},
				       error)
			    : !VECTOR_PUSH(changed, event))
			return error_no_memory(error);
	}
	return 0;
}

/*
 * Replaces `file` by a new parse of only the `changed` events. A file's events share one arena, so
 * otherwise each small edit to a large file would retain another copy of it.
 */
static int reparse_subset(const event_list *changed, const char *origin, struct event_file *file,
			  char **text, struct trumpet_error *error)
{
	struct event_file subset;
	size_t size;
	FILE *out = open_memstream(text, &size);

	if (!out)
		return error_no_memory(error);
	event_file_print(out, changed->items, changed->count);
	if (fclose(out))
		return error_no_memory(error);
	const int rc = event_file_parse(*text, size, origin, &subset, error);
	if (!rc) {
		event_file_free(file);
		*file = subset;
	}
	return rc;
}

static int add_changed_events(struct change *change, const struct catalog *catalog,
			      const struct event_source *source, const event_list *changed,
			      struct event_file *file, struct trumpet_error *error)
{
	char *text = NULL;
	int rc = 0;

	if (changed->count < file->count)
		rc = reparse_subset(changed, source->origin, file, &text, error);
	else
		text = strdup(source->text);
	if (rc || !text || !VECTOR_PUSH(&change->sources, text)) {
		free(text);
		return rc ?: error_no_memory(error);
	}
	for (size_t i = 0; !rc && i < file->count; i++) {
		const struct catalog_entry *old = catalog_find(catalog, file->events[i]->name);
		const struct change_step step = {file->events[i],
						 old ? CHANGE_REPLACED : CHANGE_ADDED,
						 old ? old->slot : 0, change->sources.count - 1};

		rc = add_step(change, step, error);
	}
	return rc;
}

static int add_source(struct change *change, const struct catalog *catalog,
		      const struct event_source *source, struct trumpet_error *error)
{
	struct event_file file;
	event_list changed = {0};
	int rc = event_file_parse(source->text, source->size, source->origin, &file, error);

	if (rc)
		return rc;
	rc = partition_events(change, catalog, &file, source->origin, &changed, error);
	if (!rc && changed.count)
		rc = add_changed_events(change, catalog, source, &changed, &file, error);
	VECTOR_FREE(&changed);
	event_file_free(&file);
	return rc;
}

static int assign_slots(struct change *change, const struct catalog *catalog,
			struct trumpet_error *error)
{
	if (catalog->entries.count + change->counts[CHANGE_ADDED] - change->counts[CHANGE_REMOVED] >
	    CATALOG_MAX_EVENTS)
		return error_set(error, EINVAL, "a controller holds at most %d events",
				 CATALOG_MAX_EVENTS);

	bool *is_used = calloc(CATALOG_SLOTS, sizeof(*is_used));
	uint32_t slot = 0;

	if (!is_used)
		return error_no_memory(error);
	for (size_t i = 0; i < catalog->entries.capacity; i++) {
		const struct catalog_entry *entry = catalog->entries.slots[i].item;

		if (entry)
			is_used[entry->slot] = true;
	}
	for (size_t i = 0; i < change->steps.count; i++) {
		if (change->steps.items[i].kind != CHANGE_ADDED)
			continue;
		while (is_used[slot])
			slot++;
		change->steps.items[i].slot = slot++;
	}
	free(is_used);
	return 0;
}

static int add_removal(struct change *change, const struct catalog_entry *entry,
		       struct trumpet_error *error)
{
	return add_step(change, (struct change_step){entry->event, CHANGE_REMOVED, entry->slot, 0},
			error);
}

int change_add(struct change *change, const struct catalog *catalog,
	       const struct event_sources *sources, bool prune, struct trumpet_error *error)
{
	int rc = 0;

	for (size_t i = 0; !rc && i < sources->list.count; i++)
		rc = add_source(change, catalog, &sources->list.items[i], error);
	if (!rc && prune && !change->steps.count)
		return error_set(error, EINVAL, "no event was given, so --prune would remove all");
	for (size_t i = 0; !rc && prune && i < catalog->entries.capacity; i++) {
		const struct catalog_entry *entry = catalog->entries.slots[i].item;

		if (entry && !event_set_find(&change->defined, entry->event->name))
			rc = add_removal(change, entry, error);
	}
	if (!rc)
		rc = event_set_check_change(&catalog->entries, &change->defined, &change->removed,
					    error);
	return rc ?: assign_slots(change, catalog, error);
}

int change_remove(struct change *change, const struct catalog *catalog, char *const *names,
		  size_t count, struct trumpet_error *error)
{
	for (size_t i = 0; i < count; i++) {
		const struct catalog_entry *entry = catalog_find(catalog, names[i]);

		if (!entry)
			return error_set(error, ENOENT,
					 "there is no event `%s`, so nothing was removed",
					 names[i]);
		if (!event_set_find(&change->removed, names[i]) &&
		    add_removal(change, entry, error))
			return -ENOMEM;
	}
	return event_set_check_change(&catalog->entries, &change->defined, &change->removed, error);
}

void change_free(struct change *change)
{
	for (size_t i = 0; i < change->sources.count; i++)
		free(change->sources.items[i]);
	VECTOR_FREE(&change->sources);
	VECTOR_FREE(&change->steps);
	event_set_free(&change->defined);
	event_set_free(&change->removed);
}

int event_sources_add_operands(struct event_sources *sources, const struct cli_operands *files)
{
	struct trumpet_error error;

	for (int i = 0; i < files->count; i++) {
		const int rc = event_sources_add_file(sources, files->items[i], &error);

		if (rc)
			return cli_report_error(rc, &error);
	}
	if (!sources->list.count)
		return cli_usage_error("name a file of events, or give them with -E TEXT");
	return cli_report_error(event_sources_resolve(sources, &error), &error);
}
