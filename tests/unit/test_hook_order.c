/* The hooks' queues and alert schedule, under a simulated clock and seeded random schedules. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdlib.h>

#include "app/export/hooks/alerts.h"
#include "app/export/hooks/queue.h"

enum { SUBJECT_COUNT = 3, MAX_INCIDENTS = 40 };

/* Programs and webhooks. FIREWALL gets both the opens and the closes. */
enum { BLOCK, PAGE, FIREWALL, UNBLOCK, HOOK_COUNT };

struct simulated_incident {
	uint64_t subject;
	bool is_open;
	struct notification opens[HOOK_COUNT], closes[HOOK_COUNT];
	bool is_open_done[HOOK_COUNT], is_close_done[HOOK_COUNT], has_block_started;
};

struct hook_simulation {
	struct map subjects;
	struct hook_queue queues[HOOK_COUNT];
	struct notification *in_flight[HOOK_COUNT];
	struct simulated_incident incidents[MAX_INCIDENTS + 1]; /* by id, from 1 */
	uint64_t open_ids[SUBJECT_COUNT], last_id, sequence, now_ns;
	uint64_t last_sequences[HOOK_COUNT][SUBJECT_COUNT];
};

static struct hook_simulation *create_simulation(void)
{
	struct hook_simulation *simulation = calloc(1, sizeof(*simulation));

	for (int hook = 0; hook < HOOK_COUNT; hook++)
		hook_queue_init(&simulation->queues[hook], &simulation->subjects);
	return simulation;
}

static void push_notification(struct hook_simulation *simulation, struct notification *notification,
			      enum notification_state state)
{
	notification->record.state = state;
	notification->record.sequence = ++simulation->sequence;
	notification->queued_ns = simulation->now_ns;
	hook_queue_push(notification);
}

static void open_incident(struct hook_simulation *simulation, uint64_t subject)
{
	const uint64_t id = simulation->open_ids[subject] = ++simulation->last_id;
	struct simulated_incident *incident = &simulation->incidents[id];
	struct notification_record record = {
		.state = NOTIFICATION_RESERVED, .incident = id, .subject = subject};

	incident->subject = subject;
	incident->is_open = true;
	for (int hook = FIREWALL; hook <= UNBLOCK; hook++) {
		incident->closes[hook].record = record;
		assert_true(hook_queue_attach(&simulation->queues[hook], &incident->closes[hook]));
	}
	record.state = NOTIFICATION_OPEN;
	for (int hook = BLOCK; hook <= FIREWALL; hook++) {
		incident->opens[hook].record = record;
		assert_true(hook_queue_attach(&simulation->queues[hook], &incident->opens[hook]));
		push_notification(simulation, &incident->opens[hook], NOTIFICATION_OPEN);
	}
}

static void close_incident(struct hook_simulation *simulation, uint64_t subject)
{
	struct simulated_incident *incident = &simulation->incidents[simulation->open_ids[subject]];

	simulation->open_ids[subject] = 0;
	incident->is_open = false;
	for (int hook = FIREWALL; hook <= UNBLOCK; hook++)
		push_notification(simulation, &incident->closes[hook], NOTIFICATION_CLOSE);
}

static void start_attempt(struct hook_simulation *simulation, int hook)
{
	struct notification *notification =
		hook_queue_start_next(&simulation->queues[hook], simulation->now_ns);

	simulation->in_flight[hook] = notification;
	if (!notification)
		return;

	const struct notification_record *record = &notification->record;
	struct simulated_incident *incident = &simulation->incidents[record->incident];

	assert_true(record->sequence >= simulation->last_sequences[hook][record->subject]);
	simulation->last_sequences[hook][record->subject] = record->sequence;
	for (int other = BLOCK; record->state == NOTIFICATION_CLOSE && other <= FIREWALL; other++)
		assert_true(incident->is_open_done[other]);
	incident->has_block_started |= hook == BLOCK;

	/* An unblock never starts while the block of a later incident is in force. */
	const uint64_t open_id = simulation->open_ids[record->subject];

	assert_false(hook == UNBLOCK && open_id &&
		     simulation->incidents[open_id].has_block_started);
}

static void finish_attempt(struct hook_simulation *simulation, int hook, bool is_success)
{
	struct notification *notification = simulation->in_flight[hook];
	struct simulated_incident *incident = &simulation->incidents[notification->record.incident];

	simulation->in_flight[hook] = NULL;
	if (!is_success)
		return hook_queue_record_failure(notification, simulation->now_ns);
	(notification->record.state == NOTIFICATION_OPEN ? incident->is_open_done
							 : incident->is_close_done)[hook] = true;
	hook_queue_record_success(notification);
	hook_queue_remove(notification);
}

