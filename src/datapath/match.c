/* The paper's match phase: gives a new flow a slot and a class, or sheds it under overload. */
#include "datapath/accumulator.h"
#include "datapath/inspect.h"
#include "datapath/tcp.h"

static ALWAYS_INLINE uint8_t get_side_mask(const struct trumpet_core *core,
					   const struct flow_key *key, uint8_t state)
{
	if (state || !core->plan->by_owner)
		return state ? state & SIDE_MASK_ALL : SIDE_MASK_ALL;
	return core_find_side_mask(core, &(struct address_pair){key->src, key->dst, key->family});
}

/* Fills burst->class_slots. False if the plan has too many signatures for direct slots. */
static ALWAYS_INLINE bool find_class_slots(struct trumpet_core *restrict core, uint64_t mask,
					   bool is_plain_ipv4)
{
	struct burst *burst = &core->burst;

	FOR_EACH_BIT (index, mask) {
		const uint8_t state = is_plain_ipv4 ? 0 : core_get_flow_state(core, index, false);
		struct packet scratch;
		struct flow_key key;

		if (is_plain_ipv4)
			packet_get_key(&key, burst_build_packet(burst, index, &scratch));
		else
			burst_get_key(&key, burst, index);
		if (is_plain_ipv4 && key.family != IPV4)
			unreachable(); /* so the lookup is compiled for IPv4 only */
		burst->class_slots[index] = class_table_get_slot(&core->classes, &key,
								 get_side_mask(core, &key, state));
		if (!burst->class_slots[index])
			return false;
		prefetch(burst->class_slots[index]);
	}
	return true;
}

void core_prefetch_classes(struct trumpet_core *core, uint64_t mask)
{
	struct burst *burst = &core->burst;
	const struct class_table *classes = &core->classes;
	const bool is_plain_ipv4 =
		burst->simd_scope == SIMD_IPV4 && !burst->scalar_mask && !burst->departure;

	if (!(is_plain_ipv4 ? find_class_slots(core, mask, true)
			    : find_class_slots(core, mask, false)))
		return;
	for (uint64_t remaining = mask; remaining; remaining &= remaining - 1) {
		const uint32_t index =
			(*burst->class_slots[__builtin_ctzll(remaining)] - classes->base) &
			(classes->capacity - 1);

		prefetch(&classes->items[index]);
	}
	burst->class_slot_mask |= mask;
}

static ALWAYS_INLINE bool assign_class(struct trumpet_core *core, struct flow *flow,
				       uint32_t class_id, uint8_t state)
{
	const struct plan *plan = core->plan;

	flow->class = class_id;
	flow->state = state | (flow->state & FLOW_UNCONFIRMED);
	flow->predicted = 0;
	accum_close_flow(core, flow);
	core->has_outer_sides |= state != 0;
	flow->is_count_only =
		flow->class && class_get(&core->classes, flow->class)->flags & CLASS_COUNT_ONLY;
	if (!flow->class || !(class_get(&core->classes, flow->class)->read_mask & VAR_BIT(GAP)))
		*flow_get_last_serial(&core->flows, flow) = 0;
	if (plan->read_mask & VARS_FLOW_STATE)
		flow->flags |= FLOW_TCP_TRACKED;
	else
		tcp_stop_tracking(core, flow);
	if (UNLIKELY(!flow->class))
		stats_ring_mark_partial(&core->stats, PARTIAL_ALL, core->now_ns, core->now_ns);
	return flow->class;
}

/* `fields` has the VARYING_FIELDS, or is NULL if the plan has no `class_fields`. */
static bool classify_flow(struct trumpet_core *core, struct flow *flow, const struct flow_key *key,
			  struct packet_fields *fields, uint8_t state)
{
	struct class_table *classes = &core->classes;
	const struct class_query query = {key, fields, get_side_mask(core, key, state)};

	if (UNLIKELY(fields))
		core_complete_fields(core, flow, key, fields);

	uint32_t class_id = class_table_find(classes, &core->stats, &query);

	if (UNLIKELY(!class_id) && classes->is_full && classes->count) {
		core_reset_classes(core, classes->core_plan);
		class_id = class_table_find(classes, &core->stats, &query);
	}
	return assign_class(core, flow, class_id, state);
}

bool core_reclassify(struct trumpet_core *core, struct flow *flow, const struct flow_key *key,
		     uint8_t state)
{
	if (LIKELY(!core->plan->class_fields))
		return classify_flow(core, flow, key, NULL, state);

	const struct packet_fields *latest = class_find_fields(&core->classes, flow->class);
	struct packet_fields fields = {0};

	if (latest)
		fields = *latest;
	else if (core->plan->class_fields & VARYING_FIELDS &&
		 class_has_lost_fields(&core->classes, flow->class))
		stats_ring_mark_partial(&core->stats, PARTIAL_FLOW_STATE, core->now_ns,
					core->now_ns);
	return classify_flow(core, flow, key, &fields, state);
}

