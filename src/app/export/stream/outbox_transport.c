/*
 * Delivers firings or incidents to Kafka at least once. Each is a line, KEY TAB VALUE, in the
 * pending batch. The outbox's thread takes that batch, and sends it until Kafka has acknowledged
 * all of it. With a state directory each of the two batches is also a file, which the next process
 * sends.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "app/export/stream/transport.h"
#include "util/thread.h"

constexpr uint64_t RETRY_INTERVAL_NS = NS_PER_S;
constexpr uint64_t WAIT_STEP_NS = 100 * NS_PER_MS;

/* A broker refuses a longer message by default, and it would then be retried for ever. */
enum { MAX_LINE_BYTES = 900'000, MESSAGES_PER_ROUND = 1024 };

struct outbox_transport {
	struct transport base;
	pthread_t thread;
	char pending_path[PATH_MAX], sending_path[PATH_MAX]; /* "" without a state directory */

	/* The thread's */
	struct transport *kafka;
	struct export_owner kafka_owner;
	struct buffer sending;
	size_t acknowledged_size; /* of `sending` */

	pthread_mutex_t lock; /* for the members below */
	pthread_cond_t changed;
	struct buffer pending;
	size_t stored_size;   /* of `pending`, in its file */
	int pending_fd;	      /* -1 if that file is not open */
	uint64_t progress_ns; /* monotonic time since which Kafka has acknowledged nothing */
	bool is_closing;
};

static uint64_t count_lines(const struct buffer *lines, size_t offset)
{
	uint64_t count = 0;

	for (; offset < lines->bytes.count; offset++)
		count += lines->bytes.items[offset] == '\n';
	return count;
}

/* Files */

/* Writes the new pending lines, and returns 0 or an errno. The caller holds the lock. */
static int store_pending(struct outbox_transport *outbox)
{
	if (!*outbox->pending_path || outbox->stored_size == outbox->pending.bytes.count)
		return 0;
	if (outbox->pending_fd < 0)
		outbox->pending_fd =
			open(outbox->pending_path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
	while (outbox->pending_fd >= 0 && outbox->stored_size < outbox->pending.bytes.count) {
		const ssize_t size = pwrite(outbox->pending_fd,
					    outbox->pending.bytes.items + outbox->stored_size,
					    outbox->pending.bytes.count - outbox->stored_size,
					    (off_t)outbox->stored_size);

		if (size < 0)
			break;
		outbox->stored_size += size;
	}
	return outbox->stored_size < outbox->pending.bytes.count ? errno : 0;
}

/* Reads a batch's complete lines, and removes a torn one from the file. */
static int load_batch(const char *path, struct buffer *lines, struct trumpet_error *error)
{
	const int rc = buffer_read_file(lines, path, SIZE_MAX / 2, error);

	if (rc)
		return rc == -ENOENT ? 0 : rc;
	while (lines->bytes.count && lines->bytes.items[lines->bytes.count - 1] != '\n')
		lines->bytes.count--;
	if (truncate(path, (off_t)lines->bytes.count))
		return error_set(error, EIO, "cannot truncate %s: %m", path);
	return 0;
}

static void sync_file(const char *path)
{
	const int fd = *path ? open(path, O_RDONLY | O_CLOEXEC) : -1;

	if (fd >= 0) {
		fdatasync(fd);
		close(fd);
	}
}

/* The files are named by kind and topic, so that they outlive a change of the brokers' addresses.
 */
static int open_files(struct outbox_transport *outbox, struct trumpet_error *error)
{
	const struct export_target *target = outbox->base.target;
	const struct export_owner *owner = outbox->base.owner;
	char *const paths[] = {outbox->pending_path, outbox->sending_path};
	unsigned ordinal = 1;

	for (const struct export_target *other = owner->settings->targets; other < target; other++)
		ordinal += other->scheme == SCHEME_KAFKA && other->kind == target->kind &&
			   !strncmp(other->name, target->name, 200);
	for (size_t i = 0; i < ARRAY_SIZE(paths); i++)
		snprintf(paths[i], PATH_MAX, "%s/export-%s-%.200s-%u.%s", owner->state_directory,
			 export_kind_get_name(target->kind), target->name, ordinal,
			 i ? "sending" : "pending");

	const int rc = load_batch(outbox->sending_path, &outbox->sending, error)
			       ?: load_batch(outbox->pending_path, &outbox->pending, error);

	outbox->stored_size = outbox->pending.bytes.count;
	return rc;
}

/* The thread */

/* Replaces the acknowledged batch by the pending one. False once the outbox is closed and empty. */
static bool take_batch(struct outbox_transport *outbox)
{
	struct buffer empty = outbox->sending;

	if (*outbox->sending_path)
		unlink(outbox->sending_path);
	LOCK_GUARD(&outbox->lock);
	while (!outbox->pending.bytes.count && !outbox->is_closing)
		pthread_cond_wait(&outbox->changed, &outbox->lock);
	store_pending(outbox);
	if (outbox->pending_fd >= 0)
		close(outbox->pending_fd);
	if (*outbox->pending_path)
		rename(outbox->pending_path, outbox->sending_path);
	buffer_clear(&empty);
	outbox->sending = outbox->pending;
	outbox->pending = empty;
	outbox->pending_fd = -1;
	outbox->stored_size = outbox->acknowledged_size = 0;
	outbox->progress_ns = clock_get_ns(CLOCK_MONOTONIC);
	pthread_cond_broadcast(&outbox->changed);
	return outbox->sending.bytes.count;
}

static bool has_timed_out(const struct outbox_transport *outbox)
{
	return clock_get_ns(CLOCK_MONOTONIC) - outbox->progress_ns >
	       (outbox->base.owner->is_replay ? REPLAY_TIMEOUT_NS : CLOSE_TIMEOUT_NS);
}

static bool should_abandon(struct outbox_transport *outbox)
{
	LOCK_GUARD(&outbox->lock);
	return outbox->is_closing && has_timed_out(outbox);
}

/* Gives Kafka some unacknowledged lines, and returns the offset after those that it took. */
static size_t send_lines(struct outbox_transport *outbox)
{
	size_t offset = outbox->acknowledged_size;

	for (size_t i = 0; i < MESSAGES_PER_ROUND && offset < outbox->sending.bytes.count; i++) {
		char *line = outbox->sending.bytes.items + offset;
		char *end = memchr(line, '\n', outbox->sending.bytes.count - offset);
		char *tab = memchr(line, '\t', end - line);
		const struct buffer key = {.bytes = {line, .count = tab ? tab - line : 0}};
		const struct buffer value = {
			.bytes = {tab ? tab + 1 : line, .count = tab ? end - tab - 1 : 0}};

		if (tab && !outbox->kafka->ops->send(outbox->kafka,
						     &(struct export_message){&key, &value, 1}))
			break;
		offset += end - line + 1;
	}
	return offset;
}

/* During an outage the files are the only copy, so they are synced once a second. */
static void sync_files_if_due(struct outbox_transport *outbox, uint64_t *sync_due_ns)
{
	if (clock_get_ns(CLOCK_MONOTONIC) < *sync_due_ns)
		return;
	sync_file(outbox->sending_path);
	sync_file(outbox->pending_path);
	*sync_due_ns = clock_get_ns(CLOCK_MONOTONIC) + NS_PER_S;
}

/* One attempt at the next lines. False if the outbox is closing, and Kafka does not answer. */
static bool send_round(struct outbox_transport *outbox)
{
	const uint64_t lost_count = outbox->kafka->lost_count;
	const size_t end = send_lines(outbox);
	uint64_t sync_due_ns = clock_get_ns(CLOCK_MONOTONIC) + NS_PER_S;

	while (!outbox->kafka->rc && !kafka_transport_wait(outbox->kafka, WAIT_STEP_NS)) {
		if (should_abandon(outbox))
			return false;
		sync_files_if_due(outbox, &sync_due_ns);
	}
	if (outbox->kafka->rc || outbox->kafka->lost_count != lost_count ||
	    end == outbox->acknowledged_size) {
		usleep(RETRY_INTERVAL_NS / NS_PER_US);
		return !should_abandon(outbox);
	}
	outbox->acknowledged_size = end;
	LOCK_GUARD(&outbox->lock);
	outbox->progress_ns = clock_get_ns(CLOCK_MONOTONIC);
	return true;
}

static void *run_sender(void *argument)
{
	struct outbox_transport *outbox = argument;

	while ((outbox->acknowledged_size < outbox->sending.bytes.count || take_batch(outbox)) &&
	       send_round(outbox))
		;
	return NULL;
}

/* The owner's side */

static bool send_message(struct transport *transport, const struct export_message *message)
{
	struct outbox_transport *outbox = (struct outbox_transport *)transport;
	struct buffer *pending = &outbox->pending;
	const size_t size = message->key->bytes.count + message->value->bytes.count + 2;

	LOCK_GUARD(&outbox->lock);
	while (size <= MAX_LINE_BYTES &&
	       pending->bytes.count + size > transport_get_queue_size(transport)) {
		if (!transport->owner->is_replay)
			return false;
		pthread_cond_broadcast(&outbox->changed);
		thread_wait_until(&outbox->changed, &outbox->lock,
				  clock_get_ns(CLOCK_MONOTONIC) + WAIT_STEP_NS);
		if (has_timed_out(outbox)) {
			transport_fail(transport, ETIMEDOUT, "no broker took a message within %s",
				       DURATION_TEXT(REPLAY_TIMEOUT_NS));
			return false;
		}
	}
	if (size > MAX_LINE_BYTES || !buffer_reserve(pending, size))
		return false;
	buffer_append(pending, message->key->bytes.items, message->key->bytes.count);
	buffer_puts(pending, "\t");
	buffer_append(pending, message->value->bytes.items, message->value->bytes.count);
	buffer_puts(pending, "\n");
	return true;
}

static void flush_pending(struct transport *transport)
{
	struct outbox_transport *outbox = (struct outbox_transport *)transport;

	LOCK_GUARD(&outbox->lock);

	const int code = store_pending(outbox);

	if (code)
		transport_warn(transport, "cannot write %s: %s", outbox->pending_path,
			       strerror(code));
	if (outbox->pending.bytes.count)
		pthread_cond_broadcast(&outbox->changed);
}

static void close_outbox(struct transport *transport)
{
	struct outbox_transport *outbox = (struct outbox_transport *)transport;

	flush_pending(transport);
	pthread_mutex_lock(&outbox->lock);
	outbox->is_closing = true;
	pthread_cond_broadcast(&outbox->changed);
	pthread_mutex_unlock(&outbox->lock);
	thread_join(&outbox->thread);
	if (!*outbox->pending_path)
		transport->lost_count += count_lines(&outbox->sending, outbox->acknowledged_size) +
					 count_lines(&outbox->pending, 0);
	sync_file(outbox->sending_path);
	sync_file(outbox->pending_path);
	if (outbox->pending_fd >= 0)
		close(outbox->pending_fd);
	if (outbox->kafka) {
		outbox->kafka->ops->close(outbox->kafka);
		if (outbox->kafka->rc)
			transport_fail(transport, EIO, "%s", outbox->kafka->error.message);
	}
	free(outbox->kafka);
	buffer_free(&outbox->sending);
	buffer_free(&outbox->pending);
}

int outbox_transport_open(const struct transport *base, struct transport **opened,
			  struct trumpet_error *error)
{
	static const struct transport_ops ops = {send_message, flush_pending, close_outbox};
	struct outbox_transport *outbox = malloc(sizeof(*outbox));

	if (!outbox)
		return error_no_memory(error);
	*outbox = (struct outbox_transport){*base,
					    .kafka_owner = *base->owner,
					    .lock = PTHREAD_MUTEX_INITIALIZER,
					    .changed = PTHREAD_COND_INITIALIZER,
					    .pending_fd = -1,
					    .progress_ns = clock_get_ns(CLOCK_MONOTONIC)};
	outbox->base.ops = &ops;
	outbox->kafka_owner.is_replay = false; /* the thread does the waiting */

	int rc = kafka_transport_open(
		&(struct transport){.target = base->target, .owner = &outbox->kafka_owner},
		&outbox->kafka, error);

	if (!rc && base->owner->state_directory)
		rc = open_files(outbox, error);
	rc = rc ?: thread_start(&outbox->thread, "trumpet-kafka", run_sender, outbox, error);
	if (!rc) {
		*opened = &outbox->base;
		return 0;
	}
	close_outbox(&outbox->base);
	free(outbox);
	return rc;
}
