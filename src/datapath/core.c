/* Creates a core, and divides its memory among its tables. */
#include "datapath/core.h"

/* The sizes of the core's tables. The flow table gets the remaining memory. */
struct memory_budget {
	size_t stats_bytes;
	uint32_t segments, classes, recorded_packets, address_versions;
};

static size_t round_down_pow2(size_t size)
{
	return (size_t)1 << (63 - __builtin_clzll(size));
}

static struct memory_budget divide_budget(size_t memory)
{
	const size_t share = min_u64(round_down_pow2(memory / 7), UINT32_C(1) << 30);

	return (struct memory_budget){
		.stats_bytes = share,
		.segments = share / 2 / sizeof(struct segment_entry),
		.classes = share / 4 / CACHE_LINE,
		.recorded_packets = share / 4 / sizeof(struct recorded_packet),
		.address_versions = share / 128 / sizeof(uint16_t),
	};
}

static void *alloc_array(char **next, size_t count, size_t size)
{
	void *array = *next;

	*next += (count * size + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
	return array;
}

static struct stats_buffer alloc_ring(char **next, size_t size)
{
	return (struct stats_buffer){alloc_array(next, 1, size + size / STATS_OVERHANG_DIVISOR),
				     size / STATS_UNIT_BYTES - 1};
}

static void assign_memory(struct trumpet_core *core, char *next, const char *end)
{
	const struct memory_budget budget = divide_budget(core->settings.memory);
	const size_t classes = budget.classes;

	core->shared.stats.buffer = alloc_ring(&next, budget.stats_bytes);
	core->shared.long_stats.buffer = alloc_ring(&next, budget.stats_bytes);
	core->segments.slots = alloc_array(&next, budget.segments, sizeof(struct segment_entry));
	core->segments.mask = budget.segments - 1;
	core->recorder.ring =
		alloc_array(&next, budget.recorded_packets, sizeof(struct recorded_packet));
	core->recorder.capacity = budget.recorded_packets;
	core->address_versions = alloc_array(&next, budget.address_versions, sizeof(uint16_t));
	core->address_version_mask = budget.address_versions - 1;
	core->classes.capacity = classes;
	core->classes.items = alloc_array(&next, classes, sizeof(struct flow_class));
	core->classes.layouts =
		alloc_array(&next, classes / CLASSES_PER_LAYOUT, sizeof(struct class_layout));
	core->classes.direct =
		alloc_array(&next, classes * DIRECT_SLOTS_PER_CLASS, sizeof(uint32_t));
	core->classes.fields =
		alloc_array(&next, classes * FIELDS_PER_CLASS, sizeof(struct accum_field));
	core->classes.by_signature = alloc_array(&next, classes, sizeof(struct class_cache_entry));
	core->classes.values = alloc_array(&next, classes, sizeof(struct class_fields));
	core->classes.fingerprints = alloc_array(&next, classes, sizeof(uint64_t));
	core->classes.by_hash =
		alloc_array(&next, classes * HASH_SLOTS_PER_CLASS, sizeof(uint32_t));

	const size_t slot_count = (end - next - sizeof(struct tcp_state)) /
				  (sizeof(struct flow) + sizeof(struct tcp_state));
	struct flow *flow_slots = alloc_array(&next, slot_count, sizeof(struct flow));

	flow_table_init(&core->flows, flow_slots, (struct tcp_state *)next,
			slot_count - flow_table_count_slots(0), core->settings.gather != NULL);
}

static size_t get_mapped_bytes(const struct core_settings *settings)
{
	return sizeof(struct trumpet_core) + settings->memory;
}

struct trumpet_core *core_new(const struct core_settings *settings)
{
	static const struct plan no_plan = {.epoch_ns = NS_PER_S, .long_epoch_ns = NS_PER_S};
	struct trumpet_core *core = pages_map(get_mapped_bytes(settings), settings->paging);

	if (!core)
		return NULL;
	core->settings = *settings;
	core->plan = &no_plan;
	core->packets.source = FROM_PACKET;
	core->acks.source = FROM_ACK;
	core->packets.class_table = core->acks.class_table = &core->classes;
	simd_list_parsers(core->simd_parsers);
	core->parser.tunnels = settings->tunnels;
	if (!settings->tunnels.port_count)
		tunnel_settings_init(&core->parser.tunnels, &(struct trumpet_options){0}, NULL);
	core->parser.fragments = &core->fragments;
	core->burst.tunnels = &core->parser.tunnels;
	segmenter_init(&core->offload.segmenter, &core->parser.tunnels);
	core->parser.trust_ip_length = settings->gather != NULL;
	assign_memory(core, (char *)(core + 1), (char *)core + get_mapped_bytes(settings));
	stats_ring_init(&core->stats, &core->shared.stats);
	stats_ring_init(&core->long_stats, &core->shared.long_stats);
	return core;
}

void core_free(struct trumpet_core *core)
{
	pages_unmap(core, get_mapped_bytes(&core->settings));
}

void core_sum_counters(const struct trumpet_core *core, uint64_t values[COUNTER_COUNT])
{
	for (enum counter_id counter = 0; counter < COUNTER_COUNT; counter++)
		values[counter] += counter_get(&core->counters[counter]);
	values[COUNTER_TRANSPORT_CUT] += counter_get(&core->parser.truncated_count);
	values[COUNTER_TUNNELLED] += counter_get(&core->parser.tunnelled_count);
}
