#include "util/arena.h"

#include <stdlib.h>
#include <string.h>

#include "util/pages.h"

enum { ALIGNMENT = 16, FIRST_BLOCK_BYTES = 1024, MAX_DOUBLED_BYTES = 128 << 10 };

struct arena_block {
	struct arena_block *next;
	size_t size;
	alignas(ALIGNMENT) char bytes[];
};

static struct arena_block *alloc_block(size_t capacity)
{
	size_t size = sizeof(struct arena_block) + capacity;
	struct arena_block *block = pages_alloc(&size);

	if (!block)
		return NULL;
	memset(block, 0, size);
	block->size = size - sizeof(*block);
	return block;
}

void *arena_alloc(struct arena *arena, size_t size)
{
	struct arena_block *block = arena->blocks;

	size = (size + ALIGNMENT - 1) & ~(size_t)(ALIGNMENT - 1);
	if (!block || size > block->size - arena->used) {
		block = alloc_block(
			max_u64(size, block ? 2 * min_u64(block->size, MAX_DOUBLED_BYTES)
					    : FIRST_BLOCK_BYTES));
		if (!block)
			return NULL;
		block->next = arena->blocks;
		*arena = (struct arena){.blocks = block};
	}
	arena->used += size;
	return block->bytes + arena->used - size;
}

void *arena_copy(struct arena *arena, const void *bytes, size_t size)
{
	void *copy = arena_alloc(arena, size);

	return copy && size ? memcpy(copy, bytes, size) : copy;
}

void arena_free(struct arena *arena)
{
	while (arena->blocks) {
		struct arena_block *block = arena->blocks;
		arena->blocks = block->next;
		free(block);
	}
	arena->used = 0;
}
