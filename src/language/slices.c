/* Parses durations as subgroup keys, and checks them against the window once that is known. */
#include "language/parser.h"

#include "language/print.h"

constexpr uint64_t MIN_SLICE_NS = 10 * NS_PER_US;

uint64_t event_get_slice_ns(const struct event_def *event, uint32_t fields)
{
	uint64_t slice_ns = 0;

	FOR_EACH_FIELD (field, fields & SLICE_FIELDS)
		slice_ns = gcd_u64(event->local_keys[field - FIELD_ATTRIBUTE].parameter, slice_ns);
	return slice_ns;
}

bool slices_is_at_key(const struct event_parser *p)
{
	return p->token.kind == TOKEN_NUMBER || named_value_peek(p);
}

struct key_set slices_parse_key(struct event_parser *p)
{
	struct quantity quantity;
	struct trumpet_error cause;
	uint64_t slice_ns = 0;
	const struct span text = lexer_read_quantity(p, "a duration", &quantity);

	if (quantity_to_ns(&quantity, text, &slice_ns, &cause))
		parser_fail(p, text.start, "%s", cause.message);
	if (!p->call_depth)
		parser_fail(
			p, text.start,
			"a duration is a key only for subgroups, as in max(count() per %.*s); for "
			"a window, write `every %.*s`",
			SPAN_FORMAT(text), SPAN_FORMAT(text));
	if (slice_ns < MIN_SLICE_NS || slice_ns % NS_PER_US)
		parser_fail(
			p, text.start,
			"a time slice is a whole number of microseconds from 10us up, not `%.*s`",
			SPAN_FORMAT(text));

	const enum field field = parser_add_local_key(p, FIELD_SLICE, text, slice_ns);

	p->slice_positions[field - FIELD_SLICE] = text.start;
	return (struct key_set){.fields = 1U << field};
}

/* `enclosing` is the innermost slice key around `expr`, or 0 if there is none. */
static void check_expr(struct event_parser *p, const struct expr *expr, enum field enclosing)
{
	const struct event_def *event = p->event;

	if (!expr)
		return;
	if (enclosing && expr->kind >= EXPR_OVERALL)
		parser_fail(p, p->slice_positions[enclosing - FIELD_SLICE],
			    "`%s` has no value for a time slice; apply it outside, as in "
			    "%s(max(count() per 1ms)%s)",
			    word_get_spelling(WORD_OPERATOR, expr->kind),
			    word_get_spelling(WORD_OPERATOR, expr->kind),
			    expr->kind == EXPR_EWMA ? ", 0.1" : "");

	const bool has_keys = expr->kind == EXPR_SUBGROUPS || expr->kind == EXPR_DISTINCT;
	const uint32_t fields = has_keys ? expr->keys.fields & SLICE_FIELDS : 0;
	const uint64_t interval_ns =
		enclosing ? event_get_slice_ns(event, 1U << enclosing) : event->every_ns;

	FOR_EACH_FIELD (field, fields) {
		const struct local_key *key = &event->local_keys[field - FIELD_ATTRIBUTE];
		const char *position = p->slice_positions[field - FIELD_SLICE];

		if (fields != 1U << field)
			parser_fail(p, position, "a list of keys may have only one duration");
		if (interval_ns % key->parameter && (enclosing || !event->spans_capture))
			parser_fail(p, position, "`%s` does not divide the %s of %s%s", key->name,
				    enclosing ? "slices" : "window", DURATION_TEXT(interval_ns),
				    enclosing ? " around it" : "; set `every` to a multiple of it");
		enclosing = field;
	}
	check_expr(p, expr->left, enclosing);
	check_expr(p, expr->right, enclosing);
}

void slices_check(struct event_parser *p)
{
	const struct event_def *event = p->event;

	if (!event->local_keys || !event->local_keys[FIELD_SLICE - FIELD_ATTRIBUTE].name)
		return;
	if (p->uses_progress)
		parser_fail(
			p, p->slice_positions[0],
			"an event that reads `seq`, `ack` or `dup` cannot also have time slices");
	check_expr(p, event->when, 0);
	check_expr(p, event->top_by, 0);
	for (uint32_t i = 0; i < event->value_count; i++)
		check_expr(p, event->values[i], 0);
}
