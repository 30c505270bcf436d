/* A live host with several cores, under a simulated clock: stalls, floods and overload. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "app/synthetic/traffic.h"
#include "datapath/core.h"
#include "host/local_events.h"

constexpr uint64_t START_NS = TRAFFIC_START_NS;
constexpr uint64_t MS = NS_PER_MS;

enum {
	CORE_COUNT = 2,
	WINDOW_COUNT = 400,
	MAX_VALUES = 4,
	CLIENT = 0x0a000001,
	SERVER = 0x0a000002
};

/* The firings of events `a` and `b` in each 10 ms window. */
static struct window_result {
	unsigned firings;
	bool partial;
	double values[MAX_VALUES];
} results[2][WINDOW_COUNT];

static struct host *host;
static struct local_events *triggers;
static struct trumpet_core *cores[CORE_COUNT];

static void on_firing(const struct trumpet_firing *firing, void *)
{
	struct window_result *window =
		&results[*firing->event - 'a']
			[(firing->start_ns - START_NS) / (10 * MS) % WINDOW_COUNT];

	window->firings++;
	window->partial |= firing->partial;
	memcpy(window->values, firing->values, firing->value_count * sizeof(double));
}

/* A packet takes 10 ns, and each stats ring unit 50 ns. */
static uint64_t read_fake_clock_ns(void)
{
	return 10 * counter_get(&cores[0]->counters[COUNTER_PACKETS]) + 50 * cores[0]->stats.head;
}

static void add_events(const char *text)
{
	struct event_file file;

	assert_int_equal(event_file_parse(text, strlen(text), "test", &file, NULL), 0);
	assert_int_equal(local_events_add(triggers, &file, NULL), 0);
	event_file_free(&file);
}

static void start_host(const char *events, size_t core_count)
{
	memset(results, 0, sizeof(results));
	memset(cores, 0, sizeof(cores));
	host = host_new(&(struct host_settings){
		.core_memory = 8 << 20, .lazy_paging = true, .read_clock_ns = read_fake_clock_ns});
	triggers =
		local_events_new(host, &(struct trumpet_options){.on_firing = on_firing}, "test");
	add_events(events);
	for (size_t i = 0; i < core_count; i++) {
		cores[i] = host_create_core(host);
		assert_int_equal(host_open_core(host, cores[i], NULL), 0);
		trumpet_sweep(cores[i], START_NS, 0);
	}
}

static int stop_host(void **)
{
	local_events_free(triggers);
	host_free(host);
	return 0;
}

static void run_until(uint64_t time_ns)
{
	for (size_t i = 0; i < CORE_COUNT && cores[i]; i++)
		while (trumpet_sweep(cores[i], time_ns, 5000))
			;
	host_gather(host);
}

static void observe_tcp(size_t core, const struct flow_key *key, struct tcp_fields fields,
			uint64_t time_ns)
{
	uint8_t bytes[FRAME_CAPACITY];
	const uint32_t length = frame_write(bytes, key, fields, FRAME_PLAIN);

	trumpet_observe_frames(
		cores[core], &(struct trumpet_frame){bytes, time_ns, length, .length = length}, 1);
}

static const struct flow_key forward_key = {CLIENT, SERVER, 40000, 80, .protocol = IPPROTO_TCP};
static const struct flow_key reverse_key = {SERVER, CLIENT, 80, 40000, .protocol = IPPROTO_TCP};

static void send_data(size_t core, uint32_t segment, uint64_t time_ns)
{
	observe_tcp(core, &forward_key,
		    (struct tcp_fields){1 + segment * FRAME_PAYLOAD, 1, TCP_ACK, true}, time_ns);
}

static void send_ack(size_t core, uint32_t segments, uint64_t time_ns)
{
	observe_tcp(core, &reverse_key,
		    (struct tcp_fields){1, 1 + segments * FRAME_PAYLOAD, TCP_ACK, false}, time_ns);
}

static uint64_t get_counter(enum counter_id counter)
{
	uint64_t values[COUNTER_COUNT];

	host_get_counters(host, values);
	return values[counter];
}

