#include "server/server.h"

#include <errno.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "app/output/spool.h"
#include "history/database.h"
#include "protocol/messages.h"
#include "server/capability.h"
#include "server/commit.h"
#include "server/export.h"
#include "server/loop.h"
#include "server/restore.h"
#include "server/watch.h"
#include "util/clock.h"

#define HOSTS_FILE "hosts"
constexpr uint64_t MIN_STALL_NS = 2 * HEARTBEAT_NS;

/* A mutex is not fair, so a waiter for `lock` holds `turnstile` to keep others from overtaking. */
void server_lock(struct server *server)
{
	pthread_mutex_lock(&server->turnstile);
	pthread_mutex_lock(&server->lock);
	pthread_mutex_unlock(&server->turnstile);
}

void server_unlock(struct server *server)
{
	pthread_mutex_unlock(&server->lock);
}

int server_lock_changes(struct server *server, struct trumpet_error *)
{
	pthread_mutex_lock(&server->change_lock);
	return 0;
}

void server_unlock_changes(struct server *server)
{
	pthread_mutex_unlock(&server->change_lock);
}

/* Controller callbacks */

static void send_datagram(void *, const struct peer_address *to, const uint8_t *datagram,
			  size_t size)
{
	loop_send(&to->any, to->size, &to->local_address, datagram, size);
}

static void store_firing(void *user, const struct trumpet_firing *firing, uint64_t incident, bool)
{
	struct server *server = user;

	server_reserve_id(server, incident);
	history_add_firing(server->history, incident, firing);
	if (server->series)
		series_record_firing(server->series, firing);
}

static void on_recording(void *user, uint64_t incident, const char *host, bool is_partial,
			 const uint8_t *vectors, size_t size)
{
	history_add_recording(((struct server *)user)->history, incident, host, is_partial, vectors,
			      size);
}

static void on_window_evaluated(void *user, void *tag, const struct event_def *, uint64_t,
				uint64_t end_ns)
{
	const struct catalog_entry *entry = tag; /* NULL for a template instance */

	if (entry)
		server_stage_watermark(user, entry->slot, end_ns);
}

static void on_short_gap_ended(void *user, const struct gap *gap)
{
	history_add_gap(((struct server *)user)->history, gap);
}

static void publish_firing(void *user, const struct event_def *event,
			   const struct trumpet_firing *firing)
{
	struct server *server = user;

	watch_publish_firing(server, event->name, firing);
	exports_add_firing(server->exports, firing);
	for (size_t i = 0; i < server->subscribers.count; i++) {
		struct output_writer *writer =
			subscriber_get_writer(server->subscribers.items[i], event->name);

		if (writer)
			output_write_firing(writer, firing);
	}
}

static void publish_incident(void *user, const struct event_def *event,
			     const struct flow_key *group, const struct trumpet_incident *incident)
{
	struct server *server = user;

	server_reserve_id(server, incident->id);
	watch_publish_incident(server, event ? event->name : NULL, incident);
	for (size_t i = 0; i < server->subscribers.count; i++) {
		struct output_writer *writer = subscriber_get_writer(server->subscribers.items[i],
								     event ? event->name : NULL);

		if (writer)
			output_write_incident(writer, incident);
	}
	hooks_notify(server->hooks, incident);
	exports_add_incident(server->exports, incident);
	history_add_incident(server->history, incident);
	if (server->series)
		series_record_incident(server->series, incident, false);
	if (incident_starts_recording(event, incident))
		controller_request_recording(server->controller, event, group, incident);
}

static const struct event_def *find_event(void *user, const char *name)
{
	return event_map_find_event(&((struct server *)user)->catalog.entries, name);
}

static void save_hosts(void *user, const uint8_t *bytes, size_t size)
{
	struct server *server = user;
	struct trumpet_error error;

	if (state_write(&server->state, HOSTS_FILE, bytes, size, &error))
		logger_printf(server->logger, TRUMPET_LOG_WARNING, "%s", error.message);
}

/* Loop iterations */

static void begin_iteration(void *user)
{
	struct server *server = user;

	server_lock(server);

	const uint64_t previous_ns = server->now_ns;

	server->now_ns = clock_get_ns(CLOCK_REALTIME);
	/* After a stall the controller waits anew for every host, and meanwhile reports no gap. */
	if (previous_ns && sub_saturate_u64(server->now_ns, previous_ns) > MIN_STALL_NS)
		incidents_postpone_gaps(server->incidents,
					server->now_ns +
						controller_get_start_timeout(server->controller));
}

static void on_datagram(void *user, const struct endpoint *from,
			const struct in6_addr *local_address, const uint8_t *datagram, size_t size)
{
	struct server *server = user;
	const struct peer_address peer = {
		.v6 = from->v6, .size = from->size, .local_address = *local_address};

	controller_receive(server->controller, &peer, datagram, size, server->now_ns);
}

