/* Extended fields and inspected variables on a live host whose cores each see part of a connection.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "aggregate/key_wire.h"
#include "app/output/format.h"
#include "app/synthetic/traffic.h"
#include "datapath/core.h"
#include "host/local_events.h"
#include "packet/interfaces.h"
#include "util/symbol.h"

constexpr uint64_t START_NS = TRAFFIC_START_NS;
constexpr uint64_t WINDOW_NS = 100 * NS_PER_MS;

enum { MAX_TEST_CORES = 4, CLIENT = 0x0a000001, SERVER = 0x0a000002, DNS_PORT = 53 };

static struct host *host;
static struct local_events *events;
static struct trumpet_core *cores[MAX_TEST_CORES];
static size_t core_count;
static struct buffer output;

static void on_firing(const struct trumpet_firing *firing, void *)
{
	format_firing_group(&output, firing);
	for (uint32_t i = 0; i < firing->value_count; i++)
		buffer_printf(&output, " %g", firing->values[i]);
	buffer_puts(&output, firing->partial ? " partial\n" : "\n");
}

static void add_events(const char *text)
{
	struct event_file file;

	assert_int_equal(event_file_parse(text, strlen(text), "test", &file, NULL), 0);
	assert_int_equal(local_events_add(events, &file, NULL), 0);
	event_file_free(&file);
}

static void start_host(const char *text, size_t count)
{
	buffer_clear(&output);
	host = host_new(&(struct host_settings){.core_memory = 8 << 20, .lazy_paging = true});
	events = local_events_new(host, &(struct trumpet_options){.on_firing = on_firing}, "test");
	add_events(text);
	core_count = count;
	for (size_t i = 0; i < count; i++) {
		cores[i] = host_create_core(host);
		assert_int_equal(host_open_core(host, cores[i], NULL), 0);
		trumpet_sweep(cores[i], START_NS, 0);
	}
}

static void run_until(uint64_t time_ns)
{
	for (size_t i = 0; i < core_count; i++)
		while (trumpet_sweep(cores[i], time_ns, 5000))
			;
	host_gather(host);
}

/* Ends the first window, and returns the firings. */
static const char *stop_host(void)
{
	run_until(START_NS + WINDOW_NS);
	local_events_free(events);
	host_free(host);
	return buffer_cstr(&output);
}

static void observe_bytes(size_t core, const uint8_t *bytes, uint32_t length, uint64_t time_us)
{
	trumpet_observe_frames(cores[core % core_count],
			       &(struct trumpet_frame){bytes, START_NS + time_us * NS_PER_US,
						       length, .length = length},
			       1);
}

static void observe_tcp(size_t core, struct flow_key key, struct tcp_fields segment,
			uint64_t time_us)
{
	uint8_t bytes[FRAME_CAPACITY];

	observe_bytes(core, bytes, frame_write(bytes, &key, segment, FRAME_PLAIN), time_us);
}

static void observe_dns(size_t core, struct flow_key key, uint16_t id, uint16_t flags,
			uint64_t time_us)
{
	enum {
		DNS_OFFSET = ETH_HEADER_LEN + IPV4_HEADER_LEN + UDP_HEADER_LEN,
		DNS_HEADER_LEN = 12
	};
	uint8_t bytes[FRAME_CAPACITY];
	const uint32_t length = frame_write(bytes, &key, (struct tcp_fields){0}, FRAME_PLAIN);

	bytes[ETH_HEADER_LEN + IPV4_LENGTH + 1] += DNS_HEADER_LEN;
	memcpy(bytes + DNS_OFFSET, (uint16_t[]){htobe16(id), htobe16(flags)}, 2 * sizeof(id));
	observe_bytes(core, bytes, length, time_us);
}

static struct flow_key make_key(uint8_t protocol, uint16_t client_port, uint16_t server_port)
{
	return (struct flow_key){CLIENT, SERVER, client_port, server_port, .protocol = protocol};
}

