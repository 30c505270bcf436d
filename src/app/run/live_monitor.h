/*
 * A monitor of live traffic with its output, hooks and metrics server, which `tpm run` and the
 * plugin set up from the same options. Firings and messages go through spools, so the control
 * thread never blocks on their reader. A process opens it once, with settings that last.
 */
#pragma once

#include "app/export/hooks/hooks.h"
#include "app/export/http.h"
#include "app/export/recording_files.h"
#include "app/export/stream/options.h"
#include "app/inventory/inventory_file.h"
#include "app/run/event_sources.h"
#include "app/run/monitor_options.h"

/* All zeros selects each default. */
struct live_settings {
	struct event_sources events;
	struct trumpet_options monitor;
	const char *inventory_path;
	struct hook_settings hooks;
	struct http_settings http;
	struct recording_files recordings;
	struct export_settings exports;
	bool json, lists_firings;
	const char *output_path;
	size_t output_buffer;
	/* SIGTERM starts the exit watchdog, so live_monitor_close needs no timeout of its own. */
	bool has_watchdog;

	/* Either may be zero, and may be called on any thread. */
	struct logger logger;	       /* without one, messages go to standard error */
	void (*on_output_error)(void); /* a write has failed, and no more will be tried */
};

extern const struct option_spec live_options[];

/* For a command's `options`, where the struct live_settings is at offset `at`. */
#define LIVE_OPTION_GROUPS(at)                                                                \
	{event_options, (at) + offsetof(struct live_settings, events)}, {live_options, (at)}, \
		{inventory_options, (at) + offsetof(struct live_settings, inventory_path)},   \
		{http_options, (at) + offsetof(struct live_settings, http)},                  \
		{recording_options, (at) + offsetof(struct live_settings, recordings)},       \
		{export_options, (at) + offsetof(struct live_settings, exports)},             \
		{packet_export_options, (at) + offsetof(struct live_settings, exports)},      \
		{hook_options, (at) + offsetof(struct live_settings, hooks)},                 \
	{                                                                                     \
		measure_options, (at) + offsetof(struct live_settings, monitor)               \
	}

/* Checks that the options are consistent. Returns 0 or -EINVAL. */
int live_settings_validate(const struct live_settings *settings, struct trumpet_error *error);

int live_monitor_open(const struct live_settings *settings, struct trumpet **monitor,
		      struct trumpet_error *error);
/*
 * Makes SIGHUP reload the hooks, the key, the inventory and the event files. The
 * command must have `has_reload`.
 */
int live_monitor_enable_reload(struct trumpet_error *error);
/*
 * Writes the last firings and closes the monitor. Fails if any line was lost; -EPIPE for a closed
 * pipe.
 */
int live_monitor_close(struct trumpet_error *error);

/* Returns the number of output lines that were dropped because the spool was full. */
uint64_t live_monitor_get_lines_lost(void);
