#include "host/rollup.h"

#include "host/merge.h"

enum {
	MAX_CANDIDATES = 32,	/* distinct groupings that one choice examines */
	MAX_CHOICES = 32,	/* among the targets of one source */
	MAX_LOG_REDUNDANCY = 3, /* rows in a log for each row that a table would have */
	MAX_ROLLUP_BYTES = 64 << 20,
};

/* A consumer of rows, for which a source is yet to be chosen: a trigger's table or a rollup. */
struct consumer {
	struct route route;
	const struct row_schema *schema;
	const uint32_t *op_ids; /* for each measure of `schema` */
	struct grouping {
		struct key_set keys;
		uint64_t interval_ns;
	} grouping;
};

struct rollup_builder {
	const struct host *host;
	struct plan_version *version;
	bool out_of_memory;
};

/* The cost model. It describes a busy hypervisor, and an error in it costs only time. */

constexpr double PACKETS_PER_NS = 2e-3;
constexpr double ACTIVE_FLOWS = 5e4;
constexpr double FLOW_LIFETIME_NS = 1e9;
constexpr double CLASSES_PER_RULE = 16;
constexpr double INLINE_COST = 0.15; /* of an inline trigger, where a row lookup costs 1 */

static double estimate_flows(uint64_t interval_ns)
{
	return ACTIVE_FLOWS * (1 + (double)interval_ns / FLOW_LIFETIME_NS);
}

static double estimate_values(const struct key_set *keys, enum field field)
{
	if (!(keys->fields >> field & 1))
		return 1;
	if (is_address_field(field))
		return exp2(0.4 *
			    (field == FIELD_SRC_IP ? keys->src_length : keys->dst_length)[IPV4]);
	return field <= FIELD_DST_PORT ? 4096 : 2;
}

/* The rows for each nanosecond of a table that has `group_count` groups. */
static double get_row_rate(double group_count, uint64_t interval_ns)
{
	return 1 / ((double)interval_ns / group_count + 1 / PACKETS_PER_NS);
}

static double estimate_row_rate(const struct grouping *grouping)
{
	double product = 1, largest = 1;

	for (enum field field = 0; field < PACKET_FIELDS; field++) {
		product *= estimate_values(&grouping->keys, field);
		largest = fmax(largest, estimate_values(&grouping->keys, field));
	}
	/* Fields are correlated, so their values do not multiply in full. */
	return get_row_rate(fmin(sqrt(product * largest), estimate_flows(grouping->interval_ns)),
			    grouping->interval_ns);
}

/* Choosing */

static bool is_same_grouping(const struct grouping *a, const struct grouping *b)
{
	return a->interval_ns == b->interval_ns &&
	       !memcmp(&a->keys, &b->keys, offsetof(struct key_set, hide_zero_tags));
}

/* The coarsest grouping from which both can be computed. */
static struct grouping join_groupings(const struct grouping *a, const struct grouping *b)
{
	return (struct grouping){key_set_union(a->keys, b->keys),
				 gcd_u64(a->interval_ns, b->interval_ns)};
}

static bool can_feed(const struct grouping *source, const struct consumer *consumer)
{
	const struct grouping joined = join_groupings(source, &consumer->grouping);

	return is_same_grouping(&joined, source);
}

struct rollup_choice {
	struct grouping grouping;
	double saving; /* in row lookups for each nanosecond */
};

static void consider_grouping(struct rollup_choice *best, const struct grouping *grouping,
			      const struct consumer *consumers, uint32_t count, double source_rate)
{
	double cost = 0;

	for (uint32_t i = 0; i < count; i++)
		if (can_feed(grouping, &consumers[i]))
			cost += consumers[i].route.hot ? INLINE_COST : 1;

	const double saving = cost * (source_rate - estimate_row_rate(grouping)) - source_rate;

	if (saving > best->saving)
		*best = (struct rollup_choice){*grouping, saving};
}

/*
 * Tries two rollups for each distinct grouping: that grouping itself, and the join of all that have
 * at least its interval.
 */
static struct rollup_choice choose_rollup(const struct consumer *consumers, uint32_t count,
					  double source_rate)
{
	const struct grouping *tried[MAX_CANDIDATES];
	struct rollup_choice best = {0};
	uint32_t tried_count = 0;

	for (uint32_t i = 0; count > 1 && i < count && tried_count < MAX_CANDIDATES; i++) {
		const struct grouping *own = &consumers[i].grouping;
		struct grouping joined = *own;
		uint32_t j = 0;

		while (j < tried_count && !is_same_grouping(tried[j], own))
			j++;
		if (j < tried_count)
			continue;
		tried[tried_count++] = own;
		for (j = 0; j < count; j++)
			if (consumers[j].grouping.interval_ns >= own->interval_ns)
				joined = join_groupings(&joined, &consumers[j].grouping);
		consider_grouping(&best, own, consumers, count, source_rate);
		consider_grouping(&best, &joined, consumers, count, source_rate);
	}
	return best;
}

