/* One frame on one interface, with all that is known about both. It points into its record. */
#pragma once

#include "capture_abi.h"
#include "netdev.h"
#include "packet/packet.h"

struct observation {
	const struct capture_record *record;
	const struct netdev_table *devices;
	const struct netdev *device;
	bool is_watched;
	const struct packet *packet; /* the innermost IP packet, or NULL if the frame has none */
};

/*
 * Which outermost address of a packet is behind a tunnel, where this host forwards the packet
 * between that tunnel and an uplink.
 */
enum exposed_end : uint8_t { EXPOSED_NONE, EXPOSED_SOURCE, EXPOSED_DESTINATION };

/* NULL on a link without Ethernet headers. */
static inline const uint8_t *observation_get_source_mac(const struct observation *observation)
{
	return observation->device->is_ethernet && observation->record->captured_length >= ETH_HLEN
		       ? observation->record->data + ETH_ALEN
		       : NULL;
}

static inline const uint8_t *observation_get_outer_ip(const struct observation *observation)
{
	return observation->packet->outer ?: observation->packet->ip;
}

/* The first `size` bytes after the transport header, or NULL if they were not captured. */
static inline const uint8_t *observation_get_payload(const struct observation *observation,
						     size_t size)
{
	const struct packet *packet = observation->packet;
	const uintptr_t ip_offset = (uintptr_t)packet->ip - (uintptr_t)observation->record->data;
	const size_t header_length = packet->volume - packet->payload;
	const size_t captured_length = observation->record->captured_length;

	/* The IP header of a tunnel's later fragment is a copy, outside the record. */
	return ip_offset < captured_length && size <= packet->payload &&
			       ip_offset + header_length + size <= captured_length
		       ? packet->ip + header_length
		       : NULL;
}
