/*
 * Parses expressions, and checks that per-packet and per-group values are used in the right
 * context.
 */
#include "language/parser.h"

#include <math.h>

#include "language/print.h"

void parser_require_condition(struct event_parser *p, const struct parsed_expr *operand)
{
	if (!operand->expr->is_condition)
		parser_fail(p, operand->text.start,
			    "`%.*s` is a number where a condition is needed; compare it, as in "
			    "`%.*s > 0`",
			    SPAN_FORMAT(operand->text), SPAN_FORMAT(operand->text));
}

void parser_require_group_value(struct event_parser *p, const struct parsed_expr *operand)
{
	const struct span part = operand->packet_part;
	const struct reserved_word *word = word_find(part);

	if (!part.size)
		return;
	if (!word)
		parser_fail(
			p, part.start,
			"`%.*s` tests one packet; move it to `where`, or count it with count(%.*s)",
			SPAN_FORMAT(part), SPAN_FORMAT(part));
	const bool is_additive = word->code <= VAR_PAYLOAD || is_condition_variable(word->code);
	parser_fail(p, part.start,
		    "`%s` has a value for each packet; aggregate it over the window, as in %s(%s)",
		    word->spelling, is_additive ? "sum" : "avg", word->spelling);
}

/* Returns the fields of `keys` that are not truncated to a prefix. */
static uint8_t get_unmasked_fields(const struct key_set *keys)
{
	uint8_t fields = keys->fields & FLOW_FIELDS;

	if (keys->src_length[IPV4] < 32 || keys->src_length[IPV6] < 128)
		fields &= ~(1 << FIELD_SRC_IP);
	if (keys->dst_length[IPV4] < 32 || keys->dst_length[IPV6] < 128)
		fields &= ~(1 << FIELD_DST_IP);
	return fields;
}

void parser_require_flow_keys(struct event_parser *p, const struct parsed_expr *operand,
			      const struct key_set *keys)
{
	if (operand->missing_keys & ~get_unmasked_fields(keys))
		parser_fail(p, operand->flow_part.start,
			    "`%.*s` is the state of one flow; group the event `per 5tuple`, or use "
			    "subgroups, as in sum(%.*s per 5tuple)",
			    SPAN_FORMAT(operand->flow_part), SPAN_FORMAT(operand->flow_part));
}

enum field parser_add_local_key(struct event_parser *p, enum field first_slot, struct span name,
				uint64_t parameter)
{
	const enum field end = first_slot == FIELD_ATTRIBUTE ? FIELD_SLICE : FIELD_COUNT;

	if (!p->event->local_keys)
		p->event->local_keys =
			parser_alloc(p, p->store, LOCAL_KEY_COUNT * sizeof(struct local_key));
	for (enum field field = first_slot; field < end; field++) {
		struct local_key *key =
			(struct local_key *)&p->event->local_keys[field - FIELD_ATTRIBUTE];

		if (!key->name)
			*key = (struct local_key){parser_copy_text(p, p->store, name),
						  .parameter = parameter};
		if (key->parameter == parameter)
			return field;
	}
	parser_fail(p, p->previous_end, "an event may have at most %d different %s as keys",
		    end - first_slot, first_slot == FIELD_ATTRIBUTE ? "attributes" : "durations");
}

static struct key_set parse_key(struct event_parser *p)
{
	const struct span lexeme = lexer_peek_lexeme(p, false);

	if (span_equals_nocase(lexeme, "5tuple") || span_equals_nocase(lexeme, "5-tuple")) {
		lexer_consume(p, lexeme, "5tuple");
		return FIVE_TUPLE;
	}
	if (parser_is_at_attribute(p))
		return parse_attribute_key(p);
	const int field = word_get_field(p->token.word);
	/* A misspelt `5tuple` also starts with a number. */
	if (field < 0 && slices_is_at_key(p) &&
	    !memmem(lexeme.start, lexeme.size, "tup", strlen("tup")))
		return slices_parse_key(p);
	if (field < 0) {
		struct suggestion suggestion = {.input = lexeme};
		suggestion_add(&suggestion, "5tuple");
		suggestion_add_words(&suggestion, 1 << WORD_FIELD);
		if (lexeme.size)
			p->token.text = lexeme;
		parser_fail_expected(p,
				     "a key (5tuple, host, or a field such as srcIP or serverPort)",
				     suggestion.best);
	}
	if (field >= EITHER_IP)
		parser_fail(p, lexeme.start,
			    "`%s` is either end of a packet, so it is no key; use %s",
			    p->token.word->spelling,
			    field == EITHER_IP ? "srcIP or dstIP" : "srcPort or dstPort");
	lexer_advance(p);

