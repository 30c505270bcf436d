#include "app/export/hooks/hook.h"

#include <errno.h>

#include "app/export/hooks/alert_json.h"
#include "app/export/hooks/delivery.h"
#include "app/export/hooks/slack_json.h"
#include "util/clock.h"
#include "util/thread.h"

constexpr uint64_t EXPIRY_INTERVAL_NS = 10 * NS_PER_S;

enum {
	ALERT_BATCH_SIZE = 256,
	INDEX_BYTES = 192, /* an estimate of a notification's subject, queue and map slots */
};

/* Notifications */

/* Adds (1) or subtracts (-1) the notification's part of the hook's totals. */
static void account_notification(const struct notification *notification, int64_t sign)
{
	const struct notification_record *record = &notification->record;
	struct hook *hook = notification->hook;

	hook->memory += sign * (sizeof(*notification) + INDEX_BYTES + notification->message->size);
	if (record->state != NOTIFICATION_RESERVED ||
	    (record->is_alert && !record->resolve_after_ns))
		hook->metrics[HOOK_QUEUE_LENGTH] += sign;
}

static struct notification_list *get_hook_list(const struct notification *notification)
{
	struct hook *hook = notification->hook;

	return notification->record.state == NOTIFICATION_OPEN ? &hook->opens : &hook->closes;
}

static void set_message(struct notification *notification, struct hook_message *message)
{
	hook_message_unref(notification->message);
	notification->message = hook_message_ref(message);
	notification->record.message = message->text;
}

struct notification *hook_add(struct hook *hook, const struct notification_record *record,
			      struct hook_message *message)
{
	struct notification *notification = malloc(sizeof(*notification));

	if (!notification)
		return NULL;
	*notification = (struct notification){
		.record = *record, .hook = hook, .queued_ns = clock_get_ns(CLOCK_MONOTONIC)};
	notification->record.hook = hook->name;
	if (record->is_alert ? !alerts_add(&hook->alerts, notification)
			     : !hook_queue_attach(&hook->queue, notification)) {
		free(notification);
		return NULL;
	}
	set_message(notification, message);
	if (!record->is_alert && record->state != NOTIFICATION_RESERVED)
		hook_queue_push(notification);
	TAILQ_INSERT_TAIL(get_hook_list(notification), notification, hook_link);
	account_notification(notification, 1);
	return notification;
}

void hook_release(struct notification *reserved, struct hook_message *message, uint64_t closed_ns)
{
	struct hook *hook = reserved->hook;

	account_notification(reserved, -1);
	if (message)
		set_message(reserved, message);
	reserved->record.state = NOTIFICATION_CLOSE;
	reserved->record.sequence = hook->context->next_sequence++;
	reserved->record.closed_ns = closed_ns;
	account_notification(reserved, 1);
	if (reserved->record.is_alert)
		alerts_close(&hook->alerts, reserved);
	else
		hook_queue_push(reserved);
	hook_writer_update(hook->writer, reserved);
}

void hook_remove(struct notification *notification)
{
	struct hook *hook = notification->hook;

	if (notification->record.is_alert)
		alerts_remove(&hook->alerts, notification);
	else
		hook_queue_remove(notification);
	TAILQ_REMOVE(get_hook_list(notification), notification, hook_link);
	account_notification(notification, -1);
	hook_writer_delete(hook->writer, notification);
}

static void finish_notification(struct notification *notification, enum hook_metric outcome)
{
	notification->hook->metrics[outcome]++;
	notification->hook->progress_ns = clock_get_ns(CLOCK_MONOTONIC);
	hook_remove(notification);
}

/* Attempts. The thread holds the lock except between begin_attempt and end_attempt. */

static struct hook_target *begin_attempt(struct hook *hook, struct hook_target *target)
{
	hook->is_in_flight = true;
	target = target ? hook_target_ref(target) : NULL;
	pthread_mutex_unlock(&hook->context->lock);
	return target;
}

