/* Applies the ops of each row's class to the accumulators. No other code updates a cell. */
#include "datapath/packet_log.h"
#include "datapath/tcp.h"

/* The columns that are loaded at the flush */

static ALWAYS_INLINE void load_headers(struct sample_batch *restrict batch,
				       const struct burst *restrict burst, uint32_t read_mask)
{
	const struct row_span span = get_row_span(batch->rows);

	for (size_t i = span.first; read_mask & VAR_BIT(VOLUME) && i < span.end; i++)
		batch->values[VAR_VOLUME][i] = burst->ip[i].volume;
	for (size_t i = span.first; read_mask & VAR_BIT(PAYLOAD) && i < span.end; i++)
		batch->values[VAR_PAYLOAD][i] = burst->segment[i].payload;
	for (size_t i = span.first; read_mask & VAR_BIT(TTL) && i < span.end; i++)
		batch->values[VAR_TTL][i] = burst->ip_extra[i].ttl;
	for (size_t i = span.first; read_mask & VAR_BIT(DSCP) && i < span.end; i++)
		batch->values[VAR_DSCP][i] = burst->ip_extra[i].traffic_class >> DSCP_SHIFT;
}

static ALWAYS_INLINE void load_progress(const struct trumpet_core *core,
					struct sample_batch *restrict batch, uint64_t rows)
{
	uint64_t defined = 0;

	FOR_EACH_BIT (row, rows) {
		const struct flow *flow = batch->flows[row];
		const struct tcp_state *tcp = tcp_peek_state(core, flow);
		const struct tcp_progress progress = tcp_get_progress(flow, tcp);

		defined |= (uint64_t)!!(flow->flags & FLOW_SEQ_VALID) << row;
		batch->values[VAR_SEQ][row] = (double)progress.seq;
		batch->values[VAR_ACK][row] = (double)progress.ack;
		batch->values[VAR_DUP][row] = tcp->dup;
	}
	batch->var_rows[VAR_SEQ] = batch->var_rows[VAR_ACK] = batch->var_rows[VAR_DUP] = defined;
}

/* Accumulators */

/* The accumulators of one kind, for rows that have the same layout. */
struct accum_targets {
	enum accum_kind kind;
	bool is_shared;	     /* all rows have one accumulator */
	uint64_t found_rows; /* those for which `accums` is set */
	struct accumulator **accums;
};

static NOINLINE struct accumulator *open_accum(struct trumpet_core *core,
					       const struct sample_batch *batch,
					       enum accum_kind kind, size_t row)
{
	struct flow_key *key;

	if (kind == ACCUM_CLASS)
		return accum_open_class(core, batch->classes[row]);

	struct accumulator *accum =
		accum_append_flow(core, batch->classes[row], batch->flows[row], kind, &key);

	if (accum)
		*key = sample_batch_get_key(batch, &core->burst, row);
	return accum;
}

/* NULL if the stats ring is full. */
static ALWAYS_INLINE struct accumulator *get_accum(struct trumpet_core *core,
						   const struct sample_batch *batch,
						   enum accum_kind kind, size_t row)
{
	return accum_find(core, batch->classes[row], batch->flows[row], kind)
		       ?: open_accum(core, batch, kind, row);
}

/* Opens an accumulator only for a row that updates it. Returns those of `rows` that have one. */
static ALWAYS_INLINE uint64_t find_accums(struct trumpet_core *core,
					  const struct sample_batch *batch,
					  struct accum_targets *targets, uint64_t rows)
{
	FOR_EACH_BIT (row, rows & ~targets->found_rows) {
		targets->accums[row] = get_accum(core, batch, targets->kind, row);
		if (UNLIKELY(!targets->accums[row]))
			rows &= ~(UINT64_C(1) << row);
	}
	targets->found_rows |= rows;
	return rows;
}

/* Only extremes and quantiles hold times in seconds. */
static ALWAYS_INLINE double scale_value(const struct accum_field *field, enum measure_kind kind,
					double value)
{
	return (kind == MEASURE_MIN || kind == MEASURE_MAX || kind == MEASURE_SAMPLES) &&
			       field->in_seconds && !field->interpreted
		       ? value / NS_PER_S
		       : value;
}

