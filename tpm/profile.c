/* `tpm profile`: the paper's feasibility region, for this machine and these events. */
#include "commands.h"

#include <errno.h>
#include <stdio.h>

#include "app/run/event_sources.h"
#include "app/run/monitor_options.h"
#include "app/synthetic/benchmark.h"
#include "app/synthetic/matching_key.h"
#include "monitor/monitor.h"
#include "util/buffer.h"

struct profile_settings {
	struct event_sources events;
	struct trumpet_options options;
	bool json;
	uint32_t flow_count;
	uint64_t duration_ns;
	struct event_set parsed;
	VECTOR(const struct expr *) filters; /* of the events, without the templates */
};

/* Makes a flow's key match the filter of a random event, since unmatched traffic costs less. */
static void match_random_event(struct flow_key *key, uint64_t *random, const void *user)
{
	const struct profile_settings *profile = user;

	if (profile->filters.count)
		key_fit_to_filter(
			key, profile->filters.items[random_below(random, profile->filters.count)],
			random);
}

static void print_row(const struct profile_settings *profile, const struct benchmark *benchmark,
		      const struct benchmark_result *result)
{
	const double core_ns = (double)result->core_ns / (double)result->packets;
	const double control_ns = (double)result->control_ns / (double)result->packets;
	const double rate = NS_PER_S / (core_ns > control_ns ? core_ns : control_ns);
	const char *limit = core_ns > control_ns ? "core" : "control";
	const struct traffic_options *traffic = &benchmark->traffic;

	if (profile->json)
		printf("{\"flows\":%u,\"packets_a_flow\":%u,\"core_ns\":%.1f,\"control_ns\":%.1f,"
		       "\"packets_per_second\":%.0f,\"limit\":\"%s\"}\n",
		       traffic->flow_count, traffic->packets_per_flow, core_ns, control_ns, rate,
		       limit);
	else
		printf("%9u %14s %8.1f %11.1f %7.1f  %s\n", traffic->flow_count,
		       traffic->packets_per_flow ? UINT_TEXT(traffic->packets_per_flow) : "long",
		       core_ns, control_ns, rate / 1e6, limit);
	fflush(stdout);
}

static int run_benchmark(const struct profile_settings *profile, uint32_t flow_count,
			 uint32_t flow_packets, bool is_first, struct trumpet_error *error)
{
	const struct benchmark benchmark = {
		.traffic = {.seed = 1,
			    .flow_count = flow_count,
			    .packets_per_flow = flow_packets,
			    .acks = true,
			    .edit_key = match_random_event,
			    .user = profile},
		.warm_up_ns = profile->duration_ns,
		.duration_ns = profile->duration_ns,
	};
	struct benchmark_result result;
	struct trumpet *monitor;
	int rc = monitor_open_with_events(profile->options, &profile->parsed, &monitor, error);

	if (rc)
		return rc;
	rc = benchmark_run(monitor, &benchmark, &result, error);
	trumpet_close(monitor);
	if (!rc && is_first && !profile->json)
		puts("    FLOWS PACKETS A FLOW  CORE NS  CONTROL NS    MPPS  LIMIT");
	if (!rc)
		print_row(profile, &benchmark, &result);
	return rc;
}

static int run_benchmarks(struct profile_settings *profile, struct trumpet_error *error)
{
	static const uint32_t flow_counts[] = {1000, 65536, 1000000}, flow_lengths[] = {0, 10, 1};

	if (!profile->events.list.count)
		return error_set(error, EINVAL, "give events with -e FILE or -E TEXT");
	if (!profile->duration_ns)
		return error_set(error, EINVAL, "--duration must be above 0");

	int rc = event_sources_parse(&profile->events, false, &profile->parsed, error);

	for (size_t i = 0; !rc && i < profile->parsed.list.count; i++) {
		const struct event_def *event = profile->parsed.list.items[i];

		if (!event->is_template && !VECTOR_PUSH(&profile->filters, event->filter))
			rc = error_no_memory(error);
	}
	for (size_t i = 0; !rc && i < (profile->flow_count ? 1 : ARRAY_SIZE(flow_counts)); i++)
		for (size_t j = 0; !rc && j < (i ? 1 : ARRAY_SIZE(flow_lengths)); j++)
			rc = run_benchmark(profile, profile->flow_count ?: flow_counts[i],
					   flow_lengths[j], !i && !j, error);
	return rc;
}

static int profile_main(void *settings, const struct cli_operands *)
{
	struct trumpet_error error;

	return cli_report_error(run_benchmarks(settings, &error), &error);
}

#define AT(member) offsetof(struct profile_settings, member)
static const struct option_spec profile_options[] = {
	{"flows", 0, "N", "try only this many flows at a time", option_set_count, AT(flow_count)},
	{"duration", 0, "TIME", "of each measurement (default 100ms)", option_set_duration,
	 AT(duration_ns)},
	{"json", 0, NULL, "print JSON lines", option_set_flag, AT(json)},
	{0},
};

const struct cli_command profile_command = {
	.name = "profile",
	.usage = "-e FILE [OPTION]...",
	.summary = "Measure the packet rate that one core here can sustain with some events",
	.details =
		"It times synthetic TCP connections of the smallest frames, each of which matches\n"
		"an event. The rate is for a core that does nothing else. All cores share the\n"
		"control thread, so where that is the limit, it is the limit for their sum.",
	.example = "tpm profile -e racks.events",
	.options = {{event_options, AT(events)},
		    {profile_options, 0},
		    {measure_options, AT(options)}},
	.settings = &(struct profile_settings){.duration_ns = 100 * NS_PER_MS},
	.run = profile_main,
};
