/*
 * Messages between the cores of a host. In a vswitch a connection's two directions arrive on
 * different threads, and a flow may move between threads.
 *
 * A core does not know which core has a flow, so it broadcasts: it writes to its own ring, and all
 * others read that. A ring overwrites its oldest messages, so a writer never waits.
 */
#pragma once

#include "datapath/flow_table.h"
#include "util/counter.h"

enum { MAX_CORES = 256, MSG_RING_SIZE = 1 << 14 };

enum ack_flag {
	ACK_WITH_SYN = 1 << 0,
	ACK_PURE = 1 << 1, /* it uses no sequence space */
	ACK_WITH_SACK = 1 << 2,
	ACK_SCALE_KNOWN = 1 << 3,
};

struct tcp_ack {
	uint32_t number;
	uint16_t window;
	uint8_t scale, flags;
};

enum core_msg_kind {
	CORE_MSG_ACK,		/* an ACK for flow `id`, which the sender does not have */
	CORE_MSG_STATE_REQUEST, /* flow `id` is new on the sender */
	CORE_MSG_STATE_REPLY,	/* the state that the flow's previous core had */
};

struct core_msg {
	uint64_t time_ns;
	struct flow_id id;
	uint8_t kind, state; /* `state` is the acknowledged flow's flow.state */
	union {
		struct {
			struct tcp_ack ack;
			struct flow_key key;
		};
		struct {
			struct tcp_state tcp;
			uint32_t first_seq, next_seq;
			uint8_t flags, scale;
		};
	};
};

enum { CORE_MSG_WORDS = sizeof(struct core_msg) / sizeof(uint64_t) };

struct msg_ring {
	alignas(CACHE_LINE) _Atomic uint64_t write_count;
	bool in_use; /* only the host accesses it */
	alignas(CACHE_LINE) _Atomic uint64_t slots[MSG_RING_SIZE][CORE_MSG_WORDS];
};

/* The host owns the bus and its rings, and reuses the ring of a closed core. */
struct msg_bus {
	_Atomic uint32_t ring_count, core_count;
	struct msg_ring *rings[MAX_CORES];
};

/* One core's connection to the bus. */
struct msg_endpoint {
	const struct msg_bus *bus;
	struct msg_ring *own_ring;
	uint64_t read_counts[MAX_CORES];
	bool overrun; /* messages were overwritten before this core read them */
};

static inline bool msg_bus_has_peers(const struct msg_endpoint *endpoint)
{
	return atomic_load_explicit(&endpoint->bus->core_count, memory_order_relaxed) > 1;
}

void msg_bus_send(struct msg_endpoint *endpoint, const struct core_msg *msg);
/* Discards all messages that have been sent so far. */
void msg_bus_skip(struct msg_endpoint *endpoint);
/* Receives up to `capacity` messages of times up to `until_ns`, ring by ring. Returns the count. */
uint32_t msg_bus_receive(struct msg_endpoint *endpoint, uint64_t until_ns, struct core_msg *msgs,
			 uint32_t capacity);
