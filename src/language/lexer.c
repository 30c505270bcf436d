/* Tokenises the source, builds its canonical text, and reports errors with a position. */
#include "language/parser.h"

#include <errno.h>
#include <math.h>
#include <stdarg.h>

#include "util/byte_order_mark.h"

static const char *get_source_end(const struct event_parser *p)
{
	return p->source.start + p->source.size;
}

static struct span get_remainder(const struct event_parser *p, const char *position)
{
	return (struct span){position, (size_t)(get_source_end(p) - position)};
}

static bool starts_with(struct span text, const char *prefix)
{
	return text.size >= strlen(prefix) && !memcmp(text.start, prefix, strlen(prefix));
}

static bool is_utf8_continuation(char c)
{
	return (c & 0xc0) == 0x80;
}

struct character_name {
	const char *character, *name, *replacement;
};

/* These occur in text that is pasted from a web page. They separate tokens, as a space does. */
static const struct character_name INVISIBLE_SPACES[] = {
	{"\u00a0", "a non-breaking space (U+00A0)", NULL},
	{"\u202f", "a narrow non-breaking space (U+202F)", NULL},
	{"\u200b", "a zero-width space (U+200B)", NULL},
	{BYTE_ORDER_MARK, "a byte order mark (U+FEFF)", NULL},
	{0},
};

/* Characters that word processors and chat programs substitute for ASCII. */
static const struct character_name CONFUSABLES[] = {
	{"\u2265", "a mathematical sign", "write `>=`"},
	{"\u2264", "a mathematical sign", "write `<=`"},
	{"\u2260", "a mathematical sign", "write `!=`"},
	{"\u00d7", "a multiplication sign", "write `*`"},
	{"\u00f7", "a division sign", "write `/`"},
	{"\u2212", "a typographic minus", "write `-`"},
	{"\u2011", "a non-breaking hyphen", "write `-`"},
	{"\u2013", "a dash", "write `-`, or `..` in a range"},
	{"\u2014", "a dash", "write `-`, or `..` in a range"},
	{"\u2026", "an ellipsis", "write `..` in a range"},
	{"\u201c", "a curly quote", "a string takes `\"`, and names and numbers take no quotes"},
	{"\u201d", "a curly quote", "a string takes `\"`, and names and numbers take no quotes"},
	{"\u201e", "a curly quote", "a string takes `\"`, and names and numbers take no quotes"},
	{"\u2018", "a curly quote", "names and values take no quotes"},
	{"\u2019", "a curly quote", "names and values take no quotes"},
	{0},
};

/* Returns the entry for the character that starts at `position`, or NULL. */
static const struct character_name *find_character(const struct event_parser *p,
						   const struct character_name *table,
						   const char *position)
{
	for (; table->character; table++)
		if (starts_with(get_remainder(p, position), table->character))
			return table;
	return NULL;
}

static bool is_visible_ascii(char c)
{
	return c > ' ' && c <= '~';
}

/* Returns the name of an invisible space at `position` between two visible characters, or NULL. */
static const char *find_splitting_space(const struct event_parser *p, const char *position)
{
	const struct character_name *space = find_character(p, INVISIBLE_SPACES, position);
	const char *next = space ? position + strlen(space->character) : NULL;

	return space && position > p->source.start && is_visible_ascii(position[-1]) &&
			       next < get_source_end(p) && is_visible_ascii(*next)
		       ? space->name
		       : NULL;
}

/* As find_splitting_space, at either end of the visible characters around `position`. */
static const char *find_adjacent_space(const struct event_parser *p, const char *position)
{
	const char *start = position, *end = position;

	while (end < get_source_end(p) && is_visible_ascii(*end))
		end++;
	while (start > p->source.start && is_visible_ascii(start[-1]))
		start--;
	while (start > p->source.start && is_utf8_continuation(*--start))
		;
	return find_splitting_space(p, end) ?: find_splitting_space(p, start);
}

