/* Replacing events while allocations fail. Each test fails every allocation in turn. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <errno.h>

#include "../../tem/server/catalog.c" /* NOLINT(bugprone-suspicious-include): it is in no library. */
#include "app/synthetic/traffic.h"

/* The allocation with this index fails, and with `is_failure_persistent` all later ones too. */
static long failure_index = -1, allocation_count;
static bool is_failure_persistent;

/* AddressSanitizer calls the allocator before it has mapped its shadow memory. */
#define UNINSTRUMENTED __attribute__((no_sanitize("address", "undefined")))

static UNINSTRUMENTED bool is_allocation_failing(void)
{
	const long index = allocation_count++;

	return failure_index >= 0 &&
	       (index == failure_index || (is_failure_persistent && index > failure_index));
}

#ifdef __SANITIZE_ADDRESS__
#define REAL(function) __interceptor_##function
#else
#define REAL(function) __libc_##function
#endif

void *REAL(malloc)(size_t size);
void *REAL(calloc)(size_t nmemb, size_t size);
void *REAL(realloc)(void *ptr, size_t size);

UNINSTRUMENTED void *malloc(size_t size)
{
	return is_allocation_failing() ? NULL : REAL(malloc)(size);
}

UNINSTRUMENTED void *calloc(size_t nmemb, size_t size)
{
	return is_allocation_failing() ? NULL : REAL(calloc)(nmemb, size);
}

UNINSTRUMENTED void *realloc(void *ptr, size_t size)
{
	return is_allocation_failing() ? NULL : REAL(realloc)(ptr, size);
}

static void start_failing(long index, bool is_persistent)
{
	allocation_count = 0;
	failure_index = index;
	is_failure_persistent = is_persistent;
}

/* Returns whether any allocation has failed. */
static bool stop_failing(void)
{
	const bool has_failed = allocation_count > failure_index;

	failure_index = -1;
	return has_failed;
}

struct totals {
	double previous, next;
};

static void on_firing(const struct trumpet_firing *firing, void *user)
{
	struct totals *totals = user;

	*(strcmp(firing->value_names[0], "next") ? &totals->previous : &totals->next) +=
		firing->values[0];
}

static void observe_packets(struct trumpet_core *core, uint64_t start_ns, uint32_t count)
{
	const struct flow_key key = {.protocol = 17};
	uint8_t bytes[FRAME_CAPACITY];
	const uint16_t length = frame_write(bytes, &key, (struct tcp_fields){0}, FRAME_PLAIN);

	for (uint32_t i = 0; i < count; i++)
		trumpet_observe_frames(
			core,
			&(struct trumpet_frame){bytes, start_ns + i, length, .length = length}, 1);
	trumpet_sweep(core, start_ns + 100 * NS_PER_MS, NS_PER_S);
}

/* Returns whether the call of trumpet_add_events made more than `index` allocations. */
static bool check_replacement(long index, bool is_persistent, long *error_count)
{
	enum { PACKET_COUNT = 10 };
	struct totals totals = {0};
	const struct trumpet_options options = {.size = sizeof(options),
						.events = "event a show count() as previous event "
							  "b show count() as previous per srcIP",
						.on_firing = on_firing,
						.user = &totals,
						.core_memory = 1 << 20,
						.replay = true};
	struct trumpet_core *core;
	struct trumpet *monitor;

	assert_int_equal(trumpet_open(&options, &monitor, NULL), 0);
	assert_int_equal(trumpet_core_open(monitor, &core, NULL), 0);
	observe_packets(core, TRAFFIC_START_NS, PACKET_COUNT);

	start_failing(index, is_persistent);
	const int rc = trumpet_add_events(
		monitor,
		"event a show count() as next every 20ms "
		"event b show count() as next per dstIP event c show count() as next",
		NULL, NULL);
	const bool has_failed = stop_failing();

	observe_packets(core, TRAFFIC_START_NS + NS_PER_S, 0);
	totals = (struct totals){0};
	observe_packets(core, TRAFFIC_START_NS + 2 * NS_PER_S, PACKET_COUNT);
	trumpet_close(monitor);
	assert_true(rc == 0 || rc == -ENOMEM);
	assert_int_equal(totals.previous, rc ? 2 * PACKET_COUNT : 0);
	assert_int_equal(totals.next, rc ? 0 : 3 * PACKET_COUNT);
	*error_count += rc != 0;
	return has_failed;
}

static void test_monitor_replaces_all_events_or_none(void **)
{
	for (int is_persistent = 0; is_persistent < 2; is_persistent++) {
		long error_count = 0;

		for (long index = 0; check_replacement(index, is_persistent, &error_count); index++)
			;
		assert_true(error_count > 20);
	}
}

static struct event_file parse_events(const char *text)
{
	struct event_file file;

	assert_int_equal(event_file_parse(text, strlen(text), "test", &file, NULL), 0);
	return file;
}

static void test_catalog_keeps_previous_event_until_commit(void **)
{
	struct event_file previous = parse_events("event a show count()");
	struct event_file next = parse_events("event a show rate() event b show rate()");
	struct catalog catalog = {0};
	struct catalog_entry *entry = catalog_reserve(&catalog, previous.events[0]);

	catalog_commit(entry, previous.events[0], 7);
	/* The catalog now holds the only reference, which putting the event again must not drop. */
	event_file_free(&previous);
	catalog_commit(catalog_reserve(&catalog, entry->event), entry->event, 7);

	start_failing(0, true);
	catalog_cancel(&catalog, catalog_reserve(&catalog, next.events[0]));
	const bool has_added = catalog_reserve(&catalog, next.events[1]);
	assert_true(stop_failing());
	assert_false(has_added);
	catalog_cancel(&catalog, catalog_reserve(&catalog, next.events[1]));
	assert_int_equal(catalog.entries.count, 1);
	assert_string_equal(catalog_find(&catalog, "a")->event->definition, "event a show count()");

	start_failing(0, true);
	catalog_commit(catalog_reserve(&catalog, next.events[0]), next.events[0], 7);
	assert_false(stop_failing());
	assert_ptr_equal(catalog_find(&catalog, "a")->event, next.events[0]);
	catalog_remove(&catalog, "a");
	map_free(&catalog.entries);
	event_file_free(&next);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_monitor_replaces_all_events_or_none),
		cmocka_unit_test(test_catalog_keeps_previous_event_until_commit),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
