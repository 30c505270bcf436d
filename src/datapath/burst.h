/*
 * The burst that a core is measuring, as a struct of arrays. Throughout the datapath an `index` is
 * a frame's position in the burst, and a `mask` has one bit per frame.
 *
 * A burst takes two passes, so that its cache misses overlap. The first (burst_parse.c) parses each
 * frame and prefetches its flow. The second (scatter.c) measures the packets in order.
 */
#pragma once

#include <rte_mbuf_core.h>
#ifdef TRUMPET_X86_SIMD
#include <tmmintrin.h>
#endif

#include "datapath/flow_table.h"
#include "datapath/tcp_prediction.h"
#include "packet/parse.h"
#include "util/bits.h"

enum {
	BURST_FRAMES = 64,
	HEADER_COPY_BYTES = CACHE_LINE,
	HEADER_COPY_IP = 4, /* the offset of the IP header in a copy, after the EtherType */
	LINEAR_BYTES = 512, /* of a chained mbuf, this many are copied into one buffer */
};

/* With one of these, an mbuf's tso_segsz is its segment size, or 0 if the driver gives none. */
constexpr uint64_t MBUF_OFFLOAD_FLAGS =
	RTE_MBUF_F_TX_TCP_SEG | RTE_MBUF_F_TX_UDP_SEG | RTE_MBUF_F_RX_LRO;

/* Laid out as in an mbuf. */
struct frame_sizes {
	uint32_t length;
	uint16_t captured;
	uint16_t vlan; /* a tag that was stripped from the frame, or 0 */
};

/* The TCP and UDP packets that SIMD parses. Each scope includes the one before, and is slower. */
enum simd_scope {
	SIMD_IPV4,	   /* in Ethernet, without options */
	SIMD_IP,	   /* or IPv6, without extension headers */
	SIMD_ENCAPSULATED, /* also behind one VLAN tag, in VXLAN or Geneve over IPv4, or both */
};

struct flow_lookups {
	alignas(CACHE_LINE) uint64_t id_a[BURST_FRAMES];
	uint64_t id_b[BURST_FRAMES];
	struct flow *home[BURST_FRAMES];
};

static ALWAYS_INLINE struct flow_lookup burst_get_lookup(const struct flow_lookups *lookups,
							 size_t i)
{
	return (struct flow_lookup){{lookups->id_a[i], lookups->id_b[i]}, lookups->home[i]};
}

static ALWAYS_INLINE struct flow *burst_find_flow(const struct flow_lookups *lookups, size_t i)
{
	struct flow *home = lookups->home[i];

	return LIKELY(home->id.a == lookups->id_a[i]) && LIKELY(home->id.b == lookups->id_b[i])
		       ? home
		       : flow_table_find(home, burst_get_lookup(lookups, i).id);
}

struct burst {
	/* Set from the caller's arguments */
	alignas(CACHE_LINE) const uint8_t *data[BURST_FRAMES];
	struct frame_sizes sizes[BURST_FRAMES];
	uint64_t times_ns[BURST_FRAMES]; /* all equal, unless `has_times` */
	uint8_t links[BURST_FRAMES];	 /* if `has_links`; else all are Ethernet */
	uint64_t sent_here_mask;	 /* frames with TRUMPET_SENT_HERE */
	/* For `interface` and `direction`: the frames, or if NULL the flags of all mbufs. */
	const struct trumpet_frame *frames;
	uint32_t mbuf_flags;
	const uint16_t *mbuf_interfaces; /* one for each mbuf of the call, if not NULL */
	uint64_t mbuf_flag; /* if not 0: skip the mbufs that have it, and set it in the others */
	/* Each is of all frames, or NULL; see core_observe_rewritten_frames. */
	const struct departure *departure; /* NULL unless departure_decides_owner */
	const struct packet *departure_packet;
	uint32_t count;
	bool has_times, has_links;
	bool is_sorted;			       /* by time; set if `has_times` */
	bool has_vlans;			       /* else `sizes[].vlan` is not valid */
	const struct tunnel_settings *tunnels; /* the parser's */

