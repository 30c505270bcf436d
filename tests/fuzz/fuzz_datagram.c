/*
 * The control protocol, at both ends. An input is a list of records: a selector byte, a length and
 * that many bytes. Most are sent inside a real session, since others fail authentication.
 */
#include "controller/controller_state.h"
#include "fuzz.h"
#include "simulation.h"

/* Each includes the kind after the last, which must be refused. */
enum {
	UPWARD_KIND_COUNT = MESSAGE_CAPTURED - MESSAGE_JOIN + 2,
	DOWNWARD_KIND_COUNT = MESSAGE_CAPTURE - MESSAGE_ADDRESS_MAP + 2,
};

static const char events[] =
	"event a when count() > 5\n"
	"event b when sum(volume) > 100 per 5tuple\n"
	"event c show p99(ttl), stddev(volume), distinct(srcIP), prev(count()) per host, dstPort";

/* Connects a second host, which has a valid key and sends arbitrary messages. */
static struct channel *connect_faulty_host(struct simulation *simulation)
{
	const struct peer_address peer = {.v4.sin_addr.s_addr = 1, .size = sizeof(peer.v4)};
	struct hello hello = {.name = "h1"};
	struct session_keys keys;
	struct datagram datagram;
	struct auth_key key;

	REQUIRE(!auth_key_derive(&simulation->settings.key, hello.name, &key, NULL));
	for (int round = 0; round < 2; round++) {
		hello_write(&hello, &key, &datagram);
		controller_receive(simulation->controller, &peer, datagram.bytes, datagram.size,
				   simulation->now_ns);

		const struct datagram *reply =
			&simulation->in_flight.items[simulation->in_flight.count - 1].datagram;
		REQUIRE(round || challenge_read(reply->bytes, reply->size, &key, &hello));
	}
	session_derive_keys(&hello, &key, true, &keys);

	struct channel *channel = channel_new(&keys);
	buffer_append(channel_begin_message(channel, MESSAGE_JOIN), "\1\0\0\0", 4);
	/* A whole report without addresses, which the host needs in order to be up. */
	buffer_append(channel_begin_message(channel, MESSAGE_ADDRESSES), "\0\1\0\0", 4);
	return channel;
}

static void poll_faulty_host(struct simulation *simulation, struct channel *channel)
{
	const struct peer_address peer = {.v4.sin_addr.s_addr = 1, .size = sizeof(peer.v4)};
	struct datagram datagram;
	struct rx_info rx_info;

	for (const struct simulated_datagram *queued = simulation->arrived.items;
	     queued < simulation->arrived.items + simulation->arrived.count; queued++)
		if (queued->host_index == 1 && !queued->is_to_controller)
			channel_receive(channel, queued->datagram.bytes, queued->datagram.size,
					simulation->now_ns, &rx_info);
	while (channel_send(channel, simulation->now_ns, simulation->now_ns, &datagram))
		controller_receive(simulation->controller, &peer, datagram.bytes, datagram.size,
				   simulation->now_ns);
}

static void deliver_record(struct simulation *simulation, struct channel *faulty_host,
			   uint8_t selector, const uint8_t *bytes, size_t size)
{
	const struct peer_address peer = {.size = sizeof(peer.v4)};
	struct remote_host *host = host_table_get(simulation->controller, 0);

	if (selector >= 0xf0) {
		controller_receive(simulation->controller, &peer, bytes, size, simulation->now_ns);
		uplink_receive(simulation->hosts[0].uplink, bytes, size, simulation->now_ns);
	} else if (selector < 0x80) {
		buffer_append(channel_begin_message(faulty_host,
						    MESSAGE_JOIN + selector % UPWARD_KIND_COUNT),
			      bytes, size);
	} else if (host && host->is_joined) {
		buffer_append(
			channel_begin_message(session_get_channel(simulation->controller, host),
					      MESSAGE_ADDRESS_MAP + selector % DOWNWARD_KIND_COUNT),
			bytes, size);
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	/* Times stay small, so that short varints can encode them. */
	struct simulation *simulation = simulation_new(2, 1, NS_PER_MS);
	struct event_file file;

	simulation_start_controller(simulation);
	REQUIRE(!event_file_parse(events, strlen(events), "fuzz", &file, NULL));
	for (size_t i = 0; i < file.count; i++)
		REQUIRE(!controller_add_event(simulation->controller, file.events[i], 0, NULL));
	event_file_free(&file);
	simulated_host_start(&simulation->hosts[0]);
	for (int i = 0; i < 6; i++)
		simulation_step(simulation, NS_PER_MS);

	struct channel *faulty_host = connect_faulty_host(simulation);
	for (size_t offset = 0, steps = 0; steps < 8 || (offset + 2 <= size && steps < 64);
	     steps++) {
		REQUIRE(steps != 4 || host_table_find(simulation->controller, "h1")->is_joined);
		if (steps >= 4 && offset + 2 <= size) {
			const size_t length = min_u64(data[offset + 1], size - offset - 2);

			deliver_record(simulation, faulty_host, data[offset], data + offset + 2,
				       length);
			offset += 2 + length;
		}
		poll_faulty_host(simulation, faulty_host);
		simulation_step(simulation, 30 * NS_PER_MS);
	}
	channel_free(faulty_host);
	simulation_free(simulation);
	return 0;
}
