/* Sorted lists of claims against linear searches and bitmaps. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "random_claims.h"

enum { SEED_COUNT = 3000 };

/* Each claim of `shared`, which may be NULL, is in the list with a chance of a half. */
static struct owned_ranges make_unsorted_list(uint64_t *random, const struct owned_ranges *shared)
{
	struct owned_ranges claims = {0};

	for (uint64_t count = random_below(random, 12); count; count--)
		assert_true(VECTOR_PUSH(&claims.list, make_random_claim(random)));
	for (size_t i = 0; shared && i < shared->list.count; i++)
		if (random_below(random, 2))
			assert_true(VECTOR_PUSH(&claims.list, shared->list.items[i]));
	return claims;
}

static struct owned_ranges make_list(uint64_t *random, const struct owned_ranges *shared)
{
	struct owned_ranges claims = make_unsorted_list(random, shared);

	owned_ranges_sort(&claims);
	return claims;
}

static uint32_t get_sort_key(const struct owned_range *claim)
{
	const u128 first = get_first_address(claim->family);

	return claim->family << 24 | (uint32_t)(claim->range.low - first) << 16 |
	       (uint32_t)(claim->range.high - first) << 8 | claim->host;
}

/* `result` must be sorted, and have once each claim of `base` but not `removed`, or of `added`. */
static void assert_result(const struct owned_ranges *result, const struct owned_ranges *base,
			  const struct owned_ranges *removed, const struct owned_ranges *added)
{
	const struct owned_ranges *const lists[] = {result, base, added};

	for (size_t i = 1; i < result->list.count; i++)
		assert_true(get_sort_key(&result->list.items[i - 1]) <=
			    get_sort_key(&result->list.items[i]));
	for (size_t list = 0; list < ARRAY_SIZE(lists); list++) {
		for (size_t i = 0; i < lists[list]->list.count; i++) {
			const struct owned_range *claim = &lists[list]->list.items[i];

			assert_int_equal(
				count_claim(result, claim),
				(count_claim(base, claim) && !count_claim(removed, claim)) ||
					count_claim(added, claim));
		}
	}
}

static void test_set_operations_agree_with_searches(void **)
{
	const struct owned_ranges none = {0};

	for (uint64_t seed = 0; seed < SEED_COUNT; seed++) {
		uint64_t random = seed;
		struct owned_ranges unsorted = make_unsorted_list(&random, NULL), base = {0};
		struct owned_ranges rest = {0}, changed = {0};

		assert_true(owned_ranges_append(&base, &unsorted) &&
			    owned_ranges_append(&base, &unsorted));
		owned_ranges_sort(&base);
		assert_result(&base, &unsorted, &none, &none);

		struct owned_ranges removed = make_list(&random, &base),
				    added = make_list(&random, &base);

		assert_true(owned_ranges_subtract(&base, &removed, &rest));
		assert_result(&rest, &base, &removed, &none);
		assert_true(owned_ranges_append(&changed, &base) &&
			    owned_ranges_update(&changed, &removed, &added));
		assert_result(&changed, &base, &removed, &added);
		assert_true(owned_ranges_update(&changed, &changed, &removed));
		assert_result(&changed, &none, &none, &removed);

		struct owned_ranges *const lists[] = {&unsorted, &base,	   &rest,
						      &changed,	 &removed, &added};

		for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
			owned_ranges_free(lists[i]);
	}
}

static void test_filtered_sets_agree_with_bitmaps(void **)
{
	for (uint64_t seed = 0; seed < SEED_COUNT; seed++) {
		uint64_t random = seed;
		struct owned_ranges claims = make_list(&random, NULL), copy = {0};
		const struct owner_filter filter = {random_next(&random), seed % HOST_COUNT,
						    seed & 4};
		address_bitmap expected = 0;
		struct arena arena = {0};
		struct value_set set;

		for (size_t i = 0; i < claims.list.count; i++) {
			const struct owned_range *claim = &claims.list.items[i];

			if (filter.kind_mask & 1U << claim->kind &&
			    (filter.is_host_excluded ? claim->host != filter.host
						     : claim->host == filter.host))
				expected |= get_claim_bitmap(claim);
		}
		assert_true(owned_ranges_to_set(&claims, filter, &arena, &set));
		assert_int_equal(get_set_bitmap(&set), expected);
		assert_true(owned_ranges_add_set(&copy, &set, OWNED_GUEST) &&
			    owned_ranges_to_set(&copy, OWNER_FILTER_KINDS(1 << OWNED_GUEST), &arena,
						&set));
		assert_int_equal(get_set_bitmap(&set), expected);
		arena_free(&arena);
		owned_ranges_free(&claims);
		owned_ranges_free(&copy);
	}
}

static void test_encodings_keep_their_members_and_refuse_truncation(void **)
{
	for (uint64_t seed = 0; seed < SEED_COUNT; seed++) {
		const enum ranges_encoding encoding = seed % 2;
		uint64_t random = seed;
		struct owned_ranges claims = make_list(&random, NULL), decoded = {0}, rest = {0};
		struct buffer bytes = {0};

		owned_ranges_encode(&bytes, &claims, encoding);

		struct wire_reader whole = wire_reader_init(bytes.bytes.items, bytes.bytes.count);
		struct wire_reader truncated = wire_reader_init(
			bytes.bytes.items, random_below(&random, bytes.bytes.count));

		owned_ranges_decode(&whole, &decoded, encoding);
		owned_ranges_decode(&truncated, &rest, encoding);
		assert_true(!whole.failed && !wire_remaining(&whole) && truncated.failed);
		for (size_t i = 0; i < claims.list.count; i++) {
			struct owned_range *claim = &claims.list.items[i];

			if (encoding == ENCODING_MAP)
				*claim = (struct owned_range){claim->range, claim->host,
							      .family = claim->family};
			else
				claim->host = 0;
		}
		assert_result(&decoded, &claims, &(struct owned_ranges){0},
			      &(struct owned_ranges){0});
		buffer_free(&bytes);
		owned_ranges_free(&claims);
		owned_ranges_free(&decoded);
		owned_ranges_free(&rest);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_set_operations_agree_with_searches),
		cmocka_unit_test(test_filtered_sets_agree_with_bitmaps),
		cmocka_unit_test(test_encodings_keep_their_members_and_refuse_truncation),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
