#include "app/export/http_access.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <sodium.h>
#include <stdio.h>
#include <unistd.h>

#include "util/byte_order_mark.h"

#define WHITESPACE " \t\r\n"
#define SINGLE_TOKEN_NAME "http-token"

enum { MAX_TOKENS = 1000, MAX_TOKEN_FILE_BYTES = 1 << 20 };
constexpr uint64_t BURST_NS = 2 * NS_PER_S;

/* Digests have a fixed size, so comparing them does not reveal the token's length. */
static void hash_token(const char *token, uint8_t digest[HTTP_TOKEN_DIGEST_BYTES])
{
	crypto_generichash(digest, HTTP_TOKEN_DIGEST_BYTES, (const uint8_t *)token, strlen(token),
			   NULL, 0);
}

static const struct http_identity *find_digest(const http_token_list *tokens, const uint8_t *digest)
{
	VECTOR_FOR_EACH (identity, tokens)
		if (sodium_memcmp(digest, identity->token_digest, HTTP_TOKEN_DIGEST_BYTES) == 0)
			return identity;
	return NULL;
}

/* Token files */

static bool is_valid_token(const char *token)
{
	return token && strlen(token) >= TOKEN_MIN_BYTES && strlen(token) <= TOKEN_MAX_BYTES;
}

static int add_token(http_token_list *tokens, const char *name, bool is_admin, const char *token,
		     struct trumpet_error *error)
{
	struct http_identity identity = {.is_admin = is_admin};

	if (strlen(name) > HTTP_MAX_NAME_BYTES)
		return error_set(error, EINVAL, "the name has more than %d bytes",
				 HTTP_MAX_NAME_BYTES);
	if (tokens->count == MAX_TOKENS)
		return error_set(error, EINVAL, "a server takes at most %d tokens", MAX_TOKENS);
	memcpy(identity.name, name, strlen(name) + 1);
	hash_token(token, identity.token_digest);

	const struct http_identity *other = find_digest(tokens, identity.token_digest);

	if (other)
		return error_set(error, EINVAL, "'%s' has the same token as '%s'", name,
				 other->name);
	return VECTOR_PUSH(tokens, identity) ? 0 : error_no_memory(error);
}

/* No message quotes a field, since a line in the wrong order may have its token there. */
static int parse_line(char *line, http_token_list *tokens, struct trumpet_error *error)
{
	char *rest;
	const char *name =
		strtok_r(line + count_leading_blanks(line, WHITESPACE), WHITESPACE, &rest);

	if (!name || *name == '#')
		return 0;

	const char *role = strtok_r(NULL, WHITESPACE, &rest);
	const char *token = strtok_r(NULL, WHITESPACE, &rest);
	const char *comment = strtok_r(NULL, WHITESPACE, &rest);

	if (!token || (comment && *comment != '#'))
		return error_set(error, EINVAL, "expected NAME ROLE TOKEN");
	if (strcasecmp(role, "admin") != 0 && strcasecmp(role, "read-only") != 0)
		return error_set(error, EINVAL, "the role must be admin or read-only");
	if (!is_valid_token(token))
		return error_set(error, EINVAL, "the token must have %d to %d characters",
				 TOKEN_MIN_BYTES, TOKEN_MAX_BYTES);
	return add_token(tokens, name, strcasecmp(role, "admin") == 0, token, error);
}

int http_tokens_parse(char *text, const char *path, http_token_list *tokens,
		      struct trumpet_error *error)
{
	const size_t initial_count = tokens->count;

	for (unsigned line_number = 1; text; line_number++) {
		const int rc = parse_line(strsep(&text, "\n"), tokens, error);

		if (rc)
			return error_add_context(error, rc, "%s:%u", path, line_number);
	}
	return tokens->count > initial_count ? 0
					     : error_set(error, EINVAL, "%s has no token", path);
}

static int read_text(const char *path, struct buffer *text, struct trumpet_error *error)
{
	const int rc = buffer_read_file(text, path, MAX_TOKEN_FILE_BYTES, error);

	if (!rc && (text->bytes.count > MAX_TOKEN_FILE_BYTES ||
		    strlen(text->bytes.items) != text->bytes.count))
		return error_set(error, EINVAL, "%s must be UTF-8 text of at most 1 MiB", path);
	return rc;
}

