/* Blocks as in draft-ietf-opsawg-pcapng, in this machine's byte order. */
#include "incident/recording_pcapng.h"

#include <stdio.h>

#include "packet/parse.h"
#include "packet/pcapng_format.h"

enum {
	LINK_ETHERNET = 1,
	MAX_TCP_HEADER = 60,
	MAX_FRAME_BYTES = 18 + IPV6_HEADER_LEN + MAX_TCP_HEADER
};

struct rebuilt_frame {
	uint8_t bytes[MAX_FRAME_BYTES];
	uint32_t size, wire_size;
};

static void put_be(struct rebuilt_frame *frame, u128 value, unsigned size)
{
	while (size--)
		frame->bytes[frame->size++] = (uint8_t)(value >> 8 * size);
}

/* A 16-bit length field is 0 if the length does not fit, as in offloaded frames. */
static uint32_t to_length_field(uint32_t length)
{
	return length > UINT16_MAX ? 0 : length;
}

static void put_ipv4(struct rebuilt_frame *frame, const struct flow_key *key,
		     const struct trumpet_packet *packet)
{
	uint8_t *header = frame->bytes + frame->size;
	uint32_t sum = 0;

	put_be(frame, IPV4_NO_OPTIONS, 1);
	put_be(frame, packet->traffic_class, 1);
	put_be(frame, to_length_field(packet->volume), 2);
	put_be(frame, packet->ip_id, 2);
	put_be(frame, 0, 2);
	put_be(frame, packet->ttl, 1);
	put_be(frame, key->protocol, 1);
	put_be(frame, 0, 2);
	put_be(frame, key->src, 4);
	put_be(frame, key->dst, 4);
	for (int i = 0; i < IPV4_HEADER_LEN; i += 2)
		sum += load_be16(header + i);
	sum = (sum & UINT16_MAX) + (sum >> 16);
	sum = ~(sum + (sum >> 16));
	header[IPV4_CHECKSUM] = (uint8_t)(sum >> 8);
	header[IPV4_CHECKSUM + 1] = (uint8_t)sum;
}

static void put_ipv6(struct rebuilt_frame *frame, const struct flow_key *key,
		     const struct trumpet_packet *packet)
{
	put_be(frame, 6U << 28 | (uint32_t)packet->traffic_class << 20, 4);
	put_be(frame, to_length_field(packet->volume - IPV6_HEADER_LEN), 2);
	put_be(frame, key->protocol, 1);
	put_be(frame, packet->ttl, 1);
	put_be(frame, key->src, 16);
	put_be(frame, key->dst, 16);
}

/* Options are not recorded. Padding replaces them, so that the payload has its true length. */
static void put_tcp(struct rebuilt_frame *frame, const struct trumpet_packet *packet,
		    uint32_t header_size)
{
	const uint32_t size =
		(uint32_t)max_u64(min_u64(header_size, MAX_TCP_HEADER) & ~3U, TCP_HEADER_LEN);

	put_be(frame, packet->seq, 4);
	put_be(frame, packet->ack, 4);
	put_be(frame, size / 4 << 4, 1);
	put_be(frame, packet->tcp_flags, 1);
	put_be(frame, packet->window, 2);
	put_be(frame, 0, 4);
	for (uint32_t i = TCP_HEADER_LEN; i < size; i++)
		put_be(frame, 0, 1); /* end of options */
}

static struct rebuilt_frame rebuild_frame(const struct flow_key *key,
					  const struct trumpet_packet *packet)
{
	const uint32_t ip_header = key->family == IPV4 ? IPV4_HEADER_LEN : IPV6_HEADER_LEN;
	const uint32_t headers = packet->volume - packet->payload;
	struct rebuilt_frame frame = {.size = 12}; /* Ethernet addresses are not recorded */

	if (key->vlan)
		put_be(&frame, (uint32_t)ETHERTYPE_VLAN << 16 | key->vlan, 4);
	put_be(&frame, key->family == IPV4 ? ETHERTYPE_IP4 : ETHERTYPE_IP6, 2);
	frame.wire_size = frame.size + packet->volume;
	(key->family == IPV4 ? put_ipv4 : put_ipv6)(&frame, key, packet);
	if (packet->has_tcp || key->protocol == IPPROTO_UDP || key->src_port || key->dst_port) {
		put_be(&frame, key->src_port, 2);
		put_be(&frame, key->dst_port, 2);
	}
	if (packet->has_tcp) {
		put_tcp(&frame, packet, headers > ip_header ? headers - ip_header : 0);
	} else if (key->protocol == IPPROTO_UDP) {
		put_be(&frame, to_length_field(packet->payload + UDP_HEADER_LEN), 2);
		put_be(&frame, 0, 2);
	}
	frame.size = (uint32_t)min_u64(frame.size, frame.wire_size);
	return frame;
}

