/* The commands that read the history. They need no server, unless they are remote. */
#include "commands/cmd_history.h"

#include <errno.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

#include "commands/client.h"
#include "commands/commands.h"
#include "commands/output_file.h"
#include "history/incident_report.h"
#include "history/results.h"

enum { QUERY_NICENESS = 10 };

struct history_command_settings;
typedef int history_action(struct database *database,
			   const struct history_command_settings *settings, struct buffer *out,
			   struct trumpet_error *error);

struct history_command_settings {
	history_action *action;
	struct client_settings client;
	struct history_filter filter;
	struct incident_report_options report;
	bool csv, has_all_copies;
	string_list hosts;
	const char *file, *operand;
	struct logger notes;
	const struct request *request; /* NULL unless it runs in the server */
};

static int run_remotely(const struct history_command_settings *settings,
			const struct cli_operands *operands)
{
	SCOPED_BUFFER out = {0};
	struct trumpet_error error;
	const struct client_request request = {(const char *const *)operands->items,
					       (size_t)operands->count,
					       .output = settings->file ? &out : NULL,
					       .options = cli_current_command->options[0].specs};

	return client_run(&settings->client, &request)
		       ?: cli_report_error(output_file_write(settings->file, &out, &error), &error);
}

/* Runs the command's action in the server. Its first group has the options that are sent. */
static int serve_action(const struct cli_command *command, struct server *server,
			const struct request *request, struct trumpet_error *error)
{
	struct history_command_settings settings =
		*(const struct history_command_settings *)command->settings;
	struct database *database = NULL;

	if (request->count > (size_t)command->max_operands)
		return error_set(error, EINVAL, "unexpected argument '%s'",
				 request->arguments[command->max_operands]);
	settings.operand = request->count ? request->arguments[0] : NULL;
	settings.client.json = request->json;
	settings.notes = request->notes;
	settings.request = request;
	/* The thread serves only this request, and holds no lock that detection takes. */
	setpriority(PRIO_PROCESS, gettid(), getpriority(PRIO_PROCESS, 0) + QUERY_NICENESS);

	int rc = request_parse_options(request, command->options[0].specs, &settings, error)
			 ?: requests_open_history(server, request->fd, &database, error);

	rc = rc ?: settings.action(database, &settings, request->output, error);
	requests_close_history(database);
	VECTOR_FREE(&settings.hosts);
	return rc;
}

/* Runs the command's action on a read-only connection, and writes what it appended. */
static int run_action(void *user, const struct cli_operands *operands)
{
	struct history_command_settings *settings = user;
	struct database *database = NULL;
	struct trumpet_error error;
	SCOPED_BUFFER out = {0};
	struct state_dir state;

	if (cli_current_command == &packets_command && !settings->file && isatty(STDOUT_FILENO))
		return cli_usage_error("name a file with -w");
	if (client_is_remote(&settings->client))
		return run_remotely(settings, operands);
	settings->notes = (struct logger){cli_log, NULL};
	settings->operand = operands->count ? operands->items[0] : NULL;
	int rc = state_open(&state, settings->client.state, &error)
			 ?: database_open_readonly(&state, &database, &error);

	rc = rc ?: settings->action(database, settings, &out, &error);
	rc = rc ?: output_file_write(settings->file, &out, &error);
	database_close(database);
	state_close(&state);
	return cli_report_error(rc, &error);
}

#define AT(member) offsetof(struct history_command_settings, member)

/* tem history */

static int read_history(struct database *database, const struct history_command_settings *settings,
			struct buffer *out, struct trumpet_error *error)
{
	const int rc = history_list(database, &settings->filter, settings->client.json, out, error);

	if (!rc && !out->bytes.count && !settings->client.json)
		logger_printf(settings->notes, TRUMPET_LOG_INFO, "no %s match the filter",
			      settings->filter.firings ? "firings" : "incidents");
	return rc;
}

static const struct option_spec filter_options[] = {
	{"firings", 0, NULL, "list firings and reports, in place of incidents", option_set_flag,
	 AT(filter.firings)},
	{"event", 0, "NAME", "only this event, or those made from this template", option_set_string,
	 AT(filter.event)},
	{"prefix", 0, "PREFIX", "only groups with an address in it", option_set_string,
	 AT(filter.prefix)},
	{"host", 0, "HOST", "only those that this host contributed to, or was blind in",
	 option_set_string, AT(filter.host)},
	{"incident", 0, "NUMBER", "only this incident", option_set_string, AT(filter.incident)},
	{"since", 0, "TIME", "from this RFC 3339 time, or this long ago", option_set_string,
	 AT(filter.since)},
	{"until", 0, "TIME", "before this RFC 3339 time, or this long ago", option_set_string,
	 AT(filter.until)},
	{"limit", 'n', "N", "the latest so many (default 100)", option_set_count, AT(filter.limit)},
	{0},
};

const struct cli_command history_command = {
	.name = "history",
	.usage = "[OPTION]...",
	.summary = "List past incidents, firings and reports",
	.example = "tem history --since 2h --prefix 10.0.128.0/24\n"
		   "tem history --firings --event top_talkers --until 2027-01-02T18:30",
	.options = {{filter_options, 0}, {client_options, AT(client)}},
	.settings = &(struct history_command_settings){.action = read_history},
	.run = run_action,
};