static void test_directions_on_different_cores(void **)
{
	const struct flow_key accepted = make_key(IPPROTO_TCP, 700, 9000),
			      refused = make_key(IPPROTO_TCP, 700, 9001),
			      dns = make_key(IPPROTO_UDP, 40000, DNS_PORT);

	for (size_t count = 1; count <= 2; count++) {
		start_host("event e show count(), count(is_unanswered), count(is_refused), "
			   "sum(handshake_time), sum(dns_latency) per clientIP, serverPort every "
			   "100ms",
			   count);
		for (uint64_t time_us = 0; time_us < 300; time_us += 100)
			observe_tcp(0, accepted, (struct tcp_fields){.flags = TCP_SYN}, time_us);
		observe_tcp(1, key_reversed(&accepted),
			    (struct tcp_fields){.ack = 1, .flags = TCP_SYN | TCP_ACK}, 500);
		observe_tcp(1, key_reversed(&accepted),
			    (struct tcp_fields){1, 1, .flags = TCP_RST | TCP_ACK}, 600);
		observe_tcp(0, refused, (struct tcp_fields){.flags = TCP_SYN}, 700);
		observe_tcp(1, key_reversed(&refused),
			    (struct tcp_fields){.ack = 1, .flags = TCP_RST | TCP_ACK}, 800);
		observe_dns(0, dns, 7, 0x0100, 1000);
		observe_dns(1, key_reversed(&dns), 8, 0x8180, 2000);
		observe_dns(1, key_reversed(&dns), 7, 0x8180, 3000);
		assert_string_equal(stop_host(),
				    "clientIP=10.0.0.1 serverPort=53 3 0 0 0 0.002\n"
				    "clientIP=10.0.0.1 serverPort=9000 5 1 0 0.0005 0\n"
				    "clientIP=10.0.0.1 serverPort=9001 2 0 1 0 0\n");
	}
}

/* Each direction of each connection stays on one core, as RSS keeps it. */
static char *run_random_traffic(size_t count)
{
	enum { PACKET_COUNT = 20000 };
	struct traffic *traffic = traffic_open(&(struct traffic_options){
		.flow_count = 50, .packets_per_flow = 20, .acks = true, .loss_ratio = 0.05});
	uint8_t bytes[FRAME_CAPACITY];

	start_host("event e show count(), count(is_unanswered), sum(handshake_time), "
		   "distinct(clientIP) per serverIP/20, dscp every 100ms",
		   count);
	for (uint64_t i = 0; i < PACKET_COUNT; i++) {
		const uint32_t length = traffic_next(traffic, bytes);
		uint8_t *ip = bytes + ETH_HEADER_LEN;

		ip[IPV4_TRAFFIC_CLASS] = (i / 1000 % 3) << DSCP_SHIFT;
		observe_bytes(ip[IPV4_ADDRESSES + 3], bytes, length, i);
		if (i % 1000 == 0)
			run_until(START_NS + i * NS_PER_US);
	}
	free(traffic);
	return strdup(stop_host());
}

static void test_many_cores_agree_with_one(void **)
{
	char *expected = run_random_traffic(1), *actual = run_random_traffic(MAX_TEST_CORES);

	assert_non_null(strstr(expected, "serverIP=10.4.240.0/20 dscp=2 "));
	assert_null(strstr(expected, "partial"));
	assert_string_equal(actual, expected);
	free(expected);
	free(actual);
}

static void test_more_values_than_classes_are_counted_exactly(void **)
{
	uint8_t bytes[FRAME_CAPACITY];
	const struct flow_key key = make_key(IPPROTO_UDP, 1000, 2000);
	const uint32_t length = frame_write(bytes, &key, (struct tcp_fields){0}, FRAME_PLAIN);

	start_host("event e show distinct(srcMAC), count() every 100ms", 1);
	assert_true(cores[0]->classes.capacity < 10000);
	for (uint32_t i = 0; i < 30000; i++) {
		memcpy(bytes + 8, &(uint32_t){i % 10000}, sizeof(uint32_t));
		observe_bytes(0, bytes, length, i);
		if (i % 1000 == 999) {
			core_publish(cores[0]);
			host_gather(host);
		}
	}
	assert_string_equal(stop_host(), " 10000 30000\n");
}

