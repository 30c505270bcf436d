#include "aggregate/evaluator.h"

#include "aggregate/bound_filter.h"
#include "aggregate/evaluator_state.h"
#include "language/evaluate.h"

/* Working memory is freed after this many consecutive windows with far fewer rows than the peak. */
enum { SHRINK_AFTER_WINDOWS = 64, UNDERUSED_RATIO = 8 };

static const struct flow_key no_key;
static const struct row_table no_rows;

static void free_context(struct eval_context *context)
{
	if (!context)
		return;
	for (size_t i = 0; i < context->program.levels.count; i++) {
		row_table_free(&context->levels[i].groups);
		VECTOR_FREE(&context->levels[i].row_groups);
		group_state_free(&context->levels[i].group_state);
	}
	program_free(&context->program);
	firings_free(&context->firings);
	VECTOR_FREE(&context->values);
	VECTOR_FREE(&context->screened);
	VECTOR_FREE(&context->entropy_terms);
	free(context);
}

static struct eval_context *create_context(const struct event_def *event, size_t memory_limit)
{
	struct eval_program program;
	const bool is_compiled = program_compile(&program, event);
	const size_t count = program.levels.count;
	struct eval_context *context =
		is_compiled ? calloc(1, sizeof(*context) + count * (sizeof(struct level_state) +
								    sizeof(double)))
			    : NULL;

	if (!context) {
		program_free(&program);
		return NULL;
	}
	context->program = program;
	context->firings.event = event;
	context->span.end_ns = event->every_ns;
	context->firings.extension_words = group_key_count_words(event->per.fields);
	context->overall = (double *)(context->levels + count);
	for (size_t i = 0; i < count; i++) {
		const struct group_level *level = program.levels.items[i];
		struct level_state *state = &context->levels[i];

		state->level = level;
		row_table_init_raw(&state->groups, level->initial_cells.items,
				   level->initial_cells.count, memory_limit);
		row_table_set_fields(&state->groups, level->keys.fields);
		group_state_init(&state->group_state, &program, level, memory_limit);
	}
	return context;
}

bool evaluator_ensure_context(struct evaluator *evaluator)
{
	return evaluator->context || (evaluator->context = create_context(evaluator->schema->event,
									  evaluator->memory_limit));
}

/* Gaps */

static bool has_gaps(const struct eval_context *context)
{
	return context->gaps || context->lacks_packets || context->unknown_lags;
}

static void mark_overflowed(struct eval_context *context)
{
	context->lacks_packets = context->has_overflowed = true;
}

static bool is_stateless(const struct eval_context *context)
{
	return context->gaps && context->gaps->is_stateless;
}

static struct group_gaps find_group_gaps(const struct eval_context *context,
					 const struct key_set *keys, const struct flow_key *key)
{
	const struct window_gaps *gaps = context->gaps;
	struct group_gaps found = {context->unknown_lags,
				   context->lacks_packets ? GROUP_LACKS_PACKETS : 0};

	for (uint64_t lags = gaps ? gaps->lag_mask : 0; lags; lags &= lags - 1) {
		const uint32_t lag = __builtin_ctzll(lags);
		const uint8_t flags = gaps->classify(gaps->user, lag, keys, key);

		if (!lag)
			found.flags |= flags;
		else if (flags)
			found.unknown_lags |= get_lag_bit(lag);
	}
	return found;
}

static enum completeness get_completeness(const struct eval_context *context,
					  const struct eval_batch *batch, uint32_t index)
{
	const uint8_t flags = batch->has_gaps
				      ? batch->gaps[index].flags
				      : find_group_gaps(context, &context->program.groups->keys,
							batch->keys[index])
						.flags;

	if (!flags)
		return context->overall_gaps.flags ? COMPLETE_GROUP : COMPLETE;
	return flags & GROUP_LACKS_PACKETS || batch->is_absent ? INCOMPLETE : SAMPLED;
}

