#include "app/export/http.h"

#include <errno.h>
#include <microhttpd.h>
#include <stdio.h>
#include <unistd.h>

#include "app/cli/reload.h"
#include "app/export/http_access.h"
#include "app/export/http_certificate.h"
#include "util/hash.h"
#include "util/thread.h"

#define TLS_PRIORITIES "NORMAL:-VERS-ALL:+VERS-TLS1.3:+VERS-TLS1.2"

enum {
	IDLE_TIMEOUT_S = 30,
	RESPONSE_TIMEOUT_S = 600, /* for a handler, and then for a client that does not read */
	MAX_CONNECTIONS = 256,
	MAX_CONNECTIONS_PER_ADDRESS = 128,
	CONNECTION_BUFFER_BYTES = 64 << 10, /* half of it is the limit for headers */
	MAX_READ_ONLY_BODY_MIB = 4,
	MAX_ADMIN_BODY_MIB = 128,
	DEFAULT_RATE_LIMIT = 100,
};

#define AT(member) offsetof(struct http_settings, member)
const struct option_spec http_options[] = {
	{"http", 0, "ADDR:PORT", "serve HTTP there; a port alone is on loopback", option_set_string,
	 AT(address)},
	{"http-token", 0, "FILE", "demand the read-only token in this file; needed off loopback",
	 option_set_string, AT(token_file)},
	{"http-name", 0, "NAME", "also answer under this DNS name; may be repeated",
	 option_add_string, AT(names)},
	{"http-rate", 0, "N", "the most requests a second of one client (default 100)",
	 option_set_count, AT(rate_limit)},
	{"tls-cert", 0, "FILE", "serve HTTPS, with this PEM certificate chain", option_set_string,
	 AT(certificate_file)},
	{"tls-key", 0, "FILE", "the certificate's PEM private key", option_set_string,
	 AT(private_key_file)},
	{"max-series", 0, "N", "the most values of events in /metrics (default 10000)",
	 option_set_count, AT(series_limit)},
	{0},
};

struct http_credentials {
	http_token_list tokens;
	struct http_certificate *certificate; /* NULL without TLS */
};

static struct {
	const struct http_settings *settings;
	http_handler *handler;
	void *user;
	int listener;
	bool is_loopback;
	struct MHD_Daemon *daemon;
	struct rate_limiter rate_limiter;
	char url[sizeof("https://") + ENDPOINT_TEXT_BYTES];

	pthread_mutex_t lock; /* guards the members below */
	struct http_credentials credentials;
} server = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* Responses */

const char *http_get_parameter(const struct http_exchange *exchange, const char *name)
{
	return MHD_lookup_connection_value(exchange->connection, MHD_GET_ARGUMENT_KIND, name);
}

static const char *get_header(const struct http_exchange *exchange, const char *name)
{
	return MHD_lookup_connection_value(exchange->connection, MHD_HEADER_KIND, name);
}

void http_set_error(struct http_exchange *exchange, int status, const char *message)
{
	exchange->status = status;
	exchange->content_type = "text/plain; charset=utf-8";
	buffer_free(&exchange->body);
	buffer_printf(&exchange->body, "%s\n", message);
}

/* A request from its headers until its response has been sent. */
struct http_request {
	struct http_exchange exchange;
	size_t sent_size; /* of exchange.body, in a stream */
	bool has_stream_ended;
};

static bool is_still_authorized(const struct http_exchange *exchange)
{
	LOCK_GUARD(&server.lock);

	return http_tokens_contain(&server.credentials.tokens, &exchange->identity);
}

static ssize_t on_stream_read(void *user, uint64_t, char *bytes, size_t capacity)
{
	struct http_request *request = user;
	struct http_exchange *exchange = &request->exchange;
	struct buffer *body = &exchange->body;

	while (request->sent_size == body->bytes.count) {
		if (request->has_stream_ended)
			return MHD_CONTENT_READER_END_OF_STREAM;
		buffer_clear(body);
		request->sent_size = 0;
		request->has_stream_ended = !exchange->stream.read(exchange->stream.user, body);
		if (body->failed || !is_still_authorized(exchange))
			return MHD_CONTENT_READER_END_WITH_ERROR;
	}

	const size_t size = min_u64(body->bytes.count - request->sent_size, capacity);

	memcpy(bytes, body->bytes.items + request->sent_size, size);
	request->sent_size += size;
	return (ssize_t)size;
}

