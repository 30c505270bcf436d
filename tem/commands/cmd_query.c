/* The commands that run a temporary event on the fleet. server/query_requests.h has the replies. */
#include "commands/commands.h"

#include <errno.h>
#include <sodium.h>
#include <unistd.h>

#include "commands/client.h"
#include "commands/output_file.h"
#include "incident/recording_pcapng.h"
#include "incident/recording_select.h"
#include "language/query.h"
#include "protocol/messages.h"

struct query_settings {
	struct client_settings client;
	const char *duration, *file;
	bool has_all_copies;
};

#define AT(member) offsetof(struct query_settings, member)

typedef int query_parser(const char *text, struct event_parse_options options,
			 const struct event_def **event, struct trumpet_error *error);

/*
 * Joins the operands, so that simple clauses need no quotes, and appends their canonical text. This
 * prints the warnings and reads each file(), which the controller does not.
 */
static int resolve_operands(const struct cli_operands *operands, query_parser *parse,
			    struct buffer *text, struct trumpet_error *error)
{
	const struct event_parse_options options = {.logger.on_log = cli_log, .reads_files = true};
	SCOPED_BUFFER joined = {0};
	const struct event_def *event = NULL;

	for (int i = 0; i < operands->count; i++)
		buffer_printf(&joined, "%s%s", i ? " " : "", operands->items[i]);

	const int rc = joined.failed ? error_no_memory(error)
				     : parse(buffer_cstr(&joined), options, &event, error);

	if (rc)
		return rc;
	buffer_puts(text, query_get_text(event));
	event_unref(event);
	return text->failed ? error_no_memory(error) : 0;
}

/* `output` is NULL for standard output. */
static int send_request(const struct query_settings *settings, const char *text,
			struct buffer *output)
{
	const char *const arguments[] = {settings->duration ?: "", text};

	return client_run(
		&settings->client,
		&(struct client_request){.arguments = arguments,
					 .count = ARRAY_SIZE(arguments),
					 .is_streaming = true,
					 .awaits_last_output = cli_current_command == &tune_command,
					 .output = output});
}

static int run_query(void *settings, const struct cli_operands *operands)
{
	struct trumpet_error error;
	SCOPED_BUFFER text = {0};

	return cli_report_error(resolve_operands(operands, query_parse_clauses, &text, &error),
				&error)
		       ?: send_request(settings, buffer_cstr(&text), NULL);
}

static const struct option_spec query_options[] = {
	{"for", 0, "TIME", "stop after this long (default: at Ctrl-C)", option_set_string,
	 AT(duration)},
	{0},
};

const struct cli_command query_command = {
	.name = "query",
	.usage = "[OPTION]... CLAUSES",
	.summary = "Run an unnamed event on the hosts, and print its rows as windows close",
	.details = "The clauses are those of an event, without actions. The query ends with the\n"
		   "command, and opens no incident. Its first window is partial.",
	.example = "tem query 'show rate(volume) per srcIP every 1s top 5 by rate(volume)'\n"
		   "tem query 'when count(is_lost) > 0 per 5tuple every 1s' --for 10s --json",
	.options = {{query_options, 0}, {client_options, AT(client)}},
	.settings = &(struct query_settings){},
	.max_operands = INT_MAX,
	.operand_hint = "give the clauses of an event, in quotes",
	.run = run_query,
};

static int run_tune(void *settings, const struct cli_operands *operands)
{
	return send_request(settings, operands->items[0], NULL);
}

static const struct option_spec tune_options[] = {
	{"for", 0, "TIME", "measure for this long (default 1min)", option_set_string, AT(duration)},
	{0},
};

const struct cli_command tune_command = {
	.name = "tune",
	.usage = "[OPTION]... EVENT",
	.summary = "Show an event's values, and how often each threshold would fire",
	.details = "Meanwhile the hosts send every group of the event, also those below its\n"
		   "threshold. The event itself runs unchanged. Ctrl-C shows the result so far.",
	.example = "tem tune heavy_flow --for 5min",
	.options = {{tune_options, 0}, {client_options, AT(client)}},
	.settings = &(struct query_settings){},
	.max_operands = 1,
	.operand_hint = "name one event",
	.run = run_tune,
};

/* tem capture */

struct captured_host {
	const char *name;
	unsigned flags; /* the union of its lines' */
};

struct fleet_capture {
	struct recording recording;
	VECTOR(struct captured_host) hosts;
};

static bool add_host_flags(struct fleet_capture *capture, const char *name, unsigned flags)
{
	VECTOR_FOR_EACH (host, &capture->hosts) {
		if (strcmp(host->name, name) != 0)
			continue;
		host->flags |= flags;
		return true;
	}
	return VECTOR_PUSH(&capture->hosts, (struct captured_host){name, flags});
}

