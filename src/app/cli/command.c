#include "app/cli/command.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "app/cli/manual.h"
#include "app/cli/reload.h"

enum { HELP_COLUMN = 28 };

const struct cli_command *cli_current_command;

void cli_print_indented(const char *lines, int indent)
{
	for (bool is_first = true; *lines; is_first = false) {
		const int length = (int)strcspn(lines, "\n");

		printf("%*s%.*s\n", is_first ? 0 : indent, "", length, lines);
		lines += length + (lines[length] == '\n');
	}
}

static void print_option(const struct option_spec *spec)
{
	int width = spec->short_name ? printf("  -%c, ", spec->short_name) : printf("      ");

	width += printf("--%s", spec->name);
	if (spec->value_name)
		width += printf(" %s", spec->value_name);
	if (width + 2 > HELP_COLUMN) {
		putchar('\n');
		width = 0;
	}
	printf("%*s", HELP_COLUMN - width, "");
	cli_print_indented(spec->help, HELP_COLUMN);
}

static void print_command_help(const struct cli_command *command)
{
	printf("Usage: %s %s %s\n\n%s.\n", program_invocation_short_name, command->name,
	       command->usage ? command->usage : "", command->summary);
	if (command->details) {
		putchar('\n');
		cli_print_indented(command->details, 0);
	}
	printf("\nOptions:\n");
	FOR_EACH_OPTION (spec, command)
		print_option(spec);
	print_option(
		&(struct option_spec){.name = "help", .short_name = 'h', .help = "show this help"});
	printf("\nExample:\n  ");
	cli_print_indented(command->example, 2);
}

static void print_program_help(const struct cli_program *program, FILE *out)
{
	fprintf(out, "Usage: %s COMMAND [ARGUMENT]...\n\n%s.\n\nCommands:\n", program->name,
		program->summary);
	FOR_EACH_COMMAND (command, program)
		fprintf(out, "  %-10s%s\n", command->name, command->summary);
	fprintf(out, "\n'%s COMMAND --help' gives a command's options and an example.\n",
		program->name);
}

static int run_command(const struct cli_command *command, int argc, char **argv)
{
	struct trumpet_error error;
	struct cli_operands operands;

	cli_current_command = command;
	if (command->has_reload)
		reload_block_signal();
	const int rc = options_parse(command, argc, argv, &operands, &error);

	if (rc == OPTIONS_HELP) {
		print_command_help(command);
		return EXIT_SUCCESS;
	}
	if (rc)
		return rc == -EINVAL ? cli_usage_error("%s", error.message)
				     : cli_report_error(rc, &error);
	return command->run(command->settings, &operands);
}

/* Hidden options, with which the build generates files for packages. */
static const struct {
	const char *option;
	void (*print)(const struct cli_program *program);
} generators[] = {
	{"--manual", print_manual},
	{"--bash-completion", print_bash_completion},
	{"--zsh-completion", print_zsh_completion},
};

static int dispatch_command(const struct cli_program *program, int argc, char **argv)
{
	if (argc < 2) {
		print_program_help(program, stderr);
		return EXIT_USAGE;
	}
	if (!strcmp(argv[1], "--version")) {
		printf("%s %s\n", program->name, TRUMPET_VERSION);
		return EXIT_SUCCESS;
	}

	for (size_t i = 0; i < ARRAY_SIZE(generators); i++) {
		if (!strcmp(argv[1], generators[i].option)) {
			generators[i].print(program);
			return EXIT_SUCCESS;
		}
	}

	const bool is_help =
		!strcmp(argv[1], "help") || !strcmp(argv[1], "--help") || !strcmp(argv[1], "-h");

	if (is_help && argc == 2) {
		print_program_help(program, stdout);
		return EXIT_SUCCESS;
	}

	const char *name = argv[is_help ? 2 : 1];

	FOR_EACH_COMMAND (command, program) {
		if (strcmp(command->name, name) != 0)
			continue;
		if (!is_help)
			return run_command(command, argc - 1, argv + 1);
		print_command_help(command);
		return EXIT_SUCCESS;
	}
	cli_print_message("unknown command '%s'; see '%s --help'", name, program->name);
	return EXIT_USAGE;
}

int cli_main(const struct cli_program *program, int argc, char **argv)
{
	signal(SIGPIPE, SIG_IGN);

	const int status = dispatch_command(program, argc, argv);

	/* EPIPE is no failure: a reader such as `head` closes the pipe on purpose. */
	if ((fflush(stdout) || ferror(stdout)) && errno != EPIPE)
		return CLI_FAIL("cannot write the results: %m");
	return status;
}
