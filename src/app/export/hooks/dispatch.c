/* Which hooks get an incident, and the closes that are reserved for it. */
#include "app/export/hooks/dispatch.h"

#include <inttypes.h>

#include "util/clock.h"
#include "util/hash.h"

/* Reserved closes */

static uint64_t hash_incident(uint64_t id)
{
	return hash_pair(id, 0);
}

struct reservation_key {
	uint64_t incident;
	const struct hook *hook; /* NULL matches any */
};

static bool is_reservation(const void *item, const void *argument)
{
	const struct notification *notification = item;
	const struct reservation_key *key = argument;

	return notification->record.incident == key->incident &&
	       (!key->hook || notification->hook == key->hook);
}

static struct notification *find_reserved(const struct hooks *hooks, uint64_t incident,
					  const struct hook *hook)
{
	return map_find(&hooks->reserved, hash_incident(incident), is_reservation,
			&(struct reservation_key){incident, hook});
}

static void release_reserved(struct hooks *hooks, struct notification *reserved,
			     struct hook_message *message, uint64_t closed_ns)
{
	map_remove(&hooks->reserved, hash_incident(reserved->record.incident), reserved);
	hook_release(reserved, message, closed_ns);
}

static struct notification *add_notification(struct hooks *hooks, struct hook *hook,
					     const struct notification_record *record,
					     struct hook_message *message)
{
	struct notification *notification = hook_add(hook, record, message);

	if (!notification || record->state != NOTIFICATION_RESERVED ||
	    map_add(&hooks->reserved, hash_incident(record->incident), notification))
		return notification;
	hook_remove(notification);
	return NULL;
}

/* Routing */

static bool contains_name(const char *const *names, uint32_t count, const char *name)
{
	for (uint32_t i = 0; i < count; i++)
		if (!strcmp(names[i], name))
			return true;
	return false;
}

static bool is_open_receiver(const struct hook *hook, const struct trumpet_incident *incident)
{
	return incident->blind ? hook->receives_blind
			       : contains_name(incident->hooks, incident->hook_count, hook->name);
}

static bool is_close_receiver(const struct hook *hook, const struct trumpet_incident *incident)
{
	if (incident->blind)
		return hook->receives_blind;
	return contains_name(incident->close_hooks, incident->close_hook_count, hook->name) ||
	       (hook->is_alertmanager && is_open_receiver(hook, incident));
}

/* Whether the close is reserved from the moment when the incident opens. */
static bool needs_reservation(const struct hook *hook, const struct trumpet_incident *incident)
{
	return hook->is_alertmanager ? is_open_receiver(hook, incident)
				     : is_close_receiver(hook, incident);
}

static bool is_full(const struct hook *hook)
{
	return hook->memory >= hook->context->memory_limit;
}

/* The state of routing one incident to the hooks. */
struct hook_dispatch {
	struct hooks *hooks;
	const struct trumpet_incident *incident;
	struct hook_message *message; /* NULL if memory ran out */
	uint64_t subject;
	struct hook *dropping_hook; /* one that dropped a notification, to log */
};

static bool enqueue_notification(struct hook_dispatch *dispatch, struct hook *hook,
				 enum notification_state state)
{
	struct hooks *hooks = dispatch->hooks;
	const uint64_t sequence = hooks->context.next_sequence++;
	const struct notification_record record = {
		.id = sequence,
		.sequence = sequence,
		.state = state,
		.is_alert = hook->is_alertmanager,
		.incident = dispatch->incident->id,
		.subject = dispatch->subject,
		.start_ns = dispatch->incident->start_ns,
		.closed_ns = dispatch->incident->closed_ns,
	};
	struct notification *notification =
		dispatch->message ? add_notification(hooks, hook, &record, dispatch->message)
				  : NULL;

	if (notification)
		hook_writer_update(&hooks->writer, notification);
	return notification;
}

static void count_drop(struct hook_dispatch *dispatch, struct hook *hook)
{
	hook->metrics[HOOK_DROPS]++;
	dispatch->dropping_hook = hook;
}

/*
 * Reserves the incident's closes on programs and webhooks. It refuses if one of them is full, so
 * that no open is queued without its close, or if every one that gets the open is full.
 */
static bool reserve_direct_closes(struct hook_dispatch *dispatch)
{
	struct hook *hook;
	const struct trumpet_incident *incident = dispatch->incident;
	size_t open_count = 0, full_count = 0;

	TAILQ_FOREACH (hook, &dispatch->hooks->all, link) {
		if (hook->is_alertmanager)
			continue;
		if (is_close_receiver(hook, incident) && is_full(hook))
			return false;
		open_count += is_open_receiver(hook, incident);
		full_count += is_open_receiver(hook, incident) && is_full(hook);
	}
	if (open_count && full_count == open_count)
		return false;
	TAILQ_FOREACH (hook, &dispatch->hooks->all, link)
		if (!hook->is_alertmanager && is_close_receiver(hook, incident) &&
		    !enqueue_notification(dispatch, hook, NOTIFICATION_RESERVED))
			return false;
	return true;
}

