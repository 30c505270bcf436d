#include "app/output/incident_labels.h"

#include "app/output/format.h"
#include "language/print.h"
#include "language/summary.h"

void format_labels_json(struct buffer *out, const struct trumpet_incident *incident)
{
	buffer_puts(out, "{");
	for (uint32_t i = 0; i < incident->label_count; i++)
		jsonw_put_string(out, incident->labels[i].name, incident->labels[i].value);
	buffer_puts(out, "}");
}

static bool is_attribute(struct span name, const struct trumpet_attribute *attribute)
{
	const size_t size = strlen(attribute->end);

	return name.size > size && name.start[size] == '.' &&
	       span_equals_nocase((struct span){name.start, size}, attribute->end) &&
	       span_equals_nocase((struct span){name.start + size + 1, name.size - size - 1},
				  attribute->name);
}

/* Returns the text of an extended key or of an attribute, or NULL. */
static const char *find_text(const struct trumpet_firing *firing, struct span name)
{
	for (uint32_t i = 0; i < firing->key_count; i++)
		if (span_equals_nocase(name, firing->keys[i].name))
			return firing->keys[i].text;
	for (uint32_t i = 0; i < firing->attribute_count; i++)
		if (is_attribute(name, &firing->attributes[i]))
			return firing->attributes[i].value;
	return NULL;
}

static void put_placeholder(struct buffer *out, const struct trumpet_incident *incident,
			    struct span name)
{
	const struct trumpet_firing *firing = incident->latest;

	for (uint32_t i = 0; i < firing->value_count; i++)
		if (span_equals_nocase(name, firing->value_names[i]))
			return format_quantity(out, incident->peak_values[i],
					       firing->value_units[i]);
	for (enum field field = 0; field <= FIELD_HOST; field++)
		if (span_equals_nocase(name, field_get_name(field)))
			return format_group_field(out, &firing->group, field);
	buffer_puts(out, find_text(firing, name) ?: "null");
}

void format_summary(struct buffer *out, const struct trumpet_incident *incident)
{
	SCOPED_BUFFER text = {0};

	for (const char *cursor = incident->summary_template; *cursor;) {
		const struct summary_part part = summary_read_part(&cursor);

		if (part.is_placeholder)
			put_placeholder(&text, incident, part.text);
		else
			buffer_append(&text, part.text.start, part.text.size);
	}
	buffer_put_escaped(out, buffer_cstr(&text));
	out->failed |= text.failed;
}