static void assert_window(const struct window_result *window, bool partial, double first_value)
{
	assert_int_equal(window->firings, 1);
	assert_int_equal(window->partial, partial);
	assert_float_equal(window->values[0], first_value, 1e-9);
}

static void test_long_windows_sum_all_cores(void **)
{
	start_host("event a show count() every 1s", CORE_COUNT);
	for (uint64_t ms = 0; ms < 2000; ms++) {
		send_data(ms % CORE_COUNT, ms, START_NS + ms * MS);
		run_until(START_NS + (ms + 1) * MS);
	}
	assert_window(&results[0][0], false, 1000);
	assert_window(&results[0][100], false, 1000);
}

static void test_acks_are_forwarded_to_flow_core(void **)
{
	start_host("event a where dstPort = 80 show max(rtt), min(rwnd), ack, dup per 5tuple",
		   CORE_COUNT);
	observe_tcp(0, &forward_key, (struct tcp_fields){.flags = TCP_SYN}, START_NS);
	observe_tcp(1, &reverse_key, (struct tcp_fields){.ack = 1, .flags = TCP_SYN | TCP_ACK},
		    START_NS + MS);
	for (uint32_t i = 0; i < 4; i++)
		send_data(0, i, START_NS + 2 * MS);
	for (uint32_t i = 0; i < 3; i++)
		send_ack(1, 2, START_NS + 5 * MS);
	run_until(START_NS + 10 * MS);
	assert_window(&results[0][0], false, 0.003);
	assert_true(results[0][0].values[1] == 65535 &&
		    results[0][0].values[2] == 2 * FRAME_PAYLOAD &&
		    results[0][0].values[3] == 2 * 1460);
}

static void test_migrated_flow_keeps_tcp_state(void **)
{
	start_host("event a where dstPort = 80 show seq, count(is_lost), count(rwnd) per 5tuple",
		   CORE_COUNT);
	observe_tcp(0, &forward_key, (struct tcp_fields){.flags = TCP_SYN}, START_NS);
	observe_tcp(0, &reverse_key, (struct tcp_fields){.ack = 1, .flags = TCP_SYN | TCP_ACK},
		    START_NS);
	for (uint32_t i = 0; i < 10; i++) {
		send_data(i / 5, i, START_NS + (5 + i) * MS);
		run_until(START_NS + (6 + i) * MS);
	}
	send_data(1, 2, START_NS + 17 * MS);
	send_ack(0, 10, START_NS + 18 * MS);
	run_until(START_NS + 20 * MS);
	assert_window(&results[0][1], false, 10 * FRAME_PAYLOAD);
	assert_true(results[0][1].values[1] == 1 && results[0][1].values[2] == 1);
}

static void test_stalled_core_makes_one_window_partial(void **)
{
	start_host("event a show count()", CORE_COUNT);
	send_data(1, 0, START_NS + MS);
	for (uint64_t ms = 0; ms < 300; ms++) {
		send_data(0, ms, START_NS + ms * MS);
		host_gather(host);
	}
	assert_window(&results[0][0], true, 10);
	assert_window(&results[0][1], false, 10);
	run_until(START_NS + 320 * MS);
	assert_window(&results[0][29], false, 10);
	assert_window(&results[0][30], false, 0);
	assert_int_equal(get_counter(COUNTER_LATE), 1);
}

static void test_paused_core_causes_no_delay_or_loss(void **)
{
	start_host("event a show count()", CORE_COUNT);
	send_data(1, 0, START_NS + MS);
	trumpet_core_pause(cores[1]);
	trumpet_sweep(cores[0], START_NS + 10 * MS, 0);
	host_gather(host);
	assert_window(&results[0][0], false, 1);
}

static void test_new_core_does_not_time_out_slow_core(void **)
{
	start_host("event a show count()", CORE_COUNT);
	send_data(1, 0, START_NS + MS);
	send_data(0, 1, START_NS + 12 * MS);
	host_gather(host);

	struct trumpet_core *third = host_create_core(host);

	assert_int_equal(host_open_core(host, third, NULL), 0);
	host_gather(host);
	host_close_core(host, third);
	run_until(START_NS + 20 * MS);
	assert_window(&results[0][0], false, 1);
}

