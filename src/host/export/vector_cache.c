#include "host/export/vector_cache.h"

#include "datapath/packet_log.h"

enum { VECTOR_COUNT = 1 << 17, VECTOR_PACKET_BYTES = 328, PREFETCH_VECTORS = 4 };

struct open_vector {
	alignas(CACHE_LINE) uint64_t flow_tag; /* 0 once it takes no more packets */
	struct vector_state state;
	uint32_t packet_count, size;

	uint64_t first_ns;
	struct trumpet_flow flow;
	uint8_t packets[VECTOR_PACKET_BYTES];
};
static_assert(sizeof(struct open_vector) == 7 * CACHE_LINE, "an odd stride uses every cache set");
static_assert(VECTOR_PACKET_BYTES / 2 <= TRUMPET_MAX_VECTOR_PACKETS, "a packet has two bytes");

bool vector_cache_init(struct vector_cache *cache, encoded_vector_fn *on_vector, void *user)
{
	*cache = (struct vector_cache){
		pages_map(VECTOR_COUNT * sizeof(struct open_vector), PAGES_HUGE),
		.on_vector = on_vector, .user = user};
	return cache->vectors;
}

void vector_cache_free(struct vector_cache *cache)
{
	pages_unmap(cache->vectors, VECTOR_COUNT * sizeof(struct open_vector));
}

static struct open_vector *get_vector(const struct vector_cache *cache, uint64_t position)
{
	return &cache->vectors[position % VECTOR_COUNT];
}

static void deliver_oldest(struct vector_cache *cache)
{
	struct open_vector *vector = get_vector(cache, cache->tail++);
	const struct open_vector *soon = get_vector(cache, cache->tail + PREFETCH_VECTORS);

	prefetch(get_vector(cache, cache->tail + 2 * PREFETCH_VECTORS));
	prefetch_bytes(&soon->first_ns, CACHE_LINE + soon->size);
	vector->flow_tag = 0;
	cache->on_vector(cache->user, &(struct encoded_vector){&vector->flow, vector->packet_count,
							       vector->size, vector->packets});
}

/* Returns the index of a new vector for the entry's flow. */
static NOINLINE uint32_t open_vector(struct vector_cache *cache, const struct log_entry *entry)
{
	if (cache->head - cache->tail == VECTOR_COUNT)
		deliver_oldest(cache);

	const struct flow_key key = recorded_packet_get_key(&entry->packet);
	struct open_vector *vector = get_vector(cache, cache->head++);

	prefetch_bytes(get_vector(cache, cache->head + PREFETCH_VECTORS), 3 * CACHE_LINE);
	vector->flow_tag = log_entry_get_flow_tag(entry);
	vector->state = (struct vector_state){0};
	vector->packet_count = vector->size = 0;
	vector->first_ns = entry->packet.time_ns;
	vector->flow = flow_from_key(&key);
	return (uint32_t)(vector - cache->vectors);
}

static ALWAYS_INLINE void add_entry(struct vector_cache *cache, const struct log_entry *entry,
				    uint32_t *by_slot)
{
	struct trumpet_packet packet = recorded_packet_get_headers(&entry->packet);
	struct open_vector *vector = &cache->vectors[by_slot[entry->slot]];

	packet.time_ns = min_u64(packet.time_ns, NEVER);
	if (UNLIKELY(vector->flow_tag != log_entry_get_flow_tag(entry) ||
		     vector->size > VECTOR_PACKET_BYTES - MAX_VECTOR_PACKET_BYTES ||
		     packet.time_ns < vector->state.last_ns))
		vector = &cache->vectors[by_slot[entry->slot] = open_vector(cache, entry)];

	const uint8_t *end =
		vector_store_packet(vector->packets + vector->size, &vector->state, &packet);

	vector->size = (uint32_t)(end - vector->packets);
	vector->packet_count++;
}

/* A pipeline, so that the cache misses of later entries overlap with the work on this one. */
CLONED void vector_cache_add(struct vector_cache *cache, const struct log_entry *entries,
			     size_t count, uint32_t *by_slot)
{
	const struct open_vector *const vectors = cache->vectors;

	for (size_t i = 0; i < count + 3 * LOG_PIPELINE_STEP; i++) {
		const size_t indexed = i - LOG_PIPELINE_STEP, sized = i - 2 * LOG_PIPELINE_STEP,
			     ready = i - 3 * LOG_PIPELINE_STEP;

		if (i < count)
			prefetch(&by_slot[entries[i].slot]);
		if (indexed < count)
			prefetch(&vectors[by_slot[entries[indexed].slot]]);
		if (sized < count) {
			const struct open_vector *vector = &vectors[by_slot[entries[sized].slot]];

			prefetch_bytes(vector->packets + vector->size, 3 * sizeof(uint64_t));
		}
		if (ready < count && !(entries[ready].tag & LOG_RTT))
			add_entry(cache, &entries[ready], by_slot);
	}
}

size_t vector_cache_expire(struct vector_cache *cache, uint64_t now_ns, size_t max_count)
{
	size_t count = 0;

	for (;
	     count < max_count && cache->tail != cache->head &&
	     min_u64(get_vector(cache, cache->tail)->first_ns, NEVER) + MAX_VECTOR_AGE_NS <= now_ns;
	     count++)
		deliver_oldest(cache);
	return count;
}
