#include "app/run/live_monitor.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <unistd.h>

#include "app/cli/reload.h"
#include "app/export/prometheus.h"
#include "app/export/series.h"
#include "app/export/stream/exports.h"
#include "app/output/format.h"
#include "app/output/spool.h"
#include "monitor/monitor.h"
#include "util/clock.h"
#include "util/counter_ids.h"

#define LINES_LOST_FORMAT \
	"%" PRIu64 " lines of output were left out, because their reader was too slow"

enum { DEFAULT_OUTPUT_BUFFER_SIZE = 64 << 20 };

static struct {
	const struct live_settings *settings;
	struct trumpet *monitor;
	struct logger logger;
	struct spool *output;
	struct hooks *hooks;
	struct inventory *inventory; /* the latest contents of the file */
	struct series *series;	     /* NULL without --http */
	struct exports *exports;     /* NULL without --export */
	char host_name[HOST_NAME_MAX + 1];
	struct recording_files recordings;
	char instance[HOST_NAME_MAX + sizeof(":2147483647")];
	struct buffer line;
	_Atomic uint64_t lines_lost;
	struct log_ratelimit loss_log_limit;
} live;

#define AT(member) offsetof(struct live_settings, member)
const struct option_spec live_options[] = {
	{"json", 0, NULL, "print every firing as a line of JSON", option_set_flag, AT(json)},
	{"firings", 0, NULL, "print every firing for people, in place of incidents",
	 option_set_flag, AT(lists_firings)},
	{"output", 'o', "FILE", "append to this file instead of printing", option_set_string,
	 AT(output_path)},
	{"output-buffer", 0, "SIZE", "output that may wait for a slow reader\n(default 64MiB)",
	 option_set_size, AT(output_buffer)},
	{"controller", 0, "ADDR:PORT",
	 "also take events from this 'tem serve'; repeat it\nfor several instances of a cluster",
	 option_join_string, AT(monitor.controller)},
	{"key", 0, "FILE", "the key that the controller issued", option_set_string,
	 AT(monitor.key_file)},
	{"name", 0, "HOST", "this host's name (default: the system's)", option_set_string,
	 AT(monitor.name)},
	{"local", 0, "PREFIX,...",
	 "the addresses that this host owns, or 'none'\n(default: learned)", option_set_string,
	 AT(monitor.local)},
	{0},
};

int live_settings_validate(const struct live_settings *settings, struct trumpet_error *error)
{
	const struct trumpet_options *monitor = &settings->monitor;

	if (!settings->events.list.count && !monitor->controller &&
	    !export_settings_have_packets(&settings->exports))
		return error_set(error, EINVAL,
				 "give events with -e or -E, or a --controller, or an --export of "
				 "flows or vectors");
	if (!monitor->controller != !monitor->key_file)
		return error_set(error, EINVAL, "--controller and --key go together");
	return export_settings_validate(
		&settings->exports, settings->events.list.count && !settings->output_path, error);
}

static void print_line(void)
{
	buffer_puts(&live.line, "\n");
	if (!spool_add(live.output, &live.line))
		logger_warn_ratelimited(live.logger, &live.loss_log_limit,
					clock_get_ns(CLOCK_MONOTONIC_COARSE), LINES_LOST_FORMAT,
					++live.lines_lost);
	buffer_clear(&live.line);
	live.line.failed = false;
}

static void on_firing(const struct trumpet_firing *firing, void *)
{
	struct buffer *line = &live.line;

	exports_add_firing(live.exports, firing);
	exports_commit(live.exports);
	if (live.series)
		series_record_firing(live.series, firing);
	if (live.settings->json) {
		format_firing_json(line, firing);
	} else if (live.settings->lists_firings || firing->periodic) {
		format_firing_row(line, firing, NULL, ROW_LINE);
	} else {
		return;
	}
	print_line();
}

static void on_incident(const struct trumpet_incident *incident, void *)
{

	hooks_notify(live.hooks, incident);
	exports_add_incident(live.exports, incident);
	exports_commit(live.exports);
	if (live.series)
		series_record_incident(live.series, incident, false);
	if (live.settings->json || live.settings->lists_firings)
		return;
	format_incident_row(&live.line, incident, get_incident_change_ns(incident), ROW_LINE);
	print_line();
}

static void on_recording(const struct trumpet_recording *recording, void *)
{

	recording_files_save(&live.recordings, recording, live.logger);
}

static void on_http_request(void *, struct http_exchange *exchange)
{
	uint64_t values[COUNTER_COUNT];

	if (strcmp(exchange->path, "/metrics") != 0)
		return;
	monitor_get_counters(live.monitor, values);
	exchange->content_type = PROMETHEUS_CONTENT_TYPE;
	prom_put_counters(&exchange->body, &(struct counter_source){"", values}, 1);
	prom_put_lost_lines(&exchange->body, live_monitor_get_lines_lost());
	hooks_expose_metrics(live.hooks, &exchange->body);
	exports_put_metrics(live.exports, &exchange->body);
	series_put_metrics(live.series, &exchange->body, clock_get_ns(CLOCK_REALTIME));
}

/* Pins the series of each event, so that it is exported before its first firing. */
static void pin_series(const struct event_set *events)
{
	if (!live.series)
		return;
	series_unpin_all(live.series);
	VECTOR_FOR_EACH (event, &events->list) {
		series_set_pinned(live.series, (*event)->name, true);
		if ((*event)->is_template)
			series_add_template(live.series, (*event)->name);
	}
}

