#include "commands/commands.h"

#include <stdio.h>
#include <unistd.h>

#include "app/run/replay.h"
#include "app/run/replay_cluster.h"
#include "commands/client.h"
#include "language/literal.h"
#include "server/change.h"

struct cluster_replay {
	struct replay replay;
	struct client_settings client; /* accepted by every command, unused here */

	struct arena arena;
	struct replay_cluster_host *hosts;
	struct change events;
	struct replay_cluster *cluster;
};

/* Parses and strips the operand's "@PREFIX,..." suffix, unless the entire operand names a file. */
static int parse_owned_prefixes(char *operand, struct arena *arena, struct value_set *owns,
				struct trumpet_error *error)
{
	char *separator = strrchr(operand, '@');

	if (!separator || access(operand, F_OK) == 0)
		return 0;
	*separator = '\0';
	return error_add_context(error, literal_parse_prefixes(separator + 1, arena, owns, error),
				 "%s", operand);
}

static bool is_name_available(const struct replay_cluster_host *hosts, size_t count,
			      const char *name)
{
	for (size_t i = 0; i < count; i++)
		if (strcmp(hosts[i].name, name) == 0)
			return false;
	return host_name_is_valid(name);
}

static void strip_suffixes(char *name)
{
	static const char *const suffixes[] = {".gz",	".zst",	   ".xz",  ".bz2", ".lz4",
					       ".pcap", ".pcapng", ".cap", ".erf"};

	for (size_t i = 0; i < ARRAY_SIZE(suffixes); i++) {
		char *dot = strrchr(name, '.');

		if (dot && strcasecmp(dot, suffixes[i]) == 0)
			*dot = '\0';
	}
}

/* Names a host after its capture file, or "hostN" if that name is invalid or in use. */
static const char *make_host_name(struct cluster_replay *context, size_t index, const char *path)
{
	char name[NAME_MAX + 1];

	snprintf(name, sizeof(name), "%s", strcmp(path, "-") == 0 ? "stdin" : basename(path));
	strip_suffixes(name);
	for (size_t number = index + 1; !is_name_available(context->hosts, index, name); number++)
		snprintf(name, sizeof(name), "host%zu", number);
	return arena_copy(&context->arena, name, strlen(name) + 1);
}

static int read_hosts(struct cluster_replay *context, const struct cli_operands *captures,
		      struct trumpet_error *error)
{
	context->hosts =
		ARENA_NEW(&context->arena, struct replay_cluster_host, captures->count + 1);
	if (!context->hosts)
		return error_no_memory(error);
	for (int i = 0; i < captures->count; i++) {
		struct replay_cluster_host *host = &context->hosts[i];
		const int rc = parse_owned_prefixes(captures->items[i], &context->arena,
						    &host->owned, error);

		if (rc)
			return rc;
		host->name = make_host_name(context, i, captures->items[i]);
		if (!host->name)
			return error_no_memory(error);
	}
	return 0;
}

static void on_firing(void *user, const struct event_def *, const struct trumpet_firing *firing)
{
	replay_on_firing(firing, user);
}

static void on_incident(void *user, const struct event_def *event, const struct flow_key *,
			const struct trumpet_incident *incident)
{
	replay_on_incident(incident, user);
	if (incident_starts_recording(event, incident))
		cli_print_message("`%s` would record packets here; `tpm replay` can save them",
				  event->name);
}

static const struct event_def *find_event(void *user, const char *name)
{
	return event_set_find(&((struct cluster_replay *)user)->events.defined, name);
}

/* The hosts of a replay always connect and stop, so only warnings are shown. */
static void on_log(enum trumpet_log_level level, const char *message, void *user)
{
	if (level != TRUMPET_LOG_INFO)
		cli_log(level, message, user);
}

static int build_cluster(struct cluster_replay *context, size_t host_count,
			 const struct inventory *inventory, struct trumpet_error *error)
{
	struct host_settings settings = {.replay = true};
	const struct controller_settings controller_settings = {
		.logger = {on_log, context},
		.inventory = inventory,
		.only_actions = !replay_shows_incidents(&context->replay)};
	const struct controller_callbacks callbacks = {.on_firing = on_firing,
						       .on_incident = on_incident,
						       .find_event = find_event,
						       .user = context};
	int rc;

	if ((rc = host_settings_init(&context->replay.options, &settings, error)) ||
	    (rc = replay_start_tuning(&context->replay, error)) ||
	    (rc = event_sources_resolve(&context->replay.events, error)) ||
	    (rc = change_add(&context->events, &(struct catalog){0}, &context->replay.events, false,
			     error)) ||
	    (rc = replay_cluster_new(context->hosts, host_count, &settings, controller_settings,
				     callbacks, &context->cluster, error)))
		return rc;
	for (size_t i = 0; i < context->events.steps.count; i++) {
		const struct event_def *event = context->events.steps.items[i].event;

		if (!event->is_template &&
		    controller_add_event(replay_cluster_get_controller(context->cluster), event, 0,
					 NULL))
			return error_no_memory(error);
	}
	return 0;
}

static void on_batch(const struct capture_batch *batch, void *cluster)
{
	replay_cluster_observe(cluster, batch->file_index, batch->frames, batch->count);
}

static void on_truncated(size_t file, uint64_t time_ns, void *cluster)
{
	replay_cluster_truncate(cluster, file, time_ns);
}

static int replay_captures(struct cluster_replay *context)
{
	struct replay *replay = &context->replay;
	struct replay_cluster *cluster = context->cluster;
	struct trumpet_error error;

	replay_input_run(&replay->input, &(struct replay_sink){on_batch, on_truncated, cluster});
	if (replay_cluster_finish(cluster, &error))
		return CLI_FAIL("%s", error.message);
	incidents_close_all(controller_get_incidents(replay_cluster_get_controller(cluster)));
	replay_cluster_get_counters(cluster, replay->input.counters);
	return EXIT_SUCCESS;
}

static int run_replay(void *settings, const struct cli_operands *captures)
{
	struct cluster_replay *context = settings;
	struct replay *replay = &context->replay;
	struct trumpet_error error;
	struct inventory *inventory = NULL;
	int rc = read_hosts(context, captures, &error);

	if (!rc && replay_check_usage(replay, captures))
		return EXIT_USAGE;
	rc = rc ?: inventory_file_read(replay->inventory_path, &inventory, &error) ?: build_cluster(context, captures->count, inventory, &error);
	if (!rc)
		inventory_check_events(inventory, &context->events.defined,
				       (struct logger){.on_log = cli_log});
	inventory_unref(inventory);

	const int status =
		rc ? cli_report_error(rc, &error)
		   : replay_close(replay, replay_open(replay, &context->events.defined, captures)
						  ?: replay_captures(context));

	replay_cluster_free(context->cluster);
	return status;
}

const struct cli_command replay_command = {
	.name = "replay",
	.usage = "-e FILE [OPTION]... CAPTURE[@PREFIX,...]...",
	.summary = "Check events against the recorded traffic of several hosts",
	.details =
		"Each capture is one host, named after its file, that owns the prefixes after the\n"
		"@. A packet that two hosts saw counts once if one of them owns an end of it.",
	.example = "tem replay -e my.events web.pcap@10.0.1.0/24 db.pcap@10.0.2.7,10.0.2.8",
	.options = {REPLAY_OPTION_GROUPS,
		    {connection_options, offsetof(struct cluster_replay, client)}},
	.settings = &(struct cluster_replay){.replay.input.is_host_per_file = true},
	.max_operands = INT_MAX,
	.run = run_replay,
};
