/* The client side of the HTTP API, on libcurl. It blocks, and follows no redirect. */
#pragma once

#include <signal.h>

#include "server/message.h"

struct remote_settings {
	const char *url;
	const char *token_file, *ca_file; /* either may be NULL */
	volatile sig_atomic_t *socket;	  /* gets the connection's descriptor, or -1 without one */
	const volatile sig_atomic_t *is_aborted; /* setting it ends the exchange within 1 s */
	/* Returns false after the response's last message. */
	bool (*on_message)(void *user, enum message_kind kind, const char *bytes, size_t size);
	void *user;
};

/*
 * Returns 0 once `on_message` has returned false. Fails with -EINVAL for invalid settings, and with
 * -EACCES if the server refuses the token. Past the server's rate limit, it waits and tries again.
 */
int remote_exchange(const struct remote_settings *settings, const struct message_request *request,
		    struct trumpet_error *error);
