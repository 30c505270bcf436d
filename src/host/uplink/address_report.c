#include "host/uplink/address_report.h"

#include <errno.h>

#include "language/filter_value.h"

constexpr uint64_t LEARNED_LIFETIME_NS = 600 * NS_PER_S;
/* For an address that was seen once while the table is half full, as forged ones are. */
constexpr uint64_t UNCONFIRMED_LIFETIME_NS = 3 * NS_PER_S;
constexpr uint64_t EXPIRY_INTERVAL_NS = NS_PER_S;
/* Limits the cost of sorting while addresses are being learned quickly. */
constexpr uint64_t LEARNING_DELAY_NS = 10 * NS_PER_MS;

struct learned_address {
	struct owned_range owned;
	uint64_t seen_ns;
	bool is_confirmed;
};

static uint64_t hash_address(const struct owned_range *owned)
{
	return hash_pair((uint64_t)owned->range.low, (uint64_t)(owned->range.low >> 64));
}

static bool is_same_address(const void *item, const void *key)
{
	const struct owned_range *a = item, *b = key;

	return a->range.low == b->range.low && a->family == b->family && a->kind == b->kind;
}

static void mark_changed(struct address_report *report, uint64_t unix_ns)
{
	struct address_cursor *cursor;

	LIST_FOREACH (cursor, &report->cursors, entry) {
		if (!cursor->has_changed)
			cursor->first_unsent_change_ns = unix_ns;
		cursor->has_changed = true;
		cursor->changed_ns = cursor->changed_ns ?: unix_ns;
	}
	report->unreported_ns = report->unreported_ns ?: unix_ns;
	report->version++;
	report->last_change_ns = unix_ns;
}

static void remove_learned(struct address_report *report, struct learned_address *learned,
			   uint64_t unix_ns)
{
	map_remove(&report->learned, hash_address(&learned->owned), learned);
	free(learned);
	mark_changed(report, unix_ns);
}

void address_report_free(struct address_report *report)
{
	for (size_t i = 0; i < report->learned.capacity; i++)
		free(report->learned.slots[i].item);
	map_free(&report->learned);
	owned_ranges_free(&report->configured);
}

bool address_report_declare(struct address_report *report, const struct value_set *addresses)
{
	report->is_declared = true;
	return owned_ranges_add_set(&report->configured, addresses, OWNED_DECLARED);
}

static int add_address(struct owned_ranges *ranges, const struct trumpet_address *address,
		       struct trumpet_error *error)
{
	const enum family family = address->ip_version == 6 ? IPV6 : IPV4;
	const unsigned length = address->prefix_length ?: address_bits(family);
	struct owned_range owned = {.family = family, .kind = address->kind};

	if ((address->ip_version != 4 && address->ip_version != 6) ||
	    length > address_bits(family) || address->kind > TRUMPET_ADDRESS_EXPOSED)
		return error_set(error, EINVAL,
				 "address %zu is invalid: ip_version %u, prefix_length %u, kind %u",
				 ranges->list.count, address->ip_version, address->prefix_length,
				 address->kind);
	owned.range = range_from_prefix(family, address_load(family, address->ip), length);
	memcpy(owned.mac, address->mac, MAC_BYTES);
	return VECTOR_PUSH(&ranges->list, owned) ? 0 : error_no_memory(error);
}

int address_report_configure(struct address_report *report, const struct trumpet_address *addresses,
			     size_t count, uint64_t unix_ns, struct trumpet_error *error)
{
	struct owned_ranges ranges = {0};
	int rc = 0;

	if (count > TRUMPET_MAX_ADDRESSES)
		return error_set(error, E2BIG, "%zu addresses were given, and the limit is %d",
				 count, TRUMPET_MAX_ADDRESSES);
	for (size_t i = 0; !rc && i < count; i++)
		rc = add_address(&ranges, &addresses[i], error);
	if (rc || report->is_declared) {
		owned_ranges_free(&ranges);
		return rc;
	}
	owned_ranges_sort(&ranges);
	owned_ranges_free(&report->configured);
	report->configured = ranges;
	for (auto cursor = LIST_FIRST(&report->cursors); cursor; cursor = LIST_NEXT(cursor, entry))
		cursor->report_due_ns = 0;
	mark_changed(report, unix_ns);
	return 0;
}

bool address_report_learn(struct address_report *report, enum source_origin origin,
			  enum family family, u128 address, struct monotonic_clock clock)
{
	const uint8_t kind = origin == SOURCE_LOCAL_OVERLAY ? OWNED_OVERLAY : OWNED_LEARNED;
	const struct owned_range owned = {{address, address}, .family = family, .kind = kind};
	struct learned_address *learned =
		map_find(&report->learned, hash_address(&owned), is_same_address, &owned);

	/* A remote source is a guest that has moved to the other host that owns its address. */
	if (learned && origin == SOURCE_REMOTE)
		remove_learned(report, learned, clock.unix_ns);
	else if (learned)
		*learned = (struct learned_address){owned, clock.ns, true};
	/* A machine that has no address yet sends from the unspecified one. */
	if (origin == SOURCE_REMOTE || learned || !address)
		return true;
	if (report->learned.count == MAX_LEARNED_ADDRESSES)
		return false;
	learned = malloc(sizeof(*learned));
	if (learned && map_add(&report->learned, hash_address(&owned), learned)) {
		*learned = (struct learned_address){owned, clock.ns, false};
		mark_changed(report, clock.unix_ns);
	} else {
		free(learned);
	}
	return true;
}

