#include "language/query.h"

#include <errno.h>

#include "language/parser.h"
#include "util/buffer.h"

/* A clause's bit in a mask of allowed clauses is 1 << its enum clause. */
enum {
	ACTION_CLAUSES = 1 << CLAUSE_THEN | 1 << CLAUSE_ON_CLOSE,
	/* With these, an ACK makes a group present in a window that has none of its packets. */
	ACK_VARIABLES = 1 << VAR_RTT | 1 << VAR_RWND | 1 << VAR_SEQ | 1 << VAR_ACK | 1 << VAR_DUP,
};

#define QUERY_PREFIX "event " QUERY_NAME " "
#define CAPTURE_PREFIX "event capture show count() every 100ms then record"

/* Parses `source` as exactly one event. */
static int parse_one_event(struct buffer *source, const char *origin,
			   struct event_parse_options options, const struct event_def **event,
			   struct trumpet_error *error)
{
	const char *text = buffer_cstr(source);
	struct event_file file;

	if (source->failed)
		return error_no_memory(error);

	int rc = event_file_parse_with_options(text, source->bytes.count, origin, options, &file,
					       error);

	if (rc)
		return rc;
	if (file.count == 1)
		*event = event_ref(file.events[0]);
	else
		rc = error_set(error, EINVAL, "%s: give clauses only, without `event NAME`",
			       origin);
	event_file_free(&file);
	return rc;
}

/* Parses `prefix` followed by `text`, in which only `allowed_clauses` may begin. */
static int parse_with_prefix(const char *prefix, const char *text, const char *origin,
			     uint32_t allowed_clauses, struct event_parse_options options,
			     const struct event_def **event, struct trumpet_error *error)
{
	const char *positions[CLAUSE_COUNT];
	SCOPED_BUFFER source = {0};

	options.is_user_input = true;
	options.prefix_size = strlen(prefix);
	options.clause_positions = positions;
	*event = NULL;
	buffer_puts(&source, prefix);
	buffer_puts(&source, text);

	const int rc = parse_one_event(&source, origin, options, event, error);

	for (enum clause clause = 0; !rc && clause < CLAUSE_COUNT; clause++) {
		const char *position = positions[clause];

		if (!position || position < source.bytes.items + options.prefix_size ||
		    allowed_clauses >> clause & 1)
			continue;
		event_unref(*event);
		*event = NULL;
		return error_set(error, EINVAL, "%s: `%.*s` is not allowed here%s", origin,
				 (int)strcspn(position, " \t\r\n"), position,
				 ACTION_CLAUSES >> clause & 1
					 ? "; actions need an event, added with `tem add`"
					 : "");
	}
	return rc;
}

static bool starts_with_word(const char *text, const char *word)
{
	text += strspn(text, " \t\r\n");
	return !strncasecmp(text, word, strlen(word)) && text[strlen(word)] == ' ';
}

int query_parse_clauses(const char *text, struct event_parse_options options,
			const struct event_def **event, struct trumpet_error *error)
{
	if (starts_with_word(text, "event"))
		return error_set(error, EINVAL, "query: give clauses only, without `event NAME`");
	return parse_with_prefix(QUERY_PREFIX, text, QUERY_NAME, ~(uint32_t)ACTION_CLAUSES, options,
				 event, error);
}

int query_parse_capture(const char *text, struct event_parse_options options,
			const struct event_def **event, struct trumpet_error *error)
{
	const bool is_bare_filter = *text && !starts_with_word(text, "where");

	return parse_with_prefix(is_bare_filter ? CAPTURE_PREFIX " where " : CAPTURE_PREFIX " ",
				 text, "filter", 1 << CLAUSE_WHERE, options, event, error);
}

const char *query_get_text(const struct event_def *event)
{
	const char *text = event->definition +
			   strlen(event->has_record_action ? CAPTURE_PREFIX : QUERY_PREFIX);

	return text + (*text == ' ');
}

int query_parse_keys(const char *text, const char *origin, struct key_set *keys,
		     struct trumpet_error *error)
{
	const struct event_def *event;
	const int rc = parse_with_prefix("event keys show count() per ", text, origin, 0,
					 (struct event_parse_options){0}, &event, error);

	if (rc)
		return rc;
	*keys = event->per;
	event_unref(event);
	return 0;
}

/* Appends the lists that `event` uses, and then `definition`. */
static void put_source(struct buffer *out, const struct event_def *event, struct buffer *definition)
{
	struct event_def copy = *event;
	char *text = NULL;
	size_t size;
	FILE *stream = open_memstream(&text, &size);

	copy.definition = buffer_cstr(definition);
	if (stream)
		event_file_print(stream, (const struct event_def *[]){&copy}, 1);
	if (!stream || fclose(stream) || definition->failed)
		out->failed = true;
	else
		buffer_append(out, text, size);
	free(text);
}

