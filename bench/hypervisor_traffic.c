#include "hypervisor_traffic.h"

#include <math.h>
#include <net/ethernet.h>
#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>

#include "app/synthetic/traffic.h"

enum { CONNECTION_COUNT = 20000, PACKET_GAP_NS = 500, IPV6_PERCENT = 30 };
enum { SEGMENT_BYTES = 1428, REQUEST_BYTES = 200, MAX_TRAIN_SEGMENTS = 4, MAX_FRAME_BYTES = 2048 };
enum { TRAINS_PER_RETRANSMISSION = 500, STEPS_PER_DNS_QUERY = 100 };
enum { DNS_PORT = 53, GENEVE_PORT = 6081, VNI = 7 };

enum side { CLIENT, SERVER };
enum phase { SEND_SYN, SEND_SYN_ACK, SEND_REQUEST, SEND_TRAIN, SEND_ACK, SEND_FINS };

struct peer {
	uint32_t address, next_seq;
	uint16_t port;
};

struct connection {
	struct peer peers[2];
	uint32_t remaining_segments;
	enum phase phase;
	bool is_ipv6;
};

struct generator {
	struct hypervisor_traffic_options options;
	FILE *out;
	uint64_t random, packet_count;
	/* Headers are prepended, from the middle. The second half is the payload, all zeros. */
	uint8_t frame[2 * MAX_FRAME_BYTES];
	uint32_t header_bytes, payload_bytes;
};

static uint32_t draw_below(struct generator *generator, uint32_t limit)
{
	return (uint32_t)random_below(&generator->random, limit);
}

/* In (0, 1]. */
static double draw_fraction(struct generator *generator)
{
	return ldexp((double)((random_next(&generator->random) >> 11) + 1), -53);
}

/* Frames */

static void prepend_header(struct generator *generator, const void *header, size_t size)
{
	generator->header_bytes += size;
	memcpy(generator->frame + MAX_FRAME_BYTES - generator->header_bytes, header, size);
}

static uint16_t get_length(const struct generator *generator)
{
	return generator->header_bytes + generator->payload_bytes;
}

static void prepend_udp(struct generator *generator, uint16_t source, uint16_t destination)
{
	const struct udphdr udp = {.source = htons(source),
				   .dest = htons(destination),
				   .len = htons(sizeof(udp) + get_length(generator))};

	prepend_header(generator, &udp, sizeof(udp));
}

/* Each IPv4 /24 becomes a /64. */
static struct in6_addr map_to_ipv6(uint32_t address)
{
	return (struct in6_addr){
		.s6_addr32 = {htonl(0x20010db8), htonl(address >> 8), 0, htonl(address)}};
}

static void prepend_ethernet_and_ip(struct generator *generator, bool is_ipv6, uint32_t source,
				    uint32_t destination, uint8_t protocol)
{
	const struct ether_header ethernet = {
		{2, [5] = 1}, {2, [5] = 2}, htons(is_ipv6 ? ETHERTYPE_IPV6 : ETHERTYPE_IP)};

	if (is_ipv6) {
		const struct ip6_hdr ip = {.ip6_flow = htonl(6 << 28),
					   .ip6_plen = htons(get_length(generator)),
					   .ip6_nxt = protocol,
					   .ip6_hlim = IPDEFTTL,
					   .ip6_src = map_to_ipv6(source),
					   .ip6_dst = map_to_ipv6(destination)};

		prepend_header(generator, &ip, sizeof(ip));
	} else {
		const struct iphdr ip = {.version = 4,
					 .ihl = sizeof(ip) / 4,
					 .tot_len = htons(sizeof(ip) + get_length(generator)),
					 .id = htons((uint16_t)generator->packet_count),
					 .frag_off = htons(IP_DF),
					 .ttl = IPDEFTTL,
					 .protocol = protocol,
					 .saddr = htonl(source),
					 .daddr = htonl(destination)};

		prepend_header(generator, &ip, sizeof(ip));
	}
	prepend_header(generator, &ethernet, sizeof(ethernet));
}