	/* Set by the first pass */
	/* `reverse` is filled in, because the previous burst had an ACK for a known flow. */
	bool has_reverse;
	enum simd_scope simd_scope;
	uint64_t outer_mask;  /* SIMD parsed a tunnel, and set `outers` */
	uint64_t scalar_mask; /* parsed into `packets`, not by SIMD */
	/* Not measured: parsing failed, or it is a duplicate and `dedup` is set. */
	uint64_t skip_mask;
	uint64_t tunnel_mask; /* tunnelled or rewritten: the flow key does not decide its sides */
	uint64_t duplicate_mask;  /* copies of earlier frames, which must not update TCP state */
	uint64_t offloaded_mask;  /* mbufs with an entry in `segment_sizes` */
	uint64_t slow_path_mask;  /* the fast paths must not be tried */
	uint64_t class_slot_mask; /* probably of new flows; `class_slots` is set */
	const uint32_t *class_slots[BURST_FRAMES];
	uint8_t parse_results[BURST_FRAMES]; /* for the frames that failed to parse */
	struct flow_lookups forward, reverse;
	alignas(CACHE_LINE) struct {
		uint32_t volume, tags;
	} ip[BURST_FRAMES];
	struct {
		uint32_t ports, vni;
	} key[BURST_FRAMES];
	struct {
		uint8_t ttl, traffic_class, unused[6];
	} ip_extra[BURST_FRAMES];
	uint64_t prediction[BURST_FRAMES];
	struct {
		uint32_t seq, payload;
	} segment[BURST_FRAMES];
	/* Of the frames that SIMD parsed. Headers are copied, since frames may leave the cache. */
	uint64_t ip_offsets[BURST_FRAMES], frame_ends[BURST_FRAMES]; /* with SIMD_ENCAPSULATED */
	const uint8_t *outers[BURST_FRAMES];
	alignas(CACHE_LINE) uint8_t header_copies[BURST_FRAMES][HEADER_COPY_BYTES];
	struct packet packets[BURST_FRAMES];

	uint8_t linear_copies[BURST_FRAMES][LINEAR_BYTES];
	uint16_t segment_sizes[BURST_FRAMES];

	/* Set by inspect_burst, as far as the plan reads them */
	uint64_t dns_mask; /* the packets that deliver a DNS message */
	struct dns_header {
		uint16_t id, flags;
	} dns_headers[BURST_FRAMES];
	uint64_t fingerprints[BURST_FRAMES];  /* as packet_fields_get_fingerprint */
	uint64_t packed_fields[BURST_FRAMES]; /* as packet_fields.packed */
};

/*
 * Loads the mbuf's first segment, and its `vlan_tci` even if that is not valid. Returns the data.
 */
static ALWAYS_INLINE const uint8_t *burst_load_mbuf(struct burst *burst, size_t i,
						    const struct rte_mbuf *mbuf)
{
	enum { SIZES_OFFSET = offsetof(struct rte_mbuf, pkt_len) };

	static_assert(offsetof(struct rte_mbuf, data_len) - SIZES_OFFSET ==
				      offsetof(struct frame_sizes, captured) &&
			      offsetof(struct rte_mbuf, vlan_tci) - SIZES_OFFSET ==
				      offsetof(struct frame_sizes, vlan),
		      "an mbuf's sizes are copied as one");
	memcpy(&burst->sizes[i], (const char *)mbuf + SIZES_OFFSET, sizeof(burst->sizes[i]));
	return burst->data[i] = rte_pktmbuf_mtod(mbuf, const uint8_t *);
}

/* Sets `flag` in `ol_flags`. Returns false if it was already set. */
static ALWAYS_INLINE bool mbuf_try_set_flag(struct rte_mbuf *mbuf, uint64_t flag)
{
	if (mbuf->ol_flags & flag)
		return false;
	mbuf->ol_flags |= flag;
	return true;
}

static ALWAYS_INLINE uint16_t burst_get_mbuf_interface(const struct burst *burst, size_t i)
{
	return burst->mbuf_interfaces ? burst->mbuf_interfaces[i]
				      : burst->mbuf_flags / TRUMPET_INTERFACE(1);
}

/* The IP header, in the frame itself, of a frame that SIMD parsed. */
static ALWAYS_INLINE const uint8_t *burst_get_frame_ip(const struct burst *burst, size_t i)
{
	return burst->data[i] +
	       (burst->simd_scope == SIMD_ENCAPSULATED ? burst->ip_offsets[i] : ETH_HEADER_LEN);
}

static ALWAYS_INLINE uint32_t burst_get_ip_header_len(const struct burst *burst, size_t i)
{
	return burst->ip[i].tags & TAGS_IPV6 ? IPV6_HEADER_LEN : IPV4_HEADER_LEN;
}

/* The `size` bytes at `offset` from the start of the transport header, or NULL if any is missing.
 */
static inline const uint8_t *burst_find_transport_bytes(const struct burst *burst, size_t i,
							uint32_t offset, uint32_t size)
{
	const uint8_t *transport =
		burst->scalar_mask >> i & 1
			? burst->packets[i].transport
			: burst_get_frame_ip(burst, i) + burst_get_ip_header_len(burst, i);

	return transport && burst->data[i] + burst->sizes[i].captured - transport >= offset + size
		       ? transport + offset
		       : NULL;
}

/* Builds the packet of a frame that SIMD parsed in `scratch`, and returns that. */
static ALWAYS_INLINE const struct packet *burst_build_packet(const struct burst *burst, size_t i,
							     struct packet *scratch)
{
	scratch->ip = burst->header_copies[i] + HEADER_COPY_IP;
	scratch->tcp = burst->prediction[i] != NOT_TCP
			       ? scratch->ip + burst_get_ip_header_len(burst, i)
			       : NULL;
	scratch->outer = burst->outer_mask >> i & 1 ? burst->outers[i] : NULL;
	scratch->volume = burst->ip[i].volume;
	scratch->payload = burst->segment[i].payload;
	scratch->ports = burst->key[i].ports;
	scratch->tags = burst->ip[i].tags;
	scratch->vni = burst->key[i].vni;
	return scratch;
}

