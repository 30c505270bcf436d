/*
 * Groups the entries of packet logs into encoded packet vectors. The open vectors are a queue in
 * one array: each is delivered MAX_VECTOR_AGE_NS after its first packet, or earlier if the array is
 * full, so a flow's vectors are in order even if it moves between cores. For one thread at a time.
 */
#pragma once

#include "protocol/packet_vector.h"

constexpr uint64_t MAX_VECTOR_AGE_NS = NS_PER_S;

struct log_entry;

typedef void encoded_vector_fn(void *user, const struct encoded_vector *vector);

struct vector_cache {
	struct open_vector *vectors;
	uint64_t head, tail;
	encoded_vector_fn *on_vector;
	void *user;
};

/* False when memory runs out. */
bool vector_cache_init(struct vector_cache *cache, encoded_vector_fn *on_vector, void *user);
void vector_cache_free(struct vector_cache *cache);

/* `by_slot` is for the entries' core: an initially zero index for each slot of its flow table. */
void vector_cache_add(struct vector_cache *cache, const struct log_entry *entries, size_t count,
		      uint32_t *by_slot);
/* Delivers up to `max_count` vectors that are due at `now_ns`, and returns their count. */
size_t vector_cache_expire(struct vector_cache *cache, uint64_t now_ns, size_t max_count);
