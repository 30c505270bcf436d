/*
 * A core's flows: one cache line each, in a table with linear probing and a secret hash. The core
 * supplies the memory, and only its thread uses the table. Each home slot stores the maximum probe
 * distance of its flows, so a lookup stops early and a removal leaves no tombstone.
 *
 * A slot is in one of four states:
 * - free: id.b is 0. A flow is freed when it has been idle for FLOW_IDLE_TIMEOUT_NS, when a SYN in
 *   the reverse direction starts a new connection, or when another core takes it over.
 * - shed: FLOW_SHED and FLOW_UNCONFIRMED. Under overload a new flow has no class and is not
 *   measured, until its bytes reach the core's shed_bytes. It then becomes unconfirmed.
 * - unconfirmed: FLOW_UNCONFIRMED. One packet was measured; the next confirms the flow.
 * - confirmed: neither bit.
 * In the last two, `class` may have been invalidated; the next packet then classifies it again.
 *
 * In a full table a new flow evicts only one that is unconfirmed, ended or idle, so a flood never
 * evicts an active connection. Recent unconfirmed flows go last, since a second packet may follow.
 */
#pragma once

#include "datapath/stats_ring.h"
#include "packet/packet.h"
#include "util/hash.h"

/*
 * Exact for untunnelled IPv4. For other flows, the fields that do not fit are hashed into both
 * words with separate secrets, so any two flows collide with a probability of 2^-63.
 */
struct flow_id {
	uint64_t a, b; /* b is 0 in a free slot */
};

constexpr uint64_t FLOW_ID_IN_USE = UINT64_C(1) << 63;

struct flow_id_secret {
	uint64_t source, destination, ports_tags, vni;
};

enum flow_flag {
	FLOW_TCP_TRACKED = 1 << 0, /* some event reads state of this flow or its reverse */
	FLOW_SEQ_VALID = 1 << 1,   /* first_seq and next_seq are set */
	FLOW_SENT_SYN = 1 << 2,
	FLOW_SCALE_KNOWN = 1 << 3,
	FLOW_SENT_FIN = 1 << 4,
	FLOW_ENDED = 1 << 5, /* by FIN or RST */
	FLOW_HAS_TCP_STATE = 1 << 6,
	FLOW_HAD_GAP = 1 << 7, /* a sequence gap may be among its segments */
};

/*
 * Bits of flow.state. With FLOW_OUTER_SIDES, the two low bits are the side mask, which came from
 * tunnel or NAT addresses and not from the flow key.
 */
enum {
	FLOW_OUTER_SIDES = 1 << 2,
	FLOW_UNCONFIRMED = 1 << 3,
	FLOW_SHED = 1 << 4,
};

/* Which end of its connection sends a flow. */
enum flow_role { ROLE_UNKNOWN, ROLE_CLIENT, ROLE_SERVER };

struct flow {
	struct flow_id id;
	uint64_t last_ns;
	union {
		struct {
			/* The prediction of its last segment; 0 after a SYN, FIN or RST. */
			uint64_t predicted;
			uint32_t first_seq, next_seq;
		};
		struct { /* with FLOW_SHED */
			uint64_t bytes;
			uint32_t epoch_packets, epoch_bytes;
		} shed;
	};
	uint64_t burst_length : 16;	/* closely spaced packets so far, capped below a burst */
	uint64_t role : 2;		/* an enum flow_role */
	uint64_t accum : POSITION_BITS; /* its own accumulator or its class's; see accumulator.h */
	uint32_t class;
	union {
		uint32_t last_serial;  /* see flow_get_last_serial */
		uint32_t tcp_state_id; /* with FLOW_HAS_TCP_STATE */
	};
	uint32_t last_segment; /* the id of its highest segment, or 0 */
	uint8_t state, flags;
	uint8_t scale : 4;
	uint8_t one_way_segments : 3; /* stored before its first ACK */
	bool is_count_only : 1;	      /* its class has CLASS_COUNT_ONLY */
	uint8_t max_probe_distance;   /* belongs to the slot, not to the flow in it */
};
static_assert(sizeof(struct flow) == CACHE_LINE, "a flow is one cache line");

/*
 * The state that ACKs give a flow. Many flows never need it, so it comes from a pool, which also
 * keeps the entries in use on few pages.
 */
