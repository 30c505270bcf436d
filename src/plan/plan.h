/*
 * A set of events compiled for the cores. The host builds and owns it, and it is then immutable, so
 * all cores share it.
 *
 * Events with the same filter share a rule, and equal measures share an op. The rules that a flow
 * matches define its class. A core keeps one accumulator per class, however many events read it.
 */
#pragma once

#include "aggregate/row_schema.h"
#include "plan/attribute_list.h"
#include "plan/measure_op.h"
#include "plan/trigger_index.h"

enum { PLAN_MAX_RULES = 1 << 20, PLAN_MAX_OPS = 1 << 20 };

/* Every accumulator has these two counts, so no class lists them as fields. */
enum { OP_PACKETS, OP_BYTES, BUILT_IN_OP_COUNT };

/* A side mask has a bit for each enum side at which this host counts a packet. */
enum { SIDE_MASK_ALL = 1 << AT_DESTINATION | 1 << AT_SOURCE };

/* The accumulators that a class can have. */
enum accum_kind {
	ACCUM_CLASS, /* one for the class, for the events without keys */
	ACCUM_FLOW,  /* one for each flow */
	ACCUM_LONG,  /* one for each flow, which stays open for `long_epoch_ns` */
	ACCUM_KINDS,
};

struct plan_event {
	const struct row_schema *schema; /* must outlive the plan */
	bool by_owner;
	bool logs_packets; /* see datapath/packet_log.h; at most one event has this */

	/* Set by plan_build */
	enum accum_kind accum_kind;
	const uint32_t *op_ids; /* an index into plan.ops for each measure of `schema` */
};

struct plan_rule {
	uint64_t hash; /* random, so that the sum over a class's rules identifies it */
	const uint32_t *events;
	uint32_t event_count;
	uint32_t fanout_bytes; /* set by the host: what it stores for a class with this rule */
	uint8_t side_mask;     /* 0, or the bit that a packet's side mask must have */
	bool keyed;	       /* some event needs per-flow accumulators */
	bool records;	       /* an event has `then record` */
};

/* The addresses that this host owns, and those that others do. Its own take precedence. */
struct owner_sets {
	struct value_set own, others;
	struct value_set contested; /* learned from this host's packets, and also in `others` */
};

struct plan {
	struct trigger_index index; /* its filter ids are indexes into `rules` */
	const struct plan_event *events;
	struct plan_rule *rules;
	const struct measure_op *ops;
	uint32_t event_count, rule_count, op_count;

	uint64_t epoch_ns;	/* divides every window, and is at most a second */
	uint64_t long_epoch_ns; /* divides the windows of ACCUM_LONG events; else is epoch_ns */
	uint64_t slice_ns;	/* divides every time slice, or is 0; only ACCUM_LONG outlives it */
	uint32_t read_mask;	/* the variables that any op reads */
	uint32_t short_read_mask; /* the same, without ACCUM_LONG events */
	uint32_t class_fields; /* the extended fields that events read, whose values a class has */
	/* Read by events whose filters a flow may pass only at times. Every class keeps their
	 * state. */
	uint32_t shared_read_mask;
	bool inspects_packets; /* it reads ROLE_FIELDS, VARYING_FIELDS or VARS_INSPECTED */
	bool by_owner;	       /* some rule has a side mask */
	bool records;	       /* some rule has `records` */
	bool counts_bytes;     /* some event reads OP_BYTES; else byte counts may be omitted */
	bool counts_acks;      /* an unchanged ACK changes the result of some op */
	struct owner_sets owners;
	struct attribute_list attributes;
	bool has_contested;

	/* Set by the host */
	uint16_t version; /* a wrapping serial number */
	const char *host_name;
	struct transaction_table *transactions; /* not NULL if plan_needs_transactions */

	struct arena arena;
};

/* Whether the plan must know which end of a connection is the server. */
static inline bool plan_reads_roles(const struct plan *plan)
{
	return plan->class_fields & ROLE_FIELDS;
}

static inline bool plan_reads_dns(const struct plan *plan)
{
	return plan->read_mask & VARS_DNS || plan->class_fields & FIELD_BIT(DNS_RCODE);
}

static inline bool plan_needs_transactions(const struct plan *plan)
{
	return plan->read_mask & VARS_TRANSACTION || plan_reads_dns(plan) || plan_reads_roles(plan);
}

/* False when memory runs out. */
bool owner_sets_copy(struct owner_sets *copy, const struct owner_sets *sets, struct arena *arena);

/* Copies `events` and `owners`. Returns 0, -ENOMEM or -E2BIG; call plan_free in every case. */
int plan_build(struct plan *plan, const struct plan_event *events, uint32_t count,
	       const struct owner_sets *owners);
void plan_free(struct plan *plan);

/* A packet's outermost addresses. */
struct address_pair {
	u128 source, destination;
	enum family family;
};

/* Where a packet enters or leaves this host, and its addresses there. */
struct host_boundary {
	struct address_pair addresses;
	bool is_overlay_port; /* of a guest that other hosts reach through a tunnel */
};

/* The side mask of a packet whose addresses alone decide. */
uint8_t plan_get_side_mask(const struct plan *plan, const struct address_pair *addresses);
/* The same, where this host's NAT, tunnels or overlay guests are involved. */
uint8_t plan_get_rewritten_side_mask(const struct plan *plan, const struct host_boundary *arrival,
				     const struct host_boundary *departure);
