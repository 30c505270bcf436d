/* The cost of each extended field and inspected variable, against count() with as many groups. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "app/synthetic/benchmark.h"
#include "packet/parse.h"
#include "util/buffer.h"

enum { ROUND_COUNT = 5, HOST_COUNT = 64, DNS_PORT = 53, ROCE_PORT = 4791 };

struct field_case {
	const char *clauses, *baseline; /* each follows "event e show " */
	bool is_tunnelled;
};

#define KEY(field, baseline, ...) {"count() per " field, "count() per " baseline, __VA_ARGS__}
#define ONE_GROUP(clauses, ...) {clauses, "count()", __VA_ARGS__}

#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
static const struct field_case cases[] = {
	KEY("srcMAC", "srcIP"),
	KEY("dstMAC", "dstIP"),
	KEY("dscp", "srcIP"),
	KEY("clientIP, serverIP", "srcIP, dstIP"),
	KEY("serverIP", "dstIP"),
	KEY("serverPort", "protocol"),
	KEY("icmpType, icmpCode", "protocol"),
	KEY("dnsRcode", "protocol"),
	KEY("outerSrcIP", "vni", true),
	KEY("interface, direction", "vlan"),
	ONE_GROUP("count() where srcMAC != ff:ff:ff:ff:ff:ff"),
	ONE_GROUP("count() where serverPort > 0"),
	ONE_GROUP("count() where host = \"*\""),
	ONE_GROUP("count(dnsRcode = NXDOMAIN)"),
	ONE_GROUP("count(is_refused)"),
	ONE_GROUP("count(is_unanswered)"),
	ONE_GROUP("max(handshake_time)"),
	ONE_GROUP("count(is_dns_query)"),
	ONE_GROUP("max(dns_latency)"),
	ONE_GROUP("count(is_fragment)"),
	ONE_GROUP("count(is_too_big)"),
	ONE_GROUP("count(is_cnp)"),
};

/* 64 clients and 64 servers. Of the flows, 2% are DNS, 2% are RoCE and 1% are ICMP. */
static void edit_key(struct flow_key *key, uint64_t *random, const void *)
{
	const uint64_t percentile = random_below(random, 100);

	key->src = (key->src & ~(u128)UINT16_MAX) | key->src % HOST_COUNT;
	key->dst = (key->dst & ~(u128)UINT16_MAX) | key->dst % HOST_COUNT;
	if (percentile >= 5)
		return;
	key->protocol = percentile == 4 ? IPPROTO_ICMP : IPPROTO_UDP;
	key->dst_port = percentile < 2 ? DNS_PORT : ROCE_PORT;
}

/* Derives the MACs and DSCP from the addresses, and gives datagrams a header to read. */
static void edit_frame(uint8_t *frame)
{
	enum { MAC_LEN = 6, DNS_HEADER_LEN = 12, TOO_BIG = 0x0304 };
	uint8_t *ip = frame + ETH_HEADER_LEN, *transport = ip + IPV4_HEADER_LEN;
	uint8_t *payload = transport + UDP_HEADER_LEN;
	const bool is_response = load_be16(transport) == DNS_PORT;
	const uint16_t port = load_be16(transport + UDP_DESTINATION_PORT);

	memcpy(frame + 2, ip + IPV4_ADDRESSES + sizeof(uint32_t), sizeof(uint32_t));
	memcpy(frame + MAC_LEN + 2, ip + IPV4_ADDRESSES, sizeof(uint32_t));
	ip[IPV4_TRAFFIC_CLASS] = ip[IPV4_ADDRESSES + 3] << DSCP_SHIFT;
	if (ip[IPV4_PROTOCOL] == IPPROTO_ICMP)
		memcpy(transport, &(uint16_t){htobe16(TOO_BIG)}, sizeof(uint16_t));
	if (ip[IPV4_PROTOCOL] != IPPROTO_UDP ||
	    !(is_response || port == DNS_PORT || port == ROCE_PORT))
		return;
	ip[IPV4_LENGTH + 1] = IPV4_HEADER_LEN + UDP_HEADER_LEN + DNS_HEADER_LEN;
	memcpy(payload, (uint8_t[]){0x81, 0, is_response ? 0x81 : 0x01, is_response ? 0x83 : 0}, 4);
}

static double measure_ns_per_packet(const char *clauses, struct traffic_options traffic)
{
	const struct benchmark benchmark = {traffic, LINE_RATE_PPS / 2, 20 * NS_PER_MS,
					    60 * NS_PER_MS};
	struct benchmark_result result = {0};
	struct trumpet_error error;
	struct trumpet *monitor;
	SCOPED_BUFFER events = {0};

	buffer_printf(&events, "event e show %s every 20ms", clauses);
	if (trumpet_open(&(struct trumpet_options){sizeof(struct trumpet_options),
						   buffer_cstr(&events), .core_memory = 64 << 20},
			 &monitor, &error) ||
	    benchmark_run(monitor, &benchmark, &result, &error)) {
		fprintf(stderr, "%s: %s\n", clauses, error.message);
		exit(EXIT_FAILURE);
	}
	trumpet_close(monitor);
	return (double)(result.core_ns + result.control_ns) / (double)result.packets;
}

/* The optional argument selects the cases that contain it. */
int main(int argc, char **argv)
{
	printf("1,000 connections of 200 packets, with ACKs; ns a packet, on all threads\n");
	printf("%-44s %6s  %-26s %6s %6s\n", "event", "ns", "baseline", "ns", "ratio");
	for (const struct field_case *spec = cases; spec < cases + ARRAY_SIZE(cases); spec++) {
		const struct traffic_options traffic = {
			.flow_count = 1000,
			.packets_per_flow = 200,
			.acks = true,
			.vni = spec->is_tunnelled,
			.edit_key = edit_key,
			.edit_frame = spec->is_tunnelled ? NULL : edit_frame};
		double best_ns = INFINITY, baseline_ns = INFINITY;

		if (argc > 1 && !strstr(spec->clauses, argv[1]))
			continue;
		/* Other load only adds time, so keep the minimum of interleaved rounds. */
		for (int round = 0; round < ROUND_COUNT; round++) {
			baseline_ns =
				fmin(baseline_ns, measure_ns_per_packet(spec->baseline, traffic));
			best_ns = fmin(best_ns, measure_ns_per_packet(spec->clauses, traffic));
		}
		printf("%-44s %6.1f  %-26s %6.1f %6.2f\n", spec->clauses, best_ns, spec->baseline,
		       baseline_ns, best_ns / baseline_ns);
		fflush(stdout);
	}
	return EXIT_SUCCESS;
}
