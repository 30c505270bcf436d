#include "inventory/trie.h"

#include <stdlib.h>
#include <string.h>

enum { STRIDE = 4, FANOUT = 1 << STRIDE, DIGITS_PER_WORD = 64 / STRIDE };

/*
 * Bits 0 to 15 of `slot_mask` are the children. Above them are the prefixes that end in this node:
 * 2 with one bit of its digit, then 4, 8 and 16 with two, three and four bits.
 */
constexpr uint64_t CHILD_SLOTS = (1 << FANOUT) - 1;

struct trie_node {
	uint64_t key[TRIE_KEY_WORDS]; /* the first `depth` digits of all its prefixes */
	uint64_t slot_mask : 56;
	uint64_t depth : 8;
	_Atomic uint32_t references;
	union trie_slot {
		struct trie_node *child;
		const struct attribute_set *set;
	} slots[];
};

/* Keys */

static unsigned get_digit(const uint64_t *key, unsigned depth)
{
	return key[depth / DIGITS_PER_WORD] >> (64 - STRIDE * (depth % DIGITS_PER_WORD + 1)) &
	       (FANOUT - 1);
}

static ALWAYS_INLINE unsigned count_common_digits(const uint64_t *a, const uint64_t *b)
{
	for (unsigned i = 0; i < TRIE_KEY_WORDS; i++)
		if (a[i] != b[i])
			return i * DIGITS_PER_WORD + __builtin_clzll(a[i] ^ b[i]) / STRIDE;
	return TRIE_KEY_BITS / STRIDE;
}

static struct trie_prefix truncate_key(const uint64_t *key, unsigned depth)
{
	struct trie_prefix prefix = {.length = depth * STRIDE};

	for (unsigned i = 0; 64 * i < prefix.length; i++)
		prefix.words[i] = key[i] & UINT64_MAX
						   << sub_saturate_u64(64 * (i + 1), prefix.length);
	return prefix;
}

/* The depth of the node that holds the prefix. */
static unsigned get_prefix_depth(const struct trie_prefix *prefix)
{
	return (prefix->length - 1) / STRIDE;
}

/* The slot of the prefix that ends with the first `bits` bits of `digit`. */
static unsigned get_prefix_slot(unsigned digit, unsigned bits)
{
	return FANOUT + (1 << bits) - 2 + (digit >> (STRIDE - bits));
}

/* The slot that has the prefix, or the child that leads to it. */
static unsigned choose_slot(const struct trie_node *node, const struct trie_prefix *prefix)
{
	const unsigned digit = get_digit(prefix->words, node->depth);

	return node->depth < get_prefix_depth(prefix)
		       ? digit
		       : get_prefix_slot(digit, prefix->length - STRIDE * node->depth);
}

/* Nodes */

static unsigned count_slots(uint64_t slot_mask)
{
	return __builtin_popcountll(slot_mask);
}

static bool has_slot(const struct trie_node *node, unsigned slot)
{
	return (uint64_t)node->slot_mask >> slot & 1;
}

static unsigned get_slot_index(const struct trie_node *node, unsigned slot)
{
	return count_slots(node->slot_mask & ((UINT64_C(1) << slot) - 1));
}

static union trie_slot get_slot(const struct trie_node *node, unsigned slot)
{
	return has_slot(node, slot) ? node->slots[get_slot_index(node, slot)]
				    : (union trie_slot){0};
}

static size_t get_node_size(unsigned slot_count)
{
	return sizeof(struct trie_node) + slot_count * sizeof(union trie_slot);
}

struct trie_node *trie_ref(struct trie_node *root)
{
	if (root)
		root->references++;
	return root;
}

void trie_unref(struct trie_node *root)
{
	if (!root || --root->references)
		return;
	for (unsigned i = 0; i < count_slots(root->slot_mask); i++)
		if (i < count_slots(root->slot_mask & CHILD_SLOTS))
			trie_unref(root->slots[i].child);
		else
			attribute_set_unref(root->slots[i].set);
	free(root);
}

