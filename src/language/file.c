/* Parses and prints event files. */
#include "language/parser.h"

#include <errno.h>

#include "util/hash.h"

/* Slightly less than an arena's first seven blocks, so that little of the last one is wasted. */
enum { MAX_STORE_BYTES = 112 << 10 };

static struct event_store *new_store(struct event_parser *p, struct event_store *holder)
{
	struct event_store *store = event_store_new(holder);

	if (!store)
		parser_fail_no_memory(p);
	return store;
}

static void add_event(struct event_parser *p)
{
	const char *position = p->token.text.start;

	if (p->events.list.count == EVENT_FILE_MAX_EVENTS)
		parser_fail(p, position, "a file may hold at most %d events",
			    EVENT_FILE_MAX_EVENTS);
	if (!p->store || p->store->bytes > MAX_STORE_BYTES) {
		p->store = new_store(p, p->file_store);
		memset(p->expr_cache, 0, sizeof(p->expr_cache));
	}

	const struct event_def *event = parse_event(p);

	if (event_set_find(&p->events, event->name))
		parser_fail(p, position, "`%s` is defined twice in this file; rename one",
			    event->name);
	if (!event_set_add(&p->events, event))
		parser_fail_no_memory(p);
}

/* The caller checks references to templates in other files, with event_set_check_change. */
static void check_installs(struct event_parser *p)
{
	VECTOR_FOR_EACH (install, &p->installs) {
		const struct event_def *template =
			event_set_find(&p->events, install->action->name);
		struct trumpet_error cause;

		if (template &&
		    event_check_install(install->event, install->action, template, &cause))
			parser_fail(p, install->position, "%s", cause.message);
	}
}

[[noreturn]] static void fail_statement(struct event_parser *p)
{
	struct suggestion suggestion = {.input = p->token.text};

	for (int keyword = KEYWORD_EVENT; keyword <= KEYWORD_LET; keyword++)
		suggestion_add(&suggestion, word_get_spelling(WORD_KEYWORD, keyword));
	if (is_at_word(p, WORD_CLAUSE))
		parser_fail(p, suggestion.input.start,
			    "`%s` belongs to an event; put `event NAME` before it",
			    p->token.word->spelling);
	parser_fail_expected(p, "`event`, `template` or `let`", suggestion.best);
}

static void parse_file(struct event_parser *p, struct event_file *file)
{
	if (p->source.size > EVENT_FILE_MAX_BYTES)
		parser_fail(p, p->source.start, "an event file may be at most %d MiB",
			    EVENT_FILE_MAX_BYTES >> 20);
	p->file_store = new_store(p, NULL);
	p->list_store = new_store(p, p->file_store);
	for (lexer_start(p); p->token.kind != TOKEN_END;) {
		p->canonical_text.count = 0;
		memset(p->clause_positions, 0, sizeof(p->clause_positions));
		if (lexer_accept_word(p, WORD_KEYWORD, KEYWORD_LET))
			parse_let(p);
		else if (is_at_word(p, WORD_KEYWORD) && p->token.word->code <= KEYWORD_TEMPLATE)
			add_event(p);
		else
			fail_statement(p);
	}
	check_installs(p);
	if (p->options.clause_positions)
		memcpy(p->options.clause_positions, p->clause_positions,
		       sizeof(p->clause_positions));

	const struct event_def **events =
		parser_alloc(p, p->file_store, p->events.list.count * sizeof(*events));
	for (size_t i = 0; i < p->events.list.count; i++)
		events[i] = p->events.list.items[i];
	*file = (struct event_file){events, p->events.list.count, p->file_store, p->has_read_files};
	p->file_store = NULL;
}

static void parser_free(struct event_parser *p)
{
	event_store_release(p->file_store);
	event_set_free(&p->events);
	map_free(&p->lists_by_name);
	map_free(&p->values_by_name);
	buffer_free(&p->list_text);
	VECTOR_FREE(&p->canonical_text);
	VECTOR_FREE(&p->installs);
	VECTOR_FREE(&p->when_values);
	VECTOR_FREE(&p->show_values);
	VECTOR_FREE(&p->lists);
	VECTOR_FREE(&p->ranges[IPV4]);
	VECTOR_FREE(&p->ranges[IPV6]);
	VECTOR_FREE(&p->operand_stack);
	free(p);
}

int event_file_parse(const char *text, size_t size, const char *origin, struct event_file *file,
		     struct trumpet_error *error)
{
	return event_file_parse_with_options(text, size, origin, (struct event_parse_options){0},
					     file, error);
}

int event_file_parse_with_options(const char *text, size_t size, const char *origin,
				  struct event_parse_options options, struct event_file *file,
				  struct trumpet_error *error)
{
	struct event_parser *const p = calloc(1, sizeof(*p));

	*file = (struct event_file){0};
	if (!p)
		return error_no_memory(error);
	p->source = (struct span){size ? text : "", size};
	p->origin = origin ? origin : "events";
	p->options = options;
	p->error = error;
	if (!setjmp(p->error_jump))
		parse_file(p, file);

	const int rc = p->rc;
	parser_free(p);
	return rc;
}

int event_find_value(const struct event_def *event, const struct expr *expr)
{
	for (uint32_t i = 0; i < event->value_count; i++)
		if (expr_equal(event->values[i], expr))
			return (int)i;
	return -1;
}

int event_check_live(const struct event_def *event, struct trumpet_error *error)
{
	if (!event->spans_capture)
		return 0;
	return error_set(
		error, EINVAL,
		"`%s` has `every all`, which is only for a replay; give it a window, as in "
		"every 1min",
		event->name);
}

static bool is_same_list(const struct named_list *a, const struct named_list *b)
{
	return !memcmp(a->digest, b->digest, sizeof(a->digest));
}

bool event_equal(const struct event_def *a, const struct event_def *b)
{
	if (a->list_count != b->list_count || strcmp(a->definition, b->definition) != 0)
		return false;
	for (uint32_t i = 0; i < a->list_count; i++)
		if (!is_same_list(a->lists[i], b->lists[i]))
			return false;
	return true;
}

static bool list_has_name(const void *list, const void *name)
{
	return !strcmp(((const struct named_list *)list)->name, name);
}

void event_file_print(FILE *out, const struct event_def *const *events, size_t count)
{
	struct map printed = {0}; /* the latest printed list of each name */

	for (size_t i = 0; i < count; i++) {
		for (uint32_t j = 0; j < events[i]->list_count; j++) {
			const struct named_list *list = events[i]->lists[j];
			const uint64_t hash = hash_string(list->name);
			const struct named_list *previous =
				map_find(&printed, hash, list_has_name, list->name);
			if (previous && is_same_list(previous, list))
				continue;
			if (previous)
				map_remove(&printed, hash, previous);
			map_add(&printed, hash,
				(void *)list); /* on failure, it is only printed again */
			named_list_print(out, list);
		}
		fprintf(out, "%s\n", events[i]->definition);
	}
	map_free(&printed);
}
