/* Parses field tests and their value lists. */
#include "language/parser.h"

#include <sodium.h>

#include "language/print.h"
#include "language/sets.h"
#include "util/hash.h"

/* The state of reading values into the parser's `ranges`. */
struct value_list_state {
	bool is_in_let;
	enum field field; /* determines the values' type; a `let` infers it from its values */
	bool has_field;
	/* `field` is the source field, and the destination field is tested too */
	bool tests_both_ends;
};

static bool list_has_name(const void *item, const void *key)
{
	const char *name = ((const struct list_symbol *)item)->named.name;
	const struct span *span = key;

	return !strncmp(name, span->start, span->size) && !name[span->size];
}

static struct list_symbol *find_list(const struct event_parser *p, struct span name)
{
	return map_find(&p->lists_by_name, hash_bytes(name.start, name.size), list_has_name, &name);
}

static const char *describe_field_type(enum field field)
{
	if (is_address_field(field))
		return "an address or a prefix";
	if (MAC_FIELDS >> field & 1)
		return "a MAC address, such as 52:54:00:12:34:56";
	if (field == FIELD_DIRECTION)
		return "`ingress` or `egress`";
	if (field == FIELD_DNS_RCODE)
		return "a response code's name or number";
	return field == FIELD_PROTOCOL ? "a protocol's name or number" : "a number";
}

/* Fails unless values of `kind`, up to `highest`, are valid for the field. */
static void require_field_type(struct event_parser *p, struct value_list_state *state,
			       struct span text, enum filter_value_kind kind, u128 highest)
{
	static const enum field WIDEST[] = {[FILTER_VALUE_NUMBER] = FIELD_VNI,
					    [FILTER_VALUE_PROTOCOL] = FIELD_PROTOCOL,
					    [FILTER_VALUE_ADDRESS] = FIELD_SRC_IP,
					    [FILTER_VALUE_MAC] = FIELD_SRC_MAC};

	if (state->is_in_let &&
	    (!state->has_field || (kind == FILTER_VALUE_PROTOCOL && state->field == FIELD_VNI)))
		state->field = WIDEST[kind];
	state->has_field = true;

	const enum field field = state->field;
	if ((kind == FILTER_VALUE_ADDRESS) != is_address_field(field) ||
	    (kind == FILTER_VALUE_MAC) != (MAC_FIELDS >> field & 1) ||
	    (kind == FILTER_VALUE_PROTOCOL && field != FIELD_PROTOCOL))
		parser_fail(p, text.start, "`%.*s` is not %s%s", SPAN_FORMAT(text),
			    describe_field_type(field),
			    state->is_in_let ? ", as the values before it are" : "");
	if (kind != FILTER_VALUE_ADDRESS && highest > field_get_max(field, IPV4))
		parser_fail(p, text.start, "`%.*s` is out of range; %s goes from 0 to %u",
			    SPAN_FORMAT(text), state->is_in_let ? "a value" : field_get_name(field),
			    (unsigned)field_get_max(field, IPV4));
}

static void add_range(struct event_parser *p, enum family family, struct value_range range)
{
	if (++p->range_count > EVENT_FILE_MAX_VALUES)
		parser_fail(p, p->previous_end,
			    "the lists and filters of a file may hold at most %d values",
			    EVENT_FILE_MAX_VALUES);
	PARSER_PUSH(p, &p->ranges[family], range);
}

/* Normalises the parser's `ranges` and moves them into `set`, allocated from `store`. */
static void move_ranges(struct event_parser *p, struct event_store *store, struct value_set *set)
{
	for (int family = 0; family < FAMILIES; family++) {
		const uint32_t count =
			ranges_normalize(p->ranges[family].items, p->ranges[family].count);
		const size_t size = count * sizeof(struct value_range);
		set->count[family] = count;
		if (count)
			set->ranges[family] =
				memcpy(parser_alloc(p, store, size), p->ranges[family].items, size);
		p->ranges[family].count = 0;
	}
}

static void push_tests(struct event_parser *p, const struct value_list_state *state,
		       const struct value_set *set, uint64_t hash)
{
	struct expr node = {.kind = EXPR_IN, .is_condition = true, .set = set, .hash = hash};

	for (node.field = state->field; node.field <= state->field + state->tests_both_ends;
	     node.field++) {
		const struct expr *test = expr_intern(p, node);
		PARSER_PUSH(p, &p->operand_stack, test);
	}
}