static int open_output(const struct live_settings *settings, struct trumpet_error *error)
{
	const int flags = O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC;
	const struct spool_options options = {
		.fd = settings->output_path ? open(settings->output_path, flags, 0640)
					    : STDOUT_FILENO,
		.limit = settings->output_buffer ?: DEFAULT_OUTPUT_BUFFER_SIZE,
		.on_write_error = settings->on_output_error,
		.has_close_timeout = !settings->has_watchdog,
	};

	if (options.fd < 0)
		return error_set(error, EIO, "cannot open %s: %m", settings->output_path);

	const int rc = spool_open(&options, &live.output, error);

	if (settings->output_path)
		close(options.fd);
	return rc;
}

/* Alertmanager identifies an alert by its labels, so monitors on one machine must differ too. */
static int open_hooks(const struct live_settings *settings, struct trumpet_error *error)
{
	const struct hook_owner owner = {live.logger, .instance = live.instance};

	if (settings->monitor.name)
		snprintf(live.instance, sizeof(live.instance), "%s", settings->monitor.name);
	else
		snprintf(live.instance, sizeof(live.instance), "%s:%d", live.host_name, getpid());
	return hooks_open(&settings->hooks, &owner, &live.hooks, error);
}

static int open_exports(const struct live_settings *settings, struct trumpet_error *error)
{
	const struct export_owner owner = {
		&settings->exports, live.logger, settings->monitor.name ?: live.host_name,
		.has_watchdog = settings->has_watchdog, .on_failure = settings->on_output_error};

	return exports_open(&owner, live.monitor, &live.exports, error);
}

static int parse_events(bool is_reload, struct event_set *events, struct trumpet_error *error)
{
	struct event_sources sources = live.settings->events;

	sources.logger = live.logger;
	return event_sources_parse(&sources, is_reload, events, error);
}

static int open_monitor(const struct live_settings *settings, struct trumpet_error *error)
{
	struct trumpet_options options = settings->monitor;
	struct event_set events = {0};
	int rc = parse_events(false, &events, error)
			 ?: inventory_file_read(settings->inventory_path, &live.inventory, error);

	options.on_firing = on_firing;
	options.on_incident = on_incident;
	options.only_actions = (settings->json || settings->lists_firings) && !live.series &&
			       !export_settings_have_kind(&settings->exports, EXPORT_INCIDENTS);
	options.on_recording = on_recording;
	options.on_log = live.logger.on_log;
	options.user = live.logger.user;
	for (size_t i = 0; !rc && i < events.list.count; i++)
		rc = hooks_check_event(live.hooks, events.list.items[i], error);
	if (!rc && !options.controller)
		inventory_check_events(live.inventory, &events, live.logger);
	pin_series(&events);
	rc = rc ?: monitor_open_with_events(options, &events, &live.monitor, error) ?: monitor_set_inventory(live.monitor, live.inventory, error);
	event_set_free(&events);
	return rc ?: open_exports(settings, error);
}

int live_monitor_open(const struct live_settings *settings, struct trumpet **monitor,
		      struct trumpet_error *error)
{
	live.settings = settings;
	live.logger = settings->logger;
	live.recordings = settings->recordings;
	gethostname(live.host_name, sizeof(live.host_name) - 1);

	int rc = open_output(settings, error);

	if (!rc && settings->http.address &&
	    !(live.series = series_new(settings->http.series_limit)))
		rc = error_no_memory(error);
	if (!rc && !live.logger.on_log)
		rc = spool_open_logger(&live.logger, error);
	rc = rc ?: open_hooks(settings, error) ?: open_monitor(settings, error);
	if (!rc && live.series)
		rc = http_start(&settings->http, on_http_request, NULL, error);
	if (rc)
		live_monitor_close(NULL);
	*monitor = live.monitor;
	return rc;
}

static int on_reload(void *, struct trumpet_error *error)
{
	const char *key_file = live.settings->monitor.key_file;
	struct event_set events = {0};
	struct hook_config config = {0};
	struct inventory *inventory = NULL;
	struct http_credentials *credentials;
	int rc = http_read_credentials(&credentials, error)
			 ?: hook_config_build(&live.settings->hooks, true, &config, error)
			 ?: parse_events(true, &events, error) ?: inventory_file_reread(live.settings->inventory_path, live.inventory, &inventory, error);

	for (size_t i = 0; !rc && i < events.list.count; i++)
		rc = hook_config_check_event(&config, events.list.items[i], error);
	/* The hooks change first, so that a new event finds its hooks from its first window on. */
	if (!rc && !(rc = hooks_swap_config(live.hooks, &config, error))) {
		rc = monitor_reload(live.monitor, &events,
				    reload_can_reread(key_file) ? key_file : NULL, error);
		if (rc)
			hooks_swap_config(live.hooks, &config, NULL);
		else
			pin_series(&events);
	}
	if (!rc && !(rc = monitor_set_inventory(live.monitor, inventory, error)))
		inventory_assign(&live.inventory, inventory);
	inventory_unref(inventory);
	http_finish_reload(credentials, !rc);
	event_set_free(&events);
	hook_config_free(&config);
	return rc;
}

int live_monitor_enable_reload(struct trumpet_error *error)
{
	return reload_start(on_reload, NULL, live.logger, error);
}

int live_monitor_close(struct trumpet_error *error)
{
	reload_stop();
	http_stop();
	trumpet_close(live.monitor);
	inventory_assign(&live.inventory, NULL);
	hooks_close(live.hooks);

	int rc = exports_close(live.exports, error);

	spool_close_logger(live.logger);
	rc = spool_close(live.output, error) ?: rc;
	if (!rc && live.lines_lost)
		rc = error_set(error, ENOBUFS, LINES_LOST_FORMAT, live.lines_lost);
	return rc;
}

uint64_t live_monitor_get_lines_lost(void)
{
	return live.lines_lost;
}