	struct key_set key = {.fields = 1U << field};
	if (is_address_field(field))
		parse_prefix_lengths(p, key_set_get_lengths(&key, field));
	return key;
}

struct key_set parse_keys(struct event_parser *p)
{
	struct key_set keys = parse_key(p);

	while (lexer_accept_char(p, ','))
		keys = key_set_union(keys, parse_key(p));
	if (is_at_operator(p, EXPR_AND))
		parser_fail(p, p->token.text.start, "separate keys with commas");
	return keys;
}

/* Propagates the attributes of a subexpression to its parent. */
static void merge_attributes(struct parsed_expr *parent, const struct parsed_expr *child)
{
	if (!parent->packet_part.size)
		parent->packet_part = child->packet_part;
	if (!parent->group_part.size)
		parent->group_part = child->group_part;
	if (!parent->missing_keys)
		parent->flow_part = child->flow_part;
	parent->missing_keys |= child->missing_keys;
	parent->depth = (uint16_t)max_u64(parent->depth, child->depth);
}

/* Completes an operand that began at `start` and is `levels` above its deepest child. */
static void finish_operand(struct event_parser *p, struct parsed_expr *operand, const char *start,
			   const struct expr *expr, unsigned levels)
{
	operand->expr = expr;
	operand->text = lexer_span_from(p, start);
	operand->depth = (uint16_t)(operand->depth + levels);
	if (operand->depth > EVENT_MAX_DEPTH)
		parser_fail(p, start, "the expression is more than %d operations deep",
			    EVENT_MAX_DEPTH);
	if (expr->kind == EXPR_NUMBER && !isfinite(expr->number))
		parser_fail(p, start, "`%.*s` is too large", SPAN_FORMAT(operand->text));
}

static struct parsed_expr parse_number(struct event_parser *p)
{
	struct quantity quantity;
	struct parsed_expr number = {.text = lexer_read_quantity(p, "a number", &quantity)};
	struct expr node = {.kind = EXPR_NUMBER, .number = quantity_to_double(&quantity, 0)};

	if (quantity.suffix)
		node.unit = quantity.suffix->unit;
	number.is_unitless = !quantity.suffix;
	number.is_percent = quantity.suffix && *quantity.suffix->spelling == '%';
	number.expr = expr_intern(p, node);
	return number;
}

static struct parsed_expr parse_variable(struct event_parser *p)
{
	const enum packet_variable variable = p->token.word->code;
	struct parsed_expr result = {.text = p->token.text};

	lexer_advance(p);
	result.expr = expr_intern(p, (struct expr){
					     .kind = EXPR_VARIABLE,
					     .variable = variable,
					     .unit = units_of_variable(variable),
					     .is_condition = is_condition_variable(variable),
				     });
	if (variable >= VAR_SEQ) {
		result.group_part = result.flow_part = result.text;
		result.missing_keys = FLOW_FIELDS;
		p->uses_progress = true;
	} else {
		result.packet_part = result.text;
	}
	return result;
}

static void require_packet_value(struct event_parser *p, const struct parsed_expr *argument,
				 struct span name)
{
	if (!argument->group_part.size)
		return;
	parser_fail(
		p, argument->group_part.start,
		"`%.*s` has one value for a whole group, so `%.*s` needs subgroups to go over, as "
		"in %.*s(%.*s per %s)",
		SPAN_FORMAT(argument->group_part), SPAN_FORMAT(name), SPAN_FORMAT(name),
		SPAN_FORMAT(argument->text), argument->missing_keys ? "5tuple" : "srcIP");
}

static void set_aggregate_unit(struct expr *node, struct parsed_expr *result,
			       const struct parsed_expr *argument)
{
	const enum aggregate_function function = node->function;
	const bool is_additive = function == FN_SUM || function == FN_RATE;

	if (function == FN_COUNT || (is_additive && (!node->left || node->left->is_condition))) {
		node->unit.packets = node->kind == EXPR_AGGREGATE;
		result->count_power = 1;
	} else if (function != FN_ENTROPY) {
		node->unit = node->left->unit;
		result->count_power = argument->count_power;
	}
	if (function == FN_RATE)
		node->unit.seconds--;
}

