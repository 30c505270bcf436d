/*
 * The recent requests that a host's cores have seen: TCP SYNs and DNS queries. A request and its
 * response may arrive on different cores, so all share the table. It takes no lock: an entry that
 * is being written fails its check, and reads as absent. A lookup reads two cache lines.
 *
 * A new request replaces an answered one, or else the oldest of its bucket.
 */
#pragma once

#include "util/pages.h"

enum transaction_state {
	TRANSACTION_PENDING,
	TRANSACTION_REPEATED, /* pending, and the request was sent again */
	TRANSACTION_ANSWERED,
	TRANSACTION_REFUSED,
};

struct transaction {
	struct transaction_slot *slot; /* NULL if it is not in the table */
	uint64_t age_ns;	       /* since the first request */
	uint32_t seq;
	enum transaction_state state;
};

static inline bool transaction_is_pending(struct transaction transaction)
{
	return transaction.slot && transaction.state < TRANSACTION_ANSWERED;
}

/* A request, and the time of the packet that refers to it. */
struct transaction_key {
	uint64_t hash, time_ns;
};

/* An older request is absent. */
constexpr uint64_t TRANSACTION_TIMEOUT_NS = 150 * NS_PER_S;

/* NULL when memory runs out. */
struct transaction_table *transaction_table_new(enum paging paging);
void transaction_table_free(struct transaction_table *table);

void transaction_table_prefetch(const struct transaction_table *table, uint64_t hash);
struct transaction transaction_table_find(struct transaction_table *table,
					  struct transaction_key key);
/* Stores `transaction` in its slot, or in a new one if it has none. */
void transaction_table_store(struct transaction_table *table, struct transaction_key key,
			     struct transaction transaction);
/* Whether a recent pending request was replaced lately, so that an absent one may have been seen.
 */
bool transaction_table_has_evicted(const struct transaction_table *table, uint64_t now_ns);
