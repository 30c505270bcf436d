/*
 * Reads a core's stats ring, and merges its accumulators into the targets of their classes. It
 * runs on the thread that calls host_gather.
 */
#include "host/merge.h"

/* An accumulator's two counts are made doubles in place, so that all its measures are cells. */
enum { CELL_PACKETS, CELL_BYTES, FIRST_CELL };

enum { PREFETCH_BYTES = 2048 };

/* Classes */

void core_reader_drop_classes(struct core_reader *reader)
{
	reader->class_count = 0;
	arena_free(&reader->arena);
}

/* Gives the target the class's values for its event's attribute keys. False without memory. */
static bool set_attribute_keys(struct core_reader *reader, const struct class_record *record,
			       struct table_target *target)
{
	const struct attribute_list *list = &reader->plan_ref->version->plan.attributes;
	const struct row_schema *schema = target->table->rows.schema;
	const uint32_t fields = list->class_count ? schema->keys.fields & ATTRIBUTE_FIELDS : 0;

	if (!fields)
		return true;

	const uint64_t *values = class_record_get_attributes(record, list->class_count);
	uint64_t *keys =
		ARENA_NEW(&reader->arena, uint64_t, 32 - __builtin_clz(fields) - FIELD_ATTRIBUTE);

	FOR_EACH_FIELD (field, keys ? fields : 0)
		keys[field - FIELD_ATTRIBUTE] = values[attribute_list_find(
			list, schema->event->local_keys[field - FIELD_ATTRIBUTE].attribute)];
	target->attribute_keys = keys;
	return keys;
}

/* `op_ids` has the ops of the class's accumulators of that kind, in cell order. */
static struct fanout build_fanout(struct core_reader *reader, const struct class_record *record,
				  enum accum_kind kind, const uint32_t *op_ids,
				  const struct packet_fields *fields)
{
	const struct plan_version *version = reader->plan_ref->version;
	/* The kinds of event that read these accumulators */
	const enum accum_kind first = kind + (record->merges_tiers && kind == ACCUM_LONG),
			      end = kind + 1 + (record->merges_tiers && kind == ACCUM_FLOW);
	uint32_t cells = 0, count = 0, inline_count = 0;

	version->op_cells[OP_PACKETS] = CELL_PACKETS;
	version->op_cells[OP_BYTES] = CELL_BYTES;
	for (uint32_t i = 0; i < record->op_counts[kind]; i++) {
		version->op_cells[op_ids[i]] = FIRST_CELL + cells;
		cells += measure_op_cell_count(&version->plan.ops[op_ids[i]]);
	}
	for (uint32_t i = 0; i < record->rule_count; i++)
		for (enum accum_kind reader_kind = first; reader_kind < end; reader_kind++) {
			count += version->rule_routes[record->ids[i]][reader_kind].count;
			inline_count +=
				version->rule_routes[record->ids[i]][reader_kind].inline_count;
		}

	struct fanout fanout = {.units = accum_count_units(kind, cells),
				.has_keys = kind != ACCUM_CLASS};
	bool ok = merge_targets_reserve(&fanout.targets, inline_count, count - inline_count,
					&reader->arena);

	for (uint32_t i = 0; count && i < record->rule_count; i++)
		for (enum accum_kind reader_kind = first; reader_kind < end; reader_kind++) {
			const struct route_list *list =
				&version->rule_routes[record->ids[i]][reader_kind];

			for (uint32_t j = 0; ok && j < list->count; j++)
				ok = merge_targets_add(&fanout.targets, &list->routes[j],
						       version->op_cells, &reader->arena);
		}
	for (uint32_t i = 0; i < fanout.targets.table_count; i++) {
		fanout.targets.tables[i].fields = fields;
		ok &= set_attribute_keys(reader, record, &fanout.targets.tables[i]);
	}
	for (uint32_t i = 0; i < record->op_counts[kind]; i++)
		fanout.is_ordered |= version->plan.ops[op_ids[i]].kind == MEASURE_LATEST;
	fanout.is_incomplete = !ok || (reader->plan_ref->version->plan.class_fields && !fields);
	return fanout;
}

static void handle_class(struct core_reader *reader, const struct class_record *record)
{
	const uint32_t *op_ids = record->ids + record->rule_count;

	if (record->header.tag >> RECORD_NUMBER_SHIFT == 0)
		core_reader_drop_classes(reader);

	const struct packet_fields *fields =
		reader->plan_ref->version->plan.class_fields
			? arena_copy(&reader->arena, class_record_get_fields(record),
				     sizeof(*fields))
			: NULL;

	for (enum accum_kind kind = 0; kind < ACCUM_KINDS; op_ids += record->op_counts[kind++])
		reader->fanouts[kind][reader->class_count] =
			build_fanout(reader, record, kind, op_ids, fields);
	reader->class_count++;
}