/* Formats "ORIGIN:LINE:COLUMN: cause", in time linear in the offset of `position`. */
PRINTF_LIKE(3, 0)
static struct trumpet_error format_diagnostic(const struct event_parser *p, const char *position,
					      const char *format, va_list arguments)
{
	struct trumpet_error diagnostic;
	char cause[sizeof(diagnostic.message)];
	size_t line = 1, column = 1;

	for (const char *c = p->source.start; c < position; c++) {
		if (*c == '\n' || (*c == '\r' && !starts_with(get_remainder(p, c), "\r\n"))) {
			line++;
			column = 1;
		} else {
			column += !is_utf8_continuation(*c);
		}
	}
	vsnprintf(cause, sizeof(cause), format, arguments);
	/* Quoted source text may contain line ends and, in comments, other control characters. */
	for (char *c = cause; *c; c++)
		if ((unsigned char)*c < ' ' || *c == '\x7f')
			*c = ' ';
	error_set(&diagnostic, EINVAL, "%s:%zu:%zu: %s", p->origin, line, column, cause);
	return diagnostic;
}

void parser_fail(struct event_parser *p, const char *position, const char *format, ...)
{
	const char *space = find_adjacent_space(p, position);
	va_list arguments;

	va_start(arguments, format);
	const struct trumpet_error diagnostic = format_diagnostic(p, position, format, arguments);
	va_end(arguments);
	p->rc = error_set(p->error, EINVAL, "%s%s%s", diagnostic.message,
			  space ? "; the text here is split by " : "", space ?: "");
	longjmp(p->error_jump, 1);
}

void parser_warn(struct event_parser *p, const char *position, const char *format, ...)
{
	enum { MAX_WARNINGS = 20 };
	va_list arguments;

	if (!p->options.logger.on_log || p->warning_count > MAX_WARNINGS)
		return;
	if (p->warning_count++ == MAX_WARNINGS)
		return logger_printf(p->options.logger, TRUMPET_LOG_WARNING,
				     "%s: only the first %d warnings are shown", p->origin,
				     MAX_WARNINGS);
	va_start(arguments, format);
	const struct trumpet_error diagnostic = format_diagnostic(p, position, format, arguments);
	va_end(arguments);
	logger_printf(p->options.logger, TRUMPET_LOG_WARNING, "%s", diagnostic.message);
}

void parser_fail_expected(struct event_parser *p, const char *expected, const char *suggestion)
{
	const struct span text = p->token.text;

	if (p->token.kind == TOKEN_END)
		parser_fail(p, p->previous_end, "expected %s, but the text ends here", expected);
	const unsigned char first = (unsigned char)*text.start;
	if (first < ' ' || first > '~')
		parser_fail(p, text.start, "expected %s, found %s (byte 0x%02x)", expected,
			    first > '~' ? "a character that is not ASCII" : "a control character",
			    first);
	if (suggestion)
		parser_fail(p, text.start, "expected %s, found `%.*s`; did you mean `%s`?",
			    expected, SPAN_FORMAT(text), suggestion);
	parser_fail(p, text.start, "expected %s, found `%.*s`", expected, SPAN_FORMAT(text));
}

void parser_fail_no_memory(struct event_parser *p)
{
	p->rc = error_no_memory(p->error);
	longjmp(p->error_jump, 1);
}

void *parser_alloc(struct event_parser *p, struct event_store *store, size_t size)
{
	void *memory = arena_alloc(&store->arena, size);

	if (!memory)
		parser_fail_no_memory(p);
	store->bytes += size;
	return memory;
}

const char *parser_copy_text(struct event_parser *p, struct event_store *store, struct span text)
{
	return memcpy(parser_alloc(p, store, text.size + 1), text.start, text.size);
}

