/* One attempt to hand a message to a hook. It blocks. Private to this directory. */
#pragma once

#include <curl/curl.h>
#include <stdatomic.h>
#include <wordexp.h>

#include "util/util.h"

struct hook_attempt {
	const char *message;
	uint64_t timeout_ns;
	const atomic_bool *is_abandoned; /* ends the attempt early */
};

/* Each returns 0, or a negative errno and the cause. */

/* Runs a program with the message on standard input. No shell interprets its arguments. */
int deliver_to_program(const wordexp_t *program, const struct hook_attempt *attempt,
		       struct trumpet_error *error);

/* Posts the message as JSON. *client is NULL at first, and then keeps the connection open. */
int deliver_to_url(CURL **client, const char *url, const struct hook_attempt *attempt,
		   struct trumpet_error *error);
