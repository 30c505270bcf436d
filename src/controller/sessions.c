/* The hosts' sessions: the handshake, and sending and receiving datagrams. */
#include <sodium.h>

#include "controller/controller_state.h"
#include "util/endpoint.h"

static bool has_session(const void *host, const void *id)
{
	return channel_get_session_id(((const struct remote_host *)host)->channel) ==
	       *(const uint64_t *)id;
}

void session_end(struct controller *controller, struct remote_host *host)
{
	if (host->channel)
		map_remove(&controller->by_session,
			   hash_pair(channel_get_session_id(host->channel), 0), host);
	channel_free(host->channel);
	host->channel = NULL;
	/* The next session must get its events before it gets SYNCED. */
	host->is_joined = host->needs_synced = false;
	host->unsent_ids.count = 0;
	inventory_peer_end_session(&host->inventory);
	controller->needs_evaluation = true;
}

void session_abort(struct controller *controller, struct remote_host *host)
{
	channel_begin_message(session_get_channel(controller, host), MESSAGE_SYNCED)->failed = true;
}

struct channel *session_get_channel(struct controller *controller, struct remote_host *host)
{
	if (!host->needs_flush)
		controller->flush_list.items[controller->flush_list.count++] = host;
	host->needs_flush = true;
	return host->channel;
}

void session_send_cluster_view(struct controller *controller, struct remote_host *host)
{
	cluster_view_encode(
		channel_begin_message(session_get_channel(controller, host), MESSAGE_CLUSTER),
		&controller->settings.cluster);
}

static void send_datagram(struct controller *controller, const struct peer_address *to,
			  const struct datagram *datagram)
{
	controller->counters[CONTROLLER_DATAGRAMS_OUT]++;
	controller->counters[CONTROLLER_BYTES_OUT] += datagram->size;
	controller->callbacks.send(controller->callbacks.send_user, to, datagram->bytes,
				   datagram->size);
}

static void flush_host(struct controller *controller, struct remote_host *host)
{
	struct datagram datagram;

	placement_send_queued(controller, host);
	if (host->barrier_sent < host->barrier_requested)
		wire_put_varint(channel_begin_message(host->channel, MESSAGE_BARRIER),
				host->barrier_sent = host->barrier_requested);
	while (channel_send(host->channel, controller->clock.ns, controller->clock.unix_ns,
			    &datagram))
		send_datagram(controller, &host->peer, &datagram);
	controller->retry_due_ns =
		min_u64(controller->retry_due_ns, channel_get_deadline(host->channel));
	if (channel_is_broken(host->channel))
		session_end(controller, host);
}

void sessions_flush(struct controller *controller)
{
	if (controller->clock.ns >= controller->retry_due_ns) {
		controller->retry_due_ns = NEVER;
		FOR_EACH_POINTER (struct remote_host, host, controller->hosts)
			if (host->channel && channel_get_deadline(host->channel) != NEVER)
				session_get_channel(controller, host);
	}
	FOR_EACH_POINTER (struct remote_host, host, controller->flush_list) {
		if (host->channel)
			flush_host(controller, host);
		host->needs_flush = false;
	}
	controller->flush_list.count = 0;
}

/* Receiving */

static void count_rejection(struct controller *controller, enum rx_status status)
{
	controller->counters[status == RX_MALFORMED ? CONTROLLER_MALFORMED
			     : status == RX_FORGED  ? CONTROLLER_FORGED
						    : CONTROLLER_REPLAYED]++;
}

static void send_rejection(struct controller *controller, const struct peer_address *from,
			   const uint8_t *hello, size_t size, enum reject_reason reason)
{
	struct datagram reply;

	if (reject_write(hello, size, reason, &reply))
		send_datagram(controller, from, &reply);
}

static void record_restart(struct controller *controller, struct remote_host *host,
			   uint64_t boot_id)
{
	host->delivered_ns = min_u64(host->delivered_ns, controller->fleet_ns);
	if (host->boot_id && host->event_count && !host->restart_gap_ns)
		host->restart_gap_ns = remote_host_get_gap_start(controller, host);
	host->boot_id = boot_id;
	host->incarnation++;
	controller->needs_save = true;
}

/*
 * The successor of a killed monitor is also rejected until the old session times out, so warn only
 * if the first host keeps sending.
 */
static void warn_of_duplicate_name(struct controller *controller, struct remote_host *host,
				   const struct peer_address *from)
{
	char first[ENDPOINT_TEXT_BYTES], second[ENDPOINT_TEXT_BYTES];

	if (host->conflict_boot_id != host->boot_id) {
		host->conflict_boot_id = host->boot_id;
		host->conflict_since_ns = controller->clock.ns;
	}
	if (host->last_rx_ns > host->conflict_since_ns + HOST_LIVENESS_NS)
		logger_warn_ratelimited(
			controller->settings.logger, &controller->name_warning,
			controller->clock.ns,
			"the hosts at %s and %s are both named '%s'; the second is refused, "
			"so give it another --name",
			endpoint_format(&host->peer.any, first),
			endpoint_format(&from->any, second), host->name);
}

static void begin_session(struct controller *controller, struct remote_host *host,
			  const struct peer_address *from, const struct hello *hello,
			  const struct session_keys *keys)
{
	session_end(controller, host);
	host->session_serial++;
	host->channel = channel_new(keys);
	if (!host->channel || !map_add(&controller->by_session, hash_pair(keys->id, 0), host)) {
		channel_free(host->channel);
		host->channel = NULL;
		return;
	}
	if (!controller->settings.is_replay)
		channel_enable_delayed_acks(host->channel);
	host->peer = *from;
	if (host->boot_id != hello->boot_id)
		record_restart(controller, host, hello->boot_id);
	host->last_rx_ns = controller->clock.ns;
	host->error_period_end_ns = 0;
	host->barrier_requested = host->barrier_sent = host->barrier_acked =
		host->progress_requested_ns = 0;
	/* The host adopts a session when it receives the first message in it. */
	wire_put_varint(
		channel_begin_message(session_get_channel(controller, host), MESSAGE_BARRIER), 0);
}