static void add_headers(struct MHD_Response *response, const struct http_exchange *exchange)
{
	MHD_add_response_header(response, "Content-Type", exchange->content_type);
	MHD_add_response_header(response, "Cache-Control", "no-store");
	MHD_add_response_header(response, "X-Content-Type-Options", "nosniff");
	MHD_add_response_header(response, "Cross-Origin-Resource-Policy", "same-origin");
	MHD_add_response_header(response, "Content-Security-Policy",
				"default-src 'self'; base-uri 'none'; frame-ancestors 'none'");
	if (exchange->status == MHD_HTTP_UNAUTHORIZED)
		MHD_add_response_header(response, "WWW-Authenticate", "Basic realm=\"Trumpet\"");
	if (exchange->status == MHD_HTTP_TOO_MANY_REQUESTS)
		MHD_add_response_header(response, "Retry-After", "1");
	/* Otherwise nginx, as a proxy, holds a stream back until its buffer is full. */
	if (exchange->stream.read)
		MHD_add_response_header(response, "X-Accel-Buffering", "no");
}

static enum MHD_Result send_response(struct http_request *request)
{
	struct http_exchange *exchange = &request->exchange;

	if (exchange->body.failed) {
		http_set_error(exchange, MHD_HTTP_INTERNAL_SERVER_ERROR, "out of memory");
		request->has_stream_ended = true;
	}
	if (!exchange->content_type)
		http_set_error(exchange, MHD_HTTP_NOT_FOUND, "there is nothing at this address");

	struct MHD_Response *response =
		exchange->stream.read
			? MHD_create_response_from_callback(MHD_SIZE_UNKNOWN,
							    CONNECTION_BUFFER_BYTES, on_stream_read,
							    request, NULL)
			: MHD_create_response_from_buffer(exchange->body.bytes.count,
							  exchange->body.bytes.items,
							  MHD_RESPMEM_PERSISTENT);

	if (!response)
		return MHD_NO;
	add_headers(response, exchange);

	const enum MHD_Result result =
		MHD_queue_response(exchange->connection, exchange->status, response);

	MHD_destroy_response(response);
	return result;
}

/* Requests */

static size_t get_body_limit(const struct http_exchange *exchange)
{
	if (!exchange->is_post)
		return 0;
	return (size_t)(exchange->identity.is_admin ? MAX_ADMIN_BODY_MIB : MAX_READ_ONLY_BODY_MIB)
	       << 20;
}

static bool authenticate_client(struct http_exchange *exchange)
{
	LOCK_GUARD(&server.lock);

	return http_authenticate(&server.credentials.tokens, get_header(exchange, "Authorization"),
				 &exchange->identity);
}

/* A client is an address and a token. /metrics has its own limit, which the API cannot use up. */
static bool is_within_rate(const struct http_exchange *exchange)
{
	const char *address = exchange->client_address;
	const uint64_t address_hash = hash_bytes(address, strrchr(address, ':') - address);
	const uint64_t hash = hash_pair(address_hash + !strcmp(exchange->path, "/metrics"),
					hash_string(exchange->identity.name));

	return rate_limiter_admit(&server.rate_limiter, hash,
				  server.settings->rate_limit ?: DEFAULT_RATE_LIMIT,
				  clock_get_ns(CLOCK_MONOTONIC));
}

static bool has_prefix(const char *text, const char *prefix)
{
	return text && prefix && strncasecmp(text, prefix, strlen(prefix)) == 0;
}

/* Sets an error response unless the headers are acceptable, before any of the body is read. */
static void check_headers(struct http_exchange *exchange, const char *method)
{
	const bool is_authenticated = authenticate_client(exchange);
	const bool is_post_path = has_prefix(exchange->path, server.settings->post_prefix);

	exchange->is_post = !strcmp(method, "POST");
	if (!is_within_rate(exchange))
		http_set_error(exchange, MHD_HTTP_TOO_MANY_REQUESTS,
			       "this client exceeds the server's --http-rate; try again in 1 s");
	else if (!http_is_known_host(&server.settings->names, get_header(exchange, "Host")))
		http_set_error(exchange, MHD_HTTP_FORBIDDEN,
			       "this server does not go by that name; add it with --http-name");
	else if (!is_authenticated)
		http_set_error(exchange, MHD_HTTP_UNAUTHORIZED,
			       "give a valid token, as a bearer token or as the password");
	else if (is_post_path ? !exchange->is_post
			      : strcmp(method, "GET") != 0 && strcmp(method, "HEAD") != 0)
		http_set_error(exchange, MHD_HTTP_METHOD_NOT_ALLOWED,
			       is_post_path ? "this path takes POST" : "this path is read-only");
	/* Another site's page cannot send this type without a preflight request, which fails. */
	else if (is_post_path &&
		 !has_prefix(get_header(exchange, "Content-Type"), "application/json"))
		http_set_error(exchange, MHD_HTTP_UNSUPPORTED_MEDIA_TYPE,
			       "the Content-Type must be application/json");
	else if (strtoull(get_header(exchange, "Content-Length") ?: "0", NULL, 10) >
		 get_body_limit(exchange))
		http_set_error(
			exchange, MHD_HTTP_CONTENT_TOO_LARGE,
			"the body exceeds the limit: 128 MiB for a POST with an admin token, "
			"and 4 MiB for any other POST");
}

