#include "datapath/class_table.h"

#include "datapath/sample_batch.h"
#include "language/evaluate.h"
#include "util/hash.h"

struct class_builder {
	struct flow_class class;
	struct class_layout layout;
	const struct packet_fields *fields;
};

struct rule_search {
	const struct core_plan *core_plan;
	uint32_t generation, count;
	uint64_t hash, fanout_bytes;
	uint8_t side_mask;
	const struct packet_fields *fields;
};

/* Needed when ids wrap: a stale cache entry would match a new class with the same id. */
static void clear_caches(struct class_table *classes)
{
	memset(classes->by_signature, 0, classes->capacity * sizeof(*classes->by_signature));
	memset(classes->direct, 0,
	       classes->capacity * DIRECT_SLOTS_PER_CLASS * sizeof(*classes->direct));
	memset(classes->by_hash, 0,
	       classes->capacity * HASH_SLOTS_PER_CLASS * sizeof(*classes->by_hash));
	memset(classes->by_layout, 0, sizeof(classes->by_layout));
}

void class_table_reset(struct class_table *classes, struct core_plan *core_plan)
{
	classes->base += classes->count;
	/* Id 0 means no class, so restart at 1 before the ids wrap. */
	if (classes->base - 1 >= UINT32_MAX - classes->capacity) {
		if (classes->core_plan)
			clear_caches(classes);
		classes->base = 1;
	}
	classes->count = classes->field_count = classes->layout_count = 0;
	classes->fanout_bytes = 0;
	classes->is_full = false;
	classes->core_plan = core_plan;
}

static uint32_t next_generation(struct class_table *classes)
{
	const struct core_plan *core_plan = classes->core_plan;

	if (UNLIKELY(++classes->generation == 0)) {
		memset(core_plan->rule_generations, 0,
		       core_plan->plan->rule_count * sizeof(uint32_t));
		memset(core_plan->op_generations, 0, core_plan->plan->op_count * sizeof(uint32_t));
		classes->generation = 1;
	}
	return classes->generation;
}

static void on_rule_match(void *user, uint32_t rule_id)
{
	struct rule_search *search = user;
	const struct plan_rule *rule = &search->core_plan->plan->rules[rule_id];

	if (search->core_plan->rule_generations[rule_id] == search->generation ||
	    rule->side_mask & ~search->side_mask)
		return;
	search->core_plan->rule_generations[rule_id] = search->generation;
	search->core_plan->matched_rules[search->count++] = rule_id;
	search->hash += rule->hash;
	search->fanout_bytes += rule->fanout_bytes;
}

/* Whether `expr` has one value for all packets of a class. */
static bool is_constant_in_class(const struct expr *expr)
{
	return expr && expr->fields && !expr->variables &&
	       !(expr->fields & (FLOW_FIELDS | ROLE_FIELDS));
}

/* The flags that make the class's packets samples for `op`. None if its fields rule them out. */
static uint32_t get_sample_flags(const struct core_plan *core_plan,
				 const struct class_builder *builder, const struct measure_op *op)
{
	const struct plan *plan = core_plan->plan;
	const struct attribute_values attributes = {&plan->attributes, core_plan->flow_attributes};
	const struct field_source source = {NULL, builder->fields, plan->host_name,
					    attribute_values_find,
					    .attribute_context = &attributes};
	const struct expr *guard = op->measure->guard, *value = op->measure->value;

	if (!(op->sources & FROM_PACKET) ||
	    (is_constant_in_class(guard) &&
	     !value_is_true(expr_evaluate_fields(guard, &source, NULL))) ||
	    (is_constant_in_class(value) && isnan(expr_evaluate_fields(value, &source, NULL))))
		return 0;
	return (op->any_of & CLASS_VAR_MASK) | (op->any_of & VARS_NUMERIC ? CLASS_SAMPLES_ALL : 0);
}

/* Adds the event's ops that the layout does not have yet. False if the field pool is exhausted. */
static bool add_fields(struct class_table *classes, struct class_builder *builder,
		       enum accum_kind kind, const struct plan_event *event)
{
	const struct core_plan *core_plan = classes->core_plan;
	struct accum_layout *layout = &builder->layout.accums[kind];

