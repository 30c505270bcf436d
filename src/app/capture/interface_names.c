#include "app/capture/interface_names.h"

#include <stdio.h>
#include <stdlib.h>

#include "packet/interfaces.h"

struct named_interface {
	uint64_t key; /* a hash of its name or ifindex */
	uint16_t id;
};

static uint16_t add_name(struct interface_names *names, uint64_t key, const char *name)
{
	struct named_interface *item = names->ids.count < UINT16_MAX
					       ? map_get_or_add_id(&names->ids, key, sizeof(*item))
					       : NULL;

	return item ? item->id = trumpet_interface_open(name) : 0;
}

uint16_t interface_names_get_id(struct interface_names *names, const void *name, size_t size)
{
	char text[INTERFACE_NAME_BYTES] = "";

	size = strnlen(name, min_u64(size, sizeof(text) - 1));

	const uint64_t key = hash_bytes(name, size);
	const struct named_interface *item = map_find_by_id(&names->ids, key);

	if (item || !size)
		return item ? item->id : 0;
	return add_name(names, key, memcpy(text, name, size));
}

uint16_t interface_names_get_index_id(struct interface_names *names, uint32_t ifindex)
{
	const struct named_interface *item = map_find_by_id(&names->ids, ifindex);
	char text[sizeof("4294967295")];

	if (item || !ifindex)
		return item ? item->id : 0;
	snprintf(text, sizeof(text), "%u", ifindex);
	return add_name(names, ifindex, text);
}

void interface_names_free(struct interface_names *names)
{
	for (size_t i = 0; i < names->ids.capacity; i++) {
		struct named_interface *item = names->ids.slots[i].item;

		if (item)
			trumpet_interface_close(item->id);
		free(item);
	}
	map_free(&names->ids);
}
