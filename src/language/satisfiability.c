/*
 * Rejects events that can never fire, by interval arithmetic on their values. It is conservative:
 * it may miss such an event, but never rejects one that can fire.
 */
#include "language/parser.h"

#include <math.h>
#include <netinet/in.h>

#include "language/print.h"
#include "language/sets.h"

enum {
	/* Conjuncts and sets beyond these limits are not compared with each other. */
	MAX_CONJUNCTS = 16,
	MAX_COMPARED_RANGES = 64,

	TCP_VARIABLES = 1 << VAR_SYN | 1 << VAR_SYNACK | 1 << VAR_FIN | 1 << VAR_RST |
			1 << VAR_IS_LOST | 1 << VAR_IS_REORDERED,
	/* With these, an ACK makes a group present in a window that has none of its packets. */
	ACK_VARIABLES = 1 << VAR_RTT | 1 << VAR_RWND | 1 << VAR_SEQ | 1 << VAR_ACK | 1 << VAR_DUP,
};

/* The interval that contains a value whenever it is defined. */
struct value_bounds {
	double low, high;
};

static const struct value_bounds UNBOUNDED = {-INFINITY, INFINITY}, NON_NEGATIVE = {0, INFINITY};

struct group_assumptions {
	bool has_packets; /* the current group has at least one packet */
	bool subgroups_have_packets;
	bool excludes_tcp;
};

struct conjunct_list {
	const struct expr *items[MAX_CONJUNCTS];
	unsigned count;
};

static struct value_bounds get_bounds(const struct expr *expr, struct group_assumptions assumed);

static void collect_conjuncts(struct conjunct_list *conjuncts, const struct expr *expr)
{
	if (conjuncts->count == MAX_CONJUNCTS)
		return;
	if (expr->kind == EXPR_AND) {
		collect_conjuncts(conjuncts, expr->left);
		collect_conjuncts(conjuncts, expr->right);
	} else {
		conjuncts->items[conjuncts->count++] = expr;
	}
}

static struct value_bounds make_condition_bounds(bool can_be_false, bool can_be_true)
{
	return (struct value_bounds){!can_be_false, can_be_true};
}

static struct value_bounds get_variable_bounds(const struct expr *expr,
					       struct group_assumptions assumed)
{
	if (expr->is_condition)
		return make_condition_bounds(
			true, !(assumed.excludes_tcp && expr->variables & TCP_VARIABLES));
	switch (expr->variable) {
	case VAR_VOLUME:
		return (struct value_bounds){1, INFINITY};
	case VAR_TTL:
		return (struct value_bounds){0, 255};
	case VAR_DSCP:
		return (struct value_bounds){0, 63};
	default:
		return NON_NEGATIVE;
	}
}

static struct value_bounds get_aggregate_bounds(const struct expr *expr,
						struct group_assumptions assumed)
{
	struct group_assumptions inner = assumed;

	inner.has_packets = assumed.subgroups_have_packets && !expr_has_slices(expr);
	const struct value_bounds sample =
		expr->left ? get_bounds(expr->left, inner) : (struct value_bounds){1, 1};
	const bool has_sample = assumed.has_packets && expr->kind == EXPR_AGGREGATE &&
				(!expr->left || (expr->left->kind == EXPR_VARIABLE &&
						 expr->variables == 1 << VAR_VOLUME));
	const struct value_bounds sum = {has_sample	  ? 1
					 : sample.low < 0 ? -INFINITY
							  : 0,
					 sample.high > 0 ? INFINITY : 0};

	switch (expr->function) {
	case FN_COUNT:
		return !expr->left || expr->left->is_condition ? sum : NON_NEGATIVE;
	case FN_SUM:
		return sum;
	case FN_RATE:
		return (struct value_bounds){sum.low / ((double)EVERY_ALL_NS / NS_PER_S), sum.high};
	case FN_STDDEV:
	case FN_ENTROPY:
		return NON_NEGATIVE;
	default:
		return sample;
	}
}

static struct value_bounds get_comparison_bounds(enum expr_kind kind, struct value_bounds a,
						 struct value_bounds b)
{
	const bool can_be_less = a.low<b.high, can_be_greater = a.high> b.low;
	const bool can_be_equal = a.low <= b.high && a.high >= b.low;

	switch (kind) {
	case EXPR_EQUAL:
		return make_condition_bounds(can_be_less || can_be_greater, can_be_equal);
	case EXPR_NOT_EQUAL:
		return make_condition_bounds(can_be_equal, can_be_less || can_be_greater);
	case EXPR_LESS:
		return make_condition_bounds(can_be_equal || can_be_greater, can_be_less);
	case EXPR_LESS_EQUAL:
		return make_condition_bounds(can_be_greater, can_be_less || can_be_equal);
	case EXPR_GREATER:
		return make_condition_bounds(can_be_equal || can_be_less, can_be_greater);
	default:
		return make_condition_bounds(can_be_less, can_be_greater || can_be_equal);
	}
}

