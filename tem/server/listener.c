#include "server/listener.h"

#include <errno.h>
#include <pwd.h>
#include <stdio.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include "util/thread.h"

#define BUSY_MESSAGE "the controller has too many commands running; end a `tem watch` or `tem top`"

/* Remote clients cannot take every slot, so the controller's own machine keeps access. */
enum { MAX_CLIENTS = 128, MAX_REMOTE_CLIENTS = 96, STOP_GRACE_S = 2, ACCEPT_RETRY_US = 100000 };

struct client_connection {
	pthread_t thread; /* 0 if it has been joined */
	int fd;
	bool is_running;
	struct request_origin origin;
};

static struct {
	int fd;
	request_handler *handler;
	void *user;
	pthread_t thread;
	pthread_mutex_t lock; /* guards `is_accepting`, and the clients' `is_running` and `fd` */
	bool is_accepting;
	struct client_connection clients[MAX_CLIENTS];
} listener = {.lock = PTHREAD_MUTEX_INITIALIZER};

typedef VECTOR(char *) argument_list;

static void on_note(enum trumpet_log_level, const char *message, void *fd)
{
	message_send_string(*(const int *)fd, MESSAGE_NOTE, message);
}

static bool has_name(const char *option, const char *name)
{
	const size_t size = strcspn(option, "=");

	return strlen(name) == size && strncmp(option, name, size) == 0;
}

bool request_has_option(const struct request *request, const char *name)
{
	for (size_t i = 0; i < request->option_count; i++)
		if (has_name(request->options[i], name))
			return true;
	return false;
}

static int apply_option(const char *option, const struct option_spec *spec, char *settings,
			struct trumpet_error *error)
{
	const char *separator = strchr(option, '=');

	while (spec->name && !has_name(option, spec->name))
		spec++;
	if (!spec->name)
		return error_set(error, EINVAL, "unknown option '%.*s'", (int)strcspn(option, "="),
				 option);
	if (!separator != !spec->value_name)
		return error_set(error, EINVAL, "--%s %s value", spec->name,
				 separator ? "takes no" : "needs a");
	return error_add_context(
		error, spec->set(settings + spec->offset, separator ? separator + 1 : NULL, error),
		"--%s", spec->name);
}

int request_parse_options(const struct request *request, const struct option_spec *specs,
			  void *settings, struct trumpet_error *error)
{
	int rc = 0;

	for (size_t i = 0; !rc && i < request->option_count; i++)
		rc = apply_option(request->options[i], specs, settings, error);
	return rc;
}

static bool receive_request(int fd, argument_list *arguments, argument_list *options)
{
	for (;;) {
		struct buffer text = {0};
		enum message_kind kind = MESSAGE_KINDS;
		const bool is_received = message_receive(fd, &kind, &text);
		argument_list *list = kind == MESSAGE_OPTION ? options : arguments;

		if (!is_received || (kind != MESSAGE_ARGUMENT && kind != MESSAGE_OPTION) ||
		    !VECTOR_PUSH(list, text.bytes.items)) {
			buffer_free(&text);
			return is_received && kind == MESSAGE_END;
		}
		buffer_cstr(&text);
	}
}

static void dispatch_request(const struct client_connection *client, const argument_list *arguments,
			     const argument_list *options)
{
	SCOPED_BUFFER output = {0}, audit_detail = {0};
	int fd = client->fd;
	const struct request request = {.fd = fd,
					.json = strcmp(arguments->items[1], "json") == 0,
					.arguments = arguments->items + 2,
					.count = arguments->count - 2,
					.output = &output,
					.notes = {on_note, &fd},
					.options = options->items,
					.option_count = options->count,
					.origin = &client->origin,
					.audit_detail = &audit_detail};
	struct trumpet_error error;
	int rc = listener.handler(listener.user, arguments->items[0], &request, &error);

	if (!rc && output.failed)
		rc = error_no_memory(&error);
	if (!rc && output.bytes.count)
		message_send(fd, MESSAGE_OUTPUT, output.bytes.items, output.bytes.count);
	if (rc)
		message_send_string(fd,
				    rc == -EINVAL   ? MESSAGE_USAGE_ERROR
				    : rc == -EACCES ? MESSAGE_FORBIDDEN
						    : MESSAGE_FAILURE,
				    error.message);
	else
		message_send_string(fd, MESSAGE_END, "");
}

static void append_user_name(struct buffer *out, uid_t uid)
{
	char strings[4096];
	struct passwd entry, *found = NULL;

	getpwuid_r(uid, &entry, strings, sizeof(strings), &found);
	buffer_printf(out, "%s%s", found ? "" : "uid ", found ? found->pw_name : UINT_TEXT(uid));
}

