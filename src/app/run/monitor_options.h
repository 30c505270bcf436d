/* The command-line options that every monitor has. */
#pragma once

#include "app/cli/command.h"
#include "language/event.h"

/* The options for tunnels, duplicates, bursts and memory, for a struct trumpet_options. */
extern const struct option_spec measure_options[];
