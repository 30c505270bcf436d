#include "host/export/flow_cache.h"

#include "datapath/packet_log.h"

/* A closed connection's record waits this long for the last ACKs and retransmissions. */
constexpr uint64_t LINGER_NS = NS_PER_S;

enum { PREFETCH_TIMERS = 6, MAX_CONNECTIONS = 1 << 30, NO_METER = UINT32_MAX };

struct flow_connection {
	alignas(CACHE_LINE) struct trumpet_flow
		flow; /* not descending; `ip_version` is 0 if free */
	uint8_t client_direction;
	union {
		uint64_t timer_tick; /* NEVER without a timer */
		uint32_t next_free;
	};
	struct inventory *inventory; /* a reference, while its record has packets */
};

static bool is_listing(const struct flow_cache *cache)
{
	return !cache->settings.on_record;
}

static size_t get_connection_bytes(const struct flow_cache *cache)
{
	return sizeof(struct flow_connection) + DIRECTION_COUNT * sizeof(struct flow_meter) +
	       is_listing(cache) * DIRECTION_COUNT *
		       (sizeof(struct flow_spacing) + sizeof(*cache->first_bytes));
}

bool flow_cache_init(struct flow_cache *cache, const struct flow_cache_settings *settings)
{
	*cache = (struct flow_cache){.settings = *settings, .sketches.limit = settings->memory};

	/* The map has up to four slots for each connection. */
	size_t capacity = min_u64(
		settings->memory / (get_connection_bytes(cache) + 4 * sizeof(struct map_slot)) ?: 1,
		MAX_CONNECTIONS);

	/* Pages are faulted in on use, but a small machine refuses to map more than it has. */
	while (!(cache->meters = pages_map(capacity * get_connection_bytes(cache), PAGES_HUGE)))
		if (!(capacity /= 2))
			return false;
	cache->capacity = (uint32_t)capacity;
	cache->connections = (struct flow_connection *)(cache->meters + DIRECTION_COUNT * capacity);
	if (is_listing(cache)) {
		cache->spacings = (struct flow_spacing *)(cache->connections + capacity);
		cache->first_bytes = (uint64_t *)(cache->spacings + DIRECTION_COUNT * capacity);
	}
	return true;
}

void flow_cache_free(struct flow_cache *cache)
{
	pages_unmap(cache->meters, cache->capacity * get_connection_bytes(cache));
	map_free(&cache->by_flow);
	sketch_pool_free(&cache->sketches);
	for (size_t i = 0; i < TIMER_BUCKETS; i++)
		VECTOR_FREE(&cache->timers[i]);
}

static struct flow_meter *get_meters(const struct flow_cache *cache, uint32_t connection_index)
{
	return &cache->meters[(size_t)connection_index * DIRECTION_COUNT];
}

static uint64_t hash_flow(const struct trumpet_flow *flow)
{
	const struct flow_key key = flow_to_key(flow);

	return key_hash(&key, 0);
}

/* Records */

struct trumpet_flow flow_cache_get_flow(const struct flow_cache *cache, uint32_t meter_index)
{
	const struct trumpet_flow *flow = &cache->connections[meter_index / DIRECTION_COUNT].flow;

	return meter_index % DIRECTION_COUNT ? flow_reverse(flow) : *flow;
}

struct flow_record flow_cache_get_record(const struct flow_cache *cache, uint32_t connection_index)
{
	const struct flow_meter *meters = get_meters(cache, connection_index);
	const unsigned client = cache->connections[connection_index].client_direction;
	const unsigned forward =
		meters[client].packets || !meters[!client].packets ? client : !client;

	return (struct flow_record){
		flow_cache_get_flow(cache, connection_index * DIRECTION_COUNT + forward),
		.meters = {&meters[forward], &meters[!forward]}};
}

void flow_cache_prefetch(const struct flow_cache *cache, uint32_t meter_index)
{
	prefetch(&cache->meters[meter_index]);
	prefetch(&cache->meters[meter_index ^ 1]);
	prefetch(&cache->connections[meter_index / DIRECTION_COUNT]);
	if (is_listing(cache)) {
		prefetch(&cache->spacings[meter_index]);
		prefetch(&cache->first_bytes[meter_index]);
	}
}

static NOINLINE void flush_gaps(struct flow_cache *cache, struct flow_spacing *spacing)
{
	cache->has_lost_samples |=
		!sketch_add(&cache->sketches, &spacing->gaps, &spacing->recent_gaps);
	spacing->recent_gaps = (struct sample_block){0};
}

double flow_cache_get_gap_quantile(struct flow_cache *cache, uint32_t meter_index, double fraction)
{
	flush_gaps(cache, &cache->spacings[meter_index]);
	return sketch_quantile(cache->spacings[meter_index].gaps, fraction);
}

