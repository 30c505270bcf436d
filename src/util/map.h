/*
 * A hash set with linear probing, for use off the packet path by one thread at a time. The caller
 * owns the items, and supplies their hashes and equality test. All zeros is empty.
 */
#pragma once

#include "util/util.h"

struct map_slot {
	uint64_t hash;
	void *item; /* NULL in a free slot */
};

struct map {
	struct map_slot *slots; /* iterate over all `capacity` of them; the order is arbitrary */
	size_t capacity, count;
};

typedef bool map_equal_fn(const void *item, const void *key);

void *map_find(const struct map *map, uint64_t hash, map_equal_fn *equal, const void *key);
/* For items that are hashed by hash_string of the `char` array at `name_offset` in them. */
void *map_find_by_name(const struct map *map, const char *name, size_t name_offset);
/* Does not look for an equal item. False when memory runs out. */
bool map_add(struct map *map, uint64_t hash, void *item);
/* The item must be in the map. */
void map_remove(struct map *map, uint64_t hash, const void *item);
void map_free(struct map *map);

/* These are for maps that own their items, which are structs that begin with a uint64_t id. */

void *map_find_by_id(const struct map *map, uint64_t id);
/* Adds a zeroed item of `size` bytes if none has the id. NULL when memory runs out. */
void *map_get_or_add_id(struct map *map, uint64_t id, size_t size);
/* Removes and frees the item, and returns whether there was one. */
bool map_delete_id(struct map *map, uint64_t id);
