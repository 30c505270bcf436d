/* Links each observation to its predecessor, and so decides which one counts. */
#include "tracker_state.h"
#include "util/pages.h"

struct packet_tracker *tracker_create(const struct port_roles *roles)
{
	struct packet_tracker *tracker = pages_map(sizeof(*tracker), PAGES_RESIDENT);

	if (tracker)
		tracker->roles = roles;
	return tracker;
}

void tracker_destroy(struct packet_tracker *tracker)
{
	if (tracker)
		pages_unmap(tracker, sizeof(*tracker));
}

/* Hashes */

/* Whether what the device transmits may appear again. */
static bool has_egress_signature(const struct netdev *device)
{
	return device->is_guest_candidate ||
	       (!netdev_is_boundary(device) && device->kind != NETDEV_LOOPBACK &&
		device->kind != NETDEV_IFB);
}

/*
 * The signature omits addresses, ports, checksums, lengths and the TTL, so that it survives NAT and
 * routing, and a frame has the signature of its first segment or fragment.
 */
void tracker_prepare(const struct packet_tracker *tracker, const struct observation *observation,
		     struct packet_identity *identity)
{
	enum { FLOW_LABEL = 0xfffff };
	const struct packet *packet = observation->packet;
	const uint64_t protocol = packet->tags & TAGS_PROTOCOL;
	const bool is_ipv4 = ip_get_family(packet->ip) == IPV4;
	const uint64_t id =
		is_ipv4 ? load_raw16(packet->ip + 4) : load_be32(packet->ip) & FLOW_LABEL;
	const uint64_t source = hash_endpoint(packet->ip, 0, (uint16_t)packet->ports);
	const uint64_t destination = hash_endpoint(packet->ip, 1, packet->ports >> 16);
	uint64_t words[2] = {0};
	const uint8_t *payload;

	if (packet->tcp)
		words[0] = load_raw64(packet->tcp + TCP_SEQ);
	else if ((payload = observation_get_payload(observation, sizeof(words))))
		memcpy(words, payload, sizeof(words));
	else if (packet->payload < sizeof(words) &&
		 (payload = observation_get_payload(observation, packet->payload)))
		words[0] = hash_bytes(payload, packet->payload);
	*identity = (struct packet_identity){
		.flow = hash_fold(source ^ hash_secret[2],
				  destination ^ (hash_secret[3] + protocol)),
		.signature = hash_fold(words[0] ^ hash_secret[4] ^
					       (id << 8 | protocol) * HASH_GOLDEN_RATIO,
				       words[1] ^ hash_secret[5]),
		.source = (uint32_t)source,
		.destination = (uint32_t)destination,
		.is_numbered = packet->tcp || (is_ipv4 && id),
	};
	if (observation->record->is_egress ? has_egress_signature(observation->device)
					   : observation->device->is_guest_candidate)
		prefetch_bytes(&tracker->signatures[true][identity->signature % SIGNATURE_COUNT],
			       sizeof(struct signature_entry));
	prefetch_bytes(&tracker->signatures[false][identity->signature % SIGNATURE_COUNT],
		       sizeof(struct signature_entry));
}

static uint32_t hash_source_mac(const struct tracker_context *context)
{
	const uint8_t *mac = observation_get_source_mac(context->observation);

	return mac ? (uint32_t)hash_bytes(mac, ETH_ALEN) : 0;
}

/* The caches */

/* The top bits do not depend on the flow, so they tell on which hop an evicted entry was. */
static ALWAYS_INLINE uint64_t make_hop_key(uint64_t flow, enum hop_type type, uint32_t first,
					   uint32_t second)
{
	const uint64_t mask = UINT64_MAX >> HOP_CLASS_BITS;

	return (make_key(flow, type, first, second) & mask) |
	       (make_key(1, type, first, second) & ~mask);
}

static uint64_t *get_eviction_time(struct packet_tracker *tracker, uint64_t key)
{
	return &tracker->eviction_times_ns[key >> (64 - HOP_CLASS_BITS)];
}

static const struct packet_history *find_hop_by_key(const struct tracker_context *context,
						    uint64_t key)
{
	struct packet_tracker *tracker = context->tracker;
	const struct tracker_hop *hop = probe_cache(tracker->hops, sizeof(*hop), HOP_COUNT, key);

	if (hop->entry.key == key)
		return is_recent(hop->entry.time_ns, context->time_ns, HOP_TIMEOUT_NS)
			       ? &hop->history
			       : NULL;
	tracker->may_have_evicted |=
		is_recent(*get_eviction_time(tracker, key), context->time_ns, TRANSIT_TIMEOUT_NS);
	return NULL;
}

