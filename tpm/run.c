#include <errno.h>

#include "app/output/output_writer.h"
#include "app/run/live_monitor.h"
#include "commands.h"
#include "monitor/monitor.h"
#include "source/source.h"

struct run_settings {
	struct live_settings live;
	struct source_settings source;
};

static int monitor_source(const struct run_settings *settings, struct trumpet *monitor,
			  struct trumpet_error *error)
{
	const struct trumpet_options *options = &settings->live.monitor;
	struct packet_source *source;
	int rc = source_open(&settings->source, &source, error);

	if (rc)
		return rc;
	if (options->controller && !options->local && source->undirected_port) {
		rc = error_set(error, EINVAL,
			       "%s does not show which packets this host sent, so say which "
			       "addresses it owns with --local PREFIX,... or --local none",
			       source->undirected_port);
	} else {
		rc = source->ops->run(source, monitor, error);
		if (!rc) {
			uint64_t counters[COUNTER_COUNT];

			monitor_get_counters(monitor, counters);
			output_print_summary(counters);
			source_print_summary(source);
		}
	}
	source->ops->close(source);
	return rc;
}

static int run_live_monitor(void *user, const struct cli_operands *operands)
{
	struct run_settings *settings = user;
	struct trumpet_error error;
	struct trumpet *monitor;

	if (source_settings_validate(&settings->source, operands, &error) ||
	    live_settings_validate(&settings->live, &error))
		return cli_usage_error("%s", error.message);
	int rc = live_monitor_open(&settings->live, &monitor, &error);

	if (rc)
		return cli_report_error(rc, &error);
	rc = live_monitor_enable_reload(&error) ?: monitor_source(settings, monitor, &error);

	const int status = cli_report_error(rc, &error);

	rc = live_monitor_close(&error);
	return rc && rc != -EPIPE ? CLI_FAIL("%s", error.message) : status;
}

const struct cli_command run_command = {
	.name = "run",
	.usage = "[OPTION]... --interface NAME... | -- EAL-ARGS",
	.summary = "Watch live traffic on Linux interfaces or DPDK ports",
	.details =
		"An interface needs no set-up, and its traffic goes on as before. DPDK ports are\n"
		"those that the EAL arguments give; each core polls its own queues. The packets "
		"of\n"
		"a port are taken to be a mirror and dropped, unless --forward is given.\n"
		"SIGINT or SIGTERM ends the open windows and stops. SIGHUP reloads the files of\n"
		"-e, --hooks, --inventory and --key.",
	.example = "tpm run --interface eth0 -E 'event heavy when sum(volume) > 125KB per 5tuple'\n"
		   "tpm run --controller 10.0.0.9:7474 --key key --local none -- -l 2-3 -a 3b:00.0",
	.options = {SOURCE_OPTION_GROUPS(offsetof(struct run_settings, source)),
		    LIVE_OPTION_GROUPS(offsetof(struct run_settings, live))},
	.settings = &(struct run_settings){.live = {.has_watchdog = true,
						    .on_output_error = stop_request}},
	.max_operands = INT_MAX,
	.has_reload = true,
	.run = run_live_monitor,
};
