/*
 * A link's session with its controller: the handshake, the channel and the timers for both. It
 * owns the channel, and the other parts of the uplink write their messages to that. It belongs to
 * the link and its thread. A datagram costs one encryption or decryption.
 */
#pragma once

#include "host/uplink/uplink.h"
#include "protocol/handshake.h"
#include "protocol/monotonic_clock.h"

struct uplink_session {
	struct uplink_settings settings;
	struct uplink_destination destination;
	struct monotonic_clock clock;
	struct channel *channel;	 /* NULL between sessions */
	struct channel *pending_channel; /* replaces `channel` once the controller sends in it */
	uint32_t number;		 /* counts the sessions from 1 */
	struct hello hello;
	uint64_t last_rx_ns, hello_due_ns, hello_interval_ns; /* monotonic time */
	enum reject_reason reject_reason;
	int logged_failure; /* the last one since the controller was heard, or 0 */
};

void session_init(struct uplink_session *session, const struct uplink_settings *settings,
		  const struct uplink_destination *destination, uint64_t boot_id);
void session_free(struct uplink_session *session);
/* Closes the channel. session_connect then starts a new handshake. */
void session_close(struct uplink_session *session);
/* Delays the next hello, after a session that the host has rejected. */
void session_delay_hello(struct uplink_session *session);
/* Returns whether the key differs, which abandons the handshake. The caller ends the session. */
bool session_set_key(struct uplink_session *session, const struct auth_key *key);
void session_set_time(struct uplink_session *session, uint64_t unix_ns);

/* Returns whether the channel accepted the datagram. If that began a session, `number` changes. */
bool session_receive(struct uplink_session *session, const uint8_t *datagram, size_t size);
/* Whether there is a channel, and the controller has used it recently. */
bool session_is_up(const struct uplink_session *session);

/* These two return the monotonic time at which they are next due. */

/* While the session is not up: sends hellos with a backoff, and logs each new failure. */
uint64_t session_connect(struct uplink_session *session);
/* While it is up: sends the channel's datagrams that are due. */
uint64_t session_flush(struct uplink_session *session);

/* Whether the channel's backlog is short, so that a message written now leaves soon. */
static inline bool session_can_send(const struct uplink_session *session)
{
	return channel_get_backlog(session->channel) < (256 << 10);
}
