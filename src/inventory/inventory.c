#include "inventory/inventory.h"

#include <errno.h>
#include <stdlib.h>

/* A trie key has one word for the family and the VNI, and then the address. */
enum { SCOPE_BITS = 64, FAMILY_SHIFT = 32, MAX_MATCHES = 128 + 1 };
/* While one version is changed into another, it may have the names of both. */
enum { MAX_NAMES = 2 * INVENTORY_MAX_ATTRIBUTES };

struct inventory {
	struct trie_node *root;
	size_t prefix_count, vni_prefix_count;
	uint64_t digest; /* the sum of the prefixes' hashes */
	uint32_t name_count;
	struct name_usage {
		uint64_t id;
		size_t prefix_count;
	} names[MAX_NAMES];
	_Atomic uint32_t references;
};

static struct trie_prefix make_key(struct inventory_address address, unsigned length)
{
	const u128 bits = address.address << (128 - address_bits(address.family));

	return (struct trie_prefix){
		{(uint64_t)address.family << FAMILY_SHIFT | address.vni, bits >> 64, bits},
		SCOPE_BITS + length};
}

static struct inventory_prefix parse_key(const struct trie_prefix *key)
{
	const enum family family = key->words[0] >> FAMILY_SHIFT;
	const u128 bits = (u128)key->words[1] << 64 | key->words[2];

	return (struct inventory_prefix){
		{bits >> (128 - address_bits(family)), family, (uint32_t)key->words[0]},
		key->length - SCOPE_BITS};
}

static const struct trie_node *get_root(const struct inventory *inventory)
{
	return inventory ? inventory->root : NULL;
}

struct inventory *inventory_ref(const struct inventory *inventory)
{
	if (inventory)
		((struct inventory *)inventory)->references++;
	return (struct inventory *)inventory;
}

void inventory_unref(struct inventory *inventory)
{
	if (!inventory || --inventory->references)
		return;
	trie_unref(inventory->root);
	free(inventory);
}

void inventory_assign(struct inventory **variable, const struct inventory *inventory)
{
	struct inventory *previous = *variable;

	*variable = inventory_ref(inventory);
	inventory_unref(previous);
}

uint64_t inventory_get_digest(const struct inventory *inventory)
{
	return inventory ? inventory->digest : 0;
}

size_t inventory_count_prefixes(const struct inventory *inventory)
{
	return inventory ? inventory->prefix_count : 0;
}

/* Returns name_count if no prefix has the name. */
static uint32_t find_name_index(const struct inventory *inventory, uint64_t name_id)
{
	uint32_t index = 0;

	while (index < inventory->name_count && inventory->names[index].id != name_id)
		index++;
	return index;
}

bool inventory_has_attribute(const struct inventory *inventory, uint64_t name_id)
{
	return inventory && find_name_index(inventory, name_id) < inventory->name_count;
}

/* Lookups */

/* Lists the sets that apply to the address. A later one overrides an earlier one. */
static size_t find_matches(const struct inventory *inventory, struct inventory_address address,
			   unsigned length, struct trie_match matches[2 * MAX_MATCHES])
{
	struct trie_match vni_matches[MAX_MATCHES];
	struct trie_prefix key = make_key(address, length);

	if (!inventory)
		return 0;

	size_t vni_count = inventory->vni_prefix_count && address.vni != INVENTORY_ANY_VNI
				   ? trie_find_matches(inventory->root, &key, vni_matches)
				   : 0;

	key.words[0] |= INVENTORY_ANY_VNI;

	size_t any_count = trie_find_matches(inventory->root, &key, matches);
	const size_t count = any_count + vni_count;

	for (size_t end = count; vni_count; end--)
		if (any_count && matches[any_count - 1].length > vni_matches[vni_count - 1].length)
			matches[end - 1] = matches[--any_count];
		else
			matches[end - 1] = vni_matches[--vni_count];
	return count;
}

static const struct symbol *find_value(const struct trie_match *matches, size_t count,
				       uint64_t name_id)
{
	while (count--) {
		const struct attribute_set *set = matches[count].set;

		for (uint32_t i = 0; i < set->count; i++)
			if (set->items[i].name->id == name_id)
				return set->items[i].value;
	}
	return NULL;
}

void inventory_lookup(const struct inventory *inventory, const struct flow_key *key,
		      bool is_from_server, const struct attribute_subject *subjects, size_t count,
		      const struct symbol **values)
{
	struct trie_match matches[2][2 * MAX_MATCHES]; /* of the source, and of the destination */
	size_t match_counts[2] = {SIZE_MAX, SIZE_MAX};

	for (size_t i = 0; i < count; i++) {
		const enum attribute_end end = subjects[i].end;
		const bool is_dst =
			end >= END_CLIENT ? (end == END_CLIENT) == is_from_server : end == END_DST;
		const struct inventory_address address = {is_dst ? key->dst : key->src, key->family,
							  key->vni};

		if (match_counts[is_dst] == SIZE_MAX)
			match_counts[is_dst] = find_matches(
				inventory, address, address_bits(key->family), matches[is_dst]);
		values[i] = find_value(matches[is_dst], match_counts[is_dst], subjects[i].name_id);
	}
}

