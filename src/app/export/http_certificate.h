/* A TLS server's certificate chain and private key, as GnuTLS takes them. Immutable once read. */
#pragma once

#include <gnutls/abstract.h>

#include "util/util.h"

enum { MAX_CHAIN_LENGTH = 16 };

struct http_certificate {
	gnutls_pcert_st chain[MAX_CHAIN_LENGTH];
	unsigned chain_length;
	gnutls_privkey_t private_key;
	struct http_certificate *previous; /* the one that it replaced, which it owns */
};

/* Reads two PEM files. Fails with -EINVAL if either is invalid, or they do not belong together. */
int http_certificate_read(const char *chain_path, const char *key_path,
			  struct http_certificate **result, struct trumpet_error *error);
/* Accepts NULL. */
void http_certificate_free(struct http_certificate *certificate);
