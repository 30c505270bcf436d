/* The commands of tpm, each in the file of its name. */
#pragma once

#include "app/cli/command.h"

extern const struct cli_command replay_command, run_command, flows_command, profile_command,
	doctor_command;
