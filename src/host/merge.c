#include "host/merge.h"

#include "util/bits.h"

/* Precedes a loop over a row's few cells, for which a vector loop's set-up would not pay. */
#ifdef __clang__
#define NO_VECTORIZE
#else
#define NO_VECTORIZE _Pragma("GCC novector")
#endif

/* Targets */

bool merge_targets_reserve(struct merge_targets *targets, uint32_t inline_count,
			   uint32_t table_count, struct arena *arena)
{
	return (!inline_count ||
		(targets->inlines = ARENA_NEW(arena, struct inline_target, inline_count))) &&
	       (!table_count ||
		(targets->tables = ARENA_NEW(arena, struct table_target, table_count)));
}

bool merge_targets_add(struct merge_targets *targets, const struct route *route,
		       const uint32_t *op_cells, struct arena *arena)
{
	if (route->hot) {
		const uint32_t first = op_cells[route->inline_op_ids[0]],
			       second = op_cells[route->inline_op_ids[1]];

		targets->inlines[targets->inline_count++] =
			(struct inline_target){route->hot, {first, second}};
		return (first | second) <= UINT16_MAX;
	}

	const struct row_schema *schema = route->table->rows.schema;
	uint32_t *from = ARENA_NEW(arena, uint32_t, schema->cell_count);

	if (!from)
		return false;
	for (uint32_t i = 0; i < schema->measure_count; i++)
		for (uint32_t j = 0; j < measure_cell_count(schema->measures[i].kind); j++)
			from[schema->measures[i].cell + j] = op_cells[route->op_ids[i]] + j;
	targets->tables[targets->table_count++] = (struct table_target){route->table, .from = from};
	return true;
}

size_t merge_targets_get_size(const struct route *route)
{
	return route->hot ? sizeof(struct inline_target)
			  : sizeof(struct table_target) +
				    route->table->rows.schema->cell_count * sizeof(uint32_t);
}

void merge_targets_visit(const struct merge_targets *targets,
			 void (*visit)(struct trigger_hot *hot, uint64_t argument),
			 uint64_t argument)
{
	const struct trigger *trigger;

	for (uint32_t i = 0; i < targets->inline_count; i++)
		visit(targets->inlines[i].hot, argument);
	for (uint32_t i = 0; i < targets->table_count; i++) {
		const struct shared_rows *table = targets->tables[i].table;

		if (table->rollup)
			merge_targets_visit(&table->rollup->targets, visit, argument);
		LIST_FOREACH (trigger, &table->triggers, in_table)
			visit(trigger->hot, argument);
	}
}

/* Rows */

/* The sources that make a row exist. A quantile's values may overflow into cells with no count. */
static ALWAYS_INLINE uint64_t find_present(const struct row_schema *schema, const uint32_t *from,
					   const struct cell_batch *batch)
{
	typedef uint64_t cell_bits __attribute__((may_alias)); /* a count is never -0 */
	const uint64_t all = low_bits(batch->count);
	uint64_t absent = 0;

	for (size_t i = batch->count, cell = from[0]; i-- > 0;)
		absent = 2 * absent + !*(const cell_bits *)&batch->cells[i][cell];
	for (uint32_t m = 1; absent && m < schema->measure_count; m++) {
		const struct measure *measure = &schema->measures[m];
		const uint32_t cell = from[measure->cell];

		FOR_EACH_BIT (i, m < schema->presence_count ? absent : 0)
			absent ^= (uint64_t)!!*(const cell_bits *)&batch->cells[i][cell] << i;
		FOR_EACH_BIT (i, measure->kind == MEASURE_SAMPLES ? absent : 0)
			absent ^= (uint64_t)!!((const struct sample_block *)&batch->cells[i][cell])
					  ->count
				  << i;
	}
	return all & ~absent;
}

/* `kind` is a constant. */
static ALWAYS_INLINE void merge_column(union cell *const *rows, uint32_t cell,
				       const struct cell_batch *batch, uint32_t from, uint64_t mask,
				       enum measure_kind kind)
{
	FOR_EACH_BIT (i, mask)
		measure_merge(kind, &rows[i][cell], &batch->cells[i][from]);
}