/* Parses the arguments of count, sum, p99 and the other aggregates. */
static void parse_aggregate(struct event_parser *p, struct span name, struct expr *node,
			    struct parsed_expr *result)
{
	struct parsed_expr argument = {0};

	if (is_at_word(p, WORD_CLAUSE) && p->token.word->code == CLAUSE_PER)
		parser_fail(p, p->token.text.start,
			    "`per` needs a value before it; to count subgroups, use distinct(KEY)");
	if (is_at_operator(p, EXPR_MULTIPLY) && node->function == FN_COUNT)
		parser_fail(p, p->token.text.start, "write count() to count every packet");
	if (!is_at_char(p, ')'))
		argument = parse_expr(p);
	node->left = argument.expr;
	if (lexer_accept_word(p, WORD_CLAUSE, CLAUSE_PER)) {
		parser_require_group_value(p, &argument);
		node->kind = EXPR_SUBGROUPS;
		node->keys = parse_keys(p);
		argument.missing_keys &= ~get_unmasked_fields(&node->keys);
	} else if (node->function == FN_ENTROPY) {
		parser_fail(p, name.start,
			    "entropy goes over subgroups, as in entropy(count() per srcIP)");
	} else if (!argument.expr && node->function != FN_COUNT && node->function != FN_RATE) {
		parser_fail(p, name.start, "`%.*s` needs a value, as in %.*s(volume)",
			    SPAN_FORMAT(name), SPAN_FORMAT(name));
	} else {
		require_packet_value(p, &argument, name);
	}
	argument.packet_part.size = 0;
	merge_attributes(result, &argument);
	set_aggregate_unit(node, result, &argument);
}

static double parse_weight(struct event_parser *p)
{
	lexer_expect_char(p, ',',
			  "`,` and the weight of the newest window, as in ewma(count(), 0.1)");
	const struct parsed_expr weight = parse_expr(p);
	const struct expr *expr = weight.expr;

	if (expr->kind != EXPR_NUMBER || !(weight.is_unitless || weight.is_percent) ||
	    expr->number <= 0 || expr->number > 1)
		parser_fail(
			p, weight.text.start,
			"the weight must be a number above 0 and at most 1, such as 0.1 or 10%%");
	return expr->number;
}

/* Parses the arguments of abs, overall, prev and ewma. */
static void parse_operator_arguments(struct event_parser *p, struct expr *node,
				     struct parsed_expr *result)
{
	*result = parse_expr(p);
	node->left = result->expr;
	node->unit = result->expr->unit;
	if (node->kind == EXPR_ABS)
		return;
	parser_require_group_value(p, result);
	if (!result->group_part.size)
		parser_fail(p, result->text.start, "`%s` needs a measured value, such as count()",
			    word_get_spelling(WORD_OPERATOR, node->kind));
	if (node->kind == EXPR_OVERALL)
		parser_require_flow_keys(p, result, &(struct key_set){0});
	if (node->kind == EXPR_EWMA)
		node->number = parse_weight(p);
	else
		node->is_condition = result->expr->is_condition;
	p->uses_prev |= node->kind == EXPR_PREV;
	p->uses_ewma |= node->kind == EXPR_EWMA;
}

static bool is_quantile(struct span name, struct quantity *rank)
{
	return name.size > 1 && to_lower_ascii(*name.start) == 'p' && is_digit(name.start[1]) &&
	       quantity_scan_number((struct span){name.start + 1, name.size - 1}, rank) ==
		       name.size - 1;
}

/* Consumes a function's name, and returns its node without operands. */
static struct expr parse_function_name(struct event_parser *p)
{
	const struct span name = p->token.text;
	const struct reserved_word *word = p->token.word;
	struct quantity rank = {0};

	lexer_advance(p);
	if (word && word->kind == WORD_OPERATOR)
		return (struct expr){.kind = word->code};
	if (word)
		return (struct expr){.kind = EXPR_AGGREGATE, .function = word->code};

	is_quantile(name, &rank);
	p->canonical_text.items[p->canonical_text.count - name.size] = 'p';
	const double fraction = quantity_to_double(&rank, -2);
	if (fraction <= 0 || fraction > 1)
		parser_fail(p, name.start,
			    "`%.*s` is no quantile; they go from above p0 to p100, as in p99.9",
			    SPAN_FORMAT(name));
	return (struct expr){.kind = EXPR_AGGREGATE, .function = FN_QUANTILE, .number = fraction};
}

