#include "inventory/attribute_set.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "util/hash.h"
#include "util/map.h"
#include "util/thread.h"

/* A reference count falls to 0 only under this lock, so the table has no set without references. */
static pthread_mutex_t table_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct map interned_sets;

bool attribute_is_valid_name(const char *name, size_t size)
{
	for (size_t i = 0; i < size; i++)
		if ((name[i] < 'a' || name[i] > 'z') && (name[i] < '0' || name[i] > '9') &&
		    name[i] != '_')
			return false;
	return size && size <= ATTRIBUTE_MAX_NAME_BYTES;
}

static void release_attributes(const struct attribute *items, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		symbol_unref(items[i].name);
		symbol_unref(items[i].value);
	}
}

int attribute_builder_put(struct attribute_builder *builder, const struct symbol *name,
			  const struct symbol *value)
{
	struct attribute *item = builder->items, *const end = item + builder->count;

	while (item < end && strcmp(item->name->text, name->text) < 0)
		item++;

	const bool is_new = item == end || item->name != name;

	if (is_new && builder->count == INVENTORY_MAX_ATTRIBUTES)
		return -E2BIG;

	const struct attribute attribute = {symbol_ref(name), symbol_ref(value)};

	if (is_new)
		memmove(item + 1, item, (end - item) * sizeof(*item));
	else
		release_attributes(item, 1);
	*item = attribute;
	builder->count += is_new;
	return 0;
}

int attribute_builder_put_text(struct attribute_builder *builder, const struct symbol *name,
			       const char *value, size_t size)
{
	if (!size)
		return 0;

	const struct symbol *symbol = symbol_intern(value, size);
	const int rc = symbol ? attribute_builder_put(builder, name, symbol) : -errno;

	symbol_unref(symbol);
	return rc;
}

int attribute_builder_put_all(struct attribute_builder *builder, const struct attribute_set *set)
{
	int rc = 0;

	for (uint32_t i = 0; set && !rc && i < set->count; i++)
		rc = attribute_builder_put(builder, set->items[i].name, set->items[i].value);
	return rc;
}

void attribute_builder_free(struct attribute_builder *builder)
{
	release_attributes(builder->items, builder->count);
	builder->count = 0;
}

static uint64_t hash_attributes(const struct attribute_builder *builder)
{
	uint64_t ids[INVENTORY_MAX_ATTRIBUTES][2];

	for (uint32_t i = 0; i < builder->count; i++) {
		ids[i][0] = htole64(builder->items[i].name->id);
		ids[i][1] = htole64(builder->items[i].value->id);
	}
	return symbol_hash((const char *)ids, builder->count * sizeof(*ids));
}

static bool has_attributes(const void *item, const void *key)
{
	const struct attribute_set *set = item;
	const struct attribute_builder *builder = key;

	return set->count == builder->count &&
	       !memcmp(set->items, builder->items, set->count * sizeof(*set->items));
}

/* A new set takes over the builder's references. */
static struct attribute_set *intern_set(struct attribute_builder *builder)
{
	const uint64_t id = hash_attributes(builder);
	const size_t size = builder->count * sizeof(*builder->items);

	LOCK_GUARD(&table_mutex);
	struct attribute_set *set =
		map_find(&interned_sets, hash_pair(id, 0), has_attributes, builder);

	if (set) {
		set->references++;
		return set;
	}
	set = malloc(sizeof(*set) + size);
	if (!set || !map_add(&interned_sets, hash_pair(id, 0), set)) {
		free(set);
		return NULL;
	}
	*set = (struct attribute_set){id, 1, builder->count};
	memcpy(set->items, builder->items, size);
	builder->count = 0;
	return set;
}

int attribute_builder_finish(struct attribute_builder *builder, const struct attribute_set **set)
{
	const bool is_empty = !builder->count;

	*set = is_empty ? NULL : intern_set(builder);
	attribute_builder_free(builder);
	return *set || is_empty ? 0 : -ENOMEM;
}

const struct attribute_set *attribute_set_ref(const struct attribute_set *set)
{
	if (set)
		((struct attribute_set *)set)->references++;
	return set;
}

/* Returns whether that was the last reference. */
static bool release_set(struct attribute_set *set)
{
	for (uint32_t count = set->references; count > 1;)
		if (atomic_compare_exchange_weak(&set->references, &count, count - 1))
			return false;

	LOCK_GUARD(&table_mutex);
	if (--set->references)
		return false;
	map_remove(&interned_sets, hash_pair(set->id, 0), set);
	return true;
}

void attribute_set_unref(const struct attribute_set *set)
{
	if (!set || !release_set((struct attribute_set *)set))
		return;
	release_attributes(set->items, set->count);
	free((struct attribute_set *)set);
}

const struct symbol *attribute_set_find(const struct attribute_set *set, const struct symbol *name)
{
	for (uint32_t i = 0; set && i < set->count; i++)
		if (set->items[i].name == name)
			return set->items[i].value;
	return NULL;
}
