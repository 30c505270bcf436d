#include "commands/client.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "app/output/watchdog.h"
#include "commands/remote.h"
#include "state.h"

enum { GREETING_TIMEOUT_S = 10 };

#define AT(member) offsetof(struct client_settings, member)
/* clang-format off */
#define CONNECTION_OPTIONS \
	STATE_OPTION(AT(state)), \
	{"server", 0, "URL", "use the controller there (default: $TEM_SERVER)", \
	 option_set_string, AT(server)}, \
	{"token-file", 0, "FILE", "the token for --server (default: $TEM_TOKEN_FILE)", \
	 option_set_string, AT(token_file)}, \
	{"ca-file", 0, "FILE", "trust these PEM certificates for --server\n" \
	 "(default: $TEM_CA_FILE, else the system's)", option_set_string, AT(ca_file)}
/* clang-format on */

const struct option_spec connection_options[] = {CONNECTION_OPTIONS, {0}};
const struct option_spec client_options[] = {
	CONNECTION_OPTIONS,
	{"json", 0, NULL, "print JSON lines", option_set_flag, AT(json)},
	{0},
};

static const char *get_server_url(const struct client_settings *settings)
{
	return settings->server ?: settings->state ? NULL : getenv_nonempty("TEM_SERVER");
}

bool client_is_remote(const struct client_settings *settings)
{
	return get_server_url(settings);
}

static volatile sig_atomic_t connection_fd = -1, is_interrupted, is_aborted, awaits_last_output;

static void on_stop_signal(int signal_number)
{
	is_interrupted = true;
	if (signal_number == SIGTERM)
		watchdog_start(); /* NOLINT(bugprone-signal-handler): it is async-signal-safe. */
	is_aborted = !awaits_last_output || signal_number != SIGINT || connection_fd < 0;
	if (connection_fd >= 0)
		shutdown(connection_fd, is_aborted ? SHUT_RDWR : SHUT_WR);
	awaits_last_output = false;
}

/* Responses */

struct response {
	const struct client_request *request;
	bool has_ended;
	int rc;
	struct trumpet_error *error;
};

static bool write_output(const struct client_request *request, const char *bytes, size_t size)
{
	if (request->output) {
		buffer_append(request->output, bytes, size);
		return true;
	}
	fwrite(bytes, 1, size, stdout);
	return fflush(stdout) == 0;
}

static bool handle_message(void *user, enum message_kind kind, const char *bytes, size_t size)
{
	struct response *response = user;
	const struct client_request *request = response->request;

	if (request->filter && !request->filter(request->user, kind, bytes, size))
		return true;
	switch (kind) {
	case MESSAGE_OUTPUT:
		/* cli_main reports a write error. */
		response->has_ended = !write_output(request, bytes, size);
		break;
	case MESSAGE_NOTE:
		cli_print_message("%.*s", (int)size, bytes);
		break;
	case MESSAGE_FAILURE:
	case MESSAGE_USAGE_ERROR:
	case MESSAGE_FORBIDDEN:
		response->rc = error_set(response->error,
					 kind == MESSAGE_USAGE_ERROR ? EINVAL
					 : kind == MESSAGE_FORBIDDEN ? EACCES
								     : EIO,
					 "%.*s", (int)size, bytes);
		response->has_ended = true;
		break;
	default:
		response->has_ended = kind == MESSAGE_END;
	}
	return !response->has_ended;
}

/* The command socket */

static void set_timeout(int fd, time_t seconds)
{
	const struct timeval timeout = {.tv_sec = seconds};

	setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
}

static int receive_greeting(int fd, const struct state_dir *state, bool has_options,
			    struct trumpet_error *error)
{
	SCOPED_BUFFER body = {0};
	enum message_kind kind;

	set_timeout(fd, GREETING_TIMEOUT_S);
	if (!message_receive(fd, &kind, &body))
		return error_set(error, EIO, "the controller on %s does not answer", state->path);
	set_timeout(fd, 0);
	if (kind != MESSAGE_END)
		return error_set(error, EIO, "%s", buffer_cstr(&body));
	if (has_options && strcmp(buffer_cstr(&body), MESSAGE_VERSION) != 0)
		return error_set(error, EPROTO,
				 "the controller on %s runs another version of tem; restart it",
				 state->path);
	return 0;
}

static int exchange_locally(const struct client_settings *settings,
			    const struct message_request *request, struct response *response)
{
	SCOPED_BUFFER body = {0};
	enum message_kind kind;
	struct state_dir state;
	int rc = state_open(&state, settings->state, response->error);
	const int fd = rc ? rc : state_connect(&state, response->error);

	state_close(&state);
	if (fd < 0)
		return fd;
	connection_fd = fd;
	rc = receive_greeting(fd, &state, response->request->options, response->error);
	if (!rc && !is_interrupted && message_send_request(fd, request))
		while (message_receive(fd, &kind, &body) &&
		       handle_message(response, kind, body.bytes.items, body.bytes.count))
			;
	connection_fd = -1;
	close(fd);
	if (!rc && !response->has_ended)
		rc = error_set(response->error, EIO, "the controller on %s has stopped",
			       state.path);
	return rc;
}

/* Requests */

static int exchange_remotely(const struct client_settings *settings,
			     const struct message_request *request, struct response *response)
{
	const struct remote_settings remote = {
		.url = get_server_url(settings),
		.token_file = settings->token_file ?: getenv_nonempty("TEM_TOKEN_FILE"),
		.ca_file = settings->ca_file ?: getenv_nonempty("TEM_CA_FILE"),
		.socket = &connection_fd,
		.is_aborted = &is_aborted,
		.on_message = handle_message,
		.user = response};

	if (settings->state)
		return error_set(response->error, EINVAL, "give either --server or --state");
	return remote_exchange(&remote, request, response->error);
}

static bool is_listed(const struct option_spec *spec, const struct option_spec *specs)
{
	for (; specs && specs->name; specs++)
		if (specs == spec)
			return true;
	return false;
}

/* Appends the options that the request sends, each with a terminator. */
static void collect_options(const struct client_request *request, struct buffer *out)
{
	VECTOR_FOR_EACH (option, &cli_given_options)
		if (is_listed(option->spec, request->options))
			buffer_printf(out, "%s%s%s%c", option->spec->name,
				      option->spec->value_name ? "=" : "",
				      option->spec->value_name ? option->text : "", 0);
	if (request->last_option)
		buffer_append(out, request->last_option, strlen(request->last_option) + 1);
}

int client_exchange(const struct client_settings *settings, const struct client_request *request,
		    struct trumpet_error *error)
{
	struct response response = {request, .error = error};
	SCOPED_BUFFER options = {0};

	collect_options(request, &options);
	if (options.failed)
		return error_no_memory(error);
	if (request->is_streaming) {
		awaits_last_output = request->awaits_last_output;
		signal(SIGINT, on_stop_signal);
		signal(SIGTERM, on_stop_signal);
	}
	if (is_interrupted)
		return 0;

	const struct message_request message = {cli_current_command->name, settings->json,
						request->arguments,	   request->count,
						options.bytes.items,	   options.bytes.count};
	const int rc = client_is_remote(settings) ? exchange_remotely(settings, &message, &response)
						  : exchange_locally(settings, &message, &response);

	return is_interrupted ? 0 : rc ?: response.rc;
}

int client_run(const struct client_settings *settings, const struct client_request *request)
{
	struct trumpet_error error;

	return cli_report_error(client_exchange(settings, request, &error), &error);
}
