/*
 * Access control for the HTTP server: the Host header, tokens and request rates. A token list is
 * immutable once it is read. The rate limiter is lock-free, and has a fixed size.
 */
#pragma once

#include <stdatomic.h>

#include "app/export/http.h"

enum { TOKEN_MIN_BYTES = 16, TOKEN_MAX_BYTES = 512, RATE_LIMITER_SLOTS = 4096 };

/* Empty if the server demands no token. */
typedef VECTOR(struct http_identity) http_token_list;

/* Replaces the contents of `token` by the one token in the file. */
int http_token_read(const char *path, struct buffer *token, struct trumpet_error *error);
/* Reads the settings' token files. The caller frees `tokens` even after a failure. */
int http_tokens_read(const struct http_settings *settings, http_token_list *tokens,
		     struct trumpet_error *error);
/* Appends the tokens of a --http-tokens file, whose `text` it modifies. Fails with -EINVAL. */
int http_tokens_parse(char *text, const char *path, http_token_list *tokens,
		      struct trumpet_error *error);
/* Whether the token of `identity` is still in the list, with the same role. */
bool http_tokens_contain(const http_token_list *tokens, const struct http_identity *identity);

/* Each takes the header's value, or NULL if the header is absent. */
bool http_is_known_host(const string_list *names, const char *host);
bool http_authenticate(const http_token_list *tokens, const char *authorization,
		       struct http_identity *identity);

/* Zero-initialise. Clients whose hashes select the same slot share a limit. */
struct rate_limiter {
	_Atomic uint64_t due_ns[RATE_LIMITER_SLOTS];
};

/* Admits `rate` requests a second of each client, in bursts of two seconds' worth. */
bool rate_limiter_admit(struct rate_limiter *limiter, uint64_t client_hash, uint32_t rate,
			uint64_t now_ns);
