/* The fields and variables that follow from a TCP handshake. */
#include "datapath/inspect.h"

enum { TCP_REQUEST = 1 << 16 }; /* the request id of a SYN, which no DNS query has */

/* Roles */

static enum flow_role get_opposite_role(enum flow_role role)
{
	return role == ROLE_UNKNOWN ? role : role == ROLE_CLIENT ? ROLE_SERVER : ROLE_CLIENT;
}

/* The role that the connection's latest handshake gives the packet's flow. */
static enum flow_role find_handshake_role(const struct trumpet_core *core, size_t index)
{
	struct transaction_table *table = core->plan->transactions;
	const struct transaction sent = transaction_table_find(
		table, inspect_get_request_key(core, index, TCP_REQUEST, false));
	const struct transaction received = transaction_table_find(
		table, inspect_get_request_key(core, index, TCP_REQUEST, true));

	if (sent.slot && (!received.slot || sent.age_ns < received.age_ns))
		return ROLE_CLIENT;
	return received.slot ? ROLE_SERVER : ROLE_UNKNOWN;
}

enum flow_role inspect_find_role(const struct trumpet_core *core, const struct flow *flow,
				 size_t index)
{
	const uint64_t prediction = core->burst.prediction[index];

	if (prediction_get_flags(prediction) & TCP_SYN)
		return get_syn_role(prediction);
	if (burst_get_field(&core->burst, index, FIELD_PROTOCOL) != IPPROTO_TCP ||
	    (flow->role && !(prediction_get_flags(prediction) & TCP_RST)))
		return flow->role;

	const struct flow *reverse = tcp_find_reverse(core, index);

	if (reverse && reverse != flow && reverse->role)
		return get_opposite_role(reverse->role);
	return (msg_bus_has_peers(&core->endpoint) ? find_handshake_role(core, index)
						   : ROLE_UNKNOWN)
		       ?: flow->role;
}

void inspect_set_reverse_role(struct trumpet_core *core, size_t index)
{
	const enum flow_role role = get_opposite_role(get_syn_role(core->burst.prediction[index]));
	struct flow *reverse = tcp_find_reverse(core, index);

	if (!reverse || reverse->role == role || reverse->state & FLOW_SHED)
		return;

	const struct flow_key key = burst_get_acked_key(&core->burst, index);

	core_flush_flow_samples(core, reverse);
	reverse->role = role;
	core_reclassify(core, reverse, &key, reverse->state & ~FLOW_UNCONFIRMED);
}

/* Handshakes */

void inspect_prefetch_handshakes(const struct trumpet_core *core)
{
	const struct burst *burst = &core->burst;
	uint64_t found = 0;

	for (size_t i = 0; i < burst->count; i++)
		found |= (uint64_t)!!(burst->prediction[i] & (TCP_SYN | TCP_RST)
								     << PREDICTED_FLAGS_SHIFT)
			 << i;
	FOR_EACH_BIT (i, found & ~burst->skip_mask) {
		const bool is_response =
			prediction_get_flags(burst->prediction[i]) & (TCP_ACK | TCP_RST);

		transaction_table_prefetch(
			core->plan->transactions,
			inspect_get_request_key(core, i, TCP_REQUEST, is_response).hash);
	}
}

/* Some clients repeat a SYN that was refused, and each repetition is refused again. */
static uint32_t process_syn(struct trumpet_core *core, struct flow_class *class, size_t index)
{
	const struct transaction_key key = inspect_get_request_key(core, index, TCP_REQUEST, false);
	const uint32_t seq = core->burst.segment[index].seq;
	struct transaction syn = inspect_find_request(core, class, key);
	const bool is_repeated = syn.slot && syn.seq == seq;
	const bool is_unanswered = is_repeated && syn.state == TRANSACTION_PENDING;

	if (!is_repeated)
		syn = (struct transaction){syn.slot, 0, seq, TRANSACTION_PENDING};
	else if (syn.state != TRANSACTION_ANSWERED)
		syn.state = TRANSACTION_REPEATED;
	transaction_table_store(core->plan->transactions, key, syn);
	return is_unanswered ? VAR_BIT(IS_UNANSWERED) : 0;
}

/* For a SYN-ACK or a RST. It acknowledges the SYN, and perhaps the data that came with that. */
static uint32_t process_answer(struct trumpet_core *core, struct flow_class *class, size_t index)
{
	const struct transaction_key key = inspect_get_request_key(core, index, TCP_REQUEST, true);
	const uint64_t prediction = core->burst.prediction[index];
	const uint8_t flags = prediction_get_flags(prediction);
	const uint32_t acked_seq = prediction_get_ack(prediction) - 1;
	struct transaction syn = inspect_find_request(core, class, key);

	/* Other cores read the roles from this entry. */
	if (!syn.slot && !(flags & TCP_RST))
		transaction_table_store(
			core->plan->transactions, key,
			(struct transaction){NULL, 0, acked_seq, TRANSACTION_ANSWERED});
	if (!transaction_is_pending(syn) || (flags & TCP_ACK && acked_seq - syn.seq > UINT16_MAX))
		return 0;
	syn.state = flags & TCP_RST ? TRANSACTION_REFUSED : TRANSACTION_ANSWERED;
	transaction_table_store(core->plan->transactions, key, syn);
	core->packets.values[VAR_HANDSHAKE_TIME][index] = (double)syn.age_ns;
	return flags & TCP_RST ? VAR_BIT(IS_REFUSED) : VAR_BIT(HANDSHAKE_TIME);
}

uint32_t inspect_handshake(struct trumpet_core *core, struct flow_class *class, size_t index)
{
	if (!(core->plan->read_mask & VARS_HANDSHAKE) &&
	    !(plan_reads_roles(core->plan) && msg_bus_has_peers(&core->endpoint)))
		return 0;
	return prediction_get_flags(core->burst.prediction[index]) & (TCP_ACK | TCP_RST)
		       ? process_answer(core, class, index)
		       : process_syn(core, class, index);
}
