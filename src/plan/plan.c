#include "plan/plan.h"

#include <errno.h>

#include "language/reverse.h"
#include "language/sets.h"
#include "util/hash.h"
#include "util/map.h"

struct rule_key {
	const struct expr *filter;
	uint8_t side_mask;
};

struct plan_builder {
	struct plan *plan;
	struct plan_event *events;
	struct plan_rule *rules;
	struct rule_key *rule_keys;
	uint32_t *rule_of_event;
	VECTOR(struct measure_op) ops;
	struct map rule_map, op_map;
	struct arena scratch;
};

struct op_entry {
	const struct measure *measure;
	uint32_t id;
};

static uint64_t get_expr_hash(const struct expr *expr)
{
	return expr ? expr->hash : 0;
}

static bool is_same_measure(const void *item, const void *key)
{
	const struct measure *a = ((const struct op_entry *)item)->measure, *b = key;

	return a->kind == b->kind && a->sources == b->sources &&
	       a->in_nanoseconds == b->in_nanoseconds && expr_equal(a->value, b->value) &&
	       expr_equal(a->guard, b->guard);
}

static bool is_changed_by_every_ack(const struct measure_op *op)
{
	const bool is_idempotent = op->measure->is_presence_only || op->kind == MEASURE_MIN ||
				   op->kind == MEASURE_MAX || op->kind == MEASURE_LATEST;

	return op->sources & FROM_ACK && !(op->all_of & VAR_BIT(RTT)) && !is_idempotent;
}

/* Returns the id of the op for `measure`, which it adds if new; or a negative errno. */
static int intern_op(struct plan_builder *builder, const struct measure *measure)
{
	const struct measure_op op = measure_op_compile(measure);

	if (op.sources == FROM_PACKET && !op.interpreted && !(op.all_of & ~VARS_HEADER)) {
		if (op.kind == MEASURE_COUNT)
			return OP_PACKETS;
		if (op.kind == MEASURE_SUM && op.variable == VAR_VOLUME)
			return OP_BYTES;
	}

	builder->plan->counts_acks |= is_changed_by_every_ack(&op);

	const uint64_t hash = hash_pair(get_expr_hash(measure->value) + measure->kind,
					get_expr_hash(measure->guard));
	struct op_entry *entry = map_find(&builder->op_map, hash, is_same_measure, measure);
	if (entry)
		return (int)entry->id;
	if (builder->ops.count == PLAN_MAX_OPS)
		return -E2BIG;
	entry = ARENA_NEW(&builder->scratch, struct op_entry, 1);
	if (!entry || !map_add(&builder->op_map, hash, entry))
		return -ENOMEM;
	*entry = (struct op_entry){measure, (uint32_t)builder->ops.count};
	builder->plan->read_mask |= op.read_mask;
	return VECTOR_PUSH(&builder->ops, op) ? (int)entry->id : -ENOMEM;
}

static int assign_ops(struct plan_builder *builder, struct plan_event *event)
{
	uint32_t *op_ids = ARENA_NEW(&builder->plan->arena, uint32_t, event->schema->measure_count);

	if (!op_ids)
		return -ENOMEM;
	for (uint32_t i = 0; i < event->schema->measure_count; i++) {
		const int op_id = intern_op(builder, &event->schema->measures[i]);

		if (op_id < 0)
			return op_id;
		op_ids[i] = (uint32_t)op_id;
		builder->plan->counts_bytes |= op_id == OP_BYTES;
	}
	event->op_ids = op_ids;
	return 0;
}

static bool is_same_rule(const void *item, const void *key)
{
	const struct rule_key *a = item, *b = key;

	return a->side_mask == b->side_mask && expr_equal(a->filter, b->filter);
}

/* Returns the rule for `key`, which it adds if new. NULL when memory runs out. */
static struct plan_rule *intern_rule(struct plan_builder *builder, struct rule_key key)
{
	const uint64_t hash = hash_pair(get_expr_hash(key.filter), key.side_mask);
	struct rule_key *entry = map_find(&builder->rule_map, hash, is_same_rule, &key);

	if (!entry) {
		entry = &builder->rule_keys[builder->plan->rule_count++];
		*entry = key;
		if (!map_add(&builder->rule_map, hash, entry))
			return NULL;
	}
	return &builder->rules[entry - builder->rule_keys];
}

