#include "aggregate/group_state.h"

constexpr uint64_t FLOW_STATE_TIMEOUT_NS = 120 * NS_PER_S;

void group_state_init(struct group_state *state, const struct eval_program *program,
		      const struct group_level *level, size_t memory_limit)
{
	const uint64_t interval_ns = program->event->every_ns;
	const uint64_t idle_windows =
		level->has_flow_state ? (FLOW_STATE_TIMEOUT_NS + interval_ns - 1) / interval_ns : 0;

	*state = (struct group_state){
		.level = level,
		.prev_depth = program->prev_depth,
		.lifetime = (double)max_u64(level->keep_windows + max_u64(program->prev_depth, 1),
					    idle_windows),
	};
	if (!level->keys.fields)
		state->lifetime = 0x1p60;
	row_table_init_raw(&state->groups, level->history.items, level->history.count,
			   memory_limit);
	row_table_set_fields(&state->groups, level->keys.fields);
}

void group_state_free(struct group_state *state)
{
	row_table_free(&state->groups);
	VECTOR_FREE(&state->kept_next);
	VECTOR_FREE(&state->kept_now);
}

static inline double get_idle_windows(const struct group_state *state, const union cell *cells)
{
	return state->now - cells[HISTORY_LAST_PACKET].number;
}

bool group_state_is_retained(const struct row *row, const void *state)
{
	return get_idle_windows(state, row->cells) <= ((const struct group_state *)state)->lifetime;
}

void group_state_resume(struct group_state *state, uint64_t next, bool is_current)
{
	const struct group_level *level = state->level;

	state->now = (double)next - 1;
	for (uint32_t i = 0; i < state->groups.count; i++) {
		union cell *cells = row_table_at(&state->groups, i)->cells;

		for (size_t insn = 0; !is_current && insn < level->insns.count; insn++)
			if (level->insns.items[insn].kind == INSN_STATE)
				cells[level->insns.items[insn].history_cell].number = NAN;
		if (get_idle_windows(state, cells) < (double)level->keep_windows)
			(void)VECTOR_PUSH(&state->kept_next, i);
	}
}

static void sweep_expired(struct group_state *state, bool near_limit)
{
	struct row_table *groups = &state->groups;
	uint32_t expired_count = 0;

	state->work_since_sweep = 0;
	for (uint32_t i = 0; i < groups->count; i++)
		expired_count += !group_state_is_retained(row_table_at(groups, i), state);
	if (expired_count <= (near_limit ? 0 : groups->count / 2))
		return;
	row_table_retain(groups, group_state_is_retained, state);
	/* These groups were all in the list before, so it has the capacity. */
	const size_t capacity = state->kept_now.count;
	state->kept_now.count = 0;
	for (uint32_t i = 0; i < groups->count && state->kept_now.count < capacity; i++)
		if (get_idle_windows(state, row_table_at(groups, i)->cells) <=
		    (double)state->level->keep_windows)
			state->kept_now.items[state->kept_now.count++] = i;
}

static bool is_near_limit(const struct group_state *state, const struct row_table *groups)
{
	return (uint64_t)state->groups.count + groups->count > row_table_max_rows(&state->groups);
}

void group_state_begin_window(struct group_state *state, uint64_t now,
			      const struct row_table *groups)
{
	const index_list recycled = state->kept_now;
	const bool near_limit = is_near_limit(state, groups);

	state->now = (double)now;
	state->groups.overflowed = false;
	state->kept_now = state->kept_next;
	state->kept_next = recycled;
	state->kept_next.count = 0;

	/* Sweeps are rare enough to add only a constant factor to the windows' work. */
	state->work_since_sweep += groups->count + ROW_BATCH;
	if (state->work_since_sweep >
	    (near_limit ? state->groups.count / 8 : 4 * (size_t)state->groups.count))
		sweep_expired(state, near_limit);

	/* Whether the window is partial must be known before its first group is evaluated. */
	if (is_near_limit(state, groups))
		for (uint32_t i = 0; i < groups->count && !state->groups.overflowed; i++) {
			const struct flow_key *key = &row_table_at(groups, i)->key;

			row_table_upsert(&state->groups, key, row_table_hash(&state->groups, key));
		}
}