/* A full buffer closes the accumulator, so each row looks its accumulator up again. */
static ALWAYS_INLINE void update_quantiles(struct trumpet_core *core,
					   const struct sample_batch *batch, enum accum_kind kind,
					   struct accum_field field, struct op_updates updates)
{
	FOR_EACH_BIT (row, updates.rows) {
		struct accumulator *accum = get_accum(core, batch, kind, row);

		if (UNLIKELY(!accum))
			continue;

		struct sample_block *block = (struct sample_block *)&accum->cells[field.cell];

		block->values[block->count++] =
			sketch_round(scale_value(&field, MEASURE_SAMPLES, updates.values[row]));
		if (block->count == SAMPLE_BLOCK_CAPACITY)
			accum_set_position(core, batch->classes[row], batch->flows[row], kind, 0);
	}
}

/* `kind` is a constant. A shared accumulator's rows are first reduced in registers. */
static ALWAYS_INLINE void update_cells(const struct accum_targets *targets,
				       struct accum_field field, enum measure_kind kind,
				       struct op_updates updates, struct accumulator *shared)
{
	union cell reduced[2] = {};

	if (!shared) {
		FOR_EACH_BIT (row, updates.rows)
			measure_update(kind, &targets->accums[row]->cells[field.cell],
				       scale_value(&field, kind, updates.values[row]));
		return;
	}
	measure_clear(kind, reduced);
	if (kind == MEASURE_COUNT)
		reduced->number = __builtin_popcountll(updates.rows);
	else
		FOR_EACH_BIT (row, updates.rows)
			measure_update(kind, reduced, updates.values[row]);
	reduced->number = scale_value(&field, kind, reduced->number);
	measure_merge(kind, &shared->cells[field.cell], reduced);
}

static ALWAYS_INLINE void update_field(struct trumpet_core *core, const struct sample_batch *batch,
				       struct accum_targets *targets, struct accum_field field,
				       struct op_updates updates)
{
	struct accumulator *shared = NULL;

	if (!updates.rows)
		return;
	if (!targets->is_shared)
		updates.rows = find_accums(core, batch, targets, updates.rows);
	else if (!(shared = get_accum(core, batch, ACCUM_CLASS, __builtin_ctzll(updates.rows))))
		return;
	switch (updates.kind) {
	case MEASURE_COUNT:
		return update_cells(targets, field, MEASURE_COUNT, updates, shared);
	case MEASURE_SUM:
		return update_cells(targets, field, MEASURE_SUM, updates, shared);
	case MEASURE_MIN:
		return update_cells(targets, field, MEASURE_MIN, updates, shared);
	case MEASURE_MAX:
		return update_cells(targets, field, MEASURE_MAX, updates, shared);
	case MEASURE_LATEST:
		return update_cells(targets, field, MEASURE_LATEST, updates, shared);
	default:
		return update_cells(targets, field, updates.kind, updates, shared);
	}
}

static ALWAYS_INLINE struct op_updates get_updates(struct trumpet_core *core,
						   struct sample_batch *batch,
						   const struct accum_field *field, uint64_t rows,
						   double scratch[BURST_FRAMES])
{
	FOR_EACH_BIT (variable, field->all_of)
		rows &= batch->var_rows[variable];
	if (field->interpreted)
		return sample_batch_evaluate(batch, &core->burst,
					     core->plan->ops[field->op_id].measure, rows, scratch);
	return (struct op_updates){
		field->kind, rows,
		batch->values[field->kind == MEASURE_COUNT ? 0 : field->variable]};
}