void flow_cache_clear(struct flow_cache *cache)
{
	const size_t meter_count = (size_t)cache->used_count * DIRECTION_COUNT;

	memset(cache->meters, 0, meter_count * sizeof(*cache->meters));
	memset(cache->spacings, 0, meter_count * sizeof(*cache->spacings));
	memset(cache->first_bytes, 0, meter_count * sizeof(*cache->first_bytes));
	map_free(&cache->by_flow);
	sketch_pool_reset(&cache->sketches);
	cache->used_count = 0;
	cache->has_lost_samples = false;
}

/* Delivers the connection's packets so far, if any, and starts its next record. */
static void end_record(struct flow_cache *cache, uint32_t index, enum flow_end_reason reason)
{
	struct flow_meter *meters = get_meters(cache, index);
	struct flow_record record = flow_cache_get_record(cache, index);

	record.end_reason = reason;
	record.inventory = cache->connections[index].inventory;
	if (record.meters[FORWARD]->packets)
		cache->settings.on_record(cache->settings.user, &record);
	inventory_assign(&cache->connections[index].inventory, NULL);
	for (size_t i = 0; i < DIRECTION_COUNT; i++)
		meters[i] = (struct flow_meter){.last_ns = meters[i].last_ns};
}

static void remove_connection(struct flow_cache *cache, uint32_t index, enum flow_end_reason reason)
{
	struct flow_connection *connection = &cache->connections[index];

	end_record(cache, index, reason);
	memset(get_meters(cache, index), 0, DIRECTION_COUNT * sizeof(struct flow_meter));
	map_remove(&cache->by_flow, hash_flow(&connection->flow), connection);
	*connection = (struct flow_connection){.next_free = cache->free_list};
	cache->free_list = index + 1;
}

/* Timers */

/* By a RST, or by a FIN in each direction that has packets. */
static bool is_closed(const struct flow_meter meters[DIRECTION_COUNT])
{
	const uint8_t flags = meters[0].tcp_flags | meters[1].tcp_flags;

	return flags & TCP_RST ||
	       (flags & TCP_FIN && (meters[0].tcp_flags & TCP_FIN || !meters[0].packets) &&
		(meters[1].tcp_flags & TCP_FIN || !meters[1].packets));
}

/* Returns when the connection's record ends if it has no more packets, and why. */
static uint64_t get_deadline(const struct flow_cache *cache, uint32_t index,
			     enum flow_end_reason *reason)
{
	const struct flow_meter *meters = get_meters(cache, index);
	const uint64_t last_ns = max_u64(meters[0].last_ns, meters[1].last_ns);
	uint64_t deadline_ns = last_ns + cache->settings.idle_timeout_ns;

	*reason = is_closed(meters) ? FLOW_END_CLOSED : FLOW_END_IDLE;
	if (*reason == FLOW_END_CLOSED)
		deadline_ns = min_u64(deadline_ns, last_ns + LINGER_NS);
	for (size_t i = 0; i < DIRECTION_COUNT; i++) {
		if (meters[i].packets &&
		    meters[i].first_ns + cache->settings.active_timeout_ns < deadline_ns) {
			deadline_ns = meters[i].first_ns + cache->settings.active_timeout_ns;
			*reason = FLOW_END_ACTIVE;
		}
	}
	return deadline_ns;
}

/* A packet only postpones most deadlines, so a timer may be early. It is then set again. */
static void set_timer(struct flow_cache *cache, uint32_t index)
{
	enum flow_end_reason reason;
	const uint64_t due_tick =
		(get_deadline(cache, index, &reason) - 1) / FLOW_TIMER_TICK_NS + 1;
	const uint64_t tick =
		min_u64(max_u64(due_tick, cache->next_tick), cache->next_tick + TIMER_BUCKETS - 1);

	if (tick < cache->connections[index].timer_tick &&
	    VECTOR_PUSH(&cache->timers[tick % TIMER_BUCKETS], index)) {
		cache->connections[index].timer_tick = tick;
		cache->timer_count++;
	}
}

/* Removes a timer from the tick's bucket. False if its connection has another timer by now. */
static bool pop_timer(struct flow_cache *cache, uint64_t tick, uint32_t *index)
{
	auto bucket = &cache->timers[tick % TIMER_BUCKETS];

	*index = bucket->items[--bucket->count];
	cache->timer_count--;
	if (bucket->count >= PREFETCH_TIMERS)
		flow_cache_prefetch(cache, bucket->items[bucket->count - PREFETCH_TIMERS] *
						   DIRECTION_COUNT);
	return cache->connections[*index].flow.ip_version &&
	       cache->connections[*index].timer_tick == tick;
}

