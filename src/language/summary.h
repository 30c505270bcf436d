/*
 * The text of a `summary` clause: literal text with placeholders for a firing's keys, attributes
 * and values. A placeholder is `$name`, `$end.name` or `${any text}`, and `$$` is a dollar sign, as
 * is a `$` that starts no placeholder. Stateless.
 */
#pragma once

#include "language/keywords.h"

struct summary_part {
	struct span text; /* of a placeholder, its name */
	bool is_placeholder;
};

/* Returns the part at `*cursor`, which must not be at the terminator, and advances past it. */
struct summary_part summary_read_part(const char **cursor);
/* Whether `name` starts with `src.`, `dst.`, `client.` or `server.`. */
bool summary_is_attribute_name(struct span name);
