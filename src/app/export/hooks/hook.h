/*
 * One named hook: its notifications, and the thread that delivers them. A hook lasts until
 * hooks_close, also if a reload removes its definition, so that what it has queued is delivered.
 * Private to this directory.
 *
 * The caller holds the context's lock, except for hook_free.
 */
#pragma once

#include "app/export/hooks/alerts.h"
#include "app/export/hooks/delivery.h"
#include "app/export/hooks/queue.h"
#include "app/export/hooks/writer.h"

enum hook_metric {
	HOOK_DELIVERIES,
	HOOK_FAILURES,
	HOOK_DROPS,
	HOOK_QUEUE_LENGTH,
	HOOK_METRIC_COUNT
};

struct hook {
	TAILQ_ENTRY(hook) link;
	struct hook_context *context;
	struct hook_writer *writer;
	/* The latest definition of each kind, or NULL. Only a reload gives a hook both. */
	struct hook_target *direct_target, *alert_target;
	bool is_alertmanager, receives_blind; /* for new notifications */

	struct notification_list opens, closes; /* every notification, oldest first */
	struct hook_queue queue;
	struct alert_schedule alerts;
	size_t memory;
	uint64_t metrics[HOOK_METRIC_COUNT];
	struct log_ratelimit drop_log_limit; /* of the thread that calls hooks_notify */

	/* Times are monotonic. */
	bool is_in_flight;
	uint64_t progress_ns; /* when a notification was last delivered or dropped */
	uint64_t failure_ns;  /* when the latest attempt failed; 0 if it succeeded */
	uint64_t alert_retry_ns, alert_retry_delay_ns, next_expiry_ns;

	pthread_t thread;
	CURL *http_client; /* this and the next are the thread's */
	struct log_ratelimit failure_log_limit;
	char name[];
};

/* Starts the thread. NULL if that fails or memory runs out. */
struct hook *hook_new(struct hook_context *context, struct hook_writer *writer, const char *name);
/* All hooks' threads must be joined, and the writer stopped. */
void hook_free(struct hook *hook);

/* NULL means that the hook is no longer defined. */
void hook_set_target(struct hook *hook, struct hook_target *target);

/* Adds a copy of the record, with a reference to `message`. NULL when memory runs out. */
struct notification *hook_add(struct hook *hook, const struct notification_record *record,
			      struct hook_message *message);
/* Turns a reserved notification into a close. With a NULL `message` it keeps that of the open. */
void hook_release(struct notification *reserved, struct hook_message *message, uint64_t closed_ns);

/* Removes a notification that is not in flight, without counting it. */
void hook_remove(struct notification *notification);

/* Ends the pause after a failure. */
void hook_retry_now(struct hook *hook);
/* Whether an attempt is in flight, or a notification awaits one. */
bool hook_has_work(const struct hook *hook);
