#include "app/cli/timestamp.h"

#include <errno.h>
#include <strings.h>
#include <time.h>

#include "language/keywords.h"
#include "language/literal.h"

enum { MS_PER_S = 1000 };

/* Parses the digits after a decimal point, rounded to ms. Returns the text after them. */
static const char *parse_fraction(const char *text, int64_t *fraction_ms)
{
	int64_t tenths_of_ms = 0;

	if (text[0] != '.' || !is_digit(text[1]))
		return text;
	text++;
	for (int64_t weight = MS_PER_S; is_digit(*text); weight /= 10)
		tenths_of_ms += (*text++ - '0') * weight;
	*fraction_ms = (tenths_of_ms + 5) / 10;
	return text;
}

/* Returns the text after HH:MM[:SS[.FRACTION]], or NULL. */
static const char *parse_time_of_day(const char *text, struct tm *parts, int64_t *fraction_ms)
{
	text = strptime(text, "%H:%M", parts);
	if (!text || *text != ':')
		return text;
	text = strptime(text, ":%S", parts);
	return text ? parse_fraction(text, fraction_ms) : NULL;
}

/* Parses all of `text`. A space stands for "+", which a URL query decodes to one. */
static bool parse_offset(const char *text, int64_t *offset_s)
{
	struct tm parts = {0};

	if (!*text || !strcasecmp(text, "Z"))
		return true;
	if ((*text != '+' && *text != ' ' && *text != '-') || !is_digit(text[1]) ||
	    !is_digit(text[2]))
		return false;

	const char *end = strptime(text + 1, text[3] == ':' ? "%H:%M" : "%H%M", &parts);

	*offset_s = (*text == '-' ? -60 : 60) * (60 * parts.tm_hour + parts.tm_min);
	return end && !*end;
}

int timestamp_parse_ms(const char *text, uint64_t now_ns, uint64_t *time_ms,
		       struct trumpet_error *error)
{
	struct tm date = {0}, clock = {0};
	int64_t fraction_ms = 0, offset_s = 0;
	uint64_t age_ns;

	if (!literal_parse_duration(text, &age_ns, NULL)) {
		*time_ms = sub_saturate_u64(now_ns, age_ns) / NS_PER_MS;
		return 0;
	}

	const char *rest = strptime(text, "%Y-%m-%d", &date);

	if (rest && (to_lower_ascii(*rest) == 't' || *rest == ' '))
		rest = parse_time_of_day(rest + 1, &clock, &fraction_ms);
	if (!rest || !parse_offset(rest, &offset_s) || clock.tm_sec > 60 || date.tm_year < 69)
		return error_set(error, EINVAL,
				 "'%s' is neither a time, such as 2027-01-02T18:25:41Z or "
				 "2027-01-03T03:25:41+09:00, nor an age, such as 2h",
				 text);

	/* timegm carries a day past the end of the month into the next month. */
	const int day = date.tm_mday;
	const int64_t seconds =
		timegm(&date) + 3600 * clock.tm_hour + 60 * clock.tm_min + clock.tm_sec - offset_s;

	if (date.tm_mday != day)
		return error_set(error, EINVAL, "'%s' is not a date: the month has no day %d", text,
				 day);
	*time_ms = seconds < 0 ? 0 : (uint64_t)(seconds * MS_PER_S + fraction_ms);
	return 0;
}