/* An event refers to a named list in place, but another list copies its values. */
static void use_list(struct event_parser *p, struct value_list_state *state,
		     struct list_symbol *list, struct span name)
{
	const struct value_set *set = &list->named.set;

	if (value_set_count_ranges(set))
		require_field_type(p, state, name, list->kind,
				   set->count[IPV4] ? set->ranges[IPV4][set->count[IPV4] - 1].high
						    : 0);
	if (state->is_in_let) {
		for (int family = 0; family < FAMILIES; family++)
			for (uint32_t i = 0; i < set->count[family]; i++)
				add_range(p, family, set->ranges[family][i]);
		return;
	}
	if (++p->term_count > EVENT_MAX_TERMS)
		parser_fail(p, name.start, "an event may have at most %d terms", EVENT_MAX_TERMS);
	if (list->last_user != p->event)
		PARSER_PUSH(p, &p->lists, &list->named);
	list->last_user = p->event;
	push_tests(p, state, set, list->hash);
}

void parse_prefix_lengths(struct event_parser *p, uint8_t lengths[FAMILIES])
{
	lengths[IPV4] = 32;
	lengths[IPV6] = 128;
	if (!is_at_operator(p, EXPR_DIVIDE))
		return;
	lexer_advance(p);
	const char *position = p->token.text.start;
	lengths[IPV4] = (uint8_t)lexer_read_integer(p, "a prefix length", 0, 128);
	lengths[IPV6] = 64;
	if (lengths[IPV4] > 32)
		parser_fail(p, position,
			    "the first length is for IPv4, so at most 32; for IPv6, write /24/%u",
			    lengths[IPV4]);
	if (is_at_operator(p, EXPR_DIVIDE)) {
		lexer_advance(p);
		lengths[IPV6] = (uint8_t)lexer_read_integer(p, "an IPv6 prefix length", 0, 128);
	}
}

static bool has_same_type(enum field a, enum field b)
{
	static const uint32_t types[] = {ADDRESS_FIELDS, MAC_FIELDS, TEXT_FIELDS,
					 FIELD_BIT(SRC_PORT) | FIELD_BIT(DST_PORT) |
						 FIELD_BIT(SERVER_PORT)};

	for (size_t i = 0; i < ARRAY_SIZE(types); i++)
		if (types[i] >> a & 1)
			return types[i] >> b & 1;
	return a == b;
}

enum field parse_parameter_name(struct event_parser *p, enum field field)
{
	const char *position = p->token.text.start;

	if (!p->event->is_template)
		parser_fail(p, position,
			    "only a template may use a $key; start it with `template`");
	lexer_advance(p);

	if (parser_is_at_attribute(p) && !p->token.is_after_space) {
		const char *name = parse_attribute_name(p, true);

		if (!has_same_type(FIELD_ATTRIBUTE, field))
			parser_fail(p, position, "$%s is no value for %s", name,
				    field_get_name(field));
		return FIELD_ATTRIBUTE;
	}

	const int key = word_get_field(p->token.word);

	if (key < 0 || key >= EITHER_IP || p->token.is_after_space)
		parser_fail(p, position, "expected a key after `$`, such as $srcIP or $serverPort");
	if (!has_same_type(key, field))
		parser_fail(p, position, "$%s is no value for %s", field_get_name(key),
			    field < FIELD_ATTRIBUTE ? field_get_name(field) : "an attribute");
	lexer_advance(p);
	p->event->parameters |= 1U << key;
	return key;
}

/* A $key matches every value until event_instantiate substitutes the group's. */
static void parse_parameter(struct event_parser *p, const struct value_list_state *state)
{
	uint8_t lengths[FAMILIES];

	if (state->is_in_let)
		parser_fail(p, p->token.text.start,
			    "only a template may use a $key; start it with `template`");

	const enum field key = parse_parameter_name(p, state->field);

	if (is_address_field(key))
		parse_prefix_lengths(p, lengths);
	add_range(p, IPV4, (struct value_range){0, field_get_max(key, IPV4)});
}

