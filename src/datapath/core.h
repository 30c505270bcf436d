/*
 * One core's datapath. It matches each packet to a flow and a class, and scatters its measures into
 * accumulators in the stats ring. After core_new it never allocates, locks or blocks.
 *
 * All its times are on the caller's clock: it reads a clock itself only to sample its own cost. One
 * thread at a time uses a core. The host reads `shared`, `counters` and `recorder` concurrently.
 */
#pragma once

#include "datapath/burst.h"
#include "datapath/class_table.h"
#include "datapath/duplicates.h"
#include "datapath/msg_bus.h"
#include "datapath/offload.h"
#include "datapath/overload.h"
#include "datapath/recorder.h"
#include "datapath/sample_batch.h"
#include "datapath/segment_ring.h"
#include "datapath/simd/simd_parser.h"
#include "datapath/transaction_table.h"
#include "inventory/timeline.h"
#include "util/counter_ids.h"
#include "util/pages.h"

enum {
	DEFAULT_CORE_MEMORY = 250 * 1000 * 1000,
	MIN_CORE_MEMORY = 1 << 20,
	MAX_BURST_PACKETS = UINT16_MAX,
	SOURCE_CACHE_SIZE = 4096,
	TUNNEL_CACHE_BITS = 10,
	CACHED_CONNECTION_FLOWS = 4096, /* this many stay in the cache with all their state */
	ACCUM_CACHE_SIZE = 2048,
};

/* A live timestamp further than this behind the core's time is treated as a clock step. */
constexpr uint64_t MAX_LATENESS_NS = 20 * NS_PER_MS;

/* `is_burst` holds from the `packets`th consecutive packet with an `iat` below `pause_ns`. */
struct burst_rule {
	uint32_t packets;
	uint64_t pause_ns;
};

struct core_settings {
	size_t memory;
	enum paging paging;
	struct burst_rule burst_rule;
	struct tunnel_settings tunnels; /* all zeros is the default */
	bool dedup;
	bool slow_path_only;		 /* for tests, which compare the other paths with it */
	uint64_t (*read_clock_ns)(void); /* to sample costs; may be NULL */
	/* Set only in a replay: drains the stats ring on the core's own thread. */
	void (*gather)(void *owner);
	void *owner;
};

/* The paths of the second pass. Each accepts fewer packets than the one before, and is faster. */
enum packet_path {
	PATH_SLOW,
	PATH_BATCH, /* runs of in-order packets of known flows */
	PATH_COUNT, /* packets that only add to the packet and byte counts */
};

/* Caches the flow `state` for a pair of outer IPv4 addresses under the current plan; 0 is empty. */
struct tunnel_cache_entry {
	uint64_t addresses;
	uint8_t state;
};

/* Where a flow's ACCUM_FLOW accumulator is, if flow.accum holds another position. */
struct accum_cache_entry {
	const struct flow *flow;
	uint64_t position;
};

struct trumpet_core {
	/* The members that every packet touches come first. */
	uint64_t now_ns,
		next_tick_ns;	 /* now_ns never decreases; a tick is 1 ms, or a shorter slice */
	uint64_t last_packet_ns; /* now_ns at the latest measured packet */
	uint32_t packet_serial, shed_bytes;
	const struct plan *plan;
	struct stats_ring stats, long_stats;
	struct flow_table flows;
	struct class_table classes;
	struct segment_ring segments;
	struct recorder recorder;
	struct packet_log *log; /* NULL unless the monitor exports; its exporter owns it */
	uint64_t record_mask;	/* the packets of the burst that the recorder is to get */

	uint64_t epoch_start_ns, epoch_end_ns;
	uint64_t long_epoch_start_ns; /* of the open accumulators in `long_stats` */
	uint32_t long_epoch_serial;   /* packet_serial at that time */
	uint64_t stepped_back_from_ns;
	/* When packet_serial entered its current quarter of 2^32, and the two before that. */
	uint64_t quarter_start_ns[3];
	uint32_t serial_quarter;
	bool running;	   /* it has been given a time since it was opened or paused */
	bool publish_soon; /* publish at the next tick, not at the end of the epoch */
	bool sweep_due;
	bool has_outer_sides;  /* some flow has FLOW_OUTER_SIDES under this plan */
	bool has_stale_accums; /* `stats` was rebased; see accumulator.h */
	uint32_t new_flows;    /* in the previous burst */
	bool had_ack;	       /* the previous burst had an ACK for a known flow */
	enum packet_path path; /* the fastest for the previous packet, and so tried for the next */
	struct core_settings settings;
	/* The version at now_ns. The host frees it once the core has taken a newer timeline. */
	const struct inventory *inventory;
	const struct inventory_timeline *inventory_timeline;
	uint64_t inventory_digest, inventory_due_ns;
	struct overload overload;
	uint32_t burst_count, simd_backoff;
	enum simd_scope simd_scope; /* for the next burst */
	simd_parser_fn *simd_parsers[MAX_SIMD_PARSERS + 1];
	bool needs_fixup; /* the previous burst had mbufs that SIMD cannot load */
	struct {
		uint64_t start_ns; /* 0 unless this burst is timed */
		uint32_t flows, clock_reads;
		uint64_t flows_ns;
	} timing;

