/* SIGHUP as a request to read the configuration again. The state is process-wide. */
#pragma once

#include "util/log.h"

/* Keeps SIGHUP pending until reload_start. cli_main calls it for a command with `has_reload`. */
void reload_block_signal(void);

/*
 * Calls `reload` after each SIGHUP, on a thread of its own, and logs the outcome. A `reload` that
 * fails must have changed nothing.
 */
int reload_start(int (*reload)(void *user, struct trumpet_error *error), void *user,
		 struct logger logger, struct trumpet_error *error);
/* Waits for a reload in progress. Later signals have no effect. */
void reload_stop(void);

/*
 * False for NULL, and for a pipe or terminal, whose content was consumed at start-up and stays in
 * effect. True for a file that is missing, so that reading it reports the error.
 */
bool reload_can_reread(const char *path);
