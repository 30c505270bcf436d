/* The command-line options for Linux interfaces. */
#pragma once

#include "app/cli/command.h"

/* All zeros selects each default. */
struct interface_settings {
	string_list names;
	size_t buffer;
	uint32_t thread_count;
};

extern const struct option_spec interface_options[];

/* Checks the options' ranges, and that they agree with each other. Returns 0 or -EINVAL. */
int interface_settings_validate(const struct interface_settings *settings,
				struct trumpet_error *error);