/* Groups */

/* Finds or inserts the level's group for each of `keys`, which may have more fields. */
static void find_groups(struct level_state *state, struct key_batch keys, uint32_t *indexes)
{
	if (!state->level->keys.fields && state->groups.count)
		memset(indexes, 0, keys.count * sizeof(*indexes));
	else
		row_table_upsert_batch(&state->groups, &state->level->keys, state->level->masks,
				       keys, indexes);
}

/* Merges the window's rows into the level's groups. */
static void roll_up_rows(struct eval_context *context, struct level_state *state)
{
	const struct group_level *level = state->level;
	const struct row_table *rows = context->rows;

	row_table_clear(&state->groups);
	state->row_groups.count = 0;
	if (level->has_children && VECTOR_RESERVE(&state->row_groups, rows->count))
		state->row_groups.count = rows->count;
	for (uint32_t first = 0; first < rows->count; first += ROW_BATCH) {
		const uint32_t count = min_u64(ROW_BATCH, rows->count - first);
		const struct flow_key *keys[ROW_BATCH];
		uint32_t scratch[ROW_BATCH];
		uint32_t *indexes =
			state->row_groups.count ? state->row_groups.items + first : scratch;

		for (uint32_t i = 0; i < count; i++)
			keys[i] = &row_table_at(rows, first + i)->key;
		find_groups(state, (struct key_batch){keys, count, rows->extended_fields}, indexes);
		for (size_t m = 0; m < level->measures.count; m++) {
			const struct measure measure =
				context->program.measures.items[level->measures.items[m]];

			for (uint32_t i = 0; i < count; i++)
				if (indexes[i] != NO_ROW)
					row_table_merge_measure(
						&state->groups, &measure,
						row_table_at(&state->groups, indexes[i])->cells,
						row_table_at(rows, first + i)->cells);
		}
	}
}

static void apply_fold(struct eval_context *context, struct level_state *parent,
		       const struct subgroup_fold *fold, const struct eval_batch *batch,
		       const uint32_t *indexes)
{
	const struct statistic *statistic = &parent->level->insns.items[fold->target].statistic;
	const double *values = eval_batch_values(batch, fold->source);

	for (uint32_t i = 0; i < batch->count; i++) {
		const double value = values[i];

		if (indexes[i] == NO_ROW || isnan(value))
			continue;
		union cell *cells = row_table_at(&parent->groups, indexes[i])->cells;
		if (statistic->function == FN_COUNT) {
			cells[statistic->value].number += !fold->only_true || value != 0;
		} else if (statistic->function != FN_ENTROPY) {
			statistic_add(statistic, &parent->groups, cells, value);
		} else if (value > 0) {
			if (VECTOR_PUSH(&context->entropy_terms,
					(struct entropy_term){statistic, indexes[i], value}))
				statistic_add(statistic, &parent->groups, cells, value);
			else
				mark_overflowed(context);
		}
	}
}

/* `first_row` is the window's row for the batch's first group, or NO_ROW. */
static void fold_batch(struct eval_context *context, const struct group_level *level,
		       const struct eval_batch *batch, uint32_t first_row)
{
	struct level_state *parent = &context->levels[level->parent->index];
	uint32_t found[ROW_BATCH];
	const uint32_t *indexes = found;

	if (first_row < parent->row_groups.count)
		indexes = parent->row_groups.items + first_row;
	else
		find_groups(parent,
			    (struct key_batch){batch->keys, batch->count, level->keys.fields},
			    found);
	/* A kept subgroup that only missing hosts could count is unknown, not empty. */
	for (uint32_t i = 0; batch->is_absent && batch->has_gaps && i < batch->count; i++)
		if (batch->gaps[i].flags & GROUP_LACKS_ALL_HOSTS)
			found[i] = NO_ROW;
	for (size_t i = 0; i < level->folds.count; i++)
		apply_fold(context, parent, &level->folds.items[i], batch, indexes);
}