/* Each /24 is behind one tunnel endpoint in 172.16.0.0/16. */
static uint32_t get_tunnel_endpoint(uint32_t address)
{
	return 0xac100000 | (address >> 8 & 0xffff);
}

/* Completes and writes the frame, which has its transport header. */
static void write_frame(struct generator *generator, const struct connection *connection,
			enum side side, uint8_t protocol)
{
	const uint32_t source = connection->peers[side].address;
	const uint32_t destination = connection->peers[!side].address;

	prepend_ethernet_and_ip(generator, connection->is_ipv6, source, destination, protocol);
	if (generator->options.has_geneve) {
		const uint32_t geneve[] = {htonl(ETH_P_TEB), htonl(VNI << 8)};

		prepend_header(generator, geneve, sizeof(geneve));
		prepend_udp(generator, 0xc000 | connection->peers[CLIENT].port, GENEVE_PORT);
		prepend_ethernet_and_ip(generator, false, get_tunnel_endpoint(source),
					get_tunnel_endpoint(destination), IPPROTO_UDP);
	}

	const uint64_t time_ns = TRAFFIC_START_NS + generator->packet_count * PACKET_GAP_NS;
	const uint32_t length = get_length(generator);
	const uint32_t captured =
		generator->options.has_payloads ? length : generator->header_bytes;
	const uint32_t record[] = {time_ns / NS_PER_S, time_ns % NS_PER_S, captured, length};

	if (generator->packet_count++ < generator->options.packet_count) {
		fwrite(record, sizeof(record), 1, generator->out);
		fwrite(generator->frame + MAX_FRAME_BYTES - generator->header_bytes, captured, 1,
		       generator->out);
	}
	generator->header_bytes = 0;
}

static void send_segment(struct generator *generator, struct connection *connection, enum side side,
			 uint8_t flags, uint32_t payload_bytes)
{
	/* The MSS, a window scale of 7 and SACK; or timestamps, which count milliseconds. */
	const uint32_t syn_options[] = {htonl(0x020405a0), htonl(0x01030307), htonl(0x01010402)};
	const uint32_t tick = htonl(generator->packet_count * PACKET_GAP_NS / NS_PER_MS);
	const uint32_t timestamps[] = {htonl(TCPOPT_TSTAMP_HDR), tick, tick};
	struct peer *sender = &connection->peers[side];
	const struct peer *receiver = &connection->peers[!side];
	const struct tcphdr tcp = {.th_sport = htons(sender->port),
				   .th_dport = htons(receiver->port),
				   .th_seq = htonl(sender->next_seq),
				   .th_ack = flags & TH_ACK ? htonl(receiver->next_seq) : 0,
				   .th_off = (sizeof(tcp) + sizeof(timestamps)) / 4,
				   .th_flags = flags,
				   .th_win = htons(500 + draw_below(generator, 4))};

	generator->payload_bytes = payload_bytes;
	prepend_header(generator, flags & TH_SYN ? syn_options : timestamps, sizeof(timestamps));
	prepend_header(generator, &tcp, sizeof(tcp));
	write_frame(generator, connection, side, IPPROTO_TCP);
	sender->next_seq += payload_bytes + (flags & (TH_SYN | TH_FIN) ? 1 : 0);
}

/* Connections */

static struct peer draw_peer(struct generator *generator, bool is_guest, uint16_t port)
{
	const uint32_t subnet =
		is_guest ? draw_below(generator, 4) : (64 << 8) + draw_below(generator, 128);
	const uint32_t host = 1 + draw_below(generator, is_guest ? 16 : 64);

	return (struct peer){10 << 24 | subnet << 8 | host,
			     (uint32_t)random_next(&generator->random), port};
}

