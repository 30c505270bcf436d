/*
 * A persistent, path-compressed trie from bit prefixes to attribute sets. Private to this
 * directory. NULL is the empty trie.
 *
 * A node covers four bits of the key. It holds the prefixes that end in those bits and up to 16
 * children, packed by two bitmaps. Nodes are reference-counted, and a change copies the shared ones
 * on its path. So other threads can read an older root meanwhile, a version costs memory only for
 * what changed, and comparing two versions skips the subtrees that they share.
 */
#pragma once

#include "inventory/attribute_set.h"

enum { TRIE_KEY_WORDS = 3, TRIE_KEY_BITS = 64 * TRIE_KEY_WORDS };

struct trie_node;

/* The first `length` bits of `words`, most significant first. The other bits are 0. */
struct trie_prefix {
	uint64_t words[TRIE_KEY_WORDS];
	unsigned length;
};

struct trie_match {
	const struct attribute_set *set;
	unsigned length;
};

struct trie_node *trie_ref(struct trie_node *root);
void trie_unref(struct trie_node *root);

/* The set of exactly this prefix, or NULL. The prefix's length is at least 1, here and below. */
const struct attribute_set *trie_get(const struct trie_node *root,
				     const struct trie_prefix *prefix);
/* Takes a reference to `set`; NULL removes the prefix. False, unchanged, when memory runs out. */
bool trie_set(struct trie_node **root, const struct trie_prefix *prefix,
	      const struct attribute_set *set);

/* Lists the prefixes that contain `key`, the shortest first, and returns their number. */
size_t trie_find_matches(const struct trie_node *root, const struct trie_prefix *key,
			 struct trie_match *matches);

struct trie_diff {
	/* `set` is NULL for a removed prefix. Returns false to pause after the current node. */
	bool (*on_change)(void *user, const struct trie_prefix *prefix,
			  const struct attribute_set *set);
	void *user;
	struct trie_prefix *cursor; /* the node at which to resume; all zeros at first */
	bool is_paused;
};

/* Visits the prefixes that differ. Returns false if it paused, and has then set the cursor. */
bool trie_visit_changes(const struct trie_node *from, const struct trie_node *to,
			struct trie_diff *diff);
