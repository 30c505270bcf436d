#include "protocol/channel.h"

#include <endian.h>
#include <sodium.h>

enum {
	SESSION_BYTES = 8,
	COUNTER_BYTES = 6,
	HEADER_BYTES = DATAGRAM_PREFIX_BYTES + SESSION_BYTES + COUNTER_BYTES,
	TAG_BYTES = crypto_aead_chacha20poly1305_ietf_ABYTES,
	CIPHER_NONCE_BYTES = crypto_aead_chacha20poly1305_ietf_NPUBBYTES,
	MAX_SEGMENT_BYTES = MAX_DATAGRAM_BYTES - HEADER_BYTES - TAG_BYTES - 4 * MAX_VARINT_BYTES,
	WINDOW_SEGMENTS = 64, /* segments in flight: one bit each in an acknowledgement */
	MAX_LIST_BYTES = 16 << 10,
	MAX_IDLE_BUFFER_BYTES = 1 << 20, /* a larger buffer is freed once it is empty */
};

constexpr uint64_t INITIAL_RTT_NS = 10 * NS_PER_MS;
constexpr uint64_t RTO_MARGIN_NS = 4 * NS_PER_MS;
constexpr uint64_t MAX_RTO_NS = 200 * NS_PER_MS;
/* A delayed ACK waits for the second next of these ticks, well within RTO_MARGIN_NS. */
constexpr uint64_t ACK_TICK_NS = NS_PER_MS;

struct inflight_segment {
	uint64_t position; /* in the stream */
	uint64_t sent_ns, due_ns;
	uint16_t size;
	uint8_t send_count;
	bool is_acked;
};

/* A segment that arrived out of order. */
struct ooo_segment {
	size_t size;
	uint8_t bytes[];
};

struct channel {
	struct session_keys keys;
	uint64_t tx_counter; /* of the last datagram sent */
	/* the highest received; bit n: rx_counter - n was received */
	uint64_t rx_counter, rx_bitmap;
	bool is_broken;

	struct buffer out;
	uint64_t out_position;	     /* in the stream, of the first byte of `out` */
	uint64_t acked_position;     /* the stream is acknowledged up to here */
	uint64_t segmented_position; /* and has been cut into segments up to here */
	uint64_t tx_oldest, tx_next; /* segment numbers; those between are in flight */
	uint64_t retransmit_ns;	     /* no retransmission is due before this */
	uint64_t srtt_ns, min_rtt_ns;
	struct {
		bool is_open, is_list;
		size_t offset; /* of its length in `out` */
		enum message_type kind;
		uint64_t prefix;
	} message;

	struct buffer in;
	size_t in_read;
	uint64_t rx_next, sack_bitmap; /* bit n: segment rx_next + n is in `ooo` */
	uint64_t ack_due_ns;	       /* NEVER while no ACK is pending */
	uint32_t unacked_count;	       /* segments received since the last ACK */
	bool delays_acks;

	struct inflight_segment inflight[WINDOW_SEGMENTS];
	struct ooo_segment *ooo[WINDOW_SEGMENTS];
};

struct channel *channel_new(const struct session_keys *keys)
{
	struct channel *channel = calloc(1, sizeof(*channel));

	if (channel) {
		channel->keys = *keys;
		channel->rx_bitmap = 1;
		channel->retransmit_ns = channel->ack_due_ns = NEVER;
	}
	return channel;
}

void channel_enable_delayed_acks(struct channel *channel)
{
	channel->delays_acks = true;
}

void channel_free(struct channel *channel)
{
	if (!channel)
		return;
	for (size_t i = 0; i < WINDOW_SEGMENTS; i++)
		free(channel->ooo[i]);
	buffer_free(&channel->out);
	buffer_free(&channel->in);
	sodium_memzero(&channel->keys, sizeof(channel->keys));
	free(channel);
}

