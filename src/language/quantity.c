#include "language/quantity.h"

#include <errno.h>
#include <math.h>

/* clang-format off */
#define BYTES {.bytes = 1}
#define BYTE_RATE {.bytes = 1, .seconds = -1}
#define PACKET_RATE {.packets = 1, .seconds = -1}
#define SECONDS {.seconds = 1}

static const struct unit_suffix SUFFIXES[] = {
	{"ms", 1, -3, SECONDS}, {"s", 1, 0, SECONDS}, {"us", 1, -6, SECONDS},
	{"\u00b5s", 1, -6, SECONDS}, {"\u03bcs", 1, -6, SECONDS}, {"ns", 1, -9, SECONDS},
	{"min", 60, 0, SECONDS}, {"m", 60, 0, SECONDS}, {"h", 3600, 0, SECONDS}, {"d", 86400, 0, SECONDS},
	{"KB", 1, 3, BYTES}, {"MB", 1, 6, BYTES}, {"GB", 1, 9, BYTES}, {"TB", 1, 12, BYTES},
	{"B", 1, 0, BYTES}, {"KiB", 1 << 10, 0, BYTES}, {"MiB", 1 << 20, 0, BYTES},
	{"GiB", 1 << 30, 0, BYTES}, {"TiB", UINT64_C(1) << 40, 0, BYTES},
	{"%", 1, -2, {0}},
	{"bps", 125, -3, BYTE_RATE}, {"kbps", 125, 0, BYTE_RATE}, {"Mbps", 125, 3, BYTE_RATE},
	{"Gbps", 125, 6, BYTE_RATE}, {"Tbps", 125, 9, BYTE_RATE},
	{"B/s", 1, 0, BYTE_RATE}, {"KB/s", 1, 3, BYTE_RATE}, {"MB/s", 1, 6, BYTE_RATE},
	{"GB/s", 1, 9, BYTE_RATE},
	{"pps", 1, 0, PACKET_RATE}, {"kpps", 1, 3, PACKET_RATE}, {"Mpps", 1, 6, PACKET_RATE},
};

static const struct {
	const char *alias, *hint;
} UNIT_ALIASES[] = {
	{"sec", "`s`"}, {"secs", "`s`"}, {"second", "`s`"}, {"seconds", "`s`"}, {"msec", "`ms`"},
	{"usec", "`us`"}, {"mins", "`min`"}, {"minute", "`min`"}, {"minutes", "`min`"},
	{"hr", "`h`"}, {"hour", "`h`"}, {"hours", "`h`"}, {"day", "`d`"}, {"days", "`d`"},
	{"bytes", "`B`"}, {"kbit", "`kbps`"}, {"mbit", "`Mbps`"}, {"gbit", "`Gbps`"},
	{"kbit/s", "`kbps`"}, {"mbit/s", "`Mbps`"}, {"gbit/s", "`Gbps`"}, {"percent", "`%`"},
	{"k", "`KB`, `kbps` or `kpps`"}, {"m", "`MB`, `Mbps`, `Mpps` or `min`"},
	{"g", "`GB` or `Gbps`"}, {"packets", "a bare number"},
};
/* clang-format on */

enum { MAX_EXPONENT = 9999 };

static size_t scan_digits(struct span text, size_t offset, bool is_fraction,
			  struct quantity *quantity)
{
	for (; offset < text.size && is_digit(text.start[offset]); offset++) {
		const bool fits = quantity->digits < UINT64_MAX / 10;
		if (fits)
			quantity->digits =
				quantity->digits * 10 + (uint64_t)(text.start[offset] - '0');
		quantity->exponent += !fits - is_fraction;
	}
	return offset;
}

static bool is_digit_at(struct span text, size_t offset)
{
	return offset < text.size && is_digit(text.start[offset]);
}

size_t quantity_scan_number(struct span text, struct quantity *quantity)
{
	*quantity = (struct quantity){0};
	size_t offset = scan_digits(text, 0, false, quantity);

	if (is_digit_at(text, offset + 1) && text.start[offset] == '.')
		offset = scan_digits(text, offset + 1, true, quantity);
	if (!offset || offset + 1 >= text.size || to_lower_ascii(text.start[offset]) != 'e')
		return offset;

	const char sign = text.start[offset + 1];
	size_t end = offset + 1 + (sign == '-' || sign == '+');
	if (!is_digit_at(text, end))
		return offset;
	int power = 0;
	for (; is_digit_at(text, end); end++)
		power = (int)min_u64(power * 10 + text.start[end] - '0', MAX_EXPONENT);
	quantity->exponent += sign == '-' ? -power : power;
	return end;
}

