/* Reads the headers of the two common tunnels, for the scalar and the SIMD parser. Stateless. */
#pragma once

#include "packet/parse.h"

struct tunnel_header {
	uint32_t size;
	uint32_t vni;
	uint16_t type; /* the payload's EtherType, or 0 if it cannot be decapsulated */
};

/* Both headers have a VNI in the high 24 bits of their second word. */
enum { TUNNEL_FIXED_LEN = 8, TUNNEL_VNI = 4 };

/* RFC 7348. With `is_gpe`, a flag says that the header names what follows. */
static ALWAYS_INLINE struct tunnel_header read_vxlan(struct frame_span span, bool is_gpe)
{
	enum { FLAGS = 0, HAS_VNI = 0x08, HAS_NEXT = 0x04, NEXT_PROTOCOL = 3 };

	if (span.captured < TUNNEL_FIXED_LEN || !(span.data[FLAGS] & HAS_VNI))
		return (struct tunnel_header){0};
	return (struct tunnel_header){TUNNEL_FIXED_LEN, load_be32(span.data + TUNNEL_VNI) >> 8,
				      is_gpe && span.data[FLAGS] & HAS_NEXT
					      ? get_next_protocol_type(span.data[NEXT_PROTOCOL])
					      : ETHERTYPE_ETHERNET};
}

/* RFC 8926 */
static ALWAYS_INLINE struct tunnel_header read_geneve(struct frame_span span)
{
	enum { VERSION_AND_OPTION_WORDS = 0, VERSION_MASK = 0xc0, PROTOCOL_TYPE = 2 };

	if (span.captured < TUNNEL_FIXED_LEN || span.data[VERSION_AND_OPTION_WORDS] & VERSION_MASK)
		return (struct tunnel_header){0};
	return (struct tunnel_header){TUNNEL_FIXED_LEN + span.data[VERSION_AND_OPTION_WORDS] * 4,
				      load_be32(span.data + TUNNEL_VNI) >> 8,
				      load_be16(span.data + PROTOCOL_TYPE)};
}

/* `type` is a trumpet_tunnel, or 0. The result's type is 0 unless it is VXLAN or Geneve. */
static ALWAYS_INLINE struct tunnel_header read_common_tunnel(uint8_t type, struct frame_span span)
{
	if (type == TRUMPET_TUNNEL_GENEVE)
		return read_geneve(span);
	if (type == TRUMPET_TUNNEL_VXLAN || type == TRUMPET_TUNNEL_VXLAN_GPE)
		return read_vxlan(span, type == TRUMPET_TUNNEL_VXLAN_GPE);
	return (struct tunnel_header){0};
}