/* Names the peer's user, and under sudo also the user who logged in. */
static void identify_local_client(struct client_connection *client)
{
	SCOPED_BUFFER path = {0}, login = {0}, actor = {0};
	struct ucred peer = {.uid = (uid_t)-1};

	getsockopt(client->fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)});
	buffer_printf(&path, "/proc/%d/loginuid", peer.pid);

	const uid_t login_uid = buffer_read_file(&login, buffer_cstr(&path), 16, NULL)
					? peer.uid
					: (uid_t)strtoul(buffer_cstr(&login), NULL, 10);

	if (login_uid != peer.uid && login_uid != (uid_t)-1) {
		append_user_name(&actor, login_uid);
		buffer_puts(&actor, " as ");
	}
	append_user_name(&actor, peer.uid);
	snprintf(client->origin.actor, sizeof(client->origin.actor), "%s", buffer_cstr(&actor));
}

static void free_arguments(argument_list *list)
{
	for (size_t i = 0; i < list->count; i++)
		free(list->items[i]);
	VECTOR_FREE(list);
}

static void *serve_client(void *argument)
{
	struct client_connection *client = argument;
	argument_list arguments = {0}, options = {0};

	if (!*client->origin.address) {
		message_send_string(client->fd, MESSAGE_END, MESSAGE_VERSION);
		identify_local_client(client);
	}
	if (receive_request(client->fd, &arguments, &options) && arguments.count >= 2)
		dispatch_request(client, &arguments, &options);
	free_arguments(&arguments);
	free_arguments(&options);

	LOCK_GUARD(&listener.lock);
	close(client->fd);
	client->is_running = false;
	return NULL;
}

static bool start_client(int fd, const struct request_origin *origin)
{
	const size_t slot_count = *origin->address ? MAX_REMOTE_CLIENTS : MAX_CLIENTS;
	LOCK_GUARD(&listener.lock);

	for (struct client_connection *client = listener.clients;
	     listener.is_accepting && client < listener.clients + slot_count; client++) {
		if (client->is_running)
			continue;
		thread_join(&client->thread);
		client->fd = fd;
		client->origin = *origin;
		client->is_running =
			!thread_start(&client->thread, "tem-request", serve_client, client, NULL);
		return client->is_running;
	}
	return false;
}

int listener_connect(const struct request_origin *origin, struct trumpet_error *error)
{
	int fds[2];

	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, fds))
		return error_set(error, EBUSY, "cannot create a socket for the command: %m");
	if (start_client(fds[0], origin))
		return fds[1];
	close(fds[0]);
	close(fds[1]);

	LOCK_GUARD(&listener.lock);
	return error_set(error, EBUSY,
			 listener.is_accepting ? BUSY_MESSAGE
					       : "the controller is starting or stopping");
}

static void *accept_clients(void *)
{
	for (;;) {
		const int fd = accept4(listener.fd, NULL, NULL, SOCK_CLOEXEC);

		if (fd < 0 && errno == EINVAL) /* shut down by listener_stop */
			return NULL;
		if (fd < 0) {
			usleep(ACCEPT_RETRY_US);
		} else if (!start_client(fd, &(struct request_origin){.is_admin = true})) {
			message_send_string(fd, MESSAGE_FAILURE, BUSY_MESSAGE);
			close(fd);
		}
	}
}

static void set_accepting(bool is_accepting)
{
	LOCK_GUARD(&listener.lock);

	listener.is_accepting = is_accepting;
}

int listener_start(int fd, request_handler *handler, void *user, struct trumpet_error *error)
{
	listener.fd = fd;
	listener.handler = handler;
	listener.user = user;
	set_accepting(true);
	return thread_start(&listener.thread, "tem-listener", accept_clients, NULL, error);
}

void listener_stop(void)
{
	const struct timespec deadline = {.tv_sec = time(NULL) + STOP_GRACE_S};

	shutdown(listener.fd, SHUT_RDWR);
	thread_join(&listener.thread);
	set_accepting(false);
	for (struct client_connection *client = listener.clients;
	     client < listener.clients + MAX_CLIENTS; client++) {
		if (!client->thread || !pthread_timedjoin_np(client->thread, NULL, &deadline))
			continue;
		pthread_mutex_lock(&listener.lock);
		if (client->is_running)
			shutdown(client->fd, SHUT_RDWR);
		pthread_mutex_unlock(&listener.lock);
		thread_join(&client->thread);
	}
}
