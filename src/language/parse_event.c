/* Parses one event or template: its clauses, defaults and reported values. */
#include "language/parser.h"

enum {
	/* The sender measures these best, so events that read them default to `at source`. */
	SENDER_VARIABLES = 1 << VAR_IS_LOST | 1 << VAR_IS_REORDERED | 1 << VAR_IS_BURST |
			   1 << VAR_RTT | 1 << VAR_RWND | 1 << VAR_SEQ | 1 << VAR_ACK |
			   1 << VAR_DUP | 1 << VAR_IS_UNANSWERED,
};

static uint64_t parse_duration(struct event_parser *p)
{
	struct quantity quantity;
	struct trumpet_error cause;
	uint64_t ns = 0;
	const struct span text = lexer_read_quantity(p, "a duration such as 10ms", &quantity);

	if (quantity_to_ns(&quantity, text, &ns, &cause))
		parser_fail(p, text.start, "%s", cause.message);
	return ns;
}

[[noreturn]] static void fail_comma_in_number(struct event_parser *p, const char *position)
{
	parser_fail(
		p, position,
		"a number has no commas; write 10000 for ten thousand and 1.5 for one and a half");
}

static struct parsed_expr parse_group_value(struct event_parser *p)
{
	const struct parsed_expr value = parse_expr(p);

	parser_require_group_value(p, &value);
	if (!p->flow_state.missing_keys)
		p->flow_state.flow_part = value.flow_part;
	p->flow_state.missing_keys |= value.missing_keys;
	return value;
}

static void parse_where(struct event_parser *p)
{
	const struct parsed_expr where = parse_expr(p);

	if (where.group_part.size)
		parser_fail(
			p, where.group_part.start,
			"`where` tests each packet, but `%.*s` is known only at the window's end; "
			"test it in `when`",
			SPAN_FORMAT(where.group_part));
	parser_require_condition(p, &where);
	where_split(p, where.expr);
}

static void parse_when(struct event_parser *p)
{
	p->is_in_when = true;
	const struct parsed_expr when = parse_group_value(p);
	p->is_in_when = false;
	parser_require_condition(p, &when);
	p->event->when = when.expr;

	const char *comma_position = p->token.text.start;
	if (!lexer_accept_char(p, ','))
		return;
	if (p->token.kind == TOKEN_NUMBER && !p->token.is_after_space)
		fail_comma_in_number(p, comma_position);
	parser_fail(p, comma_position, "`when` has one condition; join several with `and` or `or`");
}

static void parse_show(struct event_parser *p)
{
	do {
		struct reported_value item = {.position = p->token.text.start,
					      .name_start = p->canonical_text.count +
							    p->token.is_after_space};
		const bool follows_comma = p->show_values.count && !p->token.is_after_space;
		item.expr = parse_group_value(p).expr;
		if (follows_comma && item.expr->kind == EXPR_NUMBER && is_digit(*item.position))
			fail_comma_in_number(p, item.position);
		item.name_size = p->canonical_text.count - item.name_start;
		if (lexer_accept_word(p, WORD_KEYWORD, KEYWORD_AS)) {
			const struct span name = lexer_read_name(p, "a name for the value");
			item = (struct reported_value){item.expr,
						       p->canonical_text.count - name.size,
						       name.size, name.start};
		}
		PARSER_PUSH(p, &p->show_values, item);
	} while (lexer_accept_char(p, ','));
}

static void parse_per(struct event_parser *p)
{
	p->event->per = parse_keys(p);
}

static bool is_at_unreserved_word(const struct event_parser *p, const char *spelling)
{
	return p->token.kind == TOKEN_WORD && span_equals_nocase(p->token.text, spelling);
}

static void parse_every(struct event_parser *p)
{
	const char *position = p->token.text.start;
	const struct named_value *value = named_value_peek(p);

	if (is_at_unreserved_word(p, "all") && !(value && value->quantity.suffix)) {
		lexer_consume(p, p->token.text, "all");
		p->event->every_ns = EVERY_ALL_NS;
		p->event->spans_capture = true;
		return;
	}

	const uint64_t ns = parse_duration(p);

	if (ns < NS_PER_MS || ns > 3600 * NS_PER_S || ns % NS_PER_MS)
		parser_fail(p, position,
			    "a window is a whole number of milliseconds from 1ms to 1h, not `%.*s`",
			    SPAN_FORMAT(lexer_span_from(p, position)));
	p->event->every_ns = ns;
}

static void parse_keep(struct event_parser *p)
{
	p->event->keep_ns = parse_duration(p);
}

