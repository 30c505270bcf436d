/*
 * One event's partial result for one window: a hash table with a row of cells for each key. Rows
 * are stored in one array in insertion order. The table owns their memory and their sketches, and
 * reuses both from window to window. One thread at a time; a lookup takes constant time.
 */
#pragma once

#include "aggregate/row_schema.h"
#include "aggregate/sketch.h"
#include "language/group_key.h"
#include "util/gap.h"
#include "util/hash.h"

/* The key's extension, if the table has one, precedes the row. */
struct row {
	struct flow_key key;
	union cell cells[];
};

struct row_table {
	const struct row_schema *schema;
	char *bytes;
	uint32_t count, row_size;
	bool overflowed;	 /* a row or sample was refused, so the window is partial */
	bool is_log;		 /* it has no index, and takes rows only by row_table_reserve */
	uint8_t extension_words; /* of each key; see group_key.h */

	/* The rest is private. */
	uint8_t underused_windows; /* consecutive windows that used little of the memory */
	uint32_t capacity;
	/*
	 * The index, by linear probing; NULL for a few rows. A slot holds a row's index + 1 in the
	 * bits of `mask`, and more bits of its hash in the others.
	 */
	uint32_t *slots, mask;
	uint32_t extended_fields;
	const union cell *initial_cells;
	size_t memory_limit;
	size_t mapped_size; /* of `bytes`; 0 if they are from malloc */
	struct sketch_pool sketches;
};

enum { DEFAULT_ROW_TABLE_BYTES = 256 << 20, ROW_BATCH = 64 };

/* Allocates nothing. `memory_limit` covers the rows, index and sketches; 0 is the default. */
void row_table_init(struct row_table *rows, const struct row_schema *schema, size_t memory_limit);
/* For rows without a schema, which cannot be merged or encoded. */
void row_table_init_raw(struct row_table *rows, const union cell *initial_cells, uint32_t cells,
			size_t memory_limit);
/* For such a table, before its first row: the `fields` of the key set that makes its keys. */
void row_table_set_fields(struct row_table *rows, uint32_t fields);
void row_table_clear(struct row_table *rows);
void row_table_free(struct row_table *rows);

static ALWAYS_INLINE struct row *row_table_at(const struct row_table *rows, uint32_t index)
{
	return (struct row *)(rows->bytes + (size_t)index * rows->row_size +
			      rows->extension_words * sizeof(key_word));
}

/* `key` is already masked by the schema. A caller can hash and prefetch several keys ahead. */
static ALWAYS_INLINE uint64_t row_key_hash(const struct flow_key *key)
{
	return key_hash(key, 0);
}

/* As row_key_hash, for a table whose keys may have an extension. */
static ALWAYS_INLINE uint64_t row_table_hash(const struct row_table *rows,
					     const struct flow_key *key)
{
	return group_key_hash(key, rows->extension_words);
}

static inline uint32_t row_table_count_cells(const struct row_table *rows)
{
	return (rows->row_size - sizeof(struct row)) / sizeof(union cell) - rows->extension_words;
}

static ALWAYS_INLINE void row_table_prefetch(const struct row_table *rows, uint64_t hash)
{
	if (rows->slots)
		prefetch(&rows->slots[hash & rows->mask]);
}

struct row *row_table_find(const struct row_table *rows, const struct flow_key *key, uint64_t hash);

#define NO_ROW UINT32_MAX

/*
 * Finds the key's row or inserts an empty one, which may move the other rows. Returns NO_ROW or
 * NULL at the memory limit.
 */
uint32_t row_table_upsert_index(struct row_table *rows, const struct flow_key *key, uint64_t hash);

static inline struct row *row_table_upsert(struct row_table *rows, const struct flow_key *key,
					   uint64_t hash)
{
	const uint32_t index = row_table_upsert_index(rows, key, hash);

	return index == NO_ROW ? NULL : row_table_at(rows, index);
}

/* False, and the table is marked as overflowed, if it cannot get space for more rows. */
bool row_table_grow(struct row_table *rows);

/* Makes space for `count` more rows of a log, which the caller then writes. As row_table_grow. */
static ALWAYS_INLINE bool row_table_reserve(struct row_table *rows, uint32_t count)
{
	while (UNLIKELY(rows->count + count > rows->capacity))
		if (!row_table_grow(rows))
			return false;
	return true;
}

