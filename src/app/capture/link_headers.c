/* The layouts are those of https://www.tcpdump.org/linktypes.html. */
#include "app/capture/link_headers.h"

#include "app/capture/reader.h"

enum {
	LINKTYPE_NULL = 0,
	LINKTYPE_ETHERNET = 1,
	LINKTYPE_PPP = 9,
	DLT_RAW_LINUX = 12, /* old files hold these two in place of LINKTYPE_RAW */
	DLT_RAW_OPENBSD = 14,
	LINKTYPE_PPP_HDLC = 50,
	LINKTYPE_RAW = 101,
	LINKTYPE_C_HDLC = 104,
	LINKTYPE_IEEE802_11 = 105,
	LINKTYPE_LOOP = 108,
	LINKTYPE_LINUX_SLL = 113,
	LINKTYPE_USER2 = 149, /* which macOS uses for PKTAP */
	LINKTYPE_PPI = 192,
	LINKTYPE_IPV4 = 228,
	LINKTYPE_IPV6 = 229,
	LINKTYPE_NFLOG = 239,
	LINKTYPE_IPOIB = 242,
	LINKTYPE_PKTAP = 258,
	LINKTYPE_LINUX_SLL2 = 276,
};

/* A frame, while its headers are read. */
struct link_record {
	struct trumpet_frame *frame;
	struct link_type *type;
	struct observation_point *point;
	struct interface_names *names;
	const uint8_t *data;
	uint32_t captured;
};

enum trumpet_link link_type_get_link(uint16_t number)
{
	switch (number) {
	case LINKTYPE_ETHERNET:
		return TRUMPET_LINK_ETHERNET;
	case LINKTYPE_NULL:
	case LINKTYPE_LOOP:
		return TRUMPET_LINK_LOOPBACK;
	case LINKTYPE_PPP:
	case LINKTYPE_PPP_HDLC:
	case LINKTYPE_C_HDLC:
		return TRUMPET_LINK_PPP;
	case DLT_RAW_LINUX:
	case DLT_RAW_OPENBSD:
	case LINKTYPE_RAW:
	case LINKTYPE_IPV4:
	case LINKTYPE_IPV6:
		return TRUMPET_LINK_RAW;
	case LINKTYPE_LINUX_SLL:
		return TRUMPET_LINK_SLL;
	case LINKTYPE_LINUX_SLL2:
		return TRUMPET_LINK_SLL2;
	default:
		return TRUMPET_LINK_OTHER;
	}
}

static uint16_t load_le16(const uint8_t *bytes)
{
	return le16toh(load_raw16(bytes));
}

static uint32_t load_le32(const uint8_t *bytes)
{
	return le32toh(load_raw32(bytes));
}

/* Strips `size` bytes. A frame that ends within them is left empty, and counts as truncated. */
static void remove_header(struct link_record record, uint32_t size, uint32_t inner_type)
{
	struct trumpet_frame *frame = record.frame;
	const uint32_t removed = min_u64(size, frame->captured);

	frame->data = (const uint8_t *)frame->data + removed;
	frame->captured -= removed;
	frame->length -= min_u64(size, frame->length);
	record.type->number = (uint16_t)min_u64(inner_type, UINT16_MAX);
	frame->link = link_type_get_link(record.type->number);
}

static void empty_frame(struct link_record record)
{
	remove_header(record, record.captured, LINKTYPE_RAW);
}

/* Mixes `interface` into the point, which already has the file's own interface number. */
static void set_point(struct link_record record, uint32_t interface,
		      enum packet_direction direction)
{
	record.point->interface = record.point->interface * UINT32_C(0x9e3779b1) + interface;
	record.point->direction = direction ?: record.point->direction;
	frame_set_direction(record.frame, direction);
}

static void set_interface(struct link_record record, uint16_t id)
{
	record.frame->interface = id;
	record.frame->flags |= TRUMPET_HAS_INTERFACE;
}

static enum packet_direction get_cooked_direction(uint16_t packet_type)
{
	enum { PACKET_OUTGOING = 4 };

	return packet_type == PACKET_OUTGOING ? DIRECTION_EGRESS : DIRECTION_INGRESS;
}

/* SLL has no ifindex. Only the packet type and the hardware type distinguish interfaces. */
static void read_sll(struct link_record record)
{
	if (record.captured < 4)
		return;
	set_point(record, load_be16(record.data + 2) << 8 | record.data[1],
		  get_cooked_direction(load_be16(record.data)));
	record.point->is_shared = true;
}