static void fire_timer(struct flow_cache *cache, uint32_t index, uint64_t time_ns)
{
	enum flow_end_reason reason;
	const bool is_due = get_deadline(cache, index, &reason) <= time_ns;

	if (is_due && reason != FLOW_END_ACTIVE)
		return remove_connection(cache, index, reason);
	/* The connection stays, so that its next record has the same client. */
	if (is_due)
		end_record(cache, index, reason);
	cache->connections[index].timer_tick = NEVER;
	set_timer(cache, index);
}

size_t flow_cache_expire(struct flow_cache *cache, uint64_t now_ns, size_t max_count)
{
	const uint64_t last_tick = now_ns / FLOW_TIMER_TICK_NS;
	size_t count = 0;
	uint32_t index;

	while (count < max_count && cache->next_tick <= last_tick) {
		if (!cache->timers[cache->next_tick % TIMER_BUCKETS].count) {
			cache->next_tick =
				cache->timer_count ? cache->next_tick + 1 : last_tick + 1;
			continue;
		}
		if (pop_timer(cache, cache->next_tick, &index))
			fire_timer(cache, index, now_ns);
		count++;
	}
	return count;
}

/* Removes the connection whose timer is next. */
static void evict_connection(struct flow_cache *cache)
{
	uint32_t index;

	for (uint64_t tick = cache->next_tick; cache->timer_count; tick++)
		while (cache->timers[tick % TIMER_BUCKETS].count)
			if (pop_timer(cache, tick, &index))
				return remove_connection(cache, index, FLOW_END_EVICTED);
}

void flow_cache_finish(struct flow_cache *cache)
{
	for (uint32_t i = 0; i < cache->used_count; i++)
		end_record(cache, i,
			   is_closed(get_meters(cache, i)) ? FLOW_END_CLOSED : FLOW_END_FORCED);
}

/* Packets */

static bool has_flow(const void *connection, const void *flow)
{
	return !memcmp(&((const struct flow_connection *)connection)->flow, flow,
		       sizeof(struct trumpet_flow));
}

/* NULL if there is no memory. `direction` is that of the first packet. */
static struct flow_connection *add_connection(struct flow_cache *cache,
					      const struct trumpet_flow *flow, uint64_t hash,
					      unsigned direction)
{
	enum { PREFETCH_CONNECTIONS = 4 };

	if (!cache->free_list && cache->used_count == cache->capacity)
		evict_connection(cache);

	const uint32_t index = cache->free_list ? cache->free_list - 1 : cache->used_count;
	struct flow_connection *connection = &cache->connections[index];

	if (index == cache->capacity || !map_add(&cache->by_flow, hash, connection))
		return NULL;
	if (cache->free_list)
		cache->free_list = connection->next_free;
	else
		cache->used_count++;

	const uint32_t next_index =
		cache->free_list ? cache->free_list - 1
				 : min_u64(index + PREFETCH_CONNECTIONS, cache->capacity - 1);

	flow_cache_prefetch(cache, next_index * DIRECTION_COUNT);
	/* Until a SYN shows the client, the lower port is the server's. */
	*connection = (struct flow_connection){*flow, flow->src_port != flow->dst_port || direction,
					       .timer_tick = NEVER};
	return connection;
}

/* Returns the index of the meter for the entry's flow, or NO_METER. */
static NOINLINE uint32_t find_meter(struct flow_cache *cache, const struct log_entry *entry)
{
	const struct flow_key key = recorded_packet_get_key(&entry->packet);
	const struct trumpet_flow logged = flow_from_key(&key), reversed = flow_reverse(&logged);
	const unsigned direction =
		flow_is_descending(entry->tag & LOG_REVERSED ? &reversed : &logged);
	const struct trumpet_flow *flow = flow_is_descending(&logged) ? &reversed : &logged;
	const uint64_t hash = hash_flow(flow);
	struct flow_connection *connection = map_find(&cache->by_flow, hash, has_flow, flow);

	/* An RTT alone starts no exported record. */
	if (!connection && (is_listing(cache) || !(entry->tag & LOG_RTT)))
		connection = add_connection(cache, flow, hash, direction);
	if (!connection) {
		cache->lost_count += !(entry->tag & LOG_RTT);
		return NO_METER;
	}

	const uint32_t index =
		(uint32_t)(connection - cache->connections) * DIRECTION_COUNT + direction;

	cache->meters[index].flow_tag = log_entry_get_flow_tag(entry);
	return index;
}