static void store_hop_by_key(const struct tracker_context *context, uint64_t key,
			     const struct packet_history *history)
{
	struct tracker_hop *hop = probe_cache(context->tracker->hops, sizeof(*hop), HOP_COUNT, key);

	if (hop->entry.key != key && hop->history.is_counted) {
		uint64_t *time_ns = get_eviction_time(context->tracker, hop->entry.key);

		*time_ns = max_u64(*time_ns, hop->entry.time_ns);
	}
	*hop = (struct tracker_hop){{key, context->time_ns}, *history};
}

static const struct packet_history *find_hop(const struct tracker_context *context,
					     enum hop_type type, uint32_t first, uint32_t second)
{
	return find_hop_by_key(context, make_hop_key(context->identity->flow, type, first, second));
}

static void store_hop(const struct tracker_context *context, enum hop_type type, uint32_t first,
		      uint32_t second, const struct packet_history *history)
{
	store_hop_by_key(context, make_hop_key(context->identity->flow, type, first, second),
			 history);
}

static struct signature_entry *get_signature_entry(const struct tracker_context *context,
						   bool is_egress)
{
	return &context->tracker
			->signatures[is_egress][context->identity->signature % SIGNATURE_COUNT];
}

/* Predecessors, by flow */

/* The skb_iif that a packet has after `device` receives it. */
static uint32_t get_forwarding_ifindex(const struct netdev *device)
{
	return device->vrf ?: device->ifindex;
}

static bool is_tagged(const struct tracker_context *context)
{
	const struct capture_record *record = context->observation->record;
	const uint16_t type = observation_get_source_mac(context->observation)
				      ? load_be16(record->data + ETH_TYPE_OFFSET)
				      : 0;

	return record->vlan || type == ETH_P_8021Q || type == ETH_P_8021AD;
}

static const struct packet_history *find_ingress_predecessor(const struct tracker_context *context)
{
	const struct netdev *device = context->device;

	switch (device->kind) {
	case NETDEV_BRIDGE:
	case NETDEV_BOND:
	case NETDEV_OVS_INTERNAL:
		return find_hop(context, HOP_TO_MASTER, netdev_get_switch_id(device), 0);
	case NETDEV_VLAN:
	case NETDEV_MACVTAP:
	case NETDEV_STACKED:
		/* Between two macvlans, a broadcast does not cross the lower device first. */
		return find_hop(context, HOP_TO_UPPER, device->lower, 0)
			       ?: find_hop(context, HOP_TO_LOWER, device->lower,
					   hash_source_mac(context));
	case NETDEV_TUNNEL:
		return find_hop(context, HOP_TO_TUNNEL, device->vni, 0)
			       ?: find_hop(context, HOP_TO_TUNNEL, 0, 0);
	default:
		return device->peer ? find_hop(context, HOP_TO_PEER, device->ifindex, 0) : NULL;
	}
}

static const struct packet_history *find_egress_predecessor(const struct tracker_context *context)
{
	const struct netdev *device = context->device;
	const uint32_t ingress_ifindex = context->ingress_ifindex;
	const struct packet_history *history = NULL;

	if (context->master || device->vrf)
		history = find_hop(context, HOP_TO_PORT, context->master ?: device->vrf,
				   ingress_ifindex);
	if (!history && device->has_upper && is_tagged(context))
		history = find_hop(context, HOP_TO_LOWER_TAGGED, device->ifindex, ingress_ifindex);
	if (!history && device->has_upper)
		history =
			find_hop(context, HOP_TO_LOWER, device->ifindex, hash_source_mac(context));
	if (!history && ingress_ifindex)
		history = find_hop(context, HOP_TO_EGRESS, ingress_ifindex, 0);
	/* A tunnel clears skb_iif, in skb_scrub_packet. */
	if (!history && !ingress_ifindex && context->observation->packet->outer)
		history = find_hop(context, HOP_TO_UNDERLAY, 0, 0);
	return history;
}

static const struct packet_history *find_predecessor_by_flow(const struct tracker_context *context)
{
	if (context->is_egress)
		return find_egress_predecessor(context);

	/* A unicast from one macvlan to another appears as ingress on their lower device. */
	const struct packet_history *sibling =
		context->device->has_upper
			? find_hop(context, HOP_TO_LOWER, context->device->ifindex,
				   hash_source_mac(context))
			: NULL;

	return sibling ?: find_ingress_predecessor(context);
}

