#include "controller/address_bound.h"

#include "language/sets.h"
#include "util/vector.h"

typedef VECTOR(const struct value_set *) set_list;

/*
 * Appends sets whose union covers every passing value. If it cannot, appends nothing and returns
 * false.
 */
static bool collect_sets(set_list *sets, const struct expr *filter, enum field field,
			 bool is_negated)
{
	const size_t initial_count = sets->count;

	if (filter->kind == EXPR_NOT)
		return collect_sets(sets, filter->left, field, !is_negated);
	if (filter->kind == EXPR_IN)
		return !is_negated && filter->field == field && VECTOR_PUSH(sets, filter->set);
	if (filter->kind != EXPR_AND && filter->kind != EXPR_OR)
		return false;
	if ((filter->kind == EXPR_AND) != is_negated)
		return collect_sets(sets, filter->left, field, is_negated) ||
		       collect_sets(sets, filter->right, field, is_negated);
	if (collect_sets(sets, filter->left, field, is_negated) &&
	    collect_sets(sets, filter->right, field, is_negated))
		return true;
	sets->count = initial_count;
	return false;
}

/* Merges recursively, so that the arena holds each range only O(log count) times. */
static const struct value_set *merge_sets(const struct value_set *const *sets, size_t count,
					  struct arena *arena)
{
	if (count == 1)
		return sets[0];

	const struct value_set *left = merge_sets(sets, count / 2, arena);
	const struct value_set *right = merge_sets(sets + count / 2, count - count / 2, arena);
	struct value_set *merged = ARENA_NEW(arena, struct value_set, 1);

	return left && right && merged && value_set_union(arena, left, right, merged) ? merged
										      : NULL;
}

const struct value_set *address_bound_find(const struct event_def *def, enum field field,
					   struct arena *arena)
{
	set_list sets = {0};
	const struct value_set *bound =
		def->filter && collect_sets(&sets, def->filter, field, false)
			? merge_sets(sets.items, sets.count, arena)
			: NULL;

	VECTOR_FREE(&sets);
	return bound;
}