/* `rows` have the same layout. `var_mask` has the variables that any row of the batch has. */
static ALWAYS_INLINE void update_accums(struct trumpet_core *core, struct sample_batch *batch,
					enum accum_kind kind, uint64_t rows, uint32_t var_mask,
					bool has_one_class)
{
	const size_t first_row = __builtin_ctzll(rows);
	const struct accum_layout *layout = &batch->classes[first_row]->layout->accums[kind];
	const bool is_ack = batch->source == FROM_ACK;
	const struct accum_field *fields = &core->classes.fields[layout->first_field];
	const struct accum_field *first =
		fields + (is_ack ? layout->groups[FIELDS_PACKET_AND_ACK] : 0);
	const struct accum_field *end =
		fields + (is_ack ? layout->field_count : layout->groups[FIELDS_ACK]);
	const struct accum_field *first_quantile = end;
	struct accum_targets targets;
	struct accumulator *accums[BURST_FRAMES];
	double scratch[BURST_FRAMES];

	if (first == end)
		return;
	targets.kind = kind;
	targets.accums = accums;
	targets.found_rows = 0;
	if (kind != ACCUM_CLASS && !is_ack &&
	    batch->classes[first_row]->flags & CLASS_COUNTS << kind) {
		targets.accums = batch->counted[kind];
		FOR_EACH_BIT (row, UNLIKELY(batch->lacks_accums) ? rows : 0)
			rows ^= (uint64_t)!targets.accums[row] << row;
		targets.found_rows = rows;
	}
	targets.is_shared = kind == ACCUM_CLASS && has_one_class;
	for (const struct accum_field *field = end; field-- > first;) {
		if (field->all_of & ~var_mask)
			continue;
		if (field->kind == MEASURE_SAMPLES)
			first_quantile = field;
		else
			update_field(core, batch, &targets, *field,
				     get_updates(core, batch, field, rows, scratch));
	}
	/* These may close an accumulator, and other cells must stay with their presence counts. */
	for (const struct accum_field *field = first_quantile; field < end; field++)
		if (field->kind == MEASURE_SAMPLES)
			update_quantiles(core, batch, kind, *field,
					 get_updates(core, batch, field, rows, scratch));
}

static CLONED void flush_batch(struct trumpet_core *core, struct sample_batch *batch)
{
	const uint32_t read_mask = core->plan->read_mask;
	const struct class_layout **layouts = batch->layouts;
	uint32_t var_mask = 0;

	/* An ACK has the headers of the segment that it times. */
	FOR_EACH_BIT (variable, VARS_HEADER)
		batch->var_rows[variable] =
			batch->source == FROM_ACK ? batch->var_rows[VAR_RTT] : batch->rows;
	if (batch->source == FROM_PACKET)
		load_headers(batch, &core->burst, read_mask);
	FOR_EACH_BIT (variable, (read_mask | VARS_HEADER) & ~VARS_PROGRESS)
		var_mask |= (uint32_t)!!batch->var_rows[variable] << variable;
	if (UNLIKELY(core->log))
		packet_log_add(core, batch);

	const struct flow_class *first_class = batch->classes[__builtin_ctzll(batch->rows)];
	const bool has_one_class =
		find_pointer_rows(batch->classes, first_class, batch->rows) == batch->rows;

	FOR_EACH_BIT (row, has_one_class ? 0 : batch->rows)
		layouts[row] = batch->classes[row]->layout;
	for (uint64_t remaining = batch->rows, rows; remaining; remaining &= ~rows) {
		const struct flow_class *class = batch->classes[__builtin_ctzll(remaining)];

		rows = has_one_class ? remaining
				     : find_pointer_rows(layouts, class->layout, remaining);
		if (class->read_mask & VARS_PROGRESS)
			load_progress(core, batch, rows);
#pragma GCC unroll 3
		for (enum accum_kind kind = 0; kind < ACCUM_KINDS; kind++)
			update_accums(core, batch, kind, rows, var_mask | VARS_PROGRESS,
				      has_one_class);
	}
	batch->rows = batch->key_rows = batch->cached_mask = 0;
#pragma GCC unroll 32
	for (size_t variable = 0; variable < VARIABLE_COUNT; variable++)
		batch->var_rows[variable] = 0;
}

void core_flush_samples(struct trumpet_core *core)
{
	if (core->packets.rows)
		flush_batch(core, &core->packets);
	if (core->acks.rows)
		flush_batch(core, &core->acks);
}

CLONED void core_flush_flow_samples(struct trumpet_core *core, const struct flow *flow)
{
	if ((core->packets.rows &&
	     find_pointer_rows(core->packets.flows, flow, core->packets.rows)) ||
	    (core->acks.rows && find_pointer_rows(core->acks.flows, flow, core->acks.rows)))
		core_flush_samples(core);
}