/* Advances a group's history through `skipped` windows in which it was not evaluated. */
static void skip_windows(const struct group_state *state, union cell *cells, double skipped)
{
	const struct group_level *level = state->level;
	const struct instruction *insns = level->insns.items;
	const bool expired = get_idle_windows(state, cells) > (double)level->keep_windows + 1;

	for (uint32_t round = 0; !round || (round < state->prev_depth && round < skipped); round++)
		for (size_t i = level->insns.count; i-- > 0;) {
			const struct instruction *insn = &insns[i];

			if (insn->kind == INSN_EWMA && expired)
				cells[insn->history_cell].number = NAN;
			if (insn->kind != INSN_PREV)
				continue;
			const struct instruction *input = &insns[insn->left];
			const bool is_stateful =
				input->kind == INSN_PREV || input->kind == INSN_STATE;
			cells[insn->history_cell].number =
				is_stateful ? cells[input->history_cell].number : insn->number;
		}
}

static inline void reset_history(const struct group_state *state, union cell *cells)
{
	for (size_t i = 0; i < state->level->history.count; i++)
		cells[i] = state->level->history.items[i];
}

static inline union cell *visit_group(struct group_state *state, uint32_t index, bool has_packets)
{
	union cell *cells = row_table_at(&state->groups, index)->cells;
	const double skipped = state->now - 1 - cells[HISTORY_LAST_RUN].number;

	if (get_idle_windows(state, cells) > state->lifetime)
		reset_history(state, cells);
	else if (skipped > 0 && state->level->keys.fields)
		skip_windows(state, cells, skipped);
	cells[HISTORY_LAST_RUN].number = state->now;
	if (has_packets)
		cells[HISTORY_LAST_PACKET].number = state->now;
	if (get_idle_windows(state, cells) < (double)state->level->keep_windows &&
	    !VECTOR_PUSH(&state->kept_next, index))
		state->groups.overflowed = true;
	return cells;
}

void group_state_attach(struct group_state *state, struct eval_batch *batch, uint32_t active_count)
{
	uint32_t indexes[ROW_BATCH];

	row_table_upsert_batch(
		&state->groups, &state->level->keys, state->level->masks,
		(struct key_batch){batch->keys, batch->count, state->level->keys.fields}, indexes);
	for (uint32_t i = 0; i < batch->count; i++)
		batch->history[i] = indexes[i] == NO_ROW
					    ? NULL
					    : visit_group(state, indexes[i], i < active_count);
}

bool group_state_next_absent(struct group_state *state, size_t *cursor, struct eval_batch *batch)
{
	enum { PREFETCH_GROUPS = 32 };
	const index_list *list = &state->kept_now;
	/* If most groups are kept, a sequential scan of all is faster. */
	const bool scans_all = list->count > state->groups.count / 2;
	const size_t end = scans_all ? state->groups.count : list->count;
	const double now = state->now, keep_windows = (double)state->level->keep_windows;
	uint32_t absent[ROW_BATCH + 1] = {0}, count = 0;
	size_t position = *cursor;

	for (; position < end && count < batch->width; position++) {
		const union cell *cells =
			row_table_at(&state->groups,
				     absent[count] = scans_all ? position : list->items[position])
				->cells;

		if (position + PREFETCH_GROUPS < end)
			prefetch(row_table_at(&state->groups,
					      scans_all ? position + PREFETCH_GROUPS
							: list->items[position + PREFETCH_GROUPS])
					 ->cells);
		count += (cells[HISTORY_LAST_RUN].number < now) &
			 (get_idle_windows(state, cells) <= keep_windows);
	}
	for (uint32_t i = 0; i < count; i++) {
		batch->keys[i] = &row_table_at(&state->groups, absent[i])->key;
		batch->cells[i] = state->level->initial_cells.items;
		batch->history[i] = visit_group(state, absent[i], false);
	}
	*cursor = position;
	batch->count = count;
	return batch->count;
}
