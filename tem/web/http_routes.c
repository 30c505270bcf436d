#include "web/http_routes.h"

#include <errno.h>

#include "app/export/prometheus.h"
#include "history/incident_report.h"
#include "server/dashboard.h"
#include "server/listing.h"
#include "server/requests.h"
#include "web/command_api.h"

#define JSON_TYPE "application/json"
#define LINES_TYPE "application/x-ndjson"

enum { MAX_LISTED = 1000, BAD_REQUEST = 400, NOT_FOUND = 404, UNAVAILABLE = 503 };

static const char index_html[] = {
#embed "index.html" suffix(, 0)
};
static const char page_css[] = {
#embed "page.css" suffix(, 0)
};
static const char page_js[] = {
#embed "page.js" suffix(, 0)
};
static const char openapi_json[] = {
#embed "openapi.json" suffix(, 0)
};
static const char dygraph_min_js[] = {
#embed TRUMPET_DYGRAPHS suffix(, 0)
};

static bool serve_static_file(struct http_exchange *exchange)
{
	static const struct {
		const char *path, *type, *content;
	} files[] = {
		{"/", "text/html; charset=utf-8", index_html},
		{"/page.css", "text/css", page_css},
		{"/page.js", "text/javascript; charset=utf-8", page_js},
		{"/api/openapi.json", JSON_TYPE, openapi_json},
		{"/dygraph.js", "text/javascript; charset=utf-8", dygraph_min_js},
	};

	for (size_t i = 0; i < ARRAY_SIZE(files); i++) {
		if (strcmp(exchange->path, files[i].path) != 0)
			continue;
		exchange->content_type = files[i].type;
		buffer_puts(&exchange->body, files[i].content);
	}
	return exchange->content_type;
}

static const char *get_parameter(const struct http_exchange *exchange, const char *name)
{
	return http_get_parameter(exchange, name) ?: "";
}

static uint32_t get_limit(const struct http_exchange *exchange)
{
	return (uint32_t)min_u64(strtoul(get_parameter(exchange, "limit"), NULL, 10) ?: MAX_LISTED,
				 MAX_LISTED);
}

static void write_status(struct server *server, struct buffer *out)
{
	const struct history_status history = history_get_status(server->history);

	buffer_puts(out, "{");
	server_lock(server);
	jsonw_put_uint(out, "open_incidents", incidents_get_counts(server->incidents).open);
	jsonw_put_uint(out, "events", server->catalog.entries.count);
	server_unlock(server);
	jsonw_put_bool(out, "history_failing", history.is_failing);
	jsonw_put_uint(out, "history_lost", history.lost_count);
	buffer_puts(out, "}\n");
}

static bool serve_from_memory(struct server *server, struct http_exchange *exchange)
{
	const char *path = exchange->path;
	struct buffer *out = &exchange->body;

	if (!strcmp(path, "/metrics"))
		routes_put_metrics(server, out);
	else if (!strcmp(path, "/api/status"))
		write_status(server, out);
	else if (!strcmp(path, "/api/open"))
		dashboard_put_incidents(server, true, get_limit(exchange), out);
	else if (!strcmp(path, "/api/hosts"))
		listing_put_hosts(server, true, out);
	else if (!strcmp(path, "/api/events"))
		listing_put_events(server, true, get_parameter(exchange, "match"),
				   get_limit(exchange), out);
	else
		return false;
	exchange->content_type = !strcmp(path, "/metrics")	? PROMETHEUS_CONTENT_TYPE
				 : !strcmp(path, "/api/status") ? JSON_TYPE
								: LINES_TYPE;
	return true;
}

static int serve_from_history(struct server *server, struct database *database,
			      struct http_exchange *exchange, struct trumpet_error *error)
{
	const struct history_filter filter = {http_get_parameter(exchange, "incident"),
					      http_get_parameter(exchange, "event"),
					      http_get_parameter(exchange, "prefix"),
					      http_get_parameter(exchange, "host"),
					      http_get_parameter(exchange, "since"),
					      http_get_parameter(exchange, "until"),
					      get_limit(exchange),
					      !strcmp(exchange->path, "/api/firings")};
	const char *path = exchange->path;
	struct buffer *out = &exchange->body;
	bool is_partial;

	exchange->content_type = LINES_TYPE;
	if (filter.firings || !strcmp(path, "/api/incidents"))
		return history_list(database, &filter, true, out, error);
	exchange->content_type = JSON_TYPE;
	if (!strcmp(path, "/api/trend"))
		return dashboard_put_trend(server, database, get_parameter(exchange, "event"), out,
					   error);
	if (!strcmp(path, "/api/show"))
		return incident_report_write(database, get_parameter(exchange, "incident"),
					     &(struct incident_report_options){
						     .keys = http_get_parameter(exchange, "by")},
					     true, out, error);
	exchange->content_type = "application/x-pcapng";
	if (!strcmp(path, "/api/packets"))
		return history_write_pcapng(database, get_parameter(exchange, "incident"),
					    &(struct packet_selection){0}, out, &is_partial, error);
	return error_set(error, ENOENT, "unknown path %s", path);
}

void routes_handle_request(void *user, struct http_exchange *exchange)
{
	struct server *server = user;
	struct database *database = NULL;
	struct trumpet_error error;

	if (exchange->is_post)
		return command_api_handle_request(exchange);
	if (serve_static_file(exchange) || serve_from_memory(server, exchange) ||
	    strncmp(exchange->path, "/api/", strlen("/api/")) != 0)
		return;

	const int rc = requests_open_history(server, exchange->socket, &database, &error)
			       ?: serve_from_history(server, database, exchange, &error);

	if (rc)
		http_set_error(exchange,
			       rc == -EINVAL   ? BAD_REQUEST
			       : rc == -ENOENT ? NOT_FOUND
					       : UNAVAILABLE,
			       error.message);
	requests_close_history(database);
}