uint64_t channel_get_session_id(const struct channel *channel)
{
	return channel->keys.id;
}

static uint64_t load_le(const uint8_t *bytes, size_t size)
{
	uint64_t value = 0;

	memcpy(&value, bytes, size);
	return le64toh(value);
}

static void store_le(uint8_t *bytes, size_t size, uint64_t value)
{
	value = htole64(value);
	memcpy(bytes, &value, size);
}

uint64_t datagram_get_session_id(const uint8_t *bytes, size_t size)
{
	if (!datagram_has_type(bytes, size, DATAGRAM_DATA) || size < HEADER_BYTES + TAG_BYTES)
		return 0;
	return load_le(bytes + DATAGRAM_PREFIX_BYTES, SESSION_BYTES);
}

bool channel_is_broken(const struct channel *channel)
{
	return channel->is_broken || channel->out.failed || channel->in.failed;
}

/*
 * Drops the first `size` bytes, unless more than that would have to move. Returns the bytes
 * dropped.
 */
static size_t drop_front(struct buffer *buffer, size_t size)
{
	const size_t remaining = buffer->bytes.count - size;

	if (size == 0 || size < remaining)
		return 0;
	memmove(buffer->bytes.items, buffer->bytes.items + size, remaining);
	buffer->bytes.count = remaining;
	if (remaining == 0 && buffer->bytes.capacity > MAX_IDLE_BUFFER_BYTES)
		VECTOR_FREE(&buffer->bytes);
	return size;
}

/* Fills in the message's length. One byte was reserved for it, which is enough for most. */
static void end_message(struct channel *channel)
{
	struct buffer *out = &channel->out;
	const size_t offset = channel->message.offset;
	uint8_t length[MAX_VARINT_BYTES];
	size_t size, length_size;

	if (!channel->message.is_open)
		return;
	channel->message.is_open = false;
	if (!buffer_reserve(out, MAX_VARINT_BYTES) || out->failed)
		return;
	size = out->bytes.count - offset - 1;
	length_size = wire_store_varint(length, size) - length;
	if (length_size > 1)
		memmove(out->bytes.items + offset + length_size, out->bytes.items + offset + 1,
			size);
	memcpy(out->bytes.items + offset, length, length_size);
	out->bytes.count += length_size - 1;
}

struct buffer *channel_begin_message(struct channel *channel, enum message_type kind)
{
	end_message(channel);
	channel->message.is_open = true;
	channel->message.is_list = false;
	channel->message.offset = channel->out.bytes.count;
	channel->message.kind = kind;
	wire_put_varint(&channel->out, 0);
	wire_put_varint(&channel->out, kind);
	return &channel->out;
}

struct buffer *channel_write_varints(struct channel *channel, enum message_type kind,
				     const uint64_t *values, size_t count)
{
	channel_begin_message(channel, kind);
	for (size_t i = 0; i < count; i++)
		wire_put_varint(&channel->out, values[i]);
	return &channel->out;
}

struct buffer *channel_begin_item(struct channel *channel, enum message_type kind, uint64_t prefix)
{
	if (!channel->message.is_open || !channel->message.is_list ||
	    channel->message.kind != kind || channel->message.prefix != prefix ||
	    channel->out.bytes.count - channel->message.offset > MAX_LIST_BYTES) {
		wire_put_varint(channel_begin_message(channel, kind), prefix);
		channel->message.is_list = true;
		channel->message.prefix = prefix;
	}
	return &channel->out;
}

static uint64_t get_stream_end(const struct channel *channel)
{
	return channel->out_position + channel->out.bytes.count;
}

/* The timeout doubles only every fourth attempt, since loss is likelier than overload. */
static uint64_t get_rto(const struct channel *channel, unsigned send_count)
{
	const uint64_t rtt_ns = channel->srtt_ns ?: INITIAL_RTT_NS;

	return min_u64((2 * rtt_ns + RTO_MARGIN_NS) << min_u64(send_count / 4, 8), MAX_RTO_NS);
}

