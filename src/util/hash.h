/*
 * Keyed hashing for tables whose keys come from the network. The key is drawn once for each
 * process, so a sender cannot choose keys that collide. No output may depend on a hash's value.
 */
#pragma once

#include <string.h>

#include "util/util.h"

constexpr uint64_t HASH_GOLDEN_RATIO = 0x9e3779b97f4a7c15;

enum { HASH_SECRET_WORDS = 8 };

extern uint64_t hash_secret[HASH_SECRET_WORDS];

/* The XOR of the two halves of the 128-bit product. */
static ALWAYS_INLINE uint64_t hash_fold(uint64_t a, uint64_t b)
{
	return a * b ^ (uint64_t)((u128)a * b >> 64);
}

/* Hashes two words. All 64 bits of the result are well mixed. */
static inline uint64_t hash_pair(uint64_t a, uint64_t b)
{
	return hash_fold(hash_fold(a ^ hash_secret[0], b ^ hash_secret[1]), HASH_GOLDEN_RATIO);
}

uint64_t hash_bytes(const void *bytes, size_t size);

static inline uint64_t hash_string(const char *string)
{
	return hash_bytes(string, strlen(string));
}
