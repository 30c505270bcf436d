#include "aggregate/row_table.h"

#include <stdlib.h>

#include "util/bits.h"
#include "util/pages.h"

enum {
	MAX_UNINDEXED_ROWS = 2,
	HUGE_ROWS_BYTES = 1 << 20, /* from here on, filling a huge page wastes at most half */
	PREFETCH_BYTES = 1024,
	MAX_ROWS = 1 << 30,
	PROBED_SLOTS = 4, /* at once; the index is padded with empty slots for that */
	/* The index has a power of two of slots, between two and four for each row. */
	INDEX_BYTES_PER_ROW = 4 * sizeof(uint32_t),

	/* Memory is freed after this many consecutive windows used under an eighth of it. */
	SHRINK_AFTER_WINDOWS = 64,
	UNDERUSED_RATIO = 8,
	NEGLIGIBLE_BYTES = 4096,
};

void row_table_init_raw(struct row_table *rows, const union cell *initial_cells, uint32_t cells,
			size_t memory_limit)
{
	const size_t limit = memory_limit ? memory_limit : DEFAULT_ROW_TABLE_BYTES;

	*rows = (struct row_table){
		.row_size = sizeof(struct row) + cells * sizeof(union cell),
		.initial_cells = initial_cells,
		.memory_limit = limit,
		.sketches.limit = limit,
	};
}

void row_table_init(struct row_table *rows, const struct row_schema *schema, size_t memory_limit)
{
	row_table_init_raw(rows, schema->initial_cells, schema->cell_count, memory_limit);
	row_table_set_fields(rows, schema->keys.fields);
	rows->schema = schema;
}

void row_table_set_fields(struct row_table *rows, uint32_t fields)
{
	rows->extended_fields = fields & EXTENDED_FIELDS;
	rows->extension_words = group_key_count_words(fields);
	rows->row_size += rows->extension_words * sizeof(key_word);
}

static void free_rows(struct row_table *rows)
{
	if (rows->mapped_size)
		pages_unmap(rows->bytes, rows->mapped_size);
	else
		free(rows->bytes);
	rows->mapped_size = 0;
}

void row_table_free(struct row_table *rows)
{
	free_rows(rows);
	sketch_pool_free(&rows->sketches);
	rows->sketches.limit = rows->memory_limit;
	rows->bytes = NULL;
	rows->slots = NULL;
	rows->count = rows->capacity = rows->mask = rows->underused_windows = 0;
	rows->overflowed = false;
}

static size_t get_row_cost(const struct row_table *rows)
{
	return rows->row_size + INDEX_BYTES_PER_ROW;
}

uint32_t row_table_max_rows(const struct row_table *rows)
{
	return min_u64((rows->memory_limit - rows->sketches.size) / get_row_cost(rows), MAX_ROWS);
}

uint32_t row_table_reserve_limit(struct row_table *rows, uint32_t min_rows)
{
	rows->memory_limit = max_u64(rows->memory_limit, min_rows * get_row_cost(rows));
	return row_table_max_rows(rows);
}

/* The index */

static ALWAYS_INLINE uint32_t get_tag(const struct row_table *rows, uint64_t hash)
{
	return (uint32_t)(hash >> 32) & ~rows->mask;
}

static ALWAYS_INLINE bool has_key(const struct row_table *rows, uint32_t index,
				  const struct flow_key *key)
{
	return group_keys_equal(&row_table_at(rows, index)->key, key, rows->extension_words);
}

