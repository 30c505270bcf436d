/*
 * Recognises, from its contents, a packet that one host shows at several observation points:
 * received on one interface and sent on another, passed through stacked devices, or flooded.
 *
 * A copy may have been routed, tagged, encapsulated, translated by NAT, split or coalesced. Senders
 * also repeat packets exactly, so equal contents are not enough: each packet has at most one copy
 * at each other point, and the hop between the two points must be one that a host can make.
 * docs/packets.md has the rules. Where the evidence is ambiguous, the packets are different.
 *
 * One thread at a time may use a table, and only dedup_table_new allocates. A frame costs one parse
 * and two set-associative lookups.
 */
#pragma once

#include "packet/fields.h"
#include "packet/tunnel_settings.h"

struct dedup_table;

/* Keeps about `capacity` packets, a power of two, for `retention_ns`. NULL if memory runs out. */
struct dedup_table *dedup_table_new(size_t capacity, uint64_t retention_ns);
void dedup_table_free(struct dedup_table *table);
/* Replaces the default tunnel ports. Every level is opened, whatever `max_levels` is. */
void dedup_table_set_tunnel_ports(struct dedup_table *table, const struct tunnel_settings *tunnels);

struct observation_point {
	uint32_t interface : 29; /* any number that is unique to the interface */
	uint32_t direction : 2;
	uint32_t is_shared : 1; /* several interfaces may have this number */
};

/*
 * Records that the frame passed `point`, and returns whether it is a copy of one that was recorded
 * before. Reads the frame's data, sizes, time and link. Frames need not come in order of time.
 */
bool dedup_table_observe(struct dedup_table *table, const struct trumpet_frame *frame,
			 struct observation_point point);

/*
 * Records the mbufs of the core's last burst as originals received on `interface`, which is below
 * 2^16. It only saves their headers, which the next dedup_table_observe inserts. From the first
 * call on, the table opens the core's tunnels and compares only 8 bytes of payload.
 */
void dedup_table_save_burst(struct dedup_table *table, const struct trumpet_core *core,
			    uint64_t time_ns, unsigned interface);