/* Also skips comments and INVISIBLE_SPACES. */
static const char *skip_space(const struct event_parser *p, const char *c)
{
	const char *end = get_source_end(p);
	const struct character_name *space;

	while (c < end) {
		if (*c == ' ' || (*c >= '\t' && *c <= '\r')) {
			c++;
		} else if (*c == '#') {
			while (c < end && *c != '\n' && *c != '\r')
				c++;
		} else if (!(*c & 0x80)) {
			return c;
		} else if ((space = find_character(p, INVISIBLE_SPACES, c))) {
			c += strlen(space->character);
		} else {
			break;
		}
	}
	return c;
}

static void scan_word(struct token *token, struct span rest)
{
	const char *c = rest.start;
	size_t size = 1;

	/* A point between digits belongs to a quantile, as in p99.9. */
	while (size < rest.size && (is_letter(c[size]) || is_digit(c[size]) ||
				    (c[size] == '.' && is_digit(c[size - 1]) &&
				     size + 1 < rest.size && is_digit(c[size + 1]))))
		size++;
	token->kind = TOKEN_WORD;
	token->text.size = size;
	token->word = word_find(token->text);
	if (!token->word || token->word->kind != WORD_KEYWORD)
		return;
	const int code = token->word->code;
	if (code == KEYWORD_AND || code == KEYWORD_OR || code == KEYWORD_NOT) {
		token->kind = TOKEN_OPERATOR;
		token->operation = code == KEYWORD_AND	? EXPR_AND
				   : code == KEYWORD_OR ? EXPR_OR
							: EXPR_NOT;
	}
}

static void scan_punctuation(struct token *token, struct span rest)
{
	static const struct {
		char text[3];
		enum expr_kind kind;
	} OPERATORS[] = {
		{"==", EXPR_EQUAL},   {"=", EXPR_EQUAL},       {">=", EXPR_GREATER_EQUAL},
		{">", EXPR_GREATER},  {"<=", EXPR_LESS_EQUAL}, {"<>", EXPR_NOT_EQUAL},
		{"<", EXPR_LESS},     {"!=", EXPR_NOT_EQUAL},  {"!", EXPR_NOT},
		{"&&", EXPR_AND},     {"&", EXPR_AND},	       {"||", EXPR_OR},
		{"|", EXPR_OR},	      {"+", EXPR_ADD},	       {"-", EXPR_SUBTRACT},
		{"*", EXPR_MULTIPLY}, {"/", EXPR_DIVIDE},
	};

	for (size_t i = 0; i < ARRAY_SIZE(OPERATORS); i++) {
		if (*OPERATORS[i].text == *rest.start && starts_with(rest, OPERATORS[i].text)) {
			token->kind = TOKEN_OPERATOR;
			token->operation = OPERATORS[i].kind;
			token->text.size = strlen(OPERATORS[i].text);
			return;
		}
	}
	token->kind = starts_with(rest, "..") ? TOKEN_DOTS : TOKEN_OTHER;
	token->text.size = token->kind == TOKEN_DOTS ? 2 : 1;
}

/* A string ends on its line, and its only escapes are \" and \\. */
static void scan_string(struct event_parser *p, struct span rest)
{
	size_t size = 1;

	for (; size < rest.size && rest.start[size] != '"'; size++) {
		const char *c = rest.start + size;

		if (*c == '\n' || *c == '\r')
			break;
		if ((unsigned char)*c < ' ' || *c == '\x7f')
			parser_fail(p, c, "a string may not contain the control character 0x%02x",
				    *c);
		if (*c == '\\' && (++size == rest.size || (c[1] != '"' && c[1] != '\\')))
			parser_fail(p, c, "the only escapes in a string are \\\" and \\\\");
	}
	if (size == rest.size || rest.start[size] != '"')
		parser_fail(p, rest.start, "the string has no closing `\"` on its line");
	p->token.kind = TOKEN_STRING;
	p->token.text.size = size + 1;
}

static void reject_confusable(struct event_parser *p, const char *position)
{
	const struct character_name *found = find_character(p, CONFUSABLES, position);

	if (found)
		parser_fail(p, position, "`%s` is %s, which is not ASCII; %s", found->character,
			    found->name, found->replacement);
}

