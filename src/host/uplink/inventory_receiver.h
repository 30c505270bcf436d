/*
 * Receives the controller's inventory in one session. Changes accumulate in a staged version, which
 * a commit gives to the host. It belongs to the uplink and its thread.
 */
#pragma once

#include "host/host.h"
#include "host/uplink/session.h"

/* All zeros is its initial state. */
struct inventory_receiver {
	struct inventory *staged;
};

/* The fields of MESSAGE_INVENTORY_ADOPTED. */
struct inventory_adoption {
	uint64_t from_ns, digest, adopted_ns;
};

void inventory_adoption_send(const struct inventory_adoption *adoption, struct channel *channel);

/* Sends the version that the changes of this session start from. */
void inventory_receiver_begin_session(struct inventory_receiver *receiver, const struct host *host,
				      struct channel *channel);
void inventory_receiver_free(struct inventory_receiver *receiver);

/*
 * Each handles the message of its name, and fails `in` if the session must end. A commit that
 * changes the inventory updates `last_change`.
 */
void inventory_receiver_handle_changes(struct inventory_receiver *receiver, struct wire_reader *in);
void inventory_receiver_handle_commit(struct inventory_receiver *receiver, struct host *host,
				      const struct uplink_session *session,
				      struct inventory_adoption *last_change,
				      struct wire_reader *in);
