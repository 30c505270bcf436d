#include "server/query_requests.h"

#include <errno.h>
#include <sodium.h>

#include "app/run/tuning.h"
#include "host/recording_jobs.h"
#include "language/literal.h"
#include "language/query.h"
#include "protocol/messages.h"
#include "server/live_query.h"

enum { DURATION_ARGUMENT, TEXT_ARGUMENT };
enum { MAX_CAPTURE_PACKETS = 2000000 };

constexpr uint64_t DEFAULT_TUNE_NS = 60 * NS_PER_S;
constexpr uint64_t DEFAULT_CAPTURE_NS = 5 * NS_PER_S;
constexpr uint64_t MAX_DURATION_NS = NS_PER_S * 3600 * 24 * 30;

/* The state of one request, and the `user` of its query's callbacks. */
struct query_reply {
	struct subscriber client;
	struct live_query_options options;
	const char *activity; /* for the first note, such as "measuring" */
	struct tuning *tuning;
	uint64_t packet_count; /* of a capture */
	bool has_lost_lines;
};

/* Leaves `duration_ns` unchanged if the request gives none. */
static int parse_duration(const struct request *request, uint64_t *duration_ns,
			  struct trumpet_error *error)
{
	const char *text = request->arguments[DURATION_ARGUMENT];
	int rc = *text ? literal_parse_duration(text, duration_ns, error) : 0;

	if (!rc && *text && (!*duration_ns || *duration_ns > MAX_DURATION_NS))
		rc = error_set(error, EINVAL, "'%s' must be above 0 and at most 30d", text);
	return error_add_context(error, rc, "--for");
}

static struct logger get_notes(struct query_reply *reply)
{
	return (struct logger){subscriber_log, &reply->client};
}

static void on_started(void *user, uint32_t host_count)
{
	struct query_reply *reply = user;
	const uint64_t duration_ns = reply->options.duration_ns;

	logger_printf(get_notes(reply), TRUMPET_LOG_INFO, "%s on %u host%s%s%s%s", reply->activity,
		      host_count, PLURAL_SUFFIX(host_count),
		      duration_ns ? " for " : "; stop with Ctrl-C",
		      duration_ns ? DURATION_TEXT(duration_ns) : "",
		      host_count ? "" : "; see `tem hosts`");
}

static void flush_client(void *user)
{
	subscriber_flush(&((struct query_reply *)user)->client);
}

/* Completes `reply->options`, and runs the query. */
static int run_query(struct server *server, const struct request *request,
		     struct query_reply *reply, struct trumpet_error *error)
{
	const struct subscriber_options client = {
		.fd = request->fd, .is_client = true, .json = request->json};
	int rc = parse_duration(request, &reply->options.duration_ns, error)
			 ?: subscriber_open(&reply->client, &client, error);

	if (rc)
		return rc;
	inventory_sources_check_event(server, reply->options.event, get_notes(reply));
	reply->client.writer.style = request->json ? OUTPUT_JSON : OUTPUT_TABLE;
	output_declare_event(&reply->client.writer, reply->options.event);
	reply->options.client_fd = request->fd;
	reply->options.on_started = on_started;
	reply->options.on_evaluated = flush_client;
	reply->options.user = reply;
	rc = live_query_run(server, &reply->options, error);
	flush_client(reply);
	subscriber_close(&reply->client);
	return rc;
}

/* tem query */

static void on_row(void *user, const struct trumpet_firing *firing)
{
	output_write_firing(&((struct query_reply *)user)->client.writer, firing);
}

int query_requests_handle_query(struct server *server, const struct request *request,
				struct trumpet_error *error)
{
	struct query_reply reply = {.options.on_firing = on_row, .activity = "querying"};
	int rc = query_parse_clauses(request->arguments[TEXT_ARGUMENT],
				     (struct event_parse_options){0}, &reply.options.event, error);

	if (rc)
		return rc;
	rc = run_query(server, request, &reply, error);
	event_unref(reply.options.event);
	return rc;
}

