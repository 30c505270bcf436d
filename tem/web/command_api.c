#include "web/command_api.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

#include "server/requests.h"

enum {
	STATUS_OK = 200,
	STATUS_BAD_REQUEST = 400,
	STATUS_FORBIDDEN = 403,
	STATUS_NOT_FOUND = 404,
	STATUS_FAILED = 422,
	STATUS_UNAVAILABLE = 503,
	BATCH_BYTES = 64 << 10,
};

struct relay {
	int request_fd, client_fd;
	enum api_output output;
	struct buffer message;
	bool has_ended;
};

/* Returns the kind of the message that it appended, or MESSAGE_KINDS if none came in time. */
static enum message_kind relay_message(struct relay *relay, int timeout_ms, struct buffer *out)
{
	struct pollfd fds[] = {{relay->request_fd, POLLIN, 0}, {relay->client_fd, POLLRDHUP, 0}};
	enum message_kind kind;

	if (poll(fds, ARRAY_SIZE(fds), timeout_ms) <= 0)
		return MESSAGE_KINDS;
	/* The command ends when its client has closed, but may still send a summary. */
	if (fds[1].revents) {
		shutdown(relay->request_fd, SHUT_WR);
		relay->client_fd = -1;
		return relay_message(relay, timeout_ms, out);
	}
	if (!message_receive(relay->request_fd, &kind, &relay->message)) {
		kind = MESSAGE_FAILURE;
		buffer_clear(&relay->message);
		buffer_puts(&relay->message, "the connection to the command was closed");
	}
	api_encode_message(out, kind, relay->message.bytes.items, relay->message.bytes.count,
			   relay->output);
	relay->has_ended = kind == MESSAGE_END || kind == MESSAGE_FAILURE ||
			   kind == MESSAGE_USAGE_ERROR || kind == MESSAGE_FORBIDDEN;
	return kind;
}

static enum message_kind wait_for_message(struct relay *relay, struct buffer *out)
{
	const enum message_kind kind = relay_message(relay, API_HEARTBEAT_S * 1000, out);

	if (kind == MESSAGE_KINDS)
		buffer_puts(out, "{}\n");
	return kind;
}

static bool read_response(void *user, struct buffer *out)
{
	struct relay *relay = user;

	if (!relay->has_ended)
		wait_for_message(relay, out);
	while (!relay->has_ended && out->bytes.count < BATCH_BYTES &&
	       relay_message(relay, 0, out) != MESSAGE_KINDS)
		;
	return !relay->has_ended;
}

static void close_relay(void *user)
{
	struct relay *relay = user;

	close(relay->request_fd);
	buffer_free(&relay->message);
	free(relay);
}

/* The status is that of the first message. A later error is the response's last line. */
static int start_relay(struct http_exchange *exchange, const struct request_spec *spec,
		       const struct message_request *request, struct trumpet_error *error)
{
	struct request_origin origin = {.is_admin = exchange->identity.is_admin};

	snprintf(origin.actor, sizeof(origin.actor), "%s", exchange->identity.name);
	memcpy(origin.address, exchange->client_address, sizeof(origin.address));

	const int fd = listener_connect(&origin, error);

	if (fd < 0)
		return fd;

	struct relay *relay = malloc(sizeof(*relay));

	if (!relay || !message_send_request(fd, request)) {
		close(fd);
		free(relay);
		return error_set(error, EIO, "cannot pass the request to the controller");
	}
	*relay = (struct relay){fd, exchange->socket,
				.output = spec->is_binary ? API_OUTPUT_BINARY
					  : request->json ? API_OUTPUT_JSON
							  : API_OUTPUT_TEXT};
	exchange->stream = (struct http_stream){read_response, close_relay, relay};

	const enum message_kind kind = wait_for_message(relay, &exchange->body);

	exchange->status = kind == MESSAGE_USAGE_ERROR ? STATUS_BAD_REQUEST
			   : kind == MESSAGE_FORBIDDEN ? STATUS_FORBIDDEN
			   : kind == MESSAGE_FAILURE   ? STATUS_FAILED
						       : STATUS_OK;
	return 0;
}

void command_api_handle_request(struct http_exchange *exchange)
{
	const char *command = exchange->path + strlen(API_COMMAND_PREFIX);
	const struct request_spec *spec = requests_find(command);
	struct api_request request = {0};
	struct trumpet_error error;
	int rc = spec ? api_decode_request(exchange->request_body.bytes.items,
					   exchange->request_body.bytes.count, &request, &error)
		      : error_set(&error, ENOENT, "the controller has no command `%s`", command);

	request.message.command = command;
	rc = rc ?: start_relay(exchange, spec, &request.message, &error);
	api_request_free(&request);
	exchange->content_type = API_RESPONSE_TYPE;
	if (!rc)
		return;
	exchange->status = rc == -EINVAL   ? STATUS_BAD_REQUEST
			   : rc == -ENOENT ? STATUS_NOT_FOUND
					   : STATUS_UNAVAILABLE;
	api_encode_message(&exchange->body, rc == -EINVAL ? MESSAGE_USAGE_ERROR : MESSAGE_FAILURE,
			   error.message, strlen(error.message), API_OUTPUT_TEXT);
}
