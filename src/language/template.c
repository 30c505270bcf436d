/*
 * Instantiates templates, by substituting a group's values in the template's text and parsing it.
 */
#include <errno.h>
#include <stdlib.h>

#include "language/attributes.h"
#include "language/filter_value.h"
#include "language/print.h"
#include "language/quantity.h"
#include "language/sets.h"

static bool has_attribute_key(const struct event_def *event, const char *name)
{
	FOR_EACH_FIELD (field, event->per.fields & ATTRIBUTE_FIELDS)
		if (!strcmp(event->local_keys[field - FIELD_ATTRIBUTE].name, name))
			return true;
	return false;
}

int event_check_install(const struct event_def *event, const struct event_action *action,
			const struct event_def *template, struct trumpet_error *error)
{
	if (!template)
		return error_set(error, EINVAL, "`%s` installs `%s`, but there is no such template",
				 event->name, action->name);
	if (!template->is_template)
		return error_set(
			error, EINVAL,
			"`%s` installs `%s`, which is an event; start that one with `template`",
			event->name, action->name);

	const unsigned missing = template->parameters & ~event->per.fields;
	const char *key = missing ? field_get_name(__builtin_ctz(missing)) : NULL;

	for (auto reference = template->attributes; reference && !key; reference = reference->next)
		if (reference->is_parameter && !has_attribute_key(event, reference->name))
			key = reference->name;
	if (!key)
		return 0;
	return error_set(error, EINVAL, "template `%s` uses $%s, so `%s` must have %s in its `per`",
			 action->name, key, event->name, key);
}

/* Reads an optional "/N" into `length`, and returns the text after it. */
static const char *read_length(const char *text, unsigned *length)
{
	const char *c = text + (*text == ' ');
	struct quantity number;

	if (*c != '/')
		return text;
	c += 1 + (c[1] == ' ');
	c += quantity_scan_number((struct span){c, strcspn(c, " ")}, &number);
	*length = (unsigned)quantity_to_double(&number, 0);
	return c;
}

/* Writes the prefix that replaces an address $key, and returns the text after its lengths. */
static const char *write_prefix(FILE *out, enum family family, u128 address, unsigned group_length,
				const char *rest)
{
	unsigned lengths[FAMILIES] = {32, 64};
	char text[ADDRESS_STRING_BYTES];

	const char *after = read_length(read_length(rest, &lengths[IPV4]), &lengths[IPV6]);
	const unsigned length = (unsigned)min_u64(group_length, after == rest ? address_bits(family)
									      : lengths[family]);

	fputs(address_to_string(family, range_from_prefix(family, address, length).low, text), out);
	if (length < address_bits(family))
		fprintf(out, "/%u", length);
	return after;
}

static const char *find_key_text(const struct trumpet_firing *firing, const char *name, size_t size)
{
	for (uint32_t i = 0; i < firing->key_count; i++)
		if (!strncmp(firing->keys[i].name, name, size) && !firing->keys[i].name[size])
			return firing->keys[i].text;
	return NULL;
}

const char *firing_find_key_text(const struct trumpet_firing *firing, enum field field)
{
	const char *name = field_get_name(field);

	return field == FIELD_HOST ? firing->group.host : find_key_text(firing, name, strlen(name));
}

/* Writes the firing's value of `field`, and returns the text after any lengths in `rest`. */
static const char *write_value(FILE *out, const struct trumpet_firing *firing, enum field field,
			       const char *rest)
{
	const struct trumpet_group *group = &firing->group;
	const struct flow_key key = key_from_group(group);
	const char *text = firing_find_key_text(firing, field);
	struct filter_value value;

	if (field <= FIELD_DST_IP)
		return write_prefix(out, key.family, key_get_field(&key, field),
				    field == FIELD_SRC_IP ? group->src_length : group->dst_length,
				    rest);
	if (is_address_field(field) &&
	    !filter_value_parse((struct span){text, strlen(text)}, &value, NULL))
		return write_prefix(out, value.family, value.range.low,
				    range_get_first_prefix(value.range, address_bits(value.family)),
				    rest);
	if (field < PACKET_FIELDS)
		fprintf(out, "%u", (unsigned)key_get_field(&key, field));
	else if (TEXT_FIELDS >> field & 1)
		string_print(out, text);
	else
		fputs(text, out);
	return rest;
}

/* Returns the first `$` of the canonical `text` that is outside a string, or NULL. */
static const char *find_parameter(const char *text)
{
	for (bool is_in_string = false; *text; text++) {
		if (*text == '$' && !is_in_string)
			return text;
		is_in_string ^= *text == '"';
		text += *text == '\\';
	}
	return NULL;
}

static void write_instance(FILE *out, const struct event_def *template, const char *name,
			   const struct trumpet_firing *firing)
{
	const char *rest = template->definition + strlen("template ") + strlen(template->name);

	for (uint32_t i = 0; i < template->list_count; i++)
		named_list_print(out, template->lists[i]);
	fprintf(out, "event %s", name);
	for (const char *dollar; (dollar = find_parameter(rest));) {
		fwrite(rest, 1, (size_t)(dollar - rest), out);

		const size_t attribute_size = attribute_scan_name(dollar + 1, strlen(dollar + 1));

		if (attribute_size) {
			string_print(out, find_key_text(firing, dollar + 1, attribute_size));
			rest = dollar + 1 + attribute_size;
			continue;
		}
		for (rest = dollar + 1; is_letter(*rest);)
			rest++;
		const int field = word_get_field(
			word_find((struct span){dollar + 1, (size_t)(rest - dollar - 1)}));
		if (field < 0) {
			fwrite(dollar, 1, rest - dollar, out);
			continue;
		}
		fputs(is_letter(dollar[-1]) ? " " : "", out);
		rest = write_value(out, firing, field, rest);
	}
	fputs(rest, out);
}

int event_instantiate(const struct event_def *template, const char *name,
		      const struct trumpet_firing *firing, struct event_file *file,
		      struct trumpet_error *error)
{
	/* A `5tuple` group omits vlan and vni when they are 0. */
	unsigned missing =
		template->parameters & ~(firing->group.fields | TRUMPET_VLAN | TRUMPET_VNI);
	char *text = NULL;
	size_t size = 0;

	*file = (struct event_file){0};
	FOR_EACH_FIELD (field, missing)
		missing &= ~(firing_find_key_text(firing, field) ? 1U << field : 0);
	if (!template->is_template)
		return error_set(error, EINVAL, "`%s` is not a template", template->name);
	if (missing)
		return error_set(error, EINVAL, "template `%s` uses $%s, which the group lacks",
				 template->name, field_get_name(__builtin_ctz(missing)));
	for (auto reference = template->attributes; reference; reference = reference->next)
		if (reference->is_parameter &&
		    !find_key_text(firing, reference->name, strlen(reference->name)))
			return error_set(error, EINVAL,
					 "template `%s` uses $%s, which the group has no value for",
					 template->name, reference->name);

	FILE *out = open_memstream(&text, &size);
	if (!out)
		return error_no_memory(error);
	write_instance(out, template, name, firing);

	const int rc = ferror(out) | fclose(out)
			       ? error_no_memory(error)
			       : event_file_parse(text, size, template->name, file, error);
	free(text);
	return rc;
}
