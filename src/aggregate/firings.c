#include "aggregate/firings.h"

enum { MAX_INSERTION_SORT = 12, RADIX = 256, PREFETCH_GROUPS = 8 };

/* The sort key consists of these words, the key's extension, and then the host's name. */
enum sort_word {
	WORD_RANK,
	WORD_FAMILY,
	WORD_ADDRESSES,
	WORD_PORTS = WORD_ADDRESSES + 4,
	WORD_VNI,
	WORD_COUNT
};

static inline size_t get_group_size(const struct firings *firings)
{
	return firings->extension_words * sizeof(key_word) + sizeof(struct fired_group) +
	       firings->event->value_count * sizeof(double);
}

static inline struct fired_group *get_group(const struct firings *firings, uint32_t index)
{
	return (struct fired_group *)(firings->bytes.items + index * get_group_size(firings) +
				      firings->extension_words * sizeof(key_word));
}

/* For a word after WORD_RANK. */
static inline uint64_t get_sort_word(const struct firings *firings, const struct flow_key *key,
				     unsigned word)
{
	switch (word) {
	case WORD_FAMILY:
		return key->family;
	case WORD_ADDRESSES:
		return key->family == IPV4 ? key->src << 32 | key->dst : key->src >> 64;
	case WORD_ADDRESSES + 1:
		return key->src;
	case WORD_ADDRESSES + 2:
		return key->dst >> 64;
	case WORD_ADDRESSES + 3:
		return key->dst;
	case WORD_PORTS:
		return (uint64_t)key->src_port << 48 | (uint64_t)key->dst_port << 32 |
		       (uint64_t)key->protocol << 16 | key->vlan;
	case WORD_VNI:
		return key->vni;
	default:
		return group_key_get_extension(key, firings->extension_words)[word - WORD_COUNT];
	}
}

static const char *get_host_name(const struct firing_sink *sink, uint32_t host)
{
	const char *name = sink->get_host_name ? sink->get_host_name(sink->user, host) : NULL;

	return name ? name : "";
}

/* The words that sort as numbers, which end at the first symbol. */
static unsigned count_sort_words(const struct firings *firings)
{
	const uint32_t fields = firings->event->per.fields,
		       symbols = fields & TEXT_FIELDS & EXTENDED_FIELDS;

	return WORD_COUNT + group_key_count_words(fields & ((symbols & -symbols) - 1));
}

static int compare_keys(const struct firings *firings, const struct flow_key *a,
			const struct flow_key *b)
{
	for (enum sort_word word = WORD_FAMILY; word < WORD_COUNT; word++)
		if (get_sort_word(firings, a, word) != get_sort_word(firings, b, word))
			return get_sort_word(firings, a, word) < get_sort_word(firings, b, word)
				       ? -1
				       : 1;
	return group_key_compare_extensions(a, b, firings->event->per.fields)
		       ?: strcmp(get_host_name(firings->sink, a->host),
				 get_host_name(firings->sink, b->host));
}

static int compare_entries(const void *left, const void *right, void *user)
{
	const struct sort_entry *a = left, *b = right;

	if (a->sort_word != b->sort_word)
		return a->sort_word < b->sort_word ? -1 : 1;

	const struct fired_group *first = get_group(user, a->index),
				 *second = get_group(user, b->index);

	return COMPARE(first->rank, second->rank) ?: compare_keys(user, &first->key, &second->key);
}

/* Collecting */

/* Larger values sort first, and undefined ones last. */
static uint64_t encode_rank(double value)
{
	uint64_t bits;

	if (isnan(value))
		return UINT64_MAX;
	value += 0; /* -0 becomes 0 */
	memcpy(&bits, &value, sizeof(bits));
	return bits >> 63 ? bits : ~bits & INT64_MAX;
}

static void sift_down(struct firings *firings, size_t position)
{
	struct sort_entry *heap = firings->order.items;
	const struct sort_entry moved = heap[position];

	for (size_t child; (child = 2 * position + 1) < firings->order.count; position = child) {
		child += child + 1 < firings->order.count &&
			 compare_entries(&heap[child + 1], &heap[child], firings) > 0;
		if (compare_entries(&heap[child], &moved, firings) <= 0)
			break;
		heap[position] = heap[child];
	}
	heap[position] = moved;
}

static double *replace_worst(struct firings *firings, const struct flow_key *key, uint64_t rank)
{
	struct sort_entry *worst = firings->order.items;

	if (rank > worst->sort_word)
		return NULL;
	struct fired_group *fired = get_group(firings, worst->index);
	if (rank == worst->sort_word && compare_keys(firings, key, &fired->key) >= 0)
		return NULL;
	group_key_copy(&fired->key, key, firings->extension_words);
	fired->rank = rank;
	worst->sort_word = rank;
	sift_down(firings, 0);
	return fired->values;
}

