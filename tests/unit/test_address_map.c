/* The address map against a reference that resolves each report by itself, with bitmaps. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "controller/address_map.h"
#include "random_claims.h"

enum { SEED_COUNT = 300, VERSION_COUNT = 16, STAMP_STEP_NS = 10 };

struct reference {
	struct owned_ranges reports;	       /* unsorted */
	struct owned_ranges claims;	       /* as the hosts have it, from the differences */
	address_bitmap indexed[HOST_COUNT];    /* with the overlay addresses */
	address_bitmap changed[VERSION_COUNT]; /* version n has the stamp (n + 1) * STAMP_STEP_NS */
};

static address_bitmap get_reported(const struct owned_ranges *reports, enum ownership_kind kind)
{
	address_bitmap bitmap = 0;

	for (size_t i = 0; i < reports->list.count; i++)
		if (reports->list.items[i].kind == kind)
			bitmap |= get_claim_bitmap(&reports->list.items[i]);
	return bitmap;
}

static bool is_guest_monitored(const struct owned_ranges *reports, const struct owned_range *guest)
{
	struct owned_range assigned = *guest;

	assigned.kind = OWNED_ASSIGNED;
	for (assigned.host = 0; assigned.host < HOST_COUNT; assigned.host++)
		if (assigned.host != guest->host && count_claim(reports, &assigned))
			return guest->mac[0] || guest->mac[MAC_BYTES - 1];
	return false;
}

static bool is_overridden(const struct owned_ranges *reports, const struct owned_range *claim)
{
	address_bitmap remaining = get_claim_bitmap(claim) & ~get_reported(reports, OWNED_DECLARED);

	if (claim->kind == OWNED_DECLARED || claim->kind == OWNED_OVERLAY)
		return false;
	if (claim->kind == OWNED_LEARNED)
		remaining &= ~get_reported(reports, OWNED_ASSIGNED);
	return !remaining || (claim->kind == OWNED_GUEST && is_guest_monitored(reports, claim));
}

static bool is_deciding(const struct owned_ranges *reports, const struct owned_range *claim)
{
	const address_bitmap bitmap = get_claim_bitmap(claim);

	return claim->kind != OWNED_OVERLAY || (bitmap & get_reported(reports, OWNED_EXPOSED) &&
						bitmap & ~get_reported(reports, OWNED_DECLARED) &
							~get_reported(reports, OWNED_ASSIGNED));
}

static void check_claims(const struct address_map *map, struct reference *reference)
{
	struct owned_ranges expected = {0};
	address_bitmap owned = 0;

	memset(reference->indexed, 0, sizeof(reference->indexed));
	for (size_t i = 0; i < reference->reports.list.count; i++) {
		const struct owned_range *report = &reference->reports.list.items[i];
		const struct owned_range claim = {report->range, report->host,
						  .family = report->family};

		if (report->kind == OWNED_EXPOSED || is_overridden(&reference->reports, report))
			continue;
		reference->indexed[claim.host] |= get_claim_bitmap(&claim);
		if (!is_deciding(&reference->reports, report) || count_claim(&expected, &claim))
			continue;
		owned |= get_claim_bitmap(&claim);
		assert_true(VECTOR_PUSH(&expected.list, claim));
		assert_int_equal(count_claim(&map->ranges, &claim), 1);
		assert_int_equal(count_claim(&reference->claims, &claim), 1);
	}
	assert_int_equal(map->ranges.list.count, expected.list.count);
	assert_int_equal(reference->claims.list.count, expected.list.count);
	assert_int_equal(get_set_bitmap(&map->owned), owned);
	owned_ranges_free(&expected);
}

static void on_owner(void *host_mask, uint32_t host_number)
{
	*(uint32_t *)host_mask |= 1U << host_number;
}

static void check_query(const struct address_map *map, const struct reference *reference,
			struct owned_range query)
{
	const struct value_set addresses = owned_range_as_set(&query);
	const address_bitmap bitmap = get_claim_bitmap(&query);
	uint32_t host_mask = 0, expected_host_mask = 0;
	address_bitmap owned = 0;

	for (uint32_t host = 0; host < HOST_COUNT; host++) {
		owned |= reference->indexed[host] & bitmap;
		expected_host_mask |= (reference->indexed[host] & bitmap ? 1U : 0) << host;
	}
	address_map_visit_owners(map, &addresses, on_owner, &host_mask);
	assert_int_equal(host_mask, expected_host_mask);
	assert_int_equal(address_map_get_ownership(map, &addresses), owned == bitmap
									     ? OWNERSHIP_FULL
								     : owned ? OWNERSHIP_PARTIAL
									     : OWNERSHIP_NONE);
}

static address_bitmap get_list_bitmap(const struct owned_ranges *claims)
{
	return get_reported(claims, OWNED_ASSIGNED);
}

