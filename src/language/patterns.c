#include "language/patterns.h"

/* Skips one UTF-8 character. */
static const char *skip_character(const char *text)
{
	do
		text++;
	while ((*text & 0xc0) == 0x80);
	return text;
}

/* fnmatch may allocate. Only the latest `*` needs to be retried with a longer match. */
static bool is_match(const char *pattern, const char *text)
{
	const char *after_star = NULL, *star_end = NULL;

	while (*text) {
		if (*pattern == '*') {
			after_star = ++pattern;
			star_end = text;
		} else if (*pattern == '?' || *pattern == *text) {
			text = *pattern++ == '?' ? skip_character(text) : text + 1;
		} else if (after_star) {
			pattern = after_star;
			text = star_end = skip_character(star_end);
		} else {
			return false;
		}
	}
	return !pattern[strspn(pattern, "*")];
}

bool pattern_set_matches(const struct pattern_set *set, const char *text)
{
	for (uint32_t i = 0; i < set->count; i++)
		if (is_match(set->items[i], text))
			return true;
	return false;
}

bool pattern_set_equal(const struct pattern_set *a, const struct pattern_set *b)
{
	bool is_equal = a->count == b->count && a->attribute.end == b->attribute.end &&
			!strcmp(a->subject, b->subject);

	for (uint32_t i = 0; is_equal && i < a->count; i++)
		is_equal = !strcmp(a->items[i], b->items[i]);
	return is_equal;
}