size_t unit_suffix_scan(struct span text)
{
	const char *c = text.start;
	size_t size = 0;

	if (text.size && *c == '%')
		return 1;
	if (text.size > 2 && (!memcmp(c, "\u00b5", 2) || !memcmp(c, "\u03bc", 2)))
		size = 2;
	while (size < text.size && (is_letter(c[size]) || (size && is_digit(c[size]))))
		size++;
	if (size && size + 2 <= text.size && c[size] == '/' && to_lower_ascii(c[size + 1]) == 's' &&
	    (size + 2 == text.size || !is_letter(c[size + 2])))
		size += 2;
	return size;
}

static const struct unit_suffix *find_suffix(struct span word)
{
	/* `5m` is five minutes, but `5M` is more likely five million of something. */
	if (word.size == 1 && *word.start == 'M')
		return NULL;
	for (size_t i = 0; i < ARRAY_SIZE(SUFFIXES); i++)
		if (span_equals_nocase(word, SUFFIXES[i].spelling))
			return &SUFFIXES[i];
	return NULL;
}

static const char *find_alias_hint(struct span word)
{
	for (size_t i = 0; i < ARRAY_SIZE(UNIT_ALIASES); i++)
		if (span_equals_nocase(word, UNIT_ALIASES[i].alias))
			return UNIT_ALIASES[i].hint;
	return NULL;
}

bool unit_suffix_is_plausible(struct span word)
{
	const struct reserved_word *reserved = word_find(word);

	if (reserved && reserved->kind != WORD_FUNCTION) /* `min` is both a function and a unit */
		return false;
	return find_suffix(word) || find_alias_hint(word);
}

/* Units ignore letter case, except that `b` means bits and `B` means bytes. */
static bool mixes_bits_and_bytes(struct span word, const struct unit_suffix *suffix)
{
	if (strchr(suffix->spelling, 'B'))
		return memchr(word.start, 'b', word.size);
	return suffix->unit.bytes && memmem(word.start, word.size, "Bps", 3);
}

int unit_suffix_parse(struct span word, struct span full_text, const struct unit_suffix **suffix,
		      struct trumpet_error *error)
{
	*suffix = find_suffix(word);
	if (*suffix && mixes_bits_and_bytes(word, *suffix)) {
		const char *spelling = (*suffix)->spelling;
		const int scale = to_lower_ascii(*spelling) != 'b';
		if ((*suffix)->unit.seconds)
			return error_set(
				error, EINVAL,
				"`%.*s` could mean bits or bytes; write `%.*sbps` for bits "
				"or `%.*sB/s` for bytes",
				SPAN_FORMAT(full_text), scale, spelling, scale, spelling);
		return error_set(error, EINVAL,
				 "`%.*s` could mean bits or bytes; write `%s` for bytes, or "
				 "`%.*sbps` for a rate of bits",
				 SPAN_FORMAT(full_text), spelling, scale, spelling);
	}
	if (*suffix)
		return 0;
	if (find_alias_hint(word))
		return error_set(error, EINVAL, "unknown unit in `%.*s`; did you mean %s?",
				 SPAN_FORMAT(full_text), find_alias_hint(word));
	return error_set(error, EINVAL,
			 "unknown unit in `%.*s`; the units are B KB MB GB, KiB MiB GiB, kbps Mbps "
			 "Gbps, pps kpps Mpps, us ms s min h d and %%",
			 SPAN_FORMAT(full_text));
}

double quantity_to_double(const struct quantity *quantity, int shift)
{
	const struct unit_suffix *suffix = quantity->suffix;
	const int exponent = quantity->exponent + shift + (suffix ? suffix->exponent : 0);
	const double digits = (double)((u128)quantity->digits * (suffix ? suffix->factor : 1));
	double power = 1;

	if (!quantity->digits)
		return 0;
	/* Both operands are exact for any likely number, so the result is rounded only once. */
	for (int i = exponent < 0 ? -exponent : exponent; i > 0 && isfinite(power); i--)
		power *= 10;
	return exponent < 0 ? digits / power : digits * power;
}

int quantity_to_ns(const struct quantity *quantity, struct span full_text, uint64_t *ns,
		   struct trumpet_error *error)
{
	const double century = 100 * 365.25 * 86400 * NS_PER_S;
	const double value = quantity_to_double(quantity, 9);

	if (!quantity->suffix && quantity->digits)
		return error_set(
			error, EINVAL, "`%.*s` needs a unit of time, as in `%.*sms` or `%.*ss`",
			SPAN_FORMAT(full_text), SPAN_FORMAT(full_text), SPAN_FORMAT(full_text));
	if (quantity->suffix && !unit_equal(quantity->suffix->unit, (struct value_unit)SECONDS))
		return error_set(error, EINVAL, "`%.*s` is not a time; use us, ms, s, min, h or d",
				 SPAN_FORMAT(full_text));
	if (value > century)
		return error_set(error, EINVAL, "`%.*s` is more than 100 years",
				 SPAN_FORMAT(full_text));
	if (value > 0 && value < 1)
		return error_set(error, EINVAL, "`%.*s` is less than a nanosecond",
				 SPAN_FORMAT(full_text));
	*ns = (uint64_t)llround(value);
	return 0;
}
