/*
 * A consumer of live results: `tem watch`, or the server's standard output. Writes never block.
 * Lines beyond a 16 MiB backlog are dropped and counted, and a client receives the count. The
 * server's lock guards a subscriber while it is registered.
 */
#pragma once

#include "app/output/output_writer.h"
#include "app/output/spool.h"

struct subscriber_options {
	int fd;
	bool is_client; /* `fd` is a connection on the command socket */
	bool json;
	char *const *events; /* names to show, or none for all; must outlive the subscriber */
	size_t event_count;
};

struct subscriber {
	struct subscriber_options options;
	struct output_writer writer;
	struct spool *spool;
	struct buffer message;
	uint64_t unnotified_drops, new_drops; /* in lines */
};

int subscriber_open(struct subscriber *subscriber, const struct subscriber_options *options,
		    struct trumpet_error *error);
/* Blocks until the backlog is written or the peer disconnects. Accepts all zeros. */
void subscriber_close(struct subscriber *subscriber);

/* Returns the writer for results of `event`, or NULL if filtered out. A NULL `event` matches. */
struct output_writer *subscriber_get_writer(struct subscriber *subscriber, const char *event);
/* Queues encoded messages for a client, which count as `line_count` lines if they are dropped. */
void subscriber_queue_messages(struct subscriber *subscriber, const struct buffer *messages,
			       size_t line_count);
/* Queues the buffered output. Returns the number of lines dropped since the last call. */
uint64_t subscriber_flush(struct subscriber *subscriber);
/* A logger's callback, which queues the message for a client's standard error. */
void subscriber_log(enum trumpet_log_level level, const char *message, void *subscriber);
