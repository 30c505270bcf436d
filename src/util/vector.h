/* A dynamic array, for one thread at a time. All zeros is empty. Growth moves the items. */
#pragma once

#include <stdlib.h>

#include "util/util.h"

#define VECTOR(type)             \
	struct {                 \
		type *items;     \
		size_t count;    \
		size_t capacity; \
	}

/* Each is false, with the vector unchanged, when memory runs out. */
#define VECTOR_RESERVE(vector, total)                                                        \
	((total) <= (vector)->capacity || vector_grow(&(vector)->items, &(vector)->capacity, \
						      (total), sizeof(typeof(*(vector)->items))))
#define VECTOR_PUSH(vector, ...)                        \
	(VECTOR_RESERVE(vector, (vector)->count + 1) && \
	 ((vector)->items[(vector)->count] = (__VA_ARGS__), ++(vector)->count))

#define VECTOR_FREE(vector) \
	(free((vector)->items), (vector)->items = NULL, (vector)->count = (vector)->capacity = 0)

/* Iterates with `item` pointing to each element. The body must not grow the vector. */
/* NOLINTBEGIN(bugprone-macro-parentheses): a declarator cannot have them. */
#define VECTOR_FOR_EACH(item, vector) \
	for (auto item = (vector)->items; item && item < (vector)->items + (vector)->count; item++)
/* NOLINTEND(bugprone-macro-parentheses) */

bool vector_grow(void *items_pointer, size_t *capacity, size_t total, size_t item_size);
