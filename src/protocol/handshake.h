/*
 * The session handshake. The host sends a hello, gets a cookie in a challenge, and repeats the
 * hello with that cookie. The controller keeps no state until then, and a cookie is valid for one
 * session, so a replayed hello has no effect. Both ends derive the session's keys from the host's
 * key, its nonce and the cookie. The functions are stateless, and cost at most three BLAKE2b
 * hashes.
 */
#pragma once

#include "protocol/channel.h"

enum { NONCE_BYTES = 16, COOKIE_BYTES = 16 };

struct hello {
	uint8_t nonce[NONCE_BYTES];
	uint8_t cookie[COOKIE_BYTES]; /* zeros until the host has one */
	uint64_t boot_id;	      /* random, chosen when the monitor starts */
	uint64_t old_session;	      /* the session that has gone silent, or 0 */
	char name[MAX_HOST_NAME_BYTES + 1];
};

void hello_write(const struct hello *hello, const struct auth_key *host_key, struct datagram *out);
/* Unless the hello is RX_MALFORMED, fills in `hello` and the key that its name should have. */
enum rx_status hello_read(const uint8_t *bytes, size_t size, const struct auth_key *shared_key,
			  struct hello *hello, struct auth_key *host_key);

/* `secret` is chosen when the controller starts; `session_count` is this host's since then. */
void cookie_compute(const uint8_t secret[KEY_BYTES], const struct hello *hello,
		    uint64_t session_count, uint8_t cookie[COOKIE_BYTES]);

/* Writes a challenge that carries `hello->cookie`. */
void challenge_write(const struct hello *hello, const struct auth_key *host_key,
		     struct datagram *out);
/* Puts the cookie into `hello` if the datagram answers that hello. */
bool challenge_read(const uint8_t *bytes, size_t size, const struct auth_key *host_key,
		    struct hello *hello);

/*
 * A rejection cannot be authenticated, since the keys may differ, so it only causes a log message.
 * Its layout, and the offset of a hello's nonce, are the same in every version.
 */
enum reject_reason { REJECT_NONE, REJECT_VERSION, REJECT_KEY, REJECT_NAME, REJECT_FULL };

const char *reject_describe(enum reject_reason reason);
/* False if the bytes are not a hello of any version. A rejection is never longer than the hello. */
bool reject_write(const uint8_t *hello, size_t size, enum reject_reason reason,
		  struct datagram *out);
enum reject_reason reject_read(const uint8_t *bytes, size_t size, const struct hello *hello);

void session_derive_keys(const struct hello *hello, const struct auth_key *host_key, bool is_host,
			 struct session_keys *keys);
