#include "datapath/transaction_table.h"

#include <stdatomic.h>

#include "util/hash.h"

enum { BUCKET_BITS = 17, SLOTS_PER_BUCKET = 8 };

/*
 * `value` has the time's low bits, half of `seq` and the state. `check` has the other half, under
 * a tag made of the request's hash and `value`. A free slot is 0.
 */
enum { STATE_BITS = 2, HALF_SEQ_BITS = 16, TIME_SHIFT = STATE_BITS + HALF_SEQ_BITS };

/* The eviction of an older request is a timeout, and no loss. */
constexpr uint64_t MIN_EVICTION_AGE_NS = 5 * NS_PER_S;

struct transaction_slot {
	_Atomic uint64_t check, value;
};

struct transaction_table {
	struct transaction_slot buckets[1 << BUCKET_BITS][SLOTS_PER_BUCKET];
	_Atomic uint64_t evicted_ns;
};

struct transaction_table *transaction_table_new(enum paging paging)
{
	return pages_map(sizeof(struct transaction_table), paging);
}

void transaction_table_free(struct transaction_table *table)
{
	if (table)
		pages_unmap(table, sizeof(*table));
}

static uint64_t load_word(const _Atomic uint64_t *word)
{
	return atomic_load_explicit(word, memory_order_relaxed);
}

static uint64_t make_tag(uint64_t hash, uint64_t value)
{
	return (hash ^ value * HASH_GOLDEN_RATIO) >> HALF_SEQ_BITS;
}

static size_t get_bucket_index(uint64_t hash)
{
	return hash & ((1 << BUCKET_BITS) - 1);
}

/* Times wrap after 19 hours. Another core's time may be slightly ahead, which gives an age of 0. */
static uint64_t get_age(uint64_t value, uint64_t now_ns)
{
	const uint64_t time_mask = UINT64_MAX >> TIME_SHIFT;
	const uint64_t age_ns = (now_ns - (value >> TIME_SHIFT)) & time_mask;

	return age_ns > time_mask - NS_PER_S ? 0 : age_ns;
}

static enum transaction_state get_state(uint64_t value)
{
	return value & ((1 << STATE_BITS) - 1);
}

void transaction_table_prefetch(const struct transaction_table *table, uint64_t hash)
{
	prefetch_bytes(table->buckets[get_bucket_index(hash)], sizeof(*table->buckets));
}

struct transaction transaction_table_find(struct transaction_table *table,
					  struct transaction_key key)
{
	struct transaction_slot *bucket = table->buckets[get_bucket_index(key.hash)];

	for (struct transaction_slot *slot = bucket; slot < bucket + SLOTS_PER_BUCKET; slot++) {
		const uint64_t check = load_word(&slot->check), value = load_word(&slot->value);

		if (check >> HALF_SEQ_BITS == make_tag(key.hash, value) &&
		    get_age(value, key.time_ns) < TRANSACTION_TIMEOUT_NS)
			return (struct transaction){slot, get_age(value, key.time_ns),
						    (uint32_t)(uint16_t)check << HALF_SEQ_BITS |
							    (uint16_t)(value >> STATE_BITS),
						    get_state(value)};
	}
	return (struct transaction){0};
}

/* The slot with the highest score is replaced. */
static uint64_t get_eviction_score(uint64_t value, uint64_t now_ns)
{
	if (!value)
		return UINT64_MAX;
	return get_age(value, now_ns) +
	       (get_state(value) >= TRANSACTION_ANSWERED ? TRANSACTION_TIMEOUT_NS : 0);
}

/* Writes `value` to the slot that it returns. Of two cores that choose one slot, one tries again.
 */
static struct transaction_slot *claim_slot(struct transaction_table *table,
					   struct transaction_key key, uint64_t value)
{
	struct transaction_slot *bucket = table->buckets[get_bucket_index(key.hash)],
				*victim = bucket;
	uint64_t old_value = 0, highest_score;

	do {
		highest_score = 0;
		for (struct transaction_slot *slot = bucket; slot < bucket + SLOTS_PER_BUCKET;
		     slot++) {
			const uint64_t candidate = load_word(&slot->value),
				       score = get_eviction_score(candidate, key.time_ns);

			victim = score >= highest_score ? slot : victim;
			old_value = score >= highest_score ? candidate : old_value;
			highest_score = max_u64(highest_score, score);
		}
	} while (!atomic_compare_exchange_strong_explicit(
		&victim->value, &old_value, value, memory_order_relaxed, memory_order_relaxed));
	if (highest_score < MIN_EVICTION_AGE_NS &&
	    key.time_ns > load_word(&table->evicted_ns) + NS_PER_MS)
		atomic_store_explicit(&table->evicted_ns, key.time_ns, memory_order_relaxed);
	return victim;
}

void transaction_table_store(struct transaction_table *table, struct transaction_key key,
			     struct transaction transaction)
{
	const uint64_t value = (key.time_ns - transaction.age_ns) << TIME_SHIFT |
			       (uint64_t)(uint16_t)transaction.seq << STATE_BITS |
			       transaction.state;
	struct transaction_slot *slot = transaction.slot ?: claim_slot(table, key, value);

	atomic_store_explicit(&slot->value, value, memory_order_relaxed);
	atomic_store_explicit(&slot->check,
			      make_tag(key.hash, value) << HALF_SEQ_BITS |
				      transaction.seq >> HALF_SEQ_BITS,
			      memory_order_relaxed);
}

bool transaction_table_has_evicted(const struct transaction_table *table, uint64_t now_ns)
{
	const uint64_t evicted_ns = load_word(&table->evicted_ns);

	return evicted_ns && now_ns < evicted_ns + MIN_EVICTION_AGE_NS;
}
