#include "app/synthetic/matching_key.h"

#include "app/synthetic/traffic.h"
#include "language/evaluate.h"

enum { MAX_ATTEMPTS = 8 };

static void draw_field_value(struct flow_key *key, enum field field, const struct value_set *set,
			     uint64_t *random)
{
	const enum family family =
		is_address_field(field) &&
				(!set->count[IPV4] || (key->family == IPV6 && set->count[IPV6]))
			? IPV6
			: IPV4;

	if (!set->count[family])
		return;

	const struct value_range range =
		set->ranges[family][random_below(random, set->count[family])];
	const u128 span = range.high - range.low;

	if (is_address_field(field))
		key->family = family;
	key_set_field(key, field,
		      range.low + random_below(random, span < UINT32_MAX ? (uint64_t)span + 1
									 : UINT32_MAX));
}

/* Negated tests are ignored: the caller evaluates the filter and retries. */
static void draw_filter_fields(struct flow_key *key, const struct expr *filter, uint64_t *random)
{
	if (filter->kind == EXPR_IN && filter->field < PACKET_FIELDS) {
		draw_field_value(key, filter->field, filter->set, random);
	} else if (filter->kind == EXPR_AND) {
		draw_filter_fields(key, filter->left, random);
		draw_filter_fields(key, filter->right, random);
	} else if (filter->kind == EXPR_OR) {
		draw_filter_fields(key, random_next(random) & 1 ? filter->left : filter->right,
				   random);
	}
}

bool key_fit_to_filter(struct flow_key *key, const struct expr *filter, uint64_t *random)
{
	for (int attempt = 0; filter && attempt < MAX_ATTEMPTS; attempt++) {
		draw_filter_fields(key, filter, random);
		if (value_is_true(expr_evaluate_packet(filter, key, NULL)))
			return true;
	}
	return !filter;
}
