/*
 * The alerts of one Alertmanager hook, and when each is sent. It reads no clock and does no I/O.
 * The caller serialises calls. Times are Unix times, and each operation is O(1) amortised.
 *
 * Alertmanager expires an alert that is not renewed. It passes an alert on only if that is firing
 * when its group is flushed: `group_wait` after the group's first alert, and then once in each
 * `group_interval`. It also ignores an `endsAt` that is in the future but earlier than the previous
 * one. So an alert is renewed while its incident is open, and its resolution is held back until a
 * flush has seen it.
 */
#pragma once

#include "app/export/hooks/notification.h"
#include "util/map.h"

enum { ALERT_WHEEL_SECONDS = 64 };

struct alert_schedule {
	struct notification_list ready;
	struct notification_list
		wheel[ALERT_WHEEL_SECONDS];    /* by the second at which they are due */
	uint64_t wheel_second;		       /* the last that was moved to `ready` */
	struct map subjects;		       /* counts the alerts that have the same labels */
	uint64_t min_duration_ns;	       /* 0: what Alertmanager's default timings need */
	uint64_t first_flush_ns, last_sent_ns; /* of the present burst of alerts */
};

/* What to send for one alert. */
struct alert_update {
	struct notification *notification;
	enum {
		ALERT_FIRE,
		ALERT_RESOLVE,
		ALERT_SUPERSEDE, /* send nothing: another incident has an alert with its labels */
	} action;
	uint64_t ends_ns, resolve_after_ns;
};

void alerts_init(struct alert_schedule *schedule, uint64_t min_duration_ns);
/* The schedule must be empty. */
void alerts_free(struct alert_schedule *schedule);

/* Adds a reserved notification or a close. False when memory runs out. */
bool alerts_add(struct alert_schedule *schedule, struct notification *alert);
/* The alert has changed from reserved to a close. */
void alerts_close(struct alert_schedule *schedule, struct notification *alert);
void alerts_remove(struct alert_schedule *schedule, struct notification *alert);

/* Pops the next alert that is due; false if none is. Call it at least once a second. */
bool alerts_pop_due(struct alert_schedule *schedule, uint64_t now_ns, struct alert_update *update);
/* An ALERT_FIRE was sent. This sets the record's resolve_after_ns. Other actions end in removal. */
void alerts_record_success(struct alert_schedule *schedule, const struct alert_update *update,
			   uint64_t now_ns);
void alerts_record_failure(struct alert_schedule *schedule, const struct alert_update *update);
