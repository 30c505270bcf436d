#include "host/uplink/inventory_receiver.h"

#include "host/host_inventory.h"
#include "inventory/changes.h"

void inventory_receiver_begin_session(struct inventory_receiver *receiver, const struct host *host,
				      struct channel *channel)
{
	inventory_assign(&receiver->staged, host_get_inventory(host, NEVER));
	CHANNEL_WRITE(channel, MESSAGE_INVENTORY_BASE, inventory_get_digest(receiver->staged));
}

void inventory_receiver_free(struct inventory_receiver *receiver)
{
	inventory_assign(&receiver->staged, NULL);
}

void inventory_receiver_handle_changes(struct inventory_receiver *receiver, struct wire_reader *in)
{
	if (wire_get_bounded(in, true))
		inventory_assign(&receiver->staged, NULL);
	inventory_apply_changes(&receiver->staged, in);
}

void inventory_receiver_handle_commit(struct inventory_receiver *receiver, struct host *host,
				      const struct uplink_session *session,
				      struct inventory_adoption *last_change,
				      struct wire_reader *in)
{
	const uint64_t from_ns = wire_get_bounded(in, NEVER - 1), digest = wire_get_varint(in);

	if (in->failed || digest != inventory_get_digest(receiver->staged))
		return wire_fail(in);

	const uint64_t adopted_ns = host_set_controller_inventory(host, receiver->staged, from_ns,
								  session->clock.unix_ns);

	if (adopted_ns == NEVER)
		return wire_fail(in);

	/* The digest is another one if the host uses its own inventory. */
	const struct inventory_adoption adoption = {
		from_ns, inventory_get_digest(host_get_inventory(host, NEVER)), adopted_ns};

	inventory_adoption_send(&adoption, session->channel);
	if (adoption.digest != last_change->digest)
		*last_change = adoption;
}

void inventory_adoption_send(const struct inventory_adoption *adoption, struct channel *channel)
{
	CHANNEL_WRITE(channel, MESSAGE_INVENTORY_ADOPTED, adoption->from_ns, adoption->digest,
		      adoption->adopted_ns);
}