/* As parse_one_event, for `definition` with the lists of `event`. */
static int parse_definition(const struct event_def *event, struct buffer *definition,
			    const struct event_def **result, struct trumpet_error *error)
{
	SCOPED_BUFFER source = {0};

	put_source(&source, event, definition);
	return parse_one_event(&source, event->name, (struct event_parse_options){0}, result,
			       error);
}

int query_rename(const struct event_def *event, const char *name, const struct event_def **renamed,
		 struct trumpet_error *error)
{
	SCOPED_BUFFER definition = {0};

	buffer_printf(&definition, "event %s%s", name,
		      event->definition + strlen("event ") + strlen(event->name));
	return parse_definition(event, &definition, renamed, error);
}

/* Returns the text of `clause`, including its keyword; empty if the event has no such clause. */
static struct span find_clause(const char *const positions[CLAUSE_COUNT], enum clause clause)
{
	const char *start = positions[clause];

	if (!start)
		return (struct span){"", 0};

	const char *end = start + strcspn(start, "\n");

	for (enum clause other = 0; other < CLAUSE_COUNT; other++) {
		const char *position = positions[other];

		if (position && position > start && position < end)
			end = position;
	}
	return (struct span){start, (size_t)(end - start)};
}

/* Appends `span` from the end of the first `word` in it, which must be there. */
static void put_text_after(struct buffer *out, struct span span, const char *word)
{
	const char *rest = strstr(span.start, word) + strlen(word);

	buffer_append(out, rest, (size_t)(span.start + span.size - rest));
}

/* Returns 1 + the highest index of a value of `event` that `expr` reads, or 0. */
static uint32_t count_values_read(const struct event_def *event, const struct expr *expr)
{
	if (!expr || expr->kind == EXPR_NUMBER)
		return 0;
	if (expr_is_operator(expr))
		return (uint32_t)max_u64(count_values_read(event, expr->left),
					 count_values_read(event, expr->right));
	return event_find_value(event, expr) + 1;
}

/* Whether reporting `expr` makes an event test groups that have no packet in the window. */
static bool adds_groups(const struct expr *expr)
{
	return expr && (expr->kind == EXPR_PREV || expr->variables & ACK_VARIABLES ||
			adds_groups(expr->left) || adds_groups(expr->right));
}

/* The original `show` can be costly, so it stays only if it decides which groups are tested. */
static void put_show_clause(struct buffer *out, const struct event_def *event, struct span show)
{
	const uint32_t read_count = count_values_read(event, event->when);
	bool keeps_show = !event->when;

	buffer_puts(out, " show ");
	for (uint32_t i = 0; i < read_count; i++)
		buffer_printf(out, "%s%s", i ? ", " : "", event->value_names[i]);
	for (uint32_t i = read_count; i < event->value_count; i++)
		keeps_show |= adds_groups(event->values[i]);
	if (keeps_show && show.size) {
		buffer_puts(out, read_count ? ", " : "");
		put_text_after(out, show, "show");
	} else if (!read_count) {
		buffer_puts(out, "count()");
	}
}

int query_derive_report(const struct event_def *event, const struct event_def **report,
			struct trumpet_error *error)
{
	static const enum clause copied[] = {CLAUSE_WHERE, CLAUSE_PER, CLAUSE_EVERY, CLAUSE_KEEP};
	SCOPED_BUFFER source = {0}, definition = {0};
	const char *positions[CLAUSE_COUNT];
	const struct event_def *reparsed = NULL;

	buffer_puts(&definition, event->definition);
	put_source(&source, event, &definition);

	const int rc = parse_one_event(&source, event->name,
				       (struct event_parse_options){.clause_positions = positions},
				       &reparsed, error);

	if (rc)
		return rc;
	event_unref(reparsed);
	buffer_clear(&definition);
	buffer_printf(&definition, "event %s at %s", event->name,
		      event->side == AT_SOURCE ? "source" : "destination");
	for (size_t i = 0; i < ARRAY_SIZE(copied); i++) {
		const struct span clause = find_clause(positions, copied[i]);

		buffer_puts(&definition, " ");
		buffer_append(&definition, clause.start, clause.size);
	}
	put_show_clause(&definition, event, find_clause(positions, CLAUSE_SHOW));
	if (event->top) {
		buffer_printf(&definition, " top %d by ", EVENT_MAX_TOP);
		put_text_after(&definition, find_clause(positions, CLAUSE_TOP), "by");
	}
	return parse_definition(event, &definition, report, error);
}
