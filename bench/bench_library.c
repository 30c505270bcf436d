/* The library on one core: variables, encapsulations, groups, bursts, triggers and measurements. */
#include <stdio.h>
#include <stdlib.h>

#include "app/synthetic/benchmark.h"
#include "util/buffer.h"

enum { ROUND_COUNT = 5, MAX_CASES = 16 };

struct bench_case {
	const char *name, *events;
	struct benchmark benchmark; /* zero fields take the section's values or defaults */
	void (*write_events)(struct buffer *out, unsigned size);
	unsigned size;
};

/* The first case is the baseline for the ratios. */
struct bench_section {
	const char *name, *description;
	struct traffic_options traffic;
	struct bench_case cases[MAX_CASES];
};

/* Every packet matches 8 triggers, whose filters have `patterns` different masks. */
static void write_triggers(struct buffer *out, unsigned count, unsigned patterns)
{
	for (unsigned i = 0; i < count; i++) {
		const unsigned block = i / 8, pattern = i % patterns,
			       bits = 29 - __builtin_clz(count - 1) > 16
					      ? 16
					      : 29 - __builtin_clz(count - 1);
		const unsigned target = block << (16 - bits), source_bits = 1 + pattern % 16,
			       port_bits = pattern / 16;

		buffer_printf(out,
			      "event e%u where dstIP = 10.4.%u.%u/%u and srcIP = %u.%u.0.0/%u and "
			      "dstPort = %u..%u when count() > 1000000\n",
			      i, target >> 8, target & 255, 16 + bits,
			      0x0a05 >> (16 - source_bits) << (16 - source_bits) >> 8,
			      0x0a05 >> (16 - source_bits) << (16 - source_bits) & 255, source_bits,
			      2500 >> port_bits << port_bits, 2500 | ((1 << port_bits) - 1));
	}
}

static void write_n_triggers(struct buffer *out, unsigned count)
{
	write_triggers(out, count, 32);
}

static void write_n_patterns(struct buffer *out, unsigned patterns)
{
	write_triggers(out, 4096, patterns);
}

static void mix_families(struct flow_key *key, uint64_t *random, const void *)
{
	key->family = random_below(random, FAMILIES);
}

#define COUNT "event count when count() > 100000000"
#define SHOW(name, value) {name, "event e show " value}
#define ALL_TCP \
	"count(is_lost), count(is_reordered), count(is_burst), max(rtt), min(rwnd), max(iat)"
#define PER(keys) {"per " keys, COUNT " per " keys}
#define PEAK(slice) "event peak when max(rate(volume) per " slice ") > 1000Gbps"
#define BURST(size)                        \
	{                                  \
		"bursts of " #size, COUNT, \
		{                          \
			.burst = (size)    \
		}                          \
	}
#define HEAVY "event heavy when sum(volume) > 1000MB per srcIP\n"
#define SPREADER "event spreader when distinct(dstIP) > 1000 per srcIP\n"
#define CHANGE "event change when abs(sum(volume) - prev(sum(volume))) > 1000MB per srcIP\n"
#define MEASUREMENTS                                                               \
	{                                                                          \
		{"count() per srcIP", COUNT " per srcIP"},                         \
		{"heavy hitters", HEAVY},                                          \
		{"superspreaders", SPREADER},                                      \
		{"change", CHANGE},                                                \
		{"all three", HEAVY SPREADER CHANGE},                              \
		PER("5tuple"),                                                     \
		{"p99(gap) per 5tuple", "event e when p99(gap) > 1e9 per 5tuple"}, \
	}
#define ENCAPSULATIONS                                                         \
	{                                                                      \
		{"IPv4", COUNT},                                               \
		{"IPv6", COUNT, {{.ipv6 = true}}},                             \
		{"VLAN", COUNT, {{.vlan = 7}}},                                \
		{"VXLAN", COUNT, {{.vni = 7}}},                                \
		{"Geneve", COUNT, {{.vni = 7, .encap = FRAME_GENEVE}}},        \
		{"GRE", COUNT, {{.encap = FRAME_GRE}}},                        \
		{"IP in IP", COUNT, {{.encap = FRAME_IPIP}}},                  \
		{"MPLS", COUNT, {{.encap = FRAME_MPLS}}},                      \
		{"PPPoE", COUNT, {{.encap = FRAME_PPPOE}}},                    \
		{"IPv4 and IPv6, mixed", COUNT, {{.edit_key = mix_families}}}, \
	}

