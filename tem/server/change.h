/*
 * A planned change to a catalog. Planning validates everything and only reads the catalog, so a
 * planned change can be stored and then applied, and an invalid one has no effect. Not thread-safe.
 */
#pragma once

#include "app/run/event_sources.h"
#include "server/catalog.h"

enum change_kind { CHANGE_ADDED, CHANGE_REPLACED, CHANGE_NONE, CHANGE_REMOVED, CHANGE_KINDS };

struct change_step {
	const struct event_def *event;
	enum change_kind kind;
	uint32_t slot;
	size_t source; /* index into `sources`, for an added or replaced event */
};

/* Zero-initialise. */
struct change {
	VECTOR(struct change_step) steps; /* in file order, with removals last */
	VECTOR(char *) sources;		  /* text that defines only the added and replaced events */
	size_t counts[CHANGE_KINDS];
	struct event_set defined, removed; /* own the references to the steps' events */
};

/* Both return -EINVAL for an invalid event. `prune` removes events that `sources` omits. */
int change_add(struct change *change, const struct catalog *catalog,
	       const struct event_sources *sources, bool prune, struct trumpet_error *error);
int change_remove(struct change *change, const struct catalog *catalog, char *const *names,
		  size_t count, struct trumpet_error *error);
void change_free(struct change *change);

/* Appends each operand as a file, after the sources of -e and -E. Returns the exit status. */
int event_sources_add_operands(struct event_sources *sources, const struct cli_operands *files);
