/* SIMD parses the frames that have a common encapsulation, and the scalar parser the others. */
#include "datapath/burst_parse.h"

#include "datapath/burst_prefetch.h"

enum { MIN_SIMD_FRAMES = 3, SIMD_BACKOFF_BURSTS = 32, SIMD_SCOPE_BURSTS = 1024 };

/* Scalar parsing */

static ALWAYS_INLINE void store_lookup(struct flow_lookups *lookups, size_t i,
				       struct flow_lookup lookup)
{
	lookups->id_a[i] = lookup.id.a;
	lookups->id_b[i] = lookup.id.b;
	prefetch(lookups->home[i] = lookup.home);
}

static ALWAYS_INLINE void store_packet_fields(const struct trumpet_core *core, struct burst *burst,
					      size_t i)
{
	const struct packet *packet = &burst->packets[i];

	store_lookup(&burst->forward, i, flow_lookup_from_packet(&core->flows, packet, false));
	if (burst->has_reverse)
		store_lookup(&burst->reverse, i,
			     flow_lookup_from_packet(&core->flows, packet, true));
	burst->tunnel_mask |= (uint64_t)!!packet->outer << i;
	burst->ip[i].volume = packet->volume;
	burst->ip[i].tags = packet->tags;
	burst->key[i].ports = packet->ports;
	burst->key[i].vni = packet->vni;
	burst->prediction[i] = tcp_get_prediction(packet->tcp);
	burst->ip_extra[i].ttl = ip_get_ttl(packet->ip);
	burst->ip_extra[i].traffic_class = ip_get_traffic_class(packet->ip);
	burst->segment[i].seq = packet->tcp ? load_be32(packet->tcp + TCP_SEQ) : 0;
	burst->segment[i].payload = packet->payload;
}

static NOINLINE void parse_scalar(struct trumpet_core *core, struct burst *burst)
{
	for (uint64_t remaining = burst->scalar_mask; remaining; remaining &= remaining - 1) {
		const size_t i = __builtin_ctzll(remaining);
		const struct frame_sizes sizes = burst->sizes[i];
		const struct frame_span frame = {burst->data[i], sizes.captured,
						 max_u64(sizes.length, sizes.captured)};

		core->parser.now_ns = max_u64(burst->times_ns[i], core->now_ns);

		const enum parse_result result =
			packet_parse(&core->parser, &burst->packets[i], frame,
				     burst->has_links ? burst->links[i] : TRUMPET_LINK_ETHERNET,
				     burst->has_vlans ? sizes.vlan : 0);

		if (UNLIKELY(result != PARSE_OK)) {
			burst->skip_mask |= UINT64_C(1) << i;
			burst->parse_results[i] = (uint8_t)result;
			burst->forward.home[i] = burst->reverse.home[i] = core->flows.slots;
		}
	}
	/* A separate loop, since loading a packet just after storing it would stall. */
	for (uint64_t remaining = burst->scalar_mask & ~burst->skip_mask; remaining;
	     remaining &= remaining - 1)
		store_packet_fields(core, burst, __builtin_ctzll(remaining));
	burst->slow_path_mask = burst->skip_mask;
}

/* Widens the scope of SIMD if that would take many more frames. Backs off if it took none. */
static void adapt_simd(struct trumpet_core *core, const struct burst *burst)
{
	enum { MAX_MISSED_FRACTION = 16 };
	unsigned counts[SIMD_ENCAPSULATED + 1] = {};

	FOR_EACH_BIT (i, burst->scalar_mask & ~burst->skip_mask) {
		const struct packet *packet = &burst->packets[i];

		counts[packet->ip != burst->data[i] + ETH_HEADER_LEN ? SIMD_ENCAPSULATED
		       : packet->tags & TAGS_IPV6		     ? SIMD_IP
								     : SIMD_IPV4]++;
	}
	for (enum simd_scope scope = burst->simd_scope + 1; scope <= SIMD_ENCAPSULATED; scope++)
		if (MAX_MISSED_FRACTION * counts[scope] > burst->count)
			core->simd_scope = scope;
	if (core->simd_scope == burst->simd_scope && burst->scalar_mask == low_bits(burst->count))
		core->simd_backoff = SIMD_BACKOFF_BURSTS;
}

