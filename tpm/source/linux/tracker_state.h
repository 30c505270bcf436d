/*
 * The state that tracker.c and tracker_departure.c share, and its caches. Nothing else includes it.
 */
#pragma once

#include "packet/parse.h"
#include "tracker.h"
#include "util/hash.h"

/* A packet waits for an unanswered neighbour for up to 3 s. */
constexpr uint64_t HOP_TIMEOUT_NS = 4 * NS_PER_S;
/* The longest that a packet plausibly spends in a queue, a guest or a user-space switch. */
constexpr uint64_t TRANSIT_TIMEOUT_NS = NS_PER_S;
/* The copies of a flooded packet leave within this time, unless they are queued. */
constexpr uint64_t FLOOD_DURATION_NS = NS_PER_MS;
/* The state for forwarded packets is kept up for this long after the last of them. */
constexpr uint64_t FORWARDING_TIMEOUT_NS = 600 * NS_PER_S;

enum { WAY_COUNT = 4, HOP_COUNT = 1 << 18, STREAM_COUNT = 1 << 15, SIGNATURE_COUNT = 1 << 12 };
enum { HOP_CLASS_BITS = 12, FLOW_HASH_BITS = 25 };

/* What has happened to a packet so far. Each observation passes it on to the next. */
struct packet_history {
	uint64_t stream_key;
	uint32_t address_hash; /* of the outermost addresses with which the packet counted */
	/* Of the flow with which it counted; 0 once that has changed. */
	uint32_t flow_hash : FLOW_HASH_BITS;
	bool is_counted : 1;
	bool is_from_guest : 1;	  /* it counted as it came in from a guest's port */
	bool is_encapsulated : 1; /* by this host, since it counted */

	/* These describe its whole path in this namespace, wherever it counted. */
	bool is_from_overlay_port : 1;
	bool is_from_uplink : 1;  /* and it has crossed no tunnel device since */
	bool is_decapsulated : 1; /* by an Ethernet tunnel, and not encapsulated again */
	bool has_new_destination : 1;
};

/* Begins each entry of a set-associative cache. */
struct tracker_entry {
	uint64_t key, time_ns;
};

/* The hops from one observation to the next. The comments name the devices in the key. */
enum hop_type {
	HOP_TO_EGRESS,	     /* skb_iif */
	HOP_TO_UPPER,	     /* the lower device */
	HOP_TO_MASTER,	     /* the master */
	HOP_TO_PORT,	     /* the master or VRF, and skb_iif */
	HOP_TO_LOWER_TAGGED, /* the lower device, and skb_iif */
	HOP_TO_LOWER,	     /* the lower device, and the source MAC address */
	HOP_TO_PEER,	     /* the receiving end of a veth */
	HOP_TO_UNDERLAY,
	HOP_TO_TUNNEL,	       /* the VNI, or 0 for any */
	HOP_MATCHED_EGRESS,    /* skb_iif; the flow's last match by signature */
	HOP_MATCHED_INGRESS,   /* the device; likewise */
	HOP_SUMMARY_COUNTED,   /* skb_iif; for all flows together */
	HOP_SUMMARY_UNCOUNTED, /* likewise */
};

/* The history of the last packet of one flow that could take one hop. */
struct tracker_hop {
	struct tracker_entry entry;
	struct packet_history history;
};

/* The packets of one flow that enter the namespace at one device. */
struct tracker_stream {
	struct tracker_entry entry;
	/* For a stream that enters unwatched, and may be flooded to several watched interfaces. */
	uint64_t uncounted_bytes, last_signature;
	uint32_t last_ifindex;
	bool has_several_outputs;

	/* When each part of `departure` was recorded, or 0. */
	uint64_t header_ns, flow_ns, overlay_delivery_ns;
	struct departure departure;
};

/* The last observation with some signature, in one direction. */
struct signature_entry {
	struct tracker_entry entry;
	struct packet_history history;
	uint32_t source, destination;
	uint32_t ifindex;
	uint8_t ttl;
	bool is_egress, is_matched;
	bool is_ambiguous; /* it replaced another stream's packet that was still in transit */
};

