/*
 * The attributes of one prefix. A set is immutable, reference-counted and interned, so equal sets
 * are one pointer. Any thread may read one, and any but a polling core may create or release one.
 */
#pragma once

#include "util/symbol.h"

enum {
	INVENTORY_MAX_ATTRIBUTES = 32, /* different names in one inventory */
	ATTRIBUTE_MAX_NAME_BYTES = 63,
	ATTRIBUTE_MAX_VALUE_BYTES = 1000,
};

struct attribute {
	const struct symbol *name, *value;
};

struct attribute_set {
	uint64_t id; /* a fixed hash of the names and values */
	_Atomic uint32_t references;
	uint32_t count;
	struct attribute items[]; /* sorted by name */
};

/* Holds references to the symbols of a future set. All zeros is empty. */
struct attribute_builder {
	uint32_t count;
	struct attribute items[INVENTORY_MAX_ATTRIBUTES];
};

/* Whether it has only lower-case ASCII letters, digits and `_`, and a valid length. */
bool attribute_is_valid_name(const char *name, size_t size);

/* Adds the attribute, or replaces its value. Returns 0, or -E2BIG if the builder is full. */
int attribute_builder_put(struct attribute_builder *builder, const struct symbol *name,
			  const struct symbol *value);
/* The same for text. An empty value adds nothing. Also fails with -ENOMEM or -EEXIST. */
int attribute_builder_put_text(struct attribute_builder *builder, const struct symbol *name,
			       const char *value, size_t size);
/* The same for every attribute of `set`, which may be NULL. */
int attribute_builder_put_all(struct attribute_builder *builder, const struct attribute_set *set);
/*
 * Empties the builder into *set, which is a new reference, or NULL if there are no attributes.
 * Returns 0 or -ENOMEM.
 */
int attribute_builder_finish(struct attribute_builder *builder, const struct attribute_set **set);
void attribute_builder_free(struct attribute_builder *builder);

/* These three accept NULL. */
const struct attribute_set *attribute_set_ref(const struct attribute_set *set);
void attribute_set_unref(const struct attribute_set *set);
const struct symbol *attribute_set_find(const struct attribute_set *set, const struct symbol *name);