/* The pass */

/* Resets the burst. Returns the SIMD parser to try, or NULL. */
static ALWAYS_INLINE simd_parser_fn *begin_parse(struct trumpet_core *core, struct burst *burst)
{
	if (UNLIKELY(core->burst_count % SIMD_SCOPE_BURSTS == 0))
		core->simd_scope = SIMD_IPV4;
	burst->simd_scope = core->simd_scope;
	burst->has_reverse = core->had_ack && !burst->departure_packet;
	burst->has_links = burst->has_vlans = core->had_ack = false;
	burst->skip_mask = burst->slow_path_mask = burst->class_slot_mask = burst->outer_mask = 0;
	burst->offloaded_mask = burst->duplicate_mask = 0;
	if (burst->count < MIN_SIMD_FRAMES || core->settings.slow_path_only ||
	    (core->simd_backoff && --core->simd_backoff))
		return NULL;
	return core->simd_parsers[0];
}

static ALWAYS_INLINE void finish_parse(struct trumpet_core *core, struct burst *burst,
				       bool tried_simd, uint64_t simd_mask)
{
	burst->tunnel_mask = burst->outer_mask & simd_mask;
	if (burst->tunnel_mask)
		counter_add(&core->parser.tunnelled_count,
			    __builtin_popcountll(burst->tunnel_mask));
	burst->scalar_mask = low_bits(burst->count) & ~simd_mask;
	if (burst->scalar_mask)
		parse_scalar(core, burst);
	if (burst->scalar_mask && tried_simd)
		adapt_simd(core, burst);
	if (UNLIKELY(burst->departure))
		burst->tunnel_mask = low_bits(burst->count);
	burst_prefetch(core, burst);
}

/* Undoes begin_parse, for the bursts that replace this one. Returns false. */
static bool cancel_parse(struct trumpet_core *core, const struct burst *burst)
{
	core->had_ack = burst->has_reverse;
	return false;
}

static NOINLINE void mark_duplicates(struct trumpet_core *core, struct burst *burst)
{
	burst->duplicate_mask = duplicates_find(&core->duplicates, burst, !core->settings.dedup);
	burst->skip_mask |= core->settings.dedup ? burst->duplicate_mask : 0;
	burst->slow_path_mask |= burst->duplicate_mask;
}

static uint16_t linearize_headers(const struct rte_mbuf *mbuf, uint8_t copy[LINEAR_BYTES])
{
	const uint32_t total = min_u64(mbuf->pkt_len, LINEAR_BYTES);
	uint32_t copied = 0;

	for (; mbuf && copied < total; mbuf = mbuf->next) {
		const uint32_t size = min_u64(mbuf->data_len, total - copied);

		memcpy(copy + copied, rte_pktmbuf_mtod(mbuf, const void *), size);
		copied += size;
	}
	return (uint16_t)copied;
}

