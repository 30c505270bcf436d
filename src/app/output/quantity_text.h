/* Formats measured values for people, in the units of the event language. Stateless. */
#pragma once

#include "util/buffer.h"

/*
 * Appends "6.1ms", "10.9%", "1.2Gbps" or "125KB", to three significant digits. A number without a
 * unit keeps its integer part, and an undefined value is "null".
 */
void format_quantity(struct buffer *out, double value, enum trumpet_unit unit);
/* ["bytes","","seconds"]: the name of the unit of each of the firing's values */
void format_units_json(struct buffer *out, const struct trumpet_firing *firing);
/* Returns the unit that has `name` in format_units_json, or else TRUMPET_UNIT_NONE. */
enum trumpet_unit find_unit(const char *name);
/* Returns the width that fits all but unusual values of the unit, such as negative ones. */
size_t get_quantity_width(enum trumpet_unit unit);