#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
static const struct bench_section sections[] = {
	{"variables",
	 "1,000 connections with ACKs",
	 {.flow_count = 1000, .acks = true, .loss_ratio = 0.002},
	 {{"count()", COUNT},
	  SHOW("volume", "sum(volume)"),
	  SHOW("payload", "sum(payload)"),
	  SHOW("ttl, dscp", "min(ttl), max(dscp)"),
	  SHOW("ecn", "count(ecn)"),
	  SHOW("TCP flags", "count(syn), count(synack), count(fin), count(rst)"),
	  SHOW("is_lost", "count(is_lost)"),
	  SHOW("is_reordered", "count(is_reordered)"),
	  SHOW("is_burst", "count(is_burst)"),
	  SHOW("rtt", "max(rtt)"),
	  SHOW("rwnd", "min(rwnd)"),
	  SHOW("iat", "max(iat)"),
	  SHOW("gap", "max(gap)"),
	  {"seq, ack, dup", "event e when seq + ack + dup > 1000GB per 5tuple"},
	  {"all TCP variables",
	   "event e show " ALL_TCP "\nevent f when seq + ack + dup > 1000GB per 5tuple"}}},
	{"encapsulations", "1,000 flows", {.flow_count = 1000}, ENCAPSULATIONS},
	{"encapsulations", "65,536 flows", {.flow_count = 65536}, ENCAPSULATIONS},
	{"groups",
	 "1,000 flows",
	 {.flow_count = 1000},
	 {{"one group", COUNT},
	  PER("5tuple"),
	  PER("srcIP"),
	  PER("dstIP/24"),
	  {"1ms, 10ms and 1s",
	   "event a show count() every 1ms event b show count() event c show count() every 1s"},
	  {"then record", COUNT " then record"}}},
	{"groups",
	 "65,536 flows",
	 {.flow_count = 65536},
	 {{"one group", COUNT}, PER("5tuple"), PER("srcIP"), PER("dstIP/24")}},
	{"slices",
	 "1,000 flows in one group",
	 {.flow_count = 1000},
	 {{"count()", COUNT}, {"per 100us", PEAK("100us")}, {"per 10us", PEAK("10us")}}},
	{"slices",
	 "1,000 flows, per dstIP",
	 {.flow_count = 1000},
	 {{"count()", COUNT " per dstIP"},
	  {"count() every 1ms", COUNT " per dstIP every 1ms"},
	  {"per 100us", PEAK("100us") " per dstIP"}}},
	{"slices",
	 "16 flows, per dstIP",
	 {.flow_count = 16},
	 {{"count()", COUNT " per dstIP"}, {"per 100us", PEAK("100us") " per dstIP"}}},
	{"bursts",
	 "1,000 flows",
	 {.flow_count = 1000},
	 {BURST(32),
	  BURST(1),
	  BURST(4),
	  BURST(16),
	  BURST(64),
	  BURST(256),
	  {"a time for each", COUNT, {.packet_times = true}}}},
	{"expiry",
	 "4,000 new flows a second",
	 {.flow_count = 1000, .packets_per_flow = 10},
	 {{"the first minute", COUNT, {.rate = 40000, .duration_ns = 60 * NS_PER_S}},
	  {"the fifth minute",
	   COUNT,
	   {.rate = 40000, .warm_up_ns = 240 * NS_PER_S, .duration_ns = 60 * NS_PER_S}}}},
	{"triggers",
	 "flows of ten packets, 32 patterns",
	 {.flow_count = 300, .packets_per_flow = 10},
	 {{"1,024", .write_events = write_n_triggers, .size = 1024},
	  {"4,096", .write_events = write_n_triggers, .size = 4096},
	  {"16,384", .write_events = write_n_triggers, .size = 16384},
	  {"65,536", .write_events = write_n_triggers, .size = 65536}}},
	{"patterns",
	 "flows of ten packets, 4,096 triggers",
	 {.flow_count = 300, .packets_per_flow = 10},
	 {{"4", .write_events = write_n_patterns, .size = 4},
	  {"32", .write_events = write_n_patterns, .size = 32},
	  {"256", .write_events = write_n_patterns, .size = 256}}},
	{"measurements", "65,536 uniform flows", {.flow_count = 65536}, MEASUREMENTS},
	{"measurements",
	 "a million Zipf flows",
	 {.flow_count = 1000000, .zipf = 1.1},
	 MEASUREMENTS},
};