/* Creating */

/* A rollup's measures are in this order, which row_schema asks of the first two. */
enum measure_rank { RANK_PRESENCE, RANK_SUM, RANK_OTHER, RANK_COUNT };

static enum measure_rank get_rank(const struct row_schema *schema, uint32_t index)
{
	if (index < schema->presence_count)
		return RANK_PRESENCE;
	return schema->measures[index].kind <= MEASURE_SUM ? RANK_SUM : RANK_OTHER;
}

/*
 * Gives `schema` each distinct measure of the consumers, and sets the version's `op_cells` to their
 * cells. Returns their op ids, or NULL when memory runs out.
 */
static const uint32_t *unite_measures(struct plan_version *version, struct row_schema *schema,
				      const struct consumer *consumers, uint32_t count)
{
	uint32_t *op_cells = version->op_cells, capacity = 0;

	for (const struct consumer *consumer = consumers; consumer < consumers + count; consumer++)
		for (uint32_t i = 0; i < consumer->schema->measure_count; i++, capacity++)
			op_cells[consumer->op_ids[i]] = UINT32_MAX;
	capacity = min_u64(capacity, version->plan.op_count);

	struct measure *measures = ARENA_NEW(&version->arena, struct measure, capacity);
	uint32_t *op_ids = ARENA_NEW(&version->arena, uint32_t, capacity);
	union cell *cells = ARENA_NEW(&version->arena, union cell, 2 * capacity);

	if (!measures || !op_ids || !cells)
		return NULL;
	for (enum measure_rank rank = 0; rank < RANK_COUNT; rank++) {
		for (const struct consumer *consumer = consumers; consumer < consumers + count;
		     consumer++)
			for (uint32_t i = 0; i < consumer->schema->measure_count; i++) {
				const enum measure_kind kind = consumer->schema->measures[i].kind;
				const uint32_t op_id = consumer->op_ids[i];

				if (get_rank(consumer->schema, i) != rank ||
				    op_cells[op_id] != UINT32_MAX)
					continue;
				op_cells[op_id] = schema->cell_count;
				op_ids[schema->measure_count] = op_id;
				measures[schema->measure_count++] =
					(struct measure){kind, .cell = schema->cell_count};
				measure_clear(kind, &cells[schema->cell_count]);
				schema->cell_count += measure_cell_count(kind);
			}
		if (rank == RANK_PRESENCE)
			schema->presence_count = schema->measure_count;
		if (rank == RANK_SUM)
			schema->sum_count = schema->measure_count;
	}
	schema->measures = measures;
	schema->initial_cells = cells;
	return op_ids;
}

static uint32_t count_inline(const struct consumer *consumers, uint32_t count)
{
	uint32_t inline_count = 0;

	for (uint32_t i = 0; i < count; i++)
		inline_count += consumers[i].route.hot != NULL;
	return inline_count;
}

/* Creates a rollup that feeds the consumers, and stores it as the first of them. */
static bool create_rollup(const struct rollup_builder *builder, const struct grouping *grouping,
			  struct consumer *consumers, uint32_t count)
{
	struct plan_version *version = builder->version;
	struct rollup *rollup = ARENA_NEW(&version->arena, struct rollup, 1);
	const uint32_t *op_ids =
		rollup ? unite_measures(version, &rollup->schema, consumers, count) : NULL;
	const uint32_t inline_count = count_inline(consumers, count);

	if (!op_ids || !merge_targets_reserve(&rollup->targets, inline_count, count - inline_count,
					      &version->arena))
		return false;
	for (uint32_t i = 0; i < count; i++)
		if (!merge_targets_add(&rollup->targets, &consumers[i].route, version->op_cells,
				       &version->arena))
			return false;
	for (enum family family = 0; family < FAMILIES; family++)
		rollup->schema.masks[family] = key_set_mask(&grouping->keys, family);
	rollup->schema.keys = grouping->keys;
	row_table_init(&rollup->table.rows, &rollup->schema,
		       min_u64(builder->host->settings.group_memory ?: MAX_ROLLUP_BYTES,
			       MAX_ROLLUP_BYTES));
	rollup->table.flush_rows =
		row_table_reserve_limit(&rollup->table.rows, 2 * ROW_BATCH) - ROW_BATCH;
	rollup->table.rollup = rollup;
	rollup->interval_ns = grouping->interval_ns;
	rollup->set = &version->rollups;
	rollup->index = version->rollups.entries.count;
	rollup->scratch = arena_alloc(&version->arena, rollup->table.rows.row_size);
	*consumers = (struct consumer){
		{.table = &rollup->table, .op_ids = op_ids}, &rollup->schema, op_ids, *grouping};
	return rollup->scratch &&
	       VECTOR_PUSH(&version->rollups.entries, (struct rollup_entry){NEVER, rollup});
}

