#include "commands/remote.h"

#include <curl/curl.h>
#include <errno.h>
#include <netdb.h>
#include <unistd.h>

#include "app/cli/reload.h"
#include "app/export/http_access.h"
#include "util/clock.h"
#include "web/api_json.h"

enum {
	CONNECT_TIMEOUT_S = 10,
	IDLE_TIMEOUT_S = 4 * API_HEARTBEAT_S,
	MAX_LINE_BYTES = 256 << 20,
	MAX_ERROR_BYTES = 300,
	MAX_ATTEMPTS = 10,
	STATUS_UNAUTHORIZED = 401,
	STATUS_FORBIDDEN = 403,
	STATUS_TOO_MANY_REQUESTS = 429,
};

struct transfer {
	const struct remote_settings *settings;
	CURL *curl;
	CURLU *url;
	struct curl_slist *headers;
	struct buffer request_body, line, message;
	uint64_t last_activity_ns;
	curl_off_t sent_size;
	bool has_ended, is_invalid;
	char curl_error[CURL_ERROR_SIZE];
};

/* Responses */

static bool is_api_response(const struct transfer *transfer)
{
	const char *type = NULL;

	curl_easy_getinfo(transfer->curl, CURLINFO_CONTENT_TYPE, &type);
	return type && strncmp(type, API_RESPONSE_TYPE, strlen(API_RESPONSE_TYPE)) == 0;
}

static void handle_line(struct transfer *transfer)
{
	const struct remote_settings *settings = transfer->settings;
	enum message_kind kind;

	transfer->is_invalid = !api_decode_message(
		transfer->line.bytes.items, transfer->line.bytes.count, &kind, &transfer->message);
	if (!transfer->is_invalid && kind != MESSAGE_KINDS)
		transfer->has_ended =
			!settings->on_message(settings->user, kind, buffer_cstr(&transfer->message),
					      transfer->message.bytes.count);
	buffer_clear(&transfer->line);
}

/* Any other response, such as a proxy's, leaves its first line in `line` for the error message. */
static size_t on_response_data(char *bytes, size_t, size_t size, void *user)
{
	struct transfer *transfer = user;

	for (const char *next = bytes, *end = bytes + size; next < end;) {
		const char *newline = memchr(next, '\n', (size_t)(end - next));

		buffer_append(&transfer->line, next, (size_t)((newline ?: end) - next));
		next = newline ? newline + 1 : end;
		transfer->is_invalid = transfer->line.failed || !is_api_response(transfer) ||
				       transfer->line.bytes.count > MAX_LINE_BYTES;
		if (newline && !transfer->is_invalid)
			handle_line(transfer);
		if (transfer->has_ended || transfer->is_invalid)
			return 0;
	}
	/* The time that standard output blocked does not count against the server. */
	transfer->last_activity_ns = clock_get_ns(CLOCK_MONOTONIC);
	return size;
}

static int on_progress(void *user, curl_off_t, curl_off_t, curl_off_t, curl_off_t sent_size)
{
	struct transfer *transfer = user;
	const uint64_t now_ns = clock_get_ns(CLOCK_MONOTONIC);

	if (sent_size != transfer->sent_size)
		transfer->last_activity_ns = now_ns;
	transfer->sent_size = sent_size;
	return *transfer->settings->is_aborted ||
	       now_ns - transfer->last_activity_ns > IDLE_TIMEOUT_S * NS_PER_S;
}

static int on_socket_opened(void *user, curl_socket_t fd, curlsocktype)
{
	*((struct transfer *)user)->settings->socket = fd;
	return CURL_SOCKOPT_OK;
}

static int describe_failure(struct transfer *transfer, CURLcode result, long status,
			    struct trumpet_error *error)
{
	const char *url = transfer->settings->url;

	if (status == STATUS_UNAUTHORIZED)
		return error_set(error, EACCES, "%s %s", url,
				 transfer->settings->token_file
					 ? "refuses the token"
					 : "needs a token; give --token-file or $TEM_TOKEN_FILE");
	if (status && !is_api_response(transfer))
		return error_set(error, status == STATUS_FORBIDDEN ? EACCES : EIO,
				 "%s answered with HTTP status %ld: %.*s", url, status,
				 MAX_ERROR_BYTES, buffer_cstr(&transfer->line));
	if (transfer->is_invalid)
		return error_set(error, EIO, "%s sent an invalid response", url);
	if (result == CURLE_ABORTED_BY_CALLBACK)
		return error_set(error, EIO, "%s has sent nothing for %d s", url, IDLE_TIMEOUT_S);
	if (status)
		return error_set(error, EIO, "%s closed the connection before the command ended",
				 url);
	if (result == CURLE_PEER_FAILED_VERIFICATION)
		return error_set(error, EIO, "cannot verify %s: %s; see --ca-file", url,
				 transfer->curl_error);
	return error_set(error, EIO, "cannot reach %s: %s", url, curl_easy_strerror(result));
}

/* Requests */

static bool is_loopback_host(const char *host)
{
	struct endpoint_name name;
	struct endpoint endpoint;

	return strcasecmp(host, "localhost") == 0 ||
	       (!endpoint_split(host, "", 1, &name, NULL) &&
		!endpoint_resolve(&name, AI_NUMERICHOST, &endpoint, NULL) &&
		endpoint_is_loopback(&endpoint));
}

