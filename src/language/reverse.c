#include "language/reverse.h"

static enum field get_opposite_field(enum field field)
{
	switch (field) {
	case FIELD_SRC_IP:
		return FIELD_DST_IP;
	case FIELD_DST_IP:
		return FIELD_SRC_IP;
	case FIELD_SRC_PORT:
		return FIELD_DST_PORT;
	case FIELD_DST_PORT:
		return FIELD_SRC_PORT;
	case FIELD_OUTER_SRC_IP:
	case FIELD_SRC_MAC:
		return field + 1;
	case FIELD_OUTER_DST_IP:
	case FIELD_DST_MAC:
		return field - 1;
	default:
		return field;
	}
}

/* The result's `subject` still names the other end; only its `attribute` is read. */
static const struct expr *reverse_attribute_test(const struct expr *test, struct arena *arena)
{
	struct pattern_set *patterns = arena_copy(arena, test->patterns, sizeof(*patterns));
	struct expr *reversed = patterns ? arena_copy(arena, test, sizeof(*test)) : NULL;

	if (!reversed)
		return NULL;
	patterns->attribute.end = patterns->attribute.end == END_SRC ? END_DST : END_SRC;
	reversed->patterns = patterns;
	reversed->hash = ~test->hash;
	return reversed;
}

const struct expr *filter_reverse(const struct expr *filter, struct arena *arena)
{
	struct expr reversed = *filter;

	if (filter->kind == EXPR_MATCH && filter->field == FIELD_ATTRIBUTE &&
	    filter->patterns->attribute.end <= END_DST)
		return reverse_attribute_test(filter, arena);
	if (filter->kind == EXPR_IN)
		reversed.field = get_opposite_field(filter->field);
	if (filter->left && !(reversed.left = filter_reverse(filter->left, arena)))
		return NULL;
	if (filter->right && !(reversed.right = filter_reverse(filter->right, arena)))
		return NULL;
	if (reversed.field == filter->field && reversed.left == filter->left &&
	    reversed.right == filter->right)
		return filter;
	reversed.hash = ~filter->hash;
	return arena_copy(arena, &reversed, sizeof(reversed));
}
