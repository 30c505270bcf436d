/* `tpm flows`: lists the exporter's flow records, for each interval or for the whole run. */
#include "commands.h"

#include "app/run/monitor_options.h"
#include "app/run/replay_input.h"
#include "flow_listing.h"
#include "host/export/exporter.h"
#include "monitor/monitor.h"
#include "source/source.h"

constexpr uint64_t MAX_INTERVAL_NS = 3600 * NS_PER_S;
constexpr size_t DEFAULT_FLOW_MEMORY = (size_t)4 << 30;

enum { FLUSH_SIZE = 256 << 10 };

struct flows_settings {
	struct source_settings source;
	struct replay_input input;
	struct trumpet_options options;
	struct flow_listing listing;
	const char *where;

	struct packet_source *_Atomic live_source;
};

static void on_listing(void *user, struct flow_cache *cache, uint64_t start_ns, bool is_partial)
{
	struct flows_settings *flows = user;

	flow_listing_print(&flows->listing, cache, start_ns, is_partial);
	if (flows->live_source && flows->listing.every_ns)
		source_print_summary(flows->live_source);
	if (flows->input.output.rc)
		stop_request();
}

static int open_monitor(struct flows_settings *flows, struct trumpet **monitor,
			struct trumpet_error *error)
{
	const struct exporter_settings settings = {
		.filter = flows->where,
		.flow_memory = flows->options.group_memory ?: DEFAULT_FLOW_MEMORY,
		.on_listing = on_listing,
		.interval_ns = flows->listing.every_ns,
		.user = flows,
	};

	flows->listing.output = &flows->input.output;
	flows->options.size = sizeof(flows->options);

	int rc = flow_listing_init(&flows->listing, error)
			 ?: trumpet_open(&flows->options, monitor, error);

	if (!rc && (rc = monitor_start_export(*monitor, &settings, error)))
		trumpet_close(*monitor);
	return rc;
}

static int list_live_flows(struct flows_settings *flows, struct trumpet *monitor)
{
	struct trumpet_error error;
	struct packet_source *source = NULL;
	int rc = source_open(&flows->source, &source, &error);

	flows->live_source = rc ? NULL : source;
	rc = rc ?: source->ops->run(source, monitor, &error);
	monitor_get_counters(monitor, flows->input.counters);
	trumpet_close(monitor);
	const int status = replay_input_close_output(&flows->input);

	if (!rc) {
		output_print_summary(flows->input.counters);
		source_print_summary(source);
	}
	if (flows->live_source)
		source->ops->close(source);
	return cli_report_error(rc, &error) ?: status;
}

static int list_recorded_flows(struct flows_settings *flows, struct trumpet *monitor,
			       const struct cli_operands *captures)
{
	int status = replay_input_open(&flows->input, &flows->options, captures)
			     ?: replay_input_feed_monitor(&flows->input, monitor);

	trumpet_close(monitor);
	status = replay_input_close_output(&flows->input) ?: status;
	if (!status)
		replay_input_print_summary(&flows->input);
	return replay_input_close(&flows->input) ?: status;
}

static int list_flows(void *settings, const struct cli_operands *operands)
{
	struct trumpet_error error;
	struct trumpet *monitor;
	struct flows_settings *flows = settings;

	flows->options.replay = operands->separator_index &&
				!flows->source.interfaces.names.count &&
				operands->separator_index == operands->count;
	if (flows->listing.every_ns % NS_PER_MS || flows->listing.every_ns > MAX_INTERVAL_NS)
		return cli_usage_error("--every takes whole milliseconds up to 1h, not %s",
				       DURATION_TEXT(flows->listing.every_ns));
	if (flows->listing.json && flows->listing.csv)
		return cli_usage_error("choose --json or --csv");
	if (!flows->options.replay && source_settings_validate(&flows->source, operands, &error))
		return cli_usage_error(
			"%s",
			operands->count || flows->source.interfaces.names.count
				? error.message
				: "name a capture, an --interface, or EAL arguments after --");

	const int rc = open_monitor(flows, &monitor, &error);
	if (rc)
		return cli_report_error(rc, &error);

	return flows->options.replay ? list_recorded_flows(flows, monitor, operands)
				     : list_live_flows(flows, monitor);
}

#define AT(member) offsetof(struct flows_settings, member)
static const struct option_spec flows_options[] = {
	{"every", 0, "TIME", "list the flows of each such interval (default: once, at the end)",
	 option_set_duration, AT(listing.every_ns)},
	{"sort", 0, "COLUMN",
	 "packets, bytes (the default), rate, lost, rtt, gap_mean,\ngap_p99, start or duration",
	 option_set_string, AT(listing.sort)},
	{"conversations", 0, NULL, "one row for both directions of a connection", option_set_flag,
	 AT(listing.has_conversations)},
	{"top", 0, "N", "list only the first N", option_set_count, AT(listing.top)},
	{"where", 0, "FILTER", "only these packets, as in an event", option_set_string, AT(where)},
	{"csv", 0, NULL, "print CSV, in bytes and seconds", option_set_flag, AT(listing.csv)},
	{"json", 0, NULL, "print JSON lines, in bytes and seconds", option_set_flag,
	 AT(listing.json)},
	{0},
};

const struct cli_command flows_command = {
	.name = "flows",
	.usage = "[OPTION]... CAPTURE... | --interface NAME... | -- EAL-ARGS",
	.summary = "List each flow's packets, bytes, rate, loss, RTT and interleaving",
	.details =
		"The gap is the number of other flows' packets between two of this flow's. A\n"
		"conversation goes from the client to the server, and its reverse columns are the\n"
		"server's part. On a live port, the port's own counters follow each list, on\n"
		"standard error.",
	.example =
		"tpm flows --top 10 trace.pcap\ntpm flows --every 1s --sort lost --interface eth0",
	.options = {{flows_options, 0},
		    SOURCE_OPTION_GROUPS(AT(source)),
		    {replay_input_options, AT(input)},
		    {measure_options, AT(options)}},
	.settings = &(struct flows_settings){.input.output.flush_size = FLUSH_SIZE},
	.max_operands = INT_MAX,
	.run = list_flows,
};