/* The URL may have a path, under which a proxy serves the controller. */
static int set_url(struct transfer *transfer, const char *command, struct trumpet_error *error)
{
	const char *url = transfer->settings->url;
	SCOPED_BUFFER full_url = {0};
	char *host = NULL;
	size_t size = strlen(url);
	const bool is_plain = strncasecmp(url, "http://", strlen("http://")) == 0;

	while (size && url[size - 1] == '/')
		size--;
	buffer_printf(&full_url, "%.*s" API_COMMAND_PREFIX "%s", (int)size, url, command);
	if ((!is_plain && strncasecmp(url, "https://", strlen("https://")) != 0) ||
	    strpbrk(url, "?#@") ||
	    curl_url_set(transfer->url, CURLUPART_URL, buffer_cstr(&full_url), 0) ||
	    curl_url_get(transfer->url, CURLUPART_HOST, &host, 0))
		return error_set(error, EINVAL,
				 "--server must be a URL such as https://tem.example:7475, with no "
				 "user name or query");

	const bool is_loopback = is_loopback_host(host);

	curl_free(host);
	if (is_plain && !is_loopback && transfer->settings->token_file)
		return error_set(error, EINVAL, "%s would get the token unencrypted; use https://",
				 url);
	if (is_loopback)
		curl_easy_setopt(transfer->curl, CURLOPT_PROXY, "");
	curl_easy_setopt(transfer->curl, CURLOPT_CURLU, transfer->url);
	return 0;
}

/* The file is read for each request, so that a long `tem watch` follows it. A pipe is read once. */
static int set_token(CURL *curl, const char *path, struct trumpet_error *error)
{
	static struct buffer token;
	int rc = 0;

	if (!token.bytes.count || reload_can_reread(path))
		rc = http_token_read(path, &token, error);
	if (rc)
		return error_add_context(error, rc, "--token-file");
	curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
	curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, buffer_cstr(&token));
	return 0;
}

static int prepare_transfer(struct transfer *transfer, const struct message_request *request,
			    struct trumpet_error *error)
{
	const struct remote_settings *settings = transfer->settings;
	CURL *curl = transfer->curl;

	api_encode_request(&transfer->request_body, request);
	if (!curl || !transfer->url || !transfer->headers || transfer->request_body.failed)
		return error_no_memory(error);
	if (settings->ca_file && access(settings->ca_file, R_OK))
		return error_set(error, EIO, "--ca-file: cannot read %s: %m", settings->ca_file);
	if (settings->ca_file) {
		curl_easy_setopt(curl, CURLOPT_CAINFO, settings->ca_file);
		curl_easy_setopt(curl, CURLOPT_CAPATH, NULL);
	}
	curl_easy_setopt(curl, CURLOPT_HTTPHEADER, transfer->headers);
	curl_easy_setopt(curl, CURLOPT_POSTFIELDS, transfer->request_body.bytes.items);
	curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE,
			 (curl_off_t)transfer->request_body.bytes.count);
	curl_easy_setopt(curl, CURLOPT_USERAGENT, "trumpet/" TRUMPET_VERSION);
	curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
	curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_TIMEOUT_S);
	curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, transfer->curl_error);
	curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_response_data);
	curl_easy_setopt(curl, CURLOPT_WRITEDATA, transfer);
	curl_easy_setopt(curl, CURLOPT_SOCKOPTFUNCTION, on_socket_opened);
	curl_easy_setopt(curl, CURLOPT_SOCKOPTDATA, transfer);
	curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
	curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_progress);
	curl_easy_setopt(curl, CURLOPT_XFERINFODATA, transfer);
	return set_url(transfer, request->command, error)
		       ?: settings->token_file ? set_token(curl, settings->token_file, error)
					       : 0;
}

/* Only a request that the server refused for its rate is repeated, since that one has not run. */
static int perform_transfer(struct transfer *transfer, struct trumpet_error *error)
{
	for (int attempt = 1;; attempt++) {
		long status = 0;

		buffer_clear(&transfer->line);
		transfer->is_invalid = false;
		transfer->last_activity_ns = clock_get_ns(CLOCK_MONOTONIC);

		const CURLcode result = curl_easy_perform(transfer->curl);

		if (transfer->has_ended)
			return 0;
		curl_easy_getinfo(transfer->curl, CURLINFO_RESPONSE_CODE, &status);
		if (status != STATUS_TOO_MANY_REQUESTS || attempt == MAX_ATTEMPTS)
			return describe_failure(transfer, result, status, error);
		sleep(1);
	}
}

int remote_exchange(const struct remote_settings *settings, const struct message_request *request,
		    struct trumpet_error *error)
{
	struct transfer transfer = {
		settings, curl_easy_init(), curl_url(),
		.headers = curl_slist_append(NULL, "Content-Type: application/json")};
	const int rc =
		prepare_transfer(&transfer, request, error) ?: perform_transfer(&transfer, error);

	*settings->socket = -1;
	curl_easy_cleanup(transfer.curl);
	curl_url_cleanup(transfer.url);
	curl_slist_free_all(transfer.headers);
	buffer_free(&transfer.request_body);
	buffer_free(&transfer.line);
	buffer_free(&transfer.message);
	return rc;
}