static struct parsed_expr parse_call(struct event_parser *p)
{
	const struct span name = p->token.text;
	struct expr node = parse_function_name(p);
	struct parsed_expr result = {0};
	const bool is_aggregate = node.kind != EXPR_ABS;

	if (!is_at_char(p, '('))
		parser_fail(p, name.start, "`%.*s` is a function; write %.*s(%s)",
			    SPAN_FORMAT(name), SPAN_FORMAT(name),
			    span_equals_nocase(name, "count") ? "" : "...");
	p->omits_space = true;
	lexer_advance(p);
	p->call_depth += is_aggregate;
	if (node.kind == EXPR_AGGREGATE) {
		parse_aggregate(p, name, &node, &result);
	} else if (node.kind == EXPR_DISTINCT) {
		node.keys = parse_keys(p);
		result.count_power = 1;
	} else {
		parse_operator_arguments(p, &node, &result);
	}
	p->call_depth -= is_aggregate;
	lexer_expect_char(p, ')', "`)`");
	finish_operand(p, &result, name.start, expr_intern(p, node), 1);
	if (is_aggregate)
		result.group_part = result.text;
	return result;
}

[[noreturn]] static void fail_value(struct event_parser *p)
{
	struct suggestion suggestion = {.input = p->token.text};

	if (is_at_char(p, '$'))
		parser_fail(p, suggestion.input.start,
			    "a $key goes after a field, as in srcIP = $srcIP");
	if (p->token.kind != TOKEN_WORD || p->token.word)
		parser_fail_expected(p, "a value or a condition", NULL);
	if (protocol_find_number(suggestion.input) >= 0)
		parser_fail(p, suggestion.input.start,
			    "`%.*s` is a protocol; write protocol = %.*s",
			    SPAN_FORMAT(suggestion.input), SPAN_FORMAT(suggestion.input));
	suggestion_add_words(&suggestion, 1 << WORD_FIELD | 1 << WORD_VARIABLE |
						  1 << WORD_FUNCTION | 1 << WORD_OPERATOR);
	if (suggestion.best)
		parser_fail(p, suggestion.input.start, "unknown name `%.*s`; did you mean `%s`?",
			    SPAN_FORMAT(suggestion.input), suggestion.best);
	parser_fail(
		p, suggestion.input.start,
		"unknown name `%.*s`; expected a field such as dstIP, a variable such as volume "
		"or a function such as count()",
		SPAN_FORMAT(suggestion.input));
}

/* Also records the outermost per-group values of `when`, which a firing reports. */
static struct parsed_expr parse_variable_or_call(struct event_parser *p)
{
	const size_t start = p->canonical_text.count + (p->token.is_after_space && !p->omits_space);
	const struct parsed_expr result =
		is_at_word(p, WORD_VARIABLE) ? parse_variable(p) : parse_call(p);

	if (p->is_in_when && !p->call_depth && result.group_part.start == result.text.start)
		PARSER_PUSH(p, &p->when_values,
			    (struct reported_value){result.expr, start,
						    p->canonical_text.count - start,
						    result.text.start});
	return result;
}

static struct parsed_expr parse_primary(struct event_parser *p)
{
	const char *start = p->token.text.start;
	struct parsed_expr result = {0};
	struct quantity rank;

	if (++p->term_count > EVENT_MAX_TERMS)
		parser_fail(p, start,
			    "an event may have at most %d terms; put many values in a list",
			    EVENT_MAX_TERMS);
	if (p->token.kind == TOKEN_NUMBER || named_value_peek(p))
		return parse_number(p);
	const bool is_field_test = parser_is_at_field_test(p);
	if (!is_field_test &&
	    (is_at_word(p, WORD_VARIABLE) || is_at_word(p, WORD_FUNCTION) ||
	     is_at_word(p, WORD_OPERATOR) || (!p->token.word && is_quantile(p->token.text, &rank))))
		return parse_variable_or_call(p);

