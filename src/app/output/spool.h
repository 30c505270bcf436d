/*
 * Buffers lines for a descriptor that may block. The spool's own thread writes them, so adding
 * never waits for the reader; past a size limit, complete lines are dropped. Any thread may add.
 */
#pragma once

#include "util/buffer.h"
#include "util/log.h"

struct spool;

struct spool_options {
	int fd;		/* the spool writes to a duplicate */
	size_t limit;	/* bytes that may be pending, besides those being written */
	bool is_socket; /* spool_add then tries a non-blocking send first */
	/* Called once, on the spool's thread, if a write fails. May be NULL. */
	void (*on_write_error)(void);
	/* spool_close times out on a blocked reader even if the exit watchdog was never started. */
	bool has_close_timeout;
};

int spool_open(const struct spool_options *options, struct spool **opened,
	       struct trumpet_error *error);
/*
 * Waits until everything is written, and frees the spool, which may be NULL. Fails with -EPIPE if
 * the reader closed, and with -ETIMEDOUT if it is still blocked when the exit watchdog has expired.
 */
int spool_close(struct spool *spool, struct trumpet_error *error);

/* Returns false if the line was dropped. */
bool spool_add(struct spool *spool, const struct buffer *line);
/* Sets `logger` to one that spools its messages to standard error, in the format of cli_log. */
int spool_open_logger(struct logger *logger, struct trumpet_error *error);
/* Does nothing for any other logger. */
void spool_close_logger(struct logger logger);
