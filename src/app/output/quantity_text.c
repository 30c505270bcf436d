#include "app/output/quantity_text.h"

#include <math.h>

#include "app/output/json_writer.h"

enum { UNIT_DIGITS = 3, PLAIN_DIGITS = 6, MAX_SCALES = 7 };

/* The value, times `factor`, is shown in the first scale in which it rounds to under `limit`. */
static const struct unit_format {
	double factor;
	size_t width;
	const char *zero;
	struct unit_scale {
		const char *suffix;
		double limit; /* the size of the next scale, in this one; 0 for the last */
	} scales[MAX_SCALES];
	/* clang-format off */
} FORMATS[] = {
	[TRUMPET_UNIT_NONE] = {.width = 9},
	[TRUMPET_UNIT_FRACTION] = {100, 7, "0%", {{"%", 0}}},
	[TRUMPET_UNIT_SECONDS] = {1e9, 7, "0s",
		{{"ns", 1000}, {"us", 1000}, {"ms", 1000}, {"s", 60}, {"min", 60}, {"h", 24}, {"d", 0}}},
	[TRUMPET_UNIT_BYTES] = {1, 6, "0B",
		{{"B", 1000}, {"KB", 1000}, {"MB", 1000}, {"GB", 1000}, {"TB", 0}}},
	[TRUMPET_UNIT_BYTES_PER_SECOND] = {8, 8, "0bps",
		{{"bps", 1000}, {"kbps", 1000}, {"Mbps", 1000}, {"Gbps", 1000}, {"Tbps", 0}}},
	[TRUMPET_UNIT_PACKETS_PER_SECOND] = {1, 8, "0pps",
		{{"pps", 1000}, {"kpps", 1000}, {"Mpps", 0}}},
};
/* clang-format on */

/* Whether `value` is at least the scale's limit once it is rounded to UNIT_DIGITS. */
static bool exceeds_scale(double value, const struct unit_scale *scale)
{
	return scale->limit && fabs(value) >= scale->limit - (scale->limit > 100 ? 0.5 : 0.05);
}

void format_quantity(struct buffer *out, double value, enum trumpet_unit unit)
{
	const struct unit_format *format = &FORMATS[unit];
	const struct unit_scale *scale = format->scales;

	if (unit == TRUMPET_UNIT_NONE || !isfinite(value))
		return buffer_put_rounded(out, value, PLAIN_DIGITS);
	if (value == 0)
		return buffer_puts(out, format->zero);
	for (value *= format->factor; exceeds_scale(value, scale); scale++)
		value = copysign(fmax(fabs(value) / scale->limit, 1), value);
	buffer_put_rounded(out, value, UNIT_DIGITS);
	buffer_puts(out, scale->suffix);
}

size_t get_quantity_width(enum trumpet_unit unit)
{
	return FORMATS[unit].width;
}

static const char *const UNIT_NAMES[] = {
	[TRUMPET_UNIT_NONE] = "",
	[TRUMPET_UNIT_FRACTION] = "fraction",
	[TRUMPET_UNIT_SECONDS] = "seconds",
	[TRUMPET_UNIT_BYTES] = "bytes",
	[TRUMPET_UNIT_BYTES_PER_SECOND] = "bytes/s",
	[TRUMPET_UNIT_PACKETS_PER_SECOND] = "packets/s",
};

void format_units_json(struct buffer *out, const struct trumpet_firing *firing)
{
	buffer_puts(out, "[");
	for (uint32_t i = 0; firing->value_units && i < firing->value_count; i++)
		jsonw_put_string(out, NULL, UNIT_NAMES[firing->value_units[i]]);
	buffer_puts(out, "]");
}

enum trumpet_unit find_unit(const char *name)
{
	for (enum trumpet_unit unit = 0; unit < ARRAY_SIZE(UNIT_NAMES); unit++)
		if (!strcmp(name, UNIT_NAMES[unit]))
			return unit;
	return TRUMPET_UNIT_NONE;
}