static enum MHD_Result begin_request(struct MHD_Connection *connection, const char *path,
				     const char *method, void **context)
{
	struct http_request *request = *context = calloc(1, sizeof(*request));

	if (!request)
		return MHD_NO;

	struct http_exchange *exchange = &request->exchange;

	exchange->path = path;
	exchange->connection = connection;
	exchange->status = MHD_HTTP_OK;
	exchange->socket =
		MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
	endpoint_format(MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CLIENT_ADDRESS)
				->client_addr,
			exchange->client_address);
	check_headers(exchange, method);
	return exchange->content_type ? send_response(request) : MHD_YES;
}

/* Called after the headers, for each part of the body, and then once more. */
static enum MHD_Result on_request(void *, struct MHD_Connection *connection, const char *path,
				  const char *method, const char *, const char *part,
				  size_t *part_size, void **context)
{
	struct http_request *request = *context;

	if (!request)
		return begin_request(connection, path, method, context);

	struct http_exchange *exchange = &request->exchange;
	struct buffer *body = &exchange->request_body;

	/* A chunked body has no Content-Length, and cannot be answered before its end. */
	if (*part_size) {
		buffer_append(body, part, *part_size);
		*part_size = 0;
		return body->failed || body->bytes.count > get_body_limit(exchange) ? MHD_NO
										    : MHD_YES;
	}
	MHD_set_connection_option(connection, MHD_CONNECTION_OPTION_TIMEOUT, RESPONSE_TIMEOUT_S);
	server.handler(server.user, exchange);
	buffer_free(body);
	return send_response(request);
}

static void on_request_ended(void *, struct MHD_Connection *connection, void **context,
			     enum MHD_RequestTerminationCode)
{
	struct http_request *request = *context;

	if (!request)
		return;
	MHD_set_connection_option(connection, MHD_CONNECTION_OPTION_TIMEOUT, IDLE_TIMEOUT_S);
	if (request->exchange.stream.close)
		request->exchange.stream.close(request->exchange.stream.user);
	buffer_free(&request->exchange.request_body);
	buffer_free(&request->exchange.body);
	free(request);
	*context = NULL;
}

/* Credentials */

static void free_credentials(struct http_credentials *credentials)
{
	VECTOR_FREE(&credentials->tokens);
	http_certificate_free(credentials->certificate);
	credentials->certificate = NULL;
}

static int check_exposure(const http_token_list *tokens, struct trumpet_error *error)
{
	const struct http_settings *settings = server.settings;

	if (server.is_loopback)
		return 0;
	if (!tokens->count)
		return error_set(error, EINVAL,
				 "other machines can reach %s, so it needs --http-token FILE",
				 settings->address);
	VECTOR_FOR_EACH (identity, tokens)
		if (identity->is_admin && !settings->certificate_file)
			return error_set(error, EINVAL,
					 "other machines can reach %s, so the admin token of '%s' "
					 "needs --tls-cert and --tls-key",
					 settings->address, identity->name);
	return 0;
}

static int read_credentials(struct http_credentials *credentials, struct trumpet_error *error)
{
	const struct http_settings *settings = server.settings;
	const int rc = http_tokens_read(settings, &credentials->tokens, error)
			       ?: check_exposure(&credentials->tokens, error);

	if (rc || !settings->certificate_file)
		return rc;
	return http_certificate_read(settings->certificate_file, settings->private_key_file,
				     &credentials->certificate, error);
}

/* Whether none of the files is a pipe, whose content was consumed at the start. */
static bool is_reloadable(const struct http_settings *settings)
{
	const char *const paths[] = {settings->token_file, settings->tokens_file,
				     settings->certificate_file, settings->private_key_file};

	for (size_t i = 0; i < ARRAY_SIZE(paths); i++)
		if (paths[i] && !reload_can_reread(paths[i]))
			return false;
	return true;
}

int http_read_credentials(struct http_credentials **result, struct trumpet_error *error)
{
	*result = NULL;
	if (!server.daemon || !is_reloadable(server.settings))
		return 0;
	*result = calloc(1, sizeof(**result));
	return *result ? read_credentials(*result, error) : error_no_memory(error);
}

