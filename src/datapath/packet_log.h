/*
 * The packet log carries each exported packet from one core, its only writer, to the exporter, its
 * only reader. An entry names the packet's slot in the flow table, so the reader finds its own
 * state for the flow without hashing, and has the flow's key, so the reader may drop that state at
 * any time. A full log drops entries and counts them. Its exporter supplies the memory.
 */
#pragma once

#include "datapath/core.h"

/* The low bits of an entry's `tag`. */
enum log_flag {
	LOG_RTT = 1 << 0,      /* an ACK timed a segment of the flow; this entry is no packet */
	LOG_REVERSED = 1 << 1, /* `packet` has the key of the reverse flow */
	LOG_LOST = 1 << 2,     /* `is_lost` */
	LOG_FIRST = 1 << 3,    /* the first of its flow or connection, so `iat` is undefined */
	LOG_HAS_GAP = 1 << 4,  /* `gap` is defined */
	LOG_FLAG_MASK = (1 << 5) - 1,
};

struct log_entry {
	uint64_t tag; /* log_flag bits, below a hash of the flow's id */
	uint32_t slot, gap;
	struct recorded_packet packet; /* with LOG_RTT: a time, a key, and the RTT in `seq_ack` */
};

/* Identifies the flow among all that have had its slot. It is never 0. */
static ALWAYS_INLINE uint64_t log_entry_get_flow_tag(const struct log_entry *entry)
{
	return entry->tag | LOG_FLAG_MASK;
}

/* How many entries lie between the stages of a reader's prefetching. */
enum { LOG_PIPELINE_STEP = 12 };

struct packet_log {
	struct log_entry *entries;
	uint64_t mask; /* their count, minus 1 */
	/* The guard of the logged event as a count, and whether it selects ACKs' samples. */
	const struct measure *selection;
	/* Set only in a replay: reads the log on the core's own thread, so that none is lost. */
	void (*drain)(void *owner);
	void *owner;

	alignas(CACHE_LINE) _Atomic uint64_t head; /* written by the core, with release */
	_Atomic uint64_t lost_count;		   /* of packets */
	alignas(CACHE_LINE) _Atomic uint64_t tail; /* written by the reader, with release */
};

/* Appends the rows of a batch that is being flushed, if their classes have `logs_packets`. */
void packet_log_add(struct trumpet_core *core, struct sample_batch *batch);
