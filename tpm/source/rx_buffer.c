#include "rx_buffer.h"

#include "util/hash.h"

void rx_merge_add(struct rx_merge *merge, struct rx_buffer *buffer)
{
	if (!buffer->count)
		return;
	buffer->merged_count = 0;
	buffer->next = merge->buffers;
	merge->buffers = buffer;
}

static struct buffered_segment **get_bucket(struct rx_merge *merge, uint64_t flow)
{
	return &merge->buckets[flow % RX_MERGE_BUCKETS];
}

static uint64_t hash_endpoint(u128 address, uint16_t port)
{
	return hash_pair((uint64_t)address, (uint64_t)(address >> 64)) + port;
}

/* Returns false, and a `segment` of all zeros, if the mbuf's first buffer has no TCP header. */
static bool parse_segment(struct packet_parser *parser, const struct rte_mbuf *mbuf,
			  struct tcp_segment *segment)
{
	const struct frame_span frame = {rte_pktmbuf_mtod(mbuf, const uint8_t *), mbuf->data_len,
					 max_u64(mbuf->pkt_len, mbuf->data_len)};
	struct packet packet;

	if (packet_parse(parser, &packet, frame, TRUMPET_LINK_ETHERNET, 0) != PARSE_OK ||
	    !packet.tcp) {
		*segment = (struct tcp_segment){};
		return false;
	}

	const uint64_t source = hash_endpoint(ip_get_source(packet.ip), load_raw16(packet.tcp));
	const uint64_t destination =
		hash_endpoint(ip_get_destination(packet.ip), load_raw16(packet.tcp + 2));
	const uint8_t flags = packet.tcp[TCP_FLAGS];

	*segment = (struct tcp_segment){
		.flow = hash_pair(source, destination),
		.reverse_flow = hash_pair(destination, source),
		.seq = load_be32(packet.tcp + TCP_SEQ),
		.length = packet.payload + !!(flags & TCP_SYN) + !!(flags & TCP_FIN),
		.ack = load_be32(packet.tcp + TCP_ACK_NUMBER),
		.has_ack = flags & TCP_ACK,
	};
	return true;
}

static void index_segments(struct rx_merge *merge, struct rx_buffer *buffer)
{
	for (uint32_t i = buffer->count; i-- > 0;) {
		struct buffered_segment *segment = &buffer->segments[i];

		if (parse_segment(&merge->parser, buffer->packets[i], &segment->tcp) &&
		    segment->tcp.length) {
			struct buffered_segment **bucket = get_bucket(merge, segment->tcp.flow);

			segment->buffer = buffer;
			segment->next = *bucket;
			*bucket = segment;
		}
	}
}

void rx_merge_begin(struct rx_merge *merge, bool follows_tcp)
{
	merge->follows_tcp = follows_tcp && merge->buffers && merge->buffers->next;
	for (struct rx_buffer *buffer = merge->buffers; merge->follows_tcp && buffer;
	     buffer = buffer->next)
		index_segments(merge, buffer);
}

/* Whether the buffer's next packet acknowledges a segment that is waiting in another buffer. */
static bool is_blocked(struct rx_merge *merge, const struct rx_buffer *buffer)
{
	const struct tcp_segment *packet = &buffer->segments[buffer->merged_count].tcp;

	if (!merge->follows_tcp || !packet->has_ack)
		return false;

	const struct buffered_segment *first = *get_bucket(merge, packet->reverse_flow);

	while (first && first->tcp.flow != packet->reverse_flow)
		first = first->next;
	return first && first->buffer != buffer && (int32_t)(packet->ack - first->tcp.seq) > 0;
}

static void unindex_segment(struct rx_merge *merge, const struct buffered_segment *segment)
{
	struct buffered_segment **link = get_bucket(merge, segment->tcp.flow);

	while (*link != segment)
		link = &(*link)->next;
	*link = segment->next;
}

/* Compares the fractions of their buffers at which the next packets lie. */
static bool is_earlier(const struct rx_buffer *a, const struct rx_buffer *b)
{
	return (a->merged_count + 1) * b->count <= (b->merged_count + 1) * a->count;
}

struct rx_buffer *rx_merge_pop(struct rx_merge *merge)
{
	struct rx_buffer **best = &merge->buffers;

	if (!*best)
		return nullptr;

	/* Retransmissions can leave every buffer blocked. Then the earliest goes first. */
	bool is_best_blocked = is_blocked(merge, *best);

	for (struct rx_buffer **link = &(*best)->next; *link; link = &(*link)->next) {
		const bool blocked = is_blocked(merge, *link);

		if (blocked == is_best_blocked ? is_earlier(*link, *best) : is_best_blocked) {
			best = link;
			is_best_blocked = blocked;
		}
	}

	struct rx_buffer *buffer = *best;
	const struct buffered_segment *segment = &buffer->segments[buffer->merged_count];

	if (merge->follows_tcp && segment->tcp.length)
		unindex_segment(merge, segment);
	if (++buffer->merged_count == buffer->count)
		*best = buffer->next;
	return buffer;
}
