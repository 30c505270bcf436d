#include "commands/commands.h"

#include "commands/client.h"

/* Returns how many arguments the connection option at `argument` takes up, or 0 for any other. */
static int count_option_arguments(const char *argument)
{
	const size_t size = strcspn(argument, "=");

	for (const struct option_spec *spec = connection_options; spec->name; spec++)
		if (size == strlen("--") + strlen(spec->name) && !strncmp(argument, "--", 2) &&
		    !strncmp(argument + 2, spec->name, size - 2))
			return argument[size] ? 1 : 2;
	return 0;
}

/* Turns `tem --server URL COMMAND` into `tem COMMAND --server URL`. */
static void move_command_first(int argc, char **argv)
{
	int index = 1;

	while (index < argc && count_option_arguments(argv[index]))
		index += count_option_arguments(argv[index]);
	if (index >= argc)
		return;

	char *command = argv[index];

	memmove(argv + 2, argv + 1, (size_t)(index - 1) * sizeof(*argv));
	argv[1] = command;
}

int main(int argc, char **argv)
{
	static const struct cli_command *const commands[] = {
		&serve_command,	 &add_command,
		&remove_command, &list_command,
		&hosts_command,	 &watch_command,
		&check_command,	 &explain_command,
		&replay_command, &key_command,
		&forget_command, &shed_command,
		&top_command,	 &history_command,
		&show_command,	 &packets_command,
		&sql_command,	 &query_command,
		&tune_command,	 &capture_command,
		&audit_command,	 NULL,
	};
	static const struct cli_program tem = {
		"tem", "Trumpet's controller: detects events across many hosts", commands,
		.see_also = "tpm"};

	move_command_first(argc, argv);
	return cli_main(&tem, argc, argv);
}
