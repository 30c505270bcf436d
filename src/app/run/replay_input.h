/*
 * The input side of every command that reads captures: --filter, the progress bar, SIGINT and
 * SIGTERM, messages about truncated and damaged files, and the exit status. For the main thread.
 *
 * Call replay_input_open, then replay_input_run or replay_input_feed_monitor. After the last window
 * has been output, call replay_input_close_output, replay_input_print_summary and
 * replay_input_close.
 */
#pragma once

#include "app/capture/capture.h"
#include "app/cli/command.h"
#include "app/output/output_writer.h"
#include "packet/parse.h"
#include "util/counter_ids.h"

/* All zeros, before the options are parsed. */
struct replay_input {
	const char *filter;
	/* Set before replay_input_open: */
	bool is_host_per_file; /* each file is from a different host, so no batch mixes files */
	struct output_writer
		output; /* flushed while a pipe is idle; the replay stops if it fails */

	struct capture *capture;
	const struct replay_sink *sink;
	struct buffer fault_messages; /* each with its terminator */
	bool is_damaged;
	uint64_t counters[COUNTER_COUNT]; /* for the summary; the sink fills them */

	/* Frames are also parsed here, until the first that can be measured. */
	struct packet_parser parser;
	uint64_t result_counts[PARSE_MALFORMED + 1], arp_count;
};

struct replay_sink {
	void (*on_batch)(const struct capture_batch *batch, void *user);
	/* A file has ended early, so the window of its latest frame, at `time_ns`, is partial. */
	void (*on_truncated)(size_t file_index, uint64_t time_ns, void *user);
	void *user;
};

/* --filter, for a struct replay_input. */
extern const struct option_spec replay_input_options[];

/* Returns 0, or prints an error and returns the exit status. The paths must outlive `input`. */
int replay_input_open(struct replay_input *input, const struct trumpet_options *monitor_options,
		      const struct cli_operands *paths);
void replay_input_run(struct replay_input *input, const struct replay_sink *sink);
/* Runs the replay on a new core of a monitor with the `replay` option. Returns the exit status. */
int replay_input_feed_monitor(struct replay_input *input, struct trumpet *monitor);
/* Writes the last results, and returns the exit status. */
int replay_input_close_output(struct replay_input *input);
/* Prints to standard error what was read and what was measured. */
void replay_input_print_summary(const struct replay_input *input);
/* Prints the fault messages and returns the exit status. After a signal, it raises that again. */
int replay_input_close(struct replay_input *input);