const struct symbol *inventory_find_attribute(const struct field_source *source,
					      struct attribute_subject subject)
{
	const bool is_from_server = source->fields ? packet_fields_is_from_server(source->fields)
						   : source->key->src_port < source->key->dst_port;
	const struct symbol *value;

	inventory_lookup(source->attribute_context, source->key, is_from_server, &subject, 1,
			 &value);
	return value;
}

size_t inventory_describe(const struct inventory *inventory, struct inventory_address address,
			  unsigned prefix_length, const char *end,
			  struct trumpet_attribute attributes[INVENTORY_MAX_ATTRIBUTES])
{
	struct trie_match matches[2 * MAX_MATCHES];
	size_t count = 0;

	for (size_t match = find_matches(inventory, address, prefix_length, matches); match-- > 0;)
		for (size_t i = 0, index = 0; i < matches[match].set->count; i++) {
			const struct attribute *item = &matches[match].set->items[i];

			while (index < count &&
			       strcmp(attributes[index].name, item->name->text) < 0)
				index++;
			if (count == INVENTORY_MAX_ATTRIBUTES ||
			    (index < count && attributes[index].name == item->name->text))
				continue;
			memmove(&attributes[index + 1], &attributes[index],
				(count++ - index) * sizeof(*attributes));
			attributes[index] = (struct trumpet_attribute){end, item->name->text,
								       item->value->text};
		}
	return count;
}

/* Changes */

const struct attribute_set *inventory_get(const struct inventory *inventory,
					  const struct inventory_prefix *prefix)
{
	const struct trie_prefix key = make_key(prefix->first, prefix->length);

	return trie_get(get_root(inventory), &key);
}

static bool unshare_inventory(struct inventory **inventory)
{
	if (*inventory && (*inventory)->references == 1)
		return true;

	struct inventory *copy = calloc(1, sizeof(*copy));

	if (!copy)
		return false;
	if (*inventory)
		memcpy(copy, *inventory, offsetof(struct inventory, references));
	copy->references = 1;
	trie_ref(copy->root);
	inventory_unref(*inventory);
	*inventory = copy;
	return true;
}

static bool has_capacity_for_names(const struct inventory *inventory,
				   const struct attribute_set *set)
{
	size_t count = inventory->name_count;

	for (uint32_t i = 0; set && i < set->count; i++)
		count += !inventory_has_attribute(inventory, set->items[i].name->id);
	return count <= MAX_NAMES;
}

/* Updates the totals for a prefix that is added (`sign` is 1) or removed (-1). */
static void update_totals(struct inventory *inventory, const struct trie_prefix *key,
			  const struct attribute_set *set, int64_t sign)
{
	if (!set)
		return;

	const uint64_t words[] = {htole64(key->words[0]), htole64(key->words[1]),
				  htole64(key->words[2]), htole64(key->length), htole64(set->id)};

	inventory->digest += sign * symbol_hash((const char *)words, sizeof(words));
	inventory->prefix_count += sign;
	inventory->vni_prefix_count += (uint32_t)key->words[0] == INVENTORY_ANY_VNI ? 0 : sign;
	for (uint32_t i = 0; i < set->count; i++) {
		const uint64_t id = set->items[i].name->id;
		struct name_usage *name = &inventory->names[find_name_index(inventory, id)];

		if (name == &inventory->names[inventory->name_count])
			inventory->names[inventory->name_count++] = (struct name_usage){id, 0};
		name->prefix_count += sign;
		if (!name->prefix_count)
			*name = inventory->names[--inventory->name_count];
	}
}

int inventory_set(struct inventory **inventory, const struct inventory_prefix *prefix,
		  const struct attribute_set *set)
{
	const struct trie_prefix key = make_key(prefix->first, prefix->length);
	const struct attribute_set *previous = trie_get(get_root(*inventory), &key);

	if (previous == set)
		return 0;
	if (*inventory && !has_capacity_for_names(*inventory, set))
		return -E2BIG;
	attribute_set_ref(previous);

	const bool ok = unshare_inventory(inventory) && trie_set(&(*inventory)->root, &key, set);

	if (ok) {
		update_totals(*inventory, &key, set, 1);
		update_totals(*inventory, &key, previous, -1);
	}
	attribute_set_unref(previous);
	return ok ? 0 : -ENOMEM;
}

struct change_visitor {
	inventory_change_fn *on_change;
	void *user;
};

static bool on_trie_change(void *user, const struct trie_prefix *key,
			   const struct attribute_set *set)
{
	const struct change_visitor *visitor = user;
	const struct inventory_prefix prefix = parse_key(key);

	return visitor->on_change(visitor->user, &prefix, set);
}

bool inventory_visit_changes(const struct inventory *from, const struct inventory *to,
			     struct inventory_cursor *cursor, inventory_change_fn *on_change,
			     void *user)
{
	struct change_visitor visitor = {on_change, user};

	return trie_visit_changes(
		get_root(from), get_root(to),
		&(struct trie_diff){on_trie_change, &visitor, .cursor = &cursor->node});
}
