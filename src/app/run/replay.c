#include "app/run/replay.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

const struct option_spec replay_options[] = {
	{"json", 0, NULL, "print every firing as a line of JSON", option_set_flag,
	 offsetof(struct replay, json)},
	{"csv", 0, NULL, "print every firing as a row of CSV", option_set_flag,
	 offsetof(struct replay, csv)},
	{"firings", 0, NULL, "list every firing in the table, in place of incidents",
	 option_set_flag, offsetof(struct replay, lists_firings)},
	{"tune", 0, "EVENT", "show this event's values, and how often each threshold would fire",
	 option_set_string, offsetof(struct replay, tuned_event)},
	{"quiet", 'q', NULL, "leave out the closing summary", option_set_flag,
	 offsetof(struct replay, quiet)},
	{0},
};

int replay_check_usage(const struct replay *replay, const struct cli_operands *captures)
{
	if (!replay->events.list.count && !replay->needs_no_events)
		return cli_usage_error("give events with -e FILE or -E TEXT");
	if (replay->json && replay->csv)
		return cli_usage_error("give either --json or --csv");
	if (!captures->count)
		return cli_usage_error("name a capture, or - for standard input");
	for (int i = 0; i < captures->count; i++)
		if (replay->events.has_read_stdin && !strcmp(captures->items[i], "-"))
			return cli_usage_error(
				"standard input cannot hold both events and a capture");
	return EXIT_SUCCESS;
}

int replay_start_tuning(struct replay *replay, struct trumpet_error *error)
{
	if (!replay->tuned_event)
		return 0;

	struct event_set events = {0};
	int rc = event_sources_parse(&replay->events, false, &events, error);
	const struct event_def *event = event_set_find(&events, replay->tuned_event);

	if (!rc && !event)
		rc = error_set(error, EINVAL, "--tune: there is no event `%s`",
			       replay->tuned_event);
	rc = rc ?: tuning_new(event, &replay->tuning, error);
	event_set_free(&events);
	return rc
		       ?: event_sources_replace(&replay->events,
						tuning_get_report_event(replay->tuning), error);
}

int replay_open(struct replay *replay, const struct event_set *events,
		const struct cli_operands *captures)
{
	replay->input.output.style = replay->json	     ? OUTPUT_JSON
				     : replay->csv	     ? OUTPUT_CSV
				     : replay->lists_firings ? OUTPUT_TABLE
							     : OUTPUT_INCIDENTS;
	replay->input.output.csv.has_hosts = replay->input.is_host_per_file;
	VECTOR_FOR_EACH (event, &events->list)
		output_declare_event(&replay->input.output, *event);
	return replay_input_open(&replay->input, &replay->options, captures);
}

void replay_on_firing(const struct trumpet_firing *firing, void *user)
{
	struct replay *replay = user;

	if (replay->tuning)
		return tuning_add_firing(replay->tuning, firing);
	replay->firing_count++;
	output_write_firing(&replay->input.output, firing);
	/* Exit here: a long gap in the capture can hold billions of further windows. */
	if (UNLIKELY(replay->input.output.rc))
		exit(replay_input_close_output(&replay->input));
}

/* A replay runs no hooks, and prints which would have been notified. */
void replay_on_incident(const struct trumpet_incident *incident, void *user)
{
	const uint32_t count = incident->open ? incident->hook_count : incident->close_hook_count;
	const char *const *names = incident->open ? incident->hooks : incident->close_hooks;

	if (((struct replay *)user)->tuning)
		return;
	output_write_incident(&((struct replay *)user)->input.output, incident);
	for (uint32_t i = 0; !incident->blind && i < count; i++)
		cli_print_message("incident %" PRIu64 " of %s would notify %s%s", incident->id,
				  incident->latest->event, names[i],
				  incident->open ? "" : " on close");
}

int replay_close(struct replay *replay, int status)
{
	if (!status && replay->tuning)
		tuning_write_report(replay->tuning, replay->json, &replay->input.output.pending);
	status = replay_input_close_output(&replay->input) ?: status;
	if (!status && !replay->quiet) {
		replay_input_print_summary(&replay->input);
		if (!replay->tuning && replay->events.list.count)
			fprintf(stderr, "%s firing%s.\n", COUNT_TEXT(replay->firing_count),
				PLURAL_SUFFIX(replay->firing_count));
	}
	const int input_status = replay_input_close(&replay->input);

	return status ?: input_status;
}
