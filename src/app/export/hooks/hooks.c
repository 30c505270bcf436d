/* The life cycle of a set of hooks, and its metrics. */
#include "app/export/hooks/hooks.h"

#include <errno.h>

#include "app/export/hooks/dispatch.h"
#include "app/export/prometheus.h"
#include "util/clock.h"

constexpr uint64_t DEFAULT_TIMEOUT_NS = 10 * NS_PER_S;
constexpr size_t DEFAULT_MEMORY_LIMIT = 256 << 20;
constexpr uint64_t DRAIN_TIMEOUT_NS = 2 * NS_PER_S;
constexpr uint64_t MAX_DRAIN_NS = 60 * NS_PER_S;
constexpr uint64_t LAST_ATTEMPT_TIMEOUT_NS = NS_PER_S;

/* Configuration */

/* Adds the hook if there is none of that name. NULL if that fails. */
static struct hook *get_hook(struct hooks *hooks, const char *name)
{
	struct hook *hook;

	TAILQ_FOREACH (hook, &hooks->all, link)
		if (!strcmp(hook->name, name))
			return hook;

	hook = hook_new(&hooks->context, &hooks->writer, name);
	if (hook)
		TAILQ_INSERT_TAIL(&hooks->all, hook, link);
	return hook;
}

int hooks_swap_config(struct hooks *hooks, struct hook_config *config, struct trumpet_error *error)
{
	struct hook *hook;
	const struct hook_config next = *config;
	int rc = 0;

	LOCK_GUARD(&hooks->context.lock);
	for (size_t i = 0; !rc && i < next.targets.count; i++)
		if (!get_hook(hooks, next.targets.items[i]->name))
			rc = error_set(error, EAGAIN, "cannot start a thread for hook %s",
				       next.targets.items[i]->name);
	if (!rc) {
		TAILQ_FOREACH (hook, &hooks->all, link)
			hook_set_target(hook, hook_config_find(&next, hook->name));
		*config = hooks->config;
		hooks->config = next;
		pthread_cond_broadcast(&hooks->context.changed);
	}
	return rc;
}

int hooks_check_event(struct hooks *hooks, const struct event_def *event,
		      struct trumpet_error *error)
{
	LOCK_GUARD(&hooks->context.lock);

	return hook_config_check_event(&hooks->config, event, error);
}

/* Opening and closing */

static bool restore_notification(void *user, const struct notification_record *record)
{
	struct hook *hook = get_hook(user, record->hook);

	return hook && dispatch_restore(user, hook, record);
}

/* The lock keeps the hooks' threads from starting before the order of delivery is known. */
static int restore_notifications(struct hooks *hooks, struct trumpet_error *error)
{
	const struct hook_storage *storage = &hooks->context.owner.storage;

	if (!storage->load)
		return 0;
	LOCK_GUARD(&hooks->context.lock);

	const int rc = storage->load(storage->storage, restore_notification, hooks, error);

	pthread_cond_broadcast(&hooks->context.changed);
	return rc;
}

int hooks_open(const struct hook_settings *settings, const struct hook_owner *owner,
	       struct hooks **opened, struct trumpet_error *error)
{
	struct hooks *hooks = calloc(1, sizeof(*hooks));
	struct hook_config config = {0};

	if (!hooks)
		return error_no_memory(error);
	hooks->context = (struct hook_context){
		.owner = *owner,
		.timeout_ns = settings->timeout_ns ?: DEFAULT_TIMEOUT_NS,
		.min_alert_duration_ns = settings->min_alert_duration_ns,
		.memory_limit = settings->memory_limit ?: DEFAULT_MEMORY_LIMIT,
		.next_sequence =
			owner->storage.stored_sequence ? *owner->storage.stored_sequence : 0,
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.changed = PTHREAD_COND_INITIALIZER,
	};
	TAILQ_INIT(&hooks->all);

	int rc = hook_writer_start(&hooks->writer, &hooks->context, error)
			 ?: hook_config_build(settings, false, &config, error);

	rc = rc ?: hooks_swap_config(hooks, &config, error) ?: restore_notifications(hooks, error);
	hook_config_free(&config);
	if (rc)
		hooks_close(hooks);
	else
		*opened = hooks;
	return rc;
}

/* Returns how long to go on delivering what was queued when the exit began at `start_ns`. */
static uint64_t compute_drain_deadline(const struct hooks *hooks, uint64_t start_ns)
{
	struct hook *hook;
	uint64_t progress_ns = start_ns;
	bool has_work = false, has_closes = false;

	TAILQ_FOREACH (hook, &hooks->all, link) {
		has_work |= hook_has_work(hook);
		has_closes |= hook->queue.close_count ||
			      (hook->alerts.subjects.count && hook_has_work(hook));
		/* An attempt gets its whole timeout, unless one has failed since start_ns. */
		progress_ns = max_u64(progress_ns, hook->is_in_flight && hook->failure_ns < start_ns
							   ? clock_get_ns(CLOCK_MONOTONIC)
							   : hook->progress_ns);
	}
	if (!has_work)
		return 0;
	if (!hooks->context.is_draining || !has_closes)
		return start_ns + DRAIN_TIMEOUT_NS;
	return min_u64(progress_ns + DRAIN_TIMEOUT_NS, start_ns + MAX_DRAIN_NS);
}