	if (is_field_test) {
		finish_operand(p, &result, start, parse_field_test(p), 3);
		result.packet_part = result.text;
	} else if (lexer_accept_char(p, '(')) {
		result = parse_expr(p);
		lexer_expect_char(p, ')', "`)`");
		result.text = lexer_span_from(p, start);
	} else {
		const bool is_true = lexer_accept_word(p, WORD_KEYWORD, KEYWORD_TRUE);
		if (!is_true && !lexer_accept_word(p, WORD_KEYWORD, KEYWORD_FALSE))
			fail_value(p);
		finish_operand(p, &result, start,
			       expr_intern(p, (struct expr){.kind = EXPR_NUMBER,
							    .is_condition = true,
							    .number = is_true}),
			       0);
	}
	return result;
}

static void enter_nesting(struct event_parser *p)
{
	if (++p->nesting > EVENT_MAX_NESTING)
		parser_fail(p, p->token.text.start, "the expression is nested more than %d deep",
			    EVENT_MAX_NESTING);
}

static struct parsed_expr parse_signed(struct event_parser *p)
{
	const char *start = p->token.text.start;

	if (!is_at_operator(p, EXPR_SUBTRACT))
		return parse_primary(p);
	lexer_advance(p);
	enter_nesting(p);
	struct parsed_expr result = parse_signed(p);
	p->nesting--;
	const struct expr node = {
		.kind = EXPR_NEGATE, .unit = result.expr->unit, .left = result.expr};
	finish_operand(p, &result, start, expr_intern(p, node), 1);
	return result;
}

/* Returns the precedence of an arithmetic or comparison token, or 0 for any other. */
static int get_precedence(const struct event_parser *p)
{
	const enum expr_kind kind = p->token.operation;

	if (p->token.kind != TOKEN_OPERATOR || kind < EXPR_ADD)
		return 0;
	return kind >= EXPR_EQUAL ? 1 : kind >= EXPR_MULTIPLY ? 3 : 2;
}

static struct parsed_expr parse_binary(struct event_parser *p, int min_precedence)
{
	struct parsed_expr left = parse_signed(p);

	for (int precedence; (precedence = get_precedence(p)) >= min_precedence;) {
		const char *position = p->token.text.start;
		struct expr node = {.kind = p->token.operation, .left = left.expr};
		struct parsed_expr result = {0};

		lexer_advance(p);
		const struct parsed_expr right = parse_binary(p, precedence + 1);
		node.right = right.expr;
		if (node.kind == EXPR_DIVIDE && right.expr->kind == EXPR_NUMBER &&
		    right.expr->number == 0)
			parser_fail(p, position, "this divides by zero");
		if (precedence == 1 && get_precedence(p) == 1)
			parser_fail(p, p->token.text.start,
				    "comparisons do not chain; join two with `and`");
		units_combine(p, position, &left, &right, &node, &result);
		merge_attributes(&result, &left);
		merge_attributes(&result, &right);
		finish_operand(p, &result, left.text.start, expr_intern(p, node), 1);
		left = result;
	}
	return left;
}

static struct parsed_expr parse_negation(struct event_parser *p)
{
	const char *start = p->token.text.start;

	if (!is_at_operator(p, EXPR_NOT))
		return parse_binary(p, 1);
	lexer_advance(p);
	enter_nesting(p);
	struct parsed_expr result = parse_negation(p);
	p->nesting--;
	parser_require_condition(p, &result);
	finish_operand(p, &result, start, expr_make_logical(p, EXPR_NOT, result.expr, NULL), 1);
	return result;
}

/* Parses a chain of `or`, or of `and`, into a balanced tree of logarithmic depth. */
static struct parsed_expr parse_chain(struct event_parser *p, enum expr_kind kind)
{
	const char *start = p->token.text.start;
	const size_t base = p->operand_stack.count;
	struct parsed_expr result = {0};

	for (;; lexer_advance(p)) {
		const struct parsed_expr part =
			kind == EXPR_OR ? parse_chain(p, EXPR_AND) : parse_negation(p);
		if (p->operand_stack.count == base && !is_at_operator(p, kind))
			return part;
		parser_require_condition(p, &part);
		merge_attributes(&result, &part);
		PARSER_PUSH(p, &p->operand_stack, part.expr);
		if (!is_at_operator(p, kind))
			break;
	}
	const unsigned levels = 64 - (unsigned)__builtin_clzll(p->operand_stack.count - base - 1);
	finish_operand(p, &result, start, expr_join(p, kind, base), levels);
	return result;
}

struct parsed_expr parse_expr(struct event_parser *p)
{
	enter_nesting(p);
	const struct parsed_expr result = parse_chain(p, EXPR_OR);
	p->nesting--;
	return result;
}
