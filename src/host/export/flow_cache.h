/*
 * Sums the entries of packet logs into one record for each connection. A packet finds its record by
 * its slot in the core's flow table, so only a flow's first packet is hashed. That pairs the two
 * directions, also when they arrive on different cores. For one thread at a time.
 *
 * With `on_record`, records end by timeouts, on a timer wheel. Without, they stay until
 * flow_cache_clear, and also have the statistics that `tpm flows` lists.
 */
#pragma once

#include <math.h>

#include "aggregate/sketch.h"
#include "inventory/inventory.h"
#include "protocol/packet_vector.h"
#include "util/map.h"

/* The resolution of the timeouts. */
constexpr uint64_t FLOW_TIMER_TICK_NS = 100 * NS_PER_MS;

/* One direction of a connection. Without packets, `last_ns` is of an earlier record, or 0. */
struct flow_meter {
	alignas(CACHE_LINE) uint64_t flow_tag; /* as in the packet log, or 0 */
	uint64_t packets, bytes;
	uint64_t first_ns, last_ns;
	uint64_t rtt_sum_ns;
	uint32_t rtt_count, retransmissions;
	uint8_t tcp_flags; /* the union of its packets' */
};

/* What only a listing measures of one direction. */
struct flow_spacing {
	alignas(CACHE_LINE) uint64_t gap_sum;
	uint64_t gap_count;
	struct sample_block recent_gaps;
	struct sketch *gaps; /* those before `recent_gaps` */
	uint64_t idle_ns;    /* between connections that reused the 5-tuple */
};

/* The values of IPFIX's flowEndReason (RFC 5102, section 5.11.3). */
enum flow_end_reason {
	FLOW_END_NONE, /* in a listing */
	FLOW_END_IDLE,
	FLOW_END_ACTIVE,
	FLOW_END_CLOSED,
	FLOW_END_FORCED,
	FLOW_END_EVICTED,
};

enum { FORWARD, REVERSE, DIRECTION_COUNT };

/* A view of a record. FORWARD is from the client, unless only the server has packets. */
struct flow_record {
	struct trumpet_flow flow; /* of FORWARD */
	const struct flow_meter *meters[DIRECTION_COUNT];
	enum flow_end_reason end_reason;
	const struct inventory *inventory; /* as it was at the first packet; NULL in a listing */
};

struct flow_record_times {
	uint64_t first_ns, last_ns;
};

/* Of both directions. FORWARD must have packets. */
static inline struct flow_record_times flow_record_get_times(const struct flow_record *record)
{
	const struct flow_meter *forward = record->meters[FORWARD];
	const struct flow_meter *other =
		record->meters[REVERSE]->packets ? record->meters[REVERSE] : forward;

	return (struct flow_record_times){min_u64(forward->first_ns, other->first_ns),
					  max_u64(forward->last_ns, other->last_ns)};
}

/* The mean, in seconds; NaN without a sample. */
static inline double flow_meter_get_rtt(const struct flow_meter *meter)
{
	return meter->rtt_count ? (double)meter->rtt_sum_ns / meter->rtt_count / NS_PER_S : NAN;
}

typedef void flow_record_fn(void *user, const struct flow_record *record);

struct flow_cache_settings {
	size_t memory;
	uint64_t active_timeout_ns, idle_timeout_ns;
	flow_record_fn *on_record;
	void *user;
};

enum { TIMER_BUCKETS = 256 };

struct flow_cache {
	struct flow_cache_settings settings;
	const struct inventory *inventory; /* for new records; set it before flow_cache_add */
	/* A meter's index is twice its connection's, plus 1 if flow_is_descending. */
	struct flow_meter *meters;
	struct flow_spacing *spacings; /* by meter; this and the next are only for a listing */
	uint64_t *first_bytes;	       /* by meter: the volume of packets that have no `iat` */
	struct flow_connection *connections;
	uint32_t capacity, used_count; /* of connections; the used ones include the free list */
	uint32_t free_list;	       /* an index plus 1, or 0 */
	struct map by_flow;
	struct sketch_pool sketches;
	uint64_t lost_count; /* packets that found no memory */
	bool has_lost_samples;

	uint64_t next_tick; /* the timers of all earlier ticks have fired */
	size_t timer_count;
	VECTOR(uint32_t) timers[TIMER_BUCKETS]; /* connections, of which some have another timer */
};

struct log_entry;

/* False when memory runs out; call flow_cache_free in either case. */
bool flow_cache_init(struct flow_cache *cache, const struct flow_cache_settings *settings);
void flow_cache_free(struct flow_cache *cache);

/* `by_slot` is for the entries' core: an initially zero index for each slot of its flow table. */
void flow_cache_add(struct flow_cache *cache, const struct log_entry *entries, size_t count,
		    uint32_t *by_slot);

/* With `on_record` */

/* Fires up to `max_count` timers that are due at `now_ns`, and returns their count. */
size_t flow_cache_expire(struct flow_cache *cache, uint64_t now_ns, size_t max_count);
/* Delivers every record. */
void flow_cache_finish(struct flow_cache *cache);

/* Without `on_record`. Every connection below `used_count` is then in use. */

struct flow_record flow_cache_get_record(const struct flow_cache *cache, uint32_t connection_index);
/* The flow whose packets a meter counts. */
struct trumpet_flow flow_cache_get_flow(const struct flow_cache *cache, uint32_t meter_index);
void flow_cache_prefetch(const struct flow_cache *cache, uint32_t meter_index);
/* The quantile of a meter's gaps; NaN if it has none. */
double flow_cache_get_gap_quantile(struct flow_cache *cache, uint32_t meter_index, double fraction);
void flow_cache_clear(struct flow_cache *cache);