/* tem show */

static int read_report(struct database *database, const struct history_command_settings *settings,
		       struct buffer *out, struct trumpet_error *error)
{
	return incident_report_write(database, settings->operand, &settings->report,
				     settings->client.json, out, error);
}

static const struct option_spec show_options[] = {
	{"by", 0, "KEY", "list groups by these keys, as after `per`, in place of flows",
	 option_set_string, AT(report.keys)},
	{"top", 0, "N", "list so many flows (default 10)", option_set_count, AT(report.max_flows)},
	{"from", 0, "TIME", "draw from this far into the recording\n(default: its busiest 10ms)",
	 option_set_duration, AT(report.from_ns)},
	{"to", 0, "TIME", "draw up to there, in longer steps if need be", option_set_duration,
	 AT(report.until_ns)},
	{0},
};

const struct cli_command show_command = {
	.name = "show",
	.usage = "[OPTION]... INCIDENT",
	.summary = "List an incident's top flows, and draw their bytes over time",
	.example = "tem show 17\ntem show 17 --by srcPort,protocol\ntem show 17 --top 3 --from "
		   "40ms --to 80ms",
	.options = {{show_options, 0}, {client_options, AT(client)}},
	.settings = &(struct history_command_settings){.action = read_report},
	.max_operands = 1,
	.operand_hint = "give the number of one incident",
	.run = run_action,
};

/* tem packets */

static int read_packets(struct database *database, const struct history_command_settings *settings,
			struct buffer *out, struct trumpet_error *error)
{
	const struct packet_selection selection = {settings->hosts.items, settings->hosts.count,
						   settings->has_all_copies};
	bool is_partial;
	const int rc = history_write_pcapng(database, settings->operand, &selection, out,
					    &is_partial, error);

	if (!rc && is_partial)
		logger_printf(settings->notes, TRUMPET_LOG_INFO, "the recording is partial");
	return rc;
}

static const struct option_spec packets_options[] = {
	{"host", 0, "HOST", "only the packets that this host saw; may be repeated",
	 option_add_string, AT(hosts)},
	{"all-copies", 0, NULL, "write a packet once for each host that saw it", option_set_flag,
	 AT(has_all_copies)},
	{0},
};

static const struct option_spec file_options[] = {
	{"write", 'w', "FILE", "write this file (default: standard output)", option_set_string,
	 AT(file)},
	{0},
};

const struct cli_command packets_command = {
	.name = "packets",
	.usage = "[OPTION]... INCIDENT",
	.summary = "Save an incident's recorded packet headers as pcapng",
	.details =
		"It has both directions of the incident's flows, and each packet once. Each host\n"
		"is an interface of the capture.",
	.example = "tem packets 17 -w incast.pcapng",
	.options = {{packets_options, 0}, {file_options, 0}, {connection_options, AT(client)}},
	.settings = &(struct history_command_settings){.action = read_packets},
	.max_operands = 1,
	.operand_hint = "give the number of one incident",
	.run = run_action,
};

/* tem sql */

static void send_lines(void *request, const struct buffer *lines)
{
	message_send(((const struct request *)request)->fd, MESSAGE_OUTPUT, lines->bytes.items,
		     lines->bytes.count);
}

static int read_sql(struct database *database, const struct history_command_settings *settings,
		    struct buffer *, struct trumpet_error *error)
{
	return results_print(database, settings->operand,
			     settings->csv	     ? RESULTS_CSV
			     : settings->client.json ? RESULTS_JSON
						     : RESULTS_TABLE,
			     settings->request ? send_lines : NULL, (void *)settings->request,
			     error);
}

static const struct option_spec sql_options[] = {
	{"csv", 0, NULL, "print CSV", option_set_flag, AT(csv)},
	{0},
};

const struct cli_command sql_command = {
	.name = "sql",
	.usage = "[OPTION]... QUERY",
	.summary = "Run a read-only query on the history",
	.details =
		"The tables are incidents, firings, gaps, recordings and vectors. history.md in\n"
		"the manual has their columns.",
	.example = "tem sql 'SELECT event, count(*) FROM incidents GROUP BY event'",
	.options = {{sql_options, 0}, {client_options, AT(client)}},
	.settings = &(struct history_command_settings){.action = read_sql},
	.max_operands = 1,
	.operand_hint = "give one query, in quotes",
	.run = run_action,
};

/* The server's handlers */

int history_handle_list(struct server *server, const struct request *request,
			struct trumpet_error *error)
{
	return serve_action(&history_command, server, request, error);
}

int history_handle_show(struct server *server, const struct request *request,
			struct trumpet_error *error)
{
	return serve_action(&show_command, server, request, error);
}

int history_handle_packets(struct server *server, const struct request *request,
			   struct trumpet_error *error)
{
	return serve_action(&packets_command, server, request, error);
}

int history_handle_sql(struct server *server, const struct request *request,
		       struct trumpet_error *error)
{
	return serve_action(&sql_command, server, request, error);
}
