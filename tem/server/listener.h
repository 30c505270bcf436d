/*
 * The server side of the command socket. Each connection has its own thread, so a request may
 * parse, write to disk or wait for its client without delaying detection. A process has one
 * listener.
 */
#pragma once

#include "app/cli/command.h"
#include "server/message.h"
#include "util/buffer.h"
#include "util/endpoint.h"
#include "util/log.h"

/* Who sent a request. */
struct request_origin {
	char actor[128];		   /* a token's name, or a user of this machine */
	char address[ENDPOINT_TEXT_BYTES]; /* empty for the command socket */
	bool is_admin;
};

struct request {
	int fd;
	bool json;
	char **arguments; /* those after the command name and output format */
	size_t count;
	struct buffer *output; /* complete lines, which are sent if the handler succeeds */
	struct logger notes;   /* each message goes at once to the client's standard error */
	char **options;	       /* as in MESSAGE_OPTION */
	size_t option_count;
	const struct request_origin *origin;
	struct buffer
		*audit_detail; /* if a handler fills it, it replaces the arguments in the log */
};

/* Applies the request's options to `settings`. Fails with -EINVAL for one that `specs` lacks. */
int request_parse_options(const struct request *request, const struct option_spec *specs,
			  void *settings, struct trumpet_error *error);
bool request_has_option(const struct request *request, const char *name);

/* Returns 0 or a negative errno. -EINVAL is a usage error, and -EACCES a missing permission. */
typedef int request_handler(void *user, const char *command, const struct request *request,
			    struct trumpet_error *error);

/* `fd` is a listening socket, which the caller still owns. */
int listener_start(int fd, request_handler *handler, void *user, struct trumpet_error *error);
/*
 * Returns a new connection, like one to the command socket but with no greeting, whose request runs
 * as `origin`. Fails with -EBUSY if too many are running, or the listener is not.
 */
int listener_connect(const struct request_origin *origin, struct trumpet_error *error);
/* Waits for running requests, and disconnects their clients after a 2 s grace period. */
void listener_stop(void);