/* Before the start of its log, the map may only say that anything has changed. */
static void check_log(const struct address_map *map, const struct reference *reference,
		      uint64_t time_ns)
{
	const size_t first_version = time_ns / STAMP_STEP_NS;
	const bool is_logged = time_ns >= map->log_start_ns;
	uint64_t next_stamp_ns = NEVER;
	address_bitmap expected = 0;
	struct owned_ranges ranges = {0};

	for (size_t version = VERSION_COUNT; version-- > first_version;) {
		expected |= reference->changed[version];
		if (reference->changed[version])
			next_stamp_ns = (version + 1) * STAMP_STEP_NS;
	}
	assert_true(address_map_list_changes(map, time_ns, &ranges));
	assert_int_equal(get_list_bitmap(&ranges),
			 is_logged ? expected : (1U << FAMILIES * ADDRESS_COUNT) - 1);
	if (next_stamp_ns != NEVER || time_ns == map->effective_ns)
		assert_int_equal(address_map_find_next_version(map, time_ns),
				 is_logged || time_ns == map->effective_ns ? next_stamp_ns : 0);
	owned_ranges_free(&ranges);
}

static void check_saving(const struct address_map *map, const struct reference *reference)
{
	struct address_map restored = {0};
	struct buffer bytes = {0};

	address_map_save(map, &bytes);

	struct wire_reader in = wire_reader_init(bytes.bytes.items, bytes.bytes.count);

	address_map_restore(&restored, &in);
	assert_true(!in.failed && !wire_remaining(&in));
	assert_true(restored.effective_ns == map->effective_ns &&
		    restored.log_start_ns == map->log_start_ns);
	assert_int_equal(restored.ranges.list.count, map->ranges.list.count);
	for (size_t i = 0; i < map->ranges.list.count; i++)
		assert_int_equal(count_claim(&restored.ranges, &map->ranges.list.items[i]), 1);
	for (uint64_t time_ns = 0; time_ns <= map->effective_ns; time_ns += STAMP_STEP_NS)
		check_log(&restored, reference, time_ns);
	address_map_free(&restored);
	buffer_free(&bytes);
}

static void replace_reports(struct address_map *map, struct reference *reference, size_t version,
			    uint64_t *random)
{
	static bool is_replaced[MAX_HOSTS];
	struct owned_ranges reports = {0}, removed = {0}, added = {0};
	size_t kept_count = 0;

	for (uint32_t host = 0; host < HOST_COUNT; host++)
		is_replaced[host] = !random_below(random, 3);
	for (uint64_t count = random_below(random, 24); count; count--) {
		const struct owned_range claim = make_random_claim(random);

		assert_true(!is_replaced[claim.host] || VECTOR_PUSH(&reports.list, claim));
	}
	for (size_t i = 0; i < reference->reports.list.count; i++)
		if (!is_replaced[reference->reports.list.items[i].host])
			reference->reports.list.items[kept_count++] =
				reference->reports.list.items[i];
	reference->reports.list.count = kept_count;
	assert_true(owned_ranges_append(&reference->reports, &reports));
	owned_ranges_sort(&reports);
	assert_true(address_map_update(map, is_replaced, &reports, &removed, &added));
	for (size_t i = 0; i < added.list.count; i++)
		assert_int_equal(count_claim(&reference->claims, &added.list.items[i]), 0);
	assert_true(owned_ranges_update(&reference->claims, &removed, &added));
	reference->changed[version] = get_list_bitmap(&removed) | get_list_bitmap(&added);
	address_map_commit(map, (version + 1) * STAMP_STEP_NS, &removed, &added);
	owned_ranges_free(&reports);
	owned_ranges_free(&removed);
	owned_ranges_free(&added);
}

static void test_map_agrees_with_reference(void **)
{
	for (uint64_t seed = 0; seed < SEED_COUNT; seed++) {
		struct address_map map = {0};
		struct reference reference = {0};
		uint64_t random = seed, expired_ns = 0;

		for (size_t version = 0; version < VERSION_COUNT; version++) {
			const uint64_t now_ns = (version + 1) * STAMP_STEP_NS;

			replace_reports(&map, &reference, version, &random);
			check_claims(&map, &reference);
			if (!random_below(&random, 4)) {
				expired_ns = max_u64(expired_ns, random_below(&random, now_ns));
				address_map_expire(&map, expired_ns);
			}
			assert_true(map.log_start_ns <= expired_ns);
			check_log(&map, &reference, map.effective_ns);
			for (int i = 0; i < 8; i++) {
				check_query(&map, &reference, make_random_claim(&random));
				check_log(&map, &reference, random_below(&random, now_ns));
			}
		}
		check_saving(&map, &reference);
		address_map_free(&map);
		owned_ranges_free(&reference.reports);
		owned_ranges_free(&reference.claims);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_map_agrees_with_reference),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
