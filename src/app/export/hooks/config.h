/*
 * The options that define hooks, and the validated form of the definitions. A configuration is
 * immutable, so any thread may read it. Building one has no effect on running hooks.
 */
#pragma once

#include <stdatomic.h>
#include <wordexp.h>

#include "app/cli/command.h"
#include "language/event.h"

/* One --hook, or one --hooks file. */
struct hook_source {
	const char *path; /* NULL for --hook */
	const char *text; /* NAME=TARGET; in a file, one a line */
};
typedef VECTOR(struct hook_source) hook_source_list;

/* All zeros is no hooks, and selects each default. */
struct hook_settings {
	hook_source_list sources;
	string_list blind_hooks;
	uint64_t timeout_ns; /* of one attempt */
	uint64_t min_alert_duration_ns;
	size_t memory_limit; /* for each hook */
};

/* --hook, --hooks, --blind-hook and the rest, for a struct hook_settings. */
extern const struct option_spec hook_options[];

/* One definition. It is reference-counted, since an attempt may outlast a reload. */
struct hook_target {
	atomic_uint reference_count;
	char *url; /* NULL for a program */
	wordexp_t program;
	bool is_alertmanager, is_slack, receives_blind;
	char name[];
};

struct hook_target *hook_target_ref(struct hook_target *target);
/* `target` may be NULL. */
void hook_target_unref(struct hook_target *target);

/* All zeros is empty. */
struct hook_config {
	VECTOR(struct hook_target *) targets;
};

/*
 * Fills an empty `config`, and fails with -EINVAL for an invalid definition. With `is_reload` it
 * reads the --hooks files again.
 */
int hook_config_build(const struct hook_settings *settings, bool is_reload,
		      struct hook_config *config, struct trumpet_error *error);
void hook_config_free(struct hook_config *config);

/* Returns the definition of that name, or NULL. */
struct hook_target *hook_config_find(const struct hook_config *config, const char *name);
/* Fails with -EINVAL if the event notifies a hook that is not defined. */
int hook_config_check_event(const struct hook_config *config, const struct event_def *event,
			    struct trumpet_error *error);
