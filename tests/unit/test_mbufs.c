/* Mbufs as drivers deliver them, through the public API: chained, VLAN-stripped and truncated. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <rte_mbuf_core.h>

#include "app/output/format.h"
#include "app/synthetic/traffic.h"
#include "datapath/core.h"

constexpr uint64_t START_NS = 1700000000 * NS_PER_S;
#define ETHERNET "\2\0\0\0\0\2\2\0\0\0\0\1"
#define IPV4_TCP "\x08\0\x45\0\x23\x28\0\0\0\0\x40\x06\0\0\x0a\0\0\1\x0a\0\0\2"
#define TCP_PORTS_1_2 "\0\1\0\2\0\0\0\1\0\0\0\1\x50\x10\xff\xff\0\0\0\0"
#define VXLAN_9                                                        \
	"\x08\0\x45\0\x23\x5a\0\0\0\0\x40\x11\0\0\xc0\0\2\1\xc0\0\2\2" \
	"\xc0\0\x12\xb5\x23\x46\0\0" /* UDP */ "\x08\0\0\0\0\0\x09\0"
#define FLOW "tcp 10.0.0.1:1 > 10.0.0.2:2"

/* Each holds an IP packet of 9000 bytes, whose payload is zeros. */
static const uint8_t untagged[9014] = ETHERNET IPV4_TCP TCP_PORTS_1_2;
static const uint8_t tagged[9018] = ETHERNET "\x81\0\0\7" IPV4_TCP TCP_PORTS_1_2;
static const uint8_t tunnelled[9064] = ETHERNET VXLAN_9 ETHERNET IPV4_TCP TCP_PORTS_1_2;

/* Segments are allocated at their exact sizes, so that ASan sees a read past one. */
static struct rte_mbuf *make_chain(const uint8_t *frame, uint32_t size, uint32_t first_size,
				   uint32_t segment_size)
{
	struct rte_mbuf *mbuf = aligned_alloc(RTE_CACHE_LINE_SIZE, sizeof(*mbuf));
	const uint16_t data_len = (uint16_t)min_u64(size, first_size);

	*mbuf = (struct rte_mbuf){.buf_addr = memcpy(malloc(data_len), frame, data_len),
				  .buf_len = data_len,
				  .data_len = data_len,
				  .pkt_len = size,
				  .nb_segs = 1};
	if (data_len < size) {
		mbuf->next =
			make_chain(frame + data_len, size - data_len, segment_size, segment_size);
		mbuf->nb_segs += mbuf->next->nb_segs;
	}
	return mbuf;
}

static struct rte_mbuf *make_mbuf(const uint8_t *frame, uint32_t size)
{
	return make_chain(frame, size, size, 0);
}

static void free_chain(struct rte_mbuf *mbuf)
{
	for (struct rte_mbuf *next; mbuf; mbuf = next) {
		next = mbuf->next;
		free(mbuf->buf_addr);
		free(mbuf);
	}
}

static void on_firing(const struct trumpet_firing *firing, void *out)
{
	format_group(out, &firing->group);
	buffer_puts(out, " ");
	for (size_t i = 0; i < firing->value_count; i++)
		buffer_printf(out, "%s%s=%.17g", i ? "  " : "", firing->value_names[i],
			      firing->values[i]);
}

/* Observes the mbufs as one burst (twice if `flag` is set), frees them and checks the firings. */
static void assert_firings_with_flag(struct rte_mbuf **mbufs, uint16_t count, uint64_t flag,
				     const char *expected)
{
	struct buffer out = {0};
	const struct trumpet_options options = {
		.size = sizeof(options),
		.events = "event e show count() as n, min(volume) as least, max(volume) as most,"
			  " min(payload) as payload per 5tuple",
		.on_firing = on_firing,
		.user = &out,
		.core_memory = 16 << 20};
	struct trumpet_core *core;
	struct trumpet *monitor;

	assert_int_equal(trumpet_open(&options, &monitor, NULL), 0);
	assert_int_equal(trumpet_core_open(monitor, &core, NULL), 0);
	if (!flag)
		trumpet_observe(core, mbufs, count, START_NS);
	for (int pass = 0; flag && pass < 2; pass++)
		core_observe_unflagged(core, mbufs, count, START_NS, 0, flag);
	while (count--)
		free_chain(mbufs[count]);
	trumpet_close(monitor);
	assert_string_equal(buffer_cstr(&out), expected);
	buffer_free(&out);
}

