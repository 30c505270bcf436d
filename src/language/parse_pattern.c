/* Parses the tests of fields that have text, such as `host = "canary-*"`. */
#include "language/parser.h"

#include "language/attributes.h"
#include "util/hash.h"

enum { MAX_PATTERNS = 4096 };

/* A $key matches any text until event_instantiate substitutes the group's. */
static const char *parse_pattern(struct event_parser *p, enum field field, const char *subject)
{
	const struct span word = lexer_peek_lexeme(p, true);

	if (is_at_char(p, '$')) {
		parse_parameter_name(p, field);
		return "*";
	}
	if (p->token.kind == TOKEN_STRING)
		return lexer_read_string(p, "a pattern").start;
	if (field == FIELD_HOST && word.size &&
	    (is_digit(*word.start) || memchr(word.start, ':', word.size)))
		parser_fail(p, word.start,
			    "`host` is the name of a monitor; to test either address of a packet, "
			    "use `ip`");
	if (word.size)
		parser_fail(p, word.start, "put text in double quotes, as in %s = \"%.*s\"",
			    subject, SPAN_FORMAT(word));
	parser_fail_expected(p, "text in double quotes, such as \"web-*\"", NULL);
}

static bool accept_null(struct event_parser *p, enum field field)
{
	const struct span word = lexer_peek_lexeme(p, true);

	if (!(NULLABLE_FIELDS >> field & 1) || !span_equals_nocase(word, "null"))
		return false;
	lexer_consume(p, word, "null");
	return true;
}

const struct expr *parse_pattern_test(struct event_parser *p, enum field field, const char *subject)
{
	const bool is_negated = parse_test_operator(p, subject);
	const bool is_null = accept_null(p, field);
	const bool is_list = !is_null && lexer_accept_char(p, '{');
	struct pattern_set *set = parser_alloc(p, p->store, sizeof(*set));
	const char *items[MAX_PATTERNS];
	uint64_t hash = hash_string(subject);

	for (bool has_more = !is_null; has_more;) {
		if (set->count == MAX_PATTERNS)
			parser_fail(p, p->token.text.start, "a list may have at most %d patterns",
				    MAX_PATTERNS);
		items[set->count] = parse_pattern(p, field, subject);
		hash = hash_pair(hash, hash_string(items[set->count++]));
		has_more = is_list &&
			   (lexer_accept_char(p, ',') || p->token.kind == TOKEN_STRING) &&
			   !is_at_char(p, '}');
	}
	if (is_list)
		lexer_expect_char(p, '}', "`,` or `}`");

	const size_t size = set->count * sizeof(*items);

	set->subject = parser_copy_text(p, p->store, (struct span){subject, strlen(subject)});
	if (field == FIELD_ATTRIBUTE)
		set->attribute = attribute_get_subject(subject);
	set->items = memcpy(parser_alloc(p, p->store, size), items, size);

	const struct expr *test = expr_intern(p, (struct expr){.kind = EXPR_MATCH,
							       .is_condition = true,
							       .hash = hash,
							       .field = field,
							       .patterns = set});

	return is_negated ? expr_make_logical(p, EXPR_NOT, test, NULL) : test;
}