	struct burst burst;
	struct sample_batch packets, acks;
	_Atomic uint64_t counters[COUNTER_COUNT];
	struct core_shared shared;
	struct msg_endpoint endpoint;
	uint32_t sources_this_second;
	uint64_t source_cache[SOURCE_CACHE_SIZE];
	struct tunnel_cache_entry tunnel_cache[1 << TUNNEL_CACHE_BITS];
	/* By address hash: the latest plan version that classified a flow with that address. */
	_Atomic uint16_t *address_versions;
	uint32_t address_version_mask;
	struct packet_parser parser;
	struct offload offload;
	struct duplicate_filter duplicates;
	struct fragment_cache fragments;
	struct accum_cache_entry accum_cache[ACCUM_CACHE_SIZE];
};

/* The host must set `endpoint` and offer a plan before first use. NULL when memory runs out. */
struct trumpet_core *core_new(const struct core_settings *settings);
void core_free(struct trumpet_core *core);
/* From any thread: adds the core's counters to `values`. */
void core_sum_counters(const struct trumpet_core *core, uint64_t values[COUNTER_COUNT]);

static inline void core_add_counter(struct trumpet_core *core, enum counter_id counter,
				    uint64_t amount)
{
	counter_add(&core->counters[counter], amount);
}

/*
 * Observes those of up to BURST_FRAMES mbufs that lack `mbuf_flag` in `ol_flags`, and sets it,
 * which saves the caller a pass. They are then in core->burst, or in core->offload if the burst has
 * an `offloaded_mask`.
 */
void core_observe_unflagged(struct trumpet_core *core, struct rte_mbuf *const *mbufs,
			    uint32_t count, uint64_t now_ns, uint32_t flags, uint64_t mbuf_flag);

/* As trumpet_observe_mbufs, for the packets of several ports, each with its time and interface. */
void core_observe_merged_mbufs(struct trumpet_core *core, struct rte_mbuf *const *mbufs,
			       const uint64_t *times_ns, const uint16_t *interfaces, uint16_t count,
			       uint32_t flags);

/*
 * As trumpet_observe_frames, for a host that rewrites packets. Each frame has a departure or NULL,
 * and is measured as it is. With a departure's header, both address pairs decide which host counts
 * it; see plan_get_rewritten_side_mask. With its flow, the frame acknowledges the reverse of that
 * flow. Adjacent frames with the same pointer are measured as one burst, which is faster.
 */
void core_observe_rewritten_frames(struct trumpet_core *core, const struct trumpet_frame *frames,
				   const struct departure *const *departures, uint32_t count);

/* core_time.c */

/* As trumpet_core_missed, for the time that a step of the clock skipped or will repeat. */
void core_report_clock_step(struct trumpet_core *core, uint64_t previous_ns, uint64_t after_ns);

/* Advances to a time outside the current tick. False if packets of that time must be skipped. */
bool core_tick(struct trumpet_core *core, uint64_t time_ns);
/* Called before each burst: installs a pending plan and handles other cores' messages. */
void core_enter(struct trumpet_core *core, uint64_t time_ns);
/* Publishes the stats ring and the core's time to the host. It may invalidate every class. */
void core_publish(struct trumpet_core *core);
/* Invalidates every class, after it has handed over the samples and accumulators that name one. */
void core_reset_classes(struct trumpet_core *core, struct core_plan *core_plan);

/* Whether now_ns may be set to `time_ns` without core_tick. */
static ALWAYS_INLINE bool core_is_in_tick(const struct trumpet_core *core, uint64_t time_ns)
{
	return time_ns >= core->now_ns && time_ns < core->next_tick_ns;
}

static ALWAYS_INLINE bool core_advance(struct trumpet_core *core, uint64_t time_ns)
{
	if (UNLIKELY(!core_is_in_tick(core, time_ns)))
		return core_tick(core, time_ns);
	core->now_ns = time_ns;
	return true;
}

