/*
 * The library's monitor: a host, its own events, its uplink, and the control thread that runs them.
 */
#include "monitor/monitor.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "datapath/core.h"
#include "host/export/exporter.h"
#include "host/host_inventory.h"
#include "host/local_events.h"
#include "monitor/uplink_socket.h"
#include "util/clock.h"
#include "util/thread.h"

/* The control thread's longest sleep: while the stats rings fill fast, and otherwise. */
constexpr uint64_t BUSY_SLEEP_NS = 2 * NS_PER_MS;
constexpr uint64_t IDLE_SLEEP_NS = 10 * NS_PER_MS;
/* It gathers this long after a window's end, by when a sleeping core has passed that time. */
constexpr uint64_t WINDOW_END_DELAY_NS = 55 * NS_PER_US;
constexpr uint64_t CLOCK_WARNING_INTERVAL_NS = 10 * NS_PER_S;

struct trumpet {
	struct trumpet_options options;
	pthread_mutex_t lock; /* for the members below */
	struct host *host;
	struct local_events *local;
	struct uplink_socket *uplink;
	struct exporter *exporter; /* or NULL; set before any core is created */
	bool has_opened_core;

	pthread_t thread;
	int stop_eventfd; /* -1 in a replay */
	uint64_t clock_loss_count, clock_check_due_ns;
};

/* A replay has one thread, and its callbacks run inside its core's calls, so it needs no lock. */
static struct trumpet *lock_monitor(struct trumpet *monitor)
{
	if (!monitor->options.replay)
		pthread_mutex_lock(&monitor->lock);
	return monitor;
}

static void unlock_monitor(struct trumpet *const *monitor)
{
	if (!(*monitor)->options.replay)
		pthread_mutex_unlock(&(*monitor)->lock);
}

#define MONITOR_GUARD(monitor) \
	CLEANUP(unlock_monitor) struct trumpet *const locked_ = lock_monitor(monitor)

/* The control thread */

/*
 * The system clock only decides when to gather. The cores' packet time decides which windows end.
 */
static uint64_t choose_sleep_ns(const struct trumpet *monitor, bool is_busy)
{
	const uint64_t wall_ns = clock_get_ns(CLOCK_REALTIME);
	const uint64_t end_ns = host_get_next_window_end(monitor->host);
	const uint64_t sleep_ns = is_busy ? BUSY_SLEEP_NS : IDLE_SLEEP_NS;

	if (end_ns > wall_ns)
		return min_u64(sleep_ns, end_ns - wall_ns + WINDOW_END_DELAY_NS);
	return min_u64(sleep_ns, max_u64(wall_ns - end_ns, WINDOW_END_DELAY_NS));
}

/* Warns of a clock step. No window ends until the clock has caught up, so no firing can show it. */
static void check_clock(struct trumpet *monitor)
{
	const uint64_t monotonic_ns = clock_get_ns(CLOCK_MONOTONIC_COARSE);
	uint64_t counters[COUNTER_COUNT];

	if (!monitor->options.on_log || monotonic_ns < monitor->clock_check_due_ns)
		return;
	host_get_counters(monitor->host, counters);
	monitor->clock_check_due_ns = monotonic_ns + NS_PER_S / 10;
	if (counters[COUNTER_CLOCK] == monitor->clock_loss_count)
		return;
	monitor->clock_loss_count = counters[COUNTER_CLOCK];
	monitor->clock_check_due_ns = monotonic_ns + CLOCK_WARNING_INTERVAL_NS;
	monitor->options.on_log(
		TRUMPET_LOG_WARNING,
		"the clock stepped back; packets go unmeasured until it has caught up",
		monitor->options.user);
}

static void *run_control_thread(void *argument)
{
	struct trumpet *monitor = argument;
	struct pollfd fds[] = {{monitor->stop_eventfd, POLLIN, 0}, {-1, POLLIN, 0}};

	prctl(PR_SET_TIMERSLACK, NS_PER_US);
	while (!fds[0].revents) {
		lock_monitor(monitor);

		const bool is_busy = host_gather(monitor->host);

		check_clock(monitor);

		const uint64_t export_wait_ns =
			monitor->exporter ? exporter_run(monitor->exporter) : NEVER;
		const uint64_t uplink_wait_ns =
			monitor->uplink ? uplink_socket_run(monitor->uplink) : NEVER;
		const struct timespec timeout = {
			.tv_nsec = (long)min_u64(min_u64(uplink_wait_ns, export_wait_ns),
						 choose_sleep_ns(monitor, is_busy))};

		fds[1].fd = monitor->uplink ? uplink_socket_get_fd(monitor->uplink) : -1;
		unlock_monitor(&monitor);
		ppoll(fds, ARRAY_SIZE(fds), &timeout, NULL);
	}
	return NULL;
}