/* Returns the number of the segment to send now, retransmissions first; or NEVER. */
static uint64_t choose_segment(struct channel *channel, uint64_t now_ns)
{
	if (now_ns >= channel->retransmit_ns) {
		uint64_t earliest = NEVER;
		for (uint64_t number = channel->tx_oldest; number < channel->tx_next; number++) {
			const struct inflight_segment *segment =
				&channel->inflight[number % WINDOW_SEGMENTS];
			if (segment->is_acked)
				continue;
			if (segment->due_ns <= now_ns)
				return number;
			earliest = min_u64(earliest, segment->due_ns);
		}
		channel->retransmit_ns = earliest;
	}
	if (channel->segmented_position == get_stream_end(channel) ||
	    channel->tx_next - channel->tx_oldest == WINDOW_SEGMENTS)
		return NEVER;
	channel->inflight[channel->tx_next % WINDOW_SEGMENTS] = (struct inflight_segment){
		.position = channel->segmented_position,
		.size = min_u64(MAX_SEGMENT_BYTES,
				get_stream_end(channel) - channel->segmented_position)};
	channel->segmented_position += channel->inflight[channel->tx_next % WINDOW_SEGMENTS].size;
	return channel->tx_next++;
}

static uint8_t *store_segment(struct channel *channel, uint64_t number, uint64_t now_ns,
			      uint8_t *out)
{
	struct inflight_segment *segment = &channel->inflight[number % WINDOW_SEGMENTS];

	segment->sent_ns = now_ns;
	segment->due_ns = now_ns + get_rto(channel, segment->send_count);
	segment->send_count += segment->send_count < UINT8_MAX;
	channel->retransmit_ns = min_u64(channel->retransmit_ns, segment->due_ns);
	return mempcpy(wire_store_varint(out, number),
		       channel->out.bytes.items + (segment->position - channel->out_position),
		       segment->size);
}

bool channel_send(struct channel *channel, uint64_t now_ns, uint64_t clock_ns, struct datagram *out)
{
	uint8_t nonce[CIPHER_NONCE_BYTES] = {0};
	uint8_t *const body = out->bytes + HEADER_BYTES, *end;
	uint64_t segment;

	end_message(channel);
	if (channel_is_broken(channel))
		return false;
	segment = choose_segment(channel, now_ns);
	if (segment == NEVER && now_ns < channel->ack_due_ns)
		return false;
	channel->ack_due_ns = NEVER;
	channel->unacked_count = 0;

	out->bytes[DATAGRAM_VERSION_OFFSET] = PROTOCOL_VERSION;
	out->bytes[DATAGRAM_TYPE_OFFSET] = DATAGRAM_DATA;
	store_le(out->bytes + DATAGRAM_PREFIX_BYTES, SESSION_BYTES, channel->keys.id);
	store_le(nonce, COUNTER_BYTES, ++channel->tx_counter);
	memcpy(body - COUNTER_BYTES, nonce, COUNTER_BYTES);
	end = wire_store_varint(body, clock_ns / NS_PER_US);
	end = wire_store_varint(end, channel->rx_next);
	end = wire_store_varint(end, channel->sack_bitmap);
	if (segment != NEVER)
		end = store_segment(channel, segment, now_ns, end);
	crypto_aead_chacha20poly1305_ietf_encrypt(body, NULL, body, end - body, out->bytes,
						  HEADER_BYTES, NULL, nonce, channel->keys.send);
	out->size = end - out->bytes + TAG_BYTES;
	return true;
}

uint64_t channel_get_deadline(const struct channel *channel)
{
	return min_u64(channel->retransmit_ns, channel->ack_due_ns);
}

size_t channel_get_backlog(const struct channel *channel)
{
	return get_stream_end(channel) - channel->acked_position;
}

