/* An arena: many allocations that are freed together. One thread at a time. All zeros is empty. */
#pragma once

#include "util/util.h"

struct arena {
	struct arena_block *blocks;
	size_t used; /* bytes allocated from the newest block */
};

/* Zeroed and aligned to 16 bytes; NULL when memory runs out. */
void *arena_alloc(struct arena *arena, size_t size);
void *arena_copy(struct arena *arena, const void *bytes, size_t size);
void arena_free(struct arena *arena);

#define ARENA_NEW(arena, type, count) ((type *)arena_alloc(arena, sizeof(type) * (count)))