[[noreturn]] static void fail_unknown_value(struct event_parser *p,
					    const struct value_list_state *state, struct span name)
{
	struct suggestion suggestion = {.input = name};

	if (p->is_in_list_file)
		parser_fail(p, name.start,
			    "expected %s, found `%.*s`; start a heading or a comment with `#`",
			    state->has_field ? describe_field_type(state->field) : "a value",
			    SPAN_FORMAT(name));
	if (named_value_peek(p))
		parser_fail(p, name.start, "`%.*s` is %s, which is not a value of a field",
			    SPAN_FORMAT(name), named_value_peek(p)->spelling);
	for (size_t i = 0; i < p->lists_by_name.capacity; i++)
		if (p->lists_by_name.slots[i].item)
			suggestion_add(
				&suggestion,
				((struct list_symbol *)p->lists_by_name.slots[i].item)->named.name);
	if (state->is_in_let || state->field == FIELD_PROTOCOL)
		suggestion_add_protocols(&suggestion);
	suggestion_add_values(&suggestion, state->field);
	if (suggestion.best)
		parser_fail(p, name.start, "unknown name `%.*s`; did you mean `%s`?",
			    SPAN_FORMAT(name), suggestion.best);
	parser_fail(p, name.start,
		    "expected %s, or a list that an earlier `let` names, found `%.*s`",
		    state->has_field ? describe_field_type(state->field) : "a value",
		    SPAN_FORMAT(name));
}

static struct filter_value parse_filter_value(struct event_parser *p,
					      const struct value_list_state *state)
{
	const struct span text = lexer_peek_lexeme(p, true);
	struct trumpet_error cause;
	struct filter_value item;

	if (!text.size)
		parser_fail_expected(
			p, state->has_field ? describe_field_type(state->field) : "a value", NULL);
	const int named = field_find_value(state->is_in_let ? FIELD_DNS_RCODE : state->field, text);

	if (named >= 0) {
		item = (struct filter_value){FILTER_VALUE_NUMBER, IPV4, {named, named}};
	} else if (filter_value_parse(text, &item, &cause)) {
		if (!state->is_in_let && MAC_FIELDS >> state->field & 1 &&
		    (is_digit(*text.start) || memchr(text.start, ':', text.size)))
			parser_fail(p, text.start, "`%.*s` is not %s", SPAN_FORMAT(text),
				    describe_field_type(state->field));
		if (is_letter(*text.start) && !memchr(text.start, ':', text.size))
			fail_unknown_value(p, state, text);
		parser_fail(p, text.start, "%s", cause.message);
	}
	lexer_consume(p, text, NULL);
	for (size_t i = p->canonical_text.count - text.size; i < p->canonical_text.count; i++)
		p->canonical_text.items[i] = to_lower_ascii(p->canonical_text.items[i]);
	return item;
}

/* Parses a value, a range, a $key or the name of a list. */
static void parse_list_element(struct event_parser *p, struct value_list_state *state)
{
	const char *start = p->token.text.start;
	struct trumpet_error cause;

	if (!p->is_in_list_file && is_at_char(p, '$')) {
		parse_parameter(p, state);
		return;
	}
	struct list_symbol *list = p->token.kind == TOKEN_WORD && !p->is_in_list_file
					   ? find_list(p, lexer_peek_lexeme(p, true))
					   : NULL;
	if (list) {
		use_list(p, state, list, lexer_read_name(p, "a list"));
		return;
	}
	struct filter_value item = parse_filter_value(p, state);
	if (p->token.kind == TOKEN_DOTS) {
		lexer_advance(p);
		const struct filter_value last = parse_filter_value(p, state);
		if (filter_value_extend(&item, &last, lexer_span_from(p, start), &cause))
			parser_fail(p, start, "%s", cause.message);
	}
	require_field_type(p, state, lexer_span_from(p, start), item.kind, item.range.high);
	add_range(p, item.family, item.range);
}

