/*
 * Ends windows and delivers them to their handlers, on the thread that calls host_gather. Only
 * triggers that may fire, are partial or requested the window are visited, so idle events and idle
 * time cost nothing.
 */
#include "host/rollup.h"

/* An empty, partial stretch of more windows than this is delivered as one. */
enum { LONG_OUTAGE_WINDOWS = 100 };
enum { PREFETCHED_DELIVERIES = 32 };

static struct interval_group *get_or_add_group(struct host *host, uint64_t interval_ns)
{
	for (size_t i = 0; i < host->groups.count; i++)
		if (host->groups.items[i]->interval_ns == interval_ns)
			return host->groups.items[i];

	struct interval_group *group = calloc(1, sizeof(*group));
	if (!group || !VECTOR_PUSH(&host->groups, group)) {
		free(group);
		return NULL;
	}
	group->interval_ns = interval_ns;
	group->start_ns = round_down(host->delivered_ns, interval_ns);
	TAILQ_INIT(&group->triggers);
	return group;
}

bool interval_group_join(struct host *host, struct trigger *trigger)
{
	struct interval_group *group = get_or_add_group(host, trigger->schema->event->every_ns);

	if (!group || !VECTOR_RESERVE(&group->due, group->trigger_count + 1) ||
	    !VECTOR_RESERVE(&host->deliveries, host->trigger_count + 1))
		return false;
	trigger->hot->group = group;
	trigger->takes_late_packets = host->settings.replay && !trigger->schema->event->when;
	TAILQ_INSERT_TAIL(&group->triggers, trigger, in_group);
	group->trigger_count++;
	group->needs_empty_gaps |= !trigger->handler.skips_empty_gaps;
	host->trigger_count++;
	return true;
}

void interval_group_leave(struct trigger *trigger)
{
	TAILQ_REMOVE(&trigger->hot->group->triggers, trigger, in_group);
}

static void free_group(struct host *host, struct interval_group *group)
{
	for (size_t i = 0; i < group->due.count; i++) {
		struct trigger *trigger = *get_trigger_slot(group->due.items[i]);

		trigger->hot->is_due = false;
		trigger->references++;
		trigger_release(host, trigger);
	}
	VECTOR_FREE(&group->due);
	free(group);
}

void windows_free(struct host *host)
{
	for (size_t i = 0; i < host->groups.count; i++)
		free_group(host, host->groups.items[i]);
	VECTOR_FREE(&host->groups);
	VECTOR_FREE(&host->deliveries);
}

void windows_start(struct host *host, uint64_t first_ns)
{
	host->first_ns = host->delivered_ns = first_ns;
	for (size_t i = 0; i < host->groups.count; i++)
		host->groups.items[i]->start_ns =
			round_down(first_ns, host->groups.items[i]->interval_ns);
	if (!host->settings.replay)
		windows_add_gap(host, GAP_START, 1, first_ns - 1);
}

void windows_add_gap(struct host *host, enum gap_cause cause, uint64_t first_ns, uint64_t last_ns)
{
	const enum partial_scope scope = cause == GAP_FLOW_TABLE ? PARTIAL_FLOW_STATE : PARTIAL_ALL;

	for (size_t i = 0; scope == PARTIAL_ALL && first_ns <= last_ns && i < host->listener_count;
	     i++)
		host->listeners[i].on_gap(host->listeners[i].user, cause, first_ns, last_ns + 1);
	for (size_t i = 0; i < host->groups.count; i++) {
		struct interval_group *group = host->groups.items[i];
		struct partial_range *partial = &group->partials[scope];

		if (last_ns < group->start_ns || !last_ns)
			continue;
		if (partial->last_ns < group->start_ns)
			*partial = (struct partial_range){0};
		partial_range_extend(partial, first_ns, last_ns);
	}
}

