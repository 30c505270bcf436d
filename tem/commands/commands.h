/* The commands of tem. */
#pragma once

#include "app/cli/command.h"

extern const struct cli_command serve_command, add_command, remove_command, list_command,
	hosts_command, watch_command, forget_command, shed_command, key_command, check_command,
	explain_command, replay_command, top_command, history_command, show_command,
	packets_command, sql_command;
extern const struct cli_command query_command, tune_command, capture_command;
extern const struct cli_command audit_command;
