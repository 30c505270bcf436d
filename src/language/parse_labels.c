/* Parses and checks the clauses `label` and `summary`. */
#include "language/parser.h"

#include "language/group_key.h"
#include "language/summary.h"

/* The names are those that Prometheus and Alertmanager accept, and that no alert has already. */
static const char *parse_label_name(struct event_parser *p)
{
	static const char *const ALERT_LABELS[] = {"alertname", "instance", "kind"};
	const struct span span = lexer_read_name(p, "a name, as in label team = \"payments\"");
	const char *name = parser_copy_text(p, p->store, span);

	if (strpbrk(name, "-.") || !strncmp(name, "__", 2))
		parser_fail(
			p, span.start,
			"the label name `%s` may have only letters, digits and `_`, and may not "
			"start with `__`",
			name);
	for (size_t i = 0; i < ARRAY_SIZE(ALERT_LABELS); i++)
		if (!strcmp(name, ALERT_LABELS[i]))
			parser_fail(p, span.start,
				    "alerts have a label `%s` already; rename this one", name);
	return name;
}

static const char *parse_text(struct event_parser *p, const char *subject, size_t max_size)
{
	const char *position = p->token.text.start;
	const struct span text = lexer_read_string(p, "text in double quotes");

	if (!text.size || text.size > max_size)
		parser_fail(p, position, "%s must have from 1 to %zu bytes, not %zu", subject,
			    max_size, text.size);
	return text.start;
}

void parse_labels(struct event_parser *p)
{
	struct trumpet_label labels[EVENT_MAX_LABELS];
	uint32_t count = 0;

	do {
		const char *position = p->token.text.start;

		if (count == EVENT_MAX_LABELS)
			parser_fail(p, position, "an event may have at most %d labels",
				    EVENT_MAX_LABELS);
		labels[count].name = parse_label_name(p);
		for (uint32_t i = 0; i < count; i++)
			if (!strcmp(labels[i].name, labels[count].name))
				parser_fail(p, position, "two labels are named `%s`; remove one",
					    labels[i].name);
		if (!is_at_operator(p, EXPR_EQUAL))
			parser_fail_expected(p, "`=` and the label's text", NULL);
		lexer_advance(p);
		labels[count++].value = parse_text(p, "a label's text", EVENT_MAX_LABEL_BYTES);
	} while (lexer_accept_char(p, ','));

	const size_t size = count * sizeof(*labels);

	p->event->labels = memcpy(parser_alloc(p, p->store, size), labels, size);
	p->event->label_count = count;
}

void parse_summary(struct event_parser *p)
{
	p->event->summary = parse_text(p, "a summary", EVENT_MAX_SUMMARY_BYTES);
}

static bool is_key_name(const struct event_def *event, struct span name)
{
	FOR_EACH_FIELD (field, event->per.fields)
		if (span_equals_nocase(name, event_get_key_name(event, field)))
			return true;
	return false;
}

static void check_placeholder(struct event_parser *p, struct span name)
{
	const struct event_def *event = p->event;

	if (is_key_name(event, name) || summary_is_attribute_name(name))
		return;
	for (uint32_t i = 0; i < event->value_count; i++)
		if (span_equals_nocase(name, event->value_names[i]))
			return;
	parser_fail(
		p, p->clause_positions[CLAUSE_SUMMARY],
		"the summary uses `$%.*s`, which is no key in `per` and no reported value; write "
		"${count()} for a value without a name, and $$ for a dollar sign",
		SPAN_FORMAT(name));
}

void labels_check(struct event_parser *p)
{
	const struct event_def *event = p->event;

	for (uint32_t i = 0; i < event->label_count; i++) {
		const char *name = event->labels[i].name;

		if (is_key_name(event, (struct span){name, strlen(name)}))
			parser_fail(p, p->clause_positions[CLAUSE_LABEL],
				    "`%s` is a key in `per`, so alerts have that label already",
				    name);
	}
	for (const char *cursor = event->summary; cursor && *cursor;) {
		const struct summary_part part = summary_read_part(&cursor);

		if (part.is_placeholder)
			check_placeholder(p, part.text);
	}
}

bool event_has_same_labels(const struct event_def *a, const struct event_def *b)
{
	uint32_t match_count = 0;

	for (uint32_t i = 0; i < a->label_count; i++)
		for (uint32_t j = 0; j < b->label_count; j++)
			match_count += !strcmp(a->labels[i].name, b->labels[j].name) &&
				       !strcmp(a->labels[i].value, b->labels[j].value);
	return match_count == a->label_count && match_count == b->label_count;
}
