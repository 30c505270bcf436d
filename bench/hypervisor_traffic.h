/*
 * Seeded traffic of a busy hypervisor, at 2 Mpps.
 *
 * 64 guests in 10.0.0.0/22 hold 20,000 TCP connections with 8,192 peers in 10.64.0.0/17; 30% use
 * IPv6. A connection has a handshake, a request, a response of Pareto-distributed size in trains of
 * up to four segments, ACKs, timestamp options, rare retransmissions, and FINs. A few connections
 * are far busier than the rest. DNS exchanges are mixed in. Checksums are 0.
 */
#pragma once

#include <stdint.h>
#include <stdio.h>

struct hypervisor_traffic_options {
	uint64_t seed, packet_count;
	bool has_geneve;
	bool has_payloads; /* else each record ends after its headers */
};

/* Writes a pcap file. The caller checks `out` for errors. Only one thread may be in it. */
void hypervisor_traffic_write(const struct hypervisor_traffic_options *options, FILE *out);
