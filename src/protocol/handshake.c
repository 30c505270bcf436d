#include "protocol/handshake.h"

#include <endian.h>
#include <sodium.h>

enum { TAG_BYTES = 16, REJECT_BYTES = DATAGRAM_PREFIX_BYTES + NONCE_BYTES + 1 };

/* A hello consists of this header, the host's name and a tag. */
struct __attribute__((packed)) hello_header {
	uint8_t version, type;
	uint8_t nonce[NONCE_BYTES], cookie[COOKIE_BYTES];
	uint64_t boot_id, old_session; /* little-endian */
};

struct challenge {
	uint8_t version, type;
	uint8_t nonce[NONCE_BYTES], cookie[COOKIE_BYTES];
};

/* Keyed BLAKE2b. `purpose` separates the domains, so that no result can be used as another. */
static void derive_bytes(uint8_t *out, size_t out_size, const uint8_t key[KEY_BYTES],
			 const char purpose[16], const void *bytes, size_t size)
{
	crypto_generichash_blake2b_salt_personal(out, out_size, bytes, size, key, KEY_BYTES, NULL,
						 (const uint8_t *)purpose);
}

static void add_tag(const struct auth_key *key, struct datagram *out)
{
	derive_bytes(out->bytes + out->size, TAG_BYTES, key->bytes, "trumpet hello...", out->bytes,
		     out->size);
	out->size += TAG_BYTES;
}

static bool has_valid_tag(const struct auth_key *key, const uint8_t *bytes, size_t size)
{
	uint8_t tag[TAG_BYTES];

	derive_bytes(tag, TAG_BYTES, key->bytes, "trumpet hello...", bytes, size - TAG_BYTES);
	return sodium_memcmp(tag, bytes + size - TAG_BYTES, TAG_BYTES) == 0;
}

static void encode_hello(const struct hello *hello, struct datagram *out)
{
	struct hello_header header = {.version = PROTOCOL_VERSION,
				      .type = DATAGRAM_HELLO,
				      .boot_id = htole64(hello->boot_id),
				      .old_session = htole64(hello->old_session)};
	const size_t name_size = strlen(hello->name);

	memcpy(header.nonce, hello->nonce, NONCE_BYTES);
	memcpy(header.cookie, hello->cookie, COOKIE_BYTES);
	memcpy(out->bytes, &header, sizeof(header));
	memcpy(out->bytes + sizeof(header), hello->name, name_size);
	out->size = sizeof(header) + name_size;
}

void hello_write(const struct hello *hello, const struct auth_key *host_key, struct datagram *out)
{
	encode_hello(hello, out);
	add_tag(host_key, out);
}

enum rx_status hello_read(const uint8_t *bytes, size_t size, const struct auth_key *shared_key,
			  struct hello *hello, struct auth_key *host_key)
{
	struct hello_header header;
	const size_t overhead = sizeof(header) + TAG_BYTES;

	if (!datagram_has_type(bytes, size, DATAGRAM_HELLO) || size <= overhead ||
	    size > overhead + MAX_HOST_NAME_BYTES)
		return RX_MALFORMED;
	memcpy(&header, bytes, sizeof(header));
	*hello = (struct hello){.boot_id = le64toh(header.boot_id),
				.old_session = le64toh(header.old_session)};
	memcpy(hello->nonce, header.nonce, NONCE_BYTES);
	memcpy(hello->cookie, header.cookie, COOKIE_BYTES);
	memcpy(hello->name, bytes + sizeof(header), size - overhead);
	if (strlen(hello->name) != size - overhead ||
	    auth_key_derive(shared_key, hello->name, host_key, NULL) < 0)
		return RX_MALFORMED;
	return has_valid_tag(host_key, bytes, size) ? RX_ACCEPTED : RX_FORGED;
}

