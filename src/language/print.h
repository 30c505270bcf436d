/* Prints parts of events in the language's syntax. Stateless. */
#pragma once

#include <stdio.h>

#include "language/event.h"
#include "util/buffer.h"

const char *field_get_name(enum field field); /* "srcIP" */

/* "10.0.0.0/24, 10.0.1.7" or "80, 1024..2047", without braces. Prints nothing for an empty set. */
void value_set_print(FILE *out, const struct value_set *set, enum field field);
/* ">" or "and", for a comparison or another binary operator. */
struct short_text expr_get_operator_text(enum expr_kind kind);
void expr_print(FILE *out, const struct expr *expr);
/* Writes `text` as a string literal. */
void string_print(FILE *out, const char *text);
