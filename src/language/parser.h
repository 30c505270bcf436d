/*
 * Internals of the recursive-descent parser, which has one token of look-ahead. The first error
 * longjmps to event_file_parse, so every allocation must be reachable from struct event_parser.
 */
#pragma once

#include <setjmp.h>

#include "language/event_set.h"
#include "language/filter_value.h"
#include "language/quantity.h"
#include "language/store.h"
#include "util/buffer.h"
#include "util/map.h"

enum token_kind {
	TOKEN_END,
	TOKEN_WORD,
	TOKEN_NUMBER,
	TOKEN_OPERATOR,
	TOKEN_DOTS,
	TOKEN_STRING, /* in double quotes, which `text` includes */
	TOKEN_OTHER,  /* any other single character */
};

struct token {
	enum token_kind kind;
	struct span text;
	bool is_after_space;
	/* of a TOKEN_WORD that is a reserved word, otherwise NULL */
	const struct reserved_word *word;
	enum expr_kind operation; /* of a TOKEN_OPERATOR, which includes `and`, `or` and `not` */
};

/* An expression with the attributes that semantic checks need. */
struct parsed_expr {
	const struct expr *expr;
	struct span text;
	struct span packet_part; /* its first per-packet value outside any aggregate */
	struct span group_part;	 /* its first per-group value */
	struct span flow_part;	 /* a `seq`, `ack` or `dup`, if `missing_keys` is not 0 */
	uint8_t missing_keys;	 /* the keys that its group must have to identify one flow */
	uint16_t depth;
	int8_t count_power; /* the exponent of "count" in its unit */
	bool is_unitless;   /* a constant without a unit, compatible with any unit */
	bool is_percent;    /* a constant written with % */
	bool is_scaled;	    /* a count times a unitless constant, compatible with any unit */
};

struct reported_value {
	const struct expr *expr;
	size_t name_start, name_size; /* in `canonical_text` */
	const char *position;
};

struct list_symbol {
	struct named_list named;
	enum filter_value_kind kind;
	uint64_t hash;			   /* of the set */
	const struct event_def *last_user; /* the last event that added it to `lists` */
};

struct named_value {
	const char *name, *spelling;
	struct quantity quantity;
};

struct install_reference {
	const struct event_def *event;
	const struct event_action *action;
	const char *position;
};

enum { EXPR_CACHE_SIZE = 512 };

struct event_parser {
	struct span source;
	const char *origin;
	struct event_parse_options options;
	unsigned warning_count;
	struct trumpet_error *error;
	jmp_buf error_jump;
	int rc;

	struct token token;
	const char *previous_end;    /* the end of the previous token */
	VECTOR(char) canonical_text; /* the current event's tokens so far, normalised */
	bool omits_space;	     /* no space precedes the next token in `canonical_text` */

	struct event_store *file_store, *list_store, *store;
	/* nodes of `store` by hash, so that equal ones are shared */
	const struct expr *expr_cache[EXPR_CACHE_SIZE];
	struct event_set events;
	struct map lists_by_name, values_by_name;
	struct buffer list_text; /* of the latest file() */
	size_t list_file_bytes;
	bool has_read_files, is_in_list_file;
	VECTOR(struct install_reference) installs;
	size_t range_count;

	struct event_def *event;
	const char *clause_positions[CLAUSE_COUNT];
	unsigned nesting, call_depth, term_count;
	bool is_in_when, uses_prev, uses_ewma, uses_progress;
	const char *slice_positions[FIELD_COUNT - FIELD_SLICE];
	/* `flow_part` and `missing_keys`, accumulated over the clauses */
	struct parsed_expr flow_state;
	VECTOR(struct reported_value) when_values, show_values;
	VECTOR(const struct named_list *) lists;
	VECTOR(struct value_range) ranges[FAMILIES];
	/* the operands of unfinished `and` and `or` chains */
	VECTOR(const struct expr *) operand_stack;
};

/* lexer.c */

[[noreturn]] void parser_fail(struct event_parser *p, const char *position, const char *format, ...)
	PRINTF_LIKE(3, 4);
