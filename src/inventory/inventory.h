/*
 * The inventory: the attributes of address prefixes. For each attribute, the longest prefix that
 * has a value wins, and of two equal prefixes the one with a VNI.
 *
 * A struct inventory is one version, and NULL is the empty one. It is reference-counted, and does
 * not change while it has another reference, so any thread that holds one may read it. A lookup
 * neither allocates nor locks, and visits about one node for each four bits that set the prefixes
 * apart. A change costs as much, and shares all else with the previous version.
 */
#pragma once

#include "inventory/trie.h"
#include "packet/fields.h"

enum { INVENTORY_MAX_PREFIXES = 4000000, INVENTORY_MAX_VNI = (1 << 24) - 1 };

constexpr uint32_t INVENTORY_ANY_VNI = UINT32_MAX;

struct inventory;

struct inventory_address {
	u128 address; /* as in a flow key */
	enum family family;
	uint32_t vni; /* 0 outside a tunnel; in a prefix, it may be INVENTORY_ANY_VNI */
};

struct inventory_prefix {
	struct inventory_address first; /* has no bits beyond `length` */
	unsigned length;
};

struct inventory *inventory_ref(const struct inventory *inventory);
void inventory_unref(struct inventory *inventory);
/* Replaces the reference in *variable by a new one to `inventory`. */
void inventory_assign(struct inventory **variable, const struct inventory *inventory);

/* A hash of the contents that is the same in every process; 0 for the empty inventory. */
uint64_t inventory_get_digest(const struct inventory *inventory);
size_t inventory_count_prefixes(const struct inventory *inventory);
/* Whether some prefix has the attribute whose name has this symbol id. */
bool inventory_has_attribute(const struct inventory *inventory, uint64_t name_id);

/*
 * Stores the flow's value for each of `count` subjects, or NULL where it has none. It searches at
 * most once for each address. `is_from_server` matters only for the client's and the server's.
 */
void inventory_lookup(const struct inventory *inventory, const struct flow_key *key,
		      bool is_from_server, const struct attribute_subject *subjects, size_t count,
		      const struct symbol **values);
/*
 * A `find_attribute` for a field_source whose `attribute_context` is an inventory. Without its
 * `fields`, the server is the end with the lower port.
 */
const struct symbol *inventory_find_attribute(const struct field_source *source,
					      struct attribute_subject subject);
/*
 * Lists the attributes of the prefixes up to `prefix_length` that contain the address, sorted by
 * name, and returns their number. `end` is only copied. The text belongs to the inventory.
 */
size_t inventory_describe(const struct inventory *inventory, struct inventory_address address,
			  unsigned prefix_length, const char *end,
			  struct trumpet_attribute attributes[INVENTORY_MAX_ATTRIBUTES]);

/* The attributes of exactly this prefix, or NULL. */
const struct attribute_set *inventory_get(const struct inventory *inventory,
					  const struct inventory_prefix *prefix);
/*
 * Replaces them; NULL removes the prefix. If *inventory is shared, it becomes a new version.
 * Returns 0, -ENOMEM, or -E2BIG for too many names. A failure leaves the contents unchanged.
 */
int inventory_set(struct inventory **inventory, const struct inventory_prefix *prefix,
		  const struct attribute_set *set);

/* A position in the changes between two versions. All zeros is their start. */
struct inventory_cursor {
	struct trie_prefix node;
};

/* `set` is NULL for a removed prefix. Returns false to pause, after which a few calls may follow.
 */
typedef bool inventory_change_fn(void *user, const struct inventory_prefix *prefix,
				 const struct attribute_set *set);

/*
 * Visits the prefixes whose attributes differ, from the cursor on. Returns whether it reached the
 * end, and otherwise advances the cursor. It skips the nodes that the versions share.
 */
bool inventory_visit_changes(const struct inventory *from, const struct inventory *to,
			     struct inventory_cursor *cursor, inventory_change_fn *on_change,
			     void *user);