/* Keys that have at least a table's flow key fields. */
struct key_selection {
	const struct flow_key *const *keys;
	uint64_t mask; /* the indexes of those to look up */
};

/*
 * Upserts up to ROW_BATCH rows, overlapping their cache misses, and gives each index or NO_ROW.
 * `masks` has the table's mask for each family. If the table has extended fields, the caller has
 * written the extension of each of `groups`; the rest of them is scratch memory.
 */
void row_table_upsert_selection(struct row_table *rows, const struct flow_key *masks,
				struct key_selection selection, struct group_key *groups,
				uint32_t *indexes);

/* Keys that have at least a table's fields. */
struct key_batch {
	const struct flow_key *const *keys;
	uint32_t count, fields;
};

/* The same for a whole batch, and a table with the keys `keys`. */
void row_table_upsert_batch(struct row_table *rows, const struct key_set *keys,
			    const struct flow_key *masks, struct key_batch batch,
			    uint32_t *indexes);
/* The number of rows that the memory limit allows. */
uint32_t row_table_max_rows(const struct row_table *rows);
/* Raises the memory limit, if needed, to allow `min_rows`. Returns row_table_max_rows. */
uint32_t row_table_reserve_limit(struct row_table *rows, uint32_t min_rows);
/* Removes the rows for which `keep` is false. The others stay in order. */
void row_table_retain(struct row_table *rows, bool (*keep)(const struct row *row, const void *user),
		      const void *user);

/* Adds to the MEASURE_SAMPLES cell of one of these rows. */
void row_table_add_samples(struct row_table *rows, union cell *cell,
			   const struct sample_block *samples);
/* Merges one measure of `from` into `cells`, which belong to one of these rows. */
static inline void row_table_merge_measure(struct row_table *rows, const struct measure *measure,
					   union cell *cells, const union cell *from)
{
	const uint32_t cell = measure->cell;

	if (measure->kind != MEASURE_SAMPLES)
		measure_merge(measure->kind, &cells[cell], &from[cell]);
	else if (!sketch_merge(&rows->sketches, &cells[cell].sketch, from[cell].sketch))
		rows->overflowed = true;
}
/* Merges a row of the same schema, from another table, into the row for `key`. */
void row_table_merge(struct row_table *rows, const struct flow_key *key, const struct row *row);

/* Returns the size of the row's wire encoding, and writes it only if it fits in `capacity`. */
size_t row_encode(const struct row_schema *schema, const struct row *row, uint8_t *out,
		  size_t capacity);
/*
 * Merges one encoded row, as host number `host`, and gives the row's index or NO_ROW. Returns its
 * size, or 0 with nothing changed if it is malformed.
 */
size_t row_table_merge_encoded(struct row_table *rows, const uint8_t *bytes, size_t size,
			       uint32_t host, uint32_t *index);

/* The key of an encoded row from host number `host`. It does not validate the row. */
const struct flow_key *row_decode_key(const struct row_schema *schema, const uint8_t *bytes,
				      size_t size, uint32_t host, struct group_key *storage);

enum { MAX_INLINE_SUMS = 4 };

/* The number of measures, if the schema has no keys and at most MAX_INLINE_SUMS sums; else 0. */
static inline uint32_t row_schema_count_inline_sums(const struct row_schema *schema)
{
	return !schema->keys.fields && schema->sum_count == schema->measure_count &&
			       schema->measure_count <= MAX_INLINE_SUMS
		       ? schema->measure_count
		       : 0;
}

/* A faster merge for such a schema. False, with nothing changed, unless all are integers. */
bool row_add_encoded(struct row *row, uint32_t sums, const uint8_t *bytes, size_t size);

/* An event's result for [start_ns, end_ns). Only an empty one can span several of its windows. */
struct window {
	uint64_t start_ns, end_ns;
	const struct row_table *rows;
	bool partial; /* every group lacks packets */
	/*
	 * Why it is partial, if that concerns this event alone; else GAP_START. See on_gap in
	 * host.h.
	 */
	enum gap_cause cause;
};
