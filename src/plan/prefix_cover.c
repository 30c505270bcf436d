#include "plan/prefix_cover.h"

#include "language/sets.h"

/* Each add_ function appends matches, so the list is also the stack of the recursion. */

static bool add_wildcard(struct prefix_cover *cover)
{
	return VECTOR_PUSH(&cover->matches, (struct prefix_match){0});
}

static unsigned get_bit_width(u128 value)
{
	const uint64_t high = value >> 64, low = (uint64_t)value;

	return high ? 128 - __builtin_clzll(high) : low ? 64 - __builtin_clzll(low) : 0;
}

static bool add_range(struct prefix_cover *cover, enum field field, enum family family,
		      struct value_range range)
{
	const unsigned bits = get_bit_width(field_get_max(field, family));
	const unsigned length = bits - get_bit_width(range.low ^ range.high);
	const u128 mask = prefix_mask(length - length % cover->granularity, bits);
	struct prefix_match match = {0};

	key_set_field(&match.mask, field, mask);
	key_set_field(&match.value, field, range.low & mask);
	if (is_address_field(field)) {
		match.mask.family = UINT8_MAX;
		match.value.family = family;
	}
	return VECTOR_PUSH(&cover->matches, match);
}

static bool add_set(struct prefix_cover *cover, enum field field, const struct value_set *set)
{
	const bool one_per_range = value_set_count_ranges(set) <= cover->max_matches;

	for (enum family family = 0; family < (is_address_field(field) ? FAMILIES : 1); family++) {
		const struct value_range *ranges = set->ranges[family];
		const uint32_t count = set->count[family], step = one_per_range ? 1 : count;

		for (uint32_t i = 0; i < count; i += step)
			if (!add_range(
				    cover, field, family,
				    (struct value_range){ranges[i].low, ranges[i + step - 1].high}))
				return false;
	}
	return true;
}

static bool intersect_matches(const struct prefix_match *a, const struct prefix_match *b,
			      struct prefix_match *result)
{
	const struct flow_key a_in_b = key_masked(&a->value, &b->mask);
	const struct flow_key b_in_a = key_masked(&b->value, &a->mask);
	const uint8_t *left = (const uint8_t *)a, *right = (const uint8_t *)b;

	for (size_t i = 0; i < sizeof(*result); i++)
		((uint8_t *)result)[i] = left[i] | right[i];
	return memcmp(&a_in_b, &b_in_a, sizeof(a_in_b)) == 0;
}

/* Replaces the two lists that start at `first` and `second` by a cover of their intersection. */
static bool intersect_lists(struct prefix_cover *cover, size_t first, size_t second)
{
	const size_t end = cover->matches.count;
	size_t from = end, to;

	if ((second - first) * (end - second) > cover->max_matches) {
		/* Either list alone is a cover, and the longer one tends to be tighter. */
		from = second - first > end - second ? first : second;
		to = from == first ? second : end;
	} else {
		for (size_t a = first; a < second; a++)
			for (size_t b = second; b < end; b++) {
				struct prefix_match result;

				if (intersect_matches(&cover->matches.items[a],
						      &cover->matches.items[b], &result) &&
				    !VECTOR_PUSH(&cover->matches, result))
					return false;
			}
		to = cover->matches.count;
	}
	if (to > from)
		memmove(&cover->matches.items[first], &cover->matches.items[from],
			(to - from) * sizeof(struct prefix_match));
	cover->matches.count = first + to - from;
	return true;
}

static bool add_filter(struct prefix_cover *cover, const struct expr *filter, bool negated)
{
	const size_t first = cover->matches.count;

	if (filter->kind == EXPR_NOT)
		return add_filter(cover, filter->left, !negated);
	if (filter->kind == EXPR_IN && !negated && filter->field < PACKET_FIELDS)
		return add_set(cover, filter->field, filter->set);
	if (filter->kind != EXPR_AND && filter->kind != EXPR_OR)
		return add_wildcard(cover);

	if (!add_filter(cover, filter->left, negated))
		return false;

	const size_t second = cover->matches.count;
	if (!add_filter(cover, filter->right, negated))
		return false;
	if ((filter->kind == EXPR_AND) != negated)
		return intersect_lists(cover, first, second);
	if (cover->matches.count - first <= 2 * cover->max_matches)
		return true;
	cover->matches.count = first;
	return add_wildcard(cover);
}

bool prefix_cover_build(struct prefix_cover *cover, const struct expr *filter)
{
	cover->matches.count = 0;
	return filter ? add_filter(cover, filter, false) : add_wildcard(cover);
}