static void test_ack_keeps_its_flows_fields_across_a_new_plan(void **)
{
	const struct flow_key key = make_key(IPPROTO_TCP, 40000, 80);

	start_host("event e where dstPort = 80 show max(rtt) per srcMAC every 100ms", 2);
	observe_tcp(0, key, (struct tcp_fields){1, 1, TCP_ACK, true}, 0);
	add_events("event other when count() > 1000 every 100ms");
	run_until(START_NS + 2 * NS_PER_MS);
	observe_tcp(1, key_reversed(&key),
		    (struct tcp_fields){1, 1 + FRAME_PAYLOAD, TCP_ACK, false}, 3000);
	assert_string_equal(stop_host(), "srcMAC=02:00:00:00:00:01 0.003\n");
}

static void test_transaction_table_reports_only_early_evictions(void **)
{
	enum { BUCKET_SLOTS = 8 };
	struct transaction_table *table = transaction_table_new(PAGES_SMALL);
	const struct transaction pending = {.seq = 0xfedcba98};

	for (uint64_t i = 1; i <= BUCKET_SLOTS; i++)
		transaction_table_store(table, (struct transaction_key){i << 32, START_NS + i},
					pending);
	assert_false(transaction_table_has_evicted(table, START_NS + BUCKET_SLOTS));
	transaction_table_store(table, (struct transaction_key){UINT64_C(99) << 32, START_NS + 100},
				pending);
	assert_true(transaction_table_has_evicted(table, START_NS + 100));
	assert_null(transaction_table_find(
			    table, (struct transaction_key){UINT64_C(1) << 32, START_NS + 100})
			    .slot);

	const struct transaction found = transaction_table_find(
		table, (struct transaction_key){UINT64_C(2) << 32, START_NS + 100});

	assert_true(found.slot && found.age_ns == 98 && found.seq == pending.seq);
	transaction_table_store(
		table, (struct transaction_key){UINT64_C(100) << 32, START_NS + 10 * NS_PER_S},
		pending);
	assert_false(transaction_table_has_evicted(table, START_NS + 10 * NS_PER_S));
	assert_null(
		transaction_table_find(table, (struct transaction_key){UINT64_C(3) << 32,
								       START_NS + 200 * NS_PER_S})
			.slot);
	transaction_table_free(table);
}

static void test_open_interface_outlasts_the_rotation_of_ids(void **)
{
	const uint16_t id = trumpet_interface_open("eth0");
	char name[32];

	for (int i = 0; i < 70000; i++) {
		snprintf(name, sizeof(name), "veth%d", i);

		const uint16_t other = trumpet_interface_open(name);

		assert_string_equal(interface_get_name(other), name);
		trumpet_interface_close(other);
	}
	assert_string_equal(interface_get_name(id), "eth0");
	assert_int_equal(trumpet_interface_open("eth0"), id);
}

static void test_extension_survives_the_wire_and_rejects_truncation(void **)
{
	const uint32_t fields = FIELD_BIT(CLIENT_IP) | FIELD_BIT(INTERFACE) | FIELD_BIT(DSCP);
	const struct symbol *name = symbol_intern("tap0", 4);
	const key_word words[] = {IPV6 + 1, UINT64_MAX, 1, name->id, 0};
	struct group_key sent = {0}, received;
	SCOPED_BUFFER bytes = {0};

	memcpy(group_key_get_extension(&sent.key, ARRAY_SIZE(words)), words, sizeof(words));
	wire_put_group_key(&bytes, &sent.key, fields);
	for (size_t size = 0; size <= bytes.bytes.count; size++) {
		struct wire_reader in = wire_reader_init(bytes.bytes.items, size);

		wire_get_group_key(&in, fields, &received);
		assert_int_equal(in.failed, size < bytes.bytes.count);
	}
	assert_true(group_keys_equal(&sent.key, &received.key, ARRAY_SIZE(words)));
	symbol_unref(name);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_directions_on_different_cores),
		cmocka_unit_test(test_many_cores_agree_with_one),
		cmocka_unit_test(test_more_values_than_classes_are_counted_exactly),
		cmocka_unit_test(test_ack_keeps_its_flows_fields_across_a_new_plan),
		cmocka_unit_test(test_transaction_table_reports_only_early_evictions),
		cmocka_unit_test(test_open_interface_outlasts_the_rotation_of_ids),
		cmocka_unit_test(test_extension_survives_the_wire_and_rejects_truncation),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