void parser_warn(struct event_parser *p, const char *position, const char *format, ...)
	PRINTF_LIKE(3, 4);
/* Fails with "expected EXPECTED, found TOKEN", and the suggestion if it is not NULL. */
[[noreturn]] void parser_fail_expected(struct event_parser *p, const char *expected,
				       const char *suggestion);
[[noreturn]] void parser_fail_no_memory(struct event_parser *p);
void *parser_alloc(struct event_parser *p, struct event_store *store, size_t size);
const char *parser_copy_text(struct event_parser *p, struct event_store *store, struct span text);

#define PARSER_PUSH(p, vector, ...) \
	(VECTOR_PUSH(vector, __VA_ARGS__) ? (void)0 : parser_fail_no_memory(p))

void lexer_start(struct event_parser *p);
void lexer_advance(struct event_parser *p);
/* Scans the token that follows `position`, and adds nothing to `canonical_text`. */
void lexer_skip_to(struct event_parser *p, const char *position);
/* Appends to `canonical_text`, without a space. */
void lexer_append_text(struct event_parser *p, const char *text);
/* Whether the next token after the first `size` bytes of this one starts with `character`. */
bool lexer_is_followed_by(const struct event_parser *p, size_t size, char character);
/* Whether white space precedes the token, other than an invisible space within a value. */
bool lexer_is_after_gap(const struct event_parser *p);
/* These consume the token and return true if it matches. */
bool lexer_accept_char(struct event_parser *p, char character);
bool lexer_accept_word(struct event_parser *p, enum word_kind kind, int code);
/*
 * Whether only white space precedes the next list value. If so, adds a comma to `canonical_text`.
 */
bool lexer_accept_implicit_comma(struct event_parser *p);
void lexer_expect_char(struct event_parser *p, char character, const char *expected);
void lexer_expect_keyword(struct event_parser *p, enum keyword keyword, const char *expected);
/* Returns the longest name that starts at the token; with `is_value`, also an address or prefix. */
struct span lexer_peek_lexeme(const struct event_parser *p, bool is_value);
/* Consumes `lexeme` as one token. `canonical_text` gets `spelling` instead, unless that is NULL. */
void lexer_consume(struct event_parser *p, struct span lexeme, const char *spelling);
struct span lexer_read_name(struct event_parser *p, const char *expected);
/* Consumes a string, and returns its unescaped, NUL-terminated text in the current `store`. */
struct span lexer_read_string(struct event_parser *p, const char *expected);
/* Consumes a number and its unit, or the name of one, and returns the source text. */
struct span lexer_read_quantity(struct event_parser *p, const char *expected,
				struct quantity *quantity);
uint64_t lexer_read_integer(struct event_parser *p, const char *expected, uint64_t min,
			    uint64_t max);

static inline bool is_at_char(const struct event_parser *p, char character)
{
	return p->token.kind == TOKEN_OTHER && *p->token.text.start == character;
}

static inline bool is_at_operator(const struct event_parser *p, enum expr_kind kind)
{
	return p->token.kind == TOKEN_OPERATOR && p->token.operation == kind;
}

static inline bool is_at_word(const struct event_parser *p, enum word_kind kind)
{
	return p->token.word && p->token.word->kind == kind;
}

/* Returns the source text from `start` to the end of the previous token. */
static inline struct span lexer_span_from(const struct event_parser *p, const char *start)
{
	return (struct span){start, (size_t)(p->previous_end - start)};
}

/* expr.c */

/*
 * Folds constants, fills in the derived members, and returns a shared copy of `node`. For EXPR_IN,
 * the caller sets `hash` to the set's hash.
 */
const struct expr *expr_intern(struct event_parser *p, struct expr node);
/* `kind` is EXPR_AND, EXPR_OR or EXPR_NOT. */
const struct expr *expr_make_logical(struct event_parser *p, enum expr_kind kind,
				     const struct expr *left, const struct expr *right);
/*
 * Pops `operand_stack` down to `base` and joins the operands in a balanced tree; NULL if there are
 * none.
 */