/* A host records both directions, and also the packets that another host counts. */
static int add_recording_rules(struct plan_builder *builder, const struct expr *filter)
{
	const struct expr *const filters[] = {
		filter, filter ? filter_reverse(filter, &builder->plan->arena) : NULL};

	if (filter && !filters[1])
		return -ENOMEM;
	for (size_t i = 0; i < ARRAY_SIZE(filters); i++) {
		struct plan_rule *rule = intern_rule(builder, (struct rule_key){filters[i], 0});

		if (!rule)
			return -ENOMEM;
		rule->records = builder->plan->records = true;
	}
	return 0;
}

static int assign_rule(struct plan_builder *builder, uint32_t event_id)
{
	const struct row_schema *schema = builder->events[event_id].schema;
	const struct event_def *event = schema->event;
	const uint8_t side_mask = builder->events[event_id].by_owner ? 1 << event->side : 0;
	struct plan_rule *rule = intern_rule(builder, (struct rule_key){event->filter, side_mask});

	if (!rule)
		return -ENOMEM;
	builder->rule_of_event[event_id] = (uint32_t)(rule - builder->rules);
	rule->event_count++;
	rule->side_mask = side_mask;
	rule->keyed |= schema->reads_flow_key;
	builder->plan->by_owner |= side_mask != 0;
	return event->has_record_action ? add_recording_rules(builder, event->filter) : 0;
}

/* Gives each rule its hash and its list of events, and builds the index of the rules' filters. */
static int finalize_rules(struct plan_builder *builder)
{
	struct plan *plan = builder->plan;
	uint32_t *lists = ARENA_NEW(&plan->arena, uint32_t, plan->event_count + 1);
	const struct expr **filters =
		ARENA_NEW(&plan->arena, const struct expr *, plan->rule_count + 1);

	if (!lists || !filters)
		return -ENOMEM;
	for (uint32_t i = 0, used = 0; i < plan->rule_count; i++) {
		struct plan_rule *rule = &builder->rules[i];

		rule->hash = hash_bytes(&i, sizeof(i));
		rule->events = lists + used;
		used += rule->event_count;
		rule->event_count = 0;
		filters[i] = builder->rule_keys[i].filter;
	}
	for (uint32_t i = 0; i < plan->event_count; i++) {
		struct plan_rule *rule = &builder->rules[builder->rule_of_event[i]];

		lists[rule->events - lists + rule->event_count++] = i;
	}
	return index_build(&plan->index, filters, plan->rule_count, &plan->arena);
}

/* A core closes its accumulators at the end of each slice. A short epoch spares ACCUM_LONG ones. */
static void add_slices(struct plan *plan, const struct plan_event *event)
{
	const uint64_t slice_ns =
		event_get_slice_ns(event->schema->event, event->schema->keys.fields);

	if (!slice_ns)
		return;
	plan->slice_ns = gcd_u64(slice_ns, plan->slice_ns);
	plan->epoch_ns = gcd_u64(slice_ns % NS_PER_MS ? NS_PER_MS : slice_ns, plan->epoch_ns);
	/* Applying an unchanged ACK once in an epoch would leave later slices without it. */
	for (uint32_t i = 0; i < event->schema->measure_count; i++)
		plan->counts_acks |= !!(plan->ops[event->op_ids[i]].read_mask & VARS_EVERY_ACK);
}

static bool can_use_long_accums(const struct row_schema *schema)
{
	return schema->reads_flow_key && !(schema->keys.fields & SLICE_FIELDS);
}

/*
 * Lets flows keep their accumulators open across the epochs that short windows need. The long
 * windows are those that share a large divisor, so that one odd length does not shorten it.
 */