static void step_hook(struct hook_simulation *simulation, int hook, bool is_success)
{
	if (simulation->in_flight[hook])
		finish_attempt(simulation, hook, is_success);
	else
		start_attempt(simulation, hook);
}

/* Runs the hooks for long enough to finish. Those whose bit is in `failing_mask` always fail. */
static void run_hooks(struct hook_simulation *simulation, unsigned failing_mask)
{
	for (int step = 0; step < 16 * MAX_INCIDENTS * HOOK_COUNT; step++) {
		simulation->now_ns += NS_PER_S / 10;
		step_hook(simulation, step % HOOK_COUNT, !(failing_mask >> step % HOOK_COUNT & 1));
	}
}

static void finish_simulation(struct hook_simulation *simulation)
{
	for (uint64_t subject = 0; subject < SUBJECT_COUNT; subject++)
		if (simulation->open_ids[subject])
			close_incident(simulation, subject);
	run_hooks(simulation, 0);
	for (uint64_t id = 1; id <= simulation->last_id; id++)
		assert_true(simulation->incidents[id].is_close_done[FIREWALL] &&
			    simulation->incidents[id].is_close_done[UNBLOCK]);
	assert_int_equal(simulation->subjects.count, 0);
	map_free(&simulation->subjects);
	free(simulation);
}

static void test_random_schedules_keep_order_and_deliver_everything(void **)
{
	for (unsigned seed = 0; seed < 1000; seed++) {
		struct hook_simulation *simulation = create_simulation();
		const unsigned failing_mask = seed % 16;

		srandom(seed);
		while (simulation->last_id < MAX_INCIDENTS) {
			const uint64_t subject = random() % SUBJECT_COUNT;
			const int hook = (int)(random() % HOOK_COUNT);

			simulation->now_ns += random() % NS_PER_S;
			if (random() % (2 + seed % 23))
				step_hook(simulation, hook,
					  !(failing_mask >> hook & 1) || random() % 2);
			else
				(simulation->open_ids[subject] ? close_incident : open_incident)(
					simulation, subject);
		}

		/* Hooks that are down keep no other hook from getting its opens. */
		run_hooks(simulation, failing_mask & ~(1 << BLOCK));
		assert_int_equal(simulation->queues[BLOCK].length, 0);
		finish_simulation(simulation);
	}
}

static void test_next_block_waits_for_a_healthy_unblock(void **)
{
	struct hook_simulation *simulation = create_simulation();

	open_incident(simulation, 0);
	open_incident(simulation, 1);
	run_hooks(simulation, 0);
	close_incident(simulation, 0);
	close_incident(simulation, 1);
	open_incident(simulation, 1);
	start_attempt(simulation, BLOCK);
	assert_null(simulation->in_flight[BLOCK]);

	start_attempt(simulation, UNBLOCK);
	assert_ptr_equal(simulation->in_flight[UNBLOCK], &simulation->incidents[2].closes[UNBLOCK]);
	finish_attempt(simulation, UNBLOCK, true);
	start_attempt(simulation, BLOCK);
	assert_ptr_equal(simulation->in_flight[BLOCK], &simulation->incidents[3].opens[BLOCK]);
	finish_simulation(simulation);
}

static void test_only_undeliverable_opens_expire(void **)
{
	struct hook_simulation *simulation = create_simulation();
	const struct notification *failed = &simulation->incidents[1].opens[PAGE];
	const struct notification *unattempted = &simulation->incidents[2].opens[PAGE];
	const uint64_t lifetime_ns = HOOK_OPEN_LIFETIME_NS;

	open_incident(simulation, 0);
	open_incident(simulation, 1);
	assert_false(hook_queue_is_expired(failed, lifetime_ns, 2 * lifetime_ns));
	simulation->now_ns = NS_PER_S;
	start_attempt(simulation, PAGE);
	finish_attempt(simulation, PAGE, false);
	assert_false(hook_queue_is_expired(failed, lifetime_ns, lifetime_ns - 1));
	assert_true(hook_queue_is_expired(failed, lifetime_ns, lifetime_ns));
	assert_false(hook_queue_is_expired(unattempted, lifetime_ns, lifetime_ns));
	assert_true(hook_queue_is_expired(unattempted, lifetime_ns, lifetime_ns + NS_PER_S));
	finish_simulation(simulation);
}

