#include "aggregate/bound_filter.h"

#include "util/bits.h"

enum { MIN_BUCKET_BITS = 4, MAX_BUCKET_BITS = 14, MIN_FILTERED_ROWS = 1024 };

/* Rounding must not exclude a group that just reaches a bound. */
constexpr double MIN_PROGRESS = 1 - 0x1p-20;

struct bucket_hasher {
	struct flow_key masks[FAMILIES];
	unsigned shift;
};

/* A collision only loosens a bound, so this is cheaper than row_key_hash and omits any extension.
 */
static ALWAYS_INLINE uint32_t get_bucket(const struct bucket_hasher *hasher,
					 const struct flow_key *key)
{
	const key_word *words = (const key_word *)key,
		       *masks = (const key_word *)&hasher->masks[key->family];
	const uint64_t source =
		(words[0] & masks[0]) + (words[1] & masks[1]) + (words[5] & masks[5]);
	const uint64_t destination = (words[2] & masks[2]) + (words[3] & masks[3]) +
				     (words[4] & masks[4]) * hash_secret[1];

	return (source * hash_secret[0] + destination * HASH_GOLDEN_RATIO) >> hasher->shift;
}

/* `kind` is a constant. A comparison with the NaN of an empty extreme is false. */
static ALWAYS_INLINE void add_progress_of_kind(double *restrict progress, enum bound_kind kind,
					       struct group_bound bound, const char *first_row,
					       size_t row_size, uint32_t count)
{
	const double scale = 1 / bound.limit;

	for (uint32_t i = 0; i < count; i++) {
		const union cell *cells = ((const struct row *)(first_row + i * row_size))->cells;
		const double value = cells[bound.cell].number;
		const double limit = kind == BOUND_AVERAGE ? bound.limit * MIN_PROGRESS *
								     cells[bound.count_cell].number
							   : bound.limit;

		if (kind == BOUND_SUM)
			progress[i] += (value > 0 ? value : 0) * scale;
		else if (kind == BOUND_ROWS)
			progress[i] += scale;
		else if (UNLIKELY(kind == BOUND_BELOW ? value < limit : value > limit))
			progress[i] = INFINITY;
	}
}

static ALWAYS_INLINE void add_progress(double *restrict progress, struct group_bound bound,
				       struct unmerged_rows rows, uint32_t first, uint32_t count)
{
	const char *row = (const char *)row_table_at(rows.table, first);
	const size_t size = rows.table->row_size;

	if (rows.from) {
		bound.cell = rows.from[bound.cell];
		bound.count_cell = rows.from[bound.count_cell];
	}
	switch (bound.kind) {
	case BOUND_SUM:
		return add_progress_of_kind(progress, BOUND_SUM, bound, row, size, count);
	case BOUND_ROWS:
		return add_progress_of_kind(progress, BOUND_ROWS, bound, row, size, count);
	case BOUND_ABOVE:
		return add_progress_of_kind(progress, BOUND_ABOVE, bound, row, size, count);
	case BOUND_BELOW:
		return add_progress_of_kind(progress, BOUND_BELOW, bound, row, size, count);
	case BOUND_AVERAGE:
		return add_progress_of_kind(progress, BOUND_AVERAGE, bound, row, size, count);
	}
}

/* Any one bound suffices, so the fractions of all of them are added. */
static ALWAYS_INLINE bool fill_buckets(double *restrict buckets, const struct bucket_hasher *hasher,
				       const struct row_schema *schema, struct unmerged_rows rows,
				       const struct row_weights *weights)
{
	const struct row_table table = *rows.table;
	double peak = 0;

	for (uint32_t first = 0; first < table.count; first += ROW_BATCH) {
		const uint32_t count = min_u64(ROW_BATCH, table.count - first);
		double progress[ROW_BATCH] = {};
		uint64_t progress_mask = 0;

		for (uint32_t i = 0; i < schema->bound_count; i++)
			add_progress(progress, schema->bounds[i], rows, first, count);
		for (uint32_t i = 0; weights && i < count; i++) {
			const double factor = weights->factors[weights->classes[first + i]];

			progress[i] = factor < INFINITY ? progress[i] * factor : factor;
		}
		for (uint64_t i = 0; i < ROW_BATCH; i++)
			progress_mask |= (uint64_t)(progress[i] > 0) << i;
		FOR_EACH_BIT (i, progress_mask) {
			const struct row *row = row_table_at(&table, first + i);
			const double sum = buckets[get_bucket(hasher, &row->key)] += progress[i];

			prefetch((const char *)row + (size_t)ROW_BATCH * table.row_size);
			peak = sum > peak ? sum : peak;
		}
	}
	return peak >= MIN_PROGRESS;
}