static void scan_token(struct event_parser *p, const char *from)
{
	const struct span rest = get_remainder(p, skip_space(p, from));
	struct token *token = &p->token;
	struct quantity number;

	p->previous_end = from;
	*token = (struct token){.text.start = rest.start, .is_after_space = rest.start != from};
	if (!rest.size)
		return;
	if (*rest.start & 0x80)
		reject_confusable(p, rest.start);
	if (is_letter(*rest.start))
		scan_word(token, rest);
	else if (*rest.start == '"')
		scan_string(p, rest);
	else if ((token->text.size = quantity_scan_number(rest, &number)))
		token->kind = TOKEN_NUMBER;
	else
		scan_punctuation(token, rest);
}

void lexer_start(struct event_parser *p)
{
	if (starts_with(p->source, BYTE_ORDER_MARK))
		p->source = get_remainder(p, p->source.start + strlen(BYTE_ORDER_MARK));
	if (is_utf16(p->source.start, p->source.size))
		parser_fail(p, p->source.start, "the file is in UTF-16; save it as UTF-8");
	scan_token(p, p->source.start);
	p->source = get_remainder(p, p->source.start + p->options.prefix_size);
}

static void append_canonical(struct event_parser *p, const char *text, size_t size, bool has_space)
{
	if (!VECTOR_RESERVE(&p->canonical_text, p->canonical_text.count + size + 1))
		parser_fail_no_memory(p);
	if (has_space && !p->omits_space && p->canonical_text.count)
		p->canonical_text.items[p->canonical_text.count++] = ' ';
	memcpy(p->canonical_text.items + p->canonical_text.count, text, size);
	p->canonical_text.count += size;
	p->omits_space = false;
}

void lexer_consume(struct event_parser *p, struct span lexeme, const char *spelling)
{
	append_canonical(p, spelling ? spelling : lexeme.start,
			 spelling ? strlen(spelling) : lexeme.size, p->token.is_after_space);
	scan_token(p, lexeme.start + lexeme.size);
}

void lexer_skip_to(struct event_parser *p, const char *position)
{
	scan_token(p, position);
}

void lexer_append_text(struct event_parser *p, const char *text)
{
	append_canonical(p, text, strlen(text), false);
}

bool lexer_is_followed_by(const struct event_parser *p, size_t size, char character)
{
	const char *next = skip_space(p, p->token.text.start + size);

	return next < get_source_end(p) && *next == character;
}

bool lexer_is_after_gap(const struct event_parser *p)
{
	return p->token.is_after_space && !find_splitting_space(p, p->previous_end);
}

void lexer_advance(struct event_parser *p)
{
	const struct token *token = &p->token;
	const bool is_opening = is_at_char(p, '(') || is_at_char(p, '{');

	if (is_at_char(p, ')') || is_at_char(p, '}') || is_at_char(p, ','))
		p->omits_space = true;
	lexer_consume(p, token->text, token->word ? token->word->spelling : NULL);
	p->omits_space = is_opening;
}

bool lexer_accept_implicit_comma(struct event_parser *p)
{
	if (!lexer_is_after_gap(p) || is_at_word(p, WORD_KEYWORD) || is_at_word(p, WORD_CLAUSE) ||
	    !(is_at_char(p, '$') || lexer_peek_lexeme(p, true).size))
		return false;
	append_canonical(p, ",", 1, false);
	return true;
}

bool lexer_accept_char(struct event_parser *p, char character)
{
	if (!is_at_char(p, character))
		return false;
	lexer_advance(p);
	return true;
}

bool lexer_accept_word(struct event_parser *p, enum word_kind kind, int code)
{
	if (!is_at_word(p, kind) || p->token.word->code != code)
		return false;
	lexer_advance(p);
	return true;
}

