#include "app/export/hooks/writer.h"

#include "util/clock.h"
#include "util/thread.h"

constexpr uint64_t RETRY_DELAY_NS = NS_PER_S;
constexpr uint64_t MAX_WAIT_NS = NS_PER_S;

enum { BATCH_SIZE = 512 };

/* A copy of the first notifications of the dirty list, to use without the lock. */
struct write_batch {
	struct notification_record records[BATCH_SIZE];
	struct hook_message *messages[BATCH_SIZE];
	size_t count;
	uint64_t stored_sequence; /* once it is written; 0 if that is unknown */
};

static void mark_clean(struct hook_writer *writer, struct notification *notification)
{
	if (notification->is_dirty)
		TAILQ_REMOVE(&writer->dirty, notification, dirty_link);
	notification->is_dirty = false;
}

static void free_notification(struct hook_writer *writer, struct notification *notification)
{
	mark_clean(writer, notification);
	hook_message_unref(notification->message);
	free(notification);
}

void hook_writer_update(struct hook_writer *writer, struct notification *notification)
{
	if (!writer->thread)
		return;
	if (!notification->is_dirty)
		TAILQ_INSERT_TAIL(&writer->dirty, notification, dirty_link);
	notification->is_dirty = notification->is_modified = true;
	pthread_cond_signal(&writer->has_work);
}

void hook_writer_delete(struct hook_writer *writer, struct notification *notification)
{
	notification->record.state = NOTIFICATION_DONE;
	if (writer->thread && notification->may_be_stored)
		hook_writer_update(writer, notification);
	else
		free_notification(writer, notification);
}

void hook_writer_wait(struct hook_writer *writer, const struct notification *notification)
{
	const uint64_t deadline_ns = notification->queued_ns + MAX_WAIT_NS;

	while (writer->thread && !writer->is_failing && !notification->is_stored &&
	       clock_get_ns(CLOCK_MONOTONIC) < deadline_ns)
		thread_wait_until(&writer->context->changed, &writer->context->lock, deadline_ns);
}

/* While the storage fails, notifications are delivered without it, and a copy would repeat them. */
void hook_writer_visit(const struct hook_writer *writer, uint64_t first_sequence,
		       notification_visitor *visit, void *user)
{
	const struct notification *notification;

	if (writer->is_failing)
		return;
	TAILQ_FOREACH (notification, &writer->dirty, dirty_link)
		if (notification->record.sequence >= first_sequence &&
		    notification->record.state != NOTIFICATION_DONE)
			visit(user, &notification->record);
}

void hook_writer_commit(struct hook_writer *writer)
{
	writer->committed_sequence = writer->context->next_sequence;
	pthread_cond_signal(&writer->has_work);
}

/* `notification` may be NULL. */
static bool is_writable(const struct hook_writer *writer, const struct notification *notification)
{
	return notification &&
	       (!writer->context->owner.storage.stored_sequence || writer->is_stopping ||
		notification->record.sequence < writer->committed_sequence);
}

/* Only this thread unlinks a notification that `may_be_stored`, so the batch stays at the head. */
static void fill_batch(struct hook_writer *writer, struct write_batch *batch)
{
	struct notification *next = TAILQ_FIRST(&writer->dirty);

	for (batch->count = 0; is_writable(writer, next) && batch->count < BATCH_SIZE;
	     next = TAILQ_NEXT(next, dirty_link)) {
		next->may_be_stored = true;
		next->is_modified = false;
		batch->records[batch->count] = next->record;
		batch->messages[batch->count++] = hook_message_ref(next->message);
	}
	batch->stored_sequence = next ? 0 : writer->context->next_sequence;
}

static void complete_batch(struct hook_writer *writer, size_t count)
{
	struct notification *next = TAILQ_FIRST(&writer->dirty);

	while (count--) {
		struct notification *written = next;

		next = TAILQ_NEXT(written, dirty_link);
		written->is_stored = true;
		mark_clean(writer, written);
		if (written->is_modified)
			hook_writer_update(writer, written);
		else if (written->record.state == NOTIFICATION_DONE)
			free_notification(writer, written);
	}
}

static void write_next_batch(struct hook_writer *writer)
{
	struct hook_context *context = writer->context;
	const struct hook_storage *storage = &context->owner.storage;
	struct trumpet_error error;
	struct write_batch batch;

	fill_batch(writer, &batch);
	pthread_mutex_unlock(&context->lock);

	const int rc = storage->write(storage->storage, batch.records, batch.count, &error);

	if (!rc && storage->stored_sequence && batch.stored_sequence)
		*storage->stored_sequence = batch.stored_sequence;
	for (size_t i = 0; i < batch.count; i++)
		hook_message_unref(batch.messages[i]);
	if (rc)
		logger_warn_ratelimited(
			context->owner.logger, &writer->log_limit, clock_get_ns(CLOCK_MONOTONIC),
			"%s; a restart would lose undelivered notifications", error.message);
	pthread_mutex_lock(&context->lock);
	writer->is_failing = rc;
	if (!rc)
		complete_batch(writer, batch.count);
	pthread_cond_broadcast(&context->changed);
}

static void *run_writer(void *argument)
{
	struct hook_writer *writer = argument;
	struct hook_context *context = writer->context;
	uint64_t retry_ns = 0;

	LOCK_GUARD(&context->lock);
	while (!writer->is_stopping) {
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot follow TAILQ_REMOVE. */
		if (!is_writable(writer, TAILQ_FIRST(&writer->dirty))) {
			pthread_cond_wait(&writer->has_work, &context->lock);
		} else if (writer->is_failing && clock_get_ns(CLOCK_MONOTONIC) < retry_ns) {
			thread_wait_until(&writer->has_work, &context->lock, retry_ns);
		} else {
			write_next_batch(writer);
			retry_ns = clock_get_ns(CLOCK_MONOTONIC) + RETRY_DELAY_NS;
		}
	}
	for (writer->is_failing = false; !writer->is_failing && !TAILQ_EMPTY(&writer->dirty);)
		write_next_batch(writer);
	return NULL;
}

int hook_writer_start(struct hook_writer *writer, struct hook_context *context,
		      struct trumpet_error *error)
{
	*writer = (struct hook_writer){.context = context, .has_work = PTHREAD_COND_INITIALIZER};
	TAILQ_INIT(&writer->dirty);
	if (!context->owner.storage.write)
		return 0;
	return thread_start(&writer->thread, "trumpet-outbox", run_writer, writer, error);
}

void hook_writer_stop(struct hook_writer *writer)
{
	if (!writer->thread)
		return;
	pthread_mutex_lock(&writer->context->lock);
	writer->is_stopping = true;
	pthread_cond_signal(&writer->has_work);
	pthread_mutex_unlock(&writer->context->lock);
	thread_join(&writer->thread);
	for (struct notification *next, *unwritten = TAILQ_FIRST(&writer->dirty); unwritten;
	     unwritten = next) {
		next = TAILQ_NEXT(unwritten, dirty_link);
		mark_clean(writer, unwritten);
		if (unwritten->record.state == NOTIFICATION_DONE)
			free_notification(writer, unwritten);
	}
}
