#include "app/inventory/inventory_file.h"

#include "app/cli/reload.h"
#include "app/inventory/inventory_csv.h"
#include "language/attributes.h"
#include "util/buffer.h"

const struct option_spec inventory_options[] = {
	{"inventory", 0, "FILE", "a CSV file with the attributes of address prefixes",
	 option_set_string, 0},
	{0},
};

int inventory_file_read(const char *path, struct inventory **inventory, struct trumpet_error *error)
{
	SCOPED_BUFFER text = {0};

	*inventory = NULL;
	if (!path)
		return 0;
	return buffer_read_file(&text, path, INVENTORY_CSV_MAX_BYTES, error)
		       ?: inventory_csv_parse(text.bytes.items, text.bytes.count, path, inventory,
					      error);
}

struct change_copier {
	struct inventory *target;
	int rc;
};

static bool copy_change(void *user, const struct inventory_prefix *prefix,
			const struct attribute_set *set)
{
	struct change_copier *copier = user;

	copier->rc = copier->rc ?: inventory_set(&copier->target, prefix, set);
	return !copier->rc;
}

int inventory_file_reread(const char *path, const struct inventory *previous,
			  struct inventory **inventory, struct trumpet_error *error)
{
	if (!reload_can_reread(path)) {
		*inventory = inventory_ref(previous);
		return 0;
	}

	const int rc = inventory_file_read(path, inventory, error);

	if (rc)
		return rc;

	struct change_copier copier = {inventory_ref(previous), 0};

	inventory_visit_changes(previous, *inventory, &(struct inventory_cursor){0}, copy_change,
				&copier);
	if (!copier.rc)
		inventory_assign(inventory, copier.target);
	inventory_unref(copier.target);
	return 0;
}

static const char *find_missing_attribute(const struct inventory *inventory,
					  const struct event_def *event)
{
	for (auto reference = event->attributes; reference; reference = reference->next)
		if (!inventory_has_attribute(inventory,
					     attribute_get_subject(reference->name).name_id))
			return reference->name;
	return NULL;
}

bool inventory_check_event(const struct inventory *inventory, const struct event_def *event,
			   struct logger logger)
{
	const char *name = find_missing_attribute(inventory, event);

	if (name)
		logger_printf(logger, TRUMPET_LOG_WARNING,
			      "`%s` reads %s, which is null for every address: %s", event->name,
			      name,
			      inventory_count_prefixes(inventory)
				      ? "the inventory has no such attribute"
				      : "there is no --inventory, or it is empty");
	return !name;
}

void inventory_check_events(const struct inventory *inventory, const struct event_set *events,
			    struct logger logger)
{
	for (size_t i = 0; i < events->list.count &&
			   inventory_check_event(inventory, events->list.items[i], logger);
	     i++)
		;
}