/* Removes the learned addresses that have sent nothing for their lifetime. */
static void expire_learned(struct address_report *report, uint64_t monotonic_ns, uint64_t unix_ns)
{
	if (monotonic_ns < report->expiry_due_ns)
		return;
	report->expiry_due_ns = monotonic_ns + EXPIRY_INTERVAL_NS;

	const bool is_half_full = report->learned.count >= MAX_LEARNED_ADDRESSES / 2;

	for (size_t i = 0; i < report->learned.capacity;) {
		struct learned_address *learned = report->learned.slots[i].item;
		const uint64_t lifetime_ns = learned && is_half_full && !learned->is_confirmed
						     ? UNCONFIRMED_LIFETIME_NS
						     : LEARNED_LIFETIME_NS;

		/* A removal may move another item into the slot. */
		if (learned && monotonic_ns - learned->seen_ns > lifetime_ns)
			remove_learned(report, learned, unix_ns);
		else
			i++;
	}
}

/* Appends the learned addresses, or only those that are in `within`, and sorts the list. */
static bool list_learned(const struct address_report *report, const struct value_set *within,
			 struct owned_ranges *ranges)
{
	for (size_t i = 0; i < report->learned.capacity; i++) {
		const struct owned_range *owned = report->learned.slots[i].item;

		if (owned &&
		    (!within || value_set_contains(within, owned->family, owned->range.low)) &&
		    !VECTOR_PUSH(&ranges->list, *owned))
			return false;
	}
	owned_ranges_sort(ranges);
	return true;
}

bool address_report_find_contested(const struct address_report *report,
				   const struct value_set *others, struct arena *arena,
				   struct value_set *contested)
{
	struct owned_ranges ranges = {0};
	const bool ok = list_learned(report, others, &ranges) &&
			owned_ranges_to_set(&ranges, OWNER_FILTER_KINDS(1 << OWNED_LEARNED), arena,
					    contested);

	owned_ranges_free(&ranges);
	return ok;
}

bool address_report_list(const struct address_report *report, struct owned_ranges *ranges)
{
	return owned_ranges_append(ranges, &report->configured) &&
	       list_learned(report, NULL, ranges);
}

bool address_report_to_set(const struct address_report *report, uint32_t kind_mask,
			   struct arena *arena, struct value_set *set)
{
	struct owned_ranges ranges = {0};
	const bool ok = address_report_list(report, &ranges) &&
			owned_ranges_to_set(&ranges, OWNER_FILTER_KINDS(kind_mask), arena, set);

	owned_ranges_free(&ranges);
	return ok;
}

void address_report_add_cursor(struct address_report *report, struct address_cursor *cursor)
{
	const struct address_cursor *other;

	/* The new controller may take over the windows of any other. */
	LIST_FOREACH (other, &report->cursors, entry)
		if (other->changed_ns)
			cursor->changed_ns =
				min_u64(cursor->changed_ns ?: NEVER, other->changed_ns);
	LIST_INSERT_HEAD(&report->cursors, cursor, entry);
}

void address_cursor_remove(struct address_cursor *cursor)
{
	LIST_REMOVE(cursor, entry);
	owned_ranges_free(&cursor->sent);
}

void address_report_send(struct address_report *report, struct address_cursor *cursor,
			 struct channel *channel, struct monotonic_clock clock)
{
	const bool is_update = cursor->is_full_list_sent;
	struct owned_ranges current = {0}, removed = {0}, added = {0};

	expire_learned(report, clock.ns, clock.unix_ns);
	if (is_update && (!cursor->has_changed || clock.ns < cursor->report_due_ns))
		return;
	if (address_report_list(report, &current) &&
	    owned_ranges_subtract(&cursor->sent, &current, &removed) &&
	    owned_ranges_subtract(&current, &cursor->sent, &added)) {
		if (!is_update || removed.list.count || added.list.count) {
			struct buffer *out = CHANNEL_WRITE(
				channel, MESSAGE_ADDRESSES,
				is_update ? cursor->first_unsent_change_ns : cursor->changed_ns,
				!is_update);

			owned_ranges_encode(out, &removed, ENCODING_REPORT);
			owned_ranges_encode(out, &added, ENCODING_REPORT);
		}
		owned_ranges_free(&cursor->sent);
		cursor->sent = current;
		current = (struct owned_ranges){0};
		cursor->is_full_list_sent = true;
		cursor->has_changed = false;
		report->unreported_ns = 0;
		cursor->report_due_ns = clock.ns + LEARNING_DELAY_NS;
	}
	owned_ranges_free(&current);
	owned_ranges_free(&removed);
	owned_ranges_free(&added);
}

void address_cursor_release(struct address_cursor *cursor, const struct address_report *report,
			    uint64_t released_ns)
{
	if (!cursor->has_changed)
		cursor->changed_ns = released_ns >= report->last_change_ns
					     ? 0
					     : max_u64(cursor->changed_ns, released_ns);
}

void address_cursor_end_session(struct address_cursor *cursor)
{
	owned_ranges_free(&cursor->sent);
	cursor->is_full_list_sent = false;
}