static void parse_values(struct event_parser *p, struct value_list_state *state)
{
	if (list_file_is_next(p))
		return list_file_parse(p, parse_list_element, state);
	if (!lexer_accept_char(p, '{')) {
		parse_list_element(p, state);
		if (is_at_char(p, ',') && !p->call_depth && !p->clause_positions[CLAUSE_SHOW])
			parser_fail(p, p->token.text.start,
				    "put several values in braces, as in {80, 443}, and join tests "
				    "with `and` or `or`");
		return;
	}
	while (!is_at_char(p, '}')) {
		parse_list_element(p, state);
		if (!lexer_accept_char(p, ',') && !lexer_accept_implicit_comma(p))
			break;
	}
	lexer_expect_char(p, '}', "`,` or `}`");
}

/* Parses `< N`, `<= N`, `> N` or `>= N` into a range. */
static void parse_bound(struct event_parser *p, enum field field, enum expr_kind kind)
{
	const char *position = p->token.text.start;
	const uint64_t max = (uint64_t)field_get_max(field, IPV4);

	if ((ADDRESS_FIELDS | MAC_FIELDS) >> field & 1)
		parser_fail(p, position,
			    "addresses have no order here; use a prefix, or a range LOW..HIGH");
	lexer_advance(p);
	const uint64_t bound =
		lexer_read_integer(p, field_get_name(field), kind == EXPR_LESS,
				   max - (kind == EXPR_GREATER) + (kind == EXPR_LESS));
	if (kind == EXPR_LESS || kind == EXPR_LESS_EQUAL)
		add_range(p, IPV4, (struct value_range){0, bound - (kind == EXPR_LESS)});
	else
		add_range(p, IPV4, (struct value_range){bound + (kind == EXPR_GREATER), max});
}

bool parse_test_operator(struct event_parser *p, const char *subject)
{
	const bool is_negated = is_at_operator(p, EXPR_NOT) || is_at_operator(p, EXPR_NOT_EQUAL);

	if (is_at_operator(p, EXPR_EQUAL) || is_at_operator(p, EXPR_NOT_EQUAL)) {
		lexer_advance(p);
	} else if (is_negated) {
		lexer_advance(p);
		lexer_expect_keyword(p, KEYWORD_IN, "`in` after `not`");
	} else if (!lexer_accept_word(p, WORD_KEYWORD, KEYWORD_IN)) {
		parser_fail(p, p->previous_end, "expected `=`, `!=` or `in` after `%s`%s", subject,
			    p->call_depth ? "; to count its values, use distinct(KEY)"
			    : p->clause_positions[CLAUSE_SHOW] ? "; to report it, name it in `per`"
							       : "");
	}
	return is_negated;
}

/*
 * Parses what follows a field. Pushes tests of named lists on `operand_stack`. Returns whether the
 * test is negated.
 */
static bool parse_comparison(struct event_parser *p, const struct reserved_word *word,
			     struct value_list_state *state)
{
	if (p->token.kind == TOKEN_OPERATOR && p->token.operation >= EXPR_LESS) {
		parse_bound(p, state->field, p->token.operation);
		return false;
	}

	const bool is_negated = parse_test_operator(p, word->spelling);

	parse_values(p, state);
	return is_negated;
}

/* `dscp` is a field before a list or a $key, and otherwise a variable. */
bool parser_is_at_field_test(struct event_parser *p)
{
	if (word_get_field(p->token.word) != FIELD_DSCP)
		return is_at_word(p, WORD_FIELD) || parser_is_at_attribute(p);

	const struct token token = p->token;
	const char *previous_end = p->previous_end;
	const size_t text_size = p->canonical_text.count;
	const bool omits_space = p->omits_space;

	lexer_advance(p);

	bool is_field =
		is_at_operator(p, EXPR_NOT) || lexer_accept_word(p, WORD_KEYWORD, KEYWORD_IN);

	if (!is_field && (is_at_operator(p, EXPR_EQUAL) || is_at_operator(p, EXPR_NOT_EQUAL))) {
		lexer_advance(p);
		is_field = is_at_char(p, '$') || is_at_char(p, '{');
	}
	p->token = token;
	p->previous_end = previous_end;
	p->canonical_text.count = text_size;
	p->omits_space = omits_space;
	return is_field;
}