static void evaluate_batch(struct eval_context *context, struct eval_batch *batch)
{
	const struct eval_program *program = &context->program;
	const struct group_level *level = program->groups;
	const double *conditions = eval_batch_values(batch, program->when[COMPLETE]);
	const bool checks_gaps = has_gaps(context) && program->event->when;
	const double *ranks = eval_batch_values(batch, program->rank);
	const bool all_fire = !program->event->when && !program->event->top;
	const uint32_t eager_insns = all_fire ? level->insns.count : program->condition_insns;

	instructions_run(level, 0, eager_insns, batch, 0, batch->count);
	for (uint32_t i = 0; i < batch->count; i++) {
		if (!value_is_true(conditions[i]) ||
		    (checks_gaps &&
		     !value_is_true(eval_batch_values(
			     batch, program->when[get_completeness(context, batch, i)])[i])))
			continue;
		double *values = firings_add(&context->firings, batch->keys[i], ranks[i]);
		if (!values)
			continue;
		instructions_run(level, eager_insns, level->insns.count, batch, i, i + 1);
		for (size_t v = 0; v < program->values.count; v++)
			values[v] = eval_batch_values(batch, program->values.items[v])[i];
	}
}

/* Whether each value that the next window reads through `prev` is that of an empty group. */
static bool has_empty_history(const struct group_level *level, const struct eval_batch *batch,
			      uint32_t index)
{
	VECTOR_FOR_EACH (insn, &level->insns) {
		if (insn->kind != INSN_PREV)
			continue;

		const double value = eval_batch_values(batch, insn->left)[index];

		if (isnan(value) ? !isnan(insn->number) : value != insn->number)
			return false;
	}
	return true;
}

/* An undefined `prev` stands for any value: a condition that is still false is false for all. */
static void screen_batch(struct eval_context *context, struct eval_batch *batch)
{
	const struct eval_program *program = &context->program;
	const double *conditions = eval_batch_values(batch, program->when[COMPLETE]);

	if (!VECTOR_RESERVE(&context->screened, context->screened.count + batch->count))
		return mark_overflowed(context);

	struct screened_group *groups = context->screened.items + context->screened.count;

	context->screened.count += batch->count;
	instructions_run(program->groups, 0, program->condition_insns, batch, 0, batch->count);
	for (uint32_t i = 0; i < batch->count; i++) {
		groups[i] = (struct screened_group){
			batch->keys[i], 0,
			program->prev_depth ? conditions[i] != 0 : value_is_true(conditions[i]),
			program->prev_depth && !has_empty_history(program->groups, batch, i)};
		/* fmax ignores NaN, which an undefined value and 0 / 0 give. */
		VECTOR_FOR_EACH (gate, &program->gates)
			groups[i].load =
				fmax(groups[i].load,
				     eval_batch_values(batch, gate->insn)[i] / gate->bound);
	}
	if (!program->prev_depth || !program->needs_previous_rows)
		return;
	instructions_shift_window(program->groups, program->condition_insns, batch, false);
	for (uint32_t i = 0; i < batch->count; i++)
		groups[i].affects_next &= conditions[i] != 0;
}

static void run_batch(struct eval_context *context, const struct group_level *level,
		      struct eval_batch *batch, uint32_t first_row)
{
	/* Without history, only the groups whose condition holds need to be classified. */
	batch->has_gaps =
		has_gaps(context) && (level->history.count || context->program.prev_depth);
	for (uint32_t i = 0; batch->has_gaps && i < batch->count; i++)
		batch->gaps[i] = find_group_gaps(context, &level->keys, batch->keys[i]);
	if (level == context->program.groups)
		return (context->is_screening ? screen_batch : evaluate_batch)(context, batch);
	instructions_run(level, 0, level->insns.count, batch, 0, batch->count);
	if (level->parent)
		fold_batch(context, level, batch, first_row);
	else
		context->overall[level->index] = *eval_batch_values(batch, level->result);
}

