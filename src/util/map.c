#include "util/map.h"

#include <stdlib.h>

#include "util/hash.h"

void *map_find(const struct map *map, uint64_t hash, map_equal_fn *equal, const void *key)
{
	if (!map->count)
		return NULL;
	for (size_t index = hash;; index++) {
		const struct map_slot *slot = &map->slots[index & (map->capacity - 1)];
		if (!slot->item || (slot->hash == hash && equal(slot->item, key)))
			return slot->item;
	}
}

struct name_key {
	const char *name;
	size_t offset;
};

static bool has_name(const void *item, const void *key)
{
	const struct name_key *name = key;

	return !strcmp((const char *)item + name->offset, name->name);
}

void *map_find_by_name(const struct map *map, const char *name, size_t name_offset)
{
	return map_find(map, hash_string(name), has_name, &(struct name_key){name, name_offset});
}

static void insert_slot(struct map_slot *slots, size_t capacity, struct map_slot slot)
{
	size_t index = slot.hash & (capacity - 1);

	while (slots[index].item)
		index = (index + 1) & (capacity - 1);
	slots[index] = slot;
}

bool map_add(struct map *map, uint64_t hash, void *item)
{
	if (2 * map->count >= map->capacity) {
		const size_t capacity = max_u64(16, 2 * map->capacity);
		struct map_slot *slots = calloc(capacity, sizeof(*slots));
		if (!slots)
			return false;
		for (size_t i = 0; i < map->capacity; i++)
			if (map->slots[i].item)
				insert_slot(slots, capacity, map->slots[i]);
		free(map->slots);
		map->slots = slots;
		map->capacity = capacity;
	}
	insert_slot(map->slots, map->capacity, (struct map_slot){hash, item});
	map->count++;
	return true;
}

void map_remove(struct map *map, uint64_t hash, const void *item)
{
	const size_t mask = map->capacity - 1;
	size_t vacant = hash & mask;

	while (map->slots[vacant].item != item)
		vacant = (vacant + 1) & mask;
	/* Backward-shift deletion: move each item whose probe sequence crosses `vacant`. */
	for (size_t index = (vacant + 1) & mask; map->slots[index].item;
	     index = (index + 1) & mask) {
		if (((index - map->slots[index].hash) & mask) >= ((index - vacant) & mask)) {
			map->slots[vacant] = map->slots[index];
			vacant = index;
		}
	}
	map->slots[vacant].item = NULL;
	map->count--;
}

void map_free(struct map *map)
{
	free(map->slots);
	*map = (struct map){0};
}

static bool has_id(const void *item, const void *id)
{
	return *(const uint64_t *)item == *(const uint64_t *)id;
}

void *map_find_by_id(const struct map *map, uint64_t id)
{
	return map_find(map, hash_pair(id, 0), has_id, &id);
}

void *map_get_or_add_id(struct map *map, uint64_t id, size_t size)
{
	uint64_t *item = map_find_by_id(map, id);

	if (item || !(item = calloc(1, size)))
		return item;
	*item = id;
	if (map_add(map, hash_pair(id, 0), item))
		return item;
	free(item);
	return NULL;
}

bool map_delete_id(struct map *map, uint64_t id)
{
	void *item = map_find_by_id(map, id);

	if (!item)
		return false;
	map_remove(map, hash_pair(id, 0), item);
	free(item);
	return true;
}
