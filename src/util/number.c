#include "util/buffer.h"

#include <float.h>
#include <math.h>
#include <stdio.h>

enum { MAX_DIGITS = 20, MANTISSA_BITS = 53 };

void buffer_put_uint(struct buffer *out, uint64_t value)
{
	char *const digits = buffer_reserve(out, MAX_DIGITS);
	size_t count = 1;

	if (!digits)
		return;
	for (uint64_t limit = 10; count < MAX_DIGITS && value >= limit; limit *= 10)
		count++;
	out->bytes.count += count;
	for (; count--; value /= 10)
		digits[count] = (char)('0' + value % 10);
}

void buffer_put_count(struct buffer *out, uint64_t value)
{
	if (value < 1000) {
		buffer_put_uint(out, value);
		return;
	}
	buffer_put_count(out, value / 1000);
	buffer_printf(out, ",%03u", (unsigned)(value % 1000));
}

/*
 * Appends the shortest decimal for a positive non-integer, by Steele and White's method: generates
 * digits until they are nearer to `value` than to either adjacent double. The arithmetic is in
 * units of a quarter ulp, which is exact in 128 bits for values from 2^-64 up.
 */
static void put_fraction(struct buffer *out, double value)
{
	int exponent;
	const uint64_t mantissa = (uint64_t)(frexp(value, &exponent) * 0x1p53);
	const int point = MANTISSA_BITS - exponent + 2;
	const u128 one = (u128)1 << point;
	u128 residue = ((u128)mantissa << 2) & (one - 1), margin_high = 2;
	/* At a power of two, the next lower double is half as far away. */
	u128 margin_low = mantissa & (mantissa - 1) ? 2 : 1;
	char digits[2 * MAX_DIGITS] = ".";
	size_t count = 1;

	do {
		residue *= 10;
		margin_high *= 10;
		margin_low *= 10;
		digits[count++] = (char)('0' + (int)(residue >> point));
		residue &= one - 1;
	} while (residue >= margin_low && residue + margin_high <= one);

	const bool rounds_up = 2 * residue > one || (2 * residue == one && digits[count - 1] % 2);

	if (residue + margin_high > one && (residue >= margin_low || rounds_up))
		digits[count - 1]++;
	buffer_put_uint(out, (uint64_t)value);
	buffer_append(out, digits, count);
}

/* Appends the shortest %g form that parses back to `value`, for values below 2^-64. */
static void put_tiny_number(struct buffer *out, double value)
{
	char formatted[32];

	for (int digits = 1; digits <= DBL_DECIMAL_DIG; digits++) {
		snprintf(formatted, sizeof(formatted), "%.*g", digits, value);
		if (strtod(formatted, NULL) == value)
			break;
	}
	/* The plugin runs in the application's locale, whose decimal separator may be a comma. */
	if (formatted[1] == ',')
		formatted[1] = '.';
	buffer_puts(out, formatted);
}

void buffer_put_double(struct buffer *out, double value)
{
	if (!isfinite(value)) {
		buffer_puts(out, "null");
		return;
	}
	if (value < 0) {
		buffer_puts(out, "-");
		value = -value;
	}
	if (value >= 0x1p64)
		buffer_printf(out, "%.0f", value);
	else if (value == (double)(uint64_t)value)
		buffer_put_uint(out, (uint64_t)value);
	else if (value >= 0x1p-64)
		put_fraction(out, value);
	else
		put_tiny_number(out, value);
}

void buffer_put_rounded(struct buffer *out, double value, int digits)
{
	/* Powers of ten are exact up to 1e22, so the quotient is the double nearest the decimal. */
	const double exact_limit = 1e22;
	double scale = 1, min_scaled = 1;

	while (--digits > 0)
		min_scaled *= 10;
	while (fabs(value) * scale < min_scaled && scale < exact_limit && value != 0)
		scale *= 10;
	buffer_put_double(out, scale < exact_limit ? rint(value * scale) / scale : value);
}