/* Modifies `line`, to which `capture` then points. Returns 0, -EINVAL or -ENOMEM. */
static int decode_line(struct fleet_capture *capture, char *line)
{
	const char *host = strsep(&line, " "), *flags = strsep(&line, " ");

	if (!line)
		return -EINVAL;

	const size_t length = strlen(line);
	uint8_t *vectors = malloc(length + 1);
	size_t size;
	int rc = vectors && add_host_flags(capture, host, strtoul(flags, NULL, 10)) ? 0 : -ENOMEM;

	if (!rc)
		rc = sodium_base642bin(vectors, length, line, length, NULL, &size, NULL,
				       sodium_base64_VARIANT_ORIGINAL)
			     ? -EINVAL
			     : recording_decode(&capture->recording, host, vectors, size);
	free(vectors);
	return rc;
}

static int decode_reply(struct fleet_capture *capture, struct buffer *reply,
			struct trumpet_error *error)
{
	char *rest = *buffer_cstr(reply) ? reply->bytes.items : NULL;
	int rc = reply->failed ? -ENOMEM : 0;

	for (char *line; !rc && (line = strsep(&rest, "\n"));)
		rc = *line ? decode_line(capture, line) : 0;
	return rc ? error_set(error, EIO, "cannot decode the hosts' packets: %s", strerror(-rc))
		  : 0;
}

static void print_summary(const struct fleet_capture *capture)
{
	SCOPED_BUFFER names = {0};

	VECTOR_FOR_EACH (host, &capture->hosts)
		if (host->flags != CAPTURE_LAST)
			buffer_printf(&names, "%s%s", names.bytes.count ? ", " : "", host->name);
	cli_print_message("captured %s packet%s%s%s", COUNT_TEXT(capture->recording.packet_count),
			  PLURAL_SUFFIX(capture->recording.packet_count),
			  names.bytes.count ? "; the capture is partial or ended early on " : "",
			  buffer_cstr(&names));
}

static int write_capture(const struct query_settings *settings, const char *filter,
			 struct buffer *reply, struct trumpet_error *error)
{
	const struct packet_selection selection = {.has_all_copies = settings->has_all_copies};
	struct fleet_capture capture = {0};
	SCOPED_BUFFER pcapng = {0};
	int rc = decode_reply(&capture, reply, error);

	if (!rc && !capture.hosts.count)
		rc = error_set(error, ENOENT, "no host captured packets; see `tem hosts`");
	if (!rc && !recording_select(&capture.recording, &selection))
		rc = error_no_memory(error);
	if (!rc) {
		recording_to_pcapng(&pcapng, &capture.recording, *filter ? filter : NULL);
		rc = output_file_write(settings->file, &pcapng, error);
	}
	if (!rc)
		print_summary(&capture);
	recording_free(&capture.recording);
	VECTOR_FREE(&capture.hosts);
	return rc;
}

static int run_capture(void *user, const struct cli_operands *operands)
{
	const struct query_settings *settings = user;
	SCOPED_BUFFER filter = {0}, reply = {0};
	struct trumpet_error error;

	if (!settings->file && isatty(STDOUT_FILENO))
		return cli_usage_error("name a file with -w");

	const int rc = resolve_operands(operands, query_parse_capture, &filter, &error)
			       ?: output_file_check(settings->file, &error);

	if (rc)
		return cli_report_error(rc, &error);

	/* Packets that arrived before a failure are still written. */
	const int status = send_request(settings, buffer_cstr(&filter), &reply);

	if (status && !reply.bytes.count)
		return status;
	return cli_report_error(write_capture(settings, buffer_cstr(&filter), &reply, &error),
				&error)
		       ?: status;
}

static const struct option_spec capture_options[] = {
	{"for", 0, "TIME", "capture for this long (default 5s)", option_set_string, AT(duration)},
	{"write", 'w', "FILE", "write this file (default: standard output)", option_set_string,
	 AT(file)},
	{"all-copies", 0, NULL, "write a packet once for each host that saw it", option_set_flag,
	 AT(has_all_copies)},
	{0},
};

const struct cli_command capture_command = {
	.name = "capture",
	.usage = "[OPTION]... [FILTER]",
	.summary = "Collect packet headers from the hosts, as pcapng",
	.details = "The filter is what follows `where` in an event. No payload is captured. Each\n"
		   "host is an interface of the capture. Ctrl-C writes the packets so far.",
	.example = "tem capture 'ip = 10.0.128.7 and port = 443' --for 5s -w checkout.pcapng",
	.options = {{capture_options, 0}, {client_options, AT(client)}},
	.settings = &(struct query_settings){},
	.max_operands = INT_MAX,
	.run = run_capture,
};