struct tcp_state {
	union {
		uint32_t last_serial;
		uint32_t next_free;
	};
	uint32_t ack_cursor, seek_cursor; /* segment ids: where the last ACK and seek ended */
	uint32_t acked, min_rtt_ns, dup;
	uint32_t wraps;	 /* how often next_seq has passed first_seq */
	uint16_t window; /* of the last ACK, before scaling by `shift` */
	uint8_t shift : 5;
	bool has_ack : 1;
	bool no_retransmits; /* no segment above `acked` was retransmitted */
};
static_assert(2 * sizeof(struct tcp_state) == CACHE_LINE, "none lies across two cache lines");

#define RTT_UNKNOWN UINT32_MAX

enum { MAX_PROBE_DISTANCE = UINT8_MAX };
constexpr uint64_t FLOW_IDLE_TIMEOUT_NS = 150 * NS_PER_S;

struct flow_table {
	struct flow *slots; /* home_count, MAX_PROBE_DISTANCE more, and one scratch slot */
	uint64_t home_count;
	uint64_t secret[3];
	struct flow_id_secret id_secrets[2];
	struct tcp_state *tcp_states;
	uint32_t tcp_states_used, free_tcp_state; /* the second heads the free list, or is 0 */
	uint64_t count, capacity;
	uint64_t evicted_count, evicted_ns;
	uint64_t cursor, scanned_ns, scan_due_ns; /* of the expiry scan */
	uint32_t segment_id; /* a recent one, against which the scan ages segment links */
};

static inline size_t flow_table_count_slots(size_t home_count)
{
	return home_count + MAX_PROBE_DISTANCE + 1;
}

/*
 * Both arrays must be zeroed. `slots` has flow_table_count_slots entries, and `tcp_states` one
 * more. A `deterministic` table has fixed secrets, for replays.
 */
void flow_table_init(struct flow_table *table, struct flow *slots, struct tcp_state *tcp_states,
		     size_t home_count, bool deterministic);

/* One term of UMAC's universal hash NH (RFC 4418), which SIMD can also compute. */
static ALWAYS_INLINE uint64_t nh_hash_word(uint64_t word, uint64_t secret)
{
	return (uint64_t)((uint32_t)word + (uint32_t)secret) *
	       ((uint32_t)(word >> 32) + (uint32_t)(secret >> 32));
}

static ALWAYS_INLINE struct flow_id flow_id_from_packet(const struct flow_table *table,
							const struct packet *packet, bool reversed)
{
	const uint32_t ports = reversed ? packet->ports << 16 | packet->ports >> 16 : packet->ports;
	const uint64_t ports_tags = (uint64_t)packet->tags << 32 | ports;
	uint64_t id[2];

	if (LIKELY(!(packet->tags & TAGS_IPV6))) {
		const uint64_t pair = load_raw64(packet->ip + IPV4_ADDRESSES);

		id[0] = reversed ? pair << 32 | pair >> 32 : pair;
		id[1] = ports_tags;
	} else {
		const uint8_t *from = packet->ip + IPV6_ADDRESSES + (reversed ? sizeof(u128) : 0);
		const uint8_t *to = packet->ip + IPV6_ADDRESSES + (reversed ? 0 : sizeof(u128));
		/* FLOW_ID_IN_USE overwrites this address bit, so it is hashed instead. */
		const uint64_t top_bit = load_raw64(to + 8) & FLOW_ID_IN_USE;

		for (size_t half = 0; half < 2; half++) {
			const struct flow_id_secret *secret = &table->id_secrets[half];

			id[half] = load_raw64((half ? to : from) + 8) +
				   nh_hash_word(load_raw64(from), secret->source) +
				   nh_hash_word(load_raw64(to), secret->destination) +
				   nh_hash_word(ports_tags | top_bit, secret->ports_tags);
		}
	}
	for (size_t half = 0; UNLIKELY(packet->vni) && half < 2; half++)
		id[half] += (uint64_t)packet->vni * (uint32_t)table->id_secrets[half].vni;
	return (struct flow_id){id[0], id[1] | FLOW_ID_IN_USE};
}

