/* The option --inventory and its file. Stateless. */
#pragma once

#include "app/cli/command.h"
#include "inventory/inventory.h"
#include "language/event_set.h"
#include "util/log.h"

/* For a `const char *`. */
extern const struct option_spec inventory_options[];

/*
 * Sets *inventory to a new reference to the contents of `path`, or to NULL if that is NULL.
 * Returns 0, or a negative errno that is -EINVAL for a wrong row.
 */
int inventory_file_read(const char *path, struct inventory **inventory,
			struct trumpet_error *error);
/*
 * The same, but the result shares its unchanged parts with `previous`, so that sending it and
 * freeing `previous` take time only for the changes. A pipe is not read again.
 */
int inventory_file_reread(const char *path, const struct inventory *previous,
			  struct inventory **inventory, struct trumpet_error *error);

/* Warns, and returns false, if the event reads an attribute that no prefix has. */
bool inventory_check_event(const struct inventory *inventory, const struct event_def *event,
			   struct logger logger);
/* Warns of the first such event. */
void inventory_check_events(const struct inventory *inventory, const struct event_set *events,
			    struct logger logger);
