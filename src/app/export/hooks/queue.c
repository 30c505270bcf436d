#include "app/export/hooks/queue.h"

#include <stdlib.h>

struct hook_subject {
	uint64_t id;
	LIST_HEAD(, subject_queue) queues;
};

/* The notifications of one subject for one hook. */
struct subject_queue {
	struct hook_subject *subject;
	LIST_ENTRY(subject_queue) subject_link;
	struct hook_queue *owner;
	struct notification_list notifications;
	size_t attached_count, open_count;
	uint64_t reserved_incident; /* whose close is attached but not yet pushed, or 0 */

	/* NULL while it is empty or in flight, or its first notification is a close that waits. */
	struct subject_queue_list *list;
	TAILQ_ENTRY(subject_queue) link;
	bool is_in_flight, has_failed; /* its first notification */
	bool is_deferred;	       /* until the reserved close is pushed */
};

void hook_queue_init(struct hook_queue *queue, struct map *subjects)
{
	*queue = (struct hook_queue){.subjects = subjects};
	TAILQ_INIT(&queue->ready);
	TAILQ_INIT(&queue->retries);
	TAILQ_INIT(&queue->waiters);
}

/* `list` may be NULL. */
static void move_to_list(struct subject_queue *queue, struct subject_queue_list *list)
{
	if (queue->list)
		TAILQ_REMOVE(queue->list, queue, link);
	queue->list = list;
	if (list)
		TAILQ_INSERT_TAIL(list, queue, link);
}

static void move_to_front(struct subject_queue *queue)
{
	move_to_list(queue, NULL);
	queue->list = &queue->owner->ready;
	TAILQ_INSERT_HEAD(queue->list, queue, link);
}

/* Makes hook_queue_start_next examine the queue again, if it is waiting. */
static void wake_queue(struct subject_queue *queue)
{
	if (TAILQ_EMPTY(&queue->notifications) || queue->is_in_flight ||
	    queue->list == &queue->owner->ready || queue->list == &queue->owner->retries)
		return;
	move_to_list(queue, queue->has_failed ? &queue->owner->retries : &queue->owner->ready);
}

/* Attaching and detaching */

static void free_subject_if_unused(struct map *subjects, struct hook_subject *subject)
{
	if (LIST_EMPTY(&subject->queues))
		map_delete_id(subjects, subject->id);
}

static struct subject_queue *get_subject_queue(struct hook_queue *owner,
					       struct hook_subject *subject)
{
	struct subject_queue *queue;

	LIST_FOREACH (queue, &subject->queues, subject_link)
		if (queue->owner == owner)
			return queue;
	queue = malloc(sizeof(*queue));
	if (!queue)
		return NULL;
	*queue = (struct subject_queue){.subject = subject, .owner = owner};
	TAILQ_INIT(&queue->notifications);
	LIST_INSERT_HEAD(&subject->queues, queue, subject_link);
	return queue;
}

bool hook_queue_attach(struct hook_queue *queue, struct notification *notification)
{
	struct hook_subject *subject =
		map_get_or_add_id(queue->subjects, notification->record.subject, sizeof(*subject));

	if (!subject)
		return false;
	notification->subject_queue = get_subject_queue(queue, subject);
	if (!notification->subject_queue) {
		free_subject_if_unused(queue->subjects, subject);
		return false;
	}
	notification->subject_queue->attached_count++;
	if (notification->record.state == NOTIFICATION_RESERVED)
		notification->subject_queue->reserved_incident = notification->record.incident;
	return true;
}

static bool is_open(const struct notification *notification)
{
	return notification->record.state == NOTIFICATION_OPEN;
}

void hook_queue_push(struct notification *notification)
{
	struct subject_queue *queue = notification->subject_queue;

	TAILQ_INSERT_TAIL(&queue->notifications, notification, link);
	queue->open_count += is_open(notification);
	queue->owner->close_count += !is_open(notification);
	queue->owner->length++;
	if (!is_open(notification) && notification->record.incident == queue->reserved_incident)
		queue->reserved_incident = 0;
	queue->is_deferred = false;
	wake_queue(queue);
}

static void unlink_notification(struct subject_queue *queue, struct notification *notification)
{
	if (notification == TAILQ_FIRST(&queue->notifications)) {
		queue->is_in_flight = queue->has_failed = false;
		move_to_list(queue, NULL);
	}
	TAILQ_REMOVE(&queue->notifications, notification, link);
	queue->open_count -= is_open(notification);
	queue->owner->close_count -= !is_open(notification);
	queue->owner->length--;
}

