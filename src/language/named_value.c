/*
 * Values that `let` names, such as `let limit = 10Mbps`. A use is replaced by the value in the
 * canonical text, so an event's definition needs no `let` for it.
 */
#include "language/parser.h"

#include "language/sets.h"
#include "util/hash.h"

static bool has_name(const void *item, const void *key)
{
	const char *name = ((const struct named_value *)item)->name;
	const struct span *span = key;

	return !strncmp(name, span->start, span->size) && !name[span->size];
}

static const struct named_value *find_value(const struct event_parser *p, struct span name)
{
	return map_find(&p->values_by_name, hash_bytes(name.start, name.size), has_name, &name);
}

const struct named_value *named_value_peek(const struct event_parser *p)
{
	if (!p->values_by_name.count || !(p->token.text.size && is_letter(*p->token.text.start)))
		return NULL;

	/* A name may contain `-`, so `limit-1` is a subtraction only if it is not a name itself. */
	const struct named_value *value =
		find_value(p, lexer_peek_lexeme(p, false)) ?: find_value(p, p->token.text);

	return value && !lexer_is_followed_by(p, strlen(value->name), '(') ? value : NULL;
}

/* Whether the token is a number that is not the start of an address. */
static bool is_at_quantity(const struct event_parser *p)
{
	const struct span lexeme = lexer_peek_lexeme(p, true);
	const size_t size = min_u64(p->token.text.size, lexeme.size);

	return p->token.kind == TOKEN_NUMBER && !memchr(lexeme.start, ':', lexeme.size) &&
	       !memchr(lexeme.start + size, '.', lexeme.size - size);
}

/* Consumes a quantity, or the name of one. */
static struct named_value *parse_value(struct event_parser *p, struct span name)
{
	struct named_value *value = parser_alloc(p, p->list_store, sizeof(*value));

	p->canonical_text.count = 0;
	lexer_read_quantity(p, "a number", &value->quantity);

	const struct span spelling = {p->canonical_text.items, p->canonical_text.count};

	if (spelling.size > EVENT_MAX_NAME)
		parser_fail(p, name.start, "the value of `%.*s` may have at most %d characters",
			    SPAN_FORMAT(name), EVENT_MAX_NAME);
	value->name = parser_copy_text(p, p->list_store, name);
	value->spelling = parser_copy_text(p, p->list_store, spelling);
	return value;
}

static bool is_list_element(const struct named_value *value)
{
	return !value->spelling[strspn(value->spelling, "0123456789")] &&
	       quantity_to_double(&value->quantity, 0) <= (double)field_get_max(FIELD_VNI, IPV4);
}

bool named_value_define(struct event_parser *p, struct span name)
{
	const uint64_t hash = hash_bytes(name.start, name.size);
	const struct token first_token = p->token;
	struct named_value *value =
		is_at_quantity(p) || named_value_peek(p) ? parse_value(p, name) : NULL;
	const struct named_value *previous = find_value(p, name);
	const bool is_range = p->token.kind == TOKEN_DOTS;

	if (previous)
		map_remove(&p->values_by_name, hash, previous);
	if (value && !is_range && !map_add(&p->values_by_name, hash, value))
		parser_fail_no_memory(p);
	if (value && p->token.kind == TOKEN_OPERATOR && p->token.is_after_space)
		parser_fail(p, p->token.text.start,
			    "`let` names one number or a list, not an expression");
	if (value && !is_range && !is_list_element(value))
		return true;
	p->token = first_token;
	return false;
}