static struct benchmark_result run_case(const struct bench_section *section,
					const struct bench_case *spec)
{
	const struct traffic_options overrides = spec->benchmark.traffic;
	struct benchmark benchmark = spec->benchmark;
	struct benchmark_result result = {0};
	struct trumpet_error error;
	struct trumpet *monitor;
	struct buffer events = {0};

	benchmark.traffic = section->traffic;
	benchmark.traffic.ipv6 = overrides.ipv6;
	benchmark.traffic.vlan = overrides.vlan;
	benchmark.traffic.vni = overrides.vni;
	benchmark.traffic.encap = overrides.encap;
	benchmark.traffic.edit_key = overrides.edit_key;
	benchmark.unpaced = benchmark.rate;
	benchmark.rate = benchmark.rate ?: LINE_RATE_PPS;
	benchmark.warm_up_ns = benchmark.warm_up_ns ?: 40 * NS_PER_MS;
	benchmark.duration_ns = benchmark.duration_ns ?: 100 * NS_PER_MS;
	if (spec->write_events)
		spec->write_events(&events, spec->size);
	if (trumpet_open(&(struct trumpet_options){sizeof(struct trumpet_options),
						   spec->events ?: buffer_cstr(&events)},
			 &monitor, &error) ||
	    benchmark_run(monitor, &benchmark, &result, &error)) {
		fprintf(stderr, "%s: %s\n", spec->name, error.message);
		exit(EXIT_FAILURE);
	}
	trumpet_close(monitor);
	buffer_free(&events);
	return result;
}

static double get_ns_per_packet(const struct benchmark_result *result)
{
	return (double)(result->core_ns + result->control_ns) / (double)result->packets;
}

/* Interleaves the cases and keeps each one's minimum, since other load only adds time. */
static void run_section(const struct bench_section *section)
{
	struct benchmark_result best[MAX_CASES];

	for (int round = 0; round < ROUND_COUNT; round++) {
		for (size_t i = 0; i < MAX_CASES && section->cases[i].name; i++) {
			const struct benchmark_result result =
				run_case(section, &section->cases[i]);

			if (!round || get_ns_per_packet(&result) < get_ns_per_packet(&best[i]))
				best[i] = result;
		}
	}
	printf("\n%s, %s\n%-22s %8s %8s %6s\n", section->name, section->description, "ns a packet",
	       "core", "control", "ratio");
	for (size_t i = 0; i < MAX_CASES && section->cases[i].name; i++)
		printf("%-22s %8.1f %8.1f %6.2f%s\n", section->cases[i].name,
		       (double)best[i].core_ns / (double)best[i].packets,
		       (double)best[i].control_ns / (double)best[i].packets,
		       get_ns_per_packet(&best[i]) / get_ns_per_packet(&best[0]),
		       best[i].unmeasured ? "  (packets were lost)" : "");
	fflush(stdout);
}

int main(int argc, char **argv)
{
	for (size_t i = 0; i < ARRAY_SIZE(sections); i++) {
		bool is_selected = argc < 2;

		for (int arg = 1; arg < argc; arg++)
			is_selected |= !strcmp(argv[arg], sections[i].name);
		if (is_selected)
			run_section(&sections[i]);
	}
	return EXIT_SUCCESS;
}