static void dispatch_open(struct hook_dispatch *dispatch)
{
	struct hook *hook;
	const struct trumpet_incident *incident = dispatch->incident;
	const bool has_reserved = reserve_direct_closes(dispatch);

	if (!has_reserved)
		map_get_or_add_id(&dispatch->hooks->dropped_opens, incident->id,
				  sizeof(incident->id));
	TAILQ_FOREACH (hook, &dispatch->hooks->all, link) {
		if (!is_open_receiver(hook, incident))
			continue;

		/* A hook that has just reserved the close had capacity for the open too. */
		const bool is_admitted =
			hook->is_alertmanager ? !is_full(hook)
					      : has_reserved && (!is_full(hook) ||
								 is_close_receiver(hook, incident));

		if (!is_admitted ||
		    !enqueue_notification(dispatch, hook,
					  hook->is_alertmanager ? NOTIFICATION_RESERVED
								: NOTIFICATION_OPEN))
			count_drop(dispatch, hook);
	}
}

/* An edit to the event may have changed its hooks. The close goes to both the old and the new. */
static void dispatch_close(struct hook_dispatch *dispatch)
{
	struct hook *hook;
	const struct trumpet_incident *incident = dispatch->incident;
	struct hooks *hooks = dispatch->hooks;
	const uint64_t id = incident->id;
	const bool was_open_dropped = map_delete_id(&hooks->dropped_opens, id);

	TAILQ_FOREACH (hook, &hooks->all, link) {
		if (!is_close_receiver(hook, incident) || find_reserved(hooks, id, hook))
			continue;
		if (is_full(hook) || (was_open_dropped && !hook->is_alertmanager) ||
		    !enqueue_notification(dispatch, hook, NOTIFICATION_CLOSE))
			count_drop(dispatch, hook);
	}
	for (struct notification *reserved; (reserved = find_reserved(hooks, id, NULL));)
		release_reserved(hooks, reserved, dispatch->message, incident->closed_ns);
}

/* The open may have been delivered, so the memory limit does not apply. */
static void dispatch_resume(struct hook_dispatch *dispatch)
{
	struct hook *hook;

	TAILQ_FOREACH (hook, &dispatch->hooks->all, link) {
		struct notification *reserved =
			find_reserved(dispatch->hooks, dispatch->incident->id, hook);

		if (reserved)
			reserved->is_orphan = false;
		else if (needs_reservation(hook, dispatch->incident))
			enqueue_notification(dispatch, hook, NOTIFICATION_RESERVED);
	}
}

static bool has_receiver(const struct hooks *hooks, const struct trumpet_incident *incident)
{
	struct hook *hook;

	TAILQ_FOREACH (hook, &hooks->all, link)
		if (is_open_receiver(hook, incident) || is_close_receiver(hook, incident))
			return true;
	return false;
}

static void dispatch_incident(struct hooks *hooks, const struct trumpet_incident *incident,
			      void (*route)(struct hook_dispatch *dispatch))
{
	struct hook_dispatch dispatch = {.hooks = hooks, .incident = incident};

	pthread_mutex_lock(&hooks->context.lock);
	if (has_receiver(hooks, incident) || find_reserved(hooks, incident->id, NULL)) {
		if (hook_compute_subject(incident, &dispatch.subject))
			dispatch.message =
				hook_message_format(incident, hooks->context.owner.page_url);
		pthread_cond_broadcast(&hooks->context.changed);
	}
	route(&dispatch);
	pthread_mutex_unlock(&hooks->context.lock);
	hook_message_unref(dispatch.message);
	if (dispatch.dropping_hook)
		logger_warn_ratelimited(
			hooks->context.owner.logger, &dispatch.dropping_hook->drop_log_limit,
			clock_get_ns(CLOCK_MONOTONIC),
			"hook %s is missing incident %" PRIu64
			": it, or a close hook of the event, has reached --hook-memory",
			dispatch.dropping_hook->name, incident->id);
}

void hooks_notify(struct hooks *hooks, const struct trumpet_incident *incident)
{
	dispatch_incident(hooks, incident, incident->open ? dispatch_open : dispatch_close);
}

void hooks_resume(struct hooks *hooks, const struct trumpet_incident *incident)
{
	dispatch_incident(hooks, incident, dispatch_resume);
}

void hooks_close_orphans(struct hooks *hooks)
{
	struct hook *hook;
	const uint64_t now_ns = clock_get_ns(CLOCK_REALTIME);
	struct notification *notification;

	LOCK_GUARD(&hooks->context.lock);
	TAILQ_FOREACH (hook, &hooks->all, link)
		TAILQ_FOREACH (notification, &hook->closes, hook_link)
			if (notification->is_orphan &&
			    notification->record.state == NOTIFICATION_RESERVED)
				release_reserved(hooks, notification, NULL, now_ns);
	pthread_cond_broadcast(&hooks->context.changed);
}

bool dispatch_restore(struct hooks *hooks, struct hook *hook,
		      const struct notification_record *record)
{
	struct hook_message *message = hook_message_new(record->message);
	struct notification *notification =
		message ? add_notification(hooks, hook, record, message) : NULL;

	hook_message_unref(message);
	if (!notification)
		return false;
	notification->may_be_stored = notification->is_stored = notification->is_orphan = true;
	hooks->context.next_sequence = max_u64(hooks->context.next_sequence, record->sequence + 1);
	/* With no Alertmanager to renew it, an alert expires by itself. */
	if (record->is_alert && !hook->alert_target) {
		if (record->state == NOTIFICATION_RESERVED)
			map_remove(&hooks->reserved, hash_incident(record->incident), notification);
		hook_remove(notification);
	}
	return true;
}