/* Sends `message`, which is NULL if memory ran out, and returns whether it was delivered. */
static bool end_attempt(struct hook *hook, struct hook_target *target, const char *message)
{
	struct hook_context *context = hook->context;
	const struct hook_attempt attempt = {message, context->timeout_ns, &context->is_abandoned};
	struct trumpet_error error;
	int rc;

	if (!target)
		rc = error_set(&error, ENOENT,
			       "it has stored notifications, but is no longer defined");
	else if (!message)
		rc = error_no_memory(&error);
	else if (target->url)
		rc = deliver_to_url(&hook->http_client, target->url, &attempt, &error);
	else
		rc = deliver_to_program(&target->program, &attempt, &error);
	hook_target_unref(target);
	if (rc && !context->is_abandoned)
		logger_warn_ratelimited(context->owner.logger, &hook->failure_log_limit,
					clock_get_ns(CLOCK_MONOTONIC), "hook %s failed: %s",
					hook->name, error.message);

	pthread_mutex_lock(&context->lock);
	hook->is_in_flight = false;
	hook->failure_ns = rc ? clock_get_ns(CLOCK_MONOTONIC) : 0;
	hook->metrics[HOOK_FAILURES] += rc != 0;
	pthread_cond_broadcast(&context->changed);
	return !rc;
}

/* At exit no open is retried, since it would keep its close from being delivered. */
static void drop_expired_opens(struct hook *hook, uint64_t now_ns)
{
	const uint64_t lifetime_ns = hook->context->is_draining ? 0 : HOOK_OPEN_LIFETIME_NS;
	struct notification *next = TAILQ_FIRST(&hook->opens);
	size_t count = 0;

	if (lifetime_ns && now_ns < hook->next_expiry_ns)
		return;
	hook->next_expiry_ns = now_ns + EXPIRY_INTERVAL_NS;
	while (next && now_ns >= next->queued_ns + lifetime_ns) {
		struct notification *open = next;

		next = TAILQ_NEXT(open, hook_link);
		if (hook_queue_is_expired(open, lifetime_ns, now_ns)) {
			finish_notification(open, HOOK_DROPS);
			count++;
		}
	}
	if (!count)
		return;
	pthread_mutex_unlock(&hook->context->lock);
	logger_printf(hook->context->owner.logger, TRUMPET_LOG_WARNING,
		      "hook %s keeps failing: dropped the opens of %zu incidents", hook->name,
		      count);
	pthread_mutex_lock(&hook->context->lock);
}

/* Returns whether it made an attempt. */
static bool deliver_notification(struct hook *hook)
{
	struct notification *notification =
		hook_queue_start_next(&hook->queue, clock_get_ns(CLOCK_MONOTONIC));

	/* The promoted close belongs to another thread, which may be asleep. */
	if (hook->queue.has_promoted)
		pthread_cond_broadcast(&hook->context->changed);
	if (!notification)
		return false;
	hook_writer_wait(hook->writer, notification);

	/* Once it is queued, only this thread changes a notification's record and message. */
	struct hook_target *target = begin_attempt(hook, hook->direct_target);
	struct hook_message *message =
		notification->record.state == NOTIFICATION_CLOSE
			? hook_message_as_closed(notification->message,
						 notification->record.closed_ns)
			: hook_message_ref(notification->message);
	const bool is_slack = message && target && target->is_slack;
	char *slack_body = is_slack ? slack_json_format(message->text) : NULL;

	if (end_attempt(hook, target, is_slack ? slack_body : message ? message->text : NULL)) {
		hook_queue_record_success(notification);
		finish_notification(notification, HOOK_DELIVERIES);
	} else {
		hook_queue_record_failure(notification, hook->failure_ns);
		drop_expired_opens(hook, hook->failure_ns);
	}
	free(slack_body);
	hook_message_unref(message);
	return true;
}

/* Alertmanager */

struct alert_batch {
	struct alert_update updates[ALERT_BATCH_SIZE];
	struct hook_message *messages[ALERT_BATCH_SIZE];
	size_t count;
};

static void fill_alert_batch(struct hook *hook, struct alert_batch *batch)
{
	const uint64_t now_ns = clock_get_ns(CLOCK_REALTIME);
	struct alert_update update;

	batch->count = 0;
	while (batch->count < ALERT_BATCH_SIZE && alerts_pop_due(&hook->alerts, now_ns, &update)) {
		if (update.action == ALERT_SUPERSEDE) {
			finish_notification(update.notification, HOOK_DELIVERIES);
			continue;
		}
		batch->messages[batch->count] = hook_message_ref(update.notification->message);
		batch->updates[batch->count++] = update;
	}
}

/* Releases the batch's messages. Returns NULL when memory runs out. */
static char *format_alert_batch(const struct alert_batch *batch, const char *instance)
{
	json_t *alerts = json_array();

	for (size_t i = 0; i < batch->count; i++) {
		json_array_append_new(alerts, alert_json_new(batch->messages[i]->text, instance,
							     batch->updates[i].ends_ns));
		hook_message_unref(batch->messages[i]);
	}

	char *body =
		json_array_size(alerts) == batch->count ? json_dumps(alerts, JSON_COMPACT) : NULL;

	json_decref(alerts);
	return body;
}

