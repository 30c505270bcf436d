#include "server/requests.h"

#include <errno.h>
#include <unistd.h>

#include "commands/cmd_history.h"
#include "language/literal.h"
#include "server/audit.h"
#include "server/dashboard.h"
#include "server/listing.h"
#include "server/loop.h"
#include "server/query_requests.h"
#include "server/watch.h"
#include "util/clock.h"
#include "util/thread.h"

enum { INSTALL_TIMEOUT_S = 60, INSTALL_POLL_US = 2000 };
enum { MAX_RUNNING_QUERIES = 4, QUERY_QUEUE_TIMEOUT_S = 5 };

static const char *const change_names[CHANGE_KINDS] = {"added", "replaced", "unchanged", "removed"};

static bool is_installed(const struct server *server, const struct change_step *step)
{
	const struct catalog_entry *entry = catalog_find(&server->catalog, step->event->name);

	return !entry || entry->event->is_template ||
	       controller_is_installed(server->controller, entry->event->name);
}

static int wait_for_hosts(struct server *server, const struct change *change,
			  struct trumpet_error *error)
{
	const uint64_t deadline_ns = clock_get_ns(CLOCK_MONOTONIC) + INSTALL_TIMEOUT_S * NS_PER_S;

	for (size_t index = 0; index < change->steps.count;) {
		const size_t end = min_u64(index + EVENTS_PER_LOCK, change->steps.count);

		server_lock(server);
		while (index < end && is_installed(server, &change->steps.items[index]))
			index++;
		server_unlock(server);
		if (index == end)
			continue;
		if (server->is_stopping || clock_get_ns(CLOCK_MONOTONIC) > deadline_ns)
			return error_set(error, ETIMEDOUT,
					 "the events are stored, but not every host has confirmed "
					 "`%s`; see `tem hosts`",
					 change->steps.items[index].event->name);
		usleep(INSTALL_POLL_US);
	}
	return 0;
}

static void send_change_summary(struct server *server, const struct request *request,
				const struct change *change)
{
	const size_t host_count = listing_count_hosts(server).connected;
	SCOPED_BUFFER out = {0};

	for (size_t i = 0; request->json && i < change->steps.count; i++) {
		buffer_puts(request->output, "{");
		jsonw_put_string(request->output, "name", change->steps.items[i].event->name);
		jsonw_put_string(request->output, "change",
				 change_names[change->steps.items[i].kind]);
		buffer_puts(request->output, "}\n");
	}
	for (enum change_kind kind = 0; kind < CHANGE_KINDS; kind++) {
		const size_t count = change->counts[kind];
		const bool is_first = !out.bytes.count;

		if (count)
			buffer_printf(&out, "%s%s%s%s %s", is_first ? "" : ", ", COUNT_TEXT(count),
				      is_first ? " event" : "",
				      is_first ? PLURAL_SUFFIX(count) : "", change_names[kind]);
	}
	logger_printf(request->notes, TRUMPET_LOG_INFO, "%s; %zu host%s connected",
		      change->steps.count ? buffer_cstr(&out) : "no event was given", host_count,
		      PLURAL_SUFFIX(host_count));
}

/* The audit log gets the names of the events, and not their text. */
static void describe_change(const struct change *change, struct buffer *out)
{
	for (enum change_kind kind = 0; kind < CHANGE_KINDS; kind++) {
		if (kind == CHANGE_NONE || !change->counts[kind])
			continue;
		buffer_printf(out, "%s%s", out->bytes.count ? "; " : "", change_names[kind]);
		VECTOR_FOR_EACH (step, &change->steps)
			if (step->kind == kind)
				buffer_printf(out, " %s", step->event->name);
	}
	if (!out->bytes.count)
		buffer_puts(out, "no event changed");
}

/* Applies `change` unless `rc` is set. Always calls server_unlock_changes, and frees `change`. */
static int finish_change(struct server *server, const struct request *request,
			 struct change *change, int rc, struct trumpet_error *error)
{
	if (!rc)
		describe_change(change, request->audit_detail);
	rc = rc ?: server_apply(server, change, error);
	server_unlock_changes(server);
	for (size_t i = 0; !rc && i < change->steps.count; i++)
		if (change->steps.items[i].kind != CHANGE_REMOVED &&
		    !inventory_sources_check_event(server, change->steps.items[i].event,
						   request->notes))
			break;
	if (!rc && !(rc = wait_for_hosts(server, change, error)))
		send_change_summary(server, request, change);
	change_free(change);
	return rc;
}