/* Replaces *link by a new node at `depth`, whose only child is the old one, if there was one. */
static bool insert_node(struct trie_node **link, const uint64_t *key, unsigned depth)
{
	struct trie_node *node = malloc(get_node_size(1));

	if (!node)
		return false;
	*node = (struct trie_node){.slot_mask = *link ? 1 << get_digit((*link)->key, depth) : 0,
				   .depth = depth,
				   .references = 1};
	memcpy(node->key, truncate_key(key, depth).words, sizeof(node->key));
	node->slots[0].child = *link;
	*link = node;
	return true;
}

/* Copies *link if another version shares it. */
static bool unshare_node(struct trie_node **link)
{
	struct trie_node *node = *link;
	const unsigned slot_count = count_slots(node->slot_mask);

	if (node->references == 1)
		return true;

	struct trie_node *copy = malloc(get_node_size(slot_count));

	if (!copy)
		return false;
	*copy = (struct trie_node){
		.slot_mask = node->slot_mask, .depth = node->depth, .references = 1};
	memcpy(copy->key, node->key, sizeof(node->key));
	for (unsigned i = 0; i < slot_count; i++)
		if (i < count_slots(node->slot_mask & CHILD_SLOTS))
			copy->slots[i].child = trie_ref(node->slots[i].child);
		else
			copy->slots[i].set = attribute_set_ref(node->slots[i].set);
	*link = copy;
	trie_unref(node);
	return true;
}

/* The new slot is NULL. */
static bool add_slot(struct trie_node **link, unsigned slot)
{
	const unsigned count = count_slots((*link)->slot_mask), index = get_slot_index(*link, slot);
	struct trie_node *node = realloc(*link, get_node_size(count + 1));

	if (!node)
		return false;
	memmove(&node->slots[index + 1], &node->slots[index],
		(count - index) * sizeof(*node->slots));
	node->slots[index] = (union trie_slot){0};
	node->slot_mask |= UINT64_C(1) << slot;
	*link = node;
	return true;
}

/* Removes the slot if it is NULL, and then the node if it has no prefix and does not branch. */
static void compact_node(struct trie_node **link, unsigned slot)
{
	struct trie_node *node = *link;
	const unsigned index = get_slot_index(node, slot);

	if (has_slot(node, slot) && !node->slots[index].child) {
		node->slot_mask &= ~(UINT64_C(1) << slot);
		memmove(&node->slots[index], &node->slots[index + 1],
			(count_slots(node->slot_mask) - index) * sizeof(*node->slots));
	}
	if (node->slot_mask > CHILD_SLOTS || count_slots(node->slot_mask) > 1)
		return;
	*link = node->slot_mask ? node->slots[0].child : NULL;
	free(node);
}

bool trie_set(struct trie_node **root, const struct trie_prefix *prefix,
	      const struct attribute_set *set)
{
	unsigned depth = get_prefix_depth(prefix);

	if (*root)
		depth = min_u64(depth, count_common_digits((*root)->key, prefix->words));
	if (!*root || depth < (*root)->depth ? !insert_node(root, prefix->words, depth)
					     : !unshare_node(root))
		return false;

	const unsigned slot = choose_slot(*root, prefix);
	bool ok = has_slot(*root, slot) || add_slot(root, slot);

	if (ok) {
		union trie_slot *target = &(*root)->slots[get_slot_index(*root, slot)];

		if (slot < FANOUT) {
			ok = trie_set(&target->child, prefix, set);
		} else {
			attribute_set_ref(set);
			attribute_set_unref(target->set);
			target->set = set;
		}
	}
	compact_node(root, slot);
	return ok;
}

/* Searching */

