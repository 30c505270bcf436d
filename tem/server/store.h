/*
 * The controller's events and settings, in SQLite. A change is atomic, and durable when its
 * function returns. Not thread-safe.
 */
#pragma once

#include "history/database.h"
#include "server/change.h"

/* Returns -EPROTO for a newer schema, without modifying it. Call database_close even after a
 * failure. */
int store_open(const struct state_dir *state, struct database **store, struct trumpet_error *error);

int store_begin(struct database *store, struct trumpet_error *error);
/* Commits if `rc` is 0, and otherwise rolls back. Call it even if store_begin failed. */
int store_end(struct database *store, int rc, struct trumpet_error *error);

/* Called for each event, oldest first. Returns false when memory runs out. */
typedef bool store_visitor(void *user, const struct event_def *event, uint32_t slot);
int store_load(struct database *store, store_visitor *visit, void *user,
	       struct trumpet_error *error);

int store_apply_change(struct database *store, const struct change *change,
		       struct trumpet_error *error);

int store_get_shed_bytes(struct database *store, uint64_t *bytes, struct trumpet_error *error);
int store_set_shed_bytes(struct database *store, uint32_t bytes, struct trumpet_error *error);
