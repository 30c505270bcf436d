/* The fields and variables that one packet's headers give. */
#include "datapath/inspect.h"

enum { ROCE_PORT = 4791, ROCE_OPCODE_CNP = 0x81 };
enum {
	ICMP_TYPE = 0,
	ICMP_CODE = 1,
	ICMP_UNREACHABLE = 3,
	ICMP_FRAGMENTATION_NEEDED = 4,
	ICMPV6_TOO_BIG = 2
};
/* Headers */

static ALWAYS_INLINE uint8_t get_protocol(const struct burst *burst, size_t i)
{
	return burst->ip[i].tags & TAGS_PROTOCOL;
}

/* The type and code of an ICMP or ICMPv6 message, or NULL. */
static const uint8_t *find_icmp(const struct burst *burst, size_t i)
{
	const uint8_t protocol = get_protocol(burst, i);

	return (protocol == IPPROTO_ICMP || protocol == IPPROTO_ICMPV6)
		       ? burst_find_transport_bytes(burst, i, 0, ICMP_CODE + 1)
		       : NULL;
}

static bool is_too_big(const struct burst *burst, size_t i)
{
	const uint8_t *icmp = find_icmp(burst, i);

	if (icmp && get_protocol(burst, i) == IPPROTO_ICMPV6)
		return icmp[ICMP_TYPE] == ICMPV6_TOO_BIG;
	return icmp && icmp[ICMP_TYPE] == ICMP_UNREACHABLE &&
	       icmp[ICMP_CODE] == ICMP_FRAGMENTATION_NEEDED;
}

/* The opcode is the first byte of InfiniBand's base transport header. */
static bool is_cnp(const struct burst *burst, size_t i)
{
	const uint8_t *opcode =
		get_protocol(burst, i) == IPPROTO_UDP && burst->segment[i].payload &&
				burst_get_field(burst, i, FIELD_DST_PORT) == ROCE_PORT
			? burst_find_transport_bytes(burst, i, UDP_HEADER_LEN, 1)
			: NULL;

	return opcode && *opcode == ROCE_OPCODE_CNP;
}

static ALWAYS_INLINE bool has_port(const struct burst *burst, size_t i, uint16_t port)
{
	const uint32_t ports = burst->key[i].ports;

	return (int)((uint16_t)ports == htobe16(port)) | (ports >> 16 == htobe16(port));
}

static ALWAYS_INLINE const uint8_t *find_ethernet(const struct burst *burst, size_t i)
{
	if (UNLIKELY(burst->scalar_mask >> i & 1))
		return burst->skip_mask >> i & 1 ? NULL : burst->packets[i].ethernet;
	return burst->outer_mask >> i & 1 ? burst_get_frame_ip(burst, i) - ETH_HEADER_LEN
					  : burst->data[i];
}

/* As packet_fields.macs, for `end` 0 or 1. The destination comes first in the header. */
static ALWAYS_INLINE uint64_t load_mac(const uint8_t *ethernet, int end)
{
	enum { MAC_LEN = 6 };

	return (be64toh(load_raw64(ethernet + (end ? 0 : MAC_LEN))) >> 16) + 1;
}

static ALWAYS_INLINE const uint8_t *find_outer(const struct burst *burst, size_t i)
{
	if (burst->scalar_mask >> i & 1)
		return burst->packets[i].outer;
	return burst->outer_mask >> i & 1 ? burst->outers[i] : NULL;
}

/* The burst */

static ALWAYS_INLINE uint64_t find_port_rows(const struct burst *burst, uint16_t port)
{
	uint64_t found = 0;

	for (size_t i = 0; i < burst->count; i++)
		found |= (uint64_t)has_port(burst, i, port) << i;
	return found & ~burst->skip_mask;
}

static ALWAYS_INLINE uint64_t pack_origin(uint32_t flags, uint16_t interface)
{
	const uint64_t direction = flags & TRUMPET_EGRESS    ? DIRECTION_EGRESS
				   : flags & TRUMPET_INGRESS ? DIRECTION_INGRESS
							     : 0;

	return (uint64_t)interface << PACKED_INTERFACE | direction << PACKED_DIRECTION;
}

