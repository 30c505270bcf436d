#include "protocol/packet_vector.h"

enum { FORMAT_VERSION = 1, MAX_VNI = (1 << 24) - 1 };

static void store_address(uint8_t out[16], u128 address, enum family family)
{
	const u128 aligned = family == IPV4 ? address << 96 : address;
	const uint64_t halves[] = {htobe64((uint64_t)(aligned >> 64)), htobe64((uint64_t)aligned)};

	memcpy(out, halves, sizeof(halves));
}

struct trumpet_flow flow_from_key(const struct flow_key *key)
{
	struct trumpet_flow flow = {.vni = key->vni,
				    .src_port = key->src_port,
				    .dst_port = key->dst_port,
				    .vlan = key->vlan,
				    .protocol = key->protocol,
				    .ip_version = key->family == IPV4 ? 4 : 6};

	store_address(flow.src_ip, key->src, key->family);
	store_address(flow.dst_ip, key->dst, key->family);
	return flow;
}

struct flow_key flow_to_key(const struct trumpet_flow *flow)
{
	const bool is_ipv4 = flow->ip_version == 4;

	return (struct flow_key){
		.src = is_ipv4 ? load_be32(flow->src_ip) : load_be128(flow->src_ip),
		.dst = is_ipv4 ? load_be32(flow->dst_ip) : load_be128(flow->dst_ip),
		.src_port = flow->src_port,
		.dst_port = flow->dst_port,
		.vlan = flow->vlan,
		.protocol = flow->protocol,
		.family = is_ipv4 ? IPV4 : IPV6,
		.vni = flow->vni,
	};
}

uint8_t *vector_store_header(uint8_t *out, const struct trumpet_flow *flow, size_t packet_count)
{
	const struct flow_key key = flow_to_key(flow);
	const u128 addresses[] = {key.src, key.dst};
	const uint64_t numbers[] = {key.src_port, key.dst_port, key.protocol,
				    key.vlan,	  key.vni,	packet_count};

	*out++ = FORMAT_VERSION;
	for (size_t i = 0; i < ARRAY_SIZE(addresses); i++) {
		*out++ = key.family;
		if (key.family == IPV6)
			out = vector_store_varint(out, (uint64_t)(addresses[i] >> 64));
		out = vector_store_varint(out, (uint64_t)addresses[i]);
	}
	for (size_t i = 0; i < ARRAY_SIZE(numbers); i++)
		out = vector_store_varint(out, numbers[i]);
	return out;
}

/* Decoding */

static NOINLINE uint64_t read_last_varint(struct wire_reader *in)
{
	return wire_get_varint(in);
}

/* As wire_get_varint, with one bounds check. `next` stands for in->next, in a register. */
static ALWAYS_INLINE uint64_t read_varint(struct wire_reader *in, const uint8_t **next)
{
	const uint8_t *bytes = *next;
	uint64_t value = 0;

	if (LIKELY(in->end - bytes >= MAX_VARINT_BYTES)) {
#pragma GCC unroll 10
		for (unsigned i = 0; i < MAX_VARINT_BYTES; i++) {
			value |= (uint64_t)(bytes[i] & 0x7f) << 7 * i;
			if (bytes[i] < 0x80) {
				*next = bytes + i + 1;
				return value;
			}
		}
	}
	in->next = bytes;
	value = read_last_varint(in);
	*next = in->next;
	return value;
}

static uint64_t read_bounded(struct wire_reader *in, uint64_t max)
{
	const uint8_t *next = in->next;
	const uint64_t value = read_varint(in, &next);

	in->next = next;
	if (LIKELY(value <= max))
		return value;
	wire_fail(in);
	return 0;
}

/* Returns the address's family. */
static enum family read_address(struct wire_reader *in, uint8_t out[16])
{
	const enum family family = wire_get_bounded(in, IPV6);
	const u128 high = family == IPV6 ? read_bounded(in, UINT64_MAX) : 0;

	store_address(out, high << 64 | read_bounded(in, family == IPV6 ? UINT64_MAX : UINT32_MAX),
		      family);
	return family;
}

size_t vector_read_header(struct wire_reader *in, struct trumpet_flow *flow)
{
	if (wire_get_varint(in) != FORMAT_VERSION)
		wire_fail(in);

	const enum family family = read_address(in, flow->src_ip);

	if (read_address(in, flow->dst_ip) != family)
		wire_fail(in);
	flow->ip_version = family == IPV4 ? 4 : 6;
	flow->src_port = read_bounded(in, UINT16_MAX);
	flow->dst_port = read_bounded(in, UINT16_MAX);
	flow->protocol = wire_get_bounded(in, UINT8_MAX);
	flow->vlan = wire_get_bounded(in, VLAN_ID_MASK);
	flow->vni = wire_get_bounded(in, MAX_VNI);

	/* No packet is shorter than two bytes, which bounds the caller's allocation. */
	const size_t count = wire_get_bounded(in, wire_remaining(in) / 2);

	if (!count)
		wire_fail(in);
	return count;
}

CLONED void vector_read_packets(struct wire_reader *restrict in,
				struct trumpet_packet *restrict packets, size_t count)
{
	uint32_t features[FEATURE_COUNT] = {0};
	const uint8_t *next = in->next;
	uint64_t time_ns = 0, invalid_bits = 0;

	for (size_t i = 0; i < count; i++) {
		const uint64_t mask = read_varint(in, &next);
		const uint64_t delta_ns = read_varint(in, &next);

		time_ns += delta_ns;
		invalid_bits |= mask >> FEATURE_COUNT | (delta_ns | time_ns) >> 63;
		/* Unrolled, so that the features stay in registers. */
#pragma GCC unroll 10
		for (int feature = 0; feature < FEATURE_COUNT; feature++) {
			if (feature == FEATURE_TCP_FLAGS && !(mask >> feature))
				break;
			if (!(mask >> feature & 1))
				continue;

			const uint64_t delta = read_varint(in, &next);

			invalid_bits |= delta >> 32;
			features[feature] += (uint32_t)(delta >> 1 ^ -(delta & 1));
		}

		const uint32_t payload = features[FEATURE_VOLUME] - features[FEATURE_HEADERS];

		invalid_bits |= payload > features[FEATURE_VOLUME];
		packets[i] = (struct trumpet_packet){
			.time_ns = time_ns,
			.volume = features[FEATURE_VOLUME],
			.payload = payload,
			.seq = features[FEATURE_SEQ],
			.ack = features[FEATURE_ACK],
			.window = (uint16_t)features[FEATURE_WINDOW],
			.ip_id = (uint16_t)features[FEATURE_IP_ID],
			.ttl = (uint8_t)features[FEATURE_TTL],
			.traffic_class = (uint8_t)features[FEATURE_TRAFFIC_CLASS],
			.tcp_flags = (uint8_t)features[FEATURE_TCP_FLAGS],
			.has_tcp = features[FEATURE_HAS_TCP],
		};
		features[FEATURE_SEQ] += features[FEATURE_HAS_TCP] ? payload : 0;
		features[FEATURE_IP_ID] += features[FEATURE_IP_ID] != 0;
	}
	in->next = next;
	if (invalid_bits)
		wire_fail(in);
}
