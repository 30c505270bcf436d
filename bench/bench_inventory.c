/* An inventory of a million prefixes: loading, changing, and its attributes on one core. */
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "app/inventory/inventory_csv.h"
#include "app/synthetic/benchmark.h"
#include "inventory/changes.h"
#include "monitor/monitor.h"
#include "util/thread.h"

enum { PREFIX_COUNT = 1000000, FIRST_ADDRESS = 0x0a000000, ROUND_COUNT = 3 };
enum { SERVICE_COUNT = 256, CHANGES_PER_SECOND = 100 };

#define REQUIRE(condition) \
	((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), abort()))
#define COUNT "event e when count() > 100000000"

static struct inventory *inventory;
static uint64_t random_state = 1;
static atomic_bool is_changing;

static double get_cpu_seconds(void)
{
	return (double)clock_get_ns(CLOCK_THREAD_CPUTIME_ID) / NS_PER_S;
}

static double get_resident_megabytes(void)
{
	SCOPED_BUFFER text = {0};

	REQUIRE(!buffer_read_file(&text, "/proc/self/statm", 1000, NULL));
	return strtod(strchr(text.bytes.items, ' '), NULL) * getpagesize() / 1e6;
}

static uint32_t draw_address(void)
{
	return FIRST_ADDRESS + random_below(&random_state, PREFIX_COUNT);
}

/* Each /24 of the generated traffic has one service. */
static void load_inventory(void)
{
	SCOPED_BUFFER text = {0};

	buffer_puts(&text, "prefix,service,tenant\n10.0.0.0/8,,acme\n");
	for (unsigned i = 0; i < PREFIX_COUNT - 1; i++)
		buffer_printf(&text, "10.%u.%u.%u,service%u,\n", i >> 16, i >> 8 & 255, i & 255,
			      (i >> 8) % SERVICE_COUNT);

	const double megabytes = get_resident_megabytes(), start = get_cpu_seconds();

	REQUIRE(!inventory_csv_parse(text.bytes.items, text.bytes.count, "bench", &inventory,
				     NULL));
	printf("%-44s %8.2f s, %.0f MB\n", "reading the CSV", get_cpu_seconds() - start,
	       get_resident_megabytes() - megabytes);
}

static void measure_transfer(void)
{
	struct inventory_cursor cursor = {0};
	struct inventory *copy = NULL;
	const double start = get_cpu_seconds();
	size_t size = 0;

	for (bool is_done = false; !is_done;) {
		SCOPED_BUFFER chunk = {0};

		is_done = inventory_encode_changes(NULL, inventory, &cursor, 32 << 10, &chunk);
		size += chunk.bytes.count;

		struct wire_reader in = wire_reader_init(chunk.bytes.items, chunk.bytes.count);

		inventory_apply_changes(&copy, &in);
	}
	REQUIRE(inventory_get_digest(copy) == inventory_get_digest(inventory));
	printf("%-44s %8.2f s, %.1f MB\n", "encoding and applying it for a new host",
	       get_cpu_seconds() - start, (double)size / 1e6);
	inventory_unref(copy);
}

static void measure_lookups(void)
{
	enum { LOOKUP_COUNT = 2000000 };
	const struct attribute_subject subject = {symbol_hash("service", 7), END_DST};
	const double start = get_cpu_seconds();
	const struct symbol *value;

	for (int i = 0; i < LOOKUP_COUNT; i++)
		inventory_lookup(inventory, &(struct flow_key){.dst = draw_address()}, false,
				 &subject, 1, &value);
	printf("%-44s %8.0f ns\n", "a lookup of a random address",
	       (get_cpu_seconds() - start) / LOOKUP_COUNT * 1e9);
}

static struct inventory_prefix draw_prefix(void)
{
	return (struct inventory_prefix){{draw_address(), IPV4, INVENTORY_ANY_VNI}, 32};
}

static void *change_inventory(void *monitor)
{
	while (is_changing) {
		const struct inventory_prefix source = draw_prefix(), target = draw_prefix();

		REQUIRE(!inventory_set(&inventory, &target, inventory_get(inventory, &source)));
		REQUIRE(!monitor_set_inventory(monitor, inventory, NULL));
		usleep(1000000 / CHANGES_PER_SECOND);
	}
	return NULL;
}

/* Returns the least CPU time of the core and the other threads, in ns a packet. */
static double measure_event(const char *events, uint32_t flow_count, bool has_changes)
{
	const struct trumpet_options options = {.size = sizeof(options), .events = events};
	const struct benchmark benchmark = {.traffic.flow_count = flow_count,
					    .rate = 5000000,
					    .warm_up_ns = 100 * NS_PER_MS,
					    .duration_ns = 500 * NS_PER_MS};
	double best_ns = 1e9;

	for (int round = 0; round < ROUND_COUNT; round++) {
		struct benchmark_result result;
		struct trumpet *monitor;
		pthread_t thread = 0;

		REQUIRE(!trumpet_open(&options, &monitor, NULL));
		REQUIRE(!monitor_set_inventory(monitor, inventory, NULL));
		is_changing = has_changes;
		REQUIRE(!thread_start(&thread, "changes", change_inventory, monitor, NULL));
		REQUIRE(!benchmark_run(monitor, &benchmark, &result, NULL));
		is_changing = false;
		thread_join(&thread);
		trumpet_close(monitor);
		if (result.unmeasured)
			printf("%s packets were not measured\n", COUNT_TEXT(result.unmeasured));
		best_ns = __builtin_fmin(best_ns, (double)(result.core_ns + result.control_ns) /
							  (double)result.packets);
	}
	return best_ns;
}

static void compare_events(uint32_t flow_count)
{
	static const struct {
		const char *clauses;
		bool is_baseline, has_changes;
	} cases[] = {
		{"per dstIP/24", true, false},
		{"per dst.service", false, false},
		{"per server.service", false, false},
		{"per dst.service", false, true},
		{"where dstIP = 10.0.0.0/8", true, false},
		{"where dst.tenant = \"acme\"", false, false},
		{"where dst.tenant = \"acme\"", false, true},
	};
	double baseline_ns = 0;

	printf("\n%7s flows, count() %-21s ns a packet  ratio\n", COUNT_TEXT(flow_count), "");
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		char events[128];

		snprintf(events, sizeof(events), COUNT " %s", cases[i].clauses);

		const double packet_ns = measure_event(events, flow_count, cases[i].has_changes);

		baseline_ns = cases[i].is_baseline ? packet_ns : baseline_ns;
		printf("%-26s %-17s %11.1f %6.2f\n", cases[i].clauses,
		       cases[i].has_changes ? "100 changes/s" : "", packet_ns,
		       packet_ns / baseline_ns);
	}
}

int main(void)
{
	load_inventory();
	measure_transfer();
	measure_lookups();
	compare_events(1000);
	compare_events(65536);
	inventory_unref(inventory);
	return 0;
}
