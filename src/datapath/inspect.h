/*
 * Reads what the first pass does not: the extended fields, and the VARS_INSPECTED. None of it runs
 * unless the plan reads one of them. Part of a core.
 *
 * The fast paths only compare a packet's fingerprint with its class's. A packet that differs, or
 * that may have one of the variables, takes the slow path.
 */
#pragma once

#include "datapath/tcp.h"

enum { DNS_PORT = 53 };

/*
 * The key of the request that packet `index` is, or with `is_response` answers. `request_id` tells
 * apart the requests of one flow. All cores have the same `id_secrets`.
 */
static inline struct transaction_key inspect_get_request_key(const struct trumpet_core *core,
							     size_t index, uint64_t request_id,
							     bool is_response)
{
	const struct flow_id_secret *secret = core->flows.id_secrets;
	const struct flow_id id = is_response ? get_reverse_lookup(core, index).id
					      : burst_get_lookup(&core->burst.forward, index).id;

	return (struct transaction_key){
		hash_fold(hash_fold(id.a ^ secret->source, id.b ^ secret->destination) + request_id,
			  secret->ports_tags | 1),
		core->burst.times_ns[index]};
}

/* A request that is absent may have been evicted, which makes the events that time it partial. */
static inline struct transaction inspect_find_request(struct trumpet_core *core,
						      struct flow_class *class,
						      struct transaction_key key)
{
	const struct transaction request = transaction_table_find(core->plan->transactions, key);

	if (!request.slot && class->read_mask & VARS_TRANSACTION &&
	    transaction_table_has_evicted(core->plan->transactions, key.time_ns))
		accum_set_flag(core, class, ACCUM_STATE_INCOMPLETE);
	return request;
}

/* inspect.c */

/* After the first pass, or a change of plan: sets the fingerprints, and adds to slow_path_mask. */
void inspect_burst(struct trumpet_core *core);
/* The plan's VARYING_FIELDS of a packet. */
struct packet_fields inspect_get_fields(const struct trumpet_core *core, size_t index);
/* Adds the fields that follow from the flow. It runs once each time that a flow is classified. */
void core_complete_fields(const struct trumpet_core *core, const struct flow *flow,
			  const struct flow_key *key, struct packet_fields *fields);
/* Whether the packet needs another class than its flow's, which must be valid. */
bool inspect_has_changed(const struct trumpet_core *core, const struct flow *flow, size_t index);
/* Returns the packet's VARS_INSPECTED, and stores the values of the times in core->packets. */
uint32_t inspect_packet(struct trumpet_core *core, struct flow_class *class, size_t index);

/* inspect_connection.c */

/* For a segment with SYN set. */
static ALWAYS_INLINE enum flow_role get_syn_role(uint64_t prediction)
{
	return prediction_get_flags(prediction) & TCP_ACK ? ROLE_SERVER : ROLE_CLIENT;
}

/* The role of the packet's flow from this packet on. */
enum flow_role inspect_find_role(const struct trumpet_core *core, const struct flow *flow,
				 size_t index);
/* For a segment with SYN set. It may invalidate every class. */
void inspect_set_reverse_role(struct trumpet_core *core, size_t index);
void inspect_prefetch_handshakes(const struct trumpet_core *core);
/* As inspect_packet, for a segment with SYN or RST set. */
uint32_t inspect_handshake(struct trumpet_core *core, struct flow_class *class, size_t index);

/* inspect_dns.c */

/* Returns those of the packets in `mask`, all on DNS_PORT, that deliver a message. Sets their
 * `dns_headers`. */
uint64_t inspect_find_dns(struct trumpet_core *core, uint64_t mask);
/* These are for a packet in `dns_mask`. The first returns -1 for a query. */
int inspect_get_rcode(const struct burst *burst, size_t index);
/* As inspect_packet, for the VARS_DNS. */
uint32_t inspect_dns(struct trumpet_core *core, struct flow_class *class, size_t index);