static void flush_subscribers(struct server *server)
{
	for (size_t i = 0; i < server->subscribers.count; i++) {
		const uint64_t lost_count = subscriber_flush(server->subscribers.items[i]);

		server->lines_lost += lost_count;
		if (lost_count && server->subscribers.items[i] == &server->output)
			logger_warn_ratelimited(server->logger, &server->loss_log_limit,
						server->now_ns,
						"lines of output are being left out, because their "
						"reader is too slow");
	}
}

static uint64_t end_iteration(void *user)
{
	struct server *server = user;
	const uint64_t due_ns = controller_run(server->controller, server->now_ns);

	incidents_expire_gaps(server->incidents, server->now_ns);
	server_commit(server);
	watch_flush(server);
	flush_subscribers(server);
	server_unlock(server);
	return due_ns;
}

void server_run(struct server *server)
{
	loop_run();
	server->is_stopping = true;
	eventfd_write(server->stop_eventfd, 1);
}

/* Changes */

static bool install_event(struct server *server, const struct event_def *event, uint32_t slot,
			  uint64_t resume_ns)
{
	struct catalog_entry *entry = catalog_reserve(&server->catalog, event);

	if (!entry)
		return false;
	if (event->is_template) {
		controller_remove_event(server->controller, event->name);
	} else if (controller_add_event(server->controller, event, resume_ns, entry)) {
		catalog_cancel(&server->catalog, entry);
		return false;
	}
	catalog_commit(entry, event, slot);
	if (server->series)
		series_set_pinned(server->series, event->name, true);
	if (server->series && event->is_template)
		series_add_template(server->series, event->name);
	return true;
}

static bool apply_step(struct server *server, const struct change_step *step, uint64_t now_ns)
{
	if (step->kind == CHANGE_NONE)
		return true;
	if (step->kind != CHANGE_REMOVED && !install_event(server, step->event, step->slot, 0))
		return false;
	if (step->kind == CHANGE_REMOVED)
		incidents_remove_event(server->incidents, step->event->name);
	else
		incidents_replace_event(server->incidents, step->event, now_ns);
	server->watermarks->resume_ns[step->slot] = step->kind == CHANGE_REMOVED ? 0 : now_ns;
	if (step->kind != CHANGE_REMOVED)
		return true;
	controller_remove_event(server->controller, step->event->name);
	if (server->series)
		series_set_pinned(server->series, step->event->name, false);
	catalog_remove(&server->catalog, step->event->name);
	return true;
}

int server_apply(struct server *server, const struct change *change, struct trumpet_error *error)
{
	int rc = 0;

	for (size_t i = 0; !rc && i < change->steps.count; i++)
		if (change->steps.items[i].kind != CHANGE_REMOVED)
			rc = event_check_live(change->steps.items[i].event, error)
				     ?: hooks_check_event(server->hooks,
							  change->steps.items[i].event, error);
	if (rc || (rc = store_apply_change(server->store, change, error)))
		return rc;

	const uint64_t now_ns = clock_get_ns(CLOCK_REALTIME);
	bool ok = true;

	for (size_t i = 0; i < change->steps.count;) {
		server_lock(server);
		do
			ok &= apply_step(server, &change->steps.items[i++], now_ns);
		while (i < change->steps.count && i % EVENTS_PER_LOCK);
		controller_hold_events(server->controller, i < change->steps.count);
		server_unlock(server);
	}
	loop_wake();
	return ok ? 0
		  : error_set(error, ENOMEM,
			      "the events are stored, but the controller has too little memory to "
			      "run them all");
}

/* Starting and stopping */

static int load_key(const struct state_dir *state, struct auth_key *key,
		    struct trumpet_error *error)
{
	char path[PATH_MAX];
	const int rc = state_read_key(state, key, error);

	if (rc == -ENOENT)
		return auth_key_generate(key, error)
			       ?: auth_key_write(state_get_path(state, STATE_KEY_FILE, path), key,
						 error);
	return rc ? -EIO : 0;
}

static int start_controller(struct server *server, const struct server_settings *options,
			    struct trumpet_error *error)
{
	const struct controller_callbacks callbacks = {.send = send_datagram,
						       .send_user = server,
						       .on_firing = publish_firing,
						       .on_firing_tracked = store_firing,
						       .on_evaluated = on_window_evaluated,
						       .on_incident = publish_incident,
						       .on_short_gap = on_short_gap_ended,
						       .find_event = find_event,
						       .save_hosts = save_hosts,
						       .on_recording = on_recording,
						       .align_inventory = inventory_sources_align,
						       .user = server};
	struct controller_settings settings = {.deadline_ns = options->deadline_ns,
					       .forget_after_ns = options->forget_after_ns,
					       .group_memory = options->group_memory,
					       .logger = server->logger,
					       .first_incident_id =
						       server->watermarks->next_incident_id,
					       .inventory = server->inventory.current,
					       .awaits_inventory = server->inventory.is_awaited,
					       .checkpoint_log = &server->checkpoint_log};
	SCOPED_BUFFER hosts = {0};
	uint64_t shed_bytes;
	int rc = load_key(&server->state, &settings.key, error)
			     ?: state_read(&server->state, HOSTS_FILE, &hosts, error)
			     ?: store_get_shed_bytes(server->store, &shed_bytes, error);

