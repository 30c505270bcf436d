#include "aggregate/sketch.h"

#include <math.h>
#include <stdlib.h>

enum {
	MIN_BLOCK_BYTES = 256,
	MAX_BLOCK_BYTES = 1 << 20,
	/* The smallest list is padded with zeros, so that loops over it have a fixed length. */
	MIN_LIST_SIZE = SAMPLE_BLOCK_CAPACITY + 1,
	LIST_GROWTH = 4,
	MAX_LIST_SIZE = 1024,
	PREFETCH_BYTES = 512,

	/* Counts are stored in a sparse tree, in which a leaf covers one power of two. */
	LEAF_COUNTS = 64,
	BRANCH_LEAVES = 16,
	BRANCH_COUNTS = BRANCH_LEAVES * LEAF_COUNTS,
	TREE_BRANCHES = SKETCH_SAMPLE_VALUES / BRANCH_COUNTS,

	SIGN_BIT = SKETCH_SAMPLE_VALUES / 2,
};

struct sketch_block {
	struct sketch_block *next;
	size_t size, used;
	char bytes[];
};

/* An ordinal is a sample, recoded so that ordinals sort as the values do. */
struct sketch {
	uint32_t count, capacity; /* of the list; capacity 0 makes this a sketch_tree */
	uint16_t ordinals[];
};

struct sketch_branch {
	uint64_t *leaves[BRANCH_LEAVES];
};

struct sketch_tree {
	uint32_t unused, capacity;
	uint64_t total;
	struct sketch_branch *branches[TREE_BRANCHES];
};

static inline uint16_t to_ordinal(sketch_sample sample)
{
	return sample ^ (sample & SIGN_BIT ? SKETCH_SAMPLE_VALUES - 1 : SIGN_BIT);
}

static inline sketch_sample to_sample(uint16_t ordinal)
{
	return ordinal ^ (ordinal & SIGN_BIT ? SIGN_BIT : SKETCH_SAMPLE_VALUES - 1);
}

/* The pool */

static NOINLINE struct sketch_block *add_block(struct sketch_pool *pool, size_t size)
{
	struct sketch_block **link = pool->current ? &pool->current->next : &pool->first;

	while (*link && (*link)->size < size)
		link = &(*link)->next;
	if (!*link) {
		const size_t available = pool->limit - min_u64(pool->size, pool->limit);
		const size_t preferred =
			min_u64(max_u64(pool->size, MIN_BLOCK_BYTES), MAX_BLOCK_BYTES);
		const size_t capacity = min_u64(max_u64(preferred, size), available);

		if (capacity < size || !(*link = malloc(sizeof(**link) + capacity)))
			return NULL;
		**link = (struct sketch_block){.size = capacity};
		pool->size += capacity;
	}
	return pool->current = *link;
}

static inline void *pool_alloc(struct sketch_pool *pool, size_t size)
{
	struct sketch_block *block = pool->current;

	if (UNLIKELY(!block || size > block->size - block->used) &&
	    !(block = add_block(pool, size)))
		return NULL;
	prefetch(block->bytes + block->used + PREFETCH_BYTES);
	block->used += size;
	return block->bytes + block->used - size;
}

static void *pool_calloc(struct sketch_pool *pool, size_t size)
{
	void *bytes = pool_alloc(pool, size);

	return bytes ? memset(bytes, 0, size) : NULL;
}

size_t sketch_pool_reset(struct sketch_pool *pool)
{
	size_t used = 0;

	for (struct sketch_block *block = pool->first; block; block = block->next) {
		used += block->used;
		block->used = 0;
	}
	pool->current = NULL;
	return used;
}

void sketch_pool_free(struct sketch_pool *pool)
{
	while (pool->first) {
		struct sketch_block *block = pool->first;

		pool->first = block->next;
		free(block);
	}
	pool->current = NULL;
	pool->size = 0;
}

/* Adding */

static inline bool tree_add(struct sketch_pool *pool, struct sketch_tree *tree, uint16_t ordinal,
			    uint64_t copies)
{
	struct sketch_branch **branch = &tree->branches[ordinal / BRANCH_COUNTS];

	if (UNLIKELY(!*branch) && !(*branch = pool_calloc(pool, sizeof(**branch))))
		return false;
	uint64_t **leaf = &(*branch)->leaves[ordinal / LEAF_COUNTS % BRANCH_LEAVES];
	if (UNLIKELY(!*leaf) && !(*leaf = pool_calloc(pool, LEAF_COUNTS * sizeof(**leaf))))
		return false;
	(*leaf)[ordinal % LEAF_COUNTS] += copies;
	tree->total += copies;
	return true;
}

static struct sketch *tree_from_list(struct sketch_pool *pool, const struct sketch *list)
{
	struct sketch_tree *tree = pool_calloc(pool, sizeof(*tree));

	for (uint32_t i = 0; tree && list && i < list->count; i++)
		if (!tree_add(pool, tree, list->ordinals[i], 1))
			return NULL;
	return (struct sketch *)tree;
}

/* Returns the sketch, reallocated if needed to fit `extra_count` samples; NULL at the limit. */
static inline struct sketch *reserve_samples(struct sketch_pool *pool, struct sketch **link,
					     uint64_t extra_count)
{
	struct sketch *old = *link, *grown;
	const uint32_t count = old ? old->count : 0;
	uint32_t capacity = MIN_LIST_SIZE;

	if (old && (!old->capacity || count + extra_count <= old->capacity))
		return old;
	if (count + extra_count > MAX_LIST_SIZE) {
		grown = tree_from_list(pool, old);
		return grown ? *link = grown : NULL;
	}
	while (capacity < count + extra_count)
		capacity *= LIST_GROWTH;
	grown = pool_alloc(pool, sizeof(*grown) + capacity * sizeof(grown->ordinals[0]));
	if (!grown)
		return NULL;
	grown->count = count;
	grown->capacity = capacity;
	memset(grown->ordinals, 0, MIN_LIST_SIZE * sizeof(grown->ordinals[0]));
	if (old)
		memcpy(grown->ordinals, old->ordinals, count * sizeof(old->ordinals[0]));
	return *link = grown;
}

