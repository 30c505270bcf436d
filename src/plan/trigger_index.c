#include "plan/trigger_index.h"

#include <errno.h>

#include "language/evaluate.h"
#include "language/sets.h"
#include "plan/prefix_cover.h"
#include "util/hash.h"
#include "util/map.h"

enum {
	/* The budget of prefix matches is divided among the filters, down to MIN_MATCHES. */
	MAX_TOTAL_MATCHES = 1 << 21,
	MIN_MATCHES = 16,
	LONG_SET_RANGES =
		8, /* a set with more ranges is probably a `let` list that many filters share */
};

struct hashed_match {
	uint64_t hash;
	uint32_t filter;
};

struct index_builder {
	struct trigger_index *index;
	struct arena *arena;
	uint32_t filter_count;
	boundary_list boundaries[FAMILIES][PACKET_FIELDS];
	struct map long_sets[PACKET_FIELDS];
	struct prefix_cover cover;
	struct flow_key tuples[INDEX_MAX_TUPLES];
	struct map tuple_map;
	VECTOR(struct hashed_match) matches;
};

static enum family count_families(enum field field)
{
	return is_address_field(field) ? FAMILIES : 1;
}

/* Intervals */

static bool is_same_pointer(const void *item, const void *key)
{
	return item == key;
}

static bool add_set_boundaries(struct index_builder *builder, enum field field,
			       const struct value_set *set)
{
	if (value_set_count_ranges(set) > LONG_SET_RANGES) {
		const void *ranges = set->ranges[set->count[IPV4] ? IPV4 : IPV6];
		const uint64_t hash = hash_pair((uintptr_t)set, (uintptr_t)ranges);

		if (map_find(&builder->long_sets[field], hash, is_same_pointer, set))
			return true;
		if (!map_add(&builder->long_sets[field], hash, (void *)set))
			return false;
	}
	for (enum family family = 0; family < count_families(field); family++) {
		boundary_list *boundaries = &builder->boundaries[family][field];

		for (uint32_t i = 0; i < set->count[family]; i++) {
			const struct value_range range = set->ranges[family][i];

			if (!VECTOR_PUSH(boundaries, range.low) ||
			    (range.high < field_get_max(field, family) &&
			     !VECTOR_PUSH(boundaries, range.high + 1)))
				return false;
		}
	}
	return true;
}

static bool add_filter_boundaries(struct index_builder *builder, const struct expr *filter)
{
	if (!filter)
		return true;
	/* A client's or server's field is the source's or the destination's. */
	if (filter->kind == EXPR_IN && filter->fields & ROLE_FIELDS) {
		const enum field source =
			is_address_field(filter->field) ? FIELD_SRC_IP : FIELD_SRC_PORT;

		return add_set_boundaries(builder, source, filter->set) &&
		       add_set_boundaries(builder, source + 1, filter->set);
	}
	if (filter->kind == EXPR_IN && filter->field < PACKET_FIELDS)
		return add_set_boundaries(builder, filter->field, filter->set);
	return add_filter_boundaries(builder, filter->left) &&
	       add_filter_boundaries(builder, filter->right);
}

static uint64_t count_signatures(const struct trigger_index *index, enum family family)
{
	uint64_t count = 1;

	for (enum field field = 0; field < PACKET_FIELDS; field++)
		count = min_u64(count * index->fields[family][field].intervals.count,
				UINT64_C(1) << 32);
	return count;
}

