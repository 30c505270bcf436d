#include "commands.h"

#include <errno.h>
#include <sys/stat.h>

#include "app/cli/stop_signal.h"
#include "app/export/stream/exports.h"
#include "app/run/replay.h"
#include "monitor/monitor.h"

struct replay_settings {
	struct replay replay;
	struct export_settings export_settings;
	struct exports *exports;
};

static void on_firing(const struct trumpet_firing *firing, void *user)
{
	struct replay_settings *settings = user;

	exports_add_firing(settings->exports, firing);
	exports_commit(settings->exports);
	replay_on_firing(firing, &settings->replay);
}

static void on_incident(const struct trumpet_incident *incident, void *user)
{
	struct replay_settings *settings = user;

	exports_add_incident(settings->exports, incident);
	exports_commit(settings->exports);
	replay_on_incident(incident, &settings->replay);
}

static void on_recording(const struct trumpet_recording *recording, void *user)
{
	recording_files_save(&((struct replay_settings *)user)->replay.recordings, recording,
			     (struct logger){.on_log = cli_log});
}

static bool is_same_file(const char *path, const char *other_path)
{
	struct stat file, other;

	return !stat(path, &file) && !stat(other_path, &other) && file.st_dev == other.st_dev &&
	       file.st_ino == other.st_ino;
}

/* This replaces the exports' files, so it follows every other check. Returns an exit status. */
static int open_exports(struct replay_settings *settings, const struct cli_operands *captures,
			struct trumpet *monitor)
{
	const struct export_settings *exports = &settings->export_settings;
	const struct export_owner owner = {exports, .logger.on_log = cli_log, .is_replay = true,
					   .on_failure = stop_request};
	struct trumpet_error error;

	for (size_t i = 0; i < exports->target_count; i++)
		for (int j = 0; exports->targets[i].scheme == SCHEME_FILE && j < captures->count;
		     j++)
			if (is_same_file(exports->targets[i].name, captures->items[j]))
				return cli_usage_error("%s would replace the capture %s",
						       exports->targets[i].url, captures->items[j]);
	return cli_report_error(exports_open(&owner, monitor, &settings->exports, &error), &error);
}

static int run_replay(void *user, const struct cli_operands *captures)
{
	struct replay_settings *settings = user;
	struct replay *replay = &settings->replay;
	struct trumpet_error error;
	struct event_set events = {0};
	struct inventory *inventory = NULL;
	struct trumpet *monitor = NULL;

	replay->needs_no_events = export_settings_have_packets(&settings->export_settings);
	if (replay_check_usage(replay, captures))
		return EXIT_USAGE;
	if (export_settings_validate(&settings->export_settings, replay->events.list.count, &error))
		return cli_usage_error("%s", error.message);
	replay->options.replay = true;
	replay->options.on_firing = on_firing;
	replay->options.on_incident = on_incident;
	replay->options.only_actions =
		!replay_shows_incidents(replay) &&
		!export_settings_have_kind(&settings->export_settings, EXPORT_INCIDENTS);
	replay->options.on_recording = on_recording;
	replay->options.on_log = cli_log;
	replay->options.user = settings;

	const int rc =
		replay_start_tuning(replay, &error) ?:
		event_sources_parse(&replay->events, false, &events, &error)
			?: inventory_file_read(replay->inventory_path, &inventory, &error) ?: monitor_open_with_events(replay->options, &events, &monitor, &error) ?: monitor_set_inventory(monitor, inventory, &error);

	int status = cli_report_error(rc, &error) ?: replay_open(replay, &events, captures);

	if (!rc)
		inventory_check_events(inventory, &events, (struct logger){.on_log = cli_log});
	event_set_free(&events);
	inventory_unref(inventory);
	if (rc) {
		trumpet_close(monitor);
		return status;
	}
	status = status ?: open_exports(settings, captures, monitor) ?: replay_input_feed_monitor(&replay->input, monitor);
	trumpet_close(monitor);

	const int export_rc = exports_close(settings->exports, &error);

	if (export_rc && export_rc != -EPIPE)
		status = CLI_FAIL("%s", error.message);
	return replay_close(replay, status);
}

const struct cli_command replay_command = {
	.name = "replay",
	.usage = "-e FILE [OPTION]... CAPTURE...",
	.summary = "Check events against one host's recorded traffic",
	.details = "A capture is pcap, pcapng or ERF, plain or compressed with gzip, zstd, xz,\n"
		   "bzip2 or lz4, and - is standard input. Several captures are merged by time.",
	.example = "tpm replay -E 'event heavy when sum(volume) > 125KB per 5tuple' trace.pcap\n"
		   "tcpdump -i eth0 -U -w - | tpm replay -e my.events --json -",
	.options = {REPLAY_OPTION_GROUPS,
		    {recording_options, offsetof(struct replay, recordings)},
		    {export_options, offsetof(struct replay_settings, export_settings)},
		    {packet_export_options, offsetof(struct replay_settings, export_settings)}},
	.settings = &(struct replay_settings){},
	.max_operands = INT_MAX,
	.run = run_replay,
};