static void fill_first_list(struct sketch *restrict list, const struct sample_block *block)
{
	sketch_sample samples[MIN_LIST_SIZE];
	const int16_t count = (int16_t)block->count;

	static_assert(sizeof(samples) == sizeof(*block), "the count fills the last place");
	memcpy(samples, block, sizeof(samples));
#pragma GCC unroll 1 /* so that it is vectorised instead */
	for (int16_t i = 0; i < (int16_t)MIN_LIST_SIZE; i++)
		list->ordinals[i] = to_ordinal(samples[i]) & -(i < count);
	list->count = count;
}

bool sketch_add(struct sketch_pool *pool, struct sketch **sketch, const struct sample_block *block)
{
	const sketch_sample *samples = block->values;
	const uint32_t count = block->count;
	const bool is_first = !*sketch;

	if (!count)
		return true;
	struct sketch *into = reserve_samples(pool, sketch, count);
	if (!into)
		return false;
	if (is_first) {
		fill_first_list(into, block);
		return true;
	}
	if (into->capacity) {
		for (uint32_t i = 0; i < count; i++)
			into->ordinals[into->count++] = to_ordinal(samples[i]);
		return true;
	}
	for (uint32_t i = 0; i < count; i++)
		if (!tree_add(pool, (struct sketch_tree *)into, to_ordinal(samples[i]), 1))
			return false;
	return true;
}

bool sketch_add_copies(struct sketch_pool *pool, struct sketch **sketch, sketch_sample sample,
		       uint64_t copies)
{
	struct sketch *into = reserve_samples(pool, sketch, copies);

	if (!into)
		return false;
	if (!into->capacity)
		return tree_add(pool, (struct sketch_tree *)into, to_ordinal(sample), copies);
	while (copies--)
		into->ordinals[into->count++] = to_ordinal(sample);
	return true;
}

/* Reading */

static inline const uint64_t *get_leaf(const struct sketch_tree *tree, uint32_t ordinal)
{
	const struct sketch_branch *branch = tree->branches[ordinal / BRANCH_COUNTS];

	return branch ? branch->leaves[ordinal / LEAF_COUNTS % BRANCH_LEAVES] : NULL;
}

/* A tree is visited in order of value. */
bool sketch_for_each(const struct sketch *sketch,
		     bool (*visit)(void *user, sketch_sample sample, uint64_t copies), void *user)
{
	if (!sketch)
		return true;
	for (uint32_t i = 0; i < sketch->count; i++)
		if (!visit(user, to_sample(sketch->ordinals[i]), 1))
			return false;
	for (uint32_t base = 0; !sketch->capacity && base < SKETCH_SAMPLE_VALUES;
	     base += LEAF_COUNTS) {
		const uint64_t *leaf = get_leaf((const struct sketch_tree *)sketch, base);

		for (uint32_t i = 0; leaf && i < LEAF_COUNTS; i++)
			if (leaf[i] && !visit(user, to_sample(base + i), leaf[i]))
				return false;
	}
	return true;
}

struct sketch_merge_args {
	struct sketch_pool *pool;
	struct sketch **into;
};

static bool merge_sample(void *user, sketch_sample sample, uint64_t copies)
{
	const struct sketch_merge_args *args = user;

	return sketch_add_copies(args->pool, args->into, sample, copies);
}

bool sketch_merge(struct sketch_pool *pool, struct sketch **into, const struct sketch *from)
{
	return sketch_for_each(from, merge_sample, &(struct sketch_merge_args){pool, into});
}

struct rank_search {
	uint64_t rank;
	sketch_sample found;
};

static bool count_down_rank(void *user, sketch_sample sample, uint64_t copies)
{
	struct rank_search *search = user;

	search->found = sample;
	search->rank -= min_u64(search->rank, copies);
	return search->rank;
}

/* Finds the ordinal of `rank` bit by bit, which needs no sorted copy and no branch. */
static uint16_t select_from_list(const struct sketch *list, uint32_t rank)
{
	uint16_t found = 0;

	if (rank == list->count) {
		int16_t max = 0; /* ordinals have 15 bits */

#pragma GCC unroll 1
		for (uint32_t i = 0; i < MIN_LIST_SIZE; i++)
			max = (int16_t)list->ordinals[i] > max ? (int16_t)list->ordinals[i] : max;
		for (uint32_t i = MIN_LIST_SIZE; i < list->count; i++)
			max = (int16_t)list->ordinals[i] > max ? (int16_t)list->ordinals[i] : max;
		return max;
	}
	for (uint16_t bit = SIGN_BIT; bit; bit >>= 1) {
		const uint16_t candidate = found | bit;
		uint16_t below = 0;

		for (uint32_t i = 0; i < list->count; i++)
			below += list->ordinals[i] < candidate;
		found = below < rank ? candidate : found;
	}
	return found;
}

double sketch_quantile(const struct sketch *sketch, double fraction)
{
	if (!sketch)
		return NAN;
	const uint64_t total =
		sketch->capacity ? sketch->count : ((const struct sketch_tree *)sketch)->total;
	struct rank_search search = {.rank = sketch_get_rank(fraction, total)};

	if (!total)
		return NAN;
	if (sketch->capacity)
		search.found = to_sample(select_from_list(sketch, search.rank));
	else
		sketch_for_each(sketch, count_down_rank, &search);
	return sketch_sample_get_value(search.found);
}