static ALWAYS_INLINE bool is_on_path(const struct trie_node *node, const struct trie_prefix *prefix)
{
	return node && node->depth <= get_prefix_depth(prefix) &&
	       node->depth <= count_common_digits(node->key, prefix->words);
}

const struct attribute_set *trie_get(const struct trie_node *root, const struct trie_prefix *prefix)
{
	for (const struct trie_node *node = root; is_on_path(node, prefix);) {
		const unsigned slot = choose_slot(node, prefix);

		if (slot >= FANOUT)
			return get_slot(node, slot).set;
		node = get_slot(node, slot).child;
	}
	return NULL;
}

size_t trie_find_matches(const struct trie_node *root, const struct trie_prefix *key,
			 struct trie_match *matches)
{
	size_t count = 0;

	for (const struct trie_node *node = root; is_on_path(node, key);) {
		const unsigned digit = get_digit(key->words, node->depth);

		for (unsigned bits = 1; node->slot_mask > CHILD_SLOTS && bits <= STRIDE; bits++) {
			const struct trie_match match = {
				get_slot(node, get_prefix_slot(digit, bits)).set,
				STRIDE * node->depth + bits};

			if (match.set && match.length <= key->length)
				matches[count++] = match;
		}
		node = get_slot(node, digit).child;
	}
	return count;
}

/* Comparing */

/* Reads `node` as if the path to it were not compressed: at `depth`, which may be above it. */
static union trie_slot get_slot_at_depth(const struct trie_node *node, unsigned depth,
					 unsigned slot)
{
	if (node && node->depth == depth)
		return get_slot(node, slot);
	return (union trie_slot){
		node && get_digit(node->key, depth) == slot ? (struct trie_node *)node : NULL};
}

static int compare_keys(const uint64_t *a, const uint64_t *b)
{
	for (unsigned i = 0; i < TRIE_KEY_WORDS; i++)
		if (a[i] != b[i])
			return COMPARE(a[i], b[i]);
	return 0;
}

static void visit_node_changes(const struct trie_node *from, const struct trie_node *to,
			       const struct trie_prefix *position, struct trie_diff *diff)
{
	const unsigned depth = position->length / STRIDE;

	for (unsigned bits = 1; bits <= STRIDE; bits++)
		for (unsigned digit = 0; digit < FANOUT; digit += FANOUT >> bits) {
			const unsigned slot = get_prefix_slot(digit, bits);
			const struct attribute_set *set = get_slot_at_depth(to, depth, slot).set;

			if (set == get_slot_at_depth(from, depth, slot).set)
				continue;

			struct trie_prefix prefix = *position;

			prefix.words[depth / DIGITS_PER_WORD] |=
				(uint64_t)digit << (64 - STRIDE * (depth % DIGITS_PER_WORD + 1));
			prefix.length += bits;
			diff->is_paused |= !diff->on_change(diff->user, &prefix, set);
		}
}

bool trie_visit_changes(const struct trie_node *from, const struct trie_node *to,
			struct trie_diff *diff)
{
	if (from == to)
		return true;

	const struct trie_node *a = from ?: to, *b = to ?: from;
	const unsigned depth =
		min_u64(min_u64(a->depth, b->depth), count_common_digits(a->key, b->key));
	const struct trie_prefix position = truncate_key(a->key, depth);
	const int order = compare_keys(position.words, diff->cursor->words);

	/* Nodes are visited in preorder, which is by key and then by depth. */
	if (order > 0 || (!order && position.length >= diff->cursor->length)) {
		if (diff->is_paused) {
			*diff->cursor = position;
			return false;
		}
		visit_node_changes(from, to, &position, diff);
	} else if (count_common_digits(position.words, diff->cursor->words) < depth) {
		return true;
	}
	for (unsigned digit = 0; digit < FANOUT; digit++)
		if (!trie_visit_changes(get_slot_at_depth(from, depth, digit).child,
					get_slot_at_depth(to, depth, digit).child, diff))
			return false;
	return true;
}