/* Returns the index of the key's row; or NO_ROW, and in `free_slot` where to insert it. */
static ALWAYS_INLINE uint32_t probe_index(const struct row_table *rows, const struct flow_key *key,
					  uint64_t hash, uint32_t **free_slot)
{
	const uint32_t mask = rows->mask, tag = get_tag(rows, hash);

	if (!rows->slots) {
		for (uint32_t index = 0; index < rows->count; index++)
			if (has_key(rows, index, key))
				return index;
		*free_slot = NULL;
		return NO_ROW;
	}

	uint32_t position = hash & mask;

	/* The first two probes are branchless, since a branch would often be mispredicted. */
	for (int step = 0; step < 2; step++)
		position = (position + ((rows->slots[position] != 0) &
					((rows->slots[position] & ~mask) != tag))) &
			   mask;
	for (;; position = (position + 1) & mask) {
		const uint32_t slot = rows->slots[position], index = (slot & mask) - 1;

		if (!slot) {
			*free_slot = &rows->slots[position];
			return NO_ROW;
		}
		if ((slot & ~mask) == tag && has_key(rows, index, key))
			return index;
	}
}

static void fill_index(struct row_table *rows)
{
	for (uint32_t first = 0; first < rows->count; first += ROW_BATCH) {
		const uint32_t count = min_u64(ROW_BATCH, rows->count - first);
		uint64_t hashes[ROW_BATCH];

		for (uint32_t i = 0; i < count; i++) {
			hashes[i] = row_table_hash(rows, &row_table_at(rows, first + i)->key);
			row_table_prefetch(rows, hashes[i]);
		}
		for (uint32_t i = 0; i < count; i++) {
			uint32_t position = hashes[i] & rows->mask;

			while (rows->slots[position])
				position = (position + 1) & rows->mask;
			rows->slots[position] = get_tag(rows, hashes[i]) | (first + i + 1);
		}
	}
}

static void clear_index(struct row_table *rows)
{
	enum { CLEARED_SLOTS_PER_LOOKUP = 256 };

	if (rows->count >= rows->mask / CLEARED_SLOTS_PER_LOOKUP) {
		memset(rows->slots, 0, ((size_t)rows->mask + 1) * sizeof(*rows->slots));
		return;
	}
	for (uint32_t index = 0; index < rows->count; index++) {
		uint32_t position =
			row_table_hash(rows, &row_table_at(rows, index)->key) & rows->mask;

		for (; rows->slots[position]; position = (position + 1) & rows->mask)
			rows->slots[position] = 0;
	}
}

/* Changes nothing if it fails. */
static bool resize_table(struct row_table *rows, uint32_t capacity)
{
	size_t slot_count = 1;

	while (slot_count < 2 * (size_t)capacity)
		slot_count *= 2;

	/* The index shares the rows' allocation, and so their huge pages. */
	const size_t index_size = capacity > MAX_UNINDEXED_ROWS && !rows->is_log
					  ? (slot_count + PROBED_SLOTS) * sizeof(*rows->slots)
					  : 0;
	const size_t rows_size = (size_t)capacity * rows->row_size;
	size_t size = rows_size + index_size;
	const bool is_mapped = size >= HUGE_ROWS_BYTES,
		   moves_pages = is_mapped && rows->mapped_size;
	char *bytes =
		is_mapped ? pages_remap(moves_pages ? rows->bytes : NULL, rows->mapped_size, &size)
			  : malloc(size);

	if (!bytes)
		return false;
	if (!moves_pages) {
		if (rows->count)
			memcpy(bytes, rows->bytes, (size_t)rows->count * rows->row_size);
		free_rows(rows);
	}
	rows->mapped_size = is_mapped ? size : 0;
	rows->bytes = bytes;
	rows->capacity = capacity;
	rows->slots = index_size ? memset(bytes + rows_size, 0, index_size) : NULL;
	rows->mask = slot_count - 1;
	rows->sketches.limit = rows->memory_limit - capacity * get_row_cost(rows);
	if (rows->slots)
		fill_index(rows);
	return true;
}

