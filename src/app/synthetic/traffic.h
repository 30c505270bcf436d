/*
 * An endless, seeded stream of minimum-size frames for benchmarks, used by one thread.
 *
 * By default flows are TCP from 10.5.0.0/16 to port 2500 in 10.4.0.0/16 (in IPv6, the same low bits
 * in 2001:db8::/96). It keeps 8 bytes per flow, so that it leaves the caches to the monitor.
 */
#pragma once

#include "app/synthetic/frame.h"

constexpr uint64_t TRAFFIC_START_NS = 1700000000 * NS_PER_S;

enum { LINE_RATE_PPS = 14880952 }; /* of 10 Gb/s Ethernet */

/* Only `flow_count` is required. Zero disables each other feature. */
struct traffic_options {
	uint64_t seed;
	uint32_t flow_count;	   /* concurrent flows */
	uint32_t packets_per_flow; /* after this many, a new flow replaces the flow */
	double zipf;		   /* exponent of flow popularity, above 1; 0 is uniform */
	double flood_ratio;	   /* of packets that are SYNs of one-packet flows */
	double loss_ratio;	   /* of segments that retransmit the previous one */
	bool acks; /* both directions: a handshake, and an ACK for every two segments */
	bool ipv6;
	uint16_t vlan;
	uint32_t vni;
	enum frame_encap encap;
	/* Edits the key of each packet. Its only source of randomness must be `random`. */
	void (*edit_key)(struct flow_key *key, uint64_t *random, const void *user);
	const void *user;
	void (*edit_frame)(uint8_t *frame); /* edits each packet of a flow, within its length */
};

struct traffic;

/* NULL when memory runs out. Release it with free. */
struct traffic *traffic_open(const struct traffic_options *options);
/* Returns the frame's length. */
uint16_t traffic_next(struct traffic *traffic, uint8_t frame[FRAME_CAPACITY]);

/* SplitMix64. Every value of *state is a valid seed. */
static inline uint64_t random_next(uint64_t *state)
{
	uint64_t bits = *state += UINT64_C(0x9e3779b97f4a7c15);

	bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
	bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
	return bits ^ bits >> 31;
}

static inline uint64_t random_below(uint64_t *state, uint64_t limit)
{
	return (uint64_t)((u128)random_next(state) * limit >> 64);
}