static void assert_firings(struct rte_mbuf **mbufs, uint16_t count, const char *expected)
{
	assert_firings_with_flag(mbufs, count, 0, expected);
}

static void test_flagged_mbuf_is_skipped_at_any_index(void **)
{
	struct rte_mbuf *mbufs[10];

	for (size_t flagged = 0; flagged <= ARRAY_SIZE(mbufs); flagged++) {
		for (size_t i = 0; i < ARRAY_SIZE(mbufs); i++) {
			mbufs[i] = make_mbuf(untagged, i == flagged ? 114 : sizeof(untagged));
			mbufs[i]->ol_flags = i == flagged ? RTE_MBUF_F_FIRST_FREE : 0;
		}
		assert_firings_with_flag(mbufs, ARRAY_SIZE(mbufs), RTE_MBUF_F_FIRST_FREE,
					 flagged < ARRAY_SIZE(mbufs) ? FLOW
						 " n=9  least=9000  most=9000  payload=8960"
								     : FLOW
						 " n=10  least=9000  most=9000  payload=8960");
	}
}

static void test_headers_may_span_segments(void **)
{
	struct rte_mbuf *mbufs[130];

	for (uint32_t i = 0; i < ARRAY_SIZE(mbufs); i++)
		mbufs[i] = make_chain(untagged, sizeof(untagged), i, 2048);
	assert_firings(mbufs, ARRAY_SIZE(mbufs),
		       FLOW " n=130  least=9000  most=9000  payload=8960");
	for (uint32_t i = 0; i < ARRAY_SIZE(mbufs); i++)
		mbufs[i] = make_chain(tunnelled, sizeof(tunnelled), i, i % 2 ? 2048 : 40);
	assert_firings(mbufs, ARRAY_SIZE(mbufs),
		       FLOW " vni=9 n=130  least=9000  most=9000  payload=8960");
}

static void test_stripped_vlan_tag_is_restored(void **)
{
	struct rte_mbuf *mbufs[] = {
		make_mbuf(tagged, sizeof(tagged)), make_mbuf(untagged, sizeof(untagged)),
		make_chain(untagged, sizeof(untagged), 10, 2048),
		make_mbuf(untagged, sizeof(untagged)), make_mbuf(tagged, sizeof(tagged))};

	for (size_t i = 1; i < ARRAY_SIZE(mbufs); i++) {
		mbufs[i]->ol_flags = RTE_MBUF_F_RX_VLAN | RTE_MBUF_F_RX_VLAN_STRIPPED;
		mbufs[i]->vlan_tci = 0xe000 | 7; /* with a priority */
	}
	mbufs[3]->ol_flags |= RTE_MBUF_F_RX_QINQ | RTE_MBUF_F_RX_QINQ_STRIPPED;
	mbufs[3]->vlan_tci_outer = 100;
	mbufs[4]->vlan_tci = 100; /* only the outer of two tags was stripped */
	assert_firings(mbufs, ARRAY_SIZE(mbufs),
		       FLOW " vlan=7 n=5  least=9000  most=9000  payload=8960");
}

static void test_vlan_tci_is_ignored_unless_stripped(void **)
{
	struct rte_mbuf *mbuf = make_mbuf(untagged, sizeof(untagged));

	mbuf->ol_flags = RTE_MBUF_F_RX_VLAN;
	mbuf->vlan_tci = 7;
	assert_firings(&mbuf, 1, FLOW " n=1  least=9000  most=9000  payload=8960");
}

static void test_live_ip_length_is_capped_by_frame_length(void **)
{
	struct rte_mbuf *mbufs[] = {make_mbuf(untagged, 114), make_chain(untagged, 1014, 500, 500)};

	assert_firings(mbufs, ARRAY_SIZE(mbufs), FLOW " n=2  least=100  most=1000  payload=60");
}

static void test_zero_ip_length_uses_chain_length(void **)
{
	static uint8_t large[14 + 100000];
	struct rte_mbuf *mbuf;

	memcpy(large, untagged, sizeof(untagged));
	large[16] = large[17] = 0;
	mbuf = make_chain(large, sizeof(large), 2048, 2048);
	assert_firings(&mbuf, 1, FLOW " n=1  least=100000  most=100000  payload=99960");
}

