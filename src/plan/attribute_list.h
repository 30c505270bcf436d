/*
 * The attributes that a plan reads. A core looks all of them up when it classifies a flow, and
 * keeps only those that it needs later. A list belongs to its plan, and is immutable once built.
 */
#pragma once

#include "language/event.h"
#include "util/vector.h"

/* All zeros is empty. */
struct attribute_list {
	VECTOR(struct attribute_subject) subjects;
	/* Measures test the first `measured_count`, so a core stores those for each class. */
	uint32_t measured_count;
	/* The first `class_count` also include the keys, and identify classes. Filters test the
	 * rest. */
	uint32_t class_count;
};

/* Each adds the subjects that the list lacks, and is false when memory runs out. */
bool attribute_list_add_tests(struct attribute_list *list, const struct expr *expr);
bool attribute_list_add_keys(struct attribute_list *list, const struct event_def *event);

/* Returns the list's length if it lacks the subject. */
size_t attribute_list_find(const struct attribute_list *list, struct attribute_subject subject);

/* One flow's or class's values, in the order of the list. */
struct attribute_values {
	const struct attribute_list *list;
	const struct symbol *const *values;
};

/* A `find_attribute` for a field_source whose `attribute_context` is a struct attribute_values. */
const struct symbol *attribute_values_find(const struct field_source *source,
					   struct attribute_subject subject);