	builder->class.flags |= kind == ACCUM_LONG ? CLASS_HAS_LONG : 0;
	if (event->logs_packets) {
		/* The packet log takes the rows of the sample batches, so every packet needs one.
		 */
		builder->class.flags |= CLASS_SAMPLES_ALL;
		builder->layout.logs_packets = true;
		builder->layout.hash += HASH_GOLDEN_RATIO;
	}
	for (uint32_t i = 0; i < event->schema->measure_count; i++) {
		const uint32_t op_id = event->op_ids[i];
		const struct measure_op *op = &core_plan->plan->ops[op_id];

		if (op_id < BUILT_IN_OP_COUNT) {
			builder->class.flags |= CLASS_COUNTS << kind;
			continue;
		}
		if (core_plan->op_generations[op_id] == classes->generation)
			continue;
		if (classes->field_count == classes->capacity * FIELDS_PER_CLASS)
			return false;
		core_plan->op_generations[op_id] = classes->generation;
		classes->fields[classes->field_count++] =
			(struct accum_field){op->all_of,      op->kind,	      op->variable,
					     op->interpreted, op->in_seconds, .op_id = op_id};
		builder->layout.hash += hash_pair(op_id, kind);
		layout->field_count++;
		builder->class.read_mask |= op->read_mask;
		builder->class.flags |= get_sample_flags(core_plan, builder, op);
		builder->class.flags |= op->sources & FROM_ACK ? CLASS_SAMPLES_ACKS : 0;
		if (op->sources & FROM_ACK && op->read_mask & (VARS_HEADER | VARS_BOOLEAN))
			builder->class.flags |= CLASS_READS_SEGMENTS;
		builder->class.flags &=
			sample_batch_supports_op(op) ? UINT32_MAX : ~(uint32_t)CLASS_BATCHABLE;
	}
	return true;
}

/* A window in which a flow has only ACKs still has its `seq`. */
static enum field_group get_field_group(const struct measure_op *op)
{
	if (op->sources == FROM_ACK)
		return FIELDS_ACK;
	return op->sources & FROM_ACK || (op->kind == MEASURE_LATEST && !op->measure->guard)
		       ? FIELDS_PACKET_AND_ACK
		       : FIELDS_PACKET;
}

/* Sorts the layout's fields by group, and assigns their cells. */
static void sort_fields(struct class_table *classes, struct accum_layout *layout,
			enum accum_kind kind)
{
	struct accum_field *fields = &classes->fields[layout->first_field];
	uint32_t sorted_count = 0, cells = 0;

	for (enum field_group group = 0; group < FIELD_GROUP_COUNT; group++) {
		layout->groups[group] = sorted_count;
		for (uint32_t i = sorted_count; i < layout->field_count; i++) {
			const struct accum_field field = fields[i];
			const struct measure_op *op = &classes->core_plan->plan->ops[field.op_id];

			if (get_field_group(op) != group)
				continue;
			fields[i] = fields[sorted_count];
			fields[sorted_count] = field;
			fields[sorted_count++].cell = cells;
			cells += measure_op_cell_count(op);
			if (op->kind < MEASURE_MIN || op->kind == MEASURE_SAMPLES)
				continue;
			if (!layout->end_extreme)
				layout->first_extreme = sorted_count - 1;
			layout->end_extreme = sorted_count;
		}
	}
	layout->units = accum_count_units(kind, cells);
}

static bool build_accum_layout(struct class_table *classes, struct class_builder *builder,
			       enum accum_kind kind, const struct rule_search *search)
{
	const struct plan *plan = classes->core_plan->plan;

	next_generation(classes);
	builder->layout.accums[kind].first_field = classes->field_count;
	for (uint32_t i = 0; i < search->count; i++) {
		const struct plan_rule *rule = &plan->rules[search->core_plan->matched_rules[i]];

		builder->class.flags |= rule->records ? CLASS_RECORDS : 0;
		for (uint32_t j = 0; j < rule->event_count && (rule->keyed || kind == ACCUM_CLASS);
		     j++) {
			const struct plan_event *event = &plan->events[rule->events[j]];

			if ((event->accum_kind == ACCUM_LONG && classes->merges_tiers
				     ? ACCUM_FLOW
				     : event->accum_kind) == kind &&
			    !add_fields(classes, builder, kind, event))
				return false;
		}
	}
	sort_fields(classes, &builder->layout.accums[kind], kind);
	return true;
}