static void handle_hello(struct controller *controller, const struct peer_address *from,
			 const uint8_t *bytes, size_t size)
{
	uint8_t cookie[COOKIE_BYTES];
	struct session_keys keys;
	struct datagram challenge;
	struct hello hello;
	struct auth_key key;
	const enum rx_status status =
		hello_read(bytes, size, &controller->settings.key, &hello, &key);

	if (status != RX_ACCEPTED) {
		count_rejection(controller, status);
		if (status == RX_FORGED) {
			send_rejection(controller, from, bytes, size, REJECT_KEY);
			logger_warn_ratelimited(controller->settings.logger,
						&controller->key_warning, controller->clock.ns,
						"a host that calls itself '%s' has the wrong key",
						hello.name);
		}
		return;
	}

	struct remote_host *host = host_table_find(controller, hello.name);
	const uint64_t session = host && host->channel ? channel_get_session_id(host->channel) : 0;

	session_derive_keys(&hello, &key, false, &keys);
	if (session && (session == keys.id || session == hello.old_session))
		return count_rejection(
			controller, RX_REPLAYED); /* the session's retransmissions will reach it */
	if (session && host->boot_id != hello.boot_id &&
	    host->last_rx_ns + HOST_LIVENESS_NS > controller->clock.ns) {
		warn_of_duplicate_name(controller, host, from);
		return send_rejection(controller, from, bytes, size, REJECT_NAME);
	}
	if (!host && controller->by_name.count == MAX_HOSTS)
		return send_rejection(controller, from, bytes, size, REJECT_FULL);

	cookie_compute(controller->cookie_secret, &hello,
		       host ? host->session_serial : controller->forgotten_count << 32, cookie);
	if (sodium_memcmp(cookie, hello.cookie, COOKIE_BYTES) != 0) {
		controller->counters[CONTROLLER_REPLAYED] +=
			!sodium_is_zero(hello.cookie, COOKIE_BYTES);
		memcpy(hello.cookie, cookie, COOKIE_BYTES);
		challenge_write(&hello, &key, &challenge);
		send_datagram(controller, from, &challenge);
	} else if (host || (host = host_table_add(controller, hello.name, NO_HOST))) {
		begin_session(controller, host, from, &hello, &keys);
	}
}

/*
 * Network delay only makes a clock appear behind, so the maximum of each second's samples is used.
 */
static void sample_clock_error(struct controller *controller, struct remote_host *host,
			       uint64_t clock_ns)
{
	const int64_t error_ns = (int64_t)(clock_ns + channel_get_min_rtt(host->channel) / 2 -
					   controller->clock.unix_ns);

	if (controller->clock.ns >= host->error_period_end_ns) {
		host->clock_error_ns = host->error_period_end_ns ? host->period_error_ns : error_ns;
		host->period_error_ns = error_ns;
		host->error_period_end_ns = controller->clock.ns + NS_PER_S;
	}
	if (error_ns > host->period_error_ns)
		host->period_error_ns = error_ns;
	if (error_ns > host->clock_error_ns)
		host->clock_error_ns = error_ns;
}

static void handle_data(struct controller *controller, struct remote_host *host,
			const struct peer_address *from, const uint8_t *bytes, size_t size)
{
	struct rx_info rx_info;
	struct wire_reader body;
	uint64_t kind;
	const enum rx_status status =
		channel_receive(host->channel, bytes, size, controller->clock.ns, &rx_info);

	if (status != RX_ACCEPTED)
		return count_rejection(controller, status);
	host->last_rx_ns = controller->clock.ns;
	if (rx_info.is_newest) {
		host->peer = *from;
		sample_clock_error(controller, host, rx_info.clock_ns);
	}
	while (channel_read(session_get_channel(controller, host), &kind, &body)) {
		host_message_dispatch(controller, host, kind, &body);
		if (body.failed) {
			count_rejection(controller, RX_MALFORMED);
			return session_end(controller, host);
		}
	}
}

void controller_receive(struct controller *controller, const struct peer_address *from,
			const uint8_t *datagram, size_t size, uint64_t now_ns)
{
	const uint64_t session = datagram_get_session_id(datagram, size);

	controller_set_time(controller, now_ns);
	controller->counters[CONTROLLER_DATAGRAMS_IN]++;
	controller->counters[CONTROLLER_BYTES_IN] += size;
	if (session) {
		struct remote_host *host = map_find(&controller->by_session, hash_pair(session, 0),
						    has_session, &session);

		if (host)
			handle_data(controller, host, from, datagram, size);
		else
			count_rejection(controller, RX_REPLAYED);
	} else if (size > DATAGRAM_PREFIX_BYTES && datagram[0] != PROTOCOL_VERSION) {
		count_rejection(controller, RX_MALFORMED);
		send_rejection(controller, from, datagram, size, REJECT_VERSION);
		if (datagram[0] < PROTOCOL_VERSION)
			logger_warn_ratelimited(controller->settings.logger,
						&controller->version_warning, controller->clock.ns,
						"refused a host with protocol version %u; this "
						"controller has version %d",
						datagram[0], PROTOCOL_VERSION);
	} else {
		handle_hello(controller, from, datagram, size);
	}
}
