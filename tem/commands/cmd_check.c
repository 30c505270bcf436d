/* `tem check` and `tem explain`, which need no server. */
#include "commands/commands.h"

#include <stdio.h>

#include "app/output/json_writer.h"
#include "commands/client.h"
#include "controller/controller.h"
#include "server/change.h"

struct check_settings {
	struct client_settings client; /* accepted by every command, unused here */
	struct event_sources events;
	bool json;
};

static struct check_settings settings;
static struct change change;

/* Plans the addition of the events to an empty catalog. Returns the exit status. */
static int plan_change(const struct cli_operands *files)
{
	struct trumpet_error error;

	return event_sources_add_operands(&settings.events, files)
		       ?: cli_report_error(change_add(&change, &(struct catalog){0},
						      &settings.events, false, &error),
					   &error);
}

static int run_check(void *, const struct cli_operands *files)
{
	const int status = plan_change(files);

	if (!status)
		cli_print_message("%zu event%s, and no mistakes", change.steps.count,
				  PLURAL_SUFFIX(change.steps.count));
	return status;
}

/* Returns false when memory runs out. */
static bool print_plan(const struct event_def *event)
{
	SCOPED_BUFFER description = {0}, json = {0};
	const char *plan = event->is_template ? "template" : explain_event(event, &description);

	if (event->is_template)
		buffer_puts(&description, "It gets its plan when an incident installs it.\n");
	if (plan && settings.json) {
		buffer_puts(&json, "{");
		jsonw_put_string(&json, "name", event->name);
		jsonw_put_string(&json, "plan", plan);
		jsonw_put_string(&json, "description", buffer_cstr(&description));
		printf("%s}\n", buffer_cstr(&json));
	} else if (plan) {
		printf("%s: %s\n  ", event->name, plan);
		cli_print_indented(buffer_cstr(&description), 2);
	}
	return plan && !json.failed && !description.failed;
}

static int run_explain(void *, const struct cli_operands *files)
{
	const int status = plan_change(files);

	for (size_t i = 0; !status && i < change.steps.count; i++) {
		fputs(i && !settings.json ? "\n" : "", stdout);
		if (!print_plan(change.steps.items[i].event))
			return CLI_FAIL("out of memory");
	}
	return status;
}

#define AT(member) offsetof(struct check_settings, member)
const struct cli_command check_command = {
	.name = "check",
	.usage = "[OPTION]... FILE...",
	.summary = "Look for mistakes in events, without a controller",
	.details = "The files are taken together, so include those with the templates that the\n"
		   "events install. The exit status is 2 if there is a mistake.",
	.example = "tem check events/*.events",
	.options = {{event_options, AT(events)}, {connection_options, AT(client)}},
	.settings = &settings,
	.max_operands = INT_MAX,
	.run = run_check,
};

static const struct option_spec explain_options[] = {
	{"json", 0, NULL, "print JSON lines", option_set_flag, AT(json)},
	{0},
};

const struct cli_command explain_command = {
	.name = "explain",
	.usage = "[OPTION]... FILE...",
	.summary = "Tell how each event would be spread over hosts, and at what cost",
	.example = "tem explain -E 'event busy where dstPort = 443 when rate(volume) > 8Gbps'",
	.options = {{event_options, AT(events)},
		    {explain_options, 0},
		    {connection_options, AT(client)}},
	.settings = &settings,
	.max_operands = INT_MAX,
	.run = run_explain,
};
