/*
 * The language's reserved words, and spelling suggestions. The tables are read-only after start-up.
 */
#pragma once

#include "language/event.h"

enum word_kind {
	WORD_KEYWORD,
	WORD_CLAUSE,
	WORD_FIELD,
	WORD_VARIABLE,
	WORD_FUNCTION,
	WORD_OPERATOR
};

enum keyword {
	KEYWORD_EVENT,
	KEYWORD_TEMPLATE,
	KEYWORD_LET,
	KEYWORD_AND,
	KEYWORD_OR,
	KEYWORD_NOT,
	KEYWORD_IN,
	KEYWORD_AS,
	KEYWORD_BY,
	KEYWORD_TRUE,
	KEYWORD_FALSE,
	KEYWORD_SOURCE,
	KEYWORD_DESTINATION,
	KEYWORD_INSTALL,
	KEYWORD_LASTING,
	KEYWORD_NOTIFY,
	KEYWORD_RECORD,
};

enum clause {
	CLAUSE_WHERE,
	CLAUSE_WHEN,
	CLAUSE_SHOW,
	CLAUSE_PER,
	CLAUSE_EVERY,
	CLAUSE_KEEP,
	CLAUSE_TOP,
	CLAUSE_AT,
	CLAUSE_FOR,
	CLAUSE_HOLD,
	CLAUSE_THEN,
	/* The words of these are not reserved, so word_find does not know them. */
	CLAUSE_ON_CLOSE,
	CLAUSE_LABEL,
	CLAUSE_SUMMARY,
	CLAUSE_COUNT,
};

/* The codes of `ip` and `port`, which follow those of the fields. */
enum { EITHER_IP = FIELD_COUNT, EITHER_PORT };

struct reserved_word {
	const char *spelling;
	enum word_kind kind;
	/* A keyword, clause, field, variable or function; for a WORD_OPERATOR, an expr_kind. */
	int code;
};

/* A substring, which is not NUL-terminated. */
struct span {
	const char *start;
	size_t size;
};

/* Arguments for "%.*s", truncated to fit in an error message. */
#define SPAN_FORMAT(span) (int)min_u64((span).size, 60), (span).start

/* These test ASCII, independently of the process's locale. */
static inline bool is_digit(char c)
{
	return c >= '0' && c <= '9';
}

static inline bool is_letter(char c)
{
	return ((c | 0x20) >= 'a' && (c | 0x20) <= 'z') || c == '_';
}

static inline char to_lower_ascii(char c)
{
	return c >= 'A' && c <= 'Z' ? (char)(c | 0x20) : c;
}

/* This and the functions below ignore letter case. */
bool span_equals_nocase(struct span span, const char *text);

const struct reserved_word *word_find(struct span span);
/* Whether a `let` may not define the word. Files may be older than the other words. */
bool word_is_reserved(struct span span);
const char *word_get_spelling(enum word_kind kind, int code);

/* The field that `word` names, or EITHER_IP or EITHER_PORT; else -1. `dscp` is a variable too. */
static inline int word_get_field(const struct reserved_word *word)
{
	if (word && word->kind == WORD_VARIABLE && word->code == VAR_DSCP)
		return FIELD_DSCP;
	return word && word->kind == WORD_FIELD ? word->code : -1;
}

/* The closest candidate so far for the unknown word `input`. */
struct suggestion {
	struct span input;
	const char *best; /* NULL while no candidate is close enough */
	unsigned distance;
};

void suggestion_add(struct suggestion *suggestion, const char *candidate);
/* Adds each word whose kind has its bit set in `kinds`, and other tools' aliases for those. */
void suggestion_add_words(struct suggestion *suggestion, unsigned kinds);