/* A poller that works off a backlog learns of drops that are later than its next packets. */
static void test_drop_ahead_of_core_time_ends_no_window(void **)
{
	start_host("event a show count()", 1);
	send_data(0, 0, START_NS + MS);
	trumpet_core_missed(cores[0], 1, START_NS + 25 * MS, START_NS + 26 * MS);
	for (uint32_t ms = 2; ms < 40; ms++)
		send_data(0, ms, START_NS + ms * MS);
	run_until(START_NS + 40 * MS);
	assert_window(&results[0][0], false, 9);
	assert_window(&results[0][1], false, 10);
	assert_window(&results[0][2], true, 10);
	assert_window(&results[0][3], false, 10);
}

#define LONG_AND_SHORT_EVENTS                                        \
	"event a show count(), max(volume) per 5tuple every 100ms\n" \
	"event b show count(), max(volume) per 5tuple every 10ms"

/* The rate alternates, so that the core both separates and merges the tiers. */
static void test_long_accumulators_stay_exact(void **)
{
	static const uint32_t packets_per_ms[] = {1, 1, 8, 8, 1, 1, 1};
	uint32_t segment = 0, merged_ms = 0;

	start_host(LONG_AND_SHORT_EVENTS, 1);
	for (uint32_t ms = 0; ms < 100 * ARRAY_SIZE(packets_per_ms); ms++) {
		run_until(START_NS + ms * MS);
		/* As if the ring had used up its positions; none is open at this time. */
		if (ms == 100) {
			cores[0]->long_stats.head += UINT64_C(1) << 47;
			cores[0]->long_stats.base -= UINT64_C(1) << 47;
		}
		for (uint32_t i = 0; i < packets_per_ms[ms / 100]; i++)
			send_data(0, segment++, START_NS + ms * MS);
		merged_ms += cores[0]->classes.merges_tiers;
	}
	run_until(START_NS + NS_PER_S);
	assert_true(cores[0]->has_stale_accums);
	assert_true(merged_ms > 0 && merged_ms < 600);
	for (size_t window = 0; window < 10 * ARRAY_SIZE(packets_per_ms); window++) {
		const uint32_t rate = packets_per_ms[window / 10];

		if (window % 10 == 0)
			assert_window(&results[0][window], false, 100 * rate);
		assert_window(&results[1][window], false, 10 * rate);
	}
}

static void test_stalled_core_makes_its_long_window_partial(void **)
{
	start_host(LONG_AND_SHORT_EVENTS, CORE_COUNT);
	send_data(1, 0, START_NS + MS);
	run_until(START_NS + 20 * MS);
	for (uint32_t ms = 20; ms < 420; ms++) {
		send_data(0, ms, START_NS + ms * MS);
		host_gather(host);
	}
	assert_window(&results[1][0], false, 1);
	assert_window(&results[0][0], true, 80);
	assert_window(&results[0][10], false, 100);
	run_until(START_NS + 500 * MS);
	assert_window(&results[0][40], false, 20);
}

static void test_ended_connections_release_tcp_state(void **)
{
	const struct flow_table *flows;
	struct flow_key key = forward_key;

	start_host("event a show max(rtt), max(gap)", 1);
	flows = &cores[0]->flows;
	for (uint32_t ms = 0; ms < 1000; ms++) {
		observe_tcp(0, &forward_key, (struct tcp_fields){.seq = ms * 100, .flags = TCP_SYN},
			    START_NS + ms * MS);
		send_ack(0, 0, START_NS + ms * MS);
		send_data(0, 0, START_NS + ms * MS);
		run_until(START_NS + ms * MS);
	}
	assert_int_equal(flows->tcp_states_used, 2);

	/* Each round's flows expire before the next round starts. */
	for (uint64_t round = 1; round <= 3; round++) {
		for (uint64_t s = 0; s < 200; s++)
			run_until(START_NS + (round * 200 + s) * NS_PER_S);
		for (key.src = round * 100; key.src < round * 100 + 100; key.src++) {
			const struct flow_key reverse = key_reversed(&key);

			observe_tcp(0, &key, (struct tcp_fields){.flags = TCP_SYN},
				    cores[0]->now_ns);
			observe_tcp(0, &reverse,
				    (struct tcp_fields){0, 1, TCP_SYN | TCP_ACK, false},
				    cores[0]->now_ns);
		}
		assert_int_equal(flows->tcp_states_used, 100);
	}
}