int http_token_read(const char *path, struct buffer *token, struct trumpet_error *error)
{
	SCOPED_BUFFER content = {0};
	char *rest;
	const int rc = read_text(path, &content, error);

	if (rc)
		return rc;

	char *text = content.bytes.items;
	const char *word =
		strtok_r(text + count_leading_blanks(text, WHITESPACE), WHITESPACE, &rest);

	if (!is_valid_token(word) || strtok_r(NULL, WHITESPACE, &rest))
		return error_set(error, EINVAL, "%s must hold one word of %d to %d characters",
				 path, TOKEN_MIN_BYTES, TOKEN_MAX_BYTES);
	buffer_clear(token);
	buffer_puts(token, word);
	return token->failed ? error_no_memory(error) : 0;
}

int http_tokens_read(const struct http_settings *settings, http_token_list *tokens,
		     struct trumpet_error *error)
{
	SCOPED_BUFFER token = {0}, text = {0};
	int rc = 0;

	if (sodium_init() < 0)
		return error_set(error, EIO, "cannot start libsodium");
	if (settings->token_file)
		rc = http_token_read(settings->token_file, &token, error)
			     ?: add_token(tokens, SINGLE_TOKEN_NAME, false, buffer_cstr(&token),
					  error);
	if (rc || !settings->tokens_file)
		return error_add_context(error, rc, "--http-token");
	rc = read_text(settings->tokens_file, &text, error)
		     ?: http_tokens_parse(text.bytes.items, settings->tokens_file, tokens, error);
	return error_add_context(error, rc, "--http-tokens");
}

bool http_tokens_contain(const http_token_list *tokens, const struct http_identity *identity)
{
	const struct http_identity *current = find_digest(tokens, identity->token_digest);

	return !tokens->count || (current && current->is_admin == identity->is_admin);
}

/* Headers */

bool http_is_known_host(const string_list *names, const char *host)
{
	char name[NI_MAXHOST], hostname[NI_MAXHOST] = "localhost";
	struct in6_addr address;

	if (!host)
		return false;
	const bool is_ipv6 = *host == '[';
	snprintf(name, sizeof(name), "%.*s", (int)strcspn(host + is_ipv6, is_ipv6 ? "]" : ":"),
		 host + is_ipv6);
	/* DNS rebinding needs a name, so any IP literal is accepted. */
	if (inet_pton(is_ipv6 ? AF_INET6 : AF_INET, name, &address) == 1)
		return true;
	for (size_t i = 0; i < names->count; i++)
		if (strcasecmp(name, names->items[i]) == 0)
			return true;
	gethostname(hostname, sizeof(hostname) - 1);
	return strcasecmp(name, "localhost") == 0 || strcasecmp(name, hostname) == 0;
}

/* Returns the text after the case-insensitive `prefix`, or NULL if it does not match. */
static const char *skip_prefix(const char *text, const char *prefix)
{
	return strncasecmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

bool http_authenticate(const http_token_list *tokens, const char *authorization,
		       struct http_identity *identity)
{
	char credentials[2 * TOKEN_MAX_BYTES] = "";
	uint8_t digest[HTTP_TOKEN_DIGEST_BYTES];

	*identity = (struct http_identity){0};
	if (!tokens->count || !authorization)
		return !tokens->count;

	const char *token = skip_prefix(authorization, "Bearer ");
	const char *basic = skip_prefix(authorization, "Basic ");

	/* Browsers use Basic credentials: any user name, with the token as the password. */
	if (basic &&
	    sodium_base642bin((uint8_t *)credentials, sizeof(credentials) - 1, basic, strlen(basic),
			      NULL, NULL, NULL, sodium_base64_VARIANT_ORIGINAL) == 0 &&
	    (token = strchr(credentials, ':')))
		token++;
	if (!token)
		return false;
	hash_token(token, digest);

	const struct http_identity *found = find_digest(tokens, digest);

	if (found)
		*identity = *found;
	return found;
}

/* The generic cell rate algorithm: a slot has the time at which its admitted requests are paid. */
bool rate_limiter_admit(struct rate_limiter *limiter, uint64_t client_hash, uint32_t rate,
			uint64_t now_ns)
{
	_Atomic uint64_t *slot = &limiter->due_ns[client_hash % RATE_LIMITER_SLOTS];
	uint64_t due_ns = *slot, next_ns;

	do {
		next_ns = max_u64(due_ns, now_ns) + NS_PER_S / rate;
		if (next_ns > now_ns + BURST_NS)
			return false;
	} while (!atomic_compare_exchange_weak(slot, &due_ns, next_ns));
	return true;
}
