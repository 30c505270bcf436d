/* The commands that are sent to a running controller. */
#include "commands/commands.h"

#include <limits.h>

#include "commands/client.h"
#include "server/requests.h"

static struct client_settings client_settings;

/* Sends the operands unchanged. */
static int forward_command(void *settings, const struct cli_operands *operands)
{
	const struct client_request request = {(const char *const *)operands->items,
					       .count = (size_t)operands->count};

	return client_run(settings, &request);
}

struct add_settings {
	struct client_settings client;
	struct event_sources events;
	struct add_request_settings request;
};

static int run_add(void *user, const struct cli_operands *files)
{
	struct add_settings *settings = user;
	static string_list arguments;
	const int status = event_sources_add_operands(&settings->events, files);
	bool ok = true;

	for (size_t i = 0; ok && i < settings->events.list.count; i++)
		ok = VECTOR_PUSH(&arguments, settings->events.list.items[i].origin) &&
		     VECTOR_PUSH(&arguments, settings->events.list.items[i].text);
	if (!ok)
		return CLI_FAIL("out of memory");
	return status
		       ?: client_run(&settings->client,
				     &(struct client_request){arguments.items,
							      .count = arguments.count,
							      .options = add_request_options});
}

const struct cli_command add_command = {
	.name = "add",
	.usage = "[OPTION]... FILE...",
	.summary = "Add events, or replace those of the same names",
	.details = "It returns once the events are on the disk and on every connected host. An\n"
		   "unchanged event keeps its state, and a mistake anywhere changes nothing.",
	.example = "tem add racks.events\n"
		   "tem add -E 'event flood when count(syn) > 5000 per dstIP'",
	.options = {{event_options, offsetof(struct add_settings, events)},
		    {add_request_options, offsetof(struct add_settings, request)},
		    {client_options, offsetof(struct add_settings, client)}},
	.settings = &(struct add_settings){},
	.max_operands = INT_MAX,
	.run = run_add,
};

const struct cli_command remove_command = {
	.name = "remove",
	.usage = "[OPTION]... NAME...",
	.summary = "Remove events and templates",
	.example = "tem remove flood heavy_flow",
	.options = {{client_options, 0}},
	.settings = &client_settings,
	.max_operands = INT_MAX,
	.operand_hint = "name the events to remove",
	.run = forward_command,
};

const struct cli_command list_command = {
	.name = "list",
	.usage = "[OPTION]...",
	.summary = "List the events, with the state and plan of each",
	.example = "tem list --json | jq -r 'select(.blind).name'",
	.options = {{client_options, 0}},
	.settings = &client_settings,
	.run = forward_command,
};

const struct cli_command hosts_command = {
	.name = "hosts",
	.usage = "[OPTION]...",
	.summary = "List the hosts, with their state, clock error, load and drops",
	.example = "tem hosts --json | jq -r 'select(.up | not).name'",
	.options = {{client_options, 0}},
	.settings = &client_settings,
	.run = forward_command,
};

const struct cli_command forget_command = {
	.name = "forget",
	.usage = "[OPTION]... HOST...",
	.summary = "Stop waiting for hosts that are gone for good",
	.details = "Until a host that is down or stopped comes back or is forgotten, it keeps its\n"
		   "addresses, and the events that it could count stay partial.",
	.example = "tem forget rack3-07",
	.options = {{client_options, 0}},
	.settings = &client_settings,
	.max_operands = INT_MAX,
	.operand_hint = "name the hosts to forget",
	.run = forward_command,
};

const struct cli_command shed_command = {
	.name = "shed",
	.usage = "[OPTION]... [SIZE | auto]",
	.summary = "Show or set the size below which hosts leave flows out",
	.details =
		"With auto, the default, a core sheds small flows only while it cannot keep up.\n"
		"A size makes every host shed flows until they have sent that much. Firings\n"
		"that shed packets could have changed are marked partial.",
	.example = "tem shed 1500\ntem shed auto",
	.options = {{client_options, 0}},
	.settings = &client_settings,
	.max_operands = 1,
	.run = forward_command,
};
