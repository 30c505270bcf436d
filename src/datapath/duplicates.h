/*
 * Finds the duplicates that a mirror port delivers: the same packet, with the same non-zero IPv4
 * id, within DUPLICATE_WINDOW_NS of its first appearance.
 *
 * It is part of a core, all zeros is empty, and it never allocates. Each packet's hash is appended
 * to a ring, in which those of one bucket are chained. The ring holds 1 ms at 16 Mpps.
 */
#pragma once

#include "datapath/burst.h"

constexpr uint64_t DUPLICATE_WINDOW_NS = NS_PER_MS;

enum { DUPLICATE_CAPACITY = 1 << 14 };

/*
 * A link is a packet's index in the ring, below the low bits of its time in units of 2^20 ns. So a
 * chain ends at the first link that is too old, without a look at its packet.
 */
struct recent_packet {
	uint64_t hash;
	uint32_t time_ns; /* the low bits */
	uint32_t older;	  /* a link to its bucket's previous packet */
};

struct duplicate_filter {
	uint32_t next_index;
	uint32_t newest[DUPLICATE_CAPACITY]; /* a link for each bucket */
	struct recent_packet ring[DUPLICATE_CAPACITY];
};

/*
 * Returns the mask of the duplicates in a parsed burst. With `is_tcp_only` it compares only the
 * headers of TCP packets, and otherwise the captured bytes of all.
 */
uint64_t duplicates_find(struct duplicate_filter *filter, const struct burst *burst,
			 bool is_tcp_only);