void hook_queue_remove(struct notification *notification)
{
	struct subject_queue *queue = notification->subject_queue, *sibling;
	struct hook_subject *subject = queue->subject;
	struct map *subjects = queue->owner->subjects;

	if (notification->record.state != NOTIFICATION_RESERVED)
		unlink_notification(queue, notification);
	LIST_FOREACH (sibling, &subject->queues, subject_link)
		wake_queue(sibling);
	if (--queue->attached_count)
		return;
	LIST_REMOVE(queue, subject_link);
	free(queue);
	free_subject_if_unused(subjects, subject);
}

/* Ordering across hooks */

static uint64_t get_first_sequence(const struct subject_queue *queue)
{
	return TAILQ_FIRST(&queue->notifications)->record.sequence;
}

static bool has_open_before(const struct subject_queue *queue, uint64_t sequence)
{
	const struct notification *first = TAILQ_FIRST(&queue->notifications);

	if (!queue->open_count)
		return false;
	while (!is_open(first))
		first = TAILQ_NEXT(first, link);
	return first->record.sequence < sequence;
}

/* A hook that also has opens queued gets those after the closes, so it needs no other order. */
static bool has_only_closes_before(const struct subject_queue *queue, uint64_t sequence)
{
	return !TAILQ_EMPTY(&queue->notifications) && !queue->open_count &&
	       get_first_sequence(queue) < sequence;
}

static bool is_close_blocked(const struct subject_queue *queue)
{
	const struct subject_queue *sibling;

	LIST_FOREACH (sibling, &queue->subject->queues, subject_link)
		if (has_open_before(sibling, get_first_sequence(queue)))
			return true;
	return queue->is_deferred;
}

/* If the open has to wait, this also puts its queue among the waiters. */
static bool try_start_open(struct subject_queue *queue)
{
	const struct notification_record *open = &TAILQ_FIRST(&queue->notifications)->record;
	struct subject_queue *sibling;

	LIST_FOREACH (sibling, &queue->subject->queues, subject_link) {
		if (!has_only_closes_before(sibling, open->sequence))
			continue;
		if (!sibling->is_in_flight) {
			if (sibling->has_failed || sibling->owner->is_failing ||
			    is_close_blocked(sibling))
				continue;
			move_to_front(sibling);
			queue->owner->has_promoted = true;
		}
		move_to_list(queue, &sibling->owner->waiters);
		return false;
	}
	LIST_FOREACH (sibling, &queue->subject->queues, subject_link)
		if (has_only_closes_before(sibling, open->sequence) &&
		    sibling->reserved_incident == open->incident)
			sibling->is_deferred = true;
	return true;
}

/* Attempts */

struct notification *hook_queue_start_next(struct hook_queue *queue, uint64_t now_ns)
{
	queue->has_promoted = false;
	for (;;) {
		struct subject_queue *next =
			TAILQ_FIRST(now_ns >= hook_queue_get_retry_time(queue) ? &queue->retries
									       : &queue->ready);

		if (!next)
			return NULL;
		move_to_list(next, NULL);

		struct notification *first = TAILQ_FIRST(&next->notifications);

		if (is_open(first) ? try_start_open(next) : !is_close_blocked(next)) {
			next->is_in_flight = true;
			return first;
		}
	}
}

void hook_queue_record_success(struct notification *notification)
{
	struct hook_queue *owner = notification->subject_queue->owner;

	owner->is_failing = false;
	if (notification->subject_queue->has_failed)
		owner->retry_ns = owner->retry_delay_ns = 0;
}

void hook_queue_record_failure(struct notification *notification, uint64_t now_ns)
{
	struct subject_queue *queue = notification->subject_queue;
	struct hook_queue *owner = queue->owner;

	if (queue->has_failed || TAILQ_EMPTY(&owner->retries)) {
		owner->retry_delay_ns =
			hook_get_next_retry_delay(queue->has_failed ? owner->retry_delay_ns : 0);
		owner->retry_ns = now_ns + owner->retry_delay_ns;
	}
	if (!owner->is_failing)
		owner->failing_since_ns = now_ns;
	owner->is_failing = queue->has_failed = true;
	queue->is_in_flight = false;
	move_to_list(queue, &owner->retries);
	while (!TAILQ_EMPTY(&owner->waiters))
		wake_queue(TAILQ_FIRST(&owner->waiters));
}

uint64_t hook_queue_get_retry_time(const struct hook_queue *queue)
{
	return TAILQ_EMPTY(&queue->retries) ? NEVER : queue->retry_ns;
}

bool hook_queue_is_expired(const struct notification *notification, uint64_t lifetime_ns,
			   uint64_t now_ns)
{
	const struct subject_queue *queue = notification->subject_queue;
	const struct hook_queue *owner = queue->owner;

	return now_ns >= notification->queued_ns + lifetime_ns &&
	       (queue->has_failed ||
		(owner->is_failing && now_ns >= owner->failing_since_ns + lifetime_ns));
}
