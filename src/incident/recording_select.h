/*
 * Selects the packets of a recording for a capture file: those of some hosts, and one copy of each
 * packet that several hosts saw. It keeps no state, and costs a few sorts of the packets.
 */
#pragma once

#include "protocol/recording.h"

struct packet_selection {
	const char *const *hosts; /* keep only these hosts' packets; none means all */
	size_t host_count;
	bool has_all_copies;
};

/*
 * Removes the other packets. A connection's packets come from the host that saw most of them, so
 * that one clock orders both directions, and other hosts add the packets that it lacks. Packets
 * that one host saw repeatedly all stay. Returns false when memory runs out.
 */
bool recording_select(struct recording *recording, const struct packet_selection *selection);
