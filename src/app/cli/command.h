/*
 * The command line of both programs and the plugin. Tables of commands and options drive dispatch,
 * parsing, help, manual pages and completion, so these cannot disagree.
 *
 * A command names its static settings, which hold the defaults. Each option is stored there, at its
 * group's offset plus its own, and what it allocates lasts as long as the process. Only one thread
 * at a time may parse, since getopt_long has global state.
 */
#pragma once

#include <limits.h>

#include "util/vector.h"

enum { EXIT_USAGE = 2 }; /* a usage error or an invalid event */

/* Options */

/* Parses `text` into `field`. -EINVAL is a usage error, and any other error a failure. */
typedef int option_setter(void *field, const char *text, struct trumpet_error *error);

typedef VECTOR(const char *) string_list;

/* Each comment gives the type of the field. Strings point into argv. */
option_setter option_set_flag;	   /* bool, for an option without a value */
option_setter option_set_string;   /* const char * */
option_setter option_add_string;   /* string_list, for an option that repeats */
option_setter option_join_string;  /* const char *: the values of a repeated option, with commas */
option_setter option_set_count;	   /* uint32_t, at least 1 */
option_setter option_set_size;	   /* size_t, from "512MB" or "1GiB" */
option_setter option_set_duration; /* uint64_t nanoseconds, from "100us", "10ms", ... "2h", "7d" */

struct option_spec {
	const char *name;	/* without the dashes; NULL ends a list */
	char short_name;	/* or 0 */
	const char *value_name; /* such as "FILE"; NULL for a flag */
	const char *help;
	option_setter *set;
	size_t offset; /* of the field, in the structure that the list describes */
};

struct option_group {
	const struct option_spec *specs;
	size_t offset; /* of that structure, in the command's settings */
};

/* Commands */

enum { MAX_OPTION_GROUPS = 20 };

/* The arguments that are not options. `items` points into argv, which is reordered. */
struct cli_operands {
	char **items;
	int count;
	int separator_index; /* how many precede "--"; `count` if there was none */
};

struct cli_command {
	const char *name;
	const char *usage;   /* what follows the name, such as "-e FILE [OPTION]... CAPTURE..." */
	const char *summary; /* one line, without a full stop */
	const char *details; /* lines of at most 80 columns, or NULL */
	const char *example; /* one or more complete command lines */
	struct option_group options[MAX_OPTION_GROUPS];
	void *settings;
	int max_operands;	  /* INT_MAX for any number */
	const char *operand_hint; /* the message for a wrong number of operands; NULL if optional */
	bool has_reload;	  /* SIGHUP stays pending until reload_start */
	/* Returns the exit status. */
	int (*run)(void *settings, const struct cli_operands *operands);
};

struct cli_program {
	const char *name, *summary;
	const struct cli_command *const *commands; /* ends with NULL */
	const char *see_also;			   /* the name of a related manual page */
	const char
		*netdev_option; /* the option whose value completes to an interface name, or NULL */
};

#define FOR_EACH_COMMAND(command, program)                                               \
	for (const struct cli_command *const *cursor_ = (program)->commands, *(command); \
	     ((command) = *cursor_); cursor_++)

#define FOR_EACH_OPTION(spec, command)                                                    \
	for (size_t group_ = 0; group_ < MAX_OPTION_GROUPS; group_++)                     \
		for (const struct option_spec *(spec) = (command)->options[group_].specs; \
		     (spec) && (spec)->name; (spec)++)

/*
 * Implements `main`: runs a command, or answers `help [COMMAND]`, --help or --version. It ignores
 * SIGPIPE, and fails if `stdout` cannot be flushed.
 */
int cli_main(const struct cli_program *program, int argc, char **argv);

/* The command that cli_main is running. */
extern const struct cli_command *cli_current_command;

struct cli_option {
	const struct option_spec *spec;
	const char *text; /* NULL for a flag */
};

/* The options that options_parse has applied, in order. */
typedef VECTOR(struct cli_option) cli_option_list;
extern cli_option_list cli_given_options;

enum { OPTIONS_HELP = 1 };

/* Applies the options to the command's settings. Returns 0, OPTIONS_HELP, or a negative errno. */
int options_parse(const struct cli_command *command, int argc, char **argv,
		  struct cli_operands *operands, struct trumpet_error *error);

/* Prints each line of `lines` on standard output, with all but the first indented. */
void cli_print_indented(const char *lines, int indent);

/* These print "PROGRAM: ..." on standard error, with control characters escaped. */

void cli_print_message(const char *format, ...) PRINTF_LIKE(1, 2);
/* Evaluates to EXIT_FAILURE. */
#define CLI_FAIL(...) (cli_print_message(__VA_ARGS__), EXIT_FAILURE)
/* Appends a reference to the command's --help, and returns EXIT_USAGE. */
int cli_usage_error(const char *format, ...) PRINTF_LIKE(1, 2);
/*
 * Prints the error unless `rc` is 0. Returns the exit status, which is EXIT_USAGE for -EINVAL, as
 * for an invalid event.
 */
int cli_report_error(int rc, const struct trumpet_error *error);
/* An `on_log` for trumpet_options. */
void cli_log(enum trumpet_log_level level, const char *message, void *user);