/* Predecessors, by signature */

static uint64_t make_stream_key(const struct tracker_context *context)
{
	return make_key(~context->identity->flow, context->is_egress, context->device->ifindex,
			context->ingress_ifindex);
}

/* Whether the kernel's facts place `entry` directly before this observation. */
static bool is_adjacent(const struct tracker_context *context, const struct signature_entry *entry,
			const struct netdev *earlier)
{
	const uint32_t master =
		context->is_egress ? context->master : netdev_get_switch_id(context->device);

	/* An ifb has replaced skb_iif with the device whose egress it took the packet from. */
	if (entry->is_egress && context->device->kind == NETDEV_IFB)
		return !netdev_is_boundary(earlier);
	if (entry->is_egress)
		return master == NETDEV_OVS_DATAPATH && earlier->kind == NETDEV_OVS_INTERNAL;
	if (context->is_egress)
		return context->ingress_ifindex == get_forwarding_ifindex(earlier);
	return master && master == netdev_get_master(earlier, context->time_ns);
}

/*
 * Whether the packet of `entry` has reappeared without a trace in the kernel's facts: from a guest
 * that routes, a user-space switch, an ifb, or the fragmentation of IPv6, which drops skb_iif.
 */
static bool is_reinjected(const struct tracker_context *context,
			  const struct signature_entry *entry, const struct netdev *earlier)
{
	const struct packet_identity *identity = context->identity;
	const int equal_count =
		(entry->source == identity->source) + (entry->destination == identity->destination);

	if (equal_count < (identity->is_numbered ? 1 : 2) ||
	    !is_recent(entry->entry.time_ns, context->time_ns, TRANSIT_TIMEOUT_NS))
		return false;
	if (context->is_egress)
		return !entry->is_egress && netdev_is_boundary(earlier) &&
		       (identity->is_numbered ||
			!find_stream(context->tracker, make_stream_key(context)));
	return entry->is_egress && context->device->is_guest_candidate &&
	       earlier->is_guest_candidate &&
	       ip_get_ttl(context->observation->packet->ip) + 1 == entry->ttl;
}

static const struct packet_history *find_earlier_match(const struct tracker_context *context)
{
	if (!context->is_egress)
		return netdev_get_switch_id(context->device)
			       ? find_hop(context, HOP_MATCHED_INGRESS, context->device->ifindex, 0)
			       : NULL;
	return context->ingress_ifindex || context->time_ns < context->tracker->relaying_until_ns
		       ? find_hop(context, HOP_MATCHED_EGRESS, context->ingress_ifindex, 0)
		       : NULL;
}

static struct signature_entry *match_signature(const struct tracker_context *context,
					       bool is_egress)
{
	struct signature_entry *entry = get_signature_entry(context, is_egress);
	const struct netdev *earlier =
		entry->entry.key == context->identity->signature &&
				is_recent(entry->entry.time_ns, context->time_ns, HOP_TIMEOUT_NS)
			? netdev_table_find(context->observation->devices, entry->ifindex)
			: NULL;

	return earlier && (is_adjacent(context, entry, earlier) ||
			   is_reinjected(context, entry, earlier))
		       ? entry
		       : NULL;
}

static const struct packet_history *
find_predecessor_by_signature(const struct tracker_context *context)
{
	const struct netdev *device = context->device;
	const bool may_follow_egress =
		context->is_egress
			? context->master == NETDEV_OVS_DATAPATH || device->kind == NETDEV_IFB
			: device->is_guest_candidate || device->kind == NETDEV_OVS_INTERNAL;
	struct signature_entry *entry = may_follow_egress ? match_signature(context, true) : NULL;

	if (!entry && (context->is_egress || netdev_get_switch_id(device)))
		entry = match_signature(context, false);
	if (!entry || entry->is_ambiguous) {
		const struct packet_history *history = find_earlier_match(context);

		if (history || !entry)
			return history;
	}
	entry->is_matched = true;
	entry->history.has_new_destination |= entry->destination != context->identity->destination;
	/* Later segments and fragments have signatures of their own, and so need the flow's. */
	if (context->is_egress)
		store_hop(context, HOP_MATCHED_EGRESS, context->ingress_ifindex, 0,
			  &entry->history);
	else if (netdev_get_switch_id(context->device))
		store_hop(context, HOP_MATCHED_INGRESS, context->device->ifindex, 0,
			  &entry->history);
	if (context->is_egress && !context->ingress_ifindex)
		context->tracker->relaying_until_ns = context->time_ns + HOP_TIMEOUT_NS;
	return &entry->history;
}

