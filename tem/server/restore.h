/*
 * Restores what earlier controllers stored with commit.h. It runs once, from server_open, before
 * the first iteration. It takes time linear in the stored state.
 */
#pragma once

#include "server/server.h"

/*
 * Opens the state log, once the history and the watermarks are open. Also completes the outbox, so
 * it precedes hooks_open.
 */
int saved_state_load(struct server *server, struct trumpet_error *error);
/* Restores the incidents, installed templates and event state, once the stored events run. */
void saved_state_restore(struct server *server);
