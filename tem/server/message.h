/*
 * Length-prefixed messages on the command socket. The server sends MESSAGE_END with
 * MESSAGE_VERSION on accepting. The client sends one request's arguments (the command, "json" or
 * "table", and its operands), its options and MESSAGE_END. The server responds with output and
 * notes, then MESSAGE_END or one of the errors.
 */
#pragma once

#include "util/buffer.h"

#define MESSAGE_VERSION "2"

enum message_kind {
	MESSAGE_END,
	MESSAGE_ARGUMENT,
	MESSAGE_OUTPUT,	     /* complete lines */
	MESSAGE_NOTE,	     /* text for standard error */
	MESSAGE_FAILURE,     /* an error message */
	MESSAGE_USAGE_ERROR, /* an error message about invalid usage or an invalid event */
	MESSAGE_FORBIDDEN,   /* an error message: the request needs an admin token */
	MESSAGE_OPTION,	     /* NAME=VALUE, or the NAME of a flag */
	MESSAGE_RECORD_ID,   /* struct record_id, of the MESSAGE_OUTPUT that follows */
	MESSAGE_RESUME_TIME, /* uint64_t Unix milliseconds: the `since` that continues a stream */
	MESSAGE_KINDS,
};

/* Identifies a result of `tem watch`, whether it is sent live or replayed from the history. */
struct record_id {
	uint64_t hash, time_ms;
};

/* Appends the encoded message to `out`, for a caller that sends it itself. */
void message_encode(struct buffer *out, enum message_kind kind, const char *bytes, size_t size);

/* Both block, and return false if the peer has disconnected or the message is invalid. */
bool message_send(int fd, enum message_kind kind, const char *bytes, size_t size);
/* Replaces the contents of `body`. */
bool message_receive(int fd, enum message_kind *kind, struct buffer *body);

static inline bool message_send_string(int fd, enum message_kind kind, const char *string)
{
	return message_send(fd, kind, string, strlen(string));
}

struct message_request {
	const char *command;
	bool json;
	const char *const *arguments;
	size_t count;
	const char *options; /* each as in MESSAGE_OPTION, and followed by a zero byte */
	size_t options_size;
};

/* NOLINTBEGIN(bugprone-macro-parentheses): a declared name cannot have them. */
#define FOR_EACH_REQUEST_OPTION(option, request)                                  \
	for (const char *option = (request)->options;                             \
	     (option) && (option) < (request)->options + (request)->options_size; \
	     (option) += strlen(option) + 1)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Sends all messages of a request. Returns as message_send. */
bool message_send_request(int fd, const struct message_request *request);
