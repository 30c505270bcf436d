/*
 * Saves and restores an evaluator's state: a digest of the history's layout, the next window's
 * number, and then each level's groups with their history cells.
 */
#include <sodium.h>

#include "aggregate/evaluator_state.h"
#include "aggregate/key_wire.h"

void row_table_save(const struct row_table *rows,
		    bool (*is_saved)(const struct row *row, const void *user), const void *user,
		    struct buffer *out)
{
	const size_t cell_count = row_table_count_cells(rows);

	for (uint32_t i = 0; i < rows->count; i++) {
		const struct row *row = row_table_at(rows, i);

		if (is_saved && !is_saved(row, user))
			continue;
		wire_put_varint(out, true);
		wire_put_group_key(out, &row->key, rows->extended_fields);
		for (size_t cell = 0; cell < cell_count; cell++)
			wire_put_double(out, row->cells[cell].number);
	}
	wire_put_varint(out, false);
}

void row_table_restore(struct row_table *rows, struct wire_reader *in)
{
	const size_t cell_count = row_table_count_cells(rows);

	while (wire_get_varint(in)) {
		struct group_key storage;
		const struct flow_key *key =
			wire_get_group_key(in, rows->extended_fields, &storage);
		struct row *row = row_table_upsert(rows, key, row_table_hash(rows, key));

		if (!row)
			return wire_fail(in);
		for (size_t cell = 0; cell < cell_count; cell++)
			row->cells[cell].number = wire_get_double(in);
	}
}

static void hash_number(crypto_generichash_state *state, uint64_t number)
{
	crypto_generichash_update(state, (const uint8_t *)&number, sizeof(number));
}

static void hash_text(crypto_generichash_state *state, const char *text)
{
	crypto_generichash_update(state, (const uint8_t *)text, strlen(text) + 1);
}

static void hash_keys(crypto_generichash_state *state, const struct key_set *keys)
{
	crypto_generichash_update(state, (const uint8_t *)keys,
				  offsetof(struct key_set, hide_zero_tags));
}

/* Unlike expr->hash, this is the same in every process. */
static void hash_expr(crypto_generichash_state *state, const struct expr *expr)
{
	hash_number(state, expr ? expr->kind + 1 : 0);
	if (!expr)
		return;
	hash_number(state, expr->function); /* or the variable or field, which share its union */
	crypto_generichash_update(state, (const uint8_t *)&expr->number, sizeof(expr->number));
	if (expr->kind == EXPR_SUBGROUPS || expr->kind == EXPR_DISTINCT)
		hash_keys(state, &expr->keys);
	for (enum family family = 0; expr->kind == EXPR_IN && family < FAMILIES; family++) {
		hash_number(state, expr->set->count[family]);
		for (uint32_t i = 0; i < expr->set->count[family]; i++)
			crypto_generichash_update(state,
						  (const uint8_t *)&expr->set->ranges[family][i],
						  sizeof(struct value_range));
	}
	if (expr->kind == EXPR_MATCH)
		hash_text(state, expr->patterns->subject);
	for (uint32_t i = 0; expr->kind == EXPR_MATCH && i < expr->patterns->count; i++)
		hash_text(state, expr->patterns->items[i]);
	hash_expr(state, expr->left);
	hash_expr(state, expr->right);
}

/* Equal for events that keep the same values for the same groups, whatever their thresholds. */
static const uint8_t *get_layout_digest(struct eval_context *context)
{
	const struct event_def *event = context->program.event;
	crypto_generichash_state state;

	if (context->has_layout_digest)
		return context->layout_digest;
	crypto_generichash_init(&state, NULL, 0, LAYOUT_DIGEST_BYTES);
	hash_number(&state, event->every_ns);
	hash_number(&state, event->side);
	hash_expr(&state, event->filter);
	hash_expr(&state, event->guard);
	for (size_t i = 0; event->local_keys && i < LOCAL_KEY_COUNT; i++)
		hash_number(&state, event->local_keys[i].parameter);
	for (size_t i = 0; i < context->program.levels.count; i++) {
		const struct group_level *level = context->levels[i].level;

		if (!level->history.count)
			continue;
		hash_number(&state, level->history.count);
		hash_keys(&state, &level->keys);
		for (size_t j = 0; j < level->insns.count; j++) {
			if (level->insns.items[j].kind < INSN_STATE)
				continue;
			hash_number(&state, level->insns.items[j].lag);
			hash_expr(&state, level->insns.items[j].expr);
		}
	}
	crypto_generichash_final(&state, context->layout_digest, LAYOUT_DIGEST_BYTES);
	context->has_layout_digest = true;
	return context->layout_digest;
}

void evaluator_save(struct evaluator *evaluator, struct buffer *out)
{
	struct eval_context *context = evaluator->context;

	wire_put_varint(out, evaluator->after_partial);
	wire_put_varint(out, context != NULL);
	if (!context)
		return;
	wire_put_block(out, get_layout_digest(context), LAYOUT_DIGEST_BYTES);
	wire_put_varint(out, evaluator->next_window);
	for (size_t i = 0; i < context->program.levels.count; i++)
		if (context->levels[i].level->history.count)
			row_table_save(&context->levels[i].group_state.groups,
				       group_state_is_retained, &context->levels[i].group_state,
				       out);
}

/* Returns false, with no group restored, unless all of the state fits the event. */
static bool restore_context(struct evaluator *evaluator, struct wire_reader *saved)
{
	const struct wire_reader digest = wire_get_block(saved);

	if (wire_remaining(&digest) != LAYOUT_DIGEST_BYTES || !evaluator_ensure_context(evaluator))
		return false;

	struct eval_context *context = evaluator->context;

	if (memcmp(digest.next, get_layout_digest(context), LAYOUT_DIGEST_BYTES) != 0)
		return false;
	evaluator->next_window = wire_get_varint(saved);
	for (size_t i = 0; i < context->program.levels.count; i++)
		if (context->levels[i].level->history.count)
			row_table_restore(&context->levels[i].group_state.groups, saved);
	for (size_t i = 0; saved->failed && i < context->program.levels.count; i++)
		row_table_clear(&context->levels[i].group_state.groups);
	return !saved->failed;
}

void evaluator_restore(struct evaluator *evaluator, struct wire_reader saved, uint64_t resume_ns,
		       bool is_current)
{
	const uint64_t first_window = resume_ns / evaluator->schema->event->every_ns;

	evaluator->after_partial = wire_get_varint(&saved);
	if (wire_get_varint(&saved) ? !restore_context(evaluator, &saved) : saved.failed)
		is_current = false;
	if (!is_current)
		evaluator->after_partial = evaluator->next_window = first_window;
	for (size_t i = 0; evaluator->context && i < evaluator->context->program.levels.count;
	     i++) {
		struct group_state *state = &evaluator->context->levels[i].group_state;

		group_state_resume(state, evaluator->next_window, is_current);
		evaluator->has_pending_state |= state->kept_next.count > 0;
	}
}

void evaluator_inherit(struct evaluator *evaluator, struct evaluator *replaced, uint64_t resume_ns)
{
	SCOPED_BUFFER saved = {0};

	if (!evaluator->schema->has_history || !replaced->schema->has_history)
		return;
	evaluator_save(replaced, &saved);
	if (!saved.failed)
		evaluator_restore(evaluator, wire_reader_init(saved.bytes.items, saved.bytes.count),
				  resume_ns, false);
}