/* Sets `packed_fields` to the interface, direction and DSCP, as far as they are in `fields`. */
static ALWAYS_INLINE void pack_common_fields(struct burst *restrict burst, uint32_t fields)
{
	const uint64_t mask = (fields & FIELD_BIT(INTERFACE) ? pack_origin(0, UINT16_MAX) : 0) |
			      (fields & FIELD_BIT(DIRECTION) ? UINT64_C(3) << PACKED_DIRECTION : 0);
	const uint64_t shared =
		burst->frames
			? 0
			: pack_origin(burst->mbuf_flags, burst->mbuf_flags / TRUMPET_INTERFACE(1)) &
				  mask;
	const size_t count = burst->count;

	for (size_t i = 0; i < count; i++)
		burst->packed_fields[i] = shared;
	for (size_t i = 0; !burst->frames && burst->mbuf_interfaces && mask && i < count; i++)
		burst->packed_fields[i] =
			pack_origin(burst->mbuf_flags, burst->mbuf_interfaces[i]) & mask;
	for (size_t i = 0; burst->frames && mask && i < count; i++) {
		const struct trumpet_frame *frame = &burst->frames[i];

		burst->packed_fields[i] =
			pack_origin(frame->flags,
				    frame->flags & TRUMPET_HAS_INTERFACE ? frame->interface : 0) &
			mask;
	}
	for (size_t i = 0; fields & FIELD_BIT(DSCP) && i < count; i++)
		burst->packed_fields[i] |=
			(uint64_t)((burst->ip_extra[i].traffic_class >> DSCP_SHIFT) + 1)
			<< PACKED_DSCP;
}

/* SIMD parses only TCP and UDP, so an ICMP message is in `scalar_mask`. */
static ALWAYS_INLINE void pack_message_fields(struct burst *burst, uint32_t fields)
{
	FOR_EACH_BIT (i, fields & ICMP_FIELDS ? burst->scalar_mask & ~burst->skip_mask : 0) {
		const uint8_t *icmp = find_icmp(burst, i);

		if (icmp)
			burst->packed_fields[i] |=
				(icmp[ICMP_TYPE] + UINT64_C(1)) << PACKED_ICMP_TYPE |
				(icmp[ICMP_CODE] + UINT64_C(1)) << PACKED_ICMP_CODE;
	}
	FOR_EACH_BIT (i, fields & FIELD_BIT(DNS_RCODE) ? burst->dns_mask : 0)
		burst->packed_fields[i] |= (uint64_t)(inspect_get_rcode(burst, i) + 1)
					   << PACKED_DNS_RCODE;
}

static ALWAYS_INLINE void set_fingerprints(struct burst *restrict burst, uint32_t fields)
{
	const size_t count = burst->count;

	pack_common_fields(burst, fields);
	pack_message_fields(burst, fields);
	for (size_t i = 0; i < count; i++)
		burst->fingerprints[i] = burst->packed_fields[i];
	for (size_t i = 0; fields & MAC_FIELDS && i < count; i++) {
		const uint8_t *ethernet = find_ethernet(burst, i);

		if (LIKELY(ethernet))
			burst->fingerprints[i] +=
				fingerprint_macs(load_mac(ethernet, 0), load_mac(ethernet, 1));
	}
	FOR_EACH_BIT (i, fields & OUTER_FIELDS ? burst->tunnel_mask & ~burst->skip_mask : 0) {
		const uint8_t *outer = find_outer(burst, i);

		if (LIKELY(outer))
			burst->fingerprints[i] +=
				((ip_get_family(outer) + UINT64_C(1)) << PACKED_OUTER_FAMILY) +
				fingerprint_outer_ips(ip_get_source(outer),
						      ip_get_destination(outer));
	}
}

/* A segment with SYN or RST never takes a fast path. */
static ALWAYS_INLINE uint64_t find_slow_packets(const struct burst *burst, uint32_t read_mask)
{
	uint64_t found = read_mask & VARS_DNS ? burst->dns_mask : 0;

	FOR_EACH_BIT (i, read_mask & VAR_BIT(IS_CNP) ? find_port_rows(burst, ROCE_PORT) : 0)
		found |= (uint64_t)is_cnp(burst, i) << i;
	FOR_EACH_BIT (i, read_mask & (VAR_BIT(IS_FRAGMENT) | VAR_BIT(IS_TOO_BIG))
				 ? burst->scalar_mask & ~burst->skip_mask
				 : 0)
		found |= (uint64_t)(burst->packets[i].is_fragment || is_too_big(burst, i)) << i;
	return found;
}

