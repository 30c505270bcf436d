#include "language/literal.h"

#include <errno.h>
#include <math.h>

#include "language/filter_value.h"
#include "language/quantity.h"
#include "language/sets.h"

static const char WHITESPACE[] = " \t\r\n";

static struct span trim_span(const char *start, const char *end)
{
	while (start < end && strchr(WHITESPACE, *start))
		start++;
	while (start < end && strchr(WHITESPACE, end[-1]))
		end--;
	return (struct span){start, (size_t)(end - start)};
}

static int parse_addresses(struct span text, struct filter_value *item, struct trumpet_error *error)
{
	const char *end = text.start + text.size;
	const char *dots = memmem(text.start, text.size, "..", 2);
	struct filter_value last;

	if (!memchr(text.start, '.', text.size) && !memchr(text.start, ':', text.size))
		return error_set(error, EINVAL,
				 "`%.*s` is not an address or a prefix such as 10.0.0.0/24",
				 SPAN_FORMAT(text));
	if (filter_value_parse(trim_span(text.start, dots ? dots : end), item, error) ||
	    (dots && (filter_value_parse(trim_span(dots + 2, end), &last, error) ||
		      filter_value_extend(item, &last, text, error))))
		return -EINVAL;
	if (item->kind != FILTER_VALUE_ADDRESS)
		return error_set(error, EINVAL, "`%.*s` is not a range of addresses",
				 SPAN_FORMAT(text));
	return 0;
}

int literal_parse_prefixes(const char *text, struct arena *arena, struct value_set *set,
			   struct trumpet_error *error)
{
	size_t capacity = 1, count[FAMILIES] = {0};

	*set = (struct value_set){0};
	if (span_equals_nocase(trim_span(text, text + strlen(text)), "none"))
		return 0;
	for (const char *c = text; *c; c++)
		capacity += *c == ',' || *c == '\n';
	struct value_range *ranges = ARENA_NEW(arena, struct value_range, capacity);
	if (!ranges)
		return error_no_memory(error);

	/* IPv4 fills the array from its start, and IPv6 from its end. */
	for (bool has_next = true; has_next;) {
		const char *start = text + strspn(text, WHITESPACE),
			   *end = start + strcspn(start, ",\n");
		struct filter_value item = {0};
		if (parse_addresses(trim_span(start, end), &item, error))
			return -EINVAL;
		ranges[item.family == IPV4 ? count[IPV4]++ : capacity - ++count[IPV6]] = item.range;
		text = end + strspn(end, WHITESPACE);
		has_next = *text;
		text += *text == ',';
	}
	for (int family = 0; family < FAMILIES; family++) {
		struct value_range *first =
			family == IPV4 ? ranges : ranges + capacity - count[IPV6];

		set->ranges[family] = first;
		set->count[family] = ranges_normalize(first, count[family]);
	}
	return 0;
}

static int parse_quantity(struct span text, const char *example, struct quantity *quantity,
			  struct trumpet_error *error)
{
	const size_t size = quantity_scan_number(text, quantity);
	const struct span suffix = trim_span(text.start + size, text.start + text.size);

	if (!size)
		return error_set(error, EINVAL, "`%.*s` is not %s", SPAN_FORMAT(text), example);
	return suffix.size ? unit_suffix_parse(suffix, text, &quantity->suffix, error) : 0;
}

int literal_parse_duration(const char *text, uint64_t *ns, struct trumpet_error *error)
{
	const struct span full_text = trim_span(text, text + strlen(text));
	struct quantity quantity;

	if (parse_quantity(full_text, "a duration such as 10ms or 2s", &quantity, error))
		return -EINVAL;
	return quantity_to_ns(&quantity, full_text, ns, error);
}

int literal_parse_size(const char *text, uint64_t *bytes, struct trumpet_error *error)
{
	const struct span full_text = trim_span(text, text + strlen(text));
	struct quantity quantity;

	if (parse_quantity(full_text, "a size such as 256MB", &quantity, error))
		return -EINVAL;
	if (quantity.suffix && !unit_equal(quantity.suffix->unit, (struct value_unit){.bytes = 1}))
		return error_set(error, EINVAL,
				 "`%.*s` is not a size; use KB, MB, GB, KiB, MiB or GiB",
				 SPAN_FORMAT(full_text));
	const double value = quantity_to_double(&quantity, 0);
	if (value >= 0x1p62)
		return error_set(error, EINVAL, "`%.*s` is too large", SPAN_FORMAT(full_text));
	*bytes = (uint64_t)llround(value);
	return 0;
}