/* Accumulators */

static void mark_missing_flows(struct trigger_hot *hot, uint64_t)
{
	trigger_mark_partial(hot, GAP_DROPS);
}

static void mark_missing_state(struct trigger_hot *hot, uint64_t)
{
	if (hot->reads_flow_state)
		trigger_mark_partial(hot, GAP_FLOW_TABLE);
}

static NOINLINE void handle_flags(const struct core_reader *reader, uint32_t tag)
{
	for (enum accum_kind kind = 0; kind < ACCUM_KINDS; kind++) {
		const struct merge_targets *targets =
			&reader->fanouts[kind][tag >> RECORD_NUMBER_SHIFT].targets;

		if (tag & ACCUM_STATE_INCOMPLETE)
			merge_targets_visit(targets, mark_missing_state, 0);
		if (tag & ACCUM_MISSING_FLOWS && kind != ACCUM_CLASS)
			merge_targets_visit(targets, mark_missing_flows, 0);
	}
}

static void mark_if_window_is_later(struct trigger_hot *hot, uint64_t time_ns)
{
	if (time_ns < hot->group->start_ns)
		trigger_mark_partial(hot, GAP_CLOCK);
}

static NOINLINE void merge_late_accum(struct host *host, const struct merge_targets *targets,
				      const union cell *cells, const struct flow_key *key,
				      uint64_t time_ns)
{
	if (host->settings.replay)
		merge_targets_visit(targets, mark_if_window_is_later, time_ns);
	else
		host->counters[COUNTER_LATE] += (uint64_t)cells[CELL_PACKETS].number;
	merge_late_cells(host, targets, cells, key, time_ns);
}

/* Consecutive records of one ring. */
struct record_run {
	struct stats_buffer buffer;
	uint64_t position, end;
	enum accum_kind flow_kind; /* of its RECORD_FLOW_ACCUM records */
	uint64_t late_ns;	   /* their time, if they are late; else 0 */
};

static ALWAYS_INLINE struct fanout *get_fanout(const struct core_reader *reader,
					       const struct record_run *run, uint32_t tag)
{
	return &reader->fanouts[(tag & RECORD_KIND_MASK) == RECORD_FLOW_ACCUM
					? run->flow_kind
					: ACCUM_CLASS][tag >> RECORD_NUMBER_SHIFT];
}

static ALWAYS_INLINE const struct flow_key *get_key(const struct fanout *fanout,
						    const union cell *cells)
{
	static const struct flow_key no_key;

	return fanout->has_keys ? accum_get_key((const struct accumulator *)cells, fanout->units)
				: &no_key;
}

/* Merges the fanout's queued accumulators into its tables. */
static void flush_fanout(struct host *host, struct fanout *fanout)
{
	const struct accum_queue *queue = &host->queue;
	const struct fanout copy = *fanout;
	struct cell_batch batch;

	batch.count = copy.queued_count;
	for (size_t i = batch.count, entry = copy.last_queued; i-- > 0;
	     entry = queue->previous[entry]) {
		batch.cells[i] = queue->cells[entry];
		batch.keys[i] = get_key(&copy, batch.cells[i]);
	}
	fanout->queued_count = 0;
	if (batch.count)
		merge_into_tables(host, &fanout->targets, &batch);
}

/* Prefetches what merging reads of each of the fanouts' tables, one pointer at a time. */
static void prefetch_tables(struct fanout *const *fanouts, size_t count)
{
	for (size_t i = 0; i < count; i++)
		for (uint32_t j = 0; j < fanouts[i]->targets.table_count; j++) {
			prefetch_bytes(fanouts[i]->targets.tables[j].table,
				       sizeof(struct shared_rows));
			prefetch(fanouts[i]->targets.tables[j].from);
		}
	for (size_t i = 0; i < count; i++)
		for (uint32_t j = 0; j < fanouts[i]->targets.table_count; j++) {
			const struct row_table *rows = &fanouts[i]->targets.tables[j].table->rows;

			prefetch_bytes(rows->schema, offsetof(struct row_schema, thresholds));
			prefetch(rows->bytes + (size_t)rows->count * rows->row_size);
		}
}

static NOINLINE void flush_queue(struct host *host)
{
	enum { PREFETCHED_FANOUTS = 16 };
	struct accum_queue *queue = &host->queue;

	for (uint32_t i = 0; i < queue->fanout_count; i++) {
		if (i % PREFETCHED_FANOUTS == 0)
			prefetch_tables(queue->fanouts + i,
					min_u64(PREFETCHED_FANOUTS, queue->fanout_count - i));
		flush_fanout(host, queue->fanouts[i]);
	}
	queue->count = queue->fanout_count = 0;
	queue->ordered = NULL;
}