static void assign_accum_kinds(struct plan_builder *builder)
{
	constexpr uint64_t MIN_LONG_EPOCH_NS = 50 * NS_PER_MS;
	enum { MIN_EPOCHS_PER_LONG_EPOCH = 4 };
	struct plan *plan = builder->plan;
	struct plan_event *const end = builder->events + plan->event_count;
	uint64_t long_ns = 0;

	for (const struct plan_event *event = builder->events; event < end; event++)
		if (can_use_long_accums(event->schema) &&
		    event->schema->event->every_ns % MIN_LONG_EPOCH_NS == 0)
			long_ns = gcd_u64(event->schema->event->every_ns, long_ns ?: NS_PER_S);
	plan->long_epoch_ns =
		long_ns >= MIN_EPOCHS_PER_LONG_EPOCH * plan->epoch_ns ? long_ns : plan->epoch_ns;
	for (struct plan_event *event = builder->events; event < end; event++) {
		const bool is_long = plan->long_epoch_ns > plan->epoch_ns &&
				     can_use_long_accums(event->schema) &&
				     event->schema->event->every_ns % plan->long_epoch_ns == 0;

		event->accum_kind = !event->schema->reads_flow_key ? ACCUM_CLASS
				    : is_long			   ? ACCUM_LONG
								   : ACCUM_FLOW;
		for (uint32_t i = 0;
		     event->accum_kind != ACCUM_LONG && i < event->schema->measure_count; i++)
			plan->short_read_mask |= plan->ops[event->op_ids[i]].read_mask;
	}
}

static uint32_t get_field_mask(const struct expr *expr)
{
	return expr ? expr->fields : 0;
}

/* False when memory runs out. */
static bool collect_attributes(const struct plan_builder *builder)
{
	struct plan *plan = builder->plan;
	struct attribute_list *list = &plan->attributes;
	bool ok = true;

	for (uint32_t i = BUILT_IN_OP_COUNT; i < plan->op_count; i++)
		ok &= attribute_list_add_tests(list, plan->ops[i].measure->guard) &&
		      attribute_list_add_tests(list, plan->ops[i].measure->value);
	list->measured_count = list->subjects.count;
	for (uint32_t i = 0; i < plan->event_count; i++)
		ok &= attribute_list_add_keys(list, plan->events[i].schema->event);
	list->class_count = list->subjects.count;
	for (uint32_t i = 0; i < plan->rule_count; i++)
		ok &= attribute_list_add_tests(list, builder->rule_keys[i].filter);
	return ok;
}

static void collect_class_fields(struct plan *plan)
{
	uint32_t fields = 0;

	for (const struct plan_event *event = plan->events;
	     event < plan->events + plan->event_count; event++) {
		const uint32_t filter_fields = get_field_mask(event->schema->event->filter);

		fields |= event->schema->keys.fields | filter_fields;
		for (uint32_t i = 0; filter_fields & (VARYING_FIELDS | ROLE_FIELDS) &&
				     i < event->schema->measure_count;
		     i++)
			plan->shared_read_mask |=
				plan->ops[event->op_ids[i]].read_mask & VARS_FLOW_STATE;
	}
	for (uint32_t i = BUILT_IN_OP_COUNT; i < plan->op_count; i++)
		fields |= get_field_mask(plan->ops[i].measure->guard) |
			  get_field_mask(plan->ops[i].measure->value);
	VECTOR_FOR_EACH (subject, &plan->attributes.subjects)
		fields |= FIELD_BIT(ATTRIBUTE) |
			  (subject->end >= END_CLIENT ? FIELD_BIT(SERVER_IP) : 0);
	plan->class_fields = fields & EXTENDED_FIELDS & ~SLICE_FIELDS;
	plan->inspects_packets = fields & VARYING_FIELDS || plan_reads_roles(plan) ||
				 plan->read_mask & VARS_INSPECTED;
}

static int compile_events(struct plan_builder *builder)
{
	struct plan *plan = builder->plan;

	for (int i = 0; i < BUILT_IN_OP_COUNT; i++)
		if (!VECTOR_PUSH(&builder->ops, (struct measure_op){0}))
			return -ENOMEM;
	for (uint32_t i = 0; i < plan->event_count; i++) {
		int rc = assign_ops(builder, &builder->events[i]);

		if (!rc)
			rc = assign_rule(builder, i);
		if (rc)
			return rc;
		plan->epoch_ns =
			gcd_u64(builder->events[i].schema->event->every_ns, plan->epoch_ns);
	}
	plan->op_count = (uint32_t)builder->ops.count;
	plan->ops = arena_copy(&plan->arena, builder->ops.items,
			       plan->op_count * sizeof(struct measure_op));
	if (!plan->ops || !collect_attributes(builder))
		return -ENOMEM;
	for (uint32_t i = 0; i < plan->event_count; i++)
		add_slices(plan, &builder->events[i]);
	assign_accum_kinds(builder);
	collect_class_fields(plan);
	return finalize_rules(builder);
}

