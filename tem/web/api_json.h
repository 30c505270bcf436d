/*
 * The JSON form of the command socket's requests and messages, for both ends of the HTTP API.
 * openapi.json describes it. Stateless; the time is linear in the input.
 */
#pragma once

#include "server/message.h"

#define API_COMMAND_PREFIX "/api/commands/"
#define API_RESPONSE_TYPE "application/x-ndjson"

/* The server sends an empty object when a response has been idle this long. */
enum { API_HEARTBEAT_S = 5 };

void api_encode_request(struct buffer *out, const struct message_request *request);

struct api_request {
	struct message_request message; /* without `command` */
	/* These own its strings. */
	struct json_t *document;
	VECTOR(const char *) arguments;
	struct buffer options;
};

/* Fails with -EINVAL. Call api_request_free even then. */
int api_decode_request(const char *body, size_t size, struct api_request *request,
		       struct trumpet_error *error);
void api_request_free(struct api_request *request);

enum api_output { API_OUTPUT_JSON, API_OUTPUT_TEXT, API_OUTPUT_BINARY };

/* Appends a message of a response as complete lines. */
void api_encode_message(struct buffer *out, enum message_kind kind, const char *bytes, size_t size,
			enum api_output output);
/*
 * Replaces the contents of `body`. `line` has no newline. Returns false if it is invalid. The kind
 * is MESSAGE_KINDS for a heartbeat, or for a message that a later version has added.
 */
bool api_decode_message(const char *line, size_t size, enum message_kind *kind,
			struct buffer *body);