void lexer_expect_char(struct event_parser *p, char character, const char *expected)
{
	if (!lexer_accept_char(p, character))
		parser_fail_expected(p, expected, NULL);
}

void lexer_expect_keyword(struct event_parser *p, enum keyword keyword, const char *expected)
{
	if (!lexer_accept_word(p, WORD_KEYWORD, keyword))
		parser_fail_expected(p, expected, NULL);
}

struct span lexer_peek_lexeme(const struct event_parser *p, bool is_value)
{
	const char *start = p->token.text.start, *end = get_source_end(p), *c = start;

	for (; c < end; c++) {
		if (is_digit(*c) || is_letter(*c) || *c == '-')
			continue;
		if (*c == '.' ? is_value && c + 1 < end && c[1] == '.'
			      : !is_value || (*c != ':' && *c != '/'))
			break;
	}
	return (struct span){start, (size_t)(c - start)};
}

struct span lexer_read_name(struct event_parser *p, const char *expected)
{
	const struct span name = lexer_peek_lexeme(p, false);

	if (!name.size)
		parser_fail_expected(p, expected, NULL);
	if (!is_letter(*name.start))
		parser_fail(p, name.start, "the name `%.*s` must start with a letter or `_`",
			    SPAN_FORMAT(name));
	if (name.size > EVENT_MAX_NAME)
		parser_fail(p, name.start, "a name may have at most %d characters", EVENT_MAX_NAME);
	lexer_consume(p, name, NULL);
	return name;
}

struct span lexer_read_string(struct event_parser *p, const char *expected)
{
	const struct span quoted = p->token.text;
	size_t size = 0;

	if (p->token.kind != TOKEN_STRING)
		parser_fail_expected(p, expected, NULL);

	char *text = parser_alloc(p, p->store ?: p->list_store, quoted.size);

	for (size_t i = 1; i < quoted.size - 1; i++) {
		i += quoted.start[i] == '\\';
		text[size++] = quoted.start[i];
	}
	lexer_advance(p);
	return (struct span){text, size};
}

struct span lexer_read_quantity(struct event_parser *p, const char *expected,
				struct quantity *quantity)
{
	const struct span number = p->token.text;
	const struct named_value *value = named_value_peek(p);

	if (value) {
		*quantity = value->quantity;
		lexer_consume(p, (struct span){number.start, strlen(value->name)}, value->spelling);
		return lexer_span_from(p, number.start);
	}
	if (p->token.kind != TOKEN_NUMBER)
		parser_fail_expected(p, expected, NULL);
	quantity_scan_number(number, quantity);
	lexer_advance(p);

	const struct span word = {p->token.text.start,
				  unit_suffix_scan(get_remainder(p, p->token.text.start))};
	if (word.size && (!p->token.is_after_space || unit_suffix_is_plausible(word))) {
		const struct span full_text = {number.start,
					       (size_t)(word.start - number.start) + word.size};
		struct trumpet_error cause;
		if (unit_suffix_parse(word, full_text, &quantity->suffix, &cause))
			parser_fail(p, number.start, "%s", cause.message);
		p->omits_space = true;
		lexer_consume(p, word, quantity->suffix->spelling);
	}
	if (!isfinite(quantity_to_double(quantity, 0)))
		parser_fail(p, number.start, "`%.*s` is too large", SPAN_FORMAT(number));
	return lexer_span_from(p, number.start);
}

uint64_t lexer_read_integer(struct event_parser *p, const char *expected, uint64_t min,
			    uint64_t max)
{
	struct quantity quantity;
	const struct span text = lexer_read_quantity(p, expected, &quantity);
	const double value = quantity_to_double(&quantity, 0);

	if (quantity.suffix || value != floor(value) || value < (double)min || value > (double)max)
		parser_fail(p, text.start, "%s must be a whole number from %ju to %ju, not `%.*s`",
			    expected, (uintmax_t)min, (uintmax_t)max, SPAN_FORMAT(text));
	return (uint64_t)value;
}
