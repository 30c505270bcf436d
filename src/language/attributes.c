#include "language/attributes.h"

#include "language/parser.h"
#include "util/symbol.h"

enum { MAX_NAME_BYTES = 80 };

const char *attribute_end_get_name(enum attribute_end end)
{
	static const char *const names[ATTRIBUTE_END_COUNT] = {"src", "dst", "client", "server"};

	return names[end];
}

/* Returns ATTRIBUTE_END_COUNT unless `text` starts with an end and a dot. */
static enum attribute_end find_end(const char *text, size_t size)
{
	enum attribute_end end = 0;

	for (; end < ATTRIBUTE_END_COUNT; end++) {
		const size_t end_size = strlen(attribute_end_get_name(end));

		if (end_size < size && text[end_size] == '.' &&
		    span_equals_nocase((struct span){text, end_size}, attribute_end_get_name(end)))
			break;
	}
	return end;
}

size_t attribute_scan_name(const char *text, size_t size)
{
	const enum attribute_end end = find_end(text, size);

	if (end == ATTRIBUTE_END_COUNT)
		return 0;

	size_t length = strlen(attribute_end_get_name(end)) + 1;

	while (length < size && (is_letter(text[length]) || is_digit(text[length])))
		length++;
	return length;
}

struct attribute_subject attribute_get_subject(const char *name)
{
	const char *attribute = strchr(name, '.') + 1;

	return (struct attribute_subject){symbol_hash(attribute, strlen(attribute)),
					  find_end(name, strlen(name))};
}

/* Parsing */

bool parser_is_at_attribute(const struct event_parser *p)
{
	const struct span lexeme = lexer_peek_lexeme(p, false);

	return p->token.kind == TOKEN_WORD && attribute_scan_name(lexeme.start, lexeme.size);
}

const char *parse_attribute_name(struct event_parser *p, bool is_parameter)
{
	const struct span lexeme = lexer_peek_lexeme(p, false);
	const size_t size = attribute_scan_name(lexeme.start, lexeme.size);

	if (size != lexeme.size || size > MAX_NAME_BYTES || lexeme.start[size - 1] == '.')
		parser_fail(
			p, lexeme.start,
			"`%.*s` is no attribute; after the dot, write a column of the inventory "
			"with `_` for spaces and punctuation, as in dst.cost_center",
			SPAN_FORMAT(lexeme));

	struct attribute_reference *reference = parser_alloc(p, p->store, sizeof(*reference));
	char *name = (char *)parser_copy_text(p, p->store, lexeme);

	for (size_t i = 0; i < size; i++)
		name[i] = to_lower_ascii(name[i]);
	lexer_consume(p, lexeme, name);
	*reference = (struct attribute_reference){name, is_parameter, p->event->attributes};
	p->event->attributes = reference;
	return name;
}

struct key_set parse_attribute_key(struct event_parser *p)
{
	const char *name = parse_attribute_name(p, false);
	const struct span text = {name, strlen(name)};
	const enum field field =
		parser_add_local_key(p, FIELD_ATTRIBUTE, text, symbol_hash(name, text.size));

	((struct local_key *)p->event->local_keys)[field - FIELD_ATTRIBUTE].attribute =
		attribute_get_subject(name);
	return (struct key_set){.fields = 1U << field};
}
