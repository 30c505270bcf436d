#include "app/cli/manual.h"

#include <ctype.h>
#include <stdio.h>

/* Escapes what roff would take as a request, or would turn into typographic marks. */
static void print_roff(const char *text)
{
	for (const char *cursor = text; *cursor; cursor++) {
		if (*cursor == '.' && (cursor == text || cursor[-1] == '\n'))
			fputs("\\&", stdout);
		if (*cursor == '\\')
			fputs("\\e", stdout);
		else if (*cursor == '-')
			fputs("\\-", stdout);
		else if (*cursor == '\'')
			fputs("\\(aq", stdout);
		else
			putchar(*cursor);
	}
}

static void print_roff_between(const char *prefix, const char *text, const char *suffix)
{
	fputs(prefix, stdout);
	print_roff(text);
	fputs(suffix, stdout);
}

static void print_option(const struct option_spec *spec)
{
	puts(".TP");
	if (spec->short_name)
		printf("\\fB\\-%c\\fR, ", spec->short_name);
	print_roff_between("\\fB\\-\\-", spec->name, "\\fR");
	if (spec->value_name)
		print_roff_between(" \\fI", spec->value_name, "\\fR");
	print_roff_between("\n", spec->help, "\n");
}

static void print_command(const struct cli_program *program, const struct cli_command *command)
{
	printf(".SS %s %s\n", program->name, command->name);
	print_roff_between("", command->summary, ".\n");
	/* The details are preformatted, and may hold a table. */
	if (command->details)
		print_roff_between(".PP\n.nf\n", command->details, "\n.fi\n");
	FOR_EACH_OPTION (spec, command)
		print_option(spec);
	print_roff_between(".PP\nExample:\n.IP\n.EX\n", command->example, "\n.EE\n");
}

void print_manual(const struct cli_program *program)
{
	fputs(".TH ", stdout);
	for (const char *letter = program->name; *letter; letter++)
		putchar(toupper((unsigned char)*letter));
	printf(" 1 \"\" \"Trumpet %s\" \"Trumpet Manual\"\n.nh\n.ad l\n.SH NAME\n%s",
	       TRUMPET_VERSION, program->name);
	print_roff_between(" \\- ", program->summary, "\n.SH SYNOPSIS\n");
	FOR_EACH_COMMAND (command, program) {
		printf(".B %s %s\n", program->name, command->name);
		if (command->usage && *command->usage)
			print_roff_between("", command->usage, "\n");
		puts(".br");
	}
	puts(".SH COMMANDS");
	FOR_EACH_COMMAND (command, program)
		print_command(program, command);
	puts(".SH EXIT STATUS\n"
	     "0 for success, 1 for a failure, and 2 for wrong usage or a wrong event.\n"
	     ".SH SEE ALSO");
	printf(".BR %s (1)\n", program->see_also);
	print_roff_between(".PP\nThe event language and the rest of the manual are in\n.IR ",
			   TRUMPET_DOCS, " .\n");
}
