/*
 * The client side of a request, on the command socket or over HTTP. It blocks, and serves one
 * request at a time.
 */
#pragma once

#include "app/cli/command.h"
#include "server/message.h"

struct client_settings {
	const char *state, *server, *token_file, *ca_file;
	bool json;
};

/* For a struct client_settings: the options that select a controller, and those with --json. */
extern const struct option_spec connection_options[], client_options[];

/* Whether --server or $TEM_SERVER selects the controller. --state overrides the variable. */
bool client_is_remote(const struct client_settings *settings);

struct client_request {
	const char *const *arguments;
	size_t count;
	bool is_streaming;	 /* runs until SIGINT or SIGTERM, which then counts as success */
	bool awaits_last_output; /* the first SIGINT asks the controller to finish the reply */
	struct buffer *output;	 /* NULL for standard output */
	/* Those of these options that the command line has are sent, and then `last_option`. */
	const struct option_spec *options;
	const char *last_option; /* as in MESSAGE_OPTION, or NULL */
	/* Sees each message of the response first, and returns false to drop it. May be NULL. */
	bool (*filter)(void *user, enum message_kind kind, const char *bytes, size_t size);
	void *user;
};

/*
 * Sends cli_current_command to the controller, and prints its output and notes. Fails with -EINVAL
 * for a usage error, -EACCES if the client is refused, and -ENOENT or -ECONNREFUSED if no
 * controller is running on the state directory.
 */
int client_exchange(const struct client_settings *settings, const struct client_request *request,
		    struct trumpet_error *error);
/* As client_exchange, but prints any error and returns the exit status. */
int client_run(const struct client_settings *settings, const struct client_request *request);