static struct value_bounds get_binary_bounds(enum expr_kind kind, struct value_bounds a,
					     struct value_bounds b)
{
	switch (kind) {
	case EXPR_AND:
		return make_condition_bounds(a.low == 0 || b.low == 0, a.high > 0 && b.high > 0);
	case EXPR_OR:
		return make_condition_bounds(a.low == 0 && b.low == 0, a.high > 0 || b.high > 0);
	case EXPR_SUBTRACT:
		return get_binary_bounds(EXPR_ADD, a, (struct value_bounds){-b.high, -b.low});
	case EXPR_ADD:
		return isnan(a.low + b.low) || isnan(a.high + b.high)
			       ? UNBOUNDED
			       : (struct value_bounds){a.low + b.low, a.high + b.high};
	case EXPR_MULTIPLY:
	case EXPR_DIVIDE:
		return a.low >= 0 && b.low >= 0 ? NON_NEGATIVE : UNBOUNDED;
	default:
		return get_comparison_bounds(kind, a, b);
	}
}

static struct value_bounds get_bounds(const struct expr *expr, struct group_assumptions assumed)
{
	struct value_bounds inner;

	switch (expr->kind) {
	case EXPR_NUMBER:
		return (struct value_bounds){expr->number, expr->number};
	case EXPR_VARIABLE:
		return get_variable_bounds(expr, assumed);
	case EXPR_IN:
	case EXPR_MATCH:
		return make_condition_bounds(true, true);
	case EXPR_NOT:
		inner = get_bounds(expr->left, assumed);
		return make_condition_bounds(inner.high > 0, inner.low == 0);
	case EXPR_NEGATE:
		inner = get_bounds(expr->left, assumed);
		return (struct value_bounds){-inner.high, -inner.low};
	case EXPR_ABS:
		return NON_NEGATIVE;
	case EXPR_AGGREGATE:
	case EXPR_SUBGROUPS:
		return get_aggregate_bounds(expr, assumed);
	case EXPR_DISTINCT:
		return (struct value_bounds){assumed.has_packets, INFINITY};
	case EXPR_PREV:
	case EXPR_EWMA:
		assumed.has_packets = assumed.subgroups_have_packets = false;
		return get_bounds(expr->left, assumed);
	case EXPR_OVERALL:
		return get_bounds(expr->left, assumed);
	default:
		return get_binary_bounds(expr->kind, get_bounds(expr->left, assumed),
					 get_bounds(expr->right, assumed));
	}
}

/* Returns the values that satisfy `VALUE OP CONSTANT`, or UNBOUNDED for any other condition. */
static struct value_bounds get_accepted_bounds(const struct expr *test)
{
	if (test->kind < EXPR_EQUAL || test->kind > EXPR_GREATER_EQUAL ||
	    test->kind == EXPR_NOT_EQUAL || test->right->kind != EXPR_NUMBER)
		return UNBOUNDED;

	const double bound = test->right->number;
	switch (test->kind) {
	case EXPR_LESS:
		return (struct value_bounds){-INFINITY, nextafter(bound, -INFINITY)};
	case EXPR_LESS_EQUAL:
		return (struct value_bounds){-INFINITY, bound};
	case EXPR_GREATER:
		return (struct value_bounds){nextafter(bound, INFINITY), INFINITY};
	case EXPR_GREATER_EQUAL:
		return (struct value_bounds){bound, INFINITY};
	default:
		return (struct value_bounds){bound, bound};
	}
}

static bool has_field_conflict(const struct expr *a, const struct expr *b)
{
	if (a->kind != EXPR_IN || value_set_count_ranges(a->set) > MAX_COMPARED_RANGES)
		return false;
	if (b->kind == EXPR_NOT && b->left->kind == EXPR_IN)
		return a->field == b->left->field && value_set_covers(b->left->set, a->set);
	if (b->kind != EXPR_IN)
		return false;
	if (a->field == b->field)
		return !value_set_overlaps(a->set, b->set);
	return is_address_field(a->field) && is_address_field(b->field) &&
	       !(a->fields & OUTER_FIELDS) == !(b->fields & OUTER_FIELDS) &&
	       !(a->set->count[IPV4] && b->set->count[IPV4]) &&
	       !(a->set->count[IPV6] && b->set->count[IPV6]);
}