static void parse_top(struct event_parser *p)
{
	p->event->top = (uint32_t)lexer_read_integer(p, "the number of groups", 1, EVENT_MAX_TOP);
	lexer_expect_keyword(p, KEYWORD_BY,
			     "`by` and a value to rank on, as in top 10 by sum(volume)");
	p->event->top_by = parse_group_value(p).expr;
}

static void parse_at(struct event_parser *p)
{
	if (lexer_accept_word(p, WORD_KEYWORD, KEYWORD_SOURCE))
		p->event->side = AT_SOURCE;
	else
		lexer_expect_keyword(p, KEYWORD_DESTINATION, "`source` or `destination`");
}

static void parse_for(struct event_parser *p)
{
	p->event->for_ns = parse_duration(p);
}

static void parse_hold(struct event_parser *p)
{
	p->event->hold_ns = parse_duration(p);
}

static const char *parse_hook_name(struct event_parser *p)
{
	const struct span name = lexer_read_name(p, "the name of a hook in the settings");

	if (is_at_char(p, ':') || is_at_operator(p, EXPR_DIVIDE))
		parser_fail(p, p->token.text.start,
			    "an event only names a hook; its command or URL goes in the settings");
	return parser_copy_text(p, p->store, name);
}

static struct event_action parse_action(struct event_parser *p)
{
	struct event_action action = {.kind = ACTION_RECORD};

	if (lexer_accept_word(p, WORD_KEYWORD, KEYWORD_RECORD)) {
		p->event->has_record_action = true;
	} else if (lexer_accept_word(p, WORD_KEYWORD, KEYWORD_NOTIFY)) {
		action.kind = ACTION_NOTIFY;
		action.name = parse_hook_name(p);
	} else if (lexer_accept_word(p, WORD_KEYWORD, KEYWORD_INSTALL)) {
		action.kind = ACTION_INSTALL;
		action.name =
			parser_copy_text(p, p->store, lexer_read_name(p, "the name of a template"));
		lexer_expect_keyword(p, KEYWORD_LASTING,
				     "`lasting` and a duration, as in lasting 10s");
		const char *position = p->token.text.start;
		action.lasting_ns = parse_duration(p);
		if (!action.lasting_ns)
			parser_fail(p, position, "a template that lasts no time could never fire");
	} else {
		struct suggestion suggestion = {.input = p->token.text};
		for (int keyword = KEYWORD_INSTALL; keyword <= KEYWORD_RECORD; keyword++)
			suggestion_add(&suggestion, word_get_spelling(WORD_KEYWORD, keyword));
		parser_fail_expected(p, "`install`, `notify` or `record`", suggestion.best);
	}
	return action;
}

static struct event_action parse_close_action(struct event_parser *p)
{
	lexer_expect_keyword(p, KEYWORD_NOTIFY, "`notify`, the only action of `on close`");
	return (struct event_action){.kind = ACTION_NOTIFY_CLOSE, .name = parse_hook_name(p)};
}

/* Appends a comma-separated list to the event's actions, which `then` and `on close` share. */
static void parse_actions(struct event_parser *p,
			  struct event_action (*parse_one)(struct event_parser *p))
{
	struct event_action actions[EVENT_MAX_ACTIONS];
	const char *positions[EVENT_MAX_ACTIONS];
	struct event_def *event = p->event;
	const uint32_t first_index = event->action_count;

	for (uint32_t i = 0; i < first_index; i++)
		actions[i] = event->actions[i];
	do {
		if (event->action_count == EVENT_MAX_ACTIONS)
			parser_fail(p, p->token.text.start, "an event may have at most %d actions",
				    EVENT_MAX_ACTIONS);
		positions[event->action_count] = p->token.text.start;
		actions[event->action_count++] = parse_one(p);
	} while (lexer_accept_char(p, ','));

	const size_t size = event->action_count * sizeof(*actions);
	event->actions = memcpy(parser_alloc(p, p->store, size), actions, size);
	for (uint32_t i = first_index; i < event->action_count; i++)
		if (actions[i].kind == ACTION_INSTALL)
			PARSER_PUSH(p, &p->installs,
				    (struct install_reference){event, &event->actions[i],
							       positions[i]});
}

static void parse_then(struct event_parser *p)
{
	parse_actions(p, parse_action);
}

static void parse_on_close(struct event_parser *p)
{
	if (!is_at_unreserved_word(p, "close"))
		parser_fail_expected(p, "`close`, as in on close notify HOOK", NULL);
	lexer_consume(p, p->token.text, "close");
	parse_actions(p, parse_close_action);
}