static ALWAYS_INLINE void merge_sketches(struct row_table *table, union cell *const *rows,
					 uint32_t cell, const struct cell_batch *batch,
					 uint32_t from, uint64_t mask)
{
	uint64_t sample_mask = 0;

	FOR_EACH_BIT (i, mask) {
		sample_mask |=
			(uint64_t)!!((const struct sample_block *)&batch->cells[i][from])->count
			<< i;
		prefetch(rows[i][cell].sketch ?: (const void *)rows);
	}
	FOR_EACH_BIT (i, sample_mask)
		row_table_add_samples(table, &rows[i][cell], (const void *)&batch->cells[i][from]);
}

static ALWAYS_INLINE void merge_rows(struct row_table *table, const uint32_t *indexes,
				     const struct cell_batch *batch, const uint32_t *from,
				     uint64_t mask)
{
	const struct row_schema *schema = table->schema;
	char *const first_cells = (char *)row_table_at(table, 0)->cells;
	const size_t row_size = table->row_size, sum_count = schema->sum_count;
	union cell *rows[ROW_BATCH];

	FOR_EACH_BIT (i, table->overflowed ? mask : 0)
		mask ^= (uint64_t)(indexes[i] == NO_ROW) << i;
	FOR_EACH_BIT (i, mask) {
		union cell *restrict cells = rows[i] =
			(union cell *)(first_cells + indexes[i] * row_size);
		const union cell *source = batch->cells[i];

		NO_VECTORIZE
		for (size_t cell = 0; cell < sum_count; cell++)
			cells[cell].number += source[from[cell]].number;
	}
	for (uint32_t m = sum_count; m < schema->measure_count; m++) {
		const enum measure_kind kind = schema->measures[m].kind;
		const uint32_t cell = schema->measures[m].cell;

		if (kind <= MEASURE_SUM)
			merge_column(rows, cell, batch, from[cell], mask, MEASURE_SUM);
		else if (kind == MEASURE_SAMPLES)
			merge_sketches(table, rows, cell, batch, from[cell], mask);
		else
			merge_column(rows, cell, batch, from[cell], mask, kind);
	}
}

/* Ensures that the end of the table's open window is not skipped. */
static NOINLINE void schedule_table(const struct host *host, const struct shared_rows *table)
{
	const struct trigger *trigger;

	if (table->rollup)
		rollup_schedule(table->rollup, host->delivered_ns);
	LIST_FOREACH (trigger, &table->triggers, in_table)
		trigger_mark_due(trigger->hot);
}

/* Sets a rollup's row to the cells. A rollup has no sketch. */
static ALWAYS_INLINE void copy_row(struct row *restrict row, const union cell *cells,
				   const uint32_t *from, size_t cell_count)
{
	NO_VECTORIZE
#pragma GCC unroll 4
	for (size_t i = 0; i < cell_count; i++)
		row->cells[i] = cells[from[i]];
}

static ALWAYS_INLINE void append_rows_of_size(struct row_table *log, const uint32_t *restrict from,
					      const struct cell_batch *batch, uint64_t mask,
					      size_t cell_count)
{
	enum { PREFETCH_BYTES = 1024 };
	char *next = (char *)row_table_at(log, log->count);

	FOR_EACH_BIT (i, mask) {
		prefetch(next + PREFETCH_BYTES);
		((struct row *)next)->key = *batch->keys[i];
		copy_row((struct row *)next, batch->cells[i], from, cell_count);
		next += sizeof(struct row) + cell_count * sizeof(union cell);
	}
	log->count += __builtin_popcountll(mask);
}

/* Most logs have few cells, whose loop costs more than their copying. */
static ALWAYS_INLINE void append_rows(struct row_table *log, const uint32_t *from,
				      const struct cell_batch *batch, uint64_t mask)
{
	if (!row_table_reserve(log, __builtin_popcountll(mask)))
		return;
	switch (log->schema->cell_count) {
	case 2:
		return append_rows_of_size(log, from, batch, mask, 2);
	case 3:
		return append_rows_of_size(log, from, batch, mask, 3);
	default:
		return append_rows_of_size(log, from, batch, mask, log->schema->cell_count);
	}
}

