/* The inventory's table and wire form against a list of rows, and the times of its versions. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "app/synthetic/traffic.h"
#include "inventory/changes.h"
#include "inventory/timeline.h"

enum { NAME_COUNT = 3, VALUE_COUNT = 4, ROW_COUNT = 300, VERSION_COUNT = 12 };

static const char *const names[NAME_COUNT] = {"pod", "service", "tenant"};
static const char *const values[VALUE_COUNT] = {"", "a", "b", "c, \"d\""};

/* The reference: the value index of each attribute, for each of the prefixes. */
struct reference_version {
	uint8_t values[ROW_COUNT][NAME_COUNT];
};

static struct inventory_prefix prefixes[ROW_COUNT];
static uint64_t random_state;

static uint64_t draw_below(uint64_t limit)
{
	return random_next(&random_state) % limit;
}

/* Few bits are set, so that prefixes nest and share paths at every depth. */
static struct inventory_address draw_address(void)
{
	static const uint32_t vnis[] = {0, 7, INVENTORY_MAX_VNI};
	struct inventory_address address = {0, draw_below(FAMILIES), vnis[draw_below(3)]};

	for (uint64_t count = draw_below(4); count; count--)
		address.address |= (u128)1 << draw_below(address_bits(address.family));
	return address;
}

static bool contains_address(const struct inventory_prefix *prefix,
			     struct inventory_address address)
{
	return prefix->first.family == address.family &&
	       (prefix->first.vni == INVENTORY_ANY_VNI || prefix->first.vni == address.vni) &&
	       (address.address & prefix_mask(prefix->length, address_bits(address.family))) ==
		       prefix->first.address;
}

static void draw_distinct_prefixes(void)
{
	for (size_t count = 0; count < ROW_COUNT;) {
		struct inventory_prefix *prefix = &prefixes[count];
		bool is_new = true;

		prefix->first = draw_address();
		prefix->length = draw_below(address_bits(prefix->first.family) + 1);
		prefix->first.address &=
			prefix_mask(prefix->length, address_bits(prefix->first.family));
		prefix->first.vni = draw_below(3) ? INVENTORY_ANY_VNI : prefix->first.vni;
		for (size_t i = 0; i < count; i++)
			is_new &= prefixes[i].length != prefix->length ||
				  prefixes[i].first.vni != prefix->first.vni ||
				  !contains_address(&prefixes[i], prefix->first);
		count += is_new;
	}
}

static void set_row(struct inventory **inventory, const struct reference_version *reference,
		    size_t row)
{
	struct attribute_builder builder = {0};
	const struct attribute_set *set;

	for (size_t i = NAME_COUNT; i-- > 0;) {
		const struct symbol *name = symbol_intern(names[i], strlen(names[i]));
		const char *value = values[reference->values[row][i]];

		assert_int_equal(attribute_builder_put_text(&builder, name, value, strlen(value)),
				 0);
		symbol_unref(name);
	}
	assert_int_equal(attribute_builder_finish(&builder, &set), 0);
	assert_int_equal(inventory_set(inventory, &prefixes[row], set), 0);
	assert_ptr_equal(inventory_get(*inventory, &prefixes[row]), set);
	attribute_set_unref(set);
}

static const char *find_expected_value(const struct reference_version *reference,
				       struct inventory_address address, unsigned max_length,
				       size_t name_index)
{
	const char *value = "";
	unsigned best_rank = 0;

	for (size_t row = 0; row < ROW_COUNT; row++) {
		const struct inventory_prefix *prefix = &prefixes[row];
		const unsigned rank =
			2 * prefix->length + 1 + (prefix->first.vni != INVENTORY_ANY_VNI);

		if (reference->values[row][name_index] && prefix->length <= max_length &&
		    rank > best_rank && contains_address(prefix, address)) {
			value = values[reference->values[row][name_index]];
			best_rank = rank;
		}
	}
	return value;
}

static void assert_lookups_agree(const struct inventory *inventory,
				 const struct reference_version *reference)
{
	for (int i = 0; i < 100; i++) {
		const struct inventory_address address = draw_address();
		const unsigned bits = address_bits(address.family), length = draw_below(bits + 1);
		struct trumpet_attribute attributes[INVENTORY_MAX_ATTRIBUTES];
		const size_t count =
			inventory_describe(inventory, address, length, "src", attributes);
		size_t expected_count = 0;

		for (size_t name = 0; name < NAME_COUNT; name++) {
			const uint64_t name_id = symbol_hash(names[name], strlen(names[name]));
			const char *expected =
				find_expected_value(reference, address, length, name);
			const struct flow_key key = {.dst = address.address,
						     .family = address.family,
						     .vni = address.vni};
			const struct symbol *value;

			inventory_lookup(inventory, &key, true,
					 &(struct attribute_subject){name_id, END_CLIENT}, 1,
					 &value);
			assert_string_equal(value ? value->text : "",
					    find_expected_value(reference, address, bits, name));
			if (!*expected)
				continue;
			assert_true(expected_count < count);
			assert_string_equal(attributes[expected_count].name, names[name]);
			assert_string_equal(attributes[expected_count++].value, expected);
		}
		assert_int_equal(count, expected_count);
	}
}

/* Returns a new version, made of `from` and the chunks that lead to `to`. */
static struct inventory *transfer_changes(const struct inventory *from, const struct inventory *to)
{
	struct inventory *result = inventory_ref(from);
	struct inventory_cursor cursor = {0};

