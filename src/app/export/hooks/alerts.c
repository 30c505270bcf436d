#include "app/export/hooks/alerts.h"

/* Alertmanager's defaults, and the period at which it deletes empty groups. */
constexpr uint64_t GROUP_WAIT_NS = 30 * NS_PER_S;
constexpr uint64_t GROUP_INTERVAL_NS = 300 * NS_PER_S;
constexpr uint64_t GROUP_CLEANUP_NS = 30 * NS_PER_S;
constexpr uint64_t FLUSH_MARGIN_NS = 10 * NS_PER_S;

/* The first lifetime is short, so that an alert also ends on time if this process exits. */
constexpr uint64_t FIRST_LIFETIME_NS = GROUP_WAIT_NS + FLUSH_MARGIN_NS;
constexpr uint64_t RENEWAL_NS = 60 * NS_PER_S;
constexpr uint64_t LIFETIME_NS = 4 * RENEWAL_NS;

static_assert(RENEWAL_NS + NS_PER_S < ALERT_WHEEL_SECONDS * NS_PER_S);

struct alert_subject {
	uint64_t id;
	size_t alert_count;
};

void alerts_init(struct alert_schedule *schedule, uint64_t min_duration_ns)
{
	*schedule = (struct alert_schedule){.min_duration_ns = min_duration_ns};
	TAILQ_INIT(&schedule->ready);
	for (size_t i = 0; i < ALERT_WHEEL_SECONDS; i++)
		TAILQ_INIT(&schedule->wheel[i]);
}

void alerts_free(struct alert_schedule *schedule)
{
	map_free(&schedule->subjects);
}

/* `list` may be NULL. */
static void move_alert(struct notification *alert, struct notification_list *list)
{
	if (alert->alert_list)
		TAILQ_REMOVE(alert->alert_list, alert, link);
	alert->alert_list = list;
	if (list)
		TAILQ_INSERT_TAIL(list, alert, link);
}

/* A time beyond the wheel makes the alert due early, and alerts_pop_due then reschedules it. */
static void schedule_alert(struct alert_schedule *schedule, struct notification *alert,
			   uint64_t due_ns)
{
	const uint64_t second = max_u64(due_ns / NS_PER_S, schedule->wheel_second) + 1;

	move_alert(alert, &schedule->wheel[second % ALERT_WHEEL_SECONDS]);
}

bool alerts_add(struct alert_schedule *schedule, struct notification *alert)
{
	struct alert_subject *subject =
		map_get_or_add_id(&schedule->subjects, alert->record.subject, sizeof(*subject));

	if (!subject)
		return false;
	subject->alert_count++;
	/* It goes before the renewals, which can wait. */
	alert->alert_list = &schedule->ready;
	TAILQ_INSERT_HEAD(&schedule->ready, alert, link);
	return true;
}

void alerts_close(struct alert_schedule *schedule, struct notification *alert)
{
	if (alert->alert_list && alert->alert_list != &schedule->ready)
		move_alert(alert, &schedule->ready);
}

void alerts_remove(struct alert_schedule *schedule, struct notification *alert)
{
	struct alert_subject *subject = map_find_by_id(&schedule->subjects, alert->record.subject);

	move_alert(alert, NULL);
	if (!--subject->alert_count)
		map_delete_id(&schedule->subjects, subject->id);
}

static void advance_wheel(struct alert_schedule *schedule, uint64_t now_ns)
{
	const uint64_t now_second = now_ns / NS_PER_S;
	const uint64_t count =
		min_u64(sub_saturate_u64(now_second, schedule->wheel_second), ALERT_WHEEL_SECONDS);

	for (uint64_t second = now_second - count + 1; second <= now_second; second++) {
		struct notification_list *due = &schedule->wheel[second % ALERT_WHEEL_SECONDS];

		while (!TAILQ_EMPTY(due))
			move_alert(TAILQ_FIRST(due), &schedule->ready);
	}
	schedule->wheel_second = now_second;
}

/*
 * Returns how long a new alert must fire for a flush to see it. After a quiet period its group is
 * new. Otherwise the group may have had its first flush, which comes at once if any of its alerts
 * started more than `group_wait` ago.
 */
static uint64_t compute_min_duration(struct alert_schedule *schedule,
				     const struct notification *alert, uint64_t now_ns)
{
	if (now_ns > schedule->last_sent_ns + GROUP_INTERVAL_NS + GROUP_CLEANUP_NS) {
		schedule->first_flush_ns = now_ns + GROUP_WAIT_NS;
		schedule->last_sent_ns = now_ns;
	}

	const bool precedes_first_flush = now_ns + NS_PER_S < schedule->first_flush_ns;

	if (alert->record.start_ns + GROUP_WAIT_NS < now_ns)
		schedule->first_flush_ns = now_ns;
	return (precedes_first_flush ? GROUP_WAIT_NS : GROUP_INTERVAL_NS) + FLUSH_MARGIN_NS;
}

static bool is_held_back(const struct notification *alert, uint64_t now_ns)
{
	return alert->record.state == NOTIFICATION_CLOSE && now_ns < alert->record.resolve_after_ns;
}

bool alerts_pop_due(struct alert_schedule *schedule, uint64_t now_ns, struct alert_update *update)
{
	struct notification *alert;

	advance_wheel(schedule, now_ns);
	while ((alert = TAILQ_FIRST(&schedule->ready)) && is_held_back(alert, now_ns))
		schedule_alert(schedule, alert, alert->record.resolve_after_ns);
	if (!alert)
		return false;
	move_alert(alert, NULL);
	*update = (struct alert_update){alert, ALERT_FIRE, now_ns + LIFETIME_NS,
					alert->record.resolve_after_ns};
	if (!update->resolve_after_ns) {
		update->resolve_after_ns =
			now_ns + (schedule->min_duration_ns
					  ?: compute_min_duration(schedule, alert, now_ns));
		update->ends_ns = now_ns + FIRST_LIFETIME_NS;
	} else if (alert->record.state == NOTIFICATION_CLOSE) {
		const struct alert_subject *subject =
			map_find_by_id(&schedule->subjects, alert->record.subject);

		update->action = subject->alert_count > 1 ? ALERT_SUPERSEDE : ALERT_RESOLVE;
		/*
		 * An exit closes an incident at the end of a window that is still running.
		 * Alertmanager refuses an alert that ends before it starts.
		 */
		update->ends_ns =
			max_u64(min_u64(alert->record.closed_ns, now_ns), alert->record.start_ns);
		schedule->last_sent_ns = now_ns;
	}
	if (update->action == ALERT_FIRE)
		update->ends_ns = max_u64(update->ends_ns, update->resolve_after_ns);
	return true;
}

void alerts_record_success(struct alert_schedule *schedule, const struct alert_update *update,
			   uint64_t now_ns)
{
	struct notification *alert = update->notification;
	const uint64_t renewal_ns =
		alert->record.resolve_after_ns ? RENEWAL_NS : FIRST_LIFETIME_NS / 2;

	alert->record.resolve_after_ns = update->resolve_after_ns;
	schedule->last_sent_ns = now_ns;
	if (alert->record.state == NOTIFICATION_CLOSE)
		move_alert(alert, &schedule->ready);
	else
		schedule_alert(schedule, alert, now_ns + renewal_ns);
}

void alerts_record_failure(struct alert_schedule *schedule, const struct alert_update *update)
{
	move_alert(update->notification, &schedule->ready);
}