uint64_t channel_get_rtt(const struct channel *channel)
{
	return channel->srtt_ns;
}

uint64_t channel_get_min_rtt(const struct channel *channel)
{
	return channel->min_rtt_ns;
}

static void update_rtt(struct channel *channel, uint64_t sample_ns)
{
	const uint64_t sample = min_u64(max_u64(sample_ns, 1), MAX_RTO_NS);
	const uint64_t min_rtt_ns = channel->min_rtt_ns;

	channel->srtt_ns = min_rtt_ns ? (7 * channel->srtt_ns + sample) / 8 : sample;
	/* The minimum drifts up, in case the path has changed. */
	channel->min_rtt_ns =
		min_rtt_ns ? min_u64(sample, min_rtt_ns + min_rtt_ns / 16 + 1) : sample;
}

/* A segment sent before an acknowledged one is lost (RFC 8985), so its backoff is cancelled. */
static void expedite_retransmits(struct channel *channel, uint64_t acked_sent_ns)
{
	for (uint64_t number = channel->tx_oldest; number < channel->tx_next; number++) {
		struct inflight_segment *segment = &channel->inflight[number % WINDOW_SEGMENTS];

		if (segment->is_acked || segment->sent_ns >= acked_sent_ns)
			continue;
		segment->due_ns = min_u64(segment->due_ns, segment->sent_ns + get_rto(channel, 0));
		channel->retransmit_ns = min_u64(channel->retransmit_ns, segment->due_ns);
	}
}

static void handle_ack(struct channel *channel, uint64_t next_expected, uint64_t sack_bitmap,
		       uint64_t now_ns)
{
	uint64_t acked_sent_ns = 0;

	for (uint64_t number = channel->tx_oldest; number < channel->tx_next; number++) {
		struct inflight_segment *segment = &channel->inflight[number % WINDOW_SEGMENTS];
		const uint64_t distance = number - next_expected;
		if (segment->is_acked)
			continue;
		if (number >= next_expected &&
		    (distance >= WINDOW_SEGMENTS || !(sack_bitmap >> distance & 1)))
			continue;
		segment->is_acked = true;
		if (segment->send_count == 1) {
			update_rtt(channel, now_ns - segment->sent_ns);
			acked_sent_ns = max_u64(acked_sent_ns, segment->sent_ns);
		}
	}
	expedite_retransmits(channel, acked_sent_ns);
	for (; channel->tx_oldest < channel->tx_next; channel->tx_oldest++) {
		const struct inflight_segment *segment =
			&channel->inflight[channel->tx_oldest % WINDOW_SEGMENTS];
		if (!segment->is_acked)
			break;
		channel->acked_position += segment->size;
	}
	if (channel->tx_oldest == channel->tx_next)
		channel->retransmit_ns = NEVER;
	end_message(channel);
	channel->out_position +=
		drop_front(&channel->out, channel->acked_position - channel->out_position);
}

/* Reordering, or a quarter of the window, is acknowledged at once. */
static void schedule_ack(struct channel *channel, uint64_t segment, uint64_t now_ns)
{
	const bool may_wait = channel->delays_acks && segment == channel->rx_next &&
			      !channel->sack_bitmap &&
			      ++channel->unacked_count < WINDOW_SEGMENTS / 4;

	channel->ack_due_ns =
		min_u64(channel->ack_due_ns,
			may_wait ? next_multiple(now_ns + ACK_TICK_NS, ACK_TICK_NS) : 0);
}

