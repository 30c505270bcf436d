#include "app/cli/command.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <string.h>

#include "language/literal.h"
#include "util/buffer.h"

enum { MAX_OPTIONS = 64, OPERAND_CODE = 1, FIRST_LONG_CODE = 256 };

cli_option_list cli_given_options;

int option_set_flag(void *field, const char *, struct trumpet_error *)
{
	*(bool *)field = true;
	return 0;
}

int option_set_string(void *field, const char *text, struct trumpet_error *)
{
	*(const char **)field = text;
	return 0;
}

int option_add_string(void *field, const char *text, struct trumpet_error *error)
{
	return VECTOR_PUSH((string_list *)field, text) ? 0 : error_no_memory(error);
}

int option_join_string(void *field, const char *text, struct trumpet_error *error)
{
	const char **joined = field;
	SCOPED_BUFFER copy = {0};
	static string_list allocated; /* the strings last as long as the process */

	if (!*joined) {
		*joined = text;
		return 0;
	}
	buffer_printf(&copy, "%s,%s", *joined, text);
	if (copy.failed || !VECTOR_PUSH(&allocated, buffer_cstr(&copy)))
		return error_no_memory(error);
	*joined = copy.bytes.items;
	copy = (struct buffer){0};
	return 0;
}

int option_set_count(void *field, const char *text, struct trumpet_error *error)
{
	char *end;
	const unsigned long long count = strtoull(text, &end, 10);

	if (!isdigit((unsigned char)*text) || *end || !count || count > UINT32_MAX)
		return error_set(error, EINVAL, "'%s' is not a whole number from 1 to %u", text,
				 UINT32_MAX);
	*(uint32_t *)field = (uint32_t)count;
	return 0;
}

int option_set_size(void *field, const char *text, struct trumpet_error *error)
{
	static_assert(sizeof(size_t) == sizeof(uint64_t));
	return literal_parse_size(text, field, error);
}

int option_set_duration(void *field, const char *text, struct trumpet_error *error)
{
	return literal_parse_duration(text, field, error);
}

/* A command's options, in the form that getopt_long takes. */
struct getopt_table {
	struct option long_options[MAX_OPTIONS + 2];
	char short_options[2 * MAX_OPTIONS + 4];
	const struct option_spec *specs[MAX_OPTIONS];
	void *fields[MAX_OPTIONS];
	int count;
};

static void build_getopt_table(struct getopt_table *table, const struct cli_command *command)
{
	/* "-" returns operands in order, and ":" suppresses getopt's own messages. */
	char *cursor = stpcpy(table->short_options, "-:h");

	for (size_t i = 0; i < MAX_OPTION_GROUPS; i++) {
		const struct option_spec *spec = command->options[i].specs;

		for (; spec && spec->name && table->count < MAX_OPTIONS; spec++) {
			const int index = table->count++;

			table->specs[index] = spec;
			table->fields[index] = (char *)command->settings +
					       command->options[i].offset + spec->offset;
			table->long_options[index] = (struct option){
				spec->name, spec->value_name ? required_argument : no_argument,
				NULL, FIRST_LONG_CODE + index};
			if (spec->short_name)
				*cursor++ = spec->short_name;
			if (spec->short_name && spec->value_name)
				*cursor++ = ':';
		}
	}
	table->long_options[table->count] = (struct option){"help", no_argument, NULL, 'h'};
}

/* Returns the index of the option for which getopt_long returns `code`, or -1. */
static int find_option(const struct getopt_table *table, int code)
{
	for (int index = 0; code && index < table->count; index++)
		if (code == FIRST_LONG_CODE + index || code == table->specs[index]->short_name)
			return index;
	return -1;
}

static int report_invalid_option(const struct getopt_table *table, char **argv,
				 struct trumpet_error *error)
{
	const int index = find_option(table, optopt);

	if (index >= 0 && table->specs[index]->value_name)
		return error_set(error, EINVAL, "%s needs a value (%s)", argv[optind - 1],
				 table->specs[index]->value_name);
	if (index >= 0)
		return error_set(error, EINVAL, "--%s takes no value", table->specs[index]->name);
	if (optopt && optopt != 'h')
		return error_set(error, EINVAL, "unknown option '-%c'", optopt);
	return error_set(error, EINVAL, "unknown option '%s'", argv[optind - 1]);
}

static int apply_option(const struct getopt_table *table, int index, struct trumpet_error *error)
{
	const struct option_spec *spec = table->specs[index];
	const int rc = spec->set(table->fields[index], optarg, error);

	if (!rc && !VECTOR_PUSH(&cli_given_options, (struct cli_option){spec, optarg}))
		return error_no_memory(error);
	return rc == -EINVAL ? error_add_context(error, rc, "--%s", spec->name) : rc;
}

static int parse_arguments(const struct getopt_table *table, int argc, char **argv,
			   struct cli_operands *operands, struct trumpet_error *error)
{
	int code;

	/* Operands move to the front, over arguments that getopt_long has finished with. */
	*operands = (struct cli_operands){.items = argv + 1};
	while ((code = getopt_long(argc, argv, table->short_options, table->long_options, NULL)) !=
	       -1) {
		const int index = find_option(table, code);
		int rc = 0;

		if (code == OPERAND_CODE)
			operands->items[operands->count++] = optarg;
		else if (code == 'h')
			rc = OPTIONS_HELP;
		else if (index < 0)
			rc = report_invalid_option(table, argv, error);
		else
			rc = apply_option(table, index, error);
		if (rc)
			return rc;
	}
	operands->separator_index = operands->count;
	while (optind < argc)
		operands->items[operands->count++] = argv[optind++];
	return 0;
}

int options_parse(const struct cli_command *command, int argc, char **argv,
		  struct cli_operands *operands, struct trumpet_error *error)
{
	/* The program that loaded the plugin may be in the middle of its own getopt loop. */
	const int saved_optind = optind, saved_optopt = optopt;
	char *const saved_optarg = optarg;
	struct getopt_table table = {0};

	build_getopt_table(&table, command);
	optind = 0;

	const int rc = parse_arguments(&table, argc, argv, operands, error);

	/* getopt keeps the ordering mode that "-" selected until it is reinitialised. */
	optind = 0;
	(void)getopt(1, argv, "");
	optind = saved_optind;
	optopt = saved_optopt;
	optarg = saved_optarg;
	if (!rc && command->operand_hint &&
	    (!operands->count || operands->count > command->max_operands))
		return error_set(error, EINVAL, "%s", command->operand_hint);
	if (!rc && operands->count > command->max_operands)
		return error_set(error, EINVAL, "unexpected argument '%s'",
				 operands->items[command->max_operands]);
	return rc;
}