/* The scalar loader. Returns whether any mbuf was chained, offloaded, VLAN-stripped or skipped. */
static bool load_mbufs(struct burst *burst, struct rte_mbuf *const *mbufs)
{
	const uint32_t mbuf_count = burst->count;
	bool needs_fixup = false;

	burst->count = 0;
	for (struct rte_mbuf *const *next = mbufs; next < mbufs + mbuf_count; next++) {
		if (burst->mbuf_flag && !mbuf_try_set_flag(*next, burst->mbuf_flag))
			continue;

		const struct rte_mbuf *mbuf = *next;
		const size_t i = burst->count++;
		const bool stripped = mbuf->ol_flags & RTE_MBUF_F_RX_VLAN_STRIPPED;

		burst_load_mbuf(burst, i, mbuf);
		burst->sizes[i].vlan = stripped ? mbuf->vlan_tci : 0;
		needs_fixup |= stripped || mbuf->nb_segs > 1;
		if (UNLIKELY(mbuf->nb_segs > 1) && mbuf->data_len < LINEAR_BYTES) {
			burst->sizes[i].captured = linearize_headers(mbuf, burst->linear_copies[i]);
			burst->data[i] = burst->linear_copies[i];
		}
		if (UNLIKELY(mbuf->ol_flags & MBUF_OFFLOAD_FLAGS)) {
			burst->segment_sizes[i] = mbuf->tso_segsz;
			burst->offloaded_mask |=
				(uint64_t)(mbuf->tso_segsz && mbuf->tso_segsz < mbuf->pkt_len) << i;
			needs_fixup = true;
		}
	}
	burst->has_vlans = true;
	burst->mbuf_flag = 0;
	return needs_fixup || burst->count < mbuf_count;
}

bool burst_parse_mbufs(struct trumpet_core *core, struct rte_mbuf *const *mbufs)
{
	struct burst *burst = &core->burst;
	simd_parser_fn *simd_parser = begin_parse(core, burst);
	uint64_t simd_mask =
		simd_parser && !core->needs_fixup ? simd_parser(&core->flows, burst, mbufs) : 0;

	if (!simd_mask) {
		core->needs_fixup = load_mbufs(burst, mbufs);
		if (UNLIKELY(burst->offloaded_mask))
			return cancel_parse(core, burst);
		simd_mask = simd_parser ? simd_parser(&core->flows, burst, NULL) : 0;
	}
	finish_parse(core, burst, simd_parser, simd_mask);
	if (UNLIKELY(core->settings.dedup))
		mark_duplicates(core, burst);
	return true;
}

bool burst_parse_frames(struct trumpet_core *core, const struct trumpet_frame *frames)
{
	struct burst *burst = &core->burst;
	simd_parser_fn *simd_parser = begin_parse(core, burst);
	uint32_t needs_fixup = 0;

	for (size_t i = 0, count = burst->count; i < count; i++) {
		const struct trumpet_frame *frame = &frames[i];

		burst->data[i] = frame->data;
		burst->times_ns[i] = frame->time_ns;
		burst->sizes[i].length = frame->length;
		burst->sizes[i].captured = (uint16_t)frame->captured;
		burst->sizes[i].vlan = frame->vlan;
		needs_fixup |= frame->captured >> 16 | frame->link |
			       (frame->flags & (TRUMPET_SENT_HERE | TRUMPET_OFFLOADED));
	}
	static_assert(TRUMPET_LINK_ETHERNET == 0, "so any other link is odd");
	burst->sent_here_mask = 0;
	burst->frames = frames;
	for (size_t i = 0; needs_fixup && i < burst->count; i++) {
		if (UNLIKELY(frames[i].flags & TRUMPET_OFFLOADED))
			return cancel_parse(core, burst);
		burst->sizes[i].length = max_u64(frames[i].length, frames[i].captured);
		burst->sizes[i].captured = min_u64(frames[i].captured, UINT16_MAX);
		burst->links[i] = frames[i].link;
		burst->has_links |= frames[i].link != TRUMPET_LINK_ETHERNET;
		burst->sent_here_mask |= (uint64_t)!!(frames[i].flags & TRUMPET_SENT_HERE) << i;
	}
	burst->has_times = true;
	burst->has_vlans = true;
	finish_parse(core, burst, simd_parser,
		     simd_parser && !burst->has_links ? simd_parser(&core->flows, burst, NULL) : 0);
	if (core->settings.dedup || core->plan->read_mask & (VARS_TCP_STATE | VARS_HANDSHAKE))
		mark_duplicates(core, burst);
	return true;
}
