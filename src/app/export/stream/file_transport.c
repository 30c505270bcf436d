/* A file or a pipe. A live export appends through a spool, and a replay replaces the file. */
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "app/export/stream/transport.h"
#include "app/output/spool.h"

struct file_transport {
	struct transport base;
	int fd;
	struct spool *spool; /* NULL in a replay */
};

static bool send_message(struct transport *transport, const struct export_message *message)
{
	struct file_transport *file = (struct file_transport *)transport;

	if (file->spool)
		return spool_add(file->spool, message->value);

	const int rc = buffer_write(message->value, file->fd);

	if (rc)
		transport_fail(transport, -rc, "%s", strerror(-rc));
	return !rc;
}

static void flush_messages(struct transport *)
{
}

static void close_file(struct transport *transport)
{
	struct file_transport *file = (struct file_transport *)transport;
	const int rc = spool_close(file->spool, NULL);

	if (rc)
		transport_fail(transport, -rc, "%s",
			       rc == -ETIMEDOUT ? "its reader is blocked" : strerror(-rc));
	if (close(file->fd))
		transport_fail(transport, errno, "%m");
}

int file_transport_open(const struct transport *base, struct transport **opened,
			struct trumpet_error *error)
{
	static const struct transport_ops ops = {send_message, flush_messages, close_file};
	const struct export_owner *owner = base->owner;
	const int flags = O_WRONLY | O_CREAT | O_CLOEXEC | (owner->is_replay ? O_TRUNC : O_APPEND);
	struct file_transport *file = malloc(sizeof(*file));

	if (!file)
		return error_no_memory(error);
	*file = (struct file_transport){
		*base, .fd = strcmp(base->target->name, "-")
				     ? open(base->target->name, flags, 0640)
				     : fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)};
	file->base.ops = &ops;

	const struct spool_options options = {.fd = file->fd,
					      .limit = transport_get_queue_size(base),
					      .on_write_error = owner->on_failure,
					      .has_close_timeout = !owner->has_watchdog};
	const int rc = file->fd < 0	  ? error_set(error, EIO, "%m")
		       : owner->is_replay ? 0
					  : spool_open(&options, &file->spool, error);

	if (!rc) {
		*opened = &file->base;
		return 0;
	}
	if (file->fd >= 0)
		close(file->fd);
	free(file);
	return rc;
}