static bool write_class_record(const struct class_table *classes, struct stats_ring *ring,
			       const struct class_layout *layout, const struct rule_search *search)
{
	const uint32_t first = layout->accums[ACCUM_CLASS].first_field;
	const uint32_t op_count = layout->accums[ACCUM_LONG].first_field +
				  layout->accums[ACCUM_LONG].field_count - first;
	const uint32_t attribute_count = classes->core_plan->plan->attributes.class_count;
	struct class_record *record = stats_ring_add_control(
		ring, RECORD_CLASS, classes->count,
		sizeof(*record) + ((size_t)search->count + op_count) * sizeof(uint32_t) +
			attribute_count * sizeof(uint64_t) +
			(search->fields ? CLASS_FIELDS_UNITS * STATS_UNIT_BYTES : 0));

	if (!record)
		return false;
	if (search->fields)
		*class_record_get_fields(record) = *search->fields;
	for (uint32_t i = 0; i < attribute_count; i++) {
		const struct symbol *value = classes->core_plan->flow_attributes[i];

		class_record_get_attributes(record, attribute_count)[i] = value ? value->id : 0;
	}
	record->rule_count = search->count;
	record->merges_tiers = classes->merges_tiers;
	for (enum accum_kind kind = 0; kind < ACCUM_KINDS; kind++)
		record->op_counts[kind] = layout->accums[kind].field_count;
	memcpy(record->ids, search->core_plan->matched_rules, search->count * sizeof(uint32_t));
	for (uint32_t i = 0; i < op_count; i++)
		record->ids[search->count + i] = classes->fields[first + i].op_id;
	return true;
}

/* The slot of by_hash that has the class with `hash`, or else a free one. */
static uint32_t *find_hash_slot(const struct class_table *classes, uint64_t hash)
{
	for (uint64_t index = hash;; index++) {
		uint32_t *slot =
			&classes->by_hash[index & (classes->capacity * HASH_SLOTS_PER_CLASS - 1)];

		if (!class_is_valid(classes, *slot) || class_get(classes, *slot)->hash == hash)
			return slot;
	}
}

static void set_count_only(struct class_builder *builder)
{
	struct flow_class *class = &builder->class;

	if (class->flags & (CLASS_SAMPLES_ALL | CLASS_HAS_LONG) ||
	    class->read_mask & (VAR_BIT(ECN) | VAR_BIT(IS_BURST) | VARS_PROGRESS))
		return;
	if (class->flags & CLASS_COUNTS_FLOWS)
		class->flags |= class->flags & CLASS_COUNTS ? 0 : CLASS_COUNT_ONLY;
	else if (!(class->flags & CLASS_SAMPLES_ACKS &&
		   builder->layout.accums[ACCUM_FLOW].field_count))
		/* Counting into an accumulator that no event reads is cheaper than another loop. */
		class->flags |= CLASS_COUNT_ONLY | CLASS_COUNTS;
}

/* Stores the class's layout, or reuses an equal one of a recent class. */
static void intern_layout(struct class_table *classes, struct class_builder *builder)
{
	/* Classes of one layout also count packets in the same kinds of flow accumulator. */
	const uint64_t hash = builder->layout.hash += builder->class.flags / CLASS_COUNTS_FLOWS % 4;
	uint32_t *recent = &classes->by_layout[hash % LAYOUT_CACHE_SIZE];
	const struct flow_class *previous =
		class_is_valid(classes, *recent) ? class_get(classes, *recent) : NULL;

	*recent = classes->base + classes->count;
	if (previous && previous->layout->hash == hash) {
		classes->field_count = builder->layout.accums[ACCUM_CLASS].first_field;
		builder->class.layout = previous->layout;
		return;
	}
	classes->layouts[classes->layout_count] = builder->layout;
	builder->class.layout = &classes->layouts[classes->layout_count++];
}