const struct expr *parse_field_test(struct event_parser *p)
{
	if (parser_is_at_attribute(p))
		return parse_pattern_test(p, FIELD_ATTRIBUTE, parse_attribute_name(p, false));

	const struct reserved_word *word = p->token.word;
	const int code = word_get_field(word);

	if (code < 0)
		parser_fail(p, p->token.text.start, "expected a field");

	const bool tests_both_ends = code >= EITHER_IP;
	const enum field field = !tests_both_ends    ? (enum field)code
				 : code == EITHER_IP ? FIELD_SRC_IP
						     : FIELD_SRC_PORT;
	const size_t base = p->operand_stack.count;
	struct value_list_state state = {
		.field = field, .has_field = true, .tests_both_ends = tests_both_ends};

	lexer_advance(p);
	if (TEXT_FIELDS >> field & 1)
		return parse_pattern_test(p, field, word->spelling);

	const bool is_negated = parse_comparison(p, word, &state);
	if (p->operand_stack.count == base || p->ranges[IPV4].count || p->ranges[IPV6].count) {
		struct value_set *set = parser_alloc(p, p->store, sizeof(*set));
		move_ranges(p, p->store, set);
		push_tests(p, &state, set, value_set_hash(set));
	}
	const struct expr *test = expr_join(p, EXPR_OR, base);
	return is_negated ? expr_make_logical(p, EXPR_NOT, test, NULL) : test;
}

static void digest_list(struct named_list *list)
{
	crypto_generichash_state state;
	const uint32_t header[] = {list->field, list->set.count[IPV4], list->set.count[IPV6]};

	crypto_generichash_init(&state, NULL, 0, sizeof(list->digest));
	crypto_generichash_update(&state, (const uint8_t *)list->name, strlen(list->name) + 1);
	crypto_generichash_update(&state, (const uint8_t *)header, sizeof(header));
	for (int family = 0; family < FAMILIES; family++)
		if (list->set.count[family])
			crypto_generichash_update(&state, (const uint8_t *)list->set.ranges[family],
						  list->set.count[family] *
							  sizeof(struct value_range));
	crypto_generichash_final(&state, list->digest, sizeof(list->digest));
}

/*
 * Derives the list's kind from how its values print, so that printing and reparsing preserves it.
 */
static enum filter_value_kind normalize_list_kind(struct named_list *list)
{
	const struct value_set *set = &list->set;

	if (value_set_count_ranges(set) && is_address_field(list->field))
		return FILTER_VALUE_ADDRESS;
	if (value_set_count_ranges(set) && list->field == FIELD_SRC_MAC)
		return FILTER_VALUE_MAC;
	for (uint32_t i = 0; list->field == FIELD_PROTOCOL && i < set->count[IPV4]; i++) {
		const struct value_range range = set->ranges[IPV4][i];
		if (range.low == range.high && protocol_get_name((unsigned)range.low) &&
		    set->ranges[IPV4][set->count[IPV4] - 1].high <= UINT8_MAX)
			return FILTER_VALUE_PROTOCOL;
	}
	list->field = FIELD_VNI;
	return FILTER_VALUE_NUMBER;
}

void parse_let(struct event_parser *p)
{
	struct value_list_state state = {.is_in_let = true};
	const struct span name = lexer_read_name(p, "a name for the list or value");

	if (word_is_reserved(name) || protocol_find_number(name) >= 0 ||
	    memmem(name.start, name.size, "..", 2))
		parser_fail(p, name.start,
			    "`%.*s` has a meaning already; give the list another name",
			    SPAN_FORMAT(name));
	if (!is_at_operator(p, EXPR_EQUAL))
		parser_fail_expected(p, "`=` and values, as in let web = {80, 443}", NULL);
	lexer_advance(p);

	const uint64_t hash = hash_bytes(name.start, name.size);
	const struct list_symbol *earlier = find_list(p, name);
	const bool is_list = !named_value_define(p, name);

	if (is_list)
		parse_values(p, &state);
	if (earlier)
		map_remove(&p->lists_by_name, hash, earlier);
	if (!is_list)
		return;

	struct list_symbol *list = parser_alloc(p, p->list_store, sizeof(*list));
	list->named.name = parser_copy_text(p, p->list_store, name);
	list->named.field = state.field;
	move_ranges(p, p->list_store, &list->named.set);
	list->kind = normalize_list_kind(&list->named);
	list->hash = value_set_hash(&list->named.set);
	digest_list(&list->named);
	if (!map_add(&p->lists_by_name, hash, list))
		parser_fail_no_memory(p);
}
