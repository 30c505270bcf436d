/* Manual pages and shell completion, printed from a program's own tables of commands. */
#pragma once

#include "app/cli/command.h"

/* In the man(7) macros. */
void print_manual(const struct cli_program *program);
void print_bash_completion(const struct cli_program *program);
void print_zsh_completion(const struct cli_program *program);