const struct option_spec add_request_options[] = {
	{"prune", 0, NULL, "also remove every event that these files do not define",
	 option_set_flag, offsetof(struct add_request_settings, prune)},
	{0},
};

/* The arguments are the origin and the text of each source. */
static int handle_add(struct server *server, const struct request *request,
		      struct trumpet_error *error)
{
	struct event_sources sources = {0};
	struct add_request_settings settings = {0};
	struct change change = {0};

	if (request_parse_options(request, add_request_options, &settings, error))
		return -EINVAL;
	if (!request->count || request->count % 2)
		return error_set(error, EINVAL,
				 "the arguments of `add` are pairs of a file's name and its text");
	if (!VECTOR_RESERVE(&sources.list, request->count))
		return error_no_memory(error);
	for (char **argument = request->arguments;
	     argument + 1 < request->arguments + request->count; argument += 2)
		sources.list.items[sources.list.count++] = (struct event_source){
			argument[1], strlen(argument[1]), .origin = argument[0]};

	int rc = server_lock_changes(server, error);
	const bool is_locked = !rc;

	rc = rc ?: change_add(&change, &server->catalog, &sources, settings.prune, error);
	VECTOR_FREE(&sources.list);
	return !is_locked ? rc : finish_change(server, request, &change, rc, error);
}

static int handle_remove(struct server *server, const struct request *request,
			 struct trumpet_error *error)
{
	struct change change = {0};
	int rc = server_lock_changes(server, error);

	if (rc)
		return rc;
	rc = change_remove(&change, &server->catalog, request->arguments, request->count, error);
	return finish_change(server, request, &change, rc, error);
}

static int handle_list(struct server *server, const struct request *request, struct trumpet_error *)
{
	listing_put_events(server, request->json, "", SIZE_MAX, request->output);
	if (!request->output->bytes.count && !request->json)
		logger_printf(request->notes, TRUMPET_LOG_INFO,
			      "there are no events; add some with `tem add`");
	return 0;
}

static int handle_hosts(struct server *server, const struct request *request,
			struct trumpet_error *)
{
	listing_put_hosts(server, request->json, request->output);
	if (!request->output->bytes.count && !request->json)
		logger_printf(request->notes, TRUMPET_LOG_INFO,
			      "no host has connected; start one with `tpm run --controller`");
	return 0;
}

static int handle_top(struct server *server, const struct request *request, struct trumpet_error *)
{
	dashboard_put_screen(server, request->output);
	return 0;
}

static int handle_forget(struct server *server, const struct request *request,
			 struct trumpet_error *error)
{
	int rc = 0;

	for (size_t i = 0; !rc && i < request->count; i++) {
		server_lock(server);
		rc = controller_forget_host(server->controller, request->arguments[i], error);
		server_unlock(server);
		loop_wake();
		if (!rc)
			logger_printf(request->notes, TRUMPET_LOG_INFO, "%s is forgotten",
				      request->arguments[i]);
	}
	return rc;
}

static int set_shed_bytes(struct server *server, const char *text, struct trumpet_error *error)
{
	uint64_t bytes = 0;

	if (strcasecmp(text, "auto") != 0 &&
	    (literal_parse_size(text, &bytes, NULL) || !bytes || bytes > UINT32_MAX))
		return error_set(error, EINVAL,
				 "'%s' is neither auto nor a size from 1 byte to 4GB", text);
	const int rc = store_set_shed_bytes(server->store, (uint32_t)bytes, error);
	if (rc)
		return rc;
	server_lock(server);
	controller_set_shed_bytes(server->controller, (uint32_t)bytes);
	server_unlock(server);
	loop_wake();
	return 0;
}

static int handle_shed(struct server *server, const struct request *request,
		       struct trumpet_error *error)
{
	uint64_t bytes = 0;
	int rc = server_lock_changes(server, error);

	if (rc)
		return rc;
	rc = request->count ? set_shed_bytes(server, request->arguments[0], error) : 0;
	rc = rc ?: store_get_shed_bytes(server->store, &bytes, error);
	server_unlock_changes(server);
	if (request->json)
		buffer_printf(request->output, "{\"shed_bytes\":%s}\n",
			      bytes ? UINT_TEXT(bytes) : "null");
	else
		buffer_printf(request->output, bytes ? "%s bytes\n" : "auto\n", UINT_TEXT(bytes));
	return rc;
}

/* Queries of the history */

static struct {
	pthread_mutex_t lock;
	pthread_cond_t ended;
	unsigned count;
} running_queries = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0};