double *firings_add(struct firings *firings, const struct flow_key *key, double rank)
{
	const uint32_t top = firings->event->top, index = firings->order.count;
	const uint64_t word = top ? encode_rank(rank) : 0;

	if (top && index == top)
		return replace_worst(firings, key, word);
	/* The sort needs as many entries again as scratch space. */
	if (!VECTOR_RESERVE(&firings->bytes, (index + 1) * get_group_size(firings)) ||
	    !VECTOR_RESERVE(&firings->order, 2 * ((size_t)index + 1))) {
		firings->out_of_memory = true;
		return NULL;
	}
	struct fired_group *fired = get_group(firings, index);
	group_key_copy(&fired->key, key, firings->extension_words);
	fired->rank = word;
	firings->order.items[firings->order.count++] = (struct sort_entry){word, index};
	if (index + 1 == top)
		for (size_t position = top / 2; position-- > 0;)
			sift_down(firings, position);
	return fired->values;
}

/* Sorting */

static void insertion_sort(struct firings *firings, struct sort_entry *entries, size_t count)
{
	for (size_t i = 1; i < count; i++) {
		const struct sort_entry moved = entries[i];
		size_t position = i;

		for (; position && compare_entries(&entries[position - 1], &moved, firings) > 0;
		     position--)
			entries[position] = entries[position - 1];
		entries[position] = moved;
	}
}

static uint64_t get_varying_bits(const struct sort_entry *entries, size_t count)
{
	uint64_t varying = 0;

	for (size_t i = 1; i < count; i++)
		varying |= entries[i].sort_word ^ entries->sort_word;
	return varying;
}

/* Sorts from the most significant bits that differ. The entries hold `word` already. */
static void radix_sort(struct firings *firings, struct sort_entry *entries, size_t count,
		       unsigned word)
{
	struct sort_entry *scratch = firings->order.items + firings->order.count;
	uint64_t varying;

	if (count <= MAX_INSERTION_SORT) {
		insertion_sort(firings, entries, count);
		return;
	}
	while (!(varying = get_varying_bits(entries, count))) {
		if (++word == count_sort_words(firings)) {
			qsort_r(entries, count, sizeof(*entries), compare_entries, firings);
			return;
		}
		for (size_t i = 0; i < count; i++)
			entries[i].sort_word = get_sort_word(
				firings, &get_group(firings, entries[i].index)->key, word);
	}

	const unsigned bits = count < RADIX ? 5 : 8, buckets = 1U << bits;
	const unsigned highest = 64 - __builtin_clzll(varying);
	const unsigned shift = highest > bits ? highest - bits : 0;
	uint32_t ends[RADIX + 1];

	memset(ends, 0, (buckets + 1) * sizeof(*ends));
	for (size_t i = 0; i < count; i++)
		ends[(entries[i].sort_word >> shift & (buckets - 1)) + 1]++;
	for (unsigned bucket = 1; bucket < buckets; bucket++)
		ends[bucket] += ends[bucket - 1];
	for (size_t i = 0; i < count; i++)
		scratch[ends[entries[i].sort_word >> shift & (buckets - 1)]++] = entries[i];
	memcpy(entries, scratch, count * sizeof(*entries));
	for (uint32_t bucket = 0, start = 0; bucket < buckets; start = ends[bucket++])
		if (ends[bucket] - start > 1)
			radix_sort(firings, entries + start, ends[bucket] - start, word);
}

/* Delivering */

void firing_deliver(const struct event_def *event, const struct flow_key *key, const double *values,
		    uint64_t start_ns, bool partial, const struct firing_sink *sink)
{
	struct trumpet_firing firing = {
		.event = event->name,
		.start_ns = start_ns,
		.interval_ms = event->every_ns / NS_PER_MS,
		.partial = partial,
		.value_count = event->value_count,
		.value_names = event->value_names,
		.values = values,
		.periodic = !event->when,
		.value_units = event->value_units,
	};
	struct key_descriptions descriptions;

	if (event->spans_capture) {
		firing.start_ns = sink->capture.start_ns;
		firing.interval_ms =
			min_u64((sink->capture.end_ns - firing.start_ns) / NS_PER_MS, UINT32_MAX);
	}
	group_key_describe(event, key, &firing, &descriptions);
	if (event->per.fields & TRUMPET_HOST)
		firing.group.host = get_host_name(sink, key->host);
	sink->on_firing(sink->user, event, key, &firing);
}

void firings_deliver(struct firings *firings, uint64_t start_ns, bool partial)
{
	struct sort_entry *entries = firings->order.items;
	const size_t count = firings->order.count;

	radix_sort(firings, entries, count, WORD_RANK);
	for (size_t i = 0; i < count; i++) {
		const struct fired_group *fired = get_group(firings, entries[i].index);

		if (i + PREFETCH_GROUPS < count) {
			const struct fired_group *later =
				get_group(firings, entries[i + PREFETCH_GROUPS].index);

			prefetch(later);
			prefetch(later->values);
		}
		firing_deliver(firings->event, &fired->key, fired->values, start_ns, partial,
			       firings->sink);
	}
	firings->order.count = 0;
	firings->out_of_memory = false;
}

void firings_free(struct firings *firings)
{
	VECTOR_FREE(&firings->bytes);
	VECTOR_FREE(&firings->order);
}