static void test_adding_event_keeps_others_exact(void **)
{
	start_host("event a show count(), count(is_lost)", 1);
	for (uint64_t ms = 0; ms < 30; ms++) {
		if (ms == 14)
			add_events("event b show count() per 5tuple every 5ms");
		send_data(0, ms == 14 ? 0 : ms, START_NS + ms * MS);
		run_until(START_NS + (ms + 1) * MS);
	}
	assert_window(&results[0][1], false, 10);
	assert_true(results[0][1].values[1] == 1 && results[1][1].partial &&
		    !results[1][2].partial);
}

static void test_clock_step_causes_no_false_firing(void **)
{
	start_host("event a when count() > 10\nevent b when count() = 0", 1);
	for (uint64_t ms = 0; ms < 400; ms++) {
		send_data(0, ms, START_NS + (ms < 205 ? ms : ms - 100) * MS);
		host_gather(host);
	}
	send_data(0, 400, START_NS + 3600 * NS_PER_S);
	host_gather(host);
	for (size_t window = 0; window < WINDOW_COUNT; window++)
		assert_int_equal(results[0][window].firings > (window == 20) ||
					 results[1][window].firings,
				 0);
	assert_int_equal(get_counter(COUNTER_CLOCK), 99);
}

static void test_generation_wrap_revives_no_stale_count(void **)
{
	start_host("event a when count() > 1 every 1ms", 1);
	for (uint64_t ms = 0; ms <= 2 * (UINT16_MAX + 1); ms++) {
		if (ms % (UINT16_MAX + 1) == 0)
			send_data(0, ms, START_NS + ms * MS);
		run_until(START_NS + (ms + 1) * MS);
	}
	for (size_t window = 0; window < WINDOW_COUNT; window++)
		assert_int_equal(results[0][window].firings, 0);
}

/* 96% of the packets are a flood, in flows of `flow_packets`. The rest belong to one flow. */
static void send_flood(uint32_t flow_packets, uint64_t from_ms, uint64_t until_ms,
		       bool is_overloaded)
{
	static uint32_t sent_count, flood_count;

	for (uint64_t ms = from_ms; ms < until_ms; ms++) {
		for (uint32_t i = 0; i < 2500; i++) {
			const uint32_t flow = flood_count / flow_packets;
			const struct flow_key key = {0x0b000000 + flow, SERVER, 1024, 443,
						     .protocol = IPPROTO_TCP};

			if (i % 25 == 0)
				send_data(0, sent_count++, START_NS + ms * MS);
			else
				observe_tcp(
					0, &key,
					(struct tcp_fields){.flags = flood_count++ % flow_packets
									     ? TCP_ACK
									     : TCP_SYN},
					START_NS + ms * MS);
		}
		if (is_overloaded && !get_counter(COUNTER_SHED_BYTES))
			trumpet_core_missed(cores[0], 20000, START_NS + ms * MS,
					    START_NS + ms * MS);
		run_until(START_NS + (ms + 1) * MS);
	}
}

#define FLOOD_EVENTS "event a when count() > 999 per 5tuple\nevent b show count()"

static void test_counts_are_exact_under_flood(void **)
{
	start_host(FLOOD_EVENTS, 1);
	send_flood(1, 0, 60, false);
	assert_true(get_counter(COUNTER_FORGOTTEN) > 0);
	for (size_t window = 0; window < 6; window++) {
		assert_window(&results[0][window], false, 1000);
		assert_window(&results[1][window], false, 25000);
	}
}

