/*
 * The row tables of triggers that are not inline. A table is freed with its last trigger. Finding
 * the triggers that can share one costs a hash lookup for each new trigger, at each commit.
 */
#include "host/host_state.h"
#include "util/map.h"

bool shared_rows_create(struct trigger *trigger, size_t memory_limit)
{
	struct shared_rows *table = trigger->table = calloc(1, sizeof(*table));

	if (!table)
		return false;
	row_table_init(&table->rows, trigger->schema, memory_limit);
	table->flush_rows = UINT32_MAX;
	LIST_INSERT_HEAD(&table->triggers, trigger, in_table);
	return true;
}

void shared_rows_leave(struct trigger *trigger)
{
	struct shared_rows *table = trigger->table;

	if (!table)
		return;
	LIST_REMOVE(trigger, in_table);
	if (LIST_EMPTY(&table->triggers)) {
		row_table_free(&table->rows);
		free(table);
		return;
	}
	table->rows.schema = LIST_FIRST(&table->triggers)->schema;
	table->rows.initial_cells = table->rows.schema->initial_cells;
}

/* Of two plan_events under one rule. */
static bool has_same_rows(const void *item, const void *key)
{
	const struct plan_event *a = item, *b = key;
	const struct row_schema *left = a->schema, *right = b->schema;

	if (left->event->every_ns != right->event->every_ns ||
	    left->presence_count != right->presence_count ||
	    left->measure_count != right->measure_count ||
	    memcmp(&left->keys, &right->keys, offsetof(struct key_set, hide_zero_tags)) != 0)
		return false;
	for (uint32_t i = 0; i < left->measure_count; i++)
		if (a->op_ids[i] != b->op_ids[i] ||
		    left->measures[i].kind != right->measures[i].kind)
			return false;
	return true;
}

static void share_within_rule(const struct plan_version *version, const struct plan_rule *rule,
			      uint64_t from_serial)
{
	struct map leaders = {0};

	for (uint32_t i = 0; i < rule->event_count; i++) {
		const struct plan_event *event = &version->plan.events[rule->events[i]];
		struct trigger *trigger = version->triggers[rule->events[i]];

		if (trigger->serial < from_serial || !trigger->table ||
		    event->schema->event->local_keys)
			continue;

		const uint64_t hash =
			hash_bytes(event->op_ids, event->schema->measure_count * sizeof(uint32_t)) +
			hash_pair(row_key_hash(event->schema->masks),
				  event->schema->event->every_ns) +
			trigger->takes_late_packets;
		const struct plan_event *leader = map_find(&leaders, hash, has_same_rows, event);

		if (!leader) {
			map_add(&leaders, hash, (void *)event);
			continue;
		}

		struct shared_rows *table = version->triggers[leader - version->plan.events]->table;

		if (trigger->table != table) {
			shared_rows_leave(trigger);
			trigger->table = table;
			LIST_INSERT_HEAD(&table->triggers, trigger, in_table);
		}
	}
	map_free(&leaders);
}

void shared_rows_assign(const struct plan_version *version, uint64_t from_serial)
{
	for (uint32_t i = 0; i < version->plan.rule_count; i++)
		if (version->plan.rules[i].event_count > 1)
			share_within_rule(version, &version->plan.rules[i], from_serial);
}