/* A flow can change its class, and its latest values must still be merged last. */
static NOINLINE void keep_order(struct host *host, struct fanout *fanout)
{
	if (host->queue.ordered && host->queue.ordered != fanout)
		flush_fanout(host, host->queue.ordered);
	host->queue.ordered = fanout;
}

static ALWAYS_INLINE void queue_accum(struct host *host, struct fanout *fanout,
				      const union cell *cells)
{
	struct accum_queue *queue = &host->queue;
	const uint32_t entry = queue->count++;

	queue->fanouts[queue->fanout_count] = fanout;
	queue->fanout_count += !fanout->queued_count;
	queue->cells[entry] = cells;
	queue->previous[entry] = fanout->last_queued;
	fanout->last_queued = entry;
	if (UNLIKELY(++fanout->queued_count == ROW_BATCH))
		flush_fanout(host, fanout);
	if (UNLIKELY(entry + 1 == MAX_QUEUED_ACCUMS))
		flush_queue(host);
}

/* Returns the accumulator's size in units. */
static ALWAYS_INLINE uint32_t merge_accum(struct host *host, const struct core_reader *reader,
					  const struct record_run *run, struct accumulator *record)
{
	const struct accumulator accum = *record;
	struct fanout *fanout = get_fanout(reader, run, accum.tag);
	const struct merge_targets targets = fanout->targets;
	const union cell counts[] = {[CELL_PACKETS] = {accum.packets},
				     [CELL_BYTES] = {(double)(int64_t)accum.bytes}};
	const union cell *cells = memcpy(record, counts, sizeof(counts));
	const uint32_t units = fanout->units;

	prefetch((const char *)record + PREFETCH_BYTES);
	prefetch((const char *)record + PREFETCH_BYTES + units * STATS_UNIT_BYTES / 3);
	prefetch((const char *)record + PREFETCH_BYTES + units * STATS_UNIT_BYTES * 2 / 3);
	if (UNLIKELY(accum.tag & (ACCUM_STATE_INCOMPLETE | ACCUM_MISSING_FLOWS)))
		handle_flags(reader, accum.tag);
	if (UNLIKELY(fanout->is_incomplete | fanout->is_ordered)) {
		if (fanout->is_incomplete)
			windows_add_gap(host, GAP_DROPS, host->merged_ns, host->merged_ns);
		if (fanout->is_ordered)
			keep_order(host, fanout);
	}
	if (UNLIKELY(run->late_ns)) {
		merge_late_accum(host, &fanout->targets, cells, get_key(fanout, cells),
				 run->late_ns);
		return units;
	}
	for (uint32_t i = 0; i < targets.inline_count; i++)
		merge_inline(&targets.inlines[i], cells);
	if (targets.table_count)
		queue_accum(host, fanout, cells);
	return units;
}

/*
 * With many classes, an accumulator reaches its triggers through several cache misses, each waiting
 * for the last. This takes them for a batch of accumulators, and returns where that batch ends.
 */
static NOINLINE uint64_t prefetch_accums(const struct core_reader *reader, struct record_run run)
{
	enum { BATCH_SIZE = 24 };
	const struct fanout *fanouts[BATCH_SIZE];
	uint64_t position = run.position;
	size_t count = 0;

	for (; count < BATCH_SIZE && position < run.end; count++) {
		const struct accumulator *accum = stats_buffer_at(run.buffer, position);

		if ((accum->tag & RECORD_KIND_MASK) > RECORD_FLOW_ACCUM)
			break;
		fanouts[count] = get_fanout(reader, &run, accum->tag);

		const uint32_t units = accum->tag >> RECORD_UNITS_SHIFT & RECORD_UNITS_MASK
					       ?: fanouts[count]->units;

		prefetch(fanouts[count]);
		position += units;
	}
	for (size_t i = 0; i < count; i++) {
		const struct merge_targets *targets = &fanouts[i]->targets;

		for (size_t offset = 0;
		     offset < targets->inline_count * sizeof(struct inline_target);
		     offset += CACHE_LINE)
			prefetch((const char *)targets->inlines + offset);
		prefetch(targets->tables ?: (const void *)targets);
	}
	for (size_t i = 0; i < count; i++)
		for (uint32_t j = 0; j < fanouts[i]->targets.inline_count; j++)
			prefetch(fanouts[i]->targets.inlines[j].hot);
	return position;
}

/* Merges the run's accumulators up to its first other record. Returns the position after them. */
static uint64_t merge_accums(struct host *host, const struct core_reader *reader,
			     struct record_run run)
{
	enum { CACHED_CLASSES = 64 };