static uint32_t create_class(struct class_table *classes, struct stats_ring *ring,
			     const struct rule_search *search)
{
	const uint32_t saved_field_count = classes->field_count, index = classes->count;
	const uint32_t saved_layout_count = classes->layout_count;
	struct class_builder builder = {
		.class = {.read_mask = classes->core_plan->plan->shared_read_mask,
			  .flags = CLASS_BATCHABLE,
			  .hash = search->hash},
		.fields = search->fields};

	bool fits = index < classes->capacity &&
		    classes->layout_count < classes->capacity / CLASSES_PER_LAYOUT &&
		    classes->fanout_bytes <= (uint64_t)classes->capacity * FANOUT_BYTES_PER_CLASS;

	for (enum accum_kind kind = 0; fits && kind < ACCUM_KINDS; kind++)
		fits = build_accum_layout(classes, &builder, kind, search);
	if (fits) {
		set_count_only(&builder);
		intern_layout(classes, &builder);
	}
	classes->is_full |= !fits;
	if (!fits || !write_class_record(classes, ring, builder.class.layout, search)) {
		classes->field_count = saved_field_count;
		classes->layout_count = saved_layout_count;
		return 0;
	}
	*find_hash_slot(classes, search->hash) = classes->base + index;
	classes->items[index] = builder.class;
	if (search->fields) {
		const uint32_t id = classes->base + index, slot = id & (classes->capacity - 1);

		classes->values[slot] = (struct class_fields){*search->fields, id};
		classes->fingerprints[slot] = packet_fields_get_fingerprint(search->fields);
		memcpy(class_get_attributes(classes, index), classes->core_plan->flow_attributes,
		       classes->core_plan->plan->attributes.measured_count *
			       sizeof(struct symbol *));
	}
	classes->count++;
	classes->fanout_bytes += search->fanout_bytes;
	return classes->base + index;
}

static uint64_t hash_fields(const struct packet_fields *fields)
{
	return fields ? hash_bytes(fields, sizeof(*fields)) : 0;
}

/* Hashes the flow's first `count` attributes. Equal text is one symbol, so its address suffices. */
static uint64_t hash_attributes(const struct class_table *classes, size_t count)
{
	uint64_t hash = 0;

	for (size_t i = 0; i < count; i++)
		hash = hash_pair(hash, (uintptr_t)classes->core_plan->flow_attributes[i]);
	return hash;
}

static NOINLINE uint32_t search_index(struct class_table *classes, struct stats_ring *ring,
				      const struct class_query *query)
{
	const struct plan *plan = classes->core_plan->plan;
	const struct attribute_values attributes = {&plan->attributes,
						    classes->core_plan->flow_attributes};
	struct rule_search search = {classes->core_plan, next_generation(classes),
				     .hash = hash_fields(query->fields) +
					     hash_attributes(classes, plan->attributes.class_count),
				     .side_mask = query->side_mask, .fields = query->fields};

	classes->searches++;
	index_search(&plan->index,
		     &(struct field_source){query->key, query->fields, plan->host_name,
					    attribute_values_find,
					    .attribute_context = &attributes},
		     on_rule_match, &search);

	const uint32_t id = *find_hash_slot(classes, search.hash);
	return class_is_valid(classes, id) ? id : create_class(classes, ring, &search);
}

static NOINLINE uint32_t find_by_signature(struct class_table *classes, struct stats_ring *ring,
					   const struct class_query *query)
{
	struct flow_signature signature =
		index_get_signature(&classes->core_plan->plan->index, query->key);

	signature.addresses +=
		hash_fields(query->fields) +
		hash_attributes(classes, classes->core_plan->plan->attributes.subjects.count);
	signature.others |= query->side_mask;

	const uint64_t hash = hash_pair(signature.addresses, signature.others);
	struct class_cache_entry *ways = &classes->by_signature[hash & (classes->capacity - 2)];

	for (int way = 0; way < 2; way++)
		if (ways[way].signature.addresses == signature.addresses &&
		    ways[way].signature.others == signature.others &&
		    class_is_valid(classes, ways[way].class))
			return ways[way].class;

	const uint32_t class = search_index(classes, ring, query);
	ways[1] = ways[0];
	ways[0] = (struct class_cache_entry){signature, class};
	return class;
}

uint32_t class_table_find(struct class_table *classes, struct stats_ring *ring,
			  const struct class_query *query)
{
	uint32_t *slot = class_table_get_slot(classes, query->key, query->side_mask);

	if (!slot)
		return find_by_signature(classes, ring, query);
	if (UNLIKELY(!class_is_valid(classes, *slot)))
		*slot = search_index(classes, ring, query);
	return *slot;
}