static void test_flood_does_not_evict_new_flow(void **)
{
	start_host("event a where dstPort = 81 show count(is_lost)", 1);
	send_flood(1, 0, 50, false);
	/* Each set of 100 flows sends one segment, and retransmits it a millisecond later. */
	for (uint64_t ms = 50; ms < 70; ms++) {
		for (uint16_t port = 0; port < 100; port++)
			observe_tcp(0,
				    &(struct flow_key){ms / 2, SERVER, port, 81,
						       .protocol = IPPROTO_TCP},
				    (struct tcp_fields){1, 1, TCP_ACK, true}, START_NS + ms * MS);
		send_flood(1, ms, ms + 1, false);
	}
	assert_true(get_counter(COUNTER_FORGOTTEN) > 0);
	assert_true(results[0][5].values[0] == 500 && results[0][6].values[0] == 500);
}

/* The paper's two attacks: flows of one packet, and flows just large enough to be measured. */
static void test_small_flows_are_shed_during_overload(void **)
{
	start_host(FLOOD_EVENTS, 1);
	send_flood(1, 0, 50, true);

	const uint64_t threshold = get_counter(COUNTER_SHED_BYTES),
		       shed = get_counter(COUNTER_SHED);
	assert_true(threshold >= 80 && shed > 50000);
	send_flood(threshold / 40 + 1, 50, 100, true);
	assert_true(get_counter(COUNTER_SHED) > shed);
	for (size_t window = 0; window < 10; window++)
		assert_window(&results[0][window], true, 1000);
	for (uint64_t ms = 100; ms < 1500; ms++)
		run_until(START_NS + ms * MS);
	assert_int_equal(get_counter(COUNTER_SHED_BYTES), 0);
	assert_window(&results[1][140], false, 0);
}

static void test_full_ring_drops_flows_before_totals(void **)
{
	start_host("event a show count(), distinct(5tuple)\nevent b show count()", 1);
	for (uint32_t flow = 0; flow < 50000; flow++)
		observe_tcp(0, &(struct flow_key){flow, SERVER, 1, 2, .protocol = IPPROTO_UDP},
			    (struct tcp_fields){0}, START_NS);
	run_until(START_NS + 10 * MS);
	assert_true(results[0][0].partial && results[0][0].values[0] < 50000);
	assert_window(&results[1][0], false, 50000);
}

/* Flows of the count path and of the batch path keep their counts when positions are rebased. */
static void test_stats_ring_position_does_not_overflow(void **)
{
	struct flow_key datagrams = {CLIENT, SERVER, 1, 2, .protocol = IPPROTO_UDP};

	start_host("event a where protocol = udp show count()\n"
		   "event b where protocol = tcp show count(), seq per 5tuple",
		   1);
	for (uint32_t ms = 0; ms < 100; ms++) {
		/* As if 2^46 units had been written and read in each 10 ms. */
		if (ms % 10 == 0) {
			run_until(START_NS + ms * MS);
			cores[0]->stats.head += UINT64_C(1) << 46;
			cores[0]->stats.base -= UINT64_C(1) << 46;
		}
		for (datagrams.src_port = 0; datagrams.src_port < 3; datagrams.src_port++)
			observe_tcp(0, &datagrams, (struct tcp_fields){0}, START_NS + ms * MS);
		send_data(0, ms, START_NS + ms * MS);
	}
	run_until(START_NS + 100 * MS);
	assert_true(cores[0]->has_stale_accums);
	for (size_t window = 0; window < 10; window++) {
		assert_window(&results[0][window], false, 30);
		assert_window(&results[1][window], false, 10);
		assert_float_equal(results[1][window].values[1], (window + 1) * 10 * FRAME_PAYLOAD,
				   0);
	}
}

static void test_gap_is_undefined_after_packet_index_wraps(void **)
{
	start_host("event a show count(gap), max(gap)", 1);
	send_data(0, 0, START_NS);
	cores[0]->packet_serial += UINT32_C(1) << 30;
	send_data(0, 1, START_NS + MS);
	for (uint64_t ms = 10; ms < 14; ms++) {
		cores[0]->packet_serial += UINT32_C(1) << 30;
		run_until(START_NS + ms * MS);
	}
	send_data(0, 2, START_NS + 15 * MS);
	run_until(START_NS + 20 * MS);
	assert_window(&results[0][0], false, 1);
	assert_float_equal(results[0][0].values[1], 0x1p30, 0);
	assert_window(&results[0][1], false, 0);
}