static const struct {
	void (*parse)(struct event_parser *p);
	const char *duplicate_hint;
} CLAUSE_PARSERS[CLAUSE_COUNT] = {
	[CLAUSE_WHERE] = {parse_where, "join the two with `and` or `or`"},
	[CLAUSE_WHEN] = {parse_when, "join the two with `and` or `or`"},
	[CLAUSE_SHOW] = {parse_show, "list the values in one, with commas"},
	[CLAUSE_PER] = {parse_per, "list the keys in one, with commas"},
	[CLAUSE_EVERY] = {parse_every, "remove one"},
	[CLAUSE_KEEP] = {parse_keep, "remove one"},
	[CLAUSE_TOP] = {parse_top, "remove one"},
	[CLAUSE_AT] = {parse_at, "remove one"},
	[CLAUSE_FOR] = {parse_for, "remove one"},
	[CLAUSE_HOLD] = {parse_hold, "remove one"},
	[CLAUSE_THEN] = {parse_then, "list the actions in one, with commas"},
	[CLAUSE_ON_CLOSE] = {parse_on_close, "list the actions in one, with commas"},
	[CLAUSE_LABEL] = {parse_labels, "list the labels in one, with commas"},
	[CLAUSE_SUMMARY] = {parse_summary, "remove one"},
};

/* Returns the first word of the clause that starts at the current token, or NULL. */
static const struct reserved_word *peek_clause(const struct event_parser *p)
{
	static const struct reserved_word UNRESERVED[] = {
		{"on", WORD_CLAUSE, CLAUSE_ON_CLOSE},
		{"label", WORD_CLAUSE, CLAUSE_LABEL},
		{"summary", WORD_CLAUSE, CLAUSE_SUMMARY},
	};

	if (is_at_word(p, WORD_CLAUSE))
		return p->token.word;
	for (size_t i = 0; i < ARRAY_SIZE(UNRESERVED); i++)
		if (is_at_unreserved_word(p, UNRESERVED[i].spelling))
			return &UNRESERVED[i];
	return NULL;
}

static void parse_clauses(struct event_parser *p)
{
	for (const struct reserved_word *word; (word = peek_clause(p));) {
		if (p->clause_positions[word->code])
			parser_fail(p, p->token.text.start, "`%s` has a second `%s`; %s",
				    p->event->name, word->spelling,
				    CLAUSE_PARSERS[word->code].duplicate_hint);
		p->clause_positions[word->code] = p->token.text.start;
		lexer_consume(p, p->token.text, word->spelling);
		CLAUSE_PARSERS[word->code].parse(p);
	}
	if (p->token.kind == TOKEN_END ||
	    (is_at_word(p, WORD_KEYWORD) && p->token.word->code <= KEYWORD_LET))
		return;

	struct suggestion suggestion = {.input = p->token.text};
	suggestion_add_words(&suggestion, 1 << WORD_CLAUSE);
	suggestion_add(&suggestion, "label");
	suggestion_add(&suggestion, "summary");
	for (int keyword = KEYWORD_EVENT; keyword <= KEYWORD_OR; keyword++)
		suggestion_add(&suggestion, word_get_spelling(WORD_KEYWORD, keyword));
	if (is_at_word(p, WORD_KEYWORD) && p->token.word->code == KEYWORD_AS)
		parser_fail(p, suggestion.input.start, "only the values of `show` take a name");
	parser_fail_expected(
		p,
		"a clause (where, when, show, per, every, keep, top, at, for, hold, then, "
		"on close, label or summary)",
		suggestion.best);
}

/* Adds `item` to the event's reported values, unless it is a duplicate. */
static void add_value(struct event_parser *p, const struct reported_value *item, const char **names,
		      const struct expr **values)
{
	const struct span name = {p->canonical_text.items + item->name_start, item->name_size};
	struct event_def *event = p->event;

	if (name.size > EVENT_MAX_VALUE_NAME)
		parser_fail(p, item->position,
			    "a reported value's text may have at most %d characters; use a "
			    "list, or name it with `as`",
			    EVENT_MAX_VALUE_NAME);
	for (uint32_t i = 0; i < event->value_count; i++) {
		if (strncmp(names[i], name.start, name.size) != 0 || names[i][name.size])
			continue;
		if (expr_equal(values[i], item->expr))
			return;
		parser_fail(p, item->position, "two values are named `%s`; rename one", names[i]);
	}
	if (event->value_count == EVENT_MAX_VALUES)
		parser_fail(p, item->position, "an event may report at most %d values",
			    EVENT_MAX_VALUES);
	names[event->value_count] = parser_copy_text(p, p->store, name);
	values[event->value_count++] = item->expr;
}