static NOINLINE void build_extensions(struct host *host, const struct table_target *target,
				      const struct cell_batch *batch, uint64_t mask)
{
	const struct row_table *rows = &target->table->rows;

	FOR_EACH_BIT (i, mask) {
		group_key_build_extension(
			&host->group_keys[i].key, &rows->schema->keys,
			&(struct field_source){batch->keys[i], .fields = target->fields,
					       .attribute_keys = target->attribute_keys});
	}
}

/* All cells of a batch are of one slice. The words of the slices end an extension. */
static NOINLINE void set_slices(struct host *host, const struct row_table *rows, uint64_t mask)
{
	const uint32_t word_count = group_key_count_words(rows->extended_fields & SLICE_FIELDS);
	struct group_key slices;

	group_key_set_slices(&slices.key, rows->schema->event, rows->extended_fields,
			     host->slice_start_ns);
	for (uint32_t word = MAX_EXTENSION_WORDS - word_count; word < MAX_EXTENSION_WORDS; word++)
		FOR_EACH_BIT (i, mask)
			host->group_keys[i].extension[word] = slices.extension[word];
}

static CLONED void merge_into_table(struct host *host, const struct table_target *target,
				    const struct cell_batch *batch)
{
	struct shared_rows *table = target->table;
	struct row_table *rows = &table->rows;
	const uint64_t mask = find_present(rows->schema, target->from, batch);
	uint32_t indexes[ROW_BATCH];

	if (!mask)
		return;
	if (UNLIKELY(!rows->count))
		schedule_table(host, table);
	if (rows->is_log) {
		append_rows(rows, target->from, batch, mask);
	} else if (!rows->schema->keys.fields && rows->count) {
		static const uint32_t only_row[ROW_BATCH];

		merge_rows(rows, only_row, batch, target->from, mask);
	} else {
		if (UNLIKELY(rows->extended_fields & ~SLICE_FIELDS))
			build_extensions(host, target, batch, mask);
		if (UNLIKELY(rows->extended_fields & SLICE_FIELDS))
			set_slices(host, rows, mask);
		row_table_upsert_selection(rows, rows->schema->masks,
					   (struct key_selection){batch->keys, mask},
					   host->group_keys, indexes);
		if (LIKELY(rows->count))
			merge_rows(rows, indexes, batch, target->from, mask);
	}
	if (UNLIKELY(rows->count > table->flush_rows))
		merge_rollup(host, table->rollup, false);
}

void merge_into_tables(struct host *host, const struct merge_targets *targets,
		       const struct cell_batch *batch)
{
	for (uint32_t i = 0; i < targets->table_count; i++)
		merge_into_table(host, &targets->tables[i], batch);
}

/* Late cells */

/*
 * After a replay's time has stepped back, a report takes packets of earlier windows so as to lose
 * none. An event with a condition does not, since they could make it fire.
 */
static bool accepts_time(struct trigger_hot *hot, uint64_t time_ns)
{
	return time_ns >= hot->group->start_ns || (*get_trigger_slot(hot))->takes_late_packets;
}

/* Passes the cells through a rollup without storing them, so that each trigger sees their time. */
static void bypass_rollup(struct host *host, const struct table_target *target,
			  const union cell *cells, const struct flow_key *key, uint64_t time_ns)
{
	struct rollup *rollup = target->table->rollup;

	copy_row(rollup->scratch, cells, target->from, rollup->schema.cell_count);
	merge_late_cells(host, &rollup->targets, rollup->scratch->cells, key, time_ns);
}