static void complete_alert_update(struct hook *hook, const struct alert_update *update,
				  uint64_t now_ns)
{
	struct notification *alert = update->notification;
	const bool is_first = !alert->record.resolve_after_ns;

	if (update->action == ALERT_RESOLVE)
		return finish_notification(alert, HOOK_DELIVERIES);
	account_notification(alert, -1);
	alerts_record_success(&hook->alerts, update, now_ns);
	account_notification(alert, 1);
	if (!is_first)
		return;
	hook->metrics[HOOK_DELIVERIES]++;
	hook_writer_update(hook->writer, alert);
}

/* Returns whether it made an attempt. */
static bool deliver_alerts(struct hook *hook)
{
	struct alert_batch batch;

	if (!hook->alerts.subjects.count || clock_get_ns(CLOCK_MONOTONIC) < hook->alert_retry_ns)
		return false;
	fill_alert_batch(hook, &batch);
	if (!batch.count)
		return false;

	struct hook_target *target = begin_attempt(hook, hook->alert_target);
	char *body = format_alert_batch(&batch, hook->context->owner.instance);
	const bool is_delivered = end_attempt(hook, target, body);
	const uint64_t now_ns = clock_get_ns(CLOCK_REALTIME);

	free(body);
	for (size_t i = 0; i < batch.count; i++) {
		if (is_delivered)
			complete_alert_update(hook, &batch.updates[i], now_ns);
		else
			alerts_record_failure(&hook->alerts, &batch.updates[i]);
	}
	hook->alert_retry_delay_ns =
		is_delivered ? 0 : hook_get_next_retry_delay(hook->alert_retry_delay_ns);
	hook->alert_retry_ns = hook->failure_ns + hook->alert_retry_delay_ns;
	return true;
}

/* The thread */

static void *run_hook(void *argument)
{
	struct hook *hook = argument;
	struct hook_context *context = hook->context;

	pthread_mutex_lock(&context->lock);
	while (!context->is_stopping) {
		const bool has_attempted = deliver_notification(hook);

		if (deliver_alerts(hook) || has_attempted)
			continue;

		const uint64_t alerts_ns = hook->alerts.subjects.count
						   ? clock_get_ns(CLOCK_MONOTONIC) + NS_PER_S / 2
						   : NEVER;

		thread_wait_until(&context->changed, &context->lock,
				  min_u64(alerts_ns, hook_queue_get_retry_time(&hook->queue)));
	}
	pthread_mutex_unlock(&context->lock);
	curl_easy_cleanup(hook->http_client);
	return NULL;
}

struct hook *hook_new(struct hook_context *context, struct hook_writer *writer, const char *name)
{
	struct hook *hook = calloc(1, sizeof(*hook) + strlen(name) + 1);

	if (!hook)
		return NULL;
	hook->context = context;
	hook->writer = writer;
	memcpy(hook->name, name, strlen(name) + 1);
	TAILQ_INIT(&hook->opens);
	TAILQ_INIT(&hook->closes);
	hook_queue_init(&hook->queue, &context->subjects);
	alerts_init(&hook->alerts, context->min_alert_duration_ns);
	if (!thread_start(&hook->thread, "trumpet-hook", run_hook, hook, NULL))
		return hook;
	free(hook);
	return NULL;
}

static void remove_all(struct notification_list *list)
{
	for (struct notification *next, *notification = TAILQ_FIRST(list); notification;
	     notification = next) {
		next = TAILQ_NEXT(notification, hook_link);
		hook_remove(notification);
	}
}

void hook_free(struct hook *hook)
{
	remove_all(&hook->opens);
	remove_all(&hook->closes);
	alerts_free(&hook->alerts);
	hook_target_unref(hook->direct_target);
	hook_target_unref(hook->alert_target);
	free(hook);
}

void hook_set_target(struct hook *hook, struct hook_target *target)
{
	hook->receives_blind = target && target->receives_blind;
	if (!target)
		return;

	struct hook_target **latest =
		target->is_alertmanager ? &hook->alert_target : &hook->direct_target;

	hook_target_ref(target);
	hook_target_unref(*latest);
	*latest = target;
	hook->is_alertmanager = target->is_alertmanager;
	hook_retry_now(hook);
}

void hook_retry_now(struct hook *hook)
{
	hook->queue.retry_ns = hook->alert_retry_ns = 0;
}

bool hook_has_work(const struct hook *hook)
{
	return hook->is_in_flight || hook->queue.length || !TAILQ_EMPTY(&hook->alerts.ready);
}
