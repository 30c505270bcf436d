/* The options, output and summary that `tpm replay` and `tem replay` share. */
#pragma once

#include "app/export/recording_files.h"
#include "app/inventory/inventory_file.h"
#include "app/run/event_sources.h"
#include "app/run/monitor_options.h"
#include "app/run/replay_input.h"
#include "app/run/tuning.h"

/* All zeros, before the options are parsed. */
struct replay {
	bool json, csv, lists_firings, quiet;
	struct event_sources events;
	struct trumpet_options options;
	const char *inventory_path;
	struct replay_input input;
	struct recording_files recordings;
	const char *tuned_event;

	struct tuning *tuning; /* with --tune */
	bool needs_no_events;  /* it exports flows or vectors */
	uint64_t firing_count;
};

extern const struct option_spec replay_options[];

static inline bool replay_shows_incidents(const struct replay *replay)
{
	return !replay->json && !replay->csv && !replay->lists_firings;
}

/* For the `options` of a command whose settings begin with a struct replay. */
#define REPLAY_OPTION_GROUPS                                                   \
	{event_options, offsetof(struct replay, events)}, {replay_options, 0}, \
		{inventory_options, offsetof(struct replay, inventory_path)},  \
		{replay_input_options, offsetof(struct replay, input)},        \
	{                                                                      \
		measure_options, offsetof(struct replay, options)              \
	}

/* With --tune, replaces `events` by the report that the tuning needs. Call it before parsing them.
 */
int replay_start_tuning(struct replay *replay, struct trumpet_error *error);

/* Each of the next three returns an exit status, and has printed an error unless that is 0. */
int replay_check_usage(const struct replay *replay, const struct cli_operands *captures);
/* Selects the output's style and its columns for `events`, and opens the captures. */
int replay_open(struct replay *replay, const struct event_set *events,
		const struct cli_operands *captures);
/* Call it after the last firing, with the exit status so far. */
int replay_close(struct replay *replay, int status);

/* An `on_firing` and an `on_incident`, whose `user` is the replay. */
void replay_on_firing(const struct trumpet_firing *firing, void *user);
void replay_on_incident(const struct trumpet_incident *incident, void *user);