static int start_control_thread(struct trumpet *monitor, struct trumpet_error *error)
{
	monitor->stop_eventfd = eventfd(0, EFD_CLOEXEC);
	if (monitor->stop_eventfd < 0)
		return error_set(error, errno, "cannot create the control thread's eventfd: %m");
	return thread_start(&monitor->thread, "trumpet", run_control_thread, monitor, error);
}

/* Opening and closing */

static uint64_t read_monotonic_ns(void)
{
	return clock_get_ns(CLOCK_MONOTONIC);
}

/* A program built with a later header may pass a larger struct, if the extra members are zero. */
static int copy_options(const struct trumpet_options *user_options, struct trumpet_options *options,
			struct trumpet_error *error)
{
	if (!user_options || user_options->size < offsetof(struct trumpet_options, events) +
							  sizeof(user_options->events))
		return error_set(error, EINVAL,
				 "options.size must be sizeof(struct trumpet_options), not %zu",
				 user_options ? user_options->size : 0);
	for (size_t i = sizeof(*options); i < user_options->size; i++)
		if (((const char *)user_options)[i])
			return error_set(
				error, EINVAL,
				"the option at offset %zu is set, but this libtrumpet lacks it", i);
	memcpy(options, user_options, min_u64(user_options->size, sizeof(*options)));
	if (options->replay && options->controller)
		return error_set(error, EINVAL, "a replay cannot have a controller");
	return 0;
}

static void free_monitor(struct trumpet *monitor)
{
	if (monitor->uplink)
		uplink_socket_close(monitor->uplink);
	if (monitor->stop_eventfd >= 0)
		close(monitor->stop_eventfd);
	local_events_free(monitor->local);
	host_free(monitor->host);
	exporter_free(monitor->exporter);
	pthread_mutex_destroy(&monitor->lock);
	free(monitor);
}

static int init_monitor(struct trumpet *monitor, struct trumpet_error *error)
{
	const struct trumpet_options *options = &monitor->options;
	struct host_settings settings = {.replay = options->replay,
					 .read_clock_ns =
						 options->replay ? NULL : read_monotonic_ns,
					 .user = monitor};
	char name[HOST_NAME_MAX + 1] = "";
	int rc = host_settings_init(options, &settings, error);

	if (rc)
		return rc;
	gethostname(name, sizeof(name) - 1);
	monitor->host = host_new(&settings);
	if (monitor->host)
		monitor->local = local_events_new(monitor->host, options, options->name ?: name);
	if (!monitor->local)
		return error_no_memory(error);
	if (options->events)
		rc = trumpet_add_events(monitor, options->events, options->events_origin, error);
	if (!rc && options->controller)
		rc = uplink_socket_open(options, monitor->host, &monitor->uplink, error);
	return rc || options->replay ? rc : start_control_thread(monitor, error);
}

int trumpet_open(const struct trumpet_options *options, struct trumpet **opened,
		 struct trumpet_error *error)
{
	struct trumpet *monitor = malloc(sizeof(*monitor));

	if (!monitor)
		return error_no_memory(error);
	*monitor = (struct trumpet){.lock = PTHREAD_MUTEX_INITIALIZER, .stop_eventfd = -1};

	const int rc =
		copy_options(options, &monitor->options, error) ?: init_monitor(monitor, error);
	if (rc)
		free_monitor(monitor);
	else
		*opened = monitor;
	return rc;
}

void trumpet_close(struct trumpet *monitor)
{
	if (!monitor)
		return;
	if (monitor->thread)
		eventfd_write(monitor->stop_eventfd, 1);
	thread_join(&monitor->thread);
	host_finish(monitor->host);
	local_events_finish(monitor->local);
	if (monitor->exporter)
		exporter_finish(monitor->exporter);
	free_monitor(monitor);
}

/* Changes */

static int add_file(struct trumpet *monitor, const struct event_file *file,
		    struct trumpet_error *error)
{
	MONITOR_GUARD(monitor);

	return local_events_add(monitor->local, file, error);
}

int monitor_open_with_events(struct trumpet_options options, const struct event_set *events,
			     struct trumpet **monitor, struct trumpet_error *error)
{
	const struct event_file file = {.events = events->list.items, .count = events->list.count};