static int build_fields(struct index_builder *builder)
{
	struct trigger_index *index = builder->index;

	for (uint32_t i = 0; i < builder->filter_count; i++)
		if (!add_filter_boundaries(builder, index->filters[i]))
			return -ENOMEM;
	for (enum field field = 0; field < PACKET_FIELDS; field++) {
		const unsigned bits =
			field == FIELD_VNI ? SIGNATURE_VNI_BITS : SIGNATURE_ADDRESS_BITS;

		for (enum family family = 0; family < count_families(field); family++) {
			struct field_index *field_index = &index->fields[family][field];

			if (!intervals_build(&field_index->intervals,
					     &builder->boundaries[family][field], builder->arena))
				return -ENOMEM;
			if (field_index->intervals.count > 1U << bits)
				return -E2BIG;
			field_index->tuples = ARENA_NEW(
				builder->arena, uint64_t,
				(size_t)field_index->intervals.count * index->tuple_words + 1);
			if (!field_index->tuples)
				return -ENOMEM;
		}
		if (!is_address_field(field))
			index->fields[IPV6][field] = index->fields[IPV4][field];
	}
	index->ipv4_signature_count = count_signatures(index, IPV4);
	index->signature_count = index->ipv4_signature_count + count_signatures(index, IPV6);
	return 0;
}

/* Range matches */

/* Intersects `match` with `filter`. Returns false if the result is not a range match. */
static bool narrow_range_match(const struct trigger_index *index, struct range_match *match,
			       const struct expr *filter)
{
	if (filter->kind == EXPR_AND)
		return narrow_range_match(index, match, filter->left) &&
		       narrow_range_match(index, match, filter->right);
	if (filter->kind != EXPR_IN || filter->field >= PACKET_FIELDS ||
	    value_set_count_ranges(filter->set) != 1)
		return false;

	const enum family family = filter->set->count[IPV4] ? IPV4 : IPV6;
	const struct interval_table *intervals = &index->fields[family][filter->field].intervals;
	const struct value_range range = filter->set->ranges[family][0];
	uint32_t *first = &match->ranges[filter->field].first,
		 *last = &match->ranges[filter->field].last;

	*first = max_u64(*first, intervals_find(intervals, range.low));
	*last = min_u64(*last, intervals_find(intervals, range.high));
	if (is_address_field(filter->field))
		match->families &= 1U << family;
	return true;
}

static int build_range_matches(struct index_builder *builder)
{
	struct trigger_index *index = builder->index;
	struct range_match *matches =
		ARENA_NEW(builder->arena, struct range_match, builder->filter_count + 1);

	for (uint32_t i = 0; matches && i < builder->filter_count; i++) {
		for (enum field field = 0; field < PACKET_FIELDS; field++)
			matches[i].ranges[field].last = UINT32_MAX;
		matches[i].families = (1U << FAMILIES) - 1;
		matches[i].is_exact = !index->filters[i] ||
				      narrow_range_match(index, &matches[i], index->filters[i]);
	}
	index->range_matches = matches;
	return matches ? 0 : -ENOMEM;
}

/* Tuples */

static bool is_same_key(const void *item, const void *key)
{
	return keys_equal(item, key);
}

/* Returns the index of the tuple with `mask`, which it adds if new; or -E2BIG or -ENOMEM. */
static int intern_tuple(struct index_builder *builder, const struct flow_key *mask)
{
	const uint64_t hash = key_hash(mask, 0);
	struct flow_key *tuple = map_find(&builder->tuple_map, hash, is_same_key, mask);

	if (!tuple) {
		if (builder->tuple_map.count == INDEX_MAX_TUPLES)
			return -E2BIG;
		tuple = &builder->tuples[builder->tuple_map.count];
		*tuple = *mask;
		if (!map_add(&builder->tuple_map, hash, tuple))
			return -ENOMEM;
	}
	return (int)(tuple - builder->tuples);
}

static void set_tuple_bits(const struct trigger_index *index, const struct prefix_match *match,
			   enum field field, enum family family, int tuple)
{
	const struct field_index *field_index = &index->fields[family][field];
	const u128 low = key_get_field(&match->value, field);
	const u128 high =
		low | (field_get_max(field, family) & ~key_get_field(&match->mask, field));
	const size_t first = intervals_find(&field_index->intervals, low);
	const size_t last = intervals_find(&field_index->intervals, high),
		     stride = index->tuple_words;
	const uint64_t bit = UINT64_C(1) << tuple % 64;
	uint64_t *words = field_index->tuples + tuple / 64;

