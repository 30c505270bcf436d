#include "server/subscriber.h"

#include <inttypes.h>

#include "server/message.h"

enum { BACKLOG_BYTES = 16 << 20 };

static bool send_message(struct subscriber *subscriber, enum message_kind kind, const char *bytes,
			 size_t size)
{
	buffer_clear(&subscriber->message);
	message_encode(&subscriber->message, kind, bytes, size);
	return spool_add(subscriber->spool, &subscriber->message);
}

/* Queues a notice at the position of the dropped lines. Returns false if it is still pending. */
static bool notify_drops(struct subscriber *subscriber)
{
	SCOPED_BUFFER note = {0};

	if (!subscriber->unnotified_drops || !subscriber->options.is_client)
		return true;
	buffer_printf(&note,
		      "warning: %" PRIu64 " lines were left out here, as their reader was too slow",
		      subscriber->unnotified_drops);
	if (send_message(subscriber, MESSAGE_NOTE, buffer_cstr(&note), note.bytes.count))
		subscriber->unnotified_drops = 0;
	return !subscriber->unnotified_drops;
}

static void on_lines(void *user, const struct buffer *lines)
{
	struct subscriber *subscriber = user;
	const char *next = lines->bytes.items, *end = next + lines->bytes.count;

	if (subscriber->options.is_client
		    ? notify_drops(subscriber) &&
			      send_message(subscriber, MESSAGE_OUTPUT, next, lines->bytes.count)
		    : spool_add(subscriber->spool, lines))
		return;
	for (; (next = memchr(next, '\n', end - next)); next++) {
		subscriber->unnotified_drops++;
		subscriber->new_drops++;
	}
}

void subscriber_queue_messages(struct subscriber *subscriber, const struct buffer *messages,
			       size_t line_count)
{
	if (notify_drops(subscriber) && spool_add(subscriber->spool, messages))
		return;
	subscriber->unnotified_drops += line_count;
	subscriber->new_drops += line_count;
}

void subscriber_log(enum trumpet_log_level, const char *message, void *subscriber)
{
	send_message(subscriber, MESSAGE_NOTE, message, strlen(message));
}

int subscriber_open(struct subscriber *subscriber, const struct subscriber_options *options,
		    struct trumpet_error *error)
{
	const struct spool_options spool_options = {
		.fd = options->fd, .limit = BACKLOG_BYTES, .is_socket = options->is_client};
	const enum output_style style = options->json ? OUTPUT_JSON : OUTPUT_INCIDENTS;

	*subscriber =
		(struct subscriber){*options, .writer = {style, on_lines, .user = subscriber}};
	return spool_open(&spool_options, &subscriber->spool, error);
}

void subscriber_close(struct subscriber *subscriber)
{
	output_close(&subscriber->writer, NULL);
	spool_close(subscriber->spool, NULL);
	buffer_free(&subscriber->message);
}

struct output_writer *subscriber_get_writer(struct subscriber *subscriber, const char *event)
{
	if (!event)
		return &subscriber->writer;
	for (size_t i = 0; i < subscriber->options.event_count; i++) {
		const char *name = subscriber->options.events[i];
		const size_t size = strlen(name);

		/* A template's name also matches its instances, such as "culprit.17". */
		if (strncmp(event, name, size) == 0 && (!event[size] || event[size] == '.'))
			return &subscriber->writer;
	}
	return subscriber->options.event_count ? NULL : &subscriber->writer;
}

uint64_t subscriber_flush(struct subscriber *subscriber)
{
	output_flush(&subscriber->writer);
	notify_drops(subscriber);

	const uint64_t drop_count = subscriber->new_drops;
	subscriber->new_drops = 0;
	return drop_count;
}