static NOINLINE bool classify_by_fields(struct trumpet_core *core, struct flow *flow,
					const struct flow_key *key, size_t index, uint8_t state)
{
	struct packet_fields fields = inspect_get_fields(core, index);

	if (plan_reads_roles(core->plan))
		flow->role = inspect_find_role(core, flow, index);
	/* The flow's new group needs a sample of the next ACK, even if that is unchanged. */
	if (core->plan->read_mask & VARS_EVERY_ACK && flow->class) {
		struct flow *reverse = tcp_find_reverse(core, index);

		if (reverse && !(reverse->state & FLOW_SHED))
			tcp_force_next_ack(reverse);
	}
	return classify_flow(core, flow, key, &fields, state);
}

static ALWAYS_INLINE bool classify_packet(struct trumpet_core *core, struct flow *flow,
					  size_t index)
{
	const struct burst *burst = &core->burst;
	const uint8_t state = core_get_flow_state(core, index, false);
	struct flow_key key;

	if (UNLIKELY(core->plan->has_contested))
		core_check_remote_source(core, index);
	if (burst->class_slot_mask >> index & 1 &&
	    class_is_valid(&core->classes, *burst->class_slots[index]))
		return assign_class(core, flow, *burst->class_slots[index], state);
	burst_get_key(&key, burst, index);
	return UNLIKELY(core->plan->class_fields)
		       ? classify_by_fields(core, flow, &key, index, state)
		       : classify_flow(core, flow, &key, NULL, state);
}

/* The flow table is also the paper's filter table. Returns whether the flow is below shed_bytes. */
static bool try_shed_flow(struct trumpet_core *core, struct flow *flow, uint32_t volume)
{
	if (flow->last_ns < core->epoch_start_ns)
		flow->shed.epoch_packets = flow->shed.epoch_bytes = 0;
	if (flow->shed.bytes + volume >= core->shed_bytes)
		return false;
	flow->state |= FLOW_SHED;
	flow->last_ns = core->now_ns;
	flow->shed.bytes += volume;
	flow->shed.epoch_bytes += volume;
	flow->shed.epoch_packets++;
	core_add_counter(core, COUNTER_SHED, 1);
	stats_ring_mark_partial(&core->stats, PARTIAL_ALL, core->now_ns, core->now_ns);
	return true;
}

/* Classifies a new flow, and counts the packets that were shed from it in this epoch. */
static bool start_flow(struct trumpet_core *core, struct flow *flow, size_t index)
{
	const uint32_t packets = flow->shed.epoch_packets, bytes = flow->shed.epoch_bytes;
	const bool was_shed = flow->state & FLOW_SHED;

	flow->first_seq = flow->next_seq = 0;
	if (!classify_packet(core, flow, index))
		return false;

	struct flow_class *class = class_get(&core->classes, flow->class);
	if (UNLIKELY(packets))
		accum_count_packets(core, class, flow, index, packets, bytes);
	if (UNLIKELY(was_shed || flow_table_has_evicted(&core->flows, core->now_ns)))
		accum_mark_incomplete(core, class);
	if (UNLIKELY(msg_bus_has_peers(&core->endpoint)))
		tcp_request_state(core, flow, index);
	return true;
}

struct flow_admission core_admit_flow(struct trumpet_core *core, size_t index, struct flow *flow)
{
	const struct flow_lookup lookup = burst_get_lookup(&core->burst.forward, index);
	const uint32_t volume = core->burst.ip[index].volume;
	const bool is_first = !flow || flow->state & FLOW_SHED;
	bool admitted = true;

	if (!flow) {
		core->new_flows++;
		flow = flow_table_claim_slot(&core->flows, lookup.home, core->now_ns);
		if (UNLIKELY(flow->id.b))
			core_flush_flow_samples(core, flow);
		flow_init(&core->flows, flow, lookup.id, core->now_ns);
		core_add_counter(core, COUNTER_NEW_FLOWS, 1);
		core->overload.load.new_flows++;
		core->overload.load.new_flow_bytes += volume;
	}
	if (is_first) {
		if (UNLIKELY(core->shed_bytes || flow->state & FLOW_SHED) &&
		    try_shed_flow(core, flow, volume))
			return (struct flow_admission){0};
		admitted = start_flow(core, flow, index);
	} else {
		const uint8_t state = core_get_flow_state(core, index, false);

		flow->state &= ~FLOW_UNCONFIRMED;
		if (flow->state != state || !class_is_valid(&core->classes, flow->class) ||
		    (core->plan->class_fields && inspect_has_changed(core, flow, index))) {
			core_flush_flow_samples(core, flow);
			admitted = classify_packet(core, flow, index);
		}
	}
	if (UNLIKELY(!admitted))
		core_add_counter(core, COUNTER_JOURNAL_FULL, 1);
	return (struct flow_admission){admitted ? flow : NULL, is_first ? FIRST_IN_FLOW : 0};
}