static void handle_segment(struct channel *channel, uint64_t number, const uint8_t *bytes,
			   size_t size)
{
	const uint64_t distance = number - channel->rx_next;
	struct ooo_segment **slot = &channel->ooo[number % WINDOW_SEGMENTS];

	if (distance >= WINDOW_SEGMENTS || *slot)
		return;
	if (distance > 0) {
		*slot = malloc(sizeof(**slot) + size);
		if (*slot) {
			(*slot)->size = size;
			memcpy((*slot)->bytes, bytes, size);
			channel->sack_bitmap |= UINT64_C(1) << distance;
		}
		return;
	}
	channel->in_read -= drop_front(&channel->in, channel->in_read);
	buffer_append(&channel->in, bytes, size);
	for (channel->rx_next++; (channel->sack_bitmap >>= 1) & 1; channel->rx_next++) {
		slot = &channel->ooo[channel->rx_next % WINDOW_SEGMENTS];
		buffer_append(&channel->in, (*slot)->bytes, (*slot)->size);
		free(*slot);
		*slot = NULL;
	}
}

/* Records the counter in the replay window. False if it is a repeat or precedes the window. */
static bool accept_counter(struct channel *channel, uint64_t counter)
{
	const uint64_t age = sub_saturate_u64(channel->rx_counter, counter);

	if (counter > channel->rx_counter) {
		const uint64_t distance = counter - channel->rx_counter;
		channel->rx_bitmap = distance < 64 ? channel->rx_bitmap << distance : 0;
		channel->rx_counter = counter;
	}
	if (age >= 64 || channel->rx_bitmap >> age & 1)
		return false;
	channel->rx_bitmap |= UINT64_C(1) << age;
	return true;
}

enum rx_status channel_receive(struct channel *channel, const uint8_t *bytes, size_t size,
			       uint64_t now_ns, struct rx_info *info)
{
	uint8_t nonce[CIPHER_NONCE_BYTES] = {0}, plaintext[MAX_DATAGRAM_BYTES];
	uint64_t counter, next_expected, sack_bitmap, segment = 0;
	struct wire_reader in;

	if (datagram_get_session_id(bytes, size) == 0)
		return RX_MALFORMED;
	memcpy(nonce, bytes + HEADER_BYTES - COUNTER_BYTES, COUNTER_BYTES);
	if (crypto_aead_chacha20poly1305_ietf_decrypt(plaintext, NULL, NULL, bytes + HEADER_BYTES,
						      size - HEADER_BYTES, bytes, HEADER_BYTES,
						      nonce, channel->keys.receive) != 0)
		return RX_FORGED;
	in = wire_reader_init(plaintext, size - HEADER_BYTES - TAG_BYTES);
	info->clock_ns = wire_get_bounded(&in, NEVER / NS_PER_US) * NS_PER_US;
	next_expected = wire_get_bounded(&in, channel->tx_next);
	sack_bitmap = wire_get_varint(&in);
	if (wire_remaining(&in))
		segment = wire_get_varint(&in);
	if (in.failed)
		return RX_MALFORMED;
	counter = load_le(nonce, COUNTER_BYTES);
	if (!accept_counter(channel, counter))
		return RX_REPLAYED;
	info->is_newest = counter == channel->rx_counter;
	handle_ack(channel, next_expected, sack_bitmap, now_ns);
	if (wire_remaining(&in)) {
		schedule_ack(channel, segment, now_ns);
		handle_segment(channel, segment, in.next, wire_remaining(&in));
	}
	return RX_ACCEPTED;
}

bool channel_read(struct channel *channel, uint64_t *kind, struct wire_reader *body)
{
	const size_t available = channel->in.bytes.count - channel->in_read;
	struct wire_reader in;
	uint64_t size;

	if (available == 0 || channel_is_broken(channel))
		return false;
	in = wire_reader_init(channel->in.bytes.items + channel->in_read, available);
	size = wire_get_varint(&in);
	if (size > MAX_MESSAGE_BYTES || (in.failed && available >= MAX_VARINT_BYTES))
		channel->is_broken = true;
	if (in.failed || size > wire_remaining(&in))
		return false;
	channel->in_read += available - wire_remaining(&in) + size;
	*body = wire_reader_init(in.next, size);
	*kind = wire_get_varint(body);
	return true;
}