void row_table_clear(struct row_table *rows)
{
	const size_t allocated = rows->capacity * get_row_cost(rows) + rows->sketches.size;
	const size_t used = rows->count * get_row_cost(rows) + sketch_pool_reset(&rows->sketches);
	const bool is_underused =
		allocated > NEGLIGIBLE_BYTES && used < allocated / UNDERUSED_RATIO;

	rows->underused_windows = is_underused ? rows->underused_windows + 1 : 0;
	/* Rows and sketches share the limit, and the next window may need it divided otherwise. */
	if (rows->underused_windows == SHRINK_AFTER_WINDOWS ||
	    (rows->overflowed && rows->sketches.size))
		row_table_free(rows);
	if (rows->slots && rows->count)
		clear_index(rows);
	rows->count = 0;
	rows->overflowed = false;
}

void row_table_retain(struct row_table *rows, bool (*keep)(const struct row *row, const void *user),
		      const void *user)
{
	uint32_t kept = 0;

	if (rows->slots)
		clear_index(rows);
	for (uint32_t index = 0; index < rows->count; index++)
		if (keep(row_table_at(rows, index), user))
			memmove(rows->bytes + (size_t)kept++ * rows->row_size,
				rows->bytes + (size_t)index * rows->row_size, rows->row_size);
	rows->count = kept;
	if (kept < rows->capacity / UNDERUSED_RATIO && resize_table(rows, 2 * kept + 1))
		return;
	if (rows->slots)
		fill_index(rows);
}

/* Finding and adding */

struct row *row_table_find(const struct row_table *rows, const struct flow_key *key, uint64_t hash)
{
	uint32_t *free_slot;
	const uint32_t index = probe_index(rows, key, hash, &free_slot);

	return index == NO_ROW ? NULL : row_table_at(rows, index);
}

bool row_table_grow(struct row_table *rows)
{
	uint32_t capacity =
		min_u64(max_u64(2 * (uint64_t)rows->capacity, 1), row_table_max_rows(rows));

	/* Reserve as much sketch memory for each new row as the existing rows average. */
	if (rows->sketches.size && rows->count)
		capacity =
			min_u64(capacity, rows->memory_limit / (get_row_cost(rows) +
								rows->sketches.size / rows->count));
	if (capacity <= rows->capacity || !resize_table(rows, capacity)) {
		rows->overflowed = true;
		return false;
	}
	return true;
}

static NOINLINE bool grow_table(struct row_table *rows, const struct flow_key *key, uint64_t hash,
				uint32_t **free_slot)
{
	if (!row_table_grow(rows))
		return false;
	probe_index(rows, key, hash, free_slot);
	return true;
}

static ALWAYS_INLINE uint32_t upsert_row(struct row_table *rows, const struct flow_key *key,
					 uint64_t hash)
{
	uint32_t *free_slot = NULL;
	const uint32_t found = probe_index(rows, key, hash, &free_slot);

	if (found != NO_ROW)
		return found;
	if (UNLIKELY(rows->count == rows->capacity) && !grow_table(rows, key, hash, &free_slot))
		return NO_ROW;

	const uint32_t index = rows->count++;
	const size_t cells = row_table_count_cells(rows);
	struct row *row = row_table_at(rows, index);

	if (free_slot)
		*free_slot = get_tag(rows, hash) | (index + 1);
	group_key_copy(&row->key, key, rows->extension_words);
	prefetch((char *)row + PREFETCH_BYTES);
	for (size_t i = 0; i < cells; i++)
		row->cells[i] = rows->initial_cells[i];
	return index;
}

uint32_t row_table_upsert_index(struct row_table *rows, const struct flow_key *key, uint64_t hash)
{
	return upsert_row(rows, key, hash);
}

/* Batches */

/* The index of a row near the hash's slot that has its tag, or else 0. Branchless. */
static ALWAYS_INLINE uint32_t predict_row(const struct row_table *rows, uint64_t hash)
{
	typedef uint32_t slots __attribute__((vector_size(PROBED_SLOTS * 4), aligned(4)));
	slots numbers = (*(const slots *)&rows->slots[hash & rows->mask] ^ get_tag(rows, hash)) - 1;

	numbers &= (slots)(numbers < rows->count);
	numbers |= __builtin_shufflevector(numbers, numbers, 2, 3, 0, 1);
	numbers |= __builtin_shufflevector(numbers, numbers, 1, 0, 3, 2);
	return numbers[0] < rows->count ? numbers[0] : 0; /* two slots may have the tag */
}