CLONED void inspect_burst(struct trumpet_core *core)
{
	const struct plan *plan = core->plan;

	core->burst.dns_mask =
		plan_reads_dns(plan)
			? inspect_find_dns(core, find_port_rows(&core->burst, DNS_PORT))
			: 0;
	if (plan->class_fields & VARYING_FIELDS)
		set_fingerprints(&core->burst, plan->class_fields);
	core->burst.slow_path_mask |= find_slow_packets(&core->burst, plan->read_mask);
	if (plan->read_mask & VARS_HANDSHAKE)
		inspect_prefetch_handshakes(core);
}

/* One packet */

struct packet_fields inspect_get_fields(const struct trumpet_core *core, size_t index)
{
	const uint32_t mask = core->plan->class_fields;
	const uint8_t *ethernet = mask & MAC_FIELDS ? find_ethernet(&core->burst, index) : NULL;
	const uint8_t *outer = mask & OUTER_FIELDS ? find_outer(&core->burst, index) : NULL;
	struct packet_fields fields = {
		.packed = mask & VARYING_FIELDS ? core->burst.packed_fields[index] : 0};

	for (int end = 0; ethernet && end < 2; end++)
		fields.macs[end] = load_mac(ethernet, end);
	if (outer) {
		fields.outer_ips[0] = ip_get_source(outer);
		fields.outer_ips[1] = ip_get_destination(outer);
		fields.packed |= (ip_get_family(outer) + UINT64_C(1)) << PACKED_OUTER_FAMILY;
	}
	return fields;
}

/* Without a handshake the server has the lower port, or if those are equal the lower address. */
static bool is_from_server(const struct flow *flow, const struct flow_key *key)
{
	if (flow->role != ROLE_UNKNOWN)
		return flow->role == ROLE_SERVER;
	return key->src_port != key->dst_port ? key->src_port < key->dst_port : key->src < key->dst;
}

void core_complete_fields(const struct trumpet_core *core, const struct flow *flow,
			  const struct flow_key *key, struct packet_fields *fields)
{
	fields->packed &= ~(UINT64_C(1) << PACKED_FROM_SERVER);
	if (plan_reads_roles(core->plan))
		fields->packed |= (uint64_t)is_from_server(flow, key) << PACKED_FROM_SERVER;

	const struct attribute_list *attributes = &core->plan->attributes;

	if (attributes->subjects.count)
		inventory_lookup(core->inventory, key, packet_fields_is_from_server(fields),
				 attributes->subjects.items, attributes->subjects.count,
				 core->classes.core_plan->flow_attributes);
}

bool inspect_has_changed(const struct trumpet_core *core, const struct flow *flow, size_t index)
{
	if (core->plan->class_fields & VARYING_FIELDS && !core_has_same_fields(core, flow, index))
		return true;
	return prediction_get_flags(core->burst.prediction[index]) & (TCP_SYN | TCP_RST) &&
	       plan_reads_roles(core->plan) && inspect_find_role(core, flow, index) != flow->role;
}

uint32_t inspect_packet(struct trumpet_core *core, struct flow_class *class, size_t i)
{
	const struct burst *burst = &core->burst;
	const uint32_t read_mask = core->plan->read_mask;
	uint32_t var_mask = 0;

	if (burst->scalar_mask >> i & 1)
		var_mask |= (burst->packets[i].is_fragment ? VAR_BIT(IS_FRAGMENT) : 0) |
			    (is_too_big(burst, i) ? VAR_BIT(IS_TOO_BIG) : 0);
	if (read_mask & VAR_BIT(IS_CNP) && is_cnp(burst, i))
		var_mask |= VAR_BIT(IS_CNP);
	if (read_mask & VARS_DNS && burst->dns_mask >> i & 1)
		var_mask |= inspect_dns(core, class, i);
	if (prediction_get_flags(burst->prediction[i]) & (TCP_SYN | TCP_RST) &&
	    !(burst->duplicate_mask >> i & 1))
		var_mask |= inspect_handshake(core, class, i);
	return var_mask & read_mask;
}
