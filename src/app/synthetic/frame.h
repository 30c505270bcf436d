/* Writes Ethernet frames for synthetic traffic. Checksums are 0. It keeps no state. */
#pragma once

#include "packet/key.h"

enum frame_encap {
	FRAME_PLAIN,
	FRAME_MPLS,
	FRAME_PPPOE,
	FRAME_VXLAN,
	FRAME_GENEVE,
	FRAME_GRE,
	FRAME_IPIP
};

enum { FRAME_PAYLOAD = 6 }; /* bytes; an IPv4 TCP frame then has Ethernet's minimum size */
enum { FRAME_CAPACITY = 192 };

/* For a protocol other than TCP, only `has_payload` is read. */
struct tcp_fields {
	uint32_t seq, ack;
	uint8_t flags;
	bool has_payload;
};

/* Returns the frame's length. With FRAME_PLAIN, a key that has a VNI is encapsulated in VXLAN. */
uint16_t frame_write(uint8_t frame[FRAME_CAPACITY], const struct flow_key *key,
		     struct tcp_fields segment, enum frame_encap encap);