uint64_t host_get_next_window_end(const struct host *host)
{
	uint64_t end_ns = NEVER;

	for (size_t i = 0; i < host->groups.count; i++)
		end_ns = min_u64(end_ns, next_multiple(host->delivered_ns,
						       host->groups.items[i]->interval_ns));
	return end_ns;
}

uint64_t host_get_longest_window(const struct host *host)
{
	uint64_t longest_ns = 0;

	for (size_t i = 0; i < host->groups.count; i++)
		longest_ns = max_u64(longest_ns, host->groups.items[i]->interval_ns);
	return longest_ns;
}

/* When the group's earliest partial range that is still to come begins, or NEVER. */
static uint64_t get_partial_start(const struct interval_group *group, enum partial_scope scope)
{
	const struct partial_range *partial = &group->partials[scope];

	return partial->first_ns && partial->last_ns >= group->start_ns ? partial->first_ns : NEVER;
}

static void clear_cells(struct trigger_hot *hot)
{
	memset(hot->cells, 0, sizeof(hot->cells));
}

static void open_window(struct interval_group *group, uint64_t start_ns)
{
	struct trigger *trigger;

	if (start_ns == group->start_ns)
		return;
	group->start_ns = start_ns;
	if (++group->generation)
		return;
	/* The generations begin again, so old cells could be taken for new ones. */
	TAILQ_FOREACH (trigger, &group->triggers, in_group)
		if (!trigger->hot->is_due)
			clear_cells(trigger->hot);
}

/* The start of the group's next window that has anything to deliver, but not beyond `limit_ns`. */
static uint64_t get_next_due_start(const struct interval_group *group, uint64_t limit_ns)
{
	if (group->due.count || limit_ns < group->start_ns + group->interval_ns)
		return group->start_ns;
	for (enum partial_scope scope = 0; scope < PARTIAL_SCOPE_COUNT; scope++)
		limit_ns = min_u64(limit_ns, get_partial_start(group, scope));
	return max_u64(group->start_ns, round_down(limit_ns, group->interval_ns));
}

static void skip_empty_windows(struct interval_group *group, uint64_t limit_ns)
{
	open_window(group, get_next_due_start(group, limit_ns));
}

/* The end of the group's next delivery if time came as far as `watermark_ns`, or NEVER. */
static uint64_t get_next_delivery(const struct host *host, const struct interval_group *group,
				  uint64_t watermark_ns)
{
	struct interval_group next = *group;

	next.start_ns = get_next_due_start(group, watermark_ns);
	if (next.start_ns > host->final_ns)
		return NEVER;

	const uint64_t end_ns = next.start_ns + next.interval_ns;
	if (get_partial_start(&next, PARTIAL_ALL) >= end_ns || host->merged_ns >= next.start_ns)
		return end_ns;

	const uint64_t outage_end_ns =
		min_u64(next_multiple(next.partials[PARTIAL_ALL].last_ns, next.interval_ns),
			round_down(watermark_ns, next.interval_ns));
	const uint64_t min_outage_ns = next.due.count ? LONG_OUTAGE_WINDOWS * next.interval_ns : 0;

	return outage_end_ns > end_ns + min_outage_ns ? outage_end_ns : end_ns;
}

static void mark_partial_triggers(struct interval_group *group, uint64_t end_ns)
{
	const bool affects_all = get_partial_start(group, PARTIAL_ALL) < end_ns;
	struct trigger *trigger;

	for (size_t i = 0; affects_all && i < group->due.count; i++)
		group->due.items[i]->partial = true;
	if (affects_all ? !group->needs_empty_gaps
			: get_partial_start(group, PARTIAL_FLOW_STATE) >= end_ns)
		return;
	TAILQ_FOREACH (trigger, &group->triggers, in_group) {
		if (affects_all ? !trigger->handler.skips_empty_gaps
				: trigger->hot->reads_flow_state)
			trigger_mark_partial(trigger->hot,
					     affects_all ? trigger->hot->cause : GAP_FLOW_TABLE);
	}
}