static bool acquire_query_slot(void)
{
	const uint64_t deadline_ns =
		clock_get_ns(CLOCK_MONOTONIC) + QUERY_QUEUE_TIMEOUT_S * NS_PER_S;
	LOCK_GUARD(&running_queries.lock);

	while (running_queries.count == MAX_RUNNING_QUERIES) {
		if (clock_get_ns(CLOCK_MONOTONIC) >= deadline_ns)
			return false;
		thread_wait_until(&running_queries.ended, &running_queries.lock, deadline_ns);
	}
	running_queries.count++;
	return true;
}

static void release_query_slot(void)
{
	LOCK_GUARD(&running_queries.lock);

	running_queries.count--;
	pthread_cond_signal(&running_queries.ended);
}

int requests_open_history(struct server *server, int client_fd, struct database **database,
			  struct trumpet_error *error)
{
	*database = NULL;
	if (!acquire_query_slot())
		return error_set(error, EBUSY,
				 "%d queries of the history have been running for %d s; try again "
				 "later",
				 MAX_RUNNING_QUERIES, QUERY_QUEUE_TIMEOUT_S);

	const int rc = database_open_readonly(&server->state, database, error);

	if (rc)
		release_query_slot();
	else
		database_set_limits(*database, client_fd);
	return rc;
}

void requests_close_history(struct database *database)
{
	if (!database)
		return;
	database_close(database);
	release_query_slot();
}

/* Dispatch */

static bool has_no_arguments(const struct request *request)
{
	return !request->count;
}

/* Every request, whether it comes from the command socket or from HTTP. See web/openapi.json. */
static const struct request_spec request_specs[] = {
	{"add", 0, ACCESS_CHANGE, .run = handle_add, .has_options = true},
	{"audit", 0, ACCESS_ADMIN, .run = audit_handle_request, .has_options = true},
	{"capture", 2, ACCESS_ADMIN, .run = query_requests_handle_capture},
	{"forget", 0, ACCESS_CHANGE, .run = handle_forget},
	{"history", 0, ACCESS_READ, .run = history_handle_list, .has_options = true},
	{"hosts", 0, ACCESS_READ, .run = handle_hosts},
	{"list", 0, ACCESS_READ, .run = handle_list},
	{"packets", 1, ACCESS_READ, .run = history_handle_packets, .has_options = true,
	 .is_binary = true},
	{"query", 2, ACCESS_ADMIN, .run = query_requests_handle_query},
	{"remove", 0, ACCESS_CHANGE, .run = handle_remove},
	{"shed", 0, ACCESS_CHANGE, .run = handle_shed, .is_read_only = has_no_arguments},
	{"show", 1, ACCESS_READ, .run = history_handle_show, .has_options = true},
	/* A query can read whatever the controller's database user can, such as a cluster's key. */
	{"sql", 1, ACCESS_ADMIN, .run = history_handle_sql, .has_options = true},
	{"top", 0, ACCESS_READ, .run = handle_top},
	{"tune", 2, ACCESS_ADMIN, .run = query_requests_handle_tune},
	{"watch", 0, ACCESS_READ, .run = watch_handle_request, .has_options = true},
};

const struct request_spec *requests_find(const char *command)
{
	for (size_t i = 0; i < ARRAY_SIZE(request_specs); i++)
		if (strcmp(command, request_specs[i].command) == 0)
			return &request_specs[i];
	return NULL;
}

int requests_dispatch(void *user, const char *command, const struct request *request,
		      struct trumpet_error *error)
{
	const struct request_spec *spec = requests_find(command);

	if (!spec)
		return error_set(error, ENOSYS,
				 "the running controller does not know `%s`; restart it", command);

	const enum request_access access =
		spec->is_read_only && spec->is_read_only(request) ? ACCESS_READ : spec->access;

	if (access != ACCESS_READ && !request->origin->is_admin)
		return error_set(error, EACCES, "`%s` needs an admin token, and %s", command,
				 *request->origin->actor ? "this one is read-only"
							 : "the controller has no --http-tokens");
	if (request->count < spec->min_arguments)
		return error_set(error, EINVAL, "`%s` needs %zu argument%s", command,
				 spec->min_arguments, PLURAL_SUFFIX(spec->min_arguments));
	if (request->option_count && !spec->has_options)
		return error_set(error, EINVAL, "`%s` takes no options", command);
	return access == ACCESS_CHANGE ? audit_run_request(user, spec, request, error)
				       : spec->run(user, request, error);
}
