/* The count and batch paths, with SIMD parsing, give the firings of the slow path alone. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "app/synthetic/traffic.h"
#include "datapath/core.h"
#include "frame_builder.h"
#include "host/local_events.h"

enum { CONNECTION_COUNT = 48, BURST_COUNT = 600, SEED_COUNT = 4, EVENT_COUNT = 'z' - 'a' + 1 };

/* Each event's name is one letter. Separate sets leave different paths open. */
static const char *const event_sets[] = {
	"event a show count(), sum(volume), count(syn), count(fin or rst) per srcIP",
	"event a show count(), count(is_lost) event b where srcPort = 80 show max(payload) per vni",
	"event a show count(rtt), sum(rtt), min(rtt), p90(rtt), min(rwnd), stddev(volume)\n"
	"event b show max(iat), sum(gap), count(is_burst), count(is_reordered) per 5tuple\n"
	"event c show seq, ack, dup per 5tuple",
	"event a show count(rtt > 100us and payload > 500), avg(rwnd), p50(volume / 3) per dstIP\n"
	"event b where syn or protocol != tcp or srcPort < 1024 show sum(iat * 2), count()\n"
	"event c where dstPort = 80 show count(payload > rwnd) per srcIP\n"
	"event d where srcPort = 1003 and payload > 700 show seq, ack per 5tuple",
};

struct connection {
	struct frame_spec spec; /* of the client's packets */
	uint32_t next_seq[2];
};

/* An order-independent digest of each event's firings. */
struct firing_digests {
	uint64_t counts[EVENT_COUNT], hashes[EVENT_COUNT];
};

static void on_firing(const struct trumpet_firing *firing, void *user)
{
	struct firing_digests *digests = user;

	assert_false(firing->partial);
	digests->counts[*firing->event - 'a']++;
	digests->hashes[*firing->event - 'a'] += hash_pair(
		firing->start_ns, hash_bytes(firing->values, firing->value_count * sizeof(double)));
}

/* Mostly in-order data and ACKs, with retransmissions, gaps, early ACKs and restarts. */
static struct frame_spec get_next_packet(struct connection *connection, uint64_t *seed)
{
	const size_t side = random_below(seed, 2);
	const uint64_t anomaly = random_below(seed, 100);
	struct frame_spec spec = connection->spec;

	if (side) {
		spec.source = connection->spec.destination;
		spec.destination = connection->spec.source;
		spec.source_port = connection->spec.destination_port;
		spec.destination_port = connection->spec.source_port;
	}
	spec.payload_size = random_below(seed, 3) ? 250 * (1 + random_below(seed, 4)) : 0;
	spec.tcp_flags = anomaly == 0 && !random_below(seed, 4) ? TCP_SYN : 0;
	spec.seq = connection->next_seq[side] - (anomaly == 1 ? 250 : 0) + (anomaly == 2 ? 250 : 0);
	spec.ack =
		connection->next_seq[!side] - (anomaly < 20 ? 250 : 0) + (anomaly > 96 ? 250 : 0);
	if (anomaly != 1)
		connection->next_seq[side] = spec.seq + spec.payload_size + !!spec.tcp_flags;
	return spec;
}

static void observe_traffic(struct trumpet_core *core, uint64_t seed)
{
	static uint8_t buffers[BURST_FRAMES][BUILT_FRAME_CAPACITY];
	struct connection connections[CONNECTION_COUNT];
	uint64_t time_ns = TRAFFIC_START_NS;

	for (unsigned i = 0; i < CONNECTION_COUNT; i++)
		connections[i] = (struct connection){{.is_ipv6 = seed % 2 && i % 3 == 0,
						      .is_udp = i % 8 == 7,
						      .source = i,
						      .destination = 200 + i % 4,
						      .source_port = 1000 + i,
						      .destination_port = 80,
						      .vni = seed % 4 > 1 ? i % 5 : 0,
						      .omits_payload = true},
						     {random_next(&seed), random_next(&seed)}};
	for (int burst = 0; burst < BURST_COUNT; burst++) {
		struct trumpet_frame frames[BURST_FRAMES];
		const uint32_t count = 1 + random_below(&seed, BURST_FRAMES);

		for (uint32_t i = 0; i < count; i++) {
			const size_t index =
				random_below(&seed, 1 + random_below(&seed, CONNECTION_COUNT));

			time_ns += random_below(&seed, 3) * 4000;
			frames[i] = build_frame(
				buffers[i], get_next_packet(&connections[index], &seed), time_ns);
		}

		/* The reference also flushes each packet's samples before the next packet. */
		const uint32_t step = core->settings.slow_path_only ? 1 : count;

		for (uint32_t i = 0; i < count; i += step)
			trumpet_observe_frames(core, frames + i, step);
	}
	while (trumpet_sweep(core, time_ns + 20 * NS_PER_MS, 5000))
		;
}

static struct firing_digests get_firings(const char *events, uint64_t seed, bool slow_path_only)
{
	struct firing_digests digests = {};
	struct host *host =
		host_new(&(struct host_settings){.core_memory = 32 << 20, .lazy_paging = true});
	struct local_events *triggers = local_events_new(
		host, &(struct trumpet_options){.on_firing = on_firing, .user = &digests}, "test");
	struct event_file file;

	assert_int_equal(event_file_parse(events, strlen(events), "test", &file, NULL), 0);
	assert_int_equal(local_events_add(triggers, &file, NULL), 0);

	struct trumpet_core *core = host_create_core(host);

	core->settings.slow_path_only = slow_path_only;
	assert_int_equal(host_open_core(host, core, NULL), 0);
	trumpet_sweep(core, TRAFFIC_START_NS, 0);
	observe_traffic(core, seed);
	host_gather(host);
	for (size_t i = 0; i < file.count; i++)
		assert_true(digests.counts[i] > 0);
	event_file_free(&file);
	local_events_free(triggers);
	host_free(host);
	return digests;
}

static void test_fast_paths_match_slow_path(void **)
{
	for (size_t set = 0; set < ARRAY_SIZE(event_sets); set++) {
		for (uint64_t seed = 0; seed < SEED_COUNT; seed++) {
			const struct firing_digests expected =
				get_firings(event_sets[set], seed, true);
			const struct firing_digests actual =
				get_firings(event_sets[set], seed, false);

			for (int i = 0; i < EVENT_COUNT; i++)
				if (actual.hashes[i] != expected.hashes[i])
					fail_msg("event %c of set %zu differs with seed %d",
						 'a' + i, set, (int)seed);
		}
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {cmocka_unit_test(test_fast_paths_match_slow_path)};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
