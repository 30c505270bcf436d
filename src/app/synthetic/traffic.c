#include "app/synthetic/traffic.h"

#include <math.h>
#include <stdlib.h>

#include "packet/packet.h"

enum {
	SOURCE_NETWORK = 0x0a050000,
	DESTINATION_NETWORK = 0x0a040000,
	SERVICE_PORT = 2500,
	MIN_PORT = 1024
};
enum { HANDSHAKE_PACKETS = 2, SEGMENTS_PER_ACK = 2 };

struct traffic_slot {
	uint32_t generation; /* of the flow in this slot */
	uint32_t sent_count; /* its packets, without retransmissions */
};

struct traffic {
	struct traffic_options options;
	uint64_t random, salt;
	double zipf_span;
	struct traffic_slot slots[];
};

struct traffic *traffic_open(const struct traffic_options *options)
{
	struct traffic *traffic =
		calloc(1, sizeof(*traffic) + options->flow_count * sizeof(struct traffic_slot));

	if (traffic) {
		traffic->options = *options;
		traffic->random = options->seed;
		traffic->salt = random_next(&traffic->random);
		traffic->zipf_span = pow(options->flow_count + 1.0, 1 - options->zipf) - 1;
	}
	return traffic;
}

static double draw_fraction(struct traffic *traffic)
{
	return (double)(random_next(&traffic->random) >> 11) * 0x1p-53;
}

/* Approximates Zipf's law by the continuous power law, whose inverse CDF has a closed form. */
static uint32_t draw_slot(struct traffic *traffic)
{
	const struct traffic_options *options = &traffic->options;

	if (options->zipf == 0)
		return (uint32_t)random_below(&traffic->random, options->flow_count);

	const double rank =
		pow(1 + draw_fraction(traffic) * traffic->zipf_span, 1 / (1 - options->zipf));

	return (uint32_t)min_u64((uint64_t)rank, options->flow_count) - 1;
}

static struct flow_key generate_key(const struct traffic_options *options, uint64_t random)
{
	const u128 network = options->ipv6 ? (u128)0x20010db8 << 96 : 0;
	const uint64_t bits = random_next(&random);
	struct flow_key key = {
		.src = network | SOURCE_NETWORK | (uint16_t)bits,
		.dst = network | DESTINATION_NETWORK | (uint16_t)(bits >> 16),
		.src_port = MIN_PORT + (bits >> 32) % (65536 - MIN_PORT),
		.dst_port = SERVICE_PORT,
		.vlan = options->vlan,
		.protocol = IPPROTO_TCP,
		.family = options->ipv6 ? IPV6 : IPV4,
		.vni = options->vni,
	};

	if (options->edit_key)
		options->edit_key(&key, &random, options->user);
	return key;
}

static struct tcp_fields make_data_segment(uint32_t number)
{
	return (struct tcp_fields){1 + number * FRAME_PAYLOAD, 1, TCP_ACK, .has_payload = true};
}

/* Packet `number` of a bidirectional connection. Both initial sequence numbers are 0. */
static struct tcp_fields make_connection_segment(uint32_t number, bool *is_reply)
{
	const uint32_t round = (number - HANDSHAKE_PACKETS) / (SEGMENTS_PER_ACK + 1);
	const uint32_t step = (number - HANDSHAKE_PACKETS) % (SEGMENTS_PER_ACK + 1);
	const struct tcp_fields next = make_data_segment(round * SEGMENTS_PER_ACK + step);

	*is_reply = number < HANDSHAKE_PACKETS ? number : step == SEGMENTS_PER_ACK;
	if (number < HANDSHAKE_PACKETS)
		return (struct tcp_fields){.ack = number,
					   .flags = TCP_SYN | (*is_reply ? TCP_ACK : 0)};
	return *is_reply ? (struct tcp_fields){.seq = 1, .ack = next.seq, .flags = TCP_ACK} : next;
}

uint16_t traffic_next(struct traffic *traffic, uint8_t frame[FRAME_CAPACITY])
{
	const struct traffic_options *options = &traffic->options;

	if (options->flood_ratio > 0 && draw_fraction(traffic) < options->flood_ratio) {
		const struct flow_key key = generate_key(options, random_next(&traffic->random));

		return frame_write(frame, &key, (struct tcp_fields){.flags = TCP_SYN},
				   options->encap);
	}

	const uint32_t index = draw_slot(traffic);
	struct traffic_slot *slot = &traffic->slots[index];

	if (options->packets_per_flow && slot->sent_count == options->packets_per_flow)
		*slot = (struct traffic_slot){.generation = slot->generation + 1};

	struct flow_key key =
		generate_key(options, traffic->salt + ((uint64_t)slot->generation << 32 | index));
	const bool is_resent = options->loss_ratio > 0 && slot->sent_count &&
			       draw_fraction(traffic) < options->loss_ratio;
	const uint32_t number = is_resent ? slot->sent_count - 1 : slot->sent_count++;
	bool is_reply = false;
	const struct tcp_fields segment = options->acks ? make_connection_segment(number, &is_reply)
							: make_data_segment(number);

	if (is_reply)
		key = key_reversed(&key);

	const uint16_t length = frame_write(frame, &key, segment, options->encap);

	if (options->edit_frame)
		options->edit_frame(frame);
	return length;
}