static bool has_attempt_in_flight(const struct hooks *hooks)
{
	struct hook *hook;

	TAILQ_FOREACH (hook, &hooks->all, link)
		if (hook->is_in_flight)
			return true;
	return false;
}

static void stop_delivery(struct hooks *hooks)
{
	struct hook *hook;
	struct hook_context *context = &hooks->context;
	const uint64_t start_ns = clock_get_ns(CLOCK_MONOTONIC);
	uint64_t deadline_ns;

	pthread_mutex_lock(&context->lock);
	context->is_draining = !context->owner.storage.write;
	TAILQ_FOREACH (hook, &hooks->all, link)
		hook_retry_now(hook);
	pthread_cond_broadcast(&context->changed);
	while (clock_get_ns(CLOCK_MONOTONIC) <
	       (deadline_ns = compute_drain_deadline(hooks, start_ns)))
		thread_wait_until(&context->changed, &context->lock, deadline_ns);

	/* An attempt that is abandoned may be repeated after a restart, so let it finish. */
	context->is_stopping = true;
	pthread_cond_broadcast(&context->changed);
	deadline_ns = clock_get_ns(CLOCK_MONOTONIC) + LAST_ATTEMPT_TIMEOUT_NS;
	while (has_attempt_in_flight(hooks) && clock_get_ns(CLOCK_MONOTONIC) < deadline_ns)
		thread_wait_until(&context->changed, &context->lock, deadline_ns);
	context->is_abandoned = true;
	pthread_mutex_unlock(&context->lock);
	TAILQ_FOREACH (hook, &hooks->all, link)
		pthread_join(hook->thread, NULL);
}

void hooks_close(struct hooks *hooks)
{
	if (!hooks)
		return;
	stop_delivery(hooks);
	hook_writer_stop(&hooks->writer);
	for (struct hook *next, *hook = TAILQ_FIRST(&hooks->all); hook; hook = next) {
		next = TAILQ_NEXT(hook, link);
		if (hooks->context.is_draining && hook->queue.length)
			logger_printf(
				hooks->context.owner.logger, TRUMPET_LOG_WARNING,
				"hook %s: %zu notifications were not delivered before the exit",
				hook->name, hook->queue.length);
		hook_free(hook);
	}
	hook_config_free(&hooks->config);
	map_free(&hooks->reserved);
	for (size_t i = 0; i < hooks->dropped_opens.capacity; i++)
		free(hooks->dropped_opens.slots[i].item);
	map_free(&hooks->dropped_opens);
	map_free(&hooks->context.subjects);
	free(hooks);
}

/* Committing. Only the caller's thread changes the sequences, so it reads them without the lock. */

void hooks_visit_unstored(struct hooks *hooks, bool is_snapshot, notification_visitor *visit,
			  void *user)
{
	const uint64_t first_sequence = is_snapshot ? 0 : hooks->writer.committed_sequence;

	if (first_sequence == hooks->context.next_sequence)
		return;
	LOCK_GUARD(&hooks->context.lock);
	hook_writer_visit(&hooks->writer, first_sequence, visit, user);
}

void hooks_commit(struct hooks *hooks)
{
	if (hooks->writer.committed_sequence == hooks->context.next_sequence)
		return;
	LOCK_GUARD(&hooks->context.lock);
	hook_writer_commit(&hooks->writer);
}

/* Reporting */

void hooks_expose_metrics(struct hooks *hooks, struct buffer *out)
{
	struct hook *hook;
	static const struct prom_family METRICS[HOOK_METRIC_COUNT] = {
		[HOOK_DELIVERIES] = {"hook_deliveries_total",
				     "opens and closes that the hook accepted"},
		[HOOK_FAILURES] = {"hook_failures_total", "attempts that failed"},
		[HOOK_DROPS] = {"hook_drops_total", "notifications that will never be delivered"},
		[HOOK_QUEUE_LENGTH] = {"hook_queue_length", "opens and closes that await delivery"},
	};
	SCOPED_BUFFER labels = {0};

	LOCK_GUARD(&hooks->context.lock);
	for (enum hook_metric metric = 0; metric < HOOK_METRIC_COUNT; metric++) {
		prom_put_family(out, METRICS[metric].name, METRICS[metric].help);
		TAILQ_FOREACH (hook, &hooks->all, link) {
			buffer_clear(&labels);
			prom_add_label(&labels, "hook", hook->name);
			prom_put_sample(out, METRICS[metric].name, buffer_cstr(&labels),
					(double)hook->metrics[metric]);
		}
	}
}