CLONED bool bound_filter_run(struct bound_filter *filter, const struct row_schema *schema,
			     struct unmerged_rows rows, const struct row_weights *weights)
{
	const struct row_table table = *rows.table;
	unsigned bits = MIN_BUCKET_BITS;

	while (bits < MAX_BUCKET_BITS && 1U << bits < table.count)
		bits++;

	const size_t bucket_count = (size_t)1 << bits;
	const struct bucket_hasher hasher = {
		{key_set_mask(&schema->event->per, IPV4), key_set_mask(&schema->event->per, IPV6)},
		64 - bits};
	uint32_t passed_count = 0;

	filter->passed.count = 0;
	if (!VECTOR_RESERVE(&filter->buckets, bucket_count))
		return false;
	filter->buckets.count = bucket_count;
	memset(filter->buckets.items, 0, bucket_count * sizeof(double));
	if (!fill_buckets(filter->buckets.items, &hasher, schema, rows, weights))
		return true;
	if (!VECTOR_RESERVE(&filter->passed, table.count))
		return false;
	for (uint32_t i = 0; i < table.count; i++) {
		const uint32_t bucket = get_bucket(&hasher, &row_table_at(&table, i)->key);

		filter->passed.items[passed_count] = i;
		passed_count += filter->buckets.items[bucket] >= MIN_PROGRESS;
	}
	filter->passed.count = passed_count;
	return true;
}

CLONED double bound_filter_get_peak(const struct bound_filter *filter)
{
	typedef int64_t ordered_bits
		__attribute__((may_alias)); /* in the order of non-negative doubles */
	const ordered_bits *buckets = (const ordered_bits *)filter->buckets.items;
	union {
		double number;
		int64_t bits;
	} limit = {MIN_PROGRESS}, peak = {0};

	for (size_t i = 0; i < filter->buckets.count; i++) {
		const int64_t bucket = buckets[i] < limit.bits ? buckets[i] : 0;

		peak.bits = bucket > peak.bits ? bucket : peak.bits;
	}
	return peak.number;
}

void bound_filter_free(struct bound_filter *filter)
{
	VECTOR_FREE(&filter->passed);
	VECTOR_FREE(&filter->buckets);
}

/* A window's rows may be those of only some hosts, which a sum tolerates and an average does not.
 */
static bool has_additive_bounds(const struct row_schema *schema)
{
	for (uint32_t i = 0; i < schema->bound_count; i++)
		if (schema->bounds[i].kind > BOUND_ROWS)
			return false;
	return schema->bound_count;
}

const struct row_table *bound_filter_copy_rows(const struct row_table *rows, struct row_table *kept)
{
	struct bound_filter filter = {0};

	*kept = (struct row_table){.schema = rows->schema,
				   .row_size = rows->row_size,
				   .extension_words = rows->extension_words,
				   .extended_fields = rows->extended_fields};
	if (rows->count < MIN_FILTERED_ROWS || rows->schema->threshold_count ||
	    !has_additive_bounds(rows->schema))
		return rows;
	if (bound_filter_run(&filter, rows->schema, (struct unmerged_rows){rows, NULL}, NULL) &&
	    filter.passed.count <= rows->count / 2)
		kept->bytes = malloc(filter.passed.count * rows->row_size + 1);
	for (; kept->bytes && kept->count < filter.passed.count; kept->count++)
		memcpy(kept->bytes + (size_t)kept->count * rows->row_size,
		       rows->bytes + (size_t)filter.passed.items[kept->count] * rows->row_size,
		       rows->row_size);
	bound_filter_free(&filter);
	return kept->bytes ? kept : rows;
}