static struct connection draw_connection(struct generator *generator)
{
	static const uint16_t services[] = {80, 443, 443, 443, 5432, 6379, 8080, 9092};
	const double min_segments = 20, max_segments = 1e6, pareto_shape = 1.1;
	const bool is_outbound = draw_below(generator, 2);
	struct connection connection = {.is_ipv6 = draw_below(generator, 100) < IPV6_PERCENT};

	connection.peers[CLIENT] =
		draw_peer(generator, is_outbound, 32768 + draw_below(generator, 28232));
	connection.peers[SERVER] = draw_peer(generator, !is_outbound,
					     services[draw_below(generator, ARRAY_SIZE(services))]);
	connection.remaining_segments = (uint32_t)fmin(
		min_segments * pow(draw_fraction(generator), -1 / pareto_shape), max_segments);
	return connection;
}

static void send_train(struct generator *generator, struct connection *connection)
{
	const uint32_t count = min_u64(1 + draw_below(generator, MAX_TRAIN_SEGMENTS),
				       connection->remaining_segments);

	for (uint32_t i = 0; i < count; i++)
		send_segment(generator, connection, SERVER, TH_ACK, SEGMENT_BYTES);
	connection->remaining_segments -= count;
	if (!draw_below(generator, TRAINS_PER_RETRANSMISSION)) {
		connection->peers[SERVER].next_seq -= SEGMENT_BYTES;
		send_segment(generator, connection, SERVER, TH_ACK, SEGMENT_BYTES);
	}
}

static void run_next_phase(struct generator *generator, struct connection *connection)
{
	switch (connection->phase++) {
	case SEND_SYN:
		send_segment(generator, connection, CLIENT, TH_SYN, 0);
		break;
	case SEND_SYN_ACK:
		send_segment(generator, connection, SERVER, TH_SYN | TH_ACK, 0);
		break;
	case SEND_REQUEST:
		send_segment(generator, connection, CLIENT, TH_ACK, REQUEST_BYTES);
		break;
	case SEND_TRAIN:
		send_train(generator, connection);
		break;
	case SEND_ACK:
		send_segment(generator, connection, CLIENT, TH_ACK, 0);
		if (connection->remaining_segments)
			connection->phase = SEND_TRAIN;
		break;
	case SEND_FINS:
		send_segment(generator, connection, CLIENT, TH_FIN | TH_ACK, 0);
		send_segment(generator, connection, SERVER, TH_FIN | TH_ACK, 0);
		*connection = draw_connection(generator);
	}
}

static void send_dns_exchange(struct generator *generator)
{
	struct connection flow = draw_connection(generator);

	flow.peers[SERVER].port = DNS_PORT;
	for (enum side side = CLIENT; side <= SERVER; side++) {
		generator->payload_bytes = side == CLIENT ? 40 : 120;
		prepend_udp(generator, flow.peers[side].port, flow.peers[!side].port);
		write_frame(generator, &flow, side, IPPROTO_UDP);
	}
}

void hypervisor_traffic_write(const struct hypervisor_traffic_options *options, FILE *out)
{
	/* Nanosecond timestamps, version 2.4 and Ethernet. */
	const struct {
		uint32_t magic;
		uint16_t version[2];
		uint32_t reserved[2], snap_length, link_type;
	} file_header = {0xa1b23c4d, {2, 4}, .snap_length = MAX_FRAME_BYTES, .link_type = 1};
	static struct connection connections[CONNECTION_COUNT];
	struct generator generator = {*options, out, .random = options->seed};

	fwrite(&file_header, sizeof(file_header), 1, out);
	for (size_t i = 0; i < CONNECTION_COUNT; i++)
		connections[i] = draw_connection(&generator);
	while (generator.packet_count < options->packet_count) {
		/* The busiest 1% of the connections take 10% of the steps. */
		const double rank = pow(1 - draw_fraction(&generator), 2);

		if (draw_below(&generator, STEPS_PER_DNS_QUERY))
			run_next_phase(&generator, &connections[(size_t)(rank * CONNECTION_COUNT)]);
		else
			send_dns_exchange(&generator);
	}
}