/* Groups from index `active_count` on have no packets, and exist only for kept subgroups. */
static void run_groups(struct eval_context *context, struct level_state *state,
		       const struct row_table *groups, uint32_t active_count,
		       struct eval_batch *batch)
{
	const struct group_level *level = state->level;
	const struct row_schema *filter_schema =
		context->program.thresholds.count && !context->is_screening ? groups->schema : NULL;

	for (uint32_t next = 0; next < groups->count;) {
		const uint32_t first = next;
		uint32_t count = 0;

		for (; next < groups->count && count < batch->width; next++) {
			const struct row *row = row_table_at(groups, next);

			prefetch((const char *)row + (size_t)ROW_BATCH * groups->row_size);
			batch->keys[count] = &row->key;
			batch->cells[count] = row->cells;
			count += !filter_schema || row_schema_may_fire(filter_schema, row->cells);
		}
		batch->count = count;
		if (is_stateless(context))
			memset(batch->history, 0, sizeof(batch->history));
		else if (level->history.count)
			group_state_attach(&state->group_state, batch,
					   active_count - min_u64(first, active_count));
		run_batch(context, level, batch, level->uses_window_rows ? first : NO_ROW);
	}
}

static void run_absent_groups(struct eval_context *context, struct level_state *state,
			      const struct row_table *groups, struct eval_batch *batch)
{
	const struct group_level *level = state->level;

	batch->is_absent = true;
	if (!level->keys.fields && !groups->count) {
		batch->count = 1;
		batch->keys[0] = &no_key;
		batch->cells[0] = level->initial_cells.items;
		if (level->history.count)
			group_state_attach(&state->group_state, batch, 1);
		run_batch(context, level, batch, NO_ROW);
	}
	for (size_t cursor = 0;
	     level->keep_windows && group_state_next_absent(&state->group_state, &cursor, batch);) {
		context->state_changed = true;
		run_batch(context, level, batch, NO_ROW);
	}
}

static void run_level(struct eval_context *context, struct level_state *state);

static void run_children(struct eval_context *context, struct level_state *state)
{
	const size_t first_term = context->entropy_terms.count;

	for (size_t i = state->level->index + 1; i < context->program.levels.count; i++)
		if (context->levels[i].level->parent == state->level)
			run_level(context, &context->levels[i]);
	for (size_t i = first_term; i < context->entropy_terms.count; i++) {
		const struct entropy_term *term = &context->entropy_terms.items[i];

		statistic_add_entropy_term(term->statistic,
					   row_table_at(&state->groups, term->group)->cells,
					   term->value);
	}
	context->entropy_terms.count = first_term;
}

static void run_level(struct eval_context *context, struct level_state *state)
{
	const struct group_level *level = state->level;
	const struct row_table *groups = level->uses_window_rows ? context->rows : &state->groups;
	struct eval_batch batch;

	if (!level->uses_window_rows)
		roll_up_rows(context, state);
	const uint32_t active_count = level->keys.fields ? groups->count : 1;
	if (level->has_children)
		run_children(context, state);
	if (level->history.count && !is_stateless(context))
		group_state_begin_window(&state->group_state, context->window_number, groups);
	if (groups->overflowed || state->group_state.groups.overflowed)
		mark_overflowed(context);

	batch.width = min_u64(ROW_BATCH, groups->count + state->group_state.kept_now.count + 1);
	if (!VECTOR_RESERVE(&context->values, level->insns.count * batch.width))
		return mark_overflowed(context);
	batch.values = context->values.items;
	batch.overall = context->overall;
	batch.start_ns = level->slice_ns ? 0 : context->span.start_ns;
	batch.every_ns = level->slice_ns ?: context->span.end_ns - context->span.start_ns;
	batch.overall_gaps = context->overall_gaps;
	batch.changed = batch.is_absent = false;
	run_groups(context, state, groups, active_count, &batch);
	if (!is_stateless(context))
		run_absent_groups(context, state, groups, &batch);
	if (state->group_state.groups.overflowed)
		mark_overflowed(context);
	context->state_changed |= batch.changed;
}