/* Frames without a known predecessor */

/*
 * Whether skb_iif is sure to name the device that received the packet. It does not after a tc
 * redirect at egress, or when the packet comes from an upper device in another namespace.
 */
static bool is_ingress_ifindex_valid(const struct tracker_context *context,
				     const struct netdev *ingress)
{
	const uint8_t *mac = observation_get_source_mac(context->observation);

	if (ingress->kind == NETDEV_IFB || context->device->kind == NETDEV_IFB)
		return false;
	if (context->master && context->master == ingress->master)
		return true;
	return !mac || (!memcmp(mac, context->device->mac, ETH_ALEN) && !is_tagged(context));
}

/*
 * Decides whether the packet has counted, where neither its flow nor its signature is known, as
 * after IPsec, NAT64 or an eviction. TRACKER_COUNT means that it has not.
 */
static enum tracker_action infer_action(const struct tracker_context *context)
{
	const uint32_t ifindex = context->ingress_ifindex;
	const struct netdev *ingress =
		ifindex ? netdev_table_find(context->observation->devices, ifindex) : NULL;

	if (ingress && is_ingress_ifindex_valid(context, ingress)) {
		if (netdev_get_pattern_index(ingress, context->time_ns) != NETDEV_UNWATCHED)
			return TRACKER_SKIP;
		if (!find_hop_by_key(context, make_hop_key(0, HOP_SUMMARY_COUNTED, ifindex, 0)))
			return TRACKER_COUNT;
		return find_hop_by_key(context, make_hop_key(0, HOP_SUMMARY_UNCOUNTED, ifindex, 0))
			       ? TRACKER_UNKNOWN
			       : TRACKER_SKIP;
	}
	return context->tracker->may_have_evicted ? TRACKER_UNKNOWN : TRACKER_COUNT;
}

/* Flooding */

/* A measure that is the same for a frame as for its segments or fragments together. */
static uint64_t get_weight(const struct tracker_context *context)
{
	return max_u64(context->observation->packet->payload, 1);
}

static void add_uncounted_packet(const struct tracker_context *context, uint64_t stream_key)
{
	struct tracker_stream *stream = get_or_insert_stream(context, stream_key);

	stream->uncounted_bytes += get_weight(context);
	stream->last_signature = 0;
}

/* False if another watched interface has already had a copy. No more bytes count than entered. */
static bool consume_uncounted_packet(const struct tracker_context *context, uint64_t stream_key)
{
	struct tracker_stream *stream = get_or_insert_stream(context, stream_key);
	const bool is_other_output =
		stream->last_ifindex && stream->last_ifindex != context->device->ifindex;

	stream->has_several_outputs |= is_other_output;
	if (stream->has_several_outputs && !stream->uncounted_bytes)
		return false;
	/* Packets that were dropped or left unwatched have left a surplus. */
	if (is_other_output && stream->last_signature == context->identity->signature)
		return false;
	stream->uncounted_bytes -= min_u64(stream->uncounted_bytes, get_weight(context));
	stream->last_signature = context->identity->signature;
	stream->last_ifindex = context->device->ifindex;
	return true;
}

/* Successors */

static void store_signature(const struct tracker_context *context,
			    const struct packet_history *history)
{
	struct signature_entry *entry = get_signature_entry(context, context->is_egress);
	const bool is_ambiguous =
		entry->entry.key == context->identity->signature &&
		is_recent(entry->entry.time_ns, context->time_ns, TRANSIT_TIMEOUT_NS) &&
		!entry->is_matched &&
		(entry->is_ambiguous || entry->history.stream_key != history->stream_key);

	*entry = (struct signature_entry){
		.entry = {context->identity->signature, context->time_ns},
		.history = *history,
		.source = context->identity->source,
		.destination = context->identity->destination,
		.ifindex = context->device->ifindex,
		.ttl = ip_get_ttl(context->observation->packet->ip),
		.is_egress = context->is_egress,
		.is_ambiguous = is_ambiguous,
	};
}