/* After 2^32 segments of other flows, a flow's last segment number must not name one of theirs. */
static void test_old_segment_link_stays_invalid(void **)
{
	start_host("event a when count(rtt) > 0 every 1s", 1);
	send_data(0, 0, START_NS);

	const struct flow *flow = cores[0]->burst.forward.home[0];

	for (uint64_t second = 1; second <= 128; second++) {
		cores[0]->segments.last_id += UINT32_C(1) << 25;
		run_until(START_NS + second * NS_PER_S);
	}
	assert_true(flow->id.b && flow->last_segment);
	assert_false(segment_is_valid(&cores[0]->segments, flow->last_segment));
}

static void test_class_caches_are_cleared_when_numbers_wrap(void **)
{
	const struct flow_key second = {CLIENT, SERVER, 1, 2, .protocol = IPPROTO_UDP};
	struct flow_key first = {CLIENT, SERVER, 1, 1, .protocol = IPPROTO_UDP};

	start_host("event a where dstPort = 1 show count()\nevent b where dstPort = 2 show count()",
		   1);
	observe_tcp(0, &first, (struct tcp_fields){0}, START_NS);
	run_until(START_NS + 10 * MS);
	cores[0]->classes.base = UINT32_MAX - 1;
	class_table_reset(&cores[0]->classes, cores[0]->classes.core_plan);
	observe_tcp(0, &second, (struct tcp_fields){0}, START_NS + 10 * MS);
	first.src_port++;
	observe_tcp(0, &first, (struct tcp_fields){0}, START_NS + 10 * MS);
	run_until(START_NS + 20 * MS);
	assert_window(&results[0][1], false, 1);
	assert_window(&results[1][1], false, 1);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_teardown(test_long_windows_sum_all_cores, stop_host),
		cmocka_unit_test_teardown(test_acks_are_forwarded_to_flow_core, stop_host),
		cmocka_unit_test_teardown(test_migrated_flow_keeps_tcp_state, stop_host),
		cmocka_unit_test_teardown(test_stalled_core_makes_one_window_partial, stop_host),
		cmocka_unit_test_teardown(test_paused_core_causes_no_delay_or_loss, stop_host),
		cmocka_unit_test_teardown(test_new_core_does_not_time_out_slow_core, stop_host),
		cmocka_unit_test_teardown(test_drop_ahead_of_core_time_ends_no_window, stop_host),
		cmocka_unit_test_teardown(test_long_accumulators_stay_exact, stop_host),
		cmocka_unit_test_teardown(test_stalled_core_makes_its_long_window_partial,
					  stop_host),
		cmocka_unit_test_teardown(test_ended_connections_release_tcp_state, stop_host),
		cmocka_unit_test_teardown(test_adding_event_keeps_others_exact, stop_host),
		cmocka_unit_test_teardown(test_clock_step_causes_no_false_firing, stop_host),
		cmocka_unit_test_teardown(test_generation_wrap_revives_no_stale_count, stop_host),
		cmocka_unit_test_teardown(test_counts_are_exact_under_flood, stop_host),
		cmocka_unit_test_teardown(test_flood_does_not_evict_new_flow, stop_host),
		cmocka_unit_test_teardown(test_small_flows_are_shed_during_overload, stop_host),
		cmocka_unit_test_teardown(test_full_ring_drops_flows_before_totals, stop_host),
		cmocka_unit_test_teardown(test_stats_ring_position_does_not_overflow, stop_host),
		cmocka_unit_test_teardown(test_gap_is_undefined_after_packet_index_wraps,
					  stop_host),
		cmocka_unit_test_teardown(test_old_segment_link_stays_invalid, stop_host),
		cmocka_unit_test_teardown(test_class_caches_are_cleared_when_numbers_wrap,
					  stop_host),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