/* Moves the triggers that are due to the deliveries. */
static void end_window(struct host *host, struct interval_group *group, uint64_t end_ns)
{
	const uint64_t start_ns = group->start_ns;
	const uint16_t generation = group->generation;

	mark_partial_triggers(group, end_ns);
	open_window(group, end_ns);
	for (size_t i = 0; i < group->due.count; i++) {
		struct trigger_hot *hot = group->due.items[i];

		hot->is_due = false;
		if (hot->generation != generation)
			clear_cells(hot);
		host->deliveries.items[host->deliveries.count++] = (struct window_delivery){
			.start_ns = start_ns, .trigger = *get_trigger_slot(hot)};
	}
	group->due.count = 0;
}

static void deliver_window(struct trigger *trigger, uint64_t start_ns, uint64_t end_ns)
{
	const struct row_schema *schema = trigger->schema;
	struct {
		struct flow_key key;
		union cell cells[INLINE_CELLS];
	} inline_row = {0};
	struct row_table rows =
		trigger->table
			? trigger->table->rows
			: (struct row_table){.bytes = (char *)&inline_row,
					     .row_size = sizeof(struct row) +
							 schema->cell_count * sizeof(union cell)};
	const struct window window = {start_ns, end_ns, &rows,
				      .partial = trigger->hot->partial || rows.overflowed ||
						 start_ns < trigger->complete_from_ns,
				      .cause = rows.overflowed ? GAP_GROUP_MEMORY
							       : trigger->hot->cause};

	rows.schema = schema;
	for (size_t i = 0; i < INLINE_CELLS; i++)
		inline_row.cells[i] = trigger->hot->cells[i ^ trigger->hot->is_swapped];
	clear_cells(trigger->hot);
	for (uint32_t i = 0; !trigger->table && i < schema->presence_count; i++)
		rows.count |= inline_row.cells[i].number != 0;
	/* A window that cannot fire still tells whether it was partial. */
	if (!trigger->table && trigger->handler.skips_below_threshold &&
	    !row_schema_may_fire(schema, inline_row.cells))
		rows.count = 0;
	if (!trigger->is_removed &&
	    (window.rows->count || window.partial || trigger->hot->is_requested))
		trigger->hot->is_requested =
			trigger->handler.on_window(trigger->handler.user, &window) ||
			(!trigger->handler.skips_empty_gaps && end_ns < trigger->complete_from_ns);
	trigger->hot->partial = false;
	trigger->hot->cause = GAP_START;
	if (trigger->hot->is_requested && !trigger->is_removed)
		trigger_mark_due(trigger->hot);
}

static int compare_serials(const void *a, const void *b)
{
	return COMPARE(((const struct window_delivery *)a)->serial,
		       ((const struct window_delivery *)b)->serial);
}

/* Also takes a reference to each trigger, since their misses overlap here. */
static void sort_deliveries(struct window_delivery *deliveries, size_t count)
{
	bool sorted = true;

	for (size_t i = 0; i < count; i++) {
		deliveries[i].trigger->references++;
		deliveries[i].serial = deliveries[i].trigger->serial;
		sorted &= !i || deliveries[i - 1].serial < deliveries[i].serial;
	}
	if (!sorted)
		qsort(deliveries, count, sizeof(*deliveries), compare_serials);
}

/*
 * Most triggers are delivered rarely, and so from memory that no cache holds. Each loop takes one
 * step along their pointers, for all of them at once.
 */
static void prefetch_deliveries(const struct window_delivery *deliveries, size_t count)
{
	for (size_t i = 0; i < count; i++)
		prefetch_bytes(deliveries[i].trigger, sizeof(struct trigger));
	for (size_t i = 0; i < count; i++) {
		prefetch_bytes(deliveries[i].trigger->schema,
			       sizeof(struct row_schema) + 2 * CACHE_LINE);
		prefetch_bytes(deliveries[i].trigger->handler.user, 2 * CACHE_LINE);
	}
	for (size_t i = 0; i < count; i++)
		prefetch_bytes(deliveries[i].trigger->schema->event, sizeof(struct event_def));
	for (size_t i = 0; i < count; i++)
		prefetch(deliveries[i].trigger->schema->event->name);
}