static void store_ingress_hops(const struct tracker_context *context,
			       const struct packet_history *history)
{
	const struct observation *observation = context->observation;
	const uint32_t ifindex = get_forwarding_ifindex(context->device);

	/* The signature suffices for the first packet that the host forwards. */
	if (context->time_ns < context->tracker->forwarding_until_ns)
		store_hop(context, HOP_TO_EGRESS, ifindex, 0, history);
	if (!observation->is_watched)
		store_hop_by_key(context,
				 make_hop_key(0,
					      history->is_counted ? HOP_SUMMARY_COUNTED
								  : HOP_SUMMARY_UNCOUNTED,
					      ifindex, 0),
				 history);
	if (context->device->has_upper)
		store_hop(context, HOP_TO_UPPER, context->device->ifindex, 0, history);
	if (context->master)
		store_hop(context, HOP_TO_MASTER, context->master, 0, history);
	if (observation->packet->outer && observation->devices->has_tunnels) {
		store_hop(context, HOP_TO_TUNNEL, 0, 0, history);
		if (observation->packet->vni)
			store_hop(context, HOP_TO_TUNNEL, observation->packet->vni, 0, history);
	}
	store_signature(context, history);
}

static void store_egress_hops(const struct tracker_context *context,
			      const struct packet_history *history)
{
	const struct netdev *device = context->device;
	struct packet_history outer = *history;

	if (has_egress_signature(device))
		store_signature(context, history);
	switch (device->kind) {
	case NETDEV_OVS_INTERNAL: /* the datapath may pick another internal port */
		store_hop(context, HOP_TO_MASTER, NETDEV_OVS_DATAPATH, 0, history);
		[[fallthrough]];
	case NETDEV_BRIDGE:
	case NETDEV_BOND:
		store_hop(context, HOP_TO_PORT, netdev_get_switch_id(device),
			  context->ingress_ifindex, history);
		break;
	case NETDEV_VRF:
		store_hop(context, HOP_TO_PORT, device->ifindex, context->ingress_ifindex, history);
		break;
	case NETDEV_VLAN:
		store_hop(context, HOP_TO_LOWER_TAGGED, device->lower, context->ingress_ifindex,
			  history);
		break;
	case NETDEV_MACVTAP:
	case NETDEV_STACKED:
		store_hop(context, HOP_TO_LOWER, device->lower, hash_source_mac(context), history);
		break;
	case NETDEV_TUNNEL:
		outer.is_encapsulated = true;
		store_hop(context, HOP_TO_UNDERLAY, 0, 0, &outer);
		break;
	case NETDEV_IFB:
		store_hop(context, HOP_TO_EGRESS, device->ifindex, 0, history);
		break;
	default:
		if (device->peer)
			store_hop(context, HOP_TO_PEER, device->peer, 0, history);
	}
}

void tracker_observe(struct packet_tracker *tracker, const struct observation *observation,
		     const struct packet_identity *identity, struct tracker_result *result)
{
	const struct capture_record *record = observation->record;
	const struct tracker_context context = {
		.tracker = tracker,
		.observation = observation,
		.device = observation->device,
		.time_ns = record->time_ns,
		.master = netdev_get_master(observation->device, record->time_ns),
		.ingress_ifindex = record->is_egress ? record->ingress_ifindex : 0,
		.is_egress = record->is_egress,
		.identity = identity,
	};

	tracker->may_have_evicted = false;

	const struct packet_history *predecessor =
		find_predecessor_by_flow(&context) ?: find_predecessor_by_signature(&context);
	struct packet_history history =
		predecessor ? *predecessor
			    : (struct packet_history){.stream_key = make_stream_key(&context)};
	enum tracker_action action = predecessor ? TRACKER_COUNT : infer_action(&context);
	const bool is_new = !predecessor && action == TRACKER_COUNT;

	if (!predecessor)
		tracker_record_entry(&context, &history);
	if (context.ingress_ifindex)
		tracker->forwarding_until_ns = context.time_ns + FORWARDING_TIMEOUT_NS;
	if (action != TRACKER_COUNT) {
		history.is_counted = true;
	} else if (history.is_counted || !observation->is_watched) {
		action = TRACKER_SKIP;
		if (is_new)
			add_uncounted_packet(&context, history.stream_key);
	} else {
		if (!is_new && !consume_uncounted_packet(&context, history.stream_key))
			action = TRACKER_SKIP;
		tracker_record_count(&context, &history);
	}
	/* is_reinjected must not take this host's next identical packet for a reflected one. */
	if (is_new && context.is_egress && !identity->is_numbered)
		get_or_insert_stream(&context, history.stream_key);
	*result = (struct tracker_result){action, is_new, history.stream_key, EXPOSED_NONE};
	if (predecessor)
		result->exposed_end = tracker_record_hop(&context, &history);
	if (context.is_egress)
		store_egress_hops(&context, &history);
	else
		store_ingress_hops(&context, &history);
}
