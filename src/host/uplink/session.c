#include "host/uplink/session.h"

#include <sodium.h>

#include "util/hash.h"

/* After this long without a datagram, the controller may have restarted. */
constexpr uint64_t CONTROLLER_TIMEOUT_NS = 3 * HEARTBEAT_NS;
constexpr uint64_t WARNING_DELAY_NS = 2 * NS_PER_S;
constexpr uint64_t MIN_HELLO_INTERVAL_NS = 10 * NS_PER_MS;

enum { NO_ANSWER = -1 }; /* a failure, like an enum reject_reason */

static void reset_backoff(struct uplink_session *session)
{
	session->hello_due_ns = 0;
	session->hello_interval_ns = MIN_HELLO_INTERVAL_NS;
}

static void reset_handshake(struct uplink_session *session)
{
	channel_free(session->pending_channel);
	session->pending_channel = NULL;
	randombytes_buf(session->hello.nonce, NONCE_BYTES);
	memset(session->hello.cookie, 0, COOKIE_BYTES);
	session->hello_interval_ns = MIN_HELLO_INTERVAL_NS;
}

void session_init(struct uplink_session *session, const struct uplink_settings *settings,
		  const struct uplink_destination *destination, uint64_t boot_id)
{
	*session = (struct uplink_session){*settings, *destination, .hello.boot_id = boot_id};
	memcpy(session->hello.name, settings->key.host, sizeof(session->hello.name));
	reset_handshake(session);
}

void session_free(struct uplink_session *session)
{
	channel_free(session->channel);
	channel_free(session->pending_channel);
	sodium_memzero(session, sizeof(*session));
}

void session_close(struct uplink_session *session)
{
	channel_free(session->channel);
	session->channel = NULL;
}

void session_delay_hello(struct uplink_session *session)
{
	session->hello_due_ns = session->clock.ns + MAX_HELLO_INTERVAL_NS;
}

bool session_set_key(struct uplink_session *session, const struct auth_key *key)
{
	if (sodium_memcmp(session->settings.key.bytes, key->bytes, KEY_BYTES) == 0)
		return false;
	session->settings.key = *key;
	reset_handshake(session);
	reset_backoff(session);
	return true;
}

void session_set_time(struct uplink_session *session, uint64_t unix_ns)
{
	/* A stall of this host does not count towards the controller's timeout. */
	if (monotonic_clock_advance(&session->clock, unix_ns) > WARNING_DELAY_NS / 2)
		session->last_rx_ns = session->clock.ns;
}

static bool is_pending(const struct uplink_session *session, uint64_t id)
{
	return session->pending_channel && channel_get_session_id(session->pending_channel) == id;
}

static void handle_challenge(struct uplink_session *session)
{
	struct session_keys keys;

	session_derive_keys(&session->hello, &session->settings.key, true, &keys);
	if (is_pending(session, keys.id))
		return;
	/* Nothing was sent in a pending session, so no nonce is reused if it is offered again. */
	channel_free(session->pending_channel);
	session->pending_channel = channel_new(&keys);
	reset_backoff(session);
}

bool session_receive(struct uplink_session *session, const uint8_t *datagram, size_t size)
{
	const uint64_t id = datagram_get_session_id(datagram, size);
	const bool is_new = is_pending(session, id);
	struct channel *channel = is_new ? session->pending_channel : session->channel;
	struct rx_info info;

	/* Each of the three readers ignores the other types of datagram. */
	session->reject_reason =
		reject_read(datagram, size, &session->hello) ?: session->reject_reason;
	if (challenge_read(datagram, size, &session->settings.key, &session->hello))
		handle_challenge(session);
	if (!channel || id != channel_get_session_id(channel) ||
	    channel_receive(channel, datagram, size, session->clock.ns, &info) != RX_ACCEPTED)
		return false;
	if (is_new) {
		session->pending_channel = session->channel;
		session->channel = channel;
		session->number++;
		reset_handshake(session);
	}
	if (is_new || session->logged_failure)
		logger_printf(session->settings.logger, TRUMPET_LOG_INFO,
			      "connected to the controller at %s as '%s'",
			      session->settings.controller, session->hello.name);
	session->last_rx_ns = session->clock.ns;
	session->logged_failure = session->reject_reason = REJECT_NONE;
	return true;
}

bool session_is_up(const struct uplink_session *session)
{
	return session->channel &&
	       (session->settings.replay ||
		session->clock.ns < session->last_rx_ns + CONTROLLER_TIMEOUT_NS);
}

/* Logs each new failure once. REJECT_NAME may end when this host's previous monitor times out. */
static void log_failure(struct uplink_session *session)
{
	const struct uplink_settings *settings = &session->settings;
	const int failure = session->reject_reason ? (int)session->reject_reason : NO_ANSWER;
	const bool is_transient = failure == NO_ANSWER || failure == REJECT_NAME;

	if (failure == session->logged_failure ||
	    (is_transient && session->clock.ns - session->last_rx_ns < WARNING_DELAY_NS))
		return;
	session->logged_failure = failure;
	if (failure == NO_ANSWER)
		logger_printf(settings->logger, TRUMPET_LOG_WARNING,
			      "the controller at %s does not answer; this host keeps trying, and "
			      "continues to measure",
			      settings->controller);
	else
		logger_printf(settings->logger, TRUMPET_LOG_ERROR,
			      "the controller at %s refused '%s': %s", settings->controller,
			      session->hello.name, reject_describe(session->reject_reason));
}

/*
 * Returns from half of the interval to all of it, so that hosts which lost the controller together
 * do not return together. It depends only on the name and the time, as simulations need.
 */
static uint64_t add_jitter(const struct uplink_session *session, uint64_t interval_ns)
{
	uint64_t hash = session->clock.ns;

	for (const char *next = session->hello.name; *next; next++)
		hash = hash_fold(hash + (uint8_t)*next, HASH_GOLDEN_RATIO);
	return interval_ns - hash % (interval_ns / 2);
}

/* Only hellos are sent: a controller that still has the session keeps using it. */
uint64_t session_connect(struct uplink_session *session)
{
	const uint64_t interval_ns = session->hello_interval_ns;
	struct datagram datagram;

	log_failure(session);
	if (session->clock.ns < session->hello_due_ns)
		return session->hello_due_ns;
	session->hello.old_session =
		session->channel ? channel_get_session_id(session->channel) : 0;
	hello_write(&session->hello, &session->settings.key, &datagram);
	session->hello_due_ns = session->clock.ns + add_jitter(session, interval_ns);
	session->hello_interval_ns = min_u64(interval_ns * 3 / 2, MAX_HELLO_INTERVAL_NS);
	session->settings.send(session->settings.user, &session->destination, datagram.bytes,
			       datagram.size);
	return session->hello_due_ns;
}

uint64_t session_flush(struct uplink_session *session)
{
	struct datagram datagram;

	reset_backoff(session);
	while (channel_send(session->channel, session->clock.ns, session->clock.unix_ns, &datagram))
		session->settings.send(session->settings.user, &session->destination,
				       datagram.bytes, datagram.size);
	return min_u64(session->clock.ns + HEARTBEAT_NS, channel_get_deadline(session->channel));
}
