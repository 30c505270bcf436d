/*
 * The order in which programs and webhooks get their notifications. It reads no clock and does no
 * I/O. One lock must protect a subject table and all the queues that share it. Each operation is
 * linear in the number of hooks, and independent of the number of notifications.
 *
 * Only notifications of one subject (an event and group) are ordered, so a notification that keeps
 * failing delays no other subject:
 *
 * - One hook gets them in order of `sequence`.
 * - A close waits for the earlier opens on other hooks: block precedes unblock.
 * - An open waits for the earlier closes on other hooks, unless they are failing or waiting. It
 *   then overtakes them, and they are deferred until its own incident closes, so that an earlier
 *   incident's unblock does not undo this one's block.
 *
 * A first attempt starts as soon as the order allows. Retries are paced for the whole hook.
 */
#pragma once

#include "app/export/hooks/notification.h"
#include "util/map.h"

/* An open that cannot be delivered is dropped after this time. A close never is. */
constexpr uint64_t HOOK_OPEN_LIFETIME_NS = 600 * NS_PER_S;

TAILQ_HEAD(subject_queue_list, subject_queue);

struct hook_queue {
	struct map *subjects;		   /* shared by all hooks */
	struct subject_queue_list ready;   /* their first notification may be able to start */
	struct subject_queue_list retries; /* their first notification has failed */
	struct subject_queue_list waiters; /* of other hooks: opens that wait for a close here */
	uint64_t retry_ns, retry_delay_ns;
	bool has_promoted; /* hook_queue_start_next moved a close to the front of another queue */
	bool is_failing;   /* its latest attempt failed */
	uint64_t failing_since_ns;
	size_t length, close_count; /* of what was pushed and is not yet removed */
};

void hook_queue_init(struct hook_queue *queue, struct map *subjects);

/* Allocates all that the notification will need. False when memory runs out. */
bool hook_queue_attach(struct hook_queue *queue, struct notification *notification);
/* Appends an attached open or close. Its `sequence` must exceed all earlier ones. */
void hook_queue_push(struct notification *notification);
/* Detaches a notification, whether it is reserved, queued or in flight. */
void hook_queue_remove(struct notification *notification);

/* Returns the next notification to attempt, or NULL. Either of the next two must follow. */
struct notification *hook_queue_start_next(struct hook_queue *queue, uint64_t now_ns);
/* The caller then removes the notification. */
void hook_queue_record_success(struct notification *notification);
void hook_queue_record_failure(struct notification *notification, uint64_t now_ns);
/* When a retry is next due, or NEVER. Changes to other queues may also give this one work. */
uint64_t hook_queue_get_retry_time(const struct hook_queue *queue);

/*
 * Whether an open has been undeliverable for `lifetime_ns`: it is that old, and either its hook has
 * been failing for as long, or its subject is failing on that hook.
 */
bool hook_queue_is_expired(const struct notification *notification, uint64_t lifetime_ns,
			   uint64_t now_ns);

/* The delay that follows `delay_ns`, which is 0 before the first failure. */
static inline uint64_t hook_get_next_retry_delay(uint64_t delay_ns)
{
	return delay_ns ? min_u64(2 * delay_ns, 10 * NS_PER_S) : NS_PER_S / 2;
}
