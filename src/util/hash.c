#include "util/hash.h"

#include <sodium.h>

uint64_t hash_secret[HASH_SECRET_WORDS];

/* Before every other constructor, since some of those hash. */
__attribute__((constructor(101))) static void init_hash_secret(void)
{
	randombytes_buf(hash_secret, sizeof(hash_secret));
}

uint64_t hash_bytes(const void *bytes, size_t size)
{
	uint64_t hash;

	crypto_shorthash((unsigned char *)&hash, bytes, size, (const unsigned char *)hash_secret);
	return hash;
}
