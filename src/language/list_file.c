/*
 * Reads the values of `file("PATH")`. The lexer runs on that file in place of the event file, so
 * values, comments and error positions follow the same rules in both.
 */
#include "language/parser.h"

#include <limits.h>
#include <sys/stat.h>

bool list_file_is_next(const struct event_parser *p)
{
	return span_equals_nocase(p->token.text, "file") &&
	       lexer_is_followed_by(p, p->token.text.size, '(');
}

/* Parses `file("PATH")` up to its `)`, and returns the path to open. */
static const char *parse_path(struct event_parser *p)
{
	const char *position = p->token.text.start, *origin = p->options.path ?: "";

	if (!p->options.reads_files)
		parser_fail(p, position,
			    "file() is not available here; write the values in braces, or add the "
			    "events with `tem add`, which reads the file");
	lexer_advance(p);
	lexer_advance(p);

	const struct span name = lexer_read_string(p, "a path in quotes, as in file(\"nets.txt\")");
	const char *slash = *name.start == '/' ? NULL : strrchr(origin, '/');
	const size_t directory_size = slash ? (size_t)(slash + 1 - origin) : 0;

	if (!name.size || name.size >= PATH_MAX)
		parser_fail(p, position, "the path in file() must have from 1 to %d bytes",
			    PATH_MAX - 1);
	if (!is_at_char(p, ')'))
		parser_fail_expected(p, "`)`", NULL);

	char *path = parser_alloc(p, p->list_store, directory_size + name.size + 1);

	memcpy(mempcpy(path, origin, directory_size), name.start, name.size);
	return path;
}

static void read_text(struct event_parser *p, const char *path, const char *position)
{
	struct trumpet_error cause;
	struct stat status;

	/* A pipe could block, and would be empty when the events are reloaded. */
	if (!stat(path, &status) && !S_ISREG(status.st_mode))
		parser_fail(p, position, "%s is not a regular file", path);
	buffer_clear(&p->list_text);
	if (buffer_read_file(&p->list_text, path, EVENT_FILE_MAX_BYTES, &cause))
		parser_fail(p, position, "%s", cause.message);
	p->list_file_bytes += p->list_text.bytes.count;
	if (p->list_file_bytes > EVENT_FILE_MAX_BYTES)
		parser_fail(p, position, "the files that file() reads may total at most %d MiB",
			    EVENT_FILE_MAX_BYTES >> 20);
}

static bool is_at_separator(const struct event_parser *p)
{
	return is_at_char(p, ',') || is_at_char(p, ';');
}

/* A spreadsheet may put a value in quotes. Only the text between them is scanned. */
static void parse_quoted_element(struct event_parser *p, list_element_parser *parse_element,
				 struct value_list_state *state)
{
	const struct span source = p->source, quoted = p->token.text;

	p->source.size = (size_t)(quoted.start + quoted.size - 1 - source.start);
	lexer_skip_to(p, quoted.start + 1);
	if (p->token.kind != TOKEN_END)
		parse_element(p, state);
	if (p->token.kind != TOKEN_END)
		parser_fail_expected(p, "one value between the quotes", NULL);
	p->source = source;
	lexer_skip_to(p, quoted.start + quoted.size);
}

static void parse_elements(struct event_parser *p, list_element_parser *parse_element,
			   struct value_list_state *state)
{
	for (const size_t empty_size = p->canonical_text.count; p->token.kind != TOKEN_END;) {
		if (is_at_separator(p) || span_equals_nocase(p->token.text, "\"\"")) {
			lexer_skip_to(p, p->token.text.start + p->token.text.size);
			continue;
		}
		if (p->canonical_text.count > empty_size)
			lexer_append_text(p, ", ");
		p->omits_space = true;
		if (p->token.kind == TOKEN_STRING)
			parse_quoted_element(p, parse_element, state);
		else
			parse_element(p, state);
		if (p->token.kind != TOKEN_END && !is_at_separator(p) && !lexer_is_after_gap(p))
			parser_fail_expected(p, "a comma, a space or a line end", NULL);
	}
}

void list_file_parse(struct event_parser *p, list_element_parser *parse_element,
		     struct value_list_state *state)
{
	const char *position = p->token.text.start, *origin = p->origin;
	const struct span source = p->source;
	const size_t canonical_size = p->canonical_text.count;
	const bool has_space = p->token.is_after_space && !p->omits_space;
	const char *path = parse_path(p), *end = p->token.text.start + 1;

	read_text(p, path, position);
	p->canonical_text.count = canonical_size;
	lexer_append_text(p, has_space ? " {" : "{");
	p->has_read_files = p->is_in_list_file = true;
	p->origin = path;
	p->source = (struct span){buffer_cstr(&p->list_text), p->list_text.bytes.count};
	lexer_start(p);
	parse_elements(p, parse_element, state);
	p->is_in_list_file = false;
	p->origin = origin;
	p->source = source;
	if (p->canonical_text.items[p->canonical_text.count - 1] == '{')
		parser_warn(p, position, "%s has no values, so the list is empty", path);
	lexer_append_text(p, "}");
	p->omits_space = false;
	lexer_skip_to(p, end);
}