/* The packet of a frame that is not in `skip_mask`. It may be built in `scratch`. */
static ALWAYS_INLINE const struct packet *burst_get_packet(const struct burst *burst, size_t i,
							   struct packet *scratch)
{
	return UNLIKELY(burst->scalar_mask >> i & 1) ? &burst->packets[i]
						     : burst_build_packet(burst, i, scratch);
}

#if defined(TRUMPET_X86_SIMD) && defined(__SSSE3__)
/* As packet_get_key, for a frame that SIMD parsed. No branch depends on its family. */
static ALWAYS_INLINE void burst_get_copied_key(struct flow_key *restrict key,
					       const struct burst *burst, size_t i)
{
	static const struct address_format {
		int8_t order[sizeof(u128)];
		size_t source, destination;
	} formats[FAMILIES] = {
		[IPV4] = {{3, 2, 1, 0, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1},
			  IPV4_ADDRESSES,
			  IPV4_ADDRESSES + sizeof(uint32_t)},
		[IPV6] = {{15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0},
			  IPV6_ADDRESSES,
			  IPV6_ADDRESSES + sizeof(u128)},
	};
	const uint8_t *ip = burst->header_copies[i] + HEADER_COPY_IP;
	const uint64_t tags = burst->ip[i].tags, family = !!(tags & TAGS_IPV6);
	const uint32_t ports = be32toh(burst->key[i].ports);
	const struct address_format *format = &formats[family];
	const __m128i order = _mm_loadu_si128((const void *)format->order);

	_mm_storeu_si128(
		(void *)&key->src,
		_mm_shuffle_epi8(_mm_loadu_si128((const void *)(ip + format->source)), order));
	_mm_storeu_si128(
		(void *)&key->dst,
		_mm_shuffle_epi8(_mm_loadu_si128((const void *)(ip + format->destination)), order));
	((key_word *)key)[4] = (ports >> 16 | ports << 16) |
			       (tags >> TAGS_VLAN_SHIFT & VLAN_ID_MASK) << 32 |
			       (tags & TAGS_PROTOCOL) << 48 | family << 56;
	((key_word *)key)[5] = burst->key[i].vni;
}
#else
static ALWAYS_INLINE void burst_get_copied_key(struct flow_key *key, const struct burst *burst,
					       size_t i)
{
	struct packet scratch;

	packet_get_key(key, burst_build_packet(burst, i, &scratch));
}
#endif

static ALWAYS_INLINE void burst_get_key(struct flow_key *key, const struct burst *burst, size_t i)
{
	if (UNLIKELY(burst->scalar_mask >> i & 1))
		packet_get_key(key, &burst->packets[i]);
	else
		burst_get_copied_key(key, burst, i);
}

/* As key_get_field, for a packet field that is not an address. A loop over it vectorises. */
static ALWAYS_INLINE uint32_t burst_get_field(const struct burst *burst, size_t i, enum field field)
{
	const uint32_t ports = be32toh(burst->key[i].ports), tags = burst->ip[i].tags;

	return field == FIELD_SRC_PORT	 ? ports >> 16
	       : field == FIELD_DST_PORT ? ports & UINT16_MAX
	       : field == FIELD_PROTOCOL ? tags & TAGS_PROTOCOL
	       : field == FIELD_VLAN	 ? tags >> TAGS_VLAN_SHIFT & VLAN_ID_MASK
					 : burst->key[i].vni;
}

/* The key of the flow that packet `i` acknowledges. */
static inline struct flow_key burst_get_acked_key(const struct burst *burst, size_t i)
{
	struct flow_key key;

	if (UNLIKELY(burst->departure_packet))
		packet_get_key(&key, burst->departure_packet);
	else
		burst_get_key(&key, burst, i);
	return key_reversed(&key);
}

/* As tcp_find_option, for a frame that has a TCP header. */
static ALWAYS_INLINE enum tcp_option_result burst_find_option(const struct burst *burst, size_t i,
							      uint8_t kind, uint8_t *value)
{
	const uint32_t header_len = prediction_get_header_len(burst->prediction[i]);
	const uint8_t *tcp =
		burst->scalar_mask >> i & 1
			? burst->packets[i].tcp
			: burst_get_frame_ip(burst, i) + burst_get_ip_header_len(burst, i);

	return header_len == TCP_HEADER_LEN
		       ? OPTION_ABSENT
		       : tcp_find_option(tcp, header_len,
					 burst->data[i] + burst->sizes[i].captured - tcp, kind,
					 value);
}