static void set_values(struct event_parser *p)
{
	const size_t capacity =
		min_u64(p->when_values.count + p->show_values.count, EVENT_MAX_VALUES);
	const char **names = parser_alloc(p, p->store, 2 * capacity * sizeof(void *));
	const struct expr **values = (const struct expr **)(names + capacity);

	for (size_t i = 0; i < p->when_values.count; i++)
		add_value(p, &p->when_values.items[i], names, values);
	for (size_t i = 0; i < p->show_values.count; i++)
		add_value(p, &p->show_values.items[i], names, values);
	p->event->value_names = names;
	p->event->values = values;

	uint8_t *units = parser_alloc(p, p->store, p->event->value_count);

	for (uint32_t i = 0; i < p->event->value_count; i++)
		units[i] = (uint8_t)units_get_display_unit(values[i]);
	p->event->value_units = units;
}

static void set_defaults(struct event_parser *p)
{
	struct event_def *event = p->event;
	uint32_t variables = event->when ? event->when->variables : 0;

	for (size_t i = 0; !event->when && i < p->show_values.count; i++)
		variables |= p->show_values.items[i].expr->variables;
	/* An unanswered SYN may never have reached its destination. */
	variables |= event->guard ? event->guard->variables & 1 << VAR_IS_UNANSWERED : 0;
	if (!p->clause_positions[CLAUSE_AT] && variables & SENDER_VARIABLES)
		event->side = AT_SOURCE;
	if (!p->clause_positions[CLAUSE_FOR] && !event->spans_capture)
		event->for_ns = event->every_ns;
}

/* Rejects what needs a second window, for an event with `every all`. */
static void check_single_window(struct event_parser *p)
{
	const struct event_def *event = p->event;
	const char *feature = p->uses_prev			 ? "prev"
			      : p->uses_ewma			 ? "ewma"
			      : p->clause_positions[CLAUSE_KEEP] ? "keep"
			      : p->clause_positions[CLAUSE_FOR]	 ? "for"
			      : event->is_template		 ? "template"
			      : event->has_record_action	 ? "record"
								 : NULL;

	for (uint32_t i = 0; i < event->action_count; i++)
		if (event->actions[i].kind == ACTION_INSTALL)
			feature = "install";
	if (feature)
		parser_fail(
			p, p->clause_positions[CLAUSE_EVERY],
			"`every all` is one window over the capture, so it does not go with `%s`",
			feature);
}

static void set_source(struct event_parser *p)
{
	struct event_def *event = p->event;
	const size_t size = p->lists.count * sizeof(*p->lists.items);

	event->definition = parser_copy_text(
		p, p->store, (struct span){p->canonical_text.items, p->canonical_text.count});
	event->list_count = (uint32_t)p->lists.count;
	if (!size)
		return;
	event->lists = memcpy(parser_alloc(p, p->store, size), p->lists.items, size);
	if (!p->store->children.count && !event_store_hold(p->store, p->list_store))
		parser_fail_no_memory(p);
}

struct event_def *parse_event(struct event_parser *p)
{
	struct event_def *event = parser_alloc(p, p->store, sizeof(*event));

	*event = (struct event_def){
		.is_template = p->token.word->code == KEYWORD_TEMPLATE,
		.every_ns = 10 * NS_PER_MS,
		.hold_ns = NS_PER_S,
		.store = p->store,
	};
	p->event = event;
	p->when_values.count = p->show_values.count = p->lists.count = 0;
	p->term_count = p->flow_state.missing_keys = 0;
	p->uses_prev = p->uses_ewma = p->uses_progress = false;
	lexer_advance(p);

	const bool is_clause_word = is_at_word(p, WORD_CLAUSE);
	const struct span name = lexer_read_name(p, "a name for the event");
	event->name = parser_copy_text(p, p->store, name);
	if (is_clause_word && word_find(name) && !peek_clause(p))
		parser_fail(p, name.start, "the event needs a name before `%s`", event->name);
	parse_clauses(p);
	if (!event->when && !p->show_values.count)
		parser_fail(p, name.start,
			    "`%s` needs `when`, to fire on a condition, or `show`, to "
			    "report every window",
			    event->name);

	parser_require_flow_keys(p, &p->flow_state, &event->per);
	if (event->spans_capture)
		check_single_window(p);
	set_values(p);
	slices_check(p);
	labels_check(p);
	set_defaults(p);
	set_source(p);
	if (p->options.is_user_input)
		protocols_check(p);
	satisfiability_check(p);
	return event;
}