static bool has_conflict(const struct expr *a, const struct expr *b)
{
	return has_field_conflict(a, b) || (b->kind == EXPR_NOT && expr_equal(a, b->left)) ||
	       (get_accepted_bounds(a).low > get_accepted_bounds(b).high &&
		expr_equal(a->left, b->left));
}

struct expr_excerpt {
	char text[120];
};

static struct expr_excerpt format_excerpt(const struct expr *expr)
{
	struct expr_excerpt result = {{0}};
	FILE *out = fmemopen(result.text, sizeof(result.text) - 1, "w");

	if (out) {
		expr_print(out, expr);
		fclose(out);
	}
	return result;
}

[[noreturn]] static void fail_never_true(struct event_parser *p, enum clause clause,
					 const struct expr *test, struct group_assumptions assumed)
{
	const char *position = p->clause_positions[clause], *name = p->event->name;
	const struct expr_excerpt text = format_excerpt(test);

	if (get_bounds(test, (struct group_assumptions){.excludes_tcp = assumed.excludes_tcp})
		    .high > 0)
		parser_fail(p, position,
			    "`%s` could never fire: `%s` needs a window without packets, and a "
			    "group is tested only when it has some; add `keep`, as in keep 1s, to "
			    "go on "
			    "testing groups that fall silent",
			    name, text.text);
	if (get_bounds(test, (struct group_assumptions){0}).high > 0)
		parser_fail(p, position,
			    "`%s` could never fire: `%s` needs TCP, which the filter leaves out",
			    name, text.text);
	if (test->kind >= EXPR_EQUAL && test->kind <= EXPR_GREATER_EQUAL &&
	    test->right->kind == EXPR_NUMBER) {
		const struct value_bounds value =
			get_bounds(test->left, (struct group_assumptions){0});
		const bool is_too_high = test->right->number >= value.high;
		parser_fail(p, position, "`%s` could never fire: `%s` is never %s %g%s", name,
			    format_excerpt(test->left).text, is_too_high ? "above" : "below",
			    is_too_high ? value.high : value.low,
			    is_too_high && value.high == 1 ? "; write a share as 0.1 or 10%" : "");
	}
	parser_fail(p, position, "`%s` could never fire: `%s` is never true", name, text.text);
}

static void check_condition(struct event_parser *p, enum clause clause,
			    const struct expr *condition, struct group_assumptions assumed)
{
	struct conjunct_list conjuncts;

	conjuncts.count = 0;
	if (condition)
		collect_conjuncts(&conjuncts, condition);
	for (unsigned i = 0; i < conjuncts.count; i++) {
		const struct expr *test = conjuncts.items[i];
		if (get_bounds(test, assumed).high == 0)
			fail_never_true(p, clause, test, assumed);
		for (unsigned j = 0; j < i && !p->event->parameters; j++)
			if (has_conflict(test, conjuncts.items[j]) ||
			    has_conflict(conjuncts.items[j], test))
				parser_fail(p, p->clause_positions[clause],
					    "`%s` could never fire: `%s` and `%s` are never both "
					    "true; did you mean `or`?",
					    p->event->name, format_excerpt(conjuncts.items[j]).text,
					    format_excerpt(test).text);
	}
}

static bool excludes_tcp(const struct expr *filter)
{
	if (!filter)
		return false;
	if (filter->kind == EXPR_AND)
		return excludes_tcp(filter->left) || excludes_tcp(filter->right);
	return filter->kind == EXPR_IN && filter->field == FIELD_PROTOCOL &&
	       !value_set_contains(filter->set, IPV4, IPPROTO_TCP);
}

static uint32_t get_variable_mask(const struct event_def *event)
{
	const struct expr *const others[] = {event->guard, event->when, event->top_by};
	uint32_t variables = 0;

	for (size_t i = 0; i < ARRAY_SIZE(others); i++)
		variables |= others[i] ? others[i]->variables : 0;
	for (uint32_t i = 0; i < event->value_count; i++)
		variables |= event->values[i]->variables;
	return variables;
}

void satisfiability_check(struct event_parser *p)
{
	const struct event_def *event = p->event;
	struct group_assumptions assumed = {.excludes_tcp = excludes_tcp(event->filter)};

	check_condition(p, CLAUSE_WHERE, event->filter, assumed);
	check_condition(p, CLAUSE_WHERE, event->guard, assumed);
	assumed.subgroups_have_packets =
		!event->keep_ns && !p->uses_prev && !(get_variable_mask(event) & ACK_VARIABLES);
	assumed.has_packets = assumed.subgroups_have_packets && event->per.fields;
	check_condition(p, CLAUSE_WHEN, event->when, assumed);
}