void http_finish_reload(struct http_credentials *credentials, bool is_accepted)
{
	if (!credentials)
		return;
	if (is_accepted) {
		LOCK_GUARD(&server.lock);
		const struct http_credentials replaced = server.credentials;

		/* GnuTLS sessions refer to the certificate, so it is kept until http_stop. */
		if (credentials->certificate)
			credentials->certificate->previous = replaced.certificate;
		server.credentials = *credentials;
		*credentials = (struct http_credentials){.tokens = replaced.tokens};
	}
	free_credentials(credentials);
	free(credentials);
}

static int on_tls_handshake(gnutls_session_t, const gnutls_datum_t *, int,
			    const gnutls_pk_algorithm_t *, int, gnutls_pcert_st **chain,
			    unsigned *chain_length, gnutls_privkey_t *private_key)
{
	LOCK_GUARD(&server.lock);
	struct http_certificate *certificate = server.credentials.certificate;

	*chain = certificate->chain;
	*chain_length = certificate->chain_length;
	*private_key = certificate->private_key;
	return 0;
}

/* Starting and stopping */

static int open_listener(struct endpoint *endpoint, struct trumpet_error *error)
{
	char text[ENDPOINT_TEXT_BYTES];
	const int fd = socket(endpoint->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);

	endpoint_format(&endpoint->any, text);
	if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) ||
	    bind(fd, &endpoint->any, endpoint->size) || listen(fd, SOMAXCONN) ||
	    getsockname(fd, &endpoint->any, &endpoint->size)) {
		error_set(error, EIO, "cannot serve HTTP on %s: %m", text);
		if (fd >= 0)
			close(fd);
		return -EIO;
	}
	server.listener = fd;
	snprintf(server.url, sizeof(server.url), "%s://%s",
		 server.settings->certificate_file ? "https" : "http",
		 endpoint_format(&endpoint->any, text));
	return 0;
}

/* The library's threads inherit the signal mask and CPU affinity that thread_start gives this. */
static void *start_daemon(void *)
{
	LOCK_GUARD(&server.lock); /* held by the creator until the affinity is set */
	const bool has_tls = server.credentials.certificate;
	const struct MHD_OptionItem tls_options[] = {
		{MHD_OPTION_HTTPS_CERT_CALLBACK, 0, on_tls_handshake},
		{MHD_OPTION_HTTPS_PRIORITIES, 0, TLS_PRIORITIES},
		{MHD_OPTION_END, 0, NULL},
	};
	const struct MHD_OptionItem options[] = {
		{MHD_OPTION_LISTEN_SOCKET, server.listener, NULL},
		{MHD_OPTION_CONNECTION_LIMIT, MAX_CONNECTIONS, NULL},
		{MHD_OPTION_PER_IP_CONNECTION_LIMIT, MAX_CONNECTIONS_PER_ADDRESS, NULL},
		{MHD_OPTION_CONNECTION_MEMORY_LIMIT, CONNECTION_BUFFER_BYTES, NULL},
		{MHD_OPTION_CONNECTION_TIMEOUT, IDLE_TIMEOUT_S, NULL},
		{MHD_OPTION_NOTIFY_COMPLETED, (intptr_t)on_request_ended, NULL},
		{has_tls ? MHD_OPTION_ARRAY : MHD_OPTION_END, 0, (void *)tls_options},
		{MHD_OPTION_END, 0, NULL},
	};

	server.daemon = MHD_start_daemon(
		MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC |
			(has_tls ? MHD_USE_TLS : 0),
		0, NULL, NULL, on_request, NULL, MHD_OPTION_ARRAY, options, MHD_OPTION_END);
	return NULL;
}

int http_start(const struct http_settings *settings, http_handler *handler, void *user,
	       struct trumpet_error *error)
{
	struct endpoint endpoint;
	pthread_t thread;

	server.settings = settings;
	server.handler = handler;
	server.user = user;
	if (!settings->certificate_file != !settings->private_key_file)
		return error_set(error, EINVAL, "--tls-cert and --tls-key go together");

	int rc = endpoint_parse(settings->address, "127.0.0.1", HTTP_PORT, &endpoint, error);

	if (rc)
		return rc;
	server.is_loopback = endpoint_is_loopback(&endpoint);
	if ((rc = read_credentials(&server.credentials, error) ?: open_listener(&endpoint, error)))
		return rc;
	pthread_mutex_lock(&server.lock);
	rc = thread_start(&thread, "trumpet-http", start_daemon, NULL, error);
	pthread_mutex_unlock(&server.lock);
	thread_join(&thread);
	if (rc)
		close(server.listener);
	return rc || server.daemon ? rc : error_set(error, EIO, "cannot start the HTTP server");
}

void http_stop(void)
{
	if (server.daemon)
		MHD_stop_daemon(server.daemon);
	server.daemon = NULL;
	free_credentials(&server.credentials);
}

const char *http_get_url(void)
{
	return server.url;
}