static void notify_watermark(struct host *host, uint64_t watermark_ns)
{
	for (size_t i = 0; i < host->listener_count; i++)
		if (host->listeners[i].on_watermark)
			host->listeners[i].on_watermark(host->listeners[i].user, watermark_ns);
}

static void end_windows(struct host *host, uint64_t end_ns, uint64_t watermark_ns)
{
	for (size_t i = 0; i < host->groups.count; i++) {
		struct interval_group *group = host->groups.items[i];
		const bool ends = get_next_delivery(host, group, watermark_ns) == end_ns;

		skip_empty_windows(group, end_ns);
		if (ends)
			end_window(host, group, end_ns);
	}
	host->delivered_ns = end_ns;
	sort_deliveries(host->deliveries.items, host->deliveries.count);
	for (size_t i = 0; i < host->deliveries.count; i++) {
		const struct window_delivery delivery = host->deliveries.items[i];

		if (i % PREFETCHED_DELIVERIES == 0)
			prefetch_deliveries(
				host->deliveries.items + i,
				min_u64(host->deliveries.count - i, PREFETCHED_DELIVERIES));
		deliver_window(delivery.trigger, delivery.start_ns, end_ns);
	}
	for (size_t i = 0; i < host->deliveries.count; i++) {
		struct trigger *trigger = host->deliveries.items[i].trigger;

		/* A table with rows had all its triggers delivered, so the first clears it. */
		if (trigger->table && trigger == LIST_FIRST(&trigger->table->triggers))
			row_table_clear(&trigger->table->rows);
	}
	for (size_t i = 0; i < host->deliveries.count; i++)
		trigger_release(host, host->deliveries.items[i].trigger);
	host->deliveries.count = 0;
}

static void free_empty_groups(struct host *host)
{
	size_t kept_count = 0;

	for (size_t i = 0; i < host->groups.count; i++) {
		if (host->groups.items[i]->trigger_count)
			host->groups.items[kept_count++] = host->groups.items[i];
		else
			free_group(host, host->groups.items[i]);
	}
	host->groups.count = kept_count;
}

static void record_delay(struct host *host, uint64_t watermark_ns)
{
	uint64_t last_end_ns = 0;

	for (size_t i = 0; i < host->groups.count; i++)
		last_end_ns = max_u64(last_end_ns,
				      round_down(watermark_ns, host->groups.items[i]->interval_ns));
	if (last_end_ns > host->delivered_ns)
		host->counters[COUNTER_DELAY_NS] = sub_saturate_u64(host->now_ns, last_end_ns);
}

void windows_advance(struct host *host, uint64_t watermark_ns)
{
	if (!host->delivered_ns || watermark_ns < host->delivered_ns)
		return;
	record_delay(host, watermark_ns);
	rollups_advance(host, watermark_ns);
	for (;;) {
		uint64_t end_ns = NEVER;

		for (size_t i = 0; i < host->groups.count; i++)
			end_ns = min_u64(end_ns, get_next_delivery(host, host->groups.items[i],
								   watermark_ns));
		if (end_ns > watermark_ns)
			break;
		end_windows(host, end_ns, watermark_ns);
		notify_watermark(host, min_u64(end_ns, host->final_ns));
	}
	for (size_t i = 0; i < host->groups.count; i++)
		skip_empty_windows(host->groups.items[i], watermark_ns);
	host->delivered_ns = min_u64(watermark_ns, host->final_ns);
	free_empty_groups(host);
	notify_watermark(host, host->delivered_ns);
}
