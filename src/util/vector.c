#include "util/vector.h"

#include <string.h>

bool vector_grow(void *items_pointer, size_t *capacity, size_t total, size_t item_size)
{
	const size_t new_capacity = max_u64(total, max_u64(*capacity * 2, 4));
	void *items;

	memcpy(&items, items_pointer, sizeof(items));
	items = reallocarray(items, new_capacity, item_size);
	if (!items)
		return false;
	memcpy(items_pointer, &items, sizeof(items));
	*capacity = new_capacity;
	return true;
}