static ALWAYS_INLINE bool has_same_words(const struct flow_key *a, const struct flow_key *b)
{
	typedef uint64_t pair __attribute__((vector_size(16), may_alias, aligned(8)));
	const pair *left = (const pair *)a, *right = (const pair *)b;
	const pair difference = (left[0] ^ right[0]) | (left[1] ^ right[1]) | (left[2] ^ right[2]);

	return !(difference[0] | difference[1]);
}

/* Hits and misses alternate unpredictably, so the misses get a loop of their own. */
static ALWAYS_INLINE void upsert_batch(struct row_table *rows, const struct flow_key *masks,
				       struct key_selection batch,
				       struct group_key *restrict groups,
				       uint32_t *restrict indexes, uint32_t extension_words)
{
	struct row_table table = *rows;
	uint64_t hashes[ROW_BATCH], miss_mask = batch.mask;

	table.extension_words = extension_words;
	FOR_EACH_BIT (i, batch.mask) {
		key_apply_mask(&groups[i].key, batch.keys[i], &masks[batch.keys[i]->family]);
		hashes[i] = row_table_hash(&table, &groups[i].key);
		row_table_prefetch(&table, hashes[i]);
	}
	if (table.slots && table.count) {
		FOR_EACH_BIT (i, batch.mask) {
			const char *row = (const char *)row_table_at(
				&table, indexes[i] = predict_row(&table, hashes[i]));

			prefetch(row);
			prefetch(row + table.row_size - 1);
		}
		FOR_EACH_BIT (i, batch.mask) {
			const struct flow_key *key = &row_table_at(&table, indexes[i])->key;
			const bool is_hit = extension_words ? group_keys_equal(key, &groups[i].key,
									       extension_words)
							    : has_same_words(key, &groups[i].key);

			miss_mask ^= (uint64_t)is_hit << i;
		}
	}
	FOR_EACH_BIT (i, miss_mask)
		indexes[i] = upsert_row(rows, &groups[i].key, hashes[i]);
}

CLONED void row_table_upsert_selection(struct row_table *rows, const struct flow_key *masks,
				       struct key_selection selection, struct group_key *groups,
				       uint32_t *indexes)
{
	if (LIKELY(!rows->extension_words))
		upsert_batch(rows, masks, selection, groups, indexes, 0);
	else
		upsert_batch(rows, masks, selection, groups, indexes, rows->extension_words);
}

void row_table_upsert_batch(struct row_table *rows, const struct key_set *keys,
			    const struct flow_key *masks, struct key_batch batch, uint32_t *indexes)
{
	struct group_key groups[ROW_BATCH];

	for (uint32_t i = 0; rows->extension_words && i < batch.count; i++)
		group_key_project_extension(&groups[i].key, keys, batch.keys[i], batch.fields);
	row_table_upsert_selection(rows, masks,
				   (struct key_selection){batch.keys, low_bits(batch.count)},
				   groups, indexes);
}

void row_table_add_samples(struct row_table *rows, union cell *cell,
			   const struct sample_block *samples)
{
	if (!sketch_add(&rows->sketches, &cell->sketch, samples))
		rows->overflowed = true;
}

void row_table_merge(struct row_table *rows, const struct flow_key *key, const struct row *row)
{
	const struct row_schema *schema = rows->schema;
	struct row *into = row_table_upsert(rows, key, row_table_hash(rows, key));

	for (uint32_t i = 0; into && i < schema->measure_count; i++)
		row_table_merge_measure(rows, &schema->measures[i], into->cells, row->cells);
}
