/*
 * The records of the state log, which are a stored format. A record is a header with the body's
 * size and checksum, and then the body: the format's version, the time, a block of checkpoint
 * entries, and perhaps a batch of the history. A change to the history's schema changes the
 * batches, and so needs a new version. The functions keep no state, and take time linear in the
 * record.
 */
#pragma once

#include "util/wire.h"

/* The readers point into the bytes that were read. */
struct state_record {
	uint64_t time_ns;
	struct wire_reader entries;
	struct wire_reader batch; /* empty if there is none */
};

enum state_record_status {
	STATE_RECORD_VALID,
	STATE_RECORD_INVALID, /* truncated or damaged, or there are no more bytes */
	STATE_RECORD_NEWER,   /* of a later version */
};

/* Appends all but the batch, and returns the `offset` for state_record_end. */
size_t state_record_begin(struct buffer *out, uint64_t time_ns, struct wire_reader entries);
/* Completes the record. What was appended to `out` since state_record_begin is its batch. */
void state_record_end(struct buffer *out, size_t offset);

/* Advances `file` only past a valid record. */
enum state_record_status state_record_read(struct wire_reader *file, struct state_record *record);