	/* A tuple's prefixes are equal or disjoint, so one set interior bit implies all. */
	if (last > first + 1 && !(words[(first + 1) * stride] & bit))
		for (size_t i = first + 1; i < last; i++)
			words[i * stride] |= bit;
	words[first * stride] |= bit;
	words[last * stride] |= bit;
}

static bool add_match(struct index_builder *builder, const struct prefix_match *match, int tuple,
		      uint32_t filter)
{
	for (enum field field = 0; field < PACKET_FIELDS; field++)
		for (enum family family = 0; family < count_families(field); family++)
			if (!is_address_field(field) || !match->mask.family ||
			    match->value.family == family)
				set_tuple_bits(builder->index, match, field, family, tuple);
	return VECTOR_PUSH(&builder->matches,
			   (struct hashed_match){key_hash(&match->value, tuple), filter});
}

/* Without `adding` it only collects the tuples, whose count sets the size of the bitmaps. */
static int visit_matches(struct index_builder *builder, bool adding)
{
	struct prefix_cover *cover = &builder->cover;

	for (uint32_t filter = 0; filter < builder->filter_count; filter++) {
		if (!prefix_cover_build(cover, builder->index->filters[filter]))
			return -ENOMEM;
		for (size_t i = 0; i < cover->matches.count; i++) {
			const int tuple = intern_tuple(builder, &cover->matches.items[i].mask);

			if (tuple < 0)
				return tuple;
			if (adding && !add_match(builder, &cover->matches.items[i], tuple, filter))
				return -ENOMEM;
		}
	}
	return 0;
}

/* Coarsens the prefix lengths until there are at most INDEX_MAX_TUPLES tuples. */
static int choose_tuples(struct index_builder *builder)
{
	struct trigger_index *index = builder->index;
	int rc;

	builder->cover.max_matches =
		max_u64(MIN_MATCHES, MAX_TOTAL_MATCHES / (builder->filter_count + 1));
	builder->cover.granularity = 1;
	while ((rc = visit_matches(builder, false)) == -E2BIG) {
		map_free(&builder->tuple_map);
		builder->cover.granularity *= 2;
	}
	index->tuple_count = (uint32_t)builder->tuple_map.count;
	index->tuple_words = (index->tuple_count + 63) / 64;
	index->tuples = arena_copy(builder->arena, builder->tuples,
				   max_u64(index->tuple_count, 1) * sizeof(struct flow_key));
	return rc ? rc : index->tuples ? 0 : -ENOMEM;
}

/* A counting sort of the prefix matches by bucket. */
static int build_buckets(struct index_builder *builder)
{
	struct trigger_index *index = builder->index;
	const size_t count = builder->matches.count;

	while (index->bucket_mask < count)
		index->bucket_mask = index->bucket_mask * 2 + 1;

	uint32_t *buckets = ARENA_NEW(builder->arena, uint32_t, (size_t)index->bucket_mask + 2);
	struct index_entry *entries = ARENA_NEW(builder->arena, struct index_entry, count + 1);
	if (!buckets || !entries)
		return -ENOMEM;
	for (size_t i = 0; i < count; i++)
		buckets[builder->matches.items[i].hash & index->bucket_mask]++;
	for (size_t i = 0; i <= index->bucket_mask; i++)
		buckets[i + 1] += buckets[i];
	for (size_t i = count; i-- > 0;) {
		const struct hashed_match match = builder->matches.items[i];

		entries[--buckets[match.hash & index->bucket_mask]] =
			(struct index_entry){match.hash >> 32, match.filter};
	}
	index->buckets = buckets;
	index->entries = entries;
	return 0;
}