void merge_late_cells(struct host *host, const struct merge_targets *targets,
		      const union cell *cells, const struct flow_key *key, uint64_t time_ns)
{
	for (uint32_t i = 0; i < targets->inline_count; i++)
		if (accepts_time(targets->inlines[i].hot, time_ns))
			merge_inline(&targets->inlines[i], cells);
	for (uint32_t i = 0; i < targets->table_count; i++) {
		const struct table_target *target = &targets->tables[i];
		const struct shared_rows *table = target->table;

		if (table->rollup
			    ? time_ns >= round_down(host->delivered_ns, table->rollup->interval_ns)
			    : accepts_time(LIST_FIRST(&table->triggers)->hot, time_ns))
			merge_into_table(host, target, &(struct cell_batch){1, {cells}, {key}});
		else if (table->rollup)
			bypass_rollup(host, target, cells, key, time_ns);
	}
}

/* Rollups */

/* Fills `batch` with rows of `table` from `first` on, or with those at `indexes` if that is set. */
static ALWAYS_INLINE void load_rows(struct cell_batch *restrict batch,
				    const struct row_table *table, const uint32_t *indexes,
				    uint32_t first, uint32_t end)
{
	batch->count = min_u64(ROW_BATCH, end - first);
	for (uint32_t i = 0; i < batch->count; i++) {
		const struct row *row =
			row_table_at(table, indexes ? indexes[first + i] : first + i);

		prefetch((const char *)row + (indexes ? 0 : (size_t)ROW_BATCH * table->row_size));
		batch->keys[i] = &row->key;
		batch->cells[i] = row->cells;
	}
}

/* Passes on only the rows of groups that may fire. False if the target needs all rows. */
static bool merge_filtered(struct host *host, const struct rollup *rollup,
			   const struct table_target *target)
{
	const struct unmerged_rows rows = {&rollup->table.rows, target->from};

	if (!rows.table->count || !shared_rows_can_filter(target->table) ||
	    target->table->rows.count)
		return false;

	const struct trigger *trigger = LIST_FIRST(&target->table->triggers);
	const struct window_handler *handler = &trigger->handler;
	struct trigger_hot *hot = trigger->hot;

	if (hot->group->interval_ns != rollup->interval_ns || trigger->is_removed)
		return false;
	if (!(handler->filter_rows ? handler->filter_rows(handler->user, hot->group->start_ns, rows,
							  &host->filter)
				   : bound_filter_run(&host->filter, trigger->schema, rows, NULL)))
		return false;
	if (handler->filter_rows) {
		hot->is_requested = true;
		trigger_mark_due(hot);
	}

	/* The target is no rollup, so merging into it does not run the filter again. */
	for (uint32_t first = 0; first < host->filter.passed.count; first += ROW_BATCH) {
		struct cell_batch batch;

		load_rows(&batch, rows.table, host->filter.passed.items, first,
			  host->filter.passed.count);
		merge_into_table(host, target, &batch);
	}
	return true;
}

static void mark_overflowed(struct trigger_hot *hot, uint64_t)
{
	trigger_mark_partial(hot, GAP_GROUP_MEMORY);
}

CLONED void merge_rollup(struct host *host, struct rollup *rollup, bool is_complete)
{
	const struct merge_targets *targets = &rollup->targets;
	struct row_table *rows = &rollup->table.rows;
	bool needs_all_rows = false;

	if (rows->overflowed)
		merge_targets_visit(targets, mark_overflowed, 0);
	for (uint32_t i = 0; i < targets->table_count; i++) {
		struct shared_rows *table = targets->tables[i].table;

		table->is_filtered =
			is_complete && merge_filtered(host, rollup, &targets->tables[i]);
		needs_all_rows |= !table->is_filtered;
	}
	for (uint32_t i = 0; i < targets->inline_count; i++)
		for (uint32_t index = 0; index < rows->count; index++)
			merge_inline(&targets->inlines[i], row_table_at(rows, index)->cells);
	/* Each batch of rows stays in the cache while all targets read it. */
	for (uint32_t first = 0; needs_all_rows && first < rows->count; first += ROW_BATCH) {
		struct cell_batch batch;

		load_rows(&batch, rows, NULL, first, rows->count);
		for (uint32_t i = 0; i < targets->table_count; i++)
			if (!targets->tables[i].table->is_filtered)
				merge_into_table(host, &targets->tables[i], &batch);
	}
	if (rows->count || rows->overflowed)
		row_table_clear(rows);
}