static void move_consumer(struct consumer *consumers, uint32_t from, uint32_t to)
{
	const struct consumer moved = consumers[from];

	consumers[from] = consumers[to];
	consumers[to] = moved;
}

static bool can_use_log(const struct consumer *consumer, uint64_t source_ns)
{
	return !consumer->route.hot && consumer->grouping.keys.fields &&
	       consumer->grouping.interval_ns != source_ns &&
	       shared_rows_can_filter(consumer->route.table);
}

/*
 * Puts a log before each consumer that can drop groups, unless its table would merge many of the
 * source's rows into one. Others of that interval share it. `source_ns` is the source's interval,
 * or 0 for accumulators. Returns the number of consumers that the source then feeds.
 */
static uint32_t add_logs(struct rollup_builder *builder, struct consumer *consumers, uint32_t count,
			 double source_rate, uint64_t source_ns)
{
	for (uint32_t i = 0, log_count = 0; i < count && log_count < MAX_CHOICES; i++) {
		const struct grouping grouping = consumers[i].grouping;
		uint32_t first = count;

		if (!can_use_log(&consumers[i], source_ns) ||
		    source_rate > MAX_LOG_REDUNDANCY * estimate_row_rate(&grouping))
			continue;
		for (uint32_t j = count; j-- > 0;)
			if (can_use_log(&consumers[j], source_ns) &&
			    consumers[j].grouping.interval_ns == grouping.interval_ns)
				move_consumer(consumers, j, --first);
		if (!create_rollup(builder, &grouping, consumers + first, count - first)) {
			builder->out_of_memory = true;
			break;
		}
		consumers[first].route.table->rows.is_log = true;
		count = first + 1;
		log_count++;
		i = UINT32_MAX; /* the order has changed */
	}
	return count;
}

/*
 * Replaces sets of consumers by rollups, greedily, while that saves lookups for a source of
 * `source_rate` rows. Returns the number of consumers that the source then feeds.
 */
static uint32_t add_rollups(struct rollup_builder *builder, struct consumer *consumers,
			    uint32_t count, double source_rate, uint64_t source_ns)
{
	for (int i = 0; i < MAX_CHOICES && !builder->out_of_memory; i++) {
		const struct rollup_choice choice = choose_rollup(consumers, count, source_rate);
		uint32_t first = count;

		if (choice.saving <= 0)
			break;
		for (uint32_t j = count; j-- > 0;)
			if (can_feed(&choice.grouping, &consumers[j]))
				move_consumer(consumers, j, --first);

		const uint32_t member_count = add_rollups(builder, consumers + first, count - first,
							  estimate_row_rate(&choice.grouping),
							  choice.grouping.interval_ns);

		builder->out_of_memory |=
			!create_rollup(builder, &choice.grouping, consumers + first, member_count);
		count = first + 1;
	}
	return builder->out_of_memory ? count
				      : add_logs(builder, consumers, count, source_rate, source_ns);
}

/* Routes */

static struct consumer create_consumer(const struct trigger *trigger, const uint32_t *op_ids)
{
	const struct row_schema *schema = trigger->schema;
	struct consumer consumer = {{.table = trigger->table, .op_ids = op_ids},
				    schema,
				    op_ids,
				    {schema->keys, schema->event->every_ns}};

	/* Every row of a host has the same host. */
	consumer.grouping.keys.fields &= (1U << PACKET_FIELDS) - 1;
	if (trigger->table)
		return consumer;
	consumer.route.hot = trigger->hot;
	for (uint32_t cell = 0; cell < INLINE_CELLS; cell++)
		consumer.route.inline_op_ids[cell ^ trigger->hot->is_swapped] =
			op_ids[cell < schema->measure_count ? cell : 0];
	return consumer;
}

/*
 * A latest value depends on the order of merging, and a sketch costs as much at every level. Only
 * a class has the values of extended fields.
 */