static void free_builder(struct index_builder *builder)
{
	for (enum field field = 0; field < PACKET_FIELDS; field++) {
		VECTOR_FREE(&builder->boundaries[IPV4][field]);
		VECTOR_FREE(&builder->boundaries[IPV6][field]);
		map_free(&builder->long_sets[field]);
	}
	VECTOR_FREE(&builder->cover.matches);
	VECTOR_FREE(&builder->matches);
	map_free(&builder->tuple_map);
}

int index_build(struct trigger_index *index, const struct expr *const *filters, uint32_t count,
		struct arena *arena)
{
	struct index_builder builder = {.index = index, .arena = arena, .filter_count = count};

	*index = (struct trigger_index){.filters = filters};
	int rc = choose_tuples(&builder);
	if (!rc)
		rc = build_fields(&builder) ?: build_range_matches(&builder);
	if (!rc)
		rc = visit_matches(&builder, true);
	if (!rc)
		rc = build_buckets(&builder);
	free_builder(&builder);
	return rc;
}

/* Searching */

enum { TUPLES_PER_WORD = 64 };

static bool is_filter_match(const struct trigger_index *index, uint32_t filter,
			    const struct field_source *source,
			    const uint32_t intervals[PACKET_FIELDS])
{
	const struct range_match *match = &index->range_matches[filter];
	bool inside = match->families >> source->key->family & 1;

	if (!match->is_exact)
		return value_is_true(expr_evaluate_fields(index->filters[filter], source, NULL));
	for (enum field field = 0; field < PACKET_FIELDS; field++)
		inside &= intervals[field] >= match->ranges[field].first &&
			  intervals[field] <= match->ranges[field].last;
	return inside;
}

/* Hashes `key` for each tuple in `tuples` and prefetches the buckets. Returns the hash count. */
static uint32_t hash_tuples(const struct trigger_index *index, uint32_t word, uint64_t tuples,
			    const struct flow_key *key, uint64_t hashes[TUPLES_PER_WORD])
{
	uint32_t count = 0;

	for (; tuples; tuples &= tuples - 1) {
		const uint32_t tuple = word * TUPLES_PER_WORD + __builtin_ctzll(tuples);
		const struct flow_key masked = key_masked(key, &index->tuples[tuple]);

		hashes[count] = key_hash(&masked, tuple);
		prefetch(&index->buckets[hashes[count++] & index->bucket_mask]);
	}
	for (uint32_t i = 0; i < count; i++)
		prefetch(&index->entries[index->buckets[hashes[i] & index->bucket_mask]]);
	return count;
}

void index_search(const struct trigger_index *index, const struct field_source *source,
		  void (*on_match)(void *user, uint32_t filter), void *user)
{
	const struct flow_key *key = source->key;
	const uint64_t *allowed[PACKET_FIELDS];
	uint32_t intervals[PACKET_FIELDS];
	uint64_t hashes[TUPLES_PER_WORD];

	for (enum field field = 0; field < PACKET_FIELDS; field++) {
		intervals[field] = (uint32_t)index_find_interval(index, key, field);
		allowed[field] = index->fields[key->family][field].tuples +
				 (size_t)intervals[field] * index->tuple_words;
	}
	for (uint32_t word = 0; word < index->tuple_words; word++) {
		uint64_t tuples = UINT64_MAX;

		for (enum field field = 0; field < PACKET_FIELDS; field++)
			tuples &= allowed[field][word];

		const uint32_t count = hash_tuples(index, word, tuples, key, hashes);

		for (const uint64_t *hash = hashes; hash < hashes + count; hash++) {
			const uint32_t *bucket = &index->buckets[*hash & index->bucket_mask];

			for (uint32_t i = bucket[0]; i < bucket[1]; i++)
				if (index->entries[i].hash_tag == *hash >> 32 &&
				    is_filter_match(index, index->entries[i].filter, source,
						    intervals))
					on_match(user, index->entries[i].filter);
		}
	}
}