/* Returns the firings. Each 32 packets share a timestamp, and sweeps publish within epochs. */
static struct buffer replay_connections(const char *events, uint32_t flow_count,
					uint16_t burst_size)
{
	enum { PACKET_COUNT = 32 };
	struct buffer out = {0};
	const struct trumpet_options options = {.size = sizeof(options),
						.events = events,
						.on_firing = on_firing,
						.user = &out,
						.core_memory = 16 << 20,
						.replay = true};
	struct traffic *traffic = traffic_open(&(struct traffic_options){.flow_count = flow_count,
									 .packets_per_flow = 300,
									 .acks = true,
									 .loss_ratio = 0.01});
	struct rte_mbuf *mbufs[PACKET_COUNT];
	struct trumpet_core *core;
	struct trumpet *monitor;

	assert_int_equal(trumpet_open(&options, &monitor, NULL), 0);
	assert_int_equal(trumpet_core_open(monitor, &core, NULL), 0);
	for (uint64_t us = 0; us < 10000; us += 17) {
		uint8_t frame[FRAME_CAPACITY];

		for (size_t i = 0; i < PACKET_COUNT; i++)
			mbufs[i] = make_mbuf(frame, traffic_next(traffic, frame));
		for (size_t i = 0; i < PACKET_COUNT; i += burst_size)
			trumpet_observe(core, mbufs + i, burst_size, START_NS + us * NS_PER_US);
		for (size_t i = 0; i < PACKET_COUNT; i++)
			free_chain(mbufs[i]);
		if (us % 11 == 0)
			trumpet_sweep(core, START_NS + us * NS_PER_US, 0);
	}
	trumpet_close(monitor);
	free(traffic);
	return out;
}

/* A burst of one packet never takes the TCP batch path, so it is the reference. */
static void test_values_are_independent_of_burst_size(void **)
{
	static const char *const files[] = {
		"event e show count(is_lost), count(is_burst), avg(rtt), min(rwnd), p90(iat),"
		" max(gap), sum(payload) per dstPort every 1ms\n"
		"event f where srcPort = 0..30000 show max(rtt), max(iat), count(is_burst)\n"
		"event g show max(seq per 5tuple), sum(ack + dup per 5tuple) every 2ms",
		/* These events need a flow's packets only for its presence count. */
		"event e show seq, ack, dup, max(rtt) per 5tuple every 1ms",
		"event e show ack per 5tuple every 1ms",
		"event e show max(iat), min(rwnd) per 5tuple every 1ms",
		"event e where srcPort = 0..30000 show seq per 5tuple every 1ms\n"
		"event f show count(is_lost), distinct(5tuple) every 1ms",
		/* An ACK may create the accumulator in which `seq` then advances. */
		"event e show seq per 5tuple every 1ms\n"
		"event f show max(rtt) per 5tuple every 1ms",
		/* A quantile closes accumulators that other measures share. */
		"event e show ack per 5tuple every 1ms\n"
		"event f show p50(volume) per 5tuple every 1ms",
		"event e show p50(volume), p50(rtt) every 1ms\n"
		"event f show stddev(gap), sum(rtt) every 1ms",
	};

	for (size_t i = 0; i < ARRAY_SIZE(files); i++) {
		for (uint32_t flows = 1; flows <= 100; flows *= 10) {
			struct buffer expected = replay_connections(files[i], flows, 1);
			struct buffer actual = replay_connections(files[i], flows, 32);

			assert_true(expected.bytes.count > 100);
			assert_string_equal(buffer_cstr(&expected), buffer_cstr(&actual));
			buffer_free(&expected);
			buffer_free(&actual);
		}
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_flagged_mbuf_is_skipped_at_any_index),
		cmocka_unit_test(test_headers_may_span_segments),
		cmocka_unit_test(test_stripped_vlan_tag_is_restored),
		cmocka_unit_test(test_vlan_tci_is_ignored_unless_stripped),
		cmocka_unit_test(test_live_ip_length_is_capped_by_frame_length),
		cmocka_unit_test(test_zero_ip_length_uses_chain_length),
		cmocka_unit_test(test_values_are_independent_of_burst_size),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
