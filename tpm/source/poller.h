/*
 * The loop of one DPDK core: receives from its queues, measures, forwards, sweeps and sleeps. It
 * never calls a driver's control operations.
 *
 * A poller acquires the queues that are assigned to it, and releases them when their port is paused
 * or the assignment changes. Only a queue's owner may use it, or transmit on the peer's queue of
 * the same id.
 */
#pragma once

#include "app/ethdev/overflow.h"
#include "port.h"
#include "rx_buffer.h"
#include "rx_stream.h"

struct port_queue {
	alignas(CACHE_LINE) struct dpdk_port *port;
	uint16_t id;
	/* The index of its poller: for balance, and while an event needs RTT samples. */
	uint16_t balanced_poller, paired_poller;
	struct poller *_Atomic owner;
	struct overflow_detector detector;
	_Atomic uint64_t received_count, unsent_count;
	struct rx_buffer buffer;
};

#define SHIFT_UNKNOWN INT64_MIN

/* What all the pollers share. */
struct poller_shared {
	const struct source_settings *settings;
	struct port_queue *queues;
	size_t queue_count;
	bool can_pair;		/* a connection may span two ports without timestamps */
	int timestamp_offset;	/* in an mbuf */
	atomic_uint generation; /* incremented after a change to any port's is_paused */
	/* Added to a paced capture's times. Without --shift, the first packet decides it. */
	_Atomic int64_t shift_seconds;
};

struct poller {
	struct poller_shared *shared;
	uint16_t index;
	struct trumpet_core *core;
	/* Each has capacity shared->queue_count. A stream has the index of its shared queue. */
	struct port_queue **queues;
	struct rx_stream *streams;
	size_t queue_count;
	struct overflow_clock clock;
	struct rx_merge merge;
};

/* Returns once stop_is_requested. */
void poller_run(struct poller *poller);
