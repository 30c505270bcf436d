#include "app/cli/manual.h"

#include <stdio.h>
#include <string.h>

/* How each shell completes an option's value. */
struct value_completer {
	const char *bash, *zsh;
};

static struct value_completer get_completer(const struct cli_program *program,
					    const struct option_spec *spec)
{
	if (program->netdev_option && !strcmp(spec->name, program->netdev_option))
		return (struct value_completer){"compgen -W \"$(ls /sys/class/net)\"",
						"_net_interfaces"};
	if (!strcmp(spec->value_name, "DIR"))
		return (struct value_completer){NULL, "_files -/"};
	if (!strcmp(spec->value_name, "FILE"))
		return (struct value_completer){NULL, "_files"};
	return (struct value_completer){"compgen -W ''", " "};
}

/* Prints the choices of a value name such as "on|off", separated by spaces. */
static void print_choices(const char *value)
{
	for (; *value; value++)
		putchar(*value == '|' ? ' ' : *value);
}

static void print_bash_value(const struct cli_program *program, const struct cli_command *command,
			     const struct option_spec *spec)
{
	const char *generator = get_completer(program, spec).bash;

	printf("\t'%s --%s'", command->name, spec->name);
	if (spec->short_name)
		printf(" | '%s -%c'", command->name, spec->short_name);
	if (strchr(spec->value_name, '|')) {
		fputs(") words='", stdout);
		print_choices(spec->value_name);
		puts("' ;;");
	} else if (generator) {
		printf(") compopt +o default 2>/dev/null; words=$(%s -- \"$2\") ;;\n", generator);
	} else {
		puts(") ;;");
	}
}

void print_bash_completion(const struct cli_program *program)
{
	printf("# Completion of %s for bash. Where it offers nothing, bash offers file names.\n"
	       "_%s() {\n"
	       "\tlocal words=\n"
	       "\tcase \"${COMP_WORDS[1]} $3\" in\n"
	       "\t'help help' | \"$2 $1\") words='help",
	       program->name, program->name);
	FOR_EACH_COMMAND (command, program)
		printf(" %s", command->name);
	puts(" --help --version' ;;");
	FOR_EACH_COMMAND (command, program) {
		FOR_EACH_OPTION (spec, command)
			if (spec->value_name)
				print_bash_value(program, command, spec);
		printf("\t'%s '*) [[ $2 == -* ]] && words='--help", command->name);
		FOR_EACH_OPTION (spec, command)
			printf(" --%s", spec->name);
		puts("' ;;");
	}
	printf("\tesac\n"
	       "\tmapfile -t COMPREPLY < <(compgen -W \"$words\" -- \"$2\")\n"
	       "}\n"
	       "complete -o default -F _%s %s\n",
	       program->name, program->name);
}

/* Escapes `text` for single quotes, and for the brackets and colons of _arguments. */
static void print_zsh_text(const char *text)
{
	for (; *text; text++) {
		if (*text == '\'')
			fputs("'\\''", stdout);
		else if (strchr("[]:\\", *text))
			printf("\\%c", *text);
		else
			putchar(*text == '\n' ? ' ' : *text);
	}
}

static void print_zsh_option(const struct cli_program *program, const struct option_spec *spec)
{
	if (spec->short_name)
		printf(" \\\n\t'*'{-%c,--%s}'[", spec->short_name, spec->name);
	else
		printf(" \\\n\t'*--%s[", spec->name);
	print_zsh_text(spec->help);
	putchar(']');
	if (spec->value_name) {
		putchar(':');
		print_zsh_text(spec->value_name);
		putchar(':');
		if (strchr(spec->value_name, '|')) {
			putchar('(');
			print_choices(spec->value_name);
			putchar(')');
		} else {
			fputs(get_completer(program, spec).zsh, stdout);
		}
	}
	putchar('\'');
}

void print_zsh_completion(const struct cli_program *program)
{
	printf("#compdef %s\n"
	       "if ((CURRENT == 2)) || [[ $words[2] == help ]]; then\n"
	       "\tlocal -a choices=(\n",
	       program->name);
	FOR_EACH_COMMAND (command, program) {
		printf("\t\t'%s:", command->name);
		print_zsh_text(command->summary);
		puts("'");
	}
	puts("\t)\n\t_describe command choices\n\treturn\nfi\n"
	     "shift words\n((CURRENT--))\ncase $words[1] in");
	FOR_EACH_COMMAND (command, program) {
		printf("%s) _arguments -S '--help[show the help]' '*:file:_files'", command->name);
		FOR_EACH_OPTION (spec, command)
			print_zsh_option(program, spec);
		puts(" ;;");
	}
	puts("esac");
}