static void shrink_if_underused(struct eval_context *context, uint32_t row_count)
{
	context->peak_rows = max_u64(context->peak_rows, row_count);
	context->underused_windows = row_count + ROW_BATCH < context->peak_rows / UNDERUSED_RATIO
					     ? context->underused_windows + 1
					     : 0;
	if (context->underused_windows < SHRINK_AFTER_WINDOWS)
		return;
	context->peak_rows = 0;
	firings_free(&context->firings);
	VECTOR_FREE(&context->screened);
	VECTOR_FREE(&context->entropy_terms);
	for (size_t i = 0; i < context->program.levels.count; i++)
		VECTOR_FREE(&context->levels[i].row_groups);
}

/* Evaluates one window. The caller advances `evaluator->next_window`. */
static struct window_outcome run_window(struct evaluator *evaluator, uint64_t number,
					const struct window *window, const struct window_gaps *gaps,
					const struct firing_sink *sink)
{
	struct eval_context *context = evaluator->context;
	const struct eval_program *program = &context->program;
	const struct row_table *rows = window->rows ?: &no_rows;
	const uint64_t known_window_count = sub_saturate_u64(number, evaluator->after_partial);
	struct row_table filtered;

	context->rows = bound_filter_copy_rows(rows, &filtered);
	context->window_number = number;
	if (program->event->spans_capture)
		context->span = sink->capture;
	context->gaps = gaps;
	context->has_overflowed = rows->overflowed;
	context->lacks_packets = window->partial || rows->overflowed;
	context->unknown_lags = evaluator->after_partial && known_window_count < program->prev_depth
					? -get_lag_bit(known_window_count + 1)
					: 0;
	context->overall_gaps = program->roots.count > 1
					? find_group_gaps(context, &(struct key_set){0}, &no_key)
					: (struct group_gaps){0};
	context->state_changed = rows->count;
	context->firings.sink = sink;
	for (size_t i = 0; i < program->roots.count; i++)
		run_level(context, &context->levels[program->roots.items[i]->index]);

	const struct window_outcome outcome = {
		context->lacks_packets || context->unknown_lags || context->firings.out_of_memory,
		context->has_overflowed || context->firings.out_of_memory};

	context->has_fired = context->firings.order.count;
	firings_deliver(&context->firings, number * program->event->every_ns, outcome.is_partial);
	shrink_if_underused(context, rows->count);
	free(filtered.bytes);
	return outcome;
}

static struct window_outcome run_next_window(struct evaluator *evaluator,
					     const struct window *window,
					     const struct window_gaps *gaps,
					     const struct firing_sink *sink)
{
	const struct window_outcome outcome =
		run_window(evaluator, evaluator->next_window++, window, gaps, sink);
	const struct eval_context *context = evaluator->context;
	const struct eval_program *program = &context->program;

	if (context->lacks_packets)
		evaluator->after_partial = evaluator->next_window;
	evaluator->has_pending_state = program->tests_empty_window &&
				       (context->state_changed || outcome.is_partial || gaps);
	for (size_t i = 0; i < program->levels.count; i++)
		evaluator->has_pending_state |= context->levels[i].group_state.kept_next.count > 0;
	evaluator->empty_window_may_fire = program->tests_empty_window && context->has_fired;
	return outcome;
}

static void ignore_firing(void *, const struct event_def *, const struct flow_key *,
			  struct trumpet_firing *)
{
}