bool owner_sets_copy(struct owner_sets *copy, const struct owner_sets *sets, struct arena *arena)
{
	const struct value_set none = {0};

	return value_set_union(arena, &sets->own, &none, &copy->own) &&
	       value_set_union(arena, &sets->others, &none, &copy->others) &&
	       value_set_union(arena, &sets->contested, &none, &copy->contested);
}

int plan_build(struct plan *plan, const struct plan_event *events, uint32_t count,
	       const struct owner_sets *owners)
{
	struct plan_builder builder = {.plan = plan};
	int rc = -ENOMEM;

	*plan = (struct plan){.event_count = count, .epoch_ns = NS_PER_S};
	if (count > PLAN_MAX_RULES)
		return -E2BIG;
	plan->events = builder.events = ARENA_NEW(&plan->arena, struct plan_event, count + 1);
	plan->rules = builder.rules = ARENA_NEW(&plan->arena, struct plan_rule, 3 * count + 1);
	builder.rule_keys = ARENA_NEW(&builder.scratch, struct rule_key, 3 * count + 1);
	builder.rule_of_event = ARENA_NEW(&builder.scratch, uint32_t, count + 1);
	if (builder.events && builder.rules && builder.rule_keys && builder.rule_of_event &&
	    owner_sets_copy(&plan->owners, owners, &plan->arena)) {
		plan->has_contested = value_set_count_ranges(&owners->contested);
		for (uint32_t i = 0; i < count; i++)
			builder.events[i] = events[i];
		rc = compile_events(&builder);
	}
	VECTOR_FREE(&builder.ops);
	map_free(&builder.rule_map);
	map_free(&builder.op_map);
	arena_free(&builder.scratch);
	return rc;
}

void plan_free(struct plan *plan)
{
	VECTOR_FREE(&plan->attributes.subjects);
	arena_free(&plan->arena);
}

enum address_owner { OWNER_NONE, OWNER_LOCAL, OWNER_REMOTE };

static enum address_owner get_owner(const struct plan *plan, enum family family, u128 address)
{
	if (value_set_contains(&plan->owners.own, family, address))
		return OWNER_LOCAL;
	return value_set_contains(&plan->owners.others, family, address) ? OWNER_REMOTE
									 : OWNER_NONE;
}

static bool is_counted_here(enum address_owner primary, enum address_owner fallback)
{
	return (primary == OWNER_NONE ? fallback : primary) != OWNER_REMOTE;
}

/*
 * An overlay guest may reuse another host's address. Other hosts leave a packet with any owned
 * address to its owner, so this host counts it. Without an owner they count it themselves.
 */
static enum address_owner get_endpoint_owner(const struct plan *plan,
					     const struct host_boundary *boundary, u128 address)
{
	const enum address_owner owner = get_owner(plan, boundary->addresses.family, address);

	return owner == OWNER_REMOTE && boundary->is_overlay_port ? OWNER_LOCAL : owner;
}

/*
 * The true endpoints are the arrival source and the departure destination. If one has no owner, the
 * previous or next hop saw this host's address instead, and left the packet for this host to count.
 */
uint8_t plan_get_rewritten_side_mask(const struct plan *plan, const struct host_boundary *arrival,
				     const struct host_boundary *departure)
{
	const struct address_pair *before = &arrival->addresses, *after = &departure->addresses;
	const enum address_owner from = get_endpoint_owner(plan, arrival, before->source);
	const enum address_owner to = get_endpoint_owner(plan, departure, after->destination);
	const bool arrives_for_this_host =
		get_owner(plan, before->family, before->destination) == OWNER_LOCAL;
	const bool leaves_from_this_host =
		get_owner(plan, after->family, after->source) == OWNER_LOCAL;

	return is_counted_here(to, arrives_for_this_host ? OWNER_LOCAL : from) << AT_DESTINATION |
	       is_counted_here(from, leaves_from_this_host ? OWNER_LOCAL : to) << AT_SOURCE;
}

uint8_t plan_get_side_mask(const struct plan *plan, const struct address_pair *addresses)
{
	const enum address_owner from = get_owner(plan, addresses->family, addresses->source);
	const enum address_owner to = get_owner(plan, addresses->family, addresses->destination);

	return is_counted_here(to, from) << AT_DESTINATION | is_counted_here(from, to) << AT_SOURCE;
}
