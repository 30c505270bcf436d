/* Matches text against the patterns of a filter. Stateless, and safe on a polling core. */
#pragma once

#include "language/event.h"

/* Takes time in proportion to the product of the lengths, at worst. */
bool pattern_set_matches(const struct pattern_set *set, const char *text);
bool pattern_set_equal(const struct pattern_set *a, const struct pattern_set *b);