static void add_u32(struct buffer *out, uint32_t word)
{
	buffer_append(out, &word, sizeof(word));
}

static void add_u16_pair(struct buffer *out, uint16_t first, uint16_t second)
{
	const uint16_t halves[] = {first, second};

	buffer_append(out, halves, sizeof(halves));
}

static void add_padded(struct buffer *out, const void *bytes, size_t size)
{
	buffer_append(out, bytes, size);
	buffer_append(out, "\0\0\0", -size % 4);
}

static void add_option(struct buffer *out, uint16_t code, const char *value)
{
	const uint16_t size = (uint16_t)strnlen(value, UINT16_MAX);

	add_u16_pair(out, code, size);
	add_padded(out, value, size);
}

static size_t start_block(struct buffer *out, uint32_t type)
{
	const size_t start = out->bytes.count;

	add_u32(out, type);
	add_u32(out, 0);
	return start;
}

static void end_block(struct buffer *out, size_t start)
{
	const uint32_t size = (uint32_t)(out->bytes.count - start + 4);

	add_u32(out, size);
	if (!out->failed)
		memcpy(out->bytes.items + start + 4, &size, sizeof(size));
}

static void add_section(struct buffer *out, const char *comment)
{
	const size_t start = start_block(out, BLOCK_SECTION);

	add_u32(out, BYTE_ORDER_MAGIC);
	add_u16_pair(out, 1, 0);
	add_u32(out, UINT32_MAX); /* the section's length is not given */
	add_u32(out, UINT32_MAX);
	add_option(out, OPTION_APPLICATION, "Trumpet " TRUMPET_VERSION);
	if (comment)
		add_option(out, OPTION_COMMENT, comment);
	add_u32(out, 0);
	end_block(out, start);
}

static void add_interface(struct buffer *out, const char *host)
{
	const size_t start = start_block(out, BLOCK_INTERFACE);

	add_u16_pair(out, LINK_ETHERNET, 0);
	add_u32(out, MAX_FRAME_BYTES);
	if (*host)
		add_option(out, OPTION_INTERFACE_NAME, host);
	add_option(out, OPTION_TIME_RESOLUTION, "\x09"); /* nanoseconds */
	add_u32(out, 0);
	end_block(out, start);
}

struct pcapng_packet {
	const struct packet_vector *vector;
	const struct trumpet_packet *packet;
	uint32_t interface, sequence;
};

static void add_packet(struct buffer *out, const struct pcapng_packet *entry)
{
	const struct rebuilt_frame frame = rebuild_frame(&entry->vector->key, entry->packet);
	const size_t start = start_block(out, BLOCK_PACKET);
	const uint64_t time_ns = entry->packet->time_ns;
	const uint32_t fields[] = {entry->interface, time_ns >> 32, (uint32_t)time_ns, frame.size,
				   frame.wire_size};

	buffer_append(out, fields, sizeof(fields));
	add_padded(out, frame.bytes, frame.size);
	if (entry->vector->key.vni) {
		char comment[20];
		snprintf(comment, sizeof(comment), "vni %u", entry->vector->key.vni);
		add_option(out, OPTION_COMMENT, comment);
		add_u32(out, 0);
	}
	end_block(out, start);
}

static int compare_packets(const void *a, const void *b)
{
	const struct pcapng_packet *x = a, *y = b;

	if (x->packet->time_ns != y->packet->time_ns)
		return x->packet->time_ns < y->packet->time_ns ? -1 : 1;
	return x->sequence < y->sequence ? -1 : 1;
}

void recording_to_pcapng(struct buffer *out, const struct recording *recording, const char *comment)
{
	const char **hosts = calloc(recording->vectors.count + 1, sizeof(*hosts));
	struct pcapng_packet *entries = calloc(recording->packet_count + 1, sizeof(*entries));
	uint32_t host_count = 0, count = 0, host = 0;

	add_section(out, comment);
	out->failed |= !hosts || !entries;
	for (size_t i = 0; i < recording->vectors.count && !out->failed; i++) {
		const struct packet_vector *vector = &recording->vectors.items[i];
		if (!host_count || strcmp(hosts[host], vector->host) != 0)
			for (host = 0; host < host_count && strcmp(hosts[host], vector->host) != 0;)
				host++;
		if (host == host_count) {
			hosts[host_count++] = vector->host;
			add_interface(out, vector->host);
		}
		for (size_t j = 0; j < vector->count; j++, count++)
			entries[count] =
				(struct pcapng_packet){vector, &vector->packets[j], host, count};
	}
	if (count)
		qsort(entries, count, sizeof(*entries), compare_packets);
	else
		add_interface(out, ""); /* libpcap refuses a file without one */
	for (uint32_t i = 0; i < count; i++)
		add_packet(out, &entries[i]);
	free(hosts);
	free(entries);
}