const struct expr *expr_join(struct event_parser *p, enum expr_kind kind, size_t base);
uint64_t value_set_hash(const struct value_set *set);

/* units.c */

struct value_unit units_of_variable(enum packet_variable variable);
/* Sets the unit of `a OP b` in `node` and `result`. Fails if the units are incompatible. */
void units_combine(struct event_parser *p, const char *position, const struct parsed_expr *a,
		   const struct parsed_expr *b, struct expr *node, struct parsed_expr *result);

/* parse_expr.c */

struct parsed_expr parse_expr(struct event_parser *p);
void parser_require_condition(struct event_parser *p, const struct parsed_expr *operand);
void parser_require_group_value(struct event_parser *p, const struct parsed_expr *operand);
/* Fails unless `keys` identify the flow that the operand's `seq`, `ack` or `dup` needs. */
void parser_require_flow_keys(struct event_parser *p, const struct parsed_expr *operand,
			      const struct key_set *keys);
struct key_set parse_keys(struct event_parser *p);
/*
 * Returns the event's slot for the key that `parameter` identifies, and assigns one if it is new.
 * `first_slot` is FIELD_ATTRIBUTE or FIELD_SLICE.
 */
enum field parser_add_local_key(struct event_parser *p, enum field first_slot, struct span name,
				uint64_t parameter);

/* parse_filter.c */

bool parser_is_at_field_test(struct event_parser *p);
const struct expr *parse_field_test(struct event_parser *p);
/* Parses `=`, `!=`, `in` or `not in`, which follows `subject`. Returns whether it negates. */
bool parse_test_operator(struct event_parser *p, const char *subject);
/* Parses a template's $key, which must have the type of `field`, and returns the key. */
enum field parse_parameter_name(struct event_parser *p, enum field field);
void parse_let(struct event_parser *p);
/* Parses what may follow an address key or $key: "/24", "/24/48" or nothing. */
void parse_prefix_lengths(struct event_parser *p, uint8_t lengths[FAMILIES]);

/* named_value.c */

/* Returns the value that the text at the token names, or NULL. */
const struct named_value *named_value_peek(const struct event_parser *p);
/*
 * Follows `let NAME =`, and replaces any value of that name. Returns false, with the token
 * unchanged, if the text is a list. A whole number such as 80 is both a value and a list.
 */
bool named_value_define(struct event_parser *p, struct span name);

/* list_file.c */

struct value_list_state;
typedef void list_element_parser(struct event_parser *p, struct value_list_state *state);

bool list_file_is_next(const struct event_parser *p);
/* Parses `file("PATH")` and each value of that file. `canonical_text` gets them in braces. */
void list_file_parse(struct event_parser *p, list_element_parser *parse_element,
		     struct value_list_state *state);

/* attributes.c */

bool parser_is_at_attribute(const struct event_parser *p);
/* Returns it in lower case, and adds it to the event's `attributes`. */
const char *parse_attribute_name(struct event_parser *p, bool is_parameter);
struct key_set parse_attribute_key(struct event_parser *p);

/* parse_pattern.c */

/* Parses the operator and patterns that follow one of the TEXT_FIELDS, named `subject`. */
const struct expr *parse_pattern_test(struct event_parser *p, enum field field,
				      const char *subject);

/* where.c */

/* Splits a `where` into the event's filter and guard. */
void where_split(struct event_parser *p, const struct expr *where);

/* parse_event.c */

struct event_def *parse_event(struct event_parser *p);

/* protocols.c */

void protocols_check(struct event_parser *p);

/* parse_labels.c */

void parse_labels(struct event_parser *p);
void parse_summary(struct event_parser *p);
/* Checks both against the event's keys and values, once those are set. */
void labels_check(struct event_parser *p);

/* slices.c */

bool slices_is_at_key(const struct event_parser *p);
struct key_set slices_parse_key(struct event_parser *p);
/* Call it once the event's window and values are set. */
void slices_check(struct event_parser *p);

/* satisfiability.c */

void satisfiability_check(struct event_parser *p);