static bool can_roll_up(const struct row_schema *schema)
{
	if (schema->keys.fields & EXTENDED_FIELDS)
		return false;
	for (uint32_t i = schema->sum_count; i < schema->measure_count; i++)
		if (schema->measures[i].kind >= MEASURE_LATEST)
			return false;
	return true;
}

/* `consumers` is scratch memory with an element for each of the rule's events. */
static bool build_routes(struct rollup_builder *builder, uint32_t rule_id, enum accum_kind kind,
			 struct consumer *consumers)
{
	struct plan_version *version = builder->version;
	struct plan_rule *rule = &version->plan.rules[rule_id];
	uint32_t count = 0, direct_count = 0;

	for (const uint32_t *id = rule->events; id < rule->events + rule->event_count; id++) {
		const struct trigger *trigger = version->triggers[*id];
		struct shared_rows *table = trigger->table;

		if (version->plan.events[*id].accum_kind != kind ||
		    (table && table->routed_version == builder->host->version_count))
			continue;
		if (table)
			table->routed_version = builder->host->version_count;

		const struct consumer consumer =
			create_consumer(trigger, version->plan.events[*id].op_ids);

		consumers[count++] = consumer;
		if (!can_roll_up(trigger->schema)) {
			consumers[count - 1] = consumers[direct_count];
			consumers[direct_count++] = consumer;
		}
	}
	if (!count)
		return true;

	const uint64_t epoch_ns =
		kind == ACCUM_LONG ? version->plan.long_epoch_ns : version->plan.epoch_ns;
	const double accum_rate = get_row_rate(
		kind == ACCUM_CLASS ? CLASSES_PER_RULE : estimate_flows(epoch_ns), epoch_ns);

	count = direct_count +
		add_rollups(builder, consumers + direct_count, count - direct_count, accum_rate, 0);

	struct route *routes = ARENA_NEW(&version->arena, struct route, count);

	if (!routes || builder->out_of_memory)
		return false;
	version->rule_routes[rule_id][kind] =
		(struct route_list){routes, count, count_inline(consumers, count)};
	for (uint32_t i = 0; i < count; i++) {
		routes[i] = consumers[i].route;
		rule->fanout_bytes += merge_targets_get_size(&routes[i]);
	}
	return true;
}

bool rollups_build(const struct host *host, struct plan_version *version)
{
	const struct plan *plan = &version->plan;
	struct rollup_builder builder = {.host = host, .version = version};
	struct consumer *consumers = malloc((plan->event_count + 1) * sizeof(*consumers));

	version->rollups.next_end_ns = NEVER;
	version->op_cells = ARENA_NEW(&version->arena, uint32_t, plan->op_count);
	version->rule_routes = arena_alloc(&version->arena,
					   (plan->rule_count + 1) * sizeof(*version->rule_routes));

	bool ok = consumers && version->op_cells && version->rule_routes;

	for (uint32_t rule_id = 0; ok && rule_id < plan->rule_count; rule_id++)
		for (enum accum_kind kind = 0; ok && kind < ACCUM_KINDS; kind++)
			ok = build_routes(&builder, rule_id, kind, consumers);
	free(consumers);
	return ok;
}

/* Emptying */

/* A rollup is created after its targets, so a backward scan empties each after its source. */
static void flush_rollups(struct host *host, struct rollup_set *set, uint64_t watermark_ns,
			  bool is_complete)
{
	uint64_t next_end_ns = NEVER;

	for (size_t i = set->entries.count; i-- > 0;) {
		struct rollup_entry *entry = &set->entries.items[i];

		if (entry->end_ns <= watermark_ns) {
			merge_rollup(host, entry->rollup, is_complete);
			entry->end_ns = NEVER;
		}
		next_end_ns = min_u64(next_end_ns, entry->end_ns);
	}
	set->next_end_ns = next_end_ns;
}

void rollups_advance(struct host *host, uint64_t watermark_ns)
{
	struct plan_version *version;
	size_t due_count = 0;

	LIST_FOREACH (version, &host->versions, in_host)
		due_count += version->rollups.next_end_ns <= watermark_ns;
	LIST_FOREACH (version, &host->versions, in_host)
		if (version->rollups.next_end_ns <= watermark_ns)
			flush_rollups(host, &version->rollups, watermark_ns, --due_count == 0);
}

void rollups_free(struct host *host, struct plan_version *version)
{
	flush_rollups(host, &version->rollups, NEVER - 1, false);
	for (size_t i = 0; i < version->rollups.entries.count; i++)
		row_table_free(&version->rollups.entries.items[i].rollup->table.rows);
	VECTOR_FREE(&version->rollups.entries);
}
