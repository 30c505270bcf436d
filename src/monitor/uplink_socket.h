/*
 * A monitor's connection to its controller: it owns an uplink, and gives it a UDP socket and the
 * system clock. It belongs to the thread that calls host_gather. Each new failure is logged once
 * through the options' on_log, and the connection is retried. A controller's name is resolved in
 * the background, and again while the controller does not answer.
 */
#pragma once

#include "host/host.h"
#include "protocol/auth_key.h"

struct uplink_socket;

/* Uses controller, key_file, name, local, on_log and user. Takes one of the host's listeners. */
int uplink_socket_open(const struct trumpet_options *options, struct host *host,
		       struct uplink_socket **opened, struct trumpet_error *error);
/* Call after host_finish and before host_free. Waits up to a second to deliver the last windows. */
void uplink_socket_close(struct uplink_socket *sock);

/* Reads a key for this host's name, and changes nothing. Any thread may call it. */
int uplink_socket_read_key(const struct uplink_socket *sock, const char *path, struct auth_key *key,
			   struct trumpet_error *error);
/*
 * Installs a key from uplink_socket_read_key. If it differs from the current one, the session ends.
 */
void uplink_socket_set_key(struct uplink_socket *sock, const struct auth_key *key);

/* As trumpet_set_addresses. */
int uplink_socket_set_addresses(struct uplink_socket *sock, const struct trumpet_address *addresses,
				size_t count, struct trumpet_error *error);

/* Readable when uplink_socket_run has work. It may be -1, and that function may change it. */
int uplink_socket_get_fd(const struct uplink_socket *sock);
/* Call after each host_gather. Never blocks. Returns the ns until it is next due. */
uint64_t uplink_socket_run(struct uplink_socket *sock);

/* Tests whether each controller would accept this host, without joining. Each has a second. */
int uplink_socket_probe(const struct trumpet_options *options, uint64_t *round_trip_ns,
			struct trumpet_error *error);