static ALWAYS_INLINE void count_packet(struct flow_meter *meter, const struct log_entry *entry)
{
	meter->packets++;
	meter->bytes += entry->packet.volume;
	meter->first_ns = min_u64(meter->first_ns, entry->packet.time_ns);
	meter->last_ns = max_u64(meter->last_ns, min_u64(entry->packet.time_ns, NEVER));
	meter->retransmissions += !!(entry->tag & LOG_LOST);
	meter->tcp_flags |= recorded_packet_get_tcp_flags(&entry->packet);
}

/* For a meter's first packet, and for those that open or close a connection. */
static NOINLINE void count_boundary_packet(struct flow_cache *cache, uint32_t meter_index,
					   const struct log_entry *entry)
{
	const uint32_t index = meter_index / DIRECTION_COUNT;
	const uint8_t flags = recorded_packet_get_tcp_flags(&entry->packet);
	struct flow_meter *meter = &cache->meters[meter_index];

	if (!is_listing(cache) && (flags & (TCP_SYN | TCP_ACK)) == TCP_SYN &&
	    is_closed(get_meters(cache, index)))
		end_record(cache, index, FLOW_END_CLOSED);
	if (flags & TCP_SYN)
		cache->connections[index].client_direction =
			meter_index % DIRECTION_COUNT != !!(flags & TCP_ACK);
	if (is_listing(cache) && (!meter->packets || entry->tag & LOG_FIRST)) {
		cache->first_bytes[meter_index] += entry->packet.volume;
		cache->spacings[meter_index].idle_ns +=
			meter->packets ? sub_saturate_u64(entry->packet.time_ns, meter->last_ns)
				       : 0;
	}
	if (!meter->packets && !cache->meters[meter_index ^ 1].packets && cache->inventory)
		inventory_assign(&cache->connections[index].inventory, cache->inventory);
	if (!meter->packets)
		meter->first_ns = meter->last_ns = min_u64(entry->packet.time_ns, NEVER);
	count_packet(meter, entry);
	if (!is_listing(cache))
		set_timer(cache, index);
}

static ALWAYS_INLINE void add_gap(struct flow_cache *cache, struct flow_spacing *spacing,
				  uint32_t gap)
{
	spacing->gap_sum += gap;
	spacing->gap_count++;
	spacing->recent_gaps.values[spacing->recent_gaps.count++] = sketch_round(gap);
	if (UNLIKELY(spacing->recent_gaps.count == SAMPLE_BLOCK_CAPACITY))
		flush_gaps(cache, spacing);
}

static ALWAYS_INLINE void add_entry(struct flow_cache *cache, const struct log_entry *entry,
				    uint32_t *by_slot, bool has_spacings)
{
	uint32_t index = by_slot[entry->slot];

	if (UNLIKELY(cache->meters[index].flow_tag != log_entry_get_flow_tag(entry))) {
		if ((index = find_meter(cache, entry)) == NO_METER)
			return;
		by_slot[entry->slot] = index;
	}

	struct flow_meter *meter = &cache->meters[index];

	if (entry->tag & LOG_RTT) {
		meter->rtt_sum_ns += entry->packet.seq_ack;
		meter->rtt_count++;
		return;
	}
	if (UNLIKELY(!meter->packets || entry->tag & LOG_FIRST ||
		     recorded_packet_get_tcp_flags(&entry->packet) & (TCP_SYN | TCP_FIN | TCP_RST)))
		count_boundary_packet(cache, index, entry);
	else
		count_packet(meter, entry);
	if (has_spacings && LIKELY(entry->tag & LOG_HAS_GAP))
		add_gap(cache, &cache->spacings[index], entry->gap);
}

/* A pipeline, so that the cache misses of later entries overlap with the work on this one. */
static ALWAYS_INLINE void add_entries(struct flow_cache *cache, const struct log_entry *entries,
				      size_t count, uint32_t *by_slot, bool has_spacings)
{
	for (size_t i = 0; i < count + 2 * LOG_PIPELINE_STEP; i++) {
		const size_t indexed = i - LOG_PIPELINE_STEP, ready = i - 2 * LOG_PIPELINE_STEP;

		if (i < count)
			prefetch(&by_slot[entries[i].slot]);
		if (indexed < count) {
			const uint32_t index = by_slot[entries[indexed].slot];

			prefetch(&cache->meters[index]);
			if (has_spacings)
				prefetch(&cache->spacings[entries[indexed].tag & LOG_RTT ? 0
											 : index]);
		}
		if (ready < count)
			add_entry(cache, &entries[ready], by_slot, has_spacings);
	}
}

CLONED void flow_cache_add(struct flow_cache *cache, const struct log_entry *entries, size_t count,
			   uint32_t *by_slot)
{
	if (is_listing(cache))
		add_entries(cache, entries, count, by_slot, true);
	else
		add_entries(cache, entries, count, by_slot, false);
}
