#include "plan/attribute_list.h"

size_t attribute_list_find(const struct attribute_list *list, struct attribute_subject subject)
{
	size_t index = 0;

	while (index < list->subjects.count &&
	       (list->subjects.items[index].name_id != subject.name_id ||
		list->subjects.items[index].end != subject.end))
		index++;
	return index;
}

static bool add_subject(struct attribute_list *list, struct attribute_subject subject)
{
	return attribute_list_find(list, subject) < list->subjects.count ||
	       VECTOR_PUSH(&list->subjects, subject);
}

bool attribute_list_add_tests(struct attribute_list *list, const struct expr *expr)
{
	if (!expr || !(expr->fields & ATTRIBUTE_FIELDS))
		return true;
	if (expr->kind == EXPR_MATCH)
		return add_subject(list, expr->patterns->attribute);
	return attribute_list_add_tests(list, expr->left) &&
	       attribute_list_add_tests(list, expr->right);
}

bool attribute_list_add_keys(struct attribute_list *list, const struct event_def *event)
{
	FOR_EACH_FIELD (field, event->local_keys ? ATTRIBUTE_FIELDS : 0) {
		const char *name = event->local_keys[field - FIELD_ATTRIBUTE].name;

		if (name &&
		    !add_subject(list, event->local_keys[field - FIELD_ATTRIBUTE].attribute))
			return false;
	}
	return true;
}

const struct symbol *attribute_values_find(const struct field_source *source,
					   struct attribute_subject subject)
{
	const struct attribute_values *context = source->attribute_context;

	return context->values[attribute_list_find(context->list, subject)];
}
