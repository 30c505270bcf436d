#include "commands/commands.h"

#include "commands/client.h"
#include "server/audit.h"

struct audit_settings {
	struct client_settings client;
	struct audit_filter filter;
};

static int run_audit(void *user, const struct cli_operands *)
{
	const struct audit_settings *settings = user;

	return client_run(&settings->client, &(struct client_request){.options = audit_options});
}

const struct cli_command audit_command = {
	.name = "audit",
	.usage = "[OPTION]...",
	.summary = "List the changes to the controller, and who made them",
	.example = "tem audit --since 2d --actor deploy",
	.options = {{audit_options, offsetof(struct audit_settings, filter)},
		    {client_options, offsetof(struct audit_settings, client)}},
	.settings = &(struct audit_settings){},
	.run = run_audit,
};
