/*
 * Parses single values in the language's syntax, for options and settings. Each function returns 0,
 * -ENOMEM, or -EINVAL with a message that quotes the text. Stateless.
 */
#pragma once

#include "language/event.h"
#include "util/arena.h"

/* "10.0.0.0/24,10.0.1.7,2001:db8::/32", with ranges as A..B. "none" is the empty set. */
int literal_parse_prefixes(const char *text, struct arena *arena, struct value_set *set,
			   struct trumpet_error *error);
/* "100us", "1.5 s", "7d". Only 0 needs no unit. */
int literal_parse_duration(const char *text, uint64_t *ns, struct trumpet_error *error);
/* "256MB", "1GiB", or a bare number of bytes. */
int literal_parse_size(const char *text, uint64_t *bytes, struct trumpet_error *error);