	settings.saved_hosts = hosts.bytes.count ? (const uint8_t *)hosts.bytes.items : NULL;
	settings.saved_hosts_size = hosts.bytes.count;
	if (!rc)
		rc = controller_new(&settings, &callbacks, clock_get_ns(CLOCK_REALTIME),
				    &server->controller, error);
	if (rc)
		return rc;
	controller_set_shed_bytes(server->controller, shed_bytes);
	server->incidents = controller_get_incidents(server->controller);
	return 0;
}

static bool on_stored_event(void *user, const struct event_def *event, uint32_t slot)
{
	struct server *server = user;
	uint64_t *resume_ns = &server->watermarks->resume_ns[slot];
	struct trumpet_error error;

	if (hooks_check_event(server->hooks, event, &error))
		logger_printf(server->logger, TRUMPET_LOG_WARNING, "%s", error.message);
	*resume_ns = max_u64(*resume_ns,
			     checkpoint_get_watermark(&server->saved.checkpoint, event->name));
	return install_event(server, event, slot, *resume_ns);
}

static int open_hooks(struct server *server, const struct hook_settings *settings,
		      struct trumpet_error *error)
{
	const int rc = page_url_format(server->settings->page_url, &server->settings->http,
				       &server->page_url, error);
	const struct hook_owner owner = {
		.logger = server->logger,
		.page_url = server->page_url.bytes.count ? buffer_cstr(&server->page_url) : NULL,
		.storage = {outbox_load, outbox_write, &server->outbox,
			    &server->watermarks->notification_sequence}};

	return rc ?: hooks_open(settings, &owner, &server->hooks, error);
}

static int restore_state(struct server *server, const struct server_settings *settings,
			 struct trumpet_error *error)
{
	int rc = saved_state_load(server, error) ?: open_hooks(server, &settings->hooks, error);

	rc = rc ?: start_controller(server, settings, error);
	if (!rc && !(rc = store_load(server->store, on_stored_event, server, error)))
		saved_state_restore(server);
	rc = rc ?: history_start(server->history, error);
	server->has_started = !rc;
	return rc;
}

static int open_output(struct server *server, const struct server_settings *settings,
		       struct trumpet_error *error)
{
	const struct subscriber_options output = {.fd = STDOUT_FILENO, .json = settings->json};
	const int rc = spool_open_logger(&server->logger, error);

	if (rc || settings->quiet)
		return rc;
	return subscriber_open(&server->output, &output, error)
		       ?: VECTOR_PUSH(&server->subscribers, &server->output)
			  ? 0
			  : error_no_memory(error);
}

int server_open(struct server *server, const struct server_settings *settings,
		struct trumpet_error *error)
{
	const struct loop_callbacks callbacks = {begin_iteration, on_datagram, end_iteration,
						 server};
	int rc;

	*server = (struct server){.settings = settings,
				  .state.fd = -1,
				  .outbox.state = &server->state,
				  .stop_eventfd = eventfd(0, EFD_CLOEXEC),
				  .change_lock = PTHREAD_MUTEX_INITIALIZER,
				  .turnstile = PTHREAD_MUTEX_INITIALIZER,
				  .lock = PTHREAD_MUTEX_INITIALIZER};
	if (server->stop_eventfd < 0)
		return error_set(error, EIO, "cannot create the server's eventfd: %m");
	if (settings->http.address && !(server->series = series_new(settings->http.series_limit)))
		return error_no_memory(error);
	if ((rc = state_open_exclusive(&server->state, settings->state, error)) ||
	    (rc = loop_open(settings->listen, &callbacks, error)) ||
	    (settings->drop_net_admin && (rc = capability_drop_net_admin(error))) ||
	    (rc = store_open(&server->state, &server->store, error)) ||
	    (rc = watermarks_open(&server->state, &server->watermarks, error)) ||
	    (rc = open_output(server, settings, error)) ||
	    (rc = inventory_sources_open(server, error)) ||
	    (rc = server_open_exports(server, error)) ||
	    (rc = history_open(&server->state, &settings->history, server->logger, &server->history,
			       error)))
		return rc;
	return restore_state(server, settings, error);
}

void server_close(struct server *server)
{
	inventory_sources_close(server);
	if (server->has_started)
		server_commit_final(server);
	server_close_exports(server);
	hooks_close(server->hooks);
	buffer_free(&server->page_url);
	outbox_close(&server->outbox);
	history_stop(server->history);
	state_log_close(server->state_log);
	history_free(server->history);
	if (server->controller)
		controller_free(server->controller);
	database_close(server->store);
	loop_close();
	state_close(&server->state);
}

void server_drain(struct server *server)
{
	subscriber_close(&server->output);
	spool_close_logger(server->logger);
}
