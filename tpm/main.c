#include "commands.h"

static const struct cli_command *const commands[] = {
	&replay_command, &run_command, &flows_command, &profile_command, &doctor_command, NULL,
};

int main(int argc, char **argv)
{
	static const struct cli_program tpm = {
		.name = "tpm",
		.summary = "Trumpet's packet monitor: checks every packet against a set of events",
		.commands = commands,
		.see_also = "tem",
		.netdev_option = "interface",
	};

	return cli_main(&tpm, argc, argv);
}