/* Exact only for untunnelled IPv4, so use it only to prefetch. */
static ALWAYS_INLINE struct flow_id flow_id_guess_reverse(struct flow_id id)
{
	const uint32_t ports = (uint32_t)id.b;

	return (struct flow_id){id.a << 32 | id.a >> 32,
				id.b >> 32 << 32 | (ports << 16 | ports >> 16)};
}

/* The first slot to probe for `id`: NH, then multiply-shift. */
static ALWAYS_INLINE struct flow *flow_table_get_home(const struct flow_table *table,
						      struct flow_id id)
{
	const uint64_t sum =
		nh_hash_word(id.a, table->secret[0]) + nh_hash_word(id.b, table->secret[1]);
	const uint32_t mixed = (uint32_t)(sum ^ sum >> 32) * (uint32_t)table->secret[2];

	return table->slots + (mixed * table->home_count >> 32);
}

struct flow_lookup {
	struct flow_id id;
	struct flow *home;
};

static ALWAYS_INLINE struct flow_lookup
flow_lookup_from_packet(const struct flow_table *table, const struct packet *packet, bool reversed)
{
	const struct flow_id id = flow_id_from_packet(table, packet, reversed);

	return (struct flow_lookup){id, flow_table_get_home(table, id)};
}

static ALWAYS_INLINE bool flow_has_id(const struct flow *flow, struct flow_id id)
{
	return flow->id.a == id.a && flow->id.b == id.b;
}

static ALWAYS_INLINE struct flow *flow_table_find(struct flow *home, struct flow_id id)
{
	if (LIKELY(flow_has_id(home, id)))
		return home;
	for (unsigned distance = 1; distance <= home->max_probe_distance; distance++)
		if (flow_has_id(home + distance, id))
			return home + distance;
	return NULL;
}

/* The flow must have FLOW_HAS_TCP_STATE. */
static ALWAYS_INLINE struct tcp_state *flow_get_tcp_state(const struct flow_table *table,
							  const struct flow *flow)
{
	return &table->tcp_states[flow->tcp_state_id];
}

void flow_alloc_tcp_state(struct flow_table *table, struct flow *flow);

static ALWAYS_INLINE void flow_free_tcp_state(struct flow_table *table, struct flow *flow)
{
	if (LIKELY(!(flow->flags & FLOW_HAS_TCP_STATE)))
		return;

	const uint32_t id = flow->tcp_state_id;

	flow->flags &= ~FLOW_HAS_TCP_STATE;
	flow->last_serial = table->tcp_states[id].last_serial;
	table->tcp_states[id].next_free = table->free_tcp_state;
	table->free_tcp_state = id;
}

/*
 * Points to the core's packet_serial at the flow's latest packet; that is 0 unless `gap` is read.
 */
static ALWAYS_INLINE uint32_t *flow_get_last_serial(const struct flow_table *table,
						    struct flow *flow)
{
	return flow->flags & FLOW_HAS_TCP_STATE ? &flow_get_tcp_state(table, flow)->last_serial
						: &flow->last_serial;
}

/*
 * Returns the slot for a new flow, on which the caller must call flow_init. It may still hold the
 * flow to evict. If no slot can be freed, it is the scratch slot.
 */
struct flow *flow_table_claim_slot(struct flow_table *table, struct flow *home, uint64_t now_ns);

static ALWAYS_INLINE void flow_init(struct flow_table *table, struct flow *slot, struct flow_id id,
				    uint64_t now_ns)
{
	flow_free_tcp_state(table, slot);
	*slot = (struct flow){.id = id,
			      .last_ns = now_ns,
			      .state = FLOW_UNCONFIRMED,
			      .max_probe_distance = slot->max_probe_distance};
}

void flow_table_remove(struct flow_table *table, struct flow *flow);
/* Scans up to `max_slots` slots for idle flows. Returns whether more slots are due. */
bool flow_table_expire(struct flow_table *table, uint64_t now_ns, uint32_t max_slots);
/* Scans a few slots for each of `new_flows`, in case the caller never calls trumpet_sweep. */
void flow_table_expire_if_crowded(struct flow_table *table, uint64_t now_ns, uint32_t new_flows);

/* Whether a flow was evicted or refused in the last second, so that a new flow may not be new. */
static inline bool flow_table_has_evicted(const struct flow_table *table, uint64_t now_ns)
{
	return table->evicted_count && now_ns < table->evicted_ns + NS_PER_S;
}