/* tem tune */

static void on_sample(void *user, const struct trumpet_firing *firing)
{
	tuning_add_firing(((struct query_reply *)user)->tuning, firing);
}

static int create_tuning(struct server *server, const char *name, struct tuning **tuning,
			 struct trumpet_error *error)
{
	server_lock(server);
	const struct event_def *event = event_map_find_event(&server->catalog.entries, name);
	event = event ? event_ref(event) : NULL;
	server_unlock(server);
	if (!event)
		return error_set(error, ENOENT, "there is no event `%s`; see `tem list`", name);

	const int rc = tuning_new(event, tuning, error);

	event_unref(event);
	return rc;
}

int query_requests_handle_tune(struct server *server, const struct request *request,
			       struct trumpet_error *error)
{
	struct query_reply reply = {.options = {.duration_ns = DEFAULT_TUNE_NS,
						.skips_first_window = true,
						.on_firing = on_sample},
				    .activity = "measuring every group"};
	int rc = create_tuning(server, request->arguments[TEXT_ARGUMENT], &reply.tuning, error);

	if (rc)
		return rc;
	reply.options.event = tuning_get_report_event(reply.tuning);
	rc = run_query(server, request, &reply, error);
	if (!rc)
		tuning_write_report(reply.tuning, request->json, request->output);
	tuning_free(reply.tuning);
	return rc;
}

/* tem capture */

static void put_capture_line(struct query_reply *reply, const char *host, unsigned flags,
			     const uint8_t *vectors, size_t size)
{
	struct buffer *out = &reply->client.writer.pending;
	const size_t capacity = sodium_base64_encoded_len(size, sodium_base64_VARIANT_ORIGINAL);

	/* After a line that a slow client lost, no host's packets are known to be complete. */
	buffer_printf(out, "%s %u ", host, flags | (reply->has_lost_lines ? CAPTURE_PARTIAL : 0));

	char *text = size ? buffer_reserve(out, capacity) : NULL;

	if (text)
		out->bytes.count += strlen(sodium_bin2base64(text, capacity, vectors, size,
							     sodium_base64_VARIANT_ORIGINAL));
	buffer_puts(out, "\n");
	reply->has_lost_lines |= subscriber_flush(&reply->client) != 0;
}

static bool on_packets(void *user, const char *host, unsigned flags, uint64_t packet_count,
		       const uint8_t *vectors, size_t size)
{
	struct query_reply *reply = user;

	if (reply->packet_count >= MAX_CAPTURE_PACKETS)
		return false;
	put_capture_line(reply, host, flags, vectors, size);
	reply->packet_count += packet_count;
	if (reply->packet_count < MAX_CAPTURE_PACKETS)
		return true;
	logger_printf(get_notes(reply), TRUMPET_LOG_INFO,
		      "warning: the capture stopped at its limit of %s packets; narrow the filter",
		      COUNT_TEXT(MAX_CAPTURE_PACKETS));
	return false;
}

/* The capture's event counts its packets, so its windows show which hosts missed some. */
static void on_capture_window(void *user, const struct trumpet_firing *firing)
{
	for (uint32_t i = 0; firing->partial && i < firing->missing_host_count; i++)
		put_capture_line(user, firing->missing_hosts[i], CAPTURE_PARTIAL, NULL, 0);
}

int query_requests_handle_capture(struct server *server, const struct request *request,
				  struct trumpet_error *error)
{
	struct query_reply reply = {.options = {.duration_ns = DEFAULT_CAPTURE_NS,
						.skips_first_window = true,
						.on_firing = on_capture_window,
						.on_packets = on_packets},
				    .activity = "capturing"};
	int rc = query_parse_capture(request->arguments[TEXT_ARGUMENT],
				     (struct event_parse_options){0}, &reply.options.event, error);

	if (rc)
		return rc;
	rc = recording_check_capture(reply.options.event, error)
		     ?: run_query(server, request, &reply, error);
	event_unref(reply.options.event);
	return rc;
}
