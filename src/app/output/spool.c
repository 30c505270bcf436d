#include "app/output/spool.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "app/output/format.h"
#include "app/output/watchdog.h"
#include "util/clock.h"
#include "util/thread.h"

struct spool {
	struct spool_options options;
	pthread_t writer;
	int write_errno; /* of the first failed write; the writer's until it is joined */

	pthread_mutex_t lock;
	pthread_cond_t changed;
	struct buffer pending;
	bool is_writing, is_closing;
};

/* Waits for pending lines, and swaps them with the empty `batch`. Returns false after the close. */
static bool swap_pending(struct spool *spool, struct buffer *batch)
{
	const struct buffer empty = *batch;

	LOCK_GUARD(&spool->lock);
	spool->is_writing = false;
	while (!spool->pending.bytes.count && !spool->is_closing)
		pthread_cond_wait(&spool->changed, &spool->lock);
	spool->is_writing = true;
	*batch = spool->pending;
	spool->pending = empty;
	return batch->bytes.count;
}

static void *run_writer(void *argument)
{
	struct spool *spool = argument;
	SCOPED_BUFFER batch = {0};

	for (; swap_pending(spool, &batch); buffer_clear(&batch)) {
		if (spool->write_errno)
			continue;
		spool->write_errno = -buffer_write(&batch, spool->options.fd);
		if (spool->write_errno && spool->options.on_write_error)
			spool->options.on_write_error();
	}
	return NULL;
}

int spool_open(const struct spool_options *options, struct spool **opened,
	       struct trumpet_error *error)
{
	struct spool *spool = malloc(sizeof(*spool));

	if (!spool)
		return error_no_memory(error);
	*spool = (struct spool){.options = *options,
				.lock = PTHREAD_MUTEX_INITIALIZER,
				.changed = PTHREAD_COND_INITIALIZER};
	spool->options.fd = fcntl(options->fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);

	const int rc =
		spool->options.fd < 0
			? error_set(error, errno, "cannot duplicate output descriptor %d: %m",
				    options->fd)
			: thread_start(&spool->writer, "trumpet-output", run_writer, spool, error);

	if (rc) {
		if (spool->options.fd >= 0)
			close(spool->options.fd);
		free(spool);
		return rc;
	}
	*opened = spool;
	return 0;
}

/* Returns the bytes sent. The caller holds the lock. The writer thread detects any error. */
static size_t try_send(const struct spool *spool, const struct buffer *line)
{
	if (!spool->options.is_socket || spool->is_writing || spool->pending.bytes.count)
		return 0;

	const ssize_t sent = send(spool->options.fd, line->bytes.items, line->bytes.count,
				  MSG_DONTWAIT | MSG_NOSIGNAL);

	return sent < 0 ? 0 : (size_t)sent;
}

bool spool_add(struct spool *spool, const struct buffer *line)
{
	struct buffer *pending = &spool->pending;
	const size_t size = line->bytes.count;

	pthread_mutex_lock(&spool->lock);

	const size_t pending_size = pending->bytes.count;
	const bool fits = !line->failed && pending_size + size <= spool->options.limit &&
			  buffer_reserve(pending, size);
	const size_t sent = fits ? try_send(spool, line) : 0;

	if (fits)
		buffer_append(pending, line->bytes.items + sent, size - sent);
	pthread_mutex_unlock(&spool->lock);
	if (!pending_size && sent < size)
		pthread_cond_signal(&spool->changed);
	return fits;
}

static void on_log(enum trumpet_log_level level, const char *message, void *spool)
{
	SCOPED_BUFFER line = {0};

	format_log_line(&line, level, message);
	spool_add(spool, &line);
}

int spool_open_logger(struct logger *logger, struct trumpet_error *error)
{
	const struct spool_options options = {.fd = STDERR_FILENO, .limit = 1 << 20};
	struct spool *spool = NULL;
	const int rc = spool_open(&options, &spool, error);

	*logger = (struct logger){rc ? NULL : on_log, spool};
	return rc;
}

void spool_close_logger(struct logger logger)
{
	if (logger.on_log == on_log)
		spool_close(logger.user, NULL);
}

/* Returns false if it timed out on a blocked reader. */
static bool join_writer(const struct spool *spool)
{
	enum { CHECKS_PER_S = 10, MIN_BLOCKED_CHECKS = CHECKS_PER_S / 2 };

	for (unsigned checks = 0, blocked_checks = 0;; checks++) {
		const struct timespec until =
			timespec_from_ns(clock_get_ns(CLOCK_REALTIME) + NS_PER_S / CHECKS_PER_S);

		if (pthread_timedjoin_np(spool->writer, NULL, &until) == 0)
			return true;
		blocked_checks += watchdog_is_blocked(spool->options.fd);
		if (blocked_checks >= MIN_BLOCKED_CHECKS &&
		    (watchdog_has_expired() || (spool->options.has_close_timeout &&
						checks >= WATCHDOG_TIMEOUT_S * CHECKS_PER_S)))
			return false;
	}
}

int spool_close(struct spool *spool, struct trumpet_error *error)
{
	if (!spool)
		return 0;
	pthread_mutex_lock(&spool->lock);
	spool->is_closing = true;
	pthread_cond_signal(&spool->changed);
	pthread_mutex_unlock(&spool->lock);
	if (!join_writer(spool)) {
		/* The thread is blocked in write(), and keeps the spool until the process exits. */
		pthread_detach(spool->writer);
		return error_set(error, ETIMEDOUT,
				 "cannot write the last results: their reader is not taking them");
	}

	const int rc = spool->write_errno;

	close(spool->options.fd);
	buffer_free(&spool->pending);
	free(spool);
	if (rc)
		return error_set(error, rc, "cannot write the results: %s", strerror(rc));
	return 0;
}