struct packet_tracker {
	struct tracker_hop hops[HOP_COUNT];
	struct tracker_stream streams[STREAM_COUNT];
	struct signature_entry signatures[2][SIGNATURE_COUNT]; /* for ingress and egress */
	const struct port_roles *roles;
	bool records_headers, records_flows;
	/* Each is the time until which some kind of state matters. */
	uint64_t forwarding_until_ns, relaying_until_ns, departures_until_ns;
	/* By the top bits of a key: the latest time of an evicted hop whose packet had counted. */
	uint64_t eviction_times_ns[1 << HOP_CLASS_BITS];
	bool may_have_evicted; /* a lookup for the current observation may have missed such a hop */
};

/* The state of one call to tracker_observe. */
struct tracker_context {
	struct packet_tracker *tracker;
	const struct observation *observation;
	const struct netdev *device;
	uint64_t time_ns;
	uint32_t master;
	uint32_t ingress_ifindex; /* 0 unless the frame is forwarded egress */
	bool is_egress;
	const struct packet_identity *identity;
};

static ALWAYS_INLINE uint64_t hash_endpoint(const uint8_t *ip, size_t index, uint16_t port)
{
	if (ip_get_family(ip) == IPV4)
		return hash_fold(load_raw32(ip + IPV4_ADDRESSES + 4 * index) ^ hash_secret[0],
				 port ^ hash_secret[1]);

	const uint8_t *address = ip + IPV6_ADDRESSES + sizeof(u128) * index;

	return hash_fold(load_raw64(address) ^ hash_secret[0],
			 load_raw64(address + 8) ^ (hash_secret[1] + port * HASH_GOLDEN_RATIO));
}

static ALWAYS_INLINE uint64_t make_key(uint64_t flow, uint32_t type, uint32_t first,
				       uint32_t second)
{
	return hash_fold(flow ^ ((uint64_t)first << 32 | second), hash_secret[6] + type);
}

static ALWAYS_INLINE bool is_recent(uint64_t earlier_ns, uint64_t time_ns, uint64_t timeout_ns)
{
	return earlier_ns && time_ns < earlier_ns + timeout_ns;
}

/* Returns the entry that has `key`, or else the oldest of its set. */
static ALWAYS_INLINE void *probe_cache(void *entries, size_t entry_size, size_t entry_count,
				       uint64_t key)
{
	char *set = (char *)entries + (key & (entry_count - WAY_COUNT)) * entry_size;
	struct tracker_entry *oldest = (struct tracker_entry *)set;

	for (size_t way = 0; way < WAY_COUNT; way++) {
		struct tracker_entry *entry = (struct tracker_entry *)(set + way * entry_size);

		if (entry->key == key)
			return entry;
		oldest = entry->time_ns < oldest->time_ns ? entry : oldest;
	}
	return oldest;
}

static inline struct tracker_stream *find_stream(struct packet_tracker *tracker, uint64_t key)
{
	struct tracker_stream *stream =
		probe_cache(tracker->streams, sizeof(*stream), STREAM_COUNT, key);

	return stream->entry.key == key ? stream : NULL;
}

static inline struct tracker_stream *get_or_insert_stream(const struct tracker_context *context,
							  uint64_t key)
{
	struct tracker_stream *stream =
		probe_cache(context->tracker->streams, sizeof(*stream), STREAM_COUNT, key);

	if (stream->entry.key != key ||
	    !is_recent(stream->entry.time_ns, context->time_ns, HOP_TIMEOUT_NS))
		*stream = (struct tracker_stream){.entry.key = key};
	stream->entry.time_ns = context->time_ns;
	return stream;
}

/* tracker_departure.c */

/* Notes where a packet without a predecessor has entered the namespace. */
void tracker_record_entry(const struct tracker_context *context, struct packet_history *history);
/* Notes the headers with which the packet counts. */
void tracker_record_count(const struct tracker_context *context, struct packet_history *history);
/* Notes what has become of a packet that has a predecessor. Returns what that exposes. */
enum exposed_end tracker_record_hop(const struct tracker_context *context,
				    struct packet_history *history);
