#include "app/run/replay_input.h"

#include <signal.h>
#include <stdio.h>

#include "app/cli/stop_signal.h"
#include "app/output/progress.h"
#include "monitor/monitor.h"

const struct option_spec replay_input_options[] = {
	{"filter", 0, "EXPR", "read only packets that match a tcpdump expression",
	 option_set_string, offsetof(struct replay_input, filter)},
	{0},
};

static void on_fault(const struct capture_fault *fault, void *user)
{
	struct replay_input *input = user;

	if (fault->time_ns)
		input->sink->on_truncated(fault->file_index, fault->time_ns, input->sink->user);
	if (stop_cause && !fault->is_damaged)
		return;
	input->is_damaged |= fault->is_damaged;
	buffer_printf(&input->fault_messages, "%s%s; the results go up to there%c",
		      fault->is_damaged ? "" : "warning: ", fault->message, 0);
}

static void on_wait(void *user)
{
	output_flush(&((struct replay_input *)user)->output);
}

int replay_input_open(struct replay_input *input, const struct trumpet_options *monitor_options,
		      const struct cli_operands *paths)
{
	const struct capture_options options = {.paths = (const char *const *)paths->items,
						.path_count = (size_t)paths->count,
						.filter = input->filter,
						.mix_files = !input->is_host_per_file,
						.tunnels = &input->parser.tunnels,
						.on_fault = on_fault,
						.on_wait = on_wait,
						.user = input};
	struct trumpet_error error;
	const int rc = tunnel_settings_init(&input->parser.tunnels, monitor_options, &error)
			       ?: capture_open(&options, &input->capture, &error);

	return cli_report_error(rc, &error);
}

/* Counts each frame's parse result, until one frame has been parsed successfully. */
static void find_measurable_frame(struct replay_input *input, const struct capture_batch *batch)
{
	for (uint32_t i = 0; i < batch->count && !input->result_counts[PARSE_OK]; i++) {
		const struct trumpet_frame *frame = &batch->frames[i];
		struct packet packet;
		const enum parse_result result = packet_parse(
			&input->parser, &packet, span_from_frame(frame), frame->link, 0);

		input->result_counts[result]++;
		input->arp_count +=
			result == PARSE_NOT_IP && input->parser.unparsed_type == ETHERTYPE_ARP;
	}
}

void replay_input_run(struct replay_input *input, const struct replay_sink *sink)
{
	struct capture_batch batch;

	input->sink = sink;
	stop_catch_signal(SIGINT, true);
	stop_catch_signal(SIGTERM, true);
	while (!input->output.rc && capture_read(input->capture, &batch)) {
		const struct capture_progress progress = capture_get_progress(input->capture);

		find_measurable_frame(input, &batch);
		sink->on_batch(&batch, sink->user);
		progress_update(progress.bytes_read, progress.bytes_total,
				progress.frame_count + progress.filtered_count +
					progress.duplicate_count);
	}
	progress_clear();
	input->sink = NULL;
}

static void on_core_batch(const struct capture_batch *batch, void *core)
{
	trumpet_observe_frames(core, batch->frames, batch->count);
}

static void on_core_truncated(size_t, uint64_t time_ns, void *core)
{
	trumpet_core_missed(core, 0, time_ns, time_ns);
}

int replay_input_feed_monitor(struct replay_input *input, struct trumpet *monitor)
{
	struct trumpet_error error;
	struct trumpet_core *core;

	if (trumpet_core_open(monitor, &core, &error))
		return CLI_FAIL("%s", error.message);
	replay_input_run(input, &(struct replay_sink){on_core_batch, on_core_truncated, core});
	trumpet_core_pause(core); /* not closed: the last window may need its recorded packets */
	monitor_get_counters(monitor, input->counters);
	return EXIT_SUCCESS;
}

int replay_input_close_output(struct replay_input *input)
{
	struct trumpet_error error;

	return output_close(&input->output, &error) ? CLI_FAIL("%s", error.message) : EXIT_SUCCESS;
}

void replay_input_print_summary(const struct replay_input *input)
{
	const struct capture_progress progress = capture_get_progress(input->capture);
	const uint64_t duplicate_count = progress.duplicate_count;

	if (progress.frame_count)
		fprintf(stderr, "Replayed %s of traffic from %s.\n",
			DURATION_TEXT(progress.last_ns - progress.first_ns),
			TIME_TEXT(progress.first_ns));
	if (input->filter)
		fprintf(stderr, "The filter passed %s and left out %s.\n",
			COUNT_TEXT(progress.frame_count + duplicate_count),
			COUNT_TEXT(progress.filtered_count));
	if (duplicate_count)
		fprintf(stderr, "Left out %s %s recorded on several interfaces.\n",
			COUNT_TEXT(duplicate_count),
			duplicate_count == 1 ? "copy of a packet" : "copies of packets");
	output_print_summary(input->counters);
}

/* Returns false, after an error message, if there were frames and none could be measured. */
static bool check_measured(const struct replay_input *input)
{
	const uint64_t *counts = input->result_counts;

	if (!input->capture || counts[PARSE_OK])
		return true;

	const struct capture_progress progress = capture_get_progress(input->capture);
	SCOPED_BUFFER reasons = {0};

	/* A capture of only ARP is an idle IP link, and like an empty capture is no error. */
	if (input->arp_count == progress.frame_count)
		return true;
	for (enum parse_result result = PARSE_NOT_IP; result <= PARSE_MALFORMED; result++) {
		if (!counts[result])
			continue;
		buffer_printf(&reasons, "%s%s %s", reasons.bytes.count ? ", " : "",
			      COUNT_TEXT(counts[result]),
			      counter_describe(COUNTER_NOT_IP + (result - PARSE_NOT_IP)).help);
		if (result == PARSE_UNKNOWN_LINK && progress.unknown_link_type)
			buffer_printf(&reasons, " (%u)", progress.unknown_link_type);
	}
	cli_print_message("no frame could be measured: %s", buffer_cstr(&reasons));
	return false;
}

int replay_input_close(struct replay_input *input)
{
	const bool has_measured = check_measured(input);

	for (size_t offset = 0; offset < input->fault_messages.bytes.count;) {
		const char *message = input->fault_messages.bytes.items + offset;

		cli_print_message("%s", message);
		offset += strlen(message) + 1;
	}
	buffer_free(&input->fault_messages);
	capture_close(input->capture);
	input->capture = NULL;
	if (stop_cause > 0) {
		cli_print_message("interrupted; the results go up to there");
		fflush(stdout);
		raise(stop_cause); /* so that a calling shell's loop stops too */
	}
	return input->is_damaged || !has_measured ? EXIT_FAILURE : EXIT_SUCCESS;
}
