#include "packet/fields.h"

#include "packet/interfaces.h"

static struct field_value decode_value(uint64_t code)
{
	return (struct field_value){code - 1, IPV4, code != 0};
}

static struct field_value get_role_value(const struct field_source *source, enum field field)
{
	const struct flow_key *key = source->key;
	const bool is_source =
		packet_fields_is_from_server(source->fields) != (field == FIELD_CLIENT_IP);

	if (!key)
		return (struct field_value){0};
	if (field == FIELD_SERVER_PORT)
		return (struct field_value){is_source ? key->src_port : key->dst_port, IPV4, true};
	return (struct field_value){is_source ? key->src : key->dst, key->family, true};
}

static uint32_t get_interface_id(const struct packet_fields *fields)
{
	return packet_fields_unpack(fields, PACKED_INTERFACE, PACKED_ICMP_TYPE);
}

struct field_value field_source_get_value(const struct field_source *source, enum field field)
{
	const struct packet_fields *fields = source->fields;
	uint64_t code;

	if (field < PACKET_FIELDS && source->key)
		return (struct field_value){key_get_field(source->key, field),
					    is_address_field(field) ? source->key->family : IPV4,
					    true};
	if (ATTRIBUTE_FIELDS >> field & 1 && source->attribute_keys) {
		code = source->attribute_keys[field - FIELD_ATTRIBUTE];
		return (struct field_value){code, IPV4, code != 0};
	}
	if (!fields)
		return (struct field_value){0};
	switch (field) {
	case FIELD_CLIENT_IP:
	case FIELD_SERVER_IP:
	case FIELD_SERVER_PORT:
		return get_role_value(source, field);
	case FIELD_OUTER_SRC_IP:
	case FIELD_OUTER_DST_IP:
		code = packet_fields_unpack(fields, PACKED_OUTER_FAMILY, PACKED_FROM_SERVER);
		return (struct field_value){fields->outer_ips[field - FIELD_OUTER_SRC_IP],
					    code == IPV6 + 1 ? IPV6 : IPV4, code != 0};
	case FIELD_SRC_MAC:
	case FIELD_DST_MAC:
		return decode_value(fields->macs[field - FIELD_SRC_MAC]);
	case FIELD_INTERFACE:
		code = interface_get_symbol(get_interface_id(fields));
		return (struct field_value){code, IPV4, code != 0};
	case FIELD_DIRECTION:
		return decode_value(
			packet_fields_unpack(fields, PACKED_DIRECTION, PACKED_DNS_RCODE));
	case FIELD_DSCP:
		return decode_value(packet_fields_unpack(fields, PACKED_DSCP, PACKED_DIRECTION));
	case FIELD_ICMP_TYPE:
		return decode_value(
			packet_fields_unpack(fields, PACKED_ICMP_TYPE, PACKED_ICMP_CODE));
	case FIELD_ICMP_CODE:
		return decode_value(packet_fields_unpack(fields, PACKED_ICMP_CODE, PACKED_DSCP));
	case FIELD_DNS_RCODE:
		return decode_value(
			packet_fields_unpack(fields, PACKED_DNS_RCODE, PACKED_OUTER_FAMILY));
	default:
		return (struct field_value){0};
	}
}

const char *field_source_get_text(const struct field_source *source, enum field field)
{
	if (field == FIELD_HOST)
		return source->host_name;
	return field == FIELD_INTERFACE && source->fields
		       ? interface_get_name(get_interface_id(source->fields))
		       : NULL;
}