static void read_sll2(struct link_record record)
{
	enum { INTERFACE = 4, PACKET_TYPE = 10 };

	if (record.captured <= PACKET_TYPE)
		return;

	const uint32_t ifindex = load_be32(record.data + INTERFACE);

	set_point(record, ifindex, get_cooked_direction(record.data[PACKET_TYPE]));
	set_interface(record, interface_names_get_index_id(record.names, ifindex));
}

/* Netlink attributes, in the writer's byte order. */
static void read_nflog(struct link_record record)
{
	enum {
		HEADER_SIZE = 4,
		PACKET_HEADER = 1,
		INPUT_DEVICE = 4,
		OUTPUT_DEVICE = 5,
		PAYLOAD = 9
	};
	enum { HOOK_OFFSET = 2, FORWARD_HOOK = 2 };
	uint32_t hook = 0, device = 0;

	for (uint32_t offset = HEADER_SIZE; offset + HEADER_SIZE <= record.captured;) {
		const uint8_t *value = record.data + offset + HEADER_SIZE;
		const uint32_t size = load_file16(record.data + offset, record.type->is_swapped);
		const uint16_t attribute =
			load_file16(record.data + offset + 2, record.type->is_swapped);

		if (attribute == PAYLOAD) {
			set_point(record, device,
				  hook < FORWARD_HOOK ? DIRECTION_INGRESS : DIRECTION_EGRESS);
			set_interface(record, interface_names_get_index_id(record.names, device));
			return remove_header(record, offset + HEADER_SIZE, LINKTYPE_RAW);
		}
		if (size < HEADER_SIZE || size > record.captured - offset)
			break;
		if (attribute == PACKET_HEADER && size > HEADER_SIZE + HOOK_OFFSET)
			hook = value[HOOK_OFFSET];
		if ((attribute == INPUT_DEVICE || attribute == OUTPUT_DEVICE) &&
		    size >= HEADER_SIZE + sizeof(device))
			device = load_be32(value);
		offset += (size + 3) / 4 * 4;
	}
	empty_frame(record);
}

static void read_pktap(struct link_record record)
{
	enum { INNER_TYPE = 8, NAME = 12, FLAGS = 36, MIN_SIZE = 108, MAX_SIZE = 1024 };
	enum { FLAG_INGRESS = 1, FLAG_EGRESS = 2 };
	const uint32_t size = record.captured < FLAGS + 4 ? 0 : load_le32(record.data);
	uint32_t name_hash = 0;

	if (size < MIN_SIZE || size > MAX_SIZE) {
		if (record.type->number == LINKTYPE_PKTAP)
			empty_frame(record);
		return;
	}
	for (size_t i = NAME; i < FLAGS && record.data[i]; i++)
		name_hash = name_hash * 131 + record.data[i];
	set_point(record, name_hash,
		  record.data[FLAGS] & FLAG_INGRESS  ? DIRECTION_INGRESS
		  : record.data[FLAGS] & FLAG_EGRESS ? DIRECTION_EGRESS
						     : DIRECTION_UNKNOWN);
	set_interface(record,
		      interface_names_get_id(record.names, record.data + NAME, FLAGS - NAME));
	remove_header(record, size, load_le32(record.data + INNER_TYPE));
}

/* Unwraps an unencrypted LLC/SNAP data frame. Other frames keep their unsupported link type. */
static void read_wifi(struct link_record record)
{
	enum { HEADER_SIZE = 24, TYPE_MASK = 0x4f, DATA = 0x08, QOS = 0x80, SNAP_SIZE = 8 };
	enum { FOUR_ADDRESSES = 0x03, PROTECTED = 0x40, HAS_HT_CONTROL = 0x80 };
	const uint8_t *data = record.frame->data;

	if (record.frame->captured < HEADER_SIZE || (data[0] & TYPE_MASK) != DATA ||
	    data[1] & PROTECTED)
		return;

	const uint32_t size = HEADER_SIZE + ((data[1] & FOUR_ADDRESSES) == FOUR_ADDRESSES ? 6 : 0) +
			      (data[0] & QOS ? 2 + (data[1] & HAS_HT_CONTROL ? 4 : 0) : 0);

	if (size + SNAP_SIZE <= record.frame->captured && !memcmp(data + size, "\xaa\xaa\x03", 3))
		remove_header(record, size + SNAP_SIZE, LINKTYPE_RAW);
}