/* Alertmanager on its default timings, with all alerts in one group. Times are in seconds. */
struct alertmanager_model {
	uint64_t ends[SUBJECT_COUNT], last_notified[SUBJECT_COUNT];
	uint64_t next_flush, empty_since; /* 0 without a group, and while the group has alerts */
	bool has_flushed;
};

static void post_alert(struct alertmanager_model *model, const struct alert_update *update,
		       uint64_t now)
{
	const struct notification_record *record = &update->notification->record;
	const uint64_t ends = update->ends_ns / NS_PER_S;

	model->ends[record->subject] =
		ends <= now ? ends : max_u64(ends, model->ends[record->subject]);
	model->empty_since = 0;
	if (!model->next_flush) {
		model->next_flush = now + 30;
		model->has_flushed = false;
	}
	if (!model->has_flushed && record->start_ns / NS_PER_S + 30 < now)
		model->next_flush = now;
}

static void flush_group(struct alertmanager_model *model, uint64_t now)
{
	if (model->empty_since && now >= model->empty_since + 29)
		model->next_flush = model->empty_since = 0;
	if (now != model->next_flush)
		return;
	model->next_flush = model->empty_since = now;
	model->next_flush += 300;
	model->has_flushed = true;
	for (int subject = 0; subject < SUBJECT_COUNT; subject++) {
		if (model->ends[subject] <= now)
			continue;
		model->last_notified[subject] = now;
		model->empty_since = 0;
	}
}

static void send_due_alerts(struct alert_schedule *schedule, struct alertmanager_model *model,
			    uint64_t now)
{
	struct alert_update update;

	while (alerts_pop_due(schedule, now * NS_PER_S, &update)) {
		if (update.action != ALERT_SUPERSEDE)
			post_alert(model, &update, now);
		if (update.action == ALERT_FIRE)
			alerts_record_success(schedule, &update, now * NS_PER_S);
		else
			alerts_remove(schedule, update.notification);
	}
}

static void simulate_alerts(unsigned mean_gap)
{
	enum { START = 1000000, LAST_OPEN = START + 3000, END = LAST_OPEN + 700 };
	struct notification *alerts = calloc(END - START, sizeof(*alerts)),
			    *open[SUBJECT_COUNT] = {0};
	uint64_t last_opened[SUBJECT_COUNT] = {0}, first_unnotified[SUBJECT_COUNT] = {0};
	struct alertmanager_model model = {0};
	struct alert_schedule schedule;

	alerts_init(&schedule, 0);
	for (uint64_t now = START; now < END; now++) {
		const uint64_t subject = now % SUBJECT_COUNT;

		if (open[subject] && (now > LAST_OPEN || random() % (subject ? 2 : 150) == 0)) {
			open[subject]->record.state = NOTIFICATION_CLOSE;
			open[subject]->record.closed_ns = now * NS_PER_S;
			alerts_close(&schedule, open[subject]);
			open[subject] = NULL;
		} else if (!open[subject] && now <= LAST_OPEN && random() % mean_gap == 0) {
			open[subject] = &alerts[now - START];
			open[subject]->record = (struct notification_record){
				.state = NOTIFICATION_RESERVED,
				.subject = subject,
				.start_ns = (now - random() % 8 / 7 * 60) * NS_PER_S};
			assert_true(alerts_add(&schedule, open[subject]));
			last_opened[subject] = now;
			first_unnotified[subject] = first_unnotified[subject] ?: now;
		}
		send_due_alerts(&schedule, &model, now);
		flush_group(&model, now);
		for (int i = 0; i < SUBJECT_COUNT; i++) {
			if (model.last_notified[i] == now)
				first_unnotified[i] = 0;
			assert_true(!first_unnotified[i] || now <= first_unnotified[i] + 300);
			assert_true(open[i] ? model.ends[i] > now
					    : model.ends[i] <= now || now <= last_opened[i] + 312);
		}
	}
	assert_int_equal(schedule.subjects.count, 0);
	alerts_free(&schedule);
	free(alerts);
}

/* Each incident is passed on at the next flush, fires while it is open, and then resolves. */
static void test_every_alert_is_seen_by_a_flush_and_resolves(void **)
{
	for (unsigned seed = 0; seed < 600; seed++) {
		srandom(seed);
		simulate_alerts(1 + seed);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_random_schedules_keep_order_and_deliver_everything),
		cmocka_unit_test(test_next_block_waits_for_a_healthy_unblock),
		cmocka_unit_test(test_only_undeliverable_opens_expire),
		cmocka_unit_test(test_every_alert_is_seen_by_a_flush_and_resolves),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