void cookie_compute(const uint8_t secret[KEY_BYTES], const struct hello *hello,
		    uint64_t session_count, uint8_t cookie[COOKIE_BYTES])
{
	struct hello bound = *hello;
	struct datagram encoded;

	memset(bound.cookie, 0, COOKIE_BYTES);
	bound.old_session = session_count;
	encode_hello(&bound, &encoded);
	derive_bytes(cookie, COOKIE_BYTES, secret, "trumpet cookie..", encoded.bytes, encoded.size);
}

static struct challenge make_challenge(const struct hello *hello)
{
	struct challenge challenge = {.version = PROTOCOL_VERSION, .type = DATAGRAM_CHALLENGE};

	memcpy(challenge.nonce, hello->nonce, NONCE_BYTES);
	memcpy(challenge.cookie, hello->cookie, COOKIE_BYTES);
	return challenge;
}

void challenge_write(const struct hello *hello, const struct auth_key *host_key,
		     struct datagram *out)
{
	const struct challenge challenge = make_challenge(hello);

	memcpy(out->bytes, &challenge, sizeof(challenge));
	out->size = sizeof(challenge);
	add_tag(host_key, out);
}

static bool has_hello_nonce(const uint8_t *bytes, const struct hello *hello)
{
	return memcmp(bytes + DATAGRAM_PREFIX_BYTES, hello->nonce, NONCE_BYTES) == 0;
}

bool challenge_read(const uint8_t *bytes, size_t size, const struct auth_key *host_key,
		    struct hello *hello)
{
	if (!datagram_has_type(bytes, size, DATAGRAM_CHALLENGE) ||
	    size != sizeof(struct challenge) + TAG_BYTES || !has_hello_nonce(bytes, hello) ||
	    !has_valid_tag(host_key, bytes, size))
		return false;
	memcpy(hello->cookie, bytes + offsetof(struct challenge, cookie), COOKIE_BYTES);
	return true;
}

const char *reject_describe(enum reject_reason reason)
{
	static const char *const descriptions[] = {
		[REJECT_VERSION] = "it speaks another version of the protocol",
		[REJECT_KEY] = "this host's key is not one of its keys",
		[REJECT_NAME] = "another running host has that name",
		[REJECT_FULL] = "it has too many hosts",
	};

	return descriptions[reason];
}

bool reject_write(const uint8_t *hello, size_t size, enum reject_reason reason,
		  struct datagram *out)
{
	if (size < REJECT_BYTES || hello[1] != DATAGRAM_HELLO)
		return false;
	out->bytes[DATAGRAM_VERSION_OFFSET] = PROTOCOL_VERSION;
	out->bytes[DATAGRAM_TYPE_OFFSET] = DATAGRAM_REJECT;
	memcpy(out->bytes + DATAGRAM_PREFIX_BYTES, hello + DATAGRAM_PREFIX_BYTES, NONCE_BYTES);
	out->bytes[REJECT_BYTES - 1] = reason;
	out->size = REJECT_BYTES;
	return true;
}

enum reject_reason reject_read(const uint8_t *bytes, size_t size, const struct hello *hello)
{
	if (size != REJECT_BYTES || bytes[DATAGRAM_TYPE_OFFSET] != DATAGRAM_REJECT ||
	    !has_hello_nonce(bytes, hello) || bytes[size - 1] > REJECT_FULL)
		return REJECT_NONE;
	return bytes[size - 1];
}

void session_derive_keys(const struct hello *hello, const struct auth_key *host_key, bool is_host,
			 struct session_keys *keys)
{
	const struct challenge transcript = make_challenge(hello);
	uint8_t id[16];

	derive_bytes(is_host ? keys->send : keys->receive, KEY_BYTES, host_key->bytes,
		     "trumpet upward..", &transcript, sizeof(transcript));
	derive_bytes(is_host ? keys->receive : keys->send, KEY_BYTES, host_key->bytes,
		     "trumpet downward", &transcript, sizeof(transcript));
	derive_bytes(id, sizeof(id), host_key->bytes, "trumpet session.", &transcript,
		     sizeof(transcript));
	memcpy(&keys->id, id, sizeof(keys->id));
	keys->id = le64toh(keys->id) | 1;
}
