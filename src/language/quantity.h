/* Numbers with units. Errors are -EINVAL, with a message that has no source position. Stateless. */
#pragma once

#include "language/keywords.h"

/* The suffix equals factor * 10^exponent of the base unit. */
struct unit_suffix {
	const char *spelling;
	uint64_t factor;
	int exponent;
	struct value_unit unit;
};

/* digits * 10^exponent of `suffix`. The parts stay separate so that 1.1KB is exactly 1100. */
struct quantity {
	uint64_t digits;
	int exponent;
	const struct unit_suffix *suffix; /* NULL for a number without a unit */
};

/* Reads the number at the start of `text`, and returns its length, or 0 if there is none. */
size_t quantity_scan_number(struct span text, struct quantity *quantity);
/* Returns the length of the possible unit at the start of `text`. */
size_t unit_suffix_scan(struct span text);
/* Whether `word`, which follows a number after a space, should be parsed as its unit. */
bool unit_suffix_is_plausible(struct span word);
/* `full_text` is the number with its unit, for the error message. */
int unit_suffix_parse(struct span word, struct span full_text, const struct unit_suffix **suffix,
		      struct trumpet_error *error);

/* Returns the value in bytes, seconds or fractions, times 10^shift. */
double quantity_to_double(const struct quantity *quantity, int shift);
int quantity_to_ns(const struct quantity *quantity, struct span full_text, uint64_t *ns,
		   struct trumpet_error *error);

static inline bool unit_equal(struct value_unit a, struct value_unit b)
{
	return a.bytes == b.bytes && a.packets == b.packets && a.seconds == b.seconds;
}