	for (bool is_done = false; !is_done;) {
		SCOPED_BUFFER chunk = {0};

		is_done = inventory_encode_changes(from, to, &cursor, draw_below(300), &chunk);

		struct wire_reader in = wire_reader_init(buffer_cstr(&chunk), chunk.bytes.count);

		inventory_apply_changes(&result, &in);
		assert_false(in.failed);
	}
	return result;
}

static bool count_change(void *count, const struct inventory_prefix *, const struct attribute_set *)
{
	++*(size_t *)count;
	return false;
}

static void assert_changes_agree(const struct inventory *from, const struct inventory *to,
				 const struct reference_version *old,
				 const struct reference_version *new)
{
	struct inventory *copy = transfer_changes(from, to);
	struct inventory_cursor cursor = {0};
	size_t count = 0, expected_count = 0;

	for (size_t row = 0; row < ROW_COUNT; row++)
		expected_count += memcmp(old->values[row], new->values[row], NAME_COUNT) != 0;
	while (!inventory_visit_changes(from, to, &cursor, count_change, &count))
		;
	assert_int_equal(count, expected_count);
	assert_int_equal(inventory_get_digest(from) == inventory_get_digest(to), !count);
	assert_int_equal(inventory_get_digest(copy), inventory_get_digest(to));
	assert_int_equal(inventory_count_prefixes(copy), inventory_count_prefixes(to));
	assert_lookups_agree(copy, new);
	inventory_unref(copy);
}

static void test_versions_agree_with_reference(void **)
{
	for (uint64_t seed = 1; seed <= 20; seed++) {
		struct reference_version references[VERSION_COUNT] = {0};
		struct inventory *versions[VERSION_COUNT] = {0};

		random_state = seed;
		draw_distinct_prefixes();
		for (size_t i = 1; i < VERSION_COUNT; i++) {
			references[i] = references[i - 1];
			versions[i] = inventory_ref(versions[i - 1]);
			for (uint64_t count = draw_below(i % 2 ? ROW_COUNT : 5); count; count--) {
				const size_t row = draw_below(ROW_COUNT);
				const bool is_removal = !draw_below(3);

				for (size_t name = 0; name < NAME_COUNT; name++)
					references[i].values[row][name] =
						is_removal ? 0 : draw_below(VALUE_COUNT);
				set_row(&versions[i], &references[i], row);
			}
		}
		for (size_t i = 0; i < VERSION_COUNT; i++) {
			const size_t other = draw_below(VERSION_COUNT);

			assert_lookups_agree(versions[i], &references[i]);
			assert_changes_agree(versions[other], versions[i], &references[other],
					     &references[i]);
		}
		for (size_t i = 0; i < VERSION_COUNT; i++)
			inventory_unref(versions[i]);
	}
}

static void test_removing_every_prefix_leaves_the_empty_inventory(void **)
{
	struct reference_version full, empty = {0};
	struct inventory *inventory = NULL;

	memset(&full, 1, sizeof(full));
	draw_distinct_prefixes();
	for (size_t row = 0; row < ROW_COUNT; row++)
		set_row(&inventory, &full, row);
	assert_int_equal(inventory_count_prefixes(inventory), ROW_COUNT);
	assert_true(inventory_has_attribute(inventory, symbol_hash("pod", 3)));
	for (size_t row = 0; row < ROW_COUNT; row++)
		set_row(&inventory, &empty, row);
	assert_int_equal(inventory_count_prefixes(inventory), 0);
	assert_int_equal(inventory_get_digest(inventory), 0);
	assert_false(inventory_has_attribute(inventory, symbol_hash("pod", 3)));
	inventory_unref(inventory);
}

static void test_released_symbols_are_kept_up_to_a_limit(void **)
{
	static char text[1 << 20];
	const struct symbol *held = symbol_intern("held", 4);

	symbol_unref(symbol_intern("released", 8));
	assert_string_equal(symbol_find_text(symbol_hash("released", 8)), "released");
	for (size_t i = 0; i <= SYMBOL_RETENTION_BYTES / sizeof(text); i++) {
		text[i] = 'x';
		symbol_unref(symbol_intern(text, sizeof(text)));
	}
	assert_null(symbol_find_text(symbol_hash("released", 8)));
	assert_string_equal(symbol_find_text(held->id), "held");
	symbol_unref(held);
}

static uint64_t get_boundary_ms(const uint64_t *windows_ms, size_t count)
{
	struct inventory_alignment alignment = {0};

	inventory_alignment_add(&alignment, &(struct event_def){.every_ns = 7 * NS_PER_MS});
	for (size_t i = 0; i < count; i++)
		inventory_alignment_add(
			&alignment,
			&(struct event_def){.every_ns = windows_ms[i] * NS_PER_MS,
					    .attributes = &(struct attribute_reference){0}});
	return inventory_alignment_get_boundary(&alignment, 0) / NS_PER_MS;
}

static void test_versions_start_at_window_boundaries(void **)
{
	assert_int_equal(get_boundary_ms(NULL, 0), 1);
	assert_int_equal(get_boundary_ms((uint64_t[]){10, 25}, 2), 50);
	assert_int_equal(get_boundary_ms((uint64_t[]){60000, 100, 1000}, 3), 1000);
	assert_int_equal(get_boundary_ms((uint64_t[]){5000, 2000}, 2), 2000);
	assert_int_equal(get_boundary_ms((uint64_t[]){3600000}, 1), 1000);
	assert_int_equal(get_boundary_ms((uint64_t[]){997, 991, 983}, 3), 983);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_versions_agree_with_reference),
		cmocka_unit_test(test_removing_every_prefix_leaves_the_empty_inventory),
		cmocka_unit_test(test_released_symbols_are_kept_up_to_a_limit),
		cmocka_unit_test(test_versions_start_at_window_boundaries),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