	options.size = sizeof(options);
	int rc = trumpet_open(&options, monitor, error);

	if (!rc && file.count && (rc = add_file(*monitor, &file, error))) {
		trumpet_close(*monitor);
		*monitor = NULL;
	}
	return rc;
}

int monitor_reload(struct trumpet *monitor, const struct event_set *events, const char *key_file,
		   struct trumpet_error *error)
{
	const struct event_file file = {.events = events->list.items, .count = events->list.count};
	struct auth_key key;
	int rc = key_file ? uplink_socket_read_key(monitor->uplink, key_file, &key, error) : 0;

	if (rc)
		return rc;
	lock_monitor(monitor);
	rc = local_events_replace_all(monitor->local, &file, error);
	if (!rc && key_file)
		uplink_socket_set_key(monitor->uplink, &key);
	unlock_monitor(&monitor);
	explicit_bzero(&key, sizeof(key));
	return rc;
}

int monitor_set_inventory(struct trumpet *monitor, const struct inventory *inventory,
			  struct trumpet_error *error)
{
	MONITOR_GUARD(monitor);

	return host_set_own_inventory(monitor->host, inventory) ? error_no_memory(error) : 0;
}

int trumpet_add_events(struct trumpet *monitor, const char *text, const char *origin,
		       struct trumpet_error *error)
{
	struct event_file file;
	int rc = event_file_parse(text, strlen(text), origin ?: "events", &file, error);

	if (rc)
		return rc;
	rc = add_file(monitor, &file, error);
	event_file_free(&file);
	return rc;
}

int trumpet_remove_event(struct trumpet *monitor, const char *name, struct trumpet_error *error)
{
	MONITOR_GUARD(monitor);

	return local_events_remove(monitor->local, name, error);
}

int trumpet_set_addresses(struct trumpet *monitor, const struct trumpet_address *addresses,
			  size_t count, struct trumpet_error *error)
{
	MONITOR_GUARD(monitor);

	return monitor->uplink
		       ? uplink_socket_set_addresses(monitor->uplink, addresses, count, error)
		       : 0;
}

void monitor_exclude_overlay_addresses(struct trumpet *monitor)
{
	MONITOR_GUARD(monitor);

	host_exclude_overlay_addresses(monitor->host);
}

int monitor_start_export(struct trumpet *monitor, const struct exporter_settings *settings,
			 struct trumpet_error *error)
{
	MONITOR_GUARD(monitor);

	if (monitor->exporter || monitor->has_opened_core)
		return error_set(error, EBUSY,
				 "a monitor's export starts once, before its first core opens");
	return exporter_new(monitor->host, &monitor->options, settings, &monitor->exporter, error);
}

int trumpet_core_open(struct trumpet *monitor, struct trumpet_core **opened,
		      struct trumpet_error *error)
{
	struct trumpet_core *core = host_create_core(monitor->host);

	if (!core)
		return error_set(error, ENOMEM, "there is not enough memory for a core's flows");
	if (monitor->exporter && !exporter_create_log(monitor->exporter, core)) {
		core_free(core);
		return error_set(error, ENOMEM, "there is not enough memory for a core's export");
	}
	lock_monitor(monitor);

	struct packet_log *log = core->log;
	const int rc = host_open_core(monitor->host, core, error);

	monitor->has_opened_core |= !rc;
	if (log)
		exporter_open_log(monitor->exporter, log);
	if (log && rc)
		exporter_close_log(log);
	unlock_monitor(&monitor);
	if (!rc)
		*opened = core;
	return rc;
}

void trumpet_core_close(struct trumpet_core *core)
{
	if (!core)
		return;

	struct trumpet *monitor = host_get_core_user(core);

	trumpet_core_pause(core);
	MONITOR_GUARD(monitor);

	host_close_core(monitor->host, core);
	if (core->log)
		exporter_close_log(core->log);
}

void monitor_get_counters(struct trumpet *monitor, uint64_t values[COUNTER_COUNT])
{
	MONITOR_GUARD(monitor);

	host_get_counters(monitor->host, values);
}

size_t trumpet_counters(struct trumpet *monitor, struct trumpet_counter *counters, size_t capacity)
{
	uint64_t values[COUNTER_COUNT];

	monitor_get_counters(monitor, values);
	for (size_t i = 0; i < min_u64(capacity, COUNTER_COUNT); i++) {
		counters[i] = counter_describe(i);
		counters[i].value = values[i];
	}
	return COUNTER_COUNT;
}
