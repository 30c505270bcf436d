/*
 * The HTTP server for /metrics, the page and the API. Each connection has its own thread, so a slow
 * request delays no other. The number of connections, and each client's request rate and body size,
 * are limited.
 *
 * It listens on loopback by default, and requires a token on any other address. It rejects unknown
 * Host headers, which prevents DNS rebinding.
 */
#pragma once

#include "app/cli/command.h"
#include "util/buffer.h"
#include "util/endpoint.h"

enum { HTTP_MAX_NAME_BYTES = 64, HTTP_TOKEN_DIGEST_BYTES = 32 };

enum { HTTP_PORT = 7475 };

struct http_settings {
	const char *address;	 /* NULL: no server */
	const char *token_file;	 /* one read-only token */
	const char *tokens_file; /* lines of NAME ROLE TOKEN */
	const char *certificate_file, *private_key_file;
	string_list names;
	uint32_t rate_limit;	 /* requests a second of one client; 0 selects the default */
	uint32_t series_limit;	 /* for series_new; 0 selects the default */
	const char *post_prefix; /* of the paths that take a POST of JSON, or NULL for none */
};

/* The options of every program that serves HTTP, for a struct http_settings. */
extern const struct option_spec http_options[];

/* The holder of a token. All zeros is the anonymous client of a server without tokens. */
struct http_identity {
	char name[HTTP_MAX_NAME_BYTES + 1];
	bool is_admin;
	uint8_t token_digest[HTTP_TOKEN_DIGEST_BYTES];
};

/* A response body of unknown length. Its callbacks run on the connection's thread. */
struct http_stream {
	/* Appends the next part, blocking for a few seconds at most. Returns false after the last.
	 */
	bool (*read)(void *user, struct buffer *out);
	void (*close)(void *user);
	void *user;
};

struct http_exchange {
	const char *path;
	struct MHD_Connection *connection;
	int socket; /* only to poll for POLLRDHUP */
	struct http_identity identity;
	char client_address[ENDPOINT_TEXT_BYTES];
	bool is_post;
	struct buffer request_body;

	/* Set by the handler. If `content_type` stays NULL, the response is a 404. */
	int status; /* 200 unless changed */
	const char *content_type;
	struct buffer body;
	struct http_stream stream; /* if `read` is set, it continues `body` */
};

/* Returns the decoded query parameter `name`, or NULL. */
const char *http_get_parameter(const struct http_exchange *exchange, const char *name);
/* Replaces the response with `status` and a plain-text `message`. */
void http_set_error(struct http_exchange *exchange, int status, const char *message);

/* Runs on a connection's thread, concurrently with other calls. */
typedef void http_handler(void *user, struct http_exchange *exchange);

/* A process has one server, which `settings` must outlive. Returns -EINVAL for a usage error. */
int http_start(const struct http_settings *settings, http_handler *handler, void *user,
	       struct trumpet_error *error);
/* Closes the port and its connections, if http_start opened any. Waits for running handlers. */
void http_stop(void);
/* Such as "http://127.0.0.1:9780". */
const char *http_get_url(void);

/* The tokens and the certificate, which a reload replaces. */
struct http_credentials;

/* Reads the server's files again. `*result` is NULL if there is no server. */
int http_read_credentials(struct http_credentials **result, struct trumpet_error *error);
/*
 * Frees `credentials`, which may be NULL. With `is_accepted` they first take effect, and the
 * streams of tokens that they lack end.
 */
void http_finish_reload(struct http_credentials *credentials, bool is_accepted);