/* sample_batch.c */

/* Adds all pending samples to the accumulators. sample_batch.h says when that is required. */
void core_flush_samples(struct trumpet_core *core);
/* The same, but only if `flow` has a pending sample. */
void core_flush_flow_samples(struct trumpet_core *core, const struct flow *flow);

/* ownership.c */

/* As plan_get_side_mask, and records that the core has seen the addresses. */
uint8_t core_find_side_mask(const struct trumpet_core *core, const struct address_pair *pair);
/* These two return a flow's `state`. */
uint8_t core_find_tunnel_state(const struct trumpet_core *core, const uint8_t *outer,
			       bool reversed);
uint8_t core_find_rewritten_state(const struct trumpet_core *core, size_t index, bool reversed);
/*
 * From any thread: whether a flow with the address may have had packets under one of these plan
 * versions. There are false positives, in proportion to the number of addresses seen.
 */
bool core_has_seen_address(const struct trumpet_core *core, u128 address, uint16_t first_version,
			   uint16_t last_version);
/* Reports the source addresses of the burst's TRUMPET_SENT_HERE packets to the host. */
void core_report_sources(struct trumpet_core *core);
/* Reports a packet that came from another host with a source in the plan's `contested` set. */
void core_check_remote_source(struct trumpet_core *core, size_t index);

/* True if packet_serial cannot have wrapped since `time_ns`, so that `gap` is defined. */
static ALWAYS_INLINE bool core_is_serial_recent(const struct trumpet_core *core, uint64_t time_ns)
{
	return time_ns >= core->quarter_start_ns[ARRAY_SIZE(core->quarter_start_ns) - 1];
}

/* match.c */

/* An extra bit in a packet's variable mask: it is the first of its flow or connection. */
enum { FIRST_IN_FLOW = VARS_ALWAYS << 1 };

/* A packet of the current burst, and its timestamp. */
struct packet_arrival {
	size_t index; /* in core->burst */
	uint64_t time_ns;
};

static ALWAYS_INLINE uint8_t core_get_tunnel_state(struct trumpet_core *core, size_t index,
						   bool reversed)
{
	if (UNLIKELY(core->burst.departure))
		return core_find_rewritten_state(core, index, reversed);

	struct packet scratch;
	const uint8_t *outer = burst_get_packet(&core->burst, index, &scratch)->outer;

	if (UNLIKELY(ip_get_family(outer) != IPV4))
		return core_find_tunnel_state(core, outer, reversed);

	const uint64_t pair = load_raw64(outer + IPV4_ADDRESSES),
		       addresses = reversed ? pair << 32 | pair >> 32 : pair;
	struct tunnel_cache_entry *entry =
		&core->tunnel_cache[addresses * HASH_GOLDEN_RATIO >> (64 - TUNNEL_CACHE_BITS)];

	if (UNLIKELY(entry->addresses != addresses || !entry->state))
		*entry = (struct tunnel_cache_entry){addresses,
						     core_find_tunnel_state(core, outer, reversed)};
	return entry->state;
}

/* The `state` of a confirmed flow that has this packet, or with `reversed` this packet's ACK. */
static ALWAYS_INLINE uint8_t core_get_flow_state(struct trumpet_core *core, size_t index,
						 bool reversed)
{
	return UNLIKELY(core->burst.tunnel_mask >> index & 1) && core->plan->by_owner
		       ? core_get_tunnel_state(core, index, reversed)
		       : 0;
}

/*
 * Locates and prefetches the cached classes of the packets in `mask`, so that the misses overlap.
 */
void core_prefetch_classes(struct trumpet_core *core, uint64_t mask);
/*
 * Gives `flow` its class under the current plan, with the fields of its latest packet. On failure
 * it marks the current time partial.
 */
bool core_reclassify(struct trumpet_core *core, struct flow *flow, const struct flow_key *key,
		     uint8_t state);

/* Whether packet `index` has the VARYING_FIELDS of its flow's class, which must be valid. */
static ALWAYS_INLINE bool core_has_same_fields(const struct trumpet_core *core,
					       const struct flow *flow, size_t index)
{
	return core->classes.fingerprints[flow->class & (core->classes.capacity - 1)] ==
	       core->burst.fingerprints[index];
}

struct flow_admission {
	struct flow *flow; /* NULL if the packet is not to be measured */
	uint32_t var_mask;
};

/*
 * Inserts, confirms, classifies or sheds the flow of packet `index`. `flow` is NULL if it is new.
 */
struct flow_admission core_admit_flow(struct trumpet_core *core, size_t index, struct flow *flow);
