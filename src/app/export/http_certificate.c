#include "app/export/http_certificate.h"

#include <errno.h>

#include "util/buffer.h"

enum { MAX_PEM_BYTES = 1 << 20 };

static gnutls_datum_t make_datum(const struct buffer *buffer)
{
	return (gnutls_datum_t){(uint8_t *)buffer->bytes.items, (unsigned)buffer->bytes.count};
}

static int read_chain(struct http_certificate *certificate, const char *path,
		      struct trumpet_error *error)
{
	SCOPED_BUFFER pem = {0};
	unsigned length = MAX_CHAIN_LENGTH;
	const int rc = buffer_read_file(&pem, path, MAX_PEM_BYTES, error);

	if (rc)
		return rc;

	const gnutls_datum_t datum = make_datum(&pem);
	const int status = gnutls_pcert_list_import_x509_raw(certificate->chain, &length, &datum,
							     GNUTLS_X509_FMT_PEM, 0);

	if (status < 0)
		return error_set(error, EINVAL, "%s is not a PEM certificate: %s", path,
				 gnutls_strerror(status));
	certificate->chain_length = length;
	return 0;
}

static int read_private_key(struct http_certificate *certificate, const char *path,
			    struct trumpet_error *error)
{
	SCOPED_BUFFER pem = {0};
	const int rc = buffer_read_file(&pem, path, MAX_PEM_BYTES, error);

	if (rc)
		return rc;

	const gnutls_datum_t datum = make_datum(&pem);
	const int status =
		gnutls_privkey_init(&certificate->private_key)
			?: gnutls_privkey_import_x509_raw(certificate->private_key, &datum,
							  GNUTLS_X509_FMT_PEM, NULL, 0);

	explicit_bzero(pem.bytes.items, pem.bytes.count);
	if (status < 0)
		return error_set(error, EINVAL, "%s is not an unencrypted PEM private key: %s",
				 path, gnutls_strerror(status));
	return 0;
}

static bool has_matching_key(const struct http_certificate *certificate)
{
	uint8_t ids[2][32] = {0};
	gnutls_pubkey_t public_key = NULL;
	const bool is_match =
		!gnutls_pubkey_init(&public_key) &&
		!gnutls_pubkey_import_privkey(public_key, certificate->private_key, 0, 0) &&
		!gnutls_pubkey_get_key_id(public_key, GNUTLS_KEYID_USE_SHA256, ids[0],
					  &(size_t){sizeof(ids[0])}) &&
		!gnutls_pubkey_get_key_id(certificate->chain[0].pubkey, GNUTLS_KEYID_USE_SHA256,
					  ids[1], &(size_t){sizeof(ids[1])}) &&
		memcmp(ids[0], ids[1], sizeof(ids[0])) == 0;

	gnutls_pubkey_deinit(public_key);
	return is_match;
}

int http_certificate_read(const char *chain_path, const char *key_path,
			  struct http_certificate **result, struct trumpet_error *error)
{
	struct http_certificate *certificate = calloc(1, sizeof(*certificate));

	if (!certificate)
		return error_no_memory(error);

	int rc = read_chain(certificate, chain_path, error)
			 ?: read_private_key(certificate, key_path, error);

	if (!rc && !has_matching_key(certificate))
		rc = error_set(error, EINVAL, "%s is not the key of the first certificate in %s",
			       key_path, chain_path);
	if (rc)
		http_certificate_free(certificate);
	else
		*result = certificate;
	return rc;
}

void http_certificate_free(struct http_certificate *certificate)
{
	if (!certificate)
		return;
	for (unsigned i = 0; i < certificate->chain_length; i++)
		gnutls_pcert_deinit(&certificate->chain[i]);
	gnutls_privkey_deinit(certificate->private_key);
	http_certificate_free(certificate->previous);
	free(certificate);
}