	host->slice_start_ns = reader->slice_start_ns;
	for (uint64_t prefetched = reader->class_count > CACHED_CLASSES ? 0 : run.end;
	     run.position < run.end;) {
		struct accumulator *accum = stats_buffer_at(run.buffer, run.position);

		if ((accum->tag & RECORD_KIND_MASK) > RECORD_FLOW_ACCUM)
			break;
		if (UNLIKELY(run.position >= prefetched))
			prefetched = prefetch_accums(reader, run);
		run.position += merge_accum(host, reader, &run, accum);
	}
	flush_queue(host);
	return run.position;
}

/* Records */

static void handle_source(const struct host *host, const struct source_record *record)
{
	const uint32_t number = record->header.tag >> RECORD_NUMBER_SHIFT;

	for (size_t i = 0; i < host->listener_count; i++)
		if (host->listeners[i].on_source_seen)
			host->listeners[i].on_source_seen(host->listeners[i].user,
							  number / FAMILIES, number % FAMILIES,
							  record->address);
}

uint64_t core_reader_read(struct host *host, struct core_reader *reader)
{
	struct ring_shared *ring = &reader->core->shared.stats;
	uint64_t tail = reader->tail, time_ns = NEVER;

	while (tail < reader->head && time_ns == NEVER) {
		const struct control_record *record = stats_buffer_at(ring->buffer, tail);
		const enum stats_record_kind kind = record->tag & RECORD_KIND_MASK;

		if (kind <= RECORD_FLOW_ACCUM) {
			tail = merge_accums(host, reader,
					    (struct record_run){ring->buffer, tail, reader->head,
								ACCUM_FLOW, reader->late_ns});
			continue;
		}
		if (kind == RECORD_CLASS)
			handle_class(reader, (const struct class_record *)record);
		else if (kind == RECORD_PLAN)
			core_reader_switch_plan(host, reader,
						(const struct interval_record *)record);
		else if (kind == RECORD_SOURCE)
			handle_source(host, (const struct source_record *)record);
		else
			time_ns = record->first_ns;
		tail += time_ns == NEVER ? record->units : 0;
	}
	if (tail != reader->tail)
		atomic_store_explicit(&ring->tail, reader->tail = tail, memory_order_release);
	return time_ns;
}

/*
 * For the accumulators of an epoch of length `epoch_ns` that contains `time_ns`: returns that time
 * if they are late, or else 0. Live counts that come just after their window go into the next.
 */
static uint64_t begin_epoch(struct host *host, const struct core_reader *reader, uint64_t time_ns,
			    uint64_t epoch_ns)
{
	const uint64_t end_ns = next_multiple(time_ns, epoch_ns);

	host->merged_ns = max_u64(time_ns, host->delivered_ns);
	if (host->settings.replay || time_ns <= reader->timed_out_ns)
		return end_ns <= host->delivered_ns ? time_ns : 0;
	if (end_ns + MAX_LATENESS_NS >= host->delivered_ns)
		return 0;
	windows_add_gap(host, GAP_DROPS, host->delivered_ns, host->delivered_ns);
	return time_ns;
}

static void merge_block(struct host *host, const struct core_reader *reader,
			const struct block_record *record)
{
	struct ring_shared *ring = &reader->core->shared.long_stats;
	const uint64_t late_ns = begin_epoch(host, reader, record->header.first_ns,
					     reader->plan_ref->version->plan.long_epoch_ns);

	merge_accums(
		host, reader,
		(struct record_run){ring->buffer, record->start, record->end, ACCUM_LONG, late_ns});
	atomic_store_explicit(&ring->tail, record->end, memory_order_release);
}

void core_reader_read_timed(struct host *host, struct core_reader *reader)
{
	static const enum gap_cause causes[PARTIAL_SCOPE_COUNT] = {[PARTIAL_ALL] = GAP_DROPS,
								   [PARTIAL_FLOW_STATE] =
									   GAP_FLOW_TABLE,
								   [PARTIAL_CLOCK] = GAP_CLOCK};
	struct ring_shared *shared = &reader->core->shared.stats;
	const struct interval_record *record = stats_buffer_at(shared->buffer, reader->tail);
	const enum stats_record_kind kind = record->header.tag & RECORD_KIND_MASK;

	if (kind == RECORD_EPOCH)
		reader->slice_start_ns = ((const struct epoch_record *)record)->slice_start_ns;
	if (kind == RECORD_EPOCH)
		reader->late_ns = begin_epoch(host, reader, record->header.first_ns,
					      reader->plan_ref->version->plan.epoch_ns);
	else if (kind == RECORD_BLOCK)
		merge_block(host, reader, (const struct block_record *)record);
	else
		windows_add_gap(host, causes[record->header.tag >> RECORD_NUMBER_SHIFT],
				record->range.first_ns, record->range.last_ns);
	reader->tail += record->header.units;
	atomic_store_explicit(&shared->tail, reader->tail, memory_order_release);
}
