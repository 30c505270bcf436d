/*
 * One end of a session: a reliable, encrypted stream of messages each way, over datagrams that may
 * be lost, duplicated, reordered or forged. Each message arrives once, complete and in order, and
 * may have any size up to MAX_MESSAGE_BYTES.
 *
 * It reads no clock and opens no socket; `now_ns` must be monotonic. One thread at a time. It
 * buffers all that is written until it is acknowledged, so writers limit channel_get_backlog.
 */
#pragma once

#include "protocol/datagram.h"
#include "protocol/messages.h"

enum { MAX_MESSAGE_BYTES = 256 << 20 };

struct session_keys {
	uint64_t id; /* public, and never 0 */
	uint8_t send[KEY_BYTES], receive[KEY_BYTES];
};

struct channel;

/* NULL when memory runs out. */
struct channel *channel_new(const struct session_keys *keys);
void channel_free(struct channel *channel);
/* Lets an ACK wait up to 2 ms for a message to carry it, which saves a datagram. */
void channel_enable_delayed_acks(struct channel *channel);

uint64_t channel_get_session_id(const struct channel *channel);
/* The unauthenticated session id of a DATAGRAM_DATA, or 0 for any other bytes. */
uint64_t datagram_get_session_id(const uint8_t *bytes, size_t size);
/* Memory ran out or the stream was malformed, so the session must be replaced. */
bool channel_is_broken(const struct channel *channel);

/* Sending */

/*
 * Starts a message, whose body the caller appends to the result. The message ends at the next call
 * of this function or of channel_send.
 */
struct buffer *channel_begin_message(struct channel *channel, enum message_type kind);
/* As channel_begin_message, and appends `count` varints. The macro takes them as arguments. */
struct buffer *channel_write_varints(struct channel *channel, enum message_type kind,
				     const uint64_t *values, size_t count);
#define CHANNEL_WRITE(channel, kind, ...)                               \
	channel_write_varints(channel, kind, (uint64_t[]){__VA_ARGS__}, \
			      sizeof((uint64_t[]){__VA_ARGS__}) / sizeof(uint64_t))
/*
 * Starts an item of a list. Continues the open message if that has this `kind` and `prefix` and is
 * still short; otherwise starts one whose first varint is `prefix`.
 */
struct buffer *channel_begin_item(struct channel *channel, enum message_type kind, uint64_t prefix);

/* Builds the next datagram that is due, which carries `clock_ns`. False if there is none. */
bool channel_send(struct channel *channel, uint64_t now_ns, uint64_t clock_ns,
		  struct datagram *out);
/* After channel_send returned false: when it will next have a datagram, or NEVER. */
uint64_t channel_get_deadline(const struct channel *channel);
/* Bytes written and not yet acknowledged. */
size_t channel_get_backlog(const struct channel *channel);
/* In ns: the smoothed round-trip time and its recent minimum; 0 before the first sample. */
uint64_t channel_get_rtt(const struct channel *channel);
uint64_t channel_get_min_rtt(const struct channel *channel);

/* Receiving */

struct rx_info {
	uint64_t clock_ns; /* the sender's, to a microsecond */
	bool is_newest;	   /* no later datagram has arrived */
};

/* A datagram that is not RX_ACCEPTED changes nothing. */
enum rx_status channel_receive(struct channel *channel, const uint8_t *bytes, size_t size,
			       uint64_t now_ns, struct rx_info *info);
/* Returns the next complete message, whose body is valid until the next channel_receive. */
bool channel_read(struct channel *channel, uint64_t *kind, struct wire_reader *body);
