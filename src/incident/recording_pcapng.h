/*
 * Writes a recording as a capture file, with headers rebuilt from the packets' recorded fields. It
 * keeps no state, and costs one sort of the packets.
 */
#pragma once

#include "protocol/recording.h"

/* Appends a pcapng file in time order, with an interface per host. `comment` may be NULL. */
void recording_to_pcapng(struct buffer *out, const struct recording *recording,
			 const char *comment);
