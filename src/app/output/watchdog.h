/*
 * The exit watchdog: once a process has been told to exit, it keeps a blocked standard output or
 * standard error from preventing that. The rest of the shutdown still runs. It uses SIGALRM, so it
 * is for programs and not for the plugin. The state is process-wide.
 */
#pragma once

enum { WATCHDOG_TIMEOUT_S = 2 };

/*
 * From now on, a standard stream that stays blocked for WATCHDOG_TIMEOUT_S is disconnected from its
 * reader: writes to standard output then fail, and those to standard error are discarded. It is
 * async-signal-safe.
 */
void watchdog_start(void);
/* Whether it has been running for WATCHDOG_TIMEOUT_S. */
bool watchdog_has_expired(void);
/* Whether a write to the descriptor would block now. That is never so for a regular file. */
bool watchdog_is_blocked(int fd);
