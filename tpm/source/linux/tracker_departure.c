/*
 * Records what this host does to a packet that it counts: how NAT and tunnels change its headers,
 * and whether it comes from or goes to an overlay guest. Also finds the addresses that this host
 * exposes, as a gateway between a tunnel and an uplink.
 */
#include "tracker_state.h"

void tracker_enable_departures(struct packet_tracker *tracker, bool records_headers,
			       bool records_flows)
{
	tracker->records_headers = records_headers;
	tracker->records_flows = records_flows;
}

static bool is_guest_port(const struct tracker_context *context)
{
	return context->device->is_guest_candidate &&
	       port_roles_get(context->tracker->roles, context->device->ifindex) != PORT_UPLINK;
}

static bool is_overlay_port(const struct tracker_context *context)
{
	return context->device->is_guest_candidate &&
	       port_roles_get(context->tracker->roles, context->device->ifindex) == PORT_OVERLAY;
}

static bool is_uplink(const struct tracker_context *context)
{
	return netdev_is_boundary(context->device) && !is_guest_port(context);
}

static uint32_t hash_addresses(const uint8_t *ip)
{
	return (uint32_t)hash_fold(hash_endpoint(ip, 0, 0), hash_endpoint(ip, 1, 1));
}

static void copy_ip_header(uint8_t *copy, const uint8_t *ip)
{
	memcpy(copy, ip, ip_get_family(ip) == IPV4 ? IPV4_HEADER_LEN : IPV6_HEADER_LEN);
}

/*
 * A packet for a guest keeps the addresses with which it arrived, since those are the ones by which
 * its sender decided whether to count it. An unwatched underlay's addresses have no owner.
 */
static void record_departure_header(const struct tracker_context *context,
				    const struct packet_history *history)
{
	struct packet_tracker *tracker = context->tracker;
	const struct observation *observation = context->observation;
	const bool is_underlay_unwatched = history->is_encapsulated && !observation->is_watched;
	const uint8_t *ip = is_underlay_unwatched ? observation->packet->ip
						  : observation_get_outer_ip(observation);
	struct tracker_stream *stream;

	if (hash_addresses(ip) != history->address_hash &&
	    (history->is_encapsulated || !is_guest_port(context))) {
		stream = get_or_insert_stream(context, history->stream_key);
		stream->header_ns = context->time_ns;
		stream->departure.is_guest_tunnel = history->is_from_guest &&
						    history->is_encapsulated &&
						    observation->is_watched;
		copy_ip_header(stream->departure.header, ip);
		tracker->departures_until_ns = context->time_ns + TRANSIT_TIMEOUT_NS;
	} else if (context->time_ns < tracker->departures_until_ns &&
		   (stream = find_stream(tracker, history->stream_key)) &&
		   !is_recent(stream->header_ns, context->time_ns, FLOOD_DURATION_NS)) {
		stream->header_ns = 0;
	}
}

/* Covers the VLAN and the VNI too. It fits packet_history.flow_hash, and is never 0. */
static uint32_t hash_flow(const struct tracker_context *context)
{
	const struct packet *packet = context->observation->packet;

	return make_key(context->identity->flow, 0, packet->tags, packet->vni) >>
		       (64 - FLOW_HASH_BITS) |
	       1;
}

/* Each watched interface overwrites the flow that the one before it recorded. */
static void record_departure_flow(const struct tracker_context *context,
				  struct packet_history *history)
{
	const struct packet *packet = context->observation->packet;

	if (hash_flow(context) == history->flow_hash)
		return;

	struct tracker_stream *stream = get_or_insert_stream(context, history->stream_key);

	history->flow_hash = 0;
	stream->flow_ns = context->time_ns;
	stream->departure.flow = (struct departure_flow){
		.ports = packet->ports, .tags = packet->tags, .vni = packet->vni};
	copy_ip_header(stream->departure.flow.ip, packet->ip);
	context->tracker->departures_until_ns = context->time_ns + TRANSIT_TIMEOUT_NS;
}

/* A tunnel's outer addresses already locate the guests of a packet that crosses it. */
static void record_overlay_delivery(const struct tracker_context *context,
				    const struct packet_history *history)
{
	if (!is_overlay_port(context) || history->is_decapsulated)
		return;
	get_or_insert_stream(context, history->stream_key)->overlay_delivery_ns = context->time_ns;
	context->tracker->departures_until_ns = context->time_ns + TRANSIT_TIMEOUT_NS;
}

/* Only an Ethernet tunnel can be a bridge's uplink, and so lead to an overlay guest. */
static enum exposed_end track_tunnels(const struct tracker_context *context,
				      struct packet_history *history)
{
	if (context->device->kind != NETDEV_TUNNEL)
		return history->is_decapsulated && context->is_egress && is_uplink(context)
			       ? EXPOSED_SOURCE
			       : EXPOSED_NONE;

	const bool is_ethernet = context->device->is_ethernet;
	const bool exposes_destination = is_ethernet && context->is_egress &&
					 history->is_from_uplink && !history->has_new_destination;

	history->is_from_uplink = false;
	history->is_decapsulated = is_ethernet && !context->is_egress;
	return exposes_destination ? EXPOSED_DESTINATION : EXPOSED_NONE;
}

void tracker_record_entry(const struct tracker_context *context, struct packet_history *history)
{
	if (!context->tracker->records_headers || context->is_egress)
		return;
	history->is_from_uplink = is_uplink(context);
	history->is_from_overlay_port = is_overlay_port(context);
	track_tunnels(context, history);
}

void tracker_record_count(const struct tracker_context *context, struct packet_history *history)
{
	struct packet_tracker *tracker = context->tracker;

	history->is_counted = true;
	history->is_from_guest = !context->is_egress && is_guest_port(context);
	history->is_encapsulated = false;
	if (tracker->records_headers)
		history->address_hash =
			hash_addresses(observation_get_outer_ip(context->observation));
	if (tracker->records_flows)
		history->flow_hash = hash_flow(context);
	if (history->is_from_overlay_port) {
		get_or_insert_stream(context, history->stream_key)->departure.is_from_overlay_port =
			true;
		tracker->departures_until_ns = context->time_ns + TRANSIT_TIMEOUT_NS;
	}
}

enum exposed_end tracker_record_hop(const struct tracker_context *context,
				    struct packet_history *history)
{
	const struct observation *observation = context->observation;

	if (context->tracker->records_flows && observation->is_watched && observation->packet->tcp)
		record_departure_flow(context, history);
	if (!context->tracker->records_headers)
		return EXPOSED_NONE;
	if (history->is_counted && context->is_egress && netdev_is_boundary(context->device)) {
		record_departure_header(context, history);
		record_overlay_delivery(context, history);
	}
	return track_tunnels(context, history);
}

const struct departure *tracker_find_departure(struct packet_tracker *tracker, uint64_t stream_key,
					       uint64_t time_ns)
{
	struct tracker_stream *stream =
		time_ns < tracker->departures_until_ns ? find_stream(tracker, stream_key) : NULL;

	if (!stream)
		return NULL;

	struct departure *departure = &stream->departure;

	departure->has_header = is_recent(stream->header_ns, time_ns, TRANSIT_TIMEOUT_NS);
	departure->has_flow = is_recent(stream->flow_ns, time_ns, TRANSIT_TIMEOUT_NS);
	departure->is_to_overlay_port =
		!departure->has_header &&
		is_recent(stream->overlay_delivery_ns, time_ns, TRANSIT_TIMEOUT_NS);
	return departure_decides_owner(departure) || departure->has_flow ? departure : NULL;
}