struct window_outcome evaluator_run(struct evaluator *evaluator, const struct window *window,
				    const struct window_gaps *gaps, const struct firing_sink *sink)
{
	const struct event_def *event = evaluator->schema->event;
	const struct row_table *rows = window->rows ? window->rows : &no_rows;
	const uint64_t number = window->start_ns / event->every_ns;

	/* Most events are a single threshold, and fire too rarely to justify a context. */
	if (evaluator->schema->is_threshold_only) {
		const bool partial = window->partial || rows->overflowed;
		const union cell *cells = rows->count ? row_table_at(rows, 0)->cells
						      : evaluator->schema->initial_cells;

		if (row_schema_may_fire(evaluator->schema, cells))
			firing_deliver(event, &no_key,
				       &cells[evaluator->schema->thresholds->cell].number,
				       window->start_ns, partial, sink);
		return (struct window_outcome){partial, rows->overflowed};
	}
	/* An outage must not allocate a context for each idle event. */
	if (!evaluator->context && !rows->count && !evaluator->has_pending_state) {
		if (window->partial)
			evaluator->after_partial = window->end_ns / event->every_ns;
		return (struct window_outcome){window->partial, false};
	}
	if (!evaluator_ensure_context(evaluator))
		return (struct window_outcome){true, true};
	if (gaps && gaps->is_stateless)
		return run_window(evaluator, number, window, gaps, sink);
	while (evaluator->has_pending_state && evaluator->next_window &&
	       evaluator->next_window < number)
		run_next_window(evaluator, &(struct window){0}, NULL,
				&(struct firing_sink){.on_firing = ignore_firing});
	evaluator->next_window = number;

	const struct window_outcome outcome = run_next_window(evaluator, window, gaps, sink);

	/* Of an empty span of windows, only the first is evaluated. */
	if (window->partial && window->end_ns - window->start_ns > event->every_ns) {
		evaluator->next_window = window->end_ns / event->every_ns;
		evaluator->after_partial = evaluator->next_window;
	}
	return outcome;
}

bool evaluator_screen(struct evaluator *evaluator, const struct row_table *rows,
		      struct screening *screening)
{
	static const struct window_gaps stateless = {.is_stateless = true};
	const struct row_schema *schema = evaluator->schema;
	struct row_table counted_rows = *rows;

	if (schema->is_threshold_only && rows->count) {
		const struct threshold *threshold = schema->thresholds;
		const double value = row_table_at(rows, 0)->cells[threshold->cell].number;
		const double load = threshold->kind != MEASURE_MAX
					    ? fmax(value / threshold->bound, 0)
				    : threshold_is_passed(threshold, value) ? INFINITY
									    : 0;

		evaluator->screened = (struct screened_group){&no_key, .load = load};
		*screening = (struct screening){&evaluator->screened, .group_count = 1};
		return true;
	}
	if (!evaluator_ensure_context(evaluator))
		return false;

	struct eval_context *context = evaluator->context;
	struct level_state *state = &context->levels[context->program.groups->index];

	shrink_if_underused(context, rows->count);
	counted_rows.overflowed = context->has_overflowed = context->lacks_packets = false;
	context->rows = &counted_rows;
	context->gaps = &stateless;
	context->is_screening = true;
	context->screened.count = 0;
	run_level(context, state);
	context->rows = NULL;
	*screening = (struct screening){context->screened.items, context->screened.count,
					state->row_groups.items};
	return !context->has_overflowed &&
	       (state->level->uses_window_rows || state->row_groups.count == rows->count);
}

bool evaluator_needs_empty_window(const struct evaluator *evaluator)
{
	return evaluator->has_pending_state || evaluator->empty_window_may_fire;
}

struct evaluator *evaluator_new(const struct row_schema *schema, size_t memory_limit)
{
	struct evaluator *evaluator = malloc(sizeof(*evaluator));

	if (evaluator)
		*evaluator = (struct evaluator){
			.schema = schema,
			.memory_limit = memory_limit,
			.has_pending_state = schema->tests_empty_window,
		};
	return evaluator;
}

void evaluator_free(struct evaluator *evaluator)
{
	if (evaluator)
		free_context(evaluator->context);
	free(evaluator);
}