static void read_ppi(struct link_record record)
{
	enum { MIN_SIZE = 8, SIZE = 2, INNER_TYPE = 4 };

	if (record.captured < MIN_SIZE || load_le16(record.data + SIZE) < MIN_SIZE)
		return empty_frame(record);
	remove_header(record, load_le16(record.data + SIZE), load_le32(record.data + INNER_TYPE));
	if (record.type->number == LINKTYPE_IEEE802_11)
		read_wifi(record);
}

enum { ERF_NO_FRAME = -1, ERF_UNKNOWN = -2 };

/* By the type numbers of Endace's ERF Types Reference Guide. */
static int get_erf_link_type(uint8_t type)
{
	switch (type & ERF_TYPE_MASK) {
	case 2:	 /* ETH */
	case 11: /* COLOR_ETH */
	case 16: /* DSM_COLOR_ETH */
	case 20: /* COLOR_HASH_ETH */
		return LINKTYPE_ETHERNET;
	case 1:	 /* HDLC_POS */
	case 10: /* COLOR_HDLC_POS */
	case 15: /* DSM_COLOR_HDLC_POS */
	case 19: /* COLOR_HASH_POS */
		return LINKTYPE_PPP_HDLC;
	case 22: /* IPV4 */
	case 23: /* IPV6 */
		return LINKTYPE_RAW;
	case 27: /* META */
	case 48: /* PAD */
		return ERF_NO_FRAME;
	default:
		return ERF_UNKNOWN;
	}
}

bool is_known_erf_type(uint8_t type)
{
	return get_erf_link_type(type) != ERF_UNKNOWN;
}

static bool read_erf(struct link_record record)
{
	enum { FLAGS = 9, WIRE_LENGTH = 14, PORT_MASK = 3, HAS_EXTENSION = 0x80 };
	enum { EXTENSION_SIZE = 8, ETHERNET_PADDING = 2 };

	if (record.captured < ERF_HEADER_SIZE) {
		empty_frame(record);
		return true;
	}

	const int inner_type = get_erf_link_type(record.data[ERF_TYPE]);
	uint32_t size = ERF_HEADER_SIZE;

	if (inner_type < 0)
		return inner_type == ERF_UNKNOWN;
	for (uint32_t last = ERF_TYPE; last < record.captured && record.data[last] & HAS_EXTENSION;
	     size += EXTENSION_SIZE)
		last = size;
	set_point(record, record.data[FLAGS] & PORT_MASK, DIRECTION_UNKNOWN);
	remove_header(record, size + (inner_type == LINKTYPE_ETHERNET ? ETHERNET_PADDING : 0),
		      inner_type);
	/* A record may be padded beyond its frame. */
	record.frame->length = load_be16(record.data + WIRE_LENGTH);
	record.frame->captured = min_u64(record.frame->captured, record.frame->length);
	return true;
}

static void read_ipoib(struct link_record record)
{
	enum { HEADER_SIZE = 44 }; /* a global route header, then the header of RFC 4391 */

	remove_header(record, HEADER_SIZE, LINKTYPE_RAW);
}

/* ERF is not listed, since its records need not be frames. */
static void (*const header_readers[])(struct link_record record) = {
	[LINKTYPE_LINUX_SLL] = read_sll, [LINKTYPE_LINUX_SLL2] = read_sll2,
	[LINKTYPE_NFLOG] = read_nflog,	 [LINKTYPE_PKTAP] = read_pktap,
	[LINKTYPE_USER2] = read_pktap,	 [LINKTYPE_PPI] = read_ppi,
	[LINKTYPE_IPOIB] = read_ipoib,
};

bool link_type_has_metadata(uint16_t number)
{
	return number == LINKTYPE_ERF ||
	       (number < ARRAY_SIZE(header_readers) && header_readers[number]);
}

bool link_headers_read(struct trumpet_frame *frame, struct link_type *type,
		       struct observation_point *point, struct interface_names *names)
{
	const struct link_record record = {frame, type, point, names, frame->data, frame->captured};

	if (type->number == LINKTYPE_ERF)
		return read_erf(record);
	if (link_type_has_metadata(type->number))
		header_readers[type->number](record);
	return true;
}
