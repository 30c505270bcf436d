#include "language/summary.h"

/* Returns the size of the `src.`, `dst.`, `client.` or `server.` that starts `name`, or 0. */
static size_t get_end_size(struct span name)
{
	static const char *const ENDS[] = {"src.", "dst.", "client.", "server."};

	for (size_t i = 0; i < ARRAY_SIZE(ENDS); i++) {
		const size_t size = strlen(ENDS[i]);

		if (name.size > size &&
		    span_equals_nocase((struct span){name.start, size}, ENDS[i]) &&
		    is_letter(name.start[size]))
			return size;
	}
	return 0;
}

bool summary_is_attribute_name(struct span name)
{
	return get_end_size(name);
}

struct summary_part summary_read_part(const char **cursor)
{
	const char *start = *cursor, *name = start + 1;
	const char *brace = *start == '$' && *name == '{' ? strchr(name, '}') : NULL;

	if (brace) {
		*cursor = brace + 1;
		return (struct summary_part){{name + 1, brace - name - 1}, true};
	}
	if (*start != '$' || !is_letter(*name)) {
		const size_t size = *start == '$' ? 1 : strcspn(start, "$");

		*cursor += size + (*start == '$' && *name == '$');
		return (struct summary_part){{start, size}, false};
	}
	*cursor = name + get_end_size((struct span){name, strlen(name)});
	while (is_letter(**cursor) || is_digit(**cursor))
		++*cursor;
	return (struct summary_part){{name, *cursor - name}, true};
}
