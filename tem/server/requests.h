/*
 * The table of the requests that a controller serves, on the command socket and over HTTP. A
 * handler runs on its client's thread.
 */
#pragma once

#include "server/listener.h"
#include "server/server.h"

typedef int command_handler(struct server *server, const struct request *request,
			    struct trumpet_error *error);

enum request_access {
	ACCESS_READ,   /* any token */
	ACCESS_ADMIN,  /* an admin token */
	ACCESS_CHANGE, /* an admin token, and it is recorded in the audit log */
};

struct request_spec {
	const char *command;
	size_t min_arguments;
	enum request_access access;
	command_handler *run;
	bool has_options; /* `run` calls request_parse_options */
	bool is_binary;	  /* its output is not text */
	/* Whether this request needs only ACCESS_READ. May be NULL. */
	bool (*is_read_only)(const struct request *request);
};

/* Returns NULL for an unknown command. */
const struct request_spec *requests_find(const char *command);
/* Checks the client's access, and runs the handler. `user` is the server. */
request_handler requests_dispatch;

/*
 * Opens the history for a client's queries, of which only a few run at once. They are cancelled
 * when the client closes the socket `client_fd`, or after a timeout.
 */
int requests_open_history(struct server *server, int client_fd, struct database **database,
			  struct trumpet_error *error);
/* Accepts NULL. */
void requests_close_history(struct database *database);

/* The options that `tem add` sends. */

struct add_request_settings {
	bool prune;
};

extern const struct option_spec add_request_options[];
