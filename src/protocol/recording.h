/*
 * Recorded packets, as packet vectors: a flow's key once, then each packet's header fields, and
 * never payload. A packet that two hosts saw is in a vector of each. A recording owns what it
 * decodes. One thread at a time; encoding and decoding are linear.
 */
#pragma once

#include <trumpet/vectors.h>

#include "packet/key.h"
#include "util/arena.h"
#include "util/wire.h"

struct packet_vector {
	struct flow_key key;
	const char *host;		      /* "" on a monitor without a controller */
	const struct trumpet_packet *packets; /* in order of time */
	size_t count;			      /* at least 1 */
};

/* What was recorded of one incident. All zeros is empty. */
struct recording {
	VECTOR(struct packet_vector) vectors;
	size_t packet_count;
	bool partial; /* a ring was too short, a limit was reached or a host did not answer */
	struct arena arena;
};

void recording_free(struct recording *recording);

/*
 * The compact form, for the network and for storage: a version, the key, and some 5 to 10 bytes
 * a packet. It leaves out the host. Encoded vectors may simply follow one another.
 */
void packet_vector_encode(struct buffer *out, const struct packet_vector *vector);
/* Adds every vector in `bytes`, which are untrusted. Returns 0, -EINVAL or -ENOMEM. */
int recording_decode(struct recording *recording, const char *host, const uint8_t *bytes,
		     size_t size);
